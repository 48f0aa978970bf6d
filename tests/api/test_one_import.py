"""``parallel_device.numpy`` and the default device. NumPy is the oracle: each script runs under both imports."""

import contextlib
import importlib
import io
import pickle
import textwrap
import tracemalloc

import numpy
import pytest
from support import ROOT, needs_quick_mypy, run_python, run_script, tracing_memory

import parallel_device as pdev
import parallel_device.numpy as np

SCRIPTS = {
    "imports": """
        import MODULE.linalg, MODULE.lib.recfunctions
        from MODULE import fft, emath, pi
        from MODULE.lib.stride_tricks import sliding_window_view, as_strided
        from MODULE.polynomial.chebyshev import chebval
        from MODULE.typing import NDArray
        exec("from MODULE import *; print(sqrt(arange(3)), random.default_rng(0).random(2), linalg.norm(ones(4)))", {})
        x = np.arange(6.0)
        print(sliding_window_view(x, 3).sum(1), as_strided(x, (2, 2), (8, 8)), chebval(x, [1, 2]), emath.sqrt(-x))
        print(fft.fftfreq(4), pi, np.__version__, NDArray[np.float64] is not None, np.newaxis, hasattr(np, "nope"))
    """,
    "creation": """
        for x in (np.zeros(3), np.ones((2, 2), int), np.full((2,), 7), np.eye(2), np.linspace(0, 1, 3), np.array(3),
                  np.ones((300, 300), np.int8, "F"), np.full(70_000, 2.5, dtype="f4"), np.zeros(shape=(2, 1)),
                  np.array(["a", "bc"]), np.r_[1:3, np.ones(2)], np.c_[[1, 2], [3, 4]], np.mgrid[:2, :3],
                  np.fromiter(range(3), float), np.zeros(2, "i4,f4"), np.arange(np.arange(4).sum()), np.empty(0),
                  np.zeros(np.arange(3).max()), np.linspace(0, np.ones(2).sum(), 3), np.indices((2, 2))):
            x[...] = x.copy()
            print(x, x.dtype, x.shape, x.flags.f_contiguous)
        x = np.arange(3.0)
        print(np.array([x[0], 5]), np.array([x, x]), np.sum([x, x], 0), np.asarray(x) is x, *np.ogrid[:2, : x.max()])
        print(*np.meshgrid([1, 2], [3]), *np.nonzero([[0, 1]]), np.linalg.eigh([[2.0]]).eigenvalues)
    """,
    "aliases": """
        host = numpy.zeros(4)
        np.asarray(host)[0] = 1
        np.reshape(host, (2, 2))[0, 1] = 2
        np.split(host, 2)[1][0] = 3
        np.array(host)[3] = 4
        np.cumsum(numpy.ones(1), out=host[3:])[0] += 1
        memory = bytearray(2)
        np.frombuffer(memory, np.uint8)[1] = 9
        print(host, memory, np.asarray(host) is host)
    """,
    "objects and masks": """
        x = np.arange(4.0)
        print(np.empty(2, object), np.full(2, None), np.array([x[0], None]), np.array(x, dtype=object))
        print(np.zeros(40_000, object)[0], np.zeros_like(x, dtype=object), np.concatenate([x, np.array([None])]))
        masked = np.ma.masked_where(x > 1, x)
        print(masked, masked.mean(), np.ma.array(x, mask=x < 1).sum(), np.sum(masked), np.ma.masked_invalid(x))
    """,
    "types": """
        x = np.ones(3, np.float32)
        for value in (x, x.sum(), x.argmax(), x.any(), np.array(1.0), numpy.ones(2), numpy.float32(1), 1.0):
            kinds = np.ndarray, np.generic, np.floating, np.float32, np.float64, np.integer, np.bool_, np.number
            print([isinstance(value, kind) for kind in kinds], np.isscalar(value))
        print(x.dtype == np.float32, np.float32 == x.dtype, x.dtype.type == np.float32, x.dtype != np.int8, np.float32)
        print(np.issubdtype(x.dtype, np.floating), np.issubdtype(np.int8, np.floating), {np.float32: 1}[x.dtype.type])
        print(repr(np.float64(x.sum())), np.int8(x), repr(np.uint8(3)), np.finfo(np.float32).eps, np.iinfo(np.int8).max)
        print(np.dtype(np.str_), np.dtype([("a", np.int16)]), np.result_type(np.int8, x))
        print(np.isdtype(x.dtype, np.float32))
        print(x.sum(dtype=np.float64).dtype, np.add(x, x, dtype=np.float64).dtype, x.view(np.int32), x.view(np.ndarray))
        print(np.datetime64("2020-01-02"), np.double is np.float64, pickle.loads(pickle.dumps(np.int8)), np.ndarray(0))
        print(np.zeros(1, np.bool_), np.dtype(np.datetime64), np.can_cast(np.int8, np.int16), x.astype(np.complex64))
    """,
    "subclasses": """
        class Tagged(np.ndarray, collections.abc.Sized):
            def __new__(cls, shape):
                return super().__new__(cls, shape)
        tagged = Tagged(2)
        tagged[:] = 1
        print(Tagged.__bases__[0] is numpy.ndarray, isinstance(tagged, np.ndarray), isinstance(np.ones(2), Tagged))
        print(repr(tagged + 1), repr(tagged.view(np.ndarray)), type(tagged.view(np.ndarray) + 1))
    """,
    "callbacks": """
        seen = set()
        def note(value):
            seen.add(type(np.zeros(1)))
            return value
        x = np.arange(6.0).reshape(2, 3)
        print(np.apply_along_axis(lambda row: note(np.array([row.sum(), 1])), 1, x), np.vectorize(note)(x))
        print(np.fromfunction(lambda i, j: note(i + j), (2, 2)), np.piecewise(x, [x > 2], [note, -1]))
        @np.vectorize(otypes=[float])
        def half(value):
            return note(value / 2)
        print(half(x), np.apply_over_axes(np.sum, x, [0]), np.pad(x, 1), seen)
    """,
    "generators": """
        for rng in (np.random.default_rng(1), np.random.Generator(np.random.Philox(1)), np.random.RandomState(1)):
            x = np.arange(12.0).reshape(6, 2)
            rng.shuffle(x[1:])
            print(x, rng.permutation(x), rng.normal(x[0], 1), rng.choice(5, 2, False, np.full(5, 0.2)), rng.random())
            print(rng.multivariate_normal(np.zeros(2), np.eye(2), 2), rng.choice(x[:, 0]), rng.permutation(3))
            again = pickle.loads(pickle.dumps(rng))
            print(again.random(2), rng.random(2), isinstance(again, type(rng)), str(rng))
        rng = np.random.default_rng(2)
        print(rng.random(out=x) is x, x, rng.permuted(x, axis=1, out=x))
        print(rng.spawn(1)[0].integers(9, size=2, dtype=np.int8))
        print(np.random.default_rng(rng) is rng, rng.random(2, np.float32))
    """,
    "global random state": """
        np.random.seed(4)
        state, rows = np.random.get_state(), [np.zeros(1), np.ones(1), np.ones(2)]
        np.random.shuffle(rows)
        print(np.random.rand(2), numpy.random.rand(2), np.random.randint(5), np.random.randn(2), *rows)
        np.random.set_state(state)
        print(np.random.sample(2), np.random.choice(["a", "b"], 3))
    """,
    "libraries": """
        from scipy import optimize, sparse, stats
        from sklearn.cluster import KMeans
        from sklearn.utils import check_random_state
        rng, legacy = np.random.default_rng(0), np.random.RandomState(0)
        print(stats.norm.rvs(size=2, random_state=rng), sparse.random(4, 4, 0.5, random_state=rng).sum())
        print(check_random_state(legacy) is legacy, KMeans(2, random_state=legacy).fit(rng.random((9, 2))).labels_)
        print(optimize.minimize(lambda v: np.sum((v - np.arange(2)) ** 2), np.ones(2)).x.round(3))
    """,
    "files": """
        x = np.arange(6.0).reshape(2, 3)
        np.save("x.npy", x), np.savez("x.npz", a=x), np.savetxt("x.txt", x)
        np.load("x.npy", mmap_mode="r+")[0, 0] = 9
        mapped = np.load("x.npy", mmap_mode="r")
        with np.load("x.npz") as archive:
            print(mapped + 1, mapped.flags.writeable, archive["a"], *np.loadtxt("x.txt", unpack=True))
    """,
    "testing": """
        x = np.arange(3.0)
        np.testing.assert_equal({"a": [x, x.sum()]}, {"a": [[0, 1, 2], 3]})
        np.testing.assert_array_equal(x, x, strict=True)
        for check in (np.testing.assert_allclose, np.testing.assert_equal, np.testing.assert_almost_equal):
            try:
                check(x, x + 1)
            except AssertionError as error:
                print(error)
    """,
}


