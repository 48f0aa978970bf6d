"""Reductions, and the maps around them, in bands."""

import itertools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from paths import forced, open_with_threads, patient_window

from parallel_device._executor import fused_reductions
from parallel_device._thresholds import thresholds


@pytest.fixture(scope="module")
def dev():
    with forced("compiled"), patient_window(), open_with_threads(3) as dev:
        yield dev


@pytest.fixture
def passes(monkeypatch):
    """Each band that has run, if it succeeded."""
    found, run_band = [], fused_reductions.launch_group

    def counted(engine, band, *args):
        succeeded = run_band(engine, band, *args)
        found.extend([band] * succeeded)
        return succeeded

    monkeypatch.setattr(fused_reductions, "launch_group", counted)
    return found


def numbers(shape, dtype=float, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape)
    return (
        values > 0.5
        if dtype is bool
        else (values * (1 if np.dtype(dtype).kind == "f" else 90))
        .astype(int if np.dtype(dtype).kind != "f" else dtype)
        .astype(dtype)
    )


def check(dev, program, *arrays):
    tensors = dev.replicate(arrays)
    results = program(*tensors)
    dev.wait()
    for result, wanted in zip(results, program(*arrays), strict=True):
        assert_array_equal(np.asarray(result), wanted, strict=True)
        assert_array_equal(np.signbit(np.asarray(result)) | np.isnan(wanted), np.signbit(wanted) | np.isnan(wanted))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        *[(np.sum, dtype) for dtype in (np.float32, np.int8, bool)],
        *[(np.prod, float), (np.min, np.float32), (np.max, np.uint8), (np.any, float), (np.all, bool)],
        *[(np.argmin, float), (np.argmax, np.int16), (np.argmax, bool)],
    ],
)
def test_a_fold_along_any_axes_has_numpys_bits(dev, passes, function, dtype):
    array = numbers((131, 3, 45), dtype)
    axes = [0, 1, 2] if function in (np.argmin, np.argmax) else [0, 1, 2, (0, 2)]
    for axis in axes + [None] * (function is not np.prod):
        passes.clear()
        check(dev, lambda x, axis=axis: [function(x, axis=axis)], array)
        assert len(passes) == 1


@pytest.mark.parametrize("width", [2, 7, 8, 19, 129, 9001])
def test_rows_of_any_length_are_added_in_numpys_order(dev, passes, width):
    check(dev, lambda x: [x.sum(axis=1, keepdims=True)], numbers((20, width), np.float32))
    assert len(passes) == 1


@pytest.mark.parametrize("first", [np.sum, np.max])
def test_a_small_op_between_passes_follows_the_ops_that_it_reads(dev, passes, first):
    def program(x):
        rows, whole = first(x, axis=1), x.max()
        return [(rows + rows)[:1] + whole * whole, x - whole]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thresholds, "kernel", 500)
        check(dev, program, numbers((20, 300)))
    assert passes


def softmax_then_normalise(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    p = e / e.sum(axis=-1, keepdims=True)
    return [(p - p.mean(axis=-1, keepdims=True)) / np.sqrt(p.var(axis=-1, keepdims=True) + 1e-5)]


def nearest(x):
    distances = np.sqrt(((x[:, None, :] - x[None, :9, :]) ** 2).sum(axis=-1))
    return [distances.argmin(axis=1), distances.min(axis=1)]


@pytest.mark.parametrize(
    ("program", "count"),
    [
        (softmax_then_normalise, 1),
        (nearest, 1),
        (lambda x: [x.min(0), x.mean(0), np.ptp(x, axis=0), (x * x).sum(0)], 1),
        (lambda x: [x.sum(), (x * x).sum(), x.max(), x.argmin()], 1),
        (lambda x: [x.mean(0), x.std(0, ddof=1)], 2),
    ],
)
def test_reductions_share_their_passes(dev, passes, program, count):
    check(dev, program, numbers((301, 12), np.float32))
    assert len(passes) == count


def test_only_what_is_read_afterwards_is_stored(dev, passes):
    check(dev, softmax_then_normalise, numbers((301, 12)))
    assert [len(band.stored) for band in passes] == [1]


@pytest.mark.parametrize("name", "mean var std nanmean nanvar nanstd nansum nanprod nanmin nanmax".split())
def test_statistics_are_made_of_folds(dev, passes, name):
    array = numbers((150, 12), np.float32)
    array[::7, ::5] = np.nan
    for axis in (0, 1):
        passes.clear()
        check(dev, lambda x, axis=axis: [getattr(np, name)(x, axis=axis)], array)
        assert passes


@pytest.mark.parametrize("order", [None, 1, np.inf])
def test_norms_are_made_of_folds(dev, passes, order):
    check(dev, lambda x: [np.linalg.norm(x * 2, order, axis=1)], numbers((150, 12)))
    assert len(passes) == 1


@pytest.mark.parametrize(("function", "axis"), list(itertools.product([np.max, np.min, np.argmax], [0, 1, None])))
@pytest.mark.parametrize("values", [(0.0, -0.0), (1.0, np.nan, -np.inf, 2.0)])
def test_zeros_of_both_signs_and_nans_are_picked_as_numpy_picks_them(dev, function, axis, values):
    check(dev, lambda x: [function(x, axis=axis)], np.random.default_rng(1).choice(values, (150, 12)))


def test_a_slice_of_nans_warns_whatever_the_errstate(dev):
    array = numbers((150, 12))
    array[:, 3] = np.nan
    for function in (np.nanmean, np.nanstd, np.nanmax):
        with np.errstate(all="ignore"), warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            check(dev, lambda x, function=function: [function(x, axis=0)], array)
        assert len(heard) == 2
        assert str(heard[0].message) == str(heard[1].message)


def test_an_overflow_is_the_error_of_its_own_op(dev):
    x = dev.replicate(np.full((150, 12), 1e308))
    with np.errstate(over="raise"):
        halves = x / 2
        totals = halves.sum(axis=1)
    with pytest.raises(FloatingPointError, match="reduce"):
        totals.wait()
    assert_array_equal(halves, 5e307)


def test_equal_reductions_give_tensors_of_their_own(dev):
    x = dev.replicate(np.ones((150, 12)))
    first, second = x.sum(axis=0), x.sum(axis=0)
    first += 1
    assert_array_equal([first[0], second[0]], [151, 150])


def test_each_part_of_a_sharded_tensor_is_a_band(dev, passes):
    array = numbers((301, 12))
    (result,) = softmax_then_normalise(dev.shard(array))
    assert_array_equal(dev.gather(result), softmax_then_normalise(array)[0])
    assert len(passes) == len(dev)


def test_a_search_of_long_rows_is_left_to_numpy_unless_a_kernel_feeds_it(dev, passes, monkeypatch):
    monkeypatch.setattr(thresholds, "long_search", 128)
    check(dev, lambda a: [a.argmax(1)], numbers((23, 131)))
    assert not passes
    check(dev, lambda a: [(a * a).argmax(1)], numbers((23, 131)))
    assert len(passes) == 1
