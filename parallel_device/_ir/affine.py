"""Affine maps between the indices of arrays, and regions of indices."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .layout import order_of
from .metadata import ArrayMeta
from .types import Shape

Region = tuple[range, ...]
"""A rectangular set of indices: one contiguous range per axis."""


def dot(first: Sequence[int], second: Sequence[int]) -> int:
    return sum([a * b for a, b in zip(first, second)])


class Affine(NamedTuple):
    """An affine map from the indices of an array to those of the array that it reads, its source."""

    origin: Shape
    """The source index of the array's first element."""
    steps: tuple[Shape, ...]
    """``steps[i][j]`` is how far source index `i` moves when array index `j` grows by one."""

    def then(self, deeper: "Affine") -> "Affine":
        """This map composed with `deeper`, which maps the source into its own source."""
        columns = list(zip(*self.steps))
        origin = [start + dot(row, self.origin) for start, row in zip(*deeper)]
        return Affine(tuple(origin), tuple([tuple([dot(row, column) for column in columns]) for row in deeper.steps]))

    def span(self, axis: int, shape: Shape) -> range:
        """The range of indices that an array of `shape` reaches along one axis of the source."""
        reaches = [step * (length - 1) for step, length in zip(self.steps[axis], shape)]
        least = self.origin[axis] + sum([reach for reach in reaches if reach < 0])
        return range(least, least + sum(map(abs, reaches)) + 1)

    def image(self, shape: Shape) -> Region | None:
        """The source region that an array of `shape` covers, or `None` if it may not fill a region."""
        moves = [[abs(step) for step in column] for column, length in zip(zip(*self.steps), shape) if length > 1]
        if any(sum(move) > 1 for move in moves):
            return None
        return tuple([self.span(axis, shape) for axis in range(len(self.origin))])


def axis_map(axes: Sequence[int | None], count: int, origin: Shape | None = None) -> Affine:
    """The map in which source axis `i` follows ``axes[i]`` of a rank-`count` array, or is fixed if that is `None`."""
    steps = [tuple([int(each == axis) for each in range(count)]) for axis in axes]
    return Affine(origin or (0,) * len(axes), tuple(steps))


def into(region: Region) -> Affine:
    """The map from a region's own indices to those of the array that contains it."""
    return axis_map(range(len(region)), len(region), tuple([each.start for each in region]))


def affine_of(whole: ArrayMeta, view: ArrayMeta, offset: int) -> Affine | None:
    """The map by which a view at byte `offset` reads a dense array. `None` if it merges axes or changes dtype."""
    if view.dtype != whole.dtype or view.strides is None or whole.strides is None or not whole.is_dense:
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


def size_of(region: Region) -> int:
    return math.prod(map(len, region))


def without(region: Region, hole: Region) -> Iterator[Region]:
    """Disjoint regions that together cover `region` minus `hole`."""
    shared = tuple([range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(region, hole)])
    if not size_of(shared):
        yield region
        return
    for axis, (whole, inner) in enumerate(zip(region, shared)):
        for side in filter(None, (range(whole.start, inner.start), range(inner.stop, whole.stop))):
            yield (*shared[:axis], side, *region[axis + 1 :])
