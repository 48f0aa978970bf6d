"""Adding ops on whole arrays of middling size to the sketch. The caller holds the dispatch lock.

Each gives `None` if the op is not for the sketch, which it may have settled.
"""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._dispatch import mapped_files
from .._dispatch.marks import Mark
from .._dispatch.sites import LIBRARIES
from .._ops.maps import power_call
from .._program.types import Array, Function, Kwargs
from .contents import Contents, operand, wrap
from .handle import DeviceCore, Handle

SKETCHED = 2**14
"""Above this many elements, fusing gains more than sketching costs."""
LARGEST = 2**20 + 2**17
"""Above this many, the cost of a step hardly shows, and steps fuse more kinds of op."""

_ndarray = np.ndarray
_PLAIN: Kwargs = {}


def peek(device: DeviceCore, thing: Any) -> Contents:
    """`operand`, but for the result of a sketched op its mark."""
    if type(thing) is device._tensor_type and thing._device is device and (mark := thing._ref.mark) is not None:
        return mark
    return operand(device, thing)


def sketched(
    device: DeviceCore, function: Function, things: Sequence[Any], found: list[Contents], options: Kwargs = _PLAIN
) -> Any:
    """The tensor that a map or reduction will give. `found` has what `peek` gave for each of `things`."""
    if mapped_files.is_behind_any(found):
        return None
    dispatcher = device._dispatcher
    sketch, frame = dispatcher.sketch, sys._getframe(4)
    while frame.f_code.co_filename.startswith(LIBRARIES) and frame.f_back is not None:
        frame = frame.f_back
    place = frame.f_code, frame.f_lasti
    if not sketch.goes_on(place):
        if not (dispatcher.can_sketch and sketch.begin()) or dispatcher.in_flight:
            return None
        if Mark in map(type, found):
            found = [operand(device, thing) for thing in things]
        dispatcher.watch()
    for position, thing in enumerate(things):
        if type(thing) is _ndarray:
            if thing.size > LARGEST:
                return None
            found[position] = thing.copy("K")
    if function is operator.pow:
        function, found = power_call(_dtype(found[0]), *found)
    mark = sketch.mark_of(function, found, options)
    if mark is None or not (options or mark.spec.size > SKETCHED) or mark.spec.size > LARGEST:
        return sketch.drop_operands()
    if not sketch.has_room(mark):
        return sketch.make_room()
    tensor = wrap(device, None)
    tensor._ref.mark = mark
    sketch.entries.append((mark, tensor._ref, place))
    return tensor


def _dtype(found: Contents) -> Any:
    return found.spec.dtype if type(found) is Mark else getattr(found, "dtype", None)


def reduced(device: DeviceCore, function: Function, tensor: Handle, options: Kwargs) -> Any:
    """A reduction of a sketched result."""
    axis, keepdims = options.get("axis"), options.get("keepdims", False)
    is_plain = axis is None or type(axis) is int or (type(axis) is tuple and set(map(type, axis)) == {int})
    if (mark := tensor._ref.mark) is None or not is_plain or type(keepdims) is not bool:
        return None
    if mark.spec.size <= SKETCHED or options.keys() - {"axis", "keepdims"}:
        return None
    return sketched(device, function, (tensor,), [mark], {"axis": axis, **({"keepdims": True} if keepdims else {})})


def written(device: DeviceCore, function: Function, operands: Sequence[Contents], target: Array) -> bool:
    """``function(*operands, out=target)`` by the team, for a target that `claim` gave."""
    dispatcher = device._dispatcher
    if not (dispatcher.can_sketch and SKETCHED < target.size <= LARGEST) or dispatcher.in_flight:
        return False
    sketch, source = dispatcher.sketch, operands[-1]
    if type(source) is Mark:
        is_apt = source.shape == target.shape and sketch.is_current()
    else:
        is_apart = type(source) is not _ndarray or (
            source.shape == target.shape and not np.may_share_memory(source, target)
        )
        is_apt = is_apart and sketch.begin()
    if not (is_apt and sketch.write(function, operands, target)):
        return False
    dispatcher.last_id += 1
    return True
