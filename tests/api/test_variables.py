"""Variables keep their form, and fall back to the last value that succeeded on every device."""

import contextlib
import copy
import operator
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_components, occupied

import parallel_device as pdev


@pytest.fixture
def v(dev):
    return pdev.Variable(dev.replicate(np.array([1.0, 2.0])))


@pytest.fixture(params=["idle", "queued"])
def workers(request, dev):
    """A block in which each op finishes before the next, or one in which none starts."""
    return contextlib.nullcontext if request.param == "idle" else lambda: occupied(dev)


def doomed(dev):
    """A replicated tensor of two entries whose op fails on device 1 only."""
    indices = dev.pack([np.array([0, 1]), np.array([0, 9])])
    return pdev.all_reduce(dev.replicate(np.ones(2))[indices])


def test_a_variable_is_a_copy_and_earlier_results_keep_their_values(dev):
    source = dev.replicate(np.ones(2))
    v = pdev.Variable(source)
    twin, before = copy.copy(v), v + 0
    source += 1
    assert v.assign_add([1, 2]).assign_sub(0.5) is v
    assert_array_equal(v, [1.5, 2.5])
    assert_array_equal([np.asarray(twin), np.asarray(before)], np.ones((2, 2)))
    assert type(twin) is pdev.Variable
    v.assign(source)
    v += 1
    source[0] = 0
    assert_array_equal([np.asarray(v), np.asarray(source)], [[3, 3], [0, 2]])


def test_assignment_keeps_shape_dtype_and_replication(dev):
    v = pdev.Variable(dev.shard(np.zeros(3, np.float32)))
    for value in (2, 2.0, np.float64(2), dev.replicate([2.0])):
        assert_components(v.assign(value), np.full(2, 2, np.float32), np.full(1, 2, np.float32))
        assert not v.is_replicated


@pytest.mark.parametrize(
    "misuse, error",
    [
        (lambda v: v.assign(np.ones(3)), ValueError),
        (lambda v: v.assign_add(np.ones((2, 2))), ValueError),
        (lambda v: v.assign(1j), TypeError),
        (lambda v: v.assign("text"), TypeError),
        (lambda v: v.assign(v.device.pack([1.0, 2.0])), pdev.NotReplicatedError),
        (lambda v: v.assign_sub(v.device.device_ids), pdev.NotReplicatedError),
        (lambda v: setattr(v, "shape", (2, 1)), AttributeError),
        (lambda v: pdev.assign([v, v + 0], [0, 0]), TypeError),
        (lambda v: pdev.assign([v], [0, 0]), ValueError),
        (lambda v: pdev.assign([v, pdev.Variable(v)], [0, np.ones(3)]), ValueError),
        (lambda v: pdev.Variable(np.ones(2)), TypeError),
    ],
)
def test_a_refused_update_changes_nothing(v, misuse, error):
    with pytest.raises(error):
        misuse(v)
    assert_array_equal(v, [1, 2])


def test_integer_variables_refuse_what_they_cannot_hold(dev):
    count = pdev.Variable(dev.replicate(np.uint8(1)))
    with pytest.raises(TypeError, match="dtype"):
        count.assign_add(0.5)
    with pytest.raises(OverflowError):
        count.assign(300)
    assert int(count.assign_add(2)) == 3


def test_a_tensor_of_another_device_is_refused(v):
    with pdev.ParallelDevice(2) as other:
        foreign = pdev.Variable(other.replicate(np.ones(2)))
        for misuse in (lambda: v.assign(foreign), lambda: pdev.assign([v, foreign], [0, 0])):
            with pytest.raises(TypeError):
                misuse()
    assert_array_equal(v, [1, 2])


def test_updates_do_not_wait_and_views_follow(dev, v):
    tail = v[1:]
    with occupied(dev):
        pdev.assign({"v": v, "none": []}, {"v": [5, 6], "none": []})
        pdev.assign([], [])
        v.assign_add(1)
        assert not v.is_ready()
    assert_array_equal(tail, [7])


def test_tapes_watch_variables_and_do_not_record_updates(dev, v):
    x, count = dev.replicate(np.array([10.0, 20.0])), pdev.Variable(dev.replicate(2))
    with pdev.GradientTape() as tape:
        tape.watch(x)
        before = v[:] * v * count
        v.assign_add(x)
        y = before + 3 * v
    v.assign(0)
    for_v, for_x = tape.gradient(y, [v, x])
    assert_array_equal(for_v, [7, 11])
    assert for_x is None


