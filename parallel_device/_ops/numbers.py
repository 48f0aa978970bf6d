"""Calls that a replay makes on Python's own numbers, which travel between ops as scalar tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._program.template import fill, substitute
from .._program.types import Args, Component, Function
from .._runtime.slot import Routine, Slot
from .._status import TracingError


@dataclass(frozen=True, eq=False)
class Arithmetic(Routine):
    """An operator or a conversion of numbers, with Python's own results and errors."""

    function: Function
    args: Args
    kind: type
    """The type that its result was recorded to have."""

    @property
    def can_fail(self) -> bool:
        return True

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        args = fill(self.args, [slot.to_host(array).item() for array in arrays], 0)
        if type(result := self.function(*args)) is not self.kind:
            raise TracingError(
                f"{self.function.__name__}{args} has type {type(result).__name__}, but was recorded with type "
                f"{self.kind.__name__}, which a replay cannot change. Give an operand the wider type, as in 10.0 ** n."
            )
        return [slot.adopt(np.array(result, self.kind)[()])]


class WithNumbers:
    """A function that gets some leaves of its arguments as Python's numbers."""

    def __init__(self, function: Function, is_number: Sequence[bool]) -> None:
        self.function, self.is_number, self.__name__ = function, is_number, function.__name__

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        is_number = iter(self.is_number)
        args, kwargs = substitute((args, kwargs), lambda leaf: leaf.item() if next(is_number) else leaf)
        return self.function(*args, **kwargs)
