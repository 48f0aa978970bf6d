"""Cutting a kernel's loops into tiles that fit in cache, and joining the tiles' reductions to NumPy's exact result."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..._ir.types import Component, DType, Shape, Strides
from ..._ops.reductions import Reduction, add_pairwise, pairwise_spans
from ..._parallel.partition import spans
from ..._parallel.reductions import reduce_in_core
from ..._runtime.thread_pool import ThreadPool
from ..._thresholds import thresholds
from ..kernel import Joining, Kernel, Tile
from ..kernel_cache import holds_kernels

_TILES_EACH = 8
"""With this many native tiles, a thread that starts late or loses its core holds up the others little."""
_RUNS_EACH = 4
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


def joining_for(call: Reduction, dtype: DType, lengths: Shape) -> Joining | None:
    """How to reduce a C-ordered array by tiles, or `None` if that could change the result."""
    if 0 not in call.axes:
        return "rows" if len(call.shape) > 1 and math.prod(call.shape[1:]) <= _LONGEST_ROW else None
    if len(call.axes) < len(call.shape) or call.kwargs.get("keepdims") or call.is_search or call.ufunc is None:
        return None
    if call.ufunc in _ORDER_FREE or (dtype.kind in "biu" and call.function is not np.mean):
        return "any order"
    return "pairwise" if call.ufunc is np.add and dtype.char in "fd" and len(lengths) == 1 else None


def _slabs(lengths: Shape, unit: int, size: int) -> list[Tile]:
    """Tiles that cut only the outermost loop, at multiples of `unit`. A short remainder joins the last."""
    step = -(-size // (math.prod(lengths[1:]) * unit)) * unit
    cuts = [*range(0, max(lengths[0] - step // 4, 1), step), lengths[0]]
    return [(span, *[(0, length) for length in lengths[1:]]) for span in itertools.pairwise(cuts)]


def _nested_tiles(lengths: Shape, size: int) -> list[Tile]:
    if math.prod(lengths[1:]) <= size:
        return _slabs(lengths, thresholds.tile_grain if len(lengths) == 1 else 1, size)
    inner = _nested_tiles(lengths[1:], size)
    return [((row, row + 1), *tile) for row in range(lengths[0]) for tile in inner]


def tiles_of(shape: Shape, lengths: Shape, joining: Joining | None, size: int | None = None) -> tuple[Tile, ...]:
    """Tiles of about `size` elements, or else `thresholds.tile`, that cover the loops in order."""
    size = size or thresholds.tile
    if joining == "pairwise":
        return tuple([(span,) for span in pairwise_spans(lengths[0], size)])
    return tuple(_slabs(lengths, lengths[0] // shape[0], size) if joining == "rows" else _nested_tiles(lengths, size))


@holds_kernels
@functools.lru_cache(maxsize=512)
def shared_tiles(kernel: Kernel, threads: int, is_native: bool) -> tuple[Tile, ...]:
    """A kernel's tiles for a thread pool, whose threads take them in native code or else in Python."""
    if threads == 1:
        return kernel.tiles
    total = math.prod(kernel.shape)
    each = max(-(-total // (threads * thresholds.tile)), _TILES_EACH if is_native else 1)
    is_light = len(kernel.exprs) == 1 and kernel.exprs[0].formula is not None
    shortest = thresholds.native_tile if is_native else thresholds.numpy_tile * (4 if is_light else 1)
    size = min(max(-(-total // (threads * each)), shortest), thresholds.tile)
    return tiles_of(kernel.shape, kernel.lengths, kernel.reduction.joining if kernel.reduction else None, size)


def extent_of(tile: Tile) -> Shape:
    return tuple([stop - start for start, stop in tile])


def reduce_tile(pool: ThreadPool, kernel: Kernel, values: Component) -> Component:
    """The partial result of one tile, from the contiguous values of the reduced expression."""
    assert kernel.reduction is not None
    call, _, _, joining = kernel.reduction
    if joining == "rows":
        rows = values.reshape(-1, *kernel.shape[1:])
        found = reduce_in_core(pool, call.function, rows, call.kwargs)
        return call.function(rows, **call.kwargs) if found is None else found
    return np.add.reduce(values) if joining == "pairwise" else call.function(values)


def join(kernel: Kernel, partials: Sequence[Component]) -> Component | None:
    """The kernel's reduction, from one partial result for each tile. `None` if they do not decide it after all."""
    assert kernel.reduction is not None
    call, _, _, joining = kernel.reduction
    if joining == "rows":
        return np.concatenate(partials)
    if joining == "any order":
        result = call.function(np.array(partials))
        return None if result.dtype.kind in "fc" and result == 0 else result  # Which zero wins depends on the order.
    total = add_pairwise(np.asarray(partials))
    return total.dtype.type(total / np.intp(kernel.lengths[0])) if call.function is np.mean else total


def map_runs(pool: ThreadPool, task: Callable[[range], list[Component]], count: int) -> list[Component]:
    """Cut ``range(count)`` into a few runs for each thread, and join the lists that `task` makes of them."""
    if pool.size == 1 or count == 1:
        return task(range(count))
    lists = pool.map(lambda part: task(range(count)[part]), spans(count, pool.size * _RUNS_EACH))
    return list(itertools.chain.from_iterable(lists))
