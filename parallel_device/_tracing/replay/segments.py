"""Running one segment of a recording on a slot. Unlike a batch it has no steps, and stops at its first error."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from ..._compiler.kernel import Stage, nodes_of
from ..._compiler.schedule import schedule_for
from ..._executor.execute import Observer, execute, run_node
from ..._executor.local_slot import LocalSlot
from ..._ir.types import Component
from ..._runtime.call_sites import running_site
from ..._runtime.exceptions import add_note
from ..._status import CancelledError
from ..optimize.recordings import NodeInfo, Segment


def explain(error: BaseException, info: NodeInfo) -> None:
    """Add a note to an error, naming the recorded op and its call site. A cancellation gets none."""
    if not isinstance(error, CancelledError):
        add_note(error, f"Raised by {info.name}, recorded at {info.site[0]}:{info.site[1]}")


class _Replaying(Observer):
    """An observer for which an error ends the run, with a note that names the recorded op."""

    def __init__(self, slot: LocalSlot, segment: Segment) -> None:
        self.slot, self._info = slot, segment.info

    def guard(self, node: int, work: Callable[..., None], *args: object) -> None:
        running_site.set(self._info[node].site)
        try:
            work(*args)
        except BaseException as error:
            explain(error, self._info[node])
            raise

    def size_of(self, node: int, operands: Sequence[Component]) -> int:
        return self._info[node].size

    def finished(self, stage: Stage, is_last: bool) -> None:
        self.slot.step.fused |= len(nodes_of(stage)) > 1


def replay_node(
    slot: LocalSlot, segment: Segment, number: int, registers: list[Component], dying: frozenset[int]
) -> None:
    """Run one node of a segment by itself."""
    observer = _Replaying(slot, segment)
    observer.guard(number, run_node, observer, number, segment.program.nodes[number], registers, dying)


def _run_segment(slot: LocalSlot, segment: Segment, outer: dict[int, Component]) -> None:
    """Run a segment: set the registers in `outer` that it stores, and clear those that it reads last."""
    program, first = segment.program, segment.info[0]
    registers = program.registers([None] * program.inputs)
    for name, number in segment.numbers.items():
        registers[name] = number
    for register, name in segment.reads:
        registers[name] = outer[register]
    for register in segment.spent:
        outer[register] = None
    inputs = registers[: ~program.inputs : -1] if slot.fuses and first.is_inferred else None
    stages = schedule_for(program, inputs, slot.index)
    with np.errstate(**first.errstate or {}):  # type: ignore[arg-type]
        execute(program, stages, registers, _Replaying(slot, segment), program.kept)
    for register, name in segment.stores:
        outer[register] = registers[name]


def advance(slot: LocalSlot, segment: Segment, registers: dict[int, Component]) -> None:
    """Run a segment on a slot. If the leader runs it for all slots, take its results from the first slot."""
    if not segment.runs_once or slot.lead is None:
        _run_segment(slot, segment, registers)
        return
    if slot.index == 0:
        slot.lead.step = slot.step
        _run_segment(slot.lead, segment, registers)
    for register in segment.spent:
        registers[register] = None
    made = [registers.get(register) for register, _ in segment.stores]
    made = slot.meet(slot).share("a part of a recording", made, operator.itemgetter(0))
    registers.update(zip([register for register, _ in segment.stores], made))
