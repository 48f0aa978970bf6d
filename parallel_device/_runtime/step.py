"""Steps, the cells that hold their results, and the slot that a kernel runs in.

The host fills in a step before publishing it. Worker `i` then touches only entry `i` of each cell's
`parts`. The dispatcher retires the step, under its lock, once every worker has reported it.
"""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from .._program.program import Path, follow
from .._status import CancelledError
from .device import Device
from .waiting import Waiters, wait_for, wake

if TYPE_CHECKING:
    from .failure import Failure
    from .rendezvous import Group

T = TypeVar("T")

Kernel = Callable[["Slot", list[Any]], Sequence[Any]]
"""What a step does on one device: from its input components to its output components."""

Site = tuple[str, int]
"""The file and line that dispatched a step."""

_NO_CONTEXT = contextvars.Context()


class Unplaced:
    """A component that is still in host memory. It moves to its device when a step first reads it."""

    def __init__(self, host: Any) -> None:
        self.host = host


class Cell:
    """Storage for one result: a component per device, filled in by the workers."""

    # Defaults live on the class: most cells of small ops never set any of them.
    step: "Step | None" = None
    """The step that produces it, until that is retired."""
    failure: "Failure | None" = None
    owner: Callable[[], object] | None = None
    """A weak reference to the host's value. Once that is gone, no new step can read the cell."""
    last_use = 0
    """The id of the last step that reads it."""
    holds = 0
    """How many readers, tapes and queues need it to survive a write."""
    moved_to: Any = None
    """Set once a write may reuse its buffers: the reference that holds the newer value."""
    snapshot_bytes = 0
    """Host memory copied to make it."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts

    def is_doomed(self) -> bool:
        """Whether it has failed or is going to."""
        step = self.step  # Read first: retiring sets `failure` before it clears `step`.
        return (step is not None and step.aborted) or self.failure is not None

    def is_needed_after(self, step_id: int) -> bool:
        """Whether anything can read it once the step with this id has run."""
        # In this order: `last_use` is final only when the owner is gone.
        return self.owner is None or self.owner() is not None or self.last_use > step_id


class Step:
    """One op, as every device sees it."""

    id = 0
    specs: Sequence[Any] = ()
    """What is known in advance of each output."""
    claims: Sequence[Cell] = ()
    """The cells that it writes. Output `k` is claim `k` after the write."""
    targets: Sequence[int] = ()
    """The positions of the inputs through which it writes."""
    small = False
    """It is quick and pure, so it may run ahead of a fused group that it does not depend on."""
    is_function = False
    """It runs a user's code, which may use queues."""
    fused = False
    pattern: Any = None
    """The fused group that begins with it, as some slot found it."""
    aborted = False
    cancelled_by_user = False
    done = False
    rendezvous: Any = None
    outlines: dict[int, Any] | None = None
    """If its results are not known in advance: the structure and dtypes that each device found."""
    on_retire: tuple[Callable[["Failure | None"], None], ...] = ()
    on_abort: Callable[["Step"], None] | None = None
    """Tells devices in other processes."""
    remaining = 0
    """How many devices have yet to report it."""

    def __init__(
        self, name: str, kernel: Kernel, inputs: list[tuple[Cell, Path]], outputs: list[Cell], site: Site
    ) -> None:
        self.name = name
        self.kernel = kernel
        self.inputs = inputs
        self.outputs = outputs
        self.site = site
        self.context = contextvars.copy_context()
        self.errors: dict[int, BaseException] = {}
        self.waiters: Waiters = set()
        """Woken when it is aborted, and when it is retired."""

    def forget_arguments(self) -> None:
        """A finished op holds none of its arguments, though a slot or a PendingOp may still hold it."""
        self.inputs, self.outputs = [], []
        self.claims = self.on_retire = ()
        self.kernel = self.rendezvous = self.outlines = self.pattern = None  # type: ignore[assignment]
        self.context = _NO_CONTEXT

    def abort(self) -> None:
        """Cancel the components that have not started, and release those that are blocked."""
        was_aborted, self.aborted = self.aborted, True
        if self.on_abort is not None and not was_aborted:
            self.on_abort(self)
        wake(self.waiters)

    def fail(self, index: int, error: BaseException) -> None:
        """Record one device's error. The failing device cancels its siblings itself: nobody has to wait."""
        self.errors[index] = error
        self.abort()

    def is_doomed(self) -> bool:
        """Whether there is no point in running it."""
        for cell, _ in self.inputs:
            if cell.is_doomed():
                return True
        return self.aborted

    def check_cancelled(self) -> None:
        if self.aborted:
            raise CancelledError(f"{self.name} was cancelled")

    def block(self, attempt: Callable[[], T], source: Waiters, timeout: float | None) -> T:
        """`wait_for` on a worker, raising CancelledError if the step is aborted meanwhile."""

        def unless_cancelled() -> T:
            if not (result := attempt()):
                self.check_cancelled()
            return result

        return wait_for(unless_cancelled, (source, self.waiters), timeout)

    def release(self, index: int) -> None:
        """Drop the components of one device that nothing can read any more, without waiting for slower ones."""
        for cell, _ in self.inputs:
            if not cell.is_needed_after(self.id):
                cell.parts[index] = None
        for cell in self.outputs:
            if not cell.is_needed_after(self.id):
                cell.parts[index] = None


class Slot:
    """One position in a ParallelDevice, as its kernels see it."""

    step: Step
    """The step being run."""

    def __init__(
        self,
        index: int,
        devices: Sequence[Device],
        group: Callable[["Slot"], "Group"],
        allocate: Callable[..., Any],
        home: Any,
    ) -> None:
        self.index = index
        self.devices = devices
        self.device = devices[index]
        self._group = group
        self.allocate = allocate
        """Like ``np.empty``, from the slot's buffer pool."""
        self.home = home
        """Who the slot works for: the dispatcher, or its agent on a remote worker."""

    @property
    def group(self) -> "Group":
        """This device's end of the running step's collectives."""
        return self._group(self)

    def fetch(self, cell: Cell, path: Path) -> Any:
        """This device's component of a cell, seen through some views."""
        array = cell.parts[self.index]
        if type(array) is Unplaced:
            array = self.device.to_device(array.host)
            self.device.synchronize([array])
            cell.parts[self.index] = array
        return follow(array, path, self.index) if path else array


class _Current(threading.local):
    slot: Slot | None = None


current = _Current()
"""On a worker thread, its slot."""


def label(devices: Sequence[Device], index: int) -> str:
    """How messages name a slot. Names may repeat, so the index is added where they do."""
    name = devices[index].name
    return name if sum(device.name == name for device in devices) == 1 else f"{name} (slot {index})"
