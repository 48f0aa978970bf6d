"""One suite for every back end.

Functions here are local, so that they travel to a cluster by value, and use only what every back end's arrays have.
"""

import collections
import contextlib

import numpy as np
import pytest
from collective_cases import DEFINITIONS, Case, random_case
from components import DATA, assert_close, on_host
from numpy.testing import assert_allclose, assert_array_equal
from strict_backend import StrictArray
from support import PATIENCE

import parallel_device as pdev
import parallel_device.dask

COMMON_DTYPES = [np.dtype(code) for code in "?iqBfdD"]


def test_placement(dev):
    host = DATA.copy()
    placed = dev.shard(host), dev.replicate(host), dev.shard(host.T, 1), dev.shard(host[:1])
    host[:] = 0
    assert_close(placed[0], np.array_split(DATA, len(dev)))
    assert_array_equal(placed[1], DATA)
    assert_array_equal(dev.gather(placed[2], 1), DATA.T)
    assert_array_equal(dev.gather(placed[3]), DATA[:1])
    assert_array_equal(dev.gather(dev.device_ids), np.arange(len(dev)))
    assert_array_equal(dev.numpy.arange(4) + dev.numpy.ones(4), np.arange(1.0, 5))
    assert_array_equal(dev.gather(dev.shard(placed[1])), DATA)
    assert dev.devices[-1] in repr(placed[0])


OPS = {
    "arithmetic": lambda x: (x + 1) * x / 3 - DATA[0],
    "transcendental": lambda x: np.tanh(x) + np.log(x) ** 2,
    "where": lambda x: np.where(x > 1, x, 0.0),
    "clip": lambda x: np.clip(x, 0.8, 1.5),
    "astype": lambda x: (x * 10).astype(np.int32) // 3,
    "sum": lambda x: x.sum() + x.mean(axis=0),
    "argmax": lambda x: x.argmax(axis=1),
    "matmul": lambda x: x.T @ x @ DATA[0],
    "einsum": lambda x: np.einsum("ij,kj->ik", x, x),
    "reshape": lambda x: x.reshape(-1, 2).T[::-1],
    "entry": lambda x: x[0, 1] * 2,
    "fancy": lambda x: x[:, [3, 0, 0]],
    "mask": lambda x: x[x > 1] + 1,
    "concatenate": lambda x: np.concatenate([x, DATA[:1]]),
    "sort": lambda x: np.cumsum(np.sort(x, axis=1), axis=0),
    "divmod": lambda x: np.divmod(x, 0.3)[0],
    "like": lambda x: np.zeros_like(x) + np.full_like(x, 2),
    "solve": lambda x: np.linalg.solve(x.T @ x + np.eye(4), DATA[0]),
}


@pytest.mark.parametrize("name", OPS)
def test_ops(dev, name):
    assert_close(OPS[name](dev.shard(DATA)), map(OPS[name], np.array_split(DATA, len(dev))))


def test_writes_and_views(dev):
    def program(x):
        before, column, turned = x * 1, x[:, 1], x.T
        x[0] = 5
        column += 10
        turned[2:] *= DATA[:2, :1]
        x[x > 11] = -1
        x[:, [0, 3]] = 0.5
        x[1:] = x[:-1]
        np.multiply(x, 2, out=x)
        x.reshape(-1)[::3] -= 1
        in_fortran_order = x.T.copy("K")
        in_fortran_order.T.reshape(-1)[0] = 77
        return x, before, column, turned, in_fortran_order

    expected = [program(part.copy()) for part in np.array_split(DATA, len(dev))]
    for result, wanted in zip(program(dev.shard(DATA)), zip(*expected)):
        assert_close(result, wanted)


def test_unpacked_components_never_change(dev):
    x = dev.shard(DATA) + 0
    parts = dev.unpack(x)
    x += 1
    x.wait()
    if not any(isinstance(part, StrictArray) for part in parts):
        assert_array_equal(dev.gather(dev.pack(parts)), DATA)
    assert_array_equal(dev.gather(x), DATA + 1)


