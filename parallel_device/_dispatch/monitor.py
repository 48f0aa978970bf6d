"""Counters and traces. Changed under the dispatch lock."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._runtime.step import Site, Step


class Span(NamedTuple):
    """One op or fused group on one device."""

    device: int
    began: float
    ended: float
    steps: list[tuple[int, str, Site]]
    reason: str
    """Why its kernel ended where it did, if it has one."""
    on_host: bool
    """NumPy made some of its calls on the host, because the device could not."""


class Trace:
    """The spans of the steps dispatched after step `after`."""

    def __init__(self, after: int) -> None:
        self.after = after
        self.origin = time.perf_counter()
        self.spans: list[Span] = []

    def as_json(self, names: Sequence[str]) -> dict[str, Any]:
        """The trace in Chrome's event format."""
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
    def __init__(self, count: int) -> None:
        self.ops_failed = 0
        self.ops_fused = 0
        self.ops_on_host = 0
        self.busy_seconds = [0.0] * count
        self.shared_seconds = 0.0
        """Spent on steps that all the devices worked on together."""
        self.traces: list[Trace] = []

    def add_span(self, index: int, steps: list[Step], began: float, ended: float) -> None:
        if is_shared := steps[0].is_led:
            self.shared_seconds += ended - began
        else:
            self.busy_seconds[index] += ended - began
        for trace in self.traces:
            if described := [(step.id, step.name, step.site) for step in steps if step.id > trace.after]:
                indices = range(len(self.busy_seconds)) if is_shared else [index]
                reason = "; ".join([step.endings[index] for step in steps if step.endings and index in step.endings])
                on_host = any(index in (step.host_calls or ()) for step in steps)
                trace.spans += [Span(each, began, ended, described, reason, on_host) for each in indices]
