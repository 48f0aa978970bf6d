"""The worker thread of one slot.

Any thread may put work in the inbox. The slot belongs to whoever holds the execution mutex: the worker,
or a caller that runs a small op itself while the devices are idle.
"""

import contextlib
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from .slot import Slot, current

T = TypeVar("T")

IDLE_SECONDS = 1.0
"""A worker with nothing to do for this long gives pooled buffers back."""


class Worker(Generic[T]):
    """Runs one slot's work, in order, under its execution mutex."""

    def __init__(self, slot: Slot, execute: Callable[[T], Callable[[], None]], rest: Callable[[], None]) -> None:
        """`execute` returns a final report, which is called after the mutex is released. `rest` frees cached memory."""
        self.inbox: SimpleQueue[T | None] = SimpleQueue()
        self.execution_mutex = threading.Lock()
        self._slot = slot
        self._execute = execute
        self._rest = rest
        self._setup: SimpleQueue[BaseException | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._main, name=f"parallel_device {slot.name}", daemon=True)

    def start(self) -> None:
        """Start the thread, and raise what setting up its device raised."""
        self._thread.start()
        if (error := self._setup.get()) is not None:
            raise error

    def join(self) -> None:
        """Wait for the thread to reach a `None` in its inbox."""
        if self._thread.is_alive():
            self._thread.join()

    def _main(self) -> None:
        current.slot = self._slot
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._slot.activate())
            except BaseException as error:
                self._setup.put(error)
                return
            self._setup.put(None)
            while self._serve():
                pass
            self._rest()

    def _serve(self) -> bool:
        """Run the next piece of work. False once told to stop."""
        try:
            work = self.inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            self._rest()
            work = self.inbox.get()
        if work is None:
            return False
        with self.execution_mutex:
            report = self._execute(work)
        # The last report may make the devices idle, and a caller then waits for the mutex while it holds the
        # dispatch lock. A finaliser on this thread may want that lock, so the mutex has to be free by then.
        del work
        report()
        return True
