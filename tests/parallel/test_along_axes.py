"""Divided reductions, scans, sorts and transforms give NumPy's bits and strides, or leave the call to NumPy."""

import functools
import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from parallel_device._ops.callables import Method
from parallel_device._ops.record import functions_of
from parallel_device._parallel import call_in_parallel
from parallel_device._runtime.thread_pool import ThreadPool
from parallel_device._thresholds import thresholds


@pytest.fixture(params=[2, 3, 8])
def team(request, monkeypatch):
    for name, value in {"parallel_bytes": 2**14, "piece_bytes": 2**16, "scan_block_bytes": 2**16}.items():
        monkeypatch.setattr(thresholds, name, value)
    team = ThreadPool(request.param, np.empty)
    yield team
    team.close()


@functools.cache
def normal(*shape):
    array = np.random.default_rng(0).normal(size=shape)
    array.flags.writeable = False
    return array


def divides(team, function, *args, **kwargs):
    """Whether the rule took the call. If it did, NumPy gives the same, and neither warns."""
    with warnings.catch_warnings(action="error"):
        got = call_in_parallel(team, function, args, kwargs)
        if got is NotImplemented:
            return False
        want = function(*args, **kwargs)
    call = (function, args[0].shape, args[0].strides, args[0].dtype, args[1:], kwargs)
    assert (type(got), got.dtype, got.shape, got.strides) == (type(want), want.dtype, want.shape, want.strides), call
    is_same = got.tobytes() == want.tobytes()
    assert is_same, call
    return True


def awkward(rng):
    shapes = [(70_001,), (9001, 8), (24_001, 3), (2, 40_000), (260, 301), (40, 50, 37), (90, 300, 3), (300, 1, 250)]
    array = normal(*shapes[rng.integers(len(shapes))]).copy()
    spice = rng.integers(5)
    if spice == 0:
        array[rng.random(array.shape) < 0.01] = np.nan
    elif spice == 1:
        array = np.round(array) * (array < 0.4)
    dtype = rng.choice(["f8", "f8", "f8", "f4", "f4", "f2", "i8", "i4", "u1", "?", "c16", ">f8"])
    with np.errstate(invalid="ignore"):
        array = (array * 50 if dtype[0] in "iu" else array).astype(dtype)
    layouts = [
        array,
        array,
        array,
        array.T,
        np.asfortranarray(array),
        array[::-1],
        array[..., 1:],
        array.swapaxes(0, -1),
    ]
    return layouts[rng.integers(len(layouts))]


REDUCTIONS = [
    *functions_of("sum prod mean var std min max any all argmin argmax ptp count_nonzero average median nanmedian"),
    *functions_of("nansum nanprod nanmean nanvar nanstd nanmin nanmax nanargmin nanargmax"),
    *(np.linalg.norm, np.add.reduce, np.maximum.reduce, np.logical_or.reduce, np.bitwise_xor.reduce),
]
ALONG_ONE_AXIS = [
    *functions_of("cumsum cumprod nancumsum sort argsort"),
    *functions_of("fft ifft rfft irfft hfft ihfft", np.fft),
    *(np.add.accumulate, np.maximum.accumulate),
]


@pytest.mark.parametrize("function", REDUCTIONS + ALONG_ONE_AXIS + [np.percentile, np.partition, np.argpartition])
def test_awkward_arrays(team, function, rounds=8):
    rng = np.random.default_rng([team.size, *function.__name__.encode()])
    rest = {np.percentile: ([1, 62.5],), np.partition: (1,), np.argpartition: (1,)}.get(function, ())
    for _ in range(rounds):
        array = awkward(rng)
        options = {"axis": int(rng.integers(-1, array.ndim))}
        if function in REDUCTIONS or function is np.percentile:
            options = {"axis": [*[options["axis"]] * 3, None, (0, -1), (0, 1)][rng.integers(6)]}
            options["keepdims"] = bool(rng.integers(3) == 0)
        with np.errstate(over="ignore"):
            divides(team, function, array, *rest, **options)
    square = normal(300, 300) > 0 if function == np.bitwise_xor.reduce else normal(300, 300)
    assert divides(team, function, square, *rest, axis=1)


