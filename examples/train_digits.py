"""Train a small network on scikit-learn's digits, with Adam, on every device. It can resume from a checkpoint.

The data are the UCI Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
"""

import argparse
import sys

import numpy as np
from matplotlib.figure import Figure
from options import add_device_flags, open_device
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import parallel_device as pdev

HIDDEN, BATCH, RATE = 128, 100, 0.005


def logits_of(params, x):
    return np.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def loss_of(params, x, onehot, count):
    """The mean cross-entropy over the whole batch, of which each device has some rows."""
    logits = logits_of(params, x)
    logits = logits - pdev.stop_gradient(logits.max(axis=1, keepdims=True))
    return pdev.all_reduce((np.log(np.exp(logits).sum(axis=1)) - (logits * onehot).sum(axis=1)).sum()) / count


def first_state(dev):
    rng = np.random.default_rng(0)
    weights = {"w1": rng.normal(0, 64**-0.5, (64, HIDDEN)), "w2": rng.normal(0, HIDDEN**-0.5, (HIDDEN, 10))}
    weights |= {"b1": np.zeros(HIDDEN), "b2": np.zeros(10)}

    def variables(scale):
        return {name: pdev.Variable(dev.replicate(scale * array)) for name, array in weights.items()}

    return {"params": variables(1), "mean": variables(0), "square": variables(0), "steps": 0, "rng": rng, "losses": []}


def train_step(params, mean, square, x, onehot, count, rate):
    """One step of Adam, on the variables in `params`, `mean` and `square`."""
    loss, grads = pdev.value_and_grad(loss_of)(params, x, onehot, count)
    new_mean = {name: 0.9 * mean[name] + 0.1 * grad for name, grad in grads.items()}
    new_square = {name: 0.999 * square[name] + 0.001 * grad * grad for name, grad in grads.items()}
    new_params = {name: params[name] - rate * new_mean[name] / (np.sqrt(new_square[name]) + 1e-8) for name in grads}
    pdev.assign([params, mean, square], [new_params, new_mean, new_square])
    return loss


def train_epoch(dev, step, state, x, labels):
    order, total = state["rng"].permutation(len(x)), 0.0
    for start in range(0, len(x), BATCH):
        rows = order[start : start + BATCH]
        batch = dev.shard((x[rows], np.eye(10)[labels[rows]]))
        state["steps"] += 1
        # An array is an input of the recording. Each new value of a Python number would be recorded anew.
        rate = np.array(RATE * (1 - 0.999 ** state["steps"]) ** 0.5 / (1 - 0.9 ** state["steps"]))
        loss = step(state["params"], state["mean"], state["square"], *batch, len(rows), rate)
        total = total + loss * len(rows)
    state["losses"].append(float(total) / len(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30, help="in all, counting those of a resumed run")
    parser.add_argument("--checkpoint", default="digits.safetensors", help="written after each epoch")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--out", default="loss.png")
    add_device_flags(parser)
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    x, test_x, labels, test_labels = train_test_split(
        images / 16, labels, test_size=0.2, random_state=0, stratify=labels
    )
    with open_device(args) as dev:
        try:
            state = pdev.load(args.checkpoint, dev) if args.resume else first_state(dev)
        except (OSError, pdev.CheckpointError) as error:
            sys.exit(f"Cannot resume: {error}")
        step = pdev.function(train_step)  # Recorded once for each size of batch, and then replayed as one op.
        done = len(state["losses"])
        for _ in (bar := trange(done, args.epochs, initial=done, total=args.epochs, unit="epoch")):
            train_epoch(dev, step, state, x, labels)
            pdev.save(args.checkpoint, state)
            bar.set_postfix(loss=f"{state['losses'][-1]:.4f}")
        is_right = logits_of(state["params"], dev.shard(test_x)).argmax(axis=1) == dev.shard(test_labels)
        print(f"Test accuracy on {len(dev)} devices: {float(pdev.global_reduce(is_right, 'mean')):.2%}")

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(state["losses"]) + 1), state["losses"])
    axes.set(xlabel="epoch", ylabel="training loss", yscale="log")
    figure.savefig(args.out, format="png")
    print(f"Wrote {args.checkpoint} and {args.out}")


if __name__ == "__main__":
    main()
