"""The routines that replay a recording, once or in a loop, as one step. They run on the workers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from .._compiler.recordings import Recording
from .._program.types import Component
from .._runtime.slot import Routine, Slot
from .._runtime.step import Step
from .lockstep import lockstep_for, suits
from .scripts import EXIT, script_for
from .slot import LocalSlot

__all__ = ["EXIT", "Loop", "Replay"]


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

    def __post_init__(self) -> None:
        self.can_be_led = self.may_meet and not self.is_function and suits(self.recording)

    def together(self, lead: LocalSlot, step: Step, arrays: list[list[Component]]) -> Sequence[Sequence[Component]]:
        return lockstep_for(self.recording).run(lead, step, arrays)

    @property
    def may_meet(self) -> bool:
        return not self.recording.is_small

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        lead = cast(LocalSlot, slot).lead
        if self.can_be_led and lead is not None and (lockstep := lockstep_for(self.recording)).is_worth_joining:
            return lockstep.join(slot, lead, arrays)
        results = self._run(cast(LocalSlot, slot), arrays)
        if self.is_function and self.is_outermost:  # A peer whose loop goes on must not wait for this one.
            slot.meet(slot).leave()
        return results

    def _run(self, slot: LocalSlot, arrays: list[Component]) -> list[Component]:
        return script_for(slot, self.recording)(slot, arrays)[1]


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
        count = len(self.moves)
        script = script_for(slot, self.recording, count)
        turns = itertools.count() if self.most_turns is None else range(self.most_turns)
        if not self.followed:
            return script(slot, arrays, turns)[1][:count]
        carried, fixed = arrays[:count], arrays[count:]
        arrays.clear()
        owners: list[int | None] = [place if place in self.followed else None for place in range(count)]
        left: dict[int | None, Component] = {}
        for turn in turns:
            before = {place: carried[place] for place in self.followed if place not in self.written}
            carried += fixed
            has_ended, carried = script(slot, carried, (turn,))
            if has_ended:
                break
            before.update(zip(self.written, carried[count:]))
            left.update({owners[place]: before[place] for place in self.followed if place not in self.moves})
            owners = [None if move is None else owners[move] for move in self.moves]
            del carried[count:], before
        left.update(zip(owners, carried))
        return [*carried, *[left[place] for place in self.followed]]
