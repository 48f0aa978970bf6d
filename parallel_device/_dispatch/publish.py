"""Turning a request into a step and its values, and checking the results. Called under the dispatch lock."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from .._ir.program import Path
from .._runtime.failure import ErrorLog, Failure, resolve
from .._runtime.imports import import_on_use
from .._runtime.slot import Slot, label
from .._runtime.step import Step, Storage
from . import mapped_files
from .monitor import Monitor
from .value import Holder, Request, Value
from .window import Changes

if TYPE_CHECKING:
    from .._ops.user_functions import check_result_types
else:
    import_on_use(globals(), ".._ops.user_functions", "check_result_types")


def read_inputs(request: Request, step: Step) -> bool:
    """Bring the inputs up to date with other threads' writes, and give them to the step. True if all are replicated."""
    inputs, replicated = request.inputs, True
    for position, holder in request.targets:
        if inputs[position].storage is not holder.value.storage:
            inputs[position] = inputs[position].rebased(holder.value)
    for position, value in enumerate(inputs):
        if value.storage.moved_to is not None:
            value = inputs[position] = value.current()
        replicated &= value.replicated
        is_copied = request.copies_files and mapped_files.is_read_by(value)
        step.inputs.append((mapped_files.snapshot(value), ()) if is_copied else (value.storage, value.path))
        if value.spec is not None and value.spec.size > step.size:
            step.size = value.spec.size
    return replicated


def plain_inputs(request: Request) -> tuple[list[tuple[Storage, Path]], int, bool] | None:
    """A step's inputs, its size, and whether all are replicated. `None` unless it has one large, known result."""
    if request.small or request.targets or request.recorders or request.replicated or request.on_retire:
        return None
    if len(request.specs) != 1 or (spec := request.specs[0]) is None:
        return None
    inputs, size, replicated = [], spec.size, True
    for value in request.inputs:
        storage, known = value.storage, value.spec
        if known is None or storage.moved_to is not None or storage.snapshot_bytes:
            return None
        inputs.append((storage, value.path))
        replicated &= value.replicated
        if known.size > size:
            size = known.size
    return inputs, size, replicated


def new_values(request: Request, step: Step, count: int, replicated: bool) -> list[Value]:
    """The output values of an op that writes nothing. Adds their empty storages to the step."""
    outputs = []
    for position, spec in enumerate(request.specs):
        storage = Storage([None] * count)
        outputs.append(Value(storage, spec, request.replicated[position] if request.replicated else replicated))
        step.outputs.append(storage)
        if spec is None:
            step.result_types = {}
        elif spec.size > step.size:
            step.size = spec.size
    return outputs


def hold_for_tapes(step: Step) -> None:
    for storage in [*[storage for storage, _ in step.inputs], *step.outputs]:
        storage.holds += 1


def written_values(request: Request, step: Step, count: int, replicated: bool, changes: Changes) -> list[Value]:
    """The output values of a write. Adds to `changes` the calls that rebind its targets."""
    outputs = []
    for holder in dict.fromkeys([holder for _, holder in request.targets]):
        old = holder.value
        new = Value(Storage([None] * count), old.spec, replicated and request.replicated is None)
        outputs.append(new)
        step.outputs.append(new.storage)
        changes += rebinding(holder, new)
    return outputs


def rebinding(holder: Holder, new: Value) -> Changes:
    """The calls that give a holder its next value, which may reuse the buffers of the last."""
    old = holder.value
    new.lineage = old.begin_lineage()
    moves = [] if old.storage.holds else [partial(setattr, old.storage, "moved_to", holder)]
    return [partial(setattr, holder, "value", new), *moves]


def _compare_result_types(step: Step, result_types: dict[int, Any], slots: Sequence[Slot]) -> None:
    """Fail a step whose devices returned results that differ in structure or dtypes."""
    try:
        first = next(iter(result_types.values()))
        if any(each != first for each in result_types.values()):
            names = [label(slots, index) for index in sorted(result_types)]
            check_result_types(step.name, [result_types[index] for index in sorted(result_types)], names)
    except Exception as error:  # Comparing trees can run a user's code.
        step.fail(-1, error.with_traceback(None))


def conclude(step: Step, slots: Sequence[Slot], monitor: Monitor, error_log: ErrorLog) -> Failure | None:
    """The preferred failure of a finished step, or `None`. It is counted, and logged unless it came from an input."""
    if step.result_types and not step.aborted:
        _compare_result_types(step, step.result_types, slots)
    failure = resolve(step, slots)
    if failure is not None:
        monitor.ops_failed += 1
        if failure.status.step_id == step.id:
            error_log.add(failure)
        step.errors = {}
    return failure
