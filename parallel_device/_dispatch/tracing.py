"""Traces: while one is open, its thread's ops are noted and not run. Nothing outside a trace changes meanwhile.

Results are *blanks*, which have specs but never arrays. A tensor from outside is seen as a blank too, and the trace
keeps what is written to it.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from contextvars import Context
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._program.program import Instruction
from .._program.spec import Spec
from .._program.types import Number
from .._runtime.step import Cell, Site, Step
from .._status import TracingError
from . import prompt, recording
from .value import Request, Value

NEVER = Step(sys.maxsize, "a recorded op", ("", 0), Context())
"""The step that every blank waits for."""

open_traces: set["Trace"] = set()
"""Of all threads. While this is empty, nothing looks further."""


class _Own(threading.local):
    trace: "Trace | None" = None


_own = _Own()


def current() -> "Trace | None":
    return _own.trace


@contextlib.contextmanager
def within(trace: "Trace | None") -> Iterator[None]:
    """Make a trace this thread's for a while."""
    before = _own.trace
    try:
        _own.trace = trace
        yield
    finally:
        _own.trace = before


def refuse_wait(site: Site) -> NoReturn:
    """For a wait on a blank."""
    if _own.trace is None:
        raise _escaped()
    raise TracingError(
        f"{site[0]}:{site[1]} needs a tensor's value, or a shape that only its value tells, while a function or loop "
        "is being recorded. A replay would have other values. Use np.where in place of `if`, and while_loop in place "
        "of `while`, or return the tensor and read it outside."
    )


def refuse(deed: str, remedy: str = "Do it before the call.") -> None:
    """Raise if this thread is recording."""
    if _own.trace is not None:
        raise TracingError(f"{deed} while a function or loop is being recorded: a replay could not repeat it. {remedy}")


def _escaped() -> TracingError:
    return TracingError(
        "This tensor was made while a function or loop was being recorded, and has no value outside it. Return it, or "
        "write it into a tensor or Variable that was made before: w[...] = new, or w.assign(new)."
    )


class Blank(Cell):
    step = NEVER

    def __init__(self, trace: "Trace") -> None:
        super().__init__([None] * trace.dispatcher.count)
        self.stamp = trace.stamp
        self.moved_to = self  # So that `Value.current` checks each use, at no cost to other cells.

    def check_use(self) -> None:
        """Raise unless its trace is open on this thread."""
        trace = _own.trace
        while trace is not None and trace.stamp is not self.stamp:
            trace = trace.outer
        if trace is None:
            raise _escaped()


class OtherDevice(BaseException):
    """Ends a recording that has met a tensor of another ParallelDevice. A user's `except` clause must not catch it."""


class Entry(NamedTuple):
    """One noted op."""

    instruction: Instruction
    inputs: Sequence[Value]
    scalars: tuple[Number, ...]
    outputs: list[Value]
    name: str
    site: Site
    errstate: tuple[str, ...]
    is_whole: bool
    size: int
    """The elements in its largest array."""


class Trace:
    """It is also a recorder that hears nothing, because the quick paths stand aside for any recorder."""

    _dispatches = False

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher
        self.outer = _own.trace
        self.stamp = object()
        """Marks the blanks and references that were made in it."""
        self.entries: list[Entry] = []
        self.first: dict[Any, Value] = {}
        """The blank that stands for each reference from outside."""
        self.latest: dict[Any, Value] = {}
        """What those references hold by now."""
        self.on_retire: tuple[Any, ...] = ()
        self.can_fail = False
        """With prompt errors, one of its ops would be waited for."""
        self.sees_sharing = False
        """Even with no write, it matters which inputs share memory, as it does to a gradient."""
        self.given: set[Any] = set()
        """The references that stand for arguments."""

    def _wants(self, inputs: Sequence[Value]) -> bool:
        return False

    def _record(self, op: Request, outputs: Sequence[Value]) -> None:
        raise NotImplementedError

    def _on_exit(self, value: Value, purpose: str) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Tapes that are open already hear nothing meanwhile."""
        try:
            with recording.paused(), within(self):
                open_traces.add(self)
                recording.open_recorders[self] = None
                yield
        finally:
            open_traces.discard(self)
            recording.stop(self)

    def blank(self, spec: Spec | None, replicated: bool) -> Value:
        return Value(Blank(self), spec, replicated)

    def owns(self, ref: Any) -> bool:
        return ref.stamp is self.stamp

    def meet(self, dispatcher: object) -> None:
        if dispatcher is not self.dispatcher:
            raise OtherDevice(dispatcher)

    def stand_in(self, ref: Any, value: Value, spec: Spec | None) -> Value:
        """The blank for a reference from outside, which has `value` there."""
        self.first[ref] = self.latest[ref] = blank = self.blank(spec, value.replicated)
        blank.lineage = value.lineage
        return blank

    def rebind(self, ref: Any, value: Value) -> None:
        value.lineage = ref.get().lineage if ref.mixed is None else None
        if self.owns(ref):
            ref.value = value
        else:
            self.latest[ref] = value

    def add(self, dispatcher: object, op: Request, site: Site) -> list[Value]:
        """Note an op, in place of dispatching it."""
        self.meet(dispatcher)
        inputs = [value.current() for value in op.inputs]
        replicated = all([value.replicated for value in inputs])
        is_whole, op.step = op.is_whole(replicated), NEVER
        if op.targets:
            holders = {holder: inputs[position].ancestry()[0] for position, holder in op.targets}
            outputs = [self.blank(old.spec, replicated and op.replicated is None) for old in holders.values()]
            rebinds = list(enumerate(holders))
            for old in holders.values():
                old.begin_lineage()
        else:
            flags = op.replicated or [replicated] * len(op.specs)
            outputs, rebinds = list(map(self.blank, op.specs, flags)), list(op.rebinds)
        for position, holder in rebinds:
            self.rebind(holder, outputs[position])
        size = max([value.spec.size if value.spec else 2**20 for value in (*inputs, *outputs)])
        errstate = tuple(map(str, np.geterr().values()))
        entry = Entry(op.instruction, inputs, op.scalars, outputs.copy(), op.name, site, errstate, is_whole, size)
        self.entries.append(entry)
        self.can_fail |= prompt.request_may_raise(op, inputs)
        self.on_retire = op.on_retire or self.on_retire
        if recorders := recording.interested(inputs):
            op.recorders, self.sees_sharing = recorders, True
            for recorder in recorders if op.is_awaited else ():
                recorder._record(op, outputs)
        return outputs
