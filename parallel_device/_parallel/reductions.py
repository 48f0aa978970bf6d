"""Parallel reductions: split along an unused axis, added in NumPy's order, or merged where order does not matter."""

import contextlib
import math

import numpy as np

from .._ir.layout import order_of
from .._ir.types import Array, DType, Function, Kwargs
from .._native.core import Reduction, reduce_dense
from .._ops.record import functions_of
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from . import sums
from .axes import (
    Axes,
    along_free_axis,
    check_some_numbers,
    has_negative_zero,
    is_dense,
    is_plain,
    parallelizes_by_axis,
    piece_count,
    stream_count,
    used_axes,
)
from .partition import Declined, require, spans
from .windows import has_small_windows, reduce_windows

_FUNCTIONS = functions_of(
    "sum prod mean var std min max amin amax any all argmin argmax ptp count_nonzero "
    "nansum nanprod nanmean nanvar nanstd nanmin nanmax nanargmin nanargmax"
)
_UFUNC_NAMES = {
    np.add: "sum",
    np.multiply: "prod",
    np.minimum: "min",
    np.maximum: "max",
    np.fmin: "nanmin",
    np.fmax: "nanmax",
    np.logical_or: "any",
    np.logical_and: "all",
    np.bitwise_or: "bitwise_or",
    np.bitwise_and: "bitwise_and",
    np.bitwise_xor: "bitwise_xor",
}
_ALIASES = {"amin": "min", "amax": "max"}
_MERGES = {name: ufunc for ufunc, name in _UFUNC_NAMES.items()} | {"count_nonzero": np.add}
_EXTREMES = {"min", "max", "nanmin", "nanmax"}
_WARN_OF_NANS = {"nanmin", "nanmax", "nanmean", "nanvar", "nanstd"}
_TAKE_COMPLEX = {"sum", "mean", "var", "std", "nansum", "nanmean", "any", "all", "count_nonzero"}
"""The reductions allowed on complex data. Products and magnitudes round differently in vector and scalar loops."""
_STREAMING = {"sum", "mean", "min", "max", "any", "all"}
"""The reductions that are limited by memory bandwidth on long rows."""
_IN_THE_CORE = {getattr(np, kind.name.lower()): kind for kind in Reduction}
_OPTIONS = {"axis", "keepdims", "dtype", "ddof", "ord"}
_LONG_ROW = 2048


def reduce_in_core(pool: ThreadPool, function: Function, array: Array, options: Kwargs) -> object:
    """``function(array, **options)`` by the core's own loops, which are quick on short rows. Or `None`."""
    if function not in _IN_THE_CORE or options.get("dtype") is not None:
        return None
    return reduce_dense(pool, _IN_THE_CORE[function], array, options.get("axis"), options.get("keepdims", False))


