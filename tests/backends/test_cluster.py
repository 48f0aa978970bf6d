"""What only a cluster can show. Functions here are local, so that they travel by value."""

import gc
import os
import signal
import sys
import threading
import time
import traceback

import numpy as np
import pytest
from cluster import cluster_client
from numpy.testing import assert_allclose, assert_array_equal
from support import PATIENCE, ROOT, assert_components, run_python

import parallel_device as pdev
from parallel_device.dask import devices

WORKERS = 3
REPORTED_WITHIN = 10
DATA = np.arange(24.0).reshape(8, 3)

needs_signals = pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="This needs POSIX signals.")


@pytest.fixture(scope="module")
def shared_client():
    with cluster_client(WORKERS) as client:
        yield client


@pytest.fixture
def client(shared_client):
    """The cluster, once the nannies have replaced any worker that a test killed."""
    shared_client.wait_for_workers(WORKERS, PATIENCE)
    return shared_client


@pytest.fixture
def dev(client):
    with pdev.ParallelDevice(devices(client)[:2]) as device:
        yield device


def process_ids(dev):
    return dev.gather(dev.run(os.getpid)).tolist()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_each_device_is_another_process(client, dev):
    assert len({os.getpid(), *process_ids(dev)}) == 3
    assert repr(devices(client)[0]) == f"<Device {dev.devices[0]}>"


def test_what_cannot_work_is_refused(client):
    with pytest.raises(ValueError, match="cannot be in one"):
        pdev.ParallelDevice(["cpu:0", devices(client)[0]])
    with pytest.raises(TypeError, match="Client"):
        devices(client.scheduler.address)


def test_one_worker_may_serve_two_slots_and_a_cluster_may_be_nested(client, dev):
    with pdev.ParallelDevice(devices(client)[:1] * 2) as twice, pdev.ParallelDevice([dev, twice]) as outer:
        assert int(pdev.all_reduce(twice.device_ids)) == 1
        total = pdev.all_reduce(outer.pack([dev.device_ids, twice.device_ids * 10]))
        assert_components(outer.unpack(total)[0], 0, 11)


def test_a_remote_exception_keeps_its_type_traceback_and_cause(dev):
    class OddError(Exception):
        def __init__(self, code, *, hint):
            super().__init__(f"code {code}")
            self.hint = hint

    def innermost():
        raise OddError(7, hint="try again") from KeyError("cause")

    with pytest.raises(OddError, match="code 7") as caught:
        dev.run(lambda: pdev.device_index() and innermost())
    assert (caught.value.hint, type(caught.value.__cause__)) == ("try again", KeyError)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "innermost"
    assert dev.devices[1] in caught.value.__notes__[0]


def test_an_unpicklable_exception_keeps_its_name_text_and_traceback(dev):
    def fail():
        error = LookupError("held a lock")
        error.lock = threading.Lock()
        raise error

    with pytest.raises(Exception, match="held a lock") as caught:
        dev.run(fail)
    assert type(caught.value).__name__ == "LookupError"
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "fail"


def test_slots_travel_along_the_chain_and_one_that_cannot_is_left_out(dev):
    def chained():
        try:
            np.ones(2).sum(axis=4)
        except ValueError as cause:
            raise RuntimeError("outer") from cause

    def holding_a_lock():
        error = np.exceptions.AxisError(4, 1)
        error.ndim = threading.Lock()
        raise error

    with pytest.raises(RuntimeError, match="outer") as caught:
        dev.run(chained)
    assert "axis 4 is out of bounds" in str(caught.value.__cause__)
    with pytest.raises(np.exceptions.AxisError):
        dev.run(holding_a_lock)


def test_what_cannot_travel_fails_only_its_op(dev):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    lock = threading.Lock()
    with pytest.raises(TypeError, match="must be picklable"):
        dev.run(lambda: lock.locked())
    with pytest.raises(ValueError, match="could not be unpickled"):
        dev.run(id, Unloadable())
    with pytest.raises(TypeError, match="pickle"):
        dev.run(lambda: {threading.Lock(): 1})
    outbox = dev.queue("outbox")
    with pytest.raises(TypeError, match="pickle"):
        dev.run(lambda: outbox.put({threading.Lock(): 1}))
    assert int(pdev.all_reduce(dev.device_ids)) == 1


