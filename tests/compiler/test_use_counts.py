"""When a kernel has earned machine code."""

import types

import pytest

from parallel_device._compiler.launch import background
from parallel_device._compiler.launch.engine import HUGE, Engine
from parallel_device._thresholds import thresholds

pytest.importorskip("llvmlite")


def _runs_before_hot(monkeypatch, keys, work, exprs=1, seconds_a_run=1):
    engine, run = Engine(True, 0), 0
    clock = types.SimpleNamespace(monotonic=lambda: run * seconds_a_run)
    monkeypatch.setattr("parallel_device._compiler.launch.engine.time", clock)
    while run < 100 and not engine.is_hot(keys[run % len(keys)], work, exprs):
        run += 1
    return run


@pytest.mark.parametrize(
    ("has_started", "keys", "seconds_a_run", "runs"),
    [(True, "a", 0, 1), (False, "a", 1, 4), (False, "abcd", 1, 4), (False, "a", 1 / 64, 32)],
)
def test_the_first_compilation_waits_for_more_work_and_time(monkeypatch, has_started, keys, seconds_a_run, runs):
    monkeypatch.setattr(background, "has_started", lambda: has_started)
    assert _runs_before_hot(monkeypatch, keys, thresholds.hot, seconds_a_run=seconds_a_run) == runs


@pytest.mark.parametrize(("exprs", "runs"), [(8, 0), (400, 1)])
def test_one_huge_run_is_enough_only_for_a_short_kernel(monkeypatch, exprs, runs):
    monkeypatch.setattr(background, "has_started", lambda: False)
    assert _runs_before_hot(monkeypatch, "a", HUGE, exprs) == runs
