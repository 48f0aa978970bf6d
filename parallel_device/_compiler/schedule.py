"""The schedule of a program: its stages in order, and when each register dies. Scheduling is a pure function."""

import functools
import itertools
import math
from collections.abc import Sequence

from .._ir.metadata import ArrayMeta, input_meta
from .._ir.program import Node, Program, excerpt, instruction_of, view_on_device
from .._ir.template import Operand
from .._ir.types import Component
from .._ops.callables import received
from .._ops.record import Kind, op_of
from .._runtime.fallback import warn_of_bug
from .._runtime.slot import Routine
from .kernel import PROGRAM_ENDS, Kernel, ReductionCluster, Schedule, Stage, nodes_of
from .kernel_cache import holds_kernels
from .passes.lower import lower

_CLUSTER_ENDS = "the next ops write, or are neither elementwise nor reductions"


def _kinds(program: Program, stage: Stage) -> set[Kind | None]:
    """The kinds of op in a stage. `None` stands for a node that is not a call on arrays with one result."""
    instructions = [program.nodes[number].instruction for number in nodes_of(stage)]
    return {op_of(each.function).kind if each.results is None and each.is_data else None for each in instructions}


def _cluster(program: Program, stages: Schedule, reason: str) -> ReductionCluster:
    nodes = sorted([number for stage in stages for number in nodes_of(stage)])
    part, names = excerpt(program, nodes)
    reads = tuple([register for register, name in names.items() if name < 0])
    stores = {register: name for register, name in names.items() if name in part.kept}
    size = max([math.prod(each.shape) for each in stages if isinstance(each, Kernel)], default=0)
    return ReductionCluster(tuple(nodes), part, reads, stores, size, len(stages), reason)


def _with_clusters(program: Program, schedule: Schedule) -> Schedule:
    """Return the schedule with a reduction cluster before each run of elementwise ops and reductions that reduces."""
    found: list[Stage] = []
    fusible = {Kind.ELEMENTWISE, Kind.REDUCTION}
    for is_fusible, run in itertools.groupby(schedule, lambda stage: _kinds(program, stage) <= fusible):
        stages = tuple(run)
        if is_fusible and any(Kind.REDUCTION in _kinds(program, stage) for stage in stages):
            reason = PROGRAM_ENDS if stages[-1] is schedule[-1] else _CLUSTER_ENDS
            found.append(_cluster(program, stages, reason))
        found += stages
    return tuple(found)


Stages = list[tuple[Stage, frozenset[int]]]
"""A schedule in which each stage is paired with the registers that nothing reads after it."""


def with_lifetimes(program: Program, schedule: Sequence[Stage]) -> Stages:
    """Pair each stage with the registers that nothing reads after it."""
    last = {}
    for position, stage in enumerate(schedule):
        for node in (program.nodes[number] for number in nodes_of(stage)):
            last.update(dict.fromkeys([*node.results, *(register for register, _ in node.operands)], position))
    dying: list[set[int]] = [set() for _ in schedule]
    for register, position in last.items():
        dying[position].add(register)
    return list(zip(schedule, map(frozenset, dying)))


@holds_kernels
@functools.lru_cache(maxsize=1024)
def lowered(program: Program, inputs: tuple[ArrayMeta | type, ...]) -> Stages:
    """Return the cached stages of a program for inputs with this metadata."""
    return with_lifetimes(program, _with_clusters(program, lower(program, inputs)))


def _as_planned(node: Node, index: int) -> Node:
    """A node as the compiler sees it on one device: with that device's views, and a move as what it receives."""
    instruction, operands, results = node
    if isinstance(function := instruction.function, Routine) and function.can_join_window:
        instruction = instruction_of(received, (Operand(0), function.result_shape(index)), {})
    elif not any([view.varies for _, path in operands for view in path]):
        return node
    own = [(register, tuple([view_on_device(view, index) for view in path])) for register, path in operands]
    return Node(instruction, tuple(own), results)


def schedule_for(program: Program, inputs: Sequence[Component] | None, index: int = 0) -> Stages:
    """The stages that run a program on the inputs of device `index`. With `None`, each node is a stage by itself."""
    try:
        if inputs is not None:
            planned = program._replace(nodes=tuple([_as_planned(node, index) for node in program.nodes]))
            return lowered(planned, tuple(map(input_meta, inputs)))
    except Exception as error:
        warn_of_bug(error)
    return with_lifetimes(program, range(len(program.nodes)))
