"""Kernels that are kept on disk: what a second process finds, and what a bad folder or entry costs."""

import os
import sys

import numpy as np
import pytest
from support import run_script

from parallel_device._compiler import disk_cache

PROGRAM = """
    import sys
    pdev._thresholds.thresholds.hot = pdev._thresholds.thresholds.largest_lazy = 0
    host = np.linspace(1, 2, 2**18).reshape(-1, 8)
    def formula(x):
        return (np.exp(x * 2 + 1) * x - 3).sum(axis=0)
    with pdev.ParallelDevice(2) as dev:
        x = dev.replicate(host)
        assert all(np.array_equal(formula(x), formula(host)) for _ in range(3))
        print(dev.stats()["kernels_compiled"] > 0)
    print("made IR" * ("parallel_device._compiler.codegen.object_code" in sys.modules))
"""
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Modes say nothing of other users there.")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def builds_ir():
    result = run_script(PROGRAM)
    assert result.stdout.startswith("True") and not result.stderr, result.stderr
    return "made IR" in result.stdout


def test_a_second_process_builds_no_ir_unless_an_entry_is_damaged(folder):
    assert [builds_ir(), builds_ir()] == [True, False]
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert [builds_ir(), builds_ir()] == [True, False]


def test_an_entry_is_for_one_signature_and_one_processor(folder):
    disk_cache.store((np.add, 1), "here", b"code")
    assert disk_cache.load((np.add, 1), "here") == b"code"
    assert disk_cache.load((np.add, 1), "there") is disk_cache.load((np.add, 2), "here") is None
    (path,) = folder.iterdir()
    path.rename(disk_cache._path_of((np.add, 2)))
    assert disk_cache.load((np.add, 2), "here") is None


def test_ufuncs_of_one_name_have_entries_of_their_own(folder):
    disk_cache.store((np.exp2,), "", b"code")
    assert disk_cache.has((np.exp2,)) and not disk_cache.has((pytest.importorskip("scipy.special").exp2,))


@posix_only
@pytest.mark.parametrize("shared", ["folder", "file"])
def test_what_others_can_write_is_not_loaded(folder, shared):
    disk_cache.store(1, "", b"code")
    (folder if shared == "folder" else next(folder.iterdir())).chmod(0o777)
    assert disk_cache.load(1, "") is None


@pytest.mark.parametrize("setting", ["", "file/kernels"])
def test_no_folder_is_no_error(tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(disk_cache.VARIABLE, setting)
    (tmp_path / "file").touch()
    disk_cache.store(1, "", b"code")
    assert disk_cache.load(1, "") is None and os.listdir() == ["file"]


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 3500)
    for number in range(3):
        disk_cache.store(number, "", bytes(1000))
        os.utime(disk_cache._path_of(number), (number, number))
    (folder / "notes.txt").write_bytes(bytes(9000))
    disk_cache.load(0, "")
    disk_cache.store(3, "", bytes(1000))
    assert list(map(disk_cache.has, range(4))) == [True, False, True, True] and (folder / "notes.txt").exists()
