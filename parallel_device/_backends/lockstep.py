"""Replaying a recording for all the CPU slots from one thread, which leads the team.

Workers that each replay their own part pass the GIL back and forth at every small line, and sleep at every collective.
Here the leader runs small passages for one slot after another, and only large ones side by side. Meanwhile every
worker is idle, or waiting for it.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import cast

from .._compiler.recordings import Passage, Recording
from .._program.program import follow
from .._program.types import Component
from .._program.warning import running_site
from .._runtime.exceptions import caught
from .._runtime.slot import Slot
from .._runtime.step import Step
from .._runtime.waiting import Waiters, wait_for, wake
from .passages import explain
from .scripts import script_for
from .slot import LocalSlot
from .transport import Exchange, run_together

LARGE = 2**15
"""From this many elements, ops on parts gain by running side by side."""
_LONG = 2**21
"""With this many elements in a slot's lines, waiting after each passage costs workers more than the GIL does."""

BySlot = list[list[Component]]


class _Act:
    """One passage, as a recording of its own."""

    def __init__(self, passage: Passage, registers: int) -> None:
        self.passage = passage
        self.reads = [register for register, _ in passage.reads]
        self.stores = tuple([register for register, _ in passage.stores])
        self.is_collective = type(passage.program.lines[0].instruction.function) is Exchange
        self._is_large = any(facts.size >= LARGE for facts in passage.facts)
        reads = tuple([(~place, name) for place, (_, name) in enumerate(passage.reads)])
        spent = tuple([~self.reads.index(register) for register in passage.spent])
        own = dataclasses.replace(passage, reads=reads, spent=spent, is_led=False)
        self._recording = Recording((own,), len(reads), registers, self.stores, passage.is_led)

    def run(self, lead: LocalSlot, step: Step, arrays: BySlot) -> BySlot:
        """From what each slot reads, which it empties, to what each stores."""
        results: BySlot = [[] for _ in arrays]

        def compute(slot: LocalSlot) -> None:
            results[slot.index] = script_for(slot, self._recording)(slot, arrays[slot.index])[1]

        def on_slot(index: int) -> None:
            _attempt(step, index, compute, lead.slots[index])

        if self.is_collective:
            _attempt(step, 0, self._exchange, lead, arrays, results)
        elif self.passage.is_led:
            del arrays[1:]  # First, so that a write can reuse its buffer.
            _attempt(step, 0, compute, lead)
            return results[:1] * len(results)
        elif self._is_large:
            lead.engine.team.map(on_slot, len(arrays))
        else:
            for index in range(len(arrays)):
                on_slot(index)
        return results

    def _exchange(self, lead: LocalSlot, arrays: BySlot, results: BySlot) -> None:
        (line,), places = self.passage.program.lines, {name: at for at, (_, name) in enumerate(self.passage.reads)}
        try:
            operands = [
                [follow(own[places[name]], path, index) for name, path in line.operands]
                for index, own in enumerate(arrays)
            ]
            running_site.set(self.passage.facts[0].site)
            made = run_together(cast(Exchange, line.instruction.function).collective, lead, operands)
        except Exception as error:
            explain(error, self.passage.facts[0])
            raise
        results[:] = [[own[line.results.index(name)] for _, name in self.passage.stores] for own in made]


def _attempt(step: Step, index: int, function: Callable[..., None], *args: object) -> None:
    """An error is that of the slot at `index`, whichever thread meets it."""
    if not step.aborted and (error := caught(Exception, function, *args)) is not None:
        step.fail(index, error)


class Lockstep:
    def __init__(self, recording: Recording) -> None:
        self._results = recording.results
        self._acts = [_Act(passage, recording.registers) for passage in recording.passages]
        meets = any(act.is_collective or act.passage.is_led for act in self._acts)
        work = sum(facts.size for passage in recording.passages if not passage.is_led for facts in passage.facts)
        self.is_worth_joining = meets and work < _LONG
        """Workers that have been woken for it should leave it to the first of them."""

    def run(self, lead: LocalSlot, step: Step, inputs: BySlot) -> BySlot:
        """Each slot's results. It empties each one's inputs. An error is recorded on the step, and voids them."""
        lead.step = step
        everyone = [{~place: array for place, array in enumerate(own)} for own in inputs]
        for own in inputs:
            own.clear()
        for act in self._acts:
            arrays = [[registers[register] for register in act.reads] for registers in everyone]
            for registers in everyone:
                for register in act.passage.spent:
                    del registers[register]
            arrays = act.run(lead, step, arrays)
            if step.aborted:
                return arrays
            for index, registers in enumerate(everyone):
                registers.update(zip(act.stores, arrays[index]))
        return [[registers[register] for register in self._results] for registers in everyone]

    def join(self, slot: Slot, lead: LocalSlot, inputs: list[Component]) -> Sequence[Component]:
        """`run`, as each worker calls it. The first does the work, since it has the team."""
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


def suits(recording: Recording) -> bool:
    """Whether it has parts for each slot, and needs their threads for nothing but collectives."""
    instructions = [line.instruction for passage in recording.passages for line in passage.program.lines]
    return not recording.is_whole and all(each.is_data or type(each.function) is Exchange for each in instructions)


_locksteps: weakref.WeakKeyDictionary[Recording, Lockstep] = weakref.WeakKeyDictionary()


def lockstep_for(recording: Recording) -> Lockstep:
    return _locksteps.get(recording) or _locksteps.setdefault(recording, Lockstep(recording))
