"""Recordings: programs kept for replay, without repeated or dead nodes, and cut into segments. All of it is pure."""

import itertools
import uuid
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._ir.caching import cached_property
from ..._ir.metadata import TensorSpec
from ..._ir.program import Node, Program, excerpt
from ..._ir.types import Number
from ..._ops.record import Kind, op_of
from ..._runtime.call_sites import Site, portable
from ..._thresholds import thresholds

_LEADER_SIZE = 2**16
"""Among per-device ops, a replicated op of this many elements is run once by the leader, and not on each slot."""
_SMALL_RUN = 32
"""So many small nodes in a row are worth a segment of their own, though that may cut a kernel in two."""


class NodeInfo(NamedTuple):
    """What was seen of a node when it was recorded."""

    name: str
    site: Site
    errstate: dict[str, str] | None
    """The node's ``np.errstate``, or `None` if it is the caller's."""
    is_whole: bool
    size: int
    is_inferred: bool
    """True if the metadata of the results follows from that of the operands."""
    is_harmless: bool
    """True if the node cannot raise, warn or change anything."""
    specs: tuple[TensorSpec | None, ...]
    """The specs of the operands that are not numbers, and then of the results."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return NodeInfo, tuple(self._replace(errstate=self.errstate and portable(self.errstate)))


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive nodes of a recording that are lowered together."""

    program: Program
    info: tuple[NodeInfo, ...]
    numbers: dict[int, Number]
    """The inputs that are constants."""
    reads: tuple[tuple[int, int], ...]
    """For each other input: its register in the recording, and in the segment."""
    stores: tuple[tuple[int, int], ...]
    spent: tuple[int, ...]
    """The recording's registers that nothing reads afterwards."""
    runs_once: bool
    """Whether the leader runs them for all the slots."""

    @property
    def is_small(self) -> bool:
        """Whether calling NumPy costs more than the arithmetic, so tiled kernels and threads gain nothing."""
        return not self.runs_once and all(each.size < thresholds.kernel for each in self.info)


@dataclass(frozen=True, eq=False)
class Recording:
    """A traced program, as segments to run in order. `results` are the registers that it returns."""

    segments: tuple[Segment, ...]
    inputs: int
    results: tuple[int, ...]
    is_whole: bool
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @cached_property
    def is_small(self) -> bool:
        """Whether all ops are small and built in, so no slot waits for another and one thread can run each in turn."""
        nodes = [node for segment in self.segments for node in segment.program.nodes]
        return all(node.instruction.is_data for node in nodes) and all(each.is_small for each in self.segments)


def _merge_repeats(
    program: Program, info: Sequence[NodeInfo], results: Sequence[int]
) -> tuple[list[Node], list[int], set[int]]:
    """Eliminate common subexpressions. Returns the rewritten nodes and results, and the numbers of repeated nodes."""
    written = {base for node in program.nodes for base in node.bases}
    first: dict[Hashable, Node] = {}
    names: dict[int, int] = {}
    nodes, repeats = [], set()
    for number, (node, seen) in enumerate(zip(program.nodes, info)):
        operands = tuple([(names.get(register, register), path) for register, path in node.operands])
        nodes.append(node := node._replace(operands=operands))
        instruction = node.instruction
        is_pure = (
            instruction.is_data and not instruction.targets and op_of(instruction.function).kind is not Kind.UNKNOWN
        )
        if is_pure and written.isdisjoint(node.results):
            earlier = first.setdefault((instruction, node.operands, str(seen.errstate)), node)
            if earlier is not node:
                names.update(zip(node.results, earlier.results))
                repeats.add(number)
    return nodes, [names.get(register, register) for register in results], repeats


def _live_nodes(
    nodes: Sequence[Node], info: Sequence[NodeInfo], results: Sequence[int], repeats: set[int]
) -> list[int]:
    """The numbers of the nodes to keep: all but `repeats`, and harmless nodes whose results are unused."""
    wanted, numbers = set(results), []
    for number in reversed(range(len(nodes))):
        if number not in repeats and not (info[number].is_harmless and wanted.isdisjoint(nodes[number].results)):
            wanted.update([register for register, _ in nodes[number].operands])
            numbers.append(number)
    return numbers[::-1]


def _split_segments(nodes: Sequence[Node], info: Sequence[NodeInfo], is_whole: bool) -> list[tuple[list[int], bool]]:
    """Each segment's node numbers, and whether the leader runs it. A node with unknown result metadata stands alone."""
    runs_once: list[bool] = []
    for is_shared, group in itertools.groupby(info, lambda each: each.is_whole and not is_whole):
        sizes = [each.size for each in group]
        runs_once += [is_shared and max(sizes) >= _LEADER_SIZE] * len(sizes)
    apart: set[int] = set()
    for is_small, run in itertools.groupby(range(len(nodes)), lambda each: info[each].size < thresholds.kernel):
        if is_small and len(numbers := list(run)) >= _SMALL_RUN:
            apart.update(numbers)

    def key(number: int) -> object:
        seen, kind = info[number], op_of(nodes[number].instruction.function).kind
        # A product ends any kernel, so cutting at a large one costs no fusion, and frees the small nodes around it.
        is_product = kind is Kind.PRODUCT and seen.size >= thresholds.kernel
        return runs_once[number], number in apart, is_product, seen.errstate, None if seen.is_inferred else number

    runs = [list(run) for _, run in itertools.groupby(range(len(nodes)), key)]
    return [(run, runs_once[run[0]]) for run in runs]


def recording_of(
    program: Program, info: Sequence[NodeInfo], numbers: Sequence[Number], results: Sequence[int]
) -> Recording:
    """A program's recording, without repeated or harmless unused nodes. `numbers` are the program's last inputs."""
    nodes, results, repeats = _merge_repeats(program, info, results)
    needed = _live_nodes(nodes, info, results, repeats)
    nodes, info = [nodes[each] for each in needed], [info[each] for each in needed]
    inputs, is_whole = program.inputs - len(numbers), all(each.is_whole for each in info)
    segments, wanted = [], set(results)
    for run, runs_once in reversed(_split_segments(nodes, info, is_whole)):
        own = tuple(nodes[run[0] : run[-1] + 1])
        kept = frozenset([register for node in own for register in node.results if register in wanted])
        part, names = excerpt(Program(own, program.inputs, kept), range(len(own)))
        constants = {name: numbers[~register - inputs] for register, name in names.items() if ~register >= inputs}
        reads = tuple([(register, name) for register, name in names.items() if name < 0 and name not in constants])
        stores = tuple([(register, names[register]) for register in sorted(kept)])
        spent = tuple([register for register, _ in reads if register not in wanted])
        segments.append(Segment(part, tuple(info[run[0] : run[-1] + 1]), constants, reads, stores, spent, runs_once))
        wanted.update([register for register, _ in reads])
    return Recording(tuple(segments[::-1]), inputs, tuple(results), is_whole)
