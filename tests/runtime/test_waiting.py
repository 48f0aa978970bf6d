"""Waiting as on Windows, where Ctrl-C sets a flag and wakes no lock. ``_thread.interrupt_main`` does the same."""

import _thread
import contextlib
import sys
import threading

import pytest
from support import PATIENCE, occupied

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device._numpy.random.streams import stream_of
from parallel_device._runtime import waiting


@pytest.fixture(autouse=True)
def sliced(monkeypatch):
    monkeypatch.setattr(waiting, "SLICE_SECONDS", 0.001)


@contextlib.contextmanager
def interrupted_in(function, held=contextlib.nullcontext()):  # noqa: B008
    """Another thread holds `held`, and interrupts the block once that has slept in `function`."""
    main, is_held, has_ended, in_time = threading.get_ident(), threading.Event(), threading.Event(), []

    def interrupt():
        with held:
            is_held.set()
            sightings = 0
            while sightings < 5:
                if has_ended.wait(0.002):
                    return
                sightings += sys._current_frames()[main].f_code.co_name == function
            _thread.interrupt_main()
            in_time.append(has_ended.wait(PATIENCE / 3))

    thread = threading.Thread(target=interrupt)
    thread.start()
    assert is_held.wait(PATIENCE)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        has_ended.set()
        thread.join()
    assert in_time == [True]


@pytest.mark.parametrize(
    "wait",
    [
        lambda dev, pending: pending.join(),
        lambda dev, pending: pending.join(PATIENCE),
        lambda dev, pending: dev.wait(),
        lambda dev, pending: float(dev.replicate(1.0) + 1),
        lambda dev, pending: dev.queue("empty").get(),
        lambda dev, pending: dev.close(),
    ],
)
def test_ctrl_c_ends_a_wait_for_the_devices(dev, wait):
    with occupied(dev) as pending, interrupted_in("wait_for"):
        wait(dev, pending)


def test_ctrl_c_ends_a_wait_for_another_threads_assignment(dev):
    variable = pdev.Variable(dev.replicate(0.0))
    with interrupted_in("locked", dev._assigning):
        variable.assign(1.0)
    assert float(variable.assign_add(2.0)) == 2


def test_ctrl_c_ends_a_wait_for_another_threads_draw(dev):
    rng, x = pnp.random.default_rng(0), dev.replicate(1.0)
    step = pdev.function(lambda x: x * rng.random())
    step(x)
    turn = stream_of(dev._dispatcher, rng).turn
    with interrupted_in("catch_up", turn):
        rng.random()
    with interrupted_in("with_streams", turn):
        step(x)


def test_a_timeout_outlasts_the_slices():
    attempts = []
    assert not waiting.wait_for(lambda: attempts.append(None), (), timeout=0.2)
    assert len(attempts) > 2


def test_a_sliced_lock_is_held_for_the_call_and_released_after_an_error():
    lock = threading.Lock()
    assert waiting.locked(lock, lock.locked)
    with pytest.raises(ZeroDivisionError):
        waiting.locked(lock, divmod, 1, 0)
    assert not lock.locked()
