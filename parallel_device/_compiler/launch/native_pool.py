"""Native jobs for a thread pool: the memory that its threads share, and the leader's side of it. It needs no llvmlite.

The shared state is rows of 64-bit words: one for the job, then one for each worker. `codegen/thread_pool.py` reads it.
"""

import ctypes
import enum
import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .addresses import Scratch

ROW = 16
"""Words in a row. Cores fetch cache lines in pairs, so rows that are this long are never shared by accident."""


class JobWord(enum.IntEnum):
    NUMBER = 0
    """It changes whenever the helpers should look up."""
    WORKERS = 1
    KERNEL = 2
    ARGS = 3
    SCRATCH = 4
    SCRATCH_BYTES = 5
    """For each worker."""
    UNFINISHED = 8
    FLAGS = 9


class WorkerWord(enum.IntEnum):
    TILES = 0
    """Its unclaimed tiles: the first in the low half, and the end in the high half."""
    IS_ASLEEP = 8
    IS_CALLED = 9
    """Python has a task for it."""
    WAKE_UP = 10
    """The lock that it sleeps on."""
    SPINS = 11
    YIELDS = 12
    """Whether it offers its core to other threads while it spins."""


class PoolCode(NamedTuple):
    """The compiled functions of `codegen/thread_pool.py`, which all thread pools share."""

    lead: Callable[[int, int, bytes, int, int, int], int]
    serve: Callable[[int, int], None]
    call: Callable[[int, int], None]
    spins: tuple[int, int]
    """How many turns a thread spins before it sleeps: without yielding, and with."""
    owner: object


_new_lock = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("PyThread_free_lock", ctypes.pythonapi))


def _free(wake_ups: list[int]) -> None:
    for wake_up in wake_ups:
        _free_lock(wake_up)


class NativePool:
    """A native `WaitingRoom`, where a pool's helpers run kernels without the GIL. One thread at a time leads it."""

    def __init__(self, code: PoolCode, size: int) -> None:
        self._code, self._size = code, size
        self._memory, self._scratch = Scratch(), Scratch()
        self._state = self._memory.reserve(8 * ROW * (size + 1))
        state = self._memory.view(0, ROW * (size + 1), np.dtype(np.uint64)).reshape(-1, ROW)
        wake_ups = [_new_lock() for _ in range(size)]
        if not all(wake_up and _acquire(wake_up, 0) for wake_up in wake_ups):
            raise MemoryError(f"Could not allocate {size} locks.")
        weakref.finalize(self, _free, wake_ups).atexit = False
        state[...] = 0
        state[0, JobWord.WORKERS], state[1:, WorkerWord.WAKE_UP] = size, wake_ups
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        for worker, row in enumerate(state[1:]):
            # A leader that yielded to another process would hold up the program for a whole time slice.
            yields = worker > 0 or size > cores
            row[WorkerWord.YIELDS], row[WorkerWord.SPINS] = yields, code.spins[yields]

    def wait(self, worker: int) -> None:
        self._code.serve(self._state, worker)

    def call(self, workers: int) -> None:
        self._code.call(self._state, workers)

    def run(self, kernel: int, args: bytes, tiles: int, scratch_bytes: int) -> int:
        """Run the machine code at an address on every tile, and return what the calls return, OR-ed."""
        scratch = self._scratch.reserve(scratch_bytes * self._size)
        return self._code.lead(self._state, kernel, args, tiles, scratch, scratch_bytes)
