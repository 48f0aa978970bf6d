"""Where CuPy differs from NumPy, a CUDA device gives NumPy's answer or error. On the stand-in for CuPy."""

import fake_cupy
import ml_dtypes
import numpy as np
import pytest
from host_kernels import needs_compiler, on_streams
from numpy.lib import recfunctions
from numpy.testing import assert_array_equal
from paths import forced, patient_window

import parallel_device as pdev
from parallel_device._backends.cuda.launch import _function
from parallel_device._ir.program import follow, view_of
from parallel_device._ops.callables import Method

NAMES = {"np": np, "recfunctions": recfunctions, "bfloat16": ml_dtypes.bfloat16}


@pytest.fixture(params=["off", pytest.param("auto", marks=needs_compiler)])
def dev(request, monkeypatch, tmp_path):
    monkeypatch.setattr(fake_cupy, "RawKernel", on_streams(tmp_path, []), raising=False)
    _function.cache_clear()
    with (
        fake_cupy.installed(),
        forced("fused"),
        patient_window(),
        pdev.ParallelDevice("cuda:0", fusion=request.param) as device,
    ):
        yield device


def arrays():
    return {
        "v": np.arange(12.0),
        "x": np.arange(240.0).reshape(12, 20),
        "cube": np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2).copy("K"),
        "k": np.array([2, -1, 0]),
        "shuffled": np.roll(np.arange(12), 5),
        "singular": np.ones((3, 3)),
        "holes": np.array([[np.nan, np.nan], [1.0, 2.0]]),
        "half": np.arange(6).astype(ml_dtypes.bfloat16),
    }


def assert_as_in_numpy(dev, source, on_host=0):
    expected, tensors = arrays(), dev.replicate(arrays())
    exec(source, dict(NAMES), expected)
    exec(source, dict(NAMES), tensors)
    for name, wanted in expected.items():
        assert_array_equal(dev.gather(tensors[name]), np.asarray(wanted), strict=True, err_msg=name)
    assert dev.stats()["ops_on_host"] == on_host


@pytest.mark.parametrize(
    "source",
    [
        "v[1:] = v[:-1]",
        "x[:-1] = x[1:]",
        "x[1:] += x[:-1]",
        "np.copyto(v[1:], v[:-1])",
        "v[shuffled] = v",
        "shuffled[shuffled] = 0",
        "v[v > 5] = v[3:9]",
        "np.put(v, shuffled, v)",
        "np.add.at(v, shuffled, v)",
        "np.take(v, shuffled, out=v)",
        "np.cumsum(v[:-1], out=v[1:])",
        "np.matmul(singular, singular, out=singular)",
    ],
)
def test_a_write_may_overlap_what_it_reads(dev, source):
    assert_as_in_numpy(dev, source)


@pytest.mark.parametrize("arguments", ["np.ndarray", "type=np.ndarray", "dtype=np.ndarray", "np.int64, np.ndarray"])
def test_a_view_as_the_class_ndarray(dev, arguments):
    assert_as_in_numpy(dev, f"r = v.view({arguments}); r[0] = 7; s = r + 1")


@pytest.mark.parametrize("flat", ["r.ravel()", "r.T.ravel()", "r.reshape(-1)"])
@pytest.mark.parametrize(
    "result",
    [
        "x + 1",
        "x.T + 1",
        "np.gcd(x.T.astype(int), 6)",
        "np.divmod(x.T, 7)[1]",
        "np.where(x.T > 9, x.T, 0)",
        "np.sort(x.T)",
        "np.concatenate([x.T, x.T])",
        "np.diff(x.T, 2)",
        "np.pad(x.T, 1)",
        "x[:, k]",
        "x[9:, [17, 19]]",
        "x[k, 15:]",
        "x[:, x[0] > 9]",
        "cube",
        "cube * 2",
        "cube.T.sum(axis=1)",
    ],
)
def test_a_flattened_result_is_a_view_when_numpys_is(dev, result, flat):
    assert_as_in_numpy(dev, f"r = {result}; flat = {flat}; flat[1] = -1; seen = r.ravel('K').copy()")


@pytest.mark.parametrize("result", ["np.delete(x, [15, 17], axis=1)", "cube.astype(np.longdouble).astype(float)"])
def test_a_result_from_the_host_keeps_its_layout(dev, result):
    assert_as_in_numpy(dev, f"r = {result}; r.ravel()[1] = -1; s = r.ravel('K')", result.count("astype") or 1)


def test_ravel_gives_a_contiguous_array(dev):
    assert_as_in_numpy(dev, "r = v[::2].ravel().view(np.int32) + 0")


@pytest.mark.parametrize(
    "source",
    [
        "np.linalg.inv(singular)",
        "np.linalg.solve(singular, v[:3])",
        "np.linalg.cholesky(-singular)",
        "np.linalg.matrix_power(singular, -1)",
        "np.linalg.svd(holes)",
        "np.linalg.eigvals(holes)",
        "k ** k",
        "(k + 1) ** k * 2",
        "k ** -1",
        "k **= k",
        "k[0] ** k[1]",
        "np.power.outer(k, k)",
        "np.power.at(shuffled, k, k)",
        "np.percentile(v[:0], 50)",
        "np.quantile(v[v < 0], 0.5)",
        "np.nanargmax(holes, axis=1)",
        "np.nanargmin(holes[0])",
    ],
)
def test_data_that_numpy_refuses_is_numpys_error(dev, source):
    with pytest.raises((ValueError, IndexError)) as expected:
        exec(source, dict(NAMES), arrays())
    with pytest.raises(expected.type) as raised:
        exec(source, dict(NAMES), dev.replicate(arrays()))
        dev.wait()
    assert str(expected.value) in str(raised.value)


