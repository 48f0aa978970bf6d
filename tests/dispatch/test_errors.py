"""Which error is raised, when, and what it says."""

import dataclasses
import gc
import inspect
import threading
import traceback
import weakref

import numpy as np
import pytest
from support import PATIENCE, assert_components, occupied

import parallel_device as pdev

Code = pdev.StatusCode


def failed(dev, *errors):
    """A tensor whose op raises entry `i` of `errors` on device `i`, once every device has started it."""
    started = threading.Barrier(len(dev))

    def explode(x):
        started.wait(PATIENCE)
        if (error := errors[pdev.device_index()]) is not None:
            raise error
        return x

    return pdev.op(explode)(dev.device_ids)


def notes(error):
    return "\n".join(error.__notes__)


def test_a_failure_reaches_dependants_and_nothing_else(dev):
    error, x = KeyError("one"), dev.shard(np.arange(4))
    with occupied(dev):
        bad = failed(dev, None, error)
        queued, unrelated = pdev.all_reduce(bad + x), x + 1
    dev.run(int)
    for tensor in (bad, queued, bad * 2, queued[0]):
        with pytest.raises(KeyError) as caught:
            dev.unpack(tensor)
        assert caught.value is error
    assert_components(pdev.all_reduce(unrelated), [4, 6], [4, 6])


@pytest.mark.parametrize("blocker", ["collective", "queue"])
def test_a_failure_releases_the_other_devices_and_keeps_their_effects(dev, blocker):
    effects, started, queue = [], threading.Event(), dev.queue("empty")

    def function():
        if pdev.device_index():
            started.wait(PATIENCE)
            raise OSError("real")
        effects.append("done")
        started.set()
        pdev.barrier() if blocker == "collective" else queue.get()

    with pytest.raises(OSError, match="real") as caught:
        dev.run(function)
    assert "Also failed" not in notes(caught.value)
    assert effects == ["done"]
    assert int(pdev.all_reduce(dev.device_ids)) == 1


def test_a_component_that_has_not_started_is_cancelled(dev):
    ran, gate = [], threading.Event()
    dev.start(lambda: gate.wait(PATIENCE) if pdev.device_index() else True)
    pending = dev.start(lambda: ran.append(pdev.device_index()) or 1 / 0)
    dev.start(gate.set)
    with pytest.raises(ZeroDivisionError):
        pending.join()
    assert ran == [0]


def test_the_error_is_the_original_with_its_traceback_and_notes(dev):
    first = ValueError("first")
    with pytest.raises(ValueError) as caught:
        failed(dev, first, KeyError("second")).wait()
    assert caught.value is first
    assert traceback.extract_tb(first.__traceback__)[-1].name == "explode"
    assert f"on cpu:0 by explode, dispatched at {__file__}:" in notes(first)
    assert "cpu:1: KeyError: 'second'" in notes(first)


@pytest.mark.parametrize("size", [2, 2**18])
def test_a_built_in_op_is_named_with_its_line(dev, size):
    x = dev.pack([np.ones(size), np.zeros(size)])
    with np.errstate(divide="raise"):
        y, line = 1 / x, inspect.currentframe().f_lineno
    status = dev.wait_status()
    assert (status.ok, status.op, status.device, status.device_index) == (False, "divide", "cpu:1", 1)
    assert status.step_id == dev.stats()["ops_dispatched"]
    assert f"{__file__}:{line}" in notes(status.error)
    assert "divide by zero" in status.message
    with pytest.raises(FloatingPointError):
        y.wait()


def test_an_error_is_not_chained_to_what_the_caller_was_handling(dev):
    x = dev.replicate(np.zeros(2))
    try:
        raise KeyError("unrelated")
    except KeyError:
        with np.errstate(divide="raise"):
            1 / x
    assert dev.wait_status().error.__context__ is None


def test_notes_on_many_devices_are_bounded_and_tell_slots_apart():
    with pdev.ParallelDevice(["cpu:0"] * 12) as dev:
        failed(dev, *map(KeyError, range(12)))
        text = notes(dev.wait_status().error)
    assert "cpu:0 (slot 8): KeyError: 8" in text
    assert "3 more devices" in text


def test_preference_is_real_then_earliest_then_lowest_device(dev):
    cancelled = failed(dev, pdev.CancelledError(), None)
    early = failed(dev, pdev.CancelledError(), KeyError("early"))
    late = failed(dev, OSError("late"), None)
    with pytest.raises(KeyError):
        dev.gather([cancelled, late, early])
    with pytest.raises(KeyError):
        (late + cancelled + early).wait()
    with pytest.raises(OSError, match="late") as caught:
        dev.wait()
    assert "1 other op also failed" in notes(caught.value)
    dev.wait()


def test_reading_raises_every_time_and_the_traceback_does_not_grow(dev):
    bad, depths = failed(dev, KeyError(), None), set()
    for _ in range(4):
        with pytest.raises(KeyError) as caught:
            bad.wait()
        depths.add(len(traceback.extract_tb(caught.value.__traceback__)))
    assert len(depths) == 1
    bad + 1
    assert dev.wait_status() == pdev.Status()


