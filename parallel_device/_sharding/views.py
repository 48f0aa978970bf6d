"""Rules for views. Slices and transposes are views of the parts. A reshape that has to move data is mirrored."""

import math
import operator
from typing import Any

import numpy as np

from .._ir.layout import dense_strides, extent
from .._ir.metadata import ArrayMeta, meta_of
from .._ir.template import PerDevice
from .._ir.types import Array, Function, Shape
from .._ops.callables import Method
from .._ops.dummy_arrays import broadcast_dummy, dummy_array
from .._ops.record import functions_of
from .._runtime.fallback import require
from .._tensor.operands import concrete
from .._tensor.plain_tensors import from_plain
from .._tensor.views import take_view
from . import moves
from .array import Mirror, SplitArray, is_split, parts_of
from .elementwise import assign
from .propagation import as_operand, splits
from .spans import EMPTY, Span, Split, even_spans, span


def _dummy(x: SplitArray) -> Array:
    return dummy_array(x.shape, x.dtype, x._meta.strides or ())


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _as_view(x: SplitArray, parts: Any, split: Split, source: Array, real: Array) -> SplitArray:
    """The view of `x` that `real` is of its dummy, `source`."""
    result = SplitArray(parts, split, meta_of(real), x)
    result._is_writable &= real.flags.writeable
    result._offset += _address(real) - _address(source)
    return result


@splits(np.shares_memory, np.may_share_memory)
def _shares_memory(function: Function, a: Any, b: Any, **options: Any) -> bool:
    """NumPy's answer for the arrays that it would have had. A view that was gathered counts as all of its base."""
    a, b = [x.base if is_split(x) and x._memory is None else x for x in (a, b)]
    if not (is_split(a) and is_split(b) and a._memory is b._memory is not None):
        return a is b
    size = max([x._offset + extent(x.shape, x.strides, x.itemsize)[0] for x in (a, b)])
    memory = dummy_array((size,), np.dtype(np.uint8), (1,))
    return bool(function(*[np.ndarray(x.shape, x.dtype, memory, x._offset, x.strides) for x in (a, b)], **options))


def _decode(probe: Array, seen: Array) -> tuple[list[int | range], list[int | None]]:
    """What a view of a dense array of bytes takes of each axis, and the axis that each of its own comes from.

    One of its own axes comes from `None` if it is broadcast or has one entry.
    """
    starts = list(map(int, np.unravel_index(_address(seen) - _address(probe), probe.shape)))
    taken: list[int | range] = [*starts]
    sources: list[int | None] = []
    for length, stride in zip(seen.shape, meta_of(seen).strides or ()):
        axis = next((axis for axis, unit in enumerate(probe.strides) if 0 < unit <= abs(stride)), None)
        sources.append(axis)
        if axis is not None:
            step = stride // probe.strides[axis]
            taken[axis] = range(starts[axis], starts[axis] + step * length, step)
    return taken, sources


def _as_slice(entries: range, origin: int = 0) -> slice:
    stop = entries.stop - origin
    return slice(entries.start - origin, stop if stop >= 0 else None, entries.step) if entries else slice(0, 0)


def _within(entries: range, own: Span) -> Span:
    """The positions in `entries` of those that lie in a span."""
    ends = own if entries.step > 0 else (own[1] - 1, own[0] - 1)
    first, last = [min(len(range(entries.start, end, entries.step)), len(entries)) for end in ends]
    return span(first, last)


