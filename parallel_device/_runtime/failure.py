"""Turning the errors of a step's devices into one failure, and keeping track of unreported ones.

Everything here is called under the dispatch lock, except `Failure.throw` and `ErrorLog.take_back`.
"""

import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn

from .._status import OK, CancelledError, Status, StatusCode, preferred, rank, status_of
from .device import Device
from .exceptions import add_note, chain_of
from .slot import label
from .step import Step

_LISTED = 8


class Failure:
    """One error, shared by the op that raised it and by every op that used its results."""

    def __init__(self, status: Status, error: BaseException, *, reported: bool) -> None:
        self.status = status
        self.error = error
        self.reported = reported
        self._traceback = error.__traceback__

    def throw(self) -> NoReturn:
        """Raise the original exception, with its traceback as it first was."""
        raise self.error.with_traceback(self._traceback)


def resolve(step: Step, devices: Sequence[Device]) -> Failure | None:
    """The failure to report for a step, from those of its devices and its inputs, or `None` if there is none."""
    inherited = [storage.failure for storage, _ in step.inputs if storage.failure is not None]
    if not (inherited or step.aborted):
        return None
    own = []
    for index, error in sorted(step.errors.items()):
        for link in chain_of(error):  # A traceback's frames hold the op's arguments, and a finished op must not.
            traceback.clear_frames(link.__traceback__)
        where = {"device": devices[index].name, "device_index": index} if index >= 0 else {}
        own.append(status_of(error, op=step.name, step_id=step.id, **where))
    own = own or [status_of(CancelledError(f"{step.name} was cancelled"), op=step.name, step_id=step.id)]
    status = preferred([*(failure.status for failure in inherited), *own])
    for failure in inherited:
        if failure.status is status:
            return failure

    assert status.error is not None
    place = "" if status.device_index is None else f" on {label(devices, status.device_index)}"
    add_note(status.error, f"Raised{place} by {step.name}, dispatched at {step.site[0]}:{step.site[1]}")
    others = [other for other in own if other is not status and other.code is not StatusCode.CANCELLED]
    for other in others[:_LISTED]:
        name = label(devices, other.device_index or 0)
        add_note(status.error, f"Also failed on {name}: {type(other.error).__name__}: {other.message}")
    if len(others) > _LISTED:
        add_note(status.error, f"Also failed on {len(others) - _LISTED} more devices")
    return Failure(status, status.error, reported=step.cancelled_by_user and status.code is StatusCode.CANCELLED)


Entries = dict[int | None, tuple[weakref.ref[Failure], Status]]
"""Failures, by the id of their step."""


class Errors:
    """Every error that a dispatcher keeps."""

    def __init__(self) -> None:
        self.unreported: Entries = {}
        self.of_server: Failure | None = None
        """The failure of the last function that the host may be counting on to serve a queue, until it is reported."""


class ErrorLog:
    """The failures that nobody has seen yet.

    A failure that no tensor refers to can only be reported by `take`, so of those the log keeps the preferred one
    and a count. Its memory is therefore bounded by the number of failed tensors that are alive.
    """

    def __init__(self) -> None:
        self._own = Errors()
        self._lent: Callable[[], Errors | None] = lambda: None
        self._returned: Entries = {}
        self._dropped = 0
        self._compact_at = _LISTED
        self.reports = 0
        """Grows whenever a failure is reported."""

    @property
    def errors(self) -> Errors:
        while self._returned:
            self._own.unreported.update([self._returned.popitem()])
        return self._lent() or self._own

    def keep_in(self, errors: Errors) -> None:
        """Keep the errors in an object that somebody else owns, for as long as it lives."""
        self._lent = weakref.ref(errors)

    def take_back(self, errors: Errors) -> None:
        """Take the unreported errors back from a dying owner. Takes no lock, so a finaliser may call it."""
        self._returned, self._lent = errors.unreported, lambda: None

    def add(self, failure: Failure) -> None:
        """Log a failure unless it is reported already, and now and then drop those that nothing refers to."""
        entries = self.errors.unreported
        if not failure.reported:
            entries[failure.status.step_id] = weakref.ref(failure), failure.status
        if len(entries) >= self._compact_at:
            unreachable = sorted((status for ref, status in entries.values() if ref() is None), key=rank)
            for status in unreachable[1:]:
                del entries[status.step_id]
                self._dropped += 1
            self._compact_at = 2 * len(entries) + _LISTED

    def report(self, failure: Failure) -> None:
        """Mark a failure as seen by the user, and remove it from the log."""
        failure.reported = True
        self.reports += 1
        errors = self.errors
        errors.unreported.pop(failure.status.step_id, None)
        if errors.of_server is failure:  # Once raised, its traceback holds the caller's variables.
            errors.of_server = None

    def take(self, through: int) -> Status:
        """Report the failures of steps up to this id: returns the preferred one, and counts the rest in a note."""
        entries = self.errors.unreported
        due = [entry for step_id, entry in entries.items() if (step_id or 0) <= through]
        if not due:
            return OK
        best = preferred(status for _, status in due)
        if others := len(due) - 1 + self._dropped:
            assert best.error is not None
            add_note(best.error, f"{others} other {'op' if others == 1 else 'ops'} also failed")
        self._dropped = 0
        self.reports += 1
        for ref, status in due:
            del entries[status.step_id]
            if (failure := ref()) is not None:
                self.report(failure)
        return best
