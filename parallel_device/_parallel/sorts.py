"""Parallel sorts and partitions: split along another axis, or within one long vector if its result is unique."""

from typing import Any

import numpy as np

from .._ir.layout import along
from .._ir.types import Array, Function, Kwargs
from .._ops.callables import Method
from .._ops.record import functions_of
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .axes import along_free_axis, free_parts, has_negative_zero, is_plain, parallelizes_by_axis, piece_count, used_axes
from .partition import copy_into, declining_on_error, parallelizes, require, spans

_LEAST_RUN_BYTES = 16
"""Small, because sorting a slice costs far more than fetching it."""
_SAMPLE = 2**13


def _sort_vector(pool: ThreadPool, vector: Array) -> None:
    """Sort a vector in place. It is partitioned until every thread has a part to sort, so nothing needs merging."""

    def halve(part: slice) -> tuple[slice, slice]:
        half = (part.stop - part.start) // 2
        vector[part].partition(half)
        return slice(part.start, part.start + half), slice(part.start + half, part.stop)

    parts = [slice(0, len(vector))]
    while len(parts) < pool.size and len(vector) // len(parts) > 1024:
        parts = [half for halves in pool.map(halve, parts) for half in halves]
    pool.map(lambda part: vector[part].sort(), parts)


def _is_long_vector(array: Array) -> bool:
    has_fast_sort = array.dtype.kind in "iuf" and array.itemsize in (4, 8)
    return has_fast_sort and array.ndim == 1 and len(array) >= thresholds.parallel_vector


def _has_one_order(pool: ThreadPool, vector: Array) -> bool:
    """Whether entries that sort as equal have the same bits."""
    if vector.dtype.kind != "f":
        return True
    parts = spans(len(vector), piece_count(pool, vector))
    return not any(pool.map(lambda part: np.isnan(vector[part].min()) or has_negative_zero(vector[part]), parts))


def _ranks(values: Array) -> Array:
    """New unsigned integers that compare as the values do."""
    if values.dtype.kind == "u":
        return values.astype(np.uint64)
    if values.dtype.kind == "f":
        bits = np.add(values, 0.0, dtype=np.float64).view(np.int64)  # The sum turns -0.0 into 0.0.
        bits ^= (bits >> 63) & (2**63 - 1)
    else:
        bits = values.astype(np.int64)
    bits ^= -(2**63)
    return bits.view(np.uint64)


def _argsort_vector(pool: ThreadPool, vector: Array, is_stable: bool) -> Array:
    """``argsort`` of a vector: sort words that hold a value's top bits above its index, then reorder equal tops."""
    sample = np.sort(vector[:: max(len(vector) // _SAMPLE, 1)])
    has_ties = (sample[1:] == sample[:-1]).any()
    require(not has_ties or is_stable)
    parts = spans(len(vector), 4 * piece_count(pool, vector))
    bounds = np.array(pool.map(lambda part: (vector[part].min(), vector[part].max()), parts))
    require(not np.isnan(bounds).any())
    low, high = _ranks(bounds).min(), _ranks(bounds).max()
    index_bits = len(vector).bit_length()
    dropped = max(0, int(high - low).bit_length() + index_bits - 64)
    require(not has_ties or not dropped)  # Most of the vector would need reordering.
    result = pool.allocate(vector.shape, np.dtype(np.int64))
    words = result.view(np.uint64)

    def pack(part: slice) -> None:
        tops = (_ranks(vector[part]) - low) >> dropped << index_bits
        np.bitwise_or(tops, np.arange(part.start, part.stop, dtype=np.uint64), out=words[part])

    def find_equal_tops(part: slice) -> Array:
        tops = words[part.start : part.stop + 1] >> index_bits
        return np.flatnonzero(tops[1:] == tops[:-1]) + int(part.start)

    pool.map(pack, parts)
    _sort_vector(pool, words)
    close = np.concatenate(pool.map(find_equal_tops, parts)) if dropped or not is_stable else np.arange(0)
    require(len(close) <= len(vector) // 8)
    pool.map(lambda part: np.bitwise_and(words[part], 2**index_bits - 1, out=words[part]), parts)
    places = np.sort(np.concatenate([close, np.setdiff1d(close + 1, close, assume_unique=True)]))
    indices = result[places]
    result[places] = indices[np.argsort(vector[indices], kind="stable")]
    # The order of ties is an accident of NumPy's algorithm.
    require(is_stable or not (vector[result[close]] == vector[result[close + 1]]).any())
    return result


@parallelizes_by_axis(*functions_of("sort argsort partition argpartition"))
def _sort(pool: ThreadPool, function: Function, array: Array, options: Kwargs) -> object:
    """The rule for ``sort``, ``argsort``, ``partition`` and ``argpartition``."""
    require(options.keys() <= {"axis", "kind", "stable", "kth"} and array.size >= thresholds.parallel)
    if options.get("axis", -1) is None and array.flags.c_contiguous:
        array, options = array.reshape(-1), options | {"axis": -1}
    require(type(options.get("axis", -1)) is int and np.asarray(options.get("kth", 0)).dtype.kind in "iu")
    used = used_axes(array, options.get("axis", -1))
    if array.ndim > 1:
        return along_free_axis(pool, lambda piece: function(piece, **options), array, used, True, _LEAST_RUN_BYTES)
    require("kth" not in options and _is_long_vector(array))
    indices = function(array[:2], **options)  # It also raises for bad options.
    if function is np.argsort:
        is_stable = bool(options.get("stable")) or options.get("kind") in ("stable", "mergesort")
        require(indices.itemsize == 8)
        return _argsort_vector(pool, array, is_stable)
    require(_has_one_order(pool, array))
    result = pool.allocate(array.shape, array.dtype)
    copy_into(pool, result, array)
    _sort_vector(pool, result)
    return result


@parallelizes(Method("sort"), writes=True)
def _sort_in_place(pool: ThreadPool, function: Function, array: Array, /, *args: Any, **kwargs: Any) -> None:
    axis = args[0] if args else kwargs.get("axis", -1)
    require(is_plain(array) and array.flags.writeable and array.flags.forc and type(axis) is int)
    with declining_on_error():
        function(np.zeros((1,) * array.ndim, array.dtype), *args, **kwargs)
    if _is_long_vector(array) and kwargs.keys() <= {"axis", "kind", "stable"} and _has_one_order(pool, array):
        _sort_vector(pool, array)
    else:
        free, parts = free_parts(pool, array, used_axes(array, axis), _LEAST_RUN_BYTES)
        pool.map(lambda part: function(along(array, free, part), *args, **kwargs), parts)
