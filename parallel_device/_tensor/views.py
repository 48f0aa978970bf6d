"""Ops that give views, as NumPy's would."""

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._dispatch.results import hold, known_spec
from .._ops.call import name_of
from .._ops.collectives import split_range
from .._ops.views import cached_outcome, outcome_of
from .._program.program import View
from .._program.spec import Spec
from .._program.template import PerDevice, leaves_of, per_device, substitute
from .apply import apply, materialize
from .handle import Handle
from .operands import concrete

if TYPE_CHECKING:
    from .tensor import ParallelTensor

_DEEPEST = 32
"""Beyond this many views of views, a step takes the next one, so that ``x = x[1:]`` in a loop stays linear."""


def _view(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> View:
    args, kwargs = concrete((tuple(args), kwargs))
    return View(function, tuple(args), kwargs, any(type(leaf) is PerDevice for leaf in leaves_of((args, kwargs))))


def take_view(tensor: Handle, function: Any, *args: Any, **kwargs: Any) -> "ParallelTensor":
    """``function(tensor, *args, **kwargs)``. Tensors among the other arguments are waited for."""
    if not kwargs and all(map(_is_plain, args)):
        return derive(tensor, View(function, args, kwargs), (function, args))
    return derive(tensor, _view(function, args, kwargs))


def _is_plain(arg: Any) -> bool:
    """Whether it is an axis or a shape that can serve as a key: 1.0 and True would be equal to 1."""
    return arg is None or type(arg) is int or (type(arg) is tuple and all(type(each) is int for each in arg))


def derive(tensor: Handle, view: View, frozen_key: Hashable = None) -> "ParallelTensor":
    """The result of a view op: a view or a copy, as NumPy's would be on each device."""
    device, parent = tensor._device, tensor._ref
    dispatcher, base = device._dispatcher, parent.get()
    outcome, spec = None, base.spec
    if spec is None or not (spec.laid_out and spec.regular):
        spec = known_spec(dispatcher, base)
    if spec is not None:
        outcome = outcome_of(view, spec) if frozen_key is None else cached_outcome(view, frozen_key, spec)
    result_spec = None if outcome is None else outcome.spec
    if outcome is None or outcome.shares is None or (len(base.path) >= _DEEPEST and any(outcome.shares)):
        name = name_of(view.function)
        result = device._wrap(materialize(device, name, base.seen_through(view, result_spec), result_spec))
        result._ref.leave_undecided(parent, lambda: view)
        return result
    if all(outcome.shares):
        result = device._wrap(base)
    else:
        result = device._wrap(
            materialize(device, name_of(view.function), base.seen_through(view, result_spec), result_spec)
        )
    result._ref.attach(dispatcher, parent, base, view, outcome)
    return result


def slice_by_tensors(tensor: Handle, key: tuple[Any, ...], spec: Spec | None) -> "ParallelTensor":
    """Indexing in which tensors may stand for integers. Whether that gives a view is settled only if it matters."""
    device = tensor._device
    result: ParallelTensor = apply(device, operator.getitem, (tensor, key), spec=spec)
    if spec is None or not spec.scalar:
        frozen = substitute(key, lambda leaf: frozen_copy(leaf) if isinstance(leaf, Handle) else leaf)

        def view() -> View | None:
            specs = [entry._spec() for entry in frozen if isinstance(entry, Handle)]
            is_basic = all(each.scalar and each.dtype.kind in "iu" for each in specs)
            return _view(operator.getitem, (frozen,), {}) if is_basic else None

        if any(isinstance(entry, Handle) and entry._known_spec() is None for entry in frozen):
            tensor._ref.forget_sources()
        result._ref.leave_undecided(tensor._ref, view)
    return result


def frozen_copy(tensor: Handle) -> "ParallelTensor":
    """A read-only tensor that keeps the value which `tensor` has now. It needs no worker."""
    result = tensor._device._wrap(hold(tensor._device._dispatcher, tensor._ref.get()))
    result._ref.writable = False
    return result


def sliced(tensor: Handle, axis: int, part: Any) -> "ParallelTensor":
    """The view ``tensor[:, ..., :, part]``, where `part` may differ between devices."""
    return take_view(tensor, operator.getitem, (slice(None),) * axis + (part,))


def common_ndim(tensor: Handle) -> int:
    shapes = tensor._spec().shapes
    if len(ranks := set(map(len, shapes))) > 1:
        raise ValueError(f"The components have different ranks, so there is no one shape: got {shapes}. Use .shapes.")
    return ranks.pop()


def array_split(ary: Handle, indices_or_sections: Any, axis: int = 0, *, equally: bool = False) -> list[Any]:
    axis = normalize_axis_index(axis, common_ndim(ary))
    lengths = [shape[axis] for shape in ary._spec().shapes]
    columns = (
        indices_or_sections.values if type(indices_or_sections) is PerDevice else [indices_or_sections] * len(lengths)
    )
    cuts = []
    for length, wanted in zip(lengths, columns):
        if np.iterable(wanted):
            cuts.append([slice(*pair) for pair in itertools.pairwise([0, *wanted, length])])
            continue
        count = int(wanted)
        if count <= 0:
            raise ValueError("number sections must be larger than 0.")
        if equally and length % count:
            raise ValueError(f"array split does not result in an equal division: {length} into {count}")
        cuts.append([split_range(length, count, index) for index in range(count)])
    if len(set(map(len, cuts))) > 1:
        raise ValueError(f"Every device must split into the same number of parts: got {list(map(len, cuts))}.")
    share = (lambda parts: PerDevice(tuple(parts))) if type(indices_or_sections) is PerDevice else per_device
    return [sliced(ary, axis, share(parts)) for parts in zip(*cuts)]


def split(ary: Handle, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    return array_split(ary, indices_or_sections, axis, equally=True)


def split_along(name: str, axis: int, least: int) -> Any:
    def split_fixed(ary: Handle, indices_or_sections: Any) -> list[Any]:
        if (ndim := common_ndim(ary)) < least:
            raise ValueError(f"{name} only works on arrays of {least} or more dimensions")
        return split(ary, indices_or_sections, min(axis, ndim - 1))

    return split_fixed


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    if x.ndim == 0:
        raise ValueError("Input array must be at least 1-d.")
    return tuple(np.moveaxis(x, axis, 0))


def at_least(function: Any, least: int) -> Any:
    """``atleast_1d`` and its kin."""

    def each(array: Handle) -> Any:
        spec = array._known_spec()
        return array if spec and min(map(len, spec.shapes)) >= least else take_view(array, function)

    return lambda *arrays: each(arrays[0]) if len(arrays) == 1 else tuple(map(each, arrays))


def broadcast_arrays(*args: Handle, subok: bool = False) -> tuple[Any, ...]:
    shapes = [np.broadcast_shapes(*column) for column in zip(*(arg._spec().shapes for arg in args))]
    return tuple(
        arg if list(arg._spec().shapes) == shapes else take_view(arg, np.broadcast_to, per_device(shapes))
        for arg in args
    )
