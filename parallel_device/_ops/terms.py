"""Terms: an op's compiled form, as an expression on single elements that each renderer can spell."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Term:
    """A primitive applied to terms. Integers wrap around, and comparisons give booleans and raise no flag."""

    primitive: str
    args: tuple["Term", ...] = ()

    def __add__(self, other: "Term") -> "Term":
        return Term("add", (self, other))

    def __sub__(self, other: "Term") -> "Term":
        return Term("subtract", (self, other))

    def __mul__(self, other: "Term") -> "Term":
        return Term("multiply", (self, other))

    def __truediv__(self, other: "Term") -> "Term":
        return Term("divide", (self, other))

    def __neg__(self) -> "Term":
        return Term("negate", (self,))

    def __and__(self, other: "Term") -> "Term":
        return Term("and", (self, other))

    def __or__(self, other: "Term") -> "Term":
        return Term("or", (self, other))

    def __xor__(self, other: "Term") -> "Term":
        return Term("xor", (self, other))

    def __lshift__(self, other: "Term") -> "Term":
        return Term("shift_left", (self, other))

    def __rshift__(self, other: "Term") -> "Term":
        return Term("shift_right", (self, other))

    def __invert__(self) -> "Term":
        return Term("not", (self,))

    def __lt__(self, other: "Term") -> "Term":
        return Term("less", (self, other))

    def __le__(self, other: "Term") -> "Term":
        return Term("less_equal", (self, other))


ARGUMENTS = A, B, C = Term("A"), Term("B"), Term("C")
CONSTANTS = ZERO, ONE, INFINITY = Term("zero"), Term("one"), Term("infinity")
"""In the dtype of the op's last argument."""


def equal(first: Term, second: Term) -> Term:
    return Term("equal", (first, second))


def select(condition: Term, chosen: Term, other: Term) -> Term:
    return Term("select", (condition, chosen, other))


def exact(name: str, *args: Term) -> Term:
    """A function of C's ``math.h`` whose result IEEE 754 fixes, such as ``sqrt``."""
    return Term(name, args)
