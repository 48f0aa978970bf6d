"""The cost of an op on eight elements a device. To read back is to make one new NumPy array of all the parts."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from .formula_cases import on_cluster
from .peers import DEVICES, OURS, Case, Entry, jax_mesh, local_cluster, our_device, tensorflow_device

OPS = 1000
DATA = np.arange(8.0 * DEVICES)


def _chained(x, step, read=None):
    total = x
    for _ in range(OPS):
        total = total + step
        if read is not None:
            read(total)
    return total


def with_ours(reads, devices=our_device):
    _, dev = devices()
    x = dev.shard(DATA)
    return Entry(lambda: _chained(x, x, dev.gather if reads else None).wait(), dev.gather)


def with_numpy(reads):
    return Entry(lambda: _chained(DATA, DATA))


def with_threads(reads):
    pool, parts = ThreadPoolExecutor(DEVICES), np.array_split(DATA, DEVICES)

    def run():
        totals = parts
        for _ in range(OPS):
            totals = [future.result() for future in [pool.submit(np.add, *pair) for pair in zip(totals, parts)]]
            if reads:
                np.concatenate(totals)
        return totals

    return Entry(run, np.concatenate)


def with_jax(reads):
    x = jax_mesh()[2](DATA)
    return Entry(lambda: _chained(x, x, np.array if reads else None).block_until_ready())


def with_tensorflow(reads):
    _, device, place = tensorflow_device()
    x = place(DATA)

    def run():
        with device:
            total = _chained(x, x)
        return device.unpack(total)

    return Entry(run, np.concatenate)


def with_dask():
    import dask.array as da

    local_cluster()
    x = da.from_array(DATA, chunks=8).persist()
    return Entry(lambda: _chained(x, x).compute())


def _case(title, contenders):
    return Case(title, contenders, lambda: DATA * (OPS + 1), ops=OPS)


_USUAL = {OURS: with_ours, "thread pool": with_threads, "JAX eager": with_jax}
_MORE = {"TensorFlow": with_tensorflow, "NumPy": with_numpy}

CASES = {
    "add": _case("chained add, per op", {name: partial(setup, False) for name, setup in (_USUAL | _MORE).items()}),
    "add-read": _case("add and read back, per op", {name: partial(setup, True) for name, setup in _USUAL.items()}),
    "cluster-add": _case(
        "chained add on a cluster, per op", {OURS: partial(with_ours, False, on_cluster), "Dask array": with_dask}
    ),
}
