"""Decompositions of statistics into elementwise ops and plain reductions, in NumPy's order, so results are identical.

They are written for C-ordered arrays of real numbers, and raise NotImplementedError for what they do not cover.
Where NumPy would warn of a slice with too few numbers, they raise the floating-point flag "invalid".
"""

import functools
import math
from typing import Any

import numpy as np

from .._ir.types import Function, Shape
from .reductions import reduced_axes

Axis = int | Shape | None


def _require(condition: bool) -> None:
    if not condition:
        raise NotImplementedError


def _count(x: Any, axis: Axis) -> np.intp:
    return np.intp(math.prod([x.shape[each] for each in reduced_axes(axis, x.shape)]))


def _mean_keepdims(x: Any, axis: Axis, keepdims: bool) -> bool:
    """``keepdims`` for a mean to be broadcast against `x`: the caller's if possible, so it matches their own mean."""
    axes = reduced_axes(axis, x.shape)
    return keepdims or axes != tuple(range(len(axes)))


def _divide(total: Any, count: Any) -> Any:
    """``total / count`` in the dtype that NumPy returns. Like NumPy, it divides in double precision."""
    quotient = np.divide(total, count)
    return quotient.astype(np.float32) if total.dtype == np.float32 else quotient


def _mean(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    # NumPy adds integers as doubles, which is exact only up to 2**53.
    _require(x.dtype.kind == "f" or int(_count(x, axis)) << 8 * x.dtype.itemsize <= 2**53)
    return _divide(np.sum(x, axis=axis, keepdims=keepdims), _count(x, axis))


def _var(x: Any, axis: Axis = None, keepdims: bool = False, ddof: float = 0) -> Any:
    _require(ddof < int(_count(x, axis)))
    squares = np.square(np.subtract(x, _mean(x, axis, _mean_keepdims(x, axis, keepdims))))
    return _divide(np.sum(squares, axis=axis, keepdims=keepdims), _count(x, axis) - ddof)


def _ptp(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    return np.subtract(np.max(x, axis=axis, keepdims=keepdims), np.min(x, axis=axis, keepdims=keepdims))


def _norm(x: Any, ord: object = None, axis: Axis = None, keepdims: bool = False) -> Any:
    # The other norms use BLAS or powers.
    _require(x.dtype.kind == "f" and type(axis) is int and ord in (None, 1, 2, np.inf))
    if ord in (None, 2):
        return np.sqrt(np.sum(np.square(x), axis=axis, keepdims=keepdims))
    return (np.sum if ord == 1 else np.max)(np.absolute(x), axis=axis, keepdims=keepdims)


def _replace_nans(x: Any, value: float) -> Any:
    _require(x.dtype.kind == "f")
    return np.where(np.isnan(x), value, x)


def _count_non_nan(x: Any, axis: Axis, keepdims: bool) -> Any:
    return np.sum(np.logical_not(np.isnan(x)), axis=axis, keepdims=keepdims)


def _nanmean(x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    return _divide(np.sum(_replace_nans(x, 0.0), axis=axis, keepdims=keepdims), _count_non_nan(x, axis, keepdims))


def _nanvar(x: Any, axis: Axis = None, keepdims: bool = False, ddof: float = 0) -> Any:
    _require(ddof in (0, 1))
    deviations = np.subtract(_replace_nans(x, 0.0), _nanmean(x, axis, _mean_keepdims(x, axis, keepdims)))
    total = np.sum(np.square(np.where(np.isnan(x), 0.0, deviations)), axis=axis, keepdims=keepdims)
    return _divide(total, np.subtract(_count_non_nan(x, axis, keepdims), ddof))


def _nanreduce(reduce: Function, neutral: float, x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
    result = reduce(_replace_nans(x, neutral), axis=axis, keepdims=keepdims)
    if math.isinf(neutral):
        np.divide(result, result)  # Invalid for a slice of NaNs, and for a zero, whose sign NumPy picks differently.
    return result


def _std(variance: Function, x: Any, axis: Axis = None, keepdims: bool = False, ddof: float = 0) -> Any:
    return np.sqrt(variance(x, axis, keepdims, ddof))


DECOMPOSITIONS: dict[Function, Function] = {
    np.mean: _mean,
    np.var: _var,
    np.std: functools.partial(_std, _var),
    np.ptp: _ptp,
    np.linalg.norm: _norm,
    np.nanmean: _nanmean,
    np.nanvar: _nanvar,
    np.nanstd: functools.partial(_std, _nanvar),
    np.nansum: functools.partial(_nanreduce, np.sum, 0.0),
    np.nanprod: functools.partial(_nanreduce, np.prod, 1.0),
    np.nanmin: functools.partial(_nanreduce, np.min, np.inf),
    np.nanmax: functools.partial(_nanreduce, np.max, -np.inf),
}
