"""The base class that another package implements to add a kind of device."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

from .._ir.types import Component


class Device(ABC):
    """Somewhere that arrays live and NumPy calls run. One object serves one slot.

    Its arrays need ``shape``, ``dtype``, ``copy()``, ``astype()``, indexing, operators, and NumPy's
    ``__array_ufunc__`` and ``__array_function__`` protocols; and ``strides``, unless they are always in C order.
    Every method but `to_host` is called on the slot's worker thread.
    """

    name: str
    """How the device appears in ``ParallelDevice.devices`` and in errors, such as ``"cuda:0"``."""

    def activate(self) -> contextlib.AbstractContextManager[object]:
        """A context that the worker thread stays inside for its whole life."""
        return contextlib.nullcontext()

    @abstractmethod
    def to_device(self, array: Component) -> Component:
        """This device's array for a NumPy array, which nobody will change and which must not be written."""

    @abstractmethod
    def to_host(self, array: Component) -> Component:
        """The NumPy array for a finished array of this device. Called on any thread."""

    def from_peer(self, array: Component, peer: "Device") -> Component:
        """This device's copy of a finished array of `peer`."""
        return self.to_device(peer.to_host(array))

    def synchronize(self, arrays: Sequence[Component]) -> None:  # noqa: B027
        """Return once `arrays` are computed, or raise what went wrong. Needed only if calls are asynchronous."""
