"""Shape helpers for gradient rules, right for components that differ between devices."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._dispatch.value import Request
from .._ops.call import Call, identity
from .._program.spec import dense_form, spec_of
from .._program.template import Operand, fill, per_device
from .._tensor.apply import SMALL, apply, materialize
from .._tensor.views import take_view


def each_device(function: Callable[..., Any], like: Any, *args: Any) -> Any:
    """``function(shape, *args)`` for the shape of `like` on each device, as an argument for a NumPy call."""
    return per_device([function(shape, *fill(args, (), index)) for index, shape in enumerate(like.shapes)])


def shape_of(x: Any) -> Any:
    return per_device(x.shapes)


def reshaped(x: Any, like: Any, order: str = "C") -> Any:
    if x.shapes == like.shapes:
        return x
    return take_view(x, np.reshape, shape_of(like), *([] if order == "C" else [order]))


def spread(x: Any, like: Any) -> Any:
    return x if x.shapes == like.shapes else take_view(x, np.broadcast_to, shape_of(like))


def widened(x: Any) -> Any:
    """`x` in a precision that can count the entries of an array, which half precision cannot."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x


def summed_to(g: Any, like: Any) -> Any:
    """Undo broadcasting: a gradient in the shape of the operand that it is for."""
    if g.shapes == like.shapes:
        return g
    required, allowed = [], []
    for have, want in zip(g.shapes, like.shapes):
        padded = ((1,) * len(have) + want)[len(want) :]
        allowed.append({axis for axis, length in enumerate(padded) if length == 1})
        required.append({axis for axis in allowed[-1] if have[axis] != 1})
    union = set().union(*required)
    axes = [tuple(sorted(union if union <= each else own)) for own, each in zip(required, allowed)]
    if any(axes):
        g = np.sum(g, per_device(axes), keepdims=True)
    if any(math.prod(have) != math.prod(want) for have, want in zip(g.shapes, like.shapes)):
        return spread(g, like)
    return reshaped(g, like)


def fresh(x: Any) -> Any:
    """A tensor with the value of `x` that shares nothing with it. It copies no data unless `x` is a view."""
    value = x._ref.get()
    return x.copy("K") if value.path else x._device._wrap(materialize(x._device, "copy", value, value.spec))


def unreplicated(x: Any) -> Any:
    """`x` as one value per device."""
    if not x.is_replicated:
        return x
    value = fresh(x)._ref.get()
    is_small = value.spec is not None and value.spec.total <= SMALL
    op = Request("copy", Call(identity, (Operand(0),), {}), [value], [value.spec], [False], is_small)
    return x._device._wrap(x._device._dispatcher.dispatch(op)[0])


def scattered(g: Any, shape: tuple[int, ...], key: Any, accumulate: bool) -> Any:
    """The transpose of indexing, on one component."""
    total = np.zeros_like(g, shape=shape, order="C")
    if not accumulate:
        total[key] = g
    elif isinstance(total, np.ndarray):
        np.add.at(total, key, g)
    else:  # CuPy's protocol takes one index array, and no tuple.
        positions = np.cumsum(np.ones_like(total, np.intp)).reshape(shape) - 1
        np.add.at(total.reshape(-1), positions[key], g)
    return total


def scatter(g: Any, shapes: Any, key: Any, *, accumulate: bool = True) -> Any:
    """Zeros of these shapes, with `g` added at `key`."""
    spec = spec_of([dense_form(shape, g.dtype, scalar=False) for shape in shapes])
    return apply(g._device, scattered, (g, per_device(shapes), key, accumulate), spec=spec, name="scatter")


def kept_if(is_kept: bool, g: Any, like: Any) -> Any:
    """On one component: `g`, or zeros in the shape of `like`."""
    return g.copy() if is_kept else np.zeros_like(like, dtype=g.dtype, order="C")


def only_where(flags: Any, g: Any, like: Any) -> Any:
    """`g` on the devices whose flag is set, and zeros on the others."""
    spec = spec_of([dense_form(shape, g.dtype, row_major=False, scalar=False) for shape in like.shapes])
    return apply(g._device, kept_if, (flags, g, like), spec=spec, name="select")


def numbered(like: Any) -> Any:
    """1, 2, 3, ... in the shape of `like`."""
    return np.reshape(np.cumsum(np.ones_like(like, np.intp)), shape_of(like))


def traced_back(g: Any, origins: Any, like: Any) -> Any:
    """The gradient of a rearrangement of `like`, given where it put the entries of `numbered`. 0 is from elsewhere."""
    totals = scatter(np.ravel(g), [(math.prod(shape) + 1,) for shape in like.shapes], (np.ravel(origins),))
    return np.reshape(totals[1:], shape_of(like))
