"""Guessing how long steps will take, from how long those of the same name took. Called under the dispatch lock."""

from collections.abc import Sequence

from .._ops.record import Kind, op_of
from .._runtime.step import Step
from .value import Request

BRIEF = 0.004
"""Work of this many seconds is done by the caller: a worker would spend longer waiting for the GIL."""
AWAITED = 0.03
"""The same for a caller that is about to wait anyway. It bounds how late Ctrl-C can be."""
LONGEST_WINDOW = 0.3
"""A window that should take longer is cut where a loop comes round, or anywhere once the backlog is `FULL`."""
AHEAD = 0.7
"""With this much unfinished, no new window is opened, so that what Ctrl-C leaves to finish is about a second."""
FULL = AHEAD + LONGEST_WINDOW

_FORMULA_RATE, _LOOP_RATE, _PLAIN_RATE = 4e-10, 8e-9, 2e-8
_OVERHEAD = 5e-6
_MEASURABLE = 5e-4


def _first_rate(request: Request) -> float:
    if not request.fusible:
        return _PLAIN_RATE
    op = op_of(request.instruction.function)
    return _LOOP_RATE if op.kind is Kind.MAP and op.formula is None else _FORMULA_RATE


class Pace:
    def __init__(self) -> None:
        self.backlog = 0.0
        """The seconds that the unfinished steps should take."""
        self._rates: dict[str, float] = {}
        """Seconds for an element, by the op's name."""

    def guess(self, request: Request, size: int) -> float:
        rate = self._rates.get(request.name) or self._rates.setdefault(request.name, _first_rate(request))
        return _OVERHEAD + size * rate

    def learn(self, steps: Sequence[Step], seconds: float) -> None:
        """Note that some steps took this long together."""
        guessed = sum([step.seconds for step in steps])
        if guessed and max(guessed, seconds) > _MEASURABLE:
            for step in steps:
                if step.size and step.seconds * len(steps) * 2 > guessed and not step.aborted:
                    self._rates[step.name] = step.seconds / step.size * seconds / guessed
