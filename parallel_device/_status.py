"""Statuses, their codes, and the library's exceptions."""

import enum
import importlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any


class ParallelDeviceError(Exception):
    """Base of the library's own exceptions."""


class CancelledError(ParallelDeviceError):
    """The op was cancelled, by the user or because it failed on another device."""


class DeadlineExceededError(ParallelDeviceError, TimeoutError):
    """A ``timeout`` or the ``collective_timeout`` ran out."""


class CollectiveMismatchError(ParallelDeviceError):
    """The devices did not all call the same collective."""


class DeviceClosedError(ParallelDeviceError):
    """The device is closed, or belongs to the parent of this forked process."""


class QueueClosedError(ParallelDeviceError):
    """The queue is closed."""


class DeviceLostError(ParallelDeviceError):
    """A remote device can no longer be reached."""


class CheckpointError(ParallelDeviceError):
    """A checkpoint is damaged, or in a format that this release cannot read."""


class NotReplicatedError(ParallelDeviceError, TypeError):
    """One value was needed, but the tensor holds one per device."""


class TracingError(ParallelDeviceError, TypeError):
    """A function or loop that was being recorded did something that a replay could not repeat."""


class StatusCode(enum.IntEnum):
    """The canonical gRPC status codes."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


# The first match applies. NumPy's LinAlgError is a ValueError.
_CODES: dict[type[BaseException], StatusCode] = {
    CancelledError: StatusCode.CANCELLED,
    DeadlineExceededError: StatusCode.DEADLINE_EXCEEDED,
    CollectiveMismatchError: StatusCode.ABORTED,
    DeviceClosedError: StatusCode.FAILED_PRECONDITION,
    QueueClosedError: StatusCode.FAILED_PRECONDITION,
    DeviceLostError: StatusCode.UNAVAILABLE,
    CheckpointError: StatusCode.DATA_LOSS,
    ValueError: StatusCode.INVALID_ARGUMENT,
    TypeError: StatusCode.INVALID_ARGUMENT,
    IndexError: StatusCode.OUT_OF_RANGE,
    MemoryError: StatusCode.RESOURCE_EXHAUSTED,
    NotImplementedError: StatusCode.UNIMPLEMENTED,
}


@dataclass(frozen=True)
class Status:
    """How an op ended. Fields that do not apply are ``None``."""

    code: StatusCode = StatusCode.OK
    message: str = ""
    device: str | None = None
    device_index: int | None = None
    op: str | None = None
    step_id: int | None = None
    error: BaseException | None = None

    @property
    def ok(self) -> bool:
        """True if nothing failed."""
        return self.code is StatusCode.OK


OK = Status()


def status_of(error: BaseException, **where: Any) -> Status:
    """The status that `error` stands for; `where` fills the other fields."""
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), StatusCode.UNKNOWN)
    try:
        message = str(error)
    except Exception:  # A user's broken __str__ must not take a worker down.
        message = ""
    return Status(code, message or type(error).__name__, error=error, **where)


def rank(status: Status) -> tuple[bool, int, int]:
    """The sort key of a failure: real errors before cancellations, then by op, then by device."""
    return status.code is StatusCode.CANCELLED, status.step_id or 0, status.device_index or 0


def preferred(statuses: Iterable[Status]) -> Status:
    """The status to report: a real error if there is one, since cancellations only follow from it."""
    return min((status for status in statuses if not status.ok), key=rank, default=OK)


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which could not be imported ({error}). "
            f'Install the extra {extra}: pip install "parallel-device[{extra}]".'
        ) from error


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Raise `ValueError` unless the argument `what` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(choices)}: got {value!r}.")
