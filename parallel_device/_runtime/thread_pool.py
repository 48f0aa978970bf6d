"""The thread pool: helper threads that share the work of one op with the calling thread, the leader.

One thread at a time leads a pool. The helpers touch only the tasks that they claim.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from .._ir.types import Array, DType, Shape
from .._native.core import NativePool
from .slot import current

T = TypeVar("T")


class _Tasks(Generic[T]):
    """The shared state of one `ThreadPool.map`: its unclaimed tasks, results and errors."""

    def __init__(self, task: Callable[[int], T], count: int) -> None:
        self.task, self.context, self.slot = task, contextvars.copy_context(), current.slot
        self.unclaimed = list(range(count - 1, -1, -1))
        self.results: dict[int, T] = {}
        self.errors: dict[int, BaseException] = {}

    def work(self, catch: type[BaseException]) -> None:
        """Run tasks until none is left. They are claimed in order, so all below a failed one still finish."""
        while True:
            try:
                number = self.unclaimed.pop()
            except IndexError:
                return
            try:
                self.results[number] = self.context.copy().run(self.task, number)
            except catch as error:
                self.errors[number] = error
                self.unclaimed.clear()


class ThreadPool(NativePool):
    """Runs tasks on `size` threads, the caller's included. The helpers start on first use."""

    def __init__(self, size: int, allocate: Callable[[Shape, DType], Array]) -> None:
        self.allocate = allocate
        """Like ``np.empty``, from the buffer pool."""
        self._work: Callable[[], None] | None = None
        self._helpers: list[threading.Thread] = []
        self._unstarted = list(range(size - 1, 0, -1))
        self._working = [threading.Lock() for _ in range(size)]
        """One lock per helper, held for as long as the helper can see a job."""
        self._is_closed = False

    def map(self, task: Callable[[Any], T], items: Sequence[object]) -> list[T]:
        """``[task(item) for item in items]``, each in a copy of the leader's context.

        Threads claim items in order. Once all threads have stopped, the error of the first failed item is raised.
        """
        count = len(items)
        if count < 2 or self.size < 2 or self.is_busy:
            return [contextvars.copy_context().run(task, item) for item in items]
        self.start()
        tasks = _Tasks(lambda number: task(items[number]), count)

        def work() -> None:
            current.slot = tasks.slot
            tasks.work(BaseException)
            current.slot = None

        try:
            self.is_busy, self._work = True, work
            self.call(min(count, self.size))
            tasks.work(Exception)
        finally:
            try:
                self._dismiss(tasks)
            except BaseException:  # After Ctrl-C too, no task may go on writing behind the caller's back.
                self._dismiss(tasks)
                raise
        if tasks.errors:
            try:
                raise tasks.errors[min(tasks.errors)]
            finally:
                tasks.errors.clear()  # Their tracebacks refer to the job, and the cycle would keep the task's arrays.
        return [tasks.results[number] for number in range(count)]

    def close(self) -> None:
        """End the threads, and wait for that. Afterwards the leader works alone."""
        self._is_closed = True
        self.call(self.size)
        for helper in self._helpers:
            if helper.is_alive() and helper is not threading.current_thread():
                helper.join()

    def _dismiss(self, tasks: _Tasks[T]) -> None:
        """Wait for the helpers that are inside a job. One that wakes later finds none."""
        self._work = None
        tasks.unclaimed.clear()
        for lock in self._working:
            with lock: pass  # noqa: E701 # fmt: skip
        self.is_busy = False

    def start(self) -> None:
        """Start the helpers that are missing."""
        while self._unstarted and not self._is_closed:
            worker = self._unstarted.pop()  # Taken first, since a finaliser may call this again from any line below.
            helper = threading.Thread(target=self._help, args=(worker,), name="parallel_device pool", daemon=True)
            self._helpers.append(helper)
            with contextlib.suppress(RuntimeError):  # If the system has no thread to spare, the others do its share.
                helper.start()
        self.has_helpers = True

    def _help(self, worker: int) -> None:
        while not self._is_closed:
            self.wait(worker)
            with self._working[worker]:
                if (work := self._work) is not None:
                    work()
                del work