@pytest.fixture(autouse=True)
def default(dev):
    pdev.set_default_device(dev)
    yield
    pdev.set_default_device(None)


def output(script, module):
    source = "import collections.abc, pickle, numpy, MODULE as np\n" + textwrap.dedent(script)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(source.replace("MODULE", module), {"__name__": "script"})
    return printed.getvalue()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_prints_the_same_under_both_imports(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert output(SCRIPTS[name], "parallel_device.numpy") == output(SCRIPTS[name], "numpy")


@pytest.mark.parametrize(
    "call",
    """np.zeros(3); np.empty((300,300)); np.array([1,2]); np.array(numpy.ones(2)); np.arange(5); np.linspace(0,1);
    np.mgrid[:2,:2]; np.fft.fftfreq(4); np.random.rand(2); np.random.default_rng(0).choice(9,2); np.eye(2);
    np.random.RandomState(0).permutation(3); np.load("x.npy"); np.load("x.npy","r"); np.load("x.npz")["a"];
    np.loadtxt(["1 2","3 4"]); np.meshgrid([1],[2])[0]; np.vectorize(abs)([1]); np.fromfunction(np.add,(2,2));
    np.zeros_like([1]); np.empty(2,device=dev); np.arange(2,device=dev); np.asarray([1],device=dev)""".split(";"),
    ids=str.strip,
)
def test_what_is_made_is_a_replicated_tensor(call, dev, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numpy.save("x.npy", numpy.eye(2))
    numpy.savez("x.npz", a=numpy.eye(2))
    made = eval(call.strip())
    assert made.device is dev and made.is_replicated


def test_a_fresh_result_is_placed_and_written_without_a_copy():
    rng = np.random.default_rng(0)
    with tracing_memory():
        x = rng.random(2**20)
        x[0] = 1
        x.wait()
        assert tracemalloc.get_traced_memory()[1] < 1.5 * x.nbytes


def test_inside_a_function_it_is_plain_numpy(dev):
    def kinds():
        return all(type(x) is numpy.ndarray for x in (np.ones(10**5), np.array([1]), np.random.rand(1), np.r_[:2]))

    assert dev.gather(dev.run(kinds)).all()


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "parallel_device/numpy").glob("[a-z]*")))
@pytest.mark.filterwarnings("ignore")
def test_a_submodule_has_numpys_names(name):
    ours, numpys = map(importlib.import_module, (f"parallel_device.numpy.{name}", f"numpy.{name}"))
    assert ours is getattr(np, name)
    assert all(hasattr(ours, each) for each in getattr(numpys, "__all__", ()))


