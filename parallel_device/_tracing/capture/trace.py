"""Traces. A trace belongs to the thread that opened it, whose ops are then recorded and not run.

Results are tracers, which have specs but never arrays. A tensor from outside is seen as a tracer too, and the trace
keeps what is written to it, so nothing outside a trace changes while it is open.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..._api.default import default_device
from ..._api.device import opened
from ..._dispatch import synchronous_errors, tape_hook
from ..._dispatch.dispatcher import Dispatcher
from ..._dispatch.results import spec_of_value
from ..._dispatch.trace_hook import NEVER, current, escaped, open_traces, refuse, within
from ..._dispatch.value import Request, Value
from ..._ir.metadata import TensorSpec
from ..._ir.program import Instruction
from ..._ir.types import Number
from ..._runtime.call_sites import Site
from ..._runtime.step import Storage
from ..._status import TracingError
from ..._tensor.handle import DeviceCore
from . import shapes
from .draws import record_draw


class Tracer(Storage):
    """The storage of a traced value. It never holds arrays."""

    step = NEVER

    def __init__(self, trace: "Trace") -> None:
        super().__init__([None] * trace.dispatcher.count)
        self.stamp = trace.stamp
        self.moved_to = self  # So that `Value.current` checks each use, at no cost to other storages.

    def check_use(self) -> None:
        """Raise unless the tracer's trace is open on this thread."""
        trace = current()
        while trace is not None and trace.stamp is not self.stamp:
            trace = trace.outer
        if trace is None:
            raise escaped()


class OtherDevice(BaseException):
    """Ends a recording that has met a tensor of another ParallelDevice. A user's `except` clause must not catch it."""


class TracedOp(NamedTuple):
    """One recorded op."""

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
    """The ops recorded so far. It also poses as a tape that wants no op, since any open tape turns eager paths off."""

    _dispatches = False

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher
        self.outer = current()
        self.stamp = object()
        """Marks the tracers and references that were made in this trace."""
        self.entries: list[TracedOp] = []
        self.first: dict[Any, Value] = {}
        """The tracer that stands for each reference from outside."""
        self.latest: dict[Any, Value] = {}
        """The current value of each reference from outside."""
        self.on_retire: tuple[Any, ...] = ()
        self.can_fail = False
        """True if, with ``prompt_errors``, one of the ops would be waited for."""
        self.sees_sharing = False
        """True if it matters which inputs share memory even with no write, as it does to a gradient."""
        self.given: set[Any] = set()
        """The references that stand for arguments."""

    def _wants(self, inputs: Sequence[Value]) -> bool:
        return False

    def _record(self, op: Request, outputs: Sequence[Value]) -> None:
        raise NotImplementedError

    def _on_escape(self, value: Value, purpose: str) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """A context in which this thread's ops are recorded, and hidden from the tapes that are open already."""
        try:
            with tape_hook.paused(), within(self):
                open_traces.add(self)
                tape_hook.open_recorders[self] = None
                yield
        finally:
            open_traces.discard(self)
            tape_hook.stop(self)

    def tracer(self, spec: TensorSpec | None, replicated: bool) -> Value:
        return Value(Tracer(self), spec, replicated)

    def owns(self, ref: Any) -> bool:
        return ref.stamp is self.stamp

    def meet(self, dispatcher: object) -> None:
        if dispatcher is not self.dispatcher:
            raise OtherDevice(dispatcher)

    def value_of(self, ref: Any) -> Value:
        """A reference's value inside the trace. A base from outside gets a tracer at its first use."""
        value: Value | None = ref.value if self.owns(ref) else self.latest.get(ref)
        if value is not None:
            return value
        with within(self.outer):
            ref.resolve_views(self.dispatcher)
            spec = assumed_spec(self.dispatcher, outside := ref.get())
        if ref.parent is None:
            self.first[ref] = self.latest[ref] = tracer = self.tracer(spec, outside.replicated)
            tracer.lineage = outside.lineage
        return cast(Value, ref.get())

    def refuse_outside(self, ref: Any, deed: str, remedy: str) -> None:
        if ref in self.given or not self.owns(ref):
            refuse(deed, remedy)

    infer_spec = shapes.infer_spec
    structure_of = shapes.infer_structure
    draw = record_draw

    def rebind(self, ref: Any, value: Value) -> None:
        value.lineage = ref.get().lineage if ref.mixed is None else None
        if self.owns(ref):
            ref.value = value
        else:
            self.latest[ref] = value

    def add(self, dispatcher: object, op: Request, site: Site) -> list[Value]:
        """Record an op in place of dispatching it, and return its outputs as tracers."""
        self.meet(dispatcher)
        inputs = [value.current() for value in op.inputs]
        replicated = all([value.replicated for value in inputs])
        is_whole, op.step = op.is_whole(replicated), NEVER
        if op.targets:
            holders = {holder: inputs[position].ancestry()[0] for position, holder in op.targets}
            outputs = [self.tracer(old.spec, replicated and op.replicated is None) for old in holders.values()]
            rebinds = list(enumerate(holders))
            for old in holders.values():
                old.begin_lineage()
        else:
            flags = op.replicated or [replicated] * len(op.specs)
            outputs, rebinds = list(map(self.tracer, op.specs, flags)), list(op.rebinds)
        for position, holder in rebinds:
            self.rebind(holder, outputs[position])
        size = max([value.spec.size if value.spec else 2**20 for value in (*inputs, *outputs)])
        errstate = tuple(map(str, np.geterr().values()))
        entry = TracedOp(op.instruction, inputs, op.scalars, outputs.copy(), op.name, site, errstate, is_whole, size)
        self.entries.append(entry)
        self.can_fail |= synchronous_errors.request_may_raise(op, inputs)
        self.on_retire = op.on_retire or self.on_retire
        if recorders := tape_hook.interested(inputs):
            op.recorders, self.sees_sharing = recorders, True
            for recorder in recorders if op.is_awaited else ():
                recorder._record(op, outputs)
        return outputs


def assumed_spec(dispatcher: Dispatcher, value: Value) -> TensorSpec | None:
    """The spec that a recording assumes for a value, finished or not. May wait, but not for a tracer."""
    spec, backend = value.spec, dispatcher.backend
    if value.storage.step is not NEVER and (spec is None or (backend.runs_inline and not spec.laid_out)):
        spec = spec_of_value(dispatcher, value)
    return spec and backend.trusted(spec)


T = TypeVar("T")


def likeliest_device(last: DeviceCore | None = None) -> DeviceCore:
    """The device of the enclosing trace, or else `last` if it is open, or else the newest open or default device."""
    if (trace := current()) is not None:
        return opened[id(cast(Trace, trace).dispatcher)]
    if last is not None and last._dispatcher.closed is None:
        return last
    still_open = [device for device in list(opened.values()) if device._dispatcher.closed is None]
    return next(reversed(still_open), None) or default_device()


def on_one_device(device: DeviceCore, is_guess: bool, record: Callable[[DeviceCore], T]) -> T:
    """``record(device)``. If `device` was a guess and a tensor of another turns up, record again with that one."""
    try:
        return record(device)
    except OtherDevice as error:
        if current() is not None:
            raise
        other = opened[id(error.args[0])]
    if is_guess:
        return on_one_device(other, False, record)
    raise TracingError(
        f"A recording is for one ParallelDevice, {device!r}, and this one also uses {other!r}. Make its arrays with "
        "x.device.numpy, or call set_default_device."
    )
