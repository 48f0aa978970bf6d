"""When a CUDA slot waits, and what it keeps alive, on a stand-in for CuPy whose streams can be held up."""

import contextlib
import threading
import weakref

import fake_cupy
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import PATIENCE, is_freed, occupied

import parallel_device as pdev

DATA = np.arange(12.0).reshape(4, 3)


@contextlib.contextmanager
def gpus(*numbers, fusion="off"):
    with fake_cupy.installed(), pdev.ParallelDevice([f"cuda:{each}" for each in numbers], fusion=fusion) as device:
        yield device


@pytest.fixture
def dev():
    with gpus(0) as device:
        yield device


def stream_of(dev, index=0):
    return dev._dispatcher.backend.slots[index]._stream


def placed(dev, data=DATA):
    tensor = dev.shard(data) + 0
    dev.wait(PATIENCE)
    return tensor


@contextlib.contextmanager
def held_up(dev, index=0):
    """What joins a slot's stream inside the block does not start until the block ends."""
    gate = threading.Event()
    stream_of(dev, index).enqueue(gate.wait)
    try:
        yield
    finally:
        gate.set()


def catch_up(dev):
    """Return once every worker has been through all that was dispatched."""
    with occupied(dev):
        pass


def waits_of_worker(dev):
    return stream_of(dev).waits.count(dev._dispatcher.backend.threads[0]._thread)


def test_the_stand_in_shows_a_missing_wait_and_an_early_free():
    stream, source = fake_cupy.Stream(), fake_cupy.asarray(DATA)
    with stream:
        early = source + 1
    assert not np.array_equal(early.get(), DATA + 1)
    stream.synchronize()
    assert_array_equal(early.get(), DATA + 1)
    with stream:
        late = source + 1
    del source
    stream.synchronize()
    assert not np.array_equal(late.get(), DATA + 1)


@pytest.mark.parametrize("fusion", ["off", "auto"])
def test_a_worker_runs_ahead_and_nothing_is_ready_before_its_event(fusion):
    def program(x):
        for _ in range(5):
            x = np.cumsum(x * 2 + DATA[0], axis=1) @ np.eye(3)
            x[:, 0] = 1
        return x

    data = DATA.astype(complex)
    with gpus(0, fusion=fusion) as dev:
        x = placed(dev, data)
        before = waits_of_worker(dev)
        with held_up(dev):
            y = program(x)
            catch_up(dev)
            assert not y.is_ready()
        assert_array_equal(dev.gather(y), program(data))
        assert waits_of_worker(dev) == before


def test_a_batch_takes_one_event(monkeypatch):
    with gpus(0, fusion="auto") as dev:
        x, batches, events = placed(dev, DATA.astype(complex)), [], []
        worker, record = dev._dispatcher.backend.threads[0], fake_cupy.Event.record
        execute = worker._execute
        monkeypatch.setattr(worker, "_execute", lambda batch: (batches.append(len(batch.work)), execute(batch))[1])
        monkeypatch.setattr(fake_cupy.Event, "record", lambda *args: (events.append(None), record(*args)))
        for _ in range(100):
            x = x + 1
        dev.wait(PATIENCE)
        assert len(events) == len(batches) < sum(batches)


def test_a_result_is_ready_while_later_work_is_held_up(dev):
    x = placed(dev)
    with contextlib.ExitStack() as later:
        with held_up(dev):
            first = x + 1
            catch_up(dev)
            later.enter_context(held_up(dev))
            second = first + 1
            catch_up(dev)
        assert_array_equal(dev.gather(first), DATA + 1)
        assert not second.is_ready()
    assert_array_equal(dev.gather(second), DATA + 2)


def test_a_result_is_reported_while_the_worker_is_blocked(dev):
    x = placed(dev)
    with contextlib.ExitStack() as later:
        with held_up(dev):
            y = x + 1
            pending = later.enter_context(occupied(dev))
        assert_array_equal(dev.gather(y), DATA + 1)
        assert not pending.done()


def test_an_input_from_another_stream_lives_until_the_event_and_no_longer(dev):
    x = dev.pack([fake_cupy.asarray(DATA)])
    memory = weakref.ref(x._ref.value.storage.parts[0].data.mem)
    with held_up(dev):
        with occupied(dev):
            y = x[1:] * 2
            del x
        catch_up(dev)
        assert memory() is not None
    assert_array_equal(dev.gather(y), DATA[1:] * 2)
    assert is_freed(memory)


def test_placing_on_an_idle_device_does_not_wait(dev):
    with held_up(dev):
        tensors = dev.shard(DATA), dev.replicate(DATA), dev.pack([DATA])
        catch_up(dev)
    for tensor in tensors:
        assert_array_equal(dev.unpack(tensor + 1)[0].get(), DATA + 1)


def test_a_host_array_that_others_can_read_is_finished_before_they_see_it(dev):
    with occupied(dev):
        x = dev.shard(DATA)
        y = x + 1
    assert_array_equal(dev.gather(y), DATA + 1)
    assert waits_of_worker(dev) > 0
    assert_array_equal(dev.gather(x), DATA)


def test_a_function_gets_finished_arrays_and_puts_finished_ones(dev):
    queue = dev.queue("results")

    def function(array):
        with fake_cupy.Stream():
            assert_array_equal(array.get(), DATA + 1)
        queue.put(array * 2)
        assert release.wait(PATIENCE)

    release = threading.Event()
    dev.start(function, placed(dev) + 1)
    try:
        assert_array_equal(dev.gather(queue.get(PATIENCE)), (DATA + 1) * 2)
    finally:
        release.set()
    dev.wait(PATIENCE)


@pytest.mark.parametrize("numbers", [(0, 0), (0, 1)])
def test_a_collective_waits_for_the_slowest_stream(numbers):
    with gpus(*numbers) as dev:
        x = placed(dev)
        with held_up(dev, 1):
            doubled = x * 2
            catch_up(dev)
            total = pdev.all_reduce(doubled.T)
        for part in dev.unpack(total):
            assert_array_equal(part.get(), 2 * (DATA[:2] + DATA[2:]).T)


def test_a_replay_does_not_wait(dev):
    def program(x):
        return np.cumsum(x * 2, axis=1) + 1

    x, traced = placed(dev), pdev.function(program)
    before = waits_of_worker(dev)
    with held_up(dev):
        y = traced(traced(x))
        catch_up(dev)
        assert not y.is_ready()
    assert_array_equal(dev.gather(y), program(program(DATA)))
    assert waits_of_worker(dev) == before


def test_a_loop_waits_once_for_each_condition(dev):
    start = dev.replicate(1.0) + 0
    dev.wait(PATIENCE)
    before = waits_of_worker(dev)
    end = pdev.while_loop(lambda x: x < 100, lambda x: x * 2 + x - x, start)
    assert float(end) == 128
    assert waits_of_worker(dev) - before == 8


@pytest.mark.parametrize("can_record", [True, False])
def test_a_fault_on_the_gpu_fails_the_steps_behind_it(dev, monkeypatch, can_record):
    def fault(*args):
        raise fake_cupy.CUDARuntimeError("an illegal memory access")

    x = placed(dev)
    stream_of(dev).enqueue(fault)
    if not can_record:
        monkeypatch.setattr(fake_cupy.Event, "record", fault)
    with pytest.raises(fake_cupy.CUDARuntimeError, match="illegal memory access"):
        dev.gather(x + 1)


def test_closing_ends_the_watcher():
    with gpus(0) as dev:
        y = placed(dev) + 1
    assert y.is_ready()
    assert not [thread for thread in threading.enumerate() if "cuda:0" in thread.name]
