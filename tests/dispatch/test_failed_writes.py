"""After the error of a write is caught at the call, the array holds what it would in NumPy."""

import warnings

import numpy as np
import pytest
from paths import PATHS, forced, open_with_threads

from parallel_device._backends.cpu import CpuSlot

WRITES = [
    "x /= y",
    "x[1:] /= y[1:]",
    "x[1:] /= y[:-1] * x[:-1]",
    "np.divide(y + 1, y, out=x)",
    "np.log(y, out=x)",
    "x //= y",
    "np.divide(x, y, out=x, where=x > 5)",
    "np.divide.at(x, [1, 2], 0)",
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("options", [{"prompt_errors": True}, {"is_async": False}], ids=["prompt", "sync"])
@pytest.mark.parametrize("error", [FloatingPointError, RuntimeWarning])
def test_an_array_outlives_a_caught_floating_point_error(write, path, options, error):
    def attempt(x, y):
        view, mode = x[::2], "raise" if error is FloatingPointError else "warn"
        with np.errstate(divide=mode), warnings.catch_warnings(action="error"), pytest.raises(error):
            exec(write)
        x += 1
        return np.array(x), np.array(view)

    with forced(path), open_with_threads(2, **options) as dev:
        got = attempt(dev.replicate(np.arange(1.0, 1001)), dev.replicate(np.zeros(1000)))
    np.testing.assert_equal(got, attempt(np.arange(1.0, 1001), np.zeros(1000)))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("failing", [0, 1])
def test_a_sharded_tensor_outlives_the_error_of_one_device(path, failing):
    with forced(path), open_with_threads(2, prompt_errors=True) as dev:
        for _ in range(20):
            x, y = dev.shard(np.ones(1000)), dev.pack([np.full(500, 2.0 * (index != failing)) for index in range(2)])
            with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
                x /= y
            parts = dev.unpack(x)
            assert set(parts[failing]) == {np.inf}
            assert set(parts[1 - failing]) in ({0.5}, {1.0})  # Its write is cancelled if it has not started.


def test_an_array_outlives_a_write_that_finds_no_memory(monkeypatch):
    def refuse(*args):
        raise MemoryError

    with forced("queued"), open_with_threads(2, prompt_errors=True) as dev:
        x = dev.replicate(np.ones(10))
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(CpuSlot, "writable", refuse)
            x[dev.replicate([1, 2])] = 5
        np.testing.assert_array_equal(x, np.ones(10))
