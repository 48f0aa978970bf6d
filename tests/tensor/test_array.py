"""`pdev.Array`: which ops give one, and that its scalars are NumPy's own."""

import copy
import pickle
import warnings

import numpy
import pytest
from array_programs import assert_same, data
from differences import grad, jvp
from numpy.testing import assert_allclose, assert_array_equal
from paths import PATHS, forced, open_with_threads
from support import assert_components, occupied

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device._thresholds import thresholds

HOST = numpy.arange(1.0, 7.0)
EXPRESSIONS = """x * 2 + x; -x; x > 1; x ** 2; x[1:]; x[::-1].T; x[None]; x[0, ...]; x[x > 1]; x[[0, 1]]; x.copy()
x.astype('f4'); x.real; x.reshape(1, -1).sum(0); np.where(x > 1, x, 0); np.concatenate([x, x]); np.cumsum(x)
np.zeros_like(x); np.asarray(x); np.modf(x)[1]; x + numpy.ones(1); numpy.float32(2) * x; numpy.sqrt(abs(x))
x[3]; x[-1] * 2; (x + 1)[2]; x.sum(); x.mean(); np.max(x); x.argmax(); (x > 1).any(); (x > 1) @ (x > 2)
np.add.reduce(x); numpy.min(x); x[0, ...] + 1; x[0, ...][()]; next(iter(x)); x.astype('i1').sum()"""


@pytest.fixture
def dev():
    with warnings.catch_warnings(action="default"), open_with_threads(2, prompt_errors=True) as dev:
        pdev.set_default_device(dev)
        yield dev
        pdev.set_default_device(None)


def check_expressions(size):
    host = data(0, size, "float64")
    x = np.array(host)
    for source in EXPRESSIONS.replace("\n", "; ").split("; "):
        got = eval(source, {"np": np, "numpy": numpy, "x": x})
        assert_same(got, eval(source, {"np": numpy, "numpy": numpy, "x": host}), f"`{source}`")


def assert_0d_array(got, wanted):
    assert (type(got), got.shape, float(pdev.stop_gradient(got))) == (pdev.Array, (), wanted)


@pytest.mark.parametrize("path", PATHS)
def test_results_on_every_path(dev, path):
    with forced(path):
        check_expressions(600)


@pytest.mark.parametrize("excess", [0, 1])
@pytest.mark.parametrize("threshold", ["lazy", "eager", "largest_lazy"])
def test_results_on_both_sides_of_a_threshold(dev, threshold, excess):
    check_expressions(getattr(thresholds, threshold) + excess)


def test_an_op_behind_a_function_gives_an_array_without_waiting(dev):
    x = np.array(HOST)
    with occupied(dev):
        y = x * 2
        assert not y.is_ready()
    assert_same(y, HOST * 2)


@pytest.mark.parametrize("size", [6, 8000, 2**18])
@pytest.mark.parametrize(
    "source", ["x + p", "p * x", "np.where(x > 1, x, p)", "np.stack([x, p])", "x @ p", "x[p > 0]", "p[x > 0]"]
)
def test_a_plain_tensor_among_the_operands_gives_a_plain_tensor(dev, source, size):
    host = numpy.arange(size) % 3
    got = eval(source, {"np": np, "x": np.array(host), "p": dev.replicate(host)})
    assert type(got) is pdev.ParallelTensor
    assert_array_equal(got, eval(source, {"np": numpy, "x": host, "p": host}))


def test_an_array_is_an_operand_for_every_device(dev):
    got = np.array(HOST) + dev.pack([1.0, 2.0])
    assert type(got) is pdev.ParallelTensor
    assert_components(got, HOST + 1, HOST + 2)


@pytest.mark.parametrize("size", [6, 8000])
def test_replicate_gives_a_plain_tensor(dev, size):
    plain = dev.replicate(np.ones(size) * 2)
    assert [type(each) for each in (plain, plain + 1, plain.sum(), plain[0])] == [pdev.ParallelTensor] * 4
    assert_array_equal(plain, numpy.full(size, 2.0))


@pytest.mark.parametrize("size", [6, 8000, 2**18])
@pytest.mark.parametrize(
    "write",
    [
        *["x[...] = p", "x[0] = p", "x += p", "x[1:][::2] *= p", "x[x > 0] = p", "x[p.astype(int)] = 0"],
        *["np.add(x, p, out=x)", "np.copyto(x, p)", "x.fill(p)", "np.add.at(x, [0], p)", "np.put(x, [0], p)"],
    ],
)
def test_a_value_that_is_not_replicated_cannot_be_written(dev, write, size):
    x = np.ones(size) * 2
    with pytest.raises(pdev.NotReplicatedError):
        exec(write, {"np": np, "x": x, "p": dev.pack([1.0, 2.0])})
    assert_same(x, numpy.full(size, 2.0))


