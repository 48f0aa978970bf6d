"""An op on ``load(mmap_mode="r")`` sees the file as it is at the call."""

import threading

import numpy as np
import pytest
from paths import patient_window
from support import PATIENCE, run_script

import parallel_device as pdev
import parallel_device.numpy as xp

OPS = {
    "map": lambda x: x * 2,
    "formula": lambda x: (x + 1) * x,
    "view": lambda x: x[1:] - x[:-1] * 3,
    "reshape": lambda x: x.reshape(4, -1).T + 1,
    "row by a tensor": lambda x: x.reshape(4, -1)[(x[:3] > 0).sum()] * 2,
    "copy": lambda x: x.copy(),
    "sum": lambda x: x.sum(),
    "roll": lambda x: np.roll(x, 1),
    "product": lambda x: x @ x,
    "update": lambda x: np.ones_like(x).__iadd__(x),
}


def mapped(tmp_path, size):
    """A tensor of the file, and a way to write the file."""
    np.save(tmp_path / "a.npy", np.ones(size))
    return xp.load(tmp_path / "a.npy", mmap_mode="r"), np.load(tmp_path / "a.npy", mmap_mode="r+")


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("size", [12, 200_000, 2_000_000])
@pytest.mark.parametrize("wrap", [lambda f: f, pdev.function], ids=["eager", "traced"])
def test_a_later_write_to_the_file_changes_no_result(tmp_path, name, size, wrap):
    x, file = mapped(tmp_path, size)
    with patient_window():
        result = wrap(OPS[name])(x)
        file[:] = 5
        np.testing.assert_array_equal(result, OPS[name](np.ones(size)))
    np.testing.assert_array_equal(OPS[name](x), OPS[name](np.full(size, 5.0)))


def test_nor_what_a_function_and_the_ops_behind_it_read(tmp_path):
    (x, file), written = mapped(tmp_path, 200_000), threading.Event()
    pending = x.device.start(lambda part: written.wait(PATIENCE) and part.sum(), x)
    doubled = x.device.start(lambda part: part * 2, x.device.shard(x))
    tripled = x[::2] * 3
    file[:] = 5
    written.set()
    assert set(x.device.gather(pending.join())) == {200_000}
    assert set(x.device.gather(doubled.join())) == {2}
    assert set(np.asarray(tripled)) == {3}


@pytest.mark.parametrize("size", [200_000, 2_000_000])
def test_a_result_can_be_saved_over_the_file(tmp_path, size):
    np.save(path := str(tmp_path / "a.npy"), np.ones(size))
    result = run_script(f"""
        import parallel_device.numpy as xp
        y = xp.load({path!r}, mmap_mode="r") * 2
        z = y + 1
        with open({path!r}, "wb") as file:
            xp.save(file, z + y)
    """)
    assert result.returncode == 0, result.stderr
    assert set(np.load(path)) == {5}
