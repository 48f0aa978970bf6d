import pytest

import parallel_device as pdev


@pytest.fixture
def dev():
    with pdev.ParallelDevice(2) as device:
        yield device
