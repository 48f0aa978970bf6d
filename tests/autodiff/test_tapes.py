"""Tapes and accumulators."""

import gc
import json
import re
import threading
import weakref

import numpy as np
import pytest
import trio
from differences import grad, jvp
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_components, bytes_of_small_objects, occupied, tracing_memory

import parallel_device as pdev


@pytest.fixture
def x(dev):
    return dev.replicate(np.array([1.0, 2.0, 3.0]))


def ops_in(path):
    """The ops of a profile that the first device ran, whether fused or not."""
    spans = [each for each in json.loads(path.read_text())["traceEvents"] if each["ph"] == "X"]
    first = min(each["tid"] for each in spans)
    return [op for each in spans if each["tid"] == first for op in re.findall(r"\w+", each["name"])]


def test_a_replicated_source_gets_the_sum_over_devices(dev):
    d = dev.pack([1.0, 2.0])
    assert float(grad(lambda w: pdev.all_reduce(w * w * d), dev.replicate(3.0))) == 18


def test_packed_copies_get_a_gradient_each(dev):
    d, w = dev.pack([1.0, 2.0]), dev.replicate(3.0)
    assert_components(grad(lambda w: w * w * d, dev.pack([w] * 2)), 6.0, 12.0)


def test_a_replicated_source_needs_a_replicated_target_or_output_gradients(dev):
    d, w = dev.pack([1.0, 2.0]), dev.replicate(3.0)
    with pytest.raises(pdev.NotReplicatedError, match="Reduce the loss"):
        grad(lambda w: w * d, w)
    assert float(grad(lambda w: w * d, w, output_gradients=dev.pack([10.0, 100.0]))) == 210
    assert float(grad(lambda w: w * d, w, output_gradients=2)) == 6
    with pytest.raises(pdev.NotReplicatedError, match="output_gradients"):
        grad(lambda w: w * 2, w, output_gradients=d)


def test_a_regulariser_counts_once(dev, x):
    d = dev.pack([1.0, 2.0])
    assert_array_equal(grad(lambda w: pdev.all_reduce((w * w * d).sum()) + (w * w).sum(), x), [8, 16, 24])
    assert_array_equal(grad(lambda w: pdev.all_reduce(((s := 2 * w) * d).sum()) + s.sum(), x), [8, 8, 8])


def test_trees_unconnected_sources_and_the_target_as_a_source(dev, x):
    other = dev.shard(np.ones(3, np.float32))
    with pdev.GradientTape(persistent=True) as tape:
        tape.watch({"x": x, "rest": [other]})
        y = x * x
    found = tape.gradient([y, y], {"x": x, "rest": (other, y)})
    assert_array_equal(found["x"], [4, 8, 12])
    assert found["rest"][0] is None
    assert_array_equal(found["rest"][1], [2, 2, 2])
    assert_array_equal(tape.gradient(x, x), [1, 1, 1])
    assert_components(tape.gradient(y, other, unconnected="zero"), np.zeros(2, np.float32), np.zeros(1, np.float32))


def test_only_what_is_watched_inside_the_block_is_recorded(x):
    with pdev.GradientTape(persistent=True) as tape:
        early = x * x
        tape.watch(x)
        inside = x * x
    assert tape.gradient(early, x) is None
    assert tape.gradient(inside * 2, x) is None
    assert_array_equal(tape.gradient(inside, x), [2, 4, 6])


def test_misuse_is_refused_and_does_not_spend_the_tape(dev, x):
    with pdev.GradientTape() as tape, pdev.ParallelDevice(1) as other:
        for bad in (dev.replicate(1), dev.replicate(True), dev.replicate(1j), np.ones(2)):
            with pytest.raises(TypeError, match="must be"):
                tape.watch(bad)
        with pytest.raises(RuntimeError, match="already open"):
            tape.__enter__()
        tape.watch(x)
        y = x * x
        with pytest.raises(TypeError):
            tape.gradient(y, other.replicate(1.0))
    with pytest.raises(ValueError, match="unconnected"):
        tape.gradient(y, x, unconnected="zeros")
    with pytest.raises(TypeError, match="target"):
        tape.gradient(1.0, x)
    with pytest.raises(ValueError):
        tape.gradient(y, x, np.ones(2))
    assert_array_equal(tape.gradient(y, x), [2, 4, 6])
    with pytest.raises(RuntimeError, match="persistent"):
        tape.gradient(y, x)


