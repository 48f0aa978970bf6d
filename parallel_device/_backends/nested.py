"""A ParallelDevice as one device of another. Its tensors are the components."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._runtime.device import Device


class NestedDevice(Device):
    _is_nested = True

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.name = f"parallel({', '.join(inner.devices)})"

    def to_device(self, array: Any) -> Any:
        return self.inner.replicate(array, copy=False)

    def to_host(self, array: Any) -> Any:
        return np.asarray(array)

    def from_peer(self, array: Any, peer: Device) -> Any:
        if not isinstance(peer, NestedDevice) or array.is_replicated:
            return super().from_peer(array, peer)
        return array if peer.inner is self.inner else self.inner.pack(peer.inner.unpack(array))

    def synchronize(self, arrays: Sequence[Any]) -> None:
        for array in arrays:
            if self._owns(array):
                array.wait()

    def _owns(self, array: Any) -> bool:
        return getattr(array, "device", None) is self.inner

    def _inner_components(self, array: Any) -> list[Any]:
        """The components of one of its tensors, on the host."""
        slots = self.inner._dispatcher.devices
        return [slot.to_host(part) for slot, part in zip(slots, self.inner.unpack(array))]

    def _private_copy(self, array: Any) -> Any:
        return array._frozen()

    _lend = _private_copy

    def _can_pair_with(self, peer: Device) -> bool:
        """Collectives pair inner components by position, so there must be as many on each side."""
        return not isinstance(peer, NestedDevice) or len(peer.inner) == len(self.inner)
