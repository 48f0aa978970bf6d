import warnings

import pytest
from paths import open_with_threads

import parallel_device as pdev
from parallel_device._dispatch.dispatcher import Dispatcher


@pytest.fixture(params=[1, pytest.param(2, marks=pytest.mark.slow), 3], ids="{} threads".format)
def dev(request):
    """The default device. pytest's filters always show warnings, which would keep ops out of the lazy graph."""
    with warnings.catch_warnings(action="default"), open_with_threads(request.param, prompt_errors=True) as dev:
        pdev.set_default_device(dev)
        yield dev
        pdev.set_default_device(None)


@pytest.fixture
def graph(dev, monkeypatch):
    """The device's lazy graph, which no pause in dispatch flushes."""
    monkeypatch.setattr(Dispatcher, "flush_if_silent", lambda self, seen: 0)
    return dev._dispatcher.graph
