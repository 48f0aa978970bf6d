"""A slot: one position in a ParallelDevice, as the code that runs on it sees it."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .._program.program import Path, follow
from .._program.spec import Spec
from .._program.types import Array, Component, DType, Shape
from .device import Device
from .step import Cell, Deferred, Step, Unplaced

if TYPE_CHECKING:
    from .rendezvous import Group


class Slot(Device):
    """A device in its place. Each back end has a class of its own, and nothing above asks which it has."""

    index: int
    slots: Sequence["Slot"]
    """All those of its ParallelDevice."""
    home: Any
    """Who it works for: the dispatcher, or its agent on a remote worker."""
    step: Step
    """The step being run."""
    meet: Callable[["Slot"], "Group"]
    """Gives its end of the running step's collectives."""
    holds_tensors = False
    """Its components are tensors of another ParallelDevice."""

    @abstractmethod
    def allocate(self, shape: Shape, dtype: DType) -> Array:
        """Like ``np.empty``, from the buffer pool."""

    @abstractmethod
    def adopt(self, result: object) -> Component:
        """An array or a number as a component."""

    @abstractmethod
    def owns(self, array: object) -> bool:
        """Whether `array` is one of its own, which can be placed without a trip through the host."""

    @abstractmethod
    def private_copy(self, array: Component) -> Component:
        """A copy of one of its arrays, handed over by a user who can still change the original."""

    @abstractmethod
    def lend(self, array: Component) -> Component:
        """One of its arrays in a form that a user cannot change it through."""

    def fetch(self, cell: Cell, path: Path) -> Component:
        """Its component of a cell, seen through some views."""
        array = (entries := cell.entries())[self.index]
        if type(array) is Deferred:
            array = entries[self.index] = array.read()
        elif type(array) is Unplaced:
            array = self.to_device(array.host)
            self.synchronize([array])
            cell.parts[self.index] = array
        return follow(array, path, self.index) if path else array


class Routine:
    """The function of an instruction that needs its slot: a user's function, a draw or a collective."""

    is_function = False
    """It runs a user's code, which may take any time."""
    can_be_led = False
    """One thread can run it for all the CPU slots, through `together`."""

    @property
    def can_fail(self) -> bool:
        """Whether it can raise on some data, floating-point errors aside."""
        return False

    def result_specs(self, specs: Sequence[Spec], names: Sequence[str]) -> Sequence[Spec] | None:
        """What it gives for operands with these specs on the devices with these names, if that can be told."""
        return None

    @property
    def may_meet(self) -> bool:
        """Whether one slot can wait for another in it, so that each needs a thread."""
        return True

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        """From its operands to its results."""
        raise NotImplementedError

    def together(self, lead: Any, step: Step, arrays: list[list[Component]]) -> Sequence[Sequence[Component]]:
        """From each slot's operands to each slot's results. They are void if it aborts the step."""
        raise NotImplementedError


class _Current(threading.local):
    slot: Slot | None = None


current = _Current()
"""On a worker thread, its slot."""


def label(devices: Sequence[Device], index: int) -> str:
    """How messages name a slot. Names may repeat, so the index is added where they do."""
    name = devices[index].name
    return name if sum(device.name == name for device in devices) == 1 else f"{name} (slot {index})"
