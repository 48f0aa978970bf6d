"""Rules where finite differences cannot reach, and the cost of joins."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parallel_device as pdev

INF = np.inf


@pytest.fixture
def dev():
    with pdev.ParallelDevice(2) as device:
        yield device


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        *[
            (function, at, expected)
            for function in (np.logaddexp, np.logaddexp2)
            for at, expected in [
                ([1e300, 1e300], [0.5, 0.5]),
                ([-INF, -INF], [0.5, 0.5]),
                ([INF, INF], [0.5, 0.5]),
                ([-INF, 3], [0, 1]),
                ([INF, 3], [1, 0]),
            ]
        ],
        (np.logaddexp2, [2.0**52, 2.0**52 + 1], [1 / 3, 2 / 3]),
        (np.hypot, [-INF, 3], [-1, 0]),
        (np.hypot, [3e300, 4e300], [0.6, 0.8]),
        (np.arctan2, [INF, 3], [0, 0]),
        (np.arctan2, [0, 0], [0, 0]),
        (np.arctan, [1e155], [1e-310]),
        (np.arctan, [INF], [0]),
        (np.log10, [1e308], [1e-308 / np.log(10)]),
        (np.power, [INF, -1], [0, 0]),
        (np.power, [1e-320, 0], [0, np.log(1e-320)]),
        (lambda *x: np.linalg.norm(np.stack(x), 0.5), [0, 4], [0, 1]),
    ],
)
def test_rules_at_their_extremes(dev, function, at, expected):
    _, grad = pdev.value_and_grad(lambda x: function(*x))(dev.replicate(np.array(at, float)))
    assert_allclose(np.asarray(grad), expected)


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 3), (1, 0)), ((3, 3), (1, 0)), ((2, 3, 4), (2, 0, 1)), ((2, 3, 4), (2, 0))]
)
def test_average_with_reordered_axes(dev, shape, axis):
    weights = np.random.default_rng(0).uniform(1, 2, [shape[each] for each in axis])
    _, grad = pdev.value_and_grad(lambda x: np.average(x, axis, weights))(dev.replicate(np.ones(shape)))
    units = np.eye(np.prod(shape)).reshape(-1, *shape)
    assert_allclose(np.asarray(grad).ravel(), [np.average(unit, axis, weights).sum() for unit in units])


@pytest.mark.parametrize(
    "join",
    [
        *(np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.block),
        lambda parts: np.concatenate(parts, None),
        lambda parts: np.block([*parts, 1.0]),
    ],
)
def test_the_gradient_of_a_join_takes_a_few_ops_for_each_part(dev, join):
    parts = [dev.pack([np.full(2, float(i)), np.full(3, float(i))]) for i in range(40)]
    with pdev.GradientTape() as tape:
        tape.watch(parts)
        total = (join(parts) ** 2).sum()
    before = dev.stats()["ops_dispatched"]
    grads = tape.gradient(total, parts)
    assert dev.stats()["ops_dispatched"] - before < 6 * len(parts)
    assert_array_equal([dev.gather(grad) for grad in grads], [[2 * i] * 5 for i in range(40)])
