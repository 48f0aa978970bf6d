"""The window: steps that are held back so that they can be fused. Called under the dispatch lock."""

from collections.abc import Callable
from functools import partial

from .._runtime.batch import Batch, Work
from .backend import Backend

Changes = list[Callable[[], object]]
"""Calls written in C, to be made `atomically`."""

MOST_STEPS = 128
LEAST_LOOP = 24
"""With this many ops held back, a loop is cut where it comes round to the first."""


class Window:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.work: list[Work] = []
        self.is_whole = False
        """Its steps are computed once, for all slots."""
        self.can_grow = True
        """False while it has an op that cannot be fused, which is about to be sent."""
        self.seconds = 0.0
        self.is_watched = False
        """The housekeeping thread is looking at it now and then."""

    def batch(self) -> Batch:
        return Batch(self.work.copy(), self.is_whole)

    def sends(self) -> Changes:
        """What launches its steps and empties it."""
        return [*self._backend.launchers(self.batch()), self.work.clear] if self.work else []

    def opens(self, work: Work, is_whole: bool, can_grow: bool) -> Changes:
        """What starts it afresh with one step, having sent any others."""
        return [
            *self.sends(),
            partial(vars(self).update, is_whole=is_whole, can_grow=can_grow),
            partial(self.work.append, work),
        ]
