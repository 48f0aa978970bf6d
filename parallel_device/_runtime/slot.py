"""Slots: the positions in a ParallelDevice, as running code sees them. One thread at a time runs steps on a slot."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .._ir.metadata import TensorSpec
from .._ir.program import Path, follow
from .._ir.types import Array, Component, DType, Shape
from .._native.core import hooks
from .device import Device
from .step import Deferred, Step, Storage, Unplaced

if TYPE_CHECKING:
    from .rendezvous import Group


class Slot(Device):
    """A device at one index of a ParallelDevice. Each back end has a subclass, which higher layers never test for."""

    is_numpy = False
    """Whether its components are NumPy arrays in this process."""
    index: int
    slots: Sequence["Slot"]
    """All the slots of its ParallelDevice."""
    home: Any
    """The slot's owner: the dispatcher, or its agent on a remote worker."""
    step: Step
    """The step being run."""
    meet: Callable[["Slot"], "Group"]
    """Returns the slot's `Group` for the collectives of the running step."""
    holds_tensors = False
    """Whether its components are tensors of another ParallelDevice."""

    @abstractmethod
    def allocate(self, shape: Shape, dtype: DType) -> Array:
        """Like ``np.empty``, from the buffer pool."""

    @abstractmethod
    def adopt(self, result: object) -> Component:
        """Convert an array or a number to a component of this slot."""

    @abstractmethod
    def owns(self, array: object) -> bool:
        """Whether `array` is already on this device, and so can be placed without a trip through the host."""

    @abstractmethod
    def private_copy(self, array: Component) -> Component:
        """A copy of an array on this device, handed over by a user who can still change the original."""

    @abstractmethod
    def lend(self, array: Component) -> Component:
        """A read-only view or a copy of a component, so that a user cannot change the original through it."""

    def fetch(self, storage: Storage, path: Path) -> Component:
        """This slot's component of a storage, through the views in `path`. Computes or places it if need be."""
        array = (entries := storage.entries())[self.index]
        if type(array) is Deferred:
            array = entries[self.index] = array.read()
        elif type(array) is Unplaced:
            array = self.to_device(array.host)
            self.synchronize([array])
            storage.parts[self.index] = array
        return follow(array, path, self.index) if path else array


class Routine:
    """The function of an instruction that needs its slot: a user's function, a draw or a collective."""

    is_function = False
    """Whether it runs a user's code, which may take any time."""
    can_run_once = False
    """Whether one thread can run it for all the CPU slots, through `together`."""

    @property
    def can_join_window(self) -> bool:
        """Whether it may be held back among ops that fuse. It then takes one array, and has a `result_shape`."""
        return False

    def result_shape(self, index: int) -> Shape:
        raise NotImplementedError

    @property
    def can_fail(self) -> bool:
        """Whether it can raise on some data, floating-point errors aside."""
        return False

    def result_specs(self, specs: Sequence[TensorSpec], names: Sequence[str]) -> Sequence[TensorSpec] | None:
        """The specs of the results for operands with `specs` on the devices `names`, or `None` if unknown."""
        return None

    @property
    def may_meet(self) -> bool:
        """Whether one slot can wait for another in it, so that each needs a thread."""
        return True

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        """Compute one slot's results from its operands."""
        raise NotImplementedError

    def together(self, lead: Any, step: Step, arrays: list[list[Component]]) -> Sequence[Sequence[Component]]:
        """Compute every slot's results from its operands, on one thread. They are invalid if this aborts the step."""
        raise NotImplementedError


class _Current(threading.local):
    is_numpy = False
    """Whether the thread is inside a callback, where the one import is plain NumPy."""
    slot: Slot | None = None


current = _Current()
"""``current.slot`` is the slot that this thread is running, or `None` on the host."""


def label(devices: Sequence[Device], index: int) -> str:
    """A slot's name for messages. Device names may repeat, so the index is added where they do."""
    name = devices[index].name
    return name if sum(device.name == name for device in devices) == 1 else f"{name} (slot {index})"


hooks.this_thread = current
