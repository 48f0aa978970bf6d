"""What the rules that move or map entries share: cutting arrays, laying results out, and declining on trouble."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeGuard, TypeVar

import numpy as np

from ..._program.layout import is_row_major, normalized, order_of
from ..._program.types import Args, Array, Function, Kwargs, Shape
from ..._runtime.team import Team
from ..record import define, op_of

T = TypeVar("T")
Rule = Callable[[Team, Function, Args, Kwargs], object]

BLOCK = 2**16
"""The entries in a piece whose temporaries should stay in the cache."""
LEAST_BYTES = 2**21
"""Moving less takes no longer than waking the team."""
NUMBERS = "biufc"
MOVABLE = "biufcmMSU"

_VECTOR = 64
"""Cuts fall on multiples of this, so that the same entries are left over for a vector loop's scalar tail."""


class Declined(Exception):
    """The call is one for NumPy to make."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def declining(rule: Rule) -> Rule:
    """For a rule that writes no argument. On any error or warning, NumPy makes the call, and reports it its own way."""

    def divide(team: Team, function: Function, args: Args, kwargs: Kwargs) -> object:
        try:
            with strictly():
                return rule(team, function, args, kwargs)
        except (Declined, ArithmeticError, LookupError, TypeError, ValueError, MemoryError):
            return NotImplemented

    return divide


def strictly() -> np.errstate:
    """Floating-point faults that the user does not ignore are raised."""
    modes: Kwargs = {fault: "raise" for fault, mode in np.geterr().items() if mode != "ignore"}
    return np.errstate(**modes)


def attach(rule: Rule, *functions: object) -> None:
    """Put a rule in the records of some functions."""
    for function in functions:
        define(replace(op_of(function), divide=rule), function)


def divides(*functions: object) -> Callable[[Function], Function]:
    """Decorates a `declining` rule that takes the team, the function, and then NumPy's parameters.

    A call with a parameter that the rule lacks, such as ``out``, is declined.
    """

    def decorate(rule: Function) -> Function:
        attach(declining(lambda team, function, args, kwargs: rule(team, function, *args, **kwargs)), *functions)
        return rule

    return decorate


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
    """At most `count` slices that cover `length`."""
    step = -(-length // max(count, 1))
    step = max(step + -step % multiple, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def shares(team: Team, size: int) -> int:
    """How many pieces to make where there are no temporaries: a few each, so that a late thread holds up little."""
    return team.size * min(max(size // (4 * BLOCK * team.size), 1), 4)


def blocks(team: Team, length: int, size: int) -> list[slice]:
    """Slices of an axis of `length`, each with about `BLOCK` of an array's `size` entries."""
    return spans(length, max(size // BLOCK, team.size))


def cut(array: Array, count: int) -> list[tuple[slice, ...]]:
    """The keys of about `count` pieces, along the slowest axis that is long enough to share out evenly."""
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
    """What of an operand broadcasts to one piece of the result."""
    if type(operand) is not np.ndarray or not operand.ndim:
        return operand
    own = zip(key[-operand.ndim :], operand.shape)
    return operand[tuple([part if length > 1 else slice(None) for part, length in own])]


def corner(operand: Any) -> Any:
    """Two entries along each axis. NumPy gives its results the dtypes and order of axes that the whole would get."""
    if type(operand) is not np.ndarray or not operand.ndim:
        return operand
    small = operand[(slice(2),) * operand.ndim]
    # A copy of an empty array would forget its order, which still counts in a join.
    return small.copy("K") if operand.size and operand.flags.forc else small


def allocate_like(team: Team, example: Array, shape: Shape) -> Array:
    """A result of `shape`, with the dtype and the order of axes of a small example."""
    if example.flags.c_contiguous:
        return team.allocate(shape, example.dtype)
    order = order_of(example.strides)
    stored = team.allocate(tuple(shape[axis] for axis in order), example.dtype)
    return stored.transpose([order.index(axis) for axis in range(len(order))])


def each(team: Team, task: Callable[[Any], T], items: Sequence[object]) -> list[T]:
    return team.map(lambda number: task(items[number]), len(items))


def assign(team: Team, *pairs: tuple[Array, Array]) -> None:
    """``target[...] = source`` for each pair, in one job. Sources broadcast."""
    total = sum(target.size for target, _ in pairs)
    count = shares(team, total)
    moves = [
        (target[key], piece(source, key))
        for target, source in pairs
        if target.size
        for key in cut(target, -(-count * target.size // total))
    ]
    each(team, lambda move: np.copyto(move[0], move[1], "unsafe"), moves)
