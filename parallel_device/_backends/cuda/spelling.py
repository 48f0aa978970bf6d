"""Maps as expressions in CUDA C++."""

from collections.abc import Sequence

import numpy as np

from ..._compiler.kernel import Node, is_primitive
from ..._ops.maps import CLIP_TO_SCALARS
from ..._ops.terms import ARGUMENTS, INFINITY, ONE, ZERO, A, B, Term, equal, exact, select
from ..._program.types import DType, Function

_C_TYPES = {
    **{"b1": "bool", "f4": "float", "f8": "double", "i1": "signed char", "i2": "short", "i4": "int", "i8": "long long"},
    **{"u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned int", "u8": "unsigned long long"},
}
_CONSTANTS = {ZERO: "0", ONE: "1", INFINITY: "(1.0 / 0.0)"}
_ARITHMETIC = {"add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}", "negate": "-{}"}
_OPERATORS = {
    **_ARITHMETIC,
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "~{}", "select": "{} ? {} : {}"},
    **{"quotient": "{} / {}", "rest": "{} % {}"},
    **{"equal": "{} == {}", "less": "{} < {}", "less_equal": "{} <= {}"},
}
_MATH: dict[Function, str] = {
    np.power: "pow",
    **{getattr(np, name): name for name in "cbrt exp exp2 expm1 log log2 log10 log1p hypot".split()},
    **{getattr(np, name): name for name in "sin cos tan sinh cosh tanh".split()},
    **{getattr(np, "arc" + name): "a" + name for name in "sin cos tan tan2 sinh cosh tanh".split()},
}
"""The functions that have no formula, since their last bit varies. CuPy calls these for them too."""
_FUNCTIONS = {*_MATH.values(), *"sqrt fabs floor ceil trunc rint copysign".split()}


_QUOTIENT, _REST = Term("quotient", (A, B)), Term("rest", (A, B))
_IS_ROUNDED_UP = ~equal(_REST, ZERO) & ((_REST < ZERO) ^ (B < ZERO))
_DIVISIONS: dict[tuple[Function, str], Term] = {
    (np.floor_divide, "u"): _QUOTIENT,
    (np.remainder, "u"): _REST,
    (np.floor_divide, "i"): select(equal(B, -ONE), -A, select(_IS_ROUNDED_UP, _QUOTIENT - ONE, _QUOTIENT)),
    (np.remainder, "i"): select(equal(B, -ONE), ZERO, select(_IS_ROUNDED_UP, _REST + B, _REST)),
}
"""Of integers, by anything but zero. C rounds towards zero, and leaves the lowest integer over -1 undefined."""


class Uncovered(Exception):
    """A kernel has something that is not rendered for CUDA."""


def c_type(dtype: DType) -> str:
    if not is_primitive(dtype):
        raise Uncovered(dtype)
    return _C_TYPES[dtype.str[1:]]


def _shift(name: str, value: str, count: str, dtype: DType) -> str:
    """A count that is negative or too large shifts every bit out, where C leaves the result undefined."""
    most = 8 * dtype.itemsize - 1
    is_small = f"(unsigned long long){count} <= {most}"
    if name == "shift_right" and dtype.kind == "i":
        return f"({value} >> ({is_small} ? {count} : {most}))"
    operator = "<<" if name == "shift_left" else ">>"
    return f"(({c_type(dtype)})({is_small} ? (unsigned long long){value} {operator} {count} : 0))"


def _spell(term: Term, args: Sequence[str], dtype: DType) -> tuple[str, bool]:
    """A C expression, and whether it is a boolean, for a map whose last argument has `dtype`."""
    if term in ARGUMENTS:
        return args[ARGUMENTS.index(term)], dtype.kind == "b"
    if term in _CONSTANTS:
        return f"(({c_type(dtype)}){_CONSTANTS[term]})", dtype.kind == "b"
    name, (values, booleans) = term.primitive, zip(*[_spell(each, args, dtype) for each in term.args])
    if name in _FUNCTIONS:
        return f"{name}({', '.join(values)})", False
    if name in ("shift_left", "shift_right"):
        return _shift(name, values[0], values[1], dtype), False
    if name not in _OPERATORS:
        raise Uncovered(name)
    if name in _ARITHMETIC and dtype.kind in "iu":  # Only unsigned arithmetic wraps around in C.
        unsigned = "unsigned long long" if dtype.itemsize == 8 else "unsigned int"
        return f"(({c_type(dtype)})({_ARITHMETIC[name].format(*[f'({unsigned}){each}' for each in values])}))", False
    template = "!{}" if name == "not" and booleans[0] else _OPERATORS[name]
    return f"({template.format(*values)})", name in ("equal", "less", "less_equal") or booleans[-1]


def _term_of(node: Node) -> Term | None:
    if division := _DIVISIONS.get((node.function, node.loop[-1].kind)):
        return select(equal(B, ZERO), ZERO, division)
    if node.function in _MATH and node.loop[-1].kind == "f":
        return exact(_MATH[node.function], *ARGUMENTS[: len(node.args)])
    return CLIP_TO_SCALARS if node.function is np.clip and node.loop[-1].kind == "f" else node.term


def expression_of(node: Node, args: Sequence[str]) -> str:
    """A map of some variables, with NumPy's conversions before and after it."""
    if (term := _term_of(node)) is None:
        raise Uncovered(node.function)
    converted = [f"(({c_type(wanted)}){arg})" for arg, wanted in zip(args, node.loop)]
    return f"({c_type(node.dtype)})({c_type(node.loop[-1])}){_spell(term, converted, node.loop[-2])[0]}"
