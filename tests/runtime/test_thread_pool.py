"""The team: its tasks in Python, its native jobs, what it costs when idle, and compiling beside it."""

import contextlib
import ctypes
import os
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from paths import COUNTS, PATHS, forced, open_with_threads
from support import PATIENCE, run_script

from parallel_device._compiler.launch import background, engine
from parallel_device._runtime.step import Step
from parallel_device._runtime.thread_pool import ThreadPool
from parallel_device._thresholds import thresholds

KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def team_of(size):
    return contextlib.closing(ThreadPool(size, np.empty))


def all_threads(team):
    """Tasks that wait for each other take one thread each."""
    barrier = threading.Barrier(team.size, timeout=PATIENCE)
    return set(team.map(lambda _: (barrier.wait(), threading.current_thread())[1], range(team.size)))


@pytest.fixture
def three():
    with team_of(3) as team:
        yield team


@pytest.mark.parametrize("size", COUNTS)
@pytest.mark.parametrize("count", [0, 1, 2, 100])
def test_map_runs_each_task_once(size, count):
    ran = []
    with team_of(size) as team:
        assert team.map(lambda number: ran.append(number) or -number, range(count)) == [-each for each in range(count)]
    assert sorted(ran) == list(range(count))


def test_results_are_in_order_though_tasks_finish_backwards(three):
    finished = [threading.Event() for _ in range(4)]

    def task(number):
        assert finished[number + 1].wait(PATIENCE)
        finished[number].set()
        return number

    finished[3].set()
    assert three.map(task, range(3)) == [0, 1, 2]


def test_the_lowest_error_is_raised_once_all_have_stopped(three):
    has_failed, finished = threading.Event(), []

    def task(number):
        if number == 2:
            has_failed.set()
        assert has_failed.wait(PATIENCE)
        finished.append(number)
        if number:
            raise ValueError(number)

    with pytest.raises(ValueError, match=r"^1$"):
        three.map(task, range(3))
    assert sorted(finished) == [0, 1, 2]
    assert len(all_threads(three)) == 3


def test_tasks_have_the_leaders_context_and_keep_their_changes(three):
    barrier = threading.Barrier(3, timeout=PATIENCE)

    def task(number):
        barrier.wait()
        return np.seterr(divide="ignore")["divide"]

    with np.errstate(divide="raise"):
        assert three.map(task, range(3)) == ["raise"] * 3
        assert np.geterr()["divide"] == "raise"


def test_a_task_that_maps_works_alone(three):
    def task(number):
        return three.map(lambda _: threading.get_ident(), range(4)) == [threading.get_ident()] * 4

    assert three.map(task, range(6)) == [True] * 6


def test_after_close_the_leader_works_alone(three):
    helpers = all_threads(three) - {threading.current_thread()}
    three.close()
    assert [each.is_alive() for each in helpers] == [False, False]
    assert three.map(lambda _: threading.get_ident(), range(5)) == [threading.get_ident()] * 5


@pytest.mark.parametrize("size", COUNTS)
def test_a_native_job_runs_each_tile_once_and_joins_their_flags(size):
    ran = []

    @KERNEL
    def kernel(args, first, end, scratch):
        ran.extend((tile, ctypes.string_at(args, 1)[0]) for tile in range(first, end))
        return sum({1 << tile % 4 for tile in range(first, end)})

    with team_of(size) as team:
        for job, tiles in enumerate([1, 2, 3, 7, 64] * 10):
            flags = team.run(ctypes.cast(kernel, ctypes.c_void_p).value, bytes([job]), tiles, 64)
            assert sorted(ran) == [(tile, job) for tile in range(tiles)]
            assert flags == 2 ** min(tiles, 4) - 1
            ran.clear()
            if job % 3 == 0:
                assert len(all_threads(team)) == size


@pytest.mark.parametrize("size", COUNTS)
def test_every_thread_takes_part_in_a_native_job_with_scratch_of_its_own(size):
    barrier, addresses = threading.Barrier(size, timeout=PATIENCE), []

    @KERNEL
    def kernel(args, first, end, scratch):
        barrier.wait()
        addresses.append(scratch)
        return 0

    with team_of(size) as team:
        team.run(ctypes.cast(kernel, ctypes.c_void_p).value, b"", size, 128)
    assert len(addresses) == size
    assert all(np.diff(sorted(addresses)) >= 128)


