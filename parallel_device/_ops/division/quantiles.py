"""Medians, quantiles and percentiles, with or without NaNs."""

import contextlib

import numpy as np

from ..._program.types import Array, Function, Kwargs
from ..._runtime.team import Team
from .axes import (
    LEAST_SIZE,
    DeclinedError,
    along_free_axis,
    check_some_numbers,
    enlarged,
    has_negative_zero,
    over,
    piece_count,
    rule,
    spans,
    used_axes,
)

_LONG_LINE = 2**15
_MOST_LINES = 256
_MOST_QUANTILES = 8
_LEAST_RUN_BYTES = 16
_MARGIN = 5
"""How many standard deviations of a sample's rank a bracket reaches either way. A miss costs only time."""


def _brackets(lines: Array, fractions: Array) -> Array:
    """For each fraction and line, a low and a high value between which that quantile almost surely lies."""
    length = lines.shape[1]
    places = np.sort(np.random.default_rng(0).integers(length, size=int(length ** (2 / 3) / 2)))
    sample = np.sort(lines[:, places])
    sizes = len(places) - np.isnan(sample).sum(axis=1)
    shares = fractions[:, None]
    margins = _MARGIN * np.sqrt(sizes * shares * (1 - shares)) + _MARGIN
    ranks = np.array([sizes * shares - margins, sizes * shares + margins]).astype(np.intp)
    limits = np.finfo(lines.dtype) if lines.dtype.kind == "f" else np.iinfo(lines.dtype)
    low, high = sample[np.arange(len(lines)), ranks.clip(0, len(places) - 1)]
    low[ranks[0] < 0], high[ranks[1] >= sizes] = limits.min, limits.max
    if ((sample >= low[..., None]) & (sample <= high[..., None])).sum() > sample.size // 2:
        raise DeclinedError  # There are so many ties that it would gather most of the array.
    return np.stack([low, high], axis=1)[..., None]


def _row_counts(mask: Array) -> Array:
    counts: Array = np.bitwise_count(np.packbits(mask, axis=-1)).sum(axis=-1, dtype=np.intp)
    return counts


def _neighbours(team: Team, lines: Array, fractions: Array, skips_nan: bool) -> tuple[Array, Array]:
    """For each fraction and line, the two entries around the quantile, and how far it lies from the first.

    One pass counts the entries below each bracket and gathers those within it, so only those few need ordering.
    """
    brackets = _brackets(lines, fractions)

    def sift(part: slice) -> tuple[Array, Array, Array, list[Array]]:
        block = np.ascontiguousarray(lines[:, part])
        below = block < brackets[:, 0]
        within = (block <= brackets[:, 1]) ^ below
        gathered = [block.reshape(-1)[np.flatnonzero(mask)] for mask in within]
        return _row_counts(block == block), _row_counts(below), _row_counts(within), gathered

    numbers, below, within, gathered = zip(*over(team, sift, spans(lines.shape[1], piece_count(team, lines))))
    counts, ends = np.sum(numbers, axis=0), np.cumsum(within, axis=-1)
    positions = (counts - 1) * fractions[:, None]
    first = np.floor(positions).astype(np.intp)
    ranks = np.stack([first, np.minimum(first + 1, counts - 1)], axis=-1) - np.sum(below, axis=0)[..., None]
    is_missed = ranks.min() < 0 or (ranks[..., 1] >= np.sum(within, axis=0)).any()
    if is_missed or counts.min() < (1 if skips_nan else lines.shape[1]):
        raise DeclinedError
    starts = ends - within

    def select(number: int) -> Array:
        fraction, line = divmod(number, len(lines))
        bounds = zip(gathered, starts[:, fraction, line].tolist(), ends[:, fraction, line].tolist())
        values = np.concatenate([each[fraction][start:end] for each, start, end in bounds])
        has_two_zeros = has_negative_zero(values)
        values.partition(ranks[fraction, line])
        pair: Array = values[ranks[fraction, line]]
        if has_two_zeros and not pair.all():
            raise DeclinedError
        return pair

    return np.reshape(team.map(select, first.size), ranks.shape), positions - first


def _by_selection(team: Team, function: Function, array: Array, axis: int, options: Kwargs) -> object:
    sample = function(np.ones((2,) * array.ndim, array.dtype), **options)  # It also raises for bad quantiles.
    fractions = np.asarray(options.get("q", 0.5)) / (100 if "percentile" in function.__name__ else 1)
    lines = np.atleast_2d(array.T if axis == 0 else array)
    pairs, rests = _neighbours(team, lines, fractions.reshape(-1), function.__name__.startswith("nan"))
    # NumPy itself interpolates, so that the rounding is its own.
    found = [
        np.quantile(pair, rest) if "q" in options else np.mean(pair if rest else pair[:1])
        for pair, rest in zip(pairs.reshape(-1, 2), rests.flat)
    ]
    if array.ndim == 1:
        return np.reshape(found, fractions.shape)[()]
    result = enlarged(team, sample, -1, len(lines))
    result[...] = np.reshape(found, result.shape)
    return result


def _can_select(array: Array, axis: int, options: Kwargs) -> bool:
    if array.ndim > 2 or array.shape[axis] < _LONG_LINE or 1 in array.shape or options.get("keepdims"):
        return False
    if array.size // array.shape[axis] > _MOST_LINES:
        return False
    if "q" not in options:
        return array.dtype.kind in "iuf" and array.itemsize in (4, 8)
    q = np.asarray(options["q"])
    is_linear = options.get("method", "linear") == "linear"
    return (
        is_linear and array.dtype.char == "d" and q.dtype.char in "dl" and q.ndim < 2 and 0 < q.size <= _MOST_QUANTILES
    )


@rule
def divide_quantile(team: Team, function: Function, array: Array, options: Kwargs) -> object:
    if options.keys() - {"q", "axis", "method", "keepdims"} or array.dtype.kind not in "iuf" or array.size < LEAST_SIZE:
        return NotImplemented
    if options.get("axis") is None and array.flags.c_contiguous and not options.get("keepdims"):
        array = array.reshape(-1)
    used = used_axes(array, options.get("axis"))
    if len(used) == 1 and _can_select(array, used[0], options):
        with contextlib.suppress(DeclinedError):
            return _by_selection(team, function, array, used[0], options)
    skips_nan = function.__name__.startswith("nan")
    if not used or (skips_nan and function is not np.nanmedian and array.shape[used[0]] < 4096):
        return NotImplemented  # NumPy loops over short lines in Python, under the GIL.

    def call(piece: Array) -> Array:
        if skips_nan:
            check_some_numbers(piece, used)
        result: Array = function(piece, **options)
        return result

    return along_free_axis(team, call, array, used, bool(options.get("keepdims")), _LEAST_RUN_BYTES)