def _view_of_parts(x: SplitArray, probe: Array, seen: Array) -> tuple[Any, Split]:
    """The parts and the split of the view of `x` that `seen` is of `probe`."""
    (taken, sources), shape, (axis, spans) = _decode(probe, seen), seen.shape, x._split
    if isinstance(index := taken[axis], int) and (not shape or 1 in shape):  # An axis of one entry stands for it.
        shape, sources = shape or (1,), sources or [None]
        taken[axis], sources[shape.index(1)] = range(index, index + 1), axis
    key: list[int | slice] = [each if isinstance(each, int) else _as_slice(each) for each in taken]
    keys, orders = [key.copy() for _ in spans], [sources.copy() for _ in spans]
    if isinstance(entries := taken[axis], range):
        split = Split(sources.index(axis), tuple([_within(entries, own) for own in spans]))
        for local, own, kept in zip(keys, spans, split.spans):
            local[axis] = _as_slice(entries[slice(*kept)], own[0])
    else:  # One device holds it all. The others swap another axis for none of the entries of the split one.
        other = next((each for each in sources if each is not None), None)
        require(other is not None)
        place = sources.index(other)
        split = Split(place, tuple([(0, shape[place]) if start <= entries < stop else EMPTY for start, stop in spans]))
        for local, order, own, kept in zip(keys, orders, spans, split.spans):
            local[axis] = entries - own[0]
            if kept == EMPTY:
                local[axis], local[other or 0], order[place] = slice(0, 0), 0, axis
    parts = take_view(x._stored(), operator.getitem, PerDevice(tuple(map(tuple, keys))))
    moved = [[each for each in order if each is not None] for order in orders]
    if any([each != sorted(each) for each in moved]):
        parts = take_view(
            parts, np.transpose, PerDevice(tuple([tuple(map(sorted(each).index, each)) for each in moved]))
        )
    if None in sources:
        parts = parts[tuple([None if each is None else slice(None) for each in sources])]
    if parts.shapes != split.shapes(shape):
        parts = take_view(parts, np.broadcast_to, PerDevice(split.shapes(shape)))
    return parts, split


