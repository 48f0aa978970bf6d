"""Memory layouts: predicting NumPy's, and keeping them across a copy.

Strides here are *normalized*: zero on every axis of length one and in every empty array, where
NumPy's are arbitrary.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .types import Array, Component, Shape, Strides


def refuse_uneven(shape: Any) -> None:
    """Raise ValueError if a ``shape`` argument holds `None`, as the shape of an unevenly sharded tensor does."""
    if type(shape) in (tuple, list) and any(length is None for length in shape):
        raise ValueError(
            f"The shape {shape} has a length that differs between devices. Use zeros_like(x) or full_like(x, value), "
            "like=x in a draw, or -1 in reshape."
        )


def normalized(shape: Shape, strides: Sequence[int]) -> Strides:
    if 0 in shape:
        return (0,) * len(shape)
    return tuple(0 if length == 1 else stride for length, stride in zip(shape, strides))


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape, itemsize: int, order: tuple[int, ...] | None = None) -> Strides:
    """Strides with no gaps. `order` lists the axes from slowest to fastest; by default it is C order."""
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return normalized(shape, strides)


def is_row_major(strides: Strides) -> bool:
    """Whether later axes vary faster in memory, gaps and broadcasting aside."""
    moving = [abs(stride) for stride in strides if stride]
    return all(outer > inner for outer, inner in itertools.pairwise(moving))


@functools.lru_cache(maxsize=1024)
def order_of(strides: Strides) -> tuple[int, ...]:
    """The axes in memory order, from the largest stride to the smallest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def overlaps_itself(shape: Shape, strides: Strides, itemsize: int) -> bool:
    """Whether two elements may share memory, as after broadcasting."""
    extent = itemsize
    for stride, length in sorted((abs(stride), length) for stride, length in zip(strides, shape) if length > 1):
        if stride < extent:
            return 0 not in shape
        extent += stride * (length - 1)
    return False


def extent(shape: Shape, strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The bytes that an array spans, and the offset of its first element among them."""
    reaches = [stride * (length - 1) for length, stride in zip(shape, strides) if length > 1]
    return sum(map(abs, reaches)) + itemsize, -sum(reach for reach in reaches if reach < 0)


def empty_as(array: Array, allocate: Callable[..., Array]) -> Array:
    """Uninitialised memory laid out as `array` is, gaps included, so that its views stay views."""
    if array.flags.c_contiguous:
        return allocate(array.shape, array.dtype)
    if array.dtype.hasobject or overlaps_itself(array.shape, array.strides, array.itemsize):
        return np.empty_like(array)
    size, offset = extent(array.shape, array.strides, array.itemsize)
    return np.ndarray(array.shape, array.dtype, allocate((size,), np.dtype(np.uint8)), offset, array.strides)


def copy_with_layout(array: Array) -> Array:
    copy = empty_as(array, np.empty)
    copy[...] = array
    return copy


def read_only(array: Any) -> Any:
    """A read-only view of a NumPy array or scalar. Other arrays have no such flag, and are returned as they are."""
    if not isinstance(array, np.ndarray | np.generic):
        return array
    view = np.asarray(array).view()
    view.setflags(write=False)
    return view


def along(array: Component, axis: int, part: slice | list[int]) -> Component:
    return array[(slice(None),) * (axis % len(array.shape)) + (part,)]
