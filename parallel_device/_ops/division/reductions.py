"""Reductions: along an unused axis, in NumPy's order of addition, or by merging where order does not matter."""

import math

import numpy as np

from ..._program.types import Array, DType, Function, Kwargs
from ..._runtime.team import Team
from . import sums
from .axes import (
    LEAST_BYTES,
    Axes,
    DeclinedError,
    along_free_axis,
    check_some_numbers,
    has_negative_zero,
    is_dense,
    outermost_first,
    over,
    piece_count,
    rule,
    spans,
    stream_count,
    used_axes,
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
"""Complex products and magnitudes round differently in NumPy's vector and scalar loops."""
_STREAMING = {"sum", "mean", "min", "max", "any", "all"}
"""On long rows these run at the speed of memory."""
_OPTIONS = {"axis", "keepdims", "dtype", "ddof", "ord"}
_LONG_ROW = 2048


def _merged(team: Team, name: str, view: Array) -> Array:
    """A reduction of a line or a narrow table, whose result is the same in any order."""
    merge = _MERGES[name]
    width = math.prod(view.shape[1:])

    def reduce(part: slice) -> Array:
        block = view[part]
        if name == "count_nonzero":
            return np.atleast_1d(np.count_nonzero(block, axis=0 if block.ndim > 1 else None))
        group = _LONG_ROW // width
        if block.ndim > 1 and (rows := len(block) // group * group):  # NumPy is quicker on fewer, longer rows.
            folded = merge.reduce(block[:rows].reshape(-1, group * width)).reshape(group, width)
            block = np.concatenate([folded, block[rows:].astype(folded.dtype)])
        found: Array = np.atleast_1d(merge.reduce(block))
        if name in _EXTREMES and not found.all() and has_negative_zero(view[part]):
            raise DeclinedError
        return found

    count = stream_count(team, view) if view.ndim == 1 else team.size
    result: Array = merge.reduce(over(team, reduce, spans(len(view), count)))
    if np.isnan(result).any():  # NumPy may warn, and it decides which NaN comes out.
        raise DeclinedError
    return result


def _position(team: Team, function: Function, view: Array) -> Array:
    """``argmin`` or ``argmax`` of a line or a table. The first of the parts' winners wins, NaN or not."""
    parts = spans(len(view), stream_count(team, view) if view.ndim == 1 else piece_count(team, view))
    table = view.reshape(len(view), -1)
    places = np.array(over(team, lambda part: part.start + function(table[part], axis=0), parts))
    winners = function(np.take_along_axis(table, places, 0), axis=0)
    result: Array = places[winners, np.arange(table.shape[1])]
    return result


def _along_leading_axes(team: Team, function: Function, name: str, view: Array, options: Kwargs) -> Array | None:
    is_float = view.dtype.char in "fd"
    if name in sums.STATISTICS and is_float:
        return sums.statistic(team, name, view, options)
    if name in ("argmin", "argmax"):
        return _position(team, function, view)
    if name == "ptp":
        return np.asarray(_merged(team, "max", view) - _merged(team, "min", view))
    if name in _MERGES and (view.dtype.kind in "biu" or name not in ("sum", "prod")):
        return _merged(team, name, view)
    if name == "mean" and view.dtype.kind in "biu" and view.itemsize <= 4 and len(view) < 2 ** (53 - 8 * view.itemsize):
        return _merged(team, "sum", view) / len(view)  # Every partial sum is exact as a float.
    return None


def _has_both_zeros(piece: Array, dtype: DType) -> bool:
    values = piece.astype(dtype, copy=False)
    return has_negative_zero(values) and not np.signbit(values[values == 0]).all()


def _along_other_axes(team: Team, function: Function, name: str, array: Array, used: Axes, options: Kwargs) -> Array:
    if len(used) > 1 and not is_dense(array):  # NumPy would add in buffers, whose bounds depend on the shape.
        raise DeclinedError
    if options.get("ddof", 0) >= math.prod(array.shape[axis] for axis in used):
        raise DeclinedError
    keepdims = options.get("keepdims", False)
    is_plain_sum = name == "sum" and array.dtype.char in "fd" and array.flags.c_contiguous and "dtype" not in options

    def call(piece: Array) -> Array:
        if name in _WARN_OF_NANS:
            check_some_numbers(piece, used, options.get("ddof", 0))
        if is_plain_sum and piece.flags.c_contiguous and (total := sums.quick_sum(piece, used)) is not None:
            return (
                total.reshape([1 if n in used else size for n, size in enumerate(piece.shape)]) if keepdims else total
            )
        result: Array = function(piece, **options)
        # Their vector loop and its scalar tail pick different zeros, and a piece has its tails elsewhere.
        if name in ("nanmin", "nanmax") and not result.all() and _has_both_zeros(piece, result.dtype):
            raise DeclinedError
        return result

    streams = name in _STREAMING and array.shape[outermost_first(array)[-1]] > sums.NARROW
    return along_free_axis(team, call, array, used, keepdims, streams=streams)


@rule
def divide_reduction(team: Team, function: Function, array: Array, options: Kwargs) -> object:
    if function.__name__ == "reduce":
        name = _UFUNC_NAMES.get(getattr(function, "__self__", None), "")  # type: ignore[arg-type]
        options = {"axis": 0} | options
    else:
        name = _ALIASES.get(function.__name__, function.__name__)
    if not name or array.nbytes < LEAST_BYTES or options.keys() - _OPTIONS:
        return NotImplemented
    if array.dtype.kind == "c" and (name not in _TAKE_COMPLEX or options.get("dtype") is not None):
        return NotImplemented
    used, keepdims = used_axes(array, options.get("axis")), options.get("keepdims", False)
    if not used or type(keepdims) is not bool or type(options.get("ddof", 0)) not in (int, float):
        return NotImplemented
    if "arg" in name and (type(options.get("axis")) is tuple or (len(used) > 1 and not array.flags.c_contiguous)):
        return NotImplemented
    if name == "norm" and len(used) > 1:  # That is a norm of matrices.
        return NotImplemented
    if (
        options.get("dtype") is None
        and (view := sums.as_line_or_table(array, used)) is not None
        and (values := _along_leading_axes(team, function, name, view, options)) is not None
    ):
        return sums.shaped(values, array, used, keepdims)
    return _along_other_axes(team, function, name, array, used, options)


@rule
def divide_average(team: Team, function: Function, array: Array, options: Kwargs) -> object:
    """Without weights it is the mean."""
    if options.pop("weights", None) is not None or options.pop("returned", False):
        return NotImplemented
    return divide_reduction(team, np.mean, (array,), options)
