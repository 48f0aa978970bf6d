"""Turning a trace into a recording, and dispatching that as one op."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._api.variable import History
from ..._dispatch import synchronous_errors
from ..._dispatch.results import hold
from ..._dispatch.trace_hook import current
from ..._dispatch.value import Request, Value
from ..._ir.metadata import TensorSpec
from ..._ir.program import Instruction, Node, Program
from ..._ir.types import Number
from ..._numpy.random.streams import Stream, with_streams
from ..._ops.callables import Cast, identity
from ..._ops.record import Kind, op_of
from ..._ops.user_functions import Invoke
from ..._runtime.slot import Routine
from ..._runtime.step import Storage
from ..._runtime.waiting import locked
from ..._tensor.apply import materialize
from ..._tensor.handle import DeviceCore
from ..._tensor.reference import Reference, in_turn, is_out_of_turn
from ..capture.trace import Trace, TracedOp, Tracer
from ..replay.routines import Replay
from .recordings import NodeInfo, Recording, recording_of

_NODE_COST, _PER_UNIT = 2000, 16
"""For guessing how long a replay takes: the elements that a node costs by itself, and those in a unit of its size."""
_BRIEF = 2**18
"""A replay of this size takes a millisecond or two, which is less than workers lose by contending for the GIL."""
_EXACT = (np.where, np.copy, np.negative, np.absolute, np.maximum, np.minimum, identity)


class Finished(NamedTuple):
    """A trace, ready to be dispatched."""

    recording: Recording
    constants: list[Value]
    """The values of the recording's last inputs, which are the same at every replay."""
    is_function: bool
    can_fail: bool
    size: int
    on_retire: tuple[Any, ...]


def _is_harmless(entry: TracedOp) -> bool:
    """Whether an op can neither raise, warn nor write, so that it may be dropped if its results are unused."""
    function, specs = entry.instruction.function, [value.spec for value in (*entry.inputs, *entry.outputs)]
    if not entry.instruction.is_data or entry.instruction.targets or None in specs:
        return False
    op, kinds = op_of(function), {spec.dtype.kind for spec in specs if spec}
    if function is not identity and (
        synchronous_errors.may_raise(function, entry.inputs) or not (op.formula or op.reducer)
    ):
        return False
    if set(entry.errstate) == {"ignore"}:
        return kinds <= set("biuf")
    is_one_dtype = len({spec.dtype for spec in specs if spec} - {np.dtype(bool)}) <= 1
    is_exact = is_one_dtype and not entry.scalars and (function in _EXACT or isinstance(function, Cast))
    return kinds <= set("biu") or is_exact


def _info(entry: TracedOp, errstate: tuple[str, ...]) -> NodeInfo:
    own = None if entry.errstate == errstate else dict(zip(np.geterr(), entry.errstate))
    op = op_of(entry.instruction.function)
    has_rule = op.infer is not None or bool(entry.instruction.targets) or op.kind is Kind.ELEMENTWISE
    is_inferred = entry.instruction.is_data and has_rule and all(value.spec for value in entry.outputs)
    specs = tuple([value.spec for value in (*entry.inputs, *entry.outputs)])
    return NodeInfo(entry.name, entry.site, own, entry.is_whole, entry.size, is_inferred, _is_harmless(entry), specs)


def _nested(instruction: Instruction) -> Instruction:
    """An instruction for use inside a recording, where a function's return does not end the step."""
    if isinstance(function := instruction.function, Invoke | Replay):
        return dataclasses.replace(instruction, function=dataclasses.replace(function, is_outermost=False))
    return instruction


def as_result(device: DeviceCore, value: Value) -> Value:
    """`value` with a register of its own, as each result of a recording needs."""
    return materialize(device, "identity", value, value.spec) if value.path else value


def finish(trace: Trace, inputs: Sequence[Value], results: Sequence[Value]) -> Finished:
    """Build a trace's recording. `inputs` are the tracers for each replay's operands. `results` have no views."""
    storages: dict[Storage, int] = {value.storage: ~place for place, value in enumerate(inputs)}
    constants: list[Value] = []
    read = [*[value for entry in trace.entries for value in entry.inputs], *results]
    for value in read:
        if value.storage not in storages and not (
            isinstance(value.storage, Tracer) and value.storage.stamp is trace.stamp
        ):
            storages[value.storage] = ~len(storages)
            constants.append(hold(trace.dispatcher, value.ancestry()[0]))
            value.storage.snapshot_bytes = 0
    arrays, count = len(storages), 0
    numbers: dict[tuple[type, bytes | int], tuple[int, Number]] = {}

    def register_of(number: Number) -> int:
        key = type(number), number if isinstance(number, int) else np.array(number).tobytes()
        return numbers.setdefault(key, (~(arrays + len(numbers)), number))[0]

    nodes = []
    for entry in trace.entries:
        operands = [(storages[value.storage], value.path) for value in entry.inputs]
        operands += [(register_of(number), ()) for number in entry.scalars]
        made, count = range(count, count + len(entry.outputs)), count + len(entry.outputs)
        storages.update(zip([value.storage for value in entry.outputs], made))
        nodes.append(Node(_nested(entry.instruction), tuple(operands), tuple(made)))
    errstate, registers = tuple(map(str, np.geterr().values())), [storages[value.storage] for value in results]
    program = Program(tuple(nodes), arrays + len(numbers), frozenset(registers))
    info = [_info(entry, errstate) for entry in trace.entries]
    recording = recording_of(program, info, [number for _, number in numbers.values()], registers)
    functions = [entry.instruction.function for entry in trace.entries]
    is_function = any(isinstance(function, Routine) and function.is_function for function in functions)
    size = sum(entry.size + _NODE_COST for entry in trace.entries) // _PER_UNIT
    return Finished(recording, constants, is_function, trace.can_fail, size, trace.on_retire)


def dispatch(
    device: DeviceCore,
    name: str,
    instruction: Instruction,
    finished: Finished,
    inputs: Sequence[Value | Reference],
    results: Sequence[tuple[TensorSpec | None, bool]],
    rebinds: Sequence[tuple[int, Reference]],
) -> list[Value]:
    """Dispatch a recording as one op, and return its outputs. `results` gives the spec and replication of each."""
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
