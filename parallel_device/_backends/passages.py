"""Running one passage of a recording on a slot. Unlike a batch it has no steps, and stops at its first error."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from .._compiler.kernel import Kernel, Section, Stage
from .._compiler.recordings import Facts, Passage
from .._compiler.restating import input_form
from .._compiler.shelf import holds_kernels
from .._program.program import follow
from .._program.spec import Form
from .._program.types import Component
from .._program.warning import running_site
from .._runtime.exceptions import add_note
from .._status import CancelledError
from .run import Stages, complain, lowered, with_lifetimes, write
from .slot import LocalSlot


@holds_kernels
@functools.lru_cache(maxsize=1024)
def _stages(passage: Passage, forms: tuple[Form | type, ...] | None) -> Stages:
    """With no `forms`, each line runs by itself."""
    program = passage.program
    if forms is not None:
        given = dict(zip([name for _, name in passage.reads], forms))
        given |= {name: input_form(number) for name, number in passage.numbers.items()}
        try:
            return lowered(program, tuple([given[~place] for place in range(program.inputs)]))
        except Exception as error:
            complain(error)
    return with_lifetimes(program, range(len(program.lines)))


def heeds(flags: set[str]) -> bool:
    return any(flag in flags and mode != "ignore" for flag, mode in np.geterr().items())


def explain(error: BaseException, facts: Facts) -> None:
    if not isinstance(error, CancelledError):
        add_note(error, f"Raised by {facts.name}, recorded at {facts.site[0]}:{facts.site[1]}")


def run_line(slot: LocalSlot, passage: Passage, number: int, registers: list[Component], dying: frozenset[int]) -> None:
    line, slot.size = passage.program.lines[number], passage.facts[number].size
    running_site.set(passage.facts[number].site)
    try:
        if line.instruction.targets:
            results = write(slot, line, registers, dying - passage.program.kept)
        else:
            operands = [follow(registers[register], path, slot.index) for register, path in line.operands]
            for register, _ in line.operands:
                if register in dying and register not in passage.program.kept:
                    registers[register] = None
            results = slot.apply(line.instruction, operands)
        slot.settle(results)
    except BaseException as error:
        explain(error, passage.facts[number])
        raise
    for register, result in zip(line.results, results, strict=True):
        registers[register] = result


def _launch(slot: LocalSlot, passage: Passage, stage: Kernel | Section, registers: list[Component]) -> bool:
    try:
        outcome = slot.launch(stage, registers, heeds)
    except Exception as error:
        complain(error)
        outcome = False
    try:
        if callable(outcome):
            running_site.set(passage.facts[stage.lines[-1]].site)
            outcome()
        elif not outcome and isinstance(stage, Kernel) and stage.write:
            if isinstance(broken := registers[stage.write.base], BaseException):
                raise broken
    except BaseException as error:
        explain(error, passage.facts[stage.lines[-1]])
        raise
    slot.step.fused |= bool(outcome) and len(stage.lines) > 1
    return bool(outcome)


def _run_stages(slot: LocalSlot, passage: Passage, registers: list[Component], stages: Stages) -> None:
    kept, position = passage.program.kept, 0
    while position < len(stages):
        stage, dying = stages[position]
        position += 1
        if isinstance(stage, int):
            run_line(slot, passage, stage, registers, dying)
        elif _launch(slot, passage, stage, registers):
            spared = stages[position : position + stage.spared] if isinstance(stage, Section) else []
            dying, position = dying.union(*[each for _, each in spared]), position + len(spared)
        elif isinstance(stage, Kernel):  # Op by op, every error and warning comes from where NumPy's would.
            rest: Sequence[Stage] = [*stage.lines, *[each for each, _ in stages[position:]]]
            stages, position = with_lifetimes(passage.program, rest), 0
            continue
        for register in dying - kept:
            registers[register] = None


def _run_passage(slot: LocalSlot, passage: Passage, outer: dict[int, Component]) -> None:
    """Set the registers of the recording that it stores, and clear those that are spent."""
    program, first = passage.program, passage.facts[0]
    registers = program.registers([None] * program.inputs)
    for name, number in passage.numbers.items():
        registers[name] = number
    for register, name in passage.reads:
        registers[name] = outer[register]
    for register in passage.spent:
        outer[register] = None
    fuses = slot.fuses and first.is_foretold
    forms = tuple([input_form(registers[name]) for _, name in passage.reads]) if fuses else None
    stages = _stages(passage, forms)
    with np.errstate(**first.errstate or {}):  # type: ignore[arg-type]
        _run_stages(slot, passage, registers, stages)
    for register, name in passage.stores:
        outer[register] = registers[name]


def advance(slot: LocalSlot, passage: Passage, registers: dict[int, Component]) -> None:
    """Run a passage, or if it is led, take its results from the first slot."""
    if not passage.is_led or slot.lead is None:
        return _run_passage(slot, passage, registers)
    if slot.index == 0:
        slot.lead.step = slot.step
        _run_passage(slot.lead, passage, registers)
    for register in passage.spent:
        registers[register] = None
    made = [registers.get(register) for register, _ in passage.stores]
    made = slot.meet(slot).share("a part of a recording", made, operator.itemgetter(0))
    registers.update(zip([register for register, _ in passage.stores], made))
    return None
