"""The strategy that serves most ops: split the array along an axis that the op does not use."""

import itertools
import math
import threading
from collections.abc import Callable
from typing import TypeGuard

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ir.layout import along, order_of
from .._ir.types import Array, Function
from .._ops.arguments import parameters
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .partition import Declined, T, parallelizes, require, spans

Axes = tuple[int, ...]


def parallelizes_by_axis(*functions: object, takes_windows: bool = False) -> Callable[[Function], Function]:
    """Register a rule that takes the thread pool, the function, a plain array, and the other arguments by name.

    With `takes_windows`, the array need only be unbuffered, so its elements may overlap.
    """
    is_taken = is_unbuffered if takes_windows else is_plain

    def register(rule: Function) -> Function:
        @parallelizes(*functions)
        def named(pool: ThreadPool, function: Function, array: Array, /, *args: object, **kwargs: object) -> object:
            is_ufunc_method = isinstance(getattr(function, "__self__", None), np.ufunc)
            names = ("axis", "dtype") if is_ufunc_method else parameters(function)[1:]
            require(is_taken(array) and len(args) <= len(names) and kwargs.keys().isdisjoint(names[: len(args)]))
            options = dict(zip(names, args)) | kwargs
            require(options.pop("out", None) is None)
            return rule(pool, function, array, options)

        return rule

    return register


def is_unbuffered(array: object) -> TypeGuard[Array]:
    """Whether this is a numeric array that NumPy reads without buffering."""
    if type(array) is not np.ndarray or array.dtype.kind not in "biufc" or array.size < 2:
        return False
    return array.dtype.isnative and array.flags.aligned


def is_plain(array: object) -> bool:
    """Whether NumPy reads this numeric array without buffering, in an order that its strides alone decide."""
    if not is_unbuffered(array):
        return False
    steps = [abs(stride) for stride, length in zip(array.strides, array.shape) if length > 1]
    return 0 not in steps and len(set(steps)) == len(steps)


def used_axes(array: Array, axis: int | Axes | None) -> Axes:
    if axis is None:
        return tuple(range(array.ndim))
    require(all(type(each) is int for each in (axis if type(axis) is tuple else (axis,))))
    return normalize_axis_tuple(axis, array.ndim)


def is_dense(array: Array) -> bool:
    return array.transpose(order_of(array.strides)).flags.c_contiguous


def has_negative_zero(array: Array) -> bool:
    """Whether the array holds -0.0. That equals 0.0, so which one a comparison picks depends on the order of work."""
    if array.dtype.kind != "f":
        return False
    if array.itemsize > 8:
        return bool((np.signbit(array) & (array == 0)).any())
    bits = array.view(f"i{array.itemsize}")
    return bool(bits.min() == np.iinfo(bits.dtype).min)


def piece_count(pool: ThreadPool, array: Array) -> int:
    """How many pieces of at most `thresholds.piece_bytes` to make: a multiple of the number of threads."""
    return pool.size * math.ceil(array.nbytes / thresholds.piece_bytes / pool.size)


def stream_count(pool: ThreadPool, array: Array) -> int:
    """How many pieces to make for one pass with no temporaries: few, since each must acquire the GIL."""
    count = min(2 * pool.size, array.nbytes // (2 * thresholds.parallel_bytes))
    require(count >= 2)
    return count


def map_in_order(
    pool: ThreadPool, prepare: Callable[[slice], T], consume: Callable[[slice, T], None], parts: list[slice]
) -> None:
    """Run `prepare` on the parts in parallel, and `consume` on them in order. No thread waits for a certain part."""
    ready: dict[int, T] = {}
    lock, turn = threading.Lock(), 0

    def task(number: int) -> None:
        nonlocal turn
        ready[number] = prepare(parts[number])
        with lock:
            while turn in ready:
                consume(parts[turn], ready.pop(turn))
                turn += 1

    pool.map(task, range(len(parts)))


def allocate_enlarged(pool: ThreadPool, piece: Array, axis: int, length: int) -> Array:
    """An empty array laid out like a dense `piece`, whose `axis` of at least two entries has grown to `length`."""
    shape, old = list(piece.shape), piece.shape[axis]
    shape[axis] = length
    strides = [stride // old * length if stride > piece.strides[axis] else stride for stride in piece.strides]
    result = pool.allocate(tuple(shape), piece.dtype)
    return result if list(result.strides) == strides else np.ndarray(shape, piece.dtype, result, strides=strides)


def free_parts(
    pool: ThreadPool, array: Array, used: Axes, least_run: int = 0, streams: bool = False
) -> tuple[int, list[slice]]:
    """The outermost unused axis that is long enough, and the slices that split it. Declines if there is none.

    Each slice has at least two entries: an axis of one drops out of NumPy's loops, which changes the order of a sum.
    """
    free = [axis for axis in order_of(array.strides) if axis not in used]
    for fewest, axis in itertools.product((2 * pool.size, 2), free):
        most = array.shape[axis] // max(2, (least_run or thresholds.run_bytes) // max(1, abs(array.strides[axis])))
        if most >= fewest:
            is_interleaved = any(abs(array.strides[other]) > abs(array.strides[axis]) for other in used)
            count = stream_count(pool, array) if streams else piece_count(pool, array)
            return axis, spans(array.shape[axis], min(most, count, 2 * pool.size if is_interleaved else most))
    raise Declined


def along_free_axis(
    pool: ThreadPool,
    call: Callable[[Array], Array],
    array: Array,
    used: Axes,
    keeps: bool,
    least_run: int = 0,
    streams: bool = False,
) -> Array:
    """``call(array)``, run in parallel on pieces. `keeps` says whether the result still has the `used` axes."""
    axis, parts = free_parts(pool, array, used, least_run, streams)
    # Counted from the end, since quantiles put their own axes first.
    place = axis - array.ndim + (0 if keeps else sum(other > axis for other in used))
    result: list[Array] = []
    lock = threading.Lock()

    def task(part: slice) -> None:
        piece = call(along(array, axis, part))
        with lock:
            if not result:
                result.append(allocate_enlarged(pool, piece, place, array.shape[axis]))
        along(result[0], place, part)[...] = piece

    pool.map(task, parts)
    return result.pop()


def check_some_numbers(piece: Array, used: Axes, more_than: float = 0) -> None:
    """Decline where a function that skips NaNs would warn that too few entries are left."""
    if piece.dtype.kind not in "fc":
        return
    if more_than <= 0 and not np.isnan(piece[tuple(0 if n in used else slice(None) for n in range(piece.ndim))]).any():
        return
    require(np.min(np.sum(piece == piece, axis=used)) > max(more_than, 0))
