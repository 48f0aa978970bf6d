import pytest
from splitting import splitting_device, splitting_from

import parallel_device as pdev


@pytest.fixture(
    scope="module", params=["separate 2", "strict 3", "fake 2", pytest.param("dask 3", marks=pytest.mark.slow)]
)
def backend(request):
    with splitting_device(request.param) as dev:
        yield dev


@pytest.fixture
def dev(backend):
    """The default device, on which arrays of 256 bytes are split."""
    pdev.set_default_device(backend)
    with splitting_from(256):
        yield backend
        backend.wait()


@pytest.fixture
def gathered(dev):
    """Gives the number of ops that the test has gathered so far."""
    before = dev.stats()["ops_gathered"]
    return lambda: dev.stats()["ops_gathered"] - before
