"""Counters and traces."""

import functools
import inspect
import json
import operator
import threading

import numpy as np
import pytest
from paths import patient_window
from support import PATIENCE, occupied

import parallel_device as pdev
from parallel_device._dispatch.window import Window
from parallel_device._runtime.waiting import wait_for


def events(path, phase="X"):
    return [each for each in json.loads(path.read_text())["traceEvents"] if each["ph"] == phase]


def test_stats_count_ops_as_they_go(dev):
    x = dev.shard(np.ones(4))
    for _ in range(3):
        x + 1
    idle = dev.stats()
    with occupied(dev):
        x + 1
        dev.start(lambda: 1 / 0)
        busy = dev.stats()
    assert not dev.wait_status().ok
    done = dev.stats()
    keys = "ops_dispatched", "ops_in_flight", "queue_depth", "ops_failed"
    assert [[stats[key] for key in keys] for stats in (idle, busy, done)] == [
        [3, 0, [0, 0], 0],
        [6, 3, [3, 3], 0],
        [6, 0, [0, 0], 1],
    ]
    assert all(after > before for before, after in zip(idle["busy_seconds"], done["busy_seconds"], strict=True))
    assert json.loads(json.dumps(done)) == done


@pytest.mark.parametrize(("fusion", "fused"), [("blocked", 3), ("off", 0)])
def test_a_fused_group_is_counted_and_is_one_span(tmp_path, fusion, fused):
    with pdev.ParallelDevice(2, fusion=fusion) as dev:
        x = dev.shard(np.ones(2**18))
        with dev.profile(tmp_path / "trace"), patient_window(), occupied(dev):
            y = (x + 1) * x - 2
            dev.start(int)
        assert y.is_ready()
        assert (dev.stats()["ops_fused"], dev.stats()["kernels_compiled"]) == (fused, 0)
    names = [each["name"] for each in events(tmp_path / "trace") if each["tid"] == 1]
    assert names[1:-1] == (["fused(add, multiply, subtract)"] if fused else ["add", "multiply", "subtract"])


def test_a_trace_has_a_track_per_device_and_a_span_per_op_of_the_block(dev, tmp_path):
    x, path = dev.shard(np.ones(4)), tmp_path / "trace.json"
    with occupied(dev):
        x + 1
        profile = dev.profile(path)
        profile.__enter__()
    _, line = pdev.all_reduce(x + 1), inspect.currentframe().f_lineno
    profile.__exit__(None, None, None)
    tracks = {each["tid"]: each["args"]["name"] for each in events(path, "M")}
    assert tuple(tracks.values()) == dev.devices
    for track in tracks:
        first, second = (each for each in events(path) if each["tid"] == track)
        assert (first["name"], second["name"]) == ("add", "all_reduce")
        assert 0 <= first["ts"] <= first["ts"] + first["dur"] <= second["ts"]
        assert first["args"]["call_sites"] == [f"{__file__}:{line}"]


def test_users_text_in_a_trace_stays_text(dev, tmp_path):
    def function():
        pass

    function.__name__ = name = '"}], "x": </script>\\\n\x00é😀'
    with dev.profile(tmp_path / "trace"):
        exec(compile("dev.start(function)", 'a"\udcff.py', "exec"), {"dev": dev, "function": function})
    spans = events(tmp_path / "trace")
    assert [(each["name"], each["args"]["call_sites"]) for each in spans] == [(name, ['a"\udcff.py:1'])] * 2


def test_profiles_nest_and_report_no_errors(dev, tmp_path):
    with dev.profile(tmp_path / "outer"):
        dev.start(lambda: 1 / 0)
        with dev.profile(str(tmp_path / "inner")):
            dev.start(int)
    assert (len(events(tmp_path / "outer")), len(events(tmp_path / "inner"))) == (4, 2)
    assert isinstance(dev.wait_status().error, ZeroDivisionError)


def test_a_body_that_raises_leaves_a_trace_of_what_had_finished(dev, tmp_path):
    gate = threading.Event()
    with pytest.raises(KeyError), dev.profile(tmp_path / "trace"):
        dev.run(int)
        dev.start(gate.wait)
        raise KeyError
    gate.set()
    assert [each["name"] for each in events(tmp_path / "trace")] == ["int"] * 2


def test_a_bad_path_fails_before_the_work(dev, tmp_path):
    with pytest.raises(FileNotFoundError), dev.profile(tmp_path / "missing" / "trace"):
        pytest.fail("the body ran")


def _two_shapes(x):
    return (x + 1) * 2, (x[1:] + 1) * 2


def _long_loop(x):
    for _ in range(100):
        x = x * 0.5 + 1
    return x


def _one_long_formula(x):
    return functools.reduce(operator.add, range(514), x * 1)


ENDS = "the program ends, because "


@pytest.mark.parametrize("place", ["shard", "replicate"])
@pytest.mark.parametrize(
    ("program", "spans"),
    [
        (lambda x: x * x + 1, [(2, ENDS + "the caller waited")]),
        (lambda x: np.sort(x * x + 1), [(2, ENDS + "the next op cannot be fused"), (1, None)]),
        (_two_shapes, [(2, "the next op has another shape"), (2, ENDS + "the caller waited")]),
        (_long_loop, [(128, ENDS + "a loop came round"), (72, ENDS + "the caller waited")]),
        (_one_long_formula, [(512, ENDS + "the window holds 512 ops"), (3, ENDS + "the caller waited")]),
    ],
)
def test_a_kernel_says_why_it_ended(tmp_path, monkeypatch, place, program, spans):
    monkeypatch.setattr(Window, "has_waited", lambda self, is_silent: False)
    with pdev.ParallelDevice(2, fusion="blocked") as dev:
        x = getattr(dev, place)(np.ones(2**17 + 2))
        with dev.profile(tmp_path / "trace"):
            _ = program(x)
    for track in (1, 2):
        found = [each["args"] for each in events(tmp_path / "trace") if each["tid"] == track]
        assert [(len(each["step_ids"]), each.get("reason")) for each in found] == spans


def test_a_trace_tells_of_silence_and_of_replays(dev, tmp_path):
    x = dev.shard(np.zeros(2**18))
    with dev.profile(tmp_path / "trace"):
        y = x * x + 1
        step = y._ref.value.storage.step
        assert step is None or wait_for(lambda: step.done, (step.waiters,), PATIENCE)
        with np.errstate(divide="call", call=lambda *_: None):
            (1 / x + y).wait()
    reasons = " ".join(each["args"].get("reason", "") for each in events(tmp_path / "trace"))
    assert ENDS + "no op came for a moment" in reasons
    assert "op by op" in reasons
