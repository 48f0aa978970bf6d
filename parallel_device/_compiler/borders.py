"""Borders: what a write into a box of an array leaves as it was. A new buffer needs a copy of only that."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from .._program.layout import dense_strides, empty_as, order_of
from .._program.spec import Form
from .._program.types import Array, DType, Shape

Span = tuple[int, int]


class Box(NamedTuple):
    """A start and a stop along each axis of an array."""

    shape: Shape
    spans: tuple[Span, ...]


def is_dense(form: Form) -> bool:
    return form.strides == dense_strides(form.shape, form.dtype.itemsize, order_of(form.strides or ()))


@functools.lru_cache(maxsize=512)
def box_of(whole: Form, view: Form, offset: int) -> Box | None:
    """Where a view lies in a dense array, if it is a box so large that copying the rest beats a second pass."""
    if (view.dtype, view.strides) != (whole.dtype, whole.strides) or not whole.strides or not is_dense(whole):
        return None
    starts = [0] * len(whole.shape)
    for axis in order_of(whole.strides):
        if whole.strides[axis]:
            starts[axis], offset = divmod(offset, whole.strides[axis])
    spans = tuple([(start, start + length) for start, length in zip(starts, view.shape)])
    is_inside = not offset and all(start >= 0 and stop <= length for (start, stop), length in zip(spans, whole.shape))
    return Box(whole.shape, spans) if is_inside and 4 * math.prod(view.shape) >= 3 * math.prod(whole.shape) else None


@functools.lru_cache(maxsize=512)
def _keys(box: Box) -> tuple[tuple[slice, ...], list[tuple[slice, ...]]]:
    """The index of a box, and those of the slabs around it."""
    inside = tuple([slice(*span) for span in box.spans])
    slabs = []
    for axis, ((start, stop), length) in enumerate(zip(box.spans, box.shape)):
        if start == 1 and stop == length - 1:  # One call copies both walls.
            sides = [slice(None, None, stop)]
        else:
            sides = [slice(*side) for side in ((0, start), (stop, length)) if side[0] < side[1]]
        slabs += [(*inside[:axis], side) for side in sides]
    return inside, slabs


def bordered(array: Array, box: Box, allocate: Callable[[Shape, DType], Array]) -> tuple[Array, Array]:
    """A copy of an array in which a box is left unset, and its view of that box."""
    copy, (inside, slabs) = empty_as(array, allocate), _keys(box)
    for slab in slabs:
        copy[slab] = array[slab]
    return copy, copy[inside]
