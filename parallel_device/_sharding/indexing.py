"""Rules for ``x[key]``, ``x[key] = value`` and ``ufunc.at``, and for the functions that select as they do."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._api.collectives import all_gather
from .._ir.template import PerDevice
from .._ir.types import Args, Function, Shape
from .._ops.indexing import check_assignable
from .._runtime.fallback import require
from .._tensor import writes
from .._tensor.apply import apply
from .._tensor.handle import Handle
from .._tensor.indexing import is_fields, parse_key
from .._tensor.operands import concrete
from .._tensor.plain_tensors import from_plain
from . import moves
from .array import is_split, joined, parts_of, whole_of
from .elementwise import assign
from .propagation import as_operand, by_labels, device_of, has_axes, local_parts, splits, summed
from .spans import Split, consecutive, even_spans, filled, in_order, is_large
from .views import reinterpret, view


class _Selection(NamedTuple):
    """An index with arrays in it, as one whose arrays all come first."""

    source: Any
    """A view of the array, with the slices applied and the indexed axes moved to the front."""
    indices: list[Any]
    """One mask, or index arrays."""
    place: int
    """Where NumPy puts the axes of the index arrays in the result."""


def _selection(x: Any, entries: Args) -> _Selection:
    indices = [as_operand(each) for each in entries if not isinstance(each, slice | type(None) | type(...))]
    require(all([each.dtype.kind in "iu" or (each.dtype == bool and each.ndim) for each in indices]))
    widths = [each.ndim if each.dtype == bool else 1 for each in indices]
    spare = x.ndim - sum(widths) - sum([type(each) is slice for each in entries])
    require(spare >= 0 and sum([each is ... for each in entries]) <= 1)
    key: list[Any] = []
    axes: list[int] = []
    places, remaining = [], iter(widths)
    for place, entry in enumerate(entries):
        if entry is None or type(entry) is slice or entry is ...:
            key += [slice(None)] * spare if entry is ... else [concrete(entry)]
        else:
            places.append(place)
            axes += range(len(key), len(key) + (width := next(remaining)))
            key += [slice(None)] * width
    source = x if all([each == slice(None) for each in key]) else x[tuple(key)]
    if axes != list(range(len(axes))):
        source = np.moveaxis(source, axes, range(len(axes)))
    for index, end in zip(indices, itertools.accumulate(widths)):
        if index.dtype == bool and index.shape != (lengths := source.shape[end - index.ndim : end]):
            raise IndexError(f"boolean index of shape {index.shape} did not match the indexed axes, of {lengths}")
    return _Selection(source, indices, axes[0] if places[-1] - places[0] < len(places) else 0)


def _index_arrays(indices: Sequence[Any]) -> tuple[list[Any], Shape]:
    """The indices with masks as positions, and the shape to which they broadcast."""
    arrays = [each for index in indices for each in (np.nonzero(index) if index.dtype == bool else [index])]
    try:
        return arrays, np.broadcast_shapes(*[each.shape for each in arrays])
    except ValueError:
        shapes = " ".join([str(each.shape) for each in arrays])
        raise IndexError(f"shape mismatch: indexing arrays could not be broadcast together: {shapes}") from None


def _positions(source: Any, indices: Sequence[Any], shape: Shape) -> list[Any]:
    """Index arrays as vectors of one length, with no negative entry. One out of range raises `IndexError`."""
    found = []
    for index, length in zip(indices, source.shape):
        zero = from_plain(source.device.replicate(np.intp(0)), False) if isinstance(index, Handle) else np.intp(0)
        index = index.astype(np.intp) if index.ndim else index[None].astype(np.intp)
        index = np.broadcast_to(zero, length)[index] + index % length
        found.append(np.broadcast_to(index, shape or 1).reshape(-1))
    return found


def _owners(source: Any, index: Any) -> Any:
    """The device that holds each of some entries of the split axis."""
    spans, place = source._split.spans, source.device.replicate
    order = in_order(spans)
    stops = place(np.array([spans[device][1] for device in order]))
    return place(np.array(order))[np.searchsorted(stops, index, "right")]


def _counted_locally(source: Any, indices: Sequence[Any]) -> list[Any]:
    """The indices, with that of the split axis counted from the start of each device's part."""
    starts = moves.starts_of(source.device, source._split.spans)
    return [each - starts if axis == source._split.axis else each for axis, each in enumerate(indices)]


