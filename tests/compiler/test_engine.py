"""Both renderers against NumPy, bit for bit."""

import functools
import sys
import threading

import numpy as np
import pytest
from programs import kernels_of, record, run_line

from parallel_device._compiler.launch import background, native
from parallel_device._compiler.launch.engine import Engine
from parallel_device._compiler.passes.lower import lower
from parallel_device._ir.metadata import meta_of
from parallel_device._runtime.buffer_pool import BufferPool
from parallel_device._thresholds import thresholds

LENGTH = 2**15 + 4099
DTYPES = ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64", "complex128"]
UNARY = "negative positive absolute fabs square sqrt reciprocal floor ceil trunc rint isnan isinf isfinite invert"
UNARY += " logical_not exp tanh sign log"
BINARY = "add subtract multiply divide copysign maximum minimum equal not_equal less less_equal greater greater_equal"
BINARY += " bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor floor_divide remainder power arctan2"


@pytest.fixture(params=["native", "blocked", "native team", "blocked team"])
def engine(request, monkeypatch):
    """It compiles at first sight, and cuts even these arrays into several tiles."""
    if is_native := "native" in request.param:
        pytest.importorskip("llvmlite")
    monkeypatch.setattr(thresholds, "hot", 0)
    monkeypatch.setattr(thresholds, "tile", 2**13)
    lower.cache_clear()
    engine = Engine(is_native, 2**28, 3 if "team" in request.param else 1)
    engine.is_native = is_native
    engine.launch = functools.partial(engine.launch, together="team" in request.param)
    yield engine
    engine.pool.close()
    lower.cache_clear()


def prepare(function, *arrays):
    program, inputs, results = record(function, *arrays)
    schedule = lower(program, tuple(meta_of(each) if hasattr(each, "dtype") else type(each) for each in inputs))
    return program, schedule, program.registers(inputs), results


def assert_same_bits(got, wanted):
    assert (type(got), meta_of(got)) == (type(wanted), meta_of(wanted))
    got, wanted = (np.ascontiguousarray(each).reshape(-1) for each in (got, wanted))
    if got.dtype.kind == "c":
        got, wanted = got.view(got.real.dtype), wanted.view(wanted.real.dtype)
    if got.dtype.kind == "f":
        got, wanted = (np.where(np.isnan(each), np.nan, each) for each in (got, wanted))
    np.testing.assert_array_equal(got.view(np.uint8), wanted.view(np.uint8))


def check(engine, function, *arrays, replays=0):
    """Compare a function's results with NumPy's, and return its kernels."""
    program, schedule, registers, results = prepare(function, *arrays)
    expected = registers.copy()
    with np.errstate(all="ignore"):
        for line in program.nodes:
            run_line(line, expected)
        for stage in schedule:
            if isinstance(stage, int):
                run_line(program.nodes[stage], registers)
            elif not engine.launch(stage, registers, lambda flags: False):
                replays -= 1
                for number in stage.nodes:
                    run_line(program.nodes[number], registers)
        for register in results:
            assert_same_bits(registers[register], expected[register])
    assert replays == 0
    assert kernels_of(schedule)
    return kernels_of(schedule)


def flags_of(engine, function, *arrays):
    _, (kernel,), registers, _ = prepare(function, *arrays)
    raised = set()
    stands = engine.launch(kernel, registers, lambda flags: raised.update(flags) or True)
    assert stands == (not raised) == all(registers[register] is not None for register in kernel.stores)
    assert engine.kernels_compiled >= engine.is_native
    return raised


