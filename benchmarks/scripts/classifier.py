"""A network with one hidden layer, trained by minibatch gradient descent with momentum."""

import numpy as np

rng = np.random.default_rng(4)
inputs = rng.normal(size=(8000, 64))
labels = np.argmax(inputs @ rng.normal(size=(64, 10)), axis=1)
weights = [0.1 * rng.normal(size=shape) for shape in ((64, 256), 256, (256, 10), 10)]
momenta = [np.zeros_like(each) for each in weights]
for _ in range(15):
    for rows in np.array_split(rng.permutation(len(inputs)), 40):
        batch = inputs[rows]
        hidden = np.maximum(batch @ weights[0] + weights[1], 0)
        scores = hidden @ weights[2] + weights[3]
        errors = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        loss = -np.mean(np.log(errors[np.arange(len(rows)), labels[rows]]))
        errors[np.arange(len(rows)), labels[rows]] -= 1
        back = errors @ weights[2].T * (hidden > 0)
        gradients = batch.T @ back, back.sum(axis=0), hidden.T @ errors, errors.sum(axis=0)
        for weight, momentum, gradient in zip(weights, momenta, gradients):
            momentum[...] = 0.9 * momentum + gradient / len(rows)
            weight -= 0.02 * momentum
print(f"{loss:.6f}")
