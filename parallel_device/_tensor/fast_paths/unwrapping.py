"""The arrays behind finished tensors on CPUs, for the eager path. The caller holds the dispatch lock.

A tensor's *contents* are one NumPy array or scalar if it is replicated, and else a list with one per device.
"""

from typing import Any

import numpy as np

from ..._dispatch.dispatcher import Dispatcher
from ..._ir.layout import empty_as
from ..._ir.types import Component
from ..._runtime.ownership import is_exclusive
from ..._thresholds import thresholds
from ..handle import DeviceCore, Handle
from ..reference import NO_KEY, Reference

Unwrapped = Any

SCALARS = frozenset(np.dtype(code).type for code in np.typecodes["AllFloat"] + "?bhilqBHILQ")
NUMBERS = SCALARS | {int, float, bool, complex}

_new, _ndarray = object.__new__, np.ndarray


def unwrap(ref: Reference) -> Unwrapped:
    """What a reference holds, or `None` if that is unfinished, failed or not simple to follow."""
    if (found := ref.ndarray) is not None:
        return found
    if (parent := ref.parent) is None:
        if ref.lazy_node is not None:
            ref.dispatcher.locked(ref.dispatcher.flush_graph)
            if (found := ref.ndarray) is not None:
                return found
        value = ref.value if type(ref) is Reference else ref.get()  # A variable has a history to consult.
        storage = value.storage
        if storage.step is not None or storage.failure is not None or (storage.deferred and storage.is_deferred()):
            return None
        parts = value.parts() if value.path else storage.parts
        return parts[0] if value.replicated else parts
    if ((found := parent.ndarray) is None and (found := unwrap(parent)) is None) or ref.is_opaque:
        return None
    if (key := ref.key) is not NO_KEY:
        return [part[key] for part in found] if type(found) is list else found[key]
    if (view := ref.view) is None:
        function, args = ref.view_call
        return [function(part, *args) for part in found] if type(found) is list else function(found, *args)
    if type(found) is list:
        return [view(part, index) for index, part in enumerate(found)]
    return None if view.varies else view(found, 0)


def operand(device: DeviceCore, thing: Any) -> Unwrapped:
    """The contents of a tensor, a number, or a host array that may be read in place. `None` for anything else."""
    if (kind := type(thing)) in NUMBERS:
        return thing
    if kind is device._tensor_type or isinstance(thing, Handle):
        if thing._device is not device:
            return None
        return unwrap(thing._ref) if (found := thing._ref.ndarray) is None else found
    return thing if kind is np.ndarray and thing.dtype.kind in "biufc" else None


def numbers_in(device: DeviceCore, items: list[Any]) -> list[Any] | None:
    """A short list of numbers and replicated scalar tensors, as numbers. `None` for any other list."""
    if not 0 < len(items) <= thresholds.eager_sharded:
        return None
    if set(map(type, items)) <= NUMBERS:
        return items
    found = [operand(device, item) for item in items]
    return found if set(map(type, found)) <= NUMBERS else None


def spread(found: Unwrapped, count: int) -> list[Component]:
    """One entry per device."""
    return found if type(found) is list else [found] * count


def wrap(device: DeviceCore, result: Unwrapped) -> Any:
    """A new tensor with these contents, which counts as an op."""
    tensor, ref = _new(device._tensor_type), _new(Reference)
    tensor._device, tensor._ref = device, ref
    ref.ndarray, ref.key, ref.depth = result, NO_KEY, 0
    ref.parent = ref.lazy_node = None
    ref.dispatcher = dispatcher = device._dispatcher
    dispatcher.last_id += 1
    return tensor


def wrap_parts(device: DeviceCore, parts: list[Component]) -> Any:
    """`wrap` for one result per device. `None` if their dtypes differ, which the full path reports."""
    dtype = parts[0].dtype
    for part in parts:
        if part.dtype != dtype:
            return None
    return wrap(device, parts)


def wrap_view(tensor: Handle, key: object) -> Any:
    """A new tensor that is a view of `tensor`. It keeps no array, which would stand in the way of writes."""
    device, parent = tensor._device, tensor._ref
    result, ref = _new(device._tensor_type), _new(Reference)
    result._device, result._ref = device, ref
    ref.parent, ref.key = parent, key
    ref.ndarray = ref.lazy_node = None
    ref.depth = parent.depth + 1
    if not parent.writable:
        ref.writable = False
    return result


def _own(dispatcher: Dispatcher, box: list[Component], position: int, holders: int) -> Component:
    """``box[position]`` if it is private, or else a copy if it is small, or else `None`.

    It is private if it has no holders but those that are known, and is the only way to writable memory.
    """
    if type(box[position]) is not _ndarray:
        return None
    if is_exclusive(box, position, dispatcher.backend.is_pooled, holders):
        return box[position]
    array = box[position]
    if array.size > thresholds.eager or dispatcher.graph.entries:  # Once settled, the lazy graph holds no arrays.
        return None
    copy = empty_as(array, np.empty)
    copy[...] = array
    return copy


def _own_each(dispatcher: Dispatcher, parts: list[Component]) -> list[Component] | None:
    owned = []
    for position in range(len(parts)):
        if (array := _own(dispatcher, parts, position, 1)) is None:
            return None
        owned.append(array)
    return owned


def claim(dispatcher: Dispatcher, ref: Reference, flushes: bool = True) -> Unwrapped:
    """A reference's contents, to be written in place with no new value. `None` if the write needs a step.

    Call it before fetching the other operands, whose arrays would look like outside references.
    """
    if flushes and dispatcher.graph.entries:
        dispatcher.flush_graph()
    top = ref
    while (parent := top.parent) is not None:
        top = parent
    if not ref.writable or top.undecided is not None or top.has_mixed or top.waiting:
        return None
    if top.ndarray is None:
        value = top.get()
        storage = value.storage
        if storage.holds or storage.step is not None or storage.failure is not None or value.path:
            return None
        if dispatcher.in_flight and storage.last_use >= dispatcher.in_flight[0].id:
            return None
        if not value.replicated:
            if (owned := _own_each(dispatcher, storage.parts)) is None:
                return None
            storage.parts = owned
        else:
            # Slots may hold equal arrays that are distinct, as after a collective. Only the first is written.
            count = dispatcher.count
            storage.parts = parts = [storage.parts[0]] * count
            if (owned := _own(dispatcher, parts, 0, count)) is None:
                return None
            if owned is not parts[0]:
                storage.parts = [owned] * count
            if ref is top:
                return owned
    else:
        owned = (
            _own_each(dispatcher, top.ndarray) if type(top.ndarray) is list else _own(dispatcher, [top.ndarray], 0, 2)
        )
        if owned is None:
            return None
        top.ndarray = owned
        if ref is top:
            return owned
    return unwrap(ref)
