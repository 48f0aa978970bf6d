"""What the array API standard asks of dev.numpy and of a tensor, beyond NumPy's own functions."""

import ctypes
import inspect

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from paths import PATHS, forced

import parallel_device as pdev

TIES = np.random.default_rng(0).integers(0, 4, (5, 40))


def assert_holds(tensor, expected):
    assert isinstance(tensor, pdev.ParallelTensor)
    assert_array_equal(np.asarray(tensor), expected, strict=True)


def test_the_info_describes_the_device(dev):
    info, numpys = dev.numpy.__array_namespace_info__(), np.__array_namespace_info__()
    assert (info.default_device(), info.devices()) == (dev, [dev])
    assert info.capabilities() == numpys.capabilities()
    assert info.default_dtypes(device=dev) == numpys.default_dtypes()
    assert info.dtypes(device=dev, kind="integral") == numpys.dtypes(kind="integral")
    for method in (info.dtypes, info.default_dtypes):
        with pytest.raises(ValueError, match="cuda"):
            method(device="cuda")


def test_the_namespace_is_not_named_as_numpys(dev):
    for namespace in (dev.numpy, dev.numpy.fft, dev.numpy.linalg):
        assert namespace.__name__.startswith("parallel_device.")


@pytest.mark.parametrize("axis", [0, -1, None])
def test_a_descending_sort_keeps_ties_in_order(dev, axis):
    xp, x = dev.numpy, dev.replicate(TIES)
    assert_holds(xp.sort(x, axis, descending=True), -np.sort(-TIES, axis))
    assert_holds(xp.argsort(x, axis=axis, descending=True, stable=True), np.argsort(-TIES, axis, stable=True))
    assert_holds(xp.argsort(x, axis=axis, descending=False, stable=True), np.argsort(TIES, axis, stable=True))


def test_a_descending_sort_of_uneven_parts(dev):
    order = dev.numpy.argsort(dev.pack([np.array([1, 3, 3, 2]), np.array([], int)]), descending=True, stable=True)
    assert [part.tolist() for part in dev.unpack(order)] == [[1, 2, 3, 0], []]


@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
def test_frequencies_take_a_dtype(dev, name):
    function, expected = getattr(dev.numpy.fft, name), getattr(np.fft, name)(6, 0.1)
    assert_holds(function(6, d=0.1, dtype=np.float32, device=dev), expected.astype(np.float32))
    assert_holds(function(6, 0.1), expected)
    with pytest.raises(ValueError, match="int8"):
        function(6, dtype=np.int8)


@pytest.mark.parametrize(
    ("args", "kwargs", "bounds"),
    [
        ((), {}, (None, None)),
        ((1,), {}, (1, None)),
        ((1, 2), {}, (1, 2)),
        ((1,), {"max": 2}, (1, 2)),
        ((), {"max": 2}, (None, 2)),
        ((), {"min": 1, "max": 2}, (1, 2)),
        ((), {"a_min": 1, "a_max": 2}, (1, 2)),
    ],
)
def test_clip_takes_its_bounds_in_any_form(dev, args, kwargs, bounds):
    assert_holds(dev.numpy.clip(dev.replicate(TIES), *args, **kwargs), np.clip(TIES, *bounds))


def test_signatures_show_the_standards_keywords(dev):
    xp = dev.numpy
    keywords = {xp.sort: "descending", xp.argsort: "stable", xp.clip: "min", xp.fft.rfftfreq: "dtype", xp.sum: "axis"}
    for function, keyword in keywords.items():
        assert keyword in inspect.signature(function).parameters
    for function in (xp.asarray, xp.arange, xp.concat, xp.where, xp.zeros):
        assert inspect.signature(function).parameters


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="ndmax is new in NumPy 2.4.")
def test_creation_passes_on_a_newer_keyword(dev):
    xp, row = dev.numpy, dev.numpy.ones(2)
    for rows in ([[1.0, 1.0]], [row]):
        assert_holds(xp.array(rows, ndmax=2), np.ones((1, 2)))
        with pytest.raises(ValueError, match="maximum number of dimension"):
            xp.array(rows, ndmax=1)
    assert_holds(np.array([1, 2], ndmax=1, like=row), np.array([1, 2]))


