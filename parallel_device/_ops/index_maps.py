"""How the ops that move elements read their operands, so that a kernel can load from those instead.

A rule takes the form of the result and then a valid call's own arguments, with a reading for each array.
It gives `None` for a call that it does not cover, which is then left to NumPy.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._program.readings import Filled, Mapped, Reading, arranged, broadcast, cut, folded, joined, replaced
from .._program.spec import Form, Spec
from .._program.types import DType, Function, Kwargs
from .call import Cast
from .record import define, op_of

_MOST_DIFFERENCES = 4
_MOST_PARTS = 32

Rule = Callable[..., Reading | None]


def _always(*args: object, **kwargs: object) -> bool:
    return True


def _rule_for(*functions: Function, is_safe: Callable[..., bool] | None = None) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for function in functions:
            define(replace(op_of(function), reads=rule, is_safe=is_safe), function)
        return rule

    return register


@_rule_for(np.roll, is_safe=_always)
def _roll(result: Form, a: Reading, shift: Any, axis: Any = None) -> Reading | None:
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
    """Raises if the conversion would warn."""
    with np.errstate(all="raise"):
        padding: np.generic = np.pad(np.zeros(1, dtype), 1, constant_values=value)[0]
    return padding


def _is_plain_pad(mode: object, options: Kwargs) -> bool:
    if mode == "constant" and options.keys() == {"constant_values"}:
        return np.asarray(options["constant_values"]).dtype.kind in "biuf"
    return isinstance(mode, str) and not options and (mode == "constant" or mode in _BORDERS)


def _pads_safely(source: Spec, array: object, pad_width: object, mode: object = "constant", **options: Any) -> bool:
    """The shape rule has checked only the widths."""
    try:
        if source.dtype.kind not in "biufc" or not all(map(all, source.shapes)) or not _is_plain_pad(mode, options):
            return False
        for value in np.broadcast_to(options.get("constant_values", 0), (len(source.shapes[0]), 2)).flat:
            _padding(value, source.dtype)
    except (ArithmeticError, TypeError, ValueError):
        return False
    return True


@_rule_for(np.pad, is_safe=_pads_safely)
def _pad(result: Form, array: Reading, pad_width: Any, mode: Any = "constant", **options: Any) -> Reading | None:
    if not _is_plain_pad(mode, options) or (widths := np.asarray(pad_width)).dtype.kind != "i":
        return None
    values = np.asarray(options.get("constant_values", 0))
    pairs = len(array.shape), 2
    for axis, (sides, ends) in enumerate(zip(np.broadcast_to(widths, pairs).tolist(), np.broadcast_to(values, pairs))):
        borders: list[Reading]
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


@_rule_for(np.diff, is_safe=_always)
def _diff(result: Form, a: Reading, n: int = 1, axis: int = -1) -> Reading | None:
    if n > _MOST_DIFFERENCES:
        return None
    function, axis = np.not_equal if a.dtype.kind == "b" else np.subtract, axis % len(a.shape)
    for _ in range(n):
        later, earlier = [cut(a, axis, start, a.shape[axis] - 1) for start in (1, 0)]
        a = Mapped(later.shape, a.dtype, function, (later, earlier), (a.dtype,) * 3)
    return a


@_rule_for(np.outer)
def _outer(result: Form, a: Reading, b: Reading) -> Reading | None:
    if a.flat is None or b.flat is None:
        return None
    factors = arranged(a.flat, [0], result.shape), arranged(b.flat, [1], result.shape)
    return Mapped(result.shape, result.dtype, np.multiply, factors, (result.dtype,) * 3)


def _converted(part: Reading, dtype: DType) -> Reading:
    return part if part.dtype == dtype else Mapped(part.shape, dtype, Cast(dtype), (part,), (dtype, dtype))


@_rule_for(np.concatenate)
def _concatenate(result: Form, parts: Sequence[Reading], axis: int | None = 0, **options: object) -> Reading | None:
    if options or not isinstance(parts, list | tuple) or len(parts) > _MOST_PARTS:
        return None
    found = [_converted(each, result.dtype) for part in parts if (each := part.flat if axis is None else part)]
    return joined(found, (axis or 0) % len(result.shape)) if len(found) == len(parts) else None


@_rule_for(np.append, is_safe=_always)
def _append(result: Form, arr: Reading, values: Reading, axis: int | None = None) -> Reading | None:
    return _concatenate(result, [arr, values], axis)


def _with_axis(part: Reading, axis: int) -> Reading:
    """``np.expand_dims``."""
    axes = [each + (each >= axis) for each in range(len(part.shape))]
    return arranged(part, axes, (*part.shape[:axis], 1, *part.shape[axis:]))


def _as_rows(part: Reading) -> Reading:
    """``np.atleast_2d``."""
    return broadcast(part, (1, *part.shape)) if len(part.shape) == 1 else part


def _stacked(
    lift: Callable[[Reading], Reading], axis: int, result: Form, parts: Sequence[Reading], **options: object
) -> Reading | None:
    """A join that first gives its parts more axes. Only vectors lack `axis` even then, and join along their one."""
    if not isinstance(parts, list | tuple):
        return None
    return _concatenate(result, list(map(lift, parts)), min(axis, len(result.shape) - 1), **options)


@_rule_for(np.stack)
def _stack(result: Form, parts: Sequence[Reading], axis: int = 0, **options: object) -> Reading | None:
    axis %= len(result.shape)
    return _stacked(lambda part: _with_axis(part, axis), axis, result, parts, **options)


_STACKS: dict[Function, tuple[Callable[[Reading], Reading], int]] = {
    np.hstack: (lambda part: part, 1),
    np.vstack: (_as_rows, 0),
    np.dstack: (lambda part: _with_axis(_as_rows(part), 2) if len(part.shape) < 3 else part, 2),
    np.column_stack: (lambda part: _with_axis(part, 1) if len(part.shape) == 1 else part, 1),
}
for _function, _way in _STACKS.items():
    _rule_for(_function)(functools.partial(_stacked, *_way))
