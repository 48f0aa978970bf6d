"""Handling exception objects, which may be of a user's classes."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any


def add_note(error: BaseException, note: str) -> None:
    """Add a note once: the same exception object may be raised by many ops."""
    with contextlib.suppress(Exception):  # Some exceptions are frozen.
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def caught(catch: type[BaseException], function: Callable[..., object], *args: object) -> BaseException | None:
    """Make a call, and return what it raised, or `None`. The traceback does not lead to the caller's frames.

    A traceback leads to every caller's frame, so keeping the error would keep their variables alive, the device
    among them. A suspended generator has no caller, so the chain ends there.
    """

    def attempt(function: Callable[..., object], args: tuple[object, ...]) -> Iterator[BaseException | None]:
        raised = None
        try:
            function(*args)
        except catch as error:
            raised = error
        yield raised

    link = error = next(attempt(function, args))
    handled = sys.exception()  # The calling thread may happen to be handling another.
    while handled is not None and link is not None:
        if link.__context__ is handled:
            object.__setattr__(link, "__context__", None)  # Some exceptions are frozen.
        link = link.__context__
    return error


def chain_of(error: BaseException) -> list[BaseException]:
    """An error and all its causes, contexts and exception group members."""
    found: dict[int, BaseException] = {}
    pending: list[BaseException | None] = [error]
    while pending:
        if (link := pending.pop()) is not None and id(link) not in found:
            found[id(link)] = link
            pending += [link.__cause__, link.__context__]
            pending += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
    return list(found.values())


def slots_of(error: BaseException) -> dict[str, Any]:
    """An error's ``__slots__`` values, such as AxisError's message. Copies lose them once Dask has installed tblib."""
    state = object.__getstate__(error)
    return state[1] if type(state) is tuple else {}


def restore_slots(error: BaseException, slots: dict[str, Any]) -> None:
    for name, value in slots.items():
        object.__setattr__(error, name, value)


def twin(error: Exception) -> Exception:
    """A copy for another thread to raise, with a traceback of its own; or the error, if it cannot be copied."""
    try:
        other = copy.copy(error)
    except Exception:
        return error
    restore_slots(other, slots_of(error))
    return other