def test_errstate_and_builtin_errors_travel(dev):
    x = dev.shard(DATA)
    with np.errstate(divide="raise"):
        failed = 1 / x
    with pytest.raises(FloatingPointError):
        failed.wait()
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.inv(x[:3] * 0).wait()
    with pytest.raises(np.exceptions.AxisError, match="axis 5 is out of bounds"):
        dev.run(np.sum, x, axis=5)


def test_queue_errors_reach_a_remote_function(dev):
    queue = dev.queue("empty")
    with pytest.raises(pdev.DeadlineExceededError, match="empty"):
        dev.run(queue.get, 0)
    queue.put(pdev.op(lambda a: a[9])(dev.device_ids))
    with pytest.raises(IndexError):
        dev.run(queue.get)


def test_closing_releases_a_remote_function_and_frees_the_workers(client):
    def agents(dask_worker):
        return len(dask_worker.state.actors)

    with pdev.ParallelDevice(devices(client)) as dev:
        x, queue = (dev.shard(DATA) + 1).wait(), dev.queue("never")
        pending = dev.start(lambda: len(list(queue)))
    assert pending.done()
    with pytest.raises(pdev.DeviceClosedError, match="Gather before closing"):
        dev.gather(x)
    eventually(lambda: not any(client.run(agents).values()))


def test_worker_memory_is_flat_over_5000_ops(dev):
    def usage():
        gc.collect()
        return psutil.Process().memory_info().rss, sys.getallocatedblocks()

    def churn(x, rounds):
        for _ in range(rounds):
            for _ in range(98):
                x = x + 1
            x = pdev.all_reduce(pdev.op(np.copy)(x), "max").wait()
        return x

    psutil = pytest.importorskip("psutil")
    x = churn(dev.replicate(np.zeros(4000)), 5)
    readings = [dev.gather(dev.run(usage))]
    for _ in range(10):
        x = churn(x, 5)
        readings.append(dev.gather(dev.run(usage)))
    sizes, blocks = np.diff(readings, axis=0).transpose(1, 0, 2)
    assert_array_equal(x, np.full(4000, 55 * 98))
    assert sizes.sum(axis=0).max() < 30e6  # The results come to 160 MB.
    # A leak shows in every stretch of 500 ops. Dask's own caches, such as its profiler's, fill in a few bursts.
    assert np.median(blocks, axis=0).max() < 400


def test_a_large_all_reduce_sends_about_two_arrays_per_worker(client):
    def bytes_sent(x):
        import pickle

        from parallel_device._backends.dask.group import Transport

        sizes, send = [], Transport.send
        Transport.send = lambda *message: sizes.append(len(pickle.dumps(message[1:]))) or send(*message)
        try:
            return pdev.all_reduce(x), sum(sizes)
        finally:
            Transport.send = send

    data = np.arange(100_000.0)
    with pdev.ParallelDevice(devices(client)) as dev:
        total, sent = dev.run(bytes_sent, dev.replicate(data))
        assert_components(total, *[data * WORKERS] * WORKERS)
        assert_allclose(dev.gather(sent) / data.nbytes, 2 * (WORKERS - 1) / WORKERS, rtol=0.02)


