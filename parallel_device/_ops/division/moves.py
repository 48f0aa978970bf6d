"""Copies, fills, joins and rearrangements: the result is laid out as NumPy would, and assigned in pieces."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..._program.types import Args, Array, Function, Shape
from ..._runtime.team import Team
from ..call import Method
from ..record import functions_of
from .cuts import (
    LEAST_BYTES,
    NUMBERS,
    allocate_like,
    assign,
    attach,
    blocks,
    corner,
    divides,
    each,
    is_array,
    is_number,
    require,
)
from .pieces import by_pieces

_ALL = slice(None)
_SHORTEST_RUN = 16
"""Assignment is slow where fewer entries than this lie together."""
_LEAST_PART = 2**15
"""The bytes of an average part of a join, below which Python's time for each part outweighs the gain."""


def _is_large(array: object) -> bool:
    return is_array(array) and array.nbytes >= LEAST_BYTES


def _along(axis: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, stop),)


def _filled(team: Team, example: Array, shape: Shape, source: Array) -> Array:
    require(is_array(example) and example.ndim == len(shape) and math.prod(shape) * example.itemsize >= LEAST_BYTES)
    result = allocate_like(team, example, shape)
    assign(team, (result, source))
    return result


def copied(team: Team, array: Array) -> Array:
    """``array.copy("K")``."""
    if team.size == 1 or not _is_large(array):
        return array.copy("K")
    return _filled(team, corner(array).copy("K"), array.shape, array)


@divides(np.copy, Method("copy"))
def _copy(team: Team, function: Function, a: Array, *args: object, **kwargs: object) -> Array:
    require(_is_large(a))
    return _filled(team, function(corner(a), *args, **kwargs), a.shape, a)


@divides(Method("flatten"))
def _flatten(team: Team, function: Function, a: Array, order: str = "C") -> Array:
    require(_is_large(a) and order in ("C", "F"))
    source, result = a if order == "C" else a.T, team.allocate((a.size,), a.dtype)
    assign(team, (result.reshape(source.shape), source))
    return result


def _constant(team: Team, example: Array, shape: Shape) -> Array:
    require(is_array(example) and example.size)
    return _filled(team, example, shape, example.flat[:1])


def _check_fill(values: Args) -> None:
    """One value, and not a complex one, of whose conversion a trial might warn."""
    require(not any(isinstance(value, list | tuple) or is_array(value) or np.iscomplexobj(value) for value in values))


@divides(np.ones, np.full)
def _full(team: Team, function: Function, shape: Any, *args: object, **kwargs: object) -> Array:
    _check_fill((*args, *kwargs.values()))
    shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    return _constant(team, function(tuple(min(length, 2) for length in shape), *args, **kwargs), shape)


@divides(np.zeros_like, np.ones_like, np.full_like)
def _full_like(team: Team, function: Function, a: Array, *args: object, **kwargs: object) -> Array:
    require(is_array(a) and len(args) < 4 and kwargs.get("shape") is None)
    _check_fill((*args, *kwargs.values()))
    return _constant(team, function(corner(a), *args, **kwargs), a.shape)


def _check_parts(arrays: Sequence[Array]) -> None:
    require(type(arrays) in (list, tuple) and all(map(is_array, arrays)))
    require(sum(array.nbytes for array in arrays) >= max(LEAST_BYTES, _LEAST_PART * len(arrays)))


@divides(np.concatenate)
def _concatenate(team: Team, function: object, arrays: Sequence[Array], axis: int | None = 0) -> Array:
    _check_parts(arrays)
    if axis is None:
        require(all(array.flags.c_contiguous for array in arrays))
        arrays, axis = [array.reshape(-1) for array in arrays], 0
    example = np.concatenate(list(map(corner, arrays)), axis)
    axis = normalize_axis_index(axis, example.ndim)
    ((before, after),) = {(array.shape[:axis], array.shape[axis + 1 :]) for array in arrays}
    ends = list(itertools.accumulate((array.shape[axis] for array in arrays), initial=0))
    result = allocate_like(team, example, (*before, ends[-1], *after))
    if min(abs(stride) for stride in result.strides) * _SHORTEST_RUN > result.strides[axis] * ends[-1] // len(arrays):
        _interleave(team, result, arrays, axis, ends)
    else:
        assign(team, *((result[_along(axis, *span)], array) for span, array in zip(itertools.pairwise(ends), arrays)))
    return result


def _interleave(team: Team, result: Array, arrays: Sequence[Array], axis: int, ends: list[int]) -> None:
    """Join parts that share cache lines: one thread writes all of them into a block."""
    other = max(set(range(result.ndim)) - {axis}, key=result.shape.__getitem__)

    def task(rows: slice) -> None:
        key = _along(other, rows.start, rows.stop)
        for span, array in zip(itertools.pairwise(ends), arrays):
            result[key][_along(axis, *span)] = array[key]

    each(team, task, blocks(team, result.shape[other], result.size // len(arrays)))


@divides(np.stack)
def _stack(team: Team, function: Function, arrays: Sequence[Array], axis: int = 0) -> object:
    _check_parts(arrays)
    key = (slice(None),) * normalize_axis_index(axis, arrays[0].ndim + 1) + (None,)
    return _concatenate(team, function, [array[key] for array in arrays], axis)


_STACKS: dict[Function, tuple[Function, int]] = {
    np.vstack: (np.atleast_2d, 0),
    np.hstack: (np.atleast_1d, 1),
    np.dstack: (np.atleast_3d, 2),
    np.column_stack: (lambda array: array if array.ndim > 1 else array[None].T, 1),
}
"""How each widens its parts, and the axis that it joins if they have it."""


@divides(*_STACKS)
def _stack_kin(team: Team, function: Function, tup: Sequence[Array]) -> object:
    _check_parts(tup)
    widen, axis = _STACKS[function]
    arrays = list(map(widen, tup))
    return _concatenate(team, function, arrays, min(axis, arrays[0].ndim - 1))


@divides(np.append)
def _append(team: Team, function: Function, arr: Array, values: Array, axis: int | None = None) -> object:
    return _concatenate(team, function, [arr, values], axis)


@divides(np.roll)
def _roll(team: Team, function: Function, a: Array, shift: Any, axis: Any = None) -> object:
    require(_is_large(a))
    if axis is None:
        require(a.flags.c_contiguous)
        return _roll(team, function, a.reshape(-1), shift, 0).reshape(a.shape)
    shifts, given = [0] * a.ndim, np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True))
    require(given.ndim == 1)
    for offset, rolled in given:
        shifts[rolled] += operator.index(offset)
    halves = [
        [(slice(by, None), slice(-by)), (slice(by), slice(-by, None))] if (by := offset % length) else [(_ALL, _ALL)]
        for offset, length in zip(shifts, a.shape)
    ]
    result = allocate_like(team, np.empty_like(corner(a)), a.shape)
    keys = (zip(*choice) for choice in itertools.product(*halves))
    assign(team, *((result[target], a[source]) for target, source in keys))
    return result


