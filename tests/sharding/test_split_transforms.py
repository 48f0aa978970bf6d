"""Tapes, traced functions and loops on split arrays, against the same on CPUs or in NumPy."""

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from splitting import LAYOUTS, split

import parallel_device as pdev
import parallel_device.numpy as np

TABLE = numpy.random.default_rng(0).normal(size=(50, 6))
WEIGHTS = numpy.linspace(0.5, 1, 6)

LOSSES = """
((x @ w - 1) ** 2).mean()
((x - x.mean(0)) / x.std(0) * w * x).max(1).sum()
((x[2:] + x[:-2] - w * x[1:-1]) ** 2).sum() + x.max()
(np.roll(x, 3, 0) * np.pad(x * w, 1)[2:, 1:-1]).sum()
(np.cumsum(x * w, 0) ** 2).sum()
(x.reshape(4, 75) ** 2 @ np.arange(75.0)).sum() * w[0]
(x[3] * w).sum() + (x[[1, 49, 1]] ** 2).sum() + (x[np.arange(50)[::-1]] * x).sum()
(x[x[:, 0] > 0] ** 2 * w).sum()
(np.concatenate([x, x * w]) ** 3).sum() + (x.T @ x).sum()
(np.sort(x * w, 0)[:9] ** 2).sum()
np.trace(x * w) ** 2 + (x.diagonal() ** 2).sum()
""".strip().splitlines()


def gradients(source, x, w):
    value, grads = pdev.value_and_grad(lambda pair: eval(source, {"np": np, "x": pair[0], "w": pair[1]}))((x, w))
    return [numpy.asarray(each) for each in (value, *grads)]


@pytest.mark.parametrize("source", LOSSES)
def test_gradients_are_those_of_the_whole(dev, source):
    with pdev.ParallelDevice(1) as local:
        pdev.set_default_device(local)
        wanted = gradients(source, np.array(TABLE), np.array(WEIGHTS))
    pdev.set_default_device(dev)
    for layout in list(LAYOUTS)[LOSSES.index(source) % 2 :: 2]:
        for pair in zip(gradients(source, split(dev, TABLE, layout), np.array(WEIGHTS)), wanted):
            assert_allclose(*pair, 1e-10, 1e-10, strict=True)


def test_a_tape_takes_split_sources_and_targets(dev, gathered):
    x, w = np.array(TABLE), pdev.Variable(dev.replicate(WEIGHTS))
    moved = x.reshape(4, 75)
    with pdev.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y, z = x * x * w + pdev.stop_gradient(x), moved * 3
        with pytest.raises(TypeError, match="gradient"):
            numpy.asarray(y)
    for_x, for_w = tape.gradient(y, [x, w])
    assert for_x.split_axis == 0
    assert_allclose(for_x, 2 * TABLE * WEIGHTS)
    assert_allclose(for_w, (TABLE**2).sum(0))
    assert_allclose(tape.gradient(y, x, TABLE), 2 * TABLE**2 * WEIGHTS)
    assert_array_equal(tape.gradient(z, x), 3)
    assert not gathered()


def test_forward_mode(dev):
    x = np.array(TABLE)
    with pdev.ForwardAccumulator(x, numpy.ones_like(TABLE)) as forward:
        y = x[1:] * x[:-1]
    assert_allclose(forward.jvp(y), TABLE[1:] + TABLE[:-1])


def test_a_custom_gradient(dev):
    halving = pdev.custom_gradient(lambda x: (x * 1, lambda upstream: upstream / 2))
    assert_array_equal(pdev.value_and_grad(lambda x: halving(x).sum())(np.array(TABLE))[1], 0.5)


def test_a_traced_function_reads_writes_and_returns_split_arrays(dev, gathered):
    def step(u, rows):
        u[1:-1] += 0.1 * (u[2:] + u[:-2] - source[1:-1])
        return u - u.mean(0), u[rows].sum()

    traced, source, u, wanted = pdev.function(step), np.array(TABLE), np.array(TABLE), TABLE.copy()
    for number in range(3):
        source = source.__imul__(2)
        centred, total = traced(u, np.array([number]))
        kept, source = source, numpy.asarray(source)
        expected = step(wanted, [number])
        source = kept
        assert centred.split_axis == 0
        assert_allclose(centred, expected[0], atol=1e-12)
        assert_allclose(total, expected[1])
        assert_array_equal(u, wanted)
    assert (traced.traces, gathered()) == (1, 0)


def test_a_loop_keeps_its_state_split(dev, gathered):
    def body(state):
        u, count = state
        return (np.pad(u, ((1, 1), (0, 0)))[2:] + u) / 3, count + 1

    u, count = pdev.while_loop(lambda state: abs(state[0]).max() > 0.05, body, (np.array(TABLE), 0))
    wanted = TABLE, 0
    while abs(wanted[0]).max() > 0.05:
        wanted = (numpy.pad(wanted[0], ((1, 1), (0, 0)))[2:] + wanted[0]) / 3, wanted[1] + 1
    assert (u.split_axis, count, gathered()) == (0, wanted[1], 0)
    assert_array_equal(u, wanted[0])
