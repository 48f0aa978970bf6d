"""Maps: ufuncs and their methods, casts, ``where`` and ``clip``."""

from dataclasses import replace

import numpy as np

from .._program.spec import Form, dense_form
from .._program.types import Args, Array, Component, DType, Function, Kwargs
from .call import Cast, scalar_power
from .division.pieces import by_pieces
from .inference import by_miniature, call_on, checked, empty_stand_in, forms_in, in_c_order
from .record import Kind, Op, define, op_of
from .terms import INFINITY, ONE, ZERO, A, B, C, Term, equal, exact, select


def _elementwise(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    operands = [arg for arg in args if type(arg) is Form]
    if kwargs or not isinstance(function, np.ufunc) or not all(map(in_c_order, operands)):
        return checked(function, args, kwargs)
    try:
        shape = np.broadcast_shapes(*(form.shape for form in operands))
    except ValueError:
        return checked(function, args, kwargs)
    results = call_on(empty_stand_in, function, args, kwargs)
    return [dense_form(shape, result.dtype) for result in (results if function.nout > 1 else [results])]


def written_by_ufunc(function: Function, args: Args, kwargs: Kwargs) -> list[Form]:
    """Raises what NumPy would for a ufunc with ``out``. There are no new results."""
    assert isinstance(function, np.ufunc)
    outs = kwargs["out"] if type(kwargs["out"]) is tuple else (kwargs["out"],)
    if function.signature is None:
        call_on(empty_stand_in, function, args, kwargs)
        shapes = [np.broadcast_shapes(*(form.shape for form in forms_in(args, kwargs)))] * len(outs)
    else:
        results = checked(function, args, {name: value for name, value in kwargs.items() if name != "out"}) or []
        shapes = [np.broadcast_shapes(result.shape, out.shape) for result, out in zip(results, outs)]
        for result, out in zip(results, outs):
            np.copyto(np.empty(0, out.dtype), np.empty(0, result.dtype), kwargs.get("casting", "same_kind"))
    for out, shape in zip(outs, shapes):
        if out.shape != shape:
            raise ValueError(f"The output of {function.__name__} has shape {out.shape}, but the result has {shape}.")
    return []


_SHORTCUTS: dict[object, np.ufunc] = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}


def power_call(dtype: DType | None, base: object, exponent: object) -> tuple[np.ufunc, list[object]]:
    """The ufunc and operands with which NumPy computes ``base ** exponent``, if `base` is an array of `dtype`."""
    shortcut = _SHORTCUTS.get((type(exponent), exponent)) if type(exponent) in (int, float) else None
    if shortcut and dtype is not None and (shortcut is np.square or dtype.kind in "fc"):
        return shortcut, [base]
    return np.power, [base, exponent]


MAP = Op(Kind.MAP, _elementwise, divide=by_pieces)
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
_SIGN = select(ZERO < A, ONE, select(A < ZERO, -ONE, ZERO))
_ufunc(np.sign, f=select(equal(A, A), _SIGN, A), iu=_SIGN)
_ufunc(np.signbit, f=exact("copysign", ONE, A) < ZERO)
_ufunc(np.conjugate, fiu=A)
_ufunc(np.left_shift, iu=A << B)
_ufunc(np.right_shift, iu=A >> B)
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


_RAISED = select(A < B, B, A)
_CLIP = select(C < _RAISED, C, _RAISED)


def _clip_keeps_zeros() -> bool:
    """Whether a zero that equals a scalar bound keeps its own sign. That depends on NumPy's version and build."""
    zeros = [np.array([0.0, -0.0] * 67, dtype) for dtype in "fd"]
    bounds = [pair for zero in (0.0, -0.0) for pair in ((zero, 1.0), (-1.0, zero))]
    return all(np.clip(each, *pair).tobytes() == each.tobytes() for each in zeros for pair in bounds)


CLIP_TO_SCALARS = select(equal(B, B), select(equal(C, C), _CLIP, C), B) if _clip_keeps_zeros() else None
"""The formula for floats. With arrays as bounds, NumPy picks other zeros."""


def _where_into(condition: Component, chosen: Component, other: Component, out: Array) -> None:
    out[...] = np.where(condition, chosen, other)


define(
    replace(MAP, formula={"fiubc": select(A, B, C)}, loop=lambda _, result: (_BOOL, result, result), into=_where_into),
    np.where,
)


def overlay(condition: Component, chosen: Component, other: Component, out: Component = None) -> Component:
    """``np.where`` with ``out``, so that a masked write is one op, and undoes no other thread's write.

    The condition is boolean, and the rest have one dtype.
    """
    if out is None:
        return np.where(condition, chosen, other)
    if np.may_share_memory(out, chosen) or np.may_share_memory(out, condition):
        _where_into(condition, chosen, other, out)
    else:  # With few elements chosen, this is several times quicker.
        out[...] = other
        np.copyto(out, chosen, where=condition)
    return out


define(replace(op_of(np.where), divide=None, into=overlay), overlay)
define(replace(MAP, formula={"fiubc": A}, loop=lambda operands, result: (result,)), Cast)
define(replace(MAP, formula={"iub": _CLIP}, into=np._core.umath.clip), np.clip)  # type: ignore[attr-defined]
define(MAP, "ufunc")
define(Op(infer=checked), "gufunc")
define(Op(infer=by_miniature), "ufunc.reduce", "ufunc.accumulate", "ufunc.outer", scalar_power)
