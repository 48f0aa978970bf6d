"""A Dask cluster of processes that listens only on the loopback interface."""

import contextlib
import logging

import pytest

SETTINGS = {
    "distributed.deploy.lost-worker-timeout": "120s",  # A busy machine restarts one slowly.
    "distributed.worker.multiprocessing-method": "forkserver",  # Workers then need not import Dask again.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}


@contextlib.contextmanager
def cluster_client(workers, **options):
    distributed, dask = pytest.importorskip("distributed"), pytest.importorskip("dask")
    with (
        dask.config.set(SETTINGS),
        distributed.LocalCluster(
            n_workers=workers,
            processes=True,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
