"""The eager path of indexing and of views. The caller holds the dispatch lock."""

import operator
from typing import Any

import numpy as np

from ..._ir.types import Args, Function
from ..._ops.indexing import is_basic
from ..._ops.record import functions_of
from ..._thresholds import thresholds
from ..handle import DeviceCore, Handle
from ..reference import DEEPEST, NO_KEY
from .costs import moving, selection_size
from .eager import NotEager, Parts, on_device
from .unwrapping import SCALARS, Unwrapped, numbers_in, operand, unwrap, wrap, wrap_parts, wrap_view

_ndarray = np.ndarray
_INTEGERS = frozenset({int, *(kind for kind in SCALARS if issubclass(kind, np.integer))})

_ALWAYS_VIEWS = functions_of("transpose matrix_transpose swapaxes moveaxis squeeze expand_dims real flip fliplr flipud")
_READ_ONLY = frozenset({np.diagonal, np.broadcast_to})
_MAY_COPY = frozenset({np.reshape, np.ravel})
VIEWS = frozenset({*_ALWAYS_VIEWS, *_READ_ONLY, *_MAY_COPY})
_METHODS: dict[Function, Function] = {np.transpose: np.ndarray.transpose, np.reshape: np.ndarray.reshape}
"""With at most one argument, these are the same in a third of the time."""


def sliced(device: DeviceCore, tensor: Handle, key: object) -> Any:
    """``tensor[key]`` for a basic index."""
    ref = tensor._ref
    if (found := ref.ndarray) is None:
        found = unwrap(ref)
    if type(found) is _ndarray:
        result = found[key]  # type: ignore[call-overload]
        if type(result) is _ndarray:
            return wrap_view(tensor, key) if ref.depth < DEEPEST else None
        return wrap(device, result) if type(result) in SCALARS else None
    if type(found) is not list or set(map(type, found)) != {_ndarray}:
        return None
    parts = [part[key] for part in found]
    if (kinds := set(map(type, parts))) == {_ndarray}:
        return wrap_view(tensor, key) if ref.depth < DEEPEST else None
    return wrap(device, parts) if kinds <= SCALARS else None


def _integer(device: DeviceCore, bound: object) -> int | None:
    if bound is None:
        return None
    if type(found := operand(device, bound)) in _INTEGERS:
        return int(found)
    raise NotEager


def entries_of(device: DeviceCore, key: object) -> Args:
    """An index as ints, slices, arrays and `Parts`."""
    entries = []
    for entry in key if type(key) is tuple else (key,):
        if (kind := type(entry)) in _INTEGERS:
            entry = int(entry)
        elif kind is slice:
            entry = slice(_integer(device, entry.start), _integer(device, entry.stop), _integer(device, entry.step))
        elif entry is not None and entry is not Ellipsis:
            if kind is list and (numbers := numbers_in(device, entry)):
                entry = np.array(numbers)
            entry = operand(device, entry)
            if (kind := type(entry)) in _INTEGERS:
                entry = int(entry)
            elif kind is list and all(type(part) is _ndarray and part.ndim for part in entry):
                entry = Parts(entry)
            elif kind is not _ndarray or not entry.ndim:
                raise NotEager
        entries.append(entry)
    return tuple(entries)


def selection_work(array: Unwrapped, entries: Args) -> int:
    first = entries[0]
    if len(entries) == 1 and type(first) is _ndarray and array.size:
        return moving(array.size if first.dtype.kind == "b" else first.size * (array.size // len(array)))
    return moving(selection_size(array.shape, entries))


def indexed(device: DeviceCore, tensor: Handle, key: object) -> Any:
    """``tensor[key]`` for any index."""
    if (found := unwrap(tensor._ref)) is None:
        return None
    # A mask or an index array alone is the commonest case. No selection is larger than this product.
    index = operand(device, key) if type(found) is _ndarray and type(key) is not tuple else None
    if type(index) is _ndarray and index.ndim and index.size * found.size <= thresholds.eager * len(found):
        return wrap(device, found[index])
    entries = entries_of(device, key)
    if is_basic(entries):
        return sliced(device, tensor, entries)
    if type(found) is not list and Parts not in map(type, entries):
        return wrap(device, found[entries]) if selection_work(found, entries) <= thresholds.eager else None
    count = device._dispatcher.count
    arrays = found if type(found) is list else [found] * count
    keys = [tuple(on_device(entries, index)) for index in range(count)]
    if sum(map(selection_work, arrays, keys)) > thresholds.eager_sharded:
        return None
    return wrap_parts(device, list(map(operator.getitem, arrays, keys)))


def viewed(device: DeviceCore, tensor: Handle, function: Function, args: Args) -> Any:
    """``function(tensor, *args)`` for one of `VIEWS`, with arguments that cannot change."""
    if (found := unwrap(tensor._ref)) is None or tensor._ref.depth >= DEEPEST:
        return None
    arrays, results, copies = found if type(found) is list else (found,), [], 0
    for array in arrays:
        may_copy = function in _MAY_COPY and not array.flags.c_contiguous
        if type(array) is not _ndarray or (may_copy and moving(array.size * len(arrays)) > thresholds.eager):
            return None
        if (
            type(result := (_METHODS.get(function, function) if len(args) < 2 else function)(array, *args))
            is not _ndarray
        ):
            return None
        results.append(result)
        copies += may_copy and not np.may_share_memory(result, array)
    if copies:
        return wrap(device, results if type(found) is list else results[0]) if copies == len(arrays) else None
    view = wrap_view(tensor, NO_KEY)
    view._ref.view_call = function, args
    if function in _READ_ONLY:
        view._ref.writable = False
    return view
