"""Sections: runs of maps and reductions that can be made in bands. Finding them is a pure function."""

import itertools
import math

from .._ops.record import Kind, op_of
from .._program.program import Program, excerpt
from .kernel import PROGRAM_ENDS, Kernel, Schedule, Section, Stage, lines_of


def _is_plain(program: Program, stage: Stage) -> bool:
    instructions = [program.lines[number].instruction for number in lines_of(stage)]
    kinds = {op_of(each.function).kind if each.results is None and each.is_data else None for each in instructions}
    return kinds <= {Kind.MAP, Kind.REDUCTION}


def _gains(program: Program, stages: Schedule) -> bool:
    """A kernel that ends in a sum of everything needs no band, unless another reduction could share its pass."""
    lines = [program.lines[number] for stage in stages for number in lines_of(stage)]
    count = sum(op_of(line.instruction.function).kind is Kind.REDUCTION for line in lines)
    sums = [each for each in stages if isinstance(each, Kernel) and each.reduction]
    return count > sum(each.reduction is not None and each.reduction.joining == "pairwise" for each in sums)


def _section(program: Program, stages: Schedule, reason: str) -> Section:
    lines = sorted([number for stage in stages for number in lines_of(stage)])
    part, names = excerpt(program, lines)
    reads = tuple([register for register, name in names.items() if name < 0])
    stores = {register: name for register, name in names.items() if name in part.kept}
    size = max([math.prod(each.shape) for each in stages if isinstance(each, Kernel)], default=0)
    return Section(tuple(lines), part, reads, stores, size, len(stages), reason)


def sectioned(program: Program, schedule: Schedule) -> Schedule:
    """The same schedule, with a section before each run of stages that gains by it."""
    found: list[Stage] = []
    for is_plain, run in itertools.groupby(schedule, lambda stage: _is_plain(program, stage)):
        stages = tuple(run)
        if is_plain and _gains(program, stages):
            reason = (
                PROGRAM_ENDS if stages[-1] is schedule[-1] else "the next lines write, or are not maps or reductions"
            )
            found.append(_section(program, stages, reason))
        found += stages
    return tuple(found)
