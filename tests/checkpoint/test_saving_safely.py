"""Checkpoints beside other threads, odd paths and large data."""

import os
import threading
import tracemalloc

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_array_equal
from support import ROOT, tracing_memory

import parallel_device as pdev
from parallel_device._checkpoint import file, places, tree


def test_a_checkpoint_is_one_moment(dev, tmp_path, monkeypatch):
    state, read = [pdev.Variable(dev.replicate(0.0)), pdev.Variable(dev.pack([0.0, 0.0]))], tree.read

    def read_beside_an_update(*args):
        thread = threading.Thread(target=lambda: pdev.assign(state, [each + 1 for each in state]))
        thread.start()
        thread.join()
        return read(*args)

    monkeypatch.setattr(tree, "read", read_beside_an_update)
    pdev.save(tmp_path / "state", state)
    assert [dev.gather(each).sum() for each in pdev.load(tmp_path / "state", dev)] == [0, 0]
    assert float(state[0]) == 2


def test_a_host_array_that_changes_meanwhile_spoils_no_file(dev, tmp_path, monkeypatch):
    host = np.zeros(3)
    pdev.save(tmp_path / "state", host)
    monkeypatch.setattr(file, "replace", lambda *args: host.fill(1) or places.replace(*args))
    with pytest.raises(RuntimeError, match="changed while"):
        pdev.save(tmp_path / "state", host)
    assert_array_equal(pdev.load(tmp_path / "state", dev), np.zeros(3))


@pytest.mark.parametrize("place", ["replicate", "shard"])
def test_tied_variables_stay_tied(dev, tmp_path, place):
    tied, other = (pdev.Variable(getattr(dev, place)(np.ones(2))) for _ in range(2))
    pdev.save(tmp_path / "state", [tied, other, {"again": tied}])
    first, second, rest = pdev.load(tmp_path / "state", dev)
    assert rest["again"] is first is not second
    assert any(name.startswith("2/again") for name in pdev.CheckpointReader(tmp_path / "state").shapes)


def test_a_scalar_stays_one(dev, tmp_path):
    pdev.save(tmp_path / "state", [dev.numpy.ones(3).sum(), dev.shard(np.ones(4)).sum(), dev.replicate(3.0)])
    for loaded, is_scalar in zip(pdev.load(tmp_path / "state", dev), [True, True, False], strict=True):
        other = loaded
        other += 1
        assert (other is not loaded) == is_scalar


def test_the_version_2_file_loads(dev):
    state = pdev.load(ROOT / "tests" / "data" / "version2.safetensors", dev)
    assert state["w"] is state["tied"]
    assert (str(state["w"].dtype), np.asarray(state["w"]).astype(float).tolist()) == ("bfloat16", [1, 2])
    assert float(state["loss"]) == 3 and state["loss"]._spec().scalar


def test_saving_and_loading_make_no_second_copy(dev, tmp_path):
    data = np.ones((2**11, 2**11))
    state = [dev.replicate(data).T, pdev.Variable(dev.shard(data))]
    dev.wait()
    with tracing_memory():
        pdev.save(tmp_path / "state", state)
        assert tracemalloc.get_traced_memory()[1] < 0.6 * data.nbytes
        loaded = pdev.load(tmp_path / "state", dev)
        dev.wait()
        assert tracemalloc.get_traced_memory()[1] < 2.2 * data.nbytes
    loaded[0] += 1
    assert float(loaded[0][0, 0]) == 2


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_and_kept(dev, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for call in (lambda: pdev.save(pipe, 1), lambda: pdev.load(pipe, dev)):
        with pytest.raises(ValueError, match="regular file"):
            call()
    assert pipe.is_fifo()


def test_readers_in_memory_have_positions_of_their_own(tmp_path):
    pdev.save(url := f"memory://{tmp_path.name}/state", np.arange(3))
    with places.open_file(url) as first, places.open_file(url) as second:
        assert first.read(20) == second.read(20)
    fsspec.filesystem("memory").rm(url)


class Forgetful(MemoryFileSystem):
    """Like an object store, each instance remembers what it has seen of a file."""

    def _open(self, path, mode="rb", **options):
        opened = super()._open(path, mode, **options)
        return self.dircache.setdefault(path, opened) if mode == "rb" else opened


def test_a_file_that_is_saved_again_is_read_afresh(dev):
    fsspec.register_implementation("forgetful", Forgetful, clobber=True)
    for length in (1, 100):
        pdev.save("forgetful://state", np.ones(length))
        assert len(pdev.load("forgetful://state", dev)) == length
