"""``function``: recording a function once for each signature, and replaying it."""

import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np
import optree

from .._dispatch import recording, tracing
from .._ops.call import name_of
from .._program.trees import flatten
from .._runtime.slot import current
from .._status import TracingError
from .._tensor.handle import DeviceCore, Handle
from .._tensor.operands import is_array_like
from .calls import Call, described
from .devices import likeliest_device, on_one_device

P = ParamSpec("P")
R = TypeVar("R")

MOST_RECORDINGS = 64
"""For each function. The one that was used longest ago makes room."""
_WARNED_AT = 10


def _placed(device: DeviceCore, leaf: object) -> Handle:
    if isinstance(leaf, Handle):
        leaf._value_on(device)
        return leaf
    tensor: Handle = device.replicate(leaf)
    tensor._ref.writable = False  # A write would not reach the caller's array.
    return tensor


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, Handle) or (is_array_like(leaf) and not callable(leaf))


def _keys(leaves: Sequence[Any], tensors: Sequence[Handle]) -> list[Hashable]:
    """For each leaf, its part of the signature."""
    keys: list[Any] = []
    arrays, refs, tops = iter(tensors), dict[object, int](), dict[object, int]()
    for leaf in leaves:
        if _is_array(leaf):
            ref = (tensor := next(arrays))._ref
            sharing = refs.setdefault(ref, len(refs)), tops.setdefault(ref.top(), len(tops))
            keys.append((type(tensor), described(tensor._device, ref.get()), ref.writable, sharing))
        else:
            keys.append(
                (type(leaf), np.array(leaf).tobytes() if isinstance(leaf, float | complex | np.number) else leaf)
            )
    return keys


