"""Cutting a kernel's loops into tiles that fit in cache, and joining the reductions of tiles with NumPy's bits."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ops.record import op_of
from .._program.program import Instruction
from .._program.types import Component, DType, Shape, Strides
from .kernel import Joining, Kernel, Tile

TILE = 2**17
"""Elements in a tile. Smaller ones fit the cache better, but NumPy calls on them contend for the GIL."""

_GRAIN = 1024
"""Long rows are cut at multiples of this, so that vector loops meet the same tail as on the whole array."""
_LONGEST_ROW = 2**18
_ORDER_FREE = (np.minimum, np.maximum, np.logical_or, np.logical_and)


def coalesce(shape: Shape, order: Sequence[int], strides: Sequence[Strides]) -> tuple[Shape, list[int]]:
    """The loops that visit the axes in `order`, merged where all `strides` allow: their lengths and fastest axes."""
    axes = [axis for axis in order if shape[axis] > 1]
    lengths, fastest = [shape[axes[0]]], axes[:1]
    for outer, inner in itertools.pairwise(axes):
        if all(each[outer] == each[inner] * shape[inner] for each in strides):
            lengths[-1] *= shape[inner]
            fastest[-1] = inner
        else:
            lengths.append(shape[inner])
            fastest.append(inner)
    return tuple(lengths), fastest


def joining_for(instruction: Instruction, dtype: DType, shape: Shape, lengths: Shape) -> Joining | None:
    """How to reduce a C-ordered array by tiles, or `None` if that could change the result."""
    axis, fold = instruction.kwargs.get("axis"), op_of(instruction.function).fold
    axes = range(len(shape)) if axis is None else normalize_axis_tuple(axis, len(shape))
    if 0 not in axes:
        return "rows" if len(shape) > 1 and math.prod(shape[1:]) <= _LONGEST_ROW else None
    if len(axes) < len(shape) or instruction.kwargs.get("keepdims"):
        return None
    if fold in _ORDER_FREE or (fold is not None and dtype.kind in "biu"):
        return "any order"
    is_sum = fold is np.add or instruction.function is np.mean
    return "pairwise" if is_sum and dtype.char in "fd" and len(lengths) == 1 else None


def _half(length: int) -> int:
    """Where NumPy's pairwise summation splits a run."""
    return length // 2 - length // 2 % 8


def _joints(start: int, stop: int) -> list[Tile]:
    if stop - start <= TILE:
        return [((start, stop),)]
    middle = start + _half(stop - start)
    return _joints(start, middle) + _joints(middle, stop)


def _slabs(lengths: Shape, unit: int) -> list[Tile]:
    """Tiles that cut only the outermost loop, at multiples of `unit`. A short remainder joins the last."""
    step = max(TILE // math.prod(lengths[1:]) // unit, 1) * unit
    cuts = [*range(0, max(lengths[0] - step // 4, 1), step), lengths[0]]
    return [(span, *[(0, length) for length in lengths[1:]]) for span in itertools.pairwise(cuts)]


def _boxes(lengths: Shape) -> list[Tile]:
    if math.prod(lengths[1:]) <= TILE:
        return _slabs(lengths, _GRAIN if len(lengths) == 1 else 1)
    inner = _boxes(lengths[1:])
    return [((row, row + 1), *tile) for row in range(lengths[0]) for tile in inner]


def tiles_of(shape: Shape, lengths: Shape, joining: Joining | None) -> tuple[Tile, ...]:
    """Tiles of about `TILE` elements that cover the loops in order."""
    if joining == "pairwise":
        return tuple(_joints(0, lengths[0]))
    return tuple(_slabs(lengths, lengths[0] // shape[0]) if joining == "rows" else _boxes(lengths))


def extent_of(tile: Tile) -> Shape:
    return tuple([stop - start for start, stop in tile])


def reduce_tile(kernel: Kernel, values: Component) -> Component:
    """The partial result of one tile, from the contiguous values of the reduced node."""
    assert kernel.reduction is not None
    instruction, _, _, joining = kernel.reduction
    if joining == "rows":
        return instruction.function(values.reshape(-1, *kernel.shape[1:]), **instruction.kwargs)
    return np.add.reduce(values) if joining == "pairwise" else instruction.function(values)


def _pairwise_total(partials: Iterator[Component], length: int) -> Component:
    if length <= TILE:
        return next(partials)
    return _pairwise_total(partials, _half(length)) + _pairwise_total(partials, length - _half(length))


def join(kernel: Kernel, partials: Sequence[Component]) -> Component | None:
    """The kernel's reduction, from one partial result for each tile. `None` if they do not decide it after all."""
    assert kernel.reduction is not None
    instruction, _, _, joining = kernel.reduction
    if joining == "rows":
        return np.concatenate(partials)
    if joining == "any order":
        result = instruction.function(np.array(partials))
        return None if result.dtype.kind in "fc" and result == 0 else result  # Which zero wins depends on the order.
    total = _pairwise_total(iter(partials), kernel.lengths[0]) + 0  # NumPy's sum starts from a positive zero.
    return total.dtype.type(total / np.intp(kernel.lengths[0])) if instruction.function is np.mean else total
