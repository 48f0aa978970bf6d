"""Publishing steps to every device in one order.

Any thread may dispatch. The dispatch lock guards everything here, and nobody sleeps while holding it.
Ctrl-C can land between any two lines on the host, so each change that must not be seen half made is one
`atomically` call.
"""

import contextlib
import contextvars
import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from .._ir.types import Args, Function, Kwargs
from .._runtime import fallback  # noqa: F401  # It sets a hook of the core.
from .._runtime.batch import Batch, Work
from .._runtime.call_sites import Site, locate
from .._runtime.imports import import_on_use
from .._runtime.slot import Routine, current
from .._runtime.step import Step, Storage
from .._runtime.waiting import Waiters, atomically, shielded, wait_for, wake
from .._status import DeviceClosedError
from .._thresholds import thresholds
from . import mapped_files, publish, synchronous_errors, tape_hook, trace_hook
from .back_pressure import BackPressure
from .backend import Backend
from .cost_model import AHEAD, AWAITED
from .stream import StepStream
from .value import Request, Value
from .window import MOST_STEPS, UNFUSIBLE, WAITED, Changes, Window

if TYPE_CHECKING:
    from .queues import Queues
else:
    import_on_use(globals(), ".queues", "Queues")

T = TypeVar("T")

_HEAD_START_SECONDS = 1e-4
_MOST_SMALL_STEPS = 16
"""A small op costs far more as a step than on the eager path. After this many in a row, waiting is likely to pay."""


