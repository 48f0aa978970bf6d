"""The interface of a back end."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


class Device(ABC):
    """Somewhere that arrays live and NumPy calls run. One object serves one slot.

    Its arrays need ``shape``, ``dtype``, ``copy()``, indexing, and NumPy's ``__array_ufunc__`` and
    ``__array_function__`` protocols. Every method but `to_host` is called on the slot's worker thread.
    """

    name: str
    """How the device appears in ``ParallelDevice.devices`` and in errors, such as ``"cuda:0"``."""

    def activate(self) -> contextlib.AbstractContextManager[object]:
        """A context that the worker thread stays inside for its whole life."""
        return contextlib.nullcontext()

    @abstractmethod
    def to_device(self, array: Any) -> Any:
        """This device's array for a NumPy array, which nobody will change and which must not be written."""

    @abstractmethod
    def to_host(self, array: Any) -> Any:
        """The NumPy array for a finished array of this device. Called on any thread."""

    def from_peer(self, array: Any, peer: "Device") -> Any:
        """This device's copy of a finished array of `peer`."""
        return self.to_device(peer.to_host(array))

    def synchronize(self, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Return once `arrays` are computed, or raise what went wrong. Needed only if calls are asynchronous."""

    # The rest is for the built-in back ends, and may change.

    _holds_numpy = False
    """Its arrays are NumPy's own."""

    _views_keep_base = False
    """A view refers to its owner as ``base``, so reference counts tell whether a buffer can be reused."""

    def _can_pair_with(self, peer: "Device") -> bool:
        """Whether the two can be slots of one ParallelDevice."""
        return True
