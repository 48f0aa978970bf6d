"""Named results that are stored only if something reads them."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from paths import forced
from support import occupied

import parallel_device as pdev
from parallel_device._compiler.launch.engine import Engine
from parallel_device._dispatch.window import Window
from parallel_device._executor import rematerialization

DATA = np.random.default_rng(0).uniform(1, 2, 3000)


@pytest.fixture
def stores(monkeypatch):
    """For each kernel that is launched: how many arrays it stores."""
    found, launch = [], Engine.launch

    def spy(self, kernel, *args, **kwargs):
        found.append(len(kernel.stores))
        return launch(self, kernel, *args, **kwargs)

    monkeypatch.setattr(Engine, "launch", spy)
    monkeypatch.setattr(Window, "has_waited", lambda self, is_silent: False)
    rematerialization.plan_of.cache_clear()
    with forced("fused"):
        yield found


@pytest.fixture(params=["replicate", "shard"])
def dev(request, stores):
    with pdev.ParallelDevice(2, fusion="blocked") as device:
        yield device


@pytest.fixture
def place(request, dev):
    return getattr(dev, request.node.callspec.params["dev"])


def formula(x, turns=8):
    terms = [x, np.sqrt(x)]
    for k in range(turns):
        terms.append(0.25 * terms[-1] + np.log(terms[k // 2] + k))
    return terms[1:]


def value(tensor):
    return np.asarray(tensor) if tensor.is_replicated else tensor.device.gather(tensor)


def passes(stores, tensor):
    """Those of one slot, since the last call."""
    found = sorted(stores)[:: 1 if tensor.is_replicated else 2]
    stores.clear()
    return found


def assert_all_equal(tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_array_equal(value(tensor), array, strict=True)


def test_a_long_formula_is_one_pass_that_stores_one_result(dev, place, stores):
    terms = formula(place(DATA), 100)
    assert_array_equal(value(terms[-1]), formula(DATA, 100)[-1])
    assert passes(stores, terms[0]) == [1]
    assert all(term.is_ready() for term in terms)


def test_reading_every_name_takes_a_few_passes(dev, place, stores):
    terms = formula(place(DATA), 30)
    dev.wait()
    assert_all_equal(terms[::-1], formula(DATA, 30)[::-1])
    assert len(passes(stores, terms[0])) <= 4


def test_names_that_were_read_are_stored_the_next_time(dev, place, stores):
    expected = formula(DATA)
    for counts in ([1, 1, 2], [1, 3]):
        terms = formula(place(DATA))
        dev.wait()
        assert_array_equal(value(terms[2] * terms[5] + 1), expected[2] * expected[5] + 1)
        assert passes(stores, terms[0]) == counts


def test_a_name_kept_for_one_result_is_not_stored(dev, place, stores):
    x = place(DATA)
    e = np.exp(x)
    assert_array_equal(value(e * e + 1), np.exp(DATA) * np.exp(DATA) + 1)
    assert passes(stores, x) == [1]
    assert_array_equal(value(e), np.exp(DATA))


def test_results_that_are_awaited_or_unused_are_stored(dev, place, stores):
    x = place(DATA)
    awaited = x + 1
    results = [awaited, awaited * 2, awaited * 3]
    awaited.wait()
    assert_all_equal(results, [DATA + 1, (DATA + 1) * 2, (DATA + 1) * 3])
    assert passes(stores, x) == [3]


@pytest.mark.parametrize("waits", [False, True])
def test_writes_to_inputs_and_to_deferred_results_change_nothing_else(dev, place, waits):
    def program(x, wait):
        terms = formula(x)
        wait()
        x *= 3
        terms[2] += 1
        terms[3][...] = 7
        return [x, *terms]

    assert_all_equal(program(place(DATA), dev.wait if waits else int), program(DATA.copy(), int))


def test_borrowed_memory_is_not_read_after_a_wait(dev, place):
    host = DATA.copy()
    terms = formula(place(host, copy=False))
    dev.wait()
    host[:] = 0
    assert_all_equal(terms, formula(DATA))


def test_errors_come_on_time_and_once(dev, place):
    x, heard = place(DATA - DATA), []
    with np.errstate(divide="raise"):
        bad = 1 / x
        _ = bad + 1
    with pytest.raises(FloatingPointError):
        dev.wait()
    with pytest.raises(FloatingPointError):
        value(bad)
    with np.errstate(divide="ignore"):
        quiet = 2 / x
        _ = quiet - 1
    dev.wait()
    with np.errstate(all="call", call=lambda *args: heard.append(args)):
        assert np.isinf(value(quiet)).all()
    assert not heard


def test_they_can_be_read_by_functions_by_threads_on_busy_devices_and_after_closing(dev, place):
    terms, expected = formula(place(DATA), 20), formula(DATA, 20)
    dev.wait()
    assert_array_equal(dev.unpack(dev.run(np.negative, terms[0]))[0][:9], -expected[0][:9])
    with occupied(dev), ThreadPoolExecutor(3) as pool:
        for found in pool.map(value, [terms[1]] * 3):
            assert_array_equal(found, expected[1])
    dev.close()
    assert_all_equal(terms, expected)


def test_inputs_are_let_go_with_the_last_name(dev, place):
    x = place(DATA)
    memory = weakref.ref(x._ref.value.storage.parts[0])
    terms = formula(x)
    dev.wait()
    del x
    assert memory() is not None
    del terms[:-1]
    assert memory() is None


def test_a_recipe_does_not_keep_more_than_it_saves(dev, place, stores):
    total = place(DATA) + place(DATA) + place(DATA)
    assert_array_equal(value(total * 2), (DATA + DATA + DATA) * 2)
    assert passes(stores, total) == [2]


def test_what_the_op_that_ends_a_window_reads_is_stored(dev, place, stores):
    z = place(DATA) - 1
    squares, total = z * z, np.cumsum(z)
    assert_array_equal(value(squares), (DATA - 1) ** 2)
    assert_array_equal(value(total)[:9], np.cumsum(DATA - 1)[:9])
    assert passes(stores, z) == [2]
