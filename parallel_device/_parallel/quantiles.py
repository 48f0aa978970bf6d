"""Parallel medians, quantiles and percentiles, with or without NaNs."""

import contextlib

import numpy as np

from .._ir.types import Array, Function, Kwargs
from .._ops.record import functions_of
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .axes import (
    allocate_enlarged,
    along_free_axis,
    check_some_numbers,
    has_negative_zero,
    parallelizes_by_axis,
    piece_count,
    used_axes,
)
from .partition import Declined, require, spans

_LONG_ROW = 2**15
_MOST_ROWS = 256
_MOST_QUANTILES = 8
_LEAST_RUN_BYTES = 16
_MARGIN = 5
"""How many standard deviations of a sample's rank a bracket reaches either way. A miss costs only time."""


def _brackets(rows: Array, fractions: Array) -> Array:
    """For each fraction and row, a low and a high value between which that quantile almost surely lies."""
    length = rows.shape[1]
    places = np.sort(np.random.default_rng(0).integers(length, size=int(length ** (2 / 3) / 2)))
    sample = np.sort(rows[:, places])
    sizes = len(places) - np.isnan(sample).sum(axis=1)
    shares = fractions[:, None]
    margins = _MARGIN * np.sqrt(sizes * shares * (1 - shares)) + _MARGIN
    ranks = np.array([sizes * shares - margins, sizes * shares + margins]).astype(np.intp)
    limits = np.finfo(rows.dtype) if rows.dtype.kind == "f" else np.iinfo(rows.dtype)
    low, high = sample[np.arange(len(rows)), ranks.clip(0, len(places) - 1)]
    low[ranks[0] < 0], high[ranks[1] >= sizes] = limits.min, limits.max
    # With many ties, the brackets would hold most of the array.
    require(((sample >= low[..., None]) & (sample <= high[..., None])).sum() <= sample.size // 2)
    return np.stack([low, high], axis=1)[..., None]


def _row_counts(mask: Array) -> Array:
    counts: Array = np.bitwise_count(np.packbits(mask, axis=-1)).sum(axis=-1, dtype=np.intp)
    return counts


def _neighbours(pool: ThreadPool, rows: Array, fractions: Array, skips_nan: bool) -> tuple[Array, Array]:
    """For each fraction and row, the two entries around the quantile, and how far it lies from the first.

    One pass counts the entries below each bracket and gathers those within it, so only those few need ordering.
    """
    brackets = _brackets(rows, fractions)

    def sift(part: slice) -> tuple[Array, Array, Array, list[Array]]:
        block = np.ascontiguousarray(rows[:, part])
        below = block < brackets[:, 0]
        within = (block <= brackets[:, 1]) ^ below
        gathered = [block.reshape(-1)[np.flatnonzero(mask)] for mask in within]
        return _row_counts(block == block), _row_counts(below), _row_counts(within), gathered

    numbers, below, within, gathered = zip(*pool.map(sift, spans(rows.shape[1], piece_count(pool, rows))))
    counts, ends = np.sum(numbers, axis=0), np.cumsum(within, axis=-1)
    positions = (counts - 1) * fractions[:, None]
    first = np.floor(positions).astype(np.intp)
    ranks = np.stack([first, np.minimum(first + 1, counts - 1)], axis=-1) - np.sum(below, axis=0)[..., None]
    is_missed = ranks.min() < 0 or (ranks[..., 1] >= np.sum(within, axis=0)).any()
    require(not is_missed and counts.min() >= (1 if skips_nan else rows.shape[1]))
    starts = ends - within

    def select(number: int) -> Array:
        fraction, row = divmod(number, len(rows))
        bounds = zip(gathered, starts[:, fraction, row].tolist(), ends[:, fraction, row].tolist())
        values = np.concatenate([each[fraction][start:end] for each, start, end in bounds])
        has_two_zeros = has_negative_zero(values)
        values.partition(ranks[fraction, row])
        pair: Array = values[ranks[fraction, row]]
        require(not has_two_zeros or pair.all())
        return pair

    return np.reshape(pool.map(select, range(first.size)), ranks.shape), positions - first


def _select_quantiles(pool: ThreadPool, function: Function, array: Array, axis: int, options: Kwargs) -> object:
    sample = function(np.ones((2,) * array.ndim, array.dtype), **options)  # It also raises for bad quantiles.
    fractions = np.asarray(options.get("q", 0.5)) / (100 if "percentile" in function.__name__ else 1)
    rows = np.atleast_2d(array.T if axis == 0 else array)
    pairs, rests = _neighbours(pool, rows, fractions.reshape(-1), function.__name__.startswith("nan"))
    # NumPy itself interpolates, so that the rounding is its own.
    found = [
        np.quantile(pair, rest) if "q" in options else np.mean(pair if rest else pair[:1])
        for pair, rest in zip(pairs.reshape(-1, 2), rests.flat)
    ]
    if array.ndim == 1:
        return np.reshape(found, fractions.shape)[()]
    result = allocate_enlarged(pool, sample, -1, len(rows))
    result[...] = np.reshape(found, result.shape)
    return result


def _can_select(array: Array, axis: int, options: Kwargs) -> bool:
    if array.ndim > 2 or array.shape[axis] < _LONG_ROW or 1 in array.shape or options.get("keepdims"):
        return False
    if array.size // array.shape[axis] > _MOST_ROWS:
        return False
    if "q" not in options:
        return array.dtype.kind in "iuf" and array.itemsize in (4, 8)
    q = np.asarray(options["q"])
    is_linear = options.get("method", "linear") == "linear"
    has_few_quantiles = q.ndim < 2 and 0 < q.size <= _MOST_QUANTILES
    return is_linear and array.dtype.char == "d" and q.dtype.char in "dl" and has_few_quantiles


@parallelizes_by_axis(*functions_of("median quantile percentile nanmedian nanquantile nanpercentile"))
def _quantile(pool: ThreadPool, function: Function, array: Array, options: Kwargs) -> object:
    require(options.keys() <= {"q", "axis", "method", "keepdims"})
    require(array.dtype.kind in "iuf" and array.size >= thresholds.parallel)
    if options.get("axis") is None and array.flags.c_contiguous and not options.get("keepdims"):
        array = array.reshape(-1)
    used = used_axes(array, options.get("axis"))
    if len(used) == 1 and _can_select(array, used[0], options):
        with contextlib.suppress(Declined):
            return _select_quantiles(pool, function, array, used[0], options)
    skips_nan = function.__name__.startswith("nan")
    # NumPy loops over short slices in Python, under the GIL.
    require(used and (not skips_nan or function is np.nanmedian or array.shape[used[0]] >= 4096))

    def call(piece: Array) -> Array:
        if skips_nan:
            check_some_numbers(piece, used)
        result: Array = function(piece, **options)
        return result

    return along_free_axis(pool, call, array, used, bool(options.get("keepdims")), _LEAST_RUN_BYTES)
