"""Cutting a kernel's loops into tiles that fit in cache, and joining the reductions of tiles with NumPy's bits."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ops.record import op_of
from .._program.program import Instruction
from .._program.types import Array, Component, DType, Shape, Strides
from .kernel import Joining, Kernel, Tile
from .shelf import holds_kernels

TILE = 2**17
"""Elements in a tile. Smaller ones fit the cache better, but NumPy calls on them contend for the GIL."""

_SHORTEST_NATIVE = 2**12
_SHORTEST_CALL = 2**15
"""Waking a thread for NumPy calls on fewer elements costs more than it saves."""
_TILES_EACH = 8
"""With this many native tiles, a thread that starts late or loses its core holds up the others little."""
_GRAIN = 1024
"""Long rows are cut at multiples of this, so that vector loops meet the same tail as on the whole array."""
_LONGEST_ROW = 2**18
_ORDER_FREE = (np.minimum, np.maximum, np.logical_or, np.logical_and)

Partials = Sequence[Component] | Array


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


def _joints(length: int, size: int) -> list[Tile]:
    """The runs at one depth of NumPy's tree."""
    cuts = [0, length]
    while length > size * (len(cuts) - 1):
        cuts = sorted(cuts + [start + _half(stop - start) for start, stop in itertools.pairwise(cuts)])
    return [(span,) for span in itertools.pairwise(cuts)]


def _slabs(lengths: Shape, unit: int, size: int) -> list[Tile]:
    """Tiles that cut only the outermost loop, at multiples of `unit`. A short remainder joins the last."""
    step = -(-size // (math.prod(lengths[1:]) * unit)) * unit
    cuts = [*range(0, max(lengths[0] - step // 4, 1), step), lengths[0]]
    return [(span, *[(0, length) for length in lengths[1:]]) for span in itertools.pairwise(cuts)]


def _boxes(lengths: Shape, size: int) -> list[Tile]:
    if math.prod(lengths[1:]) <= size:
        return _slabs(lengths, _GRAIN if len(lengths) == 1 else 1, size)
    inner = _boxes(lengths[1:], size)
    return [((row, row + 1), *tile) for row in range(lengths[0]) for tile in inner]


def tiles_of(shape: Shape, lengths: Shape, joining: Joining | None, size: int | None = None) -> tuple[Tile, ...]:
    """Tiles of about `size` elements, or else `TILE`, that cover the loops in order."""
    size = size or TILE
    if joining == "pairwise":
        return tuple(_joints(lengths[0], size))
    return tuple(_slabs(lengths, lengths[0] // shape[0], size) if joining == "rows" else _boxes(lengths, size))


@holds_kernels
@functools.lru_cache(maxsize=512)
def shared_tiles(kernel: Kernel, threads: int, is_native: bool) -> tuple[Tile, ...]:
    """A kernel's tiles for a team, whose threads take them in native code or else in Python."""
    if threads == 1:
        return kernel.tiles
    total = math.prod(kernel.shape)
    each = max(-(-total // (threads * TILE)), _TILES_EACH if is_native else 1)
    is_light = len(kernel.nodes) == 1 and kernel.nodes[0].term is not None
    shortest = _SHORTEST_NATIVE if is_native else _SHORTEST_CALL * (4 if is_light else 1)
    size = min(max(-(-total // (threads * each)), shortest), TILE)
    return tiles_of(kernel.shape, kernel.lengths, kernel.reduction.joining if kernel.reduction else None, size)


def extent_of(tile: Tile) -> Shape:
    return tuple([stop - start for start, stop in tile])


def reduce_tile(kernel: Kernel, values: Component) -> Component:
    """The partial result of one tile, from the contiguous values of the reduced node."""
    assert kernel.reduction is not None
    instruction, _, _, joining = kernel.reduction
    if joining == "rows":
        return instruction.function(values.reshape(-1, *kernel.shape[1:]), **instruction.kwargs)
    return np.add.reduce(values) if joining == "pairwise" else instruction.function(values)


def add_pairwise(sums: Array) -> Component:
    """The sum of everything, from those of the tiles at one depth of NumPy's tree."""
    while len(sums) > 1:
        sums = sums[::2] + sums[1::2]
    return sums[0] + 0  # NumPy's sum starts from a positive zero.


def join(kernel: Kernel, partials: Partials) -> Component | None:
    """The kernel's reduction, from one partial result for each tile. `None` if they do not decide it after all."""
    assert kernel.reduction is not None
    instruction, _, _, joining = kernel.reduction
    if joining == "rows":
        return np.concatenate(partials)
    if joining == "any order":
        result = instruction.function(np.array(partials))
        return None if result.dtype.kind in "fc" and result == 0 else result  # Which zero wins depends on the order.
    total = add_pairwise(np.asarray(partials))
    return total.dtype.type(total / np.intp(kernel.lengths[0])) if instruction.function is np.mean else total
