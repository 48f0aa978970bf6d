"""A ParallelDevice as one device of another. Its tensors are the components."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._dispatch import tape_hook
from .._executor.local_slot import LocalSlot
from .._ir.types import Component
from .._runtime.device import Device


class NestedSlot(LocalSlot):
    """A slot whose components are tensors of the ParallelDevice `inner`."""

    holds_tensors = True

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.name = f"parallel({', '.join(inner.devices)})"

    def to_device(self, array: Component) -> Component:
        return self.inner.replicate(array, copy=False)

    def to_host(self, array: Component) -> Component:
        with tape_hook.paused():  # Whether the read loses a gradient was checked for the outer tensor.
            return np.asarray(array)

    def from_peer(self, array: Component, peer: Device) -> Component:
        if not isinstance(peer, NestedSlot) or array.is_replicated:
            return super().from_peer(array, peer)
        return array if peer.inner is self.inner else self.inner.pack(peer.inner.unpack(array))

    def synchronize(self, arrays: Sequence[Component]) -> None:
        for array in arrays:
            if self.owns(array):
                array.wait()

    def owns(self, array: Component) -> bool:
        return getattr(array, "device", None) is self.inner

    def inner_components(self, array: Component) -> list[Component]:
        """The components of a tensor of the inner device, as host arrays."""
        slots = self.inner._dispatcher.backend.slots
        return [slot.to_host(part) for slot, part in zip(slots, self.inner.unpack(array))]

    def private_copy(self, array: Component) -> Component:
        return array._frozen()
