"""Maps: the ufuncs that have a compiled form, casts, ``where`` and ``clip``."""

from dataclasses import replace

import numpy as np

from .._program.types import Array, Component
from .call import Cast
from .inference import _elementwise
from .record import Kind, Op, define
from .terms import INFINITY, ONE, ZERO, A, B, C, Term, equal, exact, select

MAP = Op(Kind.MAP, _elementwise)
"""The record of a ufunc that has none of its own. Kernels call NumPy's loop for it."""

_BOOL = np.dtype(bool)


def _ufunc(ufunc: np.ufunc, **formula: Term) -> None:
    define(replace(MAP, formula=formula), ufunc)


def _extremum(ufunc: np.ufunc, wins: Term) -> None:
    """Which of two zeros NumPy picks depends on the processor, so the formula for floats holds only on some."""
    zeros = [np.array([0.0, -0.0] * 67, dtype) for dtype in "fd"]
    if all((np.signbit(ufunc(each, -each)) == np.signbit(-each)).all() for each in zeros):
        _ufunc(ufunc, iub=select(wins, A, B), f=select(wins | ~equal(A, A), A, B))
    else:
        _ufunc(ufunc, iub=select(wins, A, B))


_ufunc(np.add, fiu=A + B, b=A | B)
_ufunc(np.subtract, fiu=A - B)
_ufunc(np.multiply, fiu=A * B, b=A & B)
_ufunc(np.divide, f=A / B)
_ufunc(np.reciprocal, f=ONE / A)
_ufunc(np.square, fiu=A * A)
_ufunc(np.negative, fiu=-A)
_ufunc(np.positive, fiu=A)
_ufunc(np.absolute, f=exact("fabs", A), i=select(A < ZERO, -A, A), ub=A)
for _each in (np.sqrt, np.fabs, np.floor, np.ceil, np.trunc, np.rint):
    _ufunc(_each, f=exact(_each.__name__, A))
_ufunc(np.copysign, f=exact("copysign", A, B))
_extremum(np.maximum, B < A)
_extremum(np.minimum, A < B)
_ufunc(np.equal, fiub=equal(A, B))
_ufunc(np.not_equal, fiub=~equal(A, B))
_ufunc(np.less, fiub=A < B)
_ufunc(np.less_equal, fiub=A <= B)
_ufunc(np.greater, fiub=B < A)
_ufunc(np.greater_equal, fiub=B <= A)
_ufunc(np.isnan, f=~equal(A, A))
_ufunc(np.isinf, f=equal(exact("fabs", A), INFINITY))
_ufunc(np.isfinite, f=exact("fabs", A) < INFINITY)
_ufunc(np.bitwise_and, iub=A & B)
_ufunc(np.bitwise_or, iub=A | B)
_ufunc(np.bitwise_xor, iub=A ^ B)
_ufunc(np.invert, iub=~A)
for _logical, _term in {np.logical_and: A & B, np.logical_or: A | B, np.logical_xor: A ^ B, np.logical_not: ~A}.items():
    define(replace(MAP, formula={"b": _term}, loop=lambda operands, result: (_BOOL,) * len(operands)), _logical)


def _where_into(condition: Component, chosen: Component, other: Component, out: Array) -> None:
    out[...] = np.where(condition, chosen, other)


define(
    replace(MAP, formula={"fiubc": select(A, B, C)}, loop=lambda _, result: (_BOOL, result, result), into=_where_into),
    np.where,
)
define(replace(MAP, formula={"fiubc": A}, loop=lambda operands, result: (result,)), Cast)
define(MAP, np.clip, np.ufunc)

for _fold, _functions in {
    np.add: (np.sum,),
    np.multiply: (np.prod,),
    np.minimum: (np.min, np.amin),
    np.maximum: (np.max, np.amax),
    np.logical_or: (np.any,),
    np.logical_and: (np.all,),
    None: (np.mean, np.var, np.std, np.argmin, np.argmax),
}.items():
    define(Op(Kind.REDUCTION, fold=_fold), *_functions)
define(Op(Kind.PRODUCT), np.matmul, np.vecdot, np.matvec, np.vecmat)
define(Op(has_several_results=True, infer=_elementwise), np.divmod, np.modf, np.frexp)
