"""Crossing between NumPy's own arrays and tensors: which results become tensors, and when none do."""

import functools
import threading
from collections.abc import Collection
from itertools import chain
from sys import getrefcount
from typing import Any

import numpy as np

from ..._program.layout import read_only
from ..._program.types import Array, Function
from ..._runtime.slot import current
from ..._tensor.handle import Handle
from ..._tensor.operands import host_value
from ..default import default_device

_ATOMS = frozenset({int, float, bool, complex, str, type(None), np.ndarray, np.float64, np.int64, np.dtype, type})
_SEQUENCES = frozenset({list, tuple})
_ALONE = 2
"""The reference count of what one container or view holds: its reference, and the argument of `getrefcount`."""


class _Mode(threading.local):
    is_plain = False


_mode = _Mode()


def is_plain() -> bool:
    """Whether this thread is inside a function or a callback, where the module is plain NumPy."""
    return _mode.is_plain or current.slot is not None


def plainly(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the module as plain NumPy."""
    before = _mode.is_plain
    try:
        _mode.is_plain = True
        return function(*args, **kwargs)
    finally:
        _mode.is_plain = before


def as_callback(thing: Any) -> Any:
    """An argument, with the functions in it made to run `plainly`, on whichever thread calls them."""
    if type(thing) in _SEQUENCES and any(map(callable, thing)):
        return type(thing)(map(as_callback, thing))
    return functools.partial(plainly, thing) if callable(thing) and not isinstance(thing, type | np.ufunc) else thing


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


def to_host(thing: Any) -> Any:
    """A tensor's value, as a NumPy scalar or a read-only array. Anything else is left as it is."""
    if not isinstance(thing, Handle):
        return thing
    value = thing._on_host("A call that NumPy runs on the host")
    return np.asarray(value)[()] if thing._spec().scalar else read_only(value)


def tree_to_host(thing: Any) -> Any:
    if type(thing) is dict:
        return {key: tree_to_host(item) for key, item in thing.items()}
    if type(thing) in _SEQUENCES and not set(map(type, thing)) <= _ATOMS:
        return type(thing)(map(tree_to_host, thing))
    return to_host(thing)


def adopted(array: Array) -> Any:
    """A tensor that takes over an array which nobody else can reach."""
    device = default_device()
    dispatcher = device._dispatcher
    return device._wrap(host_value(dispatcher, [array] * dispatcher.count, replicated=True))


def placed(box: list[Any]) -> Any:
    """The result in `box`, with its fresh arrays as tensors. The caller must hold no other reference to it.

    An array that something else can reach, or a view of one, stays NumPy's: a tensor could not share its memory.
    """
    kind = type(box[0])
    if kind is np.ndarray:
        return adopted(box[0]) if getrefcount(box[0]) == _ALONE and _is_private(box[0]) else box[0]
    if (kind is list or issubclass(kind, tuple)) and getrefcount(box[0]) == _ALONE and np.ndarray in map(type, box[0]):
        boxes = [[item] for item in box.pop()]
        return getattr(kind, "_make", kind)(map(placed, boxes))
    return box[0]


def _is_private(array: Array) -> bool:
    """Whether it is ordinary memory, which can be reached only through this array."""
    flags = array.flags
    if array.dtype.hasobject or not flags.writeable:
        return False
    if flags.owndata:
        return True
    return (
        flags.forc and type(array.base) is np.ndarray and getrefcount(array.base) == _ALONE and array.base.flags.owndata
    )
