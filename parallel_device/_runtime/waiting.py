"""Locking and waiting that Ctrl-C cannot break. Any thread may use any of it.

A KeyboardInterrupt can surface between any two lines on the main thread. ``threading.Condition`` and
``threading.Event`` are written in Python and can be left holding their lock, so the host waits on a
plain lock. ``SimpleQueue.get`` is no substitute: before Python 3.13, it never returns if its timeout runs
out while the thread is preempted or handling a signal.
"""

import _signal as _signals  # type: ignore[import-not-found]
import math
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat, starmap
from operator import call
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# The public wrappers spend several microseconds trying to turn each handler into an enum.
_getsignal, _signal = _signals.getsignal, _signals.signal

Waiters = set[Callable[[], object]]
"""Callbacks to run after a change of state. Waking one that has nothing to do is harmless."""

SLICE_SECONDS = 0.05 if sys.platform == "win32" else None
"""The longest sleep on a lock. On Windows, Ctrl-C does not wake one, and is noticed only when Python code runs."""


class _SlicedLock:
    """Acquires a lock by repeated timed attempts. Ctrl-C can surface before an attempt, but not after one succeeds."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self, lock: Any) -> None:
        # The lambda is the only bytecode that either method runs.
        attempts = map(lock.acquire, repeat(True), iter(lambda: SLICE_SECONDS, None))
        self.__enter__, self.__exit__ = partial(any, attempts), lock.__exit__


def interruptible(lock: Any) -> Any:
    """A context manager that holds `lock`, and whose wait for it Ctrl-C can end."""
    return lock if SLICE_SECONDS is None else _SlicedLock(lock)


def locked(lock: Any, function: Callable[..., T], *args: Any) -> T:
    """Call `function` while holding `lock`."""
    # On one line, so that no trace function can raise between the body and the release.
    with interruptible(lock): return function(*args)  # noqa: E701 # fmt: skip


def atomically(*calls: Callable[[], object]) -> None:
    """Make the calls with no bytecode between them: Ctrl-C cannot separate those written in C."""
    deque(map(call, calls), maxlen=0)


def wake(waiters: Waiters) -> None:
    """Wake every waiter, so that it checks its condition again."""
    if waiters:
        atomically(*waiters.copy())


def wait_for(attempt: Callable[[], T], sources: Sequence[Waiters], timeout: float | None = None) -> T:
    """Call `attempt` after each wake from `sources` until its result is true. Returns the last result."""
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout is NaN. Give a number of seconds, or None to wait without limit.")
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    gate = threading.Lock()
    gate.acquire()
    # The waiter is ``armed.pop("open", tuple)()`` with no bytecode: it opens the gate once, however often it is called.
    armed: dict[str, Callable[[], object]] = {"open": gate.release}
    waiter = partial(next, map(call, starmap(armed.pop, repeat(("open", tuple)))))
    try:
        # Registering before the first attempt means that no change can fall between look and sleep.
        for source in sources:
            source.add(waiter)
        while not (result := attempt()):
            if (left := deadline - time.monotonic()) <= 0:
                break
            left = min(left, SLICE_SECONDS or math.inf)
            if gate.acquire(timeout=left if left < threading.TIMEOUT_MAX else -1):
                armed["open"] = gate.release
        return result
    finally:
        for source in sources:
            source.discard(waiter)


def shielded(function: Callable[..., T], *args: object) -> T:
    """Make a short call, with Ctrl-C put off until it has returned."""
    if threading.current_thread() is not threading.main_thread() or not callable(handler := _getsignal(signal.SIGINT)):
        return function(*args)
    received: dict[int, FrameType | None] = {}
    try:
        _signal(signal.SIGINT, received.__setitem__)
        return function(*args)
    finally:
        _signal(signal.SIGINT, handler)
        for number, frame in received.items():
            handler(number, frame)
