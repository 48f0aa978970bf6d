"""The result of advanced indexing, found without the data."""

from typing import Any

import numpy as np

from .._program.layout import is_row_major
from .._program.spec import Form, dense_form
from .._program.types import Args, Array, Function, Shape
from .inference import flat_stand_in


def _is_advanced(entry: object) -> bool:
    """Whether it joins the broadcast of index arrays, as plain integers do too."""
    return not (entry is None or entry is Ellipsis or isinstance(entry, slice))


def _selection_shape(entry: Any) -> Shape:
    if type(entry) is Form:
        return entry.shape
    array = np.asarray(entry)
    return (int(np.count_nonzero(array)),) if array.dtype.kind == "b" else array.shape


def _zeros_for(entry: object) -> Any:
    return flat_stand_in(entry) if type(entry) is Form else entry


def _extreme(entry: object, pick: Function, ndim: int) -> Any:
    """One entry in place of an integer index array: its least or greatest is enough to check bounds."""
    if type(entry) is Form and entry.dtype.kind in "iu":
        return np.zeros((1,) * ndim, np.intp)
    if isinstance(entry, np.ndarray) and entry.dtype.kind in "iu":
        return np.full((1,) * ndim, pick(entry))
    return _zeros_for(entry)


def _check_mask(source: Array, key: Args, mask: Form) -> None:
    """Raise NumPy's error for a key whose one array is a mask. NumPy would scan it, so it gets only a wrong one."""
    place, rank = next(place for place, entry in enumerate(key) if entry is mask), len(mask.shape)
    before, after = key[:place], key[place + 1 :]
    if Ellipsis in before:
        start = source.ndim - rank - sum([isinstance(entry, slice) for entry in after])
    else:
        start = sum([isinstance(entry, slice) for entry in before])
    fits = start >= 0 and source.shape[start : start + rank] == mask.shape
    source[(*before, *([slice(None)] * rank if fits else [flat_stand_in(mask)]), *after)]


def indexed_form(source: Form, key: Args) -> Form | None:
    """The form of ``source[key]``, raising NumPy's IndexError. `None` if it depends on a tensor's data.

    Index arrays on the host appear in `key` as themselves, and tensors as their forms.
    """
    if any(isinstance(entry, slice) and Form in map(type, (entry.start, entry.stop, entry.step)) for entry in key):
        return None
    sizeless = flat_stand_in(source._replace(dtype=np.dtype([])))
    advanced = [entry for entry in key if _is_advanced(entry)]
    if any(type(entry) is Form and entry.dtype.kind == "b" for entry in key):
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
    in_order = (
        _is_advanced(key[0]) and len(selection) <= 1 and source.strides is not None and is_row_major(source.strides)
    )
    is_broadcast = any(length > 1 and not stride for length, stride in zip(source.shape, source.strides or ()))
    scalar = not any(entry is Ellipsis for entry in key)
    return dense_form(shape, source.dtype, row_major=in_order and not is_broadcast, scalar=scalar)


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
