"""Where the devices of one step meet for a collective.

Only workers call this. A rendezvous belongs to one step, so a broken one cannot affect the next op.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from .._status import CollectiveMismatchError, DeadlineExceededError
from .device import Device
from .exceptions import twin
from .slot import Slot, label
from .waiting import Waiters, wake

T = TypeVar("T")


class Group(Protocol):
    """One device's means of reaching its peers. Every device must make the same calls, with the same tags."""

    def share(self, tag: str, payload: Any, combine: Callable[[list[Any]], T]) -> T:
        """``combine`` of every device's payload. Devices that share memory compute it once."""

    def exchange(self, tag: str, outgoing: Sequence[Any], sources: Sequence[int] | None = None) -> list[Any]:
        """Send entry `j` to device `j`. Returns what each device sent to this one.

        If every device gives its `sources`, an entry of `None` need not be sent, and only those are waited for.
        """

    def leave(self) -> None:
        """Tell the peers that this device's function has returned."""


def _names(devices: Sequence[Device], indices: Iterable[int]) -> str:
    return ", ".join(label(devices, index) for index in indices)


def mismatch(devices: Sequence[Device], tags: dict[int, str | None]) -> CollectiveMismatchError:
    """The error for devices that called different collectives. A tag of `None` means that the device returned."""
    calls = [
        f"{_names(devices, sorted(index for index in tags if tags[index] == tag))} "
        + ("returned from the function" if tag is None else f"called {tag}")
        for tag in dict.fromkeys(tags.values())
    ]
    return CollectiveMismatchError(
        f"{'; '.join(calls)}. Every device must call the same collectives, in the same order, with the same parameters."
    )


def overdue(devices: Sequence[Device], tag: str, missing: Iterable[int], timeout: float | None) -> Exception:
    """The error for a collective that some devices did not join in time."""
    return DeadlineExceededError(
        f"{_names(devices, missing)} did not reach {tag} within the collective_timeout of {timeout} s."
    )


class _Round:
    """One collective call."""

    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.payloads: dict[int, Any] = {}
        self.value: Any = None
        self.error: Exception | None = None
        self.is_done = False
        self.waiters: Waiters = set()

    def end(self, value: Any = None, error: Exception | None = None) -> None:
        self.value, self.error = value, error
        self.is_done = True  # Last, since peers read it with no lock.
        wake(self.waiters)


class _Rendezvous:
    """The state that the devices of one step share."""

    def __init__(self) -> None:
        self.round: _Round | None = None
        self.returned: list[int] = []
        self.broken: Exception | None = None

    def break_off(self, error: Exception) -> None:
        """Fail the open round and every later one, since the devices' calls no longer match."""
        self.broken = error
        if self.round is not None:
            self.round.end(error=error)
            self.round = None


class LocalGroup:
    """The `Group` of devices that share a process. They all share `lock`."""

    def __init__(self, lock: threading.Lock, timeout: float | None, slot: Slot) -> None:
        self._lock = lock
        self._timeout = timeout
        self._slot = slot

    def _state(self) -> _Rendezvous:
        step = self._slot.step
        if not isinstance(step.rendezvous, _Rendezvous):
            step.rendezvous = _Rendezvous()
        return step.rendezvous

    def _arrive(self, tag: str, payload: Any) -> tuple[_Round, bool]:
        """Join the open round. Returns it, and whether this device completed it."""
        state, slot = self._state(), self._slot
        if state.broken is not None:
            raise twin(state.broken)
        meeting = state.round = state.round or _Round(tag)
        if meeting.tag != tag or state.returned:
            tags = {**dict.fromkeys(meeting.payloads, meeting.tag), slot.index: tag, **dict.fromkeys(state.returned)}
            state.break_off(mismatch(slot.slots, tags))
            return meeting, False
        meeting.payloads[slot.index] = payload
        if complete := len(meeting.payloads) == len(slot.slots):
            state.round = None
        return meeting, complete

    def share(self, tag: str, payload: Any, combine: Callable[[list[Any]], T]) -> T:
        slot = self._slot
        slot.step.check_cancelled()
        with self._lock:
            meeting, is_last = self._arrive(tag, payload)
        if is_last:
            try:
                meeting.end(combine([meeting.payloads.pop(index) for index in range(len(slot.slots))]))
            except Exception as error:
                meeting.end(error=twin(error))
                raise
        elif not slot.step.block(lambda: meeting.is_done, meeting.waiters, self._timeout):
            with self._lock:
                if (state := self._state()).round is meeting:
                    missing = sorted(set(range(len(slot.slots))) - meeting.payloads.keys())
                    state.break_off(overdue(slot.slots, tag, missing, self._timeout))
            slot.step.block(lambda: meeting.is_done, meeting.waiters, None)  # Everyone came; the last is combining.
        if meeting.error is not None:
            raise twin(meeting.error)
        value: T = meeting.value
        return value

    def exchange(self, tag: str, outgoing: Sequence[Any], sources: Sequence[int] | None = None) -> list[Any]:
        return [sent[self._slot.index] for sent in self.share(tag, outgoing, list)]

    def leave(self) -> None:
        with self._lock:
            state = self._state()
            state.returned.append(self._slot.index)
            if (meeting := state.round) is not None:
                tags = {**dict.fromkeys(meeting.payloads, meeting.tag), self._slot.index: None}
                state.break_off(mismatch(self._slot.slots, tags))
