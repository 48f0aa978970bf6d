"""Products and stacked linear algebra, divided among calls that each have one BLAS thread.

BLAS's own threads spin long after a call, on the cores that the next op needs, and share out a long inner axis
badly. So only large, fat products are left to them.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..._program.types import Array, Function
from ..._runtime.blas import blas_limit
from ..._runtime.team import Team
from ..record import functions_of
from .cuts import (
    BLOCK,
    NUMBERS,
    Declined,
    T,
    allocate_like,
    blocks,
    corner,
    divides,
    each,
    is_array,
    piece,
    require,
    spans,
)

_LEAST_NANOSECONDS = 400_000
"""A quicker product is made in one call."""
_FAT = 512
"""With every side this long, BLAS's threads gain by sharing their packed copies of the operands."""
_HOLDS_GIL = 500
"""``matmul`` keeps the GIL for a result of up to this many entries."""
_STRIP = 512
_SKINNY = 32
"""With two sides up to this long, BLAS spends more on packing its operands than on arithmetic. Small matrices are
not packed, or stay in the cache if they are, so the long side is cut into a stack of strips."""


def _side_by_side(team: Team, task: Callable[[slice], T], parts: Sequence[slice]) -> list[T]:
    def limited(part: slice) -> T:
        with blas_limit(1):  # Some libraries have a limit for each thread.
            return task(part)

    with blas_limit(1):
        return each(team, limited, parts)


def _check_operands(*arrays: Array) -> None:
    """Half floats are summed in single precision, so their partial results cannot be stored."""
    require(all(is_array(array, NUMBERS) and array.size for array in arrays) and np.result_type(*arrays).char != "e")


def _nanoseconds(a: Array, b: Array, multiplications: int) -> float:
    """Roughly what one core takes. Only floats have BLAS's speed."""
    dtype = np.result_type(a, b)
    return multiplications * (dtype.itemsize / 200 if dtype.kind in "fc" else 1) + (a.nbytes + b.nbytes) / 16


def _is_gram(a: Array, b: Array) -> bool:
    """For ``x.T @ x``, NumPy computes one triangle, so the result is exactly symmetric."""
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


def _summed_in_strips(a: Array, b: Array) -> Array:
    (left, left_rest), (right, right_rest) = _strips(a.T), _strips(b)
    total: Array = np.matmul(left.mT, right).sum(axis=0) + np.matmul(left_rest.T, right_rest)
    return total


def _product(team: Team, function: Function, a: Array, b: Array) -> Any:
    """Of matrices or vectors."""
    rows, inner, columns = math.prod(a.shape[:-1]), len(b), math.prod(b.shape[1:])
    require(a.shape[-1] == inner)
    dtype, shape = np.result_type(a, b), a.shape[:-1] + b.shape[1:]
    require(dtype.kind not in "fc" or min(rows, inner, columns) < _FAT)
    duration = _nanoseconds(a, b, rows * inner * columns) + rows * columns * dtype.itemsize / 16
    count = min(team.size, int(2 * duration / _LEAST_NANOSECONDS))
    if count < 2:
        with blas_limit(1):
            return function(a, b)
    require(dtype.kind not in "fc" or dtype.char in "fdFD")  # Others do not go through BLAS, and keep their bits.
    if inner >= 4 * count * max(rows, columns):
        return _summed(team, a, b, count)
    require(not (a.ndim == 2 and _is_gram(a, b)))
    result = team.allocate(shape, dtype)
    by_rows = rows >= columns

    def task(part: slice) -> None:
        left, right, out = (a[part], b, result[part]) if by_rows else (a, b[:, part], result[..., part])
        if _is_skinny(left, right) and len(left) > _SKINNY:
            for strips, into in zip(_strips(left), _strips(out)):
                np.matmul(strips, right, out=into)
            return
        is_dense = left.flags.forc and right.flags.forc and out.flags.c_contiguous
        (np.dot if is_dense and out.size <= _HOLDS_GIL else np.matmul)(left, right, out=out)

    require(shape and max(rows, columns) >= count)
    # Each piece converts the operand that it takes whole.
    require((b if by_rows else a).dtype == dtype or (b if by_rows else a).size <= BLOCK)
    _side_by_side(team, task, spans(max(rows, columns), count))
    return result


def _summed(team: Team, a: Array, b: Array, count: int) -> Any:
    """Divide the inner axis, and add the partial results in order."""
    parts = spans(len(b), count)
    if _is_skinny(a, b) and not _is_gram(a, b):
        found = _side_by_side(team, lambda part: _summed_in_strips(a[:, part], b[part]), parts)
        return functools.reduce(np.add, found)
    # `dot` always releases the GIL, but copies a matrix that has gaps.
    is_dense = all(array.ndim == 1 or array.flags.forc for array in (a[..., parts[0]], b[parts[0]]))
    require(is_dense or a.size * b.size > _HOLDS_GIL * len(b) ** 2)
    multiply: Function = np.dot if is_dense else np.matmul
    return functools.reduce(np.add, _side_by_side(team, lambda part: multiply(a[..., part], b[part]), parts))


