"""The core under other threads and finalisers, and the references that it keeps."""

import contextlib
import gc
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from array_programs import Run, assert_same, write_program
from support import IS_FREE_THREADED, PATIENCE, bytes_of_small_objects, tracing_memory

import parallel_device.numpy as np


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def variables_after(module, lines):
    run = Run(module)
    for line in lines:
        run.execute(line)
    return run.variables()


def assert_all_same(got, wanted):
    for name in wanted:
        assert_same(got[name], wanted[name], name)


def test_threads_with_programs_of_their_own(dev, frequent_switches):
    shapes = [(7,), (4400,), (4400,), (40000,), (40000,), (67, 65)]
    programs = [write_program(10 * len(dev) + seed, shape, 40) for seed, shape in enumerate(shapes)]
    barrier = threading.Barrier(len(programs), timeout=PATIENCE)
    warnings.simplefilter("ignore")
    with ThreadPoolExecutor(len(programs)) as threads:
        results = list(threads.map(lambda lines: (barrier.wait(), variables_after(np, lines))[1], programs))
    for got, lines in zip(results, programs):
        assert_all_same(got, variables_after(numpy, lines))
    assert dev._dispatcher.graph.flushes


@pytest.mark.parametrize("size", [8, 4400, 40000])
def test_threads_that_share_an_array_lose_no_write(dev, size, frequent_switches):
    total, own = np.zeros(size), np.zeros(size)

    def work(number):
        for _ in range(100):
            np.add(total, 1, out=total)
            own[number] += 1
            assert (doubled := total * 2)[0] == doubled[-1]
            assert (own + 1)[number] == own[number] + 1

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert_same(total, numpy.full(size, 400.0))
    assert_same(own, numpy.where(numpy.arange(size) < 4, 100.0, 0))


@pytest.mark.skipif(IS_FREE_THREADED, reason="Its collector ignores so low a threshold.")
@pytest.mark.parametrize("size", [8, 4400, 8000])
def test_collections_that_use_arrays_in_the_middle_of_ops(dev, graph, size):
    counter, seen, thread = np.zeros(size), [], threading.current_thread()

    def finalise(phase, _):
        if phase == "start" and threading.current_thread() is thread:
            np.add(counter, 1, out=counter)
            seen.append(counter * 2)
            if len(seen) % 3 == 0:
                seen[-1][0]

    lines, before = write_program(len(dev), (4400,), 40), gc.get_threshold()
    warnings.simplefilter("ignore")
    gc.callbacks.append(finalise)
    gc.set_threshold(5, 10**6, 10**6)
    try:
        got = variables_after(np, lines)
    finally:
        gc.set_threshold(*before)
        gc.callbacks.remove(finalise)
    assert_all_same(got, variables_after(numpy, lines))
    assert seen
    assert [(each[0], each[-1]) for each in seen] == [(2 * turn + 2, 2 * turn + 2) for turn in range(len(seen))]


@pytest.mark.parametrize("size", [8, 4400, 8000])
def test_a_finaliser_that_a_flush_sets_off_may_use_arrays(dev, graph, size):
    other, seen, host = np.ones(size), [], numpy.ones(4400)
    weakref.finalize(host, lambda: seen.extend([(other + 1)[0], other * 3]))
    result = dev.replicate(host, copy=False) * 2
    del host
    assert (graph.ops, seen) == (1, [])
    later = np.ones(4800) + 1
    assert_same(seen[1], numpy.full(size, 3.0))
    assert_same(later, numpy.full(4800, 2.0))
    assert (seen[0], result.tolist()) == (2, [2] * 4400)


def test_a_warning_handler_may_use_arrays(dev, graph):
    x, seen = np.ones(4400), []
    warnings.showwarning = lambda *_: seen.append((x + 1).sum())
    quotient, root = x / 0, np.sqrt(-x)
    assert graph.ops == 3
    later = np.ones(4800) * 3
    assert seen == [8800, 8800]
    assert (quotient[0], numpy.isnan(root[0]), later.sum()) == (numpy.inf, True, 14400)


@pytest.mark.parametrize("dev", [2], indirect=True)
@pytest.mark.parametrize("size", [8, 4400])
def test_ops_leak_nothing(dev, graph, size):
    x, host, number, key = np.ones(size), numpy.ones(size), numpy.float64(1.5), slice(1, None)

    def turns(count):
        for _ in range(count):
            y = np.where(x > number, x * number, host).astype("float32") ** 2
            y[key] += x[key]
            y[y > 1] = 0
            y[0] = x[1]
            np.clip(y, 0, number).reshape(2, -1).T.sum(axis=0)
            np.dot(x, host) * np.cumsum(x) @ np.ones(size, float)  # With no dtype, NumPy itself leaks one.
            for refused in (lambda: x + host[key], lambda: x[size], lambda: x & number):
                with contextlib.suppress(ValueError, IndexError, TypeError):
                    refused()
        dev.wait()
        gc.collect()
        sys._clear_type_cache()  # It keeps the names that NumPy makes to look methods up.
        return [sys.getrefcount(each) for each in (x, x._ref, host, number, key)], sys.getrefcount(host.dtype)

    with tracing_memory():
        counts, dtype_count = turns(70)
        before = bytes_of_small_objects()
        later_counts, later_dtype_count = turns(200)
        assert bytes_of_small_objects() - before < 200 * 24  # Less than one object a turn.
    assert later_counts == counts
    assert abs(later_dtype_count - dtype_count) < 100


def test_arrays_that_die_in_a_cycle_leave_later_views_alone(dev):
    cycle = []
    cycle += [cycle, *[np.ones(2) for _ in range(200)]]
    del cycle
    gc.collect()
    assert {view.shape for view in [np.ones((1, 3)).squeeze() for _ in range(100)]} == {(3,)}
