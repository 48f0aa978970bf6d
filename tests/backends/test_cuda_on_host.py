"""What CuPy lacks runs in NumPy on the host, and an index out of range is an error. On the stand-in for CuPy."""

import json

import fake_cupy
import numpy as np
import pytest
from host_kernels import needs_compiler, on_streams
from paths import forced, patient_window

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device._backends.cuda.bounds import is_out_of_range
from parallel_device._backends.cuda.launch import _function

LACKING = {"vecdot", "fill_diagonal", "diagonal", "heaviside"}


@pytest.fixture(autouse=True)
def limited_cupy(monkeypatch):
    """The stand-in has all of NumPy, so it is made to refuse some functions, a keyword, and CuPy's missing dtypes."""
    launch = fake_cupy.launch

    def limited(function, *args, **kwargs):
        if (
            getattr(getattr(function, "__self__", None), "__name__", function.__name__) in LACKING
            or "initial" in kwargs
        ):
            raise TypeError("CuPy lacks this.")
        result = launch(function, *args, **kwargs)
        if getattr(result, "dtype", np.dtype(float)).char in "MmSUVgG":
            raise ValueError("NoCudaFormula dtype")
        return result

    monkeypatch.setattr(fake_cupy, "launch", limited)
    with fake_cupy.installed():
        yield


@pytest.fixture
def dev():
    with pdev.ParallelDevice(["cuda:0", "cuda:1"], fusion="off") as device:
        yield device


def arrays():
    return {
        "x": np.arange(12.0).reshape(3, 4),
        "k": np.array([2, -3, 0]),
        "far": np.array([0, 12]),
        "low": np.array([-13, 0]),
        "days": np.array(["2024-02-28", "2023-01-01", "2025-06-30"], "M8[D]"),
        "words": np.array(["pear", "fig", "apple"]),
        "rows": np.array([(1, 0.5), (2, 1.5), (3, 2.5)], [("n", "i8"), ("w", "f8")]),
        "long": np.arange(3, dtype=np.longdouble) / 3,
    }


def assert_as_in_numpy(dev, source):
    expected, tensors = arrays(), dev.replicate(arrays())
    exec(source, {"np": np}, expected)
    exec(source, {"np": np}, tensors)
    for name, wanted in expected.items():
        np.testing.assert_array_equal(dev.gather(tensors[name]), np.asarray(wanted), strict=True)


@pytest.mark.parametrize(
    ("source", "on_host"),
    [
        ("r = np.sum(x + 1)", 0),
        ("r, _ = np.divmod(x, 5, out=(None, x))", 0),
        ("r = np.vecdot(x + 1, x) * 2", 1),
        ("r = x.sum(initial=3)", 1),
        ("np.fill_diagonal(x[:, 1:], 7)", 1),
        ("np.heaviside(x[0], 0.5, out=x[1])", 1),
        ("np.heaviside.at(x, k, 0.5)", 1),
        ("r = np.linalg.diagonal(x[::-1], offset=1) + 1", 0),
        ("x[1:].getfield(np.int32, 4)[0] = 0", 0),
        ("r = x[k], x[..., k], x[None, k, -4:], np.take(x, k), np.take(x, far, mode='wrap'); del r", 0),
        ("x[k] = 1; np.put(x, far, 5, mode='clip'); np.add.at(x, k, 2); r = x[k > 0, k[:1] + 1]", 0),
    ],
)
def test_calls_agree_with_numpy_and_are_counted(dev, source, on_host):
    assert_as_in_numpy(dev, source)
    assert dev.stats()["ops_on_host"] == on_host


@pytest.mark.parametrize(
    "source",
    [
        "r = days + k; s = (days - days[0]).astype(float) * 2 + 1",
        "r = np.sort(words); s = words[k]; t = np.strings.str_len(words) + k",
        "rows['w'] += k; rows['n'][0] = 9; r = rows['w'] * 2 + x[:, 0]; s = rows[1]",
        "r = long * k + 1; s = long.sum(); x[:, 0] = long",
        "r = k.astype('m8[s]'); s = x.astype(np.longdouble) / 3; t = np.zeros_like(k, dtype='U2')",
        "days[k > 0] = np.datetime64('2000-01-01'); words[1] = 'plum'; r = days.view(np.int64) + k",
        "k.view('m8[s]')[::2] = np.timedelta64(1, 'm'); r = k.view('m8[s]') * 2",
    ],
)
def test_dtypes_that_cupy_lacks(dev, source):
    assert_as_in_numpy(dev, source)
    assert dev.stats()["ops_on_host"]