@divides(np.pad)
def _pad(team: Team, function: Function, array: Array, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Array:
    require(_is_large(array) and mode in ("constant", "edge", "wrap", "reflect", "symmetric"))
    require(all(name == "constant_values" and is_number(value) for name, value in kwargs.items()))
    _check_fill(tuple(kwargs.values()))
    given = np.asarray(pad_width)
    require(given.dtype.kind == "i" and given.ndim <= 2)
    widths = np.broadcast_to(given, (array.ndim, 2)).tolist()
    # One thread fills the borders, so they must be thin.
    require(all(0 <= width <= length // 4 for pair, length in zip(widths, array.shape) for width in pair))
    example = function(corner(array), 1, mode, **kwargs) if kwargs else np.zeros((1,) * array.ndim, array.dtype)
    shape = tuple(length + sum(pair) for pair, length in zip(widths, array.shape))
    result = team.allocate(shape[::-1], array.dtype).T if array.flags.fnc else team.allocate(shape, array.dtype)
    require(array.dtype.kind in NUMBERS)
    assign(team, (result[tuple(slice(left, left + length) for (left, _), length in zip(widths, array.shape))], array))
    for axis, (left, right) in enumerate(widths):
        rows = np.moveaxis(result, axis, 0) if axis else result
        end = len(rows) - right
        if mode == "constant":
            rows[:left] = rows[end:] = example.flat[0]
        else:
            rows[:left], rows[end:] = _BORDERS[mode](rows[left:end], left, right)
    return result


_BORDERS: dict[str, Callable[[Array, int, int], tuple[Array, Array]]] = {
    "edge": lambda rows, left, right: (rows[:1], rows[-1:]),
    "wrap": lambda rows, left, right: (rows[len(rows) - left :], rows[:right]),
    "reflect": lambda rows, left, right: (rows[1 : left + 1][::-1], rows[::-1][1 : right + 1]),
    "symmetric": lambda rows, left, right: (rows[:left][::-1], rows[::-1][:right]),
}


def _spread(team: Team, source: Array, stretched: Shape, shape: Shape) -> Array:
    """`source` broadcast to `stretched`, and stored with another shape."""
    require(min(stretched) > 0 and math.prod(shape) * source.itemsize >= LEAST_BYTES)
    require([1, *(length for length in stretched if length > 1)][-1] >= _SHORTEST_RUN)
    result = team.allocate(shape, source.dtype)
    assign(team, (result.reshape(stretched), source))
    return result


@divides(np.tile)
def _tile(team: Team, function: Function, A: Array, reps: Any) -> Array:
    counts = tuple(map(operator.index, reps if np.iterable(reps) else [reps]))
    require(is_array(A) and A.flags.c_contiguous)
    counts = (1,) * (A.ndim - len(counts)) + counts
    lengths = (1,) * (len(counts) - A.ndim) + A.shape
    source = A.reshape([length for own in lengths for length in (1, own)])
    return _spread(team, source, sum(zip(counts, lengths), ()), tuple(map(operator.mul, counts, lengths)))


@divides(np.repeat)
def _repeat(team: Team, function: Function, a: Array, repeats: int, axis: int | None = None) -> Array:
    require(is_array(a) and type(repeats) is int)
    if axis is None:
        return _spread(team, a[..., None], (*a.shape, repeats), (a.size * repeats,))
    axis = normalize_axis_index(axis, a.ndim)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    stretched = (*before, length, repeats, *after)
    return _spread(team, np.expand_dims(a, axis + 1), stretched, (*before, length * repeats, *after))


@divides(np.diff)
def _diff(team: Team, function: Function, a: Array, n: int = 1, axis: int = -1) -> object:
    require(is_array(a) and type(n) is int and n > 0)
    axis, ufunc = normalize_axis_index(axis, a.ndim), np.not_equal if a.dtype == bool else np.subtract
    result: Any = a
    for _ in range(n):
        result = by_pieces(team, ufunc, (result[_along(axis, 1, None)], result[_along(axis, None, -1)]), {})
        require(result is not NotImplemented)
    return result


@divides(np.outer)
def _outer(team: Team, function: Function, a: Array, b: Array) -> object:
    require(is_array(a) and is_array(b))
    return by_pieces(team, np.multiply, (a.ravel()[:, None], b.ravel()[None, :]), {})


attach(by_pieces, *functions_of("round around fix nan_to_num isclose isposinf isneginf angle sinc i0"))
