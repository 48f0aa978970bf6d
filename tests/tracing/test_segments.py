"""Small passages run as generated functions and small kernels, with NumPy's bits, warnings and errors."""

import pickle
import threading
import warnings

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device._compiler.launch import background, engine
from parallel_device._thresholds import thresholds
from parallel_device._tracing.replay import routines, small_kernels
from parallel_device.extend import Device

RNG = np.random.default_rng(0)
MATRIX = RNG.random((6, 6))


def long_formula(x, m):
    for turn in range(40):
        x = np.where(x > 3, x - 2, x * 2 + turn % 3)
    return x, np.sqrt(abs(x) + m[1])


def numbers(x, m):
    return x + 1, 2.5 * x, x * True, x < 300, x + 1j, x // 2, x * np.float32(0.1), np.maximum(x + 1, 2), x / 2**70, x**2


def folds(x, m):
    grid = m * x
    plain = x.sum(), x.prod(), x.max(), x.any(), x.all(), x.mean(), x.argmax(), x.cumsum(), np.sum(x, dtype="f4")
    return (
        *plain,
        grid.min(axis=0),
        grid.sum(1, keepdims=True),
        grid.var(axis=1),
        grid.std(ddof=1),
        np.all(grid, axis=1),
    )


def products(x, m):
    return m @ x, x @ x, np.dot(m.T, x), np.outer(x, x), np.linalg.norm(x), np.einsum("ij,j->i", m, x), np.clip(x, 2, 4)


def scalars(x, m):
    s, t = x[1], m[2, 3]
    return s + 1, s * t, t / s, -t, abs(t), t**s, s < t, 1 - t, x * s - t, np.sqrt(t), (s > 0) & (t > 0), s % 2


def moves(x, m):
    square = m.reshape(4, 9).T
    return x[1:] + x[:-1], x[1:] * x[::-1][1:], square + 1, np.concatenate([x, m[0]]), x[np.argsort(x)], x.astype("f4")


def writes(x, m):
    before = x + 1
    x[1:] += x[:-1]
    x[0] = m[1, 1] * 5
    x[2] = 3
    m[::2] = x
    m[:, 1] *= x[3]
    np.maximum(m, 2, out=m)
    m[x > 2] = 7
    m.reshape(-1)[3:5] = 0
    np.add.at(x, [0, 0, 1], 1)
    return before


def aliases(x, m):
    y = x + 1
    first, kept, view = y[0], y * 1, y[1:]
    y += 1
    z = y * 2
    same = np.real_if_close(z)
    turned = (y + 3)[::-1] + 1
    return first, kept, view + 1, same + 0, z + 1, turned


def among_large_ops(x, m):
    big = np.outer(np.tile(x, 30), np.tile(x, 30)) * 2.0 + 1
    y, _ = long_formula(big[0, :6], m)
    y += 1
    return y, (big - y[0]).sum(axis=0)


PROGRAMS = [long_formula, numbers, folds, products, scalars, moves, writes, aliases, among_large_ops]


def assert_same(got, expected):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.fixture
def compiled(monkeypatch):
    if not engine.is_installed():
        pytest.skip("llvmlite is not installed")
    monkeypatch.setattr(thresholds, "hot", 0)


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_replays_give_numpys_bits(dev, program, dtype, is_sharded):
    traced, rng = pdev.function(program), np.random.default_rng(1)
    for _ in range(4):
        parts = [(rng.random(6) * 4 + 1).astype(dtype) for _ in range(1 + is_sharded)] * (2 - is_sharded)
        x, m = dev.pack(parts) if is_sharded else dev.replicate(parts[0]), dev.replicate(MATRIX)
        results = traced(x, m)
        results = [x, m, *(results if type(results) is tuple else [results])]
        for index, part in enumerate(parts):
            expected = program(*(arguments := (part.copy(), MATRIX.copy())))
            expected = [*arguments, *(expected if type(expected) is tuple else [expected])]
            for result, each in zip(results, expected, strict=True):
                assert_same(dev.unpack(result)[index], each)
        background.finish()
    assert traced.traces == 1


def test_a_long_run_of_maps_is_compiled_by_the_fourth_call(dev, monkeypatch):
    pytest.importorskip("llvmlite")
    launches, run_native = [], small_kernels.run_native
    monkeypatch.setattr(small_kernels, "run_native", lambda *args: launches.append(1) or run_native(*args))
    traced, x, m = pdev.function(long_formula), dev.replicate(MATRIX[0]), dev.replicate(MATRIX)
    for _ in range(3):
        traced(x, m)[0].wait()
    background.finish()
    launches.clear()
    assert_same(traced(x, m)[0], long_formula(MATRIX[0], MATRIX)[0])
    assert launches


@pytest.mark.parametrize("dtype", ["f8", "f2", ">f4", "i1", "?"])
def test_extrema_are_numpys_with_zeros_and_nans(dev, dtype):
    def program(x):
        return x.max(), x.min(), x[::-2].max(axis=0), x.reshape(4, 5).T.min(), (x > 0).any(), (x > 0).all(), x.any()

    traced, rng = pdev.function(program), np.random.default_rng(2)
    pools = [[0.0, -0.0], [0.0, -0.0, -1], [1, 2, -3], [1, 5]] + [[np.nan, -np.nan, 1, np.inf]] * ("f" in dtype)
    for pool in pools * 3:
        values = rng.choice(pool, 20).astype(dtype)
        for result, expected in zip(traced(dev.replicate(values)), program(values), strict=True):
            assert_same(result, expected)


