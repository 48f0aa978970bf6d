"""The buffer pool: freed memory that NumPy is given again, since page faults cost as much as the arithmetic.

Any thread may use it. The arrays own their memory, which comes back to the pool when the last reference goes. Every
pool is emptied when an allocation fails.
"""

import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .._ir.types import Array, DType, Shape
from .._native.core import Allocator

T = TypeVar("T")

TOTAL_BYTES = 2**29
"""The most free memory that one ParallelDevice may keep."""
ALIGNMENT = 64


class BufferPool(Allocator):
    def __init__(self, capacity: int) -> None:
        _pools.add(weakref.ref(self, _pools.discard))

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        """Like ``np.empty``."""
        return retrying_pure(self.call, np.empty, shape, dtype)


_pools: set[weakref.ref[BufferPool]] = set()


def release_pools() -> None:
    """Empty the buffer pool of every device in this process. The caller must not hold any pool's lock."""
    for reference in _pools.copy():
        if (pool := reference()) is not None:
            pool.clear()


def retrying_pure(function: Callable[..., T], /, *args: object) -> T:
    """Call a function that has no side effects. After a MemoryError, empty the pools and call it once more."""
    try:
        return function(*args)
    except MemoryError:
        release_pools()
    return function(*args)
