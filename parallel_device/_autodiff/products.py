"""Derivatives of products and of ``linalg``, and decompositions of functions that have no derivative of their own."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ir.template import per_device
from .._ir.types import Function
from .._ops.views import einsum_view
from .._tensor.views import take_view
from .moves import rearrangement
from .reductions import keep_dims, reduced_axes
from .shaping import Axis, Derivative, Tensor, Unsupported, by_position, spread, unbroadcast, xp


def _matmul(at: int, g: Tensor, y: Tensor, a: Tensor, b: Tensor, **options: object) -> Tensor:
    if "axes" in options:
        raise Unsupported("with axes=")
    is_row, is_column = a.ndim == 1, b.ndim == 1
    if is_column:
        b, g = b[:, None], g[..., None]
    if is_row:
        a, g = a[None], g[..., None, :]
    if at == 0:
        return (g @ b.mT)[..., 0, :] if is_row else g @ b.mT
    if b.ndim == 2 and a.ndim > 2 and all(a.shape[-1:] + g.shape[-1:]):  # One product, not one per batch and a sum.
        a, g = a.reshape(-1, a.shape[-1]), g.reshape(-1, g.shape[-1])
    return (a.mT @ g)[..., 0] if is_column else a.mT @ g


def _explicit(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The einsum labels of each operand and of the result, with any ellipsis spelled out."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    widths = [np.ndim(operand) - len(term.replace("...", "")) for term, operand in zip(terms, operands)]
    batch = spare[: max(widths)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in set(inputs) - {".", ","} if inputs.count(letter) == 1))
    terms = [term.replace("...", batch[len(batch) - width :]) for term, width in zip(terms, widths)]
    return terms, output.replace("...", batch)


def _einsum(at: int, g: Tensor, y: Tensor, subscripts: str, *operands: Tensor, **options: object) -> Any:
    terms, output = _explicit(subscripts, operands)
    others = list(operands)
    x, own = others.pop(at - 1), terms.pop(at - 1)
    distinct = "".join(dict.fromkeys(own))
    reached = "".join(letter for letter in distinct if letter in output + "".join(terms))
    grad = xp.einsum(f"{','.join([output, *terms])}->{reached}", g, *others, optimize=len(others) > 0)
    grad = grad[tuple(slice(None) if letter in reached else None for letter in distinct)]
    if distinct == own:
        return unbroadcast(grad, x)
    diagonal = einsum_view(x, f"{own}->{distinct}")
    return rearrangement(einsum_view)(0, spread(unbroadcast(grad, diagonal), diagonal), None, x, f"{own}->{distinct}")


def _norm(g: Tensor, y: Tensor, x: Tensor, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    is_matrix = (x.ndim if axis is None else np.size(axis)) == 2
    if is_matrix and ord not in (None, "fro"):
        raise Unsupported(f"of a matrix with ord={ord!r}")
    return _vector_norm(g, y, x, axis=axis, ord=2 if ord in (None, "fro") else ord)


def _vector_norm(g: Tensor, y: Tensor, x: Tensor, *, axis: Axis = None, ord: float = 2, **options: object) -> Tensor:
    g, y = keep_dims(g, x, axis), keep_dims(y, x, axis)
    if ord in (np.inf, -np.inf):
        hits = (xp.abs(x) == y).astype(x.dtype)
        return g * xp.sign(x) * hits / xp.sum(hits, axis, keepdims=True)
    if ord in (0, 1):
        return g * xp.sign(x) * ord
    ratio = x / xp.where(y == 0, 1, y)
    if ord < 1:  # Zero would be raised to a negative power.
        return g * xp.where(y == 0, 0, xp.sign(x) * xp.abs(xp.where(ratio == 0, 1, ratio)) ** (ord - 1))
    return g * (ratio if ord == 2 else xp.sign(x) * xp.abs(ratio) ** (ord - 1))


def _solve(at: int, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if is_vector := np.ndim(b) == 1:
        g, y = g[..., None], y[..., None]
    back = xp.linalg.solve(a.mT, g)
    if at == 0:
        return -back @ y.mT
    return back[..., 0] if is_vector else back


def _cholesky(g: Tensor, y: Tensor, a: Tensor, *, upper: bool = False) -> Tensor:
    """The gradient of ``cholesky``. NumPy reads one triangle of `a`, so all of the gradient goes there."""

    def halved(matrix: Tensor) -> Tensor:
        return 0.5 * (xp.tril(matrix) + xp.tril(matrix, -1))

    lower, g = (y.mT, g.mT) if upper else (y, g)
    inverse = xp.linalg.inv(lower)
    full = inverse.mT @ halved(lower.mT @ g) @ inverse
    grad = halved(full + full.mT)
    return grad.mT if upper else grad


def _log_determinant(g: Tensor, a: Tensor) -> Tensor:
    return g[..., None, None] * xp.linalg.inv(a).mT


DERIVATIVES: dict[object, Derivative] = {
    np.matmul: _matmul,
    np.linalg.matmul: _matmul,
    np.einsum: _einsum,
    np.linalg.norm: by_position(_norm),
    np.linalg.vector_norm: by_position(_vector_norm),
    np.linalg.matrix_norm: by_position(lambda g, y, x, keepdims=False, ord="fro": _norm(g, y, x, ord, (-2, -1))),
    np.linalg.solve: _solve,
    np.linalg.inv: by_position(lambda g, y, a: -y.mT @ g @ y.mT),
    np.linalg.cholesky: by_position(_cholesky),
    np.linalg.det: by_position(lambda g, y, a: _log_determinant(g * y, a)),
    np.linalg.slogdet: by_position(lambda g, y, a: _log_determinant(g[1], a)),
}


def _tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    first, second = (range(a.ndim - axes, a.ndim), range(axes)) if not np.iterable(axes) else axes
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for one, other in zip(normalize_axis_tuple(first, a.ndim), normalize_axis_tuple(second, b.ndim)):
        right[other] = left[one]
    return xp.einsum(a, left, b, right, [label for label in left + right if (left + right).count(label) == 1])


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if not (np.ndim(a) and np.ndim(b)):
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


def _outer(ufunc: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    return ufunc(a[(..., *[None] * np.ndim(b))] if np.ndim(a) else a, b)


def _clip(a: Tensor, a_min: object = None, a_max: object = None, *, min: object = None, max: object = None) -> Tensor:
    lower, upper = min if a_min is None else a_min, max if a_max is None else a_max
    a = a if lower is None else xp.maximum(a, lower)
    return xp.positive(a) if upper is None else xp.minimum(a, upper)


def _diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    a = xp.moveaxis(a, axis, -1)
    for _ in range(n):
        a = a[..., 1:] - a[..., :-1]
    return xp.moveaxis(a, -1, axis)


def _average(a: Tensor, axis: Axis = None, weights: Tensor | None = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return xp.mean(a, axis, keepdims=keepdims)
    weights = xp.asarray(weights, like=a)
    if weights.shapes != a.shapes:  # NumPy then takes its axes to be those of `axis`, in that order.
        axes = reduced_axes(a.shape, axis)
        last = tuple(range(-len(axes), 0))
        places = per_device([last if own == other else axes for own, other in zip(weights.shapes, a.shapes)])
        weights = take_view(xp.array(weights, ndmin=a.ndim, like=a), np.moveaxis, last, places)
    weights = xp.ones_like(a) * weights
    return xp.sum(a * weights, axis, keepdims=keepdims) / xp.sum(weights, axis, keepdims=keepdims)


def _without_nan(reduction: Function) -> Callable[..., Tensor]:
    return lambda a, axis=None, *, keepdims=False: reduction(a, axis, keepdims=keepdims, where=~xp.isnan(a))


DECOMPOSED: dict[object, Callable[..., Tensor]] = {
    np.dot: _dot,
    **dict.fromkeys([np.tensordot, np.linalg.tensordot], _tensordot),
    np.inner: lambda a, b: _tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else a * b,
    np.vdot: lambda a, b: xp.sum(xp.ravel(a) * xp.ravel(b)),
    **dict.fromkeys([np.outer, np.linalg.outer], lambda a, b: xp.ravel(a)[:, None] * xp.ravel(b)),
    **dict.fromkeys(
        [np.vecdot, np.linalg.vecdot],
        lambda a, b, axis=-1: xp.sum(xp.moveaxis(a, axis, -1) * xp.moveaxis(b, axis, -1), -1),
    ),
    np.matvec: lambda a, b: (a @ b[..., None])[..., 0],
    np.vecmat: lambda a, b: (a[..., None, :] @ b)[..., 0, :],
    **{ufunc.outer: functools.partial(_outer, ufunc) for ufunc in (np.add, np.subtract, np.multiply)},
    np.trace: lambda a, offset=0, axis1=0, axis2=1: xp.sum(xp.diagonal(a, offset, axis1, axis2), -1),
    np.linalg.trace: lambda x, offset=0: xp.sum(xp.diagonal(x, offset, -2, -1), -1),
    np.clip: _clip,
    np.diff: _diff,
    np.average: _average,
    np.ptp: lambda a, axis=None, *, keepdims=False: (
        xp.max(a, axis, keepdims=keepdims) - xp.min(a, axis, keepdims=keepdims)
    ),
    np.nansum: _without_nan(np.sum),
    np.nanmean: _without_nan(np.mean),
}
"""Decompositions into functions that have derivatives. The engine differentiates these in place of the keys."""
