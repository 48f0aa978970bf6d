"""Gradient rules. They are written in NumPy calls, so they dispatch, fuse and nest like a user's code.

A rule is ``rule(at, upstream, result, *args, **kwargs)``, and gives the gradient for the argument at
position `at`, or `None` if the result does not depend on it. The engine undoes broadcasting and casts.
For an array in a list, `at` is the position and its number there.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .._ops.call import Cast, Method, identity, name_of, pick, scalar_power, set_flat
from .._ops.views import contiguous, einsum_view
from .._program.program import View
from .._program.template import PerDevice, leaves_of, per_device, substitute
from .._tensor.handle import Handle
from .._tensor.reference import _write_through
from .._tensor.views import derive, sliced, take_view
from . import shaping
from .elementwise_rules import ELEMENTWISE, Partial
from .shaping import each_device, numbered, reshaped, spread, traced_back, widened

Rule = Callable[..., Any]


class Unsupported(Exception):
    """A rule does not cover these arguments. Its text completes "no gradient for the op ..."."""


def by_position(*partials: Partial) -> Rule:
    """A rule from one function per argument."""

    def rule(at: Any, *args: Any, **kwargs: Any) -> Any:
        if type(at) is not int or at >= len(partials) or (partial := partials[at]) is None:
            raise Unsupported("with respect to that argument")
        return partial(*args, **kwargs)

    return rule


def _ufunc(partials: tuple[Partial, ...]) -> Rule:
    plain = by_position(*partials)

    def rule(at: Any, g: Any, result: Any, *args: Any, where: Any = True, **options: Any) -> Any:
        if where is True:
            return plain(at, g, result, *args)
        with np.errstate(all="ignore"):  # The entries that were masked out may be outside the domain.
            return np.where(where, plain(at, g, result, *args), 0)

    return rule


def _reduced_axes(shape: tuple[int, ...], axis: Any) -> tuple[int, ...]:
    return tuple(range(len(shape))) if axis is None else normalize_axis_tuple(axis, len(shape))


def with_axes(y: Any, x: Any, axis: Any) -> Any:
    """A reduction's result, or its gradient, as it would be with ``keepdims``."""

    def kept(shape: tuple[int, ...], axis: Any) -> tuple[int, ...]:
        axes = _reduced_axes(shape, axis)
        return tuple(1 if position in axes else length for position, length in enumerate(shape))

    return np.reshape(y, each_device(kept, x, axis)) if any(y.shapes) else y


def _count(x: Any, axis: Any, where: Any = True) -> Any:
    """How many entries go into each result."""
    if where is not True:
        return np.sum(widened(np.ones_like(x)), axis, keepdims=True, where=where)
    counts = each_device(lambda shape, axis: math.prod(shape[each] for each in _reduced_axes(shape, axis)), x, axis)
    if type(counts) is not PerDevice:
        return counts or 1
    return x.device.pack(np.maximum(counts.values, 1).astype(np.result_type(x.dtype, np.float32)))


def _masked(g: Any, where: Any) -> Any:
    return g if where is True else np.where(where, g, 0)


def _sum(g: Any, y: Any, x: Any, axis: Any = None, *, where: Any = True, **options: Any) -> Any:
    return _masked(spread(with_axes(g, x, axis), x), where)


def _mean(g: Any, y: Any, x: Any, axis: Any = None, *, where: Any = True, **options: Any) -> Any:
    return _masked(spread(with_axes(widened(g), x, axis) / _count(x, axis, where), x), where)


def _extremum(g: Any, y: Any, x: Any, axis: Any = None, *, where: Any = True, **options: Any) -> Any:
    hits = _masked(widened((x == with_axes(y, x, axis)).astype(x.dtype)), where)
    return hits * (with_axes(g, x, axis) / np.maximum(np.sum(hits, axis, keepdims=True), 1))


