"""A scalar draw promotes in a recording as the eager number does. The oracle is the same program on NumPy."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from strict_backend import StrictDevice

import parallel_device as pdev
import parallel_device.numpy as pnp


@pytest.fixture(autouse=True)
def default(dev):
    pdev.set_default_device(dev)
    yield
    pdev.set_default_device(None)


@pdev.op
def scaled(x, factor):
    return x * factor


def assigned(x, value):
    y = x * 1
    y[0] = value
    return y


def copied(x, value):
    np.copyto(y := x * 1, value)
    return y


def assert_replays_match(fn, x, make=lambda xp: xp.random.default_rng(0)):
    oracle, rng = make(np), make(pnp)
    traced = pdev.function(lambda x: fn(pnp, rng, x))
    for _ in range(4):
        assert_array_equal(np.asarray(traced(pnp.array(x))), np.asarray(fn(np, oracle, x.copy())), strict=True)
    assert traced.traces == 1


FLOATS = """
x * n; n - x; x ** n; n ** x; x // n; divmod(x, n)[1]; x[0] * n; x[0] ** n; x[x > 0.3] * n; x[x > 0.3] ** n
x * (2 * n - 1); x / (n + rng.normal()) ** 2; x * -abs(n); x * round(n, 2); x * round(9 * n); x * divmod(7, n)[1]
x * (n * 1j); x * (2 * (n < 0.5) - 1); x * ((n < 2) + (n < 3)); x * 2.0 ** -(n < 2); x == (0 * n + 0.1)
operator.imul(x * 1, n); operator.ipow(x * 1, n); x * operator.iadd(n, 1); xp.add(x, n, out=x * 1)
xp.add(x, n, dtype="f8"); xp.maximum(x, n); xp.add(x, n, where=x > 0, out=x * 1); np.ones(2, "f4") * n
np.float32(3) * n; n * np.float32(3); xp.where(x > 0.5, x, n); xp.where(n < 0.5, n, x); xp.clip(x, n, 2)
x.clip(n); xp.clip(x, max=n); xp.clip(n, x, 2); xp.clip(x, 0, n, out=x * 1); xp.quantile(x, n)
xp.linspace(x[0], n, 3); xp.gradient(x, n); xp.select([x > 0.5], [x], n); xp.concatenate([x, n], axis=None)
xp.zeros(2, xp.result_type(x, n)); xp.full_like(x, n); assigned(x, n); copied(x, n)
x * xp.exp(n); x * xp.array(n, float); x * xp.asarray(n); x * xp.array(n); x * (n * np.float64(2)); x * xp.add(n, 1)
xp.append(x, n); xp.dot(x, n); x * rng.integers(1, 9); x * rng.poisson(3); x * rng.choice(5); x * rng.normal(n)
x * rng.normal(x[0]); x * rng.random(()); x * rng.choice([0.1, 0.2])
"""
INTEGERS = """
x + n; n - x; x * (n // 2 + 1); x << (n & 1); x / n; x ** (n % 3); x < n + 1000; x > -n; x * (n / 2); x[n % 3]
operator.iadd(x * 1, n); xp.where(x > 1, x, n); xp.clip(x, 1, n); xp.roll(x, n); copied(x, n); assigned(x, n)
"""


def expressions(table):
    return [each.strip() for line in table.strip().splitlines() for each in line.split(";")]


@pytest.mark.parametrize("expression", expressions(FLOATS))
def test_a_drawn_float(expression):
    fn = eval(f"lambda xp, rng, x, n: {expression}", globals() | {"operator": operator})
    assert_replays_match(lambda xp, rng, x: fn(xp, rng, x, rng.random()), np.arange(1, 40, dtype="f4") / 10)


@pytest.mark.parametrize("expression", expressions(INTEGERS))
def test_a_drawn_integer(expression):
    fn = eval(f"lambda xp, x, n: {expression}")
    x = np.arange(5, dtype="u1")
    assert_replays_match(lambda xp, rng, x: fn(xp, x, rng.randint(1, 9)), x, lambda xp: xp.random.RandomState(0))


@pytest.mark.parametrize("kind", ["cpu", "strict"])
def test_a_large_array_on_each_back_end(kind):
    with pdev.ParallelDevice(2 if kind == "cpu" else [StrictDevice(0), StrictDevice(1)]) as device:
        pdev.set_default_device(device)
        assert_replays_match(lambda xp, rng, x: x * (2 * rng.random() - 1) + x, np.arange(300_000, dtype="f4"))


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (lambda x, n: x + (n + 300), OverflowError),
        (lambda x, n: assigned(x, n + 300), OverflowError),
        (lambda x, n: x * (1 / (n - n)), ZeroDivisionError),
    ],
)
def test_a_replay_raises_what_the_eager_number_would(fn, error):
    with pytest.raises(error):
        fn(np.ones(2, "i1"), np.random.default_rng(0).poisson())
    rng = pnp.random.default_rng(0)
    with pytest.raises(error):
        pdev.function(lambda x: fn(x, rng.poisson()))(pnp.ones(2, "i1")).wait()


@pytest.mark.parametrize("fn", [lambda n: (n - 1) ** 0.5, lambda n: 2 ** -(n < 2)])
def test_a_power_whose_type_depends_on_its_value_raises(fn):
    rng = pnp.random.default_rng(0)
    with pytest.raises(pdev.TracingError, match="but was recorded with type"):
        pdev.function(lambda: fn(rng.random()))().wait()


def test_an_op_gets_a_python_number(dev):
    rng, x = pnp.random.default_rng(0), np.ones(4, "f4")
    found = pdev.function(lambda x: scaled(x, rng.random()))(dev.shard(x))
    assert_array_equal(dev.gather(found), x * np.random.default_rng(0).random(), strict=True)


def test_a_loop_keeps_float32():
    oracle, rng, expected = np.random.default_rng(0), pnp.random.default_rng(0), np.ones(3, "f4")
    for _ in range(3):
        expected = expected + oracle.normal()
    found = pdev.while_loop(lambda x: True, lambda x: x + rng.normal(), pnp.ones(3, "f4"), max_iterations=3)
    assert_array_equal(np.asarray(found), expected, strict=True)


def test_training_in_float32_has_the_eager_bits(dev):
    def train(wrap):
        rng, weights, rate = (
            pnp.random.default_rng(0),
            pdev.Variable(pnp.ones(4, "f4")),
            pdev.Variable(pnp.ones((), "f4")),
        )

        @wrap
        def step(x):
            with pdev.GradientTape() as tape:
                loss = pdev.all_reduce(((x @ weights * rng.random()) ** 2).sum())
            rate.assign(rng.random() / 100)
            weights.assign_sub(rate * rng.random() * tape.gradient(loss, weights))

        for _ in range(3):
            step(dev.shard(np.ones((6, 4), "f4")))
        return np.asarray(weights)

    assert_array_equal(train(pdev.function), train(lambda fn: fn), strict=True)
