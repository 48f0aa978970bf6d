"""Parallel advanced indexing. Index arrays are split by output. Masks are counted first, to place each piece."""

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._ir.types import Args, Array, Function
from .._native.core import assign_items, select_items
from .._ops.indexing import axes_taken
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .elementwise import is_apart
from .partition import (
    NUMBERS,
    Declined,
    blocks,
    corner,
    declining_on_error,
    in_row_order,
    is_array,
    parallelizes,
    piece,
    require,
    spans,
    split_keys,
    task_count,
)


def _count_blocks(pool: ThreadPool, mask: Array, size: int) -> list[tuple[slice, slice]]:
    """Blocks of the mask's rows, each with the span of the result that it selects. The rows hold `size` entries."""
    rows = spans(len(mask), max(size // (4 * thresholds.block), pool.size))

    def count(part: slice) -> int:
        return int(np.count_nonzero(mask[part]))

    is_quick = mask.dtype == bool and mask.flags.c_contiguous and mask.size < 64 * thresholds.block
    ends = itertools.accumulate(map(count, rows) if is_quick else pool.map(count, rows), initial=0)
    return list(zip(rows, itertools.starmap(slice, itertools.pairwise(ends))))


def _select(pool: ThreadPool, source: Array, key: object) -> Array:
    """``source[key]`` by the core."""
    if not is_array(source) or (result := select_items(pool, source, key)) is None:
        raise Declined
    return result


def _select_masked(pool: ThreadPool, source: Array, mask: Array) -> Array:
    """``source[mask]``. The core takes dense arrays, and NumPy takes blocks of the others."""
    if (selected := select_items(pool, source, mask)) is not None:
        return selected
    require(source.size >= 2 * thresholds.block and mask.shape == source.shape[: mask.ndim])
    require(mask.ndim == source.ndim or in_row_order(source))
    parts = _count_blocks(pool, mask, source.size)
    result = pool.allocate((parts[-1][1].stop, *source.shape[mask.ndim :]), source.dtype)
    pool.map(lambda part: np.copyto(result[part[1]], source[part[0]][mask[part[0]]]), parts)
    return result


@parallelizes(np.take)
def _take(
    pool: ThreadPool, function: object, a: Array, indices: Array, axis: int | None = None, mode: str = "raise"
) -> Array:
    require(is_array(a) and a.flags.c_contiguous and a.flags.aligned and a.size and is_array(indices, "iu"))
    require(np.can_cast(indices.dtype, np.intp) and (indices.ndim == 1 or indices.flags.c_contiguous))
    if axis is None:
        a, axis = a.reshape(-1), 0
    axis = normalize_axis_index(axis, a.ndim)
    shape = (*a.shape[:axis], *indices.shape, *a.shape[axis + 1 :])
    require(math.prod(shape) >= 2 * thresholds.block or indices.size >= thresholds.block)
    if axis == 0 and mode == "raise" and (found := select_items(pool, a, indices)) is not None:
        return found
    result, flat = pool.allocate(shape, a.dtype), indices.reshape(-1)
    source = a.reshape(math.prod(a.shape[:axis]), a.shape[axis], -1)
    target = result.reshape(len(source), len(flat), -1)

    def task(key: tuple[slice, slice]) -> None:
        rows, span = key
        chosen = np.ascontiguousarray(flat[span], np.intp)
        require(mode != "raise" or (-a.shape[axis] <= chosen.min() and chosen.max() < a.shape[axis]))
        source[rows].take(chosen, 1, target[key], "wrap" if mode == "raise" else mode)  # type: ignore[call-overload]

    if len(source) >= 2 * pool.size:
        pool.map(task, [(rows, slice(None)) for rows in spans(len(source), task_count(pool, result.size))])
    else:
        parts = spans(len(flat), max(len(flat) // (2 * thresholds.block), task_count(pool, result.size)))
        pool.map(task, list(itertools.product(spans(len(source), len(source)), parts)))
    return result


def _gather(pool: ThreadPool, source: Array, indices: Args) -> object:
    """``source[indices]``, for integer arrays on the leading axes."""
    require(in_row_order(source) and all(is_array(index, "iu") and in_row_order(index) for index in indices))
    if (found := select_items(pool, source, indices)) is not None:
        return found
    if len(indices) == 1 and source.flags.c_contiguous:
        return _take(pool, np.take, source, indices[0], 0)
    selection = np.broadcast_shapes(*(index.shape for index in indices))
    shape = selection + source.shape[len(indices) :]
    require(math.prod(shape) >= thresholds.block and selection[0] >= pool.size)
    result, rest = pool.allocate(shape, source.dtype), (slice(None),) * (len(selection) - 1)

    def task(rows: slice) -> None:
        result[rows] = source[tuple(piece(index, (rows, *rest)) for index in indices)]

    pool.map(task, blocks(pool, len(result), result.size))
    return result


def _split_key(source: Array, key: object) -> tuple[Array, Args]:
    """The index arrays that start a key, and the view that the slices after them take."""
    entries = key if type(key) is tuple else (key,)
    arrays = tuple(itertools.takewhile(is_array, entries))
    rest = entries[len(arrays) :]
    require(is_array(source) and arrays and all(type(entry) is slice or entry is Ellipsis for entry in rest))
    axes = axes_taken(arrays, source.ndim)[-1].stop
    return source[(slice(None),) * axes + rest], arrays


@parallelizes(operator.getitem)
def _getitem(pool: ThreadPool, function: Function, source: Array, key: object) -> object:
    source, arrays = _split_key(source, key)
    if len(arrays) == 1 and arrays[0].dtype == bool:
        return _select_masked(pool, source, arrays[0])
    return _gather(pool, source, arrays)


@parallelizes(np.take_along_axis)
def _take_along_axis(pool: ThreadPool, function: Function, arr: Array, indices: Array, axis: int = -1) -> object:
    require(is_array(arr) and is_array(indices, "iu") and arr.ndim == indices.ndim)
    axis = normalize_axis_index(axis, arr.ndim)
    grids = np.ix_(*(np.arange(1 if other == axis else length) for other, length in enumerate(arr.shape)))
    return _gather(pool, arr, (*grids[:axis], indices, *grids[axis + 1 :]))


@parallelizes(np.compress)
def _compress(
    pool: ThreadPool, function: Function, condition: Array, a: Array, axis: int | None = None, out: None = None
) -> object:
    require(out is None and is_array(condition, "b") and condition.ndim == 1 and is_array(a) and a.flags.c_contiguous)
    if axis is None or normalize_axis_index(axis, a.ndim) == 0:
        return _select(pool, a.reshape(-1) if axis is None else a, condition)
    return _take(pool, np.take, a, condition.nonzero()[0], axis)


@parallelizes(np.nonzero)
def _nonzero(pool: ThreadPool, function: Function, a: Array) -> tuple[Array, ...]:
    require(is_array(a, NUMBERS) and a.size >= 2 * thresholds.block and len(a) >= pool.size)
    # NumPy scans a flat mask as fast as the pieces could be copied, until its result needs fresh pages.
    require(a.ndim > 1 or a.dtype != bool or a.size >= 128 * thresholds.block)
    parts = _count_blocks(pool, a, a.size)
    require(parts[-1][1].stop)
    columns = pool.allocate((parts[-1][1].stop, a.ndim), np.dtype(np.intp)).T  # NumPy's are views of one table too.

    def task(part: tuple[slice, slice]) -> None:
        rows, span = part
        places = np.flatnonzero(a[rows].astype(bool, copy=False))  # NumPy's other scans are many times slower.
        for axis in range(a.ndim - 1, 0, -1):
            outer = places // a.shape[axis]
            np.subtract(places, outer * a.shape[axis], out=columns[axis, span])
            places = outer
        np.add(places, rows.start, out=columns[0, span])

    pool.map(task, parts)
    return tuple(columns)


@parallelizes(np.argwhere)
def _argwhere(pool: ThreadPool, function: Function, a: Array) -> Array:
    return np.transpose(_nonzero(pool, function, a))


@parallelizes(np.flatnonzero)
def _flatnonzero(pool: ThreadPool, function: Function, a: Array) -> object:
    require(is_array(a) and (a.ndim == 1 or a.flags.c_contiguous))
    return _nonzero(pool, function, a.reshape(-1))[0]


def _needs_no_cast(target: Array, value: Any) -> bool:
    """Whether `value` already has the dtype of `target`. A cast might warn once for each piece."""
    return (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype == target.dtype


@parallelizes(np.extract)
def _extract(pool: ThreadPool, function: Function, condition: Array, arr: Array) -> Array:
    require(is_array(condition, "b") and is_array(arr) and condition.shape == arr.shape)
    return _select(pool, arr, condition)


@parallelizes(np.place, writes=True)
def _place(pool: ThreadPool, function: Function, arr: Array, mask: Array, vals: Any) -> None:
    require(is_array(arr) and is_array(mask, "b") and mask.shape == arr.shape and assign_items(pool, arr, mask, vals))


@parallelizes(operator.setitem, writes=True)
def _setitem(pool: ThreadPool, function: Function, target: Array, key: Any, value: Any) -> None:
    if is_array(target) and assign_items(pool, target, key, value):
        return
    mask = key[0] if type(key) is tuple and len(key) == 1 else key
    require(is_array(target) and is_array(mask, "b") and mask.shape == target.shape[: mask.ndim])
    require(target.size >= 2 * thresholds.block and _needs_no_cast(target, value) and is_apart(target))
    require(not np.may_share_memory(target, mask) and not np.may_share_memory(target, value))
    if value.shape in ((), rest := target.shape[mask.ndim :]):
        pool.map(lambda rows: function(target[rows], mask[rows], value), blocks(pool, len(mask), target.size // 4))
        return
    parts = _count_blocks(pool, mask, target.size)
    require(value.shape == (parts[-1][1].stop, *rest))
    pool.map(lambda part: function(target[part[0]], mask[part[0]], value[part[1]]), parts)


@parallelizes(np.copyto, writes=True)
def _copy_where(
    pool: ThreadPool, function: Function, target: Array, source: Any, *, where: Any = True, **kwargs: Any
) -> None:
    require(is_array(target, NUMBERS) and target.size >= 2 * thresholds.block and is_apart(target, source, where))
    require(_needs_no_cast(target, source) or type(source) in (bool, int, float))
    require(where is True or is_array(where, "b"))
    with declining_on_error():
        require(np.broadcast_shapes(target.shape, np.shape(source), np.shape(where)) == target.shape)
        function(corner(target).copy(), corner(source), **kwargs)
    keys = split_keys(target, task_count(pool, target.size))
    pool.map(lambda key: function(target[key], piece(source, key), where=piece(where, key), **kwargs), keys)