def _reduce_any_order(pool: ThreadPool, name: str, view: Array) -> Array:
    """Reduce a vector or a narrow matrix along axis 0, for an op whose result is the same in any order."""
    merge = _MERGES[name]
    width = math.prod(view.shape[1:])

    def reduce(part: slice) -> Array:
        block = view[part]
        if name == "count_nonzero":
            return np.atleast_1d(np.count_nonzero(block, axis=0 if block.ndim > 1 else None))
        group = _LONG_ROW // width
        if block.ndim > 1 and (rows := len(block) // group * group):  # NumPy is quicker on fewer, longer rows.
            reduced = merge.reduce(block[:rows].reshape(-1, group * width)).reshape(group, width)
            block = np.concatenate([reduced, block[rows:].astype(reduced.dtype)])
        found: Array = np.atleast_1d(merge.reduce(block))
        require(name not in _EXTREMES or found.all() or not has_negative_zero(view[part]))
        return found

    count = stream_count(pool, view) if view.ndim == 1 else pool.size
    result: Array = merge.reduce(pool.map(reduce, spans(len(view), count)))
    require(not np.isnan(result).any())  # NumPy may warn, and it decides which NaN comes out.
    return result


def _arg_reduce(pool: ThreadPool, function: Function, view: Array) -> Array:
    """``argmin`` or ``argmax`` of a vector or matrix along axis 0. If pieces tie, NaN or not, the first wins."""
    parts = spans(len(view), stream_count(pool, view) if view.ndim == 1 else piece_count(pool, view))
    table = view.reshape(len(view), -1)
    places = np.array(pool.map(lambda part: part.start + function(table[part], axis=0), parts))
    winners = function(np.take_along_axis(table, places, 0), axis=0)
    result: Array = places[winners, np.arange(table.shape[1])]
    return result


def _reduce_leading_axes(pool: ThreadPool, function: Function, name: str, view: Array, options: Kwargs) -> Array | None:
    is_float = view.dtype.char in "fd"
    if name in sums.STATISTICS and is_float:
        return sums.statistic(pool, name, view, options)
    if name in ("argmin", "argmax"):
        return _arg_reduce(pool, function, view)
    if name == "ptp":
        return np.asarray(_reduce_any_order(pool, "max", view) - _reduce_any_order(pool, "min", view))
    if name in _MERGES and (view.dtype.kind in "biu" or name not in ("sum", "prod")):
        return _reduce_any_order(pool, name, view)
    if name == "mean" and view.dtype.kind in "biu" and view.itemsize <= 4 and len(view) < 2 ** (53 - 8 * view.itemsize):
        return _reduce_any_order(pool, "sum", view) / len(view)  # Every partial sum is exact as a float.
    return None


def _has_both_zeros(piece: Array, dtype: DType) -> bool:
    values = piece.astype(dtype, copy=False)
    return has_negative_zero(values) and not np.signbit(values[values == 0]).all()


def _reduce_other_axes(
    pool: ThreadPool, function: Function, name: str, array: Array, used: Axes, options: Kwargs
) -> Array:
    require(len(used) <= 1 or is_dense(array))  # NumPy would add in buffers, whose bounds depend on the shape.
    require(options.get("ddof", 0) < math.prod(array.shape[axis] for axis in used))
    keepdims = options.get("keepdims", False)

    def call(piece: Array) -> Array:
        if name in _WARN_OF_NANS:
            check_some_numbers(piece, used, options.get("ddof", 0))
        result: Array = function(piece, **options)
        # Their vector loop and its scalar tail pick different zeros, and a piece has its tails elsewhere.
        require(name not in ("nanmin", "nanmax") or result.all() or not _has_both_zeros(piece, result.dtype))
        return result

    streams = name in _STREAMING and array.shape[order_of(array.strides)[-1]] > sums.NARROW
    return along_free_axis(pool, call, array, used, keepdims, streams=streams)


@parallelizes_by_axis(*_FUNCTIONS, np.linalg.norm, "reduce", takes_windows=True)
def _reduction(pool: ThreadPool, function: Function, array: Array, options: Kwargs) -> object:
    if function.__name__ == "reduce":
        name = _UFUNC_NAMES.get(getattr(function, "__self__", None), "")  # type: ignore[arg-type]
        options = {"axis": 0} | options
    else:
        name = _ALIASES.get(function.__name__, function.__name__)
    require(name and options.keys() <= _OPTIONS)
    require(array.dtype.kind != "c" or (name in _TAKE_COMPLEX and options.get("dtype") is None))
    used, keepdims = used_axes(array, options.get("axis")), options.get("keepdims", False)
    require(used and type(keepdims) is bool and type(options.get("ddof", 0)) in (int, float))
    is_large = array.nbytes >= thresholds.parallel_bytes
    if is_large and (found := reduce_in_core(pool, function, array, options)) is not None:
        return found
    if function.__name__ != "reduce" and options.get("dtype") is None and has_small_windows(name, array, used):
        with contextlib.suppress(Declined):
            return reduce_windows(pool, function, name, array, used, keepdims)
    require(is_large and is_plain(array))
    if "arg" in name:
        require(type(options.get("axis")) is not tuple and (len(used) <= 1 or array.flags.c_contiguous))
    require(name != "norm" or len(used) <= 1)  # That is a norm of matrices.
    if (
        options.get("dtype") is None
        and (view := sums.as_vector_or_matrix(array, used)) is not None
        and (values := _reduce_leading_axes(pool, function, name, view, options)) is not None
    ):
        return sums.reshape_result(values, array, used, keepdims)
    return _reduce_other_axes(pool, function, name, array, used, options)


@parallelizes_by_axis(np.average)
def _average(pool: ThreadPool, function: Function, array: Array, options: Kwargs) -> object:
    """The rule for ``np.average`` without weights, which is the mean."""
    require(options.pop("weights", None) is None and not options.pop("returned", False))
    return _reduction(pool, np.mean, array, options)
