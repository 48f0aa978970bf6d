"""Replicated tensors where a script prints them, or hands them to plain Python."""

import datetime
import statistics

import numpy as np
import pytest

import parallel_device as pdev

DAYS = np.arange("2024-02-28", "2024-03-02", dtype="datetime64[D]")


def test_a_replicated_value_is_shown_once():
    with pdev.ParallelDevice(3) as dev:
        x = dev.replicate(np.arange(4).reshape(2, 2))
        ending = ", dtype=int64, replicated on cpu:0, cpu:1, cpu:2)"
        assert repr([x.sum()]) == f"[ParallelTensor(6{ending}]"
        assert repr(x) == f"ParallelTensor([[0 1]\n                [2 3]]{ending}"


@pytest.mark.parametrize("host", [DAYS, np.arange(6.0).reshape(2, 3).T, np.array(["a", "bc"]), np.arange(3)])
@pytest.mark.parametrize("pick", [lambda x: x, lambda x: x[1], lambda x: x[1, ...], lambda x: x.copy()[::-1][0]])
def test_a_cast_to_python_objects_is_numpys_own(dev, host, pick):
    got, expected = pick(dev.replicate(host)).astype(datetime.datetime), pick(host).astype(datetime.datetime)
    assert type(got) is type(expected)
    assert repr(got) == repr(expected)


def test_a_cast_to_python_objects_refuses_to_lose_the_gradient(dev):
    weights = pdev.Variable(dev.replicate([1.0]))
    with pdev.GradientTape(), pytest.raises(TypeError, match="lose the gradient"):
        weights.astype(object)


def test_the_statistics_module_is_given_a_remedy(dev):
    x = dev.replicate([1.0, 2.0])
    with pytest.raises(TypeError, match=r"x\.tolist\(\)"):
        statistics.mean(x)
    assert statistics.mean(x.tolist()) == 1.5
