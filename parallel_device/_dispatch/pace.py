"""Guessing how long steps will take, from how long those of the same name took. Called under the dispatch lock."""

from collections.abc import Sequence

from .._runtime.step import Step

BRIEF = 0.004
"""Work of this many seconds is done by the caller: a worker would spend longer waiting for the GIL."""
AWAITED = 0.03
"""The same for a caller that is about to wait anyway. It bounds how late Ctrl-C can be."""
LONGEST_WINDOW = 0.3
AHEAD = 0.7
"""With this much unfinished, no new window is opened, so that what Ctrl-C leaves to finish is about a second."""

_FUSED_RATE, _PLAIN_RATE = 4e-10, 2e-8
_OVERHEAD = 5e-6
_MEASURABLE = 5e-4


class Pace:
    def __init__(self) -> None:
        self.backlog = 0.0
        """The seconds that the unfinished steps should take."""
        self._rates: dict[str, float] = {}
        """Seconds for an element, by the op's name."""

    def guess(self, name: str, size: int, is_fusible: bool) -> float:
        return _OVERHEAD + size * (self._rates.get(name) or (_FUSED_RATE if is_fusible else _PLAIN_RATE))

    def learn(self, steps: Sequence[Step], seconds: float) -> None:
        """Note that some steps took this long together."""
        guessed = sum([step.seconds for step in steps])
        if guessed and max(guessed, seconds) > _MEASURABLE:
            for step in steps:
                if step.size and step.seconds * len(steps) * 2 > guessed and not step.aborted:
                    self._rates[step.name] = step.seconds / step.size * seconds / guessed
