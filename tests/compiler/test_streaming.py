"""Results that are written past the cache."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from paths import calls_of, forced, open_with_threads, patient_window

from parallel_device._compiler.launch import native
from parallel_device._thresholds import thresholds


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.uint8])
def test_rows_are_streamed_whatever_their_alignment(monkeypatch, dtype):
    monkeypatch.setattr(thresholds, "streamed_bytes", 0)
    monkeypatch.setattr(thresholds, "streamed_row", 0)
    host = np.random.default_rng(0).integers(0, 100, (70, 203)).astype(dtype)
    with forced("compiled"), patient_window(), open_with_threads(2) as dev, calls_of(native, "arguments") as blocks:
        u = dev.replicate(host)
        assert_array_equal(u[1:, 2:] + u[:-1, :-2] * 2, host[1:, 2:] + host[:-1, :-2] * 2, strict=True)
        assert dev.stats()["kernels_compiled"] == 1
    assert [np.frombuffer(block, np.uint64)[native.Header.STREAMS] for block in blocks] == [1]
