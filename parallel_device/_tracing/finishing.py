"""Turning a trace into a recording, and dispatching that as one op."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._api.stand_in.streams import Stream, with_streams
from .._api.variable import History
from .._backends.replay import Replay
from .._compiler.recordings import Facts, Recording, recording_of
from .._dispatch import prompt
from .._dispatch.results import hold
from .._dispatch.tracing import Blank, Entry, Trace, current
from .._dispatch.value import Request, Value
from .._ops.call import Cast, identity
from .._ops.functions import Invoke
from .._ops.record import Kind, op_of
from .._program.program import Instruction, Line, Program
from .._program.spec import Spec
from .._program.types import Number
from .._runtime.slot import Routine
from .._runtime.step import Cell
from .._runtime.waiting import locked
from .._tensor.apply import materialize
from .._tensor.handle import DeviceCore
from .._tensor.reference import Reference, in_turn, is_out_of_turn

_LINE_COST, _PER_UNIT = 2000, 16
"""For guessing how long a replay takes: the elements that a line costs by itself, and those in a unit of its size."""
_BRIEF = 2**18
"""A replay of this size takes a millisecond or two, which is less than workers lose by taking turns at the GIL."""
_EXACT = (np.where, np.copy, np.negative, np.absolute, np.maximum, np.minimum, identity)


class Finished(NamedTuple):
    """A trace, ready to be dispatched."""

    recording: Recording
    constants: list[Value]
    """Its last inputs."""
    is_function: bool
    can_fail: bool
    size: int
    on_retire: tuple[Any, ...]


def _is_harmless(entry: Entry) -> bool:
    function, specs = entry.instruction.function, [value.spec for value in (*entry.inputs, *entry.outputs)]
    if not entry.instruction.is_data or entry.instruction.targets or None in specs:
        return False
    op, kinds = op_of(function), {spec.dtype.kind for spec in specs if spec}
    if function is not identity and (prompt.may_raise(function, entry.inputs) or not (op.formula or op.fold)):
        return False
    if set(entry.errstate) == {"ignore"}:
        return kinds <= set("biuf")
    is_one_dtype = len({spec.dtype for spec in specs if spec} - {np.dtype(bool)}) <= 1
    is_exact = is_one_dtype and not entry.scalars and (function in _EXACT or isinstance(function, Cast))
    return kinds <= set("biu") or is_exact


def _facts(entry: Entry, errstate: tuple[str, ...]) -> Facts:
    own = None if entry.errstate == errstate else dict(zip(np.geterr(), entry.errstate))
    op = op_of(entry.instruction.function)
    is_told = op.infer is not None or bool(entry.instruction.targets) or op.kind is Kind.MAP
    is_foretold = entry.instruction.is_data and is_told and all(value.spec for value in entry.outputs)
    specs = tuple([value.spec for value in (*entry.inputs, *entry.outputs)])
    return Facts(entry.name, entry.site, own, entry.is_whole, entry.size, is_foretold, _is_harmless(entry), specs)


def _nested(instruction: Instruction) -> Instruction:
    """A function's return no longer ends its step."""
    if isinstance(function := instruction.function, Invoke | Replay):
        return dataclasses.replace(instruction, function=dataclasses.replace(function, is_outermost=False))
    return instruction


def as_result(device: DeviceCore, value: Value) -> Value:
    """A value that a recording can give: one with a register of its own."""
    return materialize(device, "identity", value, value.spec) if value.path else value


def finish(trace: Trace, inputs: Sequence[Value], results: Sequence[Value]) -> Finished:
    """`inputs` are the blanks that stand for what is given at each replay. `results` have no views."""
    cells: dict[Cell, int] = {value.cell: ~place for place, value in enumerate(inputs)}
    constants: list[Value] = []
    read = [*[value for entry in trace.entries for value in entry.inputs], *results]
    for value in read:
        if value.cell not in cells and not (isinstance(value.cell, Blank) and value.cell.stamp is trace.stamp):
            cells[value.cell] = ~len(cells)
            constants.append(hold(trace.dispatcher, value.ancestry()[0]))
            value.cell.snapshot_bytes = 0
    arrays, count = len(cells), 0
    numbers: dict[tuple[type, bytes | int], tuple[int, Number]] = {}

    def register_of(number: Number) -> int:
        key = type(number), number if isinstance(number, int) else np.array(number).tobytes()
        return numbers.setdefault(key, (~(arrays + len(numbers)), number))[0]

    lines = []
    for entry in trace.entries:
        operands = [(cells[value.cell], value.path) for value in entry.inputs]
        operands += [(register_of(number), ()) for number in entry.scalars]
        made, count = range(count, count + len(entry.outputs)), count + len(entry.outputs)
        cells.update(zip([value.cell for value in entry.outputs], made))
        lines.append(Line(_nested(entry.instruction), tuple(operands), tuple(made)))
    errstate, registers = tuple(map(str, np.geterr().values())), [cells[value.cell] for value in results]
    program = Program(tuple(lines), arrays + len(numbers), frozenset(registers))
    facts = [_facts(entry, errstate) for entry in trace.entries]
    recording = recording_of(program, facts, [number for _, number in numbers.values()], registers)
    functions = [entry.instruction.function for entry in trace.entries]
    is_function = any(isinstance(function, Routine) and function.is_function for function in functions)
    size = sum(entry.size + _LINE_COST for entry in trace.entries) // _PER_UNIT
    return Finished(recording, constants, is_function, trace.can_fail, size, trace.on_retire)


def dispatch(
    device: DeviceCore,
    name: str,
    instruction: Instruction,
    finished: Finished,
    inputs: Sequence[Value | Reference],
    results: Sequence[tuple[Spec | None, bool]],
    rebinds: Sequence[tuple[int, Reference]],
) -> list[Value]:
    """Give a recording to every device. Each result has a spec, and says whether it is replicated."""
    specs, replicated = zip(*results)
    hooks: list[Any] = [ref.review for _, ref in rebinds if isinstance(ref, History) and current() is None]

    def send() -> list[Value]:
        if any([ref.has_mixed for _, ref in rebinds]) and is_out_of_turn(device._dispatcher):
            return in_turn(device._dispatcher, send)
        values = [each.get() if isinstance(each, Reference) else each for each in inputs]
        op = Request(name, instruction, [*values, *finished.constants], specs, replicated)
        op.rebinds, op.on_retire, op.size = rebinds, (*finished.on_retire, *hooks), finished.size
        op.small = finished.size <= _BRIEF and finished.recording.is_small
        op.is_builtin = finished.recording.is_whole and all(replicated)
        return device._dispatcher.dispatch(op)

    if hooks and (streams := [ref for _, ref in rebinds if isinstance(ref, Stream)]):
        return with_streams(streams, lambda: locked(device._assigning, send))
    return locked(device._assigning, send) if hooks else send()
