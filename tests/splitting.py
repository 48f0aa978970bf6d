"""Devices that share no memory, and tiny arrays that are split over them."""

import contextlib

import fake_cupy
import numpy as np
import pytest
from cluster import cluster_client
from strict_backend import StrictDevice

import parallel_device as pdev
import parallel_device.dask
from parallel_device._thresholds import thresholds
from parallel_device.extend import Device


class SeparateDevice(Device):
    """A plug-in with NumPy's arrays, so it has every function that a Dask worker has, without the round trips."""

    def __init__(self, number):
        self.name = f"separate:{number}"

    def to_device(self, array):
        return array.copy()

    to_host = to_device


@contextlib.contextmanager
def splitting_device(name):
    """The default device for a name such as ``"dask 2"``, with the options of the automatic one."""
    kind, count = name.split()
    with contextlib.ExitStack() as stack:
        if kind == "dask":
            slots = pdev.dask.devices(stack.enter_context(cluster_client(int(count))))
        elif kind == "fake":
            stack.enter_context(fake_cupy.installed())
            slots = [f"cuda:{number}" for number in range(int(count))]
        else:
            slots = list(map(StrictDevice if kind == "strict" else SeparateDevice, range(int(count))))
        fusion = "off" if kind == "fake" else "auto"
        pdev.set_default_device(
            dev := stack.enter_context(pdev.ParallelDevice(slots, fusion=fusion, prompt_errors=True))
        )
        stack.callback(pdev.set_default_device, None)
        yield dev


@contextlib.contextmanager
def splitting_from(size):
    """Within the block, new arrays of this many bytes are split, and pass through the client in several blocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thresholds, "split_bytes", size)
        patch.setattr(thresholds, "block_bytes", 4 * size)
        yield


def _joined(dev, array, axis, cuts):
    return dev.join(dev.pack(np.split(array, cuts, axis)), axis)


LAYOUTS = {
    "even": lambda dev, x: dev.join(dev.shard(x)),
    "uneven": lambda dev, x: _joined(dev, x, 0, [len(x) - 1 - at for at in reversed(range(len(dev) - 1))]),
    "one empty": lambda dev, x: _joined(dev, x, 0, [0, 1][: len(dev) - 1]),
    "last axis": lambda dev, x: dev.join(dev.shard(x, -1), -1),
    "descending": lambda dev, x: dev.join(dev.shard(x[::-1]))[::-1].copy(),
}
"""Ways to split a host array."""


def split(dev, array, layout="even"):
    return LAYOUTS[layout](dev, array) if array.ndim and array.size else pdev.numpy.array(array)
