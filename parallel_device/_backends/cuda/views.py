"""Views that CuPy lacks, such as ``getfield``. NumPy says where their elements lie, so nothing is copied."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._program.layout import hollow
from ..._program.types import Array, Component


def view_as_numpy_would(array: Component, take: Callable[[Array], Any]) -> Component:
    source = hollow(array.shape, array.dtype, array.strides)
    view = np.asarray(take(source))
    if view.size and not np.may_share_memory(view, source):
        raise ValueError("This view would be a copy in the layout that its base has on the GPU. Copy the base first.")
    offset = view.ctypes.data - source.ctypes.data if view.size else 0
    return type(array)(view.shape, view.dtype, array.data + offset, view.strides)
