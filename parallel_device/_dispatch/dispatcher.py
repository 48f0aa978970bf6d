"""Publishing steps to every device in one order, and retiring them.

Any thread may dispatch. The dispatch lock guards everything here, and nobody sleeps while holding it.
Workers take it to report. Ctrl-C can land between any two lines on the host, so each change that must
not be seen half made is one `atomically` call.
"""

import contextvars
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from .._ops.functions import check_outlines
from .._runtime.batch import Batch, Work
from .._runtime.failure import Failure, Ledger, resolve
from .._runtime.slot import current, label
from .._runtime.step import Cell, Site, Step
from .._runtime.waiting import Waiters, atomically, wait_for, wake
from .._status import CancelledError, DeviceClosedError, status_of
from . import recording
from .admission import Admission
from .backend import Backend
from .monitor import Monitor
from .value import Lineage, Request, Value

T = TypeVar("T")

Changes = list[Callable[[], object]]

WINDOW = 128
"""The most steps that are held back for fusion."""

_LONG = 2**19
_HEAD_START_SECONDS = 1e-4

_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(np.__file__) + os.sep)


def call_site() -> Site:
    """The innermost line that is the user's."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _is_long(op: Request) -> bool:
    """Whether it is sure to take far longer than a head start."""
    return any(value.spec is not None and value.spec.total >= _LONG for value in op.inputs) and not op.small


class Dispatcher:
    def __init__(self, backend: Backend, admission: Admission, *, is_async: bool) -> None:
        self.backend = backend
        self.count = len(backend.slots)
        self.admission = admission
        self.is_async = is_async
        self.lock: Any = threading.RLock()  # A finaliser may run, and read, inside a dispatch.
        self.in_flight: deque[Step] = deque()
        self.last_id = 0
        self.progress = [0] * self.count
        """The id of the last step that each device reported."""
        self.ledger = Ledger()
        self.monitor = Monitor(self.count)
        self.changed: Waiters = set()
        """Woken when a step retires, and when the device closes."""
        self.closed: str | None = None
        """Why no more ops are accepted."""
        self.is_forked = False
        self.keeper: SimpleQueue[bool] = SimpleQueue()
        """Tells the housekeeping thread that steps are being held back (True), or to shut down (False)."""
        self.queues: Any = None
        self.allows_quick = backend.runs_inline
        """Under the lock, a caller may compute on finished cells with no step. Not while a function is unfinished,
        a profile is open, or the device is closed."""
        self._window: list[Work] = []

    def locked(self, function: Callable[..., T], *args: object) -> T:
        """Call `function` while no step is being published or retired."""
        # On one line, so that no trace function can raise between the body and the release.
        with self.lock: return function(*args)  # noqa: E701 # fmt: skip

    def check_open(self) -> None:
        if self.closed is not None:
            raise DeviceClosedError(self.closed)

    def check_caller(self) -> None:
        """Refuse a caller that the workers would be waiting for."""
        slot = current.slot
        if slot is not None and slot.home is self:
            raise RuntimeError(
                "A device cannot be used from one of its own workers, which would then wait for itself. Pass "
                "tensors to the function as arguments, and it gets this device's components as plain arrays. "
                "Inside a function or a callback, make arrays with numpy, and not with dev.numpy."
            )

    def dispatch(self, op: Request) -> list[Value]:
        """Give an op to every device. Waits only at the in-flight limits, or if the device is not async."""
        site = call_site()
        outputs = self.try_dispatch(op, site)
        if outputs is None:
            outputs = self.block(partial(self.try_dispatch, op, site), self.changed)
            assert outputs is not None
        if len(self.in_flight) == 1 and not self._window and _is_long(op):
            # A caller that goes on dispatching would keep the GIL, and the workers from starting, for milliseconds.
            time.sleep(_HEAD_START_SECONDS)
        if not self.is_async and op.is_awaited:
            if (step := outputs[0].cell.step) is not None:
                self.block(lambda: step.done, step.waiters)
            self.raise_failure(outputs[0].cell)
        if op.is_awaited:
            for recorder in op.recorders:
                recorder._record(op, outputs)
        return outputs

    def try_dispatch(self, op: Request, site: Site) -> list[Value] | None:
        """The op's outputs, or `None` if it has to wait its turn."""
        self.check_can_wait()
        if recording.open_recorders:
            op.recorders = recording.interested(op.inputs)
        return self.locked(self._publish, op, site)

    def _publish(self, op: Request, site: Site) -> list[Value] | None:
        if self.closed is not None:
            raise DeviceClosedError(self.closed)
        if self.admission.is_full(len(self.in_flight), self.last_id):
            self._flush()
            return None
        step = op.step = Step(self.last_id + 1, op.name, site, contextvars.copy_context())
        inputs, replicated, is_sound = op.inputs, True, True
        for position, holder in op.targets:
            if inputs[position].cell is not holder.value.cell:
                inputs[position] = inputs[position].rebased(holder.value)
        for position, value in enumerate(inputs):
            if value.cell.moved_to is not None:
                value = inputs[position] = value.current()
            replicated &= value.replicated
            is_sound &= value.cell.failure is None
            step.inputs.append((value.cell, value.path))
            if op.recorders:
                value.cell.holds += 1

        changes: Changes = [partial(setattr, self, "last_id", step.id)]
        if op.targets:
            outputs = self._prepare_write(op, replicated, changes)
        else:
            outputs = []
            for position, spec in enumerate(op.specs):
                is_replicated = op.replicated[position] if op.replicated else replicated
                outputs.append(Value(Cell([None] * self.count), spec, is_replicated))
            if op.specs[0] is None:
                step.outlines = {}
        for value in outputs:
            step.outputs.append(value.cell)
        step.on_retire = op.on_retire
        if op.recorders:
            for cell in step.outputs:
                cell.holds += 1
        work = step, op.instruction, op.scalars
        if op.small and is_sound and self.is_idle():
            self._run_here(work, changes)
        else:
            self._enqueue(work, changes, (op.small or op.fusible) and op.instruction.is_data)
        return outputs

    def catch_up(self) -> bool:
        """Finish the unfinished steps, if they are built in and short. Returns whether there are none left."""
        return not self.in_flight

    def is_idle(self) -> bool:
        """Whether the holder of the lock may compute on the components itself."""
        return self.backend.runs_inline and not (self.in_flight or self.closed or self.monitor.traces)

    def _prepare_write(self, op: Request, replicated: bool, changes: Changes) -> list[Value]:
        """The values that a write makes. Adds the rebinding to `changes`."""
        holders = list(dict.fromkeys(holder for _, holder in op.targets))
        outputs = []
        for holder in holders:
            old = holder.value
            new = Value(Cell([None] * self.count), old.spec, replicated and op.replicated is None)
            new.lineage = old.lineage = old.lineage or Lineage()
            outputs.append(new)
            changes.append(partial(setattr, holder, "value", new))
            if not old.cell.holds:
                changes.append(partial(setattr, old.cell, "moved_to", holder))
        return outputs

    def _enqueue(self, work: Work, changes: Changes, can_fuse: bool) -> None:
        step, window = work[0], self._window
        for cell in step.outputs:
            cell.step = step
        for cell, _ in step.inputs:
            cell.last_use = step.id
            if cell.snapshot_bytes:
                self.admission.charge(cell)
        changes.append(partial(self.in_flight.append, step))
        if not (can_fuse and self.is_async and self.backend.options.fusion != "off"):
            atomically(*changes, *self._sends(), *self.backend.launchers(Batch([work])))
        elif 0 < len(window) < WINDOW:
            atomically(*changes, partial(window.append, work))
        else:
            atomically(*changes, *self._sends(), partial(window.append, work), partial(self.keeper.put, True))

    def _sends(self) -> Changes:
        return [*self.backend.launchers(Batch(self._window.copy())), self._window.clear] if self._window else []

    def _flush(self) -> None:
        atomically(*self._sends())

    def flush(self) -> None:
        """Send the steps that are held back. Inside a dispatch, that is left to the housekeeping thread."""
        if self._window and not self.lock._is_owned():
            self.locked(self._flush)

    def flush_if_silent(self, seen: int) -> int | None:
        """Flush if nothing was dispatched since step `seen`. Returns the last step's id while some are held back."""
        if self.last_id == seen:
            self.flush()
        return self.last_id if self._window else None

    def _run_here(self, work: Work, changes: Changes) -> None:
        """Run a small step on the caller's thread: waking a worker and hearing back costs far more."""
        step, instruction, _ = work
        if instruction.targets:  # Should Ctrl-C stop the write half way, this is what stays.
            error = CancelledError(f"{step.name} was interrupted while it was writing")
            interrupted = Failure(status_of(error, op=step.name, step_id=step.id), error, reported=True)
            for cell in step.outputs:
                cell.failure = interrupted
        atomically(*changes)
        self.backend.run_here(Batch([work]))
        failure = self._conclude(step) if step.aborted else None
        for cell in step.outputs:
            cell.failure = failure
        for hook in step.on_retire:
            hook(failure)
        step.forget_arguments()

    def report(self, index: int, steps: list[Step], began: float) -> None:
        """Called by a worker for steps that it has finished. Retires those that every device has."""
        ended = time.perf_counter()
        with self.lock:
            self.monitor.add_span(index, steps, began, ended)
            self.progress[index] = steps[-1].id
            in_flight, through = self.in_flight, min(self.progress)
            if in_flight and in_flight[0].id <= through:
                while in_flight and in_flight[0].id <= through:
                    self._retire(in_flight[0])
                wake(self.changed)

    def _conclude(self, step: Step) -> Failure | None:
        """Collect the status of every device, and enter the preferred error in the ledger."""
        outlines = step.outlines
        if outlines and not step.aborted:
            try:
                first = next(iter(outlines.values()))
                if any(each != first for each in outlines.values()):
                    names = [label(self.backend.slots, index) for index in sorted(outlines)]
                    check_outlines(step.name, [outlines[index] for index in sorted(outlines)], names)
            except Exception as error:  # Comparing trees can run a user's code.
                step.fail(-1, error.with_traceback(None))
        failure = resolve(step, self.backend.slots)
        if failure is not None:
            self.monitor.ops_failed += 1
            if failure.status.step_id == step.id:
                self.ledger.add(failure)
            step.errors = {}
        return failure

    def _retire(self, step: Step) -> None:
        failure = self._conclude(step) if step.outlines or step.is_doomed() else None
        self.monitor.ops_fused += step.fused
        for cell in step.outputs:
            cell.failure = failure
            cell.step = None
        self.admission.release(step, len(self.in_flight) == 1)
        for hook in step.on_retire:
            hook(failure)
        step.forget_arguments()
        self.in_flight.popleft()
        step.done = True
        wake(step.waiters)

    def cancel(self, steps: Sequence[Step] | None = None) -> None:
        """Cancel steps on the user's behalf, by default all that are unfinished."""

        def cancel() -> None:
            for step in list(self.in_flight) if steps is None else steps:
                if not step.done:
                    step.cancelled_by_user = True
                    step.abort()
            self.ledger.reports += 1

        self.locked(cancel)
        self.flush()

    def abort_doomed(self) -> None:
        """Mark every unfinished step that depends on a failure, without waiting for the workers to get to it."""

        def abort() -> None:
            for step in self.in_flight:
                if step.is_doomed():
                    step.abort()

        self.locked(abort)

    def raise_failure(self, cell: Cell) -> None:
        """Report and raise a finished cell's error, if it has one."""
        if (failure := cell.failure) is not None:
            self.locked(self.ledger.report, failure)
            failure.throw()

    def check_can_wait(self) -> None:
        """Refuse a caller that cannot wait, and so cannot dispatch either."""
        if current.slot is not None:
            self.check_caller()
        if self.is_forked:
            self.check_open()
        if self.lock._is_owned():
            raise RuntimeError(
                "A finaliser, signal handler or callback that runs inside a dispatch cannot dispatch to the same "
                "device or wait for it. Set a flag there, and use the device afterwards."
            )

    def block(self, attempt: Callable[[], T], source: Waiters, timeout: float | None = None) -> T:
        """`wait_for` on the host. Ctrl-C cancels every unfinished op."""
        self.check_can_wait()
        try:
            self.flush()
            return wait_for(attempt, (source,), timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise
