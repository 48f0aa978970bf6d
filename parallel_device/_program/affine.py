"""Affine maps between the indices of arrays, and boxes of indices."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .layout import dense_strides, order_of
from .spec import Form
from .types import Shape

Box = tuple[range, ...]
"""Consecutive indices along each axis."""


def dot(first: Sequence[int], second: Sequence[int]) -> int:
    return sum([a * b for a, b in zip(first, second)])


class Affine(NamedTuple):
    """Where each element of one array is in another, its source."""

    origin: Shape
    """The source's index of the first element."""
    steps: tuple[Shape, ...]
    """For each axis of the source: how far it moves with a step along each axis of the array."""

    def then(self, deeper: "Affine") -> "Affine":
        """The map into the source's own source."""
        columns = list(zip(*self.steps))
        origin = [start + dot(row, self.origin) for start, row in zip(*deeper)]
        return Affine(tuple(origin), tuple([tuple([dot(row, column) for column in columns]) for row in deeper.steps]))

    def span(self, axis: int, shape: Shape) -> range:
        """From the least to the greatest index that an array of `shape` reaches along one axis of the source."""
        reaches = [step * (length - 1) for step, length in zip(self.steps[axis], shape)]
        least = self.origin[axis] + sum([reach for reach in reaches if reach < 0])
        return range(least, least + sum(map(abs, reaches)) + 1)

    def image(self, shape: Shape) -> Box | None:
        """The elements of the source that an array of `shape` reaches, if they plainly fill a box."""
        moves = [[abs(step) for step in column] for column, length in zip(zip(*self.steps), shape) if length > 1]
        if any(sum(move) > 1 for move in moves):
            return None
        return tuple([self.span(axis, shape) for axis in range(len(self.origin))])


def picking(axes: Sequence[int | None], count: int, origin: Shape | None = None) -> Affine:
    """Each axis of the source follows one of the array's `count` axes, or with `None` stands still."""
    steps = [tuple([int(each == axis) for each in range(count)]) for axis in axes]
    return Affine(origin or (0,) * len(axes), tuple(steps))


def into(box: Box) -> Affine:
    """From a box's own indices to those of the array that it is part of."""
    return picking(range(len(box)), len(box), tuple([each.start for each in box]))


def is_dense(form: Form) -> bool:
    return form.strides == dense_strides(form.shape, form.dtype.itemsize, order_of(form.strides or ()))


def affine_of(whole: Form, view: Form, offset: int) -> Affine | None:
    """How a view, which starts `offset` bytes in, reads a dense array. `None` if it merges axes or changes dtype."""
    if view.dtype != whole.dtype or view.strides is None or whole.strides is None or not is_dense(whole):
        return None
    strides = whole.strides

    def index_of(distance: int) -> list[int]:
        index, rest = [0] * len(strides), abs(distance)
        for axis in order_of(strides):
            index[axis], rest = divmod(rest, strides[axis]) if strides[axis] else (0, rest)
        return [each if distance > 0 else -each for each in index]

    if any(distance % whole.dtype.itemsize for distance in (offset, *view.strides)):
        return None
    found = Affine(tuple(index_of(offset)), tuple(zip(*map(index_of, view.strides))))
    if len(found.steps) < len(strides):
        return None
    # An element has only one index that is within bounds, so if these all are, they are the right ones.
    spans = [found.span(axis, view.shape) for axis in range(len(strides))]
    return found if all(span.start >= 0 and span.stop <= length for span, length in zip(spans, whole.shape)) else None


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def without(box: Box, hole: Box) -> Iterator[Box]:
    """What is left of a box when another is taken out."""
    shared = tuple([range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, hole)])
    if not size_of(shared):
        yield box
        return
    for axis, (whole, inner) in enumerate(zip(box, shared)):
        for side in filter(None, (range(whole.start, inner.start), range(inner.stop, whole.stop))):
            yield (*shared[:axis], side, *box[axis + 1 :])