class _Delivery:
    """Takes the entries of some index vectors to the devices that hold what they point at, and answers back."""

    def __init__(self, source: Any, positions: Sequence[Any]) -> None:
        """Waits, to learn how many entries each device has for each other."""
        device, count = source.device, len(source.device)
        self.split = Split(0, even_spans(len(positions[0]), count))
        indices = [parts_of(each, self.split, device) for each in positions]
        owners = _owners(source, indices[source._split.axis])
        self._order = np.argsort(owners, stable=True)
        self._counts = device.gather((owners[:, None] == np.arange(count)).sum(0)[None])
        self.indices = tuple(_counted_locally(source, list(map(self.deliver, indices))))

    @staticmethod
    def _routes(counts: Any) -> list[list[moves.Piece]]:
        """For parts sorted by target, of which device `i` has ``counts[i, j]`` entries for device `j`."""
        ends = counts.cumsum(1)
        columns = zip((ends - counts).T.tolist(), ends.T.tolist())
        return [list(zip(itertools.count(), starts, stops)) for starts, stops in columns]

    def deliver(self, parts: Any) -> Any:
        return moves.send(parts[self._order], self._routes(self._counts))

    def answer(self, parts: Any) -> Any:
        return joined(moves.send(parts, self._routes(self._counts.T))[np.argsort(self._order)], self.split)


def _take_few(source: Any, positions: Sequence[Any]) -> Any:
    """Every device takes a row for each index, and all keep the owner's. Unlike a `_Delivery`, this does not wait."""
    device, (axis, spans) = source.device, source._split
    indices = [whole_of(each) if isinstance(each, Handle) else device.replicate(each) for each in positions]
    local = _counted_locally(source, indices)
    local[axis] = np.clip(
        local[axis], 0, moves.each_device(device, [stop - start - 1 for start, stop in filled(spans)])
    )
    rows = all_gather(parts_of(source, Split(axis, filled(spans)))[tuple(local)][None])
    return from_plain(rows[_owners(source, indices[axis]), np.arange(len(positions[0]))])


def _masked_split(source: Any, indices: Sequence[Any]) -> Split | None:
    """The split under which each device can apply a lone mask to its own rows, if there is one."""
    mask, *others = indices
    if others or mask.dtype != bool or not source.size:
        return None
    return next((x._split if x._split.axis == 0 else None for x in (source, mask) if is_split(x)), None)


def _selected_split(parts: Any, split: Split) -> Split:
    """The split of what each device has selected from its rows. Waits."""
    return Split(0, consecutive([shape[0] for shape in parts.shapes], in_order(split.spans)))


def _take(source: Any, indices: Sequence[Any]) -> tuple[Any, int]:
    """``source[*indices]``, and the number of its axes that come from the indices."""
    device = device_of([source, *indices])
    if (split := _masked_split(source, indices)) is not None:
        parts = parts_of(source, split, device)[parts_of(indices[0], split, device)]
        return joined(parts, _selected_split(parts, split)), 1
    indices, shape = _index_arrays(indices)
    rest, count = source.shape[len(indices) :], len(indices)
    if 0 in shape or not any(map(is_split, [source, *indices])):
        source = np.broadcast_to(np.zeros((), source.dtype), source.shape) if is_split(source) else source
        taken = source[tuple([np.asarray(each) if type(source) is np.ndarray else each for each in indices])]
        return taken if isinstance(taken, Handle) else from_plain(device.replicate(taken)), len(shape)
    if not is_split(source) or source._split.axis >= count:
        own, picked = range(-source.ndim, 0), range(len(shape))
        labels = [own, *[picked[len(shape) - each.ndim :] for each in indices]]
        source = source if isinstance(source, Handle) else from_plain(device.replicate(source))
        taken = by_labels(lambda x, *at: x[at], [source, *indices], labels, [*picked, *own[count:]], own[:count])
        return taken, len(shape)
    positions = _positions(source, indices, shape)
    if is_large((len(device), math.prod(shape), *rest), source.itemsize):
        delivery = _Delivery(source, positions)
        taken = delivery.answer(source._stored()[delivery.indices])
    else:
        taken = _take_few(source, positions)
    return taken.reshape(*shape, *rest) if shape else taken[0], len(shape)


