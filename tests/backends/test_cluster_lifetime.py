"""A cluster lasts as long as a device needs it. Functions here are local, so that they travel by value."""

import os
import signal
import time

import pytest
from cluster import cluster_client
from support import PATIENCE, ROOT, run_script

import parallel_device as pdev
from parallel_device.dask import devices


@pytest.fixture(scope="module")
def client():
    with cluster_client(2) as client:
        client.direct_to_workers = False  # The route that a scheduler on another machine gets.
        yield client


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_idle(client):
    """By the check behind ``idle_timeout``, whose first call only notes that tasks have changed."""
    return client.run_on_scheduler(lambda dask_scheduler: any([dask_scheduler.check_idle() for _ in range(2)]))


def spare_workers(client):
    """Those that ``adapt()`` would stop, to get down to none."""
    return set(client.sync(client.scheduler.workers_to_close, target=0))


def tasks_on_workers(client):
    return sum(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values())


def test_dask_keeps_a_worker_until_its_last_device_closes(client):
    used, unused = devices(client)
    with pdev.ParallelDevice([used]):
        pdev.ParallelDevice([used]).close()
        eventually(lambda: spare_workers(client) == {unused.address})
        assert not is_idle(client)
        assert client.submit(abs, -3, workers=[used.address]).result(PATIENCE) == 3  # Its only thread is free.
    eventually(lambda: is_idle(client) and len(spare_workers(client)) == 2 and not tasks_on_workers(client))


def test_a_client_that_goes_away_lets_its_workers_go(client):
    other = type(client)(client.scheduler.address, set_as_default=False)
    dev = pdev.ParallelDevice(devices(other))
    other.close()
    eventually(lambda: is_idle(client) and not tasks_on_workers(client))
    with pytest.raises(pdev.DeviceLostError), dev:
        dev.run(os.getpid)


def test_calls_through_the_scheduler_share_connections(client):
    with pdev.ParallelDevice(devices(client)[:1]) as dev:
        pool = client.cluster.scheduler.rpc
        seen = set()
        for number in range(20):
            assert dev.gather(dev.device_ids + number).tolist() == [number]
            seen |= {comm for comms in list(pool.available.values()) for comm in list(comms)}
        assert 0 < len(seen) < 10


def test_pending_ops_finish_at_exit_though_dask_was_imported_later(tmp_path):
    """The arrays are so large that Dask would hand them to a thread pool, which Python stops first."""
    result = run_script(f"""
        import pathlib, sys, threading
        sys.path.append({str(ROOT / "tests")!r})
        from cluster import cluster_client
        from parallel_device.dask import devices

        assert "distributed" not in sys.modules
        left_open = cluster_client(1)
        dev = pdev.ParallelDevice(devices(left_open.__enter__()))
        folder = pathlib.Path({str(tmp_path)!r})

        def finish(x):
            (folder / "result").write_text(str(x.sum()))
            raise ValueError(x)

        def start_at_exit():
            threading.main_thread().join()
            dev.start(finish, dev.replicate(np.ones(2_000_000)))

        threading.Thread(target=start_at_exit).start()
    """)
    assert (tmp_path / "result").read_text() == "2000000.0"
    assert "ValueError: [1. 1. 1." in result.stderr
    assert "DeviceLostError" not in result.stderr


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="This needs POSIX signals.")
def test_a_lost_worker_leaves_no_task_that_waits_for_it(client):
    with pdev.ParallelDevice(devices(client)[:1]) as dev:
        os.kill(dev.gather(dev.run(os.getpid)).item(), signal.SIGKILL)
        eventually(lambda: not dev.wait_status(PATIENCE).ok)
        eventually(lambda: is_idle(client))
