"""Streams: the state of one of NumPy's generators as a hidden tensor, which recordings read and write.

A replay takes the state from the host, and the host must get the new one back before anybody looks. If only a generator
of ``parallel_device.numpy.random`` can reach its bit generator, that is put off until the generator is next used
outside a recording, which then waits. Real NumPy can see any other state unasked, so a call or loop that draws from
the module's own functions, or from a bit generator that something else holds, waits for its end. So does one on
devices other than this process's CPUs: their tensors cannot be read after closing, or by a thread that is pickling
the generator for them.

A replay that fails or is cancelled leaves the generator where it was. Any thread may use a stream.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any, TypeVar

import numpy as np

from ..._dispatch import tracing
from ..._dispatch.dispatcher import Dispatcher
from ..._dispatch.results import components, on_host, wait_step
from ..._dispatch.value import Value
from ..._ops.streams import packed_state, restore_state
from ..._program.types import Array
from ..._runtime.slot import current
from ..._runtime.waiting import interruptible, wait_for
from ..._status import TracingError
from ..._tensor.operands import host_value
from ..variable import History

T = TypeVar("T")

_PRIVATE = 3
"""The reference count of a bit generator that only its generator holds: that, a stream, and `getrefcount`."""


class Watched:
    """A generator that calls `catch_up` before every use of its state."""

    _ahead: "Stream | None" = None
    """The stream that has a later state than its own."""


def catch_up(generator: object) -> None:
    """Give a generator the state that replays have left. Waits for them."""
    if isinstance(generator, Watched) and (stream := generator._ahead) is not None:
        # A worker must not queue behind a thread that is waiting for it.
        with interruptible(stream.turn) if current.slot is None else contextlib.nullcontext():
            stream.store()


def bits_of(generator: Any) -> Any:
    """Its bit generator, whose state may be behind."""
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
        """Held from loading to storing, or two threads would start from one state, and get the same numbers."""
        super().__init__(dispatcher, self._from_host())
        self.lineage.is_variable = False
        self._stored = self.value
        """The last value that the host's generator has had."""

    def _holder(self) -> np.random.RandomState:
        return self._legacy or np.random.RandomState(self.bits)

    def _from_host(self) -> Value:
        state = packed_state(self._holder(), self._length)
        return host_value(self._dispatcher, [state] * self._dispatcher.count, replicated=True, copied=False)

    def admit(self, generator: Any) -> None:
        """Serve a generator that draws from these bits."""
        if isinstance(generator, np.random.RandomState) and generator is not self._legacy:
            if self._legacy is not None:
                raise TracingError(
                    "Recordings cannot draw from two RandomStates that share a bit generator. Use one of them, or "
                    "give each a bit generator of its own."
                )
            catch_up(self._generator)
            self._legacy = generator

    def _load(self) -> bool:
        """Get ready for a replay. Returns whether the host's generator can be left behind."""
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
        if not isinstance(generator, Watched) or getrefcount(self.bits) > _PRIVATE:
            return False
        if not self._dispatcher.backend.runs_inline:
            return False
        generator._ahead = self
        return True

    def store(self) -> None:
        """Wait for the replays so far, and give the host's generator the state after the last that succeeded."""
        dispatcher, slot = self._dispatcher, current.slot
        last = dispatcher.locked(self.review)
        if (step := last.cell.step) is not None:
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
    with tracing.within(None):
        with _making:
            stream = _streams.get(key) or _streams.setdefault(key, Stream(dispatcher, generator))
        stream.admit(generator)
    return stream


def with_streams(streams: Sequence[Stream], send: Callable[[], T]) -> T:
    """Call `send`, which dispatches a replay that advances some streams."""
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
