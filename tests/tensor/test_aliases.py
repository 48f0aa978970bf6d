"""Memory that an `Array` shares with NumPy, and the fallback that runs NumPy on it."""

import contextlib
import inspect
import multiprocessing
import operator
import threading
import traceback
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from numpy.testing import assert_array_equal
from paths import calls_of, open_with_threads
from support import PATIENCE, ROOT, tracing_memory

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device._runtime.thread_pool import ThreadPool

LARGE = 1_200_000
sizes = pytest.mark.parametrize("size", [12, 20_000, LARGE])


@pytest.fixture(autouse=True)
def dev():
    with warnings.catch_warnings(action="default"), open_with_threads(2, prompt_errors=True) as dev:
        pdev.set_default_device(dev)
        yield dev
        pdev.set_default_device(None)


def ops_fused_by(dev, action):
    dev.wait()
    before = dev.stats()["ops_fused"]
    action()
    dev.wait()
    return dev.stats()["ops_fused"] - before


@pytest.mark.parametrize("size", [20_000, LARGE])
def test_fusion_resumes_when_the_last_alias_is_gone(dev, size):
    x = np.ones(size)

    def write():
        for _ in range(20):
            x[...] = x * 2

    aliases = [numpy.asarray(x)[1:], memoryview(x)]
    assert not ops_fused_by(dev, write)
    aliases.pop()
    assert not ops_fused_by(dev, write) and aliases[0][0] == 2.0**40
    aliases.pop()
    assert ops_fused_by(dev, write) and x[0] == 2.0**60


def test_short_aliases_cost_no_memory():
    x = np.ones(LARGE) * 2
    address = numpy.asarray(x).ctypes.data
    with tracing_memory():
        for turn in range(100):
            numpy.asarray(x)[turn] = 0
            x[turn + 1 :][0] += 1
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    assert numpy.asarray(x).ctypes.data == address and x[100] == 3


@sizes
@pytest.mark.parametrize(
    "keep",
    [
        lambda dev, x: dev.shard(x),
        lambda dev, x: dev.replicate(x),
        lambda dev, x: dev.run(lambda part: part, x),
        lambda dev, x: pdev.stop_gradient(x),
        lambda dev, x: pdev.Variable(x),
        lambda dev, x: pdev.function(lambda x: x + 0)(x),
        lambda dev, x: x.__array_namespace__().add(x, 0),
        lambda dev, x: (x + 1) - 1,
    ],
)
@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_result_never_sees_a_later_write_through_an_alias(dev, keep, size, is_earlier):
    x = np.ones(size)
    alias = None if is_earlier else numpy.asarray(x)
    kept = keep(dev, x)
    (numpy.asarray(x) if is_earlier else alias)[:] = 5
    assert (dev.gather(kept) == 1).all() and (x == 5).all()


@sizes
def test_an_alias_sees_the_writes_of_steps(dev, size):
    alias = numpy.asarray(x := np.ones(size))

    @pdev.function
    def double(x):
        x *= 2

    @pdev.function
    def add_to_closure():
        x[1:] += 1

    for turn in range(2):
        alias[:] = turn + 1
        double(x)
        assert alias[1] == 2 * turn + 2
        add_to_closure()
        assert alias[1] == 2 * turn + 3
        x[...] = dev.replicate(numpy.full(size, 7.0))
        assert alias[1] == 7


@sizes
def test_gradients_flow_through_an_exposed_array(size):
    alias, w = numpy.asarray(x := np.zeros(size)), np.ones(size)
    with pdev.GradientTape() as tape:
        tape.watch(w)
        x[...] = w * 3
        total = (x[1:] * w[1:]).sum()
    assert alias[0] == 3
    assert_array_equal(tape.gradient(total, w)[:2], [0, 6])


def test_a_write_through_an_alias_cannot_lose_a_gradient():
    alias = numpy.asarray(x := np.ones(3))
    with pdev.GradientTape() as tape, pytest.raises(TypeError, match="would lose the gradient"):
        tape.watch(x)
        alias[0] = 2
        x * x


def test_an_alias_does_not_wait_behind_a_function_that_waits_for_the_caller(dev):
    x, go = np.ones(LARGE).wait(), threading.Event()
    pending = dev.start(lambda part: go.wait(PATIENCE) and part.sum(), x)
    alias = numpy.asarray(x)
    alias[:] = 2
    x += 1
    go.set()
    assert dev.unpack(pending.join()) == [LARGE] * 2 and alias[0] == 3


@sizes
@pytest.mark.parametrize("view", ["x[1:]", "x.view('i8')", "np.split(x, 2)[1]", "np.atleast_2d(x)", "x.real"])
def test_a_view_of_an_exposed_array_is_an_array(view, size):
    alias = numpy.asarray(x := np.ones(size))
    found = eval(view, {"np": np, "x": x})
    alias[:] = 0
    assert type(found) is pdev.Array and not found.any()


