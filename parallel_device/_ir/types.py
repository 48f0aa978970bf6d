"""Type aliases used throughout the package."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Shape = tuple[int, ...]
Strides = tuple[int, ...]
DType = np.dtype[Any]
Array = np.ndarray[Any, Any]
"""A NumPy array, as opposed to a tensor or another library's array."""
Component: TypeAlias = Any
"""One device's array or scalar. Its class depends on the back end."""
Number = bool | int | float | complex | np.generic
Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
"""The arguments of a NumPy call, which may be anything."""
