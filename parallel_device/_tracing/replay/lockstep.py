"""Replaying a recording for all the CPU slots from one thread, the leader, which owns the thread pool.

Workers that each replay their own part pass the GIL back and forth at every small node, and sleep at every collective.
Here the leader runs small segments for one slot after another, and only large ones side by side. Meanwhile every
worker is idle, or waiting for it.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import cast

from ..._collectives.transport import Exchange, run_together
from ..._executor.local_slot import LocalSlot
from ..._ir.program import follow
from ..._ir.types import Component
from ..._runtime.call_sites import running_site
from ..._runtime.exceptions import caught
from ..._runtime.slot import Slot
from ..._runtime.step import Step
from ..._runtime.waiting import Waiters, wait_for, wake
from ..optimize.recordings import Recording, Segment
from .codegen import replay_function_for
from .segments import explain

_PARALLEL_SIZE = 2**15
"""From this many elements, per-device ops gain by running side by side."""
_LONG = 2**21
"""With this many elements in a slot's nodes, waiting after each segment costs workers more than the GIL does."""

BySlot = list[list[Component]]


class _SegmentRun:
    """One segment, wrapped as a recording of its own so that it can run for all the slots before the next does."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.reads = [register for register, _ in segment.reads]
        self.stores = tuple([register for register, _ in segment.stores])
        self.is_collective = type(segment.program.nodes[0].instruction.function) is Exchange
        self._is_large = any(info.size >= _PARALLEL_SIZE for info in segment.info)
        reads = tuple([(~place, name) for place, (_, name) in enumerate(segment.reads)])
        spent = tuple([~self.reads.index(register) for register in segment.spent])
        own = dataclasses.replace(segment, reads=reads, spent=spent, runs_once=False)
        self._recording = Recording((own,), len(reads), self.stores, segment.runs_once)

    def run(self, lead: LocalSlot, step: Step, arrays: BySlot) -> BySlot:
        """Run the segment, and return what each slot stores. It empties `arrays`, which has what each slot reads."""
        results: BySlot = [[] for _ in arrays]

        def compute(slot: LocalSlot) -> None:
            results[slot.index] = replay_function_for(slot, self._recording)(slot, arrays[slot.index])[1]

        def on_slot(index: int) -> None:
            _attempt(step, index, compute, lead.slots[index])

        if self.is_collective:
            _attempt(step, 0, self._exchange, lead, arrays, results)
        elif self.segment.runs_once:
            del arrays[1:]  # First, so that a write can reuse its buffer.
            _attempt(step, 0, compute, lead)
            return results[:1] * len(results)
        elif self._is_large:
            lead.engine.pool.map(on_slot, range(len(arrays)))
        else:
            for index in range(len(arrays)):
                on_slot(index)
        return results

    def _exchange(self, lead: LocalSlot, arrays: BySlot, results: BySlot) -> None:
        (node,), places = self.segment.program.nodes, {name: at for at, (_, name) in enumerate(self.segment.reads)}
        try:
            operands = [
                [follow(own[places[name]], path, index) for name, path in node.operands]
                for index, own in enumerate(arrays)
            ]
            running_site.set(self.segment.info[0].site)
            made = run_together(cast(Exchange, node.instruction.function).collective, lead, operands)
        except Exception as error:
            explain(error, self.segment.info[0])
            raise
        results[:] = [[own[node.results.index(name)] for _, name in self.segment.stores] for own in made]


def _attempt(step: Step, index: int, function: Callable[..., None], *args: object) -> None:
    """Make a call unless the step is aborted. An error fails the slot at `index`, whichever thread meets it."""
    if not step.aborted and (error := caught(Exception, function, *args)) is not None:
        step.fail(index, error)


class Lockstep:
    """Runs a recording for all the slots, one segment at a time."""

    def __init__(self, recording: Recording) -> None:
        self._results = recording.results
        self._runs = [_SegmentRun(segment) for segment in recording.segments]
        meets = any(run.is_collective or run.segment.runs_once for run in self._runs)
        work = sum(info.size for segment in recording.segments if not segment.runs_once for info in segment.info)
        self.is_worth_joining = meets and work < _LONG
        """True if workers that have been woken for the recording should leave it to the first of them."""

    def run(self, lead: LocalSlot, step: Step, inputs: BySlot) -> BySlot:
        """Return each slot's results, and empty its inputs. An error is recorded on the step, and voids the results."""
        lead.step = step
        everyone = [{~place: array for place, array in enumerate(own)} for own in inputs]
        for own in inputs:
            own.clear()
        for run in self._runs:
            arrays = [[registers[register] for register in run.reads] for registers in everyone]
            for registers in everyone:
                for register in run.segment.spent:
                    del registers[register]
            arrays = run.run(lead, step, arrays)
            if step.aborted:
                return arrays
            for index, registers in enumerate(everyone):
                registers.update(zip(run.stores, arrays[index]))
        return [[registers[register] for register in self._results] for registers in everyone]

    def join(self, slot: Slot, lead: LocalSlot, inputs: list[Component]) -> Sequence[Component]:
        """Return this slot's results. Every worker calls it, and the first runs them all, as it has the thread pool."""
        step = slot.step
        handover = slot.meet(slot).share("a recording", inputs, _Handover)
        if slot.index == 0:
            try:
                handover.is_running = True
                handover.results = self.run(lead, step, handover.inputs)
            finally:
                handover.is_running = False
                wake(handover.waiters)
        else:  # Once the leader has begun, it may use this slot until it stops, even if the step is aborted.
            wait_for(
                lambda: (handover.results or step.aborted) and not handover.is_running, (handover.waiters, step.waiters)
            )
        if slot.index in step.errors:
            raise step.errors[slot.index]
        step.check_cancelled()
        return handover.results[slot.index]


@dataclasses.dataclass
class _Handover:
    inputs: BySlot
    is_running: bool = False
    results: BySlot = dataclasses.field(default_factory=list)
    waiters: Waiters = dataclasses.field(default_factory=set)


def can_run_in_lockstep(recording: Recording) -> bool:
    """Whether a recording has per-device ops, and needs the slots' own threads for nothing but collectives."""
    instructions = [node.instruction for segment in recording.segments for node in segment.program.nodes]
    return not recording.is_whole and all(each.is_data or type(each.function) is Exchange for each in instructions)


_locksteps: weakref.WeakKeyDictionary[Recording, Lockstep] = weakref.WeakKeyDictionary()


def lockstep_for(recording: Recording) -> Lockstep:
    return _locksteps.get(recording) or _locksteps.setdefault(recording, Lockstep(recording))
