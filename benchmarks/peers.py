"""Setting each contender up on two devices or threads. Each runs in a process of its own."""

import atexit
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

DEVICES = 2
OURS = "parallel_device"


class Entry(NamedTuple):
    """A contender, with its inputs already placed."""

    run: Callable[[], Any]
    """Does the work once, and waits for it."""
    to_numpy: Callable[[Any], Any] = np.asarray
    """From what the first `run` returned to what is compared with NumPy's result."""


class Case(NamedTuple):
    title: str
    contenders: dict[str, Callable[[], Entry]]
    expected: Callable[[], Any]
    rtol: float = 0.0
    """The tolerance for parallel_device. Peers, which may round differently, get at least 1e-9."""
    ops: int = 1
    """Times are divided by this."""


def our_device(**options):
    import parallel_device as pdev

    return pdev, pdev.ParallelDevice(DEVICES, **options)


def jax_mesh(x64=True):
    """JAX, its mesh of host devices, and a function that splits rows over them or replicates."""
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={DEVICES}"
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_enable_x64", x64)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))

    def place(array, split=True):
        return jax.device_put(array, jax.sharding.NamedSharding(mesh, jax.P("d") if split else jax.P()))

    return jax, mesh, place


def tensorflow_device():
    """TensorFlow, its ParallelDevice, and a function that splits rows over it."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import tensorflow as tf
    from tensorflow.python.distribute.parallel_device.parallel_device import ParallelDevice

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * DEVICES)
    device = ParallelDevice(components=[f"CPU:{index}" for index in range(DEVICES)])
    return tf, device, lambda array: device.pack([tf.constant(part) for part in np.array_split(array, DEVICES)])


def local_cluster():
    """A client of two worker processes that listen on the loopback interface only."""
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(n_workers=DEVICES, threads_per_worker=1, processes=True, **loopback)
    client = Client(cluster)
    atexit.register(cluster.close)
    atexit.register(client.close)
    return client
