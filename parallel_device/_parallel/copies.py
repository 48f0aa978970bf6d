"""Parallel copies, fills and repeats: the result is laid out as NumPy would, and assigned in pieces.

Rolls, pads and joins are not here: the compiler fuses their index expressions into kernels.
"""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._ir.types import Args, Array, Function, Shape
from .._ops.abstract_eval import as_shape
from .._ops.callables import Method
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .partition import allocate_like, copy_into, corner, is_array, parallelizes, require


def _is_large(array: object) -> bool:
    return is_array(array) and array.nbytes >= thresholds.parallel_bytes


def _fill_like(pool: ThreadPool, example: Array, shape: Shape, source: Array) -> Array:
    """A new array of `shape`, with the dtype and axis order of `example`, filled by broadcasting `source`."""
    require(is_array(example) and example.ndim == len(shape))
    require(math.prod(shape) * example.itemsize >= thresholds.parallel_bytes)
    result = allocate_like(pool, example, shape)
    copy_into(pool, result, source)
    return result


def copied(pool: ThreadPool, array: Array) -> Array:
    """``array.copy("K")``."""
    if pool.size == 1 or not _is_large(array):
        return array.copy("K")
    return _fill_like(pool, corner(array).copy("K"), array.shape, array)


@parallelizes(np.copy, Method("copy"))
def _copy(pool: ThreadPool, function: Function, a: Array, *args: object, **kwargs: object) -> Array:
    require(_is_large(a))
    return _fill_like(pool, function(corner(a), *args, **kwargs), a.shape, a)


def flat_copy(pool: ThreadPool, array: Array) -> Array:
    """``array.flatten()``."""
    result = pool.allocate((array.size,), array.dtype)
    copy_into(pool, result.reshape(array.shape), array)
    return result


@parallelizes(Method("flatten"))
def _flatten(pool: ThreadPool, function: Function, a: Array, order: str = "C") -> Array:
    require(_is_large(a) and order in ("C", "F"))
    return flat_copy(pool, a if order == "C" else a.T)


def _fill_constant(pool: ThreadPool, example: Array, shape: Shape) -> Array:
    require(is_array(example) and example.size)
    return _fill_like(pool, example, shape, example.flat[:1])


def _check_fill(values: Args) -> None:
    """Decline unless the fill value is one real scalar. Casting a complex one for the small example might warn."""
    require(not any(isinstance(value, list | tuple) or is_array(value) or np.iscomplexobj(value) for value in values))


@parallelizes(np.ones, np.full)
def _full(pool: ThreadPool, function: Function, shape: Any, *args: object, **kwargs: object) -> Array:
    _check_fill((*args, *kwargs.values()))
    shape = as_shape(shape)
    return _fill_constant(pool, function(tuple(min(length, 2) for length in shape), *args, **kwargs), shape)


@parallelizes(np.zeros_like, np.ones_like, np.full_like)
def _full_like(pool: ThreadPool, function: Function, a: Array, *args: object, **kwargs: object) -> Array:
    require(is_array(a) and len(args) < 4 and kwargs.get("shape") is None)
    _check_fill((*args, *kwargs.values()))
    return _fill_constant(pool, function(corner(a), *args, **kwargs), a.shape)


def _broadcast_copy(pool: ThreadPool, source: Array, stretched: Shape, shape: Shape) -> Array:
    """A copy of `source` broadcast to `stretched`, and reshaped to `shape`."""
    require(min(stretched) > 0 and math.prod(shape) * source.itemsize >= thresholds.parallel_bytes)
    require([1, *(length for length in stretched if length > 1)][-1] >= thresholds.run)
    result = pool.allocate(shape, source.dtype)
    copy_into(pool, result.reshape(stretched), source)
    return result


@parallelizes(np.tile)
def _tile(pool: ThreadPool, function: Function, A: Array, reps: Any) -> Array:
    counts = as_shape(reps)
    require(is_array(A) and A.flags.c_contiguous)
    counts = (1,) * (A.ndim - len(counts)) + counts
    lengths = (1,) * (len(counts) - A.ndim) + A.shape
    source = A.reshape([length for own in lengths for length in (1, own)])
    return _broadcast_copy(pool, source, sum(zip(counts, lengths), ()), tuple(map(operator.mul, counts, lengths)))


@parallelizes(np.repeat)
def _repeat(pool: ThreadPool, function: Function, a: Array, repeats: int, axis: int | None = None) -> Array:
    require(is_array(a) and type(repeats) is int)
    if axis is None:
        return _broadcast_copy(pool, a[..., None], (*a.shape, repeats), (a.size * repeats,))
    axis = normalize_axis_index(axis, a.ndim)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    stretched = (*before, length, repeats, *after)
    return _broadcast_copy(pool, np.expand_dims(a, axis + 1), stretched, (*before, length * repeats, *after))