def product_of_others(x: Any, axis: Any) -> Any:
    """For each entry, the product of the rest along `axis`, with no division: entries may be zero."""
    axes = _reduced_axes(x.shape, axis)
    kept = x.ndim - len(axes)
    last = tuple(range(kept, x.ndim))
    moved = np.moveaxis(x, axes, last)
    rows = np.reshape(moved, each_device(lambda shape: (*shape[:kept], math.prod(shape[kept:])), moved))
    one = np.ones_like(rows[..., :1])
    before = np.cumprod(np.concatenate([one, rows], -1), -1)[..., :-1]
    after = np.cumprod(np.concatenate([one, rows[..., ::-1]], -1), -1)[..., -2::-1]
    return np.moveaxis(reshaped(before * after, moved), last, axes)


def _prod(g: Any, y: Any, x: Any, axis: Any = None, *, where: Any = True, initial: Any = 1, **options: Any) -> Any:
    others = product_of_others(x if where is True else np.where(where, x, 1), axis)
    return _masked(with_axes(g, x, axis) * initial * others, where)


def _var(g: Any, y: Any, x: Any, axis: Any = None, *, ddof: Any = 0, where: Any = True, **options: Any) -> Any:
    if "mean" in options:
        raise Unsupported("with mean=")
    centre = np.mean(x, axis, keepdims=True, **({} if where is True else {"where": where}))
    scale = 2 * with_axes(widened(g), x, axis) / (_count(x, axis, where) - options.get("correction", ddof))
    return _masked(scale * (x - centre), where)


