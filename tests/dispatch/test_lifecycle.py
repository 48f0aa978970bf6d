"""Exit, dropped devices, fork, signals, finalisers, and running out of memory."""

import gc
import os
import signal
import sys
import sysconfig
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import PATIENCE, assert_components, occupied, run_script, tracing_memory

import parallel_device as pdev
from parallel_device.extend import Device

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def test_exit_finishes_pending_work_and_prints_unreported_errors():
    result = run_script("""
        import atexit, threading
        dev, exiting = pdev.ParallelDevice(1), threading.Event()
        atexit.register(exiting.set)
        dev.start(exiting.wait)
        dev.start(lambda: 1 / 0)
        dev.start(dev.queue("never fed").get)
        dev.start(lambda x: print(x.sum()), dev.shard(np.ones(2**17)) + 1)
    """)
    assert (result.returncode, result.stdout.strip()) == (0, str(2.0**18))
    assert result.stderr.count("ZeroDivisionError") == 1


def test_an_uncaught_exception_cancels_pending_work_and_does_not_wait_for_a_stuck_function():
    result = run_script("""
        import threading
        dev, started = pdev.ParallelDevice(1), threading.Event()
        dev.start(lambda: started.set() or threading.Event().wait())
        dev.start(print, "ran")
        started.wait()
        raise KeyError("crash")
    """)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.strip().endswith("KeyError: 'crash'")


def assert_all_end(threads):
    assert threads
    for thread in threads:
        for _ in range(PATIENCE * 10):
            thread.join(0.1)  # Without a GIL, an object is freed only once the thread that made it is awake.
        assert not thread.is_alive()


@pytest.mark.parametrize("where", ["function", "small op", "small write"])
def test_a_dropped_device_closes_and_prints_its_error(capsys, where, no_hidden_fallback):
    def use_and_drop():
        dev = pdev.ParallelDevice(2)
        x = dev.replicate(np.zeros(2))
        with np.errstate(all="raise"):
            if where == "function":
                dev.start(np.reciprocal, x)
            else:
                np.reciprocal(x, out=x if where == "small write" else None)
        with occupied(dev):
            dev.start(lambda: ran.append(1))
        return weakref.ref(dev), set(threading.enumerate()) - before

    before, ran = set(threading.enumerate()), []
    alive, threads = use_and_drop()
    no_hidden_fallback.release_frames()
    assert alive() is None
    assert_all_end(threads)
    assert ran == [1, 1]
    assert capsys.readouterr().err.count("\nFloatingPointError") == 1


def test_a_tensor_keeps_its_device_open():
    x = pdev.ParallelDevice(2).device_ids
    gc.collect()
    with x.device:
        assert int(pdev.all_reduce(x)) == 1


def test_an_error_that_comes_after_a_cancelling_close_is_not_lost(capsys, monkeypatch):
    monkeypatch.setattr("parallel_device._dispatch.lifecycle.GRACE_SECONDS", 0)
    before, started, gate = set(threading.enumerate()), threading.Event(), threading.Event()
    with pytest.raises(KeyError), pdev.ParallelDevice(1) as dev:
        dev.start(lambda: (started.set(), gate.wait(PATIENCE), 1 / 0))
        started.wait(PATIENCE)
        raise KeyError
    threads = set(threading.enumerate()) - before
    gate.set()
    assert_all_end(threads)
    del dev
    gc.collect()
    assert "ZeroDivisionError" in capsys.readouterr().err


@posix
def test_a_forked_child_cannot_use_the_parents_devices_and_can_open_its_own():
    result = run_script("""
        import os, signal, sys, threading
        dev, gate = pdev.ParallelDevice(2), threading.Event()
        done = dev.device_ids + 1
        pending = dev.start(gate.wait)
        queued = done + 1
        holding, forked = threading.Event(), threading.Event()

        def hold_the_lock():
            with dev._dispatcher.lock:
                holding.set()
                forked.wait()

        threading.Thread(target=hold_the_lock).start()
        holding.wait()
        if os.fork() == 0:
            signal.alarm(30)
            for call in (lambda: done + 1, queued.wait, pending.join, dev.wait, lambda: dev.shard([1, 2])):
                try:
                    call()
                except pdev.DeviceClosedError:
                    print("refused")
            print(dev.gather(done).sum())
            dev.close()
            new = pdev.ParallelDevice(3)
            print(pdev.all_reduce(new.run(pdev.device_count)))
            sys.exit(0)
        forked.set()
        status = os.wait()[1]
        gate.set()
        print(status, pdev.all_reduce(queued))
    """)
    assert result.stdout.split() == ["refused"] * 5 + ["3", "9", "0", "5"], result.stderr


