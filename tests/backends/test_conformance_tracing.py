"""Traced functions and loops on every back end."""

import numpy as np
import pytest
from components import DATA, assert_close, on_host
from numpy.testing import assert_allclose, assert_array_equal
from support import PATIENCE
from test_conformance import OPS

import parallel_device as pdev
import parallel_device.dask


def shards():
    return np.random.default_rng(2).uniform(0.5, 2, (3, *DATA.shape))


def assert_same(got, wanted):
    for x, y in zip(got, wanted, strict=True):
        assert x.is_replicated == y.is_replicated
        for part, other in zip(on_host(x), on_host(y), strict=True):
            assert_array_equal(part, other, strict=True)


def test_traced_ops(dev):
    def program(x):
        return [op(x) for op in OPS.values()]

    traced = pdev.function(program)
    for data in shards():
        assert_same(traced(dev.shard(data)), program(dev.shard(data)))
    assert traced.traces == 1


SOURCES = {
    "argument": lambda x: x,
    "result": lambda x: x * 2,
    "transposed result": lambda x: (x * 2).T,
    "result in Fortran order": lambda x: x.T.copy("K"),
}


@pytest.mark.parametrize("place", ["shard", "replicate"])
@pytest.mark.parametrize("source", SOURCES)
def test_traced_writes_follow_views_and_spare_copies(dev, source, place):
    def program(x):
        base = SOURCES[source](x)
        flat, turned, other = base.reshape(-1), base.T, base.T.reshape(-1)
        pairs = flat.reshape(-1, 2)
        flat += 1
        turned *= 2
        np.add(other[::3], 10, out=other[::3])
        pairs -= 0.5
        base += 100
        return base, flat, turned, other, pairs, flat * 1, other * 1, base.ravel()

    def outcome(function, x):
        results = function(x)
        results[-1][:2] = -1
        results[3][-1] = -2
        return x, *results

    traced, placed = pdev.function(program), getattr(dev, place)
    for data in shards()[:2]:
        assert_same(outcome(traced, placed(data)), outcome(program, placed(data)))
    assert traced.traces == 1


def test_traced_item_assignment(dev):
    def program(x):
        y = (x + 1).reshape(-1, 2).T
        y[0] = 5
        y[y > 2.5] = -1
        x[1:] = x[:-1]
        x.reshape(-1)[::3] -= y.sum()
        return x, y

    traced = pdev.function(program)
    for data in shards()[:2]:
        assert_same(traced(dev.shard(data)), program(dev.shard(data)))


@pytest.mark.parametrize("source", ["result", "transposed result"])
def test_traced_gradients_of_writes_through_reshapes(dev, source):
    def program(x):
        with pdev.GradientTape() as tape:
            tape.watch(x)
            base = SOURCES[source](x)
            flat = base.reshape(-1)
            flat *= x.ravel()
            base *= 3
            loss = pdev.all_reduce((base * base).sum() + np.sin(flat).sum())
        return tape.gradient(loss, x)

    assert_close(pdev.function(program)(dev.shard(DATA)), on_host(program(dev.shard(DATA))))


def test_a_traced_training_step(dev):
    def trainer():
        w, rng = pdev.Variable(dev.replicate(DATA[0] / 9)), dev.default_rng(3)
        clipped = pdev.op(lambda a: np.minimum(a, 1.5))

        def step(x, rate):
            with pdev.GradientTape() as tape:
                loss = pdev.all_reduce((np.tanh((x + rng.normal(size=4)) @ w) ** 2).sum())
            w.assign_sub(rate * tape.gradient(loss, w))
            return loss, w * 1, pdev.all_gather(clipped(x)), rng.random(like=x)

        return step

    eager, traced = trainer(), pdev.function(trainer())
    for data in shards():
        assert_same(traced(dev.shard(data), data[0] / 9), eager(dev.shard(data), data[0] / 9))
    assert traced.traces == 1


def test_an_error_in_a_replay_names_its_line_and_spares_variables(dev):
    w = pdev.Variable(dev.replicate(DATA[0]))

    @pdev.op
    def checked(a):
        if pdev.device_index() == 1 and np.sum(a) < 0:
            raise KeyError("on purpose")
        return a

    @pdev.function
    def step(x):
        w.assign_add(1.0)
        return pdev.all_reduce(checked(x).sum())

    step(dev.shard(DATA))
    with pytest.raises(KeyError, match="on purpose") as caught:
        step(dev.shard(-DATA)).wait(PATIENCE)
    line = step.__wrapped__.__code__.co_firstlineno + 3
    assert f"Raised by checked, recorded at {__file__}:{line}" in caught.value.__notes__
    assert_allclose(float(step(dev.shard(DATA))), DATA.sum())
    assert_array_equal(w, DATA[0] + 1 + 1)


@pytest.mark.parametrize("is_traced", [False, True])
def test_while_loop(dev, is_traced):
    def program(loop):
        rng, turns = dev.default_rng(4), pdev.Variable(dev.replicate(0))

        def body(state):
            x, _, count = state
            turns.assign_add(1)
            x = (x.T * 1.5).T + rng.random(4)
            x.reshape(-1)[0] += 1
            return x, pdev.all_reduce(x.sum()), count + 1

        return lambda x: (*loop(lambda state: state[1] < 1000, body, (x, x.device.replicate(0.0)[()], 0))[:2], turns)

    def in_python(condition, body, state):
        while condition(state):
            state = body(state)
        return state

    eager, looped = program(in_python), program(pdev.while_loop)
    looped = pdev.function(looped) if is_traced else looped
    for data in shards()[:2]:
        assert_same(looped(dev.shard(data)), eager(dev.shard(data)))


def test_a_loop_ends_at_its_limit_or_when_cancelled(dev):
    assert int(pdev.while_loop(lambda n: n >= 0, lambda n: n + 1, dev.replicate(0), max_iterations=5)) == 5
    entered = dev.queue("looping", 1)
    announce = pdev.op(lambda n: (entered.put(0) if n == 3 else None) or n)
    endless = pdev.while_loop(lambda n: n >= 0, lambda n: n + 1 + 0 * pdev.all_reduce(announce(n)), dev.replicate(0))
    entered.get(PATIENCE)
    dev._dispatcher.interrupt()  # As Ctrl-C does.
    with pytest.raises(pdev.CancelledError):
        endless.wait(PATIENCE)
