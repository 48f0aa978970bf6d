"""Ops that give views, as NumPy's would."""

import functools
import itertools
import operator
import weakref
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._dispatch import trace_hook
from .._dispatch.results import hold, known_spec
from .._ir.metadata import TensorSpec
from .._ir.program import View, view_of
from .._ir.template import PerDevice, leaves_of, per_device, substitute
from .._ir.types import Args, Function, Kwargs
from .._native.core import try_call
from .._ops.callables import name_of
from .._ops.views import outcome_of
from .._runtime.imports import import_on_use
from .apply import apply, materialize
from .eager import view_rule
from .handle import Handle, Tensor
from .operands import Capture, concrete
from .reference import DEEPEST, Key, Reference
from .view_folding import fold_views

if TYPE_CHECKING:
    from .._collectives.arithmetic import split_range
else:
    import_on_use(globals(), ".._collectives.arithmetic", "split_range")


def _view(function: Function, args: Args, kwargs: Kwargs) -> View:
    args, kwargs = concrete((args, kwargs))
    return view_of(function, args, kwargs, any(type(leaf) is PerDevice for leaf in leaves_of((args, kwargs))))


@functools.lru_cache(maxsize=1024)
def _plain_view(function: Function, args: Args) -> View:
    return view_of(function, args, {})


def take_view(tensor: Tensor, function: Function, *args: object, **kwargs: object) -> Tensor:
    """The view ``function(tensor, *args, **kwargs)``. Waits for any tensors among the other arguments."""
    is_plain = not kwargs and all(map(_is_plain, args))
    if is_plain and (view := try_call(tensor._device, view_rule(function), (tensor, *args), {})) is not None:
        return view  # type: ignore[no-any-return]
    return derive(tensor, _plain_view(function, args) if is_plain else _view(function, args, kwargs))


def _is_plain(arg: object) -> bool:
    """Whether `arg` is an axis or a shape that is safe as a cache key: 1.0 and True would be equal to 1."""
    return arg is None or type(arg) is int or (type(arg) is tuple and {int}.issuperset(map(type, arg)))


def derive(tensor: Tensor, view: View) -> Tensor:
    """The result of a view op: a view or a copy, as NumPy's would be on each device."""
    fold_views(tensor)
    device, parent = tensor._device, tensor._ref
    dispatcher, base = device._dispatcher, parent.get()
    if (spec := base.spec) is None or not (spec.laid_out and spec.regular):
        spec = known_spec(dispatcher, base)
    outcome = None if spec is None else outcome_of(view, spec)
    shares, spec = (None, None) if outcome is None else (outcome.shares, outcome.spec)
    if shares and len(base.path) >= DEEPEST and any(shares):
        shares = None
    if outcome is not None and shares is not None and all(shares):
        result: Any = device._wrap(base.seen_through(view, spec))
        ref = result._ref
        ref.view, ref.writable = view, outcome.writable and parent.writable
        ref.depth, ref.parent = parent.depth + 1, parent
        return result  # type: ignore[no-any-return]
    if shares and any(shares):
        parent.top().has_mixed = True  # From now on, a write by another thread must make a new value, to be seen.
    result = device._wrap(materialize(device, name_of(view.function), base.seen_through(view, spec), spec))
    if outcome is None or shares is None:
        result._ref.leave_undecided(parent, view)
    else:
        result._ref.attach(dispatcher, parent, base, view, outcome)
    return result  # type: ignore[no-any-return]


def resolved_reference(tensor: Handle) -> Reference:
    """A tensor's reference, once it is known which tensors share its memory. May wait."""
    tensor._ref.resolve_views(tensor._device._dispatcher)
    return tensor._ref


def slice_by_tensors(tensor: Tensor, key: Args, spec: TensorSpec | None) -> Tensor:
    """``tensor[key]`` where tensors in `key` may be integers. Whether it is a view is decided only when needed."""
    fold_views(tensor)
    result: Tensor = apply(tensor._device, operator.getitem, (tensor, key), spec=spec)
    if spec is None or not spec.scalar:
        frozen = substitute(key, lambda leaf: frozen_copy(leaf) if isinstance(leaf, Handle) else leaf)
        device, parent, watched = tensor._device, tensor._ref, weakref.ref(result._ref)

        def view() -> View | None:
            specs = [entry._spec() for entry in frozen if isinstance(entry, Handle)]
            if not all(each.scalar and each.dtype.kind in "iu" for each in specs):
                return None
            if (trace := trace_hook.current()) is None or (ref := watched()) is None or not trace.owns(ref):
                return _view(operator.getitem, (frozen,), {})
            capture = Capture(device)
            ref.mirror(device._dispatcher, parent, Key(substitute(frozen, capture), capture.values))
            return None

        if any(isinstance(entry, Handle) and entry._known_spec() is None for entry in frozen):
            tensor._ref.forget_sources()
        result._ref.leave_undecided(tensor._ref, view)
    return result