@posix
@pytest.mark.parametrize("wait", ["join", "gather", "wait", "turn", "queue"])
def test_ctrl_c_ends_a_wait_and_cancels_the_unfinished_functions(wait):
    def press_once_asleep():
        while sys._current_frames()[main].f_code.co_name != "wait_for" and not over.wait(0.001):
            pass
        while not over.wait(0.01):  # A signal that lands just before the sleep begins does not end it.
            signal.pthread_kill(main, signal.SIGINT)

    def handle(*details):
        if not over.is_set():
            over.set()
            raise KeyboardInterrupt

    main, over = threading.get_ident(), threading.Event()
    presser, previous = threading.Thread(target=press_once_asleep), signal.signal(signal.SIGINT, handle)
    try:
        with pdev.ParallelDevice(2, in_flight_limit=2) as dev:
            with occupied(dev) as busy:
                y = pdev.op(abs)(dev.device_ids)
                waits = {"join": busy.join, "gather": lambda: dev.gather(y), "wait": dev.wait, "turn": lambda: y + 1}
                presser.start()
                with pytest.raises(KeyboardInterrupt):
                    waits.get(wait, dev.queue("empty").get)()
                assert not busy.done()
            dev.wait()
            with pytest.raises(pdev.CancelledError):
                y.wait()
            assert int(pdev.all_reduce(dev.device_ids)) == 1
    finally:
        over.set()
        presser.join()
        signal.signal(signal.SIGINT, previous)


@posix
def test_a_timeout_that_runs_out_during_a_signal_handler_still_ends_the_wait(dev):
    def signal_once_asleep():
        while sys._current_frames()[main].f_code.co_name != "wait_for" and not over.wait(0.001):
            pass
        if not over.wait(timeout / 10):
            signal.pthread_kill(main, signal.SIGUSR1)

    main, over, timeout = threading.get_ident(), threading.Event(), 0.2
    sender = threading.Thread(target=signal_once_asleep)
    previous = signal.signal(signal.SIGUSR1, lambda *details: over.wait(timeout))
    try:
        with occupied(dev) as busy:
            sender.start()
            with pytest.raises(pdev.DeadlineExceededError):
                busy.join(timeout)
    finally:
        over.set()
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


@posix
def test_ctrl_c_under_trio_cancels_the_unfinished_functions():
    result = run_script("""
        import signal, threading, trio, trio.testing
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dev, gate = pdev.ParallelDevice(1), threading.Event()
        dev.start(gate.wait)
        y = pdev.op(abs)(dev.device_ids)

        async def press():
            await trio.testing.wait_all_tasks_blocked()
            signal.raise_signal(signal.SIGINT)

        async def main():
            trio.lowlevel.spawn_system_task(press)
            await y.wait_async()

        try:
            trio.run(main)
        except KeyboardInterrupt:
            gate.set()
            print(repr(y))
    """)
    assert "CancelledError" in result.stdout, result.stderr


class Finalised:
    def __init__(self, callback):
        self.callback = callback

    def __del__(self):
        self.callback()


@pytest.mark.skipif(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="the thread that made an object frees it")
def test_a_finaliser_on_a_worker_may_look_but_not_dispatch_or_wait(dev):
    def finalise():
        seen.append(threading.current_thread() is not threading.main_thread())
        seen.append(dev.stats()["ops_in_flight"] > 0)
        for use in (x.sum, dev.wait, dev.close):
            with pytest.raises(RuntimeError) as caught:
                use()
            seen.append("own workers" in str(caught.value))

    seen, x = [], dev.shard(np.ones(2))
    with occupied(dev):
        dev.start(lambda _: None, Finalised(finalise))
    dev.wait(PATIENCE)
    assert seen == [True] * 5


