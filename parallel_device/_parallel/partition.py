"""What all parallel rules share: their registry, splitting arrays into pieces, and allocating results."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard, TypeVar

import numpy as np

from .._ir.layout import is_row_major, normalized, order_of
from .._ir.types import Args, Array, DType, Function, Kwargs, Shape
from .._native.core import copy_in_tiles
from .._runtime.fallback import Declined as Declined
from .._runtime.fallback import note_fallback
from .._runtime.fallback import require as require
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds

T = TypeVar("T")

NUMBERS = "biufc"
MOVABLE = "biufcmMSU"

_VECTOR = 64
"""Pieces start at multiples of this, so that the same entries are left for a vector loop's scalar tail."""


RULES: dict[object, Callable[[ThreadPool, Function, Args, Kwargs], object]] = {}
"""The rule for each function. A class stands for its instances, ``"reduce"`` and ``"accumulate"`` for any ufunc's."""


@contextlib.contextmanager
def declining_on_error() -> Iterator[None]:
    """Guard a block that writes no argument: if it raises or would warn, decline, so that NumPy reports the error."""
    modes: Kwargs = {flag: "raise" for flag, mode in np.geterr().items() if mode != "ignore"}
    try:
        with np.errstate(**modes):
            yield
    except (FloatingPointError, MemoryError):
        raise Declined from None
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        note_fallback(error)
        raise Declined from None


def parallelizes(*functions: object, writes: bool = False) -> Callable[[Function], Function]:
    """Register a rule, which takes the thread pool, the function, and then the function's own arguments.

    A call with an argument that the rule lacks, such as ``out``, is declined. A rule that `writes` an argument must
    do its checks in a block of `declining_on_error`, since NumPy cannot make the call again after the first write.
    """

    def register(rule: Function) -> Function:
        signature = inspect.signature(rule)

        def guarded(pool: ThreadPool, function: Function, args: Args, kwargs: Kwargs) -> object:
            try:
                signature.bind(pool, function, *args, **kwargs)
            except TypeError:
                raise Declined from None
            with contextlib.nullcontext() if writes else declining_on_error():
                return rule(pool, function, *args, **kwargs)

        RULES.update(dict.fromkeys(functions, guarded))
        return rule

    return register


def is_array(value: object, kinds: str = MOVABLE) -> TypeGuard[Array]:
    return type(value) is np.ndarray and value.ndim > 0 and value.dtype.kind in kinds


def is_number(value: object) -> bool:
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return not value.ndim and value.dtype.kind in NUMBERS
    return type(value) in (bool, int, float, complex)


def in_row_order(array: Array) -> bool:
    """Whether later axes vary faster, and none is broadcast."""
    strides = normalized(array.shape, array.strides)
    return is_row_major(strides) and all(stride or length == 1 for stride, length in zip(strides, array.shape))


def spans(length: int, count: int, multiple: int = 1) -> list[slice]:
    """At most `count` nearly equal slices that cover `length`, cut at multiples of `multiple`."""
    units = -(-length // multiple)
    count = max(min(count, units), 1)
    cuts = [min(units * number // count * multiple, length) for number in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(cuts)))


def task_count(pool: ThreadPool, size: int) -> int:
    """How many pieces to make if there are no temporaries: a few per thread, so that a late thread delays little."""
    return pool.size * min(max(size // (4 * thresholds.block * pool.size), 1), 4)


def blocks(pool: ThreadPool, length: int, size: int) -> list[slice]:
    """Slices of an axis of `length`, each with about `thresholds.block` of an array's `size` entries."""
    return spans(length, max(size // thresholds.block, pool.size))


def split_keys(array: Array, count: int) -> list[tuple[slice, ...]]:
    """The indices of about `count` pieces, along the slowest axis that is long enough to split evenly."""
    order = order_of(array.strides)
    fitting = (axis for axis in order if array.shape[axis] >= 4 * count or array.shape[axis] % count == 0)
    axis = next(fitting, array.shape.index(max(array.shape)))
    length, inner = array.shape[axis], math.prod(array.shape[each] for each in order[order.index(axis) + 1 :])
    multiple = _VECTOR // math.gcd(inner, _VECTOR)
    # With one entry of the fastest axis, a piece would be a strided output, for which some of NumPy's loops are wrong.
    parts = spans(length, min(count, length * inner // 2), multiple if length >= 2 * multiple else 1)
    if len(parts) > 1 and (length - parts[-1].start) * inner < _VECTOR:  # NumPy has other loops for one entry.
        parts[-2:] = [slice(parts[-2].start, length)]
    return [(slice(None),) * axis + (part,) + (slice(None),) * (array.ndim - axis - 1) for part in parts]


def piece(operand: Any, key: tuple[slice, ...]) -> Any:
    """The part of `operand` that broadcasts to the piece `key` of the result."""
    if type(operand) is not np.ndarray or not operand.ndim:
        return operand
    own = zip(key[-operand.ndim :], operand.shape)
    return operand[tuple([part if length > 1 else slice(None) for part, length in own])]


def corner(operand: Any) -> Any:
    """The first two entries along each axis. Results on them have the same dtypes and axis order as on the whole."""
    if type(operand) is not np.ndarray or not operand.ndim:
        return operand
    small = operand[(slice(2),) * operand.ndim]
    return small.copy("K") if operand.flags.forc else small


def allocate_like(pool: ThreadPool, example: Array, shape: Shape, dtype: DType | None = None) -> Array:
    """An empty array of `shape`, with the axis order of an example, and by default its dtype."""
    dtype = example.dtype if dtype is None else dtype
    if example.flags.c_contiguous:
        return pool.allocate(shape, dtype)
    order = order_of(example.strides)
    stored = pool.allocate(tuple(shape[axis] for axis in order), dtype)
    return stored.transpose([order.index(axis) for axis in range(len(order))])


def copy_into(pool: ThreadPool, target: Array, source: Array) -> None:
    """``target[...] = source``, for arrays that do not overlap."""
    if pool.size > 1 and target.nbytes >= thresholds.parallel_bytes:
        axes = order_of(target.strides)
        if copy_in_tiles(pool, target.transpose(axes), np.broadcast_to(source, target.shape).transpose(axes)):
            return
    target[...] = source


def converted(pool: ThreadPool, array: Array, dtype: DType) -> Array:
    """`array`, or a copy if it is unaligned or has another dtype."""
    if array.dtype == dtype and array.flags.aligned:
        return array
    copy_into(pool, copy := allocate_like(pool, array, array.shape, dtype), array)
    return copy