def awkward(dtype, seed, shape=LENGTH):
    """Random values, a third of them at the edges of the dtype."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        usual, edges = rng.integers(0, 100, shape).astype(dtype), [0, 1, info.min, info.max, info.max - 1]
    else:
        info = np.finfo(dtype)
        usual = (rng.standard_normal(shape) * (1 + 1j if dtype.kind == "c" else 1)).astype(dtype)
        edges = [0.0, -0.0, np.nan, np.inf, -np.inf, info.max, info.smallest_subnormal, 0.5, 2.5]
    return np.where(rng.random(shape) < 1 / 3, rng.choice(np.array(edges, dtype), shape), usual)


def applicable(names, *dtypes, half=True):
    """The ufuncs that take these dtypes. A loop in half precision would keep the whole kernel from compiling."""
    for ufunc in (getattr(np, name) for name in names.split()):
        try:
            loop = ufunc.resolve_dtypes((*map(np.dtype, dtypes), None))
        except TypeError:
            continue
        if not (ufunc is np.power and loop[-1].kind in "iu") and (half or np.float16 not in loop):
            yield ufunc


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_map_has_numpys_bits(engine, dtype):
    half = dtype == "float16"

    def function(a, b):
        unary = [ufunc(a) for ufunc in applicable(UNARY, dtype, half=half)]
        binary = [ufunc(a, b) for ufunc in applicable(BINARY, dtype, dtype, half=half)]
        return [*unary, *binary, np.where(a != b, a, b), np.clip(a, b, a)]

    assert len(check(engine, function, awkward(dtype, 0), awkward(dtype, 1))) == 1
    assert engine.kernels_compiled == (engine.is_native and dtype not in ("float16", "complex128"))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8"])
def test_ops_that_cast_to_float16_are_left_to_numpy(engine, dtype):
    check(engine, lambda a: [ufunc(a) for ufunc in applicable(UNARY, dtype, half=True)], awkward(dtype, 0))


@pytest.mark.parametrize(
    "dtypes",
    [("int8", "uint8"), ("int64", "uint64"), ("int32", "float32"), ("bool", "float64"), ("float32", "float64")],
)
def test_mixed_dtypes_scalars_and_casts(engine, dtypes):
    def function(a, b):
        mixed = [ufunc(a, b) for ufunc in applicable(BINARY, *dtypes, half=False)]
        scalars = [a * 3, a * 0.1, 0.1 - b, a + np.float32(0.1), b < 3, a > 1, np.where(a, 1, 2.5), a + True]
        return mixed + scalars + [(b + b).astype(dtype) for dtype in ("bool", "float32", "float64")]

    check(engine, function, awkward(dtypes[0], 2), awkward(dtypes[1], 3))
    assert engine.kernels_compiled == engine.is_native


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("target", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_floats_cast_to_integers(engine, source, target):
    info = np.iinfo(target)
    fitting = (np.random.default_rng(0).uniform(info.min, info.max, LENGTH) * 0.999).astype(source)
    is_left_to_numpy = target in ("uint32", "uint64")  # Its own loops differ on values that do not fit these.
    check(engine, lambda a: [(a * 1).astype(target) + 1], fitting, replays=is_left_to_numpy and not engine.is_native)
    assert engine.kernels_compiled == engine.is_native
    check(engine, lambda a: [(a * 1).astype(target) + 1], awkward(source, 0), replays=is_left_to_numpy)
    fitting[-1] = np.nan
    assert is_left_to_numpy or flags_of(engine, lambda a: [(a * 1).astype(target) + 1], fitting) == {"invalid"}


def test_python_ints_are_converted_as_numpy_converts_them(engine):
    odd = 2**60 + 2**36 + 1  # Rounded to a double first, it gives another float32.
    check(engine, lambda a: [np.where(a > 0, a, odd), a + odd], awkward("float32", 0), replays=1)
    check(engine, lambda a: [(a + a < 300) & (a > -1)], awkward("uint8", 2), replays=1)
    check(engine, lambda a: [np.clip(a + a, -5, 300)], awkward("uint8", 2), replays=1)
    _, (kernel,), registers, _ = prepare(lambda a: [a + a + 300], awkward("uint8", 2))
    assert not engine.launch(kernel, registers, lambda flags: False)


LAYOUTS = {
    "broadcast": lambda a, b: a * a[0] + a[:, :1] - 1,
    "strided": lambda a, b: a[::-1, ::2] * b[:, 1::2] + 2,
    "transposed": lambda a, b: a.transpose() * b.transpose() + a.transpose(),
    "mixed orders": lambda a, b: a[:300].transpose() * b[:300] + 1,
    "three loops": lambda a, b: a[:9, None, ::2] * b[None, :40, 1::2] + 1,
    "long rows": lambda a, b: np.exp(a[:3, :1, None] * b[None, :40]) + 1,
    "short rows": lambda a, b: np.exp(a[:, :20, None] * b[0, :3]) + np.sin(a[:, :20, None]),
    "a view of a result": lambda a, b: (a * b)[1:, ::3] * 2 + 1,
    "calls on strided inputs": lambda a, b: np.exp(a[:, ::2]) * np.arctan2(b[:, ::2], a[0, ::2]),
    "a call on reversed inputs": lambda a, b: np.exp(a[::-1, ::-1]) * 2 + b,
    "a broadcast exponent": lambda a, b: np.power(a * 2, b[:, :1]) + 1,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(engine, layout):
    a, b = awkward("float64", 4, (523, 300)), awkward("float64", 5, (523, 300))
    check(engine, lambda a, b: [LAYOUTS[layout](a, b)], a, b)
    check(engine, lambda a, b: [LAYOUTS[layout](a, b)], np.asfortranarray(a), b[::-1])


def test_numpys_loops_run_inside_one_kernel(engine):
    def function(a, b, k):
        kept = np.log(a * b + 2) * a
        mixed = np.where(kept > 0, np.exp(-kept * kept), np.tanh(np.tanh(b))) * a + np.power(np.sin(a), 2)
        return [
            kept,
            mixed,
            np.clip(a * 2, b, 1),
            np.power(a, 0.5),
            np.exp(k) + np.cos(k % 7),
            np.arctan2(np.exp(a), k),
        ]

    assert len(check(engine, function, awkward("float32", 6), awkward("float32", 7), awkward("int32", 8))) == 1
    assert engine.kernels_compiled == engine.is_native


@pytest.mark.parametrize("tail", [0, 1, 63])
def test_outputs_that_are_written_past_the_cache(engine, tail):
    def into_slice(a, b, out):
        out[tail:] = a[tail:] * b[tail:] + 1
        return [out]

    a, b = (awkward("float64", seed, thresholds.streamed_bytes // 16 + tail) for seed in (0, 1))
    check(engine, lambda a, b: [a * b - a, (a + b > 0) & (a < 1), (a - b).astype(np.float32)], a, b)
    check(engine, into_slice, a, b, np.zeros_like(a))


@pytest.mark.parametrize("length", [2**14, LENGTH, 2**18 + 7])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_whole_reductions(engine, dtype, length):
    def function(a, b):
        kept = a - b
        whole = [
            kept,
            np.sum(kept),
            *[each(a * b - 3) for each in (np.sum, np.mean, np.max, np.any, np.var, np.argmin)],
        ]
        return [*whole, np.sum(np.tanh(a * 2)), np.sum(a[::-1] * 2), np.sum(a * -0.0 * a), np.min(np.exp(a / 99) + b)]

    kernels = check(engine, function, *(np.random.default_rng(8).standard_normal((2, length)) * 50).astype(dtype))
    assert sum(kernel.reduction is not None for kernel in kernels) >= 8


@pytest.mark.parametrize("options", [{"axis": 1}, {"axis": -1, "keepdims": True}, {"axis": 0}, {"axis": (1, 2)}, {}])
def test_reductions_along_axes(engine, options):
    def function(a):
        plain = [each(a * a[0] + 1, **options) for each in (np.sum, np.mean, np.min, np.std)]
        others = [a * a + 1, a.transpose() * 2, a[:, 1:] + 1, np.exp(a[:, :, 1:]) + 1]
        return plain + [np.sum(each, **options) for each in others]

    check(engine, function, np.random.default_rng(9).standard_normal((701, 3, 37)))


def test_an_extreme_zero_is_left_to_numpy(engine):
    signs = np.random.default_rng(12).choice([-1.0, 1.0], LENGTH)
    check(engine, lambda a: [np.max(a * 0.0), np.min(a * 0.0)], signs, replays=2)


def test_writes(engine):
    def function(u, v, narrow):
        u[1:-1] = 0.5 * (v[2:] + v[:-2])
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        v += u * 2
        np.multiply(u + 1, 3, out=v[::-1])
        narrow[:] = u * v
        np.exp(u[1:] * v[1:], out=narrow[1:])
        return [u, v, narrow]

    kernels = check(engine, function, awkward("float64", 10), awkward("float64", 11), np.zeros(LENGTH, "f4"))
    assert sum(kernel.write is not None for kernel in kernels) == 6


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("is_reported", [False, True])
def test_a_write_takes_its_bases_buffer_only_if_nothing_else_can_see_it(engine, is_shared, is_reported):
    def function(a, out):
        out[1:] = 1 / a + 1
        return [out]

    _, (kernel,), registers, (result,) = prepare(function, np.zeros(LENGTH), np.full(LENGTH + 1, 7.0))
    address, view = registers[~1].ctypes.data, registers[~1][:] if is_shared else np.array([7])
    assert engine.launch(kernel, registers, lambda flags: is_reported) != is_reported
    assert (view == 7).all()
    assert (registers[result] is None, registers[~1] is None) == (is_reported, not is_reported)
    if not is_reported:
        assert registers[result][:2].tolist() == [7, np.inf]
        assert (registers[result].ctypes.data == address) != is_shared


FLAGGED = [
    ("divide", 3, lambda x: [np.where(x > 9, 1 / (x - 1), x) + 1]),
    ("divide", 3, lambda x: [np.sign(np.tanh(1 / (x - 1))) + 1]),
    ("divide", 3, lambda x: [np.tanh(np.log(x - 1)) + 1]),
    ("invalid", 3, lambda x: [(np.sqrt(x - 2) > 0) | True]),
    ("over", 0, lambda x: [x * 1e308 * 10, x + 1][1:]),
    ("over", 0, lambda x: [(x * 1e300).astype("f4") > 0]),
    ("under", 0, lambda x: [np.sum(x * 1e-308 * 1e-10 + 1)]),
]


@pytest.mark.parametrize(("flag", "harmless", "function"), FLAGGED)
def test_flags_are_raised_even_by_results_that_nothing_uses(engine, flag, harmless, function):
    assert flags_of(engine, function, np.full(LENGTH, float(harmless))) == set()
    for position in (0, -1):
        data = np.full(LENGTH, float(harmless))
        data[position] = 1
        assert flags_of(engine, function, data) == {flag}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_comparing_nan_raises_no_flag(engine, dtype):
    def function(x):
        return [(np.maximum(x, 1) + 1 < 2) & (x >= 0), np.isfinite(x), np.isinf(x), np.minimum(1, x), x != x]

    assert flags_of(engine, function, np.full(LENGTH, np.nan, dtype)) == set()


def test_an_array_in_another_layout_is_refused(engine):
    _, (kernel,), registers, _ = prepare(lambda a: [a * a + 1], np.ones((200, 200)))
    registers[~0] = registers[~0].T
    assert not engine.launch(kernel, registers, lambda flags: False)


def test_only_hot_kernels_compile_and_new_scalars_or_lengths_do_not_recompile(monkeypatch):
    monkeypatch.setattr(thresholds, "hot", 2**24)
    monkeypatch.setattr(background, "has_started", lambda: True)
    pytest.importorskip("llvmlite")
    engine = Engine(True, 2**26)

    def run(length, scale):
        check(engine, lambda x: [(x * scale + 1) * x - scale], np.ones(length))
        background.finish()
        return engine.kernels_compiled

    assert [run(2**20, 2.0) for _ in range(5)] == [0, 0, 0, 0, 1]
    assert run(2**19 + 1, 7.5) == 1


@pytest.mark.parametrize("obstacle", ["old", "no executable memory"])
def test_numpy_serves_where_llvmlite_cannot(monkeypatch, obstacle):
    def refuse():
        raise OSError("cannot allocate executable memory")

    binding = pytest.importorskip("llvmlite.binding")
    if obstacle == "old":
        monkeypatch.setattr(sys.modules["llvmlite"], "__version__", "0.44.0")
    else:
        monkeypatch.setattr(binding, "check_jit_execution", refuse)
    monkeypatch.setattr(thresholds, "hot", 0)
    monkeypatch.setattr(background, "_load_compiler", background._load_compiler.__wrapped__)
    native.bind.cache_clear()
    native.cache_entry_for.cache_clear()
    engine = Engine(True, 0)
    check(engine, lambda a: [a * a + 1], np.ones(LENGTH))
    assert engine.kernels_compiled == 0


def test_threads_share_an_engine(engine):
    barrier, right = threading.Barrier(4), []
    del engine.launch  # Only one thread at a time may lead the team.

    def work(seed):
        barrier.wait()
        for _ in range(10):
            check(engine, lambda a: [np.exp(a * a) - 5 * a], np.full(LENGTH, seed / 4))
        right.append(seed)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(right), engine.kernels_compiled) == (4, engine.is_native)


def test_the_pool_reuses_only_memory_that_nothing_can_see_and_stays_bounded():
    pool, byte = BufferPool(2**22), np.dtype(np.uint8)
    first = pool.allocate((2**20,), byte)
    address, view = first.ctypes.data, np.from_dlpack(first[5:])
    del first
    second = pool.allocate((2**20,), byte)
    assert second.ctypes.data != address
    del view
    assert pool.allocate((2**20,), byte).ctypes.data == address
    held = [pool.allocate((2**20,), byte) for _ in range(9)]
    del held
    assert pool.free_bytes == 2**22
