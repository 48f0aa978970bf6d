"""The interface of a back end: it launches batches, moves memory, and says when it has finished."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._ir.metadata import TensorSpec, without_layout
from .._ir.program import Path
from .._ir.types import Args, Array, Component, Function, Kwargs
from .._native.core import LazyGraph
from .._runtime.batch import Batch
from .._runtime.slot import Slot
from .._runtime.step import Step, Unplaced
from .._status import OK, Status


class Options(NamedTuple):
    """The options of a ParallelDevice that its back end needs."""

    fusion: str
    collective_timeout: float | None


class Owner(Protocol):
    """The object that a back end reports to, usually the dispatcher."""

    graph: LazyGraph

    def report(self, index: int, steps: list[Step], began: float) -> None:
        """Note that slot `index` has finished `steps`, in order, having started them at time `began`."""

    def is_oldest(self, step: Step) -> bool:
        """Whether every earlier step has retired."""


class Backend(ABC):
    """Serves all the slots of one ParallelDevice. The defaults suit arrays that are not NumPy's."""

    runs_inline = False
    """True if components are NumPy arrays in this process, so the caller may compute on them and run batches itself."""
    cluster: tuple[Any, Sequence[str]] | None = None
    """On a Dask cluster: the client, and the address of each slot's worker."""

    def __init__(self, slots: Sequence[Slot], options: Options) -> None:
        self.slots = slots
        self.options = options

    @abstractmethod
    def start(self, home: Owner) -> None:
        """Start the workers. `stop` is called even if this raises."""

    def prepare(self) -> None:  # noqa: B027
        """Import what running steps takes. Called before the first one, so that closing never has to import."""

    @abstractmethod
    def stop(self) -> None:
        """End the workers once they have reported every step, and wait for that."""

    @abstractmethod
    def launchers(self, batch: Batch) -> list[Callable[[], object]]:
        """The calls that launch a batch. They are written in C, so that Ctrl-C cannot come between them."""

    def run_here(self, batch: Batch) -> None:
        """Run a batch of one small step on the calling thread, and record its errors on the step."""
        raise NotImplementedError

    def reserve_for_caller(self, batch: Batch) -> Callable[[], None]:
        """Hold later batches back, and return a call that runs `batch` and then releases them. Only while idle."""
        raise NotImplementedError

    def try_with_pool(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        """A NumPy call on whole arrays, divided by the thread pool, or `NotImplemented`. The back end must be idle."""
        raise NotImplementedError

    @abstractmethod
    def read(self, index: int, parts: Sequence[tuple[Component, Path]]) -> list[Component]:
        """The arrays behind one slot's finished components, seen through their views."""

    @abstractmethod
    def counters(self) -> dict[str, int]:
        """The back end's entries in ``stats()``."""

    def rest(self) -> None:  # noqa: B027
        """Give up the memory that it keeps for reuse."""

    def unreported_loss(self) -> Status:
        """The status, once, of a device that was lost while it had nothing to do."""
        return OK

    def snapshot(self, array: Array, copy: bool) -> Array:
        """Host data in a layout that the devices accept: a dense copy, or the array itself if `copy` is false."""
        return np.array(array, array.dtype.newbyteorder("="), order="C", copy=copy or None)

    def placed(self, array: Array) -> Component:
        """The component that holds the result of `snapshot`."""
        return Unplaced(array)

    def taken_back(self, array: Component) -> Component:
        """The component for an array that `read` gave."""
        return array

    def can_lend(self, parts: Sequence[Component]) -> bool:
        """Whether users can be given these components without a step to place them first."""
        return Unplaced not in map(type, parts)

    def trusted(self, spec: TensorSpec) -> TensorSpec:
        """The part of NumPy's predicted `spec` that also holds for this back end's results."""
        return without_layout(spec)
