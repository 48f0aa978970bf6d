"""Quicker ways to make some of NumPy's calls on `Array`s: in the core, or out of ops that the core runs and fuses.

Each gives NumPy's bits and layout, and `None` for arguments that it does not take. Its first argument is an `Array`.
"""

import functools
import itertools
import math
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from .._ir.types import Function, Shape
from .._native.core import (
    Reduction,
    Rule,
    RuleKind,
    adopt,
    hooks,
    try_elementwise,
    try_fill_like,
    try_reduce,
    try_roll,
    try_unwrap,
)
from .._thresholds import thresholds

_EXACT_IN_FLOAT32 = 2**24
_MOST_COEFFICIENTS = 64
_REAL_NUMBERS = (int, float, np.float64)


def _is_array(thing: object) -> bool:
    return type(thing) is hooks.array_type


def _dense_floats(x: Any) -> Any:
    """The ndarray of a finished `Array`, only to be read, if it is C-contiguous floats that the core can reduce."""
    array = try_unwrap(x) if 0 < x.size <= thresholds.largest_lazy else None
    return array if type(array) is np.ndarray and array.dtype.char in "fd" and array.flags.c_contiguous else None


def _empty(x: Any, shape: Shape) -> Any:
    """An `Array` with the device and dtype of `x`, from the buffer pool."""
    return adopt(x._device, x._device._dispatcher.backend.engine.allocate(shape, x.dtype))


