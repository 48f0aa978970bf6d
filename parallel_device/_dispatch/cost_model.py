"""Estimating how long steps will take, from earlier steps of the same name. Called under the dispatch lock."""

from collections.abc import Sequence

from .._ops.record import Kind, op_of
from .._runtime.step import Step
from .value import Request

AWAITED = 0.03
"""A caller that is about to wait runs a batch itself up to this many seconds. It bounds how late Ctrl-C can be."""
LONGEST_WINDOW = 0.3
"""A window estimated at more seconds is cut where a loop repeats, or anywhere once the backlog is `FULL`."""
AHEAD = 0.7
"""With a backlog of this many seconds no new window opens, so Ctrl-C leaves about a second of work to finish."""
FULL = AHEAD + LONGEST_WINDOW

_FORMULA_RATE, _LOOP_RATE, _PLAIN_RATE = 4e-10, 8e-9, 2e-8
_OVERHEAD = 5e-6
_MEASURABLE = 5e-4


def _first_rate(request: Request) -> float:
    if not request.fusible:
        return _PLAIN_RATE
    op = op_of(request.instruction.function)
    return _LOOP_RATE if op.kind is Kind.ELEMENTWISE and op.formula is None else _FORMULA_RATE


class CostModel:
    """The measured speed of each op, and the estimated time of the unfinished steps."""

    def __init__(self) -> None:
        self.backlog = 0.0
        """The seconds that the unfinished steps should take."""
        self._rates: dict[str, float] = {}
        """Seconds per element, by op name."""

    def guess(self, request: Request, size: int) -> float:
        rate = self._rates.get(request.name) or self._rates.setdefault(request.name, _first_rate(request))
        return _OVERHEAD + size * rate

    def learn(self, steps: Sequence[Step], seconds: float) -> None:
        """Update the rates of the costliest of `steps`, which together took `seconds`."""
        guessed = sum([step.seconds for step in steps])
        if guessed and max(guessed, seconds) > _MEASURABLE:
            for step in steps:
                if step.size and step.seconds * len(steps) * 2 > guessed and not step.aborted:
                    self._rates[step.name] = step.seconds / step.size * seconds / guessed
