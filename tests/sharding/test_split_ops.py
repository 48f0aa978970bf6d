"""What stays split, what is gathered, and what a view sees."""

import copy
import gc
import pickle

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from splitting import LAYOUTS, split

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device._collectives.arithmetic import Move
from parallel_device._thresholds import thresholds

TABLE = numpy.random.default_rng(0).normal(size=(50, 6))
WEIGHTS = numpy.linspace(-1, 1, 6)

STAY_SPLIT = """
(x - x.mean(0)) / x.std(0)
x[:, None, 0] * x[None, :, 1]
np.where(x > 0, x, x[7]) + x[::-1]
x.sum(), x.max(1), x.min(0), x.argmax(), x.argmin(0), (x > 2).any(), x.var(ddof=1), np.ptp(x, 0)
np.nanmean(np.where(x > 1, np.nan, x), 0), np.nanstd(np.where(x > 1, np.nan, x)), np.nanmax(x, 0)
np.linalg.norm(x), np.average(x, 0, abs(x[:, 0])), np.count_nonzero(x > 0), np.allclose(x, x)
np.cumsum(x, 0), np.cumprod(x, 1), x.cumsum(), np.maximum.accumulate(x[:, 0])
x.T @ x, x @ x[0], x @ x.T, np.vdot(x, x), np.outer(x[:, 0], x[:, 1]), np.tensordot(x, x, (0, 0))
np.einsum("ij,ik->jk", x, x), np.einsum("...j,...j", x, x), np.cov(x.T), np.corrcoef(x, rowvar=False)
x[1:] - x[:-1], x[::-3, 1:4], x[3], x[..., 2], x[4, 5], x[3:4].T
x[x > 0], x[x[:, 0] > 0], x[:, x[0] > 0], np.nonzero(x > 1)
x[[3, -1, 3]], x[np.arange(50)[::-1]], x[np.arange(50), np.arange(50) % 6], x[:, [0, 2]], x[0][(x > 0) * 1]
np.take(WEIGHTS, (x > 0) * 1), np.dot(WEIGHTS, x.T), np.interp(x, WEIGHTS, WEIGHTS), np.take(x, [1, 7])
x.reshape(-1, 2, 6), x.reshape(6, 50), x.T.ravel(), x.T.reshape(3, -1), x.reshape(-1)[7:]
np.roll(x, 3, 0), np.roll(x, (-30, 1), (0, 1)), np.roll(x, 7), np.diff(x, 2, 0)
np.gradient(x), np.gradient(x, 0.5, axis=0), np.tril(x, -3), np.triu(x.T, 9)
np.pad(x, 2), np.pad(x, 1, "edge"), np.pad(x, ((60, 3), (0, 1)), "wrap")
np.concatenate([x, x[:3] * 2]), np.hstack([x, x]), np.stack([x, -x]), np.array([x, x]), np.tile(x, (2, 1))
np.histogram(x, 9), np.histogram(x, [-1, 0, 2], weights=x), np.bincount((abs(x[:, 0]) * 3).astype(int))
np.sort(x, 0), np.argsort(x), np.percentile(x, [1, 99], axis=0), np.median(x, 0)
np.fft.fft2(x), np.fft.irfft2(np.fft.rfft2(x)), np.fft.fftshift(x)
""".strip().splitlines()


def assert_close(got, wanted):
    if isinstance(wanted, tuple):
        for pair in zip(got, wanted, strict=True):
            assert_close(*pair)
    else:
        assert isinstance(got, pdev.Array) == isinstance(wanted, numpy.ndarray)
        assert_allclose(numpy.asarray(got), wanted, 1e-12, 1e-12, strict=True)


@pytest.mark.parametrize("source", STAY_SPLIT)
def test_these_ops_gather_nothing(dev, gathered, source):
    for layout in list(LAYOUTS)[STAY_SPLIT.index(source) % 2 :: 2]:
        x = split(dev, TABLE, layout)
        assert_close(eval(source, globals() | {"x": x}), eval(source, globals() | {"np": numpy, "x": TABLE}))
    assert not gathered()


