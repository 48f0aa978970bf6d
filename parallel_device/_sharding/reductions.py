"""Rules for reductions and counts. Each device reduces its part, and they combine the results."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._api.collectives import all_gather, all_reduce, global_reduce
from .._ir.types import Function, Shape
from .._ops.arguments import by_name, parameters
from .._ops.record import functions_of
from .._runtime.fallback import require
from .._tensor.operands import concrete
from .._tensor.plain_tensors import from_plain
from . import moves
from .array import is_split, joined, parts_of, whole_of
from .elementwise import elementwise
from .propagation import along, as_operand, plain_call, splits, summed
from .spans import EMPTY, Split, filled, is_large

_OF_UFUNCS: dict[np.ufunc, Function] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
_IGNORING_NANS: dict[Function, np.ufunc] = {np.nanmin: np.fmin, np.nanmax: np.fmax}
_COMBINED_BY = {np.prod: "prod", np.nanprod: "prod", np.any: "any", np.all: "all"}


def _total(function: Function, x: Any, axes: Shape, keepdims: bool, dtype: Any = None) -> Any:
    """A sum, a product or a count. Half precision is accumulated in single, as NumPy does."""
    is_half = function not in (np.any, np.all, np.count_nonzero) and np.dtype(dtype or x.dtype) == np.float16
    options = {"dtype": np.float32} if is_half else {} if dtype is None else {"dtype": dtype}
    partial = function(x._stored(), axis=axes, keepdims=keepdims, **options)
    total = all_reduce(partial, _COMBINED_BY.get(function, "sum"))
    return total.astype(np.float16 if is_half else partial.dtype, copy=False)


def _extreme(function: Function, x: Any, axes: Shape, keepdims: bool) -> Any:
    """A minimum or a maximum, or its position."""
    name, axis = function.__name__.replace("am", "m", 1), axes if len(axes) < x.ndim else None
    parts = parts_of(x, moves.ascending(x._split) if name.startswith("arg") else x._split)
    return global_reduce(
        parts, name, axis[0] if axis and len(axis) == 1 else axis, keepdims=keepdims, shard_axis=x._split.axis
    )


def _in_two_stages(ufunc: Any, x: Any, axes: Shape, keepdims: bool, dtype: Any = None) -> Any:
    """``ufunc.reduce``. Without an identity, an empty part is replaced by an entry that is then counted twice."""
    axis, spans = x._split
    parts = parts_of(x, Split(axis, filled(spans) if ufunc.identity is None else spans))
    partial = all_gather(ufunc.reduce(parts, axes, dtype, keepdims=True), axis)
    return ufunc.reduce(partial, axes, partial.dtype, keepdims=keepdims)


def _moment(function: Function, x: Any, axes: Shape, keepdims: bool, dtype: Any = None, ddof: float = 0) -> Any:
    """A mean, or in a second pass a variance or a standard deviation."""
    name, parts = function.__name__.removeprefix("nan"), x._stored()
    result = np.dtype(dtype or (x.dtype if x.dtype.kind in "fc" else np.float64))
    wide, count = np.promote_types(result, np.float32), math.prod([x.shape[axis] for axis in axes])
    require(result.kind in "fc" and count > ddof)
    is_nan = np.isnan(parts) if name != function.__name__ and x.dtype.kind in "fc" else None

    def mean_of(terms: Any, lost: float) -> Any:
        if is_nan is None:
            total = all_reduce(np.sum(terms, axes, wide if terms.dtype != wide else None, keepdims=True))
            return total / (count - lost)
        sums = np.sum(np.where(is_nan, 0, terms), axes, wide, keepdims=True), np.sum(is_nan, axes, keepdims=True)
        total, nans = all_reduce(sums)
        return total / np.where(count - nans > lost, count - nans - lost, 0).astype(wide) * (count - nans > lost)

    value = mean_of(parts, 0)
    if name != "mean":
        deviation = parts - value
        squares = np.real(deviation * np.conjugate(deviation)) if wide.kind == "c" else deviation * deviation
        require(dtype is None or result.kind == squares.dtype.kind)
        wide, result = squares.dtype, np.empty(0, result).real.dtype
        value = mean_of(squares, ddof)
        value = np.sqrt(value) if name == "std" else value
    value = value.astype(result, copy=False)
    return value if keepdims else np.squeeze(value, axes)[()]


_ACROSS_PARTS: dict[Function, tuple[Callable[..., Any], set[str]]] = {
    **dict.fromkeys(functions_of("sum prod nansum nanprod"), (_total, {"dtype"})),
    **dict.fromkeys(functions_of("any all count_nonzero"), (_total, set())),
    **dict.fromkeys(functions_of("min max amin amax argmin argmax"), (_extreme, set())),
    **dict.fromkeys(functions_of("mean var std nanmean nanvar nanstd"), (_moment, {"dtype", "ddof"})),
    **{key: (lambda f, *args: _in_two_stages(_IGNORING_NANS[f], *args), set()) for key in _IGNORING_NANS},
}
"""How to reduce along the split axis, and the options with which that holds."""


def _axes(axis: Any, ndim: int) -> Shape:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(concrete(axis), ndim)


def _can_combine(x: Any, axes: Shape) -> bool:
    """Whether to reduce across the parts. For a large result, splitting along another axis moves less."""
    kept = tuple([length for axis, length in enumerate(x.shape) if axis not in axes])
    is_long = is_large(kept, x.itemsize) and math.prod(kept) * len(x.device) > x.size
    return x._split.axis in axes and x.dtype.kind in "biufc" and not is_long


@splits(*_ACROSS_PARTS, *functions_of("nanargmin nanargmax median nanmedian"))
@splits(*functions_of("quantile percentile nanquantile nanpercentile"))
def _reduce(function: Function, *args: Any, **kwargs: Any) -> Any:
    require(len(args) <= len(parameters(function)))
    named = by_name(function, args, kwargs)
    x = named.pop("a", None)
    require(is_split(x) and not any([named.get(name) is not None for name in ("mean", "weights")]))
    require(not (function.__name__.endswith(("argmin", "argmax")) and type(named.get("axis")) is tuple))
    axes, keepdims = _axes(named.get("axis"), x.ndim), bool(named.get("keepdims"))
    if (mask := named.pop("where", True)) is not True:
        require(function in _NEUTRAL and np.broadcast_shapes(np.shape(mask), x.shape) == x.shape)
        return function(np.where(mask, x, x.dtype.type(_NEUTRAL[function])), **named)
    options = {name: value for name, value in named.items() if name not in ("axis", "keepdims") and value is not None}
    combine, allowed = _ACROSS_PARTS.get(function, (None, set()))
    if combine is not None and options.keys() <= allowed and _can_combine(x, axes):
        return combine(function, x, axes, keepdims, **options)
    named.pop("overwrite_input", None)
    return along(functools.partial(plain_call, function, **named), x, axes, not keepdims, combine is None)


_NEUTRAL = {np.sum: 0, np.nansum: 0, np.any: 0, np.prod: 1, np.nanprod: 1, np.all: 1}
"""The value that stands for the entries that ``where=`` leaves out."""


@splits("ufunc.reduce")
def _ufunc_reduce(function: Any, array: Any, axis: Any = 0, dtype: Any = None, *, keepdims: bool = False) -> Any:
    ufunc, axes = function.__self__, _axes(axis, array.ndim)
    if ufunc in _OF_UFUNCS and dtype is None:
        return _OF_UFUNCS[ufunc](array, axis, keepdims=keepdims)
    if _can_combine(array, axes) and (ufunc.identity is not None or ufunc in _IGNORING_NANS.values()):
        return _in_two_stages(ufunc, array, axes, keepdims, dtype)
    return along(lambda parts: function(parts, axis, dtype, keepdims=keepdims), array, axes, not keepdims)


@splits(np.ptp)
def _ptp(_: Function, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.subtract(np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims))


@splits(np.average)
def _average(_: Function, a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = as_operand(a), as_operand(weights)
    if weights.shape != a.shape:
        require(type(axis) is int and weights.shape == (a.shape[axis],))
        weights = weights[(..., *[None] * (a.ndim - 1 - axis % a.ndim))][(None,) * (axis % a.ndim)]
    dtype = np.result_type(a.dtype, weights.dtype, *(["f8"] if a.dtype.kind in "biu" else []))
    scale = weights.sum(axis, dtype, keepdims=keepdims)
    require(not np.any(scale == 0))
    return np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / scale


@splits(np.linalg.norm)
def _norm(function: Function, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = _axes(axis, x.ndim)
    if x._split.axis not in axes:
        return along(lambda parts: function(parts, ord, axis, keepdims), x, axes, not keepdims)
    size = abs(x if x.dtype.kind in "fc" else x.astype(float))
    if (ord is None and (axis is None or len(axes) <= 2)) or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return np.sqrt((size * size).sum(axes, keepdims=keepdims))
    require(len(axes) == 1 and ord in (1, np.inf, -np.inf))
    return {1: np.sum, np.inf: np.max, -np.inf: np.min}[ord](size, axes, keepdims=keepdims)  # type: ignore[operator]


@splits(np.allclose)
def _allclose(_: Function, *args: Any, **kwargs: Any) -> Any:
    return _as_bool(np.all(np.isclose(*args, **kwargs)))


@splits(np.array_equal)
def _array_equal(_: Function, a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = as_operand(a1), as_operand(a2)
    return a.shape == b.shape and _as_bool(np.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b))


def _as_bool(answer: Any) -> Any:
    return bool(answer) if isinstance(answer, np.bool) else answer


def _weights_like(x: Any, weights: Any) -> Any:
    """The parts of the weights of a function that counts the entries of `x`."""
    require(weights is None or np.shape(weights) == x.shape)
    return None if weights is None else parts_of(as_operand(weights), x._split, x.device)


@splits(np.histogram)
def _histogram(
    function: Function, a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    require(is_split(a) and not isinstance(bins, str) and a.dtype.kind in "iuf")
    if np.ndim(bins) == 0 and range is None:
        range = a.min(), a.max()
    counts, _ = function(a._stored(), whole_of(bins), concrete(range), weights=_weights_like(a, weights))
    edges = np.histogram_bin_edges(np.empty(0, a.dtype), concrete(bins), concrete(range))
    counts, edges = from_plain(summed(counts)), from_plain(a.device.replicate(edges))
    return (counts / np.diff(edges).astype(float) / counts.sum() if density else counts), edges


@splits(np.bincount)
def _bincount(function: Function, x: Any, weights: Any = None, minlength: int = 0) -> Any:
    require(is_split(x) and x.ndim == 1 and x.dtype.kind in "biu" and minlength >= 0)
    parts, weights = x._stored(), _weights_like(x, weights)
    if weights is not None and EMPTY in x._split.spans:  # NumPy's counts of nothing are integers, weights or not.
        parts, weights = np.pad(parts, (0, 1)), np.pad(weights, (0, 1))
    return summed(function(parts, weights, max(int(x.max()) + 1, minlength)))


@splits(np.cumsum, np.cumprod, np.nancumsum, np.nancumprod)
def _cumulative(function: Function, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    ufunc, plain = (np.add, np.cumsum) if function in (np.cumsum, np.nancumsum) else (np.multiply, np.cumprod)
    a = a.ravel() if axis is None else a
    if function is not plain and a.dtype.kind in "fc":
        a = elementwise(np.where, np.isnan(a), ufunc.identity, a)
    return _scan(ufunc, plain, a, axis or 0, dtype)


@splits("ufunc.accumulate")
def _accumulate(function: Any, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    return _scan(function.__self__, function, array, axis, dtype)


def _scan(ufunc: np.ufunc, scan: Function, x: Any, axis: int, dtype: Any) -> Any:
    """Each device scans its part, and combines it with the last entries of the parts before."""
    (axis,) = _axes(axis, x.ndim)
    is_associative = ufunc.identity is not None or ufunc in (np.maximum, np.minimum, np.fmax, np.fmin)
    if x._split.axis != axis or not is_associative:
        return along(lambda parts: scan(parts, axis, dtype), x, [axis], needs_entries=False)
    split = moves.ascending(x._split)
    local = scan(parts_of(x, split), axis, dtype)
    totals = scan(all_gather(local[(*[slice(None)] * axis, slice(-1, None))], axis), axis, local.dtype)
    earlier = np.cumsum([0] + [start < stop for start, stop in split.spans[:-1]]).tolist()
    carried = moves.cut(totals, axis, [(max(count, 1) - 1, max(count, 1)) for count in earlier])
    is_later = moves.each_device(x.device, [count > 0 for count in earlier])
    if ufunc in (np.add, np.multiply):
        return joined(ufunc(np.where(is_later, carried, local.dtype.type(ufunc.identity)), local), split)
    return joined(np.where(is_later, ufunc(carried, local), local), split)
