"""The limit on BLAS's threads."""

import ctypes
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from support import run_script

from parallel_device._runtime import blas
from parallel_device._runtime.blas import blas_limit


def threads():
    return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}


@pytest.fixture
def four():
    if {each.get("threading_layer") for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"} != {
        "pthreads"
    }:
        pytest.skip("this BLAS has no process-wide limit")
    with threadpoolctl.threadpool_limits(4, "blas"):
        yield


def test_limits_nest_and_never_raise(four):
    with blas_limit(8):
        assert threads() == {4}
        with blas_limit(2):
            with blas_limit(3):
                assert threads() == {2}
            assert threads() == {2}
        assert threads() == {4}


def test_the_last_thread_to_leave_restores_the_limit(four):
    first, second = blas_limit(1), blas_limit(2)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        assert threads() == {1}
        one.submit(first.__exit__).result()
        assert threads() == {2}
        other.submit(second.__exit__).result()
        assert threads() == {4}
        with threadpoolctl.threadpool_limits(3, "blas"):
            assert threads() == {3}


def test_a_limit_that_the_user_sets_meanwhile_stays(four):
    with blas_limit(2):
        threadpoolctl.threadpool_limits(1, "blas")
    assert threads() == {1}


def test_a_forked_child_drops_the_limits_of_other_threads(four):
    result = run_script("""
        import os, threading, threadpoolctl, warnings
        from parallel_device._runtime.blas import blas_limit

        def show():
            print(*{each["num_threads"] for each in threadpoolctl.threadpool_info()}, flush=True)

        threadpoolctl.threadpool_limits(4)
        thread = threading.Thread(target=blas_limit(1).__enter__)
        thread.start()
        thread.join()
        with blas_limit(2):
            if child := os.fork():
                os.waitpid(child, 0)
            show()
        show()
    """)
    assert result.stdout.split() == ["2", "4", "1", "1"], result.stderr


def test_a_per_thread_library_that_is_loaded_later_is_limited_on_the_calling_thread(monkeypatch):
    local, loaded = threading.local(), []

    def set_local(count):
        previous, local.count = getattr(local, "count", 0), count
        return previous

    def get():
        return getattr(local, "count", 0) or 6

    symbols = types.SimpleNamespace(MKL_Get_Max_Threads=get, MKL_Set_Num_Threads_Local=set_local)
    found = types.SimpleNamespace(lib_controllers=loaded, select=lambda user_api: found)
    monkeypatch.setattr(threadpoolctl, "ThreadpoolController", lambda: found)
    monkeypatch.setattr(blas, "_budget", blas.BlasBudget())
    with blas_limit(2):
        assert get() == 6
    loaded.append(types.SimpleNamespace(filepath="mkl", internal_api="mkl", dynlib=symbols))
    monkeypatch.setitem(sys.modules, "uses_mkl", types.ModuleType("uses_mkl"))
    with blas_limit(2), ThreadPoolExecutor(1) as other:
        assert (get(), other.submit(get).result()) == (2, 6)
    assert local.count == 0


@pytest.mark.parametrize(
    ("before", "timeout"),
    [
        ("pass", 19),
        ("os.environ['OPENBLAS_THREAD_TIMEOUT'] = '25'; linked.openblas_read_env()", 25),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start()", 0),
    ],
)
def test_the_default_device_shortens_the_spinning_of_openblas_where_that_is_safe(monkeypatch, before, timeout):
    if not hasattr(ctypes.CDLL(np._core._multiarray_umath.__file__), "openblas_thread_timeout"):
        pytest.skip("NumPy's BLAS is not OpenBLAS.")
    monkeypatch.delenv("OPENBLAS_THREAD_TIMEOUT", raising=False)
    result = run_script(f"""
        import ctypes, os, threading, threadpoolctl
        linked, x = ctypes.CDLL(np._core._multiarray_umath.__file__), np.ones((400, 400))
        {before}
        state = lambda: (dict(os.environ), threadpoolctl.threadpool_info(), (x @ x).sum())
        old = state()
        pdev.default_device()
        print(linked.openblas_thread_timeout(), state() == old)
    """)
    assert (result.stdout, result.stderr) == (f"{timeout} True\n", "")
