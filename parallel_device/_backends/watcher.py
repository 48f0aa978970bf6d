"""The thread that reports a slot's steps once its stream has finished them.

The worker hands each batch over and goes on to the next. It cannot do the waiting itself: the next batch may block,
in a function or a collective, until somebody has heard of this one.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import NamedTuple

from .._runtime.exceptions import caught
from .._runtime.slot import current
from .._runtime.step import Step
from .slot import LocalSlot, Report


class Enqueued(NamedTuple):
    """A batch that the worker has finished with, and the device perhaps not."""

    wait: Callable[[], object]
    """Returns once the device has finished it, or raises what went wrong."""
    memory: list[object]
    """That of its inputs."""
    report: Report
    steps: list[Step]
    began: float


class Watcher:
    def __init__(self, slot: LocalSlot) -> None:
        self.inbox: SimpleQueue[Enqueued | None] = SimpleQueue()
        self._slot = slot
        self._free_since = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context that ends once all that was put in the inbox has been reported."""
        thread = threading.Thread(target=self._main, name=f"parallel_device {self._slot.name} watcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.inbox.put(None)
            thread.join()

    def _main(self) -> None:
        current.slot = self._slot  # A callback or finaliser that waits for the device would wait for itself.
        with self._slot.selected():
            while self._serve():
                pass

    def _serve(self) -> bool:
        """Report the next batch. False once told to stop."""
        if (batch := self.inbox.get()) is None:
            return False
        index = self._slot.index
        if (error := caught(Exception, batch.wait)) is not None:
            for step in batch.steps:  # Nothing tells which of them was at fault.
                step.fail(index, step.errors.get(index, error))
        batch.memory.clear()
        # The time that it spent behind earlier batches is not its own.
        began, self._free_since = max(batch.began, self._free_since), time.perf_counter()
        batch.report(index, batch.steps, began)
        return True
