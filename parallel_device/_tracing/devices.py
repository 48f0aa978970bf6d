"""Which ParallelDevice a recording is for, when no argument says."""

from collections.abc import Callable
from typing import TypeVar

from .._api.default import default_device
from .._api.device import opened
from .._dispatch import tracing
from .._status import TracingError
from .._tensor.handle import DeviceCore

T = TypeVar("T")


def _open_devices() -> list[DeviceCore]:
    return [device for device in list(opened.values()) if device._dispatcher.closed is None]


def likeliest_device(last: DeviceCore | None = None) -> DeviceCore:
    """That of the enclosing recording, or of the last one, or else the last to be opened."""
    if (trace := tracing.current()) is not None:
        return opened[id(trace.dispatcher)]
    if last is not None and last._dispatcher.closed is None:
        return last
    return next(reversed(_open_devices()), None) or default_device()


def on_one_device(device: DeviceCore, is_guess: bool, record: Callable[[DeviceCore], T]) -> T:
    """``record(device)``. If that was a guess, and it meets a tensor of another, it starts again with that one."""
    try:
        return record(device)
    except tracing.OtherDevice as error:
        if tracing.current() is not None:
            raise
        other = opened[id(error.args[0])]
    if is_guess:
        return on_one_device(other, False, record)
    raise TracingError(
        f"A recording is for one ParallelDevice, {device!r}, and this one also uses {other!r}. Make its arrays with "
        "x.device.numpy, or call set_default_device."
    )
