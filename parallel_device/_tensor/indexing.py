"""Indexing of tensors: ``x[key]`` and ``x[key] = value``."""

import copy
import math
import operator
from collections.abc import Hashable
from typing import Any, cast

import numpy as np

from .._dispatch import trace_hook
from .._dispatch.tape_hook import open_recorders
from .._ir.metadata import ArrayMeta, TensorSpec, meta_of, spec_of
from .._ir.program import View, view_of
from .._ir.template import leaves_of, substitute
from .._ir.types import Args
from .._native.core import try_getitem, try_setitem
from .._ops.indexing import check_assignable, indexed_meta, is_basic, view_by
from .._thresholds import thresholds
from . import masked_writes
from .apply import apply
from .eager import catch_up
from .handle import Handle, Tensor
from .operands import as_array, host_array, is_array_like, target
from .views import derive, slice_by_tensors
from .writes import assign, converted, write


def _basic_view(entries: Args) -> View | None:
    """The view op for a basic index, or `None` if the entries are not all ints, slices, `None` or ``...``."""
    return view_by(entries) if is_basic(entries) else None


def _convert_entry(entry: Any) -> object:
    """One entry of an index, converted to an int, a slice, `None`, ``...``, an array or a tensor."""
    if entry is None or entry is Ellipsis or isinstance(entry, Handle):
        return entry
    if isinstance(entry, slice):
        return substitute(entry, lambda end: end if end is None or isinstance(end, Handle) else operator.index(end))
    if isinstance(entry, list | tuple | range):
        array = as_array(entry)
        return array if isinstance(array, Handle) or array.size else array.astype(np.intp)
    if isinstance(entry, bool | np.bool) or is_array_like(entry):
        return host_array(entry)
    try:
        return operator.index(entry)
    except TypeError:
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean arrays "
            f"are valid indices: got {type(entry).__name__}"
        ) from None


def is_fields(key: object) -> bool:
    return isinstance(key, str) or (type(key) is list and bool(key) and all(isinstance(name, str) for name in key))


def parse_key(key: object, as_view: bool = False) -> tuple[Args, View | None]:
    """The entries of an index, and its view if it is basic. With `as_view`, even one element is a view."""
    entries = tuple(key) if isinstance(key, tuple) else (key,)
    if (view := _basic_view(entries)) is None:
        view = _basic_view(entries := tuple(map(_convert_entry, entries)))
    return entries, _basic_view((*entries, ...)) if view and as_view and Ellipsis not in entries else view


def _selected(tensor: Handle, entries: Args) -> TensorSpec | None:
    """The spec of ``tensor[entries]``, or `None` if knowing it would need a wait. Raises NumPy's IndexError."""
    specs = {id(leaf): leaf._known_spec() for leaf in (tensor, *leaves_of(entries)) if isinstance(leaf, Handle)}
    if None in specs.values():
        return None
    found: dict[Hashable, ArrayMeta | None] = {}
    metas = []
    for index in range(tensor._device._dispatcher.count):
        here = {place: spec.metas[index] for place, spec in specs.items() if spec is not None}
        case = tuple(here.values())
        if case not in found:
            key = substitute(entries, lambda leaf: here.get(id(leaf), leaf))  # noqa: B023
            found[case] = indexed_meta(here[id(tensor)], key)
        metas.append(found[case])
    return None if None in metas else spec_of([meta for meta in metas if meta is not None])


def _may_be_integer(entry: object) -> bool:
    if not isinstance(entry, Handle):
        return not isinstance(entry, np.ndarray)
    spec = entry._known_spec()
    return spec is None or (spec.scalar and spec.dtype.kind in "iu")


def getitem(tensor: Tensor, key: Any) -> Any:
    """``tensor[key]`` by the full path: a view where NumPy's would be one. A basic index does not wait."""
    result = None
    if not is_basic(key):
        if catch_up(tensor._device, (tensor, *(key if type(key) is tuple else (key,)))):
            result = try_getitem(tensor, key)
        return _dispatch_index(tensor, key) if result is None else result
    if _is_element(tensor, key) and _try_to_finish(tensor) and (result := try_getitem(tensor, key)) is not None:
        return result
    result = derive(tensor, view_by(key))
    if result._ref.parent is not None:
        result._ref.key = key
    return result


def _is_element(tensor: Handle, key: object) -> bool:
    """Whether a basic index is known to pick one element."""
    entries = key if type(key) is tuple else (key,)
    if not entries or type(entries[0]) is not int or set(map(type, entries)) != {int}:
        return False
    spec = tensor._ref.get().spec
    return spec is not None and len(spec.shapes[0]) == len(entries)


def _try_to_finish(*operands: object) -> bool:
    """Try to finish the steps that compute or read a small op's operands. Returns whether that succeeded."""
    values = [each._ref.get() for each in operands if isinstance(each, Handle)]
    dispatcher = cast(Handle, operands[0])._device._dispatcher
    if not dispatcher.allows_eager or open_recorders:
        return False
    first = dispatcher.locked(lambda: dispatcher.in_flight[0].id if dispatcher.in_flight else math.inf)
    is_behind = values[0].storage.last_use >= first or any([value.storage.step is not None for value in values])
    return is_behind and dispatcher.catch_up()


