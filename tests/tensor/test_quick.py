"""Small ops on finished tensors are NumPy's own calls, and nobody can tell but by the clock."""

import pickle
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parallel_device as pdev

HOST = np.random.default_rng(0).random((6, 6))


@pytest.fixture
def cpus():
    with pdev.ParallelDevice(2) as dev:
        yield dev


def placed(dev, how):
    """A tensor, and what each device holds."""
    arrays = [HOST.copy(), HOST + (how == "sharded")]
    x = dev.pack(arrays) if how == "sharded" else dev.replicate(HOST)
    return (x.copy() if how == "loose" else x), arrays


@pytest.mark.parametrize("how", ["replicated", "loose", "sharded"])
@pytest.mark.parametrize(
    "source",
    [
        "r = x[1, 2] * 2.0 - x[np.int64(0), 0]",
        "r = x[1:, ::2].T[0]; r += 1",
        "r = x.reshape(4, 9); r[0] = x[0, 0]",
        "r = x.T.ravel(); r[0] = 7",
        "r = x[x > 0.5]; x[[0, 2], 1:] = 3",
        "r = x[1]; x[1:] += x[:-1]; x[0] = [1, 2, 3, 4, 5, 6]",
        "r = np.where(x > 0.5, x, 0).sum(0) @ x ** 2",
        "r = np.concatenate([x, HOST]).mean(axis=1, keepdims=True)",
        "r = np.nonzero(x > 0.5)[1].astype('f4')",
        "r = np.add(x, 1, out=x); x.sort(); np.add.at(x, 0, 1)",
    ],
)
def test_small_ops_take_no_step(cpus, monkeypatch, how, source):
    x, arrays = placed(cpus, how)
    names = {"np": np, "HOST": HOST, "x": x}
    with monkeypatch.context() as patch:
        patch.setattr(cpus._dispatcher, "dispatch", lambda op: pytest.fail(f"{op.name} was dispatched"))
        exec(source, names)
    assert names["r"].is_replicated == (how != "sharded")
    for array, got in zip(arrays, cpus.unpack((names["r"], x))):
        exec(source, expected := {"np": np, "HOST": HOST, "x": array})
        assert_array_equal(got[0], expected["r"], strict=True)
        assert_array_equal(got[1], array, strict=True)


@pytest.mark.parametrize("how", ["replicated", "loose", "sharded"])
def test_a_write_leaves_what_was_lent_alone(cpus, how):
    x, arrays = placed(cpus, how)
    row, lent = x[0], cpus.unpack(x[:2])
    x[0] = -1
    assert_array_equal(lent, [array[:2] for array in arrays])
    assert_array_equal(cpus.unpack(row), np.full((2, 6), -1))


def test_borrowed_memory_is_never_written(cpus):
    host = np.zeros(4)
    x = cpus.replicate(host, copy=False)
    x[0] = 1
    assert (host.tolist(), x.tolist()) == ([0, 0, 0, 0], [1, 0, 0, 0])


def test_a_small_write_into_a_pooled_array_copies_nothing(cpus):
    x = (cpus.replicate(np.zeros((1024, 1024))) * 2 + 1).wait()
    tracemalloc.start()
    try:
        x[3, :5] += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 10
    assert x[3, 3:7].tolist() == [2, 2, 1, 1]


def test_a_write_that_one_device_refuses_changes_none(cpus):
    x = cpus.pack([np.zeros(3), np.zeros(2)])
    with pytest.raises(ValueError, match="broadcast"):
        x += np.ones(3)
    assert not cpus.gather(x).any()


def test_a_write_that_raises_afterwards_is_applied_once():
    with pdev.ParallelDevice(2, prompt_errors=True) as dev:
        x = dev.replicate(np.array([1.0, 1e308]))
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            x *= 10
        assert x.tolist() == [10, np.inf]


def test_a_warning_comes_once(cpus):
    x = cpus.replicate(np.zeros(3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.log(x).wait()
    assert len(caught) == 1


@pytest.mark.parametrize("source", ["x[:, None] + x", "np.tile(x, 500)", "np.outer(x, x)", "np.diag(x)"])
def test_small_operands_with_a_large_result_take_a_step(cpus, source):
    assert eval(source, {"np": np, "x": cpus.replicate(np.ones(500))})._ref.loose is None


def test_threads_that_share_a_tensor_lose_no_update(cpus):
    x = cpus.replicate(np.zeros(1000))

    def add():
        for _ in range(300):
            x.__iadd__(1)
            x.is_ready()

    threads = [threading.Thread(target=add) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(x, np.full(1000, 900.0))


@pytest.mark.parametrize("protocol", [2, 5])
def test_only_a_replicated_tensor_pickles(cpus, protocol):
    back = pickle.loads(pickle.dumps(cpus.replicate(HOST), protocol))
    assert type(back) is np.ndarray and back.flags.writeable
    assert_array_equal(back, HOST)
    with pytest.raises(TypeError, match="not replicated"):
        pickle.dumps(cpus.shard(HOST), protocol)
