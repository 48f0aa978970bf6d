"""The window: steps that are held back so that they can be fused. Called under the dispatch lock."""

from collections.abc import Callable, Hashable
from functools import partial

from .._runtime.batch import Batch, Work
from .backend import Backend
from .cost_model import FULL, LONGEST_WINDOW
from .value import Request

Changes = list[Callable[[], object]]
"""Calls written in C, to be made `atomically`."""

MOST_STEPS = 512
LOOP_STEPS = 128
"""From this many steps, the window ends where an iteration of a loop does. An iteration this long is always cut."""

_STEPS_A_LOOK = 32

WAITED = "the caller waited"
UNFUSIBLE = "the next op cannot be fused"


class Window:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.work: list[Work] = []
        self.is_whole = False
        """Its steps are computed once, for all slots."""
        self.can_grow = True
        """False while it has an op that cannot be fused, which is about to be sent."""
        self.seconds = 0.0
        self.places: dict[Hashable, int] = {}
        """For each instruction of the user's code: the position of the latest step that it dispatched."""
        self.first_place: Hashable = None
        self._silent_looks = 0

    def note(self, place: Hashable) -> None:
        """Told where the latest op came from. With no lock, another thread's op can only move a cut."""
        if count := len(self.work):
            self.places[place] = count - 1
            if count == 1:
                self.first_place = place

    def has_waited(self, is_silent: bool) -> bool:
        """Count a look by the housekeeping thread, which needs no lock. True once it has been silent long enough.

        The longer a formula, the more is lost by cutting it only because its thread was off the core for a moment.
        """
        self._silent_looks = self._silent_looks + 1 if is_silent else 0
        return is_silent and self._silent_looks * _STEPS_A_LOOK >= len(self.work)

    def cut_before(self, op: Request, place: Hashable, can_wait: bool, backlog: float) -> str | None:
        """Why it has to be sent before an op, if it has."""
        reason = self._reason_to_cut(place, backlog) if can_wait else UNFUSIBLE
        if reason:
            self.keep_inputs(op)
        return reason

    def keep_inputs(self, op: Request) -> None:
        """Have an op's inputs stored, not left to rematerialization, since the window is sent before that op."""
        for value in op.inputs:
            value.storage.is_awaited = True

    def _reason_to_cut(self, place: Hashable, backlog: float) -> str | None:
        """Why to launch the window now, if at all. Cutting where a loop repeats lets its iterations share kernels."""
        count, is_long = len(self.work), self.seconds >= LONGEST_WINDOW
        if (count >= LOOP_STEPS or is_long) and (latest := self.places.get(place)) is not None:
            if count - latest >= LOOP_STEPS or place == self.first_place:
                return "a loop came round"
        if count >= MOST_STEPS:
            return f"the window holds {MOST_STEPS} ops"
        return "about a second of work was waiting" if is_long and backlog >= FULL else None

    def batch(self, reason: str) -> Batch:
        self.work[-1][0].sent_because = reason
        return Batch(self.work.copy(), self.is_whole, self._backend.runs_inline and len(self.work) > 1)

    def sends(self, reason: str) -> Changes:
        """What launches its steps and empties it."""
        return [*self._backend.launchers(self.batch(reason)), self.work.clear] if self.work else []

    def opens(self, work: Work, is_whole: bool, can_grow: bool) -> Changes:
        """What starts it afresh with one step, having sent any others."""
        is_other_kind = can_grow and is_whole is not self.is_whole
        return [
            *self.sends("ops on whole and on sharded tensors alternate" if is_other_kind else UNFUSIBLE),
            partial(vars(self).update, is_whole=is_whole, can_grow=can_grow, places={}, first_place=None),
            partial(self.work.append, work),
        ]