def _dispatch_index(tensor: Tensor, key: object) -> Tensor:
    if is_fields(key):
        return derive(tensor, view_of(operator.getitem, (copy.copy(key),), {}))
    entries, view = parse_key(key)
    if view is not None:
        return derive(tensor, view)
    spec = _selected(tensor, entries)
    if all(map(_may_be_integer, entries)):
        if spec is not None:
            spec = spec_of([meta._replace(strides=None if meta.shape else ()) for meta in spec.metas])
        return slice_by_tensors(tensor, entries, spec)
    result: Tensor = apply(tensor._device, operator.getitem, (tensor, entries), spec=spec)
    return result


def check_fits(value: Any, selected: TensorSpec | None) -> None:
    """Raise if `value` is already known not to broadcast to what an index selects."""
    if selected is not None and (known := value._known_spec() if isinstance(value, Handle) else value) is not None:
        shapes = known.shapes if isinstance(known, TensorSpec) else [np.shape(known)] * len(selected.shapes)
        for shape, selection in set(zip(shapes, selected.shapes)):
            check_assignable(shape, selection)


def _check_element(selected: TensorSpec, value: object) -> None:
    """Raise NumPy's error if an array is assigned to one element, which takes only a scalar."""
    if selected.shapes[0] or selected.dtype.kind not in "iufc":
        return
    spec = value._known_spec() if isinstance(value, Handle) else spec_of([meta_of(value)])
    if spec is not None and spec.shapes[0]:
        np.empty((), selected.dtype)[()] = np.broadcast_to(0, spec.shapes[0])


def _is_small(tensor: Handle) -> bool:
    value = tensor._ref.get()
    return value.spec is not None and value.size <= (thresholds.eager if value.replicated else thresholds.eager_sharded)


def setitem(tensor: Handle, key: object, value: object) -> None:
    ref, device = tensor._ref, tensor._device
    # ``x[key] += y`` ends by assigning the view that it has just written to itself.
    is_own_view = isinstance(value, Handle) and value._ref.parent is ref and not value._ref.is_opaque
    if is_own_view and value._ref.key is key and ref.writable and device._dispatcher.closed is None:  # type: ignore[attr-defined]
        return None
    if type(key) is device._tensor_type and masked_writes.try_assign(tensor, key, value, takes_arrays=False):
        return None
    if is_written_whole(tensor, key):
        return write_scalar(tensor, key, value)
    marked = target(tensor)
    if is_fields(key):
        return assign(getitem(tensor, key), value)
    entries, view = parse_key(key, as_view=True)
    if view is not None:
        selected = derive(tensor, view)
        if is_own_view and value._ref.view is view_by(entries) and device._dispatcher.closed is None:  # type: ignore[attr-defined]
            return None
        if _is_small(selected) and _try_to_finish(tensor, value) and try_setitem(tensor, key, value):
            return None
        if Ellipsis not in entries and isinstance(value, Handle | np.ndarray):
            _check_element(selected._spec(), value)
        return assign(selected, value)
    spec = _selected(tensor, entries)
    is_small = spec is not None and spec.total <= thresholds.eager
    if is_small and _try_to_finish(tensor, value, *entries) and try_setitem(tensor, key, value):
        return None
    # Under index arrays, NumPy casts one of its scalars first, and with no check of the range.
    dtype = tensor._spec().dtype
    value = converted(np.asarray(value).astype(dtype) if isinstance(value, np.number) else value, dtype)
    check_fits(value, spec)
    return write(tensor._device, operator.setitem, (marked, entries, value), {}, touched=spec.total if spec else None)


def check_index(tensor: Handle, key: object) -> tuple[Args, TensorSpec | None]:
    """The entries of an index, and the spec of what it selects. Raises the errors that are known without waiting."""
    entries, view = parse_key(key, as_view=True)
    return entries, _selected(tensor, entries) if view is None else derive(tensor, view)._known_spec()


def is_written_whole(tensor: Any, key: object) -> bool:
    """Whether ``tensor[key] = value`` writes to a numeric scalar as if it were a 0-d array.

    A record is left out, since NumPy's would write through to the array that it came from.
    """
    if (spec := tensor._spec()).scalar and spec.dtype.kind in "biufc":
        return not any(type(entry) in (int, slice, str) for entry in (key if type(key) is tuple else (key,)))
    return False


def write_scalar(tensor: Any, key: object, value: object) -> None:
    """``tensor[key] = value`` for a scalar. It has no views and no base, so replacing its reference is enough."""
    if (trace := trace_hook.current()) is not None:
        trace.refuse_outside(
            tensor._ref, "A scalar from outside cannot be written", "Make an array of it with dev.numpy.array(x)."
        )
    array = tensor[...]
    array[key] = value
    tensor._ref = array[()]._ref
