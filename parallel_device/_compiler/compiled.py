"""Deciding when to compile a plan, and splitting it into compiled segments and NumPy calls.

Workers call this. The slots of a ParallelDevice share a `Compiler`, whose lock makes the second to
want a plan wait for the first instead of compiling it again.
"""

import importlib.util
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._program.types import Array
from . import codegen
from .codegen import Input, Segment
from .plan import Plan, Schedule, Stage, assign_scratch, numpy_stage, visible_results

HOT = 2**24
"""A slot compiles a plan once it has spent this many element operations on it: about what compiling costs."""
HUGE = 2**29
"""One run of this many repays compiling by itself, importing the compiler included."""

_USUAL_NODES = 32
"""A longer plan takes longer to compile, and has to be hotter in proportion."""
_MOST_PLANS = 128

Layout = tuple[int, tuple[tuple[int, str], ...], bool]
"""The number of axes, how each array in a register moves along the last, and whether all is summed at the end."""


def is_installed() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


def _motion(array: Array) -> str:
    stride = array.strides[-1]
    return codegen.DENSE if stride == array.itemsize else codegen.STRIDED if stride else codegen.CONSTANT


class Compiler:
    def __init__(self) -> None:
        self.count = 0
        """How many different kernels the slots have had made."""
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._schedules: dict[tuple[Plan, Layout], Schedule | None] = {}
        self._work: dict[tuple[int, int], int] = {}

    def schedule_for(
        self, plan: Plan, arrays: dict[int, Array], is_sum: bool, work: int, index: int
    ) -> Schedule | None:
        """A compiled schedule, if the plan has one or has earned one on slot `index`."""
        ndim = next(iter(arrays.values())).ndim
        key = plan, (ndim, tuple([(register, _motion(array)) for register, array in arrays.items()]), is_sum)
        try:
            return self._schedules[key]
        except KeyError:
            pass
        with self._lock:
            if key not in self._schedules:
                if len(self._work) > 64 * _MOST_PLANS:
                    self._work.clear()
                spent = self._work.get((hash(key), index), 0)
                self._work[hash(key), index] = spent + work
                if spent < HOT * max(len(plan.nodes) / _USUAL_NODES, 1) and work < HUGE:
                    return None
                if len(self._schedules) >= _MOST_PLANS:
                    del self._schedules[next(iter(self._schedules))]
                self._schedules[key] = self._build(*key)
            return self._schedules[key]

    def _build(self, plan: Plan, layout: Layout) -> Schedule | None:
        loops = [codegen.loop_dtypes(node, [plan.type_of(arg) for arg in node.args]) for node in plan.nodes]
        phases = _phases(plan, [loop is not None for loop in loops])
        # On one flat call, NumPy's own loop is as good as ours, except for that of `where`.
        sums = layout[2] and len(phases) == 1
        worthwhile = [
            loops[first] is not None and bool(rest or sums or layout[0] > 1 or plan.nodes[first].function is np.where)
            for first, *rest in phases
        ]
        if not any(worthwhile):
            return None
        from . import jit  # It imports llvmlite.

        written: list[list[int]] = []
        makers: list[_NumpyStage | _CompiledStage] = []
        for phase, visible, compiles in zip(
            phases, [list(plan.kept)] if sums else visible_results(plan, phases), worthwhile
        ):
            written.append(visible if compiles else phase)
            if not compiles:
                makers.append(_NumpyStage(numpy_stage(plan.nodes[phase[0]], phase[0])))
                continue
            segment, sources = _segment(plan, phase, visible, loops, layout)
            if sums:
                segment = segment._replace(outputs=(*segment.outputs, (phase.index(plan.reduced or 0), codegen.SUMMED)))
            kernel = jit.kernel_for(segment)
            self.count += kernel not in self._seen
            self._seen.add(kernel)
            makers.append(_CompiledStage(kernel, segment, sources, visible))

        def bind(registers: list[Any], flags: set[str]) -> list[Stage]:
            return [maker.bind(registers, flags) for maker in makers]

        return Schedule(bind, *assign_scratch(plan, phases, written, in_place=False), len(phases) == 1, sums)


def _phases(plan: Plan, compilable: Sequence[bool]) -> list[list[int]]:
    """Order the nodes into as few compiled runs as their dependence on NumPy calls allows."""
    levels: list[int] = []  # Even for compiled nodes, odd for NumPy's.
    for node, compiles in zip(plan.nodes, compilable):
        level = max([levels[arg] for arg in node.args if arg >= 0], default=0)
        levels.append(level + (level % 2 == compiles))
    # A compiled node runs as late as it can, so that fewer results cross between segments in memory.
    latest = [max(levels)] * len(levels)
    for position in reversed(range(len(levels))):
        if compilable[position]:
            levels[position] = latest[position] - latest[position] % 2
        for arg in plan.nodes[position].args:
            if arg >= 0:
                latest[arg] = min(latest[arg], levels[position])
    phases: list[list[int]] = []
    for level in sorted(set(levels)):
        nodes = [position for position, each in enumerate(levels) if each == level]
        phases += [[node] for node in nodes] if level % 2 else [nodes]
    return phases


def _segment(
    plan: Plan, phase: list[int], visible: list[int], loops: Sequence[Any], layout: Layout
) -> tuple[Segment, list[int]]:
    """A phase as a kernel of its own, and the register behind each of its inputs."""
    motions = dict(layout[1])
    inputs: dict[tuple[int, Input], int] = {}
    instructions = []
    for position in phase:
        node = plan.nodes[position]
        args = []
        for arg, wanted in zip(node.args, loops[position]):
            if arg in phase:
                args.append(phase.index(arg))
            else:
                is_scalar = plan.is_scalar(arg)
                dtype = np.dtype(wanted if is_scalar else plan.type_of(arg))
                described = Input(dtype, codegen.SCALAR if is_scalar else motions.get(arg, codegen.DENSE))
                args.append(~inputs.setdefault((arg, described), len(inputs)))
        instructions.append(codegen.Instruction(node.function, tuple(args), loops[position], node.dtype))
    outputs = tuple((phase.index(node), motions.get(node, codegen.DENSE)) for node in visible)
    segment = Segment(layout[0], tuple(described for _, described in inputs), tuple(instructions), outputs)
    return segment, [register for register, _ in inputs]


class _NumpyStage:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def bind(self, registers: list[Any], flags: set[str]) -> Stage:
        return self._stage


class _CompiledStage:
    def __init__(self, kernel: Any, segment: Segment, sources: list[int], results: list[int]) -> None:
        self._kernel = kernel
        described = list(zip(sources, segment.inputs))
        self._scalars = [(register, dtype) for register, (dtype, motion) in described if motion == codegen.SCALAR]
        self._arrays = [register for register, (_, motion) in described if motion != codegen.SCALAR] + results
        self._sums = [segment.instructions[at].dtype for at, motion in segment.outputs if motion == codegen.SUMMED]

    def bind(self, registers: list[Any], flags: set[str]) -> Stage:
        kernel, arrays = self._kernel, self._arrays
        function = kernel.function
        totals = [np.empty(1, dtype) for dtype in self._sums]
        rest = totals + [np.array(registers[register], dtype) for register, dtype in self._scalars]

        def stage(registers: list[Any]) -> Any:
            if raised := function(*[registers[register] for register in arrays], *rest):
                flags.update(kernel.flag_names(raised))
            return totals[0] if totals else None

        return stage
