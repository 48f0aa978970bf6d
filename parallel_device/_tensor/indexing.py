"""``x[key]`` and ``x[key] = value``."""

import operator
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._ops.indexing import check_assignable, indexed_form
from .._program.program import View
from .._program.spec import Form, Spec, form_of, spec_of
from .._program.template import leaves_of, substitute
from .apply import apply
from .handle import Handle
from .operands import as_array, host_array, is_array_like, target
from .views import derive, slice_by_tensors
from .writes import assign, converted, write

if TYPE_CHECKING:
    from .tensor import ParallelTensor

_BOUNDS = (int, type(None))


def _frozen(entries: tuple[Any, ...]) -> tuple[Hashable, ...] | None:
    """A hashable form of a basic index, or `None` if it is not plainly one."""
    frozen = []
    for entry in entries:
        kind = type(entry)
        if kind is slice:
            entry = entry.start, entry.stop, entry.step
            if not (type(entry[0]) in _BOUNDS and type(entry[1]) in _BOUNDS and type(entry[2]) in _BOUNDS):
                return None
        elif kind is not int and entry is not None and entry is not Ellipsis:
            return None
        frozen.append(entry)
    return tuple(frozen)


def _tidy(entry: Any) -> Any:
    """An entry of an index as an int, a slice, `None`, ``...``, an array or a tensor."""
    if entry is None or entry is Ellipsis or isinstance(entry, Handle):
        return entry
    if isinstance(entry, slice):
        return substitute(entry, lambda end: end if end is None or isinstance(end, Handle) else operator.index(end))
    if isinstance(entry, list | tuple | range):
        array = as_array(entry)
        return array if isinstance(array, Handle) or array.size else array.astype(np.intp)
    if isinstance(entry, bool | np.bool) or is_array_like(entry):
        return host_array(entry)
    try:
        return operator.index(entry)
    except TypeError:
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean arrays "
            f"are valid indices: got {type(entry).__name__}"
        ) from None


def _is_fields(key: Any) -> bool:
    return isinstance(key, str) or (type(key) is list and bool(key) and all(isinstance(name, str) for name in key))


def _parse(key: Any) -> tuple[tuple[Any, ...], tuple[Hashable, ...] | None]:
    entries = tuple(key) if isinstance(key, tuple) else (key,)
    frozen = _frozen(entries)
    if frozen is None:
        entries = tuple(map(_tidy, entries))
        frozen = _frozen(entries)
    return entries, frozen


def _selected(tensor: Handle, entries: tuple[Any, ...]) -> Spec | None:
    """The spec of ``tensor[entries]``, if it can be told without waiting. Raises NumPy's IndexError."""
    specs = {id(leaf): leaf._known_spec() for leaf in (tensor, *leaves_of(entries)) if isinstance(leaf, Handle)}
    if None in specs.values():
        return None
    found: dict[Hashable, Form | None] = {}
    forms = []
    for index in range(len(tensor._device)):
        here = {place: spec.forms[index] for place, spec in specs.items() if spec is not None}
        case = tuple(here.values())
        if case not in found:
            key = substitute(entries, lambda leaf: here.get(id(leaf), leaf))  # noqa: B023
            found[case] = indexed_form(here[id(tensor)], key)
        forms.append(found[case])
    return None if None in forms else spec_of([form for form in forms if form is not None])


def _may_be_integer(entry: Any) -> bool:
    if not isinstance(entry, Handle):
        return not isinstance(entry, np.ndarray)
    spec = entry._known_spec()
    return spec is None or (spec.scalar and spec.dtype.kind in "iu")


def getitem(tensor: Handle, key: Any) -> "ParallelTensor":
    if _is_fields(key):
        return derive(tensor, View(operator.getitem, (key[:],), {}))
    entries, frozen = _parse(key)
    if frozen is not None:
        return derive(tensor, View(operator.getitem, (entries,), {}), frozen)
    spec = _selected(tensor, entries)
    if all(map(_may_be_integer, entries)):
        if spec is not None:
            spec = spec_of([form._replace(strides=None if form.shape else ()) for form in spec.forms])
        return slice_by_tensors(tensor, entries, spec)
    result: ParallelTensor = apply(tensor._device, operator.getitem, (tensor, entries), spec=spec)
    return result


def check_fits(value: Any, selected: Spec | None) -> None:
    """Raise if it can be told that `value` does not broadcast to what an index selects."""
    if selected is not None and (known := value._known_spec() if isinstance(value, Handle) else value) is not None:
        shapes = known.shapes if isinstance(known, Spec) else [np.shape(known)] * len(selected.shapes)
        for shape, selection in set(zip(shapes, selected.shapes)):
            check_assignable(shape, selection)


def _check_element(selected: Spec, value: Any) -> None:
    """NumPy broadcasts into a view, but into one element it wants a scalar."""
    if selected.shapes[0] or selected.dtype.kind not in "iufc":
        return
    spec = value._known_spec() if isinstance(value, Handle) else spec_of([form_of(value)])
    if spec is not None and spec.shapes[0]:
        np.empty((), selected.dtype)[()] = np.broadcast_to(0, spec.shapes[0])


def setitem(tensor: Handle, key: Any, value: Any) -> None:
    marked = target(tensor)
    if _is_fields(key):
        return assign(getitem(tensor, key), value)
    entries, frozen = _parse(key)
    if frozen is not None:
        if is_bare := Ellipsis not in entries:  # With it, even one element is a view.
            entries, frozen = (*entries, ...), (*frozen, ...)
        view = derive(tensor, View(operator.getitem, (entries,), {}), frozen)
        if is_bare and isinstance(value, Handle | np.ndarray):
            _check_element(view._spec(), value)
        return assign(view, value)
    spec = _selected(tensor, entries)
    value = converted(value, tensor._spec().dtype)
    check_fits(value, spec)
    touched = None if spec is None else spec.total
    return write(tensor._device, operator.setitem, (marked, entries, value), {}, touched=touched)


def check_index(tensor: Handle, key: Any) -> tuple[tuple[Any, ...], Spec | None]:
    """The entries of an index and what it selects, having raised what can be told to be wrong with it."""
    entries, frozen = _parse(key)
    if frozen is None:
        return entries, _selected(tensor, entries)
    view = derive(tensor, View(operator.getitem, (entries if Ellipsis in entries else (*entries, ...),), {}))
    return entries, view._known_spec()