def heard(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = np.asarray(function(*args))
    return result.tobytes(), [(each.category, str(each.message)) for each in caught]


def flagged_in_a_long_run(x):
    for _ in range(10):
        x = x * 1 + 0
    1 / (x - 2)
    return x * 1e308


@pytest.mark.parametrize(
    "program",
    [
        flagged_in_a_long_run,
        lambda x: x.astype("f4") * 1e300,
        lambda x: x[1] / (x[1] - 2),
        lambda x: x.astype("i1")[1] * 100,
        lambda x: np.log(x - 2).sum() * 0,
    ],
)
def test_every_replay_warns_as_numpy_does(dev, compiled, program):
    traced = pdev.function(program)
    heard(traced, dev.replicate(np.ones(3)))
    for values in ([1.0, 2.0, 3.0], [0.0, 1.0, 0.5], [1.0, 2.0, 3.0]):
        assert heard(traced, dev.replicate(np.array(values))) == heard(program, np.array(values))


@pytest.mark.parametrize("length", [0, 20])
def test_an_error_names_its_op_and_line_and_spares_the_argument(dev, compiled, length):
    def program(x):
        with np.errstate(divide="raise"):
            for _ in range(length):
                x = x + 0
            return 1 / x + 1

    traced, x = pdev.function(program), dev.pack([np.ones(3), np.zeros(3)])
    traced(x + 1).wait()
    with pytest.raises(FloatingPointError, match="divide by zero") as caught:
        traced(x).wait()
    assert f"Raised by divide, recorded at {__file__}:{program.__code__.co_firstlineno + 4}" in caught.value.__notes__
    assert_same(dev.unpack(x)[1], np.zeros(3))


@pytest.mark.parametrize("program", [folds, writes])
def test_a_small_replay_runs_on_the_callers_thread(dev, monkeypatch, program):
    threads, replay_function_for = set(), routines.replay_function_for
    monkeypatch.setattr(
        routines, "replay_function_for", lambda *args: threads.add(threading.get_ident()) or replay_function_for(*args)
    )
    monkeypatch.setattr("parallel_device._dispatch.lifecycle.SILENCE_SECONDS", 0.5)
    pdev.function(program)(dev.pack([np.ones(6), np.arange(6.0)]), dev.replicate(MATRIX))
    dev.wait()
    assert threads == {threading.get_ident()}


def in_place(state):
    count, x, y = state
    x[1:] += y[:-1]
    x *= 0.5
    return count + 1, x, y


def swapped(state):
    count, x, y = state
    x += 1
    return count + 1, y, x * 0.5


def one_array_twice(state):
    count, x, y = state
    z = x * 0.5 + y
    return count + 1, z, z


def long_body(state):
    count, x, y = state
    return count + 1, long_formula(x, [y, y])[1], x


@pytest.mark.parametrize("turns", [0, 1, 5])
@pytest.mark.parametrize("body", [in_place, swapped, one_array_twice, long_body])
def test_loops_give_numpys_state(dev, compiled, body, turns):
    first = MATRIX[0].copy(), MATRIX[1].copy()
    tensors = [dev.pack([each, each]) for each in first]
    copies = [each + 0 for each in tensors]
    got = pdev.while_loop(lambda state: state[0] < turns, body, (0, *tensors))
    state = 0, *first
    for _ in range(turns):
        state = body(state)
    for result, expected in zip([*got, *tensors, *copies], [*state, *first, *MATRIX[:2]], strict=True):
        assert_same(dev.unpack(result)[1], expected)


def test_a_recording_that_has_run_can_be_pickled(dev, monkeypatch):
    seen, replay_function_for = [], routines.replay_function_for

    def through_pickle(slot, recording):
        seen.append((recording, copy := pickle.loads(pickle.dumps(recording))))
        replay_function_for(slot, recording)
        return replay_function_for(slot, copy)

    monkeypatch.setattr(routines, "replay_function_for", through_pickle)
    traced = pdev.function(scalars)
    for _ in range(2):
        assert_same(traced(dev.replicate(MATRIX[0]), dev.replicate(MATRIX))[1], scalars(MATRIX[0], MATRIX)[1])
    assert [copy.name for _, copy in seen] == [seen[0][0].name] * 2


class Plain(Device):
    """Another package's device, whose passages are not spelled out."""

    name = "plain"

    def to_device(self, array):
        return np.array(array)

    to_host = to_device


@pytest.mark.parametrize("body", [in_place, swapped])
def test_other_devices_run_the_same_recordings(body):
    state = 0, MATRIX[0].copy(), MATRIX[1].copy()
    with pdev.ParallelDevice([Plain(), Plain()]) as dev:
        start = 0, *[dev.pack([each, each]) for each in state[1:]]
        got = pdev.function(body)(pdev.while_loop(lambda state: state[0] < 2, body, start))
        for result, expected in zip(got, body(body(body(state))), strict=True):
            assert_same(dev.unpack(result)[1], expected)
