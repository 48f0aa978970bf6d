"""The interface of a back end."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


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

    _is_remote = False
    """Its arrays are in another process."""

    _is_nested = False
    """Its arrays are the tensors of another ParallelDevice."""

    _views_keep_base = False
    """A view refers to its owner as ``base``, so reference counts tell whether a buffer can be reused."""

    def _selected(self) -> contextlib.AbstractContextManager[object]:
        """A context in which a thread other than the worker may take views of its arrays."""
        return contextlib.nullcontext()

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a built-in NumPy call on its arrays."""
        return function(*args, **kwargs)

    def _private_copy(self, array: Any) -> Any:
        """A copy of one of its arrays, handed over by a user who can still change the original."""
        return array.copy()

    def _lend(self, array: Any) -> Any:
        """One of its arrays in a form that a user cannot change it through."""
        return array.copy()

    def _owns(self, array: Any) -> bool:
        """Whether `array` is one of its own, which can be placed without a trip through the host."""
        return False

    def _run_fused(self, plan: Any, operands: Sequence[Any], shape: tuple[int, ...]) -> Sequence[Any] | None:
        """The kept results of a plan of elementwise calls, or `None` to have them made one at a time."""
        return None

    _fuses = False
    """It implements `_run_fused`."""

    def _can_pair_with(self, peer: "Device") -> bool:
        """Whether the two can be slots of one ParallelDevice."""
        return True
