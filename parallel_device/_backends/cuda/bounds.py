"""Finding indices that CuPy treats unlike NumPy: it wraps those that are out of range, and races on repeated ones.

Reading the extremes of an index array on the GPU waits for the stream.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._ir.types import Component, Function, Kwargs
from ..._ops.arguments import by_name
from ..._ops.callables import set_flat
from ..._ops.indexing import axes_taken

Indices = Iterator[tuple[Any, int]]
"""Indices, each with the length of the axis that it selects from."""


def _as_index(entry: Any) -> Any:
    return np.asarray(entry) if isinstance(entry, list | tuple | range | int) else entry


def _subscript(a: Component, key: Any, *values: object) -> Indices:
    entries = list(map(_as_index, key if isinstance(key, tuple) else [key]))
    for entry, axes in zip(entries, axes_taken(entries, a.ndim)):
        if hasattr(entry, "dtype") and entry.dtype.kind != "b":
            yield entry, a.shape[axes.start]


def _length(array: Component, axis: int | None) -> int:
    return int(array.size if axis is None else array.shape[axis])


def _take(a: Component, indices: Any, axis: int | None = None, out: object = None, mode: str = "raise") -> Indices:
    if mode == "raise":
        yield indices, _length(a, axis)


def _put(a: Component, ind: Any, v: object, mode: str = "raise") -> Indices:
    return _take(a, ind, mode=mode)


def _take_along(arr: Component, indices: Any, axis: int | None = -1) -> Indices:
    return _take(arr, indices, axis)


def _put_along(arr: Component, indices: Any, values: object, axis: int | None) -> Indices:
    return _take(arr, indices, axis)


def _delete(arr: Component, obj: Any, axis: int | None = None) -> Indices:
    return _take(arr, obj, axis)


def _compress(condition: Any, a: Component, axis: int | None = None, out: object = None) -> Indices:
    if len(condition) > _length(a, axis):
        yield np.flatnonzero(condition), _length(a, axis)


def _extract(condition: Any, arr: Component) -> Indices:
    return _compress(_as_index(condition).ravel(), arr)


_INDICES: dict[Function, Callable[..., Indices]] = {
    operator.getitem: _subscript,
    operator.setitem: _subscript,
    set_flat: _put,
    np.take: _take,
    np.put: _put,
    np.take_along_axis: _take_along,
    np.put_along_axis: _put_along,
    np.delete: _delete,
    np.compress: _compress,
    np.extract: _extract,
}


def _is_outside(indices: Any, least: int, length: int) -> bool:
    indices = _as_index(indices)
    if isinstance(indices, slice) or indices.dtype.kind == "b" or not indices.size:
        return False
    return int(indices.max()) >= length or int(indices.min()) < least


def is_out_of_range(function: Function, args: Any, kwargs: Kwargs) -> bool:
    """Whether a call has an index that NumPy would refuse."""
    method = function.__name__ if isinstance(getattr(function, "__self__", None), np.ufunc) else None
    if method == "reduceat":
        return _is_outside(args[1], 0, args[0].shape[args[2] if len(args) > 2 else kwargs.get("axis", 0)])
    if (find := _subscript if method == "at" else _INDICES.get(function)) is None:
        return False
    return any(_is_outside(indices, -length, length) for indices, length in find(*args, **kwargs))


def repeats_an_index(cupy: Any, function: Function, args: Any, kwargs: Kwargs) -> bool:
    """Whether an assignment may give one element several values, of which NumPy keeps the last."""
    if function not in (operator.setitem, set_flat, np.put, np.put_along_axis):
        return False
    named = by_name(function, args, kwargs)
    values: Any = args[2] if len(args) > 2 else named.get("v", named.get("values"))
    if not np.ndim(values):
        return False
    found = [each for each in _INDICES[function](*args, **kwargs) if not isinstance(each[0], slice | int)]
    if not any(np.ndim(indices) for indices, _ in found):
        return bool(named.get("mode", "raise") != "raise")
    places: Any = 0
    for indices, length in found:
        places = places * length + cupy.asarray(indices).astype(np.intp) % max(length, 1)
    axis = named.get("axis")
    places = np.sort(places.ravel()) if axis is None else np.moveaxis(np.sort(places, axis), axis, 0)
    return bool((places[1:] == places[:-1]).any())
