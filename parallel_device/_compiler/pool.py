"""A bounded pool of buffers, since page faults on fresh memory cost as much as the arithmetic.

A pool belongs to whoever holds its slot's execution mutex. Nothing is ever handed back: a buffer is
free when no array refers to it, so memory that a user, a view or a DLPack consumer can see is not reused.
"""

import math
from typing import Any

import numpy as np

from .._ops.ownership import is_unreferenced
from .._program.types import Array, Shape

TOTAL_BYTES = 2**29
"""What the pools of one ParallelDevice may keep between them."""

_SMALLEST = 2**17
_MOST_BUFFERS = 48
_PATIENCE = 64
"""A buffer that this many requests have passed over is let go."""
_ALIGNMENT = 64


class Pool:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._buffers: list[Array] = []
        """Least recently used first."""
        self._notes: list[tuple[int, int]] = []
        """For each buffer: the request that last used it, and the offset that aligns it."""
        self._requests = 0
        self._bytes = 0

    def holds(self, buffer: Any) -> bool:
        return any(each is buffer for each in self._buffers)

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Like ``np.empty``."""
        size = math.prod(shape) * dtype.itemsize + _ALIGNMENT
        if not _SMALLEST <= size <= self._capacity:
            return np.empty(shape, dtype)
        self._requests += 1
        buffers, notes = self._buffers, self._notes
        for position in range(len(buffers) - 1, -1, -1):
            if size <= len(buffers[position]) <= size + size // 8 and is_unreferenced(buffers, position):
                buffer, offset = buffers.pop(position), notes.pop(position)[1]
                break
        else:
            self._trim(self._capacity - size)
            buffer = np.empty(size, np.uint8)
            offset = -buffer.ctypes.data % _ALIGNMENT
            self._bytes += size
        buffers.append(buffer)
        notes.append((self._requests, offset))
        self._trim(self._capacity)
        return np.ndarray(shape, dtype, buffer, offset)

    def _trim(self, limit: int) -> None:
        buffers, notes = self._buffers, self._notes
        while buffers and (
            self._bytes > limit or len(buffers) > _MOST_BUFFERS or self._requests - notes[0][0] > _PATIENCE
        ):
            self._bytes -= len(buffers.pop(0))
            del notes[0]