@pytest.mark.parametrize("update", [pdev.Variable.assign_add, operator.iadd, lambda v, d: operator.iadd(v[:], d)])
@pytest.mark.parametrize("reporter", ["variable", "device", "dependent"])
def test_a_failed_update_falls_back_once_it_is_reported(dev, v, workers, update, reporter):
    with workers():
        update(v, 10)
        update(v, doomed(dev))
        update(v, 100)
        dependent = v * 2
    with pytest.raises(IndexError):
        {"variable": v, "device": dev, "dependent": dependent}[reporter].wait()
    assert_components(v, [11, 12], [11, 12])
    update(v, 1)
    assert_array_equal(v, [12, 13])
    with pytest.raises(IndexError):
        dependent.wait()


@pytest.mark.parametrize("size", [4, 200_000])
@pytest.mark.parametrize("update", [lambda v, d: v.assign(v / d), operator.itruediv])
def test_an_update_that_fails_on_one_device_is_undone_on_all(dev, workers, size, update):
    v = pdev.Variable(dev.shard(np.full(size, 8.0)))
    with workers(), np.errstate(divide="raise"):
        for divisors in ([2.0, 2.0], [2.0, 0.0], [2.0, 2.0]):
            update(v, dev.pack(divisors))
    with pytest.raises(FloatingPointError):
        v.wait()
    assert_array_equal(dev.gather(v), np.full(size, 4.0))


def test_a_fresh_value_after_a_failure_counts(dev, v, workers):
    with workers():
        v.assign(doomed(dev))
        v.assign([5, 6]).assign_add(1)
    assert_array_equal(v, [6, 7])
    with pytest.raises(IndexError):
        dev.wait()
    assert_array_equal(v, [6, 7])


def test_a_tree_is_updated_all_or_none(dev, v, workers):
    other = pdev.Variable(dev.shard(np.zeros(3)))
    with workers():
        pdev.assign([v, other], [v + 1, other + 1])
        pdev.assign([v, other], [doomed(dev), other + 1])
    with pytest.raises(IndexError):
        other.wait()
    assert_array_equal(v, [2, 3])
    assert_array_equal(dev.gather(other), [1, 1, 1])


def test_a_shape_that_is_found_wrong_on_the_device_fails_the_whole_tree(dev):
    a, b = (pdev.Variable(dev.shard(np.zeros(4))) for _ in range(2))
    with occupied(dev):
        pdev.assign([a, b], [1, pdev.op(lambda x: np.ones(2 + pdev.device_index()))(b)])
    with pytest.raises(ValueError, match="keeps its shape"):
        dev.wait()
    assert not dev.gather(a).any() and not dev.gather(b).any()


def test_a_reported_failure_does_not_spoil_updates_behind_those_still_queued(dev, v):
    bad = doomed(dev)
    v.assign_add(bad)
    with occupied(dev):
        v.assign_add(100)
        with pytest.raises(IndexError):
            bad.wait()
        v.assign_add(1)
    assert_array_equal(v, [2, 3])


def test_ctrl_c_lets_the_queued_updates_finish(dev, v, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    v.assign_add(10).wait()
    with occupied(dev):
        v.assign_add(100)
        v -= 1000
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("parallel_device._dispatch.dispatcher.wait_for", interrupt)
            v.wait()
        v.assign_add(1)
    assert_array_equal(v, [-888, -887])


def test_a_synchronous_device_raises_and_keeps_the_last_good_value():
    with pdev.ParallelDevice(2, is_async=False) as dev, np.errstate(all="raise"):
        v = pdev.Variable(dev.shard(np.ones(2, np.float32)))
        for update in (lambda: v.assign(dev.pack([2.0, 1e300])), lambda: operator.itruediv(v, dev.pack([2.0, 0.0]))):
            with pytest.raises(FloatingPointError):
                update()
            assert_array_equal(dev.gather(v), [1, 1])


def test_in_place_operators_keep_a_scalar_variable_a_variable(dev):
    v = same = pdev.Variable(dev.replicate(np.ones(2)).sum())
    v += 1
    assert v is same and float(v) == 3


def test_updates_from_several_threads_all_count(v):
    threads = [threading.Thread(target=lambda: [v.assign_add(1) for _ in range(100)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(v, [301, 302])