@pytest.mark.parametrize("function", functions_of("sum mean max min any all"))
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i8", "?"])
def test_small_windows(team, function, dtype):
    picture = (normal(240, 250) * 40).astype("i8" if dtype == "u1" else "f8").astype(dtype)
    picture[:9], picture[40:60, 30:] = -0.0, 0
    positive_zeros = np.where(picture == 0, 0, picture).astype(dtype)
    is_ordered = (function in (np.sum, np.mean) and dtype[0] == "f") or (function, dtype) == (np.mean, "i8")
    for array in (picture, positive_zeros):
        windows = [(sliding_window_view(array.ravel(), length), -1) for length in (2, 7, 8, 9, 16, 31, 128)]
        windows += [(sliding_window_view(array, 11, 1), 2), (sliding_window_view(array.ravel(), 20)[::3], 1)]
        windows += [(sliding_window_view(array, (3, 5)), (2, 3)), (array.reshape(120, 2, 125, 2), (1, 3))]
        windows += [(sliding_window_view(array, 9, 0), 2), (sliding_window_view(array.ravel(), 9).T, 0)]
        windows += [(array.reshape(100, 200, 3)[::2], -1), (sliding_window_view(array.T, 9, 0), 2)]
        for keepdims in (True, False):
            taken = [divides(team, function, view, axis, keepdims=keepdims) for view, axis in windows]
    assert all(taken[:8]) or (function, dtype) == (np.mean, "i8")
    assert all(taken[9:11]) or is_ordered


@pytest.mark.parametrize("function", functions_of("sum mean var std nansum nanmean nanvar nanstd nanmax nanmedian"))
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_tall_tables_and_whole_arrays(team, function, dtype):
    table = normal(40_003, 6).astype(dtype)
    if function.__name__.startswith("nan"):
        table[::7, 1:4] = np.nan
    assert divides(team, function, table, axis=0)
    assert divides(team, function, table)
    assert divides(team, function, table[:, :2].ravel()[::-1])


@pytest.mark.parametrize("shape", [(20_001, 6), (20_001, 5), (150, 700), (3, 70_000)])
def test_scans_and_sums_keep_signed_zeros(team, shape):
    table = normal(*shape).copy()
    table[:, 1], table[2] = -0.0, -0.0
    assert divides(team, np.cumsum, table, 0)
    assert divides(team, np.sum, table, 0)
    divides(team, np.sum, table, 1)


@pytest.mark.parametrize("function", functions_of("quantile nanquantile percentile nanpercentile"))
@pytest.mark.parametrize("q", [0.3, 1, [0, 0.01, 0.5, 0.99, 1]])
def test_quantiles_of_long_lines(team, function, q):
    table = normal(33_000, 3).copy()
    if function.__name__.startswith("nan"):
        table[::9, 1] = np.nan
    assert divides(team, function, table, q, axis=0)
    assert divides(team, function, table, q)


@pytest.mark.parametrize("dtype", ["f8", "i8", "u8", "i4"])
def test_one_long_line_is_sorted(team, dtype):
    line = np.random.default_rng(1).permutation(140_000).astype(dtype) - (0 if dtype == "u8" else 500)
    if dtype == "f8":
        line[::50] = 0.5 + normal(2800) * 1e-9  # Their ranks differ only in the bits that make way for the index.
    assert divides(team, np.sort, line) and divides(team, np.argsort, line)
    line[7] = line[100_001]
    assert not divides(team, np.argsort, line)
    assert divides(team, np.argsort, line, stable=True)


@pytest.mark.parametrize("shape", [(140_000,), (300, 300)])
def test_sorting_in_place(team, shape):
    array = normal(*shape).copy()
    assert call_in_parallel(team, Method("sort"), (array,), {"axis": 0}) is None
    assert np.array_equal(array, np.sort(normal(*shape), axis=0))


@pytest.mark.parametrize("function", functions_of("fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn", np.fft))
def test_transforms_of_several_axes(team, function):
    assert divides(team, function, normal(41, 50, 37))
    assert divides(team, function, normal(41, 50, 37).astype("f4").T, (30, 45), (2, 0), "ortho")


@pytest.mark.parametrize("function", [np.cov, np.corrcoef])
def test_covariance(team, function):
    table = normal(20_001, 6) + 100
    for array, options in [(table, {"rowvar": False}), (table.T.copy(), {})]:
        got = call_in_parallel(team, function, (array,), options)
        np.testing.assert_allclose(got, function(array, **options), atol=1e-13, strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_what_would_warn_is_left_to_numpy(team, axis):
    for shape in [(40_000, 4), (400, 400)]:
        table = normal(*shape).copy()
        table[:, 2] = table[2] = np.nan
        for function in functions_of("nanmean nanstd nanmax nanmedian nanargmax"):
            assert not divides(team, function, table, axis=axis)
        for function in functions_of("sum var cumsum"):
            assert not divides(team, function, np.full(shape, 1e308), axis=axis)
        assert not divides(team, np.var, normal(*shape), axis=axis, ddof=shape[axis])


@pytest.mark.parametrize("function", [np.nanmin, np.nanmax, np.fmin.reduce, np.fmax.reduce, np.min, np.max, np.ptp])
@pytest.mark.parametrize("order", "CF")
def test_an_extreme_among_zeros_has_the_sign_that_numpy_gives(team, function, order):
    zeros = np.copysign(0.0, normal(1003, 301)).copy(order)
    for axis in (0, 1):
        divides(team, function, zeros, axis=axis)
    assert divides(team, function, abs(zeros), axis=1)
    assert divides(team, function, -abs(zeros), axis=1)