def test_a_device_may_be_dropped_on_its_own_worker():
    before, gate = set(threading.enumerate()), threading.Event()
    dev = pdev.ParallelDevice(2)
    threads = set(threading.enumerate()) - before
    dev.start(lambda last_reference: gate.wait(PATIENCE), dev)
    del dev
    gate.set()
    assert_all_end(threads)


def test_a_callback_inside_a_dispatch_is_refused_rather_than_deadlocked(dev):
    def on_division_by_zero(*details):
        with pytest.raises(RuntimeError, match="inside a dispatch") as caught:
            pdev.all_reduce(x)
        refusals.append(caught.value)

    x, refusals = dev.shard(np.zeros(2)), []
    with np.errstate(divide="call", call=on_division_by_zero):
        np.reciprocal(x, out=x)
    assert len(refusals) == 2
    assert_components(x, [np.inf], [np.inf])


def test_closing_from_the_housekeeping_thread_does_not_wait_for_itself(monkeypatch):
    before = set(threading.enumerate())
    dev = pdev.ParallelDevice(2)
    threads = set(threading.enumerate()) - before
    monkeypatch.setattr(dev._dispatcher, "flush_if_silent", lambda seen: dev.close())  # As a finaliser might.
    y = dev.shard(np.ones(2**18)) + 1
    assert_all_end(threads)
    assert dev.gather(y).sum() == 2**19


@pytest.mark.parametrize("fusion", ["auto", "off"])
def test_running_out_of_memory_in_a_kernel_fails_that_op_only(fusion):
    with pdev.ParallelDevice(2, fusion=fusion) as dev:
        x = dev.shard(np.ones(2))
        huge = np.broadcast_to(x, (2**29, 2**29))
        for make in (lambda: (huge + 1) * 2, huge.copy, lambda: pdev.op(lambda _: np.ones(2**58))(x)):
            result, other = make(), x + 1
            assert dev.wait_status(PATIENCE).code is pdev.StatusCode.RESOURCE_EXHAUSTED
            with pytest.raises(MemoryError):
                result.wait()
            assert_components(pdev.all_reduce(other), [4], [4])


def test_concurrent_matmuls_give_the_right_values():
    rng = np.random.default_rng(0)
    with pdev.ParallelDevice(4) as dev:
        for size, repeats in ((64, 450), (160, 50)):  # The larger one makes BLAS want threads.
            a, b = rng.integers(-9, 9, (2, 4, size, size))
            expected, x, y = dev.pack(list(a @ b)), dev.pack(list(a * 1.0)), dev.pack(list(b * 1.0))
            wrong = sum((x @ y != expected).sum() for _ in range(repeats))
            assert_array_equal(dev.gather(wrong), 0)


def peak_bytes(work, amount):
    with pdev.ParallelDevice(2, in_flight_limit=16) as dev:
        work(dev, 20)
        with tracing_memory():
            work(dev, amount)
            return tracemalloc.get_traced_memory()[1]


def test_memory_does_not_grow_with_the_number_of_ops():
    def work(dev, count):
        x = dev.shard(np.ones(2000))
        for _ in range(count):
            x = pdev.op(np.negative)(x) + np.ones(1000)
            x[0] = 1
        x.wait()

    assert peak_bytes(work, 300) < peak_bytes(work, 30) + 1.5e6


def test_memory_grows_in_proportion_to_the_leaves():
    def work(dev, count):
        tree = dev.shard({number: np.ones(4) for number in range(count)})
        dev.gather(pdev.all_reduce(dev.run(lambda same: same, tree)))

    assert peak_bytes(work, 1000) < 15 * peak_bytes(work, 100)


def test_a_device_that_cannot_start_leaves_no_threads():
    class Broken(Device):
        name = "broken:0"
        to_device = to_host = staticmethod(np.asarray)

        def activate(self):
            raise OSError("no driver")

    before = set(threading.enumerate())
    with pytest.raises(OSError, match="no driver"):
        pdev.ParallelDevice(["cpu:0", Broken(), "cpu:1"])
    assert set(threading.enumerate()) <= before
