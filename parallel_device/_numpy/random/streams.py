"""Streams: the state of one of NumPy's generators as a hidden tensor, which recordings read and write.

A replay takes the state from the host, and the host must get the new one back before anybody looks. If only a generator
of ``parallel_device.numpy.random`` can reach its bit generator, that is put off until the generator is next used
outside a recording, which then waits. Real NumPy can read any other state at any time, so a call or loop drawing from
the module's own functions, or from a bit generator that something else holds, waits for its end. So does one on
devices other than this process's CPUs: their tensors cannot be read after closing, or by a thread that is pickling
the generator for them.

A replay that fails or is cancelled leaves the generator where it was. Any thread may use a stream.
"""

import contextlib
import pickle
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..._api.variable import History
from ..._dispatch import trace_hook
from ..._dispatch.dispatcher import Dispatcher
from ..._dispatch.results import components, on_host, wait_step
from ..._dispatch.value import Value
from ..._ir.template import fill
from ..._ir.types import Args, Array, Component, Kwargs
from ..._ops.record import Op, define
from ..._runtime.ownership import holders
from ..._runtime.slot import Routine, Slot, current
from ..._runtime.waiting import interruptible, wait_for
from ..._status import TracingError
from ..._tensor.operands import host_value

T = TypeVar("T")

_PRIVATE = 3
"""The references to a bit generator that only its generator can reach: the generator, a stream and a temporary list."""


class Watched:
    """A generator that calls `catch_up` before every use of its state."""

    _ahead: "Stream | None" = None
    """The stream that holds a later state than the generator does, if any."""


def catch_up(generator: object) -> None:
    """Give a generator the state that replays have left. Waits for them."""
    if isinstance(generator, Watched) and (stream := generator._ahead) is not None:
        # A worker must not queue behind a thread that is waiting for it.
        with interruptible(stream.turn) if current.slot is None else contextlib.nullcontext():
            stream.store()


def bits_of(generator: Any) -> Any:
    """A generator's bit generator, without first updating its state from replays."""
    own: Any = np.random.RandomState if isinstance(generator, np.random.RandomState) else np.random.Generator
    return own._bit_generator.__get__(generator)


class Stream(History):
    """The state of one bit generator, on one device."""

    def __init__(self, dispatcher: Dispatcher, generator: Any) -> None:
        self.bits, self._generator = bits_of(generator), generator
        self._legacy: np.random.RandomState | None = None
        """The `RandomState` whose spare normal deviate is part of the state."""
        self._dispatcher, self._length = dispatcher, len(packed_state(self._holder()))
        self.turn = threading.RLock()
        """Held from loading to storing. Otherwise two threads could start from one state, and draw the same numbers."""
        super().__init__(dispatcher, self._from_host())
        self.lineage.is_variable = False
        self._stored = self.value
        """The last value that was copied to or from the host's generator."""

    def _holder(self) -> np.random.RandomState:
        return self._legacy or np.random.RandomState(self.bits)

    def _from_host(self) -> Value:
        state = packed_state(self._holder(), self._length)
        return host_value(self._dispatcher, [state] * self._dispatcher.count, replicated=True, copied=False)

    def admit(self, generator: Any) -> None:
        """Register another generator that draws from this bit generator."""
        if isinstance(generator, np.random.RandomState) and generator is not self._legacy:
            if self._legacy is not None:
                raise TracingError(
                    "Recordings cannot draw from two RandomStates that share a bit generator. Use one of them, or "
                    "give each a bit generator of its own."
                )
            catch_up(self._generator)
            self._legacy = generator

    def _load(self) -> bool:
        """Load the host's state for a replay. Returns whether storing it back can be put off until the next use."""
        generator = self._generator
        if self._legacy is not None and bits_of(self._legacy) is not self.bits:
            raise TracingError(
                "The bit generator that this function draws from was replaced after it was recorded. Call "
                "set_bit_generator before the first call, or trace the function again."
            )
        if getattr(generator, "_ahead", None) is self:
            return True
        catch_up(generator)
        self.value = self._stored = self._from_host()
        if not isinstance(generator, Watched) or holders([self.bits]) > _PRIVATE:
            return False
        if not self._dispatcher.backend.runs_inline:
            return False
        generator._ahead = self
        return True

    def store(self) -> None:
        """Wait for the replays so far, and give the host's generator the state after the last that succeeded."""
        dispatcher, slot = self._dispatcher, current.slot
        last = dispatcher.locked(self.review)
        if (step := last.storage.step) is not None:
            if slot is None or slot.home is not dispatcher:
                wait_step(dispatcher, step)
            elif step.id < slot.step.id:
                wait_for(lambda: step.done, (step.waiters,))
            else:  # This function runs before that replay, or in it.
                return
        dispatcher.locked(self.review)
        try:
            if (good := self._good) is not self._stored:
                state = on_host(dispatcher, components(dispatcher, [good], [0])[0][0], 0)
                dispatcher.locked(self._restore, good, state)
        finally:
            if getattr(self._generator, "_ahead", None) is self:
                self._generator._ahead = None

    def _restore(self, value: Value, state: Array) -> None:
        if value is not self._stored:  # Another worker may have been quicker, and have drawn since.
            restore_state(self._holder(), state)
            self._stored = value


