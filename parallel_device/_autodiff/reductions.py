"""Derivatives of reductions and scans."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ir.template import PerDevice
from .._ir.types import Shape
from .shaping import Axis, Derivative, Tensor, Unsupported, by_position, each_device, reshaped, spread, widen, xp


def reduced_axes(shape: Shape, axis: Axis) -> tuple[int, ...]:
    return tuple(range(len(shape))) if axis is None else normalize_axis_tuple(axis, len(shape))


def keep_dims(y: Tensor, x: Tensor, axis: Axis) -> Tensor:
    """`y`, a reduction of `x` or its gradient, reshaped as ``keepdims=True`` would leave it."""

    def kept(shape: Shape, axis: Axis) -> Shape:
        axes = reduced_axes(shape, axis)
        return tuple(1 if position in axes else length for position, length in enumerate(shape))

    return xp.reshape(y, each_device(kept, x, axis)) if any(y.shapes) else y


def _count(x: Tensor, axis: Axis, where: object = True) -> Tensor | int:
    """The number of entries of `x` that go into each entry of the result."""
    if where is not True:
        return xp.sum(widen(xp.ones_like(x)), axis, keepdims=True, where=where)
    counts = each_device(lambda shape, axis: math.prod(shape[each] for each in reduced_axes(shape, axis)), x, axis)
    if type(counts) is not PerDevice:
        return cast(int, counts) or 1
    return cast(Tensor, x.device.pack(np.maximum(counts.values, 1).astype(np.result_type(x.dtype, np.float32))))


def _masked(g: Tensor, where: object) -> Tensor:
    return g if where is True else xp.where(where, g, 0)


def _sum(g: Tensor, y: Tensor, x: Tensor, axis: Axis = None, *, where: object = True, **options: object) -> Tensor:
    return _masked(spread(keep_dims(g, x, axis), x), where)


def _mean(g: Tensor, y: Tensor, x: Tensor, axis: Axis = None, *, where: object = True, **options: object) -> Tensor:
    return _masked(spread(keep_dims(widen(g), x, axis) / _count(x, axis, where), x), where)


def _extremum(g: Tensor, y: Tensor, x: Tensor, axis: Axis = None, *, where: object = True, **options: object) -> Tensor:
    hits = _masked(widen((x == keep_dims(y, x, axis)).astype(x.dtype)), where)
    return hits * (keep_dims(g, x, axis) / xp.maximum(xp.sum(hits, axis, keepdims=True), 1))


def product_of_others(x: Tensor, axis: Axis) -> Tensor:
    """For each entry, the product of the rest along `axis`, with no division: entries may be zero."""
    axes = reduced_axes(x.shape, axis)
    kept = x.ndim - len(axes)
    last = tuple(range(kept, x.ndim))
    moved = xp.moveaxis(x, axes, last)
    rows = xp.reshape(moved, each_device(lambda shape: (*shape[:kept], math.prod(shape[kept:])), moved))
    one = xp.ones_like(rows[..., :1])
    before = xp.cumprod(xp.concatenate([one, rows], -1), -1)[..., :-1]
    after = xp.cumprod(xp.concatenate([one, rows[..., ::-1]], -1), -1)[..., -2::-1]
    return xp.moveaxis(reshaped(before * after, moved), last, axes)


def _prod(g: Tensor, y: Tensor, x: Tensor, axis: Axis = None, *, where: object = True, **options: object) -> Tensor:
    others = product_of_others(x if where is True else xp.where(where, x, 1), axis)
    return _masked(keep_dims(g, x, axis) * options.get("initial", 1) * others, where)


def _var(g: Tensor, y: Tensor, x: Tensor, axis: Axis = None, *, where: object = True, **options: Any) -> Tensor:
    if "mean" in options:
        raise Unsupported("with mean=")
    centre = xp.mean(x, axis, keepdims=True, **({} if where is True else {"where": where}))
    ddof = options.get("correction", options.get("ddof", 0))
    scale = 2 * keep_dims(widen(g), x, axis) / (_count(x, axis, where) - ddof)
    return _masked(scale * (x - centre), where)


def _reduce_method(partial: Callable[..., Tensor]) -> Derivative:
    return by_position(lambda g, y, x, axis=0, **options: partial(g, y, x, axis, **options))


def _cumsum(g: Tensor, y: Tensor, x: Tensor, axis: int | None = None, *rest: object, **options: object) -> Tensor:
    return reshaped(xp.flip(xp.cumsum(xp.flip(g, axis or 0), axis or 0), axis or 0), x)


def _cumprod(g: Tensor, y: Tensor, x: Tensor, axis: int | None = None, *rest: object, **options: object) -> Tensor:
    """Entry `i` gets the product before it times ``s[i] = g[i] + x[i+1] * s[i+1]``, from a parallel scan."""
    rows, total, products = (xp.moveaxis(each, axis or 0, -1) for each in (reshaped(x, y), g, y))

    def shifted(array: Tensor, by: int) -> Tensor:
        return xp.concatenate([array[..., by:], xp.zeros_like(array[..., :by])], -1)

    factor, reach = shifted(rows, 1), 1
    while reach < max(shape[-1] for shape in rows.shapes):
        total, factor, reach = total + factor * shifted(total, reach), factor * shifted(factor, reach), 2 * reach
    before = xp.concatenate([xp.ones_like(products[..., :1]), products[..., :-1]], -1)
    return reshaped(xp.moveaxis(before * total, -1, axis or 0), x)


PARTIALS: dict[object, Callable[..., Tensor]] = {
    **{np.sum: _sum, np.mean: _mean, np.prod: _prod, np.var: _var},
    np.std: lambda g, y, *args, **options: _var(g / (2 * xp.where(y == 0, 1, y)), y, *args, **options),
    **dict.fromkeys([np.min, np.max, np.amin, np.amax, np.nanmin, np.nanmax], _extremum),
}

DERIVATIVES: dict[object, Derivative] = {
    **{function: by_position(partial) for function, partial in PARTIALS.items()},
    np.add.reduce: _reduce_method(_sum),
    np.multiply.reduce: _reduce_method(_prod),
    **dict.fromkeys([np.minimum.reduce, np.maximum.reduce], _reduce_method(_extremum)),
    np.cumsum: by_position(_cumsum),
    np.add.accumulate: _reduce_method(_cumsum),
    np.cumprod: by_position(_cumprod),
    np.multiply.accumulate: _reduce_method(_cumprod),
}
