"""The arithmetic of splitting: which entries of an axis each device holds."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._collectives.arithmetic import resized, split_range
from .._ir.types import Shape
from .._thresholds import thresholds

Span = tuple[int, int]
"""The start and stop of a run of entries. An empty one is always `EMPTY`."""
Spans = tuple[Span, ...]
"""A span for each device. They cover an axis, though not always in order: those of ``x[::-1]`` descend."""

EMPTY = (0, 0)
_ENOUGH_ROWS = 8
"""With this many entries of an axis for each device, the parts differ by an eighth at most."""


class Split(NamedTuple):
    """How an array is split."""

    axis: int
    spans: Spans

    def shapes(self, whole: Shape) -> tuple[Shape, ...]:
        return tuple([resized(whole, self.axis, stop - start) for start, stop in self.spans])


def span(start: int, stop: int) -> Span:
    return (start, stop) if start < stop else EMPTY


def overlap(first: Span, second: Span, origin: int = 0) -> Span:
    """The entries that two spans have in common, counted from `origin`."""
    return span(max(first[0], second[0]) - origin, min(first[1], second[1]) - origin)


def even_spans(length: int, count: int) -> Spans:
    """The spans of ``np.array_split``."""
    return tuple([span(part.start, part.stop) for part in (split_range(length, count, at) for at in range(count))])


def in_order(spans: Spans) -> list[int]:
    """The devices that hold something, in the order of their entries."""
    return sorted([device for device, own in enumerate(spans) if own != EMPTY], key=spans.__getitem__)


def consecutive(lengths: Sequence[int], order: Iterable[int]) -> Spans:
    """The spans of parts with these lengths, laid end to end in this order of devices."""
    spans, end = [EMPTY] * len(lengths), 0
    for device in order:
        spans[device], end = span(end, end + lengths[device]), end + lengths[device]
    return tuple(spans)


def filled(spans: Spans) -> Spans:
    """The same spans, but with a copy of the first entry on each device that has none."""
    return tuple([(0, 1) if own == EMPTY else own for own in spans])


def most_even(candidates: Sequence[Spans]) -> Spans:
    """The spans in which to combine operands that are split differently.

    Their mean is a candidate too. For ``u[2:] + u[:-2]`` that gives the spans of ``u[1:-1]``, which comes next.
    """
    if len(distinct := list(dict.fromkeys(candidates))) == 1:
        return distinct[0]
    if len(distinct) == 2 and in_order(distinct[0]) == in_order(distinct[1]):
        mean = tuple([span((a + c) // 2, (b + d) // 2) for (a, b), (c, d) in zip(*distinct)])
        if all([(a + c) % 2 == 0 for (a, _), (c, _) in zip(*distinct)]):
            distinct.insert(0, mean)
    return min(distinct, key=lambda spans: max([stop - start for start, stop in spans]))


def even_split(shape: Shape, count: int, axes: Sequence[int] | None = None) -> Split:
    """The split of a new array: along the first of `axes` that is long enough, or else the longest."""
    axes = range(len(shape)) if axes is None else axes
    axis = max(axes, key=lambda axis: min(shape[axis], _ENOUGH_ROWS * count))
    return Split(axis, even_spans(shape[axis], count))


def is_large(shape: Shape, itemsize: int) -> bool:
    """Whether a new array of this shape is split."""
    return bool(shape) and min(shape) > 0 and math.prod(shape) * itemsize >= thresholds.split_bytes


def blocks(shape: Shape, itemsize: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cut an array into blocks for the client. Each is a contiguous run of it, in C order."""
    axis = 0
    while math.prod(shape[axis + 1 :]) * itemsize > thresholds.block_bytes and axis < len(shape) - 1:
        axis += 1
    step = max(thresholds.block_bytes // max(math.prod(shape[axis + 1 :]) * itemsize, 1), 1)
    rest = [slice(0, length) for length in shape[axis + 1 :]]
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        yield *[slice(at, at + 1) for at in outer], slice(start, min(start + step, shape[axis])), *rest


def shape_of(block: Sequence[slice]) -> Shape:
    return tuple([each.stop - each.start for each in block])
