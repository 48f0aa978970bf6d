"""Cutting arrays of one shape into blocks that fit in cache, and reducing them block by block."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._program.types import Array, Shape

_GRAIN = 1024
"""Flat blocks are multiples of this, so that vector loops meet the same tail as on the whole array."""


class Block(NamedTuple):
    key: Any
    """Its index in the whole."""
    shape: Shape


def coalesce(arrays: Sequence[Array], order: Sequence[int]) -> list[Array]:
    """Views of arrays of one shape, with their axes in `order` and merged wherever all of them allow."""
    if all(array.flags.c_contiguous for array in arrays):
        return [array if array.ndim == 1 else array.reshape(-1) for array in arrays]
    shape = arrays[0].shape
    axes = [axis for axis in order if shape[axis] > 1]
    merged = [shape[axes[0]]]
    for outer, inner in itertools.pairwise(axes):
        if all(array.strides[outer] == array.strides[inner] * shape[inner] for array in arrays):
            merged[-1] *= shape[inner]
        else:
            merged.append(shape[inner])
    return [array.transpose(order).reshape(merged, copy=False) for array in arrays]


def _cuts(length: int, step: int) -> Iterator[tuple[int, int]]:
    """Ranges of about `step`. A short remainder joins the last."""
    return itertools.pairwise([*range(0, max(length - step // 4, 1), step), length])


def row_blocks(shape: Shape, size: int) -> list[Block]:
    """Blocks cut along the first axis only."""
    step = max(size // math.prod(shape[1:]), 1)
    if len(shape) == 1:
        step = max(step // _GRAIN, 1) * _GRAIN
    return [Block(slice(start, stop), (stop - start, *shape[1:])) for start, stop in _cuts(shape[0], step)]


def any_blocks(shape: Shape, size: int) -> list[Block]:
    """Blocks of about `size` elements, however the axes are proportioned. They keep every axis."""
    if math.prod(shape[1:]) <= size:
        return row_blocks(shape, size)
    inner = any_blocks(shape[1:], size)
    return [
        Block((slice(row, row + 1), *(key if type(key) is tuple else (key,))), (1, *part))
        for row in range(shape[0])
        for key, part in inner
    ]


def _half(length: int) -> int:
    """Where NumPy's pairwise summation splits a run."""
    return length // 2 - length // 2 % 8


@functools.lru_cache(maxsize=32)
def _pairwise_blocks(length: int, size: int) -> list[Block]:
    lengths = [length]
    while max(lengths) > size:
        lengths = [part for run in lengths for part in ((_half(run), run - _half(run)) if run > size else (run,))]
    return [Block(slice(end - run, end), (run,)) for run, end in zip(lengths, itertools.accumulate(lengths))]


def _pairwise_total(partials: Iterator[Any], length: int, size: int) -> Any:
    if length <= size:
        return next(partials)
    return _pairwise_total(partials, _half(length), size) + _pairwise_total(partials, length - _half(length), size)


class Reducer(NamedTuple):
    """A reduction done in parts, with the bits of the whole."""

    blocks: list[Block]
    partial: Callable[[Array], Any]
    combine: Callable[[list[Any]], Any]
    """It gives `None` if the parts do not decide the result after all."""
    keeps_axes: bool = False
    """The blocks are of the original shape, not of the coalesced one."""
    from_sum: Callable[[Any], Any] | None = None
    """If it is a pairwise sum of everything, which a kernel can do: the result, given that sum."""


_ORDER_FREE = {np.min, np.max, np.amin, np.amax, np.any, np.all}
_LONGEST_ROW = 2**18


def _combine_in_any_order(function: Any, partials: list[Any]) -> Any:
    result = function(np.array(partials))
    return None if result.dtype.kind in "fc" and result == 0 else result  # Which zero wins depends on the order.


def reducer_for(
    function: Any, options: dict[str, Any], dtype: np.dtype[Any], shape: Shape, coalesced: Shape, size: int
) -> Reducer | None:
    """How to reduce a C-ordered array in blocks, or `None` if that could change the result."""
    axis = options.get("axis")
    axes = range(len(shape)) if axis is None else normalize_axis_tuple(axis, len(shape))
    if 0 not in axes:
        if len(shape) == 1 or math.prod(shape[1:]) > _LONGEST_ROW:
            return None
        return Reducer(row_blocks(shape, size), lambda block: function(block, **options), np.concatenate, True)
    if len(axes) < len(shape) or options.get("keepdims"):
        return None
    if function in _ORDER_FREE or (function in (np.sum, np.prod) and dtype.kind in "biu"):
        return Reducer(any_blocks(coalesced, size), function, functools.partial(_combine_in_any_order, function))
    if function not in (np.sum, np.mean) or dtype.char not in "fd" or len(coalesced) > 1:
        return None
    length = coalesced[0]

    def from_sum(total: Any) -> Any:
        return total if function is np.sum else dtype.type(total / np.intp(length))

    def combine(partials: list[Any]) -> Any:
        return from_sum(_pairwise_total(iter(partials), length, size))

    return Reducer(_pairwise_blocks(length, size), np.add.reduce, combine, from_sum=from_sum)
