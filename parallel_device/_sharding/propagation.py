"""The table of rules, and the two ways in which most rules turn a call on whole arrays into one on parts."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._api.collectives import all_reduce
from .._ir.types import Args, Function, Kwargs
from .._runtime.fallback import Declined, require
from .._tensor.handle import Handle
from .._tensor.operands import as_array
from .._tensor.plain_tensors import as_plain, from_plain
from . import moves
from .array import is_split, joined, parts_of, whole_of
from .spans import EMPTY, Split, even_spans, even_split, filled, is_large, most_even

F = TypeVar("F", bound=Function)
Labels = Sequence[Hashable]
"""A name for each axis of an operand or a result, as in the subscripts of ``einsum``."""


class SplitRule(NamedTuple):
    """How a function runs on split arrays. A call that does not fit the rule's signature is declined."""

    apply: Function
    """Takes the function, and then its arguments."""
    may_grow: bool
    """Whether to try it with no split operand too, since small operands can give a large result."""


RULES: dict[object, SplitRule] = {}
"""By function. ``"ufunc"`` and ``"ufunc.reduce"`` stand for those of any ufunc."""


def splits(*functions: object, may_grow: bool = False) -> Callable[[F], F]:
    """Make the decorated function the rule of these."""

    def define(apply: F) -> F:
        RULES.update(dict.fromkeys(functions, SplitRule(apply, may_grow)))
        return apply

    return define


_signature = functools.cache(inspect.signature)


def apply_if_it_fits(apply: Function, first: object, args: Args, kwargs: Kwargs) -> Any:
    """``apply(first, *args, **kwargs)``. Raises `Declined` if it does not take those arguments."""
    try:
        _signature(apply).bind(first, *args, **kwargs)
    except TypeError:
        raise Declined from None
    return apply(first, *args, **kwargs)


def has_axes(thing: Any) -> bool:
    return isinstance(thing, Handle | np.ndarray) and thing.ndim > 0


def as_operand(thing: Any) -> Any:
    """A number or a sequence as an array."""
    return thing if isinstance(thing := as_array(thing), Handle) else np.asarray(thing)


def device_of(operands: Sequence[object]) -> Any:
    device = next((each._device for each in operands if isinstance(each, Handle)), None)
    require(device is not None)
    return device


def _lengths(operands: Sequence[Any], labels: Sequence[Labels]) -> dict[Hashable, int]:
    """The length of each label, after broadcasting."""
    lengths: dict[Hashable, int] = {}
    for x, own in zip(operands, labels):
        for label, length in zip(own, x.shape):
            if lengths.get(label, 1) == 1:
                lengths[label] = length
            elif length not in (1, lengths[label]):
                shapes = " ".join([str(each.shape) for each in operands])
                raise ValueError(f"operands could not be broadcast together with shapes {shapes}")
    return lengths


def _axis_of(label: Hashable, length: int, x: Any, own: Labels) -> int | None:
    """The axis of an operand that has a label, unless it has none or is broadcast along it."""
    return own.index(label) if label in own and x.shape[own.index(label)] == length else None


def local_parts(device: Any, x: Any, axis: int | None, split: Split) -> Any:
    """What each device needs of an operand whose `axis` goes with the axis of `split`."""
    if axis is None:
        return whole_of(x)
    parts = parts_of(x, wanted := Split(axis, split.spans), device)
    if not (is_split(x) and x.dtype.kind == "c" and x._split != wanted and min(x.strides) < 0):
        return parts
    # NumPy's complex products round differently on negative strides, which moving the data has lost.
    backwards = tuple([each for each, stride in enumerate(x.strides) if stride < 0])
    return np.flip(np.flip(parts, backwards).copy(), backwards)


def by_labels(
    call: Function, operands: Sequence[Any], labels: Sequence[Labels], result: Labels, whole: Collection[Hashable] = ()
) -> Any:
    """``call(*operands)``, split along the label that moves least. A label that `result` lacks is summed over.

    The labels in `whole` cannot be split.
    """
    device, lengths = device_of(operands), _lengths(operands, labels)
    shape, count = tuple([lengths[label] for label in result]), len(device)
    itemsize = max([x.dtype.itemsize for x in operands])
    split_operands = [(x, own) for x, own in zip(operands, labels) if is_split(x)]

    def bytes_moved(label: Hashable) -> int:
        moved = 0 if label in result else math.prod(shape) * itemsize * count
        for x, own in split_operands:
            axis = _axis_of(label, lengths[label], x, own)
            moved += x.nbytes * (count if axis is None else axis != x._split.axis)
        return moved

    is_growing = is_large(shape, itemsize) and all([x.size < math.prod(shape) for x, _ in split_operands])
    require(all(lengths.values()) and (split_operands or is_growing))
    present = [own[x._split.axis] for x, own in split_operands]
    preferred = [result[even_split(shape, count).axis]] if shape else []
    candidates = [label for label in dict.fromkeys([*present, *preferred, *lengths]) if label not in whole]
    if is_growing:
        candidates = [label for label in candidates if lengths[label] >= count] or candidates
    require(candidates)
    label = min(candidates, key=bytes_moved)
    axes = [_axis_of(label, lengths[label], x, own) for x, own in zip(operands, labels)]
    found = [x._split.spans for x, axis in zip(operands, axes) if is_split(x) and x._split.axis == axis]
    spans = most_even(found) if found else None
    if spans is None or (is_growing and EMPTY in spans):
        spans = even_spans(lengths[label], count)
    split = Split(result.index(label) if label in result else 0, spans)
    made = call(*[local_parts(device, x, axis, split) for x, axis in zip(operands, axes)])
    if label not in result:
        return summed(made)
    return tuple([joined(each, split) for each in made]) if isinstance(made, tuple) else joined(made, split)


def summed(partial: Any) -> Any:
    """The sum of the devices' results, in their own dtype."""
    total = all_reduce(partial)
    return total if total.dtype == partial.dtype else total.astype(partial.dtype)


def along(call: Function, x: Any, axes: Collection[int], drops_axes: bool = False, needs_entries: bool = True) -> Any:
    """``call(x)``, for a call that needs all of some axes, and treats each place on the others alike.

    If `x` is split along one of those axes, it is first split along another. The result may have new axes in front.
    With `needs_entries`, a device with an empty part works on a copy of another's entries, and drops the result.
    """
    require(is_split(x))
    split, is_moved = x._split, x._split.axis in axes
    if is_moved:
        others = [axis for axis, length in enumerate(x.shape) if axis not in axes and length > 1]
        require(others)
        split = even_split(x.shape, len(x._device), others)
    is_padded = needs_entries and EMPTY in split.spans
    made = call(parts_of(x, Split(split.axis, filled(split.spans)) if is_padded else split))
    later = [axis for axis in range(split.axis, x.ndim) if not (drops_axes and axis in axes)]
    split = Split(len(made.shapes[0]) - len(later), split.spans)
    if is_padded:
        made = moves.cut(made, split.axis, [(0, stop - start) for start, stop in split.spans])
    result = joined(made, split)
    return from_plain(whole_of(result)) if is_moved and not is_large(result.shape, result.itemsize) else result


def plain_call(function: Function, *args: Any, **kwargs: Any) -> Any:
    """A call on parts, whose other arguments may hold `Array`s that every device needs."""
    return function(*map(as_plain, args), **{name: whole_of(value) for name, value in kwargs.items()})
