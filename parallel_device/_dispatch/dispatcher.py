"""Publishing steps to every device in one order, and retiring them.

Any thread may dispatch. The dispatch lock guards everything here, and nobody sleeps while holding it.
Workers take it to report. Ctrl-C can land between any two lines on the host, so each change that must
not be seen half made is one `atomically` call.
"""

import itertools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from .._ops.call import Call
from .._ops.functions import Invoke, check_outlines
from .._program.program import follow
from .._program.spec import Spec
from .._runtime.device import Device
from .._runtime.exceptions import detach
from .._runtime.failure import Failure, Ledger, resolve
from .._runtime.step import Cell, Site, Step, current, label
from .._runtime.thread import DeviceThread, Worker
from .._runtime.waiting import Waiters, atomically, locked, wait_for, wake
from .._status import CancelledError, DeviceClosedError, status_of
from . import recording
from .monitor import Monitor
from .value import Lineage, Request, Value

T = TypeVar("T")

WINDOW = 128
"""The most steps that are held back for fusion."""

_LONG = 2**19
_HEAD_START_SECONDS = 1e-4

_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(np.__file__) + os.sep)
_serials = itertools.count()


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
    def __init__(
        self, devices: Sequence[Device], *, is_async: bool, fuses: bool, op_limit: float, byte_limit: float
    ) -> None:
        self.devices = devices
        self.count = len(devices)
        self.serial = next(_serials)
        self.holds_numpy = all(device._holds_numpy for device in devices)
        self.is_local = self.holds_numpy and not any(device._is_remote for device in devices)
        """Components are NumPy arrays in this process."""
        self.workers: Sequence[Worker] = ()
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
        self.is_async = is_async
        self._fuses = fuses
        self._op_limit = op_limit
        self._byte_limit = byte_limit
        self._window: list[Step] = []
        self._snapshots: set[Cell] = set()
        self._snapshot_bytes = 0
        self._charged = 0
        """The bytes that only unfinished ops held at the last count, and those of every snapshot since."""
        self._recount_at = 0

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
        return locked(self.lock, self._publish, op, site)

    def _is_full(self) -> bool:
        if len(self.in_flight) >= self._op_limit:
            return True
        if self._snapshot_bytes < self._byte_limit or not self.in_flight:
            return False
        # Data that the user still holds as a tensor would not be freed by waiting. Finding it takes a pass over
        # every snapshot, so while there are many and the limit is far, a recent count will do.
        if self._charged >= self._byte_limit or self.last_id >= self._recount_at:
            self._charged = sum(
                cell.snapshot_bytes for cell in self._snapshots if not cell.is_needed_after(self.last_id)
            )
            self._recount_at = self.last_id + len(self._snapshots) // 16
        return self._charged >= self._byte_limit

    def _publish(self, op: Request, site: Site) -> list[Value] | None:
        if self.closed is not None:
            raise DeviceClosedError(self.closed)
        if (len(self.in_flight) >= self._op_limit or self._snapshot_bytes >= self._byte_limit) and self._is_full():
            self._flush()
            return None
        inputs, sources, replicated, is_sound = op.inputs, [], True, True
        for position, holder in op.targets:
            if inputs[position].cell is not holder.value.cell:
                inputs[position] = inputs[position].rebased(holder.value)
        for position, value in enumerate(inputs):
            if value.cell.moved_to is not None:
                value = inputs[position] = value.current()
            replicated &= value.replicated
            is_sound &= value.cell.failure is None
            sources.append((value.cell, value.path))
            if op.recorders:
                value.cell.holds += 1

        step = op.step = Step(op.name, op.kernel, sources, [], site)
        step.id = self.last_id + 1
        step.small = op.small and type(op.kernel) is Call
        step.is_function = type(op.kernel) is Invoke
        changes = [partial(setattr, self, "last_id", step.id)]
        if op.targets:
            outputs = self._prepare_write(op, step, replicated, changes)
        else:
            outputs = []
            for position, spec in enumerate(op.specs):
                is_replicated = op.replicated[position] if op.replicated else replicated
                outputs.append(Value(Cell([None] * self.count), spec, is_replicated))
            step.specs = op.specs
            if op.specs[0] is None:
                step.outlines = {}
        for value in outputs:
            step.outputs.append(value.cell)
        step.on_retire = op.on_retire
        if op.recorders:
            for cell in step.outputs:
                cell.holds += 1
        if op.small and is_sound and self.is_local and not self.in_flight and not self.monitor.traces:
            self._run_here(step, changes)
        else:
            # A small step opens no window, and does not end one.
            self._enqueue(step, changes, self._fuses and bool(self._window if step.small else op.fusible))
        return outputs

    def _prepare_write(self, op: Request, step: Step, replicated: bool, changes: list[Any]) -> list[Value]:
        """The values that a write makes. Adds the rebinding to `changes`."""
        holders = list(dict.fromkeys(holder for _, holder in op.targets))
        step.claims = [holder.value.cell for holder in holders]
        step.targets = [position for position, _ in op.targets]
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

    def _enqueue(self, step: Step, changes: list[Any], hold_back: bool) -> None:
        step.remaining = self.count
        for cell in step.outputs:
            cell.step = step
        for cell, _ in step.inputs:
            cell.last_use = step.id
            if cell.snapshot_bytes and cell not in self._snapshots:
                self._charged += cell.snapshot_bytes
                total = self._snapshot_bytes + cell.snapshot_bytes
                atomically(partial(self._snapshots.add, cell), partial(setattr, self, "_snapshot_bytes", total))
        changes.append(partial(self.in_flight.append, step))
        if hold_back and self.is_async and len(self._window) < WINDOW:
            if not self._window:
                changes.append(partial(self.keeper.put, True))
            atomically(*changes, partial(self._window.append, step))
        else:
            atomically(*changes, *self._sends([*self._window, step]))

    def _sends(self, batch: list[Step]) -> list[Any]:
        return [*[partial(worker.inbox.put, batch) for worker in self.workers], self._window.clear]

    def _flush(self) -> None:
        if self._window:
            atomically(*self._sends(self._window.copy()))

    def flush(self) -> None:
        """Send the steps that are held back. Inside a dispatch, that is left to the housekeeping thread."""
        if self._window and not self.lock._is_owned():
            locked(self.lock, self._flush)

    def flush_if_silent(self, seen: int) -> int | None:
        """Flush if nothing was dispatched since step `seen`. Returns the last step's id while some are held back."""
        if self.last_id == seen:
            self.flush()
        return self.last_id if self._window else None

    def _run_here(self, step: Step, changes: list[Any]) -> None:
        """Run a small step on the caller's thread: waking a worker and hearing back costs far more."""
        if step.claims:  # Should Ctrl-C stop the write half way, this is what stays.
            error = CancelledError(f"{step.name} was interrupted while it was writing")
            interrupted = Failure(status_of(error, op=step.name, step_id=step.id), error, reported=True)
            for cell in step.outputs:
                cell.failure = interrupted
        atomically(*changes)
        failure = self._conclude(step) if next(self._compute_here(step), False) else None
        for cell in step.outputs:
            cell.failure = failure
        for hook in step.on_retire:
            hook(failure)
        step.forget_arguments()

    def _compute_here(self, step: Step) -> Iterator[bool]:
        """Yields True if the step failed.

        A traceback leads to every caller's frame, and the ledger would then keep the user's variables alive,
        the device among them. A suspended generator has no caller, so the chain ends here.
        """
        at_once = getattr(step.kernel, "at_once", None)
        index = 0
        try:
            if at_once is not None:
                columns = [[follow(part, path, i) for i, part in enumerate(cell.parts)] for cell, path in step.inputs]
                for cell, parts in zip(step.outputs, at_once(columns)):
                    cell.parts = parts
            else:
                for index, worker in enumerate(self.workers):  # noqa: B007
                    assert isinstance(worker, DeviceThread)
                    worker.run_here(step)
            return
        except Exception as error:
            step.fail(index, error)
        detach(step.errors[index], sys.exception())
        yield True

    def apply_now(self, function: Callable[..., Any], operands: Sequence[Any], spec: Spec) -> Value | None:
        """A small elementwise call on idle devices, with no step at all. `None` if it needs the full path.

        The caller holds the dispatch lock. The call touches nothing that belongs to a slot, and has no effects.
        """
        if self.in_flight or self.closed or self.monitor.traces or recording.open_recorders:
            return None
        columns: list[Any] = []
        replicated = True
        for operand in operands:
            if type(operand) is Value:
                cell, path = operand.cell, operand.path
                if cell.failure or cell.moved_to:
                    return None
                replicated &= operand.replicated
                columns.append([follow(part, path, i) for i, part in enumerate(cell.parts)] if path else cell.parts)
            else:
                columns.append([operand] * self.count)
        try:
            results = map(function, *columns)
            parts = [next(results)] * self.count if replicated else [*results]
        except Exception:  # The full path will meet it again, and treat it as any other error.
            return None
        self.last_id += 1
        return Value(Cell(parts), spec, replicated)

    def report(self, index: int, steps: list[Step], began: float) -> None:
        """Called by a worker for steps that it has finished. Retires those that every device has."""
        ended = time.perf_counter()
        with self.lock:
            self.monitor.add_span(index, steps, began, ended)
            self.progress[index] = steps[-1].id
            for step in steps:
                step.remaining -= 1
            in_flight = self.in_flight
            if in_flight and not in_flight[0].remaining:
                while in_flight and not in_flight[0].remaining:
                    self._retire(in_flight[0])
                wake(self.changed)

    def _conclude(self, step: Step) -> Failure | None:
        """Collect the status of every device, and enter the preferred error in the ledger."""
        outlines = step.outlines
        if outlines and not step.aborted:
            try:
                first = next(iter(outlines.values()))
                if any(each != first for each in outlines.values()):
                    names = [label(self.devices, index) for index in sorted(outlines)]
                    check_outlines(step.name, [outlines[index] for index in sorted(outlines)], names)
            except Exception as error:  # Comparing trees can run a user's code.
                step.fail(-1, error.with_traceback(None))
        failure = resolve(step, self.devices)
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
        if self._snapshots:
            for cell, _ in step.inputs:
                if cell.last_use <= step.id and cell in self._snapshots:
                    self._snapshots.remove(cell)
                    self._snapshot_bytes -= cell.snapshot_bytes
        for hook in step.on_retire:
            hook(failure)
        step.forget_arguments()
        self.in_flight.popleft()
        if self._snapshots and not self.in_flight:  # Those of a dispatch that Ctrl-C cut short.
            self._snapshots.clear()
            self._snapshot_bytes = 0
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

        locked(self.lock, cancel)
        self.flush()

    def abort_doomed(self) -> None:
        """Mark every unfinished step that depends on a failure, without waiting for the workers to get to it."""

        def abort() -> None:
            for step in self.in_flight:
                if step.is_doomed():
                    step.abort()

        locked(self.lock, abort)

    def raise_failure(self, cell: Cell) -> None:
        """Report and raise a finished cell's error, if it has one."""
        if (failure := cell.failure) is not None:
            locked(self.lock, self.ledger.report, failure)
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
