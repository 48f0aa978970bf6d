"""Small ops on finished tensors are NumPy's own calls, and nobody can tell but by the clock."""

import itertools
import operator
import pickle
import threading
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from paths import patient_window
from support import is_freed, tracing_memory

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
        "r = x.copy('F').T.reshape(-1); x[0] = r[:6]",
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
    with tracing_memory():
        x[3, :5] += 1
        peak = tracemalloc.get_traced_memory()[1]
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


def test_small_operands_with_a_large_elementwise_result_are_lazy(cpus):
    x = cpus.replicate(np.ones(500))
    with warnings.catch_warnings(action="default"), patient_window():
        assert (x[:, None] + x)._ref.lazy_meta == ((500, 500), np.float64)


@pytest.mark.parametrize(
    "source", ["x[:, None, None] + x[:5, None] + x", "np.tile(x, 500)", "np.outer(x, x)", "np.diag(x)"]
)
def test_small_operands_with_a_large_result_take_a_step(cpus, source):
    assert eval(source, {"np": np, "x": cpus.replicate(np.ones(500))})._ref.ndarray is None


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


@pytest.mark.parametrize(
    "source",
    [
        "p = x[:, 0].argmax(); x[[0, p]] = x[[p, 0]]; r = x[[p, np.int8(1)]]",
        "x[0, :2] = [x[1, 1], 2]; r = np.dot(x[5, :9], x[:9, 5])",
        "x[1:-1] -= 0.5 * (x[2:] + x[:-2]); r = np.minimum(x, np.add.outer(x[:, 0], x[0]))",
    ],
)
def test_ops_on_whole_arrays_of_middling_size_take_no_step(cpus, monkeypatch, source):
    host = np.random.default_rng(0).random((200, 200))
    names = {"np": np, "x": cpus.replicate(host)}
    with monkeypatch.context() as patch:
        patch.setattr(cpus._dispatcher, "dispatch", lambda op: pytest.fail(f"{op.name} was dispatched"))
        exec(source, names)
    exec(source, expected := {"np": np, "x": host})
    for name in "rx":
        assert_array_equal(np.asarray(names[name]), expected[name], strict=True)


@pytest.mark.parametrize(
    "name", "add sub mul truediv floordiv mod lshift rshift and_ or_ xor lt le gt ge eq ne".split()
)
def test_operators_on_scalars_are_numpys(cpus, name):
    function = getattr(operator, name)
    scalars = [np.True_, np.uint8(200), np.int32(-7), np.uint64(3), np.float32(0.1), np.float64(-2.5)]
    for first, second in itertools.product(scalars, [*scalars, True, 3, 0.3]):
        tensor = cpus.replicate(np.array([first]))[0]
        for order in (1, -1):
            with np.errstate(all="ignore"):
                try:
                    expected = function(*(first, second)[::order])
                except TypeError:
                    with pytest.raises(TypeError):
                        function(*(tensor, second)[::order])
                else:
                    assert_array_equal(np.asarray(function(*(tensor, second)[::order])), expected, strict=True)


@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul])
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64"])
def test_sharded_integer_scalars_overflow_to_numpys_values(cpus, function, dtype):
    limits = np.iinfo(dtype)
    parts = [np.array([limits.min + 1, limits.max - index], dtype) for index in range(len(cpus))]
    x = cpus.pack(parts)
    with np.errstate(over="ignore"):
        for first, second in itertools.product([np.min, np.max], repeat=2):
            for got, part in zip(cpus.unpack(function(first(x), second(x))), parts, strict=True):
                assert_array_equal(got, function(first(part), second(part)), strict=True)


WRITES = ["x[1] = 7", "x[:4] += 1", "v = x[2:5]; v *= 2", "x[[0, 3]] = -1", "np.negative(x[:3], out=x[:3])", "x += 1"]


@pytest.mark.parametrize("size", [8, 2**18])
@pytest.mark.parametrize("source", WRITES)
@pytest.mark.parametrize("collective", [pdev.all_reduce, pdev.all_gather, pdev.broadcast])
def test_a_write_after_a_collective_reaches_every_device_and_nothing_else(collective, source, size):
    with pdev.ParallelDevice(3) as dev:
        parts = [np.arange(size) + index for index in range(3)]
        given = dev.pack(parts)
        x = collective(given).wait()
        expected = np.array(x)
        lent = dev.unpack(x)[1]
        for _ in range(2):  # The second finds the memory that the first left.
            exec(source, {"np": np, "x": x})
            exec(source, {"np": np, "x": expected})
        for got in [*dev.unpack(x), *dev.unpack(x + dev.pack([0, 0, 0])), *dev.unpack(dev.run(np.copy, x))]:
            assert_array_equal(got, expected)
        assert_array_equal(dev.unpack(given), parts)
        assert_array_equal(lent, np.asarray(collective(given)))


WATCHERS = {
    "asarray": lambda dev, x: np.asarray(x),
    "part of asarray": lambda dev, x: np.asarray(x[:4])[1:],
    "unpack": lambda dev, x: dev.unpack(x)[-1],
    "buffer": lambda dev, x: x.data,
    "dlpack": lambda dev, x: np.from_dlpack(x, copy=False),
    "shard": lambda dev, x: dev.shard(x),
    "broadcast": lambda dev, x: pdev.broadcast(x),
    "identity": lambda dev, x: dev.run(lambda part: part, x),
    "variable": lambda dev, x: pdev.Variable(x),
    "copy": lambda dev, x: x.copy(),
}


@pytest.mark.parametrize("size", [8, 2**18])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_write_is_hidden_from_whatever_saw_the_memory_earlier(cpus, watcher, size):
    def look(seen):
        return (
            np.concatenate(cpus.unpack(seen + 0)) if hasattr(seen, "device") and seen.device is cpus else np.array(seen)
        )

    for source in WRITES:
        x = (cpus.replicate(np.arange(float(size))) + 1).wait()
        seen = WATCHERS[watcher](cpus, x)
        before = look(seen)
        exec(source, {"np": np, "x": x})
        exec(source, expected := {"np": np, "x": np.arange(float(size)) + 1})
        assert_array_equal(np.asarray(x), expected["x"])
        assert_array_equal(look(seen), before, err_msg=source)


@pytest.mark.parametrize("size", [8, 2**18])
@pytest.mark.parametrize("source", WRITES)
def test_a_write_is_hidden_from_a_tape(cpus, source, size):
    host = np.arange(float(size))
    w, x = cpus.replicate(np.ones(size)), cpus.replicate(host) + 0
    with pdev.GradientTape() as tape:
        tape.watch(w)
        loss = (w * x).sum()
    loss.wait()
    exec(source, {"np": np, "x": x})
    assert_array_equal(np.asarray(tape.gradient(loss, w)), host)


@pytest.mark.parametrize("size", [8, 2**18])
@pytest.mark.parametrize(
    "source", ["x + 1", "x.sum()", "x[3]", "x[x > 2]", "x @ x", "np.sort(x)", "x.copy()", "np.concatenate([x, x])"]
)
def test_a_finished_op_holds_none_of_its_arguments(cpus, source, size):
    host = np.arange(float(size))
    memory, x = weakref.ref(host), cpus.replicate(host, copy=False)
    result = eval(source, {"np": np, "x": x}).wait()
    del host, x
    cpus.wait()
    assert is_freed(memory)
    assert result.is_ready()


def test_scalars_have_the_methods_of_their_kind(cpus):
    source = "x[0].is_integer(), x[1].as_integer_ratio(), k[0].bit_count(), s[0].upper(), len(s[0]), 'b' in s[0], "
    source += "format(s[0], '>5'), {s[0]: 1}['abc']"
    arrays = {"x": np.array([2.0, 0.5]), "k": np.array([7]), "s": np.array(["abc"])}
    tensors = {name: cpus.replicate(array) for name, array in arrays.items()}
    assert eval(source, dict(tensors)) == eval(source, arrays)
    assert not hasattr(tensors["s"], "upper")
    assert not hasattr(tensors["x"][0], "upper")