def test_a_chain_large_enough_to_fuse(dev):
    def chain(a, b):
        kept = np.sqrt(a * a + b * b)
        result = kept * 0.5 + (a - b) / (b + 2.0)
        result -= kept
        return kept, result, (result * result).sum()

    a, b = np.random.default_rng(1).uniform(1, 2, (2, 300_001))
    expected = map(chain, np.array_split(a, len(dev)), np.array_split(b, len(dev)))
    for result, wanted in zip(chain(dev.shard(a), dev.shard(b)), zip(*expected)):
        assert_close(result, wanted)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_collectives(dev, name):
    for seed in range(6):
        case = random_case(np.random.default_rng(seed), name, len(dev), is_large=seed > 3, dtypes=COMMON_DTYPES)
        x, collective, options = dev.pack(case.components), getattr(pdev, name), case.options
        case.check(on_host(collective(x, **options)))
        case.check(on_host(dev.run(collective, x, **options)))


def test_a_large_all_reduce_in_a_tree(dev):
    arrays = list(np.random.default_rng(0).normal(size=(len(dev), 101, 103)))
    result = pdev.all_reduce({"large": dev.pack(arrays), "small": dev.device_ids}, "mean")
    Case("all_reduce", arrays, {"op": "mean"}).check(on_host(result["large"]))
    assert float(result["small"]) == (len(dev) - 1) / 2


def test_functions(dev):
    Pair = collections.namedtuple("Pair", "total index")

    def function(x, *, scale):
        pdev.barrier()
        return {"pair": Pair(pdev.all_reduce(np.sum(x)) * scale, pdev.device_index()), "x": x, "nothing": None}

    x = dev.shard(DATA)
    result = dev.run(function, x, scale=2)
    assert_close(result["pair"].total, [2 * DATA.sum()] * len(dev))
    assert_close(result["pair"].index, range(len(dev)))
    assert result["nothing"] is None
    assert_array_equal(dev.gather(result["x"]), DATA)
    low, high = pdev.op(lambda a: (a - 1, a + 1), outputs=2)(x)
    assert_array_equal(dev.gather(pdev.all_gather(high - low)), (DATA + 1) - (DATA - 1))


def test_a_function_cannot_change_its_arguments(dev):
    def scribble(x):
        with contextlib.suppress(ValueError):
            x[...] = 0

    x = dev.shard(DATA) + 0
    dev.run(scribble, x)
    assert_array_equal(dev.gather(x), DATA)


def test_an_error_frees_the_peers_and_spares_other_ops(dev):
    def fail(x):
        if pdev.device_index() == 1:
            raise KeyError("on purpose")
        return pdev.all_reduce(np.sum(x))

    x = dev.shard(DATA)
    dependent, unrelated = pdev.all_reduce(pdev.op(fail)(x) + 1), pdev.global_reduce(x, "max")
    status = dev.wait_status(PATIENCE)
    assert (type(status.error), status.device_index, status.op) == (KeyError, 1, "fail")
    with pytest.raises(KeyError, match="on purpose"):
        dependent.wait()
    assert float(unrelated) == DATA.max()


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda: pdev.broadcast(1, pdev.device_index() % 2), pdev.CollectiveMismatchError, "root=1"),
        (lambda: pdev.device_index() or pdev.barrier(), pdev.CollectiveMismatchError, "returned"),
        (lambda: pdev.all_reduce(np.ones(pdev.device_index())), ValueError, "same shape"),
        (lambda: [1] * pdev.device_index(), ValueError, "same structure"),
        (lambda: pdev.device_index() or 0.5, TypeError, "one dtype"),
        (lambda: "text", TypeError, "array or a number"),
    ],
)
def test_devices_that_disagree(dev, function, kind, message):
    with pytest.raises(kind, match=message):
        dev.start(function).join(PATIENCE)


def test_a_bad_view_of_an_unknown_shape_fails_by_itself(dev):
    x = dev.shard(DATA)
    with pytest.raises(IndexError):
        dev.gather(pdev.op(lambda a: a + 1)(x)[9])
    assert_array_equal(dev.gather(x + 0), DATA)


@pytest.mark.parametrize("fault", ["exception", "return", "other"])
def test_a_fault_at_any_moment_is_reported(dev, fault):
    def program(x, culprit, moment):
        for position, collective in enumerate([pdev.all_reduce, pdev.all_gather, pdev.broadcast]):
            if (pdev.device_index(), position) == (culprit, moment):
                if fault == "exception":
                    raise KeyError("injected")
                return None if fault == "return" else pdev.barrier()
            collective(x)

    x = dev.replicate(np.ones(10_000))
    for pending in [dev.start(program, x, culprit, moment) for culprit in (0, 1) for moment in range(3)]:
        with pytest.raises(KeyError if fault == "exception" else pdev.CollectiveMismatchError):
            pending.join(PATIENCE)
    assert float(pdev.all_reduce(x)[0]) == len(dev)


