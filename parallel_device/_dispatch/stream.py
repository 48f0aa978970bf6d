"""The unfinished steps of one ParallelDevice, which retire in order as the workers report them.

The dispatch lock guards everything here. Workers take it to report, and nobody sleeps while holding it.
"""

import time
from collections import deque

from .._native.core import DispatcherBase, DispatchLock, LazyGraph
from .._runtime.failure import ErrorLog
from .._runtime.slot import current
from .._runtime.step import Step, Storage
from .._runtime.waiting import Waiters, wake
from .._status import DeviceClosedError
from . import publish
from .back_pressure import BackPressure
from .backend import Backend
from .cost_model import CostModel
from .monitor import Monitor


class StepStream(DispatcherBase):
    """The steps in flight, and their errors. `Dispatcher` derives from it, and adds the steps."""

    def __init__(self, backend: Backend, back_pressure: BackPressure) -> None:
        self.backend = backend
        self.count = len(backend.slots)
        self.back_pressure = back_pressure
        self.lock = DispatchLock()  # A finaliser may run, and read, inside a dispatch.
        self.graph = LazyGraph()
        self.in_flight: deque[Step] = deque()
        self.functions: set[Step] = set()
        """The unfinished steps that run a user's code."""
        self.last_id = 0
        self.progress = [0] * self.count
        """The id of the last step that each device reported."""
        self.error_log = ErrorLog()
        self.monitor = Monitor(self.count)
        self.changed: Waiters = set()
        """Woken when a step retires, and when the device closes."""
        self.closed: str | None = None
        """Why no more ops are accepted."""
        self.allows_eager = backend.runs_inline
        """Whether a caller that holds the lock may compute on finished storages with no step. False while a function
        is unfinished, a profile is open, or the device is closed."""
        self._cost_model = CostModel()

    def check_open(self) -> None:
        if self.closed is not None:
            raise DeviceClosedError(self.closed)

    def check_caller(self) -> None:
        """Raise if the caller is one of this device's workers, which would wait for itself."""
        slot = current.slot
        if slot is not None and slot.home is self:
            raise RuntimeError(
                "A device cannot be used from one of its own workers, which would then wait for itself. Pass "
                "tensors to the function as arguments, and it gets this device's components as plain arrays. "
                "Inside a function or a callback, make arrays with numpy, and not with dev.numpy."
            )

    def check_can_wait(self) -> None:
        """Raise if the caller cannot wait, and so cannot dispatch: a worker, a forked child or a reentrant call."""
        if current.slot is not None:
            self.check_caller()
        if self.is_forked:
            self.check_open()
        if self.lock.is_owned():
            raise RuntimeError(
                "A finaliser, signal handler or callback that runs inside a dispatch cannot dispatch to the same "
                "device or wait for it. Set a flag there, and use the device afterwards."
            )

    def review_eager(self) -> None:
        """Recompute `allows_eager` after a change to what it depends on. Called under the lock."""
        self.flush_graph()
        self.allows_eager = self.backend.runs_inline and not (self.functions or self.closed or self.monitor.profiles)

    def is_oldest(self, step: Step) -> bool:
        return self.locked(lambda: step.done or not self.in_flight or self.in_flight[0] is step)

    def report(self, index: int, steps: list[Step], began: float) -> None:
        """Note that a worker has finished `steps`, and retire those that every device has finished."""
        ended = time.perf_counter()
        with self.lock:
            self.monitor.add_span(index, steps, began, ended)
            if index == 0:
                self._cost_model.learn(steps, ended - began)
            self.progress[index] = steps[-1].id
            for step in steps:
                step.reports_due -= 1
                if step.waiters and step.runs_once:  # Another slot may be waiting for its result.
                    wake(step.waiters)
            in_flight = self.in_flight
            if in_flight and not in_flight[0].reports_due:
                while in_flight and not in_flight[0].reports_due:
                    self._retire(in_flight[0])
                wake(self.changed)

    def _retire(self, step: Step) -> None:
        """Mark the oldest step's outputs as finished or failed, free its inputs, and wake its waiters."""
        may_fail = step.result_types or step.is_doomed()
        failure = publish.conclude(step, self.backend.slots, self.monitor, self.error_log) if may_fail else None
        self.monitor.ops_fused += step.fused
        if step.host_calls:
            self.monitor.ops_on_host += max(step.host_calls.values())
        for storage in step.outputs:
            if storage.deferred:
                del storage.parts
            storage.failure, storage.step = failure, None
        if self.back_pressure.snapshot_bytes:
            self.back_pressure.release(step, len(self.in_flight) == 1)
        for hook in step.on_retire:
            hook(failure)
        step.forget_arguments()
        self.in_flight.popleft()
        self._cost_model.backlog = self._cost_model.backlog - step.seconds if self.in_flight else 0.0
        if step in self.functions:
            self.functions.remove(step)
            self.review_eager()
        step.done = True
        if step.waiters:
            wake(step.waiters)

    def abort_doomed(self) -> None:
        """Mark every unfinished step that depends on a failure, without waiting for the workers to get to it."""

        def abort() -> None:
            for step in self.in_flight:
                if step.is_doomed():
                    step.abort()

        self.locked(abort)

    def raise_failure(self, storage: Storage) -> None:
        """Report and raise a finished storage's error, if it has one."""
        if (failure := storage.failure) is not None:
            self.locked(self.error_log.report, failure)
            failure.throw()