class Dispatcher(StepStream):
    """Turns the ops of one ParallelDevice into steps, and gives those to its workers."""

    def __init__(self, backend: Backend, back_pressure: BackPressure, *, is_async: bool, is_prompt: bool) -> None:
        super().__init__(backend, back_pressure)
        self.is_async = is_async
        self._sync_errors = is_prompt
        self._fuses = is_async and backend.options.fusion != "off"
        self.can_be_lazy = self._fuses and back_pressure.op_limit >= MOST_STEPS
        self.mixing: Any = threading.RLock()
        """Held across the steps that keep a tensor and a mixed view of it in sync. Taken before `lock`."""
        self.writes = 0
        """Grows with each step that writes."""
        self.wants_flush = False
        """Whether a task is waiting for the housekeeping thread to flush the lazy graph."""
        self.housekeeping: SimpleQueue[bool] = SimpleQueue()
        """Tells the housekeeping thread that steps are being held back (True), or to shut down (False)."""
        self._queues: Queues | None = None
        self._is_prepared = False
        self._small_steps = 0
        self._window = Window(backend)

    @property
    def queues(self) -> "Queues":
        """The named queues, which are made on first use."""
        if self._queues is None:
            made = Queues(self)
            self.locked(lambda: setattr(self, "_queues", self._queues or made))
        return self._queues  # type: ignore[return-value]

    def close_queues(self) -> None:
        if self._queues is not None:
            self._queues.close_all()

    def try_with_pool(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        """An eager call that the thread pool divides, or `NotImplemented`, as if a step is using it. Needs the lock."""
        self.watch()
        return NotImplemented if self.in_flight else self.backend.try_with_pool(function, args, kwargs)

    def watch(self) -> None:
        """Under the lock: have the housekeeping thread start what is held back, after a moment of silence."""
        if not self.is_watched:
            atomically(partial(self.housekeeping.put, True), partial(setattr, self, "is_watched", True))

    def dispatch(self, op: Request) -> list[Value]:
        """Give an op to every device. Waits only at the in-flight limits, or if its error has to be raised here."""
        try:
            if trace_hook.open_traces and (trace := trace_hook.current()) is not None:
                return trace.add(self, op, locate()[0])
            (site, place), window = locate(), self._window
            must_wait = op.is_awaited and (
                not self.is_async or (self._sync_errors and synchronous_errors.must_wait(op))
            )
            can_wait = self._fuses and op.can_join_window()
            if not op.is_joined and any(map(mapped_files.is_read_by, op.inputs)):
                # An unfinished function may be waiting for the caller, who then must not wait behind it.
                op.copies_files = bool(self.functions) or not op.is_awaited
                must_wait, can_wait = must_wait or not op.copies_files, False
            if window.work and (reason := window.cut_before(op, place, can_wait, self._cost_model.backlog)):
                self.flush(thresholds.inline_seconds, reason)
            if self.back_pressure.note_inputs(op.inputs) and not self._may_run_ahead():
                window.keep_inputs(op)
                self.flush(thresholds.inline_seconds, "unfinished ops held too much dropped data")
                self.block(self._may_run_ahead, self.changed)
            if self._cost_model.backlog > AHEAD and not window.work and self.back_pressure.op_limit < math.inf:
                self.block(lambda: self._cost_model.backlog <= AHEAD or self.functions, self.changed)
            while (outputs := self.try_dispatch(op, site, can_wait)) is None:
                self.block(partial(self.locked, self._has_room), self.changed)
            window.note(place)
            if must_wait or (self._sync_errors and op.step.aborted):
                self._finish(op.step, outputs)
            elif not can_wait:
                self.flush(thresholds.inline_seconds, UNFUSIBLE)
            elif op.small and len(window.work) == len(self.in_flight) == 1 and self.allows_eager:
                self.flush(thresholds.inline_seconds, "a small write found the devices idle")
        except KeyboardInterrupt:
            self.interrupt()
            raise
        finally:
            for _, holder in (*op.targets, *op.rebinds):
                self.writes += 1
                if holder.is_ahead and sys.exc_info()[0] is not KeyboardInterrupt:
                    holder.update_aliases()
        if op.recorders and op.is_awaited:
            for recorder in op.recorders:
                recorder._record(op, outputs)
        return outputs

    def _may_run_ahead(self) -> bool:
        """Whether memory allows more ops. A function may be waiting for the caller, so none is ever waited for."""
        self.check_can_wait()
        return bool(self.functions) or not self.locked(self.back_pressure.holds_too_much, self.in_flight, self.last_id)

    def _has_room(self) -> bool:
        return self.closed is not None or not self.back_pressure.is_full(len(self.in_flight), self.last_id)

    def _finish(self, step: Step, outputs: list[Value]) -> None:
        """Wait for a step, and raise its error. As in NumPy, a tensor outlives a write whose error is raised here."""
        if outputs[0].storage.step is not None:
            self.block(lambda: step.done, step.waiters)
        try:
            self.raise_failure(outputs[0].storage)
        finally:
            salvage, step.salvage = step.salvage, None
            if salvage:
                synchronous_errors.restore_targets(outputs, salvage, step.runs_once)

    def try_dispatch(self, op: Request, site: Site, can_wait: bool = False) -> list[Value] | None:
        """Publish an op, and return its outputs, or `None` at a limit. With `can_wait`, it may be held for fusion."""
        if current.slot is not None or self.is_forked or self.lock.is_owned():
            self.check_can_wait()
        if not self._is_prepared:
            self.backend.prepare()
            self._is_prepared = True
        if tape_hook.open_recorders:
            trace_hook.refuse("A function cannot be awaited")
            op.recorders = tape_hook.interested(op.inputs)
        with self.lock: return self._publish(op, site, can_wait)  # noqa: E701 # fmt: skip

    def _publish(self, op: Request, site: Site, can_wait: bool) -> list[Value] | None:
        if self.closed is not None:
            raise DeviceClosedError(self.closed)
        self.flush_graph()
        self._small_steps = self._small_steps + 1 if op.small else 0
        if self.back_pressure.is_full(len(self.in_flight), self.last_id):
            atomically(*self._window.sends("an in-flight limit was reached"))
            return None
        warns_late = self._sync_errors and op.instruction.is_data and self.backend.runs_inline
        context = self.graph.context_for_step() if warns_late else contextvars.copy_context()
        return (can_wait and self._join_window(op, site, context)) or self._add_step(op, site, context, can_wait)

    def _join_window(self, op: Request, site: Site, context: contextvars.Context) -> list[Value] | None:
        """A fast `_add_step` for an op with one large result that joins the open window. `None` for any other op."""
        window = self._window
        if not (window.work and window.can_grow) or (found := publish.plain_inputs(op)) is None:
            return None
        inputs, size, replicated = found
        if window.is_whole is not (is_whole := replicated and self.backend.runs_inline):
            return None
        self.last_id = number = self.last_id + 1
        step = op.step = Step(number, op.name, site, context)
        for storage, _ in inputs:
            storage.last_use = number
        result = Value(storage := Storage([None] * self.count), op.specs[0], replicated)
        storage.step, step.inputs, step.outputs = step, inputs, [storage]
        step.runs_once, step.reports_due = is_whole, 1 if is_whole else self.count
        step.size = size = size * step.reports_due
        step.seconds = seconds = self._cost_model.guess(op, size)
        work = step, op.instruction, op.scalars
        atomically(partial(self.in_flight.append, step), partial(window.work.append, work))
        window.seconds += seconds
        self._cost_model.backlog += seconds
        return [result]

    def _add_step(self, op: Request, site: Site, context: contextvars.Context, can_wait: bool) -> list[Value]:
        """Make an op's step and return its outputs. A small step runs at once if the devices are idle."""
        self.last_id += 1
        step = op.step = Step(self.last_id, op.name, site, context)
        replicated = publish.read_inputs(op, step)
        changes: Changes = []
        if op.targets:
            outputs = publish.written_values(op, step, self.count, replicated, changes)
            step.salvage = {} if self._sync_errors or not self.is_async else None
        else:
            outputs = publish.new_values(op, step, self.count, replicated)
            for position, holder in op.rebinds:
                changes += publish.rebinding(holder, outputs[position])
        step.on_retire = op.on_retire
        if op.recorders:
            publish.hold_for_tapes(step)

        function = op.instruction.function
        may_meet = isinstance(function, Routine) and function.may_meet
        is_whole = self.backend.runs_inline and op.is_whole(replicated)
        work = step, op.instruction, op.scalars
        if op.small and not (self.in_flight or changes or op.targets) and self.allows_eager and not step.is_doomed():
            self._run_here(Batch([work], is_whole))
            return outputs
        if is_function := isinstance(function, Routine) and function.is_function:
            changes += [partial(self.functions.add, step), partial(setattr, self, "allows_eager", False)]
        else:
            size = 0 if op.small else (op.size or step.size) * (1 if is_whole else self.count)
            step.size, step.seconds = size, self._cost_model.guess(op, size)
        window = self._window
        if can_wait and op.small and window.work and not window.is_whole:
            is_whole = False  # Repeating a small op on each slot costs less than ending their window.
        is_held = can_wait or (is_whole and not is_function) or (op.small and not may_meet)
        is_held |= (
            isinstance(function, Routine) and function.can_run_once and self.allows_eager and step.result_types is None
        )
        self._enqueue(work, changes, is_whole, can_wait, is_held)
        return outputs

    def _enqueue(self, work: Work, changes: Changes, is_whole: bool, can_join: bool, is_held: bool) -> None:
        """Put a step in flight, atomically with `changes`: in the open window, in a new one, or straight to workers."""
        step, window = work[0], self._window
        step.runs_once, step.reports_due = is_whole, 1 if is_whole else self.count
        for storage in step.outputs:
            storage.step = step
        for storage, _ in step.inputs:
            storage.last_use = step.id
            if storage.snapshot_bytes:
                self.back_pressure.charge(storage)
        changes.append(partial(self.in_flight.append, step))
        if can_join and window.work and window.is_whole is is_whole and window.can_grow:
            atomically(*changes, partial(window.work.append, work))
            window.seconds += step.seconds
        elif is_held:
            self.watch()
            atomically(*changes, *window.opens(work, is_whole, can_join))
            window.seconds = step.seconds
        else:
            atomically(*changes, *window.sends(UNFUSIBLE), *self.backend.launchers(Batch([work], is_whole)))
        self._cost_model.backlog += step.seconds

    def flush(self, patience: float = 0.0, reason: str = WAITED) -> None:
        """Launch the held-back steps. If no others are unfinished and they take at most `patience` s, run them here.

        Inside a dispatch this does nothing, and the housekeeping thread launches them.
        """
        window = self._window
        if not window.work or self.lock.is_owned():
            return
        is_alone = len(window.work) == len(self.in_flight)
        # A debugger's trace function can raise at any line, and no signal handler holds that back.
        if is_alone and window.seconds <= patience and self.allows_eager and sys.gettrace() is None:
            return shielded(self._run_window_here, reason)
        self.locked(lambda: atomically(*window.sends(reason)))
        if is_alone and 0 < patience < window.seconds and patience == thresholds.inline_seconds:
            # A caller that goes on dispatching would keep the GIL, and the workers from starting, for milliseconds.
            time.sleep(_HEAD_START_SECONDS)
        return None

    def _run_window_here(self, reason: str) -> None:
        """Run the window's steps on this thread if no others are unfinished, or else launch them."""
        window, run = self._window, None
        with self.lock:
            if window.work and len(window.work) == len(self.in_flight):
                run = self.backend.reserve_for_caller(window.batch(reason))
                window.work.clear()
            else:
                atomically(*window.sends(reason))
        if run is not None:
            run()

    def may_catch_up(self) -> bool:
        """Whether the unfinished steps are all built in, and are short or have a run of small ones queued behind."""
        is_short = self._cost_model.backlog <= thresholds.inline_seconds
        return (is_short or self._small_steps >= _MOST_SMALL_STEPS) and self.allows_eager

    def catch_up(self) -> bool:
        """Wait briefly for the unfinished steps, if `may_catch_up`. Returns whether there are none left."""
        if self.in_flight and self.may_catch_up():
            self.block(lambda: not self.in_flight, self.changed, AWAITED)
        return not self.in_flight

    def flush_if_silent(self, seen: int) -> int:
        """Start what is held back if op `seen` is still the last. Returns the last one's id, or 0 if none is held."""
        held = self._window.work[-1:]
        last = held[0][0].id if held else self.last_id if self.graph.ops else 0
        if self._window.has_waited(bool(last) and last == seen) or self.wants_flush:
            with contextlib.suppress(MemoryError):  # Whoever needs a result meets it again.
                self.flush_graph()
            self.wants_flush = False
            wake(self.changed)
            self.flush(0.0, "no op came for a moment")
        return last

    def stop_watching(self) -> bool:
        """End the housekeeping thread's polling, under the lock. Returns False if ops are still held back."""
        self.is_watched = bool(self._window.work or self.graph.ops)
        return not self.is_watched

    def _run_here(self, batch: Batch) -> None:
        """Run a small step that writes nothing on the caller's thread. If Ctrl-C stops it, nothing has changed."""
        step = batch.work[0][0]
        self.backend.run_here(batch)
        failure = publish.conclude(step, self.backend.slots, self.monitor, self.error_log) if step.aborted else None
        for storage in step.outputs:
            storage.failure = failure
        for hook in step.on_retire:
            hook(failure)
        step.forget_arguments()

    def cancel(self, steps: Sequence[Step] | None = None) -> None:
        """Cancel steps on the user's behalf, by default all that are unfinished."""

        def cancel() -> None:
            for step in list(self.in_flight) if steps is None else steps:
                if not step.done:
                    step.cancelled_by_user = True
                    step.abort()
            self.error_log.reports += 1

        self.locked(cancel)
        self.flush(0.0, "ops were cancelled")

    def interrupt(self) -> None:
        """After Ctrl-C: cancel the unfinished functions, and so what depends on them. Other ops finish."""
        if self.functions and not self.lock.is_owned() and current.slot is None:
            self.cancel(self.locked(list, self.functions))

    def block(self, attempt: Callable[[], T], source: Waiters, timeout: float | None = None, *others: Waiters) -> T:
        """`wait_for` on the host. Ctrl-C cancels the unfinished functions."""
        self.check_can_wait()
        try:
            self.flush(AWAITED if timeout is None else min(timeout, AWAITED))
            return (timeout is None and attempt()) or wait_for(attempt, (source, *others), timeout)
        except KeyboardInterrupt:
            self.interrupt()
            raise