@splits(operator.getitem)
def _getitem(function: Function, x: Any, key: Any) -> Any:
    if is_fields(key):
        return reinterpret(function, x, key)
    entries, basic = parse_key(key)
    if basic is None and all([type(each) is not np.ndarray and not isinstance(each, Handle) for each in entries]):
        entries, basic = parse_key(concrete(entries))
    if basic is None:
        source, indices, place = _selection(x, entries)
        taken, count = _take(source, indices)
        return np.moveaxis(taken, range(count), range(place, place + count)) if place and count else taken
    if len(entries) == x.ndim and all([type(each) is int for each in entries]):
        return view(function, x, (*entries, None))._replicated()[0]
    result = view(function, x, entries)
    if is_split(result):
        result._origin = x._tensor, key
    return result


def _update(write: Function, x: Any, entries: Args, value: Any) -> None:
    """``write(x, entries, value)``, which is assignment or a ufunc's ``at``, for an index with arrays in it."""
    source, indices, place = _selection(x, entries)
    require(is_split(source))
    device, mask = source.device, indices[0]
    if write is operator.setitem and len(indices) == 1 and mask.dtype == bool and mask.ndim > source._split.axis:
        if not has_axes(value) or (not place and value.ndim <= source.ndim - mask.ndim):
            check_assignable(value.shape, source.shape[mask.ndim :])
            with source._writing() as parts:
                return write(parts, parts_of(mask, source._split, device), whole_of(value))
    is_masked = _masked_split(source, indices) is not None
    if is_masked:
        mask = parts_of(mask, source._split, device)
        counts = device.gather(np.count_nonzero(mask, keepdims=True).reshape(1)).tolist()
    indices, shape = ([mask], (sum(counts),)) if is_masked else _index_arrays(indices)
    count = len(mask.shapes[0]) if is_masked else len(indices)
    rest = source.shape[count:]
    selected = (*rest[:place], *shape, *rest[place:])
    check_assignable(value.shape, selected)
    if 0 in selected:
        return None
    value = np.broadcast_to(value.reshape(value.shape[-len(selected) :] if selected else ()), selected)
    value = np.moveaxis(value, range(place, place + len(shape)), range(len(shape))).reshape(math.prod(shape), *rest)
    if is_masked:
        key, value = mask, parts_of(value, Split(0, consecutive(counts, in_order(source._split.spans))), device)
    else:
        key, value = _scattered(source, _positions(source, indices, shape), value)
    with source._writing() as parts:
        return write(parts, key, value)  # type: ignore[no-any-return]


def _scattered(source: Any, positions: Sequence[Any], value: Any) -> tuple[Args, Any]:
    """The indices and the values that each device writes into its part, in their first order."""
    device, axis = source.device, source._split.axis
    if axis < len(positions) and is_large(value.shape, value.itemsize):
        delivery = _Delivery(source, positions)
        return delivery.indices, delivery.deliver(parts_of(value, delivery.split, device))
    indices = [whole_of(each) if isinstance(each, Handle) else device.replicate(each) for each in positions]
    if axis >= len(positions):
        return tuple(indices), local_parts(device, value, axis - len(positions) + 1, source._split)
    is_own = _owners(source, indices[axis]) == device.device_ids
    value = whole_of(value) if isinstance(value, Handle) else device.replicate(value)
    return tuple([each[is_own] for each in _counted_locally(source, indices)]), value[is_own]


