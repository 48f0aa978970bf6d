"""Gradients cross between a nested device and its inner ones, and count each value once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parallel_device as pdev

DATA = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
"""A row for each inner ParallelDevice, and a column for each of its devices."""


@pytest.fixture
def inners():
    with pdev.ParallelDevice(3) as a, pdev.ParallelDevice(3) as b:
        yield a, b


@pytest.fixture
def outer(inners):
    with pdev.ParallelDevice(inners) as device:
        yield device


@pytest.fixture
def data(outer, inners):
    return outer.pack([inner.pack(row) for inner, row in zip(inners, DATA)])


def total(x):
    return pdev.all_reduce(x.device.pack([pdev.all_reduce(part) for part in x.device.unpack(x)]))


def values(x):
    return np.array([part.device.gather(part) for part in x.device.unpack(x)])


def test_one_value_on_each_inner_device(data):
    loss, grad = pdev.value_and_grad(lambda x: total(x**3))(data)
    assert_allclose(float(loss), (DATA**3).sum())
    assert_allclose(values(grad), 3 * DATA**2)


def test_a_replicated_source_gets_the_sum_over_both_levels(outer, data):
    grad = pdev.value_and_grad(lambda w: total(w * w * data + w) + w)(outer.replicate(3.0))[1]
    assert_allclose(float(grad), 6 * DATA.sum() + DATA.size + 1)


def test_the_inner_devices_are_summed_without_unpack_too(outer, data):
    grad = pdev.value_and_grad(lambda w: pdev.all_reduce(w * data + w))(outer.replicate(3.0))[1]
    assert_allclose(float(grad), DATA.sum() + DATA.size)


def test_inner_variables_get_gradients_through_pack(outer, inners, data):
    weights = [pdev.Variable(inner.replicate(2.0)) for inner in inners]
    with pdev.GradientTape() as tape:
        packed = outer.pack(weights)
        assert outer.gather(packed).tolist() == [2, 2]
        loss = total(packed**2 * data)
    assert_allclose([float(grad) for grad in tape.gradient(loss, weights)], 4 * DATA.sum(1))


def test_an_inner_target(outer, data):
    with pdev.GradientTape() as tape:
        tape.watch(data)
        target = outer.unpack(data)[1] * outer.unpack(data)[1]
    assert_allclose(values(tape.gradient(target, data)), 2 * DATA * [[0], [1]])


def test_a_round_trip_counts_once(outer, inners):
    def loss(x):
        part = outer.unpack(outer.pack([x, inners[1].replicate(0.0)]))[0]
        return part * x

    assert float(pdev.value_and_grad(loss)(inners[0].replicate(3.0))[1]) == 6


def test_forward_mode_and_second_order(outer, data):
    w = outer.replicate(3.0)
    with pdev.ForwardAccumulator(w, 2.0) as accumulator:
        loss = total(w**3 * data)
    assert_allclose(float(accumulator.jvp(loss)), 2 * 27 * DATA.sum())
    first = pdev.value_and_grad(lambda w: total(w**3 * data))
    assert_allclose(float(pdev.value_and_grad(lambda w: first(w)[1])(w)[1]), 18 * DATA.sum())


def test_three_levels_beside_a_cpu(outer, data):
    def loss(w):
        nested = top.unpack(w * top.pack([data, np.array(10.0)]))[0]
        return total(nested * nested)

    with pdev.ParallelDevice([outer, "cpu:0"]) as top:
        grad = pdev.value_and_grad(loss)(top.replicate(3.0))[1]
        assert_allclose(float(grad), 6 * (DATA**2).sum())
