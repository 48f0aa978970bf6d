"""Derivatives of functions that copy, view, rearrange or write entries."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from .._ir.metadata import dense_meta, spec_of
from .._ir.program import View
from .._ir.template import PerDevice, leaves_of, substitute
from .._ir.types import Function, Shape
from .._ops.callables import Cast, Method, identity, name_of, pick, set_flat
from .._ops.views import contiguous, einsum_view, is_view, read_through, write_through
from .._tensor.apply import apply
from .._tensor.views import derive, take_view
from . import shaping
from .shaping import Axis, Derivative, Gradient, Place, Tensor, Unsupported, by_position, reshaped, unchanged, xp


def _getitem(g: Tensor, y: Tensor, x: Tensor, key: tuple[object, ...] | PerDevice) -> Tensor:
    has_arrays = not isinstance(key, PerDevice) and any(isinstance(entry, Tensor) for entry in key)
    return shaping.scatter(g, x.shapes, key, accumulate=has_arrays)


def _order(*args: object, order: str | None = None, **options: object) -> str:
    """The order, C or F, of a reshape. A and K are refused: they depend on a layout that the gradient may not have."""
    order = next((arg for arg in args if isinstance(arg, str)), order or "C").upper()
    if order not in ("C", "F"):
        raise Unsupported(f"with order={order!r}")
    return order


def _transpose(g: Tensor, y: Tensor, x: Tensor, axes: Axis = None) -> Tensor:
    def inverse(shape: Shape, own: Any) -> Any:
        return None if own is None else tuple(np.argsort(normalize_axis_tuple(own, len(shape))).tolist())

    return xp.transpose(g, shaping.each_device(inverse, x, axes))


def _constant(*args: object, **kwargs: object) -> None:
    return None


def _tagged(template: object, tag: Callable[[Tensor], Tensor]) -> object:
    """The argument `template`, with ``tag(tensor)`` in place of each tensor and 0 in place of any other leaf."""
    return substitute(template, lambda leaf: tag(leaf) if isinstance(leaf, Tensor) else 0)


def _zero_indices(like: Tensor) -> Tensor:
    return xp.zeros_like(like, np.intp)


def rearrangement(function: Function, data: tuple[int, ...] = (0,), *, writes: bool = False) -> Derivative:
    """The derivative of a function that only moves the entries of the arguments at the positions `data`.

    It calls the function on the entries' numbers, to see where each goes.
    """

    def derivative(at: Place, g: Tensor, y: Tensor, *args: object, **kwargs: object) -> Tensor | list[Gradient]:
        position = at if isinstance(at, int) else at[0]
        if position not in data:
            raise Unsupported("with respect to that argument")
        leaves = leaves_of(args[position])
        parts = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        # The arrays of a list are numbered as one, so that one call follows them all.
        whole = parts[0] if isinstance(at, int) else xp.concatenate([_zero_indices(part) for part in parts], None)

        def split(tensor: Tensor) -> Iterator[Tensor]:
            return iter([tensor] if isinstance(at, int) else shaping.split_like(tensor, parts, [None] * len(g.device)))

        numbers = split(shaping.numbered(whole))
        tags = {**dict.fromkeys(data, _zero_indices), position: lambda part: next(numbers)}
        tagged: list[Any] = [_tagged(arg, tags[place]) if place in data else arg for place, arg in enumerate(args)]
        options = {name: value for name, value in kwargs.items() if name not in ("dtype", "casting", "constant_values")}
        origins = function(*tagged, **options)
        grads = split(shaping.scatter_back(g, tagged[0] if writes else origins, whole))
        return next(grads) if isinstance(at, int) else [next(grads) if isinstance(x, Tensor) else None for x in leaves]

    return derivative


def _pad(
    at: Place, g: Tensor, y: Tensor, x: Tensor, pad_width: object, mode: str = "constant", **options: object
) -> Any:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric") or options.get("reflect_type") == "odd":
        raise Unsupported(f"in mode {mode!r}")
    return rearrangement(np.pad)(at, g, y, x, pad_width, mode, **options)


def _sort(g: Tensor, y: Tensor, x: Tensor, axis: int | None = -1, *args: object, **options: object) -> Tensor:
    places = xp.argsort(xp.argsort(x, axis, kind="stable"), -1 if axis is None else axis)
    return reshaped(xp.take_along_axis(g, places, -1 if axis is None else axis), x)


def _pick(at: tuple[int, int], g: Tensor, y: Tensor, positions: PerDevice, candidates: Sequence[Tensor]) -> Tensor:
    flags = PerDevice(tuple(position == at[1] for position in positions.values))
    return shaping.only_where(flags, g, candidates[at[1]])


def _is_view(index: object, view: View, base: Tensor) -> Tensor:
    spec = spec_of([dense_meta((), np.dtype(bool))] * len(base.device))
    flag: Tensor = apply(base.device, is_view, (index, view, base), spec=spec)
    return flag


def _read_through(at: Place, g: Tensor, y: Tensor, index: object, view: View, base: Tensor, own: Tensor) -> Tensor:
    """The derivative of a read that comes from `base` where `own` is a view of it, and from `own` elsewhere."""
    if at == 3:
        return xp.where(_is_view(index, view, base), 0, g)
    origins = apply_views(shaping.numbered(base), [view])
    return shaping.scatter_back(xp.where(_is_view(index, view, base), g, 0), origins, base)


def _write_through(
    at: Place, g: Tensor, y: Tensor, flags: PerDevice | None, index: object, view: View, base: Tensor, own: Tensor
) -> Tensor:
    """The derivative of a write that reaches `base` only on the devices where `own` is a view of it."""

    def reached(whole: Tensor) -> Tensor:
        part = apply_views(whole, [view])
        return xp.where(_is_view(index, view, base), part, 0) if flags is None else shaping.only_where(flags, part, own)

    if at == 4:
        return reached(g)
    rest = xp.pad(xp.ravel(g), (1, 0))
    rest[reached(shaping.numbered(g))] = 0
    return reshaped(rest[1:], g)


def apply_views(tensor: Tensor, path: Sequence[View]) -> Tensor:
    """The entries of `tensor` that the views in `path` select, whatever the layout of `tensor`."""
    for view in path:
        # Windows overlap, so which of several writes to one entry survives cannot be told.
        if view.function not in DERIVATIVES or view.function is sliding_window_view:
            raise Unsupported(f"made by {name_of(view.function)}")
        if view.function in _RESHAPES:
            _order(*view.args, **view.kwargs)
        options = {name: value for name, value in view.kwargs.items() if name != "copy"}
        tensor = derive(tensor, View(view.function, view.args, options, view.varies))
    return tensor


def _indexed(g: Tensor, key: object) -> Tensor:
    has_arrays = any(isinstance(leaf, Tensor) for leaf in leaves_of(key))
    return g[key] if has_arrays else take_view(g, operator.getitem, key)


_MOVES = (
    *(np.take, np.take_along_axis, np.tile, np.repeat, np.resize, np.delete, np.tril, np.triu, np.diag, np.diagflat),
    *(np.diagonal, np.linalg.diagonal, np.rot90, np.rollaxis, np.roll, np.fft.fftshift, np.fft.ifftshift),
    *(sliding_window_view, einsum_view),
)
_AT_LEAST = np.atleast_1d, np.atleast_2d, np.atleast_3d
_RESHAPES = (np.reshape, np.ravel, Method("flatten"), np.squeeze, np.expand_dims, *_AT_LEAST)
_PUTS: tuple[Function, ...] = (operator.setitem, set_flat, np.put, np.putmask, np.place, np.put_along_axis)
_OWN_INVERSES = (np.swapaxes, np.matrix_transpose, np.linalg.matrix_transpose, np.flip, np.fliplr, np.flipud)
_COPIES = (identity, np.copy, Method("copy"), Method("astype"), Cast, np.broadcast_to, np.real, contiguous)

DERIVATIVES: dict[object, Derivative] = {
    **dict.fromkeys(_COPIES, by_position(unchanged)),
    **dict.fromkeys(_RESHAPES, by_position(lambda g, y, x, *args, **options: reshaped(g, x, _order(*args, **options)))),
    **{function: rearrangement(function) for function in _MOVES},
    **dict.fromkeys([np.zeros_like, np.ones_like, np.imag], _constant),
    np.full_like: by_position(_constant, unchanged),
    np.transpose: by_position(_transpose),
    np.moveaxis: by_position(lambda g, y, x, source, destination: xp.moveaxis(g, destination, source)),
    **{f: by_position(lambda g, y, x, *args, undo=f, **kwargs: undo(g, *args, **kwargs)) for f in _OWN_INVERSES},
    np.pad: _pad,
    np.append: rearrangement(np.append, (0, 1)),
    np.insert: rearrangement(np.insert, (0, 2)),
    np.compress: rearrangement(np.compress, (1,)),
    np.choose: rearrangement(np.choose, (1,)),
    **dict.fromkeys([np.sort, Method("sort")], by_position(_sort)),
    operator.getitem: by_position(_getitem),
    pick: _pick,
    read_through: _read_through,
    shaping.scattered: by_position(lambda g, y, x, shape, key, accumulate: _indexed(g, key)),
    shaping.kept_if: by_position(None, lambda g, y, flags, x, like: shaping.only_where(flags, g, x), _constant),
    # For a write, the result is its target afterwards.
    write_through: _write_through,
    np.add.at: by_position(unchanged, None, lambda g, y, x, key, value: _indexed(g, key)),
    np.subtract.at: by_position(unchanged, None, lambda g, y, x, key, value: -_indexed(g, key)),
    **{function: rearrangement(function, (0, 2), writes=True) for function in _PUTS},
    **{function: rearrangement(function, (0, 1), writes=True) for function in (np.copyto, np.fill_diagonal)},
}
