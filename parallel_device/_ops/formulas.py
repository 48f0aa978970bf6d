"""Formulas: elementwise ops as expressions on scalars, which each code generator translates."""

from collections.abc import Callable
from dataclasses import dataclass


def _binary(primitive: str) -> Callable[["Formula", "Formula"], "Formula"]:
    return lambda first, second: Formula(primitive, (first, second))


@dataclass(frozen=True)
class Formula:
    """A primitive applied to formulas. Integers wrap around, and comparisons give booleans and raise no flag."""

    primitive: str
    args: tuple["Formula", ...] = ()

    __add__ = _binary("add")
    __sub__ = _binary("subtract")
    __mul__ = _binary("multiply")
    __truediv__ = _binary("divide")
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shift_left")
    __rshift__ = _binary("shift_right")
    __lt__ = _binary("less")
    __le__ = _binary("less_equal")

    def __neg__(self) -> "Formula":
        return Formula("negate", (self,))

    def __invert__(self) -> "Formula":
        return Formula("not", (self,))


ARGUMENTS = A, B, C = Formula("A"), Formula("B"), Formula("C")
ZERO, ONE, INFINITY = Formula("zero"), Formula("one"), Formula("infinity")
"""Constants, in the dtype of the op's last argument."""


def equal(first: Formula, second: Formula) -> Formula:
    return Formula("equal", (first, second))


def select(condition: Formula, chosen: Formula, other: Formula) -> Formula:
    return Formula("select", (condition, chosen, other))


def exact(name: str, *args: Formula) -> Formula:
    """A call of a function in C's ``math.h`` whose result IEEE 754 fixes, such as ``sqrt``."""
    return Formula(name, args)
