"""Running a section in bands, which spares the stages that it stands for. If it cannot, nothing has changed."""

import math
from collections.abc import Callable

import numpy as np

from .._ops.record import op_of
from .._program.program import Line, follow
from .._program.template import fill
from .._program.types import Component
from .._runtime.team import Team
from .band_calls import Call, layout_of
from .bands import Band, Plan, loads_of, outputs_of, plan
from .engine import Engine, has_form
from .flags import collecting
from .kernel import Kernel, Section
from .lower import SMALLEST
from .native import Code, run_tiles, stands
from .restating import input_form

_REST = 16
"""After a run that was in vain, a section is passed over this many times."""


def _run_line(line: Line, registers: list[Component], team: Team) -> None:
    function, operands = line.instruction.function, [follow(registers[each], path, 0) for each, path in line.operands]
    args, kwargs = fill((line.instruction.args, line.instruction.kwargs), operands, 0)
    divide = op_of(function).divide
    result: object = NotImplemented
    if divide and team.size > 1 and max(map(np.size, operands)) >= 4 * SMALLEST:
        result = divide(team, function, args, kwargs)
    registers[line.results[0]] = (
        line.instruction.function_for(args)(*args, **kwargs) if result is NotImplemented else result
    )


def _run_band(
    engine: Engine, band: Band, codes: list[Code], registers: list[Component], team: Team, flags: set[str]
) -> bool:
    made = {access.register for member in band.members for access in outputs_of(member)}
    loads = [access for member in band.members for access in loads_of(member) if access.register not in made]
    if not all(has_form(registers[access.register], access.form) for access in loads):
        return False
    call = Call(band, registers, engine.new)
    if (block := call.block(codes)) is None:
        return False
    raised = run_tiles(codes[0], block, call.tiles, call.scratch_bytes(codes), engine.crew_of(team, codes[0]))
    with collecting(flags):
        return stands(codes[0], raised, flags) and call.finish()


def _run(
    engine: Engine, planned: Plan, codes: dict[Band, list[Code]], registers: list[Component], together: bool
) -> set[str] | None:
    """The flags that it raised, or `None` if its results are void."""
    flags, team = set[str](), engine.team_for(together)
    for stage, dying in planned.stages:
        if isinstance(stage, int):
            with collecting(flags):
                _run_line(planned.restated.program.lines[stage], registers, team)
        elif isinstance(stage, Kernel):
            if not engine.launch(stage, registers, flags.update, together):
                return None
        elif not _run_band(engine, stage, codes[stage], registers, team, flags):
            return None
        for register in dying:
            registers[register] = None
    return flags


def _codes(engine: Engine, planned: Plan) -> dict[Band, list[Code]] | None:
    """It asks for all that is missing."""
    bands = [stage for stage, _ in planned.stages if isinstance(stage, Band)]
    found = {band: [engine.code_for(order, math.inf) for order in layout_of(band).orders] for band in bands}
    return {band: list(filter(None, codes)) for band, codes in found.items()} if all(map(all, found.values())) else None


def take_shortcut(
    engine: Engine, section: Section, registers: list[Component], heeds: Callable[[set[str]], object], together: bool
) -> bool:
    """Set a section's `stores`, if it is hot and compiled, and raises no flag that matters."""
    inputs = [registers[register] for register in section.reads]
    size = max([section.size, *[getattr(each, "size", 0) for each in inputs]])
    if size < SMALLEST or not engine.is_hot(section, work := size * section.weight):
        return False
    planned = plan(section.program, tuple(map(input_form, inputs)))
    if planned is None or (codes := _codes(engine, planned)) is None:
        return False
    restated = planned.restated
    own = restated.program.registers([*inputs, *restated.constants])
    try:
        flags = _run(engine, planned, codes, own, together)
    except (MemoryError, ArithmeticError, ValueError, TypeError):  # The stages meet it again, and report it.
        flags = None
    if flags is None or (flags and heeds(flags)) or (restated.hides_warnings and "invalid" in flags):
        engine.cool(section, _REST * work)
        return False
    taken = set[int]()
    for register, name in section.stores.items():
        result = restated.results[name]
        registers[register] = own[result].copy() if result in taken else own[result]
        taken.add(result)
    return True
