"""Writes of lazy values that give their tensor a new buffer. The caller holds the dispatch lock.

The old buffer stays as it is, so lazy ops may read it at any offset, and can be replayed for their warnings.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..._compiler.launch.addresses import DATA, word_at
from ..._compiler.passes.borders import bordered, region_of
from ..._dispatch.schedule_cache import ScheduleNode
from ..._ir.metadata import meta_of
from ..._ir.types import Array, Function
from ..._ops.record import op_of
from ..._runtime.waiting import atomically
from ..handle import DeviceCore, Handle
from ..reference import Reference
from . import lazy
from .unwrapping import Unwrapped, unwrap

_ndarray = np.ndarray


def _whole(top: Reference) -> Unwrapped:
    """The array or mark of a replicated base, if nothing but the reference needs to hear of a new one."""
    if type(top) is not Reference or top.undecided is not None or top.has_mixed or top.waiting:
        return None
    if top.lazy_node is not None:
        return top.lazy_node
    if (found := top.ndarray) is None:
        value = top.value
        found = None if value.storage.holds or value.path else unwrap(top)
    return found if type(found) is _ndarray else None


def record_elementwise(device: DeviceCore, function: Function, things: Sequence[object]) -> Handle | None:
    """The result of a map, if it can be added to the lazy graph."""
    found = [lazy.peek(device, thing) for thing in things]
    if any([each is None or type(each) is list for each in found]):
        return None
    result: Handle | None = lazy.record(device, function, things, found)
    return result


def deferred(device: DeviceCore, function: Function, tensor: Handle, things: Sequence[object]) -> bool:
    """Make a base the result of a lazy map, so that the ops and writes that follow join the same pass."""
    ref, dispatcher = tensor._ref, device._dispatcher
    if ref.parent is not None or not ref.writable or (old := _whole(ref)) is None or not op_of(function).formula:
        return False
    if ref.lazy_node is None and ref.ndarray is None and ref.value.lineage is not None:
        return False  # A tape may look for the tensor among its earlier values.
    meta = old.metas[-1] if type(old) is ScheduleNode else meta_of(old)
    # Complex loops may round differently in place.
    if meta.dtype.kind == "c" or not meta.shape:
        return False
    if (result := record_elementwise(device, function, things)) is None:
        return False
    graph, lazy_node = dispatcher.graph, result._ref.lazy_node
    if lazy_node is None or lazy_node.metas[-1] != meta:
        graph.take_back()
        return False
    atomically(
        *graph.redirections(ref),
        partial(setattr, ref, "dispatcher", dispatcher),
        partial(setattr, ref, "lazy_node", lazy_node),
        partial(setattr, ref, "ndarray", None),
        partial(vars(ref).pop, "value", None),
    )
    return True


def _address(array: Array) -> int:
    return word_at(id(array) + DATA).value


def write_to_copy(
    device: DeviceCore, function: Function, ref: Reference, key: object, lazy_node: ScheduleNode, is_update: bool
) -> bool:
    """Compute most of a base at once, and copy the rest. With `is_update`, the old elements are the first operand."""
    top, dispatcher = ref.top(), device._dispatcher
    if not ref.writable or type(old := _whole(top)) is not _ndarray or old.dtype.kind == "c":
        return False
    if type(view := old if ref is top else unwrap(ref)) is not _ndarray:
        return False
    view = view[key]  # type: ignore[call-overload]
    if type(view) is not _ndarray or view.shape != lazy_node.shape or (is_update and not op_of(function).formula):
        return False
    if (region := region_of(meta_of(old), meta_of(view), _address(view) - _address(old))) is None:
        return False
    new, target = bordered(old, region, dispatcher.backend.slots[0].allocate)
    if not lazy.written(device, function, [view, lazy_node] if is_update else [lazy_node], target):
        return False
    if top.ndarray is None:
        top.value.storage.parts = [new] * dispatcher.count
    else:
        top.ndarray = new
    return True