@pytest.mark.parametrize("name", ["array", "asarray", "ascontiguousarray", "require", "zeros", "ones", "full", "eye"])
def test_numpy_refuses_a_keyword_that_it_does_not_know(dev, name):
    for first in (2, dev.replicate(np.array(2))):
        with pytest.raises(TypeError, match="colour"):
            getattr(dev.numpy, name)(first, *[1] * (name == "full"), colour="red").wait()


@pytest.mark.parametrize("path", PATHS)
def test_a_scalar_result_is_written_as_an_array(dev, path):
    with forced(path):
        x = dev.numpy.arange(40.0)
        total = same = x.sum()
        earlier, element = total * 2, x[1]
        total[...] = 3
        total[total > 2] += 1
        total[total > 9] = 0
        element[()] = total
        assert [float(each) for each in (same, earlier, element, x[1])] == [4, 1560, 4, 1]
        total += 1
        assert (float(total), float(same), dev.numpy.isscalar(same)) == (5, 4, True)
        assert dev.numpy.asarray(same, copy=False) is same


def test_a_scalar_is_written_on_each_device(dev):
    total = dev.shard(np.arange(4)).sum()
    total[total > 2] = -1
    assert dev.unpack(total) == [1, -1]


def test_a_refused_write_leaves_a_scalar_as_it_was(dev):
    total = dev.numpy.ones(3).sum()
    with pytest.raises(ValueError, match=r"broadcast|sequence"):
        total[...] = np.ones(2)
    with pytest.raises(TypeError, match="scalar"):
        total[0] = 1
    assert float(total) == 3


def capped(x):
    total = x.sum()
    total[total > 5] = 2 * x[0]
    return total * 3


def test_a_written_scalar_has_a_gradient(dev):
    for values, expected in [([1.0, 2.0], [3.0, 3.0]), ([4.0, 2.0], [6.0, 0.0])]:
        assert_holds(pdev.value_and_grad(capped)(dev.numpy.array(values))[1], np.array(expected))


def test_a_traced_function_writes_only_its_own_scalars(dev):
    traced, outside = pdev.function(capped), dev.numpy.ones(2).sum()
    assert [float(traced(dev.numpy.array(values))) for values in ([1.0, 2.0], [4.0, 2.0])] == [9, 24]
    with pytest.raises(pdev.TracingError, match="scalar from outside"):
        pdev.function(lambda x: outside.__setitem__(..., x[0]))(dev.numpy.ones(2))


def flags_of(capsule):
    """The flags of a DLManagedTensorVersioned, which follow its version, context and deleter."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(address + 8 + 2 * ctypes.sizeof(ctypes.c_void_p)).value


@pytest.mark.parametrize("copy", [None, True, False])
def test_an_export_is_flagged_as_a_copy_or_as_read_only(dev, copy):
    read_only, copied = 1, 2
    x = dev.numpy.arange(6.0)
    for tensor in (x, x[::-2], x.sum()):
        capsule = tensor.__dlpack__(stream=None, max_version=(1, 0), dl_device=(1, 0), copy=copy)
        assert flags_of(capsule) == (read_only if copy is False else copied)
        assert_array_equal(np.from_dlpack(tensor, copy=copy), np.asarray(tensor), strict=True)
    assert np.shares_memory(np.from_dlpack(x, copy=copy), np.asarray(x)) == (copy is False)


def test_a_refused_export_is_a_buffer_error(dev):
    x, swapped = dev.numpy.ones(2), dev.numpy.ones(2, np.dtype(float).newbyteorder())
    for tensor, options, also in [
        (dev.shard(np.ones(2)), {}, pdev.NotReplicatedError),
        (x, {"stream": 1}, RuntimeError),
        (x, {"dl_device": (2, 0)}, BufferError),
        (dev.numpy.array(["a"]), {}, BufferError),
        (swapped, {"copy": False}, BufferError),
    ]:
        with pytest.raises(BufferError) as caught:
            tensor.__dlpack__(max_version=(1, 0), **options)
        assert isinstance(caught.value, also)
    assert np.from_dlpack(swapped).tolist() == [1, 1]
