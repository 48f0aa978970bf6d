"""Moving the parts of an array: between devices, and to and from the client. These work on plain tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._api.collectives import all_gather, dispatch_collective
from .._collectives.arithmetic import Move
from .._dispatch import trace_hook
from .._dispatch.results import on_host, read
from .._ir.layout import along
from .._ir.metadata import TensorSpec, dense_meta, spec_of
from .._ir.template import PerDevice
from .._ir.types import Array, DType, Shape
from .._tensor.apply import apply
from .._tensor.tensor import ParallelTensor
from .._tensor.views import sliced
from .._tensor.writes import assign
from .._thresholds import thresholds
from .spans import EMPTY, Span, Spans, Split, blocks, consecutive, in_order, overlap

Piece = tuple[int, int, int]
"""A device, and the start and stop of some entries of its part."""


def cut(tensor: Any, axis: int, spans: Sequence[Span]) -> Any:
    """The view in which each device has one span of its own component."""
    return sliced(tensor, axis, PerDevice(tuple([slice(*each) for each in spans])))


def send(tensor: Any, routes: Sequence[Sequence[Piece]], cut_axis: int = 0, join_axis: int = 0) -> Any:
    """Give each device the pieces that `routes` lists for it, joined."""
    return dispatch_collective(Move(cut_axis, join_axis, tuple(map(tuple, routes)), tensor.shapes), [tensor])[0]


def fetch(tensor: Any, have: Split, wanted: Sequence[Sequence[Span]]) -> Any:
    """Give each device the runs of the whole that `wanted` lists for it, joined.

    Each keeps its longest piece of its own part out of the collective, and joins it in a concatenation. That fuses with
    the ops that read it, so ``a[1:] + a[:-1]`` sends one row and copies nothing.
    """
    axis, order = have.axis, in_order(have.spans)
    routes, kept, margins = [], [], []
    for device, runs in enumerate(wanted):
        found = [(at, overlap(run, have.spans[at], have.spans[at][0])) for run in runs for at in order]
        pieces = [(at, *part) for at, part in found if part != EMPTY]
        lengths = [(stop - start) * (at == device) for at, start, stop in pieces]
        middle = lengths.index(max(lengths)) if any(lengths) else len(pieces)
        kept.append(pieces.pop(middle)[1:] if any(lengths) else EMPTY)
        routes.append(pieces)
        margins.append([sum([stop - start for _, start, stop in side]) for side in (pieces[:middle], pieces)])
    if not any(routes):
        return cut(tensor, axis, kept)
    received = send(tensor, routes, axis, axis)
    if set(kept) == {EMPTY}:
        return received
    before, after = [(0, first) for first, _ in margins], [(first, end) for first, end in margins]
    sides = (received, before), (tensor, kept), (received, after)
    joined = [cut(source, axis, spans) for source, spans in sides if any([start < stop for start, stop in spans])]
    return np.concatenate(joined, axis, **({} if tensor.dtype.isnative else {"dtype": tensor.dtype}))


def resplit(tensor: Any, have: Split, want: Split) -> Any:
    """The parts of the same array under another split. The result may be a view of `tensor`."""
    if have == want:
        return tensor
    if have.axis == want.axis:
        return fetch(tensor, have, [[each] for each in want.spans])
    order = in_order(have.spans)
    return send(tensor, [[(at, *each) for at in order] for each in want.spans], want.axis, have.axis)


def ascending(split: Split) -> Split:
    """The split with parts of the same lengths, in the order of the devices."""
    lengths = [stop - start for start, stop in split.spans]
    return Split(split.axis, consecutive(lengths, range(len(lengths))))


def replicate(tensor: Any, have: Split) -> Any:
    """The whole array on every device."""
    whole = all_gather(resplit(tensor, have, ascending(have)), have.axis)
    return whole if tensor.dtype.isnative else whole.astype(tensor.dtype)


def each_device(device: Any, numbers: Sequence[object]) -> Any:
    """A 0-d tensor with one of the numbers on each device."""
    return device.pack(list(map(np.asarray, numbers)))


def starts_of(device: Any, spans: Spans) -> Any:
    return each_device(device, [np.intp(start) for start, _ in spans])


def spec_of_parts(split: Split, shape: Shape, dtype: Any) -> TensorSpec:
    return spec_of([dense_meta(each, np.dtype(dtype)) for each in split.shapes(shape)])


def zeros(device: Any, shape: Shape, dtype: DType, split: Split) -> Any:
    return apply(device, np.zeros, (PerDevice(split.shapes(shape)), dtype))


def scatter_blocks(device: Any, shape: Shape, split: Split, block_at: Callable[[Any], Array], itemsize: int) -> Any:
    """The parts of an array that the client gets one block at a time, in C order. Waits for all blocks but the last."""
    parts: ParallelTensor | None = None
    for key in blocks(shape, itemsize):
        block, run = block_at(key), (key[split.axis].start, key[split.axis].stop)
        pieces = device.pack([along(block, split.axis, slice(*overlap(run, own, run[0]))) for own in split.spans])
        if block.shape == shape:
            return pieces
        parts = zeros(device, shape, pieces.dtype, split) if parts is None else parts.wait()
        others = parts[(*key[: split.axis], slice(None), *key[split.axis + 1 :])]
        assign(cut(others, split.axis, [overlap(run, own, own[0]) for own in split.spans]), pieces)
    return parts


def scatter(device: Any, array: Array, split: Split) -> Any:
    """The parts of a host array."""
    if array.nbytes <= thresholds.block_bytes or trace_hook.current() is not None:
        return device.pack([along(array, split.axis, slice(*own)) for own in split.spans])
    return scatter_blocks(device, array.shape, split, array.__getitem__, array.itemsize)


def gather(tensor: Any, have: Split, into: Array) -> None:
    """Wait for the parts, and copy them into a host array, one at a time."""
    frozen = tensor._frozen()
    dispatcher, value = tensor._device._dispatcher, frozen._ref.get()
    for at in in_order(have.spans):
        part = read(dispatcher, [value], [at])[0][0]
        along(into, have.axis, slice(*have.spans[at]))[...] = on_host(dispatcher, part, at)
