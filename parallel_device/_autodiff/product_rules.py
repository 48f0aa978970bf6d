"""Gradients of products and of ``linalg``, and of functions that are easier restated than differentiated."""

import string
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ops.views import einsum_view
from .rules import Rule, Unsupported, by_position, rearrangement, with_axes
from .shaping import spread, summed_to


def _matmul(at: int, g: Any, y: Any, a: Any, b: Any, **options: Any) -> Any:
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


def _explicit(subscripts: str, operands: Any) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with no ellipsis."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    widths = [np.ndim(operand) - len(term.replace("...", "")) for term, operand in zip(terms, operands)]
    batch = spare[: max(widths)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in set(inputs) - {".", ","} if inputs.count(letter) == 1))
    terms = [term.replace("...", batch[len(batch) - width :]) for term, width in zip(terms, widths)]
    return terms, output.replace("...", batch)


def _einsum(at: int, g: Any, y: Any, subscripts: str, *operands: Any, **options: Any) -> Any:
    terms, output = _explicit(subscripts, operands)
    others = list(operands)
    x, own = others.pop(at - 1), terms.pop(at - 1)
    distinct = "".join(dict.fromkeys(own))
    reached = "".join(letter for letter in distinct if letter in output + "".join(terms))
    grad = np.einsum(f"{','.join([output, *terms])}->{reached}", g, *others, optimize=len(others) > 0)
    grad = grad[tuple(slice(None) if letter in reached else None for letter in distinct)]
    if distinct == own:
        return summed_to(grad, x)
    diagonal = einsum_view(x, f"{own}->{distinct}")
    return rearrangement(einsum_view)(0, spread(summed_to(grad, diagonal), diagonal), None, x, f"{own}->{distinct}")


def _norm(g: Any, y: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_matrix = (x.ndim if axis is None else np.size(axis)) == 2
    if is_matrix and ord not in (None, "fro"):
        raise Unsupported(f"of a matrix with ord={ord!r}")
    return _vector_norm(g, y, x, axis=axis, ord=2 if ord in (None, "fro") else ord)


def _vector_norm(g: Any, y: Any, x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    g, y = with_axes(g, x, axis), with_axes(y, x, axis)
    if ord in (np.inf, -np.inf):
        hits = (np.abs(x) == y).astype(x.dtype)
        return g * np.sign(x) * hits / np.sum(hits, axis, keepdims=True)
    if ord in (0, 1):
        return g * np.sign(x) * ord
    ratio = x / np.where(y == 0, 1, y)
    return g * (ratio if ord == 2 else np.sign(x) * np.abs(ratio) ** (ord - 1))


def _solve(at: int, g: Any, y: Any, a: Any, b: Any) -> Any:
    if is_vector := np.ndim(b) == 1:
        g, y = g[..., None], y[..., None]
    back = np.linalg.solve(a.mT, g)
    if at == 0:
        return -back @ y.mT
    return back[..., 0] if is_vector else back


def _cholesky(g: Any, y: Any, a: Any, *, upper: bool = False) -> Any:
    """NumPy reads one triangle, so all of the gradient goes there."""

    def halved(matrix: Any) -> Any:
        return 0.5 * (np.tril(matrix) + np.tril(matrix, -1))

    lower, g = (y.mT, g.mT) if upper else (y, g)
    inverse = np.linalg.inv(lower)
    full = inverse.mT @ halved(lower.mT @ g) @ inverse
    grad = halved(full + full.mT)
    return grad.mT if upper else grad


def _log_determinant(g: Any, a: Any) -> Any:
    return g[..., None, None] * np.linalg.inv(a).mT


PRODUCT_RULES: dict[Any, Rule] = {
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


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    first, second = (range(a.ndim - axes, a.ndim), range(axes)) if not np.iterable(axes) else axes
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for one, other in zip(normalize_axis_tuple(first, a.ndim), normalize_axis_tuple(second, b.ndim)):
        right[other] = left[one]
    return np.einsum(a, left, b, right, [label for label in left + right if (left + right).count(label) == 1])


def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b)):
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


def _outer_of(ufunc: np.ufunc) -> Any:
    return lambda a, b: ufunc(a[(..., *[None] * np.ndim(b))] if np.ndim(a) else a, b)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    lower, upper = min if a_min is None else a_min, max if a_max is None else a_max
    a = a if lower is None else np.maximum(a, lower)
    return np.positive(a) if upper is None else np.minimum(a, upper)


def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    a = np.moveaxis(a, axis, -1)
    for _ in range(n):
        a = a[..., 1:] - a[..., :-1]
    return np.moveaxis(a, -1, axis)


def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    if np.ndim(weights) != a.ndim:
        axes = normalize_axis_tuple(axis, a.ndim)
        weights = np.moveaxis(np.array(weights, ndmin=a.ndim, like=a), tuple(range(-len(axes), 0)), axes)
    weights = np.ones_like(a) * weights
    return np.sum(a * weights, axis, keepdims=keepdims) / np.sum(weights, axis, keepdims=keepdims)


def _without_nan(reduction: Any) -> Any:
    return lambda a, axis=None, *, keepdims=False: reduction(a, axis, keepdims=keepdims, where=~np.isnan(a))


RESTATED: dict[Any, Callable[..., Any]] = {
    np.dot: _dot,
    **dict.fromkeys([np.tensordot, np.linalg.tensordot], _tensordot),
    np.inner: lambda a, b: _tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else a * b,
    np.vdot: lambda a, b: np.sum(np.ravel(a) * np.ravel(b)),
    **dict.fromkeys([np.outer, np.linalg.outer], lambda a, b: np.ravel(a)[:, None] * np.ravel(b)),
    **dict.fromkeys(
        [np.vecdot, np.linalg.vecdot],
        lambda a, b, axis=-1: np.sum(np.moveaxis(a, axis, -1) * np.moveaxis(b, axis, -1), -1),
    ),
    np.matvec: lambda a, b: (a @ b[..., None])[..., 0],
    np.vecmat: lambda a, b: (a[..., None, :] @ b)[..., 0, :],
    **{ufunc.outer: _outer_of(ufunc) for ufunc in (np.add, np.subtract, np.multiply)},
    np.trace: lambda a, offset=0, axis1=0, axis2=1: np.sum(np.diagonal(a, offset, axis1, axis2), -1),
    np.linalg.trace: lambda x, offset=0: np.sum(np.diagonal(x, offset, -2, -1), -1),
    np.clip: _clip,
    np.diff: _diff,
    np.average: _average,
    np.ptp: lambda a, axis=None, *, keepdims=False: (
        np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)
    ),
    np.nansum: _without_nan(np.sum),
    np.nanmean: _without_nan(np.mean),
}
"""Functions in terms of others that have rules. The engine differentiates these in their place."""
