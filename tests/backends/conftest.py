"""The devices that the conformance suite runs on."""

import contextlib

import fake_cupy
import pytest
from cluster import cluster_client
from strict_backend import StrictDevice
from support import PATIENCE

import parallel_device as pdev
import parallel_device.dask

BACKENDS = [
    "cpu",
    "nested",
    pytest.param("cpu+nested", marks=pytest.mark.slow),
    "strict",
    pytest.param("cpu+strict", marks=pytest.mark.slow),
    "dask",
    "cuda+cuda",
    "cpu+cuda",
    "fake+fake+fake",
    "cpu+fake",
]


def require_gpu():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("There is no GPU.")


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    with contextlib.ExitStack() as stack:

        def slot(kind, number):
            if kind == "nested":
                return stack.enter_context(pdev.ParallelDevice(2))
            if kind == "fake":
                stack.enter_context(fake_cupy.installed())
                return f"cuda:{number % fake_cupy.GPUS}"
            if kind == "cuda":
                require_gpu()
            return StrictDevice(number) if kind == "strict" else f"{kind}:0"

        if request.param == "dask":
            slots = pdev.dask.devices(stack.enter_context(cluster_client(3)))
        else:
            kinds = request.param.split("+") if "+" in request.param else [request.param] * 3
            slots = [slot(kind, number) for number, kind in enumerate(kinds)]
        yield stack.enter_context(pdev.ParallelDevice(slots, fusion="off" if "fake" in request.param else "auto"))


@pytest.fixture
def dev(backend):
    yield backend
    backend.wait(PATIENCE)