@splits(operator.setitem)
def _setitem(function: Function, x: Any, key: Any, value: Any) -> None:
    if not is_split(x):
        key = tuple(map(whole_of, key)) if type(key) is tuple else whole_of(key)
        return function(whole_of(x), key, whole_of(value))  # type: ignore[no-any-return]
    if is_split(value) and value._origin is not None and value._origin[0] is x._tensor and value._origin[1] is key:
        if x._is_writable:
            return None  # ``x[key] += y`` ends by assigning the view that it has just written to itself.
    if is_fields(key):
        return assign(x[key], value)
    entries, basic = parse_key(key, as_view=True)
    if basic is not None:
        return assign(view(operator.getitem, x, entries if ... in entries else (*entries, ...)), value)
    value = writes.converted(np.asarray(value) if isinstance(value, np.number) else value, x.dtype)
    return _update(function, x, entries, as_operand(value))


@splits("ufunc.at")
def _at(function: Any, a: Any, indices: Any, b: Any) -> None:
    entries, basic = parse_key(indices)
    require(basic is None and isinstance(a, Handle))
    if is_split(a):
        return _update(function, a, entries, as_operand(b))
    # Sums by label: each device adds up its own entries.
    require(function.__self__ is np.add and is_split(indices) and indices.dtype.kind in "iu" and a.dtype.kind in "iufc")
    values = np.broadcast_to(as_operand(b), (*indices.shape, *a.shape[1:]))
    require(np.can_cast(values.dtype, a.dtype, "same_kind"))
    sums = apply(a.device, np.zeros, (PerDevice(a.shapes), a.dtype))
    function(sums, indices._stored(), parts_of(values, indices._split, a.device) if np.ndim(b) else whole_of(b))
    return assign(a, whole_of(a) + summed(sums))


@splits(np.fill_diagonal)
def _fill_diagonal(_: Function, a: Any, val: Any) -> None:
    require(is_split(a) and a.ndim == 2 and np.ndim(val) == 0)
    a[(np.arange(min(a.shape)),) * 2] = val


@splits(np.tril, np.triu)
def _triangle(function: Function, m: Any, k: int = 0) -> Any:
    require(m.ndim > 1)
    rows, columns = [from_plain(m.device.replicate(np.arange(length))) for length in m.shape[-2:]]
    is_kept = rows[:, None] + k >= columns if function is np.tril else rows[:, None] + k <= columns
    return np.where(is_kept, m, np.zeros(1, m.dtype))


@splits(np.nonzero)
def _nonzero(function: Function, a: Any) -> Args:
    split = a._split if a._split.axis == 0 else Split(0, even_spans(len(a), len(a.device)))
    first, *others = function(parts_of(a, split))
    selected = _selected_split(first, split)
    return tuple([joined(each, selected) for each in (first + moves.starts_of(a.device, split.spans), *others)])


@splits(np.flatnonzero)
def _flatnonzero(_: Function, a: Any) -> Any:
    return np.nonzero(a.ravel())[0]


@splits(np.argwhere)
def _argwhere(_: Function, a: Any) -> Any:
    return np.stack(np.nonzero(a), 1)


def _along_axis(a: Any, index: Any, axis: int | None) -> Any:
    a = as_operand(a) if axis is not None else as_operand(a).ravel()
    return _getitem(operator.getitem, a, (*[slice(None)] * normalize_axis_index(axis or 0, a.ndim), index))


@splits(np.take)
def _take_function(_: Function, a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    require(mode == "raise" and (indices := as_operand(indices)).dtype.kind in "iu")
    return _along_axis(a, indices, axis)


@splits(np.compress, np.extract)
def _compress(function: Function, condition: Any, a: Any, axis: int | None = None) -> Any:
    condition = as_operand(condition).ravel() if function is np.extract else as_operand(condition)
    require(condition.shape == (np.size(a, axis),))
    return _along_axis(a, condition.astype(bool, copy=False), axis)


@splits(np.take_along_axis)
def _take_along_axis(function: Function, arr: Any, indices: Any, axis: int | None = -1) -> Any:
    require(axis is not None and has_axes(arr) and has_axes(indices) and arr.ndim == indices.ndim)
    place, own = normalize_axis_index(axis or 0, arr.ndim), range(arr.ndim)
    if arr.ndim == 1:
        return _along_axis(arr, indices, 0)
    labels = [[-1 if each == place else each for each in own], own]
    return by_labels(lambda *parts: function(*parts, axis), [arr, indices], labels, own, [-1, place])
