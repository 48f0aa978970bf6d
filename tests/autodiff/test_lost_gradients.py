"""A watched value that leaves the tape's sight gives a gradient, an error or a warning, and never a silent zero."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parallel_device as pdev
import parallel_device.numpy as pnp

pytestmark = pytest.mark.filterwarnings("error")
RECORD = [("a", float), ("b", float)]


@pytest.fixture
def w():
    return pnp.array([1.0, 2.0])


def gradient(fn, w):
    return np.asarray(pdev.value_and_grad(lambda w: w[0] * 0 + np.sum(fn(w)))(w)[1])


def through_a_field(w):
    records = w.device.numpy.zeros(2, RECORD)
    records["a"] = w
    return records.copy()["a"]


@pytest.mark.parametrize(
    "fn",
    [
        through_a_field,
        lambda w: w.view(RECORD)["a"],
        lambda w: w.astype(RECORD)["b"],
        lambda w: w.astype("U32").astype(float),
        lambda w: w.device.numpy.arange(w[0], 4),
        lambda w: w.device.numpy.kaiser(4, w[0]),
        lambda w: w.device.numpy.fft.fftfreq(4, d=w[0]),
        lambda w: w.device.numpy.fromiter((each for each in w), float),
        lambda w: w.device.numpy.mgrid[w[0] : 4],
        lambda w: pnp.arange(w[0], 4),
        lambda w: pnp.linspace(w[0], 4, 3),
        lambda w: pnp.fromiter((each for each in w), float),
        lambda w: pnp.mgrid[w[0] : 4 : 3j],
        lambda w: pnp.r_[w[0] : 4 : 3j],
        lambda w: pnp.vectorize(lambda x: x * x)(w),
    ],
)
def test_a_path_with_no_gradient_raises(w, fn):
    with pytest.raises(LookupError, match="no gradient"):
        gradient(fn, w)
    with pdev.ForwardAccumulator(w, [1.0, 1.0]) as accumulator:
        y = fn(w)
    with pytest.raises(LookupError, match="no gradient"):
        accumulator.jvp(y)
    assert_array_equal(gradient(lambda w: (fn(w), w)[1], w), [1, 1])


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda w: pnp.full(3, w[0]), [3, 0]),
        (lambda w: pnp.full((3, 2), fill_value=w), [3, 3]),
        (lambda w: pnp.full((3, 2), [w[1], 1.0]), [0, 3]),
        (lambda w: w.device.numpy.full(3, w[1]), [0, 3]),
        (lambda w: pnp.array([w[0], w[1]]), [1, 1]),
        (lambda w: pnp.ones(2, like=w) * w, [1, 1]),
        (lambda w: pnp.float32(w[1]), [0, 1]),
    ],
)
def test_creation_keeps_the_gradient(w, fn, expected):
    assert_array_equal(gradient(fn, w), expected)


def into_host(w):
    total = np.zeros(2)
    total[:] = w
    return total


@pytest.mark.parametrize(
    "fn",
    [
        lambda w: np.array([w[0], w[1]]),
        lambda w: np.array([w[0], w[1]], float),
        lambda w: np.asarray(w * 2),
        lambda w: np.from_dlpack(w),
        lambda w: np.add(w, 1, out=np.zeros(2)),
        into_host,
        lambda w: w.device.replicate(np.array([w[0], w[1]])),
        lambda w: pnp.ma.sum(w),
        lambda w: pnp.random.default_rng(0).normal(w),
    ],
)
def test_a_host_conversion_warns_at_the_callers_line(w, fn):
    with pytest.warns(UserWarning, match="no gradient flows") as caught:
        gradient(fn, w)
    assert caught[0].filename == __file__
    assert_array_equal(gradient(lambda w: fn(pdev.stop_gradient(w)), w), [0, 0])


def test_logging_is_quiet(w):
    def logged(w):
        loss = (w * w).sum()
        assert (float(loss), loss.item(), f"{loss:.1f}", str(loss), w.tolist()) == (5, 5, "5.0", "5.0", [1, 2])
        assert np.array2string(w) == "[1. 2.]"
        assert np.asarray(w > 1).tolist() == [False, True]
        assert pnp.random.default_rng(0).choice(2, p=w / 3) in (0, 1)
        pnp.testing.assert_allclose(w, [1, 2])
        return loss

    assert_array_equal(gradient(logged, w), [2, 4])


def test_a_custom_gradient_may_compute_on_the_host(w):
    @pdev.custom_gradient
    def square(x):
        return x.device.replicate(np.asarray(x) ** 2), lambda g: g * 2 * np.asarray(x)

    assert_array_equal(gradient(square, w), [2, 4])