def test_ufuncs_are_numpys_own_and_functions_pickle():
    assert np.add is numpy.add
    for function in (np.zeros, np.linalg.norm, np.random.rand):
        assert pickle.loads(pickle.dumps(function)) is function
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("parallel_device.numpy.nope")


def test_earlier_tensors_stay_where_they_are(dev):
    x = np.ones(2)
    with pdev.ParallelDevice(1) as other:
        pdev.set_default_device(other)
        assert (np.ones(2).device, np.array([x, x]).device) == (other, dev)
    with pytest.raises(TypeError, match="ParallelDevice or None"):
        pdev.set_default_device(2)


@pytest.mark.parametrize(("setting", "count"), [(" 3 ", 3), ("cpu:0, CPU:1", 2)])
def test_the_default_device_opens_on_use_and_again_after_a_close_or_fork(setting, count, monkeypatch):
    monkeypatch.setenv("PARALLEL_DEVICE", setting)
    result = run_script("""
        import os, threading, parallel_device.numpy as np
        print(threading.active_count(), len(first := np.ones(2).device), first is pdev.default_device())
        first.close()
        np.ones(2).wait()
        if (child := os.fork()) == 0:
            os._exit(int(np.ones(7).sum()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert result.stdout == f"1 {count} True\n7\n", result.stderr


@pytest.mark.parametrize("setting", ["0", "-1", "many", "cpu:0,"])
def test_a_bad_setting_names_the_variable(setting, monkeypatch):
    pdev.set_default_device(None)
    pdev.default_device().close()
    monkeypatch.setenv("PARALLEL_DEVICE", setting)
    with pytest.raises(ValueError, match="PARALLEL_DEVICE"):
        np.ones(2)


@needs_quick_mypy
def test_editors_see_numpys_types(tmp_path):
    (program := tmp_path / "typed.py").write_text("""
from typing import assert_type
import numpy
import parallel_device.numpy as np
from parallel_device.numpy.random import default_rng

assert_type(default_rng(0), numpy.random.Generator)
assert_type(np.random.default_rng(0).random(), float)
assert_type(np.float32(1), numpy.float32)
""")
    result = run_python("-m", "mypy", "--follow-imports=silent", program, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_comparisons_of_whole_arrays_give_pythons_bool():
    x = np.arange(3.0)
    assert np.allclose(x, x) is True
    assert np.array_equal(x, x + 1) is False


@pytest.mark.parametrize("name", ["mean", "std", "sum", "median", "min"])
def test_a_library_that_compares_functions_knows_ours(name):
    stats, ours, theirs = pytest.importorskip("scipy.stats"), getattr(np, name), getattr(numpy, name)
    assert ours in {theirs} and theirs in {ours} and ours != numpy.prod and ours != np.prod
    x = numpy.random.default_rng(0).normal(size=5000)
    found, wanted = (stats.binned_statistic(x, x, each, 10).statistic for each in (ours, theirs))
    assert found.tobytes() == wanted.tobytes()
