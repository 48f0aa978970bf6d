"""Results that are written past the cache."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from thresholds import forced, open_team, patient_window

from parallel_device._compiler import native


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.uint8])
def test_rows_are_streamed_whatever_their_alignment(monkeypatch, dtype):
    monkeypatch.setattr(native, "STREAMED_BYTES", 0)
    monkeypatch.setattr(native, "_STREAMED_ROW", 0)
    host = np.random.default_rng(0).integers(0, 100, (70, 203)).astype(dtype)
    with forced("compiled"), patient_window(), open_team(2) as dev:
        u = dev.replicate(host)
        assert_array_equal(u[1:, 2:] + u[:-1, :-2] * 2, host[1:, 2:] + host[:-1, :-2] * 2, strict=True)
        assert dev.stats()["kernels_compiled"] == 1