class _Shelf:
    """The recordings of one function, or of a method on one instance."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, list[Call]] = {}
        self.traces = 0
        self.device: Callable[[], DeviceCore | None] = lambda: None
        """That of the last recording."""
        self.last: tuple[optree.PyTreeSpec, list[Hashable]] | None = None

    def add(self, key: Hashable, call: Call) -> None:
        self.calls[key] = [call, *self.calls.pop(key, ())][:MOST_RECORDINGS]
        self.traces, self.device = self.traces + 1, call.device
        while sum(map(len, list(self.calls.values()))) > MOST_RECORDINGS:
            self.calls.pop(next(iter(self.calls)), None)

    def find(self, key: Hashable, device: DeviceCore, tensors: Sequence[Handle]) -> Call | None:
        if (calls := self.calls.get(key)) is None:
            return None
        if len(self.calls) > 1:
            self.calls[key] = self.calls.pop(key, calls)
        return next((call for call in calls if call.fits(device, tensors)), None)


class Function(Generic[P, R]):
    """A function that is recorded once for each signature. Later calls replay its ops as one, and do not wait."""

    def __init__(self, fn: Callable[P, R], shelf: _Shelf | None = None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name, self._shelf = fn, name_of(fn), shelf or _Shelf()
        self._shelves: dict[int, _Shelf] = {}
        """For a method: each instance's."""

    @property
    def traces(self) -> int:
        """How many recordings have been made."""
        return self._shelf.traces + sum(shelf.traces for shelf in list(self._shelves.values()))

    @overload
    def __get__(self, instance: None, owner: type) -> "Function[P, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "Function[..., R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if not hasattr(type(instance), "__weakref__"):
            return types.MethodType(self, instance)
        if id(instance) not in self._shelves:
            self._shelves[id(instance)] = _Shelf()
            weakref.finalize(instance, self._shelves.pop, id(instance), None)
        return Function(types.MethodType(self._fn, instance), self._shelves[id(instance)])

    def __reduce__(self) -> tuple[object, ...]:
        return Function, (self._fn,)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if current.slot is not None or tracing.current() is not None:
            return self._fn(*args, **kwargs)
        leaves, structure = flatten((args, kwargs))
        given = [leaf for leaf in leaves if isinstance(leaf, Handle)]
        if recording.open_recorders and recording.interested([tensor._ref.get() for tensor in given]):
            return self._fn(*args, **kwargs)
        last = self._shelf.device()
        device = given[0]._device if given else likeliest_device(last)
        found = on_one_device(device, not given, functools.partial(self._find, leaves, structure))
        if found is None or (recording.open_recorders and recording.interested(found[1].inputs(found[2]))):
            return self._fn(*args, **kwargs)
        device, call, tensors = found
        result: R = call.replay(device, self._name, tensors)
        return result

    def _find(
        self, leaves: list[Any], structure: optree.PyTreeSpec, device: DeviceCore
    ) -> tuple[DeviceCore, Call, list[Handle]] | None:
        """The recording for a call, made if need be. `None` if a tape is open and there can be none."""
        device._dispatcher.check_open()
        tensors = [_placed(device, leaf) for leaf in leaves if _is_array(leaf)]
        key = self._key(device, structure, keys := _keys(leaves, tensors))
        if (call := self._shelf.find(key, device, tensors)) is not None:
            return device, call, tensors
        for tensor in tensors:
            tensor._ref.settle(device._dispatcher)
        key = self._key(device, structure, keys := _keys(leaves, tensors))
        try:
            call = self._record(device, leaves, structure, tensors)
        except TracingError:
            if recording.listening():
                return None
            raise
        self._shelf.add(key, call)
        if self._shelf.traces == _WARNED_AT:
            self._warn(structure, keys)
        self._shelf.last = structure, keys
        return device, call, tensors

    def _key(self, device: DeviceCore, structure: optree.PyTreeSpec, keys: list[Hashable]) -> Hashable:
        for place, key in enumerate(keys):
            try:
                hash(key)
            except TypeError as error:
                raise TypeError(
                    f"Each argument of the traced function {self._name} must be an array, or hashable: "
                    f"{self._argument(structure, place)} is not ({error}). Pass a tuple, or make it a frozen dataclass."
                ) from None
        return weakref.ref(device), structure, *keys, *np.geterr().values()

    def _record(
        self, device: DeviceCore, leaves: list[Any], structure: optree.PyTreeSpec, tensors: list[Handle]
    ) -> Call:
        def run(given: list[Handle]) -> object:
            arrays = iter(given)
            call: Any = structure.unflatten([next(arrays) if _is_array(leaf) else leaf for leaf in leaves])
            return self._fn(*call[0], **call[1])

        call = apart = Call(device, run, tensors, set())
        if joined := apart.clashes(tensors):
            call = Call(device, run, tensors, joined)
            call.release(tensors, apart.reached)
        return call

    def _argument(self, structure: optree.PyTreeSpec, place: int) -> str:
        """The name of the parameter that a leaf belongs to."""
        is_keyword, name = structure.paths()[place][:2]
        if is_keyword:
            return str(name)
        parameters = [each.name for each in inspect.signature(self._fn).parameters.values()]
        return parameters[name] if name < len(parameters) else f"argument {name}"

    def _warn(self, structure: optree.PyTreeSpec, keys: list[Hashable]) -> None:
        assert self._shelf.last is not None
        paths, before = structure.paths(), dict(zip(self._shelf.last[0].paths(), self._shelf.last[1]))
        changed = [self._argument(structure, at) for at, key in enumerate(keys) if before.get(paths[at]) != key]
        what = ", ".join(dict.fromkeys(changed)) or "the arguments' structure, or a tensor that it reaches"
        warnings.warn(
            f"{self._name} has been recorded {_WARNED_AT} times, which is slower than not tracing it. What changes is "
            f"{what}. Pass a number that changes as a 0-d array, and keep the shapes of arrays the same.",
            stacklevel=5,
        )


def function(fn: Callable[P, R]) -> Function[P, R]:
    """Record `fn`'s ops at the first call with each signature, and replay them as one op. A call does not wait.

    The signature is the arguments' structure, each array's shapes, dtype, layout, replication and sharing of memory,
    ``np.errstate``, and the type and value of every other leaf. Tensors that `fn` reaches otherwise are read afresh at
    each replay, and all other Python state stays as it was. Reading a value in `fn` raises `TracingError`.
    """
    if not callable(fn):
        raise TypeError(f"function takes a function to record: got {type(fn).__name__}.")
    return Function(fn)
