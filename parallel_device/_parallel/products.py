"""Parallel products and stacked linear algebra, split into calls that each use one BLAS thread.

BLAS's own threads spin long after a call, on the cores that the next op needs, and split a long inner axis
badly. So they get only the products in which every dimension is large.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ir.types import Array, Function
from .._native.core import give_flags, multiply_in_tiles
from .._ops.record import functions_of
from .._runtime.blas import blas_limit
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .partition import (
    NUMBERS,
    Declined,
    T,
    allocate_like,
    blocks,
    converted,
    corner,
    is_array,
    parallelizes,
    piece,
    require,
    spans,
)

_LARGE_SIDE = 512
"""With every side this long, BLAS's threads gain by sharing their packed copies of the operands."""
_HOLDS_GIL = 500
"""``matmul`` keeps the GIL for a result of up to this many entries."""
_STRIP = 512
_SKINNY = 32
"""With two sides up to this long, BLAS spends more on packing its operands than on arithmetic. Small matrices are
not packed, or stay in the cache if they are, so the long side is cut into a stack of strips."""


def _map_blas(pool: ThreadPool, task: Callable[[slice], T], parts: Sequence[slice]) -> list[T]:
    """``pool.map(task, parts)``, with BLAS limited to one thread."""

    def limited(part: slice) -> T:
        with blas_limit(1):  # Some libraries have a limit for each thread.
            return task(part)

    with blas_limit(1):
        return pool.map(limited, parts)


def _check_operands(*arrays: Array) -> None:
    """Decline unless all are nonempty numeric arrays. float16 is summed in float32, so its partial sums would round."""
    require(all(is_array(array, NUMBERS) and array.size for array in arrays) and np.result_type(*arrays).char != "e")


def _nanoseconds(a: Array, b: Array, multiplications: int) -> float:
    """The estimated time of a product on one core. Only floats have BLAS's speed."""
    dtype = np.result_type(a, b)
    return multiplications * (dtype.itemsize / 200 if dtype.kind in "fc" else 1) + (a.nbytes + b.nbytes) / 16


def _is_gram(a: Array, b: Array) -> bool:
    """Whether the product is ``x.T @ x``, of which NumPy computes one triangle, so that it is exactly symmetric."""
    return a.shape == b.shape[::-1] and a.strides == b.strides[::-1] and np.may_share_memory(a, b)


def _is_skinny(a: Array, b: Array) -> bool:
    """Whether a product gains by strips. NumPy gives BLAS only matrices of one dtype that are dense along an axis."""
    if not (a.ndim == b.ndim == 2 and a.dtype == b.dtype and a.dtype.char in "fd"):
        return False
    least, middle, most = sorted((*a.shape, b.shape[1]))
    is_dense = all(min(array.strides) == array.itemsize for array in (a, b))
    return is_dense and least > 1 and middle <= _SKINNY and most >= 8 * _STRIP


def _strips(matrix: Array) -> tuple[Array, Array]:
    """Views of a matrix's rows: a stack of strips, and those that are left over."""
    count = len(matrix) // _STRIP
    return matrix[: count * _STRIP].reshape(count, _STRIP, matrix.shape[1]), matrix[count * _STRIP :]


def _sum_strips(a: Array, b: Array) -> Array:
    (left, left_rest), (right, right_rest) = _strips(a.T), _strips(b)
    total: Array = np.matmul(left.mT, right).sum(axis=0) + np.matmul(left_rest.T, right_rest)
    return total


