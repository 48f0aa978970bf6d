"""Floating-point flags: collecting NumPy's, and having NumPy report those of a write that cannot be replayed."""

import functools
import itertools

import numpy as np

from ..._ir.types import Array, DType
from ..._ops.record import op_of
from ..kernel import Expr

_NAMES = {"divide by zero": "divide", "overflow": "over", "underflow": "under", "invalid value": "invalid"}
_ROUNDING = (np.add, np.subtract, np.multiply, np.divide, np.reciprocal, np.square, np.sqrt)

DIVISIONS = {"divide": (1.0, 0.0), "over": (1e300, 1e-300), "under": (1e-300, 1e300), "invalid": (0.0, 0.0)}
"""For each flag, as ``np.errstate`` names it: two doubles whose quotient raises it."""


def collecting(flags: set[str]) -> np.errstate:
    """A context in which NumPy adds floating-point errors to `flags` instead of warning."""
    return np.errstate(all="call", call=lambda name, _: flags.add(_NAMES[name]))


def is_silent(expr: Expr, sources: list[DType | type]) -> bool:
    """Whether an op on arguments of these dtypes raises no flag, whatever their values."""
    if expr.formula is None or (expr.function in _ROUNDING and expr.loop[-1].kind in "fc"):
        return False
    conversions = zip([*sources, expr.loop[-1]], [*expr.loop[:-1], expr.dtype])
    return all(np.can_cast(np.dtype(source), target) for source, target in conversions)


def _extremes(dtype: DType) -> Array:
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        return np.array([0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max, -1 if dtype.kind == "i" else 2], dtype)
    info = np.finfo(dtype)
    return np.array([0, 1, -1, 0.3, 3, info.max, -info.max, info.smallest_subnormal, np.inf, -np.inf, np.nan], dtype)


def _apply(expr: Expr, cases: list[tuple[np.generic, ...]]) -> None:
    operands = [np.array(column, dtype) for column, dtype in zip(zip(*cases), expr.loop)]
    (op_of(expr.function).into or expr.function)(*operands, out=np.empty(len(cases), expr.dtype))


@functools.lru_cache(maxsize=64)
def _examples_by_flags(expr: Expr) -> dict[frozenset[str], tuple[np.generic, ...]]:
    """Example arguments for an elementwise op, by the flags that they raise."""
    found = {}
    for case in itertools.product(*map(_extremes, expr.loop[:-1])):
        with collecting(flags := set[str]()):
            _apply(expr, [case])
        found[frozenset(flags)] = case
    return found


def report_flags(expr: Expr, flags: set[str]) -> None:
    """Raise or warn as NumPy does when an op sets these flags, by running it on a few numbers that set them."""
    cases = {raised: case for raised, case in _examples_by_flags(expr).items() if raised and raised <= flags}
    if cases:
        _apply(expr, list(cases.values()))
    for flag in sorted(flags.difference(*cases)):  # The right report under another name is better than none.
        np.divide(*DIVISIONS[flag])


def reports_flags(flags: set[str]) -> bool:
    """Whether the ``np.errstate`` in force reports one of these flags."""
    return any(flag in flags and mode != "ignore" for flag, mode in np.geterr().items())


def names_of(bits: int) -> set[str]:
    """The flags that some of NumPy's ``NPY_FPE_`` bits stand for, as ``np.errstate`` names them."""
    return {name for place, name in enumerate(DIVISIONS) if bits >> place & 1}
