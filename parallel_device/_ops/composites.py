"""Statistics as maps and plain reductions, in NumPy's own order of operations, so that they have its bits.

They are written for C-ordered arrays of real numbers, and raise NotImplementedError for what they do not cover.
Where NumPy would warn of a slice with too few numbers, they raise the floating-point flag "invalid".
"""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._program.types import Function, Shape
from .record import define, op_of

Axis = int | Shape | None


def _require(condition: bool) -> None:
    if not condition:
        raise NotImplementedError


def _axes(x: Any, axis: Axis) -> Shape:
    return tuple(range(len(x.shape)) if axis is None else sorted(normalize_axis_tuple(axis, len(x.shape))))


def _count(x: Any, axis: Axis) -> np.intp:
    return np.intp(math.prod([x.shape[each] for each in _axes(x, axis)]))


def _keeps(x: Any, axis: Axis, keepdims: bool) -> bool:
    """``keepdims`` for a result that meets `x` again. If it can be the caller's, their own mean is the same op."""
    axes = _axes(x, axis)
    return keepdims or axes != tuple(range(len(axes)))


def _per(total: Any, count: Any) -> Any:
    """NumPy divides in double precision."""
    quotient = np.divide(total, count)
    return quotient.astype(np.float32) if total.dtype == np.float32 else quotient


def _mean(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    # NumPy adds integers as doubles, which is exact only so far.
    _require(x.dtype.kind == "f" or int(_count(x, axis)) << 8 * x.dtype.itemsize <= 2**53)
    return _per(np.sum(x, axis=axis, keepdims=keepdims), _count(x, axis))


def _var(x: Any, axis: Axis = None, keepdims: bool = False, ddof: float = 0) -> Any:
    _require(ddof < int(_count(x, axis)))
    squares = np.square(np.subtract(x, _mean(x, axis, _keeps(x, axis, keepdims))))
    return _per(np.sum(squares, axis=axis, keepdims=keepdims), _count(x, axis) - ddof)


def _ptp(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    return np.subtract(np.max(x, axis=axis, keepdims=keepdims), np.min(x, axis=axis, keepdims=keepdims))


def _norm(x: Any, ord: object = None, axis: Axis = None, keepdims: bool = False) -> Any:
    _require(
        x.dtype.kind == "f" and type(axis) is int and ord in (None, 1, 2, np.inf)
    )  # The others use BLAS or powers.
    if ord in (None, 2):
        return np.sqrt(np.sum(np.square(x), axis=axis, keepdims=keepdims))
    return (np.sum if ord == 1 else np.max)(np.absolute(x), axis=axis, keepdims=keepdims)


def _filled(x: Any, value: float) -> Any:
    _require(x.dtype.kind == "f")
    return np.where(np.isnan(x), value, x)


def _numbers(x: Any, axis: Axis, keepdims: bool) -> Any:
    return np.sum(np.logical_not(np.isnan(x)), axis=axis, keepdims=keepdims)


def _nanmean(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    return _per(np.sum(_filled(x, 0.0), axis=axis, keepdims=keepdims), _numbers(x, axis, keepdims))


def _nanvar(x: Any, axis: Axis = None, keepdims: bool = False, ddof: float = 0) -> Any:
    _require(ddof in (0, 1))
    deviations = np.subtract(_filled(x, 0.0), _nanmean(x, axis, _keeps(x, axis, keepdims)))
    total = np.sum(np.square(np.where(np.isnan(x), 0.0, deviations)), axis=axis, keepdims=keepdims)
    return _per(total, np.subtract(_numbers(x, axis, keepdims), ddof))


def _skipping(reduce: Function, neutral: float, x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    result = reduce(_filled(x, neutral), axis=axis, keepdims=keepdims)
    if math.isinf(neutral):
        np.divide(result, result)  # Invalid for a slice of NaNs, and for a zero, whose sign NumPy picks differently.
    return result


def _root(variance: Function, x: Any, axis: Axis = None, keepdims: bool = False, ddof: float = 0) -> Any:
    return np.sqrt(variance(x, axis, keepdims, ddof))


_COMPOSITES: dict[Function, Function] = {
    np.mean: _mean,
    np.var: _var,
    np.std: functools.partial(_root, _var),
    np.ptp: _ptp,
    np.linalg.norm: _norm,
    np.nanmean: _nanmean,
    np.nanvar: _nanvar,
    np.nanstd: functools.partial(_root, _nanvar),
    np.nansum: functools.partial(_skipping, np.sum, 0.0),
    np.nanprod: functools.partial(_skipping, np.prod, 1.0),
    np.nanmin: functools.partial(_skipping, np.min, np.inf),
    np.nanmax: functools.partial(_skipping, np.max, -np.inf),
}
for _function, _composite in _COMPOSITES.items():
    define(replace(op_of(_function), composite=_composite), _function)
