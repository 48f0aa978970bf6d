"""Waiting in a task of trio or asyncio. Any thread may wake a task, and only the task itself makes its attempts.

Nothing is awaited after an attempt has succeeded, so a cancelled wait has taken nothing. Neither library is
imported here: a program that runs one has imported it.
"""

import contextlib
import sys
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from .waiting import Waiters

T = TypeVar("T")


class Loop(NamedTuple):
    """A running event loop."""

    library: Any
    """The module: ``trio`` or ``asyncio``."""
    handle: Hashable
    call_soon: Callable[[Callable[[], object]], object]
    """Schedules a callback from any thread. Raises a `RuntimeError` once the loop has closed."""


def _imported(module: str, name: str) -> Any:
    """A module's attribute, or `None` if the module has not been imported, or another thread is still importing it."""
    return getattr(sys.modules.get(module), name, None)


def trio_task() -> object | None:
    lowlevel = _imported("trio", "lowlevel")
    return lowlevel.current_task() if lowlevel and lowlevel.in_trio_task() else None


def asyncio_task() -> object | None:
    current_task = _imported("asyncio", "current_task")
    try:
        return current_task() if current_task else None
    except RuntimeError:  # No loop is running on this thread.
        return None


def running_loop() -> Loop | None:
    # trio comes first, since it may run inside a task of asyncio, as in a notebook.
    if trio_task() is not None:
        token = sys.modules["trio"].lowlevel.current_trio_token()
        return Loop(sys.modules["trio"], token, token.run_sync_soon)
    if asyncio_task() is not None:
        loop = sys.modules["asyncio"].get_running_loop()
        return Loop(sys.modules["asyncio"], loop, loop.call_soon_threadsafe)
    return None


def _own_loop() -> Loop:
    if (loop := running_loop()) is None:
        raise RuntimeError("An async call must be awaited in a task of trio or asyncio. Elsewhere, use its plain form.")
    return loop


def is_cancellation(error: BaseException) -> bool:
    return type(error) in (_imported("trio", "Cancelled"), _imported("asyncio", "CancelledError"))


def lasting_cancellation() -> contextlib.suppress:
    """Suppresses a cancellation that the next checkpoint will raise again. asyncio raises one only once."""
    return contextlib.suppress(_imported("trio", "Cancelled") or ())  # type: ignore[arg-type]


async def checkpoint() -> None:
    """Let other tasks run, and raise if this one is cancelled."""
    await _own_loop().library.sleep(0)


async def at_most(seconds: float, wait: Awaitable[object]) -> None:
    """Await `wait` for at most `seconds`, then cancel it and return."""
    library = _own_loop().library
    if trio_task() is not None:
        with library.move_on_after(seconds):
            await wait
    else:
        with contextlib.suppress(TimeoutError):
            async with library.timeout(seconds):
                await wait


class _Waker:
    """Wakes one task when it is called."""

    def __init__(self, loop: Loop, sources: Sequence[Waiters]) -> None:
        self._loop, self._sources = loop, sources
        self._woken = loop.library.Event()

    def __call__(self) -> None:
        try:
            if not self._woken.is_set():
                self._loop.call_soon(lambda: self._woken.set())
        except RuntimeError:  # The task will never run again.
            self._stop_listening()

    def _stop_listening(self) -> None:
        for source in self._sources:
            source.discard(self)

    async def sleep(self) -> None:
        await self._woken.wait()
        self._woken = self._loop.library.Event()

    async def retry(self, attempt: Callable[[], T | None]) -> T:
        try:
            # Listening before the first attempt means that no change can fall between look and sleep.
            for source in self._sources:
                source.add(self)
            while not (result := attempt()):
                await self.sleep()
            return result
        finally:
            self._stop_listening()


async def wait_for_async(attempt: Callable[[], T | None], sources: Sequence[Waiters]) -> T:
    """`wait_for` as a checkpoint. It holds no thread, and cancelling only ends the wait."""
    await checkpoint()
    return attempt() or await _Waker(_own_loop(), sources).retry(attempt)


_wait_queues: weakref.WeakValueDictionary[Hashable, deque[_Waker]] = weakref.WeakValueDictionary()
"""Waiting tasks, by event loop and goal, so a stopped loop holds up no other. The tasks keep their queue alive."""


async def wait_in_turn(goal: Hashable, attempt: Callable[[], T | None], sources: Sequence[Waiters]) -> T:
    """`wait_for_async`, first come first served among a loop's tasks with one `goal`. A change wakes only the first."""
    await checkpoint()
    loop = _own_loop()
    key = loop.handle, goal
    if not _wait_queues.get(key) and (result := attempt()):
        return result
    queue, waker = _wait_queues.setdefault(key, deque()), _Waker(loop, sources)
    try:
        queue.append(waker)
        while queue[0] is not waker:
            await waker.sleep()
        return await waker.retry(attempt)
    finally:
        queue.remove(waker)
        if queue:
            queue[0]()
