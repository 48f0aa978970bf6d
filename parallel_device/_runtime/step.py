"""Steps, and the cells that hold their results.

The host fills in a step before publishing it. Worker `i` then touches only entry `i` of each cell's
`parts`. The dispatcher retires the step, under its lock, once every worker has reported it.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from .._program.program import Path
from .._program.types import Array, Component
from .._program.warning import Site as Site
from .._program.warning import running_site
from .._status import CancelledError
from .waiting import Waiters, wait_for, wake

if TYPE_CHECKING:
    from .failure import Failure

T = TypeVar("T")

_NO_CONTEXT = contextvars.Context()


class Unplaced:
    """A component that is still in host memory. It moves to its device when a step first reads it."""

    def __init__(self, host: Array) -> None:
        self.host = host


class Maker(Protocol):
    """What can compute deferred components."""

    def compute(self, parts: Sequence["Deferred"]) -> None:
        """`fill` each of them."""


class Deferred:
    """A component that was computed but not stored. It is computed again if something reads it."""

    array: Component

    def __init__(self, recipe: Maker, register: int, was_read: set[int]) -> None:
        self.recipe: Maker | None = recipe
        """Until it has its array."""
        self.register = register
        self._was_read = was_read

    def fill(self, array: Component) -> None:
        """Give it its array, unless another thread has."""
        vars(self).setdefault("array", array)
        self.recipe = None

    def read(self) -> Component:
        self._was_read.add(self.register)
        if (recipe := self.recipe) is not None:
            recipe.compute([self])
        return self.array


class _ComputedParts:
    """Stands in for the `parts` of a retired cell that has deferred ones, so that no reader meets a `Deferred`."""

    def __get__(self, cell: "Cell", owner: type) -> list[Component]:
        if (entries := cell.deferred) is not None:
            vars(cell).setdefault("parts", [part.read() if type(part) is Deferred else part for part in entries])
            cell.deferred = None
        return cell.parts


class Cell:
    """Storage for one result: a component per device, filled in by the workers."""

    parts: list[Component] = _ComputedParts()  # type: ignore[assignment]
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
    is_foretold = False
    """Its shapes and strides were known at dispatch."""
    snapshot_bytes = 0
    """Host memory copied to make it."""
    is_awaited = False
    """Somebody has waited for it, or is about to read it."""
    deferred: list[Component] | None = None
    """Its components, while some may be `Deferred`. Retiring then takes `parts` away until somebody asks."""

    def __init__(self, parts: list[Component]) -> None:
        self.parts = parts

    def entries(self) -> list[Component]:
        """`parts`, with nothing computed."""
        return self.deferred or self.parts

    def is_deferred(self) -> bool:
        """Whether asking for `parts` would compute something."""
        return any([type(part) is Deferred and part.recipe is not None for part in self.deferred or ()])

    def is_doomed(self) -> bool:
        """Whether it has failed or is going to."""
        step = self.step  # Read first: retiring sets `failure` before it clears `step`.
        return (step is not None and step.aborted) or self.failure is not None

    def is_needed_after(self, step_id: int) -> bool:
        """Whether anything can read it once the step with this id has run."""
        # In this order: `last_use` is final only once no new step can read it.
        return (self.moved_to is None and (self.owner is None or self.owner() is not None)) or self.last_use > step_id


class Step:
    """The state of one run of an instruction, which every device shares."""

    size = 0
    """The elements in its largest array."""
    seconds = 0.0
    """How long it should take."""
    is_led = False
    """One thread runs it for all the slots."""
    reports_due = 0
    salvage: dict[int, Sequence[Component]] | None = None
    """If it is a write that may be survived: what each device's targets held when it failed."""
    fused = False
    sent_because = ""
    """On the last step of a window: why that was sent."""
    endings: dict[int, str] | None = None
    """On the last step of a kernel: why that ended there, by slot."""
    host_calls: dict[int, int] | None = None
    """How many of its calls NumPy made on the host because the device could not, by slot."""
    aborted = False
    cancelled_by_user = False
    done = False
    rendezvous: object = None
    outlines: dict[int, Any] | None = None
    """If its results are not known in advance: the structure and dtypes that each device found."""
    on_retire: tuple[Callable[["Failure | None"], None], ...] = ()
    on_abort: Callable[["Step"], None] | None = None
    """Tells devices in other processes."""

    def __init__(self, id: int, name: str, site: Site, context: contextvars.Context) -> None:
        self.id = id
        self.name = name
        self.site = site
        self.context = context
        self.inputs: list[tuple[Cell, Path]] = []
        self.outputs: list[Cell] = []
        self.errors: dict[int, BaseException] = {}
        self.waiters: Waiters = set()
        """Woken when it is aborted, and when it is retired."""

    def own_context(self) -> contextvars.Context:
        """A copy of its context, since two threads cannot enter one. Warnings in it name the step's line."""
        context = self.context.copy()
        context.run(running_site.set, self.site)
        return context

    def forget_arguments(self) -> None:
        """A finished op holds none of its arguments, though a slot or a PendingOp may still hold it."""
        self.inputs, self.outputs, self.on_retire = [], [], ()
        self.rendezvous = self.outlines = None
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
