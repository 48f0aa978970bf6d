"""The rule that serves most ops: divide along an axis that the op does not use. And what all such rules share."""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..._program.types import Args, Array, Function, Kwargs
from ..._runtime.team import Team
from ..arguments import parameters

T = TypeVar("T")
Axes = tuple[int, ...]

PIECE_BYTES = 2**20
"""Enough to hide the Python around a piece, while its temporaries stay in cache."""
LEAST_BYTES = 2**21
"""One pass over less than this is done before a second thread has paid for waking."""
LEAST_SIZE = 2**16
"""The same in entries, for work that visits each several times: sorts, quantiles and transforms."""
_LEAST_RUN_BYTES = 1024
"""Pieces made of shorter runs of memory each cost about as much as the whole."""


class DeclinedError(Exception):
    """NumPy must make this call: it would warn, or the answer depends on how it works."""


def rule(divide: Callable[[Team, Function, Array, Kwargs], object]) -> Callable[[Team, Function, Args, Kwargs], object]:
    """Make a record's ``divide`` of a function that takes a plain array of numbers, and the other arguments by name.

    An error or a heeded floating-point flag declines the call, so that NumPy reports it, once and in its own words.
    """

    @functools.wraps(divide)
    def guarded(team: Team, function: Function, args: Args, kwargs: Kwargs) -> object:
        is_ufunc_method = isinstance(getattr(function, "__self__", None), np.ufunc)
        names = ("array", "axis", "dtype") if is_ufunc_method else parameters(function)
        if not args or not is_plain(args[0]) or len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            return NotImplemented
        options = dict(zip(names[1:], args[1:])) | kwargs
        if options.pop("out", None) is not None:
            return NotImplemented
        heeded = {flag: "ignore" if mode == "ignore" else "raise" for flag, mode in np.geterr().items()}
        try:
            with np.errstate(**heeded):  # type: ignore[arg-type]
                return divide(team, function, args[0], options)
        except (DeclinedError, ArithmeticError, ValueError, TypeError, IndexError):
            return NotImplemented

    return guarded


def is_plain(array: object) -> bool:
    """Whether NumPy reads these numbers where they lie, in an order that the strides alone decide."""
    if type(array) is not np.ndarray or array.dtype.kind not in "biufc" or array.size < 2:
        return False
    steps = [abs(stride) for stride, length in zip(array.strides, array.shape) if length > 1]
    return array.dtype.isnative and array.flags.aligned and 0 not in steps and len(set(steps)) == len(steps)


def used_axes(array: Array, axis: int | Axes | None) -> Axes:
    if axis is None:
        return tuple(range(array.ndim))
    if not all(type(each) is int for each in (axis if type(axis) is tuple else (axis,))):
        raise DeclinedError
    return normalize_axis_tuple(axis, array.ndim)


def outermost_first(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def is_dense(array: Array) -> bool:
    return array.transpose(outermost_first(array)).flags.c_contiguous


def has_negative_zero(array: Array) -> bool:
    """It equals zero, so which of the two a comparison picks depends on the order of the work."""
    if array.dtype.kind != "f":
        return False
    if array.itemsize > 8:
        return bool((np.signbit(array) & (array == 0)).any())
    bits = array.view(f"i{array.itemsize}")
    return bool(bits.min() == np.iinfo(bits.dtype).min)


def spans(length: int, count: int) -> list[slice]:
    """`count` nearly equal slices that cover `length`, or fewer so that none is empty."""
    count = max(1, min(count, length))
    return [slice(length * number // count, length * (number + 1) // count) for number in range(count)]


def piece_count(team: Team, array: Array) -> int:
    return team.size * math.ceil(array.nbytes / PIECE_BYTES / team.size)


def stream_count(team: Team, array: Array) -> int:
    """How many pieces suit one pass that makes no temporaries: few, since each costs a turn at the GIL."""
    count = min(2 * team.size, array.nbytes // (2 * LEAST_BYTES))
    if count < 2:
        raise DeclinedError
    return count


def over(team: Team, task: Callable[[slice], T], parts: list[slice]) -> list[T]:
    return team.map(lambda number: task(parts[number]), len(parts))


def in_order(
    team: Team, prepare: Callable[[slice], T], consume: Callable[[slice, T], None], parts: list[slice]
) -> None:
    """Prepare the parts side by side, and consume them one after another. No thread waits for a certain part."""
    ready: dict[int, T] = {}
    lock, turn = threading.Lock(), 0

    def task(number: int) -> None:
        nonlocal turn
        ready[number] = prepare(parts[number])
        with lock:
            while turn in ready:
                consume(parts[turn], ready.pop(turn))
                turn += 1

    team.map(task, len(parts))


def cut(array: Array, axis: int, part: slice) -> Array:
    return array[(slice(None),) * (axis % array.ndim) + (part,)]


def enlarged(team: Team, piece: Array, axis: int, length: int) -> Array:
    """An empty array laid out like a dense `piece`, whose `axis` of at least two entries has grown to `length`."""
    shape, old = list(piece.shape), piece.shape[axis]
    shape[axis] = length
    strides = [stride // old * length if stride > piece.strides[axis] else stride for stride in piece.strides]
    result = team.allocate(tuple(shape), piece.dtype)
    return result if list(result.strides) == strides else np.ndarray(shape, piece.dtype, result, strides=strides)


def free_parts(
    team: Team, array: Array, used: Axes, least_run: int = _LEAST_RUN_BYTES, streams: bool = False
) -> tuple[int, list[slice]]:
    """The outermost unused axis that is long enough, and its parts.

    Each has at least two entries: an axis of one drops out of NumPy's loops, which changes the order of a sum.
    """
    free = [axis for axis in outermost_first(array) if axis not in used]
    for fewest, axis in itertools.product((2 * team.size, 2), free):
        most = array.shape[axis] // max(2, least_run // max(1, abs(array.strides[axis])))
        if most >= fewest:
            is_interleaved = any(abs(array.strides[other]) > abs(array.strides[axis]) for other in used)
            count = stream_count(team, array) if streams else piece_count(team, array)
            return axis, spans(array.shape[axis], min(most, count, 2 * team.size if is_interleaved else most))
    raise DeclinedError


def along_free_axis(
    team: Team,
    call: Callable[[Array], Array],
    array: Array,
    used: Axes,
    keeps: bool,
    least_run: int = _LEAST_RUN_BYTES,
    streams: bool = False,
) -> Array:
    """``call(array)``, by pieces. `keeps` says whether the result still has the `used` axes."""
    axis, parts = free_parts(team, array, used, least_run, streams)
    # Counted from the end, since quantiles put their own axes first.
    place = axis - array.ndim + (0 if keeps else sum(other > axis for other in used))
    result: list[Array] = []
    lock = threading.Lock()

    def task(part: slice) -> None:
        piece = call(cut(array, axis, part))
        with lock:
            if not result:
                result.append(enlarged(team, piece, place, array.shape[axis]))
        cut(result[0], place, part)[...] = piece

    over(team, task, parts)
    return result.pop()


def check_some_numbers(piece: Array, used: Axes, more_than: float = 0) -> None:
    """Decline where a function that skips NaNs would warn that too few entries are left."""
    if piece.dtype.kind not in "fc":
        return
    if more_than <= 0 and not np.isnan(piece[tuple(0 if n in used else slice(None) for n in range(piece.ndim))]).any():
        return
    if np.min(np.sum(piece == piece, axis=used)) <= max(more_than, 0):
        raise DeclinedError
