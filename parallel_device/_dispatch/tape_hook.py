"""The hook through which tapes see ops. A recorder hears only from the thread or task that opened it."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from .._native import core
from .._runtime.event_loops import asyncio_task, trio_task
from .value import Request, Value


class Recorder(Protocol):
    """An observer of ops. Its members are private because tapes, which are public, implement it."""

    _dispatches: bool
    """Whether it dispatches ops of its own as it records, so that the others must see an op first."""

    def _wants(self, inputs: Sequence[Value]) -> bool:
        """Whether an op on these values matters to it."""

    def _record(self, op: Request, outputs: Sequence[Value]) -> None:
        """Record a wanted op, once it is dispatched. The inputs and outputs are held."""

    def _on_escape(self, value: Value, purpose: str) -> None:
        """Called before `purpose` takes a wanted value to where ops are not recorded. May raise to refuse."""


open_recorders: dict[Recorder, object] = core.open_recorders
"""Each open recorder's thread or task, outermost first. While this is empty, dispatch does nothing for tapes."""


class _Paused(threading.local):
    recorders: tuple[Recorder, ...] = ()


_paused = _Paused()


def _callers() -> tuple[object, ...]:
    """The calling task or thread, and then any other owner whose recorders see the caller's ops."""
    # Tasks inherit context variables, so one of those could not tell a task from its children.
    if (task := trio_task()) is not None:
        return (task,)
    # A tape that is opened around ``asyncio.run`` belongs to the thread, and hears all of its tasks.
    thread = threading.current_thread()
    return (thread,) if (task := asyncio_task()) is None else (task, thread)


def start(recorder: Recorder) -> None:
    if recorder in open_recorders:
        raise RuntimeError(f"This {type(recorder).__name__} is already open. To nest, open a second one.")
    open_recorders[recorder] = _callers()[0]


def stop(recorder: Recorder) -> None:
    open_recorders.pop(recorder, None)


def listening() -> list[Recorder]:
    """The caller's recorders that are not paused, outermost first."""
    callers, silent = _callers(), _paused.recorders
    return [each for each, owner in open_recorders.copy().items() if owner in callers and each not in silent]


def interested(inputs: Sequence[Value]) -> list[Recorder]:
    """The caller's recorders that want an op on `inputs`, in the order in which they must see it."""
    return sorted((each for each in listening() if each._wants(inputs)), key=lambda each: each._dispatches)


@contextlib.contextmanager
def paused(recorders: Iterable[Recorder] | None = None) -> Iterator[None]:
    """Hide this thread's ops from some recorders, by default from all that are open now."""
    before = _paused.recorders
    try:
        _paused.recorders = (*before, *(open_recorders.copy() if recorders is None else recorders))
        yield
    finally:
        _paused.recorders = before
