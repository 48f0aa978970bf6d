"""A watched value that leaves the tape's sight gives a gradient or an error, and never a silent zero."""

import cmath
import io
import math
import pickle
import re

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
        lambda w: pnp.linspace(w[0], 4, 3),
        lambda w: pdev.all_reduce(w.device.default_rng(0).normal(w)),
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
        (lambda w: pnp.asarray(w[1], pnp.float32), [0, 1]),
    ],
)
def test_creation_keeps_the_gradient(w, fn, expected):
    assert_array_equal(gradient(fn, w), expected)


def into_host(w):
    total = np.zeros(2)
    total[:] = w
    return total


def into_an_element(w):
    total = np.zeros(2)
    total[0] = w[0]
    return total


def through_a_queue(w):
    queue = w.device.queue("gradients")
    queue.put({"w": w[::-1]})
    return queue.get()["w"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda w: math.exp(w[0]),
        lambda w: float(w.sum()),
        lambda w: cmath.exp(w[0]).real,
        lambda w: np.float64(w[0]),
        lambda w: np.frombuffer(w.data),
        lambda w: w.to_numpy(),
        lambda w: np.asarray(w.flat),
        lambda w: w.astype(object).astype(float),
        lambda w: np.copyto(np.zeros(2), w) or 0,
        into_an_element,
        through_a_queue,
        lambda w: pdev.all_gather(next(w.device.prefetch([w]))),
        lambda w: w.device.numpy.arange(w[0], 4),
        lambda w: w.device.numpy.kaiser(4, w[0]),
        lambda w: w.device.numpy.fft.fftfreq(4, d=w[0]),
        lambda w: w.device.numpy.fromiter((each for each in w), float),
        lambda w: w.device.numpy.mgrid[w[0] : 4],
        lambda w: pnp.arange(w[0], 4),
        lambda w: pnp.fromiter((each for each in w), float),
        lambda w: pnp.mgrid[w[0] : 4 : 3j],
        lambda w: pnp.r_[w[0] : 4 : 3j],
        lambda w: pnp.vectorize(lambda x: x * x)(w),
        lambda w: pnp.random.default_rng(0).choice(2, p=w / 3),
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
def test_an_implicit_conversion_raises(w, fn):
    remedies = r"item.*tolist.*gather.*stop_gradient"
    with pytest.raises((TypeError, ValueError)) as caught:
        gradient(fn, w)
    # When NumPy fails to store one element of anything that can be indexed, it raises ValueError from our error.
    error = caught.value.__cause__ if caught.type is ValueError else caught.value
    assert type(error) is TypeError and re.search(remedies, str(error))
    with pdev.ForwardAccumulator(w, [1.0, 1.0]), pytest.raises(caught.type):
        fn(w)
    assert_array_equal(gradient(lambda w: fn(pdev.stop_gradient(w)), w), [0, 0])


def test_explicit_ways_printing_and_saving_are_quiet(w, tmp_path):
    def logged(w):
        loss = (w * w).sum()
        assert (loss.item(), f"{loss:.1f}", str(loss), w.tolist()) == (5, "5.0", "5.0", [1, 2])
        assert (int(loss), round(loss), bool(loss)) == (5, 5, True)
        assert w.device.gather(w).tolist() == w.device.unpack(w)[0].tolist() == [1, 2]
        assert pickle.loads(pickle.dumps(w)).tolist() == [1, 2]
        assert "[1. 2.]" in repr(w) and pnp.format_float_positional(loss) == "5."
        np.save(io.BytesIO(), w)
        pnp.savetxt(io.BytesIO(), w)
        pdev.save(tmp_path / "state", w)
        assert np.array2string(w) == "[1. 2.]"
        assert np.asarray(w > 1).tolist() == [False, True]
        pnp.testing.assert_allclose(w, [1, 2])
        return loss

    assert_array_equal(gradient(logged, w), [2, 4])


def test_a_custom_gradient_may_compute_on_the_host(w):
    @pdev.custom_gradient
    def square(x):
        return x.device.replicate(np.asarray(x) ** 2), lambda g: g * 2 * np.asarray(x)

    assert_array_equal(gradient(square, w), [2, 4])


def test_a_custom_gradient_cannot_hide_a_tensor_that_it_was_not_given(w):
    def scaled(w):
        return pdev.custom_gradient(lambda x: (x * float(w[0]), lambda g: g))(w.device.replicate(1.0))

    with pytest.raises(LookupError, match="positional arguments"):
        gradient(scaled, w)


def test_a_variable_is_refused_only_while_a_tape_is_open(w):
    variable = pdev.Variable(w)
    with pdev.GradientTape():
        assert float(w[0]) == 1
        with pytest.raises(TypeError, match="stop_gradient"):
            float(variable[0])
    assert float(variable[0]) == 1


def test_a_traced_draw_refuses_a_watched_parameter(w):
    rng = pnp.random.default_rng(0)
    with pytest.raises(TypeError, match="stop_gradient"):
        pdev.function(pdev.value_and_grad(lambda w: (rng.normal(w) + w).sum()))(w)
