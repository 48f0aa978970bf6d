"""Masks and index arrays. Index arrays divide by output. Masks are counted first, so each piece knows its place."""

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..._program.types import Args, Array, Function, Kwargs
from ..._runtime.team import Team
from .cuts import (
    BLOCK,
    NUMBERS,
    Declined,
    attach,
    blocks,
    corner,
    cut,
    divides,
    each,
    in_row_order,
    is_array,
    piece,
    require,
    shares,
    spans,
    strictly,
)
from .pieces import is_apart


def _counted(team: Team, mask: Array, size: int) -> list[tuple[slice, slice]]:
    """Blocks of the mask's rows, each with the span of the result that it selects. The rows hold `size` entries."""
    rows = spans(len(mask), max(size // (4 * BLOCK), team.size))

    def count(part: slice) -> int:
        return int(np.count_nonzero(mask[part]))

    is_quick = mask.dtype == bool and mask.flags.c_contiguous and mask.size < 64 * BLOCK
    ends = itertools.accumulate(map(count, rows) if is_quick else each(team, count, rows), initial=0)
    return list(zip(rows, itertools.starmap(slice, itertools.pairwise(ends))))


def _masked(team: Team, source: Array, mask: Array) -> Array:
    require(source.size >= 2 * BLOCK and mask.shape == source.shape[: mask.ndim])
    require(mask.ndim == source.ndim or in_row_order(source))
    rest = source.shape[mask.ndim :]
    if source.flags.c_contiguous and mask.flags.c_contiguous:
        source, mask = source.reshape(-1, *rest), mask.reshape(-1)
    parts = _counted(team, mask, source.size)
    result = team.allocate((parts[-1][1].stop, *rest), source.dtype)

    def task(part: tuple[slice, slice]) -> None:
        rows, span = part
        if mask.ndim == 1 and source.flags.c_contiguous:  # Only with another mode than "raise" is `out` not buffered.
            source[rows].take(mask[rows].nonzero()[0], 0, result[span], "clip")
        else:
            result[span] = source[rows][mask[rows]]

    each(team, task, parts)
    return result


@divides(np.take)
def _take(
    team: Team, function: object, a: Array, indices: Array, axis: int | None = None, mode: str = "raise"
) -> Array:
    require(is_array(a) and a.flags.c_contiguous and a.flags.aligned and a.size and is_array(indices, "iu"))
    require(np.can_cast(indices.dtype, np.intp) and (indices.ndim == 1 or indices.flags.c_contiguous))
    if axis is None:
        a, axis = a.reshape(-1), 0
    axis = normalize_axis_index(axis, a.ndim)
    shape = (*a.shape[:axis], *indices.shape, *a.shape[axis + 1 :])
    require(math.prod(shape) >= 2 * BLOCK or indices.size >= BLOCK)
    result, flat = team.allocate(shape, a.dtype), indices.reshape(-1)
    source = a.reshape(math.prod(a.shape[:axis]), a.shape[axis], -1)
    target = result.reshape(len(source), len(flat), -1)

    def task(key: tuple[slice, slice]) -> None:
        rows, span = key
        chosen = np.ascontiguousarray(flat[span], np.intp)
        require(mode != "raise" or (-a.shape[axis] <= chosen.min() and chosen.max() < a.shape[axis]))
        source[rows].take(chosen, 1, target[key], "wrap" if mode == "raise" else mode)  # type: ignore[call-overload]

    if len(source) >= 2 * team.size:
        each(team, task, [(rows, slice(None)) for rows in spans(len(source), shares(team, result.size))])
    else:
        parts = spans(len(flat), max(len(flat) // (2 * BLOCK), shares(team, result.size)))
        each(team, task, list(itertools.product(spans(len(source), len(source)), parts)))
    return result


def _gathered(team: Team, source: Array, indices: Args) -> object:
    """``source[indices]``, for integer arrays on the leading axes."""
    require(in_row_order(source) and all(is_array(index, "iu") and in_row_order(index) for index in indices))
    if len(indices) == 1 and source.flags.c_contiguous:
        return _take(team, np.take, source, indices[0], 0)
    selection = np.broadcast_shapes(*(index.shape for index in indices))
    shape = selection + source.shape[len(indices) :]
    require(math.prod(shape) >= BLOCK and selection[0] >= team.size)
    result, rest = team.allocate(shape, source.dtype), (slice(None),) * (len(selection) - 1)

    def task(rows: slice) -> None:
        result[rows] = source[tuple(piece(index, (rows, *rest)) for index in indices)]

    each(team, task, blocks(team, len(result), result.size))
    return result


def _leading(source: Array, key: object) -> tuple[Array, Args]:
    """The index arrays that start a key, and the view that the slices after them take."""
    entries = key if type(key) is tuple else (key,)
    arrays = tuple(itertools.takewhile(is_array, entries))
    rest = entries[len(arrays) :]
    require(is_array(source) and arrays and all(type(entry) is slice or entry is Ellipsis for entry in rest))
    axes = sum(array.ndim if array.dtype == bool else 1 for array in arrays)
    return source[(slice(None),) * axes + rest], arrays


@divides(operator.getitem)
def _getitem(team: Team, function: Function, source: Array, key: object) -> object:
    source, arrays = _leading(source, key)
    if len(arrays) == 1 and arrays[0].dtype == bool:
        return _masked(team, source, arrays[0])
    return _gathered(team, source, arrays)


@divides(np.take_along_axis)
def _take_along_axis(team: Team, function: Function, arr: Array, indices: Array, axis: int = -1) -> object:
    require(is_array(arr) and is_array(indices, "iu") and arr.ndim == indices.ndim)
    axis = normalize_axis_index(axis, arr.ndim)
    grids = np.ix_(*(np.arange(1 if other == axis else length) for other, length in enumerate(arr.shape)))
    return _gathered(team, arr, (*grids[:axis], indices, *grids[axis + 1 :]))


@divides(np.compress)
def _compress(
    team: Team, function: Function, condition: Array, a: Array, axis: int | None = None, out: None = None
) -> object:
    require(out is None and is_array(condition, "b") and condition.ndim == 1 and is_array(a) and a.flags.c_contiguous)
    if axis is None or normalize_axis_index(axis, a.ndim) == 0:
        return _masked(team, a.reshape(-1) if axis is None else a, condition)
    return _take(team, np.take, a, condition.nonzero()[0], axis)


@divides(np.nonzero)
def _nonzero(team: Team, function: Function, a: Array) -> tuple[Array, ...]:
    require(is_array(a, NUMBERS) and a.size >= 4 * BLOCK and len(a) >= team.size)
    # NumPy scans a flat mask as fast as the pieces could be copied, until its result needs fresh pages.
    require(a.ndim > 1 or a.dtype != bool or a.size >= 128 * BLOCK)
    parts = _counted(team, a, a.size)
    require(parts[-1][1].stop)
    columns = team.allocate((parts[-1][1].stop, a.ndim), np.dtype(np.intp)).T  # NumPy's are views of one table too.

    def task(part: tuple[slice, slice]) -> None:
        rows, span = part
        for axis, found in enumerate(a[rows].nonzero()):
            np.add(found, 0 if axis else rows.start, out=columns[axis, span])

    each(team, task, parts)
    return tuple(columns)


@divides(np.flatnonzero)
def _flatnonzero(team: Team, function: Function, a: Array) -> object:
    require(is_array(a) and (a.ndim == 1 or a.flags.c_contiguous))
    return _nonzero(team, function, a.reshape(-1))[0]


def _needs_no_cast(target: Array, value: Any) -> bool:
    """A cast might warn in each piece."""
    return (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype == target.dtype


def _set_masked(team: Team, function: Function, args: Args, kwargs: Kwargs) -> object:
    target, key, value = args
    mask = key[0] if type(key) is tuple and len(key) == 1 else key
    if not (is_array(target) and is_array(mask, "b") and mask.shape == target.shape[: mask.ndim]):
        return NotImplemented
    if target.size < 2 * BLOCK or not _needs_no_cast(target, value) or not is_apart(target):
        return NotImplemented
    if np.may_share_memory(target, mask) or np.may_share_memory(target, value):
        return NotImplemented
    parts, rest = _counted(team, mask, target.size), target.shape[mask.ndim :]
    if value.shape == (parts[-1][1].stop, *rest):
        each(team, lambda part: function(target[part[0]], mask[part[0]], value[part[1]]), parts)
    elif value.shape in ((), rest):
        each(team, lambda part: function(target[part[0]], mask[part[0]], value), parts)
    else:
        return NotImplemented
    return None


def _copy_where(team: Team, function: Function, args: Args, kwargs: Kwargs) -> object:
    if len(args) != 2 or not is_array(target := args[0], NUMBERS) or target.size < 2 * BLOCK:
        return NotImplemented
    source, mask = args[1], kwargs.get("where", True)
    if not (_needs_no_cast(target, source) or type(source) in (bool, int, float)) or not is_apart(target, source, mask):
        return NotImplemented
    try:
        require(mask is True or is_array(mask, "b"))
        require(np.broadcast_shapes(target.shape, np.shape(source), np.shape(mask)) == target.shape)
        with strictly():
            function(corner(target).copy(), corner(source), **kwargs | {"where": True})
    except (Declined, ArithmeticError, TypeError, ValueError):
        return NotImplemented

    def task(key: tuple[slice, ...]) -> None:
        function(target[key], piece(source, key), **kwargs | {"where": piece(mask, key)})

    each(team, task, cut(target, shares(team, target.size)))
    return None


attach(_set_masked, operator.setitem)
attach(_copy_where, np.copyto)