_streams: weakref.WeakValueDictionary[tuple[int, int], Stream] = weakref.WeakValueDictionary()
"""A stream lasts as long as a recording uses it, and keeps both objects of its key alive."""
_making = threading.RLock()


def stream_of(dispatcher: Dispatcher, generator: Any) -> Stream:
    key = id(dispatcher), id(bits_of(generator))
    with trace_hook.within(None):
        with _making:
            stream = _streams.get(key) or _streams.setdefault(key, Stream(dispatcher, generator))
        stream.admit(generator)
    return stream


def with_streams(streams: Sequence[Stream], send: Callable[[], T]) -> T:
    """Call `send`, which dispatches a replay that advances `streams`, and return its result."""
    if not streams:
        return send()
    stream, *others = sorted(streams, key=id)
    with interruptible(stream.turn):
        can_stay_behind = stream._load()
        try:
            return with_streams(others, send)
        finally:
            if not can_stay_behind:
                stream.store()


_SLACK = 256
"""Spare bytes in a packed state, which must keep its shape though larger integers make a longer pickle."""


def packed_state(source: np.random.RandomState, length: int | None = None) -> Array:
    """A generator's state as an array of bytes, including any cached normal deviate."""
    data = pickle.dumps(np.random.RandomState.get_state(source, legacy=False), pickle.HIGHEST_PROTOCOL)
    return np.frombuffer(data.ljust(length or len(data) + _SLACK), np.uint8)


def restore_state(target: np.random.RandomState, packed: Array) -> None:
    state = pickle.loads(packed.tobytes())
    if state["bit_generator"] == "MT19937":  # NumPy reads the key item by item, which is quicker from a list.
        state["state"]["key"] = state["state"]["key"].tolist()
    np.random.RandomState.set_state(target, state)


class _Generators:
    """A `RandomState` and a `Generator` that share one bit generator."""

    def __init__(self, kind: type[np.random.BitGenerator]) -> None:
        bits = kind()
        self.legacy, self.modern = np.random.RandomState(bits), np.random.Generator(bits)
        self.state = b""
        """The state after the last draw, which is often where the next starts."""


class _ThreadGenerators(threading.local):
    def __init__(self) -> None:
        self.by_kind: dict[type, _Generators] = {}


_scratches = _ThreadGenerators()


def call_method(generator: object, method: str, args: Args, kwargs: Kwargs) -> Any:
    """The numbers that a method draws. An array that it would write in place is copied first, and the copy returned."""
    if method == "shuffle":
        copy = np.array(args[0])
        getattr(generator, method)(copy, *args[1:], **kwargs)
        return copy
    if kwargs.get("out") is not None:
        kwargs = kwargs | {"out": np.array(kwargs["out"])}
    return getattr(generator, method)(*args, **kwargs)


def as_component(numbers: Any) -> Component:
    """The result of a draw, with a Python number converted to a NumPy scalar."""
    return numbers if isinstance(numbers, np.ndarray | np.generic) else np.asarray(numbers)[()]


@dataclass(frozen=True, eq=False)
class StreamDraw(Routine):
    """A routine that makes one traced draw. Its first input and its first result are generator states."""

    kind: type[np.random.BitGenerator]
    is_legacy: bool
    method: str
    args: Args
    kwargs: Kwargs
    is_tried: bool
    """Whether the parameters are constants that NumPy has already accepted."""

    @property
    def can_fail(self) -> bool:
        return not self.is_tried

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        on_host = list(map(slot.to_host, arrays))
        args, kwargs = fill((self.args, self.kwargs), on_host, 0) if arrays[1:] else (self.args, self.kwargs)
        scratches, before = _scratches.by_kind, on_host[0]
        scratch = scratches.pop(self.kind, None) or _Generators(self.kind)  # A draw that raises does not put it back.
        if scratch.state != before.tobytes():
            restore_state(scratch.legacy, before)
        numbers = call_method(scratch.legacy if self.is_legacy else scratch.modern, self.method, args, kwargs)
        after = packed_state(scratch.legacy, len(before))
        scratch.state, scratches[self.kind] = after.tobytes(), scratch
        return slot.adopt(after), slot.adopt(as_component(numbers))


define(Op(), StreamDraw, packed_state)