@pytest.mark.parametrize(
    "source",
    [
        "x[1:-1] += 0.1 * (x[2:] + x[:-2])",
        "x[0], x[-1] = x[-2], 7",
        "x[x < 0] = 0",
        "m = x[:, 0] > 0; x[m] = 2 * x[m]",
        "x[x[:, 0] > 0] = x[3]",
        "x[np.arange(50) // 2] = x[::-1] + 1",
        "x[[1, 49, 1], [0, 5, 0]] = [1, 2, 3]",
        "np.add.at(x, np.arange(50) % 3, x * 2)",
        "sums = np.zeros((3, 6)); np.add.at(sums, np.arange(50) % 3, x.round()); x[:3] = sums",
        "x[:, [0, 2]] = x[:, 3:5]",
        "np.multiply(x[::-1], 2, out=x, where=x > 0)",
        "x.reshape(4, 75)[1:, ::2] = 5",
        "x.reshape(-1)[::7] *= 2",
        "x.T[2] = np.arange(50)",
        "x.sort(0)",
        "np.fill_diagonal(x, 3)",
        "v = x[3, 3, ...]; v += 1",
        "x[...] = numpy.ones((50, 6))",
    ],
)
def test_these_writes_gather_nothing(dev, gathered, source):
    for layout in LAYOUTS:
        x, wanted = split(dev, TABLE, layout), TABLE.copy()
        exec(source, {"np": np, "numpy": numpy, "x": x})
        exec(source, {"np": numpy, "numpy": numpy, "x": wanted})
        assert_array_equal(x, wanted)
    assert not gathered()


def test_a_shift_sends_only_the_rows_at_a_boundary(dev, monkeypatch):
    x, moves, initialize = np.array(TABLE), [], Move.__init__
    monkeypatch.setattr(Move, "__init__", lambda move, *args: moves.append(move) or initialize(move, *args))
    assert_array_equal(x[1:] + x[:-1], TABLE[1:] + TABLE[:-1])
    assert sum(stop - start for move in moves for route in move.routes for _, start, stop in route) == len(dev) - 1


@pytest.mark.parametrize("view", ["x[3]", "x.T[::-2]", "x.reshape(4, 75)[1]", "x[1, 2, ...]", "x.diagonal()"])
def test_a_view_sees_later_writes(dev, view):
    x = np.array(TABLE)
    seen = eval(view)
    x *= 2
    del x
    assert_array_equal(seen, eval(view, {"x": TABLE * 2}), strict=True)


def test_two_views_that_had_to_move_see_each_other(dev):
    x = np.arange(350.0)
    first, second = x.reshape(7, 50), x.reshape(5, 70)
    del x
    first[6] = -1
    assert_array_equal(second.ravel()[300:], -1)
    assert np.shares_memory(first, second)


def test_a_reshape_does_not_keep_a_base_that_nothing_else_holds(dev):
    x = np.arange(350.0).reshape(7, 50).wait()
    gc.collect()
    x += 1
    assert x.base is None
    assert_array_equal(x, numpy.arange(350.0).reshape(7, 50) + 1)


def test_a_write_through_a_gathered_view_reaches_the_base_or_is_refused(dev):
    x = np.array(TABLE)
    np.einsum("ii->i", x[:6])[...] = 9
    assert_array_equal(numpy.asarray(x)[:6].diagonal(), 9)
    for view in (x.diagonal(), np.broadcast_to(x, (2, 50, 6)), numpy.asarray(x), x.view(numpy.recarray)):
        with pytest.raises(ValueError, match="read-only"):
            view[...] = 0


def test_an_op_with_no_rule_is_counted(dev, gathered):
    assert_array_equal(np.unique(np.array(TABLE).round()), numpy.unique(TABLE.round()))
    assert gathered() == 1
    assert_array_equal(dev.unpack(pdev.op(numpy.negative)(np.array(TABLE))[0])[1].shape, (6,))
    assert gathered() == 2


