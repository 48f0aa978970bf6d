"""A bounded pool of buffers, since page faults on fresh memory cost as much as the arithmetic.

Any thread may use it. Nothing is ever handed back: a buffer is free when no array refers to it, so
memory that a user, a view or a DLPack consumer can see is not reused. It keeps no more free memory than
its users have had in use at once, and every pool is emptied when an allocation fails.
"""

import math
import operator
import sys
import threading

import numpy as np

from .._ops.ownership import is_exclusive
from .._ops.retry import retrying_pure
from .._program.pools import register_pool
from .._program.types import Array, Component, DType, Shape
from .._runtime.waiting import locked

TOTAL_BYTES = 2**29
"""What one ParallelDevice may keep."""
ALIGNMENT = 64

_SMALLEST = 2**16
_LEAST_SPARE = 2**24
"""This much free memory may be kept, however little has been in use."""
_PATIENCE = 64
"""A buffer is let go once this many requests for each thread have passed it over."""


class _Entry:
    __slots__ = ("buffer", "offset", "request", "thread")

    def __init__(self, size: int) -> None:
        self.buffer = np.empty(size, np.uint8)
        self.offset = -self.buffer.ctypes.data % ALIGNMENT
        self.request = self.thread = 0
        """The last that used it."""

    def is_free(self) -> bool:
        return sys.getrefcount(self.buffer) == _FREE


def _references_when_free() -> int:
    """Interpreters count their own temporary references differently, so the count is measured."""
    entry = _Entry(1)
    return sys.getrefcount(entry.buffer)


_FREE = _references_when_free()


class Pool:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.RLock()
        self._entries: dict[int, list[_Entry]] = {}
        """By size. There are eight sizes between one power of two and the next."""
        self._threads: set[int] = set()
        self._requests = 0
        self._spare = _LEAST_SPARE
        """The most bytes that have been in use at once, and so may be kept free."""
        register_pool(self.clear)

    def clear(self) -> None:
        locked(self._lock, self._forget)

    def _forget(self) -> None:
        self._entries, self._threads, self._spare = {}, set(), _LEAST_SPARE

    def holds(self, buffer: Array) -> bool:
        # Each small write into a large array asks, and a comprehension would take twice as long.
        for entry in self._entries.get(buffer.nbytes, ()):  # noqa: SIM110
            if entry.buffer is buffer:
                return True
        return False

    def is_exclusive(self, box: list[Component], position: int) -> bool:
        """Whether only ``box[position]``, and perhaps the pool, can reach that array's memory."""
        return locked(self._lock, is_exclusive, box, position, self.holds)

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        """Like ``np.empty``."""
        return retrying_pure(self._allocate, shape, dtype)

    def _allocate(self, shape: Shape, dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST:
            return np.empty(shape, dtype)
        size += -size % (1 << size.bit_length() - 4) + ALIGNMENT
        if size > self._capacity:
            return np.empty(shape, dtype)
        return locked(self._lock, self._take, shape, dtype, size)

    def _take(self, shape: Shape, dtype: DType, size: int) -> Array:
        thread, found = threading.get_ident(), None
        for entry in self._entries.get(size, ()):
            if entry.is_free():
                found = entry
                if entry.thread == thread:  # It may still be in this core's cache.
                    break
        if found is None:
            used = [len(each.buffer) for entries in self._entries.values() for each in entries if not each.is_free()]
            self._spare = max(self._spare, sum(used) + size)
            self._keep(self._capacity - size)
            found = _Entry(size)
            self._entries.setdefault(size, []).append(found)
        array = np.ndarray(shape, dtype, found.buffer, found.offset)
        self._requests += 1
        self._threads.add(thread)
        found.request, found.thread = self._requests, thread
        if not self._requests % _PATIENCE:
            self._keep(self._capacity)
        return array

    def _keep(self, room: int) -> None:
        """Let go of all but the recently used buffers that fit in some bytes, and if free, in the spare ones."""
        oldest, spare = self._requests - _PATIENCE * len(self._threads), self._spare
        recent = [entry for entries in self._entries.values() for entry in entries if entry.request >= oldest]
        kept: dict[int, list[_Entry]] = {}
        for entry in sorted(recent, key=operator.attrgetter("request"), reverse=True):
            if entry.is_free():
                if len(entry.buffer) > spare:
                    continue
                spare -= len(entry.buffer)
            room -= len(entry.buffer)
            if room >= 0:
                kept.setdefault(len(entry.buffer), []).append(entry)
        self._entries = kept
