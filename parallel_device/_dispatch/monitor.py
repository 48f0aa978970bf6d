"""Counters and profiles. Changed under the dispatch lock."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._runtime.call_sites import Site
from .._runtime.step import Step

observers: list[Callable[[list[Step], float], None]] = []
"""Each is told of the steps that device 0 has finished, and their seconds. Unlike a profile, it changes no path."""


class Span(NamedTuple):
    """One op or fused group on one device."""

    device: int
    began: float
    ended: float
    steps: list[tuple[int, str, Site]]
    reason: str
    """Why its kernel ended where it did, if it has one."""
    on_host: bool
    """Whether NumPy made some of its calls on the host, because the device could not."""


class Profile:
    """The spans of the steps dispatched after step `after`."""

    def __init__(self, after: int) -> None:
        self.after = after
        self.origin = time.perf_counter()
        self.spans: list[Span] = []

    def as_json(self, names: Sequence[str]) -> dict[str, Any]:
        """The profile in Chrome's trace event format."""
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": index + 1, "args": {"name": name}}
            for index, name in enumerate(names)
        ]
        for device, began, ended, steps, reason, on_host in self.spans:
            ids, ops, sites = zip(*steps)
            details: dict[str, object] = {
                "step_ids": ids,
                "call_sites": list(dict.fromkeys(f"{file}:{line}" for file, line in sites)),
            }
            if reason:
                details["reason"] = reason
            if on_host:
                details["on_host"] = True
            name = ops[0] if len(ops) == 1 else f"fused({', '.join(ops)})"
            timing = {"ts": max(began - self.origin, 0) * 1e6, "dur": (ended - began) * 1e6}
            events.append({"ph": "X", "name": name, "pid": 1, "tid": device + 1, **timing, "args": details})
        return {"traceEvents": events, "displayTimeUnit": "ms"}


class Monitor:
    """The counters behind ``stats()``, and the open profiles."""

    def __init__(self, count: int) -> None:
        self.ops_failed = 0
        self.ops_fused = 0
        self.ops_on_host = 0
        self.ops_gathered = 0
        self.busy_seconds = [0.0] * count
        self.shared_seconds = 0.0
        """The time spent on steps that all the devices worked on together."""
        self.profiles: list[Profile] = []

    def add_span(self, index: int, steps: list[Step], began: float, ended: float) -> None:
        if is_shared := steps[0].runs_once:
            self.shared_seconds += ended - began
        else:
            self.busy_seconds[index] += ended - began
        for observe in observers if index == 0 else ():
            observe(steps, ended - began)
        for profile in self.profiles:
            if described := [(step.id, step.name, step.site) for step in steps if step.id > profile.after]:
                indices = range(len(self.busy_seconds)) if is_shared else [index]
                reason = "; ".join([step.endings[index] for step in steps if step.endings and index in step.endings])
                on_host = any(index in (step.host_calls or ()) for step in steps)
                profile.spans += [Span(each, began, ended, described, reason, on_host) for each in indices]