def test_threads_that_write_always_get_a_writable_alias():
    x = np.ones(LARGE) * 2

    def write(start):
        for _ in range(10):
            x[start::4] += 1
            numpy.asarray(x)[start] += 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert x[:5].tolist() == [22, 22, 22, 22, 12]


def test_an_alias_outlives_its_array_and_its_device(dev):
    alias = numpy.asarray(np.ones(LARGE) * 2)
    dev.close()
    alias += 1
    assert (alias == 3).all()


@pytest.mark.parametrize("name", ["sort", "cumsum", "round"])
def test_a_large_host_array_is_divided_and_not_copied(name):
    host = numpy.random.default_rng(0).random((2000, 1000))
    call = operator.methodcaller(name, host, **({} if name == "round" else {"axis": 1}))
    call(np)
    with calls_of(ThreadPool, "map") as maps, tracing_memory():
        result = call(np)
        assert maps and tracemalloc.get_traced_memory()[1] < 1.5 * host.nbytes
    assert type(result) is pdev.Array
    assert_array_equal(result, call(numpy))


def use_inherited(connection, x, view, later):
    x += 1
    connection.send((float(view[0]), float((x * later + np.ones(len(x))).sum()), type(x + 1).__name__))


@sizes
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_uses_pending_arrays(size):
    later = np.ones(size) * 2
    x, (ours, theirs) = later * 2 + 1, multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=use_inherited, args=(theirs, x, x[1:], later))
    child.start()
    assert ours.poll(PATIENCE) and ours.recv() == (6, 13 * size, "Array")
    child.join()
    assert x[0] == 5


@contextlib.contextmanager
def recording(*action, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings(*action, **options)
        yield caught


@sizes
@pytest.mark.parametrize("call", [lambda x: 1 / x, lambda x: np.nanmean(x.reshape(2, -1) * np.nan, axis=0)])
@pytest.mark.parametrize("later", ["default", "always", "ignore"])
@pytest.mark.parametrize(
    ("action", "options"), [("ignore", {}), ("ignore", {"message": "divide by|Mean of"}), ("always", {})]
)
def test_a_warning_follows_the_filters_of_its_call(call, size, action, options, later):
    x = np.zeros(size)
    with recording(action, **options) as at_the_call:
        result = call(x)
        assert len(at_the_call) == (action == "always")
    with recording(later) as afterwards:
        result.wait()
    assert not afterwards


@sizes
@pytest.mark.parametrize("later", ["ignore", "error"])
def test_a_late_warning_is_neither_lost_nor_raised(size, later):
    with recording("default") as at_the_call:
        result = 1 / np.zeros(size)
    with recording(later):
        assert result[0] == np.inf
    assert [(str(each.message), each.filename) for each in at_the_call] == [
        ("divide by zero encountered in divide", __file__)
    ]


@sizes
@pytest.mark.parametrize(
    "line",
    [
        *("x + x[1:]", "x @ x[1:]", "x.reshape(7, 7)", "x[len(x)]", "x[:2] = x", "np.stack([x, x[1:]])", "x.sum(3)"),
        *("x &= x", "np.add(x, x, out=x[1:])", "np.cumsum(x, out=x[1:])", "x[np.array([len(x)])]", "x.shape = 7"),
        *("np.linalg.inv(x)", "x + 'a'", "np.zeros(-1)", "x.astype('nonsense')", "np.take(x, len(x))"),
    ],
)
def test_an_error_has_one_short_traceback(line, size):
    with pytest.raises(Exception) as wanted:
        exec(line, {"np": numpy, "x": numpy.ones(size)})
    with pytest.raises(wanted.type) as got:
        exec(line, {"np": np, "x": np.ones(size) * 1})
    files = [frame.filename for frame in traceback.extract_tb(got.tb)]
    ours = [file for file in files if file.endswith(".pxi") or file.startswith(str(ROOT / "parallel_device"))]
    assert "<string>" in files and len(ours) <= 3
    counts = ["".join(traceback.format_exception(each.value)).count("Traceback (") for each in (got, wanted)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", [name for name in dir(numpy.ndarray) if name[0] != "_" and name != "to_device"])
def test_an_array_has_numpys_members(name):
    ours, theirs = getattr(np.ones((2, 2)), name), getattr(numpy.ones((2, 2)), name)
    if callable(theirs):
        assert ours.__doc__ == theirs.__doc__
        with contextlib.suppress(ValueError):  # Before NumPy 2.4, they have none.
            assert inspect.signature(ours) == inspect.signature(theirs)
