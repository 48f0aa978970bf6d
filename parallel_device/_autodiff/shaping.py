"""Types and shape helpers for derivatives. They use NumPy calls, so they dispatch, fuse and nest like user code."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, cast

import numpy as np

from .._dispatch.results import hold
from .._dispatch.value import Request, Value
from .._ir.metadata import dense_meta, spec_of
from .._ir.template import PerDevice, fill, per_device
from .._ir.types import Component, Function, Shape
from .._tensor.apply import IDENTITY, apply, materialize
from .._tensor.tensor import ParallelTensor
from .._tensor.views import take_view
from .._thresholds import thresholds

Tensor: TypeAlias = ParallelTensor
Gradient = Tensor | None
"""A gradient, or `None` where the target does not depend on the value."""
Axis = int | tuple[int, ...] | None
Place = int | tuple[int, int]
"""The position of an argument. For an array inside a list argument, ``(position, index in the list)``."""
Derivative = Callable[..., Any]
"""``derivative(place, upstream, result, *args, **kwargs)`` gives the gradient for the argument at `place`.
For an array in a list, it may list the gradients for all of them. The engine undoes broadcasting and casts."""
Partial = Callable[..., Gradient] | None
"""A `Derivative` for one fixed argument, so without the `place` parameter. `None` if the argument has none."""


class _OnTensors(Protocol):
    linalg: "_OnTensors"

    def __getattr__(self, name: str) -> Callable[..., Tensor]: ...


xp = cast(_OnTensors, np)
"""NumPy, typed as it acts on tensors. Its own stubs say that every call gives an ndarray."""


class Unsupported(Exception):
    """Raised when there is no derivative for some arguments. Its text completes "no gradient for the op ..."."""


def by_position(*partials: Partial) -> Derivative:
    """A `Derivative` from one `Partial` per positional argument."""

    def derivative(at: Place, *args: object, **kwargs: object) -> Gradient:
        if not isinstance(at, int) or at >= len(partials) or (partial := partials[at]) is None:
            raise Unsupported("with respect to that argument")
        return partial(*args, **kwargs)

    return derivative


def unchanged(g: Tensor, *args: object, **kwargs: object) -> Tensor:
    return g


def value_of(x: Tensor) -> Value:
    return x._ref.get()


def hold_value(x: Tensor) -> Value:
    """The present value of `x`, protected from later writes to `x`."""
    return hold(x.device._dispatcher, value_of(x))


def each_device(function: Function, like: Tensor, *args: object) -> Any:
    """``function(shape, *args)`` for each device's shape of `like`, as a per-device argument for a NumPy call."""
    return per_device([function(shape, *fill(args, (), index)) for index, shape in enumerate(like.shapes)])


def reshaped(x: Tensor, like: Tensor, order: str = "C") -> Tensor:
    if x.shapes == like.shapes:
        return x
    return take_view(x, np.reshape, per_device(like.shapes), *([] if order == "C" else [order]))


def spread(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shapes == like.shapes else take_view(x, np.broadcast_to, per_device(like.shapes))


def split_like(whole: Tensor, parts: Sequence[Tensor], axes: Sequence[int | None]) -> list[Tensor]:
    """Split `whole` into tensors shaped like `parts`, along each device's axis. `None` means they were flattened."""
    ends, ranks, pieces = [0] * len(axes), [len(shape) for shape in whole.shapes], []
    for part in parts:
        keys = []
        for index, (shape, axis) in enumerate(zip(part.shapes, axes)):
            length = math.prod(shape) if axis is None else shape[axis] if len(shape) == ranks[index] else 1
            keys.append((*[slice(None)] * (axis or 0), slice(ends[index], ends[index] + length)))
            ends[index] += length
        pieces.append(reshaped(take_view(whole, operator.getitem, per_device(keys)), part))
    return pieces


def widen(x: Tensor) -> Tensor:
    """`x` in at least single precision, since half precision cannot count the entries of an array."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x


def unbroadcast(g: Tensor, like: Tensor) -> Tensor:
    """Undo broadcasting: the gradient `g`, summed to the shape of the operand `like`."""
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
        g = xp.sum(g, per_device(axes), keepdims=True)
    if any(math.prod(have) != math.prod(want) for have, want in zip(g.shapes, like.shapes)):
        return spread(g, like)
    return reshaped(g, like)


def copy_of(x: Tensor) -> Tensor:
    """A copy of `x` that later writes do not share. It copies no data unless `x` is a view."""
    value = value_of(x)
    return x.copy("K") if value.path else x.device._wrap(materialize(x.device, "copy", value, value.spec))


def unreplicated(x: Tensor) -> Tensor:
    """The values of `x` in a tensor that is not marked as replicated."""
    if not x.is_replicated:
        return x
    value = value_of(copy_of(x))
    is_small = value.spec is not None and value.spec.total <= thresholds.inline_step
    op = Request("copy", IDENTITY, [value], [value.spec], [False], is_small)
    return x.device._wrap(x.device._dispatcher.dispatch(op)[0])


def scattered(g: Component, shape: Shape, key: Any, accumulate: bool) -> Component:
    """The transpose of indexing, on one component: zeros of `shape`, with `g` added or assigned at `key`."""
    total = np.zeros_like(g, shape=shape, order="C")
    if not accumulate:
        total[key] = g
    elif isinstance(total, np.ndarray):
        np.add.at(total, key, g)
    else:  # CuPy's protocol takes one index array, and no tuple.
        positions = np.reshape(np.cumsum(np.ones_like(total, np.intp)), shape) - 1
        np.add.at(np.reshape(total, -1), positions[key], g)
    return total


def scatter(g: Tensor, shapes: Sequence[Shape], key: object, *, accumulate: bool = True) -> Tensor:
    """Zeros of these shapes, with `g` added at `key`."""
    spec = spec_of([dense_meta(shape, g.dtype, scalar=False) for shape in shapes])
    return cast(Tensor, apply(g.device, scattered, (g, per_device(shapes), key, accumulate), spec=spec, name="scatter"))


def kept_if(is_kept: bool, g: Component, like: Component) -> Component:
    """On one component: `g`, or zeros in the shape of `like`."""
    return g.copy() if is_kept else np.zeros_like(like, dtype=g.dtype, order="C")


def only_where(flags: PerDevice, g: Tensor, like: Tensor) -> Tensor:
    """`g` on the devices whose flag is set, and zeros on the others."""
    spec = spec_of([dense_meta(shape, g.dtype, row_major=False, scalar=False) for shape in like.shapes])
    return cast(Tensor, apply(g.device, kept_if, (flags, g, like), spec=spec, name="select"))


def numbered(like: Tensor) -> Tensor:
    """A tensor shaped like `like` that holds 1, 2, 3, ... in C order."""
    return xp.reshape(xp.cumsum(xp.ones_like(like, np.intp)), per_device(like.shapes))


def scatter_back(g: Tensor, origins: Tensor, like: Tensor) -> Tensor:
    """The gradient for `like`, where `origins` holds the `numbered` source of each result entry, or 0 for none."""
    totals = scatter(xp.ravel(g), [(math.prod(shape) + 1,) for shape in like.shapes], (xp.ravel(origins),))
    return xp.reshape(totals[1:], per_device(like.shapes))
