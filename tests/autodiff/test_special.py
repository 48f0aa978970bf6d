"""The gradients of `scipy.special`, against finite differences and at their extremes."""

import math
import subprocess
import sys

import numpy as np
import pytest
from differences import N, check, grad
from scipy import special

INF = np.inf


@pytest.mark.parametrize("name", "expit log_expit logit erf erfc ndtr gammaln digamma xlogy".split())
@pytest.mark.parametrize("is_replicated", [False, True])
def test_against_differences(dev, name, is_replicated):
    count = 2 if name == "xlogy" else 1
    check(dev, getattr(special, name), [(N, 3), (3,)][:count], [is_replicated] * count)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "points", "slopes"),
    [
        ("expit", [-INF, -50, 0, 50, INF, np.nan], [0, math.exp(-50), 0.25, math.exp(-50), 0, np.nan]),
        ("log_expit", [-INF, -1e30, 50, INF], [1, 1, math.exp(-50), 0]),
        ("logit", [1e-30, 1 - 2**-20], [1e30, 2**20 + 1]),
        ("erf", [-INF, 1e30, 8, np.nan], [0, 0, 2 * math.exp(-64) / math.sqrt(math.pi), np.nan]),
        ("erfc", [INF, -1e30, 8], [0, 0, -2 * math.exp(-64) / math.sqrt(math.pi)]),
        ("ndtr", [-INF, 1e30, -12], [0, 0, math.exp(-72) / math.sqrt(2 * math.pi)]),
        ("gammaln", [1e-30, 1, 1e30, INF], [-1e30, -np.euler_gamma, math.log(1e30), INF]),
    ],
)
def test_extremes(dev, name, points, slopes, dtype):
    found = grad(getattr(special, name), dev.replicate(np.array(points, dtype)))
    np.testing.assert_allclose(np.asarray(found), np.array(slopes, dtype), rtol=1e-6, strict=True)


@pytest.mark.filterwarnings("error")
def test_xlogy_at_zero(dev):
    x, y = dev.replicate(np.array([0.0, 0, 3])), dev.replicate(np.array([0.0, 2, 2]))
    assert grad(lambda y: special.xlogy(x, y), y).tolist() == [0, 0, 1.5]
    assert grad(lambda y: special.xlogy(0, y), y).tolist() == [0, 0, 0]
    assert grad(lambda x: special.xlogy(x, y), x).tolist() == pytest.approx([-INF, math.log(2), math.log(2)])
    assert grad(lambda x: special.xlogy(x, y)[1], x).tolist() == pytest.approx([0, math.log(2), 0])


def test_other_functions_are_refused_by_name(dev):
    with pytest.raises(LookupError, match="j0"):
        grad(special.j0, dev.replicate(np.ones(2)))


def test_gradients_do_not_import_scipy():
    program = """
import sys, parallel_device as pdev
with pdev.ParallelDevice(1) as dev:
    pdev.value_and_grad(lambda x: (x @ x).sum())(dev.numpy.ones(2))
assert "scipy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
