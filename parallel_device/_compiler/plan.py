"""Plans: what a fused group computes, as plain data with no arrays in it.

A *register* is a number that names a value in a plan: `k` for the result of node `k`, and `~k` for
operand `k`. Both then index one list: the results, followed by the operands in reverse.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._program.types import DType


class Node(NamedTuple):
    """One elementwise call."""

    function: Callable[..., Any]
    args: tuple[int, ...]
    dtype: DType


class OperandType(NamedTuple):
    kind: DType | type
    """A dtype, or the type of a Python scalar, which promotes differently."""
    is_scalar: bool


class Plan(NamedTuple):
    nodes: tuple[Node, ...]
    operands: tuple[OperandType, ...]
    kept: tuple[int, ...]
    """The nodes whose results are stored in full. The rest exist one block at a time."""
    reduced: int | None
    """The node whose blocks go to a trailing reduction."""

    def type_of(self, register: int) -> DType | type:
        return self.nodes[register].dtype if register >= 0 else self.operands[~register].kind

    def is_scalar(self, register: int) -> bool:
        return register < 0 and self.operands[~register].is_scalar


Stage = Callable[[list[Any]], object]
"""Computes some nodes for one block, given the registers."""


class Schedule(NamedTuple):
    """A plan ready to run."""

    bind: Callable[[list[Any], set[str]], list[Stage]]
    """Gives the stages of one run, from its operands and a set to add floating-point flags to."""
    scratch: list[DType]
    """The block-sized buffers that it needs."""
    placement: list[tuple[int, int]]
    """Each register that lives in one of them, and which."""
    is_single_pass: bool = False
    """It has no use for blocks."""
    sums: bool = False
    """Its one stage does the trailing sum too, and returns that as an array of one element."""


def _where(condition: Any, chosen: Any, other: Any, out: Any) -> None:
    out[...] = np.where(condition, chosen, other)


def numpy_stage(node: Node, target: int) -> Stage:
    """A stage that makes one NumPy call."""
    function: Any = _where if node.function is np.where else node.function
    args = node.args
    if len(args) == 2:
        first, second = args
        return lambda registers: function(registers[first], registers[second], out=registers[target])
    return lambda registers: function(*[registers[arg] for arg in args], out=registers[target])


# Other loops may take a slower path, which rounds differently, when their output is also an input.
_SAFE_IN_PLACE = {np.add, np.subtract, np.multiply, np.divide, np.sqrt, np.negative, np.square, np.absolute}


def visible_results(plan: Plan, phases: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each phase, a group of nodes that run as one stage: those whose results are used outside it."""
    phase_of = {node: number for number, phase in enumerate(phases) for node in phase}
    used = {*plan.kept, plan.reduced}
    for position, node in enumerate(plan.nodes):
        used.update(arg for arg in node.args if arg >= 0 and phase_of[arg] != phase_of[position])
    return [[node for node in phase if node in used] for phase in phases]


def assign_scratch(
    plan: Plan, phases: Sequence[Sequence[int]], written: Sequence[Iterable[int]], in_place: bool
) -> tuple[list[DType], list[tuple[int, int]]]:
    """Give a buffer to each result that is `written` by a phase and not kept, reusing as few as will do."""
    last_read = {arg: number for number, phase in enumerate(phases) for node in phase for arg in plan.nodes[node].args}
    if plan.reduced is not None:
        last_read[plan.reduced] = len(phases)
    buffers: list[DType] = []
    busy_until: list[int] = []
    placement = []
    for number, results in enumerate(written):
        for register in results:
            if register in plan.kept:
                continue
            function, _, dtype = plan.nodes[register]
            horizon = number + (in_place and function in _SAFE_IN_PLACE and dtype.kind != "c")
            free = [place for place, until in enumerate(busy_until) if until < horizon and buffers[place] == dtype]
            if not free:
                free = [len(buffers)]
                buffers.append(dtype)
                busy_until.append(0)
            place = max(free, key=busy_until.__getitem__)  # The one most likely to be in cache.
            busy_until[place] = last_read.get(register, number)
            placement.append((register, place))
    return buffers, placement


@functools.lru_cache(maxsize=256)
def blocked_schedule(plan: Plan) -> Schedule:
    """One NumPy call per node and block."""
    phases = [[position] for position in range(len(plan.nodes))]
    stages = [numpy_stage(node, position) for position, node in enumerate(plan.nodes)]
    return Schedule(lambda registers, flags: stages, *assign_scratch(plan, phases, phases, in_place=True))


def can_fuse(function: Any, dtype: DType) -> bool:
    """Whether a call gives the same results and warnings in blocks as it does whole."""
    if dtype.kind not in "biufc" or not dtype.isnative:
        return False
    if isinstance(function, np.ufunc):
        # Other packages' ufuncs report errors in their own ways, and integer powers raise part way.
        return getattr(np, function.__name__, None) is function and not (function is np.power and dtype.kind in "iu")
    return True