@pytest.mark.parametrize("path", PATHS[:-1])
def test_lowered_thresholds_bring_tiny_arrays_to_the_team(path, monkeypatch):
    """The tests that force a path rely on this."""
    if path == "compiled":
        pytest.importorskip("llvmlite")
    used = set()

    def watch(kind, name, label):
        original = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args, **kwargs: used.add(label) or original(*args, **kwargs))

    watch(Step, "__init__", "queued")
    watch(ThreadPool, "map", "parallel")
    watch(engine.Engine, "launch", "fused")
    watch(ThreadPool, "run", "compiled")
    host = np.random.default_rng(0).random((50, 6))
    with forced(path), open_with_threads(3) as dev:
        assert_array_equal(np.sort(dev.replicate(host) * 2 + 1), np.sort(host * 2 + 1))
    assert used == set(PATHS[1 : PATHS.index(path) + 1])


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="There is no clock for another thread.")
@pytest.mark.parametrize("path", ["fused", "compiled"])
def test_an_idle_device_uses_no_cpu(path):
    others = set(threading.enumerate())
    with forced(path), open_with_threads(3) as dev:
        for place in (dev.replicate, dev.shard):
            (place(np.ones(6000)) * 2 + 1).wait()
        threads = set(threading.enumerate()) - others
        assert sum(each.name == "parallel_device pool" for each in threads) == 2
        clocks = [time.pthread_getcpuclockid(each.ident) for each in threads]
        before = sum(map(time.clock_gettime, clocks))
        time.sleep(0.3)
        assert sum(map(time.clock_gettime, clocks)) - before < 0.03


def test_the_interpreter_serves_while_a_kernel_compiles(monkeypatch):
    pytest.importorskip("llvmlite")
    host, jobs, run = np.arange(6000, dtype=np.float32), [], ThreadPool.run
    monkeypatch.setattr(ThreadPool, "run", lambda *args: jobs.append(1) or run(*args))

    def formula(x):  # No other test has it, so the process has no code for it yet.
        return -(abs(-x) * x - x) / 7 - x * x

    with forced("fused"), open_with_threads(2) as dev:
        monkeypatch.setattr(thresholds, "hot", 1)
        x, gate, fill = dev.replicate(host), threading.Event(), background._fill
        monkeypatch.setattr(background, "_fill", lambda order: gate.wait(PATIENCE) and fill(order))
        for _ in range(20):
            assert_array_equal(formula(x), formula(host))
        assert not dev.stats()["kernels_compiled"] and not jobs
        gate.set()
        background.finish()
        for _ in range(5):
            assert_array_equal(formula(x), formula(host))
        assert dev.stats()["kernels_compiled"] and jobs


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork.")
def test_a_child_that_is_forked_during_a_compilation_can_compile():
    pytest.importorskip("llvmlite")
    result = run_script("""
        import os, signal, threading
        from parallel_device._backends import local
        from parallel_device._compiler.launch import background, engine
        from parallel_device._runtime.thread_pool import ThreadPool
        from parallel_device._thresholds import thresholds

        local.usable_cores, engine._FIRST_SECONDS = lambda: 2, 0
        thresholds.hot, thresholds.largest_lazy, fill = 1, 0, background._fill
        is_compiling, is_forking = threading.Event(), threading.Event()
        background._fill = lambda order: (is_compiling.set(), is_forking.wait(), fill(order))
        os.register_at_fork(before=is_forking.set)
        host = np.arange(2.0**18)

        def repeat(dev, formula):
            x = dev.replicate(host)
            for _ in range(3):
                assert np.array_equal(dev.gather(formula(x)), formula(host))

        with pdev.ParallelDevice(2) as dev:
            repeat(dev, lambda x: x * x + 1)
            assert is_compiling.wait(30)
            if (child := os.fork()) == 0:
                signal.alarm(30)
                jobs, run = [], ThreadPool.run
                ThreadPool.run = lambda *args: jobs.append(1) or run(*args)
                with pdev.ParallelDevice(3) as own:
                    repeat(own, lambda x: x / 3 - x)
                    background.finish()
                    repeat(own, lambda x: x / 3 - x)
                    os._exit(0 if jobs else 1)
            background.finish()
            repeat(dev, lambda x: x * x + 1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr
