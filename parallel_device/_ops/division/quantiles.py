"""Medians, quantiles and percentiles, with or without NaNs."""

import math

import numpy as np

from ..._program.types import Array, Function, Kwargs
from ..._runtime.team import Team
from .axes import (
    DeclinedError,
    along_free_axis,
    check_some_numbers,
    enlarged,
    has_negative_zero,
    over,
    rule,
    spans,
    used_axes,
)

_LONG_LINE = 2**15
_MOST_QUANTILES = 16
_BLOCK_ROWS = 2**13
_LEAST_RUN_BYTES = 16


def _select(line: Array, ranks: list[int], start: int = 0) -> None:
    """Put the entries of some ascending ranks in place. NumPy has a vector loop for one rank, but not for several."""
    if not ranks:
        return
    middle = len(ranks) // 2
    place = ranks[middle] - start
    if 0 < place < len(line) - 1:
        line.partition(place)
    else:
        extreme = line.argmax() if place else line.argmin()
        line[[place, extreme]] = line[[extreme, place]]
    _select(line[:place], ranks[:middle], start)
    _select(line[place + 1 :], ranks[middle + 1 :], start + place + 1)


def _of_line(line: Array, fractions: Array | None, skips_nan: bool) -> object:
    """The median, or else the linear quantiles at `fractions`, of a line that may be reordered."""
    missing = np.flatnonzero(np.isnan(line))
    count = len(line) - len(missing)
    if len(missing) and not (skips_nan and count):
        raise DeclinedError
    if len(missing):
        line[missing] = np.inf  # That is last in the order too, and needs no special care.
    positions = (count - 1) * (np.array([0.5]) if fractions is None else fractions.reshape(-1))
    below = np.floor(positions).astype(np.intp)
    above = np.array([count // 2]) if fractions is None else np.minimum(below + 1, count - 1)
    has_two_zeros = has_negative_zero(line)
    _select(line, sorted({*below.tolist(), *above.tolist()}))
    pairs = np.stack([line[below], line[above]], axis=1)
    if not np.isfinite(pairs).all() or (has_two_zeros and not pairs.all()):
        raise DeclinedError
    if fractions is None:
        return np.mean(pairs[0, : 2 - count % 2])
    return np.reshape([np.quantile(pair, rest) for pair, rest in zip(pairs, positions - below)], fractions.shape)[()]


def _by_selection(team: Team, function: Function, array: Array, axis: int, options: Kwargs) -> object:
    skips_nan = function.__name__.startswith("nan")
    sample = function(np.ones((2,) * array.ndim, array.dtype), **options)  # It also raises for bad quantiles.
    fractions = None
    if "q" in options:
        fractions = np.asarray(options["q"]) / (100 if "percentile" in function.__name__ else 1)
    if array.ndim == 1:
        return _of_line(array.copy(), fractions, skips_nan)
    lines = array.T if axis == 0 else array
    result = enlarged(team, sample, -1, len(lines))

    def select(part: slice) -> None:
        group = np.empty(lines[part].shape, array.dtype)
        for rows in spans(group.shape[1], group.shape[1] // _BLOCK_ROWS if len(group) > 1 else 1):
            group[:, rows] = lines[part, rows]
        for number, line in enumerate(group, part.start):
            result[..., number] = _of_line(line, fractions, skips_nan)

    # Columns share cache lines, so they are best fetched together. But NumPy's nan* functions hold only one at a time.
    together = 1 if skips_nan or lines.strides[1] == array.itemsize else 8
    over(team, select, spans(len(lines), team.size * math.ceil(len(lines) / together / team.size)))
    return result


def _can_select(array: Array, axis: int, options: Kwargs) -> bool:
    if array.ndim > 2 or array.shape[axis] < _LONG_LINE or 1 in array.shape or options.get("keepdims"):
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
    if options.keys() - {"q", "axis", "method", "keepdims"} or array.dtype.kind not in "iuf" or array.size < 2**16:
        return NotImplemented
    if options.get("axis") is None and array.flags.c_contiguous and not options.get("keepdims"):
        array = array.reshape(-1)
    used = used_axes(array, options.get("axis"))
    if len(used) == 1 and _can_select(array, used[0], options):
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
