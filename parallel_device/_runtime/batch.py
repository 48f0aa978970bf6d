"""Batches: steps that go to the workers together, as one program. Whichever worker looks first makes the program."""

import threading
from typing import NamedTuple

from .._program.program import Instruction, Line, Path, Program
from .._program.types import Number
from .step import Cell, Step
from .waiting import locked

Work = tuple[Step, Instruction, tuple[Number, ...]]
"""A step, what it computes, and the scalars that follow its inputs as operands."""

_new_tuple = tuple.__new__
"""It makes a named tuple in a third of the time that its class takes."""


class Binding(NamedTuple):
    program: Program
    """It has a line for each step."""
    sources: list[tuple[Cell, Path] | Number]
    """Where each of its inputs comes from."""
    may_defer: bool = False
    """Kept results that nothing has asked for may be left as recipes."""


class Batch:
    def __init__(self, work: list[Work], is_whole: bool = False, may_defer: bool = False) -> None:
        self.work = work
        self.is_whole = is_whole
        """Its arrays are replicated, and it is computed once."""
        self._may_defer = may_defer
        self._binding: Binding | None = None
        self._lock = threading.Lock()

    def steps(self) -> list[Step]:
        return [step for step, _, _ in self.work]

    def bind(self) -> Binding:
        """The later this is first called, the more temporaries are known to be dead."""
        return self._binding or locked(self._lock, self._bind)

    def _bind(self) -> Binding:
        if self._binding is not None:
            return self._binding
        written = {step.inputs[position][0] for step, instruction, _ in self.work for position in instruction.targets}
        results: dict[Cell, int] = {}
        inputs: dict[tuple[Cell, Path], int] = {}
        sources: list[tuple[Cell, Path] | Number] = []
        lines = []
        for step, instruction, scalars in self.work:
            operands = []
            for cell, path in step.inputs:
                if (register := results.get(cell)) is None:
                    # A view of what the program only reads is an input like any other.
                    source, path = ((cell, ()), path) if cell in written else ((cell, path), ())
                    if (register := inputs.get(source)) is None:
                        register = inputs[source] = ~len(sources)
                        sources.append(source)
                operands.append((register, path))
            for scalar in scalars:
                operands.append((~len(sources), ()))
                sources.append(scalar)
            made: tuple[int, ...] = ()
            for cell in step.outputs:
                results[cell] = register = len(results)
                made += (register,)
            lines.append(_new_tuple(Line, (instruction, tuple(operands), made)))
        last = self.work[-1][0].id
        kept = frozenset([register for cell, register in results.items() if cell.is_needed_after(last)])
        self._binding = Binding(Program(tuple(lines), len(sources), kept), sources, self._may_defer)
        return self._binding
