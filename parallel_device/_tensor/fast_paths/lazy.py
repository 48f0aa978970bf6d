"""Adding ops on whole arrays of middling size to the lazy graph. The caller holds the dispatch lock.

Each gives `None` if the op is not for the lazy graph, which it may have settled.
"""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._dispatch import mapped_files
from ..._dispatch.schedule_cache import ScheduleNode
from ..._ir.types import Array, Function, Kwargs
from ..._ops.elementwise import power_call
from ..._runtime.call_sites import LIBRARIES
from ..._thresholds import thresholds
from ..handle import DeviceCore, Handle
from .unwrapping import Unwrapped, operand, wrap

_ndarray = np.ndarray
_PLAIN: Kwargs = {}


def peek(device: DeviceCore, thing: Any) -> Unwrapped:
    """`operand`, but for the result of a lazy op its mark."""
    if (
        type(thing) is device._tensor_type
        and thing._device is device
        and (lazy_node := thing._ref.lazy_node) is not None
    ):
        return lazy_node
    return operand(device, thing)


def record(
    device: DeviceCore, function: Function, things: Sequence[Any], found: list[Unwrapped], options: Kwargs = _PLAIN
) -> Any:
    """The tensor that a map or reduction will give. `found` has what `peek` gave for each of `things`."""
    if mapped_files.is_behind_any(found):
        return None
    dispatcher = device._dispatcher
    graph, frame = dispatcher.graph, sys._getframe(4)
    while frame.f_code.co_filename.startswith(LIBRARIES) and frame.f_back is not None:
        frame = frame.f_back
    place = frame.f_code, frame.f_lasti
    if not graph.goes_on(place):
        if not (dispatcher.can_be_lazy and graph.begin()) or dispatcher.in_flight:
            return None
        if ScheduleNode in map(type, found):
            found = [operand(device, thing) for thing in things]
        dispatcher.watch()
    for position, thing in enumerate(things):
        if type(thing) is _ndarray:
            if thing.size > thresholds.largest_lazy:
                return None
            found[position] = thing.copy("K")
    if function is operator.pow:
        function, found = power_call(_dtype(found[0]), *found)
    lazy_node = graph.schedule_node_of(function, found, options)
    if (
        lazy_node is None
        or not (options or lazy_node.spec.size > thresholds.lazy)
        or lazy_node.spec.size > thresholds.largest_lazy
    ):
        return graph.drop_operands()
    if not graph.has_room(lazy_node):
        return graph.make_room()
    tensor = wrap(device, None)
    tensor._ref.lazy_node = lazy_node
    graph.entries.append((lazy_node, tensor._ref, place))
    return tensor


def _dtype(found: Unwrapped) -> Any:
    return found.spec.dtype if type(found) is ScheduleNode else getattr(found, "dtype", None)


def reduced(device: DeviceCore, function: Function, tensor: Handle, options: Kwargs) -> Any:
    """A reduction of a lazy result."""
    axis, keepdims = options.get("axis"), options.get("keepdims", False)
    is_plain = axis is None or type(axis) is int or (type(axis) is tuple and set(map(type, axis)) == {int})
    if (lazy_node := tensor._ref.lazy_node) is None or not is_plain or type(keepdims) is not bool:
        return None
    if lazy_node.spec.size <= thresholds.lazy or options.keys() - {"axis", "keepdims"}:
        return None
    return record(device, function, (tensor,), [lazy_node], {"axis": axis, **({"keepdims": True} if keepdims else {})})


def written(device: DeviceCore, function: Function, operands: Sequence[Unwrapped], target: Array) -> bool:
    """``function(*operands, out=target)`` by the thread pool, for a target that `claim` gave."""
    dispatcher = device._dispatcher
    if (
        not (dispatcher.can_be_lazy and thresholds.lazy < target.size <= thresholds.largest_lazy)
        or dispatcher.in_flight
    ):
        return False
    graph, source = dispatcher.graph, operands[-1]
    if type(source) is ScheduleNode:
        is_apt = source.shape == target.shape and graph.is_current()
    else:
        is_apart = type(source) is not _ndarray or (
            source.shape == target.shape and not np.may_share_memory(source, target)
        )
        is_apt = is_apart and graph.begin()
    if not (is_apt and graph.write(function, operands, target)):
        return False
    dispatcher.last_id += 1
    return True
