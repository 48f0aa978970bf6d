"""Analysis of indices: the axes that each entry consumes, views for basic indices, and metadata for advanced ones."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._ir.metadata import ArrayMeta, dense_meta
from .._ir.program import View, view_of
from .._ir.types import Args, Array, Function, Shape
from .dummy_arrays import broadcast_dummy


def axes_taken(entries: Sequence[Any], ndim: int) -> list[range]:
    """The axes of a rank-`ndim` array that each index entry consumes. An entry may be any array, or its metadata."""

    def count(entry: Any) -> int:
        if hasattr(entry, "dtype") and entry.dtype.kind == "b":
            return len(entry.shape)
        return int(entry is not None and entry is not Ellipsis)

    rest = ndim - sum(map(count, entries))
    ends = itertools.accumulate([rest if entry is Ellipsis else count(entry) for entry in entries], initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _is_advanced(entry: object) -> bool:
    """Whether an index entry is broadcast with the index arrays, as plain integers are too."""
    return not (entry is None or entry is Ellipsis or isinstance(entry, slice))


def _selection_shape(entry: Any) -> Shape:
    if type(entry) is ArrayMeta:
        return entry.shape
    array = np.asarray(entry)
    return (int(np.count_nonzero(array)),) if array.dtype.kind == "b" else array.shape


def _zeros_for(entry: object) -> Any:
    return broadcast_dummy(entry) if type(entry) is ArrayMeta else entry


def _extreme(entry: object, pick: Function, ndim: int) -> Any:
    """A one-element substitute for an integer index array. Its minimum or maximum is enough to check bounds."""
    if type(entry) is ArrayMeta and entry.dtype.kind in "iu":
        return np.zeros((1,) * ndim, np.intp)
    if isinstance(entry, np.ndarray) and entry.dtype.kind in "iu":
        return np.full((1,) * ndim, pick(entry))
    return _zeros_for(entry)


def _check_mask(source: Array, key: Args, mask: ArrayMeta) -> None:
    """Raise NumPy's error if a key whose one array is a mask is invalid. A mask that fits is not scanned."""
    place = next(place for place, entry in enumerate(key) if entry is mask)
    axes = axes_taken(key, source.ndim)[place]
    fits = axes.start >= 0 and source.shape[axes.start : axes.stop] == mask.shape
    source[(*key[:place], *([slice(None)] * len(axes) if fits else [broadcast_dummy(mask)]), *key[place + 1 :])]


def indexed_meta(source: ArrayMeta, key: Args) -> ArrayMeta | None:
    """The metadata of ``source[key]``, raising NumPy's IndexError. `None` if it depends on a tensor's data.

    Index arrays on the host appear in `key` as themselves, and tensors as their metadata.
    """
    if any(isinstance(entry, slice) and ArrayMeta in map(type, (entry.start, entry.stop, entry.step)) for entry in key):
        return None
    sizeless = broadcast_dummy(source._replace(dtype=np.dtype([])))
    advanced = [entry for entry in key if _is_advanced(entry)]
    if any(type(entry) is ArrayMeta and entry.dtype.kind == "b" for entry in key):
        if len(advanced) == 1:
            _check_mask(sizeless, key, advanced[0])
        return None

    shapes = list(map(_selection_shape, advanced))
    try:
        selection = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " ".join(map(str, shapes))
        raise IndexError(f"shape mismatch: indexing arrays could not be broadcast together: {listed}") from None
    if 0 in selection or not selection:
        shape = np.shape(sizeless[tuple(map(_zeros_for, key))])
    else:
        for pick in (np.min, np.max):
            shape = sizeless[tuple(_extreme(entry, pick, len(selection)) for entry in key)].shape
        start = _position(key, len(shape) - len(selection))
        shape = (*shape[:start], *selection, *shape[start + len(selection) :])
    # NumPy lays the result out selection first, and follows the index arrays' own order.
    in_order = _is_advanced(key[0]) and len(selection) <= 1 and source.is_row_major
    is_broadcast = any(length > 1 and not stride for length, stride in zip(source.shape, source.strides or ()))
    scalar = not any(entry is Ellipsis for entry in key)
    return dense_meta(shape, source.dtype, row_major=in_order and not is_broadcast, scalar=scalar)


def _position(key: Args, other_axes: int) -> int:
    """Where the selection's axes go in the result: in place if the index arrays are adjacent, else first."""
    places = [place for place, entry in enumerate(key) if _is_advanced(entry)]
    if places[-1] - places[0] >= len(places):
        return 0
    if any(entry is Ellipsis for entry in key[: places[0]]):
        return other_axes - (len(key) - 1 - places[-1])
    return places[0]


def check_assignable(value_shape: Shape, target_shape: Shape) -> None:
    """Raise as NumPy does unless a value of one shape can be assigned to a target of the other."""
    extra = max(len(value_shape) - len(target_shape), 0)
    fits = all(length == 1 for length in value_shape[:extra]) and all(
        length in (1, wanted) for length, wanted in zip(reversed(value_shape), reversed(target_shape))
    )
    if not fits:
        raise ValueError(f"could not broadcast input array from shape {value_shape} into shape {target_shape}")


def is_basic(key: Any) -> bool:
    """Whether an index holds only ints, slices of ints, `None` and ``...``, and so is immutable."""
    for entry in key if type(key) is tuple else (key,):
        if (kind := type(entry)) is int:
            continue
        if kind is slice:
            start, stop, step = entry.start, entry.stop, entry.step
            if not ((start is None or type(start) is int) and (stop is None or type(stop) is int)):
                return False
            if step is not None and type(step) is not int:
                return False
        elif entry is not None and entry is not Ellipsis:
            return False
    return True


def view_by(key: Any) -> View:
    """The interned `View` for a basic index."""
    frozen: Args = ()
    for entry in key if type(key) is tuple else (key,):
        frozen += ((entry.start, entry.stop, entry.step) if type(entry) is slice else entry,)
    return _cached_view(frozen)


@functools.lru_cache(maxsize=4096)
def _cached_view(frozen: tuple[Any, ...]) -> View:
    """The `View` for an index whose slices are given as tuples, since before Python 3.12 they cannot be hashed."""
    return view_of(operator.getitem, (tuple(slice(*each) if type(each) is tuple else each for each in frozen),), {})
