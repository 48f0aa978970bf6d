"""Machine code for short rows, strides and long formulas, against NumPy, and the memory that it may keep."""

import threading
import weakref

import numpy as np
import pytest
from support import bytes_of_small_objects, tracing_memory
from test_engine import LENGTH, awkward, check, flags_of, prepare

from parallel_device._compiler import kernel_cache
from parallel_device._compiler.launch import gil, native
from parallel_device._compiler.launch.engine import Engine
from parallel_device._compiler.passes import lower
from parallel_device._runtime.thread_pool import ThreadPool
from parallel_device._thresholds import thresholds

jit = pytest.importorskip("parallel_device._compiler.codegen.jit")


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(thresholds, "hot", 0)
    engine = Engine(True, 2**26)
    engine.is_native = True
    return engine


def block_of(kernel):
    return native.bind(kernel, 1, False).entry.signature.block


@pytest.mark.parametrize(("width", "dtype"), [(2, "f8"), (3, "f4"), (8, "i2"), (26, "f8"), (37, "u1"), (41, "f4")])
def test_short_rows(engine, width, dtype):
    def function(a, wide, row):
        mixed = (a - row) * wide[:, :1] + wide[:, 1 : width + 1] * wide[:, ::2] + wide[:, ::-2]
        return [mixed, (mixed > row) & (a < wide[:1, :1])]

    rows = LENGTH // width
    arrays = awkward(dtype, 0, (rows, width)), awkward(dtype, 1, (rows, 2 * width)), awkward(dtype, 2, width)
    (kernel,) = check(engine, function, *arrays)
    assert block_of(kernel) == ((width,) if width <= 40 else ())
    assert engine.kernels_compiled == 1


def into_columns(p, m, out):
    out[:, :, 1:4] = p[:, None] * p[None] + 1
    out[:, :, ::2] += np.exp(p[:, None] - p[None])
    return out


SHORT = {
    "pairs": lambda p, m, out: p[None] - p[:, None] + 1,
    "two short loops": lambda p, m, out: out[:, :, :3, None] * p[:, None, :] + m,
    "calls": lambda p, m, out: np.exp(out[:, :, :3]) * np.arctan2(p[:, None] - p[None], m[0]),
    "sums of rows": lambda p, m, out: np.sum(np.square(p[None] - p[:, None]), axis=2),
    "an extreme": lambda p, m, out: np.max(p[None] * p[:, None] + 1),
    "writes with gaps": into_columns,
}


@pytest.mark.parametrize("name", SHORT)
def test_programs_on_short_rows(engine, name):
    rng = np.random.default_rng(3)
    arrays = rng.random((181, 3)), rng.random((3, 3)), rng.random((181, 181, 5))
    assert all(map(block_of, check(engine, lambda *each: [SHORT[name](*each)], *arrays)))


@pytest.mark.parametrize("width", [3, 45])
@pytest.mark.parametrize("step", [1, 2])
def test_spare_lanes_raise_no_flag_and_touch_nothing(engine, width, step):
    def function(a, b):
        return [np.log(a[:, :-step:step] / b[:, :1] - 1) / (a[:, :-step:step] - b[:, 1:])]

    def write(a, b):
        a[:, :-step:step] = b[:, :1] * 2 + 1
        return [a]

    a, b = np.full((7001, (width + 1) * step), 3.0), np.ones((7001, 2))
    a[:, -1], b[::2] = 0, 2.5
    assert flags_of(engine, function, a, b) == set()
    check(engine, write, a, b)
    a[-1, -2 * step] = 2.5
    assert flags_of(engine, function, a, b) == {"divide"}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_shifts_signs_and_clips_of_integers(engine, dtype):
    def function(a, b):
        return [a << b, a >> b, a << 3, np.sign(a), np.conjugate(a), np.clip(a, 3, 50), np.clip(a, b, 9)]

    (kernel,) = check(engine, function, awkward(dtype, 4), awkward(dtype, 5))
    assert all(node.formula for node in kernel.exprs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_signs_and_clips_of_floats(engine, dtype):
    ends = [0.0, -0.0, 0.5, -1.0, np.nan, np.inf]

    def function(a):
        return [np.sign(a), np.signbit(a), *[np.clip(a, low, high) for low in ends for high in ends]]

    check(engine, function, awkward(dtype, 6))
    assert flags_of(engine, function, awkward(dtype, 6)) == set()


def formula(length, seed):
    def function(a, b):
        terms = [a, a * b]
        for choice in np.random.default_rng(seed).integers(0, 3, length):
            step = (np.add, np.subtract, np.maximum)[choice](terms[-1] * 0.25, terms[len(terms) // 2] * b)
            terms.append(step if len(terms) % 50 else np.tanh(step))
        return [terms[-1]]

    return function


def test_a_long_formula(engine, monkeypatch):
    monkeypatch.setattr(lower, "MOST_EXPRS", 512)
    rng = np.random.default_rng(7)
    assert len(check(engine, formula(160, 0), rng.random((701, 30)), rng.random(30))) == 1
    assert engine.kernels_compiled == 1


def test_kernels_keep_a_bounded_amount_of_memory_and_the_ones_in_use_stay(monkeypatch):
    monkeypatch.setattr(kernel_cache, "GENERATION_BYTES", budget := 2**18)
    array = np.ones(LENGTH)

    def order_of(seed):
        _, (kernel,), _, _ = prepare(formula(15, seed), array, array)
        return native.bind(kernel, 1, False).entry

    used, unused = weakref.ref(order_of(0)), weakref.ref(order_of(1))
    with tracing_memory():
        for seed in range(2, 42):
            order_of(seed)
            assert order_of(0) is used()
        assert bytes_of_small_objects() < 2 * budget
    assert unused() is None


def test_a_linker_lives_as_long_as_its_code(monkeypatch):
    monkeypatch.setattr(jit, "_LIBRARIES_EACH", 1)
    _, (kernel,), registers, _ = prepare(lambda a: [a * a + 1], np.full(LENGTH, 2.0))
    binding, compile_signature, result = native.bind(kernel, 1, False), jit.start(), np.empty(LENGTH)
    code = compile_signature(binding.entry.signature)
    linker = weakref.ref(jit._linker(next(jit._numbers) - 1))
    compile_signature(binding.entry.signature)
    native.run_native(code, binding, registers, [result], ThreadPool(1, np.empty), set())
    assert (result == 5).all()
    assert linker() is not None
    del code
    assert linker() is None


def test_only_a_background_thread_gives_way(monkeypatch):
    def work():
        gil.enter_background()
        gil.give_way()

    sleepers = []
    monkeypatch.setattr(gil, "_TURN", -1.0)
    monkeypatch.setattr(gil.time, "sleep", lambda _: sleepers.append(threading.current_thread()))
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    gil.give_way()
    assert thread in sleepers
    assert threading.current_thread() not in sleepers