def _std(g: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
    return _var(g / (2 * np.where(y == 0, 1, y)), y, *args, **kwargs)


def _reduce_method(partial: Any) -> Rule:
    return by_position(lambda g, y, x, axis=0, **options: partial(g, y, x, axis, **options))


def _cumsum(g: Any, y: Any, x: Any, axis: Any = None, *rest: Any, **options: Any) -> Any:
    return reshaped(np.flip(np.cumsum(np.flip(g, axis or 0), axis or 0), axis or 0), x)


def _cumprod(g: Any, y: Any, x: Any, axis: Any = None, *rest: Any, **options: Any) -> Any:
    """Entry `i` gets the product before it times ``s[i] = g[i] + x[i+1] * s[i+1]``, found by doubling."""
    rows, total, products = (np.moveaxis(each, axis or 0, -1) for each in (reshaped(x, y), g, y))

    def shifted(array: Any, by: int) -> Any:
        return np.concatenate([array[..., by:], np.zeros_like(array[..., :by])], -1)

    factor, reach = shifted(rows, 1), 1
    while reach < max(shape[-1] for shape in rows.shapes):
        total, factor, reach = total + factor * shifted(total, reach), factor * shifted(factor, reach), 2 * reach
    before = np.concatenate([np.ones_like(products[..., :1]), products[..., :-1]], -1)
    return reshaped(np.moveaxis(before * total, -1, axis or 0), x)


def _getitem(g: Any, y: Any, x: Any, key: Any) -> Any:
    return shaping.scatter(g, x.shapes, key, accumulate=any(isinstance(entry, Handle) for entry in key))


def _order(*args: Any, order: str | None = None, **options: Any) -> str:
    """The order of a reshape. A and K depend on the layout, which a gradient does not share."""
    order = next((arg for arg in args if isinstance(arg, str)), order or "C").upper()
    if order not in ("C", "F"):
        raise Unsupported(f"with order={order!r}")
    return order


def _reshape(g: Any, y: Any, x: Any, *args: Any, **options: Any) -> Any:
    return reshaped(g, x, _order(*args, **options))


def _transpose(g: Any, y: Any, x: Any, axes: Any = None) -> Any:
    return np.transpose(g, None if axes is None else np.argsort(normalize_axis_tuple(axes, x.ndim)).tolist())


def _same(g: Any, *args: Any, **kwargs: Any) -> Any:
    return g


def _constant(*args: Any, **kwargs: Any) -> Any:
    return None


def _tagged(template: Any, chosen: int | None) -> Any:
    """Integer stand-ins for the arrays in an argument: `numbered` for the chosen one, and zeros for the rest."""
    count = -1

    def tag(leaf: Any) -> Any:
        nonlocal count
        count += 1
        if not isinstance(leaf, Handle):
            return 0
        return numbered(leaf) if count == chosen else np.zeros_like(leaf, np.intp)

    return substitute(template, tag)


def rearrangement(function: Any, data: tuple[int, ...] = (0,), *, writes: bool = False) -> Rule:
    """The rule of a function that only moves the entries of the arguments at `data`: follow where they go."""

    def rule(at: Any, g: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
        position, number = (at, 0) if type(at) is int else at
        if position not in data:
            raise Unsupported("with respect to that argument")
        tagged = [
            _tagged(arg, number if place == position else None) if place in data else arg
            for place, arg in enumerate(args)
        ]
        options = {name: value for name, value in kwargs.items() if name not in ("dtype", "casting", "constant_values")}
        origins = function(*tagged, **options)
        return traced_back(g, tagged[0] if writes else origins, leaves_of(args[position])[number])

    return rule


def _pad(at: Any, g: Any, y: Any, x: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric") or options.get("reflect_type") == "odd":
        raise Unsupported(f"in mode {mode!r}")
    return rearrangement(np.pad)(at, g, y, x, pad_width, mode, **options)


def _sort(g: Any, y: Any, x: Any, axis: Any = -1, *args: Any, **options: Any) -> Any:
    places = np.argsort(np.argsort(x, axis, kind="stable"), -1 if axis is None else axis)
    return reshaped(np.take_along_axis(g, places, -1 if axis is None else axis), x)


def _concatenate(at: Any, g: Any, y: Any, arrays: Any, axis: Any = 0, **options: Any) -> Any:
    if axis is None or type(at) is int or not all(isinstance(array, Handle) for array in arrays):
        return rearrangement(np.concatenate)(at, g, y, arrays, axis)
    axis, parts = normalize_axis_index(axis, g.ndim), []
    for shapes in zip(*(array.shapes for array in arrays[: at[1] + 1])):
        end = sum(shape[axis] for shape in shapes)
        parts.append(slice(end - shapes[-1][axis], end))
    return sliced(g, axis, per_device(parts))


def _stack(at: Any, g: Any, y: Any, arrays: Any, axis: Any = 0, **options: Any) -> Any:
    if type(at) is int or not all(isinstance(array, Handle) for array in arrays):
        return rearrangement(np.stack)(at, g, y, arrays, axis)
    return sliced(g, normalize_axis_index(axis, g.ndim), at[1])


def _pick(at: Any, g: Any, y: Any, positions: PerDevice, candidates: Any) -> Any:
    flags = PerDevice(tuple(position == at[1] for position in positions.values))
    return shaping.only_where(flags, g, candidates[at[1]])


def _written_through(at: Any, g: Any, y: Any, flags: PerDevice, indices: Any, view: Any, base: Any, own: Any) -> Any:
    """A write that reaches `base` only on the devices where `own` is a view of it."""
    if at == 4:
        return shaping.only_where(flags, seen_through(g, [view]), own)
    rest = np.pad(np.ravel(g), (1, 0))
    rest[shaping.only_where(flags, seen_through(numbered(g), [view]), own)] = 0
    return reshaped(rest[1:], g)


def seen_through(tensor: Any, path: Sequence[Any]) -> Any:
    """The entries of `tensor` that these views select from an array of its shape, whatever the two layouts."""
    for view in path:
        # Windows overlap, so which of several writes to one entry survives cannot be told.
        if view.function not in RULES or view.function is np.lib.stride_tricks.sliding_window_view:
            raise Unsupported(f"made by {name_of(view.function)}")
        if view.function in _RESHAPES:
            _order(*view.args, **view.kwargs)
        options = {name: value for name, value in view.kwargs.items() if name != "copy"}
        tensor = derive(tensor, View(view.function, view.args, options, view.varies))
    return tensor


def _indexed(g: Any, key: Any) -> Any:
    has_arrays = any(isinstance(leaf, Handle) for leaf in leaves_of(key))
    return g[key] if has_arrays else take_view(g, operator.getitem, key)


_MOVES = (
    *(np.take, np.take_along_axis, np.tile, np.repeat, np.resize, np.delete, np.tril, np.triu, np.diag, np.diagflat),
    *(np.diagonal, np.linalg.diagonal, np.rot90, np.rollaxis, np.roll, np.fft.fftshift, np.fft.ifftshift),
    *(
        np.hstack,
        np.vstack,
        np.dstack,
        np.column_stack,
        np.block,
        np.lib.stride_tricks.sliding_window_view,
        einsum_view,
    ),
)
_RESHAPES = (
    np.reshape,
    np.ravel,
    Method("flatten"),
    np.squeeze,
    np.expand_dims,
    np.atleast_1d,
    np.atleast_2d,
    np.atleast_3d,
)
_COPIES = (identity, np.copy, Method("copy"), Method("astype"), Cast, np.broadcast_to, np.real, contiguous)
REDUCTIONS: dict[Any, Any] = {
    **{np.sum: _sum, np.mean: _mean, np.prod: _prod, np.var: _var, np.std: _std},
    **dict.fromkeys([np.min, np.max, np.amin, np.amax, np.nanmin, np.nanmax], _extremum),
}

RULES: dict[Any, Rule] = {
    **{function: _ufunc(partials) for function, partials in ELEMENTWISE.items()},
    **dict.fromkeys([scalar_power, operator.pow], _ufunc(ELEMENTWISE[np.power])),
    **{function: by_position(partial) for function, partial in REDUCTIONS.items()},
    np.add.reduce: _reduce_method(_sum),
    np.multiply.reduce: _reduce_method(_prod),
    **dict.fromkeys([np.minimum.reduce, np.maximum.reduce], _reduce_method(_extremum)),
    np.cumsum: by_position(_cumsum),
    np.add.accumulate: _reduce_method(_cumsum),
    np.cumprod: by_position(_cumprod),
    np.multiply.accumulate: _reduce_method(_cumprod),
    **dict.fromkeys(_COPIES, by_position(_same)),
    **dict.fromkeys(_RESHAPES, by_position(_reshape)),
    **{function: rearrangement(function) for function in _MOVES},
    **dict.fromkeys([np.zeros_like, np.ones_like, np.imag], _constant),
    **dict.fromkeys([np.round, np.around, np.fix], by_position(lambda g, *args, **kwargs: np.zeros_like(g))),
    np.full_like: by_position(_constant, _same),
    np.nan_to_num: by_position(lambda g, y, x, *args, **kwargs: np.where(np.isfinite(x), g, 0)),
    np.transpose: by_position(_transpose),
    np.moveaxis: by_position(lambda g, y, x, source, destination: np.moveaxis(g, destination, source)),
    **{
        function: by_position(lambda g, y, x, *args, undo=function, **kwargs: undo(g, *args, **kwargs))
        for function in (np.swapaxes, np.matrix_transpose, np.linalg.matrix_transpose, np.flip, np.fliplr, np.flipud)
    },
    np.pad: _pad,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.append: rearrangement(np.append, (0, 1)),
    np.insert: rearrangement(np.insert, (0, 2)),
    np.compress: rearrangement(np.compress, (1,)),
    np.choose: rearrangement(np.choose, (1,)),
    **dict.fromkeys([np.sort, Method("sort")], by_position(_sort)),
    operator.getitem: by_position(_getitem),
    pick: _pick,
    shaping.scattered: by_position(lambda g, y, x, shape, key, accumulate: _indexed(g, key)),
    shaping.kept_if: by_position(None, lambda g, y, flags, x, like: shaping.only_where(flags, g, x), _constant),
    # For a write, the result is its target afterwards.
    _write_through: _written_through,
    np.add.at: by_position(_same, None, lambda g, y, x, key, value: _indexed(g, key)),
    np.subtract.at: by_position(_same, None, lambda g, y, x, key, value: -_indexed(g, key)),
    **{
        function: rearrangement(function, (0, value), writes=True)
        for function, value in {
            **dict.fromkeys([operator.setitem, set_flat, np.put, np.putmask, np.place, np.put_along_axis], 2),
            **dict.fromkeys([np.copyto, np.fill_diagonal], 1),
        }.items()
    },
}
