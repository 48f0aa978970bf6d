"""Elementwise ops as expressions in CUDA C++."""

from collections.abc import Sequence

import numpy as np

from ..._compiler.kernel import Expr, is_primitive
from ..._ir.types import DType, Function
from ..._ops.elementwise import CLIP_TO_SCALARS
from ..._ops.formulas import ARGUMENTS, INFINITY, ONE, ZERO, A, B, Formula, equal, exact, select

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


_QUOTIENT, _REST = Formula("quotient", (A, B)), Formula("rest", (A, B))
_IS_ROUNDED_UP = ~equal(_REST, ZERO) & ((_REST < ZERO) ^ (B < ZERO))
_DIVISIONS: dict[tuple[Function, str], Formula] = {
    (np.floor_divide, "u"): _QUOTIENT,
    (np.remainder, "u"): _REST,
    (np.floor_divide, "i"): select(equal(B, -ONE), -A, select(_IS_ROUNDED_UP, _QUOTIENT - ONE, _QUOTIENT)),
    (np.remainder, "i"): select(equal(B, -ONE), ZERO, select(_IS_ROUNDED_UP, _REST + B, _REST)),
}
"""Integer division by anything but zero. C rounds towards zero, and leaves the lowest integer over -1 undefined."""


class NoCudaFormula(Exception):
    """A kernel uses something for which no CUDA code can be generated."""


def c_type(dtype: DType) -> str:
    if not is_primitive(dtype):
        raise NoCudaFormula(dtype)
    return _C_TYPES[dtype.str[1:]]


def _shift(name: str, value: str, count: str, dtype: DType) -> str:
    """A C expression for a shift. A negative or too large count, undefined in C, shifts every bit out."""
    most = 8 * dtype.itemsize - 1
    is_small = f"(unsigned long long){count} <= {most}"
    if name == "shift_right" and dtype.kind == "i":
        return f"({value} >> ({is_small} ? {count} : {most}))"
    operator = "<<" if name == "shift_left" else ">>"
    return f"(({c_type(dtype)})({is_small} ? (unsigned long long){value} {operator} {count} : 0))"


def _emit(formula: Formula, args: Sequence[str], dtype: DType) -> tuple[str, bool]:
    """A formula's C expression, and whether that is a boolean. `dtype` is that of the op's last argument."""
    if formula in ARGUMENTS:
        return args[ARGUMENTS.index(formula)], dtype.kind == "b"
    if formula in _CONSTANTS:
        return f"(({c_type(dtype)}){_CONSTANTS[formula]})", dtype.kind == "b"
    name, (values, booleans) = formula.primitive, zip(*[_emit(each, args, dtype) for each in formula.args])
    if name in _FUNCTIONS:
        return f"{name}({', '.join(values)})", False
    if name in ("shift_left", "shift_right"):
        return _shift(name, values[0], values[1], dtype), False
    if name not in _OPERATORS:
        raise NoCudaFormula(name)
    if name in _ARITHMETIC and dtype.kind in "iu":  # Only unsigned arithmetic wraps around in C.
        unsigned = "unsigned long long" if dtype.itemsize == 8 else "unsigned int"
        return f"(({c_type(dtype)})({_ARITHMETIC[name].format(*[f'({unsigned}){each}' for each in values])}))", False
    template = "!{}" if name == "not" and booleans[0] else _OPERATORS[name]
    return f"({template.format(*values)})", name in ("equal", "less", "less_equal") or booleans[-1]


def _formula_of(expr: Expr) -> Formula | None:
    if division := _DIVISIONS.get((expr.function, expr.loop[-1].kind)):
        return select(equal(B, ZERO), ZERO, division)
    if expr.function in _MATH and expr.loop[-1].kind == "f":
        return exact(_MATH[expr.function], *ARGUMENTS[: len(expr.args)])
    return CLIP_TO_SCALARS if expr.function is np.clip and expr.loop[-1].kind == "f" else expr.formula


def expression_of(expr: Expr, args: Sequence[str]) -> str:
    """The C expression for an elementwise op on the variables `args`, with NumPy's casts before and after it."""
    if (formula := _formula_of(expr)) is None:
        raise NoCudaFormula(expr.function)
    converted = [f"(({c_type(wanted)}){arg})" for arg, wanted in zip(args, expr.loop)]
    return f"({c_type(expr.dtype)})({c_type(expr.loop[-1])}){_emit(formula, converted, expr.loop[-2])[0]}"
