"""The routines that replay a recording, once or in a loop, as one step. They run on the workers."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from .._compiler.recordings import Passage, Recording
from .._program.program import Instruction, follow
from .._program.types import Component
from .._runtime.slot import Routine, Slot
from .passages import run_passage
from .slot import LocalSlot


def _exit_unless(predicate: Component, *carried: Component) -> None:
    """Marks where a loop's condition ends."""


EXIT = Instruction(_exit_unless, (), {}, 0)


def _registers(recording: Recording, inputs: list[Component]) -> list[Component]:
    """It empties `inputs`, so that a write can reuse a buffer that nothing else holds."""
    registers = [None] * recording.registers + inputs[::-1]
    inputs.clear()
    return registers


def _advance(slot: LocalSlot, passage: Passage, registers: list[Component]) -> None:
    slot.step.check_cancelled()
    if not passage.is_led or slot.lead is None:
        return run_passage(slot, passage, registers)
    if slot.index == 0:
        slot.lead.step = slot.step
        run_passage(slot.lead, passage, registers)
    for register in passage.spent:
        registers[register] = None
    made = [registers[register] for register, _ in passage.stores]
    made = slot.meet(slot).share("a part of a recording", made, operator.itemgetter(0))
    for (register, _), array in zip(passage.stores, made):
        registers[register] = array
    return None


@dataclass(eq=False)
class Replay(Routine):
    recording: Recording
    is_function: bool = False
    """It has a user's function or a loop in it."""
    may_raise: bool = False
    is_outermost: bool = True

    @property
    def can_fail(self) -> bool:
        return self.may_raise

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        results = self._run(cast(LocalSlot, slot), arrays)
        if self.is_function and self.is_outermost:  # A peer whose loop goes on must not wait for this one.
            slot.meet(slot).leave()
        return results

    def _run(self, slot: LocalSlot, arrays: list[Component]) -> list[Component]:
        registers = _registers(self.recording, arrays)
        for passage in self.recording.passages:
            _advance(slot, passage, registers)
        return [registers[register] for register in self.recording.results]


@dataclass(eq=False)
class Loop(Replay):
    """Its recording has the condition, `EXIT` and the body. The first inputs are *carried* from turn to turn.

    The recording's results are their next values, and then what the body left in the inputs at `written`. The loop's
    are their last values, and then what is left in the tensors that were passed at `followed`.
    """

    most_turns: int | None = None
    written: tuple[int, ...] = ()
    moves: tuple[int | None, ...] = ()
    """For each carried input: the one whose very tensor the body returns in its place, if any."""
    followed: tuple[int, ...] = ()

    def _run(self, slot: LocalSlot, arrays: list[Component]) -> list[Component]:
        recording, count, turns = self.recording, len(self.moves), 0
        carried, fixed = arrays[:count], arrays[count:]
        arrays.clear()
        owners: list[int | None] = [place if place in self.followed else None for place in range(count)]
        left: dict[int | None, Component] = {}
        while turns != self.most_turns:
            before = {place: carried[place] for place in self.followed if place not in self.written}
            carried += fixed
            registers = _registers(recording, carried)
            if (last := self._turn(slot, registers)) is not None:
                carried = last
                break
            carried = [registers[register] for register in recording.results]
            if self.followed:
                before.update(zip(self.written, carried[count:]))
                left.update({owners[place]: before[place] for place in self.followed if place not in self.moves})
                owners = [None if move is None else owners[move] for move in self.moves]
            del carried[count:], registers, before
            turns += 1
        left.update(zip(owners, carried))
        return [*carried, *[left[place] for place in self.followed]]

    def _turn(self, slot: LocalSlot, registers: list[Component]) -> list[Component] | None:
        """The carried values, if the condition is false."""
        for passage in self.recording.passages:
            if (line := passage.program.lines[0]).instruction.function is not _exit_unless:
                _advance(slot, passage, registers)
                continue
            slot.step.check_cancelled()
            outer = {name: register for register, name in passage.reads}
            predicate, *carried = [follow(registers[outer[name]], path, slot.index) for name, path in line.operands]
            if not slot.to_host(predicate):
                return carried
            del predicate, carried
            for register in passage.spent:
                registers[register] = None
        return None
