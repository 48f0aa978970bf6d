"""A bounded pool of buffers, since page faults on fresh memory cost as much as the arithmetic.

Any thread may use it. Nothing is ever handed back: a buffer is free when no array refers to it, so
memory that a user, a view or a DLPack consumer can see is not reused.
"""

import math
import threading

import numpy as np

from .._ops.ownership import is_exclusive, is_unreferenced
from .._program.types import Array, Component, DType, Shape
from .._runtime.waiting import locked

TOTAL_BYTES = 2**29
"""What one ParallelDevice may keep."""
ALIGNMENT = 64

_SMALLEST = 2**17
_PATIENCE = 64
"""A buffer is let go once this many requests for each thread have passed it over."""


class Pool:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.RLock()
        self._buffers: list[Array] = []
        """Least recently used first."""
        self._notes: list[tuple[int, int, int]] = []
        """For each buffer: the request and the thread that last used it, and the offset that aligns it."""
        self._threads: set[int] = set()
        self._requests = 0

    def clear(self) -> None:
        locked(self._lock, self._forget)

    def _forget(self) -> None:
        self._buffers, self._notes, self._threads = [], [], set()

    def holds(self, buffer: object) -> bool:
        return id(buffer) in map(id, reversed(self._buffers))

    def is_exclusive(self, box: list[Component], position: int) -> bool:
        """Whether only ``box[position]``, and perhaps the pool, can reach that array's memory."""
        return locked(self._lock, is_exclusive, box, position, self.holds)

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        """Like ``np.empty``."""
        size = math.prod(shape) * dtype.itemsize + ALIGNMENT
        if not _SMALLEST <= size <= self._capacity:
            return np.empty(shape, dtype)
        return locked(self._lock, self._take, shape, dtype, size, threading.get_ident())

    def _take(self, shape: Shape, dtype: DType, size: int, thread: int) -> Array:
        self._requests += 1
        self._threads.add(thread)
        if (position := self._find(size, thread)) is not None:
            buffer, offset = self._buffers[position], self._notes[position][2]
            del self._buffers[position], self._notes[position]
        else:
            excess = sum(map(len, self._buffers)) + size - self._capacity
            while excess > 0:
                excess -= len(self._buffers[0])
                del self._buffers[0], self._notes[0]
            buffer = np.empty(size, np.uint8)
            offset = -buffer.ctypes.data % ALIGNMENT
        self._buffers += [buffer]
        self._notes += [(self._requests, thread, offset)]
        while self._requests - self._notes[0][0] > _PATIENCE * len(self._threads):
            del self._buffers[0], self._notes[0]
        return np.ndarray(shape, dtype, buffer, offset)

    def _find(self, size: int, thread: int) -> int | None:
        """A free buffer that fits. The one that this thread used last may still be in its core's cache."""
        buffers, found = self._buffers, None
        for position in range(len(buffers) - 1, -1, -1):
            if size <= len(buffers[position]) <= size + size // 8 and is_unreferenced(buffers, position):
                if self._notes[position][1] == thread:
                    return position
                found = position
        return found