def _batched(team: Team, a: Array, b: Array) -> Array:
    require(min(a.ndim, b.ndim) >= 2)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    require(_nanoseconds(a, b, math.prod(shape) * a.shape[-1]) >= _LEAST_NANOSECONDS)
    axis = batch.index(max(batch))
    require(batch[axis] >= 2 * team.size or batch[axis] == team.size)
    result = allocate_like(team, np.matmul(corner(a), corner(b)), shape)

    def task(part: slice) -> None:
        key = tuple(part if other == axis else slice(None) for other in range(len(shape)))
        np.matmul(piece(a, key), piece(b, key), out=result[key])

    _side_by_side(team, task, spans(batch[axis], 2 * team.size))
    return result


@divides(np.matmul, np.linalg.matmul, np.dot, np.inner)
def _matmul(team: Team, function: Function, a: Array, b: Array) -> Any:
    _check_operands(a, b)
    if max(a.ndim, b.ndim) <= 2:
        return _product(team, np.dot, a, b.T) if function is np.inner else _product(team, function, a, b)
    require(function not in (np.dot, np.inner))
    return _batched(team, a, b)


@divides(np.vdot)
def _vdot(team: Team, function: Function, a: Array, b: Array) -> Any:
    _check_operands(a, b)
    require(a.size == b.size and np.result_type(a, b).char not in "gG")
    require(all(array.ndim == 1 or array.flags.c_contiguous for array in (a, b)))
    a, b = a.reshape(-1), b.reshape(-1)
    count = min(team.size, int(2 * _nanoseconds(a, b, a.size) / _LEAST_NANOSECONDS))
    if count < 2:
        with blas_limit(1):
            return function(a, b)
    # `vdot` keeps the GIL.
    if a.dtype.kind != "c":
        return _summed(team, a, b, count)
    found = _side_by_side(team, lambda part: np.dot(a[part].conj(), b[part]), blocks(team, a.size, a.size))
    return functools.reduce(np.add, found)


@divides(np.tensordot, np.linalg.tensordot)
def _tensordot(team: Team, function: Function, a: Array, b: Array, axes: Any = 2) -> Any:
    _check_operands(a, b)
    own, other = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    own, other = normalize_axis_tuple(own, a.ndim), normalize_axis_tuple(other, b.ndim)
    require([a.shape[axis] for axis in own] == [b.shape[axis] for axis in other])
    a, b = np.moveaxis(a, own, range(-len(own), 0)), np.moveaxis(b, other, range(len(other)))
    inner, shape = math.prod(b.shape[: len(other)]), a.shape[: a.ndim - len(own)] + b.shape[len(other) :]
    left, right = a.reshape(-1, inner), b.reshape(inner, -1)
    try:
        return _product(team, np.dot, left, right).reshape(shape)
    except Declined:  # The reshapes may have been copies, which are not worth making twice.
        return np.dot(left, right).reshape(shape)


@divides(np.einsum)
def _einsum(team: Team, function: Function, subscripts: str, *operands: Array, optimize: object = False) -> Array:
    """It sums in loops of its own, so only the outermost axis of the result is divided."""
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
    require(len(lengths) == len(sides) and lengths[output[0]] >= 4 * team.size)
    require(math.prod(lengths.values()) >= 4 * BLOCK)
    shape = tuple(lengths[label] for label in output)
    example = function(subscripts, *map(corner, operands))
    require(example.flags.c_contiguous)
    result = team.allocate(shape, example.dtype)

    def task(rows: slice) -> None:
        parts = [array[rows] if term[0] == output[0] else array for term, array in zip(terms, operands)]
        result[rows] = function(subscripts, *parts)

    parts = spans(shape[0], min(max(result.size // BLOCK, team.size), shape[0] // 2))
    if parts[-1].start == shape[0] - 1:  # An axis of one entry would drop out, and others might then merge.
        parts[-2:] = [slice(parts[-2].start, shape[0])]
    each(team, task, parts)
    return result


@divides(*functions_of("solve inv det slogdet cholesky eigh eigvalsh svd svdvals qr pinv", np.linalg))
def _stacked(team: Team, function: Function, a: Array, *args: Any, **kwargs: Any) -> object:
    """Each matrix of a stack is a problem of its own."""
    require(is_array(a, NUMBERS) and a.ndim > 2 and a.flags.c_contiguous and a.size and len(a) >= 2 * team.size)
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
        with lock:  # The first to finish knows the shapes. A trial would cost as much as a piece of a short stack.
            results[:] = results or [team.allocate((len(a), *part.shape[1:]), part.dtype) for part in parts]
        for result, part in zip(results, parts):
            result[rows] = part
        return type(found)

    kind = _side_by_side(team, task, spans(len(a), max(a.size // BLOCK, 2 * team.size)))[0]
    return results[0] if kind is np.ndarray else kind(*results)
