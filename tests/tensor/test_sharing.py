"""What shares memory on each device, and long or concurrent runs of writes through it."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from paths import forced
from support import PATIENCE, assert_components

import parallel_device as pdev
from parallel_device._tensor.reference import DEEPEST


def grids():
    return [np.arange(24.0).reshape(4, 6).copy(), np.asfortranarray(np.arange(18.0).reshape(3, 6))]


def compare(dev, program, arrays):
    """Run a program on `x` here and in NumPy, and compare `x` and `y`. Gives our names."""
    names = {"np": dev.numpy, "x": dev.pack(arrays), "i": dev.device_ids[()]}
    hosts = [{"np": np, "x": array, "i": index} for index, array in enumerate(arrays)]
    for each in (names, *hosts):
        exec(program, each)
    for name in "xy":
        assert_components(names[name], *(host[name] for host in hosts))
    for ours, host in zip(dev.unpack(names["y"]), hosts):
        assert ours.flags.c_contiguous == host["y"].flags.c_contiguous
    return names


@pytest.mark.parametrize("source", ["x", "x.T", "x[::3]", "x[:, ::2]"])
@pytest.mark.parametrize("order", "CFAK")
@pytest.mark.parametrize(
    "call",
    [
        "s.astype(float, order, copy=False)",
        "s.astype('f4', order, copy=False)",
        "np.asarray(s, order=order)",
        "np.asanyarray(s, float, order)",
        "np.array(s, order=order)",
        "np.array(s, float, order=order, copy=None, ndmin=3)",
        "np.require(s, None, order.strip('K'))",
        "np.require(s, float, order.strip('K') + 'OW')",
        "np.asfortranarray(s) if order == 'F' else np.ascontiguousarray(s, float)",
    ],
)
def test_each_device_has_numpys_view_or_copy(dev, source, order, call):
    compare(dev, f"order = {order!r}; s = {source}; y = {call}; y += 100; x[0] = -1", grids())


@pytest.mark.parametrize(("dtype", "vague"), [("U3", "U"), ("S3", "S"), ("m8[s]", "m8")])
def test_a_dtype_with_no_length_or_unit_needs_no_copy(dev, dtype, vague):
    compare(dev, f"y = x.astype({vague!r}, copy=False); y[0] = y[1]", [np.arange(3).astype(dtype) for _ in range(2)])


def test_a_copy_on_one_device_is_refused_where_none_is_allowed(dev):
    with pytest.raises(ValueError, match="Unable to avoid copy"):
        dev.numpy.asarray(dev.pack(grids()), order="C", copy=False)


def test_a_gradient_passes_a_write_through_a_partial_view(dev):
    def loss(w):
        x = w * 1
        y = x.astype(float, "C", copy=False)
        y *= 3
        return pdev.all_reduce(x.sum())

    assert_components(pdev.value_and_grad(loss)(dev.pack(grids()))[1], np.full((4, 6), 3.0), np.ones((3, 6)))


def together(*jobs):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(lambda job: job(), jobs, timeout=PATIENCE))
    finally:
        sys.setswitchinterval(interval)


def test_a_replay_and_a_write_through_a_partial_view_lose_nothing(dev):
    x = dev.pack([np.zeros((2, 150)), np.zeros((2, 150), order="F")])
    flat = x.reshape(-1)

    @pdev.function
    def count(x):
        x[1] += 1

    together(lambda: [count(x) for _ in range(150)], lambda: [flat.put(index, 1) for index in range(150)])
    assert_components(x, [[1] * 150, [150] * 150], [[0] * 150, [150] * 150])


@pytest.mark.parametrize("path", ["eager", "queued"])
def test_threads_lose_no_write_through_a_partial_view(dev, path):
    x = dev.pack([np.zeros((4, 60)), np.zeros((4, 60), order="F")])
    flat, other = x.reshape(-1), x.reshape(-1)

    def count(row):
        for index in range(60):
            row[index] = 1
            row[index : index + 1] += 1

    with forced(path):
        together(*[partial(count, row) for row in (flat[:60], flat[60:120], other[120:180], x[3])])
        dev.wait()
    assert_components(x, np.full((4, 60), 2.0), np.repeat([0.0, 2.0], [180, 60]).reshape(4, 60))
    assert_components(flat, np.full(240, 2.0), np.repeat([2.0, 0.0], 120))


@pytest.mark.parametrize("path", ["eager", "queued"])
@pytest.mark.parametrize("rows", [3, 0])
@pytest.mark.parametrize(
    "step",
    [
        "y.T",
        "y[..., 1:]",
        "y[::-1, :, ::-1]",
        "np.moveaxis(y, 0, -1)[None][0]",
        "y[..., i:]",
        "y.reshape(-1, 2, 50) if n % 2 else y.reshape(-1, 4, 25)",
        "y.view('i8').view(float)",
    ],
)
def test_a_loop_of_views_and_writes_keeps_a_short_chain(dev, path, rows, step):
    arrays = [np.arange(length * 200.0).reshape(length, 2, 100) for length in (4, rows)]
    with forced(path):
        names = compare(dev, f"y = x\nfor n in range(64): y = {step}; y += n\nx *= 2", arrays)
    assert names["y"]._ref.depth <= DEEPEST


@pytest.mark.parametrize("seed", range(8))
def test_a_random_chain_of_views_has_numpys_elements(dev, seed):
    steps = ["y.T", "y[::-1]", "y[1:]", "y.swapaxes(0, 1)", "y[:, ::-1]", "np.rot90(y)", "y[None][0]", "y[..., ::-2]"]
    chosen = np.random.default_rng(seed).choice(steps, 70, p=[0.2, 0.2, 0.05, 0.2, 0.1, 0.13, 0.1, 0.02])
    arrays = [np.arange(630.0).reshape(7, 9, 10), np.asfortranarray(np.arange(90.0).reshape(1, 9, 10))]
    program = "y = x\n" + "\n".join(f"y = {step}; y += 1" for step in chosen)
    assert compare(dev, program, arrays)["y"]._ref.depth <= DEEPEST


def test_a_shortened_view_stays_replicated_and_read_only(dev):
    y = (x := dev.replicate(np.zeros((2, 3))))[...]
    y.flags.writeable = False
    for _ in range(101):
        y = y.T
    x[0] = 1
    assert y.is_replicated
    assert not y.flags.writeable
    assert y.tolist() == [[1, 0]] * 3
