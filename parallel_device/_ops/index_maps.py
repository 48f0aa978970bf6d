"""Index expressions for the ops that move elements, so that a kernel can load directly from their operands.

A rule takes the metadata of the result and then a valid call's own arguments, with an index expression for each array.
It returns `None` for a call that it does not cover, which is then left to NumPy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ir.index_expressions import Filled, IndexExpression, Mapped, arranged, broadcast, cut, folded, joined, replaced
from .._ir.metadata import ArrayMeta, TensorSpec
from .._ir.types import Args, DType, Function, Kwargs
from .callables import Cast

_MOST_DIFFERENCES = 4
_MOST_PARTS = 32


def _roll(result: ArrayMeta, a: IndexExpression, shift: Any, axis: Any = None) -> IndexExpression | None:
    if np.asarray(shift).dtype.kind != "i":
        return None
    if axis is None:
        flat = a.flat and _roll(result, a.flat, shift, 0)
        return flat and folded(flat, a.shape)
    shifts = [0] * len(a.shape)
    axes = normalize_axis_tuple(axis, len(a.shape), allow_duplicate=True)
    for offset, rolled in zip(*np.broadcast_arrays(shift, axes)):
        shifts[rolled] += int(offset)
    for rolled, (offset, length) in enumerate(zip(shifts, a.shape)):
        by = offset % length
        a = joined([cut(a, rolled, length - by, by), cut(a, rolled, 0, length - by)], rolled)
    return a


_BORDERS: dict[str, Callable[[int, int], tuple[int, int, int]]] = {
    "edge": lambda length, before: (0, length - 1, 0),
    "wrap": lambda length, before: (length - before, 0, 1),
    "reflect": lambda length, before: (before, length - 2, -1),
    "symmetric": lambda length, before: (before - 1, length - 1, -1),
}
"""For each mode of ``np.pad``: the entries that its two borders start from, and their step."""


def _padding(value: np.generic, dtype: DType) -> np.generic:
    """`value` cast to `dtype` as ``np.pad`` casts it. Raises if the cast would warn."""
    with np.errstate(all="raise"):
        padding: np.generic = np.pad(np.zeros(1, dtype), 1, constant_values=value)[0]
    return padding


def _is_plain_pad(mode: object, options: Kwargs) -> bool:
    if mode == "constant" and options.keys() == {"constant_values"}:
        return np.asarray(options["constant_values"]).dtype.kind in "biuf"
    return isinstance(mode, str) and not options and (mode == "constant" or mode in _BORDERS)


def _pads_safely(
    source: TensorSpec, array: object, pad_width: object, mode: object = "constant", **options: Any
) -> bool:
    """Whether a call of ``np.pad`` cannot raise or warn. Its shape rule checks only the widths."""
    try:
        if source.dtype.kind not in "biufc" or not all(map(all, source.shapes)) or not _is_plain_pad(mode, options):
            return False
        for value in np.broadcast_to(options.get("constant_values", 0), (len(source.shapes[0]), 2)).flat:
            _padding(value, source.dtype)
    except (ArithmeticError, TypeError, ValueError):
        return False
    return True


def _pad(
    result: ArrayMeta, array: IndexExpression, pad_width: Any, mode: Any = "constant", **options: Any
) -> IndexExpression | None:
    if not _is_plain_pad(mode, options) or (widths := np.asarray(pad_width)).dtype.kind != "i":
        return None
    values = np.asarray(options.get("constant_values", 0))
    pairs = len(array.shape), 2
    for axis, (sides, ends) in enumerate(zip(np.broadcast_to(widths, pairs).tolist(), np.broadcast_to(values, pairs))):
        borders: list[IndexExpression]
        if mode == "constant":
            shapes = [replaced(array.shape, axis, width) for width in sides]
            borders = [Filled(shape, array.dtype, _padding(end, array.dtype)) for shape, end in zip(shapes, ends)]
        elif (0 if mode == "edge" else max(sides)) < array.shape[axis]:
            *starts, step = _BORDERS[mode](array.shape[axis], sides[0])
            borders = [cut(array, axis, start, width, step) for start, width in zip(starts, sides)]
        else:
            return None
        array = joined([borders[0], array, borders[1]], axis)
    return array


def _diff(result: ArrayMeta, a: IndexExpression, n: int = 1, axis: int = -1) -> IndexExpression | None:
    if n > _MOST_DIFFERENCES:
        return None
    function, axis = np.not_equal if a.dtype.kind == "b" else np.subtract, axis % len(a.shape)
    for _ in range(n):
        later, earlier = [cut(a, axis, start, a.shape[axis] - 1) for start in (1, 0)]
        a = Mapped(later.shape, a.dtype, function, (later, earlier), (a.dtype,) * 3)
    return a


def _outer(result: ArrayMeta, a: IndexExpression, b: IndexExpression) -> IndexExpression | None:
    if a.flat is None or b.flat is None:
        return None
    factors = arranged(a.flat, [0], result.shape), arranged(b.flat, [1], result.shape)
    return Mapped(result.shape, result.dtype, np.multiply, factors, (result.dtype,) * 3)


def _cast(part: IndexExpression, dtype: DType) -> IndexExpression:
    return part if part.dtype == dtype else Mapped(part.shape, dtype, Cast(dtype), (part,), (dtype, dtype))


def _concatenate(
    result: ArrayMeta, parts: Sequence[IndexExpression], axis: int | None = 0, **options: object
) -> IndexExpression | None:
    if options or not isinstance(parts, list | tuple) or len(parts) > _MOST_PARTS:
        return None
    found = [_cast(each, result.dtype) for part in parts if (each := part.flat if axis is None else part)]
    return joined(found, (axis or 0) % len(result.shape)) if len(found) == len(parts) else None


def _append(
    result: ArrayMeta, arr: IndexExpression, values: IndexExpression, axis: int | None = None
) -> IndexExpression | None:
    return _concatenate(result, [arr, values], axis)


def _with_axis(part: IndexExpression, axis: int) -> IndexExpression:
    """``np.expand_dims``."""
    axes = [each + (each >= axis) for each in range(len(part.shape))]
    return arranged(part, axes, (*part.shape[:axis], 1, *part.shape[axis:]))


def _as_rows(part: IndexExpression) -> IndexExpression:
    """``np.atleast_2d``."""
    return broadcast(part, (1, *part.shape)) if len(part.shape) == 1 else part


def _lift_and_concatenate(
    lift: Callable[[IndexExpression], IndexExpression],
    axis: int,
    result: ArrayMeta,
    parts: Sequence[IndexExpression],
    **options: object,
) -> IndexExpression | None:
    """Concatenate `parts` after `lift` has added axes to each. Parts that are still 1-D join along axis 0."""
    if not isinstance(parts, list | tuple):
        return None
    return _concatenate(result, list(map(lift, parts)), min(axis, len(result.shape) - 1), **options)


def _stack(
    result: ArrayMeta, parts: Sequence[IndexExpression], axis: int = 0, **options: object
) -> IndexExpression | None:
    axis %= len(result.shape)
    return _lift_and_concatenate(lambda part: _with_axis(part, axis), axis, result, parts, **options)


INDEX_MAPS: dict[Function, Callable[..., IndexExpression | None]] = {
    np.roll: _roll,
    np.pad: _pad,
    np.diff: _diff,
    np.outer: _outer,
    np.concatenate: _concatenate,
    np.append: _append,
    np.stack: _stack,
    np.hstack: functools.partial(_lift_and_concatenate, lambda part: part, 1),
    np.vstack: functools.partial(_lift_and_concatenate, _as_rows, 0),
    np.dstack: functools.partial(
        _lift_and_concatenate, lambda x: _with_axis(_as_rows(x), 2) if len(x.shape) < 3 else x, 2
    ),
    np.column_stack: functools.partial(
        _lift_and_concatenate, lambda x: _with_axis(x, 1) if len(x.shape) == 1 else x, 1
    ),
}


def cannot_fail(function: Function, source: TensorSpec, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call that its shape rule has accepted is an index map that cannot raise."""
    return _pads_safely(source, *args, **kwargs) if function is np.pad else function in (np.roll, np.diff, np.append)