def test_a_replicated_plain_tensor_can_be_written(dev):
    x = before = np.array(HOST)
    x += dev.replicate(HOST)
    assert x is before
    assert_same(x, HOST * 2)


def test_only_a_watched_operand_gives_a_0d_array(dev):
    x, other = np.array(HOST), np.array(HOST)
    with pdev.GradientTape() as tape:
        tape.watch(x)
        assert_0d_array(x.sum(), 21)
        assert_0d_array((x * other)[1], 4)
        assert_same(other.sum(), HOST.sum())
    assert_same(x.sum(), HOST.sum())
    with pdev.ForwardAccumulator(x, other):
        assert_0d_array(x.sum(), 21)


def test_the_array_namespace_gives_0d_arrays(dev):
    x = np.array(HOST)
    xp = x.__array_namespace__()
    assert_0d_array(xp.sum(x), 21)
    assert_same(xp.multiply(x, 2), HOST * 2)


@pytest.mark.xfail(strict=True, reason="The namespace's ufuncs are NumPy's own, which cannot tell who offered them.")
def test_the_ufuncs_of_the_array_namespace_give_0d_arrays(dev):
    xp = (x := np.array(HOST)).__array_namespace__()
    assert_0d_array(xp.add(xp.max(x), 1), 7)


@pytest.mark.parametrize("size", [6, 8000])
def test_gradients(dev, size):
    def function(x):
        return (np.sin(x) * x.mean()).sum() + x[1] ** 2

    host = data(0, size, "float64")
    wanted = numpy.cos(host) * host.mean() + numpy.sin(host).mean() + 2 * host * (numpy.arange(size) == 1)
    gradient = grad(function, np.array(host) + 0)
    assert type(gradient) is pdev.Array
    assert_allclose(gradient, wanted)
    assert_allclose(float(jvp(function, np.array(host), np.ones(size))), wanted.sum())


def test_a_scalar_is_a_0d_array_only_while_tracing(dev):
    seen = []

    @pdev.function
    def centred(x):
        mean = x.mean()
        seen.append((type(x), type(mean), mean.shape))
        return x - mean, mean

    for host in (HOST, HOST * 3):
        rest, mean = centred(np.array(host))
        assert_same(rest, host - host.mean())
        assert_same(mean, host.mean())
    assert seen == [(pdev.Array, pdev.Array, ())]


def test_numpy_scalars_are_inputs_of_a_traced_function(dev):
    scaled, x = pdev.function(lambda x, scale: x * scale), np.array(HOST)
    for index in range(4):
        assert_same(scaled(x, x[index]), HOST * HOST[index])
    assert scaled.traces == 1


def test_a_traced_function_writes_an_array(dev):
    double, x = pdev.function(lambda x: np.multiply(x, 2, out=x)), np.array(HOST)
    for _ in range(3):
        double(x)
    assert_same(x, HOST * 8)


def test_while_loop(dev):
    x = np.array(HOST)
    halved, total = pdev.while_loop(lambda s: s[0].max() > 1, lambda s: (s[0] / 2, s[1] + s[0].sum()), (x, x[0]))
    assert_same(halved, HOST / 8)
    assert_same(total, HOST[0] + 1.75 * HOST.sum())
    assert_same(x, HOST)


@pytest.mark.parametrize("size", [6, 8000])
def test_checkpoints(dev, size, tmp_path):
    x = np.ones(size) * 2
    pdev.save(tmp_path / "state", {"x": x, "view": x[::2], "total": x.sum()})
    loaded = pdev.load(tmp_path / "state", dev)
    assert_array_equal(loaded["x"], numpy.full(size, 2.0), strict=True)
    assert_array_equal(loaded["view"], numpy.full(size // 2, 2.0), strict=True)
    assert loaded["x"].is_replicated
    assert float(loaded["total"]) == 2 * size


@pytest.mark.parametrize("size", [6, 8000])
def test_an_array_pickles_as_a_numpy_array(dev, size):
    loaded = pickle.loads(pickle.dumps(np.ones(size) * 2))
    assert type(loaded) is numpy.ndarray
    assert_array_equal(loaded, numpy.full(size, 2.0), strict=True)


@pytest.mark.parametrize("size", [6, 8000, 2**18])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, np.copy, np.array, pdev.Array.copy])
def test_a_copy_is_an_array_of_its_own(dev, duplicate, size):
    x = np.ones(size) * 2
    y = duplicate(x)
    x += 1
    y *= 5
    assert_same(x, numpy.full(size, 3.0))
    assert_same(y, numpy.full(size, 10.0))
