"""What the tests share."""

import contextlib
import gc
import json
import subprocess
import sys
import sysconfig
import textwrap
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from parallel_device._compiler.launch import background

ROOT = Path(__file__).parents[1]
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
needs_quick_mypy = pytest.mark.skipif(IS_FREE_THREADED, reason="Here mypy takes minutes to give the same answer.")
PATIENCE = 30
"""Seconds after which something that should happen at once counts as a hang."""


def is_freed(reference):
    """Free-threaded Python leaves what one thread drops to the thread that made it, or to the next collection."""
    if IS_FREE_THREADED:
        gc.collect()
    return reference() is None


@contextlib.contextmanager
def tracing_memory():
    """`tracemalloc` sees every thread, so the compiler first does its imports, and what earlier tests left to it."""
    background._load_compiler()
    background.finish()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def bytes_of_small_objects():
    """What is traced and alive, without large blocks: Python's table of names grows by megabytes, at any moment."""
    gc.collect()
    return sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.size < 2**18)


def assert_components(tensor, *expected):
    """Each device holds exactly its entry of `expected`. Dtypes count where that is a NumPy value."""
    for component, wanted in zip(tensor.device.unpack(tensor), expected, strict=True):
        assert component.shape == np.shape(wanted)
        np.testing.assert_array_equal(component, wanted, strict=hasattr(wanted, "dtype"))


@contextlib.contextmanager
def occupied(dev):
    """Every worker is inside a function for the length of the block, so ops queue up behind it."""
    entered, done = threading.Semaphore(0), threading.Event()

    def stay():
        entered.release()
        done.wait(PATIENCE)

    pending = dev.start(stay)
    try:
        for _ in range(len(dev)):
            assert entered.acquire(timeout=PATIENCE)
        yield pending
    finally:
        done.set()


@contextlib.contextmanager
def counted_passes(dev, folder):
    """Gives a list that, after the block, names each pass over memory that the first device made in it."""
    passes = []
    with dev.profile(folder / "passes.json"):
        yield passes
    events = json.loads((folder / "passes.json").read_text())["traceEvents"]
    passes += [each["name"] for each in events if each["ph"] == "X" and each["tid"] == 1 and each["name"] != "stay"]


def run_python(*args, cwd=None):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=290, cwd=cwd)


def run_script(source):
    """Run a program in a new interpreter, with `np` and `pdev` imported."""
    return run_python("-c", "import numpy as np\nimport parallel_device as pdev\n" + textwrap.dedent(source))