def test_integers_whose_dtype_was_not_yet_known_are_refused(dev, x):
    with occupied(dev):
        counts = pdev.op(lambda a: a.astype(int))(x)
        with pdev.GradientTape() as tape:
            tape.watch(counts)
            y = counts * 2.0
    with pytest.raises(TypeError, match="floating"):
        tape.gradient(y, counts)


def test_a_tape_differentiates_the_values_it_saw(dev, x):
    host, scale = np.array([1.0, 10.0, 100.0]), dev.replicate(np.full(3, 2.0))
    with pdev.GradientTape() as tape:
        tape.watch(x)
        y = np.square(x) * host * scale
    x += 5
    host[:], scale[:], y[0] = 0, 0, 0
    assert_array_equal(tape.gradient(y, x), [4, 80, 1200])


def test_a_source_that_is_written_gets_the_gradient_for_the_value_that_was_watched(x):
    def squared_in_place(x):
        x *= x
        return x

    assert_array_equal(grad(squared_in_place, x), [2, 4, 6])


def test_a_watched_view_is_followed_through_writes_to_its_base(x):
    def tail_of_square(view):
        view *= view
        return x * [1, 10, 100]

    assert_array_equal(grad(tail_of_square, x[1:]), [40, 600])


def test_a_watched_view_does_not_make_its_base_watched(x):
    assert grad(lambda view: x * x, x[1:]) is None


def test_a_base_and_its_view_are_both_sources(x):
    found = grad(lambda pair: pair[0].sum() + 10 * pair[1].sum(), [x, x[1:]])
    assert_array_equal(found[0], [1, 11, 11])
    assert_array_equal(found[1], [10, 10])


def test_gradients_are_writable_and_share_nothing(x):
    a, b = grad(lambda pair: (pair[0] + pair[1]).sum(), [x, x + 1])
    a *= 5
    assert_array_equal([np.asarray(a), np.asarray(b)], [[5, 5, 5], [1, 1, 1]])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.longdouble])
def test_a_gradient_has_the_dtype_of_its_source(dev, dtype):
    found = grad(lambda a: np.mean(a * np.array([2.0, 4.0])), dev.replicate(np.ones(2, dtype)))
    assert_array_equal(np.asarray(found), np.array([1, 2], dtype), strict=True)


@pytest.mark.parametrize("function", [np.mean, np.max, lambda a: np.mean(a, where=a > 0)])
def test_a_half_precision_reduction_of_many_entries(dev, function):
    a = dev.replicate(np.ones(2**17, np.float16))
    assert_array_equal(grad(function, a, output_gradients=1024), np.full(2**17, 2.0**-7))


def test_ties_share_equally(dev):
    assert_array_equal(grad(np.max, dev.replicate([1.0, 3.0, 3.0])), [0, 0.5, 0.5])
    assert_array_equal(grad(lambda a: np.maximum(a, 0), dev.replicate([-1.0, 0.0, 1.0])), [0, 0.5, 1])
    assert_components(grad(lambda a: pdev.all_reduce(a, "min"), dev.pack([2.0, 2.0])), 0.5, 0.5)
    assert_components(grad(lambda a: pdev.global_reduce(a, "max"), dev.shard([4.0] * 4)), [0.25] * 2, [0.25] * 2)


@pytest.mark.parametrize("function", [np.abs, np.std, np.linalg.norm, lambda a: np.hypot(a, a), lambda a: a**2.0])
def test_the_gradient_at_a_corner_is_zero(dev, function):
    assert_array_equal(grad(function, dev.replicate(np.zeros(2))), [0, 0])


