"""Reductions over small windows, as in pooling and moving averages.

NumPy calls an inner loop for each window. Here a ufunc call takes the same element of many windows at once.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from .._ir.types import Array, DType, Function
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .axes import Axes, has_negative_zero
from .partition import in_row_order, require, split_keys

_UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}
_LONGEST_ROW = 8
"""The longest window, along the fastest axis, that is worth reading with strides."""
_MOST_ELEMENTS = 128
"""In one window. NumPy would halve a longer sum."""
_FEWEST_WINDOWS = 2**12
_LANES = 8
"""NumPy's pairwise sum keeps this many running totals."""


def has_small_windows(name: str, array: Array, used: Axes) -> bool:
    """Whether `reduce_windows` gives NumPy's bits for a reduction, and gains."""
    window = math.prod([array.shape[axis] for axis in used])
    if name not in _UFUNCS or not 1 < window <= _MOST_ELEMENTS or array.size < _FEWEST_WINDOWS * window:
        return False
    if not (array.dtype.kind in "biu" or array.dtype.char in "fd") or min(array.strides) <= 0:
        return False
    fastest = min(reversed(range(array.ndim)), key=array.strides.__getitem__)
    is_sliding = array.strides.count(array.strides[fastest]) > 1
    if fastest not in used or not 1 < array.shape[fastest] <= (window if is_sliding else _LONGEST_ROW):
        return False
    if _UFUNCS[name] is not np.add:
        return True
    if array.dtype.kind == "f":  # Over several axes, the order of NumPy's sum depends on its buffers.
        return len(used) == 1
    return name == "sum" or array.itemsize <= 4  # Every partial sum of a mean is then exact.


def _fold(ufunc: np.ufunc, terms: Sequence[Array], dtype: DType) -> Array:
    total = terms[0].astype(dtype)
    for term in terms[1:]:
        ufunc(total, term, out=total)
    return total


def _pairwise_sum(terms: Sequence[Array], dtype: DType) -> Array:
    """Add floats in NumPy's order."""
    whole = len(terms) // _LANES * _LANES
    totals = [_fold(np.add, terms[lane:whole:_LANES], dtype) for lane in range(min(whole, _LANES))]
    while len(totals) > 1:
        totals = [np.add(left, right, out=left) for left, right in zip(totals[::2], totals[1::2])]
    total = _fold(np.add, [*totals, *terms[whole:]], dtype)
    total += 0  # NumPy starts from 0.0, so it never gives -0.0.
    return total


def reduce_windows(pool: ThreadPool, function: Function, name: str, array: Array, used: Axes, keepdims: bool) -> Array:
    """The reduction over the axes `used`."""
    require(not keepdims or in_row_order(array))
    windows = np.moveaxis(array, used, range(len(used)))
    terms = [windows[index] for index in np.ndindex(windows.shape[: len(used)])]
    require(in_row_order(terms[0]) and len(set(terms[0].strides)) == terms[0].ndim)
    result = pool.allocate(terms[0].shape, function(np.zeros(1, array.dtype), axis=0).dtype)
    ufunc, is_float = _UFUNCS[name], array.dtype.kind == "f"
    combine = _pairwise_sum if is_float and ufunc is np.add else functools.partial(_fold, ufunc)

    def task(key: tuple[slice, ...]) -> None:
        pieces = [term[key] for term in terms]
        total = combine(pieces, result.dtype)
        if is_float and name in ("max", "min"):  # NumPy's loops decide which zero is the extreme.
            require(total.all() or not any(map(has_negative_zero, pieces)))
        if name == "mean":
            total /= len(terms)
        result[key] = total

    pool.map(task, split_keys(result, max(2 * result.size // thresholds.block, pool.size)))
    return np.expand_dims(result, used) if keepdims else result
