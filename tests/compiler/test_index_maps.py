"""Index maps as loads: NumPy's values, layouts and errors, in few passes."""

import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from paths import forced, open_with_threads

import parallel_device as pdev
from parallel_device._compiler.kernel import IndexFusion, Kernel
from parallel_device._dispatch.dispatcher import Dispatcher
from parallel_device._executor import batch_run

SHAPE = (37, 45)


@pytest.fixture
def stages(monkeypatch):
    """The stages that the first slot runs. A pause in the test does not end a window."""
    found, execute = [], batch_run.execute

    def spy(program, planned, registers, observer, kept):
        found.extend([stage for stage, _ in planned if observer.slot.index == 0])
        execute(program, planned, registers, observer, kept)

    monkeypatch.setattr(batch_run, "execute", spy)
    monkeypatch.setattr(Dispatcher, "flush_if_silent", lambda self, seen: 0)
    return found


@pytest.fixture
def dev(stages):
    with forced("fused"), open_with_threads(2) as device:
        yield device


def grids(dtype=float, shape=SHAPE):
    rng = np.random.default_rng(0)
    return [(rng.random(shape) * 9 + 1).astype(dtype) for _ in range(2)]


def assert_same(got, wanted):
    got = np.asarray(got)
    np.testing.assert_array_equal(got, wanted, strict=True)
    assert got.tobytes() == wanted.tobytes()
    assert (got.flags.c_contiguous, got.flags.f_contiguous) == (wanted.flags.c_contiguous, wanted.flags.f_contiguous)


def laplacian(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u


def padded_stencil(u, *args, **kwargs):
    p = np.pad(u, 1, *args, **kwargs)
    return 4 * u - p[2:, 1:-1] - p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]


def written(a, b):
    c = a + 1
    c[1:-1, 2:] = np.roll(b, 2, 1)[1:-1, 2:] * 3
    return c


def windows(a, b):
    w = sliding_window_view(np.pad(a, ((0, 0), (1, 1)), "edge"), 3, axis=1)
    return w[..., 0] + w[..., 1] * w[..., 2]


ONE_PASS = {
    "slices": lambda a, b: (a * b)[1:] - (a * b)[:-1],
    "two views of one result": lambda a, b: (lambda t: t[:, 1:] - t[:, :-1])(a * b),
    "new axis": lambda a, b: (a + b)[:, None] * b[:, None],
    "transpose": lambda a, b: (a * b).T + 1,
    "flip": lambda a, b: np.exp(a)[::-1, ::-1] + b,
    "split axis": lambda a, b: (a * b).reshape(37, 5, 9) + 1,
    "merged axes": lambda a, b: (a * b).reshape(-1) + 1,
    "reshape": lambda a, b: (a * b + 2).reshape(45, 37)[1:] + 1,
    "laplacian": lambda a, b: laplacian(a),
    "roll on two axes": lambda a, b: np.roll(a * b, (3, -50), (0, 1)) + a,
    "roll of a vector": lambda a, b: np.roll(a.ravel(), 7) - b.ravel(),
    "flat roll": lambda a, b: np.roll(a * b, 50) + 1,
    "flat join": lambda a, b: np.append(a * 2, b) + 1,
    "calls on a roll": lambda a, b: np.sin(np.roll(a, 1, 1)) ** 2,
    "constants": lambda a, b: np.pad(a, ((1, 2), (3, 0)), constant_values=((1, 2), (3, 4))) * 2,
    "stencil": lambda a, b: padded_stencil(a),
    **{
        mode: lambda a, b, mode=mode: np.pad(a + b, ((2, 0), (3, 4)), mode) * 2
        for mode in ("edge", "wrap", "reflect", "symmetric")
    },
    "diff": lambda a, b: np.diff(a * b) + 1,
    "second diff": lambda a, b: np.diff(a, 2, axis=0) * b[2:],
    "diff of bools": lambda a, b: ~np.diff(a > b),
    "outer": lambda a, b: np.outer(a[:, 0], b[0]) + a,
    "concatenate": lambda a, b: np.concatenate([a * 2, b.astype(np.result_type(b, np.float32))], axis=-1) + 1,
    "append": lambda a, b: np.append(a * 2, b, axis=0),
    "stack": lambda a, b: np.stack([a + b, a - b], axis=-1),
    "hstack": lambda a, b: np.hstack([a.ravel() + 1, b.ravel()]),
    "vstack": lambda a, b: np.vstack([a[0], a * b]),
    "dstack": lambda a, b: np.dstack([a + b, a]),
    "column_stack": lambda a, b: np.column_stack([a[:, 0], a * b]),
    "windows": windows,
    "all windows": lambda a, b: sliding_window_view(np.pad(a, ((0, 0), (1, 1))), 3, axis=1) * 2,
    "write": written,
}


@pytest.mark.parametrize("name", ONE_PASS)
def test_one_pass_stores_only_the_result(dev, stages, name):
    function, arrays = ONE_PASS[name], grids()
    result = function(*map(dev.replicate, arrays))
    assert_same(result, function(*arrays))
    (mosaic,) = stages
    assert isinstance(mosaic, IndexFusion) and len(mosaic.stores) == 1
    assert dev.stats()["ops_fused"] == len(mosaic.nodes)


@pytest.mark.parametrize("kind", ["int16", "float32", "complex128", "columns", "shards"])
def test_other_dtypes_and_layouts(dev, kind):
    arrays = grids(kind) if kind[-1].isdigit() else grids(shape=(74, 45)) if kind == "shards" else grids()
    arrays = [np.asfortranarray(each) for each in arrays] if kind == "columns" else arrays
    for function in ONE_PASS.values():
        if kind == "shards":
            parts = dev.unpack(function(*map(dev.shard, arrays)))
            for part, *own in zip(parts, *[np.split(each, 2) for each in arrays]):
                assert_same(part, function(*own))
        else:
            assert_same(function(*map(dev.replicate, arrays)), function(*arrays))


