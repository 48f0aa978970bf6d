"""The default device, on which ``parallel_device.numpy`` makes its arrays."""

import os
import sys
import threading

from .._backends.openblas import shorten_blas_spinning
from .._backends.registry import devices_at
from .._native.core import hooks
from .._runtime.cores import usable_cores
from .._runtime.waiting import interruptible
from .device import ParallelDevice

VARIABLE = "PARALLEL_DEVICE"

_chosen: ParallelDevice | None = None
_automatic: ParallelDevice | None = None
_opening = threading.RLock()


def default_device() -> ParallelDevice:
    """The device that ``parallel_device.numpy`` uses. It is opened on first use and closed at exit. Does not wait.

    Its devices come from the variable ``PARALLEL_DEVICE`` (a count, names with commas, or the address of a Dask
    scheduler), or else are every usable core, or a share of them in a pool's worker. A forked child, or a call after
    it was closed, gets a new one.
    """
    global _automatic
    for device in (_chosen, _automatic):
        if device is not None and device._dispatcher.closed is None:
            hooks.default_device = device
            return device
    with interruptible(_opening):
        if _automatic is None or _automatic._dispatcher.closed is not None:
            _automatic = _open(os.environ.get(VARIABLE, "").strip())
        return _automatic


def set_default_device(dev: ParallelDevice | None) -> None:
    """Make `dev` the default for the process, until it is closed. `None` goes back to the automatic one.

    Earlier tensors stay where they are. Does not wait.
    """
    global _chosen
    if dev is not None:
        if not isinstance(dev, ParallelDevice):
            raise TypeError(f"The default device must be a ParallelDevice or None: got {dev!r}.")
        dev._dispatcher.check_open()
    _chosen, hooks.default_device = dev, None


def _share_of_cores() -> int | None:
    """How many cores a pool's worker may take, or None in any other process."""
    if (module := sys.modules.get("multiprocessing.process")) is None:
        return None
    process = module.current_process()
    # The workers of a `Pool` are daemons, and cannot see its size. A spawned one is `_inheriting` while it imports.
    if process.daemon or getattr(process, "_inheriting", False):
        return 1
    if getattr(getattr(process, "_target", None), "__name__", None) == "_process_worker":
        workers = process._args[0]._maxsize - 1  # An executor queues one call more than it has workers.
        return max(usable_cores() // int(workers), 1)
    return None


def _open(setting: str) -> ParallelDevice:
    setting = setting or str(_share_of_cores() or "")
    if "://" in setting:
        try:
            return ParallelDevice(devices_at(setting), prompt_errors=True)
        except ValueError as error:
            raise ValueError(
                f"The cluster that {VARIABLE} or --devices names, {setting}, cannot be used. {error}"
            ) from None
    shorten_blas_spinning()
    try:
        devices = int(setting) if setting.lstrip("+-").isdecimal() else setting.split(",") if setting else None
        return ParallelDevice(devices, prompt_errors=True)
    except ValueError as error:
        raise ValueError(
            f"{VARIABLE} must be a count, such as 4; names with commas, such as cuda:0,cuda:1; or the address of a "
            f"Dask scheduler, such as tcp://127.0.0.1:8786: got {setting!r}. {error}"
        ) from None


def _unlock_in_child() -> None:
    global _opening
    _opening = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
