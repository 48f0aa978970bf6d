"""Resolving the ``devices`` argument of a ParallelDevice to devices and a back end."""

import itertools
import numbers
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import TYPE_CHECKING

from .._dispatch.backend import Backend, Options
from .._executor.local_slot import LocalSlot
from .._ir.types import Array
from .._runtime.cores import usable_cores
from .._runtime.device import Device
from .._status import import_extra
from .cpu import CpuBackend, CpuSlot
from .local import LocalBackend
from .nested import NestedSlot
from .plugin import PluginSlot

if TYPE_CHECKING:
    from distributed import Client

MOST_DEVICES = 1024
ENTRY_POINT = "parallel_device.backends"

_CONNECT_SECONDS = 10
_KIND = r"[a-z][a-z0-9_-]*"


def _cuda(number: int) -> Device:
    from .cuda.slot import CudaSlot

    return CudaSlot(number)


_BUILT_IN: dict[str, Callable[[int], Device]] = {"cpu": lambda number: CpuSlot(f"cpu:{number}"), "cuda": _cuda}
_factories = dict(_BUILT_IN)


def register_backend(kind: str, factory: Callable[[int], Device]) -> None:
    """Make ``"<kind>:N"`` a device name: each slot with that name gets ``factory(N)``.

    Registering a kind again replaces its factory. Packages can instead list the factory, under the
    kind's name, in the entry point group ``parallel_device.backends``.
    """
    name = kind.strip().lower() if isinstance(kind, str) else ""
    if not re.fullmatch(_KIND, name) or name in _BUILT_IN:
        raise ValueError(
            f"A kind of device is a letter followed by letters, digits, _ or -, and not {' or '.join(_BUILT_IN)}: "
            f"got {kind!r}."
        )
    if not callable(factory):
        raise TypeError(f"factory must take a device number and return a Device: got {factory!r}.")
    _factories[name] = factory


def _device_named(name: str) -> Device:
    """A new device for a name such as ``"cpu:0"``, from a registered factory or an entry point."""
    found = re.fullmatch(rf"({_KIND})(?::([0-9]{{1,9}}))?", name.strip().lower())
    kind, number = found.groups() if found else ("", None)
    factory = _factories.get(kind)
    if factory is None:
        from importlib.metadata import entry_points  # Slow to import, and rarely needed.

        plugins = {point.name.lower(): point for point in entry_points(group=ENTRY_POINT)}
        if kind not in plugins:
            known = ", ".join(sorted({*_factories, *plugins}))
            raise ValueError(
                f'Unknown device {name!r}. A name is a kind and a number, such as "cpu:0". Kinds: {known}.'
            )
        factory = plugins[kind].load()
    device = factory(int(number or 0))
    if not isinstance(device, Device):
        raise TypeError(f"The factory for {kind!r} must return a parallel_device.extend.Device: got {device!r}.")
    return device


def _devices(wanted: object, parallel_type: type) -> list[Device]:
    """One Device per slot, for the ``devices`` argument. Instances of `parallel_type` are nested."""
    entries: Sequence[object]
    if wanted is None:
        wanted = min(usable_cores(), MOST_DEVICES)
    if isinstance(wanted, numbers.Integral) and not isinstance(wanted, bool):
        count, entries = int(wanted), [f"cpu:{number}" for number in range(min(int(wanted), MOST_DEVICES + 1))]
    elif isinstance(wanted, str | Device | parallel_type):
        count, entries = 1, [wanted]
    elif isinstance(wanted, Iterable):
        entries = list(itertools.islice(wanted, MOST_DEVICES + 1))
        count = len(wanted if isinstance(wanted, Sized) else entries)
    else:
        raise TypeError(f"devices must be None, a count, a name, or a sequence of names and Devices: got {wanted!r}.")
    if not 1 <= count <= MOST_DEVICES:
        raise ValueError(f"A ParallelDevice has from 1 to {MOST_DEVICES} devices: got {count}.")

    devices: list[Device] = []
    for entry in entries:
        if isinstance(entry, str):
            devices.append(_device_named(entry))
        elif isinstance(entry, Device | parallel_type):
            devices.append(entry if isinstance(entry, Device) else NestedSlot(entry))
        else:
            raise TypeError(f'Each device is a name such as "cpu:0", a Device or a ParallelDevice: got {entry!r}.')
    for device in devices:
        if not isinstance(getattr(device, "name", None), str):
            raise TypeError(f'A Device needs a name, such as "cpu:0": {type(device).__name__} does not set one.')
    return devices


def backend_for(wanted: object, parallel_type: type, options: Options) -> Backend:
    """The back end for the ``devices`` argument, not yet started."""
    devices = _devices(wanted, parallel_type)
    if remote := [device for device in devices if isinstance(device, RemoteDevice)]:
        return remote[0].backend_for(devices, options)
    if len({len(device.inner) for device in devices if isinstance(device, NestedSlot)}) > 1:
        # Collectives pair inner components by position.
        raise ValueError(
            f"{', '.join(device.name for device in devices)} cannot be in one ParallelDevice: nested devices must all "
            "have the same length."
        )
    slots = [device if isinstance(device, LocalSlot) else PluginSlot(device) for device in devices]
    return (CpuBackend if all(isinstance(slot, CpuSlot) for slot in slots) else LocalBackend)(slots, options)


def devices(client: "Client") -> list[Device]:
    """One device per worker of a Dask client's cluster, for ``ParallelDevice(devices(client))``."""
    import_extra("distributed", "dask")
    from .dask.client import devices_of

    return devices_of(client)


def devices_at(address: str) -> list[Device]:
    """One device per worker of the Dask scheduler at an address. Raises ValueError if it does not answer."""
    try:
        client = import_extra("distributed", "dask").Client(address, timeout=_CONNECT_SECONDS)
    except OSError as error:
        raise ValueError(f"No scheduler answered there within {_CONNECT_SECONDS} s: {error}") from None
    return devices(client)


class RemoteDevice(Device):
    """A device in another process, which brings a back end of its own."""

    @abstractmethod
    def backend_for(self, devices: Sequence[Device], options: Options) -> Backend:
        """The back end for `devices`, which include this one. Raises ValueError if they cannot be combined."""

    def to_device(self, array: Array) -> Array:
        return array

    to_host = to_device