def test_tapes_nest_to_the_third_derivative(x):
    assert_allclose(grad(lambda a: grad(lambda b: grad(lambda c: c**4, b), a), x), [24, 48, 72])


def test_nested_gradients_do_not_confuse_their_sources(dev):
    def outer(a):
        return a * pdev.value_and_grad(lambda b: a + b)(a)[1]

    assert float(pdev.value_and_grad(outer)(dev.replicate(3.0))[1]) == 1


def test_forward_and_reverse_mode_nest_both_ways(x):
    ones = np.ones(3)
    assert_allclose(jvp(lambda a: grad(lambda b: b**3, a), x, ones), [6, 12, 18])
    assert_allclose(grad(lambda a: jvp(lambda b: b**3, a, ones), x), [6, 12, 18])
    assert_allclose(jvp(lambda a: jvp(lambda b: b**3, a, ones), x, ones), [6, 12, 18])


def test_forward_mode_edges(dev, x):
    with pdev.ForwardAccumulator({"x": x}, {"x": [1, 0, 2]}) as accumulator:
        y, unknown, count = x * x, np.sinc(x) + x, (x > 0).sum()
        complex_valued = x * 1j
    assert_array_equal(accumulator.jvp(y), [2, 0, 12])
    assert accumulator.jvp([dev.replicate(1.0), count]) == [None, None]
    for bad, message in [(unknown, "sinc"), (complex_valued, "complex")]:
        with pytest.raises(LookupError, match=message):
            accumulator.jvp(bad)
    with pytest.raises(TypeError, match="jvp takes"):
        accumulator.jvp(1.0)
    for primals, message in [([], "at least one"), ([x, x], "twice")]:
        with pytest.raises(ValueError, match=message):
            pdev.ForwardAccumulator(primals, primals)


def test_a_tape_does_not_hear_other_threads(x):
    made = []
    with pdev.GradientTape(persistent=True) as tape:
        tape.watch(x)
        thread = threading.Thread(target=lambda: made.extend([x * x, grad(lambda a: 5 * a, x)]))
        thread.start()
        thread.join()
    assert tape.gradient(made[0], x) is None
    assert_array_equal(made[1], [5, 5, 5])


async def test_a_tape_belongs_to_its_task_and_survives_checkpoints(x):
    made = []

    async def child():
        made.append(x * x)

    with pdev.GradientTape(persistent=True) as tape:
        tape.watch(x)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child)
        own = await (x * x).wait_async()
    assert tape.gradient(made[0], x) is None
    assert_array_equal(tape.gradient(own, x), [2, 4, 6])


def write_through_windows(a):
    windows = np.lib.stride_tricks.sliding_window_view(b := a.copy(), 2, writeable=True)
    windows *= 2
    return b


def write_in_memory_order(a):
    b = a.device.numpy.zeros((3, 3), order="F")
    b.ravel("K")[:3] = a
    return b * np.arange(3)


@pytest.mark.parametrize(
    "function, message",
    [
        (np.sinc, "sinc"),
        (np.median, "median"),
        (lambda a: np.linalg.eigh(np.diag(a))[0], "eigh"),
        (lambda a: np.linalg.norm(np.diag(a), 2), "ord=2"),
        (lambda a: np.pad(a, 1, "mean"), "mean"),
        (lambda a: np.pad(a, 1, constant_values=a[0]), "constant_values"),
        (lambda a: np.var(a, mean=a.mean(keepdims=True)), "mean="),
        (lambda a: np.max(a, initial=a[0]), "initial"),
        (lambda a: np.diff(a, prepend=0), "diff"),
        (lambda a: np.matmul(a, a, axes=[0, 0, ()]), "axes"),
        (lambda a: a.ravel("K"), "order"),
        (write_in_memory_order, "order"),
        (write_through_windows, "sliding_window_view"),
        (lambda a: a.view(np.float32), "view"),
        (lambda a: np.abs(a * 1j), "complex"),
        (lambda a: np.fft.fft(a).real, "complex"),
        (lambda a: a + 1j, "complex"),
        (lambda a: pdev.all_reduce(pdev.op(np.exp)(a)), "exp"),
        (lambda a: pdev.all_reduce(a.device.run(np.exp, a)), "exp"),
        (lambda a: pdev.all_reduce(a.device.default_rng(0).normal(a)), "normal"),
    ],
)
def test_an_op_without_a_gradient_raises(x, function, message):
    with pytest.raises(LookupError, match=message):
        grad(function, x)


