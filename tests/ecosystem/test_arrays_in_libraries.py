"""Other libraries do with an `Array` what they do with NumPy's array."""

import functools
import importlib
import warnings

import library_calls
import numpy
import numpy.lib.recfunctions
import pandas
import pytest
import scipy
from matplotlib.figure import Figure
from PIL import Image
from skimage.transform import warp
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

import parallel_device as pdev
import parallel_device.numpy

MODULES = "array collections copy ctypes datetime fractions h5py hashlib io json math pickle pyarrow random statistics"
NAMES = {name: importlib.import_module(name) for name in [*MODULES.split(), "struct", "xarray", "zlib"]}
NAMES |= {"numpy": numpy, "pandas": pandas, "scipy": scipy, "ndimage": scipy.ndimage, "Image": Image, "Figure": Figure}
NAMES |= {"warp": warp, "Ridge": Ridge, "GridSearchCV": GridSearchCV}
SIZES = [16, 1_200_000]


def lines_of(*tables):
    return [line for table in tables for line in getattr(library_calls, table).strip().splitlines()]


def outcome(np, line, size, **others):
    """The value of a line's last expression, or else of `x`."""
    x = np.arange(float(size)) * 1
    names = NAMES | others | {"np": np, "x": x, "m": x.reshape(-1, 4) + 1, "k": np.arange(size) % 5, "b": x % 3 == 2}
    names["table"] = pandas.DataFrame({"a": numpy.arange(float(size))})
    statements, _, expression = (line, "", "x") if line.startswith("with") else line.rpartition("; ")
    with warnings.catch_warnings(record=True, action="default") as caught:
        exec(statements, names)
        return eval(expression, names), {str(each.message) for each in caught}


def assert_same(got, wanted):
    if isinstance(wanted, tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, numpy.ndarray):
        assert type(got) in (type(wanted), pdev.Array)
        numpy.testing.assert_array_equal(numpy.asarray(got), numpy.asarray(wanted), strict=True)
    else:
        assert type(got) is type(wanted)
        assert got.equals(wanted) if hasattr(wanted, "equals") else got == wanted


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("line", lines_of("PYTHON", "NUMPY", "PANDAS", "SCIPY", "PICTURES", "FILES"))
def test_a_call_gives_what_it_does_for_numpy(line, size):
    assert_same(outcome(parallel_device.numpy, line, size), outcome(numpy, line, size))


@functools.cache
def compiled(np):
    numba = pytest.importorskip("numba")
    sqrt = np.sqrt

    def double(x):
        x *= 2

    def squares(x):
        result = np.zeros(len(x), np.float32)
        for index in range(len(x)):
            result[index] = sqrt(x[index]) + np.pi
        return result

    return {
        "total": numba.njit(lambda x: x.sum()),
        "typed_total": numba.njit("f8(f8[:])")(lambda x: x.sum()),
        "total_of_pair": numba.njit(lambda pair: pair[0][1] + pair[1][2]),
        "double": numba.njit(double),
        "squares": numba.njit(squares),
        "hypotenuse": numba.vectorize(lambda a, b: (a * a + b * b) ** 0.5),
    }


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("line", lines_of("NUMBA"))
def test_numba(line, size):
    assert_same(*[outcome(np, line, size, **compiled(np)) for np in (parallel_device.numpy, numpy)])