def _product(pool: ThreadPool, function: Function, a: Array, b: Array) -> Any:
    """The product of two matrices or vectors, split along the inner axis, the rows or the columns."""
    rows, inner, columns = math.prod(a.shape[:-1]), len(b), math.prod(b.shape[1:])
    require(a.shape[-1] == inner)
    dtype, shape = np.result_type(a, b), a.shape[:-1] + b.shape[1:]
    require(dtype.kind not in "fc" or min(rows, inner, columns) < _LARGE_SIDE)
    duration = _nanoseconds(a, b, rows * inner * columns) + rows * columns * dtype.itemsize / 16
    count = min(pool.size, int(2 * duration / thresholds.parallel_product_nanoseconds))
    if count < 2:
        with blas_limit(1):
            return function(a, b)
    require(
        dtype.kind not in "fc" or dtype.char in "fdFD"
    )  # Others do not go through BLAS, and must match NumPy exactly.
    if inner >= 4 * count * max(rows, columns):
        return _split_inner_axis(pool, a, b, count)
    require(not (a.ndim == 2 and _is_gram(a, b)))
    require(shape and max(rows, columns) >= count)
    left, right = converted(pool, a, dtype).reshape(rows, inner), converted(pool, b, dtype).reshape(inner, columns)
    result, axis = pool.allocate(shape, dtype), int(rows < columns)
    strip = _STRIP if _is_skinny(a, b) and rows > _SKINNY else max(rows, columns)
    with blas_limit(1):
        give_flags("matmul", multiply_in_tiles(pool, left, right, result.reshape(rows, columns), axis, count, strip))
    return result


def _split_inner_axis(pool: ThreadPool, a: Array, b: Array, count: int) -> Any:
    """The product of `a` and `b`, split along the inner axis. The partial results are added in order."""
    parts = spans(len(b), count)
    if _is_skinny(a, b) and not _is_gram(a, b):
        found = _map_blas(pool, lambda part: _sum_strips(a[:, part], b[part]), parts)
        return functools.reduce(np.add, found)
    # `dot` always releases the GIL, but copies a matrix that has gaps.
    is_dense = all(array.ndim == 1 or array.flags.forc for array in (a[..., parts[0]], b[parts[0]]))
    require(is_dense or a.size * b.size > _HOLDS_GIL * len(b) ** 2)
    multiply: Function = np.dot if is_dense else np.matmul
    return functools.reduce(np.add, _map_blas(pool, lambda part: multiply(a[..., part], b[part]), parts))


def _split_batch(pool: ThreadPool, a: Array, b: Array) -> Array:
    require(min(a.ndim, b.ndim) >= 2)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    require(_nanoseconds(a, b, math.prod(shape) * a.shape[-1]) >= thresholds.parallel_product_nanoseconds)
    axis = batch.index(max(batch))
    require(batch[axis] >= 2 * pool.size or batch[axis] == pool.size)
    result = allocate_like(pool, np.matmul(corner(a), corner(b)), shape)

    def task(part: slice) -> None:
        key = tuple(part if other == axis else slice(None) for other in range(len(shape)))
        np.matmul(piece(a, key), piece(b, key), out=result[key])

    _map_blas(pool, task, spans(batch[axis], 2 * pool.size))
    return result


@parallelizes(np.matmul, np.linalg.matmul, np.dot, np.inner)
def _matmul(pool: ThreadPool, function: Function, a: Array, b: Array) -> Any:
    _check_operands(a, b)
    if max(a.ndim, b.ndim) <= 2:
        return _product(pool, np.dot, a, b.T) if function is np.inner else _product(pool, function, a, b)
    require(function not in (np.dot, np.inner))
    return _split_batch(pool, a, b)


@parallelizes(np.vdot)
def _vdot(pool: ThreadPool, function: Function, a: Array, b: Array) -> Any:
    _check_operands(a, b)
    require(a.size == b.size and np.result_type(a, b).char not in "gG")
    require(all(array.ndim == 1 or array.flags.c_contiguous for array in (a, b)))
    a, b = a.reshape(-1), b.reshape(-1)
    count = min(pool.size, int(2 * _nanoseconds(a, b, a.size) / thresholds.parallel_product_nanoseconds))
    if count < 2:
        with blas_limit(1):
            return function(a, b)
    # `vdot` keeps the GIL.
    if a.dtype.kind != "c":
        return _split_inner_axis(pool, a, b, count)
    found = _map_blas(pool, lambda part: np.dot(a[part].conj(), b[part]), blocks(pool, a.size, a.size))
    return functools.reduce(np.add, found)


