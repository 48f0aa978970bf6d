"""Planning a chain of ops takes work in proportion to its length. Calls are counted, since time is noisy."""

import sys

import numpy as np
import pytest
from paths import forced, open_with_threads, patient_window

from parallel_device._compiler import schedule

STEPS = {
    "diff": lambda x: np.diff(x),
    "diff of order four": lambda x: np.diff(x, 4),
    "diff along both axes": lambda x: np.diff(np.diff(x, 2, 0), 2, 1),
    "neighbours of two results": lambda x: (x * 0.5)[1:] + (x * 0.25)[:-1],
    "roll of one result": lambda x: np.roll(x * 0.5, 1, 0) + x * 0.25,
    "flat roll": lambda x: np.roll(x, 7) * 0.5,
    "roll of both axes": lambda x: np.roll(x, (1, 2), (0, 1)),
    "pad": lambda x: np.pad(x, 1, "reflect")[2:, 2:],
    "join": lambda x: np.concatenate([x[1:] * 0.5, x[:1] + 1]),
    "join of halves": lambda x: np.concatenate([x, x * 0.5])[::2],
    "transpose": lambda x: (x * 0.5).T + 1,
    "reshape": lambda x: (x * 0.5).reshape(-1).reshape(x.shape[::-1]),
    "outer": lambda x: np.outer(x[0], x[1]) * 0.5,
    "statistics": lambda x: (x - x.mean(0)) / x.std(0),
}


def planning_calls(step, count, monkeypatch):
    """Run a chain beside NumPy, and count the calls that lowering it makes."""
    calls, lower = [0], schedule.lower

    def count_call(frame, event, arg):
        calls[0] += event == "call"
        assert calls[0] < 10**7

    def counted(*args):
        sys.setprofile(count_call)
        try:
            return lower(*args)
        finally:
            sys.setprofile(None)

    wanted = np.random.default_rng(0).random((150, 150))
    with monkeypatch.context() as patch, forced("fused"), patient_window(), open_with_threads(2) as dev:
        patch.setattr(schedule, "lower", counted)
        x = dev.replicate(wanted)
        for _ in range(count):
            x, wanted = step(x), step(wanted)
        np.testing.assert_array_equal(x, wanted)
    return calls[0]


@pytest.mark.parametrize("name", STEPS)
def test_planning_is_bounded_for_each_op(name, monkeypatch):
    assert 0 < planning_calls(STEPS[name], 30, monkeypatch) < 30 * 30_000
