"""Turning a request into a step and its values. Called under the dispatch lock."""

from functools import partial

from .._runtime.step import Cell, Step
from .value import Lineage, Request, Value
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
        step.inputs.append((value.cell, value.path))
        if value.spec is not None and value.spec.size > step.size:
            step.size = value.spec.size
    return replicated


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
        new.lineage = old.lineage = old.lineage or Lineage()
        outputs.append(new)
        step.outputs.append(new.cell)
        changes.append(partial(setattr, holder, "value", new))
        if not old.cell.holds:
            changes.append(partial(setattr, old.cell, "moved_to", holder))
    return outputs
