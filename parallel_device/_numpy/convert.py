"""Conversion between NumPy's arrays and tensors: which results of the one import become tensors."""

import functools
from collections.abc import Collection
from itertools import chain
from typing import Any

import numpy as np

from .._api.default import default_device
from .._dispatch import trace_hook
from .._ir.types import Function
from .._native.core import adopt, hooks
from .._runtime.ownership import holders, is_exclusive
from .._runtime.slot import current
from .._tensor.array import from_plain
from .._tensor.handle import Handle
from .._tensor.operands import host_value
from .._tensor.protocols.deferral import to_host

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


def placed(box: list[Any]) -> Any:
    """The result in `box`, with its fresh arrays as tensors. The caller must hold no other reference to it.

    An array that something else can reach, or a view of one, stays NumPy's: a tensor could not share its memory.
    """
    kind = type(box[0])
    if kind is np.ndarray:
        is_private = is_exclusive(box, 0) and (box[0].flags.owndata or box[0].flags.forc)
        if is_private and not box[0].dtype.hasobject:
            device = default_device()
            dispatcher = device._dispatcher
            if dispatcher.backend.runs_inline and not trace_hook.open_traces:
                return adopt(device, box[0])
            return from_plain(device._wrap(host_value(dispatcher, box * dispatcher.count, replicated=True)))
    elif (kind is list or issubclass(kind, tuple)) and holders(box) == 1 and np.ndarray in map(type, box[0]):
        boxes = [[item] for item in box.pop()]
        return getattr(kind, "_make", kind)(map(placed, boxes))
    return box[0]


hooks.place = placed
