"""Running a batch of steps on one slot: fetching its inputs, delivering its results, and reporting its steps.

The caller holds the slot's execution mutex.
"""

import contextvars
import copy
import functools
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from .._compiler.kernel import PROGRAM_ENDS, Kernel, ReductionCluster, Stage, nodes_of
from .._compiler.launch.flags import reports_flags
from .._compiler.schedule import Stages, schedule_for
from .._ir.program import Node, Program
from .._ir.types import Component
from .._runtime.batch import Binding
from .._runtime.exceptions import caught
from .._runtime.imports import import_on_use
from .._runtime.step import Step, Storage, Unplaced
from .._runtime.waiting import wait_for
from .execute import Observer, execute
from .local_slot import LocalSlot, Report
from .rematerialization import Rematerializer, compute_together, rematerializer_for

if TYPE_CHECKING:
    from .._ops.user_functions import result_type_of
else:
    import_on_use(globals(), ".._ops.user_functions", "result_type_of")

_REPLAYED = "it was run op by op, as after a floating-point error or a failure"

_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def _evaluate(slot: LocalSlot, program: Program, inputs: list[Component]) -> list[Component]:
    """Run nodes that have been run before, outside any batch. The run has a copy of the slot, and so needs no mutex."""
    registers, observer = program.registers(inputs), Observer(copy.copy(slot))
    _QUIET.copy().run(execute, program, schedule_for(program, inputs, slot.index), registers, observer, program.kept)
    return registers


