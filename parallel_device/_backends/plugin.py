"""Support for a `Device` that another package defines."""

import contextlib
from collections.abc import Sequence

from .._executor.local_slot import LocalSlot
from .._ir.types import Array, Component
from .._runtime.device import Device


class PluginSlot(LocalSlot):
    """A slot that forwards transfers and synchronization to a user's `Device`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.name = device.name

    @property
    def device(self) -> Device:
        return self._device

    def activate(self) -> contextlib.AbstractContextManager[object]:
        return self._device.activate()

    def to_device(self, array: Array) -> Component:
        return self._device.to_device(array)

    def to_host(self, array: Component) -> Component:
        return self._device.to_host(array)

    def from_peer(self, array: Component, peer: Device) -> Component:
        return self._device.from_peer(array, peer.device if isinstance(peer, LocalSlot) else peer)

    def synchronize(self, arrays: Sequence[Component]) -> None:
        self._device.synchronize(arrays)
