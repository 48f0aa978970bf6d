"""Draws from one of NumPy's generators as pure ops: from a state and parameters, to the next state and numbers.

A state is an array of bytes, so that it travels as any tensor does. Each thread draws with generators of its own.
"""

import pickle
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._program.template import fill
from .._program.types import Args, Array, Component, Kwargs
from .._runtime.slot import Routine, Slot

_SLACK = 256
"""A pickle is longer when the integers in it are larger, and a state must keep its shape."""


def packed_state(source: np.random.RandomState, length: int | None = None) -> Array:
    """The state of its bit generator, with the normal deviate that it may have in reserve."""
    data = pickle.dumps(np.random.RandomState.get_state(source, legacy=False), pickle.HIGHEST_PROTOCOL)
    return np.frombuffer(data.ljust(length or len(data) + _SLACK), np.uint8)


def restore_state(target: np.random.RandomState, packed: Array) -> None:
    state = pickle.loads(packed.tobytes())
    if state["bit_generator"] == "MT19937":  # NumPy reads the key item by item, which is quicker from a list.
        state["state"]["key"] = state["state"]["key"].tolist()
    np.random.RandomState.set_state(target, state)


class _Scratch:
    """Both kinds of generator, on one bit generator."""

    def __init__(self, kind: type[np.random.BitGenerator]) -> None:
        bits = kind()
        self.legacy, self.modern = np.random.RandomState(bits), np.random.Generator(bits)
        self.state = b""
        """Where its last draw left it, which is often where the next starts."""


class _Scratches(threading.local):
    def __init__(self) -> None:
        self.by_kind: dict[type, _Scratch] = {}


_scratches = _Scratches()


def call_method(generator: object, method: str, args: Args, kwargs: Kwargs) -> Any:
    """The numbers that a method draws. What it would write in place is copied first, and is the result."""
    if method == "shuffle":
        copy = np.array(args[0])
        getattr(generator, method)(copy, *args[1:], **kwargs)
        return copy
    if kwargs.get("out") is not None:
        kwargs = kwargs | {"out": np.array(kwargs["out"])}
    return getattr(generator, method)(*args, **kwargs)


def as_component(numbers: Any) -> Component:
    """What a method drew, with a Python number as NumPy's scalar."""
    return numbers if isinstance(numbers, np.ndarray | np.generic) else np.asarray(numbers)[()]


@dataclass(frozen=True, eq=False)
class StreamDraw(Routine):
    """Its first input and its first result are states."""

    kind: type[np.random.BitGenerator]
    is_legacy: bool
    method: str
    args: Args
    kwargs: Kwargs
    is_tried: bool
    """Its parameters are constants, which NumPy has accepted."""

    @property
    def can_fail(self) -> bool:
        return not self.is_tried

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        on_host = list(map(slot.to_host, arrays))
        args, kwargs = fill((self.args, self.kwargs), on_host, 0) if arrays[1:] else (self.args, self.kwargs)
        scratches, before = _scratches.by_kind, on_host[0]
        scratch = scratches.pop(self.kind, None) or _Scratch(self.kind)  # A draw that raises does not put it back.
        if scratch.state != before.tobytes():
            restore_state(scratch.legacy, before)
        numbers = call_method(scratch.legacy if self.is_legacy else scratch.modern, self.method, args, kwargs)
        after = packed_state(scratch.legacy, len(before))
        scratch.state, scratches[self.kind] = after.tobytes(), scratch
        return slot.adopt(after), slot.adopt(as_component(numbers))
