import gc
import signal

import pytest

import parallel_device as pdev


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, and some tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Keep thousands of tests, and the libraries they import, out of every later collection of garbage."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def dev():
    with pdev.ParallelDevice(2) as device:
        yield device
