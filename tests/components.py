"""Reading the components of any back end."""

import numpy as np
from numpy.testing import assert_allclose
from strict_backend import StrictArray

DATA = np.random.default_rng(0).uniform(0.5, 2, (7, 4))


def on_host(x):
    """Each component as a NumPy array."""

    def convert(part):
        if isinstance(part, StrictArray):
            return part._owner.to_host(part)
        return part.get() if hasattr(part, "get") else np.asarray(part)

    return [convert(part) for part in x.device.unpack(x)]


def assert_close(x, expected):
    for part, wanted in zip(on_host(x), map(np.asarray, expected), strict=True):
        assert_allclose(part, wanted, rtol=1e-6 if wanted.dtype == np.float32 else 1e-11, strict=True)