@pytest.mark.parametrize(("name", "signatures"), [("laplacian", 1), ("stencil", 1), ("flip", 1), ("stack", 2)])
def test_thin_boxes_share_the_machine_code_of_the_largest(stages, name, signatures):
    pytest.importorskip("llvmlite")
    with forced("compiled"), open_with_threads(2) as dev:
        result = ONE_PASS[name](*map(dev.replicate, grids()))
        assert_same(result, ONE_PASS[name](*grids()))
        assert dev.stats()["kernels_compiled"] == signatures


def test_each_turn_of_a_stencil_is_one_pass(dev, stages):
    def waves(u, previous):
        for _ in range(4):
            u, previous = 2 * u - previous + 0.25 * laplacian(u), u
        return u

    result = waves(*map(dev.replicate, grids()))
    assert_same(result, waves(*grids()))
    assert [(type(stage), len(stage.stores)) for stage in stages] == [(IndexFusion, 1)] * 4


def test_an_index_map_that_has_a_name_is_stored(dev, stages):
    a, _ = grids()
    rolled = np.roll(dev.replicate(a), 1, 0)
    padded = np.pad(rolled, 1)
    total = padded[1:-1, 2:] + rolled
    assert_same(total, np.pad(np.roll(a, 1, 0), 1)[1:-1, 2:] + np.roll(a, 1, 0))
    assert_same(padded, np.pad(np.roll(a, 1, 0), 1))
    assert_same(rolled, np.roll(a, 1, 0))
    assert len(stages) == 1


def test_costly_results_are_stored_and_not_computed_again(dev, stages):
    a, _ = grids()
    result = laplacian(np.exp(dev.replicate(a)))
    assert_same(result, laplacian(np.exp(a)))
    assert [type(stage) for stage in stages] == [Kernel, IndexFusion]


def test_a_result_that_is_read_against_the_grain_is_stored(dev, stages):
    a, b = grids(shape=(40, 40))
    x, y = dev.replicate(a), dev.replicate(b)
    result = (x * y).T + x
    assert_same(result, (a * b).T + a)
    assert [type(stage) for stage in stages] == [Kernel, Kernel]


@pytest.mark.parametrize("place", [(0, 0), (5, 5), (-1, -1)])
def test_errors_come_even_from_elements_that_are_cut_away(dev, place):
    a, b = grids()
    b[place] = 0
    x, y = dev.replicate(a), dev.replicate(b)
    with pytest.warns(RuntimeWarning, match="divide by zero") as caught:
        got = np.asarray((x / y)[1:-1, 1:] + 1)
    with np.errstate(divide="ignore"):
        assert_same(got, (a / b)[1:-1, 1:] + 1)
    assert len(caught) == 1
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        np.asarray(np.roll(x / y, 1, 0)[2:] + 1)


@pytest.mark.parametrize("mode", ["constant", "edge", "wrap", "reflect", "symmetric"])
@pytest.mark.parametrize("axis", [0, -1])
def test_a_halo_is_not_copied(dev, stages, mode, axis):
    a, _ = grids()
    u = dev.shard(a, axis=axis)

    def smoothed(h):
        return h[2:] + h[:-2] if axis == 0 else h[:, 2:] + h[:, :-2]

    u[...] = smoothed(pdev.halo(u, 1, axis, mode)) * 0.5
    wanted = smoothed(np.pad(a, [(1, 1), (0, 0)] if axis == 0 else [(0, 0), (1, 1)], mode)) * 0.5
    np.testing.assert_array_equal(dev.gather(u, axis), wanted)
    if axis == 0:
        assert (len(stages[-1].nodes), len(stages[-1].stores)) == (4, 1)


def random_op(rng, a, earlier):
    axis, width = rng.randrange(a.ndim), rng.randrange(3)
    other = rng.choice([each for each in earlier if each.shape == a.shape] or [a])
    key = (slice(None),) * axis + (slice(width, rng.choice([None, -1])),)
    choices = [
        lambda: np.roll(a, rng.randint(-3, 3), rng.choice([axis, None])),
        lambda: np.pad(a, (width, 1), rng.choice(["constant", "edge", "wrap", "reflect", "symmetric"])),
        lambda: np.concatenate([a, other], axis),
        lambda: np.diff(a, axis=axis),
        lambda: a[key],
        lambda: np.flip(a, axis),
        lambda: a.T,
        lambda: a.reshape(a.shape[::-1]),
        lambda: a * other,
        lambda: a - other,
        lambda: 3 / (abs(a) + 1),
        lambda: np.where(a > 4, a, other),
        lambda: np.tanh(a),
    ]
    return rng.choice(choices)()


def random_program(seed, *arrays):
    """A chain of index maps and arithmetic, which also uses its earlier results."""
    rng, earlier = random.Random(seed), [*arrays]
    for _ in range(6):
        earlier.append(random_op(rng, earlier[-1], earlier))
    return earlier[-1] + 1, rng.choice(earlier)


@pytest.mark.parametrize("seed", range(48))
def test_random_programs(dev, seed):
    arrays = grids(["float64", "float32", "int32"][seed % 3], [SHAPE, (1500,), (11, 12, 13), (300, 14)][seed % 4])
    for got, wanted in zip(random_program(seed, *map(dev.replicate, arrays)), random_program(seed, *arrays)):
        assert_same(got, wanted)
