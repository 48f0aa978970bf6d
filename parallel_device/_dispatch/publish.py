"""Turning a request into a step and its values. Called under the dispatch lock."""

from functools import partial

from .._program.program import Path
from .._runtime.step import Cell, Step
from . import mapped_files
from .value import Holder, Request, Value
from .window import Changes


def read_inputs(request: Request, step: Step) -> bool:
    """Bring the inputs up to date with other threads' writes, and give them to the step. True if all are replicated."""
    inputs, replicated = request.inputs, True
    for position, holder in request.targets:
        if inputs[position].cell is not holder.value.cell:
            inputs[position] = inputs[position].rebased(holder.value)
    for position, value in enumerate(inputs):
        if value.cell.moved_to is not None:
            value = inputs[position] = value.current()
        replicated &= value.replicated
        is_copied = request.copies_files and mapped_files.is_read_by(value)
        step.inputs.append((mapped_files.snapshot(value), ()) if is_copied else (value.cell, value.path))
        if value.spec is not None and value.spec.size > step.size:
            step.size = value.spec.size
    return replicated


def plain_inputs(request: Request) -> tuple[list[tuple[Cell, Path]], int, bool] | None:
    """A step's inputs and size, and whether all are replicated. `None` unless it just gives one large, known result."""
    if request.small or request.targets or request.recorders or request.replicated or request.on_retire:
        return None
    if len(request.specs) != 1 or (spec := request.specs[0]) is None:
        return None
    inputs, size, replicated = [], spec.size, True
    for value in request.inputs:
        cell, known = value.cell, value.spec
        if known is None or cell.moved_to is not None or cell.snapshot_bytes:
            return None
        inputs.append((cell, value.path))
        replicated &= value.replicated
        if known.size > size:
            size = known.size
    return inputs, size, replicated


def new_values(request: Request, step: Step, count: int, replicated: bool) -> list[Value]:
    outputs = []
    for position, spec in enumerate(request.specs):
        cell = Cell([None] * count)
        outputs.append(Value(cell, spec, request.replicated[position] if request.replicated else replicated))
        step.outputs.append(cell)
        if spec is None:
            step.outlines = {}
        elif spec.size > step.size:
            step.size = spec.size
    return outputs


def hold_for_tapes(step: Step) -> None:
    for cell in [*[cell for cell, _ in step.inputs], *step.outputs]:
        cell.holds += 1


def written_values(request: Request, step: Step, count: int, replicated: bool, changes: Changes) -> list[Value]:
    """The values that a write makes. Adds the rebinding to `changes`."""
    outputs = []
    for holder in dict.fromkeys([holder for _, holder in request.targets]):
        old = holder.value
        new = Value(Cell([None] * count), old.spec, replicated and request.replicated is None)
        outputs.append(new)
        step.outputs.append(new.cell)
        changes += rebinding(holder, new)
    return outputs


def rebinding(holder: Holder, new: Value) -> Changes:
    """What gives a holder its next value, which may take the buffers of the last."""
    old = holder.value
    new.lineage = old.begin_lineage()
    moves = [] if old.cell.holds else [partial(setattr, old.cell, "moved_to", holder)]
    return [partial(setattr, holder, "value", new), *moves]
