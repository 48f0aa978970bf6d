"""Borders: the elements that a write to a region leaves unchanged. A new buffer needs a copy of only those."""

import functools
from collections.abc import Callable

from ..._ir.affine import Region, affine_of, size_of, without
from ..._ir.layout import empty_as
from ..._ir.metadata import ArrayMeta
from ..._ir.types import Array, DType, Shape


@functools.lru_cache(maxsize=512)
def region_of(whole: ArrayMeta, view: ArrayMeta, offset: int) -> Region | None:
    """Where a view lies in a dense array, if it is a region so large that copying the rest beats a second pass."""
    affine = affine_of(whole, view, offset) if view.strides == whole.strides else None
    region = affine and affine.image(view.shape)
    return region if region and 4 * size_of(region) >= 3 * whole.size else None


@functools.lru_cache(maxsize=512)
def _keys(shape: Shape, region: Region) -> list[tuple[slice, ...]]:
    """The index of a region, and then those of the slabs around it."""
    regions = [region, *without(tuple(map(range, shape)), region)]
    return [tuple([slice(span.start, span.stop) for span in each]) for each in regions]


def bordered(array: Array, region: Region, allocate: Callable[[Shape, DType], Array]) -> tuple[Array, Array]:
    """Return a copy of an array in which a region is left unset, and the copy's view of that region."""
    copy, (inside, *slabs) = empty_as(array, allocate), _keys(array.shape, region)
    for slab in slabs:
        copy[slab] = array[slab]
    return copy, copy[inside]
