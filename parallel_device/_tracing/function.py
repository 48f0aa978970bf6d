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

from .._dispatch import tape_hook, trace_hook
from .._ir.trees import PARTS, flatten
from .._ops.callables import name_of
from .._runtime.slot import current
from .._status import TracingError
from .._tensor.handle import DeviceCore, Handle
from .._tensor.operands import is_array_like
from .._tensor.plain_tensors import like_inputs
from .capture.calls import TracedCall, assumptions_of
from .capture.trace import likeliest_device, on_one_device

P = ParamSpec("P")
R = TypeVar("R")

MOST_RECORDINGS = 64
"""The most recordings that one function keeps. The least recently used are evicted."""
_WARNED_AT = 10


def _place(device: DeviceCore, leaf: object) -> Handle:
    if isinstance(leaf, Handle):
        leaf._value_on(device)
        return leaf
    tensor: Handle = device.replicate(leaf)
    tensor._ref.writable = False  # A write would not reach the caller's array.
    return tensor


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, Handle | np.number | np.bool) or (is_array_like(leaf) and not callable(leaf))


def _signature_keys(leaves: Sequence[Any], tensors: Sequence[Handle]) -> list[Hashable]:
    """Each leaf's part of the signature of a call. `tensors` are the leaves that are arrays, placed."""
    keys: list[Any] = []
    arrays, refs, tops = iter(tensors), dict[object, int](), dict[object, int]()
    for leaf in leaves:
        if _is_array(leaf):
            ref = (tensor := next(arrays))._ref
            sharing = refs.setdefault(ref, len(refs)), tops.setdefault(ref.top(), len(tops))
            keys.append((type(tensor), assumptions_of(tensor._device, ref.get()), ref.writable, sharing))
        else:
            keys.append((type(leaf), np.array(leaf).tobytes() if isinstance(leaf, float | complex) else leaf))
    return keys


class _RecordingCache:
    """The recordings of one function, or of a method on one instance."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, list[TracedCall]] = {}
        self.traces = 0
        self.device: Callable[[], DeviceCore | None] = lambda: None
        """Gives the device of the last recording."""
        self.last: tuple[optree.PyTreeSpec, list[Hashable]] | None = None

    def add(self, key: Hashable, call: TracedCall) -> None:
        self.calls[key] = [call, *self.calls.pop(key, ())][:MOST_RECORDINGS]
        self.traces, self.device = self.traces + 1, call.device
        while sum(map(len, list(self.calls.values()))) > MOST_RECORDINGS:
            self.calls.pop(next(iter(self.calls)), None)

    def find(self, key: Hashable, device: DeviceCore, tensors: Sequence[Handle]) -> TracedCall | None:
        if (calls := self.calls.get(key)) is None:
            return None
        if len(self.calls) > 1:
            self.calls[key] = self.calls.pop(key, calls)
        return next((call for call in calls if call.fits(device, tensors)), None)


class Function(Generic[P, R]):
    """A function that is recorded once for each signature. Later calls replay its ops as one, and do not wait."""

    def __init__(self, fn: Callable[P, R], cache: _RecordingCache | None = None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name, self._cache = fn, name_of(fn), cache or _RecordingCache()
        self._caches: dict[int, _RecordingCache] = {}
        """For a method: the cache of each instance, by its id."""

    @property
    def traces(self) -> int:
        """How many recordings have been made."""
        return self._cache.traces + sum(cache.traces for cache in list(self._caches.values()))

    @overload
    def __get__(self, instance: None, owner: type) -> "Function[P, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "Function[..., R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if not hasattr(type(instance), "__weakref__"):
            return types.MethodType(self, instance)
        if id(instance) not in self._caches:
            self._caches[id(instance)] = _RecordingCache()
            weakref.finalize(instance, self._caches.pop, id(instance), None)
        return Function(types.MethodType(self._fn, instance), self._caches[id(instance)])

    def __reduce__(self) -> tuple[object, ...]:
        return Function, (self._fn,)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if current.slot is not None or trace_hook.current() is not None:
            return self._fn(*args, **kwargs)
        leaves, structure = flatten((args, kwargs), namespace=PARTS)
        given = [leaf for leaf in leaves if isinstance(leaf, Handle)]
        if tape_hook.open_recorders and tape_hook.interested([tensor._ref.get() for tensor in given]):
            return self._fn(*args, **kwargs)
        last = self._cache.device()
        device = given[0]._device if given else likeliest_device(last)
        found = on_one_device(device, not given, functools.partial(self._find, leaves, structure))
        if found is None or (tape_hook.open_recorders and tape_hook.interested(found[1].inputs(found[2]))):
            return self._fn(*args, **kwargs)
        device, call, tensors = found
        result: R = like_inputs(call.replay(device, self._name, tensors), (args, kwargs) if device._splits else given)
        return result

    def _find(
        self, leaves: list[Any], structure: optree.PyTreeSpec, device: DeviceCore
    ) -> tuple[DeviceCore, TracedCall, list[Handle]] | None:
        """The device, recording (made if need be) and tensors for a call. `None` if tracing fails under a tape."""
        device._dispatcher.check_open()
        tensors = [_place(device, leaf) for leaf in leaves if _is_array(leaf)]
        key = self._key(device, structure, keys := _signature_keys(leaves, tensors))
        if (call := self._cache.find(key, device, tensors)) is not None:
            return device, call, tensors
        for tensor in tensors:
            tensor._ref.resolve_views(device._dispatcher)
        key = self._key(device, structure, keys := _signature_keys(leaves, tensors))
        try:
            call = self._record(device, leaves, structure, tensors)
        except TracingError:
            if tape_hook.listening():
                return None
            raise
        self._cache.add(key, call)
        if self._cache.traces == _WARNED_AT:
            self._warn(structure, keys)
        self._cache.last = structure, keys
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
    ) -> TracedCall:
        def run(given: list[Handle]) -> object:
            arrays = iter(given)
            call: Any = structure.unflatten([next(arrays) if _is_array(leaf) else leaf for leaf in leaves])
            return self._fn(*call[0], **call[1])

        call = apart = TracedCall(device, run, tensors, set())
        if joined := apart.aliased_arguments(tensors):
            call = TracedCall(device, run, tensors, joined)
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
        assert self._cache.last is not None
        paths, before = structure.paths(), dict(zip(self._cache.last[0].paths(), self._cache.last[1]))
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