@pytest.mark.parametrize("source", ["np.unique(x)", "np.sort(x.ravel())", "pdev.op(numpy.negative)(x)", "x @ x.T"])
def test_too_much_for_one_place_is_refused_at_once(dev, monkeypatch, source):
    names = {"np": np, "numpy": numpy, "pdev": pdev, "x": np.ones((50, 50))}
    monkeypatch.setattr(thresholds, "gathered_bytes", 1000)
    monkeypatch.setattr(thresholds, "split_bytes", 100)
    if source == "x @ x.T":
        names["x"] = np.ones((500, 50))
    with pytest.raises(MemoryError, match=r"one place.*device\.gather.*device\.shard"):
        eval(source, names)
    assert_array_equal(dev.gather(names["x"]), 1)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("x + x[1:]", ValueError),
        ("x[:, 0] += x", ValueError),
        ("x @ x", ValueError),
        ("x[50]", IndexError),
        ("x[[0, 50]]", IndexError),
        ("x[np.arange(50) + 1] = 0", IndexError),
        ("x[np.arange(49) > 3]", IndexError),
        ("x[x > 0] = x[x > 1]", ValueError),
        ("x.reshape(7, -1)", ValueError),
        ("x.sum(2)", numpy.exceptions.AxisError),
        ("np.concatenate([x, x.T])", ValueError),
        ("x += 1j", TypeError),
        ("bool(x)", ValueError),
        ("float(x)", TypeError),
    ],
)
def test_an_error_is_numpys_and_changes_nothing(dev, source, error):
    x = np.array(TABLE)
    with pytest.raises(error):
        exec(source)
    assert_array_equal(x, TABLE)


@pytest.mark.parametrize(
    "source",
    [
        "np.zeros((9, 40), 'f4', 'F')",
        "np.full((3, 100), 2.5)",
        "np.ones(300, bool)",
        "np.arange(100)",
        "np.arange(0.1, 30, 0.3)",
        "np.arange(90, -90, -1.7, dtype='f4')",
        "np.linspace(-1, 7, 101)",
        "np.linspace(0, 7, 101, False, dtype=int)",
        "np.logspace(0, 2, 99)",
        "np.eye(9, 40, 2)",
        "np.tri(20)",
        "np.identity(20, int)",
        "np.indices((7, 9))",
        "np.mgrid[:9, 0:1:7j]",
        "np.meshgrid(np.arange(7), np.arange(9))[1]",
        "np.array(numpy.arange(900).reshape(2, 450).T)",
        "np.random.default_rng(0).normal(1, 2, (2, 301))",
        "np.random.default_rng(0).integers(0, 9, size=601, dtype='i4')",
        "np.random.default_rng(0).integers(0, 9, size=2001, dtype='u1')",
        "np.random.default_rng(0).choice(900, 400, replace=False)",
        "np.random.RandomState(0).randn(33, 31)",
    ],
)
def test_new_arrays_are_split_and_have_numpys_bits(dev, gathered, source):
    made, wanted = eval(source), eval(source, {"np": numpy, "numpy": numpy})
    assert made.split_axis is not None
    assert made.strides == wanted.strides
    assert_array_equal(numpy.asarray(made), wanted, strict=True)
    assert not gathered()


def test_small_arrays_and_those_on_cpus_are_not_split(dev):
    assert np.zeros(3).split_axis is None
    with pdev.ParallelDevice(2) as local:
        joined = local.join(local.shard(TABLE, 1), 1)
        assert (type(joined), joined.split_axis) == (pdev.Array, None)
        assert_array_equal(joined, TABLE)


def test_parts_are_independent_of_their_array(dev):
    x = np.array(TABLE)
    parts = dev.shard(x, 1)
    assert parts.shapes == tuple(each.shape for each in numpy.array_split(TABLE, len(dev), 1))
    joined = dev.join(parts, 1)
    x += 1
    parts *= 2
    assert_array_equal(joined, TABLE)
    with pytest.raises(ValueError, match="join needs shapes that differ only on axis 0"):
        dev.join(dev.pack([numpy.ones((2, 1 + at)) for at in range(len(dev))]))


def test_it_prints_iterates_and_pickles_as_numpys(dev, monkeypatch):
    wanted = numpy.arange(4000).reshape(500, 8)
    x = np.array(wanted)
    assert_array_equal(pickle.loads(pickle.dumps(x)), wanted)
    assert_array_equal(copy.deepcopy(x), wanted)
    assert list(x[:, 0]) == list(wanted[:, 0])
    sizes, fetch = [], type(x)._constant
    monkeypatch.setattr(type(x), "_constant", lambda self, why: sizes.append(self.size) or fetch(self, why))
    assert (repr(x), str(x), repr(x[:2])) == (repr(wanted), str(wanted), repr(wanted[:2]))
    assert max(sizes) < 100