def test_repr_does_not_report(dev):
    assert "KeyError" in repr(failed(dev, KeyError(), None))
    assert isinstance(dev.wait_status().error, KeyError)


def test_unreported_errors_are_counted_and_not_kept():
    class Tracked(Exception):
        pass

    alive = weakref.WeakSet()

    def explode(number):
        alive.add(error := Tracked(number))
        raise error

    with pdev.ParallelDevice(2, in_flight_limit=4) as dev:
        for number in range(300):
            dev.start(explode, number)
        dev.run(int)
        gc.collect()
        assert len(alive) < 50
        error = dev.wait_status().error
    assert error.args == (0,)
    assert "299 other ops" in notes(error)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


class Awkward(Exception):
    def __str__(self):
        raise RuntimeError

    def __bool__(self):
        return False


@pytest.mark.parametrize("kind", [Frozen, Awkward, StopIteration, SystemExit, KeyboardInterrupt, GeneratorExit])
def test_any_exception_comes_back_as_itself(dev, kind):
    error = kind()
    bad = failed(dev, None, error)
    for read in (dev.wait, bad.wait, lambda: dev.gather(bad), lambda: bad.shape):
        try:
            read()
        except BaseException as caught:
            assert caught is error
        else:
            pytest.fail("nothing was raised")
    assert int(pdev.all_reduce(dev.device_ids)) == 1


def test_the_members_of_an_exception_group_hold_no_arguments(dev):
    def inner(array):
        raise KeyError

    def outer(array):
        try:
            inner(array)
        except KeyError as error:
            errors = [error]
        raise ExceptionGroup("all", errors)

    host = np.ones(2)
    alive = weakref.ref(host)
    dev.start(outer, dev.replicate(host, copy=False))
    status = dev.wait_status()
    del host
    gc.collect()
    assert isinstance(status.error, ExceptionGroup)
    assert alive() is None


def test_a_timeout_names_the_busy_devices_and_cancels_nothing(dev):
    gate, first_is_free = threading.Event(), threading.Event()
    pending = dev.start(lambda: gate.wait(PATIENCE) if pdev.device_index() else True)
    x = dev.device_ids + 1
    last = dev.start(first_is_free.set)
    first_is_free.wait(PATIENCE)
    for wait in (pending.join, x.wait):
        with pytest.raises(TimeoutError, match=r"busy: cpu:1\.") as caught:
            wait(timeout=0.01)
        assert isinstance(caught.value, pdev.DeadlineExceededError)
    with pytest.raises(pdev.DeadlineExceededError, match=r"behind <lambda>, dispatched at .*test_errors"):
        dev.wait(-1)
    with pytest.raises(ValueError, match="NaN"):
        dev.wait(float("nan"))
    assert dev.wait_status(0).code is Code.DEADLINE_EXCEEDED
    gate.set()
    last.join(float("inf"))
    assert_components(x.wait(0), 1, 2)


def test_a_users_cancellation_counts_as_reported_but_an_error_behind_it_does_not(dev):
    with occupied(dev):
        dev.start(int).cancel()
    assert dev.wait_status().ok
    started, cancelled = threading.Barrier(3), threading.Event()
    pending = dev.start(lambda: (started.wait(PATIENCE), cancelled.wait(PATIENCE), 1 / 0))
    started.wait(PATIENCE)
    pending.cancel()
    cancelled.set()
    assert isinstance(dev.wait_status().error, ZeroDivisionError)


@pytest.mark.parametrize(
    ("kind", "code"),
    {
        pdev.CancelledError: "CANCELLED",
        pdev.DeadlineExceededError: "DEADLINE_EXCEEDED",
        pdev.CollectiveMismatchError: "ABORTED",
        pdev.DeviceClosedError: "FAILED_PRECONDITION",
        pdev.QueueClosedError: "FAILED_PRECONDITION",
        pdev.DeviceLostError: "UNAVAILABLE",
        pdev.CheckpointError: "DATA_LOSS",
        pdev.NotReplicatedError: "INVALID_ARGUMENT",
        ValueError: "INVALID_ARGUMENT",
        TypeError: "INVALID_ARGUMENT",
        np.linalg.LinAlgError: "INVALID_ARGUMENT",
        type("ValueAndIndexError", (IndexError, ValueError), {}): "INVALID_ARGUMENT",
        IndexError: "OUT_OF_RANGE",
        MemoryError: "RESOURCE_EXHAUSTED",
        NotImplementedError: "UNIMPLEMENTED",
        TimeoutError: "UNKNOWN",
    }.items(),
)
def test_status_codes(dev, kind, code):
    failed(dev, kind("why"), None)
    status = dev.wait_status()
    assert (status.code.name, status.message, type(status.error)) == (code, "why", kind)
    assert issubclass(kind, pdev.ParallelDeviceError) == hasattr(pdev, kind.__name__)


def test_a_status_is_frozen_and_its_codes_are_grpcs(dev):
    with pytest.raises(dataclasses.FrozenInstanceError):
        dev.wait_status().message = ""
    names = (
        "OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS PERMISSION_DENIED "
        "RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE DATA_LOSS "
        "UNAUTHENTICATED"
    )
    assert {code.name: code for code in Code} == {name: number for number, name in enumerate(names.split())}
