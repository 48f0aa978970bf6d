"""Parallel histograms, whose counts merge exactly, and lookups and convolutions, which are split by output."""

from typing import Any

import numpy as np

from .._ir.types import Array, Function
from .._native.core import count_in_bins
from .._runtime.blas import blas_limit
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .copies import flat_copy
from .partition import NUMBERS, blocks, is_array, parallelizes, require, spans, task_count

_UNROLLED = 11
"""With up to this many real taps NumPy is as fast as a copy, so threads help only with page faults."""
_SMALL_TABLE = 2**14
"""The largest table allowed. Each piece checks, converts or allocates it again, which must cost less than the piece."""


def _extremes(pool: ThreadPool, values: Array) -> Array:
    """The least and the greatest entry, which decide automatic bins."""
    found = np.array(pool.map(lambda part: (values[part].min(), values[part].max()), _split(pool, values)))
    least, greatest = found.min(), found.max()
    # Which zero is the greatest depends on the order of comparison, and it becomes the last edge.
    return np.array([least, values.max() if greatest == 0 else greatest], values.dtype)


def _split(pool: ThreadPool, values: Array) -> list[slice]:
    return spans(len(values), task_count(pool, len(values)) if len(values) >= 2 * thresholds.block else 1)


@parallelizes(np.histogram)
def _histogram(
    pool: ThreadPool,
    function: Function,
    a: Array,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: None = None,
) -> tuple[Array, Array]:
    require(is_array(a, "iuf") and a.size >= thresholds.block / 2 and weights is None and not isinstance(bins, str))
    is_uniform = np.ndim(bins) == 0
    require((bins if is_uniform else len(bins)) <= _SMALL_TABLE)
    values = a.reshape(-1) if a.flags.c_contiguous and a.flags.aligned else flat_copy(pool, a)
    if is_uniform and range is None:
        range = tuple(_extremes(pool, values))
    edges = function(values[:1], bins, range)[1]
    if is_uniform and values.dtype == edges.dtype == np.float64 and 1e-300 < edges[-1] / 2 - edges[0] / 2 < 1e300:
        counts = count_in_bins(pool, values, edges)
    else:
        counts = np.sum(pool.map(lambda part: function(values[part], bins, range)[0], _split(pool, values)), axis=0)
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


@parallelizes(np.histogram2d)
def _histogram2d(pool: ThreadPool, function: Function, x: Array, y: Array, bins: Any = 10, range: Any = None) -> object:
    require(is_array(x, "iuf") and is_array(y, "iuf") and x.shape == y.shape == (x.size,))
    require(x.size >= thresholds.block)
    ends = _extremes(pool, x), _extremes(pool, y)
    require(ends[0][1] != 0 and ends[1][1] != 0)  # NumPy finds the sign of a zero in a copy with other strides.
    total, *edges = function(*ends, bins, range)
    require(total.size * pool.size <= x.size)
    total[...] = sum(pool.map(lambda part: function(x[part], y[part], edges)[0], spans(x.size, pool.size)))
    return total, *edges


@parallelizes(np.bincount)
def _bincount(pool: ThreadPool, function: Function, x: Array, /, weights: None = None, minlength: int = 0) -> Array:
    require(is_array(x, "iu") and x.ndim == 1 and x.size >= 4 * thresholds.block and weights is None)
    # NumPy scans for the extremes under the GIL. What the thread pool saves is the conversion of narrow integers.
    require(x.itemsize < np.dtype(np.intp).itemsize and type(minlength) is int and minlength >= 0)
    length = max(int(max(pool.map(lambda part: x[part].max(), _split(pool, x)))) + 1, minlength)
    require(length <= _SMALL_TABLE)
    found = pool.map(lambda part: function(x[part], minlength=length), blocks(pool, x.size, x.size // 4))
    counts: Array = np.sum(found, axis=0)
    return counts


def _map_keys(pool: ThreadPool, keys: Array, look_up: Function) -> Array:
    require(is_array(keys, NUMBERS) and keys.size >= thresholds.block and (keys.ndim == 1 or keys.flags.c_contiguous))
    flat = keys.reshape(-1)
    result = pool.allocate(keys.shape, look_up(flat[:2]).dtype)
    target = result.reshape(-1)
    pool.map(lambda part: np.copyto(target[part], look_up(flat[part])), blocks(pool, flat.size, flat.size))
    return result


def _table(given: Any) -> Array:
    table = np.asarray(given)
    require(is_array(table, "biuf") and table.ndim == 1)
    return table


def _is_sorted(table: Array) -> bool:
    """Whether `table` ascends. In an unsorted table, what a search finds depends on the search before it."""
    return bool((table[:-1] <= table[1:]).all())


@parallelizes(np.searchsorted)
def _searchsorted(
    pool: ThreadPool, function: Function, a: Array, v: Array, side: str = "left", sorter: None = None
) -> Array:
    table = _table(a)
    require(sorter is None and is_array(v, "biuf"))
    require(v.size >= max(thresholds.block, table.size // 8) and _is_sorted(table))
    table = np.ascontiguousarray(table, np.result_type(table, v))
    return _map_keys(pool, v, lambda keys: function(table, keys, side))


@parallelizes(np.digitize)
def _digitize(pool: ThreadPool, function: Function, x: Array, bins: Any, right: bool = False) -> Array:
    table = _table(bins)
    require(table.size <= _SMALL_TABLE and (_is_sorted(table) or _is_sorted(table[::-1])))
    return _map_keys(pool, x, lambda keys: function(keys, table, right))


@parallelizes(np.interp)
def _interp(
    pool: ThreadPool, function: Function, x: Array, xp: Any, fp: Any, left: Any = None, right: Any = None
) -> Array:
    table, values = _table(xp), np.asarray(fp)
    require(is_array(x, "biuf") and table.size <= _SMALL_TABLE and _is_sorted(table))
    return _map_keys(pool, x, lambda keys: function(keys, table, values, left, right))


@parallelizes(np.isin)
def _isin(
    pool: ThreadPool,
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
    return _map_keys(pool, element, lambda keys: function(keys, table, invert=invert))


@parallelizes(np.convolve, np.correlate)
def _convolve(pool: ThreadPool, function: Function, a: Array, v: Any, mode: str | None = "") -> Array:
    taps, mode = np.asarray(v), ("full" if function is np.convolve else "valid") if mode == "" else mode
    if function is np.convolve and np.size(a) < taps.size:
        a, taps = taps, np.asarray(a)
    require(is_array(a, NUMBERS) and is_array(taps, NUMBERS) and a.ndim == taps.ndim == 1)
    width = len(taps)
    require(len(a) >= max(thresholds.block, 8 * width))
    require(width > _UNROLLED or a.dtype.kind != "f" or len(a) >= 64 * thresholds.block)
    require(mode in ("valid", "same", "full"))
    left, right = {"valid": (0, 0), "same": (width // 2, (width - 1) // 2), "full": (width - 1, width - 1)}[str(mode)]
    inner = len(a) - width + 1
    result = pool.allocate((left + inner + right,), function(a[:width], taps, "valid").dtype)

    def task(part: slice) -> None:
        # A piece at an end is extended as the whole is. Where that also extends its other end, the extra is dropped.
        before, after = 0 if part.start else left, right if part.stop == inner else 0
        with blas_limit(1):
            found = function(a[part.start : part.stop + width - 1], taps, mode if before or after else "valid")
        skipped, count = left - before if before or after else 0, before + part.stop - part.start + after
        result[left + part.start - before :][:count] = found[skipped : skipped + count]

    pool.map(task, blocks(pool, inner, inner // 4))
    return result
