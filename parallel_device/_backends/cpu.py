"""CPU devices, whose components are NumPy's own arrays.

A batch of whole arrays is run once, by the *leader*: whichever thread holds the first slot's execution mutex.
It has the team to itself. Other batches are run by each slot's worker, or by the leader for one slot after another,
while it holds every slot's mutex or the dispatch lock.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from .._compiler.engine import Engine
from .._compiler.flags import collecting
from .._compiler.kernel import Kernel, Outcome, Schedule, Section
from .._compiler.shortcuts import take_shortcut
from .._dispatch.backend import Home, Options
from .._ops.call import as_component
from .._ops.division.moves import copied
from .._ops.record import op_of
from .._program.layout import empty_as, read_only
from .._program.program import Instruction, Line
from .._program.spec import Spec
from .._program.template import fill
from .._program.types import Args, Array, Component, Function, Kwargs
from .._runtime.batch import Batch
from .._runtime.blas import blas_limit
from .._runtime.device import Device
from .._runtime.exceptions import caught
from .._runtime.slot import Routine, Slot, current
from .._runtime.step import Step
from .._runtime.team import Team
from .._runtime.thread import DeviceThread
from .._runtime.waiting import locked
from .._status import CancelledError
from .cores import usable_cores
from .local import LocalBackend
from .run import Run
from .slot import LocalSlot

DIVIDED = 2**16
"""From this many elements, an op is offered to the team."""

_POOLED_PRODUCT = 2**14
_PORTED_BYTES = 2**22


def _launch(
    engine: Engine,
    stage: Kernel | Section,
    registers: list[Component],
    heeds: Callable[[set[str]], bool],
    together: bool,
) -> Outcome:
    if isinstance(stage, Section):
        return take_shortcut(engine, stage, registers, heeds, together)
    return engine.launch(stage, registers, heeds, together)


class CpuSlot(LocalSlot):
    fuses = True
    keeps_layout = True

    def __init__(self, name: str) -> None:
        self.name = name

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def from_peer(self, array: Component, peer: Device) -> Array:
        return np.asarray(peer.to_host(array))

    def adopt(self, result: object) -> Component:
        return as_component(result)

    def lend(self, array: Component) -> Component:
        return read_only(array)

    def apply(self, instruction: Instruction, operands: list[Component]) -> Sequence[Component]:
        function, op = instruction.function, op_of(instruction.function)
        if not (op.infer or op.only_reads or instruction.targets or isinstance(function, Routine)):
            # Little is known of the function, so it gets arrays that it cannot change.
            operands = [read_only(each) if isinstance(each, np.ndarray) else each for each in operands]
        return super().apply(instruction, operands)

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> Component:
        if function is np.matmul and not kwargs and all(type(each) is np.ndarray and each.ndim == 2 for each in args):
            shape, dtype = (len(args[0]), args[1].shape[1]), np.result_type(*args)
            if shape[0] * shape[1] >= _POOLED_PRODUCT and dtype.kind in "fc":
                kwargs = {"out": self.allocate(shape, dtype)}
        return function(*args, **kwargs)

    def launch(
        self, kernel: Kernel | Section, registers: list[Component], heeds: Callable[[set[str]], bool]
    ) -> Outcome:
        return _launch(self.engine, kernel, registers, heeds, together=False)

    def writable(self, registers: list[Component], base: int, is_spent: bool) -> Component:
        if is_spent and self.engine.is_exclusive(registers, base):
            return registers[base]
        copy = empty_as(np.asarray(registers[base]), self.allocate)
        copy[...] = registers[base]
        return copy

    def is_detached(self, view: Component, base: Component) -> bool:
        return bool(view.size) and not np.may_share_memory(view, base)


def _divided(team: Team, function: Function, args: Args, kwargs: Kwargs) -> object:
    divide = op_of(function).divide
    return NotImplemented if divide is None or team.size == 1 else divide(team, function, args, kwargs)


class _LeadSlot(CpuSlot):
    """A slot as the leader runs it: with the team."""

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> Component:
        result = _divided(self.engine.team, function, args, kwargs) if self.size >= DIVIDED else NotImplemented
        return super().call(function, args, kwargs) if result is NotImplemented else result

    def launch(
        self, kernel: Kernel | Section, registers: list[Component], heeds: Callable[[set[str]], bool]
    ) -> Outcome:
        return _launch(self.engine, kernel, registers, heeds, together=True)


def _unheard(index: int, steps: list[Step], began: float) -> None:
    """A report that nobody needs."""


class CpuBackend(LocalBackend):
    """Every slot is a CPU of this process."""

    runs_inline = True

    def __init__(self, slots: Sequence[Slot], options: Options) -> None:
        super().__init__(slots, options)
        self._porters = Team(min(len(slots), usable_cores()), np.empty)
        """They copy host data, which must not wait for the leader."""
        self._porting = threading.Lock()

    def stop(self) -> None:
        super().stop()
        locked(self._porting, self._porters.close)

    def start(self, home: Home) -> None:
        super().start(home)
        self._lead = [_LeadSlot(slot.name) for slot in self.slots]
        for lead, slot in zip(self._lead, self.slots):
            vars(lead).update(vars(slot))
            slot.lead = self._lead[0]

    def launchers(self, batch: Batch) -> list[Callable[[], object]]:
        return [partial(self.threads[0].inbox.put, batch)] if batch.is_whole else super().launchers(batch)

    def execute(self, slot: LocalSlot, batch: Batch) -> Callable[[], None]:
        if not batch.is_whole:
            return super().execute(slot, batch)
        (run,) = self._runs(batch, BaseException)
        current.slot = self._lead[0]
        try:
            return run.run(self.home.report)
        finally:
            current.slot = slot

    def _runs(self, batch: Batch, catch: type[BaseException]) -> list[Run]:
        steps, binding = batch.steps(), batch.bind()
        if batch.is_whole:
            return [Run(self._lead[0], steps, binding, catch, len(self.slots))]
        return [Run(slot, steps, binding, catch) for slot in self._lead]

    def run_here(self, batch: Batch) -> None:
        step, instruction, _ = batch.work[0]
        if (at_once := getattr(instruction.function, "at_once", None)) is None:
            for run in self._runs(batch, Exception):
                locked(self.threads[0].execution_mutex, run.run, _unheard)
        elif (error := caught(Exception, at_once, step)) is not None:
            step.fail(0, error)

    def lend_lead(self, batch: Batch) -> Callable[[], None]:
        steps, function = batch.steps(), batch.work[0][1].function
        if isinstance(function, Routine) and function.can_be_led and not batch.is_whole:
            runs: list[Callable[[], object]] = [partial(self._run_together, steps[0], function)]
        else:
            runs = [partial(run.run, _unheard) for run in self._runs(batch, BaseException)]
        for step in steps:
            step.is_led, step.reports_due = True, 1
        # Other threads may dispatch meanwhile, and a worker would then use its slot, and spend these steps' inputs.
        held = self.threads[:1] if batch.is_whole else self.threads
        for thread in held:
            thread.execution_mutex.acquire()
        return partial(self._run_led, steps, runs, held)

    def _run_together(self, step: Step, routine: Routine) -> None:
        """Run a routine for all the slots, whose inputs are finished."""

        def run() -> None:
            arrays = [[slot.fetch(cell, path) for cell, path in step.inputs] for slot in self.slots]
            for cell, _ in step.inputs:
                if not cell.is_needed_after(step.id):  # A write may then reuse its buffers.
                    cell.parts, cell.deferred = [None] * len(self.slots), None
            for slot in self.slots:
                slot.step = step
            with blas_limit(self._blas_threads) if len(self.slots) > 1 else contextlib.nullcontext():
                results = routine.together(self._lead[0], step, arrays)
            for cell, parts in zip(step.outputs, zip(*results)):
                cell.parts[:] = parts

        if step.is_doomed():
            step.abort()
        elif (error := caught(Exception, step.own_context().run, run)) is not None:
            step.fail(0, error)

    def _run_led(
        self, steps: list[Step], runs: list[Callable[[], object]], held: Sequence[DeviceThread[Batch]]
    ) -> None:
        began, outer = time.perf_counter(), current.slot
        try:
            current.slot = self._lead[0]  # A callback or finaliser that waits for the device would wait for itself.
            while runs:
                runs.pop(0)()
        except BaseException as error:  # From a signal's handler.
            for step in steps:
                step.fail(0, CancelledError(f"{step.name} was interrupted by {error!r}"))
            raise
        finally:
            current.slot = outer
            for thread in held:
                thread.execution_mutex.release()
            self.home.report(0, steps, began)

    def compute(
        self, lines: Sequence[Line], stages: Schedule, registers: list[Component], heeded: set[str], is_write: bool
    ) -> int | None:
        last, fused = stages[-1], 0
        if is_write and not (isinstance(last, Kernel) and last.write and not last.write.needs_original):
            return None
        for stage in (left := iter(stages)):
            if isinstance(stage, Section):
                if take_shortcut(self.engine, stage, registers, heeded.intersection, together=True):
                    fused += len(stage.lines) > 1 and len(stage.lines)
                    for _ in range(stage.spared):
                        next(left)
                continue
            if isinstance(stage, int):
                if not self._compute_line(lines[stage], registers).isdisjoint(heeded):
                    return None
                continue
            outcome = self.engine.launch(stage, registers, heeded.intersection, True, is_write and stage is last)
            if not outcome:
                return None
            if outcome is not True:
                outcome()
            fused += len(stage.lines) > 1 and len(stage.lines)
        return fused

    def _compute_line(self, line: Line, registers: list[Component]) -> set[str]:
        """Gives the flags that it raised."""
        function, kwargs = line.instruction.function, line.instruction.kwargs
        args = fill(line.instruction.args, [registers[register] for register, _ in line.operands], 0)
        with collecting(flags := set[str]()):
            is_large = any([np.size(arg) >= DIVIDED for arg in args])
            result = _divided(self.engine.team, function, args, kwargs) if is_large else NotImplemented
            registers[line.results[0]] = function(*args, **kwargs) if result is NotImplemented else result
        return flags

    def snapshot(self, array: Array, copy: bool) -> Array:
        if not copy:
            return array
        if array.nbytes < _PORTED_BYTES or self._porting.locked():
            return array.copy("K")
        return locked(self._porting, copied, self._porters, array)

    def placed(self, array: Array) -> Component:
        return array

    def is_pooled(self, buffer: Array) -> bool:
        return self.engine.is_pooled(buffer)

    def trusted(self, spec: Spec) -> Spec:
        return spec
