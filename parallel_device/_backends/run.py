"""Running a program on one slot. The caller holds the slot's execution mutex."""

import contextvars
import copy
import functools
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import numpy as np

from .._compiler.kernel import PROGRAM_ENDS, Kernel, Section, Stage, lines_of
from .._compiler.lower import lower
from .._compiler.sections import sectioned
from .._ops.functions import outline_of
from .._program.program import Line, Program, follow
from .._program.spec import Form, form_of
from .._program.types import Component
from .._runtime.batch import Binding
from .._runtime.exceptions import caught
from .._runtime.step import Cell, Step, Unplaced
from .._runtime.waiting import wait_for
from .recipes import Recipe, compute_together, recipe_for
from .slot import LocalSlot, Report

Stages = list[tuple[Stage, frozenset[int]]]
"""Each with the registers that nothing reads after it."""

_NUMBERS = frozenset({bool, int, float, complex})
_REPLAYED = "it was run op by op, as after a floating-point error or a failure"
_bugs: list[str] = []

_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def with_lifetimes(program: Program, schedule: Sequence[Stage]) -> Stages:
    last = {}
    for position, stage in enumerate(schedule):
        for line in (program.lines[number] for number in lines_of(stage)):
            last.update(dict.fromkeys([*line.results, *(register for register, _ in line.operands)], position))
    dying: list[set[int]] = [set() for _ in schedule]
    for register, position in last.items():
        dying[position].add(register)
    return list(zip(schedule, map(frozenset, dying)))


@functools.lru_cache(maxsize=256)
def lowered(program: Program, inputs: tuple[Form | type, ...]) -> Stages:
    varies = any(view.varies for line in program.lines for _, path in line.operands for view in path)
    return with_lifetimes(program, range(len(program.lines)) if varies else sectioned(program, lower(program, inputs)))


def complain(error: Exception) -> None:
    if not _bugs:
        message = (
            f"The compiler of parallel_device failed ({error!r}). Results are right, but slower. Please report it."
        )
        warnings.warn(message, stacklevel=1)
        _bugs.append(message)


def _evaluate(slot: LocalSlot, program: Program, inputs: list[Component]) -> list[Component]:
    """Run lines that have been run before, outside any batch. The run has a copy of the slot, and so needs no mutex."""
    steps = [Step(0, "recompute", ("", 0), _QUIET) for _ in program.lines]
    count = slot.index + 1
    for step in steps:
        step.outputs.append(cell := Cell([None] * count))
        cell.is_awaited = True
    sources = [each if type(each) in _NUMBERS else (Cell([each] * count), ()) for each in inputs]
    Run(copy.copy(slot), steps, Binding(program, sources), Exception).run(lambda *report: None)
    for step in steps:
        for error in step.errors.values():
            raise error
    return [step.outputs[0].parts[slot.index] for step in steps]


def write(slot: LocalSlot, line: Line, registers: list[Component], dying: frozenset[int]) -> Sequence[Component]:
    """Operands that share a written array see its new buffer, so overlap is as NumPy would find it."""
    bases: dict[int, Component] = {}
    try:
        for base in line.bases:
            bases[base] = slot.writable(registers, base, base in dying)
        arrays = [follow(bases.get(r, registers[r]), path, slot.index) for r, path in line.operands]
        for position in line.instruction.targets:
            base, path = line.operands[position]
            if path and slot.is_detached(arrays[position], bases[base]):
                raise ValueError(
                    f"{slot.step.name} cannot write through this view: in the memory layout that its base has on this "
                    "device, it would be a copy. Write to the base instead."
                )
        slot.apply(line.instruction, arrays)
    except Exception:
        if slot.step.salvage is not None:
            slot.step.salvage[slot.index] = [bases.get(base, registers[base]) for base in line.bases]
        raise
    return list(bases.values())