@splits(*functions_of("transpose matrix_transpose swapaxes moveaxis rollaxis squeeze expand_dims broadcast_to"))
@splits(*functions_of("flip fliplr flipud rot90 array_split split hsplit vsplit dsplit unstack"))
@splits(np.linalg.matrix_transpose, Method("transpose"))
def view(function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function that only slices, permutes, adds or broadcasts axes. NumPy's result on a dummy array tells how."""
    require(is_split(x))
    args, kwargs = concrete((args, kwargs))
    source, probe = _dummy(x), dummy_array(x.shape, np.dtype(np.int8), dense_strides(x.shape, 1))

    def rebuild(real: Array, seen: Array) -> Any:
        require(isinstance(real, np.ndarray))
        if real is source:
            return x
        if not real.size:
            return from_plain(x.device.replicate(np.empty(real.shape, real.dtype)))
        return _as_view(x, *_view_of_parts(x, probe, seen), source, real)

    reals, seen = function(source, *args, **kwargs), function(probe, *args, **kwargs)
    return rebuild(reals, seen) if isinstance(reals, np.ndarray) else type(reals)(map(rebuild, reals, seen))


@splits(np.atleast_1d, np.atleast_2d, np.atleast_3d)
def _at_least(function: Function, *arys: Any) -> Any:
    return view(function, arys[0]) if len(arys) == 1 else tuple(map(function, arys))


@splits(np.broadcast_arrays)
def _broadcast_arrays(_: Function, *args: Any, subok: bool = False) -> Any:
    arrays = list(map(as_operand, args))
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    return tuple([x if x.shape == shape else np.broadcast_to(x, shape) for x in arrays])


@splits(np.real, np.imag, Method("view"))
def reinterpret(function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A view of some bytes of each entry, such as a field."""
    if function is np.real and x.dtype.kind != "c":
        return x
    if function is np.imag and x.dtype.kind != "c":
        zeros = np.zeros_like(x)
        zeros.setflags(write=False)
        return zeros
    real = function(source := _dummy(x), *args, **kwargs)
    require(type(real) is np.ndarray and real.shape[: x.ndim] == x.shape)
    return _as_view(x, take_view(x._stored(), function, *args, **kwargs), x._split, source, real)


def _reshaped_parts(x: SplitArray, shape: Shape) -> tuple[Any, Split]:
    """The parts and the split of ``x.reshape(shape)``. They move only if a boundary would fall inside a row."""
    count, have = len(x._device), x._split
    outer = [math.prod(shape[:axis]) if length > 1 else 0 for axis, length in enumerate(shape)]
    if math.prod(x.shape[: have.axis]) not in outer:
        first = next(axis for axis, length in enumerate(x.shape) if length > 1)
        have = Split(first, even_spans(x.shape[first], count))
    parts, axis = parts_of(x, have), outer.index(math.prod(x.shape[: have.axis]))
    old_row, new_row = math.prod(x.shape[have.axis + 1 :]), math.prod(shape[axis + 1 :])
    flat = Split(1, tuple([(start * old_row, stop * old_row) for start, stop in have.spans]))
    if any([stop % new_row for _, stop in flat.spans]):
        parts = take_view(parts, np.reshape, PerDevice(flat.shapes((outer[axis], 0))))
        whole_rows = tuple([(start * new_row, stop * new_row) for start, stop in even_spans(shape[axis], count)])
        parts, flat = moves.resplit(parts, flat, Split(1, whole_rows)), Split(1, whole_rows)
    split = Split(axis, tuple([(start // new_row, stop // new_row) for start, stop in flat.spans]))
    return take_view(parts, np.reshape, PerDevice(split.shapes(shape))), split


def _reshaped(x: SplitArray, shape: Shape) -> SplitArray:
    """``x.reshape(shape)``, for reading at once: it may or may not share the parts of `x`."""
    return SplitArray(*_reshaped_parts(x, shape), ArrayMeta(shape, x.dtype, dense_strides(shape, x.itemsize)))


def _is_view_of(tensor: Any, base: Any) -> bool:
    return tensor._ref.holder() is base._ref.holder()


@splits(np.reshape)
def _reshape(_: Function, a: Any, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    source, shape, order = _dummy(a), concrete(shape), (order or "C").upper()
    shape = broadcast_dummy(a._meta).reshape(shape, order=order).shape
    if order == "F" or (order == "A" and source.flags.fnc):
        return np.reshape(a.T, shape[::-1], copy=copy).T
    if [each for each in shape if each != 1] == [each for each in a.shape if each != 1]:
        result = view(np.reshape, a, shape)
        return result.copy() if copy else result
    try:
        meta = None if copy else meta_of(source.reshape(shape, copy=False))
    except ValueError:
        if copy is False:
            raise
        meta = None
    moved = _reshaped(a, shape)
    if meta is not None and _is_view_of(moved._tensor, a._tensor):
        return SplitArray(moved._tensor, moved._split, meta, a)
    result = SplitArray(moved._tensor.copy(), moved._split, meta or moved._meta)
    if meta is not None:
        result._is_writable, result._memory, result._offset = a._is_writable, a._memory, a._offset
        result._mirror = Mirror(
            a, result, lambda x: _reshaped(x, shape), lambda x, value: assign(x, _reshaped(value, x.shape))
        )
    return result


@splits(Method("reshape"))
def _reshape_method(_: Function, x: Any, *shape: Any, order: Any = "C", copy: bool | None = None) -> Any:
    require(shape)
    return np.reshape(x, shape[0] if len(shape) == 1 else shape, order, copy=copy)


@splits(np.ravel, Method("flatten"))
def _ravel(function: Function, a: Any, order: Any = "C") -> Any:
    flags, order = _dummy(a).flags, (order or "C").upper()
    require(order in "CFA" or (order == "K" and flags.forc))
    is_fortran = order == "F" or (order != "C" and flags.fnc)
    is_view = function is np.ravel and (flags.f_contiguous if is_fortran else flags.c_contiguous)
    return np.reshape(a, -1, "F" if is_fortran else "C", copy=not is_view or None)
