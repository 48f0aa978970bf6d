"""A bounded pool of buffers, since page faults on fresh memory cost as much as the arithmetic.

Any thread may use it. Nothing is ever handed back: a buffer is free when no array refers to it, so
memory that a user, a view or a DLPack consumer can see is not reused. It keeps no more free memory than
its users have had in use at once, and every pool is emptied when an allocation fails.
"""

import math
import operator
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .._ir.types import Array, Component, DType, Shape
from .ownership import holders, is_exclusive
from .waiting import locked

TOTAL_BYTES = 2**29
"""The most memory that the pools of one ParallelDevice may keep."""
ALIGNMENT = 64

_SMALLEST = 2**16
_LEAST_SPARE = 2**24
"""This much free memory may be kept, however little has been in use."""
_MOST_IDLE_REQUESTS = 64
"""A buffer is dropped once it has gone unused for this many requests per thread."""


class _PooledBuffer:
    __slots__ = ("buffer", "offset", "request", "thread")

    def __init__(self, size: int) -> None:
        self.buffer = np.empty(size, np.uint8)
        self.offset = -self.buffer.ctypes.data % ALIGNMENT
        self.request = self.thread = 0
        """The number and the thread of the last request that used the buffer."""

    def is_free(self) -> bool:
        return holders([self.buffer]) == 2


class BufferPool:
    """Allocates arrays from reusable buffers, of which it keeps at most `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.RLock()
        self._entries: dict[int, list[_PooledBuffer]] = {}
        """The buffers, by size. There are eight sizes between one power of two and the next."""
        self._threads: set[int] = set()
        self._requests = 0
        self._spare = _LEAST_SPARE
        """The most bytes that have been in use at once, and so may be kept free."""
        _pools.add(weakref.ref(self, _pools.discard))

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
            self._evict(self._capacity - size)
            found = _PooledBuffer(size)
            self._entries.setdefault(size, []).append(found)
        array = np.ndarray(shape, dtype, found.buffer, found.offset)
        self._requests += 1
        self._threads.add(thread)
        found.request, found.thread = self._requests, thread
        if not self._requests % _MOST_IDLE_REQUESTS:
            self._evict(self._capacity)
        return array

    def _evict(self, room: int) -> None:
        """Keep only recently used buffers: at most `room` bytes in all, of which at most `_spare` are free."""
        oldest, spare = self._requests - _MOST_IDLE_REQUESTS * len(self._threads), self._spare
        recent = [entry for entries in self._entries.values() for entry in entries if entry.request >= oldest]
        kept: dict[int, list[_PooledBuffer]] = {}
        for entry in sorted(recent, key=operator.attrgetter("request"), reverse=True):
            if entry.is_free():
                if len(entry.buffer) > spare:
                    continue
                spare -= len(entry.buffer)
            room -= len(entry.buffer)
            if room >= 0:
                kept.setdefault(len(entry.buffer), []).append(entry)
        self._entries = kept


_pools: set[weakref.ref[BufferPool]] = set()


def release_pools() -> None:
    """Empty the buffer pool of every device in this process. The caller must not hold any pool's lock."""
    for reference in _pools.copy():
        if (pool := reference()) is not None:
            pool.clear()


T = TypeVar("T")


def retrying_pure(function: Callable[..., T], /, *args: object) -> T:
    """Call a function that has no side effects. After a MemoryError, empty the pools and call it once more."""
    try:
        return function(*args)
    except MemoryError:
        release_pools()
    return function(*args)
