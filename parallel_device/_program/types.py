"""The names that annotations use."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Shape = tuple[int, ...]
Strides = tuple[int, ...]
DType = np.dtype[Any]
Array = np.ndarray[Any, Any]
"""One of NumPy's own arrays."""
Component: TypeAlias = Any
"""One device's array or scalar. Its class is the back end's business."""
Number = bool | int | float | complex | np.generic
Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
"""The arguments of a NumPy call, which may be anything."""