@needs_compiler
@pytest.mark.parametrize(
    "source",
    [
        "r = np.vecdot(y * y + 1, y) * y[:, 0] - 2",
        "r = y * 2 + 1; np.fill_diagonal(r, 7); r[1:] += y[:-1] * 3; s = (r * r).sum()",
        "r = np.heaviside(np.sort(y * 2 - 9), 0.5); s = np.sort(r) * y + 1; t = s.sum(initial=3)",
        "r = np.cumsum(y * long[:, None], 1, float) * y - y",
        "r = (days[:, None] + (y * 2 + 1).astype(int)).view(np.int64) * y + 1",
    ],
)
def test_kernels_feed_calls_on_the_host_and_read_their_results(monkeypatch, tmp_path, source):
    launches = []
    monkeypatch.setattr(fake_cupy, "RawKernel", on_streams(tmp_path, launches), raising=False)
    _function.cache_clear()  # Its kernels would note their launches in the list of an earlier test.
    with forced("fused"), patient_window(), pdev.ParallelDevice(["cuda:0", "cuda:1"]) as dev:
        assert_as_in_numpy(dev, f"y = np.tile(x, 30); {source}")
        assert launches
        assert dev.stats()["ops_on_host"]


def test_dates_pass_through_collectives_and_functions(dev):
    days = arrays()["days"]
    np.testing.assert_array_equal(dev.gather(pdev.all_gather(dev.shard(days))), days, strict=True)
    np.testing.assert_array_equal(dev.gather(dev.run(lambda part: part + 1, dev.shard(days))), days + 1, strict=True)


@pytest.mark.parametrize(
    "source",
    [
        "x[far]",
        "x[low]",
        "x[..., far]",
        "x[k > 0, far[1:]]",
        "x[far[1]] + 0",
        "x[far] = 1",
        "x.flat[far] = 1",
        "x.take(far)",
        "np.take(x, low, axis=1)",
        "np.put(x, far, 1)",
        "np.add.at(x, (k[:2], far), 1)",
        "np.add.reduceat(x, k)",
        "np.take_along_axis(x, far[None], 1)",
        "np.put_along_axis(x, far[None], 1, 1)",
        "np.delete(x, far)",
        "np.compress(x[0] > 0, x, axis=0)",
    ],
)
def test_an_index_out_of_range_is_numpys_error(dev, monkeypatch, source):
    found = []

    def check(*call):  # The stand-in raises by itself, where CuPy would wrap around.
        found.append(is_out_of_range(*call))
        return found[-1]

    monkeypatch.setattr("parallel_device._backends.cuda.calls.is_out_of_range", check)
    with pytest.raises(IndexError) as expected:
        exec(source, {"np": np}, arrays())
    with pytest.raises(IndexError) as raised:
        exec(source, {"np": np}, dev.replicate(arrays()))
        dev.wait()
    assert str(expected.value) in str(raised.value)
    assert any(found)


def test_a_profile_marks_calls_on_the_host(dev, tmp_path):
    x = dev.replicate(arrays()["x"])
    dev.wait()
    with dev.profile(tmp_path / "trace.json"):
        np.sort(x).wait()
        np.vecdot(x, x)
    events = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert {(each["name"], each["args"].get("on_host")) for each in events} == {("sort", None), ("vecdot", True)}


def test_each_call_of_a_traced_function_is_counted(dev):
    traced, x = pdev.function(lambda x: np.vecdot(x, x) + np.vecdot(x, -x)), dev.replicate(arrays()["x"])
    for _ in range(3):
        np.testing.assert_array_equal(dev.gather(traced(x)), np.zeros(3))
    assert dev.stats()["ops_on_host"] == 6


def test_cpus_count_none():
    with pdev.ParallelDevice(2) as cpus:
        assert_as_in_numpy(cpus, "r = np.vecdot(x, x); s = days + k")
        assert cpus.stats()["ops_on_host"] == 0


def script(np):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 200)) + np.ones((200, 200))
    x[x < 0] = 0
    rng.shuffle(x)
    total, grid = x.sum(), np.zeros(5)
    for i in range(5):
        grid[i] = x[i, i] if x[i, i] > 1 else -1
    with pytest.raises(IndexError):
        x[np.argsort(grid) + 198]
    stamps = np.arange("2024-01", "2024-03", dtype="M8[M]")
    facts = np.isscalar(total), isinstance(total, np.floating), f"{total:.3f}", str(total), str(grid[0])
    return *facts, str(grid), np.r_[grid, 1].tolist(), str(stamps + 1), np.allclose(x, x), np.unique(x > 1).tolist()


def test_a_script_runs_on_the_default_device():
    with pdev.ParallelDevice("cuda:0", fusion="off", prompt_errors=True) as gpu:
        pdev.set_default_device(gpu)
        assert script(pnp) == script(np)
        assert isinstance(gpu.unpack(pnp.arange(3) + 1)[0], fake_cupy.ndarray)
