"""Batches: steps that go to the workers as one program. The first thread to call `bind` builds it, under a lock."""

import threading
from typing import NamedTuple

from .._ir.program import Instruction, Node, Path, Program
from .._ir.types import Number
from .step import Step, Storage
from .waiting import locked

Work = tuple[Step, Instruction, tuple[Number, ...]]
"""A step, what it computes, and the scalars that follow its inputs as operands."""

_new_tuple = tuple.__new__
"""Makes a named tuple in a third of the time that calling its class takes."""


class Binding(NamedTuple):
    """A program, bound to the storages and scalars that it reads."""

    program: Program
    """Has one node per step."""
    sources: list[tuple[Storage, Path] | Number]
    """The source of each input of the program."""
    may_defer: bool = False
    """Whether live results that nobody has asked for may be left unstored, to be rematerialized on demand."""


class Batch:
    """Consecutive steps that are launched together."""

    def __init__(self, work: list[Work], is_whole: bool = False, may_defer: bool = False) -> None:
        self.work = work
        self.is_whole = is_whole
        """Whether the arrays are replicated, so that the batch is computed once for all devices."""
        self._may_defer = may_defer
        self._binding: Binding | None = None
        self._lock = threading.Lock()

    def steps(self) -> list[Step]:
        return [step for step, _, _ in self.work]

    def bind(self) -> Binding:
        """The batch's program and inputs, built once. The later that is, the more temporaries are known to be dead."""
        return self._binding or locked(self._lock, self._bind)

    def _bind(self) -> Binding:
        if self._binding is not None:
            return self._binding
        written = {step.inputs[position][0] for step, instruction, _ in self.work for position in instruction.targets}
        results: dict[Storage, int] = {}
        inputs: dict[tuple[Storage, Path], int] = {}
        sources: list[tuple[Storage, Path] | Number] = []
        nodes = []
        for step, instruction, scalars in self.work:
            operands = []
            for storage, path in step.inputs:
                if (register := results.get(storage)) is None:
                    # A view of what the program only reads is an input like any other.
                    source, path = ((storage, ()), path) if storage in written else ((storage, path), ())
                    if (register := inputs.get(source)) is None:
                        register = inputs[source] = ~len(sources)
                        sources.append(source)
                operands.append((register, path))
            for scalar in scalars:
                operands.append((~len(sources), ()))
                sources.append(scalar)
            made: tuple[int, ...] = ()
            for storage in step.outputs:
                results[storage] = register = len(results)
                made += (register,)
            nodes.append(_new_tuple(Node, (instruction, tuple(operands), made)))
        last = self.work[-1][0].id
        kept = frozenset([register for storage, register in results.items() if storage.is_needed_after(last)])
        self._binding = Binding(Program(tuple(nodes), len(sources), kept), sources, self._may_defer)
        return self._binding
