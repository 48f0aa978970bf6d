"""The worker thread of one slot.

Any thread may put batches in the inbox. The runner and its buffers belong to whoever holds the
execution mutex: the worker, or a caller that runs a small op itself while the devices are idle.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from .._program.program import Path, follow
from .step import Slot, Step, current
from .waiting import locked

IDLE_SECONDS = 1.0
"""A worker with nothing to do for this long gives its pooled buffers back."""

Report = Callable[[int, list[Step], float], None]
"""Told a slot's index, steps that it has finished, in order, and when it began them."""


class Runner(Protocol):
    """Executes steps on one slot."""

    def run(self, steps: list[Step], finish: Callable[[list[Step]], None]) -> None:
        """Run the steps, recording failures on them, and pass each to `finish`, in order."""

    def compute(self, step: Step) -> None:
        """Run one step in the calling thread's context, and raise what it raises."""

    def rest(self) -> None:
        """Let go of cached memory."""


class Worker(Protocol):
    """What the dispatcher needs of a slot's executor, in this process or another."""

    inbox: SimpleQueue[Any]

    def start(self) -> None: ...

    def stop(self) -> None:
        """End the worker once it has reported every step, and wait for that."""

    def read(self, parts: Sequence[tuple[Any, Path]]) -> list[Any]:
        """The arrays behind finished components, seen through their views."""

    def unreported_loss(self) -> Exception | None:
        """The error, once, if the device was lost while it had nothing to do."""


class DeviceThread:
    """Runs one slot's steps, in order, under its execution mutex."""

    def __init__(self, slot: Slot, runner: Runner, report: Report) -> None:
        self.inbox: SimpleQueue[list[Step] | None] = SimpleQueue()
        self.execution_mutex = threading.Lock()
        self._slot = slot
        self._runner = runner
        self._report = report
        self._began = 0.0
        self._unfinished = 0
        self._last: list[Step] = []
        self._setup: SimpleQueue[BaseException | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._main, name=f"parallel_device {slot.device.name}", daemon=True)

    def start(self) -> None:
        """Start the thread, and raise what setting up its device raised."""
        self._thread.start()
        if (error := self._setup.get()) is not None:
            raise error

    def stop(self) -> None:
        self.inbox.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def read(self, parts: Sequence[tuple[Any, Path]]) -> list[Any]:
        with self._slot.device._selected():
            return [follow(part, path, self._slot.index) for part, path in parts]

    def unreported_loss(self) -> None:
        """A thread cannot be lost."""

    def run_here(self, step: Step) -> None:
        """Run a step on the calling thread. The devices must be idle."""
        locked(self.execution_mutex, self._runner.compute, step)

    def _main(self) -> None:
        current.slot = self._slot
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._slot.device.activate())
            except BaseException as error:
                self._setup.put(error)
                return
            self._setup.put(None)
            while self._serve():
                pass
            self._runner.rest()

    def _serve(self) -> bool:
        """Run everything that has arrived. False once told to stop."""
        try:
            batch = self.inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            with self.execution_mutex:
                self._runner.rest()
            batch = self.inbox.get()
        steps: list[Step] = []
        while batch is not None:  # Batches that have queued up fuse as one.
            steps += batch
            if self.inbox.empty():
                break
            batch = self.inbox.get()
        if steps:
            self._unfinished = len(steps)
            with self.execution_mutex:
                self._began = time.perf_counter()
                self._runner.run(steps, self._finish)
            # The last report may make the devices idle, and a caller then waits for the mutex while it holds the
            # dispatch lock. A finaliser on this thread may want that lock, so the mutex has to be free by then.
            last, self._last = self._last, []
            self._publish(last)
        return batch is not None

    def _finish(self, steps: list[Step]) -> None:
        self._unfinished -= len(steps)
        if self._unfinished:
            self._publish(steps)
        else:
            self._last = steps

    def _publish(self, steps: list[Step]) -> None:
        index = self._slot.index
        for step in steps:
            step.release(index)
        self._report(index, steps, self._began)
        self._began = time.perf_counter()
