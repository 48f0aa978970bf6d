"""Opening and closing a dispatcher: its housekeeping thread, dropped devices, exit and fork.

The housekeeping thread sends held-back steps after a moment of silence, and starts and stops the workers.
Whoever opens or closes only asks and waits, so a finaliser can ask from any thread, and Ctrl-C or a cancelled
task cannot leave the job half done.
"""

import atexit
import contextlib
import itertools
import os
import sys
import threading
import time
import traceback
import weakref
from functools import partial
from queue import Empty

from .._native.core import DispatchLock
from .._runtime import worker
from .._runtime.event_loops import at_most, checkpoint, wait_for_async
from .._runtime.failure import Errors
from .._runtime.slot import current
from .._runtime.waiting import Waiters, atomically, shielded, wait_for, wake
from .._status import OK, Status
from .dispatcher import Dispatcher
from .results import last_step, take_status, wait_step

SILENCE_SECONDS = 0.002
_IDLE_POLLS = 10
GRACE_SECONDS = 1.0
"""How long a close that cancels waits for functions that are still running. They finish in the background."""

_serials = itertools.count()

_CLOSED = "This ParallelDevice is closed. Its finished CPU tensors can still be read; for new ops, open another."
_FORKED = (
    "This ParallelDevice belongs to the parent of this forked process. Open a new one in the child. "
    "Give a pool's function its arrays as arguments, and not through globals."
)