def test_data_that_numpy_accepts_stays_on_the_gpu(dev):
    assert_as_in_numpy(
        dev,
        "a = np.linalg.inv(singular + np.eye(3)); b = k ** abs(k); c = 2.0 ** k; d = (v + 1) ** -1;"
        "e = np.percentile(v, 50); f = np.nanargmax(holes, axis=0); g = np.linalg.svdvals(singular)",
    )


def test_your_own_function_keeps_cupys_settings(dev):
    assert dev.gather(dev.run(np.linalg.inv, dev.replicate(np.ones((3, 3))))).shape == (3, 3)


def address_of(tensor):
    tensor.wait()
    return tensor._ref.get().storage.parts[0].data.ptr


@pytest.mark.parametrize("source", ["x[1] = 0", "x += 1", "x[1:] *= 2"])
def test_a_write_reuses_memory_that_nothing_else_sees(dev, source):
    x = dev.replicate(arrays()["x"]) + 0
    before = address_of(x)
    exec(source, {"x": x})
    assert address_of(x) == before


@pytest.mark.parametrize("view", ["v[1:]", "v.getfield(float)", "np.lib.stride_tricks.sliding_window_view(v, 1)"])
def test_a_write_spares_a_flat_copy_of_a_view(dev, view):
    assert_as_in_numpy(dev, f"v = v + 0; r = {view}; s = r[::-1].ravel(); v[2] = -1; s += 1")


@pytest.mark.parametrize(
    ("function", "argument"), [(Method("getfield"), float), (np.lib.stride_tricks.sliding_window_view, 2)]
)
def test_neither_a_view_made_from_a_pointer_nor_its_base_is_written_in_place(dev, function, argument):
    slot, registers = dev._dispatcher.backend.slots[0], [fake_cupy.asarray(np.arange(4.0))]
    registers.append(follow(registers[0], (view_of(function, (argument,), {}),), 0))
    for written, other in [(0, 1), (1, 0)]:
        assert not fake_cupy.may_share_memory(slot.writable(registers, written, True), registers[other])


def test_bfloat16_is_on_the_gpu(dev):
    assert_as_in_numpy(dev, "r = half * half + half; r[1:] = half[:-1]; s = v.astype(bfloat16); t = half + v[:6]")
    assert isinstance(dev.unpack(dev.replicate(arrays()["half"]))[0], fake_cupy.ndarray)


def test_a_result_of_another_dtype_is_made_again_on_the_host(dev, monkeypatch):
    launch = fake_cupy.launch

    def promoting(function, *args, **kwargs):
        result = launch(function, *args, **kwargs)
        return result.astype(np.float32) if function is np.cumsum else result

    monkeypatch.setattr(fake_cupy, "launch", promoting)
    assert_as_in_numpy(dev, "r = np.cumsum(half)", 1)


@pytest.mark.parametrize(
    "source",
    [
        "r = np.polynomial.polynomial.polyval2d(v, v, singular)",
        "r = np.polynomial.polynomial.polyval2d(v, v, np.eye(2))",
        "r = np.strings.mod('%.1f', v)",
        "r = recfunctions.append_fields(np.zeros(12, [('n', int)]), 'v', v, usemask=False)",
        "r = recfunctions.unstructured_to_structured(singular)",
    ],
)
def test_a_function_outside_the_tables_runs_on_the_host(dev, source):
    assert_as_in_numpy(dev, source, 1)


def test_a_callback_is_called_as_often_as_in_numpy(dev):
    x, rows = arrays()["x"], []
    result = np.apply_along_axis(lambda row: rows.append(None) or row * 2, 1, dev.replicate(x))
    assert_array_equal(dev.gather(result), x * 2)
    assert len(rows) == len(x)


def test_your_own_function_is_not_run_again_on_the_host(dev):
    with pytest.raises(TypeError, match="Implicit conversion"):
        dev.run(np.asarray, dev.replicate(np.ones(3)))


@pytest.mark.parametrize(
    ("source", "on_host"),
    [
        ("v[shuffled // 2] = x[0, :12]", 1),
        ("v[np.stack([k, k - 12])[:, 0]] = x[0, :2]", 1),
        ("x[k * 0, k % 2] = v[:3]", 1),
        ("np.put(v, k // 3, x[0, :3])", 1),
        ("np.put_along_axis(x, (k * 0)[None], v[:3][None], 1)", 1),
        ("v[shuffled] = x[0, :12]", 0),
        ("x[k * 0, k] = v[:3]", 0),
        ("v[shuffled // 2] = 5", 0),
    ],
)
def test_the_last_value_for_a_repeated_index_is_stored(dev, source, on_host):
    assert_as_in_numpy(dev, source, on_host)
