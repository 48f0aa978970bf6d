"""``parallel_device.numpy`` in recordings. The oracle is the same program on NumPy, untraced."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cluster import cluster_client
from numpy.testing import assert_array_equal, assert_equal
from strict_backend import StrictDevice

import parallel_device as pdev
import parallel_device.dask
import parallel_device.numpy as pnp


@pytest.fixture(autouse=True)
def default(dev):
    pdev.set_default_device(dev)
    yield
    pdev.set_default_device(None)


def seeded_module(xp):
    xp.random.seed(3)
    return xp.random


def shuffled(rng, x):
    y = x.T * 1
    assert rng.shuffle(y) is None
    return y


def filled(rng, x):
    y = x.T * 1
    assert rng.standard_normal(None, float, y) is y and rng.permuted(y, axis=1, out=y) is y
    rng.random(out=y[:, 0])
    return y


COMMON = [
    lambda rng, x: rng.random(),
    lambda rng, x: rng.standard_normal(3),
    lambda rng, x: rng.normal(x, scale=[x[0, 0], 1, 2]),
    lambda rng, x: rng.uniform(-5, x[0, 0], size=(2, 2)),
    lambda rng, x: rng.binomial(9, x / 10),
    lambda rng, x: rng.zipf(x + 1),
    lambda rng, x: rng.logseries(p=x / 10),
    lambda rng, x: rng.triangular(-3, x, 20),
    lambda rng, x: rng.multinomial(7, x[0] / x[0].sum()),
    lambda rng, x: rng.dirichlet(x[0], 2),
    lambda rng, x: rng.multivariate_normal(x[0], x.T @ x + np.eye(3), 2),
    lambda rng, x: rng.choice(x[0], 2, False, x[1] / x[1].sum()),
    lambda rng, x: rng.choice(x.sum().astype(int), 4, replace=False),
    lambda rng, x: rng.choice([4, 5, 6]),
    lambda rng, x: rng.permutation(5),
    lambda rng, x: rng.permutation(x.T),
    shuffled,
]
MODERN = [
    lambda rng, x: rng.integers(5, x.astype(int) + 9, dtype=np.int16),
    lambda rng, x: rng.random(3, np.float32),
    lambda rng, x: rng.choice(x, 2, axis=1),
    lambda rng, x: rng.permuted(x, axis=0),
    filled,
]
LEGACY = [lambda rng, x: rng.randn(3), lambda rng, x: rng.rand(2, 2), lambda rng, x: rng.randint(x.astype(int) + 2)]
SOURCES = {
    "default_rng": (lambda xp: xp.random.default_rng(3), COMMON + MODERN),
    "Philox": (lambda xp: xp.random.Generator(xp.random.Philox(3)), COMMON + MODERN),
    "RandomState": (lambda xp: xp.random.RandomState(3), COMMON + LEGACY),
    "module": (seeded_module, [*COMMON, *LEGACY, lambda rng, x: rng.ranf(2)]),
}


@pytest.mark.parametrize("source", SOURCES)
def test_replays_draw_what_numpy_draws(source):
    make, draws = SOURCES[source]

    def program(xp, wrap):
        rng, forms = make(xp), []

        @wrap
        def step(x):
            results = [draw(rng, x) for draw in draws]
            forms[:] = [(each.shape, each.dtype, each.strides) for each in map(xp.asarray, results)]
            return results

        found = []
        for turn in range(4):
            found.append(step(xp.arange(1.0, 7).reshape(2, 3) + turn / 2))
            if turn % 2:
                found.append([rng.standard_normal()])
        return [[np.asarray(each) for each in results] for results in found], forms

    assert_equal(program(pnp, pdev.function), program(np, lambda fn: fn))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_loop_draws_in_its_condition_and_its_body(source, is_nested):
    make = SOURCES[source][0]
    rng, total = make(np), np.zeros(3)
    while rng.random() + total.sum() < 9:
        total = total + abs(rng.normal(size=3))
    expected, rng = (total, rng.normal()), make(pnp)

    def walk(x):
        return pdev.while_loop(lambda x: rng.random() + x.sum() < 9, lambda x: x + abs(rng.normal(size=3)), x)

    assert_equal((np.asarray((pdev.function(walk) if is_nested else walk)(pnp.zeros(3))), rng.normal()), expected)


@pytest.mark.parametrize("kind", ["cpu", "strict", "nested", "dask"])
def test_every_back_end_leaves_the_generator_as_numpy_would(kind):
    def step(rng, x):
        y = x + rng.normal(x)
        rng.shuffle(y)
        return y * rng.random() + y.astype(np.float32) * (2 * rng.random() - 1)

    oracle, expected, rng = np.random.default_rng(1), np.ones(4), pnp.random.default_rng(1)
    for _ in range(5):
        expected = step(oracle, expected)
    with contextlib.ExitStack() as stack:
        slots = {
            "cpu": lambda: 2,
            "strict": lambda: [StrictDevice(0), StrictDevice(1)],
            "nested": lambda: [stack.enter_context(pdev.ParallelDevice(2)) for _ in range(2)],
            "dask": lambda: pdev.dask.devices(stack.enter_context(cluster_client(2))),
        }[kind]()
        pdev.set_default_device(device := stack.enter_context(pdev.ParallelDevice(slots)))
        traced = pdev.function(lambda x: step(rng, x))
        x = pdev.while_loop(lambda x: True, traced, traced(traced(pnp.ones(4))), max_iterations=3)
        peeked = device.run(lambda: np.array([copy.deepcopy(rng).random()]))
        assert (x.tolist(), device.gather(peeked)[0]) == (expected.tolist(), copy.deepcopy(oracle).random())
        traced(x)
    step(oracle, expected)
    assert rng.random() == oracle.random()


def test_real_numpy_sees_the_global_state_and_sets_it():
    step, expected = pdev.function(lambda: pnp.random.rand(2)), np.random.RandomState(1).rand(5)
    for _ in range(2):
        np.random.seed(1)
        assert_array_equal([*step().tolist(), np.random.rand(), *step().tolist()], expected)


def test_generators_that_share_bits_share_a_stream():
    def program(xp, wrap):
        bits = np.random.PCG64(1)
        modern, legacy = xp.random.Generator(bits), xp.random.RandomState(bits)
        step = wrap(lambda: modern.random() + legacy.randn() * modern.random())
        return [(float(step()), bits.state) for _ in range(3)]

    assert program(pnp, pdev.function) == program(np, lambda fn: fn)


@pytest.mark.parametrize(
    "look",
    [
        lambda rng, dev: rng.random(),
        lambda rng, dev: copy.deepcopy(rng).random(),
        lambda rng, dev: np.random.Generator(rng.bit_generator).random(),
        lambda rng, dev: dev.unpack(dev.run(lambda: copy.deepcopy(rng).random()))[0],
    ],
)
def test_a_private_generator_waits_only_when_it_is_used(dev, look):
    rng, gate = pnp.random.default_rng(2), threading.Event()
    step = pdev.function(lambda: rng.random(2))
    blocker = dev.start(lambda: gate.wait(20))
    step(), step()
    pdev.while_loop(lambda x: x < 9, lambda x: x + rng.random(), 0.0, max_iterations=3)
    gate.set()
    assert look(rng, dev) == np.random.default_rng(2).random(8)[-1]
    assert all(dev.unpack(blocker.join()))


@pytest.mark.parametrize("source", SOURCES)
def test_a_failed_replay_leaves_the_generator_where_it_was(source):
    make = SOURCES[source][0]
    expected, rng = make(np).normal(size=3), make(pnp)
    step = pdev.function(lambda scale: rng.normal(0, scale))
    first = step(np.array(1.0))
    with pytest.raises(ValueError, match="scale < 0"):
        float(step(np.array(-1.0)))
    assert [float(first), float(step(np.array(1.0))), rng.normal()] == expected.tolist()


@pytest.mark.parametrize("source", SOURCES)
def test_threads_get_different_numbers(source):
    make = SOURCES[source][0]
    expected, rng = make(np).random(40), make(pnp)
    step = pdev.function(lambda: rng.random())
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: float(step()), range(40))) == sorted(expected)


def test_a_draw_is_a_constant_to_a_tape_and_mixes_with_parts(dev):
    def train(wrap):
        rng, weights = pnp.random.default_rng(0), pdev.Variable(pnp.ones(4))

        @wrap
        def step(x):
            with pdev.GradientTape() as tape:
                noise = rng.normal(pdev.stop_gradient(weights))
                loss = pdev.all_reduce(((x @ (weights * noise)) ** 2).sum())
            weights.assign_sub(0.001 * tape.gradient(loss, weights))

        for _ in range(3):
            step(dev.shard(np.ones((6, 4))))
        return weights.tolist()

    assert train(pdev.function) == train(lambda fn: fn)


@pytest.mark.parametrize(
    "deed",
    [
        lambda rng, x: pnp.random.seed(0),
        lambda rng, x: pnp.random.set_state(np.random.get_state()),
        lambda rng, x: pnp.random.get_state(),
        lambda rng, x: pnp.random.default_rng(0),
        lambda rng, x: pnp.random.RandomState(0),
        lambda rng, x: pnp.random.Generator(np.random.PCG64(0)),
        lambda rng, x: rng.spawn(1),
        lambda rng, x: rng.bit_generator,
        lambda rng, x: rng.bytes(3),
        lambda rng, x: rng.shuffle([1, 2]),
        lambda rng, x: rng.random(out=np.zeros(2)),
        lambda rng, x: rng.choice([None, print]),
        lambda rng, x: rng.random(x),
        lambda rng, x: rng.permutation(x),
        lambda rng, x: pnp.fromfunction(lambda i: rng.random(2), (2,)),
        lambda rng, x: float(rng.random()),
        lambda rng, x: pnp.arange(x),
        lambda rng, x: pnp.zeros(x),
        lambda rng, x: pnp.vectorize(abs)(x),
        lambda rng, x: pnp.testing.assert_equal(x, 3),
    ],
)
def test_what_a_replay_could_not_repeat_is_refused_and_draws_nothing(deed):
    rng = pnp.random.default_rng(4)
    with pytest.raises(pdev.TracingError):
        pdev.function(lambda x: (rng.random(3), deed(rng, x)))(pnp.arange(5)[3])
    assert rng.random() == np.random.default_rng(4).random()


@pytest.mark.parametrize(
    "make",
    [
        lambda xp, x: xp.zeros(3),
        lambda xp, x: xp.ones((200, 200)),
        lambda xp, x: xp.arange(4.0)[::2],
        lambda xp, x: xp.eye(2) + xp.linspace(0, x[1], 2),
        lambda xp, x: xp.full(3, x[1]),
        lambda xp, x: xp.full((2, 3), fill_value=x, dtype=np.float32),
        lambda xp, x: xp.full_like(x, x[0]),
        lambda xp, x: xp.array([x[0], 2.0]),
        lambda xp, x: xp.asarray([x, [1, 2, x[2]]]),
        lambda xp, x: xp.array([1, 2]),
        lambda xp, x: xp.r_[x, 0:2],
        lambda xp, x: xp.mgrid[:2, :2],
        lambda xp, x: xp.array([x[1].astype(xp.float32)]),
        lambda xp, x: xp.array([xp.isscalar(x[0]), xp.isscalar(x), isinstance(x, xp.ndarray)]) * 1,
        lambda xp, x: xp.where(xp.allclose(x, [1, 2, 3]) | xp.array_equal(x, [2, 3, 4]), x, 0),
    ],
)
def test_arrays_that_a_function_makes_are_fresh_at_each_replay(make):
    def change(xp, x):
        made = make(xp, x)
        made += 1
        return made, make(xp, x)

    traced = pdev.function(lambda x: change(pnp, x))
    for turn in range(3):
        x = np.arange(3.0) + turn
        for found, expected in zip(traced(pnp.array(x)), change(np, x)):
            assert_array_equal(np.asarray(found), expected, strict=True)
            found *= 7
    assert traced.traces == 1


def test_a_file_is_read_once(tmp_path):
    path = tmp_path / "table.npy"
    read = pdev.function(lambda: pnp.load(path))
    for number in (1, 2):
        np.save(path, [number])
        assert read().tolist() == [1]