class BatchRun(Observer):
    """One slot's run of a batch, which has a step for each node. A register is `None` if its step has failed."""

    def __init__(
        self, slot: LocalSlot, steps: list[Step], binding: Binding, catch: type[BaseException], shares: int = 0
    ) -> None:
        """Errors of the class `catch` are recorded on their steps. Results go to `shares` slots, or just its own."""
        self._shares = shares
        self.slot = slot
        self._steps = steps
        self._program = binding.program
        self._catch = catch
        self._finished: set[int] = set()
        self._reported = 0
        self._rematerializer: Rematerializer | None = None
        self._memory: list[object] = []
        """What must outlive the calls that the slot has made, if it runs ahead."""
        self._registers = self._take(binding)
        if slot.runs_ahead:
            self._memory += slot.memory_of(self._registers)

    def _take(self, binding: Binding) -> list[Component]:
        """Return registers with the inputs. Storages drop what no later step reads, so refcounts show what is dead."""
        slot, inputs = self.slot, list[Component]()
        storages = {~place: source[0] for place, source in enumerate(binding.sources) if type(source) is tuple}
        self._prepare(storages.values())
        for source in binding.sources:
            if type(source) is not tuple:
                inputs.append(source)
                continue
            try:
                is_missing = source[0].is_doomed() or source[0].entries()[slot.index] is None
                inputs.append(None if is_missing else slot.fetch(*source))
            except self._catch as error:  # It is the error of each step that reads this input.
                inputs.append(error)
        self._fuses = slot.fuses and not any([each is None or isinstance(each, BaseException) for each in inputs])
        last_step = self._steps[-1].id
        spent = {register: storage for register, storage in storages.items() if not storage.is_needed_after(last_step)}
        # Slots that are behind may still have to read their own.
        is_last = self._shares and spent and slot.home.is_oldest(self._steps[0])
        for storage in spent.values():
            if is_last:
                storage.parts, storage.deferred = [None] * self._shares, None
            else:
                storage.entries()[slot.index] = None
        registers = binding.program.registers(inputs)
        if binding.may_defer and self._fuses:
            alone = functools.partial(_evaluate, cast(LocalSlot, slot.slots[slot.index]))
            self._rematerializer = rematerializer_for(binding.program, self._steps, registers, spent, alone)
        return registers

    def _prepare(self, storages: Collection[Storage]) -> None:
        """Wait for the inputs that the leader is still making, compute deferred ones, and send ahead."""
        slot = self.slot
        for storage in storages if slot.index and not self._steps[0].runs_once else ():
            if (maker := storage.step) is not None and maker.runs_once:
                wait_for(lambda: not maker.reports_due, (maker.waiters,))
        if deferred := [storage for storage in storages if storage.deferred]:
            # An error comes again when its input is fetched, and is then that of the steps that read it.
            caught(self._catch, compute_together, deferred, slot.index, functools.partial(_evaluate, slot))
        if slot.runs_ahead:
            caught(self._catch, self._send_ahead, storages)

    def _send_ahead(self, storages: Collection[Storage]) -> None:
        """Place the host operands that only this run reads. `fetch` would wait for each, for other readers' sake."""
        slot, last_step = self.slot, self._steps[-1].id
        for storage in storages:
            if type(part := storage.entries()[slot.index]) is Unplaced and not storage.is_needed_after(last_step):
                self._memory.append(part.host)
                storage.parts[slot.index] = slot.send(part.host)

    def run(self, report: Report) -> Callable[[], None]:
        """Run every node, reporting steps in order as they finish. Returns the last report, not yet made."""
        program, slot, self._report, self._began = self._program, self.slot, report, time.perf_counter()
        if self._rematerializer is not None:
            program = program._replace(kept=program.kept - self._rematerializer.registers)
        self._stages: Stages = []
        self.guard(0, self._schedule, program)
        execute(program, self._stages or schedule_for(program, None), self._registers, self, frozenset())
        if slot.runs_ahead:
            return functools.partial(slot.report_later, report, self._steps, self._began, self._memory)
        return functools.partial(report, slot.index, self._steps[self._reported :], self._began)

    def _schedule(self, program: Program) -> None:
        if self._fuses and (len(program.nodes) > 1 or program.nodes[0].instruction.is_data):
            self._stages = schedule_for(program, self._registers[: ~program.inputs : -1], self.slot.index)

    def can_run(self, stage: Stage) -> bool:
        if not isinstance(stage, int):
            is_aborted = any([self._steps[node].aborted for node in stage.nodes])
            return not is_aborted and all([self._registers[register] is not None for register in stage.reads])
        node, step = self._program.nodes[stage], self._steps[stage]
        if not step.is_doomed() and all([self._registers[register] is not None for register, _ in node.operands]):
            return True
        if not any(storage.is_doomed() for storage, _ in step.inputs):
            self.write_failed(stage, [self._registers[base] for base in node.bases])
        step.abort()  # A peer that saw good inputs may be waiting for this device in a collective.
        return False

    def guard(self, node: int, work: Callable[..., None], *args: object) -> None:
        step = self.slot.step = self._steps[node]
        if (error := caught(self._catch, step.own_context().run, work, *args)) is not None:
            step.fail(self.slot.index, error)

    def size_of(self, node: int, operands: Sequence[Component]) -> int:
        return self._steps[node].size

    def reports_flags(self, stage: Kernel | ReductionCluster, flags: set[str]) -> bool:
        return any(self._steps[node].context.copy().run(reports_flags, flags) for node in stage.nodes)

    def kernel_failed(self, kernel: Kernel) -> None:
        self._explain(kernel.nodes[0], _REPLAYED)

    def write_failed(self, node: int, arrays: Sequence[Component]) -> None:
        if (salvage := self._steps[node].salvage) is not None:
            salvage[self.slot.index] = arrays

    def finished(self, stage: Stage, is_last: bool) -> None:
        """Deliver a stage's results, and report finished steps. A slot that runs ahead reports once, at the end."""
        for node in nodes_of(stage):
            self._deliver(self._program.nodes[node], self._steps[node])
        if not isinstance(stage, int):
            self._explain(stage.nodes[-1], stage.reason)
            for node in stage.nodes if len(stage.nodes) > 1 else ():
                self._steps[node].fused = True
        if is_last or self.slot.runs_ahead:
            return
        self._finished.update(nodes_of(stage))
        first = self._reported
        while self._reported in self._finished:
            self._reported += 1
        if self._reported > first:
            self._report(self.slot.index, self._steps[first : self._reported], self._began)
            self._began = time.perf_counter()

    def _explain(self, node: int, reason: str) -> None:
        """Tell profiles why a kernel ended."""
        if reason == PROGRAM_ENDS and self._steps[-1].sent_because:
            reason = f"{reason}, because {self._steps[-1].sent_because}"
        vars(self._steps[node]).setdefault("endings", {})[self.slot.index] = reason

    def _deliver(self, node: Node, step: Step) -> None:
        """Put a node's kept results in their storages."""
        index, rematerializer = self.slot.index, self._rematerializer
        if step.result_types is not None and self._registers[node.results[0]] is not None:
            step.result_types[index] = result_type_of([self._registers[register] for register in node.results])
        for register, storage in zip(node.results, step.outputs):
            if register not in self._program.kept:
                continue
            part = self._registers[register]
            if part is None and rematerializer and register in rematerializer.registers and not step.aborted:
                part, storage.deferred = rematerializer.defer(register), storage.parts
            if self._shares:
                storage.parts[:] = [part] * self._shares
            else:
                storage.parts[index] = part