@parallelizes(np.tensordot, np.linalg.tensordot)
def _tensordot(pool: ThreadPool, function: Function, a: Array, b: Array, axes: Any = 2) -> Any:
    _check_operands(a, b)
    own, other = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    own, other = normalize_axis_tuple(own, a.ndim), normalize_axis_tuple(other, b.ndim)
    require([a.shape[axis] for axis in own] == [b.shape[axis] for axis in other])
    a, b = np.moveaxis(a, own, range(-len(own), 0)), np.moveaxis(b, other, range(len(other)))
    inner, shape = math.prod(b.shape[: len(other)]), a.shape[: a.ndim - len(own)] + b.shape[len(other) :]
    left, right = a.reshape(-1, inner), b.reshape(inner, -1)
    try:
        return _product(pool, np.dot, left, right).reshape(shape)
    except Declined:  # The reshapes may have been copies, which are not worth making twice.
        return np.dot(left, right).reshape(shape)


@parallelizes(np.einsum)
def _einsum(pool: ThreadPool, function: Function, subscripts: str, *operands: Array, optimize: object = False) -> Array:
    """The rule for ``einsum``. It sums in loops of its own, so only the outermost axis of the result is split."""
    require(type(subscripts) is str and optimize is False and "." not in subscripts)
    _check_operands(*operands)
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    output = output if arrow else "".join(sorted(label for label in given if label != "," and given.count(label) == 1))
    summed = set(given) - {",", *output}
    require(output and len(summed) <= 1 and (summed or len(operands) > 1))
    require(all(array.flags.c_contiguous and array.dtype == operands[0].dtype for array in operands))
    require(all(output[0] not in term[1:] for term in terms))
    sides = {pair for term, array in zip(terms, operands, strict=True) for pair in zip(term, array.shape, strict=True)}
    lengths = dict(sides)
    require(len(lengths) == len(sides) and lengths[output[0]] >= 4 * pool.size)
    require(math.prod(lengths.values()) >= 4 * thresholds.block)
    shape = tuple(lengths[label] for label in output)
    example = function(subscripts, *map(corner, operands))
    require(example.flags.c_contiguous)
    result = pool.allocate(shape, example.dtype)

    def task(rows: slice) -> None:
        parts = [array[rows] if term[0] == output[0] else array for term, array in zip(terms, operands)]
        result[rows] = function(subscripts, *parts)

    # In a piece of one row, that axis would drop out, and others might then merge.
    pool.map(task, spans(shape[0], min(max(result.size // thresholds.block, pool.size), shape[0] // 2)))
    return result


@parallelizes(*functions_of("solve inv det slogdet cholesky eigh eigvalsh svd svdvals qr pinv", np.linalg))
def _stacked_linalg(pool: ThreadPool, function: Function, a: Array, *args: Any, **kwargs: Any) -> object:
    """The rule for linear algebra on a stack of matrices, which is split along its first axis."""
    require(is_array(a, NUMBERS) and a.ndim > 2 and a.flags.c_contiguous and a.size and len(a) >= 2 * pool.size)
    stacks = [a]
    if function is np.linalg.solve:
        (b,) = args
        require(is_array(b, NUMBERS) and b.flags.c_contiguous and b.ndim <= a.ndim)
        if b.ndim == a.ndim:
            require(len(b) == len(a))
            stacks, args = [a, b], ()
    else:
        require(all(type(value) in (bool, int, float, str) for value in (*args, *kwargs.values())))
        require({"f", "full", "e", "economic", "raw"}.isdisjoint((*args, *kwargs.values())))  # Modes of qr.
    lock = threading.Lock()
    results: list[Array] = []

    def task(rows: slice) -> type:
        found = function(*[stack[rows] for stack in stacks], *args, **kwargs)
        parts = found if isinstance(found, tuple) else (found,)
        require(all(part.flags.c_contiguous for part in parts))
        with lock:  # The first to finish knows the shapes. A dummy call would cost as much as a small piece.
            results[:] = results or [pool.allocate((len(a), *part.shape[1:]), part.dtype) for part in parts]
        for result, part in zip(results, parts):
            result[rows] = part
        return type(found)

    kind = _map_blas(pool, task, spans(len(a), max(a.size // thresholds.block, 2 * pool.size)))[0]
    return results[0] if kind is np.ndarray else kind(*results)
