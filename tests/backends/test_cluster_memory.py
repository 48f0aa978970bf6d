"""Dask workers with a memory limit. Functions here are local, so that they travel by value."""

import os

import numpy as np
import pytest
from cluster import cluster_client
from test_cluster_lifetime import eventually

import parallel_device as pdev
from parallel_device.dask import devices

LIMIT = 500_000_000


@pytest.fixture(scope="module")
def client():
    with cluster_client(1, memory_limit=LIMIT) as client:
        yield client


def pooled_bytes(client):
    def count(dask_worker):
        return sum(agent._state._engine.buffers.free_bytes for agent in dask_worker.state.actors.values())

    return sum(client.run(count).values())


def test_the_pool_stays_well_inside_the_limit(client):
    with pdev.ParallelDevice(devices(client), fusion="blocked") as dev:
        for count in range(2_000_000, 10_000_000, 400_000):
            x = dev.numpy.ones(count)
            y = (x * 2 + 1).wait()
            assert pooled_bytes(client) <= LIMIT / 8
            assert float(y.sum()) == 3 * count
            del x, y


def test_a_crowded_worker_keeps_nothing_for_reuse(client):
    with pdev.ParallelDevice(devices(client), fusion="blocked") as dev:
        x = dev.numpy.ones(2**20)
        kept = [dev.run(np.ones, LIMIT // 2 // 8), (x * 2 + 1).wait()]
        assert pooled_bytes(client) == 0
        assert float(kept[1][0]) == 3


def test_a_paused_worker_is_said_to_lack_memory(client, monkeypatch):
    def pause_at(fraction, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = fraction

    def status():
        return next(iter(client.scheduler_info()["workers"].values()))["status"]

    monkeypatch.setattr("parallel_device._backends.dask.client._START_SECONDS", 0.1)
    client.run(pause_at, 0.01)
    try:
        eventually(lambda: status() == "paused")
        with pytest.raises(pdev.DeviceLostError, match=r"paused it, with \d+ MB .* is 500 MB.* raise memory_limit"):
            pdev.ParallelDevice(devices(client))
    finally:
        client.run(pause_at, 0.8)
        eventually(lambda: status() == "running")


def test_the_loss_of_a_worker_names_its_limit(client):
    with (
        pdev.ParallelDevice(devices(client)) as dev,
        pytest.raises(pdev.DeviceLostError, match=r"limit is 500 MB.* raise memory_limit"),
    ):
        dev.run(os._exit, 1)
