"""What must be let go: a device that never opened, one that only its errors refer to, and spent queues."""

import gc
import itertools
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from support import PATIENCE, assert_components, occupied

import parallel_device as pdev
from parallel_device._dispatch.queues import Lanes
from parallel_device.extend import Device


def assert_threads_end(before):
    for _ in range(PATIENCE * 20):
        if not (left := set(threading.enumerate()) - before):
            return
        gc.collect()
        if (thread := left.pop()).is_alive():
            thread.join(0.05)
    pytest.fail(f"{thread.name} is still running")


def test_ctrl_c_at_any_line_of_opening_leaves_no_threads_and_no_blas_limit():
    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith((os.path.join("_api", "device.py"), "lifecycle.py", "thread.py")):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before, limits, previous = set(threading.enumerate()), threadpoolctl.threadpool_info(), sys.gettrace()
    interrupts = []  # A prompt keeps the last traceback, and with it the half-made device.
    for line in itertools.count():  # noqa: B007
        lines = itertools.count()
        gc.disable()  # Python itself swallows an interrupt in the finaliser of an earlier device.
        sys.settrace(trace)
        try:
            dev = pdev.ParallelDevice(2)
            break
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)
        finally:
            sys.settrace(previous)
            gc.enable()
    dev.close()
    assert len(interrupts) > 20
    assert_threads_end(before)
    assert threadpoolctl.threadpool_info() == limits


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_does_not_wait_for_a_device_that_is_slow_to_open():
    class Slow(Device):
        name = "slow:0"
        to_device = to_host = staticmethod(np.asarray)

        def activate(self):
            while not pressed.wait(0.01):  # A signal that lands just before a sleep begins does not end it.
                signal.pthread_kill(main, signal.SIGINT)
            released.append(gate.wait(PATIENCE))
            return super().activate()

    def handle(*details):
        if not pressed.is_set():
            pressed.set()
            raise KeyboardInterrupt

    before, main, released = set(threading.enumerate()), threading.get_ident(), []
    pressed, gate = threading.Event(), threading.Event()
    previous = signal.signal(signal.SIGINT, handle)
    try:
        with pytest.raises(KeyboardInterrupt):
            pdev.ParallelDevice(["cpu:0", Slow()])
        gate.set()
        assert_threads_end(before)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert released == [True]


def fail_with(*details):
    raise LookupError(*details)


FUNCTIONS = {
    "closure": lambda dev: lambda: fail_with(len(dev)),
    "default": lambda dev: lambda x=dev.device_ids: fail_with(),
    "queue": lambda dev: lambda: fail_with(dev.queue("q").put(1)),
    "argument of the error": lambda dev: lambda: fail_with(dev),
}


@pytest.mark.parametrize("is_reported", [False, True])
@pytest.mark.parametrize("route", FUNCTIONS)
def test_an_error_that_refers_to_its_device_does_not_keep_it_open(capsys, route, is_reported):
    before, dev = set(threading.enumerate()), pdev.ParallelDevice(2)
    dev.start(FUNCTIONS[route](dev))
    dev.run(int)
    if is_reported:
        assert not dev.wait_status().ok
    del dev
    assert_threads_end(before)
    assert capsys.readouterr().err.count("\nLookupError") == (0 if is_reported else 1)


@pytest.mark.parametrize("verb", ["get", "put"])
def test_the_host_hears_of_a_function_that_failed_before_any_queue_existed(dev, verb):
    dev.start(lambda: (fail_with("early"), dev.queue("q")))
    dev.run(int)
    queue = dev.queue("q", 1)
    if verb == "put":
        queue.put(1)
    with pytest.raises(LookupError, match="early"):
        queue.get(PATIENCE) if verb == "get" else queue.put(2, PATIENCE)
    dev.wait()


@pytest.mark.parametrize("closer", ["host", "function"])
@pytest.mark.parametrize("taker", ["host", "function", None])
def test_a_closed_and_drained_queue_is_freed_and_its_name_stays_closed(dev, closer, taker):
    queue = dev.queue("q")
    lanes = weakref.ref(queue._lanes)
    if taker:
        queue.put(7)
    queue.close() if closer == "host" else dev.run(lambda: dev.queue("q").close())
    del queue
    if taker:
        assert_components(dev.queue("q").get(0) if taker == "host" else dev.run(lambda: dev.queue("q").get(0)), 7, 7)
    dev.run(int)
    assert lanes() is None
    assert list(dev.queue("q")) == []
    for put in (dev.queue("q").put, lambda x: dev.run(dev.queue("q").put, x)):
        with pytest.raises(pdev.QueueClosedError):
            put(1)
    dev.close()
    assert list(dev.queue("q")) == []


def test_a_function_pays_only_for_the_queues_that_it_uses(dev, monkeypatch):
    queues, settled, settle = [dev.queue(str(number)) for number in range(20)], [], Lanes.settle
    monkeypatch.setattr(Lanes, "settle", lambda lanes, *args: settled.append(lanes.name) or settle(lanes, *args))
    with occupied(dev):
        dev.start(queues[3].put, 1)
    dev.run(int)
    assert settled == ["3"]


def test_threads_that_share_a_seed_sequence_get_different_streams(dev):
    class Contended(np.random.SeedSequence):
        """Its first spawn gives another thread every chance to start one too, between reading and counting."""

        def spawn(self, count):
            first = len(spawned)
            if next(calls):
                overlapped.set()
            else:
                overlapped.wait(0.1)
            children = [np.random.SeedSequence(5, spawn_key=(first + index,)) for index in range(count)]
            spawned.extend(children)
            return children

    spawned, calls, overlapped, seed = [], itertools.count(), threading.Event(), Contended(5)
    with ThreadPoolExecutor(2) as pool:
        generators = list(pool.map(dev.default_rng, [seed, seed]))
    drawn = {float(part) for generator in generators for part in dev.unpack(generator.random())}
    assert drawn == {np.random.default_rng(child).random() for child in np.random.SeedSequence(5).spawn(4)}


@pytest.mark.parametrize("report", ["join", "wait"])
def test_a_reported_error_is_not_kept_for_queues(dev, report):
    class Fault(Exception):
        pass

    def fail():
        raise Fault

    pending = dev.start(fail)
    try:
        pending.join() if report == "join" else dev.wait()
    except Fault as error:
        alive = weakref.ref(error)
    del pending
    dev.run(int)
    gc.collect()
    assert alive() is None
    with pytest.raises(pdev.DeadlineExceededError):
        dev.queue("q").get(0)
