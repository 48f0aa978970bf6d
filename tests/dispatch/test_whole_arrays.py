"""Replicated tensors on CPUs: computed once, beside sharded ones, with prompt errors and a bounded lead."""

import re
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from paths import patient_window
from support import PATIENCE, assert_components, occupied, tracing_memory

import parallel_device as pdev

SIZES = [6, 2**18]


@pytest.fixture
def prompt():
    with pdev.ParallelDevice(2, prompt_errors=True) as device:
        yield device


@pytest.mark.parametrize("size", SIZES)
def test_an_op_is_computed_and_stored_once(size):
    with pdev.ParallelDevice(3) as dev:
        x, calls = dev.replicate(np.zeros(size)), []
        with np.errstate(divide="call", call=lambda *args: calls.append(args)):
            parts = dev.unpack(1 / x)
        assert len(calls) == 1
        assert np.shares_memory(parts[0], parts[2])


@pytest.mark.parametrize("size", SIZES)
def test_a_slot_that_lags_still_reads_the_value_from_before_a_write(dev, size):
    whole, gate = dev.replicate(np.ones(size)) + 0, threading.Event()
    dev.start(lambda: pdev.device_index() == 0 or gate.wait(PATIENCE))
    before = whole * dev.device_ids
    whole += 1
    after = whole * dev.device_ids
    dev.start(gate.set)
    assert_components(before, np.zeros(size), np.ones(size))
    assert_components(after, np.zeros(size), np.full(size, 2.0))


@pytest.mark.parametrize("size", SIZES)
def test_a_slot_that_is_ahead_waits_for_the_whole_array(dev, size):
    gate = threading.Event()
    dev.start(lambda: pdev.device_index() == 1 or gate.wait(PATIENCE))
    dev.start(gate.set)
    assert_components((dev.numpy.ones(size) + 1) * dev.device_ids, np.zeros(size), np.full(size, 2.0))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("place", ["replicate", "shard"])
def test_errors_that_depend_on_data_are_raised_at_the_call(prompt, place, size):
    x = getattr(prompt, place)(np.arange(size))
    with pytest.raises(IndexError):
        x[x + size]
    with pytest.raises(ValueError, match="negative"):
        x ** (x - size)
    with pytest.raises(FloatingPointError), np.errstate(divide="raise"):
        1 / (x - x)
    with pytest.raises(RuntimeWarning), warnings.catch_warnings(action="error"):
        1 / (x - x)
    with pytest.raises(IndexError):
        x[x + size] = 0
    assert_array_equal(prompt.gather(x), np.arange(size))
    assert prompt.wait_status().ok


def test_safe_ops_still_do_not_wait(prompt):
    x = prompt.replicate(np.ones((3, 3)))
    with occupied(prompt):
        y = pdev.all_reduce(np.add.reduce(np.exp(x) @ x.T).sum())
        x[0] = pdev.op(np.abs)(y)
        assert not y.is_ready()


@pytest.mark.parametrize(
    "source",
    [
        "np.roll(x, 1, 0) + np.roll(x, (1, -2), axis=(0, 1))",
        "np.pad(x, 1) + np.pad(x, 1, constant_values=(2, 3))",
        "np.pad(x, 2, 'edge') * np.pad(x, pad_width=2, mode='wrap')",
        "np.diff(x, axis=0) * 2",
        "np.append(x, x[::-1], 0) + 1",
        "np.concatenate([x, x[1:]]) + 1",
    ],
)
def test_index_maps_fuse_though_errors_are_prompt(prompt, source):
    host = np.arange(360_000).reshape(600, 600)
    names = {"np": np, "x": prompt.replicate(host)}
    with patient_window():
        result = eval(source, names).wait()
    stats = prompt.stats()
    assert stats["ops_fused"] == stats["ops_dispatched"] > 1
    assert_array_equal(result, eval(source, {"np": np, "x": host}), strict=True)


