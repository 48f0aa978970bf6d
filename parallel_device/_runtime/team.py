"""The team: threads that share the work of one op. One thread at a time leads it, and works too."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .._program.types import Array, DType, Shape

T = TypeVar("T")


class Team:
    def __init__(self, size: int, allocate: Callable[[Shape, DType], Array]) -> None:
        self.size = size
        """How many threads work, the leader among them."""
        self.allocate = allocate
        """Like ``np.empty``, from the buffer pool."""
        self._pool = ThreadPoolExecutor(size)

    def map(self, task: Callable[[int], T], count: int) -> list[T]:
        """``[task(number) for number in range(count)]``, each in a copy of the leader's context.

        Threads claim the next number as they finish. Once all have stopped, it raises the error of the lowest.
        """
        futures = [self._pool.submit(contextvars.copy_context().run, task, number) for number in range(count)]
        return [future.result() for future in futures]

    def close(self) -> None:
        """End the threads, and wait for that."""
        self._pool.shutdown()
