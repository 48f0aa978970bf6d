"""Views of CuPy's arrays. For those that CuPy lacks, such as ``getfield``, NumPy says where the elements lie."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..._ir.program import View
from ..._ir.types import Array, Component
from ..._ops.dummy_arrays import dummy_array


def view_as_numpy_would(cupy: Any, array: Component, take: Callable[[Array], Any]) -> Component:
    """The view that `take` gives in NumPy. It has no `base`; its memory refers to `array`, so no write reuses that."""
    source = dummy_array(array.shape, array.dtype, array.strides)
    view = np.asarray(take(source))
    if view.size and not np.may_share_memory(view, source):
        raise ValueError("This view would be a copy in the layout that its base has on the GPU. Copy the base first.")
    offset = view.ctypes.data - source.ctypes.data if view.size else 0
    memory = cupy.cuda.UnownedMemory(array.data.mem.ptr, array.data.mem.size, array, array.device.id)
    pointer = cupy.cuda.MemoryPointer(memory, array.data.ptr - memory.ptr + offset)
    return cupy.ndarray(view.shape, view.dtype, pointer, view.strides)


def take_view(cupy: Any, array: Component, view: View, index: int) -> Component:
    """``view(array, index)``, by CuPy if it can."""
    if view.function is not np.lib.stride_tricks.sliding_window_view:  # CuPy's keeps no reference to its base.
        try:
            result = view(array, index)
        except (TypeError, ValueError, AttributeError, NotImplementedError):
            pass
        else:  # CuPy's ravel may leave gaps.
            return result.copy() if view.function is np.ravel and not result.flags.c_contiguous else result
    return view_as_numpy_would(cupy, array, partial(view, index=index))