def frozen_copy(tensor: Tensor) -> Tensor:
    """A read-only tensor that keeps the value which `tensor` has now. It needs no worker."""
    result = cast(Tensor, tensor._device._wrap(hold(tensor._device._dispatcher, tensor._ref.get())))
    result._ref.writable = False
    return result


def sliced(tensor: Tensor, axis: int, part: object) -> Tensor:
    """The view ``tensor[:, ..., :, part]``, where `part` may differ between devices."""
    return take_view(tensor, operator.getitem, (slice(None),) * axis + (part,))


def common_ndim(tensor: Handle) -> int:
    shapes = tensor._spec().shapes
    if len(ranks := set(map(len, shapes))) > 1:
        raise ValueError(f"The components have different ranks, so there is no one shape: got {shapes}. Use .shapes.")
    return ranks.pop()


def _split(ary: Handle, function: Function, indices_or_sections: Any, axis: int = 0) -> list[Handle]:
    axis = normalize_axis_index(axis, common_ndim(ary))
    lengths = [shape[axis] for shape in ary._spec().shapes]
    varies = type(indices_or_sections) is PerDevice
    columns = indices_or_sections.values if varies else [indices_or_sections] * len(lengths)
    cuts = []
    for length, wanted in zip(lengths, columns):
        if np.iterable(wanted):
            cuts.append([slice(*pair) for pair in itertools.pairwise([0, *wanted, length])])
            continue
        count = int(wanted)
        if count <= 0:
            raise ValueError("number sections must be larger than 0.")
        if function is not np.array_split and length % count:
            raise ValueError(f"array split does not result in an equal division: {length} into {count}")
        cuts.append([split_range(length, count, index) for index in range(count)])
    if len(set(map(len, cuts))) > 1:
        raise ValueError(f"Every device must split into the same number of parts: got {list(map(len, cuts))}.")
    return [sliced(ary, axis, PerDevice(parts) if varies else per_device(parts)) for parts in zip(*cuts)]


def _split_along(axis: int, least: int, ary: Handle, function: Function, indices_or_sections: object) -> list[Handle]:
    if (ndim := common_ndim(ary)) < least:
        raise ValueError(f"{function.__name__} only works on arrays of {least} or more dimensions")
    return _split(ary, function, indices_or_sections, min(axis, ndim - 1))


def _unstack(x: Any, _: Function, /, *, axis: int = 0) -> Args:
    if x.ndim == 0:
        raise ValueError("Input array must be at least 1-d.")
    return tuple(np.moveaxis(x, axis, 0))


def _at_least(least: int, array: Handle, function: Function, *others: Handle) -> object:
    if others:
        return tuple(_at_least(least, each, function) for each in (array, *others))
    spec = array._known_spec()
    return array if spec and min(map(len, spec.shapes)) >= least else take_view(array, function)


def broadcast_arrays(*args: Handle) -> Args:
    shapes = [np.broadcast_shapes(*column) for column in zip(*(arg._spec().shapes for arg in args))]
    shape = per_device(shapes)
    return tuple(arg if list(arg._spec().shapes) == shapes else take_view(arg, np.broadcast_to, shape) for arg in args)


COMPOSED: dict[Function, Function] = {
    **dict.fromkeys([np.array_split, np.split], _split),
    np.hsplit: functools.partial(_split_along, 1, 1),
    np.vsplit: functools.partial(_split_along, 0, 2),
    np.dsplit: functools.partial(_split_along, 2, 3),
    np.unstack: _unstack,
    np.atleast_1d: functools.partial(_at_least, 1),
    np.atleast_2d: functools.partial(_at_least, 2),
    np.atleast_3d: functools.partial(_at_least, 3),
    np.broadcast_arrays: lambda first, _, *others, subok=False: broadcast_arrays(first, *others),
}
"""Handlers of NumPy's functions that return several views, or their own argument. Each is called like `take_view`."""