def _var(x: Any, axis: object = None, *, ddof: object = 0, keepdims: bool = False) -> Any:
    if type(ddof) is not int or _dense_floats(x) is None or x.size > _EXACT_IN_FLOAT32:
        return None
    if (mean := try_reduce(Reduction.MEAN, x, axis, keepdims=True)) is None or (count := x.size // mean.size) <= ddof:
        return None
    squares = np.square(x - mean)
    return squares.sum(axis, keepdims=keepdims) / (count - ddof)


def _std(x: Any, axis: object = None, **options: Any) -> Any:
    return None if (variance := _var(x, axis, **options)) is None else np.sqrt(variance)


def _average(x: Any, axis: object = None, weights: Any = None) -> Any:
    if not _is_array(weights) or (weights.shape, weights.dtype) != (x.shape, x.dtype) or axis is not None:
        return None
    if _dense_floats(x) is None or _dense_floats(weights) is None:
        return None
    if not (scale := weights.sum()):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return (x * weights).sum() / scale


def _norm(x: Any, ord: object = None, axis: object = None, keepdims: bool = False) -> Any:
    if ord is not None or type(axis) is not int or x.ndim < 2 or _dense_floats(x) is None:
        return None
    return np.sqrt((x * x).sum(axis, keepdims=keepdims)) if -x.ndim <= axis < x.ndim else None


def _where(condition: Any) -> Any:
    return condition.nonzero() if condition.ndim else None


def _is_mask_of(mask: Any, x: Any) -> bool:
    return _is_array(mask) and _is_array(x) and mask.dtype.kind == "b" and mask.shape == x.shape and x.ndim > 0


def _extract(condition: Any, x: Any) -> Any:
    return x[condition] if _is_mask_of(condition, x) else None


def _take(x: Any, indices: Any, axis: object = None) -> Any:
    is_first_axis = axis == 0 if type(axis) is int else axis is None and x.ndim == 1
    if not (is_first_axis and x.ndim and _is_array(indices) and indices.ndim == 1 and indices.dtype.kind == "i"):
        return None
    array = try_unwrap(x) if indices.size > thresholds.lazy else None
    return x[indices] if type(array) is np.ndarray and array.size and array.flags.c_contiguous else None


def _diff(x: Any, n: object = 1, axis: object = -1) -> Any:
    if type(n) is not int or n != 1 or type(axis) is not int or not -x.ndim <= axis < x.ndim:
        return None
    before = (slice(None),) * (axis % x.ndim)
    return x[*before, 1:] - x[*before, :-1] if x.dtype.kind in "iuf" and x.size <= thresholds.largest_lazy else None


def _derivative(x: Any, axis: int, spacing: Any) -> Any:
    """Central differences, and one-sided ones at the edges."""
    slopes, before = _empty(x, x.shape), (slice(None),) * axis
    slopes[*before, 1:-1] = (x[*before, 2:] - x[*before, :-2]) / (2.0 * spacing)
    slopes[*before, 0] = (x[*before, 1] - x[*before, 0]) / spacing
    slopes[*before, -1] = (x[*before, -1] - x[*before, -2]) / spacing
    return slopes


def _gradient(x: Any, *spacings: object, axis: object = None) -> Any:
    if x.size <= 4 * thresholds.lazy or _dense_floats(x) is None or min(x.shape) < 3:
        return None
    if axis is not None and not (type(axis) is int and -x.ndim <= axis < x.ndim):
        return None
    axes = range(x.ndim) if axis is None else [axis % x.ndim]
    spacings = spacings or (1.0,)
    if len(spacings) not in (1, len(axes)) or not all([type(each) in _REAL_NUMBERS for each in spacings]):
        return None
    slopes = [_derivative(x, each, spacing) for each, spacing in zip(axes, itertools.cycle(spacings))]
    return slopes[0] if len(axes) == 1 else tuple(slopes)


def _polyval(coefficients: Any, x: Any) -> Any:
    if not _is_array(x) or x.size <= 4 * thresholds.lazy or coefficients.ndim != 1 or _dense_floats(x) is None:
        return None
    if coefficients.dtype != x.dtype or not 0 < coefficients.size <= _MOST_COEFFICIENTS:
        return None
    total = x.dtype.type(0)
    for coefficient in coefficients.tolist():
        total = total * x + coefficient
    return total


def _outer(x: Any, y: Any) -> Any:
    is_apt = _is_array(y) and x.ndim == y.ndim == 1 and x.size * y.size > thresholds.lazy
    return x[:, None] * y if is_apt and x.dtype.kind in "iuf" and y.dtype.kind in "iuf" else None


def _at_least(least: int, x: Any) -> Any:
    if x.ndim >= least:
        return x
    return x[None] if x.ndim == 1 and least == 2 else None


def _clip(x: Any, a_min: Any = ..., a_max: Any = ...) -> Any:
    """Floats between numbers, of which one may be `None`. A bound that was not given is left for NumPy to judge."""
    if x.dtype.kind != "f" or not {type(a_min), type(a_max)} <= {*_REAL_NUMBERS, NoneType} or a_min is a_max is None:
        return None
    if a_min is None or a_max is None:
        return np.minimum(x, a_max) if a_min is None else np.maximum(x, a_min)
    return try_elementwise(x._device, np.clip, np.clip, (x, a_min, a_max))


def _conjugate(x: Any) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x if x.dtype.kind in "iuf" else None


def _diag(x: Any, k: Any = 0) -> Any:
    return x.diagonal(k) if x.ndim == 2 else None


def _ix(*indices: Any) -> Any:
    if not all([_is_array(each) and each.ndim == 1 and each.size and each.dtype.kind == "i" for each in indices]):
        return None
    last = len(indices) - 1
    return tuple([each.reshape((1,) * axis + (-1,) + (1,) * (last - axis)) for axis, each in enumerate(indices)])


def _split(function: Any, x: Any, sections: object, *args: object, **kwargs: object) -> Any:
    """NumPy's own code, which only slices."""
    is_plain = type(sections) is int or (type(sections) is list and set(map(type, sections)) <= {int})
    return function._implementation(x, sections, *args, **kwargs) if is_plain and x.ndim else None


def _pad(x: Any, pad_width: object, mode: object = "constant", *, constant_values: object = 0) -> Any:
    if mode != "constant" or type(pad_width) is not int or pad_width < 1 or type(constant_values) not in _REAL_NUMBERS:
        return None
    shape = tuple([length + 2 * pad_width for length in x.shape])
    if not x.ndim or math.prod(shape) > thresholds.largest_lazy or _dense_floats(x) is None:
        return None
    padded = _empty(x, shape)
    for axis in range(x.ndim):
        before = (slice(None),) * axis
        padded[*before, :pad_width] = padded[*before, -pad_width:] = constant_values
    padded[(slice(pad_width, -pad_width),) * x.ndim] = x
    return padded


class _Shortcut(NamedTuple):
    function: Function
    least: int
    most: int
    """With `least`, how many arguments it takes by position."""
    keywords: str = ""


_SHORTCUTS: dict[Function, _Shortcut] = {
    np.sum: _Shortcut(functools.partial(try_reduce, Reduction.SUM), 1, 2, "axis keepdims"),
    np.mean: _Shortcut(functools.partial(try_reduce, Reduction.MEAN), 1, 2, "axis keepdims"),
    np.max: _Shortcut(functools.partial(try_reduce, Reduction.MAX), 1, 2, "axis keepdims"),
    np.min: _Shortcut(functools.partial(try_reduce, Reduction.MIN), 1, 2, "axis keepdims"),
    np.var: _Shortcut(_var, 1, 2, "axis ddof keepdims"),
    np.std: _Shortcut(_std, 1, 2, "axis ddof keepdims"),
    np.average: _Shortcut(_average, 1, 3, "axis weights"),
    np.linalg.norm: _Shortcut(_norm, 1, 4, "ord axis keepdims"),
    np.zeros_like: _Shortcut(functools.partial(try_fill_like, 0), 1, 1),
    np.ones_like: _Shortcut(functools.partial(try_fill_like, 1), 1, 1),
    np.roll: _Shortcut(try_roll, 2, 3, "axis"),
    np.where: _Shortcut(_where, 1, 1),
    np.extract: _Shortcut(_extract, 2, 2),
    np.take: _Shortcut(_take, 2, 3, "axis"),
    np.diff: _Shortcut(_diff, 1, 3, "n axis"),
    np.gradient: _Shortcut(_gradient, 1, 4, "axis"),
    np.polyval: _Shortcut(_polyval, 2, 2),
    np.outer: _Shortcut(_outer, 2, 2),
    np.pad: _Shortcut(_pad, 2, 3, "mode constant_values"),
    np.atleast_1d: _Shortcut(functools.partial(_at_least, 1), 1, 1),
    np.atleast_2d: _Shortcut(functools.partial(_at_least, 2), 1, 1),
    np.clip: _Shortcut(_clip, 1, 3, "a_min a_max"),
    np.ndarray.clip: _Shortcut(lambda x, min=None, max=None: _clip(x, min, max), 1, 3, "min max"),
    np.ndarray.conjugate: _Shortcut(_conjugate, 1, 1),
    np.unstack: _Shortcut(lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)) if x.ndim else None, 1, 1, "axis"),
    np.diag: _Shortcut(_diag, 1, 2, "k"),
    np.ix_: _Shortcut(_ix, 1, 8),
}
_SHORTCUTS |= {
    function: _Shortcut(functools.partial(_split, function), 2, 3, "axis")
    for function in (np.array_split, np.split, np.hsplit, np.vsplit, np.dsplit)
}
_SHORTCUTS |= {np.amax: _SHORTCUTS[np.max], np.amin: _SHORTCUTS[np.min], np.empty_like: _SHORTCUTS[np.zeros_like]}


def with_shortcut(function: Function, rule: Rule | None) -> Rule | None:
    """A function's rule for the eager path, with its shortcut if it has one."""
    if (found := _SHORTCUTS.get(function)) is None:
        return rule
    rule = rule or Rule(RuleKind.ONLY_SHORTCUT, function)
    rule.add_shortcut(found.function, found.least, found.most, frozenset(found.keywords.split()))
    return rule
