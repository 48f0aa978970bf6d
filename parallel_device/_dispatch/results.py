"""Waiting for values, and reading them. Any thread but the device's own workers may call these."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from .._ir.metadata import TensorSpec, describe
from .._ir.program import follow
from .._ir.types import Component
from .._ops.views import outcome_of
from .._runtime.call_sites import call_site
from .._runtime.event_loops import wait_for_async
from .._runtime.slot import label
from .._runtime.step import Step, Storage, Unplaced
from .._status import DeadlineExceededError, Status, rank, status_of
from .dispatcher import Dispatcher
from .trace_hook import NEVER, current, refuse_wait
from .value import Value

T = TypeVar("T")

ON_LOOP = 0.00025
"""An async task computes lazy ops itself only below this many seconds. An estimate can be several times too low."""


def hold(dispatcher: Dispatcher, value: Value) -> Value:
    """Keep later writes from reusing a value's buffers, for good. Returns the value to keep."""

    def take() -> Value:
        held = value.current()
        held.storage.holds += 1
        return held

    return dispatcher.locked(take)


class holding:
    """`hold` for the length of a block. A hold that Ctrl-C leaves behind only costs one copy."""

    # Not a contextlib.contextmanager, which assigns to the exceptions that pass through it: some are frozen.

    def __init__(self, dispatcher: Dispatcher, values: Sequence[Value]) -> None:
        self._dispatcher = dispatcher
        self._values = values

    def __enter__(self) -> list[Value]:
        self._values = [hold(self._dispatcher, value) for value in self._values]
        return self._values

    def __exit__(self, *exception: object) -> None:
        self._dispatcher.locked(self._release)

    def _release(self) -> None:
        for value in self._values:
            value.storage.holds -= 1


def _overdue(dispatcher: Dispatcher, step: Step, timeout: float | None) -> DeadlineExceededError:
    busy = [label(dispatcher.backend.slots, index) for index, done in enumerate(dispatcher.progress) if done < step.id]
    first = dispatcher.locked(lambda: next(iter(dispatcher.in_flight), step))
    behind = f"It waits behind {first.name}, dispatched at {first.site[0]}:{first.site[1]}. " * (first.id < step.id)
    return DeadlineExceededError(
        f"{step.name} did not finish within {timeout} s: still busy: {', '.join(busy) or 'none'}. {behind}"
        "Nothing was cancelled, so you can wait again."
    )


def wait_step(dispatcher: Dispatcher, step: Step | None, timeout: float | None = None) -> None:
    """Wait until a step has retired."""
    if step is NEVER:
        refuse_wait(call_site())
    if step is not None and not dispatcher.block(lambda: step.done, step.waiters, timeout):
        raise _overdue(dispatcher, step, timeout)


async def flush_graph_async(dispatcher: Dispatcher) -> None:
    """Have the housekeeping thread flush a long lazy graph, which the caller would otherwise do on the event loop."""
    dispatcher.check_can_wait()
    graph = dispatcher.graph
    if graph.seconds > ON_LOOP and dispatcher.closed is None:
        flushes, dispatcher.wants_flush = graph.flushes, True
        await wait_for_async(lambda: graph.flushes != flushes or not dispatcher.wants_flush, (dispatcher.changed,))


async def block_async(dispatcher: Dispatcher, wait: Callable[..., Awaitable[T]], *args: object) -> T:
    """`Dispatcher.block` for a task, which awaits ``wait(*args)``."""
    await flush_graph_async(dispatcher)
    dispatcher.flush()
    try:
        return await wait(*args)
    except KeyboardInterrupt:
        dispatcher.interrupt()
        raise


async def wait_step_async(dispatcher: Dispatcher, step: Step | None) -> None:
    if step is NEVER:
        refuse_wait(call_site())
    await block_async(dispatcher, wait_for_async, lambda: step is None or step.done, [step.waiters] if step else [])


async def wait_value_async(dispatcher: Dispatcher, get: Callable[[], Value]) -> None:
    """Wait for the value that `get` gives, and raise its error."""
    await flush_graph_async(dispatcher)
    storage = get().storage
    storage.is_awaited = True
    await wait_step_async(dispatcher, storage.step)
    dispatcher.raise_failure(storage)


