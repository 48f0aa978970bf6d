"""Ops on whole arrays of middling size, which are held back with no steps."""

import inspect
import threading
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parallel_device as pdev
from parallel_device._dispatch import lifecycle
from parallel_device._thresholds import thresholds

SIDE = 200


@pytest.fixture(params=["compiled", "cold"])
def dev(request, monkeypatch):
    monkeypatch.setattr(thresholds, "hot", 0 if request.param == "compiled" else 2**60)
    monkeypatch.setattr(thresholds, "asking_seconds", 0)
    monkeypatch.setattr("parallel_device._dispatch.dispatcher.Dispatcher.flush_if_silent", lambda self, seen: 0)
    with warnings.catch_warnings(), pdev.ParallelDevice(2) as dev:
        warnings.resetwarnings()
        yield dev


def grids(count=2):
    return [np.random.default_rng(seed).random((SIDE, SIDE)) + 0.5 for seed in range(count)]


def stencil(a, b):
    for _ in range(30):
        b[1:-1, 1:-1] = 0.25 * (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2])
        a[1:-1, 1:-1] += 0.1 * (a[2:, 1:-1] - b[1:-1, 1:-1])
        a[0] = a[1]
    return a, b


def value_read_again(a, b):
    results = []
    for _ in range(3):
        value = (half := a * 0.5) + 1
        b[...] = value
        a += 1
        results += [value, half]
    return (*results, a, b)


def operand_written_afterwards(a, b):
    earlier = a * b
    a[3, 4] = 7
    later = a[::-1] * 2
    a[...] = later + earlier
    a[1:] += a[:-1]
    return earlier, later, a


def long_loop(a, b):
    for step in range(300):
        a = a + b / (step + 1)
    return (a,)


def long_formula(a, b):
    first = np.sqrt(a)
    for _ in range(400):
        first = first * 0.5 + b
    return (first,)


def reductions(a, b):
    return (a * b).sum(), np.max(a - b, axis=0), (e := np.exp(a)) / e.sum(1, keepdims=True), (a**2).mean(axis=(0, 1))


def mixed_operands(a, b):
    return (
        (a * np.float32(2) + b[0] + 3).astype(np.float32) ** 0.5,
        np.where(a > b, a, 0),
        2**a,
        (a * 9).astype(int) ** 2,
    )


@pytest.mark.parametrize(
    "program", [stencil, value_read_again, operand_written_afterwards, long_loop, reductions, mixed_operands]
)
def test_programs_give_numpys_bits(dev, program):
    for _ in range(2):
        for got, wanted in zip(program(*dev.replicate(grids())), program(*grids()), strict=True):
            assert_array_equal(np.asarray(got), wanted, strict=True)
    assert dev._dispatcher.graph.ops_fused


def test_a_formula_that_is_too_long_is_flushed_in_pieces(dev, monkeypatch):
    monkeypatch.setattr(thresholds, "hot", 2**60)
    assert_array_equal(long_formula(*dev.replicate(grids()))[0], long_formula(*grids())[0])
    assert dev._dispatcher.graph.flushes > 1


def test_ops_take_no_step_and_are_counted(dev):
    a, b = dev.replicate(grids())
    before = dev.stats()
    result = a * b + 1
    assert (result.shape, result.dtype, dev.stats()["ops_in_flight"]) == ((SIDE, SIDE), np.float64, 0)
    assert dev._dispatcher.graph.ops == 2
    dev.wait()
    assert [dev.stats()[name] - before[name] for name in ("ops_dispatched", "ops_fused")] == [2, 2]


def test_a_host_operand_is_snapshotted(dev):
    host, other = grids()
    result, wanted = dev.replicate(other) * host, other * host
    host[...] = 0
    assert_array_equal(result, wanted)


def _warnings_of(program, *arrays):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        results = [np.asarray(each) for each in program(*arrays)]
    return results, [str(each.message) for each in caught]


def test_warnings_are_numpys_and_follow_errstate_at_the_call(dev):
    def program(a, b):
        with np.errstate(divide="ignore"):
            quiet = a / 0
        np.log(a - a)  # Nothing reads it.
        b[...] = np.sqrt(-a) + quiet
        a *= 1.5e308
        return a, b

    got, wanted = _warnings_of(program, *dev.replicate(grids())), _warnings_of(program, *grids())
    assert got[1] == wanted[1]
    assert dev._dispatcher.graph.ops_fused
    assert_array_equal(got[0], wanted[0])


@pytest.mark.parametrize("later_filter", ["default", "error"])
def test_a_late_warning_names_the_line_that_made_the_op(dev, later_filter):
    a, b = dev.replicate(grids())
    with warnings.catch_warnings(record=True) as caught:
        sound, failing, line = a + b, a / 0, inspect.currentframe().f_lineno
        assert (dev._dispatcher.graph.ops, caught) == (2, [])
        warnings.simplefilter(later_filter)
        failing.wait()
    assert [(each.category, each.filename, each.lineno) for each in caught] == [(RuntimeWarning, __file__, line)]
    assert_array_equal(sound, np.add(*grids()))


def test_shape_errors_are_raised_at_the_call(dev):
    a, b = dev.replicate(grids())
    pending = a * 2
    with pytest.raises(ValueError, match="broadcast"):
        pending + b[1:]
    with pytest.raises(ValueError, match="broadcast"):
        b[1:] = pending
    assert_array_equal(pending + b, grids()[0] * 2 + grids()[1])


def test_results_outlive_the_device(dev):
    result = dev.replicate(grids()[0]) + 1
    dev.close()
    assert_array_equal(result, grids()[0] + 1)


def test_silence_computes_it_and_lets_the_operands_go(monkeypatch):
    monkeypatch.setattr(lifecycle, "SILENCE_SECONDS", 1e-4)
    freed, host = threading.Event(), grids()[0]
    with warnings.catch_warnings(), pdev.ParallelDevice(2) as dev:
        warnings.resetwarnings()
        weakref.finalize(host, freed.set)
        result = dev.replicate(host, copy=False) * 2
        del host
        assert any(freed.wait(0.01) for _ in range(1000))  # Free-threaded Python frees it on this thread.
        assert_array_equal(result, grids()[0] * 2)
