"""Compiled kernels for long runs of small elementwise ops in a recording. NumPy calls serve until a kernel is ready."""

import math
from collections.abc import Sequence

from ..._compiler.kernel import Kernel, is_primitive
from ..._compiler.launch.engine import has_meta
from ..._compiler.launch.flags import reports_flags
from ..._compiler.launch.native import KernelBinding, bind, run_native
from ..._compiler.passes.lower import lower
from ..._executor.local_slot import LocalSlot
from ..._ir.metadata import input_meta
from ..._ir.program import Program
from ..._ir.template import Operand
from ..._ir.types import Component
from ..._ops.record import Kind, op_of
from ..._runtime.fallback import warn_of_bug
from ..._thresholds import thresholds
from ..optimize.recordings import Segment

SHORTEST = 16
"""A launch costs about as much as this many direct calls."""
_LONGEST = 128
"""A longer kernel saves little more, and compiles slowly. The iterations of an unrolled loop often share a kernel."""


def _shapes(segment: Segment, number: int) -> object:
    """The shapes of a node's result, or `None` unless it is an elementwise op that can be compiled."""
    instruction, specs = segment.program.nodes[number].instruction, segment.info[number].specs
    if not segment.info[number].is_inferred or op_of(instruction.function).kind is not Kind.ELEMENTWISE:
        return None
    is_plain = not instruction.kwargs and all(type(arg) is Operand for arg in instruction.args)
    if is_plain and all(spec and is_primitive(spec.dtype) for spec in specs) and specs[-1] and specs[-1].size > 1:
        return specs[-1].shapes
    return None


def runs_of(segment: Segment) -> list[range]:
    """A segment's nodes, in runs of elementwise ops of one shape. Any other node is a run by itself."""
    starts, made, before = list[int](), set[int](), None
    for number, node in enumerate(segment.program.nodes):
        shapes = _shapes(segment, number)
        is_viewed = any(path and register in made for register, path in node.operands)
        if shapes is None or shapes != before or is_viewed or number - starts[-1] == _LONGEST:
            starts.append(number)
            made.clear()
        made.update(node.results)
        before = shapes
    return list(map(range, starts, [*starts[1:], len(segment.program.nodes)]))


class SmallKernel:
    """The kernel for one run of elementwise ops, on one slot."""

    def __init__(self, program: Program, warmup: int) -> None:
        """The kernel is compiled only after `warmup` calls."""
        self._program, self._warmup = program, warmup if thresholds.hot else 0
        self._unset: list[Component] = [None] * len(program.nodes)
        self._found: tuple[Kernel, KernelBinding] | None = None

    def _lower(self, slot: LocalSlot, inputs: Sequence[Component]) -> tuple[Kernel, KernelBinding] | None:
        kernel, *rest = lower(self._program, tuple(map(input_meta, inputs)), elementwise_only=True, smallest=2)
        if rest or not isinstance(kernel, Kernel) or (binding := bind(kernel, 1, False)) is None:
            return None
        return (kernel, binding) if slot.engine.is_hot(binding.entry, math.inf) else None

    def __call__(self, slot: LocalSlot, *inputs: Component) -> list[Component] | None:
        """The results that the program keeps, in order. `None` if its nodes have to be run one by one."""
        try:
            if self._found is None:
                self._warmup -= 1
                if self._warmup != -1 or (found := self._lower(slot, inputs)) is None:
                    return None
                self._found = found
            kernel, binding = self._found
            if (code := binding.entry.code or slot.engine.code_for(binding.entry, math.inf)) is None:
                return None
        except Exception as error:
            self._found = None
            warn_of_bug(error)
            return None
        registers = [*self._unset, *inputs[::-1]]
        for register, meta in kernel.metas:
            if not has_meta(registers[register], meta):
                return None
        results, flags = [slot.engine.new(access.meta) for _, access in kernel.outputs], set[str]()
        if not run_native(code, binding, registers, results, slot.engine.pool_for(False), flags) or (
            flags and reports_flags(flags)
        ):
            return None
        slot.step.fused = True
        return results
