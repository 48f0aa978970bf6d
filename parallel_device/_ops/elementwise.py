"""Records of the elementwise ops: ufuncs and their methods, casts, ``where`` and ``clip``."""

from dataclasses import replace

import numpy as np

from .._ir.metadata import ArrayMeta, dense_meta
from .._ir.types import Args, Array, Component, DType, Function, Kwargs
from .abstract_eval import call_on, infer_on_dummies, infer_or_raise, metas_in
from .callables import Cast, scalar_power
from .dummy_arrays import empty_dummy
from .formulas import INFINITY, ONE, ZERO, A, B, C, Formula, equal, exact, select
from .record import Kind, Op, define, op_of


def _infer_elementwise(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    operands = [arg for arg in args if type(arg) is ArrayMeta]
    if kwargs or not isinstance(function, np.ufunc) or not all(meta.is_row_major for meta in operands):
        return infer_or_raise(function, args, kwargs)
    try:
        shape = np.broadcast_shapes(*(meta.shape for meta in operands))
    except ValueError:
        return infer_or_raise(function, args, kwargs)
    results = call_on(empty_dummy, function, args, kwargs)
    return [dense_meta(shape, result.dtype) for result in (results if function.nout > 1 else [results])]


def written_by_ufunc(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta]:
    """The shape rule for a ufunc with ``out``: it raises what NumPy would, and returns no new results."""
    assert isinstance(function, np.ufunc)
    outs = kwargs["out"] if type(kwargs["out"]) is tuple else (kwargs["out"],)
    if function.signature is None:
        call_on(empty_dummy, function, args, kwargs)
        shapes = [np.broadcast_shapes(*(meta.shape for meta in metas_in(args, kwargs)))] * len(outs)
    else:
        results = infer_or_raise(function, args, {name: value for name, value in kwargs.items() if name != "out"}) or []
        shapes = [np.broadcast_shapes(result.shape, out.shape) for result, out in zip(results, outs)]
        for result, out in zip(results, outs):
            np.copyto(np.empty(0, out.dtype), np.empty(0, result.dtype), kwargs.get("casting", "same_kind"))
    for out, shape in zip(outs, shapes):
        if out.shape != shape:
            raise ValueError(f"The output of {function.__name__} has shape {out.shape}, but the result has {shape}.")
    return []


_POWER_UFUNCS: dict[object, np.ufunc] = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}


def power_call(dtype: DType | None, base: object, exponent: object) -> tuple[np.ufunc, list[object]]:
    """The ufunc and operands with which NumPy computes ``base ** exponent``, if `base` is an array of `dtype`."""
    ufunc = _POWER_UFUNCS.get((type(exponent), exponent)) if type(exponent) in (int, float) else None
    if ufunc and dtype is not None and (ufunc is np.square or dtype.kind in "fc"):
        return ufunc, [base]
    return np.power, [base, exponent]


ELEMENTWISE = Op(Kind.ELEMENTWISE, _infer_elementwise)
"""The record of a ufunc that has none of its own. Kernels call NumPy's loop for it."""

_BOOL = np.dtype(bool)
_SIGNED_ZEROS = [np.array([0.0, -0.0] * 67, dtype) for dtype in "fd"]


def _ufunc(ufunc: np.ufunc, **formula: Formula) -> None:
    define(replace(ELEMENTWISE, formula=formula), ufunc)


def _define_extremum(ufunc: np.ufunc, wins: Formula) -> None:
    """Define a minimum or maximum. Floats get a formula only if NumPy, on this CPU, picks the same signed zero."""
    if all((np.signbit(ufunc(each, -each)) == np.signbit(-each)).all() for each in _SIGNED_ZEROS):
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
_define_extremum(np.maximum, B < A)
_define_extremum(np.minimum, A < B)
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
for _logical, _formula in {
    np.logical_and: A & B,
    np.logical_or: A | B,
    np.logical_xor: A ^ B,
    np.logical_not: ~A,
}.items():
    define(
        replace(ELEMENTWISE, formula={"b": _formula}, loop=lambda operands, result: (_BOOL,) * len(operands)), _logical
    )


_RAISED = select(A < B, B, A)
_CLIP = select(C < _RAISED, C, _RAISED)


def _clip_keeps_zeros() -> bool:
    """Whether a zero that equals a scalar bound keeps its own sign. That depends on NumPy's version and build."""
    bounds = [pair for zero in (0.0, -0.0) for pair in ((zero, 1.0), (-1.0, zero))]
    return all(np.clip(each, *pair).tobytes() == each.tobytes() for each in _SIGNED_ZEROS for pair in bounds)


CLIP_TO_SCALARS = select(equal(B, B), select(equal(C, C), _CLIP, C), B) if _clip_keeps_zeros() else None
"""The formula for clipping floats to scalar bounds, or `None`. With array bounds, NumPy picks other signed zeros."""


def _where_into(condition: Component, chosen: Component, other: Component, out: Array) -> None:
    out[...] = np.where(condition, chosen, other)


define(
    replace(
        ELEMENTWISE,
        formula={"fiubc": select(A, B, C)},
        loop=lambda _, result: (_BOOL, result, result),
        into=_where_into,
    ),
    np.where,
)


def overlay(condition: Component, chosen: Component, other: Component, out: Component = None) -> Component:
    """``np.where`` with ``out``, so that a masked write is one op, and undoes no other thread's write.

    The condition must be boolean, and the other arrays must have one dtype.
    """
    if out is None:
        return np.where(condition, chosen, other)
    if np.may_share_memory(out, chosen) or np.may_share_memory(out, condition):
        _where_into(condition, chosen, other, out)
    else:  # With few elements chosen, this is several times quicker.
        out[...] = other
        np.copyto(out, chosen, where=condition)
    return out


define(replace(op_of(np.where), into=overlay), overlay)
define(replace(ELEMENTWISE, formula={"fiubc": A}, loop=lambda operands, result: (result,)), Cast)
define(replace(ELEMENTWISE, formula={"iub": _CLIP}, into=np._core.umath.clip), np.clip)  # type: ignore[attr-defined]
define(ELEMENTWISE, "ufunc")
define(Op(infer=infer_or_raise), "gufunc")
define(Op(infer=infer_on_dummies), "ufunc.reduce", "ufunc.accumulate", "ufunc.outer", scalar_power)
