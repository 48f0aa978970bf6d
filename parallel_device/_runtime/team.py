"""The team: threads that share the work of one op. One thread at a time leads it, and works too."""

import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from .._program.types import Array, DType, Shape
from .slot import current

T = TypeVar("T")


class Room(Protocol):
    """Where helpers wait for Python's tasks. Their seats are numbered from 1, since the leader has seat 0."""

    def wait(self, seat: int) -> None:
        """Return once this seat is called: at once, if it has been since the last return."""

    def call(self, seats: int) -> None:
        """Call the helpers whose seats are below `seats`."""


class _PlainRoom:
    def __init__(self, size: int) -> None:
        self._bells = [threading.Lock() for _ in range(size)]
        for bell in self._bells:
            bell.acquire()

    def wait(self, seat: int) -> None:
        self._bells[seat].acquire()

    def call(self, seats: int) -> None:
        for bell in self._bells[1:seats]:
            try:
                bell.release()
            except RuntimeError:  # It has yet to answer the last call.
                continue


class _Job(Generic[T]):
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


class Team:
    def __init__(self, size: int, allocate: Callable[[Shape, DType], Array]) -> None:
        self.size = size
        """How many threads work, the leader among them."""
        self.allocate = allocate
        """Like ``np.empty``, from the buffer pool."""
        self.is_busy = False
        """A `map` is running, so whoever asks is one of its tasks, and must work alone."""
        self._room: Room = _PlainRoom(size)
        self._work: Callable[[], None] | None = None
        self._helpers: list[threading.Thread] = []
        self._working = [threading.Lock() for _ in range(size)]
        """A helper holds its own for as long as it can see a job."""
        self._is_closed = False

    def map(self, task: Callable[[int], T], count: int) -> list[T]:
        """``[task(number) for number in range(count)]``, each in a copy of the leader's context.

        Threads claim the next number as they finish. Once all have stopped, it raises the error of the lowest.
        """
        if count < 2 or self.size < 2 or self.is_busy:
            return [contextvars.copy_context().run(task, number) for number in range(count)]
        self._start()
        job = _Job(task, count)

        def work() -> None:
            current.slot = job.slot
            job.work(BaseException)
            current.slot = None

        try:
            self.is_busy, self._work = True, work
            self._room.call(min(count, self.size))
            job.work(Exception)
        finally:
            try:
                self._dismiss(job)
            except BaseException:  # After Ctrl-C too, no task may go on writing behind the caller's back.
                self._dismiss(job)
                raise
        if job.errors:
            try:
                raise job.errors[min(job.errors)]
            finally:
                job.errors.clear()  # Their tracebacks refer to the job, and the cycle would keep the task's arrays.
        return [job.results[number] for number in range(count)]

    def move_to(self, room: Room) -> None:
        """Have the helpers wait in another room, which may have work of its own for them."""
        left, self._room = self._room, room
        left.call(self.size)
        self._start()

    def close(self) -> None:
        """End the threads, and wait for that. Afterwards the leader works alone."""
        self._is_closed = True
        self._room.call(self.size)
        for helper in self._helpers:
            if helper.is_alive() and helper is not threading.current_thread():
                helper.join()

    def _dismiss(self, job: _Job[T]) -> None:
        """Wait for the helpers that are inside a job. One that wakes later finds none."""
        self._work = None
        job.unclaimed.clear()
        for lock in self._working:
            with lock: pass  # noqa: E701 # fmt: skip
        self.is_busy = False

    def _start(self) -> None:
        while len(self._helpers) < self.size - 1 and not self._is_closed:
            seat = len(self._helpers) + 1
            helper = threading.Thread(target=self._help, args=(seat,), name="parallel_device team", daemon=True)
            self._helpers.append(helper)
            with contextlib.suppress(RuntimeError):  # If the system has no thread to spare, the others do its share.
                helper.start()

    def _help(self, seat: int) -> None:
        while True:
            room = self._room  # Read first: whoever closes or moves the team after this calls that room.
            if self._is_closed:
                return
            room.wait(seat)
            with self._working[seat]:
                if (work := self._work) is not None:
                    work()
                del work
