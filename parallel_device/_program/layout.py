"""Memory layouts: predicting NumPy's, and keeping them across a copy.

Strides here are *normalized*: zero on every axis of length one and in every empty array, where
NumPy's are arbitrary.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .pools import release_pools
from .types import Array, Shape, Strides


def refuse_uneven(shape: Any) -> None:
    """Explain the `None` that the shape of uneven shards brings into a ``shape`` argument."""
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
    """The axes from slowest to fastest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def overlaps_itself(shape: Shape, strides: Strides, itemsize: int) -> bool:
    """Whether two elements may share memory, as after broadcasting."""
    extent = itemsize
    for stride, length in sorted((abs(stride), length) for stride, length in zip(strides, shape) if length > 1):
        if stride < extent:
            return 0 not in shape
        extent += stride * (length - 1)
    return False


def _extent(shape: Shape, strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The bytes that an array spans, and the offset of its first element among them."""
    reaches = [stride * (length - 1) for length, stride in zip(shape, strides) if length > 1]
    return sum(map(abs, reaches)) + itemsize, -sum(reach for reach in reaches if reach < 0)


def miniature(shape: Shape, dtype: np.dtype[Any], strides: Strides, fill: Callable[..., Array] = np.ones) -> Array:
    """A small array whose axes are ordered in memory, and broadcast, as those of a large one with `strides`."""
    order = order_of(strides)
    stored = fill([shape[axis] if strides[axis] else min(shape[axis], 1) for axis in order], dtype)
    return np.broadcast_to(stored.transpose(np.argsort(order)), shape)


_SMALL_RESERVE = mmap.mmap(-1, 2**20, access=mmap.ACCESS_COPY)
_FSCTL_SET_SPARSE = 0x900C4


def _reserve(size: int) -> mmap.mmap:
    """Address space that reads as zeros, and takes no memory while it is untouched.

    Linux and Windows refuse an anonymous mapping that memory and swap could not back. A sparse file needs neither.
    """
    with contextlib.suppress(OSError):
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    release_pools()  # It may be address space that has run out.
    with tempfile.TemporaryFile() as file:
        if sys.platform == "win32":  # There mapping extends the file, and truncating would write the zeros.
            import msvcrt

            handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.byref(ctypes.c_ulong())
            ctypes.windll.kernel32.DeviceIoControl(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, returned, None)
        else:
            file.truncate(size)
        return mmap.mmap(file.fileno(), size)


def hollow(shape: Shape, dtype: np.dtype[Any], strides: Strides) -> Array:
    """An array with a real shape and real strides, over address space that is never touched."""
    size, offset = _extent(shape, strides, dtype.itemsize)
    # A large one is not kept, since it would count against the limits of the process for good.
    reserve = _SMALL_RESERVE if size <= len(_SMALL_RESERVE) else _reserve(size)
    return np.ndarray(shape, dtype, reserve, offset, strides)


def empty_as(array: Array, allocate: Callable[..., Array]) -> Array:
    """Uninitialised memory laid out as `array` is, gaps included, so that its views stay views."""
    if array.flags.c_contiguous:
        return allocate(array.shape, array.dtype)
    if array.dtype.hasobject or overlaps_itself(array.shape, array.strides, array.itemsize):
        return np.empty_like(array)
    size, offset = _extent(array.shape, array.strides, array.itemsize)
    return np.ndarray(array.shape, array.dtype, allocate((size,), np.dtype(np.uint8)), offset, array.strides)


def read_only(array: Any) -> Any:
    """A view of a NumPy array or scalar that cannot be written. Other devices' arrays have no such flag."""
    if not isinstance(array, np.ndarray | np.generic):
        return array
    view = np.asarray(array).view()
    view.setflags(write=False)
    return view
