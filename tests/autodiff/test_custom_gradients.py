"""Users' own gradients: custom and registered."""

import numpy as np
import pytest
from differences import grad, jvp
from numpy.testing import assert_array_equal
from support import assert_components

import parallel_device as pdev
from parallel_device._autodiff import pullbacks


@pytest.fixture(autouse=True)
def forget_registered_gradients():
    before = dict(pullbacks.registered)
    yield
    pullbacks.registered.clear()
    pullbacks.registered.update(before)


@pytest.fixture
def x(dev):
    return dev.replicate(np.array([1.0, 2.0, 3.0]))


@pdev.custom_gradient
def product(a, b, scale=1):
    return a * b, lambda upstream: (scale * upstream * b, 10 * upstream * a)


def test_custom_gradient(dev, x):
    d = dev.pack([1.0, 2.0])
    assert_array_equal(product(x, x), [1, 4, 9])
    assert_array_equal(grad(lambda a: product(a, a, scale=2), x), [12, 24, 36])
    assert_array_equal(grad(lambda a: pdev.all_reduce(product(a, d)), x), [3, 3, 3])
    assert_components(grad(lambda b: product(x, b), d), 60.0, 60.0)
    assert_array_equal(jvp(lambda a: product(a, a), x, np.ones(3)), [11, 22, 33])
    assert_array_equal(grad(lambda b: grad(lambda a: product(a, a), b), x), [11, 11, 11])


def test_a_custom_gradient_that_is_not_linear_sees_the_sum_over_devices(dev, x):
    clipped = pdev.custom_gradient(lambda a: (a, lambda upstream: np.minimum(upstream, 2.5)))
    assert_array_equal(grad(lambda a: pdev.all_reduce(clipped(a) * dev.pack([1.0, 2.0])), x), [2.5] * 3)


def test_a_custom_gradient_on_trees(x):
    @pdev.custom_gradient
    def split(tree):
        return (np.sinc(tree["a"]), tree["a"] * 2, "tag"), lambda upstream: {"a": upstream[0] + 7 * upstream[1]}

    assert_array_equal(grad(lambda a: split({"a": a})[1], x), [7, 7, 7])


@pytest.mark.parametrize(
    "function, error, message",
    [
        (lambda a, b: a, TypeError, "result, backward"),
        (lambda a, b: (a, lambda g: g), ValueError, "one gradient per argument"),
        (lambda a, b: (a, lambda g: (g[:, None], None)), ValueError, "shape of its argument"),
        (lambda a, b: (a, lambda g: (g[:2], None)), ValueError, "shape of its argument"),
    ],
)
def test_a_malformed_custom_gradient_is_refused(x, function, error, message):
    with pytest.raises(error, match=message):
        grad(lambda a: pdev.custom_gradient(function)(a, a), x)


@pytest.mark.parametrize("use", [lambda a, hidden: a * hidden, lambda a, hidden: hidden, lambda a, hidden: hidden[:]])
def test_a_custom_gradient_cannot_drop_a_tensor_that_it_closes_over(x, use):
    with pytest.raises(LookupError, match="positional"):
        grad(lambda a: pdev.custom_gradient(lambda b: (use(b, a), lambda g: g))(a * 1), x)


def test_registered_gradients(dev, x):
    def scaled(a, factor, *, shift):
        return a * factor + shift

    wrapped = pdev.op(scaled)
    pdev.register_gradient(wrapped, lambda g, y, a, factor, shift: (g * factor, None))
    pdev.register_gradient(np.i0, lambda g, y, a: 3 * g)
    pdev.register_gradient(np.exp, lambda g, y, a: -g)
    assert_array_equal(grad(lambda a: pdev.all_reduce(wrapped(a, np.arange(3), shift=1)), x), [0, 2, 4])
    assert_array_equal(grad(lambda a: np.i0(a) + np.exp(a), x), [2, 2, 2])
    assert_array_equal(jvp(np.i0, x, np.ones(3)), [3, 3, 3])
    with pytest.raises(LookupError, match="keyword"):
        grad(lambda a: pdev.all_reduce(wrapped(a, 1, shift=a)), x)
    pdev.register_gradient(scaled, lambda g, y, a, factor, shift: (5 * g,))
    assert_array_equal(grad(lambda a: pdev.all_reduce(dev.run(scaled, a, 2, shift=0)), x), [10, 10, 10])
    with pytest.raises(TypeError, match="two functions"):
        pdev.register_gradient("exp", scaled)
