import gc
import os
import signal

import pytest
from fallbacks import watching_fallbacks
from support import IS_FREE_THREADED

import parallel_device as pdev


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, and some tests press it. No test uses the user's kernels."""
    os.environ["PARALLEL_DEVICE_CACHE"] = ""
    if IS_FREE_THREADED:  # The core turns the GIL on, and without this every child process would warn of it.
        os.environ["PYTHON_GIL"] = "1"
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Keep thousands of tests, and the libraries imported so far, out of every later collection of garbage."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def dev():
    with pdev.ParallelDevice(2) as device:
        yield device


@pytest.fixture(autouse=True)
def no_hidden_fallback():
    with watching_fallbacks() as fallbacks:
        yield fallbacks
    if hidden := fallbacks.hidden():
        pytest.fail(f"{len(hidden)} errors of a fast path were not met by the slow path. The first:\n{hidden[0]}")