def test_an_op_without_a_gradient_is_harmless_off_the_path(x):
    def function(a):
        np.sinc(a)
        return a * pdev.stop_gradient({"s": np.sinc(a * 0), "n": 1})["s"] * (np.median(a) > 0)

    assert_array_equal(grad(function, x), [1, 1, 1])


def test_value_and_grad(dev, x):
    def loss(params, data, *, scale):
        return (params["w"] * data).sum() * scale, "aux"

    (value, aux), found = pdev.value_and_grad(loss, has_aux=True)({"w": x, "unused": [1.0, 2.0]}, x, scale=2)
    assert (float(value), aux) == (28, "aux")
    assert_array_equal(found["w"], [2, 4, 6])
    assert_array_equal(found["unused"], [0, 0])
    with pytest.raises(TypeError, match="has_aux"):
        pdev.value_and_grad(np.sum, has_aux=True)(x)
    with pytest.raises(TypeError, match="replicate"):
        pdev.value_and_grad(np.sum)(np.ones(2))


def test_the_backward_pass_does_not_wait(dev, x):
    rows = dev.shard(np.ones((5, 3)))
    with occupied(dev):
        found = grad(lambda w: pdev.global_reduce(np.maximum(rows @ w, 0)[[0, 1]], "sum"), x)
        assert not found.is_ready()
    assert_array_equal(found, [4, 4, 4])


def test_a_tree_of_replicated_sources_takes_one_rendezvous(dev, tmp_path):
    weights, rows = dev.replicate([np.eye(3), np.eye(3), np.ones(3)]), dev.shard(np.ones((5, 3)))
    with pdev.GradientTape() as tape:
        tape.watch(weights)
        loss = pdev.all_reduce((rows @ weights[0].T @ (2 * weights[1]) + weights[2]).sum())
    with dev.profile(tmp_path / "trace"):
        found = tape.gradient(loss, weights)
    assert ops_in(tmp_path / "trace").count("all_reduce") == 1
    assert_array_equal(found[2], [5, 5, 5])


def test_only_the_wanted_gradients_are_computed(dev, tmp_path):
    a, b = dev.replicate([np.eye(3), np.eye(3)])
    with pdev.GradientTape() as tape:
        tape.watch([a, b])
        y = a @ np.sinc(b)
    with dev.profile(tmp_path / "trace"):
        tape.gradient(y, a)
    assert ops_in(tmp_path / "trace").count("matmul") == 1


def test_each_activation_is_freed_once_it_is_used(dev):
    alive = []

    @pdev.custom_gradient
    def probe(a):
        return a, lambda g: alive.append(late() is not None) or g

    x = dev.shard(np.ones(4))
    with pdev.GradientTape() as tape:
        tape.watch(x)
        hidden = np.exp(probe(x))
        late, y = weakref.ref(hidden._ref.get()), np.sin(hidden)
        del hidden
    assert late() is not None
    tape.gradient(y, x)
    assert alive == [False]


def test_memory_is_flat_over_2000_steps(dev):
    w, rows = pdev.Variable(dev.replicate(np.zeros(3))), dev.shard(np.eye(3))

    def objects_after(steps):
        for _ in range(steps):
            with pdev.GradientTape() as tape:
                loss = pdev.all_reduce(np.square(rows @ w - 1).sum())
            w.assign_sub(0.1 * tape.gradient(loss, w))
        dev.wait()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(100)
    assert objects_after(1700) - before < 200
    with tracing_memory():
        objects_after(200)
        assert bytes_of_small_objects() < 100_000
    assert_allclose(w, 1)