@pytest.mark.parametrize(
    "source",
    [
        "np.pad(x, 1, 'edge', constant_values=3)",
        "np.pad(x, 1, 'wrap', constant_values=0)",
        "np.pad(x, 1, 'sideways')",
        "np.pad(x, 1, constant_values=np.nan)",
        "np.pad(x, 1, constant_values=2**70)",
        "np.pad(x, 1, constant_values=(1, 2, 3))",
        "np.pad(x, 1, constant_values=[[1], [2, 3]])",
        "np.pad(x, 1, constant_values=x[0, 0] * np.nan)",
        "np.pad(x, 1, lambda *args: 1 / 0)",
        "np.pad(x[:0], 600, 'edge')",
        "np.pad(x, -1)",
        "np.roll(x, 1, 2)",
        "np.roll(x, [[1]], 0)",
        "np.roll(x, np.nan)",
        "np.diff(x, -1)",
        "np.diff(x, prepend=np.ones((2, 2)))",
        "np.append(x, x[:, 1:], 0)",
    ],
)
def test_a_faulty_index_map_raises_as_in_numpy(dev, prompt, source):
    host = np.arange(360_000).reshape(600, 600)
    with pytest.raises(Exception) as expected:
        eval(source, {"np": np, "x": host})
    with patient_window(), pytest.raises(expected.type):
        eval(source, {"np": np, "x": prompt.replicate(host) * 2})
    with patient_window(), pytest.raises(expected.type):
        (eval(source, {"np": np, "x": dev.replicate(host) * 2}) + 1).wait()
    dev.wait_status()


@pytest.mark.parametrize("shape", [(4,), (5,), (6,), (4, 5), (5, 6), (5, 4), (4, 5, 6), (4, 5, 6, 1), ()])
@pytest.mark.parametrize(
    "key", ["m", ":, m", "None, :, m", "..., m", "..., m, :", "m, ..., None", ":, ..., m, None, :", ":, :, :, m"]
)
def test_a_mask_of_the_wrong_shape_is_refused_at_the_call(dev, shape, key):
    host = {"x": np.arange(120).reshape(4, 5, 6), "m": np.ones(shape, bool)}
    tensors = dev.replicate(host)
    with occupied(dev):
        try:
            expected = eval(f"x[{key}]", host)
        except IndexError as error:
            with pytest.raises(IndexError, match=re.escape(str(error))):
                eval(f"x[{key}]", tensors)
            return
        result = eval(f"x[{key}]", tensors)
    assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("source", ["np.bincount(k, x)", "np.correlate(x, x)", "np.convolve(x, x, 'valid')"])
def test_numpy_need_not_copy_the_operands_of_calls_that_only_read(dev, source):
    host = {"k": np.arange(2**20) % 7, "x": np.ones(2**20)}
    tensors = dev.replicate(host)
    with tracing_memory():
        result = eval(source, {"np": np}, tensors).wait()
        peak = tracemalloc.get_traced_memory()[1]
    assert peak < host["x"].nbytes * (1.5 if "convolve" in source else 0.5)  # That reverses one of them.
    assert_array_equal(result, eval(source, {"np": np}, host), strict=True)


@pytest.mark.parametrize("limit", [1024, None])
def test_dispatch_runs_only_so_far_ahead_of_slow_work(limit, monkeypatch):
    monkeypatch.setattr("parallel_device._dispatch.cost_model.CostModel.guess", lambda *args: 0.5)
    gate, dispatched = threading.Event(), []

    def program():
        with np.errstate(divide="call", call=lambda *_: gate.wait(PATIENCE)):
            dispatched.extend(1 / x for _ in range(6))

    with pdev.ParallelDevice(2, in_flight_limit=limit) as dev:
        x = dev.replicate(np.zeros(2**18))
        (thread := threading.Thread(target=program)).start()
        while thread.is_alive() and not dev._dispatcher.changed:
            thread.join(0.001)
        assert len(dispatched) == (2 if limit else 6)
        gate.set()
        thread.join()
