"""Tiled groups: kernels and reduction loops that run together a few rows at a time, so values stay in cache.

Planning them is a pure function. A *row* is an equal share of each member's outermost loop.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._ir.metadata import ArrayMeta, input_meta
from ..._ir.program import Program
from ..._ops.reductions import pairwise_spans
from ..._thresholds import thresholds
from ..kernel import Access, Kernel
from ..kernel_cache import holds_kernels
from ..launch.native import bind
from .decomposition import Decomposed, decompose
from .lower import lower
from .operands import infer_nodes
from .reduction_loops import ReductionLoop, reduction_loop_of

_LONGEST_ROW = 2**19
"""The most bytes in a row. Members with longer rows gain nothing from the cache."""

Member = Kernel | ReductionLoop


def loads_of(member: Member) -> list[Access]:
    loads = [member.source] if isinstance(member, ReductionLoop) else member.loads
    return [each for each in loads if isinstance(each, Access)]


def outputs_of(member: Member) -> list[Access]:
    return [member.result] if isinstance(member, ReductionLoop) else [access for _, access in member.outputs]


def reads_of(member: Member) -> Sequence[int]:
    return (member.source.register,) if isinstance(member, ReductionLoop) else member.reads


def _keeps_to_its_row(member: Member, access: Access, rows: int) -> bool:
    """Whether each row of a member touches only that row of an array."""
    unit, (row_bytes, rest) = member.lengths[0] // rows, divmod(access.meta.nbytes, rows)
    if rest or access.strides[0] * unit != row_bytes:
        return False
    if isinstance(member, ReductionLoop):
        return access.offset == 0
    reaches = [stride * (length - 1) for stride, length in zip(access.strides, (unit, *member.lengths[1:]))]
    lowest = access.offset + sum(reach for reach in reaches if reach < 0)
    return lowest >= 0 and access.offset + sum(reach for reach in reaches if reach > 0) < row_bytes


def _row_bytes(members: Sequence[Member], rows: int) -> int:
    sizes = [
        math.prod(member.lengths) * access.dtype.itemsize
        for member in members
        for access in loads_of(member) + (outputs_of(member) if isinstance(member, Kernel) else [])
    ]
    return max(sizes, default=rows) // rows


def _rows(members: Sequence[Member]) -> int:
    return math.gcd(*[member.lengths[0] for member in members])


def _can_group(members: Sequence[Member]) -> bool:
    """Whether members can run row by row: rows are short, and each reads only its own row of earlier results."""
    rows = _rows(members)
    if _row_bytes(members, rows) > _LONGEST_ROW or rows < 2:
        return False
    makers = {access.register: (member, access) for member in members for access in outputs_of(member)}
    for member in members:
        if isinstance(member, ReductionLoop) and member.is_pairwise and member.lengths[0] != rows:
            return False
        accesses = [access for access in loads_of(member) if access.register in makers]
        if {access.register for access in accesses} != makers.keys() & reads_of(member):
            return False
        for access in accesses:
            if not (_keeps_to_its_row(member, access, rows) and _keeps_to_its_row(*makers[access.register], rows)):
                return False
    return True


@dataclass(frozen=True, eq=False)
class TiledGroup:
    """Members that all run on one tile of rows before any runs on the next."""

    members: tuple[Member, ...]
    rows: int
    cuts: Sequence[int]
    """The first row of each tile."""
    stored: frozenset[int]
    """The registers that are read afterwards. The others exist for a tile at most."""
    nodes: tuple[int, ...] = ()
    """Always empty: unlike a kernel's nodes, a group's are never replayed one by one."""


def _tiled_group(members: Sequence[Member], wanted: set[int]) -> TiledGroup:
    rows = _rows(members)
    height = max(thresholds.group_bytes // _row_bytes(members, rows), 1)
    cuts: Sequence[int] = range(0, rows, height)
    if any(isinstance(member, ReductionLoop) and member.is_pairwise for member in members):
        cuts = tuple([start for start, _ in pairwise_spans(rows, height)])
    made = frozenset([access.register for member in members for access in outputs_of(member)])
    read = {register for member in members for register in reads_of(member)}
    return TiledGroup(tuple(members), rows, cuts, made - (read - wanted))


class GroupPlan(NamedTuple):
    """A decomposed program, and the stages that run it."""

    decomposed: Decomposed
    stages: list[tuple[Any, frozenset[int]]]
    """Nodes, kernels and tiled groups, each with the registers that nothing reads after it."""


def _members(program: Program, inputs: tuple[ArrayMeta | type, ...]) -> list[tuple[Sequence[int], Member | None]]:
    """Each kernel or reduction loop with its nodes. A node that is neither is paired with `None`."""
    known = infer_nodes(program, inputs)
    found: list[tuple[Sequence[int], Member | None]] = []
    for stage in lower(program, inputs, elementwise_only=True, smallest=2):
        if isinstance(stage, Kernel):
            found.append((stage.nodes, stage))
        elif isinstance(stage, int):
            found.append(([stage], reduction_loop_of(program.nodes[stage], *seen) if (seen := known[stage]) else None))
    return found


def _group_stages(program: Program, inputs: tuple[ArrayMeta | type, ...]) -> list[int | Kernel | list[Member]]:
    """Return the stages in order: single nodes, kernels, and lists of members that can form a tiled group."""
    groups: list[int | Kernel | list[Member]] = []
    members: list[Member] = []
    for nodes, member in _members(program, inputs):
        made = {access.register for each in members for access in outputs_of(each)}
        is_fed = any(register in made for number in nodes for register, _ in program.nodes[number].operands)
        is_large = member is not None and math.prod(member.lengths) >= thresholds.kernel
        is_native = isinstance(member, ReductionLoop) or (member is not None and bind(member, 2, False) is not None)
        if member and is_native and members and (is_fed or is_large) and _can_group([*members, member]):
            members.append(member)
            continue
        if is_fed or is_large:
            groups += [members] * bool(members)
            members = []
        if member and is_large and is_native and not (isinstance(member, ReductionLoop) and member.is_long_search):
            members = [member]
        else:
            groups += [member] if is_large and isinstance(member, Kernel) else nodes
    return groups + [members] * bool(members)


@holds_kernels
@functools.lru_cache(maxsize=128)
def plan(program: Program, inputs: tuple[ArrayMeta | type, ...]) -> GroupPlan | None:
    """Plan a reduction cluster's program as tiled groups. `None` if none of its reductions can be in one."""
    decomposed = decompose(program, inputs)
    program, metas = decomposed.program, (*inputs, *map(input_meta, decomposed.constants))
    stages: list[tuple[Any, frozenset[int]]] = []
    wanted, has_reduction = set(program.kept), False
    for group in reversed(_group_stages(program, metas)):
        stage: int | Kernel | TiledGroup
        if isinstance(group, list):
            reads = {register for member in group for register in reads_of(member)}
            stage = group[0] if len(group) == 1 and isinstance(group[0], Kernel) else _tiled_group(group, wanted)
            has_reduction |= any(isinstance(member, ReductionLoop) for member in group)
        else:
            stage = group
            reads = {*(group.reads if isinstance(group, Kernel) else dict(program.nodes[group].operands))}
        stages.append((stage, frozenset(reads - wanted)))
        wanted |= reads
    return GroupPlan(decomposed, stages[::-1]) if has_reduction else None
