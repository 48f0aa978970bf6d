"""Steps, and the storages that hold their results.

The host fills in a step before publishing it. Worker `i` then touches only entry `i` of each storage's
`parts`. The dispatcher retires the step, under its lock, once every worker has reported it.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from .._ir.program import Path
from .._ir.types import Array, Component
from .._status import CancelledError
from .call_sites import Site, running_site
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
    """A rematerializer: an object that can recompute deferred components."""

    def compute(self, parts: Sequence["Deferred"]) -> None:
        """Compute each of `parts`, and `fill` it."""


class Deferred:
    """A component that was computed but not stored. It is computed again if something reads it."""

    array: Component

    def __init__(self, rematerializer: Maker, register: int, was_read: set[int]) -> None:
        self.rematerializer: Maker | None = rematerializer
        """`None` once the component has its array."""
        self.register = register
        self._was_read = was_read

    def fill(self, array: Component) -> None:
        """Store the computed array, unless another thread already has."""
        vars(self).setdefault("array", array)
        self.rematerializer = None

    def read(self) -> Component:
        self._was_read.add(self.register)
        if (rematerializer := self.rematerializer) is not None:
            rematerializer.compute([self])
        return self.array


class _ComputedParts:
    """Stands in for the `parts` of a retired storage that has deferred ones, so that no reader meets a `Deferred`."""

    def __get__(self, storage: "Storage", owner: type) -> list[Component]:
        if (entries := storage.deferred) is not None:
            vars(storage).setdefault("parts", [part.read() if type(part) is Deferred else part for part in entries])
            storage.deferred = None
        return storage.parts


class Storage:
    """Storage for one result: a component per device, filled in by the workers."""

    parts: list[Component] = _ComputedParts()  # type: ignore[assignment]
    # Defaults live on the class: most storages of small ops never set any of them.
    step: "Step | None" = None
    """The step that produces it, until that is retired."""
    failure: "Failure | None" = None
    owner: Callable[[], object] | None = None
    """A weak reference to the host's value. Once that is gone, no new step can read the storage."""
    last_use = 0
    """The id of the last step that reads it."""
    holds = 0
    """How many readers, tapes and queues need it to survive a write."""
    moved_to: Any = None
    """Set once a write may reuse its buffers: the reference that holds the newer value."""
    is_inferred = False
    """Whether its shapes and strides were known at dispatch."""
    snapshot_bytes = 0
    """The bytes of host memory that were copied to make it."""
    is_awaited = False
    """Whether somebody has waited for it, or is about to read it."""
    deferred: list[Component] | None = None
    """Its components, while some may be `Deferred`. Retiring then deletes `parts` until it is next read."""

    def __init__(self, parts: list[Component]) -> None:
        self.parts = parts

    def entries(self) -> list[Component]:
        """The components, with any `Deferred` ones left uncomputed."""
        return self.deferred or self.parts

    def is_deferred(self) -> bool:
        """Whether asking for `parts` would compute something."""
        return any([type(part) is Deferred and part.rematerializer is not None for part in self.deferred or ()])

    def is_doomed(self) -> bool:
        """Whether the step that produces it has failed or is going to."""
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
    """Its estimated running time."""
    runs_once = False
    """Whether one thread runs it for all the slots."""
    reports_due = 0
    salvage: dict[int, Sequence[Component]] | None = None
    """For a write whose targets outlive its failure: what each device's targets held when it failed."""
    fused = False
    sent_because = ""
    """On the last step of a window: why the window was launched."""
    endings: dict[int, str] | None = None
    """On the last step of a kernel: why the kernel ended there, by slot."""
    host_calls: dict[int, int] | None = None
    """How many of its calls NumPy made on the host because the device could not, by slot."""
    aborted = False
    cancelled_by_user = False
    done = False
    rendezvous: object = None
    result_types: dict[int, Any] | None = None
    """If its results are not known in advance: the structure and dtypes that each device found."""
    on_retire: tuple[Callable[["Failure | None"], None], ...] = ()
    on_abort: Callable[["Step"], None] | None = None
    """Called on the first abort, to tell devices in other processes."""

    def __init__(self, id: int, name: str, site: Site, context: contextvars.Context) -> None:
        self.id = id
        self.name = name
        self.site = site
        self.context = context
        self.inputs: list[tuple[Storage, Path]] = []
        self.outputs: list[Storage] = []
        self.errors: dict[int, BaseException] = {}
        self.waiters: Waiters = set()
        """Woken when it is aborted, and when it is retired."""

    def own_context(self) -> contextvars.Context:
        """A copy of its context, since two threads cannot enter one. Warnings in it name the step's line."""
        context = self.context.copy()
        context.run(running_site.set, self.site)
        return context

    def forget_arguments(self) -> None:
        """Drop a finished step's references to its arguments, since a slot or a PendingOp may still hold the step."""
        self.inputs, self.outputs, self.on_retire = [], [], ()
        self.rendezvous = self.result_types = None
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
        """Whether the step is aborted, or one of its inputs has failed or is going to."""
        for storage, _ in self.inputs:
            if storage.is_doomed():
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
