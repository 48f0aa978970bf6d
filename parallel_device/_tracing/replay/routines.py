"""The routines that replay a recording, once or in a loop, as one step. They run on the workers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from ..._executor.local_slot import LocalSlot
from ..._ir.types import Component
from ..._runtime.slot import Routine, Slot
from ..._runtime.step import Step
from ..optimize.recordings import Recording
from .codegen import replay_function_for
from .lockstep import can_run_in_lockstep, lockstep_for


@dataclass(eq=False)
class Replay(Routine):
    """The routine that runs a recording once."""

    recording: Recording
    is_function: bool = False
    """True if the recording holds a user's function or a loop."""
    may_raise: bool = False
    is_outermost: bool = True

    @property
    def can_fail(self) -> bool:
        return self.may_raise

    def __post_init__(self) -> None:
        self.can_run_once = self.may_meet and not self.is_function and can_run_in_lockstep(self.recording)

    def together(self, lead: LocalSlot, step: Step, arrays: list[list[Component]]) -> Sequence[Sequence[Component]]:
        return lockstep_for(self.recording).run(lead, step, arrays)

    @property
    def may_meet(self) -> bool:
        return not self.recording.is_small

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        lead = cast(LocalSlot, slot).lead
        if self.can_run_once and lead is not None and (lockstep := lockstep_for(self.recording)).is_worth_joining:
            return lockstep.join(slot, lead, arrays)
        results = self._run(cast(LocalSlot, slot), arrays)
        if self.is_function and self.is_outermost:  # A peer whose loop goes on must not wait for this one.
            slot.meet(slot).leave()
        return results

    def _run(self, slot: LocalSlot, arrays: list[Component]) -> list[Component]:
        return replay_function_for(slot, self.recording)(slot, arrays)[1]


@dataclass(eq=False)
class LoopReplay(Replay):
    """The routine that runs a loop. Its recording has the condition, `EXIT` and the body.

    The first inputs are carried from one iteration to the next. The recording returns their next values, and then what
    the body left in the inputs at `written`. The loop returns their last values, and then what is left in the tensors
    that were passed at `followed`.
    """

    max_iterations: int | None = None
    written: tuple[int, ...] = ()
    moves: tuple[int | None, ...] = ()
    """For each carried input: the position of the input whose own tensor the body returns in its place, if any."""
    followed: tuple[int, ...] = ()

    def _run(self, slot: LocalSlot, arrays: list[Component]) -> list[Component]:
        count = len(self.moves)
        replay = replay_function_for(slot, self.recording, count)
        iterations = itertools.count() if self.max_iterations is None else range(self.max_iterations)
        if not self.followed:
            return replay(slot, arrays, iterations)[1][:count]
        carried, fixed = arrays[:count], arrays[count:]
        arrays.clear()
        owners: list[int | None] = [place if place in self.followed else None for place in range(count)]
        left: dict[int | None, Component] = {}
        for iteration in iterations:
            before = {place: carried[place] for place in self.followed if place not in self.written}
            carried += fixed
            has_ended, carried = replay(slot, carried, (iteration,))
            if has_ended:
                break
            before.update(zip(self.written, carried[count:]))
            left.update({owners[place]: before[place] for place in self.followed if place not in self.moves})
            owners = [None if move is None else owners[move] for move in self.moves]
            del carried[count:], before
        left.update(zip(owners, carried))
        return [*carried, *[left[place] for place in self.followed]]
