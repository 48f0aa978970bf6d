"""Traced functions and loops on a cluster."""

import gc
import os
import pickle
import signal

import numpy as np
import pytest
from cluster import cluster_client
from numpy.testing import assert_allclose
from support import PATIENCE

import parallel_device as pdev
from parallel_device._backends.dask.link import Link
from parallel_device.dask import devices


@pytest.fixture(scope="module")
def client():
    with cluster_client(2) as client:
        yield client


@pytest.fixture
def dev(client):
    client.wait_for_workers(2, PATIENCE)
    with pdev.ParallelDevice(devices(client)) as device:
        yield device


@pytest.fixture
def traffic(monkeypatch):
    """The messages to the workers, and their news."""
    messages, call = [], Link._call

    def noted(link, method, content=None, *args):
        messages.extend(content if method == "receive" else ())
        reply = call(link, method, content, *args)
        messages.extend(reply[0] if method == "poll" else ())
        return reply

    monkeypatch.setattr(Link, "_call", noted)
    return messages


def conjugate_gradients(b, tolerance):
    def dot(u, v):
        return pdev.all_reduce(u @ v)

    def turn(state):
        x, r, p, rs, turns = state
        padded = pdev.halo(p, 1)
        product = 2.1 * p - padded[2:] - padded[:-2]
        alpha = rs / dot(p, product)
        r = r - alpha * product
        return x + alpha * p, r, r + dot(r, r) / rs * p, dot(r, r), turns + 1

    x, *_, turns = pdev.while_loop(lambda state: state[3] > tolerance, turn, (b * 0, b, b, dot(b, b), 0))
    return x, turns


def test_a_loop_sends_the_client_nothing_for_each_turn(dev, traffic):
    b = np.random.default_rng(0).random(200)
    x, turns = conjugate_gradients(dev.shard(b), 1e-20)
    assert int(turns) > 60
    assert sum(message[0] not in ("free", "forget") for message in traffic) < 40
    assert_allclose(dev.gather(x), np.linalg.solve(2.1 * np.eye(200) - np.eye(200, k=1) - np.eye(200, k=-1), b))


def test_a_worker_keeps_a_recording_until_the_client_drops_it(dev, traffic):
    table = np.arange(10_000.0)

    @pdev.function
    def long(x):
        for number in range(100):
            x = x * 0.5 + number
        return x + (x.sum() * table).max()

    x = long(dev.shard(np.ones(4))).wait()
    assert [message[0] for message in traffic].count("keep") == len(dev)
    traffic.clear()
    long(x).wait()
    assert len(pickle.dumps([message for message in traffic if message[0] in ("run", "keep", "put")])) < 2000
    del long
    gc.collect()
    (x + 1).wait()
    assert [message[0] for message in traffic].count("forget") == len(dev)


def test_leaving_on_an_exception_ends_an_endless_loop(client):
    with pytest.raises(pdev.DeadlineExceededError), pdev.ParallelDevice(devices(client)) as dev:
        endless = pdev.while_loop(lambda x: x >= 0, lambda x: x + 1, dev.replicate(0.0))
        endless.wait(0.2)
    assert endless.is_ready()


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="This needs POSIX signals.")
@pytest.mark.parametrize("body", [lambda x: x + 1, lambda x: pdev.all_reduce(x, "max") + 1], ids=["apart", "together"])
def test_a_killed_worker_ends_a_loop(dev, body):
    pids, entered = dev.gather(dev.run(os.getpid)).tolist(), dev.queue("entered")
    dev.start(entered.put, 0)
    endless = pdev.while_loop(lambda x: x >= 0, body, dev.replicate(0.0))
    entered.get(PATIENCE)
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(pdev.DeviceLostError):
        endless.wait(PATIENCE)
    dev.wait_status()
