"""Ctrl-C at each line of dispatch and of waiting, in turn."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest
from paths import COUNTS, PATHS, forced, open_with_threads
from support import PATIENCE, assert_components, occupied

import parallel_device as pdev

PACKAGE = os.path.dirname(pdev.__file__)
LARGE = 2**15 + 8
OCCUPANT_TIMEOUT = 0.001


def interrupt(action, line):
    """Run `action`, raising KeyboardInterrupt before the library's `line`th line. Returns where, if it got there."""
    lines, where = itertools.count(), []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # Where the library has put Ctrl-C off, a signal would not raise.
        if event == "line" and next(lines) >= line and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            where.append(frame.f_code.co_name)
            raise KeyboardInterrupt
        return trace

    previous, faults = sys.gettrace(), np.geterr()
    gc.disable()  # Python itself swallows an interrupt in the finaliser of an earlier device.
    sys.settrace(trace)
    try:
        # A trace function that raises in an `except` clause leaves that exception current, until a generator ends.
        next(action() for _ in [0])
    except KeyboardInterrupt:
        return where[0]
    finally:
        sys.settrace(previous)
        gc.enable()
        assert np.geterr() == faults, where
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, where
    assert not where, f"the interrupt in {where} was swallowed"
    return None


def assert_sound(dev):
    """Nothing is locked or half published: the workers drain, and still agree on the next collective."""
    dispatcher = dev._dispatcher
    assert not dispatcher.lock.is_owned()
    status = dev.wait_status(PATIENCE)
    assert status.ok, status
    assert not any(thread.execution_mutex.locked() for thread in dispatcher.backend.threads)
    assert (dev.stats()["ops_in_flight"], dev.stats()["queue_depth"]) == (0, [0] * len(dev))
    assert_components(dev.start(lambda: pdev.all_reduce(1)).join(PATIENCE), *[len(dev)] * len(dev))
    assert dispatcher.back_pressure.snapshot_bytes == 0


def outcome(tensor):
    """The distinct values at the ends of all components, or "cancelled"."""
    try:
        return {part.flat[at].item() for part in tensor.device.unpack(tensor) for at in (0, -1)}
    except pdev.CancelledError:
        return "cancelled"


def add_in_place(dev, x):
    x += 1


def set_slice(dev, x):
    x[:] = 2


def briefly(wait):
    """On an occupied device, a wait has to end somehow."""

    def action(dev, x):
        with contextlib.suppress(pdev.DeadlineExceededError):
            wait(dev, x)

    return action


READS = {
    "elementwise": lambda dev, x: x * 2,
    "reduction": lambda dev, x: x.sum(),
    "host operand": lambda dev, x: x + np.ones(1),
    "collective": lambda dev, x: pdev.all_reduce(x),
    "start and join": briefly(lambda dev, x: dev.start(pdev.all_reduce, x).join(OCCUPANT_TIMEOUT)),
    "cancel": lambda dev, x: dev.start(pdev.barrier).cancel(),
    "wait": briefly(lambda dev, x: dev.wait(OCCUPANT_TIMEOUT)),
}


def sweep(dev, action, size, is_occupied, allowed, is_whole=False):
    """Interrupt `action` on a tensor of ones at each line. The tensor must then be one of `allowed`."""

    def ones():
        return dev.replicate(np.ones(size)) if is_whole else dev.pack([np.ones(size)] * 2)

    action(dev, ones())  # With the caches filled, every run takes the same lines.
    seen = set()
    for line in itertools.count():
        dev.wait(PATIENCE)
        x = ones()
        with occupied(dev) if is_occupied else contextlib.nullcontext():
            where = interrupt(lambda x=x: action(dev, x), line)
        assert_sound(dev)
        assert outcome(x) in allowed, where
        assert outcome(x + 0) == outcome(x), where
        if where is None:
            return seen
        seen.add(where)


@pytest.mark.parametrize("is_occupied", [False, True], ids=["idle", "occupied"])
@pytest.mark.parametrize(
    ("name", "size"), [(name, 2) for name in READS] + [("elementwise", LARGE), ("collective", LARGE)]
)
def test_an_interrupted_op_leaves_its_input_alone(dev, name, size, is_occupied):
    is_in_the_core = name in ("elementwise", "host operand") and size == 2 and not is_occupied  # It has no lines.
    assert len(sweep(dev, READS[name], size, is_occupied, [{1}])) > (0 if is_in_the_core else 1)


@pytest.mark.parametrize("is_occupied", [False, True], ids=["idle", "occupied"])
@pytest.mark.parametrize("size", [2, LARGE])
@pytest.mark.parametrize("write", [add_in_place, set_slice])
def test_an_interrupted_write_is_undone_or_done_on_every_device(dev, write, size, is_occupied):
    is_in_the_core = size == 2 and not is_occupied
    assert len(sweep(dev, write, size, is_occupied, [{1}, {2}])) > (0 if is_in_the_core else 1)


def read_total(dev, x):
    assert float((x * 2).sum()) == 2 * x.size


@pytest.mark.parametrize("turn", [0, pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("path", PATHS)
def test_an_interrupted_op_on_a_whole_array_is_undone_or_done(path, turn):
    action = [add_in_place, set_slice, read_total][turn]
    with forced(path), open_with_threads(COUNTS[(PATHS.index(path) + turn) % len(COUNTS)]) as dev:
        is_in_the_core = path in ("eager", "lazy") and action is not read_total
        assert len(sweep(dev, action, 600, False, [{1}, {2}], is_whole=True)) > (0 if is_in_the_core else 1)


def test_a_signal_during_work_on_the_calling_thread_comes_after_it(dev):
    x = dev.replicate(np.zeros(2**18)).wait()
    with (
        pytest.raises(KeyboardInterrupt),
        np.errstate(divide="call", call=lambda *_: signal.raise_signal(signal.SIGINT)),
    ):
        y = 1 / x
        y.wait()
    assert outcome(y) == {np.inf}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("size", [2, LARGE])
def test_an_interrupted_read(dev, size):
    assert "components" in sweep(dev, lambda dev, x: dev.unpack(x + 1), size, False, [{1}])


@pytest.mark.parametrize("name", ["unpack", "join", "wait", "turn", "close"])
def test_an_interrupted_wait_on_busy_workers(name):
    """The workers stay busy until the caller sleeps, so every line before and after the sleep is visited."""
    waits = {
        "unpack": lambda: dev.unpack(y),
        "join": lambda: pending.join(),
        "wait": lambda: dev.wait(),
        "turn": lambda: x * 3,
        "close": lambda: dev.close(),
    }

    def stay():
        watched = y._ref.value.storage.step.waiters, pending._step.waiters, dev._lifecycle._stopped
        while not (released.wait(0.0002) or any(watched) or (name == "turn" and dev._dispatcher.changed)):
            pass

    seen, dev = set(), None
    for line in itertools.count(-1):  # The first run is not interrupted, and fills the caches.
        if dev is None or name == "close":
            dev = pdev.ParallelDevice(2, in_flight_limit=3)
        dispatched, released = threading.Event(), threading.Event()
        x = dev.replicate(np.ones(2))
        dev.start(lambda ready=dispatched: ready.wait(PATIENCE) and stay() if pdev.device_index() else None)
        y = x + 1
        pending = dev.start(int)
        dispatched.set()
        where = interrupt(waits[name], line)
        released.set()
        if name == "close":
            dev.close()
        else:
            assert_sound(dev)
        assert outcome(y) == {2}
        if where is None and line >= 0:
            break
        seen.add(where)
    dev.close()
    assert "wait_for" in seen
