"""The interface of a back end: it launches batches, moves memory, and says when it has finished."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from .._compiler.kernel import Schedule
from .._program.program import Line, Path
from .._program.spec import Spec, without_layout
from .._program.types import Array, Component
from .._runtime.batch import Batch
from .._runtime.slot import Slot
from .._runtime.step import Step, Unplaced
from .._status import OK, Status


class Options(NamedTuple):
    fusion: str
    collective_timeout: float | None


class Home(Protocol):
    """Who a back end works for."""

    def report(self, index: int, steps: list[Step], began: float) -> None:
        """Told a slot's index, steps that it has finished, in order, and when it began them."""

    def is_oldest(self, step: Step) -> bool:
        """Whether every earlier step has retired."""


class Backend(ABC):
    """Serves all the slots of one ParallelDevice. The defaults suit arrays that are not NumPy's."""

    runs_inline = False
    """Any thread may compute on its finished components. It takes whole batches, and runs work on the caller's thread."""

    def __init__(self, slots: Sequence[Slot], options: Options) -> None:
        self.slots = slots
        self.options = options

    @abstractmethod
    def start(self, home: Home) -> None:
        """Start the workers. `stop` is called even if this raises."""

    @abstractmethod
    def stop(self) -> None:
        """End the workers once they have reported every step, and wait for that."""

    @abstractmethod
    def launchers(self, batch: Batch) -> list[Callable[[], object]]:
        """The calls that launch a batch. They are written in C, so that Ctrl-C cannot come between them."""

    def run_here(self, batch: Batch) -> None:
        """Run a batch of one small step on the calling thread, and record its errors on the step."""
        raise NotImplementedError

    def lend_lead(self, batch: Batch) -> Callable[[], None]:
        """While it is idle: hold later batches back, and give a call that runs this one, and then lets them go on."""
        raise NotImplementedError

    def compute(
        self, lines: Sequence[Line], stages: Schedule, registers: list[Component], heeded: set[str], is_write: bool
    ) -> int | None:
        """While it is idle: run lines of whole arrays, and count the fused ones. `None` if that raised a heeded flag.

        With `is_write`, the last line writes its target in place, or else it gives `None`.
        """
        raise NotImplementedError

    @abstractmethod
    def read(self, index: int, parts: Sequence[tuple[Component, Path]]) -> list[Component]:
        """The arrays behind one slot's finished components, seen through their views."""

    @abstractmethod
    def counters(self) -> dict[str, int]:
        """Its entries in ``stats()``."""

    def unreported_loss(self) -> Status:
        """The status, once, of a device that was lost while it had nothing to do."""
        return OK

    def snapshot(self, array: Array, copy: bool) -> Array:
        """Host data in a layout that it can take: a dense copy, or if allowed the array itself."""
        return np.array(array, array.dtype.newbyteorder("="), order="C", copy=copy or None)

    def placed(self, array: Array) -> Component:
        """The component for a snapshot."""
        return Unplaced(array)

    def taken_back(self, array: Component) -> Component:
        """The component for an array that `read` gave."""
        return array

    def can_lend(self, parts: Sequence[Component]) -> bool:
        """Whether users can be given these components without a step to place them first."""
        return Unplaced not in map(type, parts)

    def is_pooled(self, buffer: Array) -> bool:
        """Whether one of the references to a buffer is that of a pool."""
        return False

    def trusted(self, spec: Spec) -> Spec:
        """As much of what NumPy would give as holds for its own results."""
        return without_layout(spec)
