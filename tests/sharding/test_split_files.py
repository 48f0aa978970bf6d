"""Files, checkpoints and Dask arrays."""

import io
import os
import signal
import socket
import subprocess
import sys

import numpy
import pytest
from cluster import cluster_client
from numpy.testing import assert_array_equal
from splitting import split, splitting_device, splitting_from

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device._sharding import files, moves
from parallel_device.dask import to_dask

TABLE = numpy.random.default_rng(0).normal(size=(50, 6))
STORED = {"rows": TABLE, "fortran": TABLE.T, "wide": TABLE.reshape(2, 150), "big-endian": TABLE.astype(">f4")}


@pytest.fixture
def nothing_through_the_client(monkeypatch):
    for name in ("gather", "scatter", "scatter_blocks"):
        monkeypatch.setattr(moves, name, None)
    return monkeypatch


@pytest.mark.parametrize("name", STORED)
def test_the_devices_read_and_write_npy_files(dev, tmp_path, nothing_through_the_client, name):
    numpy.save(tmp_path / "in.npy", STORED[name])
    x = np.load(str(tmp_path / "in.npy"))
    assert x.split_axis is not None
    np.save(tmp_path / "out", x[::-1] * 2)
    assert_array_equal(numpy.load(tmp_path / "out.npy"), STORED[name][::-1] * 2, strict=True)


@pytest.mark.parametrize("name", STORED)
def test_a_file_that_the_devices_cannot_see_goes_through_the_client(dev, tmp_path, monkeypatch, name):
    monkeypatch.setattr(files._NpyFile, "_present_stamp", lambda self: object())
    monkeypatch.setattr(files._NpyFile, "_runs", None)
    numpy.save(tmp_path / "in.npy", STORED[name])
    np.save(tmp_path / "out.npy", x := np.load(tmp_path / "in.npy"))
    np.save(buffer := io.BytesIO(), x)
    assert_array_equal(numpy.load(tmp_path / "out.npy"), STORED[name])
    assert buffer.getvalue() == (tmp_path / "out.npy").read_bytes()


def test_a_file_that_was_cut_off_is_refused(dev, tmp_path):
    numpy.save(path := tmp_path / "x.npy", TABLE)
    os.truncate(path, 1000)
    with pytest.raises(ValueError, match=r"read all data|reshape"):
        np.load(path)


def test_a_checkpoint_loads_on_any_devices(dev, tmp_path, gathered):
    pdev.save(path := tmp_path / "state", {"x": split(dev, TABLE, "descending").T, "w": np.ones(3)})
    for device in (pdev.ParallelDevice(2), dev):
        state = pdev.load(path, device)
        assert [isinstance(each, pdev.Array) for each in state.values()] == [True, True]
        assert (state["x"].split_axis is not None) == (device is dev)
        state["x"] += 1
        assert_array_equal(state["x"], TABLE.T + 1)
    assert not gathered()
    damaged = bytearray(path.read_bytes())
    damaged[-100] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(pdev.CheckpointError, match="checksum of 'x'"):
        pdev.load(path, dev)


def test_dask_arrays_go_both_ways_between_the_workers(nothing_through_the_client):
    arrays = pytest.importorskip("dask.array")
    with splitting_device("dask 2") as dev, splitting_from(256):
        client, source = dev._dispatcher.backend.cluster[0], arrays.from_array(TABLE, chunks=(7, 4))
        x = np.asarray(source[source[:, 0] > -9] - source.mean(0))
        chunked = to_dask(x[::-1])
        x += 1
        assert (x.split_axis, chunked.chunks) == (0, ((25, 25), (6,)))
        numpy.testing.assert_allclose(client.compute(chunked).result(), (TABLE - TABLE.mean(0))[::-1], atol=1e-14)
        with pytest.raises(ZeroDivisionError):
            np.array(source.map_blocks(lambda block: 1 // 0, meta=TABLE[:0]))
        held = client.run(lambda: len(sys.modules["parallel_device._sharding.dask_arrays"]._handed_over))
        assert set(held.values()) == {0}


def test_to_dask_takes_any_array():
    pytest.importorskip("dask.array")
    assert_array_equal(to_dask(np.array(TABLE)).compute(scheduler="sync"), TABLE)
    with pytest.raises(TypeError, match="takes an Array"):
        to_dask(TABLE)


SIMULATION = """
import os, signal, sys
import parallel_device as pdev, parallel_device.numpy as np
path, victim = sys.argv[1], int(sys.argv[2])
state = pdev.load(path, pdev.default_device()) if os.path.exists(path) else {"u": np.arange(2e6), "step": 0}
for step in range(state["step"], 6):
    if step == 3 and victim:
        pdev.save(path, {"u": state["u"], "step": step})
        os.kill(victim, signal.SIGKILL)
    state["u"] = (np.roll(state["u"], 1) + state["u"]) / 2
print(len(pdev.default_device()), state["u"].split_axis, repr(float(state["u"][1_000_001])))
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="It kills a worker.")
def test_a_killed_worker_ends_the_script_and_a_checkpoint_resumes_on_fewer(tmp_path):
    def simulate(victim):
        command = [sys.executable, "-c", SIMULATION, tmp_path / "state", str(victim)]
        environment = os.environ | {"PARALLEL_DEVICE": client.scheduler.address}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    with cluster_client(3) as client:
        ended = simulate(next(iter(client.run(os.getpid).values())))
        assert (ended.returncode, ended.stdout) == (1, "")
        assert "DeviceLostError" in ended.stderr
        client.wait_for_workers(3)
        client.cluster.scale(2)
        client.cluster.sync(client.cluster._correct_state)
        assert simulate(0).stdout == "2 0 999998.0\n"


def test_an_address_where_no_scheduler_answers_is_a_bad_value(monkeypatch):
    pytest.importorskip("distributed")
    from parallel_device._api.default import _open
    from parallel_device._backends import registry

    monkeypatch.setattr(registry, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ValueError, match=r"PARALLEL_DEVICE.*No scheduler answered"):
            _open(f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
