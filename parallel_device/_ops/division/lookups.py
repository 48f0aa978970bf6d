"""Histograms, whose counts merge exactly, and lookups and convolutions, which divide by output."""

from typing import Any

import numpy as np

from ..._program.types import Array, Function
from ..._runtime.blas import blas_limit
from ..._runtime.team import Team
from .cuts import (
    BLOCK,
    NUMBERS,
    assign,
    blocks,
    divides,
    each,
    is_array,
    require,
    shares,
    spans,
)

_UNROLLED = 11
"""With up to this many real taps NumPy is as quick as a copy, so dividing pays only where pages would be fresh."""
_SMALL_TABLE = BLOCK // 4
"""Each piece checks, converts or allocates a table anew, which must cost less than the piece."""


def _flat(team: Team, array: Array) -> Array:
    """``array.ravel()``."""
    if array.flags.c_contiguous:
        return array.reshape(-1)
    result = team.allocate((array.size,), array.dtype)
    assign(team, (result.reshape(array.shape), array))
    return result


def _extremes(team: Team, values: Array) -> Array:
    """The least and the greatest entry, which decide automatic bins."""
    found = np.array(each(team, lambda part: (values[part].min(), values[part].max()), _shared(team, values)))
    least, greatest = found.min(), found.max()
    # Which zero is the greatest depends on the order of comparison, and it becomes the last edge.
    return np.array([least, values.max() if greatest == 0 else greatest], values.dtype)


def _shared(team: Team, values: Array) -> list[slice]:
    return spans(len(values), shares(team, len(values)))


@divides(np.histogram)
def _histogram(
    team: Team,
    function: Function,
    a: Array,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: None = None,
) -> tuple[Array, Array]:
    require(is_array(a, "iuf") and a.size >= 2 * BLOCK and weights is None and not isinstance(bins, str))
    is_uniform = np.ndim(bins) == 0
    require((bins if is_uniform else len(bins)) <= _SMALL_TABLE)
    values = _flat(team, a)
    if is_uniform and range is None:
        range = tuple(_extremes(team, values))
    edges = function(values[:1], bins, range)[1]
    counts = np.sum(each(team, lambda part: function(values[part], bins, range)[0], _shared(team, values)), axis=0)
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


@divides(np.histogram2d)
def _histogram2d(team: Team, function: Function, x: Array, y: Array, bins: Any = 10, range: Any = None) -> object:
    require(is_array(x, "iuf") and is_array(y, "iuf") and x.shape == y.shape == (x.size,) and x.size >= BLOCK)
    ends = _extremes(team, x), _extremes(team, y)
    require(ends[0][1] != 0 and ends[1][1] != 0)  # NumPy finds the sign of a zero in a copy with other strides.
    total, *edges = function(*ends, bins, range)
    require(total.size * team.size <= x.size)

    def count(part: slice) -> Array:
        counts: Array = function(x[part], y[part], edges)[0]
        return counts

    total[...] = sum(each(team, count, spans(x.size, team.size)))
    return total, *edges


@divides(np.bincount)
def _bincount(team: Team, function: Function, x: Array, /, weights: None = None, minlength: int = 0) -> Array:
    require(is_array(x, "iu") and x.ndim == 1 and x.size >= 4 * BLOCK and weights is None)
    # NumPy scans for the extremes under the GIL. What the team saves is the conversion of narrow integers.
    require(x.itemsize < np.dtype(np.intp).itemsize and type(minlength) is int and minlength >= 0)
    length = max(int(max(each(team, lambda part: x[part].max(), _shared(team, x)))) + 1, minlength)
    require(length <= _SMALL_TABLE)
    found = each(team, lambda part: function(x[part], minlength=length), blocks(team, x.size, x.size // 4))
    counts: Array = np.sum(found, axis=0)
    return counts


def _looked_up(team: Team, keys: Array, look_up: Function) -> Array:
    require(is_array(keys, NUMBERS) and keys.size >= BLOCK and (keys.ndim == 1 or keys.flags.c_contiguous))
    flat = keys.reshape(-1)
    result = team.allocate(keys.shape, look_up(flat[:2]).dtype)
    target = result.reshape(-1)
    each(team, lambda part: np.copyto(target[part], look_up(flat[part])), blocks(team, flat.size, flat.size))
    return result


def _table(given: Any) -> Array:
    table = np.asarray(given)
    require(is_array(table, "biuf") and table.ndim == 1)
    return table


def _is_sorted(table: Array) -> bool:
    """If it is not, what a search finds depends on the search before it."""
    return bool((table[:-1] <= table[1:]).all())


@divides(np.searchsorted)
def _searchsorted(team: Team, function: Function, a: Array, v: Array, side: str = "left", sorter: None = None) -> Array:
    table = _table(a)
    require(sorter is None and is_array(v, "biuf") and v.size >= max(BLOCK, table.size // 8) and _is_sorted(table))
    table = np.ascontiguousarray(table, np.result_type(table, v))
    return _looked_up(team, v, lambda keys: function(table, keys, side))


@divides(np.digitize)
def _digitize(team: Team, function: Function, x: Array, bins: Any, right: bool = False) -> Array:
    table = _table(bins)
    require(table.size <= _SMALL_TABLE and (_is_sorted(table) or _is_sorted(table[::-1])))
    return _looked_up(team, x, lambda keys: function(keys, table, right))


@divides(np.interp)
def _interp(team: Team, function: Function, x: Array, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Array:
    table, values = _table(xp), np.asarray(fp)
    require(is_array(x, "biuf") and table.size <= _SMALL_TABLE and _is_sorted(table))
    return _looked_up(team, x, lambda keys: function(keys, table, values, left, right))


@divides(np.isin)
def _isin(
    team: Team,
    function: Function,
    element: Array,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
) -> Array:
    table = np.asarray(test_elements)
    require(is_array(table, "biuf") and table.size <= _SMALL_TABLE and not assume_unique)
    # Between other dtypes, the method that NumPy picks by size decides whether integers are rounded.
    require(is_array(element, "biuf") and (element.dtype.kind == table.dtype.kind or element.dtype.kind == "f"))
    return _looked_up(team, element, lambda keys: function(keys, table, invert=invert))


@divides(np.convolve, np.correlate)
def _convolve(team: Team, function: Function, a: Array, v: Any, mode: str | None = "") -> Array:
    taps, mode = np.asarray(v), ("full" if function is np.convolve else "valid") if mode == "" else mode
    if function is np.convolve and np.size(a) < taps.size:
        a, taps = taps, np.asarray(a)
    require(is_array(a, NUMBERS) and is_array(taps, NUMBERS) and a.ndim == taps.ndim == 1)
    width = len(taps)
    require(len(a) >= max(BLOCK, 8 * width))
    require(width > _UNROLLED or a.dtype.kind != "f" or len(a) >= 64 * BLOCK)
    left, right = {"valid": (0, 0), "same": (width // 2, (width - 1) // 2), "full": (width - 1, width - 1)}[str(mode)]
    inner = len(a) - width + 1
    result = team.allocate((left + inner + right,), function(a[:width], taps, "valid").dtype)

    def task(part: slice) -> None:
        # A piece at an end is extended as the whole is. Where that also extends its other end, the extra is dropped.
        before, after = 0 if part.start else left, right if part.stop == inner else 0
        with blas_limit(1):
            found = function(a[part.start : part.stop + width - 1], taps, mode if before or after else "valid")
        skipped, count = left - before if before or after else 0, before + part.stop - part.start + after
        result[left + part.start - before :][:count] = found[skipped : skipped + count]

    each(team, task, blocks(team, inner, inner // 4))
    return result
