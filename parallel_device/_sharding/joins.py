"""Rules for joins, rolls, pads and differences. Along the split axis, only entries near a boundary move."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .._ir.layout import along as sliced_along
from .._ir.types import Function
from .._runtime.fallback import require
from .._tensor.operands import concrete
from . import moves
from .array import is_split, joined, parts_of
from .propagation import along, as_operand, by_labels, device_of, splits
from .spans import Span, Split, consecutive, even_spans, filled, in_order, overlap


@splits(np.concatenate)
def _concatenate(function: Function, arrays: Any, axis: int | None = 0, **options: Any) -> Any:
    arrays = [as_operand(x).ravel() if axis is None else as_operand(x) for x in arrays]
    axis = normalize_axis_index(operator.index(axis or 0), arrays[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
        shapes = [x.shape for x in arrays]
        raise ValueError(f"all the input array dimensions except for the axis {axis} must match exactly: got {shapes}")
    require(any(map(is_split, arrays)))
    if max(filter(is_split, arrays), key=np.size)._split.axis != axis and all([x.size for x in arrays]):
        own = range(arrays[0].ndim)
        labels = [[-1 - place if each == axis else each for each in own] for place in range(len(arrays))]
        fixed = range(-len(arrays), 0)
        return by_labels(lambda *parts: function(parts, axis, **options), arrays, labels, labels[0], fixed)
    device, ends = device_of(arrays), [0, *itertools.accumulate([x.shape[axis] for x in arrays])]
    spans = even_spans(ends[-1], len(device))
    shares = [tuple([overlap(own, run, run[0]) for own in spans]) for run in itertools.pairwise(ends)]
    parts = [parts_of(x, Split(axis, share), device) for x, share in zip(arrays, shares)]
    return joined(function(parts, axis, **options), Split(axis, spans))


@splits(np.stack)
def _stack(_: Function, arrays: Any, axis: int = 0, **options: Any) -> Any:
    arrays = list(map(as_operand, arrays))
    if len({x.shape for x in arrays}) > 1:
        raise ValueError(f"all input arrays must have the same shape: got {[x.shape for x in arrays]}")
    return np.concatenate([np.expand_dims(x, axis) for x in arrays], axis, **options)


_STACKS: dict[Function, tuple[Function, int]] = {
    np.vstack: (np.atleast_2d, 0),
    np.hstack: (np.atleast_1d, 1),
    np.dstack: (np.atleast_3d, 2),
    np.column_stack: (lambda x: np.atleast_2d(x).T if x.ndim < 2 else x, 1),
}
"""How each gives its operands enough axes, and the axis along which it joins them."""


@splits(*_STACKS)
def _stack_along(function: Function, tup: Any, **options: Any) -> Any:
    lift, axis = _STACKS[function]
    arrays = [lift(as_operand(x)) for x in tup]
    return np.concatenate(arrays, min(axis, arrays[0].ndim - 1), **options)


@splits(np.append)
def _append(_: Function, arr: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate([as_operand(arr), as_operand(values)], axis)


@splits(np.tile)
def _tile(_: Function, A: Any, reps: Any) -> Any:
    reps = np.atleast_1d(concrete(reps)).tolist()
    require(is_split(A) and reps and min(reps) > 0)
    result = A[(None,) * (len(reps) - A.ndim)].copy()
    for axis, count in enumerate(reps, -len(reps)):
        result = np.concatenate([result] * count, axis) if count > 1 else result
    return result


@splits(np.repeat)
def _repeat(function: Function, a: Any, repeats: Any, axis: int | None = None) -> Any:
    require(is_split(a) and isinstance(repeats, int | np.integer) and repeats > 0)
    a = a.ravel() if axis is None else a
    axis, (own, spans) = normalize_axis_index(axis or 0, a.ndim), a._split
    scale = int(repeats) if axis == own else 1
    return joined(function(a._stored(), repeats, axis), Split(own, tuple([(i * scale, j * scale) for i, j in spans])))


def _wrapped(run: Span, length: int) -> list[Span]:
    """The runs of an axis that a run of its periodic extension is made of."""
    return [overlap(run, (lap, lap + length), lap) for lap in range(run[0] // length * length, run[1], length)]


@splits(np.roll)
def _roll(function: Function, a: Any, shift: Any, axis: Any = None) -> Any:
    require(is_split(a))
    if axis is None:
        return function(a.ravel(), shift, 0).reshape(a.shape)
    pairs = np.broadcast(concrete(shift), normalize_axis_tuple(concrete(axis), a.ndim, allow_duplicate=True))
    require(pairs.ndim <= 1)
    shifts, split, parts = [0] * a.ndim, a._split, a._stored()
    for offset, rolled in pairs:
        shifts[rolled] += int(offset)
    length = a.shape[split.axis]
    offset, shifts[split.axis] = shifts[split.axis] % length, 0
    if offset:
        parts = moves.fetch(parts, split, [_wrapped((i - offset, j - offset), length) for i, j in split.spans])
    axes = tuple([each for each in range(a.ndim) if shifts[each]])
    if axes:
        parts = function(parts, tuple([shifts[each] for each in axes]), axes)
    return joined(parts.copy("K") if parts._ref.parent is not None or parts is a._tensor else parts, split)


@splits(np.pad)
def _pad(function: Function, array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    """Each device pads its part, and those at the two ends keep the padding of the split axis."""
    given = np.asarray(concrete(pad_width))
    require(is_split(array) and given.dtype.kind == "i" and given.min() >= 0)
    require(mode in ("constant", "edge", "wrap", "reflect", "symmetric"))
    widths, (axis, spans) = np.broadcast_to(given, (array.ndim, 2)).tolist(), array._split
    (before, after), order = widths[axis], in_order(spans)
    lengths = [stop - start for start, stop in spans]
    ends = [(before * (at == order[0]), after * (at == order[-1])) for at in range(len(spans))]
    grown = Split(axis, consecutive([length + sum(own) for length, own in zip(lengths, ends)], order))
    if mode == "wrap":
        runs = [(start - own[0], stop + own[1]) for (start, stop), own in zip(spans, ends)]
        parts = moves.fetch(array._stored(), array._split, [_wrapped(run, array.shape[axis]) for run in runs])
        widths[axis] = [0, 0]
        return joined(function(parts, widths, mode, **options), grown)
    require(mode in ("constant", "edge") or (before < lengths[order[0]] and after < lengths[order[-1]]))
    padded = function(parts_of(array, Split(axis, filled(spans))), widths, mode, **concrete(options))
    kept = [(before - first, before + length + last) for length, (first, last) in zip(lengths, ends)]
    return joined(moves.cut(padded, axis, kept), grown)


def _with_ends(a: Any, axis: int, ends: Sequence[Any]) -> Any:
    """An operand of ``diff``, between what is to go before and after it."""
    first, last = [[] if each is None else [as_operand(each)] for each in ends]
    shape = sliced_along(a, axis, slice(1)).shape
    return np.concatenate([x if x.ndim else np.broadcast_to(x, shape) for x in (*first, a, *last)], axis)


@splits(np.diff)
def _diff(function: Function, a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    require(is_split(a) and n >= 0)
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        return function(_with_ends(a, axis, [prepend, append]), n, axis)
    if n and axis != a._split.axis:
        return along(lambda parts: function(parts, n, axis), a, [axis], needs_entries=False)
    subtract = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = subtract(sliced_along(a, axis, slice(1, None)), sliced_along(a, axis, slice(-1)))
    return a


@splits(np.gradient)
def _gradient(_: Function, f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Central differences on an even grid, and one-sided ones at the ends."""
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    steps = list(spacings) * len(axes) if len(spacings) == 1 else spacings or [1.0] * len(axes)
    require(is_split(f) and edge_order == 1 and f.dtype.kind in "iufc" and len(steps) == len(axes))
    require(all([np.ndim(step) == 0 for step in steps]) and all([f.shape[each] > 1 for each in axes]))
    f, results = f if f.dtype.kind in "fc" else f.astype(float), []
    for each, step in zip(axes, steps):
        results.append(np.empty_like(f))
        source, result = np.moveaxis(f, each, 0), np.moveaxis(results[-1], each, 0)
        result[1:-1] = (source[2:] - source[:-2]) / (2.0 * step)
        result[:1], result[-1:] = (source[1:2] - source[:1]) / step, (source[-1:] - source[-2:-1]) / step
    return results[0] if len(results) == 1 else tuple(results)


@splits(np.meshgrid, may_grow=True)
def _meshgrid(_: Function, *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    require(copy and not sparse and indexing in ("xy", "ij") and len(xi) > 1)
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" else range(len(xi))
    shapes = [[-1 if each == axis else 1 for each in range(len(xi))] for axis in axes]
    grids = np.broadcast_arrays(*[as_operand(x).reshape(shape) for x, shape in zip(xi, shapes)])
    return tuple([grid.copy() for grid in grids])
