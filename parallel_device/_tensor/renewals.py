"""Writes of sketched values that give their tensor a new buffer. The caller holds the dispatch lock.

The old buffer stays as it is, so sketched ops may read it at any offset, and can be replayed for their warnings.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from .._compiler.addresses import DATA, word_at
from .._compiler.borders import bordered, box_of
from .._dispatch.marks import Mark
from .._ops.record import op_of
from .._program.spec import form_of
from .._program.types import Array, Function
from .._runtime.waiting import atomically
from . import sketching
from .contents import Contents, contents
from .handle import DeviceCore, Handle
from .reference import Reference

_ndarray = np.ndarray


def _whole(top: Reference) -> Contents:
    """The array or mark of a replicated base, if nothing but the reference needs to hear of a new one."""
    if type(top) is not Reference or top.undecided is not None or top.has_mixed or top.waiting:
        return None
    if top.mark is not None:
        return top.mark
    if (found := top.loose) is None:
        value = top.value
        found = None if value.cell.holds or value.path else contents(top)
    return found if type(found) is _ndarray else None


def sketched_map(device: DeviceCore, function: Function, things: Sequence[object]) -> Handle | None:
    """The result of a map, if it can be added to the sketch."""
    found = [sketching.peek(device, thing) for thing in things]
    if any([each is None or type(each) is list for each in found]):
        return None
    result: Handle | None = sketching.sketched(device, function, things, found)
    return result


def deferred(device: DeviceCore, function: Function, tensor: Handle, things: Sequence[object]) -> bool:
    """Make a base the result of a sketched map, so that the ops and writes that follow join the same pass."""
    ref, dispatcher = tensor._ref, device._dispatcher
    if ref.parent is not None or not ref.writable or (old := _whole(ref)) is None or not op_of(function).formula:
        return False
    if ref.mark is None and ref.loose is None and ref.value.lineage is not None:
        return False  # A tape may look for the tensor among its earlier values.
    form = old.forms[-1] if type(old) is Mark else form_of(old)
    # Complex loops may round differently in place.
    if form.dtype.kind == "c" or not form.shape:
        return False
    if (result := sketched_map(device, function, things)) is None:
        return False
    sketch, mark = dispatcher.sketch, result._ref.mark
    if mark is None or mark.forms[-1] != form:
        sketch.take_back()
        return False
    atomically(
        *sketch.redirections(ref),
        partial(setattr, ref, "dispatcher", dispatcher),
        partial(setattr, ref, "mark", mark),
        partial(setattr, ref, "loose", None),
        partial(vars(ref).pop, "value", None),
    )
    return True


def _address(array: Array) -> int:
    return word_at(id(array) + DATA).value


def renewed(device: DeviceCore, function: Function, ref: Reference, key: object, mark: Mark, is_update: bool) -> bool:
    """Compute most of a base at once, and copy the rest. With `is_update`, the old elements are the first operand."""
    top, dispatcher = ref.top(), device._dispatcher
    if not ref.writable or type(old := _whole(top)) is not _ndarray or old.dtype.kind == "c":
        return False
    if type(view := old if ref is top else contents(ref)) is not _ndarray:
        return False
    view = view[key]  # type: ignore[call-overload]
    if type(view) is not _ndarray or view.shape != mark.shape or (is_update and not op_of(function).formula):
        return False
    if (box := box_of(form_of(old), form_of(view), _address(view) - _address(old))) is None:
        return False
    new, target = bordered(old, box, dispatcher.backend.slots[0].allocate)
    if not sketching.written(device, function, [view, mark] if is_update else [mark], target):
        return False
    if top.loose is None:
        top.value.cell.parts = [new] * dispatcher.count
    else:
        top.loose = new
    return True
