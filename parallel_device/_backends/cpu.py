"""CPU devices, whose components are NumPy arrays.

A batch of ops on replicated arrays is run once, by the leader: whichever thread holds the first slot's execution
mutex. The leader owns the thread pool. Any other batch is run by each slot's worker, or by the leader for one slot
after another, while it holds every slot's mutex or the dispatch lock.
"""

import contextlib
import copy
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from .._dispatch.backend import Options, Owner
from .._executor.local_slot import LocalSlot
from .._ir.layout import read_only
from .._ir.metadata import TensorSpec
from .._ir.program import Instruction
from .._ir.types import Args, Array, Component, Function, Kwargs
from .._ops.callables import as_component
from .._ops.record import op_of
from .._runtime.batch import Batch
from .._runtime.cores import usable_cores
from .._runtime.device import Device
from .._runtime.exceptions import caught
from .._runtime.imports import import_on_use
from .._runtime.ownership import is_exclusive
from .._runtime.slot import Routine, Slot, current
from .._runtime.step import Step
from .._runtime.thread_pool import ThreadPool
from .._runtime.waiting import locked
from .._runtime.worker import Worker
from .._status import CancelledError
from .._thresholds import thresholds
from .local import LocalBackend

if TYPE_CHECKING:
    from .._compiler.kernel import Kernel, Outcome, ReductionCluster
    from .._compiler.launch.graph_code import find_code
    from .._executor.batch_run import BatchRun
    from .._executor.fused_reductions import run_fused_reductions
    from .._parallel import call_in_parallel
    from .._parallel.copies import copied
    from .._runtime.blas import blas_limit
else:
    import_on_use(globals(), ".._compiler.kernel", "ReductionCluster")
    import_on_use(globals(), ".._compiler.launch.graph_code", "find_code")
    import_on_use(globals(), ".._executor.batch_run", "BatchRun")
    import_on_use(globals(), ".._executor.fused_reductions", "run_fused_reductions")
    import_on_use(globals(), ".._parallel", "call_in_parallel")
    import_on_use(globals(), ".._parallel.copies", "copied")
    import_on_use(globals(), ".._runtime.blas", "blas_limit")

_PARALLEL_COPY_BYTES = 2**22


class CpuSlot(LocalSlot):
    """One CPU of this process."""

    fuses = is_numpy = True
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
        buffers = self.engine.buffers
        if self.leads and self.size >= thresholds.parallel:
            if (
                result := buffers.call(call_in_parallel, self.engine.pool, function, args, kwargs)
            ) is not NotImplemented:
                return result
        return buffers.call(function, *args, **kwargs)

    def launch(
        self, kernel: "Kernel | ReductionCluster", registers: list[Component], reports_flags: Callable[[set[str]], bool]
    ) -> "Outcome":
        if isinstance(kernel, ReductionCluster):
            return run_fused_reductions(self, kernel, registers, reports_flags)
        return self.engine.launch(kernel, registers, reports_flags, self.leads)

    def writable(self, registers: list[Component], base: int, is_spent: bool) -> Component:
        if is_spent and is_exclusive(registers, base):
            return registers[base]
        return self.engine.copy(np.asarray(registers[base]), self.leads)

    def is_detached(self, view: Component, base: Component) -> bool:
        return bool(view.size) and not np.may_share_memory(view, base)


def _ignore_report(index: int, steps: list[Step], began: float) -> None:
    """Drop a report of finished steps."""


class CpuBackend(LocalBackend):
    """The back end for slots that are all CPUs of this process."""

    runs_inline = True

    def __init__(self, slots: Sequence[Slot], options: Options) -> None:
        super().__init__(slots, options)
        self._copy_pool = ThreadPool(min(len(slots), usable_cores()), np.empty)
        """The threads that copy host data, which must not wait for the leader."""
        self._copying = threading.Lock()

    def stop(self) -> None:
        super().stop()
        locked(self._copying, self._copy_pool.close)

    def start(self, home: Owner) -> None:
        super().start(home)
        compiler = partial(find_code, self.engine) if self.engine.compiles else None
        home.graph.attach(self.engine.pool, self.engine.buffers, compiler)
        self._lead = list(map(copy.copy, self.slots))
        for lead, slot in zip(self._lead, self.slots):
            lead.leads, slot.lead = True, self._lead[0]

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

    def _runs(self, batch: Batch, catch: type[BaseException]) -> "list[BatchRun]":
        steps, binding = batch.steps(), batch.bind()
        if batch.is_whole:
            return [BatchRun(self._lead[0], steps, binding, catch, len(self.slots))]
        return [BatchRun(slot, steps, binding, catch) for slot in self._lead]

    def run_here(self, batch: Batch) -> None:
        step, instruction, _ = batch.work[0]
        if (at_once := getattr(instruction.function, "at_once", None)) is None:
            for run in self._runs(batch, Exception):
                locked(self.threads[0].execution_mutex, run.run, _ignore_report)
        elif (error := caught(Exception, at_once, step)) is not None:
            step.fail(0, error)

    def reserve_for_caller(self, batch: Batch) -> Callable[[], None]:
        steps, function = batch.steps(), batch.work[0][1].function
        if isinstance(function, Routine) and function.can_run_once and not batch.is_whole:
            runs: list[Callable[[], object]] = [partial(self._run_together, steps[0], function)]
        else:
            runs = [partial(run.run, _ignore_report) for run in self._runs(batch, BaseException)]
        for step in steps:
            step.runs_once, step.reports_due = True, 1
        # Other threads may dispatch meanwhile, and a worker would then use its slot, and spend these steps' inputs.
        held = self.threads[:1] if batch.is_whole else self.threads
        for thread in held:
            thread.execution_mutex.acquire()
        return partial(self._run_as_leader, steps, runs, held)

    def _run_together(self, step: Step, routine: Routine) -> None:
        """Run a routine for all the slots on this thread. The step's inputs must be finished."""

        def run() -> None:
            arrays = [[slot.fetch(storage, path) for storage, path in step.inputs] for slot in self.slots]
            for storage, _ in step.inputs:
                if not storage.is_needed_after(step.id):  # A write may then reuse its buffers.
                    storage.parts, storage.deferred = [None] * len(self.slots), None
            for slot in self.slots:
                slot.step = step
            with blas_limit(self._blas_threads) if len(self.slots) > 1 else contextlib.nullcontext():
                results = routine.together(self._lead[0], step, arrays)
            for storage, parts in zip(step.outputs, zip(*results)):
                storage.parts[:] = parts

        if step.is_doomed():
            step.abort()
        elif (error := caught(Exception, step.own_context().run, run)) is not None:
            step.fail(0, error)

    def _run_as_leader(
        self, steps: list[Step], runs: list[Callable[[], object]], held: Sequence[Worker[Batch]]
    ) -> None:
        """Call each of `runs`, then release the execution mutexes of the `held` workers and report the steps."""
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

    def try_with_pool(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        return self.engine.buffers.call(call_in_parallel, self.engine.pool, function, args, kwargs)

    def snapshot(self, array: Array, copy: bool) -> Array:
        if not copy:
            return array
        if array.nbytes < _PARALLEL_COPY_BYTES or self._copying.locked():
            return array.copy("K")
        return locked(self._copying, copied, self._copy_pool, array)

    def placed(self, array: Array) -> Component:
        return array

    def trusted(self, spec: TensorSpec) -> TensorSpec:
        return spec
