"""Running the full path, which knows only plain tensors, for `Array`s.

It is given plain tensors that share their references, and its results are then converted.
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._dispatch import trace_hook
from .._ir.types import Args, Function, Kwargs
from .._native.core import hooks
from .._runtime.imports import import_on_use
from .handle import Handle
from .host_escapes import is_watched

if TYPE_CHECKING:
    from .._ir.trees import flatten
else:
    import_on_use(globals(), ".._ir.trees", "flatten")

DEEPEST = 32
"""Of the lists among a call's arguments. One may hold itself."""


def is_array(thing: object) -> bool:
    return issubclass(type(thing), hooks.array_type)


def is_split(thing: object) -> bool:
    """Whether `thing` is a `SplitArray`, the only subclass of `Array`."""
    return type(thing) is not hooks.array_type and is_array(thing)


def _sharing(kind: Any, tensor: Handle) -> Any:
    """A tensor of another class, with the same reference."""
    other = kind.__new__(kind)
    other._device, other._ref = tensor._device, tensor._ref
    return other


def as_plain(thing: Any) -> Any:
    """The plain tensor that shares an `Array`'s reference. Anything else stays as it is."""
    return _sharing(hooks.tensor_type, thing) if is_array(thing) else thing


def from_plain(thing: Any, gives_scalars: bool = True) -> Any:
    """The `Array` or NumPy scalar for a plain tensor that is replicated. Anything else stays as it is."""
    if type(thing) not in (hooks.tensor_type, hooks.array_type) or not thing.is_replicated:
        return thing
    if gives_scalars and trace_hook.current() is None and thing._spec().scalar and not is_watched(thing):
        scalar = thing._constant("A scalar")
        return scalar[()] if isinstance(scalar, np.ndarray) else scalar
    thing._ref.is_array = True
    return thing if is_array(thing) else _sharing(hooks.array_type, thing)


def map_tensors(convert: Callable[[Handle], Any], thing: Any, depth: int = DEEPEST) -> Any:
    """`thing` with the tensors in its tuples and lists converted. A list with none stays the same object."""
    if isinstance(thing, Handle):
        return convert(thing)
    if not depth or not (type(thing) in (tuple, list) or (isinstance(thing, tuple) and hasattr(thing, "_make"))):
        return thing
    if not any([issubclass(kind, (Handle, tuple, list)) for kind in set(map(type, thing))]):
        return thing
    items = [map_tensors(convert, item, depth - 1) for item in thing]
    return thing if all(map(operator.is_, items, thing)) else getattr(thing, "_make", type(thing))(items)


def call_on_plain_tensors(function: Function, args: Args, kwargs: Kwargs, gives_scalars: bool = True) -> Any:
    """``function(*args, **kwargs)`` for arguments among which there is an `Array`."""
    plain: dict[int, Handle] = {}
    originals: dict[int, Handle] = {}
    others: list[Handle] = []

    def given(tensor: Handle) -> Any:
        if is_split(tensor):
            return _sharing(hooks.tensor_type, tensor)
        if not is_array(tensor):
            others.append(tensor)
            return tensor
        if id(tensor) not in plain:
            plain[id(tensor)] = as_plain(tensor)
            originals[id(plain[id(tensor)])] = tensor
        return plain[id(tensor)]

    def returned(tensor: Handle) -> Any:
        if id(tensor) in originals:
            return originals[id(tensor)]
        if others:
            return tensor
        if (ref := tensor._ref).parent is not None:
            top = ref.top()
            sources = [each for each in originals.values() if each._ref.top() is top]
            ref.owner = None if not sources else sources[0] if sources[0]._ref is top else sources[0]._ref.owner
        return from_plain(tensor, gives_scalars)

    options = {name: map_tensors(given, value) for name, value in kwargs.items()}
    result = function(*[map_tensors(given, arg) for arg in args], **options)
    for array in originals.values():
        array._ref = plain[id(array)]._ref  # A write to a scalar replaces its reference.
    return map_tensors(returned, result)


def like_inputs(results: Any, inputs: Any) -> Any:
    """A tree of results, as `Array`s and NumPy scalars if the tensors in the tree of inputs are all `Array`s."""
    if {is_array(leaf) for leaf in flatten(inputs)[0] if isinstance(leaf, Handle)} != {True}:
        return results
    leaves, structure = flatten(results)
    return structure.unflatten(map(from_plain, leaves))