def test_queues(dev):
    inbox, outbox = dev.queue("inbox", 1), dev.queue("outbox")

    def serve():
        for item in inbox:
            outbox.put({"sum": pdev.all_reduce(np.sum(item)), "twice": item * 2})
        outbox.close()

    computed = dev.shard(DATA) + 1
    pending = dev.start(serve)
    for item, whole in [(computed, DATA + 1), (dev.shard(DATA), DATA), (computed[:, 1], DATA[:, 1] + 1)]:
        inbox.put(item, PATIENCE)
        answer = outbox.get(PATIENCE)
        assert_allclose(dev.gather(answer["sum"]), [whole.sum()] * len(dev))
        assert_array_equal(dev.gather(answer["twice"]), whole * 2)
    inbox.close()
    assert list(outbox) == []
    pending.join(PATIENCE)
    assert_array_equal(dev.gather(answer["twice"] + 1), whole * 2 + 1)


def test_lanes_that_a_function_left_uneven(dev):
    queue = dev.queue("uneven")
    queue.put(dev.device_ids + 10)
    queue.put(dev.device_ids + 20)
    dev.run(lambda: queue.get() is None if pdev.device_index() == 0 else False)
    assert dev.gather(queue.get(PATIENCE)).tolist() == [20, 11, 12][: len(dev)]


def test_a_view_goes_through_a_queue_while_a_function_is_running(dev):
    x, queue, gate = (dev.shard(DATA) + 0).wait(), dev.queue("views"), dev.queue("gate")
    column = x[:, 1].wait()
    pending = dev.start(gate.get)
    queue.put(column)
    item = queue.get().wait(PATIENCE)
    assert_array_equal(dev.gather(item), DATA[:, 1])
    gate.put(0)
    pending.join(PATIENCE)
    item += 1
    assert_array_equal(dev.gather(item), dev.gather(x)[:, 1] + 1)


def test_cancelling_releases_a_queue(dev):
    started, never = dev.queue("started"), dev.queue("never")
    pending = dev.start(lambda: started.put(1) or never.get())
    started.get(PATIENCE)
    pending.cancel()
    with pytest.raises(pdev.CancelledError):
        pending.join(PATIENCE)


def test_prefetch(dev):
    batches = [DATA + step for step in range(4)]
    assert_allclose([float(pdev.global_reduce(x, "sum")) for x in dev.prefetch(batches)], np.sum(batches, (1, 2)))


def test_random_numbers(dev):
    streams = [np.random.default_rng(seed) for seed in np.random.SeedSequence(5).spawn(len(dev))]
    rng, x = dev.default_rng(5), dev.shard(DATA)
    assert_close(rng.normal(size=3), [stream.normal(size=3) for stream in streams])
    assert_close(rng.random(like=x), [stream.random(shape) for stream, shape in zip(streams, x.shapes)])


def test_training(dev, tmp_path):
    pytest.importorskip("safetensors")
    w, x, expected = pdev.Variable(dev.replicate(DATA[0] / 9)), dev.shard(DATA), DATA[0] / 9
    for _ in range(2):
        with pdev.GradientTape() as tape:
            loss = pdev.all_reduce((np.tanh(x @ w) ** 2).sum())
        w.assign_sub(0.1 * tape.gradient(loss, w))
        hidden = np.tanh(DATA @ expected)
        expected = expected - 0.1 * DATA.T @ (2 * hidden * (1 - hidden**2))
    w.assign(pdev.broadcast(pdev.op(lambda a: a[9])(w)))
    with pytest.raises(IndexError):
        dev.wait()
    pdev.save(tmp_path / "state", {"w": w, "x": x})
    state = pdev.load(tmp_path / "state", dev)
    assert isinstance(state["w"], pdev.Variable)
    assert_allclose(state["w"], expected)
    assert_array_equal(dev.gather(state["x"]), DATA)


def test_forward_mode(dev):
    x = dev.shard(DATA)
    with pdev.ForwardAccumulator(x, np.ones_like(x)) as accumulator:
        y = pdev.global_reduce(x * x, "sum")
    assert_allclose(accumulator.jvp(y), 2 * DATA.sum())
