"""Derivatives of collectives. Each takes the fully summed upstream gradient, and returns each device's gradient."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from .._api.collectives import all_gather, all_reduce, collect, global_reduce
from .._collectives import arithmetic as kinds
from .._collectives.adjoints import ADJOINTS, Adjoint
from .._collectives.global_reduce import GlobalReduce
from .._ir.template import PerDevice
from .._tensor.views import sliced
from .reductions import PARTIALS, keep_dims, product_of_others
from .shaping import Tensor, only_where, reshaped, spread, widen, xp


def _product_of_peers(x: Tensor) -> Tensor:
    """On each device, the product of the other devices' components of `x`."""
    everyone = all_gather(x[None])
    is_own = xp.reshape(np.arange(len(x.device)) == x.device.device_ids, (-1,) + (1,) * x.ndim)
    return xp.prod(xp.where(is_own, 1, everyone), axis=0)


def _all_reduce(collective: kinds.AllReduce, g: Tensor, y: Tensor | None, x: Tensor) -> Tensor:
    if collective.op in ("sum", "mean"):
        return g if collective.op == "sum" else g / len(x.device)
    if collective.op == "prod":
        return g * _product_of_peers(x)
    hits = (x == y).astype(x.dtype)
    return g * hits / xp.maximum(all_reduce(hits), 1)


def _reduce_scatter(collective: kinds.ReduceScatter, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    whole = all_gather(y, collective.axis) if collective.op in ("min", "max") else None
    return _all_reduce(collective, all_gather(g, collective.axis), whole, x)


def _all_gather(collective: kinds.AllGather, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    ends = itertools.accumulate(((shape or (1,))[collective.axis] for shape in x.shapes), initial=0)
    parts = PerDevice(tuple(slice(*pair) for pair in itertools.pairwise(ends)))
    return reshaped(sliced(g, collective.axis % g.ndim, parts), x)


def _broadcast(collective: kinds.Broadcast, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    count = len(x.device)
    return only_where(PerDevice(tuple(index == collective.root % count for index in range(count))), g, x)


def _transposed(collective: kinds.Collective, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """The gradient of a collective that only moves data: its adjoint applied to `g`."""
    if not isinstance(collective, Adjoint):
        transpose: kinds.Collective = ADJOINTS[type(collective)](collective, x.shapes)
    elif isinstance(transpose := collective.forward, kinds.Halo):
        transpose = dataclasses.replace(transpose, constant_values=(0, 0))
    return collect(transpose, g)


def _global_reduce(collective: GlobalReduce, g: Tensor, y: Tensor, given: Tensor) -> Tensor:
    x = given if given.ndim else given[None]
    op, axes = collective.op, collective.axes(x.shape)
    if not collective.replicates(x.shapes):
        return PARTIALS[getattr(np, op)](g, y, x, axes)

    def overall(tensor: Tensor, op: str) -> Tensor:
        return global_reduce(tensor, op, axes, keepdims=True, shard_axis=collective.shard_axis)

    g, y = keep_dims(widen(g), x, axes), keep_dims(widen(y), x, axes)
    count = sum(map(collective.count, x.shapes)) or 1
    if op in ("sum", "mean"):
        grad = spread(g if op == "sum" else g / count, x)
    elif op == "prod":
        grad = g * _product_of_peers(xp.prod(x, axes, keepdims=True)) * product_of_others(x, axes)
    elif op in ("min", "max"):
        hits = (x == y).astype(y.dtype)
        grad = g * hits / xp.maximum(overall(hits, "sum"), 1)
    else:
        grad = (x - overall(x, "mean")) * (g * (2 / count) if op == "var" else g / (count * xp.where(y == 0, 1, y)))
    return reshaped(grad, given)


DERIVATIVES: dict[type, Callable[..., Tensor]] = {
    kinds.AllReduce: _all_reduce,
    kinds.ReduceScatter: _reduce_scatter,
    kinds.AllGather: _all_gather,
    kinds.Broadcast: _broadcast,
    GlobalReduce: _global_reduce,
    **dict.fromkeys([*ADJOINTS, *ADJOINTS.values()], _transposed),
}