class Lifecycle:
    """Starts and stops the threads of one dispatcher."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._serial = next(_serials)
        self._outcome: list[BaseException | None] = []
        """What starting the workers raised, once that is known."""
        self._started: Waiters = set()
        self._is_abandoned = False
        self._has_drained = False
        self._has_stopped = False
        self._stopped: Waiters = set()
        self._thread = threading.Thread(target=self._main, name="parallel_device housekeeping", daemon=True)

    def open(self) -> None:
        """Start the threads. If Ctrl-C ends this, call `abandon`: they may still be starting."""
        shielded(self._thread.start)
        wait_for(lambda: self._outcome, (self._started,))
        if (error := self._outcome.pop()) is not None:
            self._thread.join()
            raise error

    def _main(self) -> None:
        try:
            self._start_workers()
        except BaseException as error:
            self._outcome.append(error)
            wake(self._started)
        else:
            _lifecycles.add(weakref.ref(self, _lifecycles.discard))
            self._outcome.append(None)
            wake(self._started)
            self._keep_house()

    def _start_workers(self) -> None:
        try:
            self._dispatcher.backend.start(self._dispatcher)
        except BaseException:
            self._dispatcher.backend.stop()
            raise

    def _keep_house(self) -> None:
        """Launch held-back steps until asked to close, then wait for the unfinished ones and stop the workers."""
        dispatcher = self._dispatcher
        while self._next_request():
            seen = idle = 0
            # This thread keeps polling for a while: waking it for each window would cost the caller more.
            while dispatcher.housekeeping.empty() and not (
                idle > _IDLE_POLLS and dispatcher.locked(dispatcher.stop_watching)
            ):
                time.sleep(SILENCE_SECONDS)
                seen = dispatcher.flush_if_silent(seen)
                idle = 0 if seen else idle + 1
        self._refuse_ops()
        with contextlib.suppress(MemoryError):  # Whoever needs a result meets it again.
            dispatcher.flush_graph()
        wake(dispatcher.changed)
        wait_for(lambda: not dispatcher.in_flight, (dispatcher.changed,))
        self._has_drained = True
        try:
            dispatcher.backend.stop()
            if self._is_abandoned:
                self._print_unreported()
        finally:
            self._has_stopped = True
            wake(self._stopped)

    def _next_request(self) -> bool:
        """Wait for something to watch, or for the request to close. Meanwhile an idle device gives up its buffers."""
        try:
            return self._dispatcher.housekeeping.get(timeout=worker.IDLE_SECONDS)
        except Empty:
            if not self._dispatcher.in_flight:
                self._dispatcher.backend.rest()
        return self._dispatcher.housekeeping.get()

    def _refuse_ops(self) -> None:
        dispatcher = self._dispatcher
        changes = partial(setattr, dispatcher, "closed", _CLOSED), partial(setattr, dispatcher, "allows_eager", False)
        dispatcher.locked(atomically, *changes)
        dispatcher.close_queues()
        dispatcher.flush(0.0, "the device was closed")
        wake(dispatcher.changed)

    def _print_unreported(self) -> None:
        if (error := self._status().error) is not None:
            heading = "A ParallelDevice was dropped or left open with an error that nobody had seen:\n"
            print(heading + "".join(traceback.format_exception(error)), end="", file=sys.stderr)

    def _status(self) -> Status:
        return take_status(self._dispatcher, self._dispatcher.last_id)

    def abandon(self) -> None:
        """Close in the background. Safe in a finaliser, on any thread."""
        if not self._dispatcher.is_forked:
            self._is_abandoned = True
            self._dispatcher.housekeeping.put(False)
            if self._has_drained:  # A close that was cut short may have left an error behind.
                self._print_unreported()

    def _begin_closing(self, cancel: bool) -> None:
        dispatcher = self._dispatcher
        dispatcher.check_can_wait()
        if cancel:  # Before the queues close, which would make cancelled functions fail in another way.
            dispatcher.cancel()
        dispatcher.housekeeping.put(False)
        self._refuse_ops()

    def _end_closing(self) -> Status:
        if self._has_stopped:
            self._thread.join()
        return self._status()

    def close(self, *, cancel: bool = False) -> Status:
        """Wait for the unfinished ops, or cancel them, and stop. Returns the preferred unreported error."""
        if self._dispatcher.is_forked:
            return OK
        self._begin_closing(cancel)
        if threading.get_ident() == self._thread.ident and not self._has_stopped:
            return OK  # A finaliser on the housekeeping thread, which closes once that has returned.
        self._dispatcher.block(lambda: self._has_stopped, self._stopped, GRACE_SECONDS if cancel else None)
        return self._end_closing()

    def close_soon(self, *, cancel: bool) -> None:
        """Begin to close, and leave all the work to other threads."""
        if not self._dispatcher.is_forked:
            self._begin_closing(cancel)

    async def aclose(self, *, cancel: bool = False) -> Status:
        """`close` as a checkpoint. If it is cancelled, so are the ops, and closing goes on in the background."""
        if self._dispatcher.is_forked:
            await checkpoint()
            return OK
        self.close_soon(cancel=cancel)
        try:
            stopping = wait_for_async(lambda: self._has_stopped, (self._stopped,))
            await (at_most(GRACE_SECONDS, stopping) if cancel else stopping)
        except BaseException:
            self._dispatcher.cancel()
            raise
        return self._end_closing()

    def _close_at_exit(self, is_crashing: bool) -> None:
        self._is_abandoned = True
        self._begin_closing(is_crashing)
        self._dispatcher.block(lambda: self._has_stopped, self._stopped, GRACE_SECONDS if is_crashing else None)
        self._print_unreported()


class Anchor(Errors):
    """An object that only the device refers to. It owns the dispatcher's errors, and closes the dispatcher on dying.

    An error can lead to the device, through its arguments or the closure of a function in its traceback. If the
    dispatcher owned it, the threads would keep the device open for ever. Owned here, it only makes a cycle.
    """

    def __init__(self, lifecycle: Lifecycle) -> None:
        super().__init__()
        lifecycle._dispatcher.error_log.keep_in(self)
        self._lifecycle = lifecycle

    _lifecycle: Lifecycle | None = None
    _is_finalizing = staticmethod(sys.is_finalizing)  # By then, the module's names may be gone.

    def __del__(self) -> None:
        if self._lifecycle is not None and not self._is_finalizing():
            self._lifecycle._dispatcher.error_log.take_back(self)
            self._lifecycle.abandon()


_lifecycles: set[weakref.ref[Lifecycle]] = set()
"""Every started lifecycle. Each is kept alive by its device, and by its housekeeping thread."""


def _alive() -> list[Lifecycle]:
    return [lifecycle for ref in _lifecycles.copy() if (lifecycle := ref()) is not None]


@atexit.register
def _close_all() -> None:
    is_crashing = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    # A device is newer than those nested in it, and needs them open while it finishes.
    for lifecycle in sorted(_alive(), key=lambda each: each._serial, reverse=True):
        lifecycle._close_at_exit(is_crashing)


def close_first_at_exit() -> None:
    """Have devices close before the exit handlers registered so far run, since those may stop what they need."""
    atexit.unregister(_close_all)
    atexit.register(_close_all)


def _finish_before_fork() -> None:
    """Finish the ops that a child could not, unless one of them may be waiting for the caller."""
    for dispatcher in (lifecycle._dispatcher for lifecycle in _alive() if current.slot is None):
        if dispatcher.allows_eager and not dispatcher.lock.is_owned():
            wait_step(dispatcher, last_step(dispatcher)[0])


def _disown_in_child() -> None:
    """Close every device in a forked child, which has none of the threads, and perhaps locks that they held."""
    for dispatcher in (lifecycle._dispatcher for lifecycle in _alive()):
        dispatcher.lock = DispatchLock()
        dispatcher.closed, dispatcher.is_forked, dispatcher.allows_eager = _FORKED, True, False
    _lifecycles.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_before_fork, after_in_child=_disown_in_child)
