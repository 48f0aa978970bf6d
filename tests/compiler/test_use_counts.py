"""When a kernel has earned machine code."""

import pytest

from parallel_device._compiler.launch import background
from parallel_device._compiler.launch.engine import HUGE, Engine
from parallel_device._thresholds import thresholds

pytest.importorskip("llvmlite")


def _runs_before_hot(keys, work, exprs=1):
    engine = Engine(True, 0)
    return next(run for run in range(100) if engine.is_hot(keys[run % len(keys)], work, exprs))


@pytest.mark.parametrize(("has_started", "keys", "runs"), [(True, "a", 1), (False, "a", 8), (False, "abcd", 8)])
def test_the_first_compilation_waits_for_more_work_from_any_kernels(monkeypatch, has_started, keys, runs):
    monkeypatch.setattr(background, "has_started", lambda: has_started)
    assert _runs_before_hot(keys, thresholds.hot) == runs


@pytest.mark.parametrize(("exprs", "runs"), [(8, 0), (400, 1)])
def test_one_huge_run_is_enough_only_for_a_short_kernel(monkeypatch, exprs, runs):
    monkeypatch.setattr(background, "has_started", lambda: False)
    assert _runs_before_hot("a", HUGE, exprs) == runs
