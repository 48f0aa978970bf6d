"""Conversion between NumPy's arrays and tensors: which results of the one import become tensors."""

import functools
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from .._api.default import default_device
from .._dispatch import trace_hook
from .._ir.layout import overlaps_itself
from .._ir.types import Array, Function
from .._native.core import adopt, hooks
from .._runtime.imports import import_on_use
from .._runtime.ownership import holders, is_exclusive
from .._runtime.slot import current
from .._tensor.handle import DeviceCore, Handle
from .._tensor.operands import host_value
from .._tensor.plain_tensors import from_plain
from .._tensor.protocols.deferral import to_host

if TYPE_CHECKING:
    from .._sharding import creation
else:
    import_on_use(globals(), ".._sharding", "creation")

DISPATCHER = type(np.sum)
"""The type of the NumPy functions that dispatch through ``__array_function__``."""
_ATOMS = frozenset({int, float, bool, complex, str, type(None), np.ndarray, np.float64, np.int64, np.dtype, type})
_SEQUENCES = frozenset({list, tuple})


def is_plain() -> bool:
    """Whether this thread is inside a device function or a callback, where the one import is plain NumPy."""
    return current.is_numpy or current.slot is not None


def call_as_numpy(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the one import acting as plain NumPy, and return its result."""
    before = current.is_numpy
    try:
        current.is_numpy = True
        return function(*args, **kwargs)
    finally:
        current.is_numpy = before


def as_callback(thing: Any) -> Any:
    """An argument, with its functions wrapped to see plain NumPy on whichever thread calls them."""
    if type(thing) in _SEQUENCES and any(map(callable, thing)):
        return type(thing)(map(as_callback, thing))
    return (
        functools.partial(call_as_numpy, thing) if callable(thing) and not isinstance(thing, type | np.ufunc) else thing
    )


def find_tensor(items: Collection[Any], depth: int = 64) -> Handle | None:
    """A tensor in nested lists and tuples, if there is one. Long lists of numbers are scanned at the speed of C."""
    kinds = set(map(type, items))
    if kinds <= _ATOMS or not depth:
        return None
    for kind in kinds:
        if issubclass(kind, Handle):
            return next(item for item in items if type(item) is kind)
    nested = [item for item in items if type(item) in _SEQUENCES]
    return find_tensor(nested[0] if len(nested) == 1 else list(chain.from_iterable(nested)), depth - 1)


def tree_to_host(thing: Any) -> Any:
    if type(thing) is dict:
        return {key: tree_to_host(item) for key, item in thing.items()}
    if type(thing) in _SEQUENCES and not set(map(type, thing)) <= _ATOMS:
        return type(thing)(map(tree_to_host, thing))
    return to_host(thing)


def placed(
    box: list[Any],
    device: DeviceCore | None = None,
    originals: Mapping[int, Handle] | None = None,
    hosts: Sequence[Array] | None = None,
) -> Any:
    """The result in `box`, with its new arrays as `Array`s. The caller must hold no other reference to it.

    An array that something else can reach, or a view of one, stays NumPy's.

    Args:
        device: By default, the default device.
        originals: The `Array` for the id of each alias that the call was given.
        hosts: The only other arrays that the call could reach, if that is known.
    """
    kind = type(box[0])
    if kind is np.ndarray:
        if originals and id(box[0]) in originals:
            return originals[id(box[0])]
        is_new = is_exclusive(box, 0) and (box[0].flags.owndata or box[0].flags.forc)
        if (is_new or (hosts is not None and _is_apart(box[0], hosts))) and not box[0].dtype.hasobject:
            return _as_array(device or default_device(), box[0])
    elif (kind is list or issubclass(kind, tuple)) and holders(box) == 1 and np.ndarray in map(type, box[0]):
        boxes = [[item] for item in box.pop()]
        return getattr(kind, "_make", kind)([placed(each, device, originals, hosts) for each in boxes])
    return box[0]


def _is_apart(array: Array, hosts: Sequence[Array]) -> bool:
    """Whether an array lies in memory that NumPy has just allocated, as each of the results of ``nonzero`` does."""
    owner = array if array.base is None else array.base
    is_allocated = type(owner) is np.ndarray and owner.flags.owndata and array.flags.writeable
    if not is_allocated or overlaps_itself(array.shape, array.strides, array.itemsize):
        return False
    return not any([owner is host or owner is host.base for host in hosts])


def _as_array(device: DeviceCore, array: Array) -> Any:
    dispatcher = device._dispatcher
    if dispatcher.backend.runs_inline and not trace_hook.open_traces:
        return adopt(device, array)
    if device._splits and (split := creation.from_host(device, array)) is not None:
        return split
    return from_plain(device._wrap(host_value(dispatcher, [array] * dispatcher.count, replicated=True)))


hooks.place = placed
