"""Bands: kernels and folds that are made together, a few rows at a time, so that values pass between them in the cache.

Planning them is a pure function. A *row* is an equal share of each member's outermost loop.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._program.program import Program
from .._program.spec import Form
from .folds import Fold, fold_of
from .forms import infer_lines
from .kernel import Access, Kernel
from .lower import SMALLEST, lower
from .native import bind
from .restating import Restated, input_form, restate
from .shelf import holds_kernels
from .tiles import tiles_of

BAND_BYTES = 2**15
"""Of the widest array, in one tile."""
_LONGEST_ROW = 2**19
"""Bytes. Members with longer rows gain nothing from the cache."""
_LEAF = 128
"""NumPy's sum never halves a run as short as this."""

Member = Kernel | Fold


def loads_of(member: Member) -> list[Access]:
    return [member.source] if isinstance(member, Fold) else [each for each in member.loads if isinstance(each, Access)]


def outputs_of(member: Member) -> list[Access]:
    return [member.result] if isinstance(member, Fold) else [access for _, access in member.outputs]


def reads_of(member: Member) -> Sequence[int]:
    return (member.source.register,) if isinstance(member, Fold) else member.reads


def bytes_of(form: Form) -> int:
    return math.prod(form.shape) * form.dtype.itemsize


def _keeps_to_its_row(member: Member, access: Access, rows: int) -> bool:
    """Whether each row of a member touches only that row of an array."""
    unit, (row_bytes, rest) = member.lengths[0] // rows, divmod(bytes_of(access.form), rows)
    if rest or access.strides[0] * unit != row_bytes:
        return False
    if isinstance(member, Fold):
        return access.offset == 0
    reaches = [stride * (length - 1) for stride, length in zip(access.strides, (unit, *member.lengths[1:]))]
    lowest = access.offset + sum(reach for reach in reaches if reach < 0)
    return lowest >= 0 and access.offset + sum(reach for reach in reaches if reach > 0) < row_bytes


def _row_bytes(members: Sequence[Member], rows: int) -> int:
    sizes = [
        math.prod(member.lengths) * access.dtype.itemsize
        for member in members
        for access in ([member.source] if isinstance(member, Fold) else (*loads_of(member), *outputs_of(member)))
    ]
    return max(sizes, default=rows) // rows


def _rows(members: Sequence[Member]) -> int:
    return math.gcd(*[member.lengths[0] for member in members])


def _go_together(members: Sequence[Member]) -> bool:
    rows = _rows(members)
    if _row_bytes(members, rows) > _LONGEST_ROW or rows < 2:
        return False
    makers = {access.register: (member, access) for member in members for access in outputs_of(member)}
    for member in members:
        if isinstance(member, Fold) and member.is_pairwise and member.lengths[0] != rows:
            return False
        accesses = [access for access in loads_of(member) if access.register in makers]
        if {access.register for access in accesses} != makers.keys() & reads_of(member):
            return False
        for access in accesses:
            if not (_keeps_to_its_row(member, access, rows) and _keeps_to_its_row(*makers[access.register], rows)):
                return False
    return True


@dataclass(frozen=True, eq=False)
class Band:
    members: tuple[Member, ...]
    rows: int
    cuts: Sequence[int]
    """The first row of each tile."""
    stored: frozenset[int]
    """The registers that are read afterwards. The others exist for a tile at most."""


def _band(members: Sequence[Member], wanted: set[int]) -> Band:
    rows = _rows(members)
    height = max(BAND_BYTES // _row_bytes(members, rows), 1)
    cuts: Sequence[int] = range(0, rows, height)
    if any(isinstance(member, Fold) and member.is_pairwise for member in members):
        cuts = tuple([start for ((start, _),) in tiles_of((rows,), (rows,), "pairwise", max(height, 2 * _LEAF))])
    outputs = [access for member in members for access in outputs_of(member)]
    read = {register for member in members for register in reads_of(member)} - wanted
    return Band(tuple(members), rows, cuts, frozenset([each.register for each in outputs if each.register not in read]))


class Plan(NamedTuple):
    restated: Restated
    stages: list[tuple[int | Kernel | Band, list[int]]]
    """Each with the registers that nothing reads after it."""


def _members(program: Program, inputs: tuple[Form | type, ...]) -> list[tuple[Sequence[int], Member | None]]:
    """The lines of each kernel or fold, and of each line that is neither."""
    known = infer_lines(program, inputs)
    found: list[tuple[Sequence[int], Member | None]] = []
    for stage in lower(program, inputs, maps_only=True, smallest=2):
        if isinstance(stage, Kernel):
            found.append((stage.lines, stage))
        elif isinstance(stage, int):
            found.append(([stage], fold_of(program.lines[stage], *seen) if (seen := known[stage]) else None))
    return found


def _grouped(program: Program, inputs: tuple[Form | type, ...]) -> list[int | Kernel | list[Member]]:
    groups: list[int | Kernel | list[Member]] = []
    members: list[Member] = []
    for lines, member in _members(program, inputs):
        made = {access.register for each in members for access in outputs_of(each)}
        is_fed = any(register in made for number in lines for register, _ in program.lines[number].operands)
        is_large = member is not None and math.prod(member.lengths) >= SMALLEST
        is_native = isinstance(member, Fold) or (member is not None and bind(member, 2, False) is not None)
        if member and is_native and members and (is_fed or is_large) and _go_together([*members, member]):
            members.append(member)
            continue
        if is_fed or is_large:
            groups += [members] * bool(members)
            members = []
        if member and is_large and is_native and not (isinstance(member, Fold) and member.is_long_search):
            members = [member]
        else:
            groups += [member] if is_large and isinstance(member, Kernel) else lines
    return groups + [members] * bool(members)


@holds_kernels
@functools.lru_cache(maxsize=128)
def plan(program: Program, inputs: tuple[Form | type, ...]) -> Plan | None:
    """How to run a program of maps and reductions in bands. `None` if none of its reductions could be in one."""
    restated = restate(program, inputs, SMALLEST)
    program, forms = restated.program, (*inputs, *map(input_form, restated.constants))
    stages: list[tuple[int | Kernel | Band, list[int]]] = []
    wanted, has_fold = set(program.kept), False
    for group in reversed(_grouped(program, forms)):
        stage: int | Kernel | Band
        if isinstance(group, list):
            reads = {register for member in group for register in reads_of(member)}
            folds = any(isinstance(member, Fold) for member in group)
            stage = group[0] if len(group) == 1 and isinstance(group[0], Kernel) else _band(group, wanted)
            has_fold |= folds
        else:
            stage = group
            reads = {*(group.reads if isinstance(group, Kernel) else dict(program.lines[group].operands))}
        stages.append((stage, sorted(reads - wanted)))
        wanted |= reads
    return Plan(restated, stages[::-1]) if has_fold else None
