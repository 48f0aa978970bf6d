"""When a kernel has earned machine code."""

import pytest

from parallel_device._compiler import background
from parallel_device._compiler.engine import HOT, HUGE, Engine

pytest.importorskip("llvmlite")


def _runs_before_hot(keys, work, nodes=1):
    engine = Engine(True, 0)
    return next(run for run in range(100) if engine.is_hot(keys[run % len(keys)], work, nodes))


@pytest.mark.parametrize(("has_started", "keys", "runs"), [(True, "a", 1), (False, "a", 8), (False, "abcd", 8)])
def test_the_first_compilation_waits_for_more_work_from_any_kernels(monkeypatch, has_started, keys, runs):
    monkeypatch.setattr(background, "has_started", lambda: has_started)
    assert _runs_before_hot(keys, HOT) == runs


@pytest.mark.parametrize(("nodes", "runs"), [(8, 0), (400, 1)])
def test_one_huge_run_is_enough_only_for_a_short_kernel(monkeypatch, nodes, runs):
    monkeypatch.setattr(background, "has_started", lambda: False)
    assert _runs_before_hot("a", HUGE, nodes) == runs
