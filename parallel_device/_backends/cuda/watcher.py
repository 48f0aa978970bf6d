"""The watcher thread, which reports a slot's steps once its stream has finished them.

The worker hands each batch to the watcher, which then owns it, and goes on to the next. The worker cannot wait itself:
the next batch may block, in a function or a collective, until this one has been reported.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import NamedTuple

from ..._executor.local_slot import LocalSlot, Report
from ..._runtime.exceptions import caught
from ..._runtime.slot import current
from ..._runtime.step import Step


class Enqueued(NamedTuple):
    """A batch that the worker has put on the stream, and that the GPU may still be running."""

    wait: Callable[[], object]
    """Returns once the device has finished it, or raises what went wrong."""
    memory: list[object]
    """The memory of the batch's inputs, held until the GPU has finished."""
    report: Report
    steps: list[Step]
    began: float


class Watcher:
    """Waits for the batches in `inbox`, in order, and reports each."""

    def __init__(self, slot: LocalSlot) -> None:
        self.inbox: SimpleQueue[Enqueued | None] = SimpleQueue()
        self._slot = slot
        self._free_since = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context that runs the thread. Leaving it waits until every batch in the inbox has been reported."""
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
            while (batch := self.inbox.get()) is not None:
                self._report(batch)
                del batch  # An idle watcher must not keep the last steps' arrays alive.

    def _report(self, batch: Enqueued) -> None:
        index = self._slot.index
        if (error := caught(Exception, batch.wait)) is not None:
            for step in batch.steps:  # Nothing tells which of them was at fault.
                step.fail(index, step.errors.get(index, error))
        batch.memory.clear()
        # The time that it spent behind earlier batches is not its own.
        began, self._free_since = max(batch.began, self._free_since), time.perf_counter()
        batch.report(index, batch.steps, began)
