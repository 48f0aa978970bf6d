"""Long runs of small maps in a recording, as one call of machine code each. Direct calls serve until that is ready."""

import math
from collections.abc import Sequence

from .._compiler import engine
from .._compiler.engine import has_form
from .._compiler.kernel import Kernel, is_primitive
from .._compiler.lower import lower
from .._compiler.native import Binding, bind, run_native
from .._compiler.recordings import Passage
from .._compiler.restating import input_form
from .._ops.record import Kind, op_of
from .._program.program import Program
from .._program.template import Operand
from .._program.types import Component
from .passages import heeds
from .run import complain
from .slot import LocalSlot

SHORTEST = 16
"""A launch costs about as much as this many direct calls."""
_LONGEST = 128
"""A longer kernel saves little more, and compiles slowly. The turns of an unrolled loop often share one code."""


def _shapes(passage: Passage, number: int) -> object:
    """Those of a line's result, if it is a map that machine code can make."""
    instruction, specs = passage.program.lines[number].instruction, passage.facts[number].specs
    if not passage.facts[number].is_foretold or op_of(instruction.function).kind is not Kind.MAP or instruction.kwargs:
        return None
    is_plain = all(type(arg) is Operand for arg in instruction.args)
    if is_plain and all(spec and is_primitive(spec.dtype) for spec in specs) and specs[-1] and specs[-1].size > 1:
        return specs[-1].shapes
    return None


def runs_of(passage: Passage) -> list[range]:
    """All its lines, in runs of maps of one shape. Any other line is a run by itself."""
    starts, made, before = list[int](), set[int](), None
    for number, line in enumerate(passage.program.lines):
        shapes = _shapes(passage, number)
        is_viewed = any(path and register in made for register, path in line.operands)
        if shapes is None or shapes != before or is_viewed or number - starts[-1] == _LONGEST:
            starts.append(number)
            made.clear()
        made.update(line.results)
        before = shapes
    return list(map(range, starts, [*starts[1:], len(passage.program.lines)]))


class SmallKernel:
    """One run, on one slot."""

    def __init__(self, program: Program, patience: int) -> None:
        """It asks for machine code after `patience` calls."""
        self._program, self._patience = program, patience if engine.HOT else 0
        self._blanks: list[Component] = [None] * len(program.lines)
        self._found: tuple[Kernel, Binding] | None = None

    def _lowered(self, slot: LocalSlot, inputs: Sequence[Component]) -> tuple[Kernel, Binding] | None:
        kernel, *rest = lower(self._program, tuple(map(input_form, inputs)), maps_only=True, smallest=2)
        if rest or not isinstance(kernel, Kernel) or (binding := bind(kernel, 1, False)) is None:
            return None
        return (kernel, binding) if slot.engine.is_hot(binding.order, math.inf) else None

    def __call__(self, slot: LocalSlot, *inputs: Component) -> list[Component] | None:
        """The results that the program keeps, in order. `None` if its lines have to be run one by one."""
        try:
            if self._found is None:
                self._patience -= 1
                if self._patience != -1 or (found := self._lowered(slot, inputs)) is None:
                    return None
                self._found = found
            kernel, binding = self._found
            if (code := binding.order.code or slot.engine.code_for(binding.order, math.inf)) is None:
                return None
        except Exception as error:
            self._found = None
            complain(error)
            return None
        registers = [*self._blanks, *inputs[::-1]]
        for register, form in kernel.forms:
            if not has_form(registers[register], form):
                return None
        results, flags = [slot.engine.new(access.form) for _, access in kernel.outputs], set[str]()
        if run_native(code, binding, registers, results, None, flags) is None or (flags and heeds(flags)):
            return None
        slot.step.fused = True
        return results
