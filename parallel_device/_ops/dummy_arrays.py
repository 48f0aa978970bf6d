"""Dummy arrays, on which NumPy can evaluate a call without its real data."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._ir.layout import dense_strides, empty_as, extent, order_of, overlaps_itself
from .._ir.metadata import ArrayMeta
from .._ir.types import Array, Component, Shape, Strides
from .._runtime.buffer_pool import release_pools
from .._runtime.imports import import_on_use

if TYPE_CHECKING:
    import tempfile
else:
    import_on_use(globals(), "", "tempfile")


def small_dummy(shape: Shape, dtype: np.dtype[Any], strides: Strides, fill: Callable[..., Array] = np.ones) -> Array:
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


def dummy_array(shape: Shape, dtype: np.dtype[Any], strides: Strides) -> Array:
    """An array with a real shape and real strides, over address space that is never touched."""
    size, offset = extent(shape, strides, dtype.itemsize)
    # A large one is not kept, since it would count against the limits of the process for good.
    reserve = _SMALL_RESERVE if size <= len(_SMALL_RESERVE) else _reserve(size)
    return np.ndarray(shape, dtype, reserve, offset, strides)


def broadcast_dummy(meta: ArrayMeta) -> Array:
    """An array of the real shape, all of whose entries are one zero in memory."""
    return dummy_array(meta.shape, meta.dtype, (0,) * len(meta.shape))


def empty_dummy(meta: ArrayMeta) -> Array:
    return np.empty(0, meta.dtype)


Filling = Callable[[ArrayMeta], Array]


def _varied(meta: ArrayMeta) -> Array:
    rng = np.random.default_rng(0)
    if meta.dtype.kind in "fc":
        real, imaginary = 4 * rng.standard_normal((2, *meta.shape))
        return np.asarray(real + 1j * imaginary if meta.dtype.kind == "c" else real)
    return np.asarray(rng.integers(0, 2 if meta.dtype.kind == "b" else 3, meta.shape))


def _rising(meta: ArrayMeta) -> Array:
    return np.arange(1, np.prod(meta.shape, dtype=int) + 1).reshape(meta.shape)


FILLINGS: tuple[Filling, ...] = (_varied, _rising, lambda meta: np.zeros((), meta.dtype))


def filled_dummy(filling: Filling, meta: ArrayMeta) -> Component:
    """A read-only array with the shape and layout of `meta`, and values from `filling`."""
    shape, dtype, strides = meta.shape, meta.dtype, meta.strides
    if strides is None or 0 in shape:
        strides = dense_strides(shape, dtype.itemsize)
    if overlaps_itself(shape, strides, dtype.itemsize):
        return np.broadcast_to(filling(meta).astype(dtype).flat[0], shape)
    array = empty_as(dummy_array(shape, dtype, strides), np.empty)
    array[...] = filling(meta)
    array.flags.writeable = False
    return array[()] if meta.scalar else array
