"""Recordings: whole programs that are kept to be run again, tidied and cut into passages. All of it is pure."""

import functools
import itertools
import uuid
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._ops.record import Kind, op_of
from .._program.program import Line, Program, excerpt
from .._program.spec import Spec
from .._program.types import Number
from .._runtime.step import Site
from .lower import SMALLEST

LED = 2**16
"""Among ops on parts, an op on whole arrays of this many elements is made once, by the team, and not on each slot."""
_SMALL_RUN = 32
"""So many small lines in a row are worth a passage of their own, though that may cut a kernel in two."""


class Facts(NamedTuple):
    """What was seen of a line when it was recorded."""

    name: str
    site: Site
    errstate: dict[str, str] | None
    """If it is not the caller's."""
    is_whole: bool
    size: int
    is_foretold: bool
    """The forms of its results follow from those of its operands."""
    is_harmless: bool
    """It cannot raise, warn or change anything."""
    specs: tuple[Spec | None, ...]
    """Of its operands that are not numbers, and then of its results."""


@dataclass(frozen=True, eq=False)
class Passage:
    """Lines of a recording that are lowered together."""

    program: Program
    facts: tuple[Facts, ...]
    numbers: dict[int, Number]
    """The inputs that are constants."""
    reads: tuple[tuple[int, int], ...]
    """For each other input: the recording's register, and its own."""
    stores: tuple[tuple[int, int], ...]
    spent: tuple[int, ...]
    """The recording's registers that nothing reads afterwards."""
    is_led: bool

    @property
    def is_small(self) -> bool:
        """Whether calling NumPy costs more than its arithmetic, so that kernels in tiles and the team gain nothing."""
        return not self.is_led and all(each.size < SMALLEST for each in self.facts)


@dataclass(frozen=True, eq=False)
class Recording:
    passages: tuple[Passage, ...]
    inputs: int
    registers: int
    """How many results its lines have."""
    results: tuple[int, ...]
    is_whole: bool
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @functools.cached_property
    def is_small(self) -> bool:
        """It is all small, built-in ops, so no slot waits for another, and one thread can run it for each in turn."""
        lines = [line for passage in self.passages for line in passage.program.lines]
        return all(line.instruction.is_data for line in lines) and all(each.is_small for each in self.passages)


def _shared(program: Program, facts: Sequence[Facts], results: Sequence[int]) -> tuple[list[Line], list[int], set[int]]:
    """The lines and results, reading the first of any equal results; and the lines that repeat one."""
    written = {base for line in program.lines for base in line.bases}
    first: dict[Hashable, Line] = {}
    names: dict[int, int] = {}
    lines, repeats = [], set()
    for number, (line, seen) in enumerate(zip(program.lines, facts)):
        line = line._replace(
            operands=tuple([(names.get(register, register), path) for register, path in line.operands])
        )
        lines.append(line)
        instruction = line.instruction
        is_pure = (
            instruction.is_data and not instruction.targets and op_of(instruction.function).kind is not Kind.UNKNOWN
        )
        if is_pure and written.isdisjoint(line.results):
            earlier = first.setdefault((instruction, line.operands, str(seen.errstate)), line)
            if earlier is not line:
                names.update(zip(line.results, earlier.results))
                repeats.add(number)
    return lines, [names.get(register, register) for register in results], repeats


def _needed(lines: Sequence[Line], facts: Sequence[Facts], results: Sequence[int], repeats: set[int]) -> list[int]:
    wanted, numbers = set(results), []
    for number in reversed(range(len(lines))):
        if number not in repeats and not (facts[number].is_harmless and wanted.isdisjoint(lines[number].results)):
            wanted.update([register for register, _ in lines[number].operands])
            numbers.append(number)
    return numbers[::-1]


def _cuts(lines: Sequence[Line], facts: Sequence[Facts], is_whole: bool) -> list[tuple[list[int], bool]]:
    """The lines of each passage, and whether it is led. A line whose results cannot be foretold stands alone."""
    found = []
    for is_shared, run in itertools.groupby(range(len(lines)), lambda each: facts[each].is_whole and not is_whole):
        numbers = list(run)
        is_led = is_shared and max(facts[each].size for each in numbers) >= LED
        found += [(number, is_led) for number in numbers]
    apart: set[int] = set()
    for is_small, run in itertools.groupby(range(len(lines)), lambda each: facts[each].size < SMALLEST):
        if is_small and len(numbers := list(run)) >= _SMALL_RUN:
            apart.update(numbers)

    def key(entry: tuple[int, bool]) -> object:
        number, is_led = entry
        # A product ends any kernel, so cutting at a large one costs no fusion, and frees the small lines around it.
        is_product = op_of(lines[number].instruction.function).kind is Kind.PRODUCT and facts[number].size >= SMALLEST
        return (
            is_led,
            number in apart,
            is_product,
            facts[number].errstate,
            None if facts[number].is_foretold else number,
        )

    runs = [list(run) for _, run in itertools.groupby(found, key)]
    return [([number for number, _ in run], run[0][1]) for run in runs]


def recording_of(
    program: Program, facts: Sequence[Facts], numbers: Sequence[Number], results: Sequence[int]
) -> Recording:
    """`numbers` are the program's last inputs. Repeated lines, and harmless ones that nothing needs, are dropped."""
    lines, results, repeats = _shared(program, facts, results)
    needed = _needed(lines, facts, results, repeats)
    lines, facts = [lines[each] for each in needed], [facts[each] for each in needed]
    inputs, is_whole = program.inputs - len(numbers), all(each.is_whole for each in facts)
    passages, wanted = [], set(results)
    for run, is_led in reversed(_cuts(lines, facts, is_whole)):
        own = tuple(lines[run[0] : run[-1] + 1])
        kept = frozenset([register for line in own for register in line.results if register in wanted])
        part, names = excerpt(Program(own, program.inputs, kept), range(len(own)))
        constants = {name: numbers[~register - inputs] for register, name in names.items() if ~register >= inputs}
        reads = tuple([(register, name) for register, name in names.items() if name < 0 and name not in constants])
        stores = tuple([(register, names[register]) for register in sorted(kept)])
        spent = tuple([register for register, _ in reads if register not in wanted])
        passages.append(Passage(part, tuple(facts[run[0] : run[-1] + 1]), constants, reads, stores, spent, is_led))
        wanted.update([register for register, _ in reads])
    count = sum(len(line.results) for line in program.lines)
    return Recording(tuple(passages[::-1]), inputs, count, tuple(results), is_whole)