@pytest.mark.slow
def test_the_heat_example_gives_the_local_result(client, tmp_path):
    pytest.importorskip("matplotlib")
    flags = "--size", 24, "--steps", 100, "--scheduler", client.scheduler.address
    run = run_python(ROOT / "examples/heat.py", *flags, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert f"on {WORKERS} devices" in run.stdout
    assert "The results are identical." in run.stdout


@pytest.mark.slow
def test_the_training_example_gives_the_local_result(client, tmp_path):
    for module in ("matplotlib", "safetensors", "sklearn", "tqdm"):
        pytest.importorskip(module)
    weights = []
    for name, flags in {"local": ("--devices", WORKERS), "remote": ("--scheduler", client.scheduler.address)}.items():
        run = run_python(ROOT / "examples/train_digits.py", "--epochs", 1, "--checkpoint", name, *flags, cwd=tmp_path)
        assert run.returncode == 0, run.stderr
        weights.append(pdev.CheckpointReader(tmp_path / name).read("params/w1"))
    assert_allclose(*weights, rtol=1e-9, atol=1e-12)


@needs_signals
@pytest.mark.parametrize("moment", ["op", "collective", "idle"])
def test_a_killed_worker_is_reported_and_the_survivors_resume(client, moment, tmp_path):
    slots = devices(client)
    with pdev.ParallelDevice(slots) as dev:
        pids, entered = process_ids(dev), dev.queue("entered")
        x = dev.shard(DATA) + 1
        pdev.save(tmp_path / "state", {"x": x})

        def work():
            entered.put(0)
            if moment == "op" and pdev.device_index() == 1:
                time.sleep(600)
            while moment == "collective":
                pdev.all_reduce(np.ones(50_000))
            pdev.barrier()

        pending = dev.start(work)
        entered.get(PATIENCE)
        if moment == "idle":
            pending.join(PATIENCE)
        os.kill(pids[1], signal.SIGKILL)
        began = time.monotonic()
        while (status := dev.wait_status(REPORTED_WITHIN)).ok:
            assert time.monotonic() < began + REPORTED_WITHIN
            time.sleep(0.01)
        assert (status.code, status.device) == (pdev.StatusCode.UNAVAILABLE, dev.devices[1])
        assert dev.devices[1] in status.message
        for use in (lambda: dev.gather(x), lambda: pdev.all_reduce(x.sum()).wait(REPORTED_WITHIN)):
            with pytest.raises(pdev.DeviceLostError):
                use()
    eventually(lambda: dev.devices[1].removeprefix("dask:") not in client.nthreads())
    with pytest.raises(pdev.DeviceLostError, match="has left"):
        pdev.ParallelDevice(slots)
    with pdev.ParallelDevice(slots[::2]) as survivors:
        x = pdev.load(tmp_path / "state", survivors, reshard_axis=0)["x"]
        assert_components(x, *np.array_split(DATA + 1, 2))
        assert float(pdev.global_reduce(x, "sum")) == (DATA + 1).sum()


@needs_signals
def test_a_stopped_worker_trips_the_collective_timeout(client):
    with pdev.ParallelDevice(devices(client)[:2], collective_timeout=0.3) as dev:
        pid, x = process_ids(dev)[1], dev.numpy.ones(100_000).wait()
        os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(pdev.DeadlineExceededError, match=f"{dev.devices[1]} did not reach all_reduce"):
                pdev.all_reduce(x).wait(PATIENCE)
        finally:
            os.kill(pid, signal.SIGCONT)


def test_a_slow_worker_trips_the_timeout_and_is_not_lost(client, tmp_path):
    def dawdle():
        while pdev.device_index() and not (tmp_path / "gave up").exists():
            time.sleep(0.01)
        try:
            pdev.barrier()
        finally:
            (tmp_path / "gave up").touch()

    with pdev.ParallelDevice(devices(client)[:2], collective_timeout=0.1) as dev:
        with pytest.raises(pdev.DeadlineExceededError, match="did not reach barrier"):
            dev.run(dawdle)
        assert_components(dev.device_ids + 1, 1, 2)


def test_closing_the_client_first_loses_the_device_and_stops_its_threads(client):
    def device_threads():
        return sum(thread.name.startswith("parallel_device") for thread in threading.enumerate())

    other = type(client)(client.scheduler.address, set_as_default=False)
    with pytest.raises(ValueError, match="same client"):
        pdev.ParallelDevice([devices(client)[0], devices(other)[1]])
    with pdev.ParallelDevice(devices(other)[:2]) as dev:
        entered, never = dev.queue("entered"), dev.queue("never")
        pending = dev.start(lambda: entered.put(0) or never.get())
        entered.get(PATIENCE)
        other.close()
        with pytest.raises(pdev.DeviceLostError):
            pending.join(PATIENCE)
    eventually(lambda: not any(client.run(device_threads).values()))
