"""Compiled, blocked and unfused execution against NumPy, bit for bit."""

import contextlib
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
from paths import patient_window
from support import PATIENCE, counted_passes, occupied, run_script, tracing_memory

import parallel_device as pdev
from parallel_device._compiler.launch import background, engine
from parallel_device._thresholds import thresholds

LENGTH = 2**16 + 4099
DTYPES = ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64", "complex128"]
UNARY = "negative positive absolute fabs square sqrt reciprocal floor ceil trunc rint isnan isinf isfinite invert"
UNARY += " logical_not exp tanh sign"
BINARY = "add subtract multiply divide copysign maximum minimum equal not_equal less less_equal greater greater_equal"
BINARY += " bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor floor_divide power arctan2"


@pytest.fixture(params=["auto", "blocked", "off"])
def dev(request, monkeypatch):
    """A device on each path, which compiles at first sight."""
    monkeypatch.setattr(thresholds, "hot", 0)
    with pdev.ParallelDevice(2, fusion=request.param) as device:
        device.mode = request.param
        yield device


@contextlib.contextmanager
def one_batch(dev):
    """The workers get all the ops of the block at once, however slowly they were dispatched."""
    with patient_window(), occupied(dev):
        yield
        dev.wait_status(timeout=0)


def awkward(dtype, seed, shape=LENGTH):
    """Random values, a third of them at the edges of the dtype."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        usual, edges = (
            rng.integers(0, 100, shape).astype(dtype),
            np.array([0, 1, info.min, info.max, info.max - 1], dtype),
        )
    else:
        info = np.finfo(dtype)
        usual = (rng.standard_normal(shape) * (1 + 1j if dtype.kind == "c" else 1)).astype(dtype)
        edges = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, info.max, info.smallest_subnormal, 0.5, 2.5], dtype)
    return np.where(rng.random(shape) < 1 / 3, rng.choice(edges, shape), usual)


def assert_same_bits(got, wanted):
    wanted = np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    got, wanted = (np.ascontiguousarray(each).reshape(-1) for each in (got, wanted))
    if got.dtype.kind == "c":
        got, wanted = got.view(got.real.dtype), wanted.view(wanted.real.dtype)
    if got.dtype.kind == "f":
        got, wanted = (np.where(np.isnan(each), np.nan, each) for each in (got, wanted))
    assert got.tobytes() == wanted.tobytes()


def check(dev, program, *arrays):
    """Run a program with all its ops in one window, and compare each device's results with NumPy's."""
    tensors = [dev.shard(array) for array in arrays]
    with np.errstate(all="ignore"):
        with one_batch(dev):
            results = program(*tensors)
        shards = zip(*(np.array_split(array, len(dev)) for array in arrays))
        expected = [program(*(part.copy("K") for part in parts)) for parts in shards]
    for components, wanted in zip(dev.unpack(results), expected, strict=True):
        for got, want in zip(components, wanted, strict=True):
            assert_same_bits(got, want)
    return results


def applicable(names, *dtypes):
    found = []
    for ufunc in (getattr(np, name) for name in names.split()):
        try:
            loop = ufunc.resolve_dtypes((*map(np.dtype, dtypes), None))
        except TypeError:
            continue
        found += [] if ufunc is np.power and loop[-1].kind in "iu" else [ufunc]
    return found


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_fused_call_has_numpys_bits(dev, dtype):
    def program(a, b):
        unary = [ufunc(a) for ufunc in applicable(UNARY, dtype)]
        return [*unary, *(ufunc(a, b) for ufunc in applicable(BINARY, dtype, dtype)), np.where(a != b, a, b)]

    check(dev, program, awkward(dtype, 0), awkward(dtype, 1))
    stats = dev.stats()
    assert (stats["ops_fused"] > 0) == (dev.mode != "off")
    # A kernel compiles whole or not at all, and NumPy computes some ufuncs of narrow dtypes in float16.
    assert (stats["kernels_compiled"] > 0) == (dev.mode == "auto") or np.dtype(dtype).itemsize in (1, 2, 16)


@pytest.mark.parametrize(
    "dtypes",
    [("int8", "uint8"), ("int64", "uint64"), ("int32", "float32"), ("bool", "float64"), ("float32", "float64")],
)
def test_mixed_dtypes_scalars_and_casts(dev, dtypes):
    def program(a, b):
        mixed = [ufunc(a, b) for ufunc in applicable(BINARY, *dtypes)]
        scalars = [a * 3, a * 0.1, 0.1 - b, a + np.float32(0.1), b < 3, a > 1, np.where(a, 1, 2.5), a + True]
        return (
            mixed + scalars + [(b + b).astype(dtype) for dtype in ("bool", "float32", "float64")] + [a.astype("int16")]
        )

    check(dev, program, awkward(dtypes[0], 2), awkward(dtypes[1], 3))


def test_comparison_with_an_integer_out_of_range(dev):
    check(dev, lambda a: [(a + a < 300) & (a > -1)], awkward("uint8", 2))


def test_broadcast_strided_and_transposed_operands(dev):
    def program(a, b):
        cube = a.reshape(-1, 10, 30)
        return [
            a * a[0] + a[:, :1] - 1,
            a[::-1, ::2] * b[:, 1::2] + 2,
            a.T * b.T + a.T,
            a.T[:, :160] * b[:160].T.copy() + 1,
            np.abs(cube.transpose(1, 0, 2) * cube[:, 0] + 1),
            cube[:, ::2, 1:] + cube[:, 1::2, :-1] * 2,
        ]

    results = check(dev, program, awkward("float64", 4, (523, 300)), awkward("float64", 5, (523, 300)))
    assert dev.unpack(results[2])[0].flags.f_contiguous


@pytest.mark.parametrize("tail", [0, 1, 63])
def test_outputs_that_are_written_past_the_cache(dev, tail):
    def program(a, b):
        return a * b - a, (a + b > 0) & (a < 1), (a - b).astype(np.float32)

    length = 2 * (thresholds.streamed_bytes // 16 + tail)
    a, b = awkward("float64", 0, length), awkward("float64", 1, length)
    check(dev, program, a, b)

    def into_slice(a, b):
        out = np.zeros_like(a)
        out[tail:] = a[tail:] * b[tail:] + 1
        return (out,)

    check(dev, into_slice, a, b)


@pytest.mark.parametrize("second", [np.copy, np.asfortranarray, lambda a: a[1:], lambda a: a[:1], lambda a: a[0, 0]])
def test_devices_whose_arrays_are_laid_out_differently(dev, second):
    def program(a):
        return (a * a + 1) / 3, (a - 2).max()

    first, gate = np.random.default_rng(0).random((300, 301)), threading.Event()
    parts = [first, second(first + 1)]
    x = dev.pack(parts)
    with one_batch(dev):
        dev.start(lambda: pdev.device_index() == 0 or gate.wait(PATIENCE))
        results = program(x)
        dev.start(gate.set)
    for components, part in zip(dev.unpack(results), parts):
        for got, wanted in zip(components, program(np.array(part))):
            assert_same_bits(got, wanted)
            assert got.strides == wanted.strides


def test_numpy_calls_between_compiled_segments(dev):
    def program(a, b):
        kept = np.log(a * b + 2) * a
        return [kept, np.where(kept > 0, np.exp(-kept * kept), np.tanh(b)) * a + np.sin(a) ** 2, np.clip(a * 2, b, 1)]

    check(dev, program, awkward("float32", 6), awkward("float32", 7))


@pytest.mark.parametrize("length", [2**15, LENGTH, 2**18 + 7])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_trailing_reductions(dev, dtype, length):
    def program(a, b):
        kept = a - b
        kept_sum = kept.sum()
        whole = [getattr(a * b - 3, name)() for name in ("sum", "mean", "max", "any", "var", "argmin")]
        return [kept, kept_sum, *whole, np.tanh(a * 2).sum(), (a[::-1] * 2).sum(), (a * -0.0 * a).sum()]

    check(dev, program, *(np.random.default_rng(8).standard_normal((2, length)) * 50).astype(dtype))


@pytest.mark.parametrize("options", [{"axis": 1}, {"axis": -1, "keepdims": True}, {"axis": 0}, {"axis": None}])
def test_reductions_along_axes(dev, options):
    def program(a):
        plain = [getattr(np, name)(a * a[0] + 1, **options) for name in ("sum", "mean", "min", "argmax", "std")]
        return [*plain, (a.T * 2).sum(**options), (a[:, 1:] + 1).sum(**options)]

    check(dev, program, np.random.default_rng(9).standard_normal((2101, 37)))


def test_the_sign_of_an_extreme_zero_is_numpys(dev):
    signs = np.random.default_rng(12).choice([-1.0, 1.0], LENGTH)
    check(dev, lambda a: [(a * 0.0).max(), (a * 0.0).min(), (a * -0.0).max()], signs)


def test_writes_end_a_group(dev):
    def program(u, v):
        u[1:-1] = 0.5 * (v[2:] + v[:-2])
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        v += u * 2
        np.multiply(u + 1, 3, out=v[::-1])
        narrow = u.astype(np.float32)
        narrow[:] = u * v
        return [u, v, narrow]

    check(dev, program, awkward("float64", 10), awkward("float64", 11))


FLAGGED = {
    "divide": lambda x: np.where(x > 9, 1 / (x - 1), x) + 1,
    "invalid": lambda x: (np.sqrt(x - 2) > 0) | True,
    "over": lambda x: [x * 1e308 * 10, x + 1][1],
    "under": lambda x: (x * 1e-308 * 1e-10 + 1).sum(),
}


@pytest.mark.parametrize("flag", FLAGGED)
@pytest.mark.parametrize("position", [0, -1])
def test_flags_are_raised_even_by_results_that_nothing_uses(dev, flag, position):
    data = np.full(LENGTH, 1.0 if flag in ("over", "under") else 3.0)
    data[position] = 1
    x = dev.shard(data)
    with np.errstate(**{flag: "raise"}), one_batch(dev):
        FLAGGED[flag](x)
    with pytest.raises(FloatingPointError, match=flag):
        dev.wait()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with np.errstate(**{flag: "warn"}):
            FLAGGED[flag](x)
        dev.wait()
    assert {flag in str(warning.message) for warning in caught} == {True}


def test_an_error_stays_with_its_own_op(dev):
    x = dev.shard(np.zeros(LENGTH))
    with one_batch(dev):
        before = x + 1
        with np.errstate(divide="raise"):
            bad = before / x
        dependent, after = bad * 2, before * 3
    assert (dev.gather(after) == 3).all()
    with pytest.raises(FloatingPointError) as caught:
        dependent.wait()
    assert "by divide" in caught.value.__notes__[0]


def test_comparing_nan_is_not_an_error(dev):
    with np.errstate(all="raise"):
        x = dev.shard(np.full(LENGTH, np.nan))
        assert not dev.gather((np.maximum(x, 1) + 1 < 2) & (x > 0)).any()


def test_chains_fuse_after_a_function_whose_result_was_unknown(dev):
    with one_batch(dev):
        result = np.sqrt(pdev.op(np.abs)(dev.shard(np.full(LENGTH, -4.0))) * 4) + 1
    assert (dev.gather(result) == 5).all()
    assert dev.stats()["ops_fused"] == (0 if dev.mode == "off" else 3)


def stencil(a, b):
    b[1:-1] = 0.5 * (a[2:] + a[:-2])
    return b


@pytest.mark.parametrize(
    ("program", "unfused"),
    [
        (lambda a, b: np.exp(a * b + 1) / 2, 4),
        (lambda a, b: ((a - b) * a).sum(), 3),
        (lambda a, b: (a * b + 1).max(), 3),
        (stencil, 3),
    ],
)
def test_a_formula_takes_one_pass(dev, program, unfused, tmp_path):
    a, b = dev.shard(np.ones(LENGTH)), dev.shard(np.ones(LENGTH))
    with counted_passes(dev, tmp_path) as passes, one_batch(dev):
        result = program(a, b)
    assert len(passes) == (unfused if dev.mode == "off" else 1), passes
    assert_same_bits(dev.unpack(result)[1], program(*np.ones((2, LENGTH // 2))))


def test_a_fault_of_the_compiler_costs_one_warning_and_no_result():
    result = run_script("""
        from parallel_device._compiler.launch.engine import Engine
        Engine.launch = lambda *args, **kwargs: {}["bug"]
        with pdev.ParallelDevice(1) as dev:
            x = dev.shard(np.ones(2**18))
            print([dev.gather(x * scale + 1).mean().item() for scale in (1, 2, 3)])
    """)
    assert result.stdout == "[2.0, 3.0, 4.0]\n"
    assert result.stderr.count("The compiler of parallel_device failed (KeyError('bug'))") == 1


def test_a_fault_of_the_compiler_fails_these_tests(monkeypatch):
    monkeypatch.setattr(engine.Engine, "launch", lambda *args, **kwargs: {}["bug"])
    with pdev.ParallelDevice(1) as dev, pytest.raises(UserWarning, match="compiler"):
        (dev.shard(np.ones(2**18)) * 2 + 1).wait()


def test_only_hot_plans_compile_and_new_scalars_or_lengths_do_not_recompile(monkeypatch):
    monkeypatch.setattr(thresholds, "hot", 2**24)
    monkeypatch.setattr(background, "has_started", lambda: True)
    with pdev.ParallelDevice(2) as dev:

        def run(length, scale):
            x = dev.shard(np.ones(length))
            with one_batch(dev):
                result = (x * scale + 1) * x - scale
            assert (dev.gather(result) == 1).all()
            background.finish()
            return dev.stats()["kernels_compiled"]

        assert run(2**20, 2.0) == 0
        assert [run(2**20, 2.0) for _ in range(10)][-1] == 1
        assert run(2**19 + 1, 7.5) == 1


def test_temporaries_are_never_materialised():
    with pdev.ParallelDevice(2, fusion="blocked") as dev:
        a = dev.shard(np.ones(2**23))
        with tracing_memory():
            with one_batch(dev):
                result = np.sqrt(a * a + a) * a + (a - 3) / (a + 2.0)
            result.wait()
            assert tracemalloc.get_traced_memory()[1] < 1.3 * 8 * 2**23


def test_without_llvmlite_the_blocked_path_serves():
    result = run_script("""
        import sys
        sys.modules["llvmlite"] = None
        with pdev.ParallelDevice(2) as dev:
            x = dev.shard(np.ones(2**22))
            means = {float(pdev.all_reduce((x * 2 + 1).sum())) / 2**22 for _ in range(9)}
            print(means, dev.stats()["kernels_compiled"])
    """)
    assert result.stdout == "{3.0} 0\n", result.stderr
