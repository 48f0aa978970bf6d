"""The eager path of writes, which go in place unless they can join the lazy graph. The caller holds the dispatch lock.

Each gives `True` if it wrote. One that raises leaves the full path the values that it found.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._ir.types import Args, Array, Function, Kwargs
from ..._ops.callables import Cast
from ..._ops.elementwise import overlay
from ..._ops.indexing import is_basic
from ..._runtime.waiting import atomically
from ..._thresholds import thresholds
from ..handle import DeviceCore, Handle
from . import lazy
from .copy_on_write import deferred, record_elementwise, write_to_copy
from .costs import moving
from .eager import Parts, on_device, unwrapped
from .eager_views import entries_of, selection_work
from .unwrapping import claim, numbers_in, operand, spread

_ndarray = np.ndarray


def _all_or_none(arrays: Sequence[Array], keys: Sequence[Any], writes: Sequence[Callable[[], object]]) -> None:
    """Make writes that change only ``array[key]``, or put back what was there."""
    saved = [array[key].copy() for array, key in zip(arrays, keys)]
    try:
        atomically(*writes)
    except BaseException:
        atomically(*map(partial, [operator.setitem] * len(saved), arrays, keys, saved))
        raise


def _assigned_at_once(device: DeviceCore, tensor: Handle, key: object, value: object) -> bool:
    """Compute a lazy value straight into its target."""
    dispatcher = device._dispatcher
    if not (isinstance(value, Handle) and value._ref.lazy_node and value._device is device and is_basic(key)):
        return False
    ref, lazy_node = tensor._ref, value._ref.lazy_node
    if ref.top().lazy_node is None and type(found := claim(dispatcher, ref, flushes=False)) is _ndarray:
        return lazy.written(device, Cast(found.dtype), [lazy_node], found[key])  # type: ignore[call-overload]
    # Most often, lazy ops read the target.
    if (spec := tensor._known_spec()) is None:
        return False
    is_whole = (key is Ellipsis or key == slice(None)) and lazy_node.spec.dtype == spec.dtype
    if is_whole and deferred(device, Cast(spec.dtype), tensor, (value,)):
        return True
    return value._ref.lazy_node is lazy_node and write_to_copy(
        device, Cast(spec.dtype), ref, key, lazy_node, is_update=False
    )


def _updated_at_once(device: DeviceCore, ufunc: np.ufunc, tensor: Handle, other: object) -> bool:
    """Update a tensor in the pass that computes it or the other operand."""
    is_lazy = isinstance(other, Handle) and other._device is device and other._ref.lazy_node is not None
    if (is_lazy or tensor._ref.lazy_node is not None) and deferred(device, ufunc, tensor, (tensor, other)):
        return True
    lazy_node = other._ref.lazy_node if is_lazy else None  # type: ignore[attr-defined]
    return lazy_node is not None and write_to_copy(device, ufunc, tensor._ref, ..., lazy_node, is_update=True)


def overlaid(device: DeviceCore, tensor: Handle, mask: Handle, value: object) -> bool:
    """``tensor[...] = np.where(mask, value, tensor)`` by the lazy graph."""
    things, graph = (mask, value, tensor), device._dispatcher.graph
    if deferred(device, overlay, tensor, things):
        return True
    if (result := record_elementwise(device, overlay, things)) is None:
        return False
    if not (is_done := _assigned_at_once(device, tensor, ..., result)) and result._ref.lazy_node is not None:
        graph.take_back()
    return is_done


def assigned(device: DeviceCore, tensor: Handle, key: Any, value: object) -> bool | None:
    """``tensor[key] = value``."""
    dispatcher = device._dispatcher
    if dispatcher.graph.entries and _assigned_at_once(device, tensor, key, value):
        return True
    if (found := claim(dispatcher, tensor._ref)) is None:
        return None
    if type(value) is list and (numbers := numbers_in(device, value)):
        # Converted first, since NumPy would write the entries that come before a bad one.
        value = np.array(numbers, (found[0] if type(found) is list else found).dtype)
    if (source := value if type(value) is float else operand(device, value)) is None:
        return None
    if not (is_view := type(key) is int or is_basic(key)):
        is_view = is_basic(key := entries_of(device, key))
    if type(found) is list:
        return _assign_parts(device, found, key, is_view, source)
    if type(source) is list or not (is_view or Parts not in map(type, key)):
        return None  # The tensor stops being replicated.
    is_long_copy = is_view and type(source) is _ndarray and source.size > thresholds.lazy
    if is_long_copy and lazy.written(device, Cast(found.dtype), [source], found[key]):
        return True
    may_be_long = found.size > thresholds.eager or not is_view
    if may_be_long and (moving(found[key].size) if is_view else selection_work(found, key)) > thresholds.eager:
        return None
    # NumPy checks the index and the shapes first. Only a cast can fail later, and it will fail again.
    found[key] = source
    dispatcher.last_id += 1
    return True


def _assign_parts(device: DeviceCore, arrays: list[Array], key: Any, is_view: bool, source: Any) -> bool | None:
    count = len(arrays)
    if is_view:
        keys, work = [key] * count, moving(sum([array[key].size for array in arrays]))
    else:
        keys = [tuple(on_device(key, index)) for index in range(count)]
        work = sum(map(selection_work, arrays, keys))
    if work > thresholds.eager_sharded:
        return None
    _all_or_none(arrays, keys, [*map(partial, [operator.setitem] * count, arrays, keys, spread(source, count))])
    device._dispatcher.last_id += 1
    return True


def updated(device: DeviceCore, ufunc: np.ufunc, tensor: Handle, other: object) -> bool | None:
    """``ufunc(tensor, other, out=tensor)``."""
    dispatcher = device._dispatcher
    if dispatcher.graph.entries and _updated_at_once(device, ufunc, tensor, other):
        return True
    if (found := claim(dispatcher, tensor._ref)) is None or (source := operand(device, other)) is None:
        return None
    if type(found) is list:
        if sum([array.size for array in found]) > thresholds.eager_sharded:
            return None
        count = len(found)
        _all_or_none(found, [...] * count, [*map(partial, [ufunc] * count, found, spread(source, count), found)])
    elif type(source) is list:
        return None
    elif found.size > thresholds.lazy and lazy.written(device, ufunc, [found, source], found):
        return True
    elif found.size > thresholds.eager:
        return None
    else:
        saved = found.copy()  # A floating-point error is raised after the write.
        try:
            ufunc(found, source, found)
        except BaseException:
            found[...] = saved
            raise
    dispatcher.last_id += 1
    return True


def written(device: DeviceCore, function: Function, tensor: Handle, arguments: tuple[Args, Kwargs]) -> bool | None:
    """Any call that writes `tensor`, which is among its arguments."""
    given, named = arguments
    dispatcher = device._dispatcher
    if (found := claim(dispatcher, tensor._ref)) is None:
        return None
    arrays: list[Array] = []
    args, values = unwrapped(device, given, arrays), unwrapped(device, named.values(), arrays)
    if type(found) is not list and Parts in map(type, arrays):
        return None
    targets, writes = found if type(found) is list else [found], []
    limit = thresholds.eager_sharded if type(found) is list else thresholds.eager
    for index in range(len(targets)):
        if max([array.size for array in on_device(arrays, index)]) * len(targets) > limit:
            return None
        writes.append(partial(function, *on_device(args, index), **dict(zip(named, on_device(values, index)))))
    _all_or_none(targets, [...] * len(targets), writes)
    dispatcher.last_id += 1
    return True
