"""Native jobs for a team: the memory that its threads share, and the leader's side of it. It needs no llvmlite.

The *board* is rows of 64-bit words: one for the job, then one for each seat. `driver.py` is the code that reads it.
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


class Job(enum.IntEnum):
    NUMBER = 0
    """It changes whenever the helpers should look up."""
    SEATS = 1
    KERNEL = 2
    ARGS = 3
    SCRATCH = 4
    SCRATCH_BYTES = 5
    """For each seat."""
    UNFINISHED = 8
    FLAGS = 9


class Seat(enum.IntEnum):
    TILES = 0
    """Its unclaimed tiles: the first in the low half, and the end in the high half."""
    IS_ASLEEP = 8
    IS_CALLED = 9
    """Python has a task for it."""
    BELL = 10
    """The lock that it sleeps on."""
    SPINS = 11
    YIELDS = 12
    """Whether it offers its core to other threads while it spins."""


class Driver(NamedTuple):
    """The compiled functions of `driver.py`, which all teams share."""

    lead: Callable[[int, int, bytes, int, int, int], int]
    serve: Callable[[int, int], None]
    call: Callable[[int, int], None]
    spins: tuple[int, int]
    """How many turns a thread spins before it sleeps: without yielding, and with."""
    owner: object


_new_lock = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("PyThread_free_lock", ctypes.pythonapi))


def _free(bells: list[int]) -> None:
    for bell in bells:
        _free_lock(bell)


class Crew:
    """A team's `Room` in native code, where helpers run kernels without the GIL. One thread at a time leads it."""

    def __init__(self, driver: Driver, size: int) -> None:
        self._driver, self._size = driver, size
        self._memory, self._scratch = Scratch(), Scratch()
        self._board = self._memory.reserve(8 * ROW * (size + 1))
        board = self._memory.view(0, ROW * (size + 1), np.dtype(np.uint64)).reshape(-1, ROW)
        bells = [_new_lock() for _ in range(size)]
        if not all(bell and _acquire(bell, 0) for bell in bells):
            raise MemoryError(f"Could not allocate {size} locks.")
        weakref.finalize(self, _free, bells).atexit = False
        board[...] = 0
        board[0, Job.SEATS], board[1:, Seat.BELL] = size, bells
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        for seat, row in enumerate(board[1:]):
            # A leader that yielded to another process would hold up the program for a whole time slice.
            yields = seat > 0 or size > cores
            row[Seat.YIELDS], row[Seat.SPINS] = yields, driver.spins[yields]

    def wait(self, seat: int) -> None:
        self._driver.serve(self._board, seat)

    def call(self, seats: int) -> None:
        self._driver.call(self._board, seats)

    def run(self, kernel: int, args: bytes, tiles: int, scratch_bytes: int) -> int:
        """Run the machine code at an address on every tile, and return what the calls return, OR-ed."""
        scratch = self._scratch.reserve(scratch_bytes * self._size)
        return self._driver.lead(self._board, kernel, args, tiles, scratch, scratch_bytes)