def wait_for_results(dispatcher: Dispatcher, storages: Sequence[Storage], timeout: float | None = None) -> None:
    """Wait for storages, and raise the preferred one of their errors."""
    for storage in storages:
        storage.is_awaited = True
    if steps := [step for storage in storages if (step := storage.step) is not None]:
        wait_step(dispatcher, max(steps, key=lambda step: step.id), timeout)
    if failed := [(rank(storage.failure.status), storage) for storage in storages if storage.failure is not None]:
        dispatcher.raise_failure(min(failed, key=lambda entry: entry[0])[1])


def last_step(dispatcher: Dispatcher) -> tuple[Step | None, int]:
    """The last unfinished step, and the id of the last dispatched. Steps retire in order."""
    dispatcher.flush_graph()
    return dispatcher.locked(lambda: (dispatcher.in_flight[-1] if dispatcher.in_flight else None, dispatcher.last_id))


def take_status(dispatcher: Dispatcher, through: int) -> Status:
    return dispatcher.locked(dispatcher.error_log.take, through)


def wait_status(dispatcher: Dispatcher, timeout: float | None) -> Status:
    """Wait for every op dispatched so far, and report the preferred error that nobody has seen."""
    dispatcher.check_can_wait()
    step, through = last_step(dispatcher)
    try:
        wait_step(dispatcher, step, timeout)
    except DeadlineExceededError as error:
        return status_of(error)
    return status_after_waiting(dispatcher, through)


def status_after_waiting(dispatcher: Dispatcher, through: int) -> Status:
    """Report the preferred unseen error of steps up to id `through`, or else the loss of an idle device."""
    status = take_status(dispatcher, through)
    return dispatcher.backend.unreported_loss() if status.ok and dispatcher.closed is None else status


def components(
    dispatcher: Dispatcher, values: Sequence[Value], indices: Sequence[int] | None = None
) -> list[list[Component]]:
    """For each of some devices, its component of each held and finished value. Some may be `Unplaced`."""
    found = []
    for index in range(dispatcher.count) if indices is None else indices:
        parts = [(value.storage.parts[index], value.path) for value in values]
        placed = iter(dispatcher.backend.read(index, [each for each in parts if type(each[0]) is not Unplaced]))
        found.append(
            [
                Unplaced(follow(part.host, path, index)) if type(part) is Unplaced else next(placed)
                for part, path in parts
            ]
        )
    return found


def _if_finished(
    dispatcher: Dispatcher, values: Sequence[Value], indices: Sequence[int] | None
) -> list[list[Component]]:
    """`components` of finished values, or ``[]`` if any needs a wait. The dispatch lock keeps writes out."""
    for value in values:
        storage = value.storage
        if storage.step or storage.failure or storage.moved_to or (storage.deferred and storage.is_deferred()):
            return []
    return components(dispatcher, values, indices)


def read(
    dispatcher: Dispatcher, values: Sequence[Value], indices: Sequence[int] | None = None
) -> list[list[Component]]:
    """Wait for values, and return their `components`. A later write sees the references to them, and copies."""
    dispatcher.check_caller()
    if dispatcher.backend.runs_inline and (found := dispatcher.locked(_if_finished, dispatcher, values, indices)):
        return found
    with holding(dispatcher, values) as held:
        wait_for_results(dispatcher, [value.storage for value in held])
        return components(dispatcher, held, indices)


def on_host(dispatcher: Dispatcher, part: Component, index: int) -> Component:
    """A component as a NumPy array or scalar, which must not be written."""
    return part.host if type(part) is Unplaced else dispatcher.backend.slots[index].to_host(part)


def spec_of_value(dispatcher: Dispatcher, value: Value) -> TensorSpec:
    """A value's spec with its layout, waiting if only computing it will tell."""
    if value.spec is not None and value.spec.laid_out:
        return value.spec
    root, *views = value.ancestry()
    if root.storage.step is NEVER and (trace := current()) is not None:
        trace.infer_spec(root)
    if (spec := root.spec) is None or not spec.laid_out:
        with holding(dispatcher, [root]) as (held,):
            wait_for_results(dispatcher, [held.storage])
            parts = [part.host if type(part) is Unplaced else part for part in held.storage.parts]
            spec = root.spec = describe(parts, spec)
    for each in views:
        spec = each.spec = outcome_of(each.path[-1], spec).spec
    return spec


def known_spec(dispatcher: Dispatcher, value: Value) -> TensorSpec | None:
    """A value's spec as far as it is known without waiting, or `None` if some length is unknown."""
    spec = value.spec
    if (spec is None or not spec.laid_out) and value.is_ready() and value.storage.failure is None:
        spec = spec_of_value(dispatcher, value)
    return spec if spec is not None and spec.regular else None