class Run:
    """One run of a program, which has a step for each line. A register is `None` if its step has failed."""

    def __init__(
        self, slot: LocalSlot, steps: list[Step], binding: Binding, catch: type[BaseException], shares: int = 0
    ) -> None:
        """Errors of the class `catch` are recorded on their steps. Results go to `shares` slots, or just its own."""
        self._shares = shares
        self._slot = slot
        self._steps = steps
        self._program = binding.program
        self._catch = catch
        self._is_sound = True
        self._recipe: Recipe | None = None
        self._memory: list[object] = []
        """What must outlive the calls that the slot has made, if it runs ahead."""
        self._registers = self._take(binding)
        if slot.runs_ahead:
            self._memory += slot.memory_of(self._registers)

    def _take(self, binding: Binding) -> list[Component]:
        """Fetch the inputs. Cells let go of what no later step can read, so reference counts tell what is spent."""
        slot, inputs = self._slot, list[Component]()
        cells = {~place: source[0] for place, source in enumerate(binding.sources) if type(source) is tuple}
        self._prepare(cells.values())
        for source in binding.sources:
            if type(source) is not tuple:
                inputs.append(source)
                continue
            try:
                if source[0].is_doomed() or source[0].entries()[slot.index] is None:
                    self._is_sound = False
                    inputs.append(None)
                else:
                    inputs.append(slot.fetch(*source))
            except self._catch as error:  # It is the error of each step that reads this input.
                self._is_sound = False
                inputs.append(error)
        spent = {register: cell for register, cell in cells.items() if not cell.is_needed_after(self._steps[-1].id)}
        # Slots that are behind may still have to read their own.
        is_last = self._shares and spent and slot.home.is_oldest(self._steps[0])
        for cell in spent.values():
            if is_last:
                cell.parts, cell.deferred = [None] * self._shares, None
            else:
                cell.entries()[slot.index] = None
        registers = binding.program.registers(inputs)
        if binding.may_defer and self._is_sound and slot.fuses:
            alone = functools.partial(_evaluate, cast(LocalSlot, slot.slots[slot.index]))
            self._recipe = recipe_for(binding.program, self._steps, registers, spent, alone)
        return registers

    def _prepare(self, cells: Collection[Cell]) -> None:
        """Wait for the inputs that the leader is still making, compute deferred ones, and send ahead."""
        slot = self._slot
        for cell in cells if slot.index and not self._steps[0].is_led else ():
            if (maker := cell.step) is not None and maker.is_led:
                wait_for(lambda: not maker.reports_due, (maker.waiters,))
        if deferred := [cell for cell in cells if cell.deferred]:
            # An error comes again when its input is fetched, and is then that of the steps that read it.
            caught(self._catch, compute_together, deferred, slot.index, functools.partial(_evaluate, slot))
        if slot.runs_ahead:
            caught(self._catch, self._send_ahead, cells)

    def _send_ahead(self, cells: Collection[Cell]) -> None:
        """Place the host operands that only this run reads. `fetch` would wait for each, for other readers' sake."""
        slot = self._slot
        for cell in cells:
            if type(part := cell.entries()[slot.index]) is Unplaced and not cell.is_needed_after(self._steps[-1].id):
                self._memory.append(part.host)
                cell.parts[slot.index] = slot.send(part.host)

    def _stages(self) -> Stages:
        program, slot = self._program, self._slot
        if slot.fuses and self._is_sound and program.lines[0].instruction.is_data:
            inputs = self._registers[: ~program.inputs : -1]
            forms: tuple[Any, ...] = tuple([type(each) if type(each) in _NUMBERS else form_of(each) for each in inputs])
            if self._recipe is not None:
                program = program._replace(kept=program.kept - self._recipe.registers)
            try:
                return lowered(program, forms)
            except Exception as error:
                self._guarded(self._steps[0], complain, error)
        return with_lifetimes(program, range(len(program.lines)))

    def run(self, report: Report) -> Callable[[], None]:
        """Run every line, reporting steps in order as they finish. Returns the last report, not yet made.

        A slot that runs ahead reports them all together, since each report takes an event.
        """
        steps, finished, reported, began = self._steps, set[int](), 0, time.perf_counter()
        stages = self._stages()[::-1]
        while True:
            stage, dying = stages.pop()
            if isinstance(stage, int):
                self._guarded(steps[stage], self._run_line, stage, dying)
            elif isinstance(stage, Section):
                if not self._run_kernel(stage):
                    continue
                dying = dying.union(*[stages.pop()[1] for _ in range(stage.spared)])
                self._explain(stage.lines[-1], stage.reason)
            elif not self._run_kernel(stage):  # Op by op, every error and warning comes from where NumPy's would.
                self._explain(stage.lines[0], _REPLAYED)
                rest = [*stage.lines, *(each for each, _ in reversed(stages))]
                stages = with_lifetimes(self._program, rest)[::-1]
                continue
            else:
                self._explain(stage.lines[-1], stage.reason)
            self._deliver(lines_of(stage), dying)
            if self._slot.runs_ahead:
                if stages:
                    continue
                return functools.partial(self._slot.report_later, report, steps, began, self._memory)
            if not stages:
                return functools.partial(report, self._slot.index, steps[reported:], began)
            finished.update(lines_of(stage))
            if reported in finished:
                first = reported
                while reported in finished:
                    reported += 1
                report(self._slot.index, steps[first:reported], began)
                began = time.perf_counter()

    def _explain(self, number: int, reason: str) -> None:
        """Tell profiles why a kernel ended."""
        if reason == PROGRAM_ENDS and self._steps[-1].sent_because:
            reason = f"{reason}, because {self._steps[-1].sent_because}"
        vars(self._steps[number]).setdefault("endings", {})[self._slot.index] = reason

    def _guarded(self, step: Step, function: Callable[..., None], *args: object) -> None:
        if (error := caught(self._catch, step.own_context().run, function, *args)) is not None:
            self._is_sound = False
            step.fail(self._slot.index, error)

    def _deliver(self, numbers: Sequence[int], dying: frozenset[int]) -> None:
        registers, program, index = self._registers, self._program, self._slot.index
        for number in numbers:
            for register, cell in zip(program.lines[number].results, self._steps[number].outputs):
                if register not in program.kept:
                    continue
                part, recipe = registers[register], self._recipe
                if part is None and recipe and register in recipe.registers and not self._steps[number].aborted:
                    part, cell.deferred = recipe.defer(register), cell.parts
                if self._shares:
                    cell.parts[:] = [part] * self._shares
                else:
                    cell.parts[index] = part
        for register in dying:
            registers[register] = None

    def _run_kernel(self, kernel: Kernel | Section) -> bool:
        steps = [self._steps[number] for number in kernel.lines]
        if any([step.aborted for step in steps]) or not (self._is_sound or self._has(kernel.reads)):
            return False

        def heeds(flags: set[str]) -> bool:
            settings = [step.context.copy().run(np.geterr).items() for step in steps]
            return any(flag in flags and mode != "ignore" for setting in settings for flag, mode in setting)

        try:
            outcome = self._slot.launch(kernel, self._registers, heeds)
        except Exception as error:
            self._guarded(steps[0], complain, error)
            outcome = False
        if not outcome:
            if (
                isinstance(kernel, Kernel)
                and kernel.write
                and isinstance(self._registers[kernel.write.base], BaseException)
            ):
                self._is_sound = False  # A write in place broke off, so the lines that read its base fail.
            return False
        if callable(outcome) and isinstance(kernel, Kernel):
            written, self._registers[kernel.stores[-1]] = self._registers[kernel.stores[-1]], None
            self._guarded(steps[-1], self._confirm, steps[-1], outcome, kernel.stores[-1], written)
        for step in steps if len(steps) > 1 else ():
            step.fused = True
        return True

    def _confirm(self, step: Step, report_flags: Callable[[], None], register: int, written: Component) -> None:
        """The result of a write in place stands unless NumPy raises for its flags."""
        try:
            report_flags()
        except Exception:
            if step.salvage is not None:
                step.salvage[self._slot.index] = [written]
            raise
        self._registers[register] = written

    def _has(self, registers: Sequence[int]) -> bool:
        return all(self._registers[register] is not None for register in registers)

    def _run_line(self, number: int, dying: frozenset[int]) -> None:
        slot, line, step = self._slot, self._program.lines[number], self._steps[number]
        reads = [register for register, _ in line.operands]
        if step.is_doomed() or not (self._is_sound or self._has(reads)):
            self._is_sound = False
            if step.salvage is not None and not any(cell.is_doomed() for cell, _ in step.inputs):
                step.salvage[slot.index] = [self._registers[base] for base in line.bases]
            return step.abort()  # A peer that saw good inputs may be waiting for this device in a collective.
        for register in () if self._is_sound else reads:
            if isinstance(self._registers[register], BaseException):
                raise self._registers[register]
        slot.step, slot.size = step, step.size
        if line.instruction.targets:
            results = write(slot, line, self._registers, dying)
        else:
            operands = [follow(self._registers[register], path, slot.index) for register, path in line.operands]
            for register in dying.intersection(reads):  # A replay may write into what nothing else holds.
                self._registers[register] = None
            results = slot.apply(line.instruction, operands)
            if len(results) != len(line.results):
                raise ValueError(f"{step.name} gave {len(results)} results where {len(line.results)} were expected.")
        slot.settle(results)
        if step.outlines is not None:
            step.outlines[slot.index] = outline_of(results)
        for register, result in zip(line.results, results):
            self._registers[register] = result
        return None
