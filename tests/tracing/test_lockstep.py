"""One thread can replay a recording, or make a collective, for all the CPU slots."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from paths import open_with_threads, patient_window
from support import PATIENCE, assert_components

import parallel_device as pdev
from parallel_device._backends import cpu
from parallel_device._thresholds import thresholds
from parallel_device._tracing.replay import lockstep


@pytest.fixture(params=["caller", "worker"])
def leader(request, monkeypatch):
    """Decides who leads, and gives the threads that did."""
    monkeypatch.setattr(thresholds, "inline_seconds", 1e9 if request.param == "caller" else -1.0)
    monkeypatch.setattr(lockstep, "_LONG", 2**40)
    threads, run = set(), lockstep.Lockstep.run

    def spy(*args):
        threads.add(threading.current_thread())
        return run(*args)

    monkeypatch.setattr(lockstep.Lockstep, "run", spy)
    return request.param, threads


def sgd(params, x, y):
    with pdev.GradientTape() as tape:
        w1, b1, w2 = params
        loss = pdev.all_reduce(((np.tanh(x @ w1 + b1) @ w2 - y) ** 2).sum())
    pdev.assign(params, [each - 1e-4 * grad for each, grad in zip(params, tape.gradient(loss, params))])
    return loss


@pytest.mark.parametrize(("count", "batch"), [(1, 64), (2, 64), (2, 700), (3, 2), (3, 500)])
def test_training_gives_the_bits_of_eager(leader, count, batch):
    rng = np.random.default_rng(0)
    weights = [0.1 * rng.standard_normal(shape, np.float32) for shape in [(600, 256), (256,), (256, 4)]]
    with patient_window(), open_with_threads(count) as dev:
        traced = pdev.function(sgd)
        own, other = ([pdev.Variable(dev.replicate(each)) for each in weights] for _ in range(2))
        for _ in range(3):
            data = dev.shard((rng.random((batch, 600), np.float32), rng.random((batch, 4), np.float32)))
            dev.wait()
            assert float(traced(own, *data)) == float(sgd(other, *data))
        assert [np.asarray(each).tobytes() for each in own] == [np.asarray(each).tobytes() for each in other]
    assert count == 1 or [each is threading.main_thread() for each in leader[1]] == [leader[0] == "caller"]


@pytest.mark.parametrize("length", [4, 2**16])
def test_an_error_names_its_slot_and_leaves_variables_alone(leader, length):
    with open_with_threads(3) as dev, np.errstate(all="raise"):
        total = pdev.Variable(dev.replicate(np.zeros(length)))
        step = pdev.function(lambda x: total.assign_add(pdev.all_reduce(np.log(x))))
        step(dev.pack([np.full(length, value) for value in (2.0, -1.0, 2.0)]))
        status = dev.wait_status()
        assert (status.device_index, type(status.error)) == (1, FloatingPointError)
        step(dev.pack([np.full(length, 2.0)] * 3))
        np.testing.assert_array_equal(np.asarray(total), np.full(length, np.log(2.0)) * 3)


def test_a_write_spares_whoever_still_holds_the_old_value(leader):
    def update(w, x):
        x *= 2
        w += pdev.all_reduce(x)

    data = np.arange(2.0**17)
    with open_with_threads(2) as dev:
        w, x, step = dev.replicate(data), dev.pack([data, data]), pdev.function(update)
        step(w, x)
        before = np.asarray(w)
        step(w, x)
        np.testing.assert_array_equal(np.asarray(w), 13 * data)
        np.testing.assert_array_equal(dev.unpack(x), [4 * data] * 2)
        np.testing.assert_array_equal(before, 5 * data)


class WatchedMutex:
    """An execution mutex that tells when its worker has gone as far as it can: it is shut out, or has run a batch."""

    def __init__(self):
        self.lock, self.has_stopped = threading.Lock(), threading.Event()
        self.acquire, self.release = self.lock.acquire, self.lock.release

    def __enter__(self):
        if self.lock.locked():
            self.has_stopped.set()
        self.lock.acquire()

    def __exit__(self, *error):
        self.lock.release()
        self.has_stopped.set()


@contextlib.contextmanager
def interleaved(dev, moment, rival, x):
    """When the leader calls the method `moment`, another thread calls `rival`, and the second worker gets its turn."""
    mutex, resume = WatchedMutex(), getattr(*moment)
    with ThreadPoolExecutor(1) as other, pytest.MonkeyPatch.context() as patch:

        def pause(*args):
            patch.setattr(*moment, resume)
            other.submit(rival, dev, x)
            assert mutex.has_stopped.wait(PATIENCE)
            return resume(*args)

        dev.wait()
        dev._dispatcher.backend.threads[1].execution_mutex = mutex
        patch.setattr(thresholds, "inline_seconds", 1e9)
        patch.setattr(*moment, pause)
        with patient_window():
            yield
    assert mutex.has_stopped.is_set()


def fails(dev, x):
    dev.start(lambda: 1 / 0)


def overwrites(dev, x):
    x *= 0
    x.wait()


BEFORE_INPUTS, AFTER_INPUTS = (cpu.CpuBackend, "_run_together"), (lockstep.Lockstep, "run")


@pytest.mark.parametrize("rival", [fails, overwrites])
@pytest.mark.parametrize(
    ("call", "moment"),
    [
        (pdev.all_reduce, BEFORE_INPUTS),
        (pdev.function(lambda x: pdev.all_reduce(x * 2) / 2), BEFORE_INPUTS),
        (pdev.function(lambda x: pdev.all_reduce(x * 2) / 2), AFTER_INPUTS),
    ],
)
def test_another_threads_op_waits_while_a_caller_leads(call, moment, rival):
    data = np.arange(2.0**16)
    with open_with_threads(2) as dev:
        x = dev.pack([data, 2 * data])
        with interleaved(dev, moment, rival, x):
            assert_components(call(x), *[3 * data] * 2)
        assert type(dev.wait_status().error) is (ZeroDivisionError if rival is fails else type(None))
        assert_components(x, *([data, 2 * data] if rival is fails else [0 * data] * 2))
