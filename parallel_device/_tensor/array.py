"""`Array`: the tensor of the one import, whose scalars are NumPy's own.

The full path knows only plain tensors. An op on `Array`s is given plain tensors that share their references, and its
results are then converted.
"""

import inspect
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._dispatch import trace_hook
from .._ir.types import Args, Function, Kwargs
from .._native.core import hooks
from .._runtime.imports import import_on_use
from .eager import view_rule
from .handle import Handle
from .host_escapes import is_watched
from .protocols.methods import Methods, eager_method
from .protocols.operators import Operators
from .tensor import ParallelTensor

if TYPE_CHECKING:
    from .._ir.trees import flatten
else:
    import_on_use(globals(), ".._ir.trees", "flatten")

_DEEPEST = 8
"""Of the lists among a call's arguments. One may hold itself."""


def _through_plain_tensors(name: str, function: Function | None = None) -> property:
    own: property = getattr(ParallelTensor, name)
    return property(eager_method(view_rule(function), own.fget), own.fset, doc=own.__doc__)  # type: ignore[type-var]


class Array(ParallelTensor):
    """A tensor that is always replicated, and means what a NumPy array does. ``parallel_device.numpy`` makes them.

    An op whose tensor operands are all Arrays gives Arrays. Where NumPy gives a scalar, it waits and gives NumPy's own,
    except while tracing or where a tape watches an operand.
    """

    __slots__ = ()
    mT = _through_plain_tensors("mT", np.matrix_transpose)
    real = _through_plain_tensors("real", np.real)
    imag = _through_plain_tensors("imag")
    base = _through_plain_tensors("base")

    def __repr__(self) -> str:
        shown = self._printable([0])
        return f"<Array {shown}>" if isinstance(shown, str) else repr(shown[0])


for _name, _method in (vars(Methods) | vars(Operators)).items():
    if inspect.isfunction(_method) and (_name.startswith("__") or not _name.startswith("_")):
        setattr(Array, _name, eager_method(None, _method))


def _sharing(kind: type[ParallelTensor], tensor: Handle) -> Any:
    """A tensor of another class, with the same reference."""
    other = kind.__new__(kind)
    other._device, other._ref = tensor._device, tensor._ref
    return other


def as_plain(thing: Any) -> Any:
    """The plain tensor that shares an `Array`'s reference. Anything else stays as it is."""
    return _sharing(ParallelTensor, thing) if type(thing) is Array else thing


def from_plain(thing: Any, gives_scalars: bool = True) -> Any:
    """The `Array` or NumPy scalar for a plain tensor that is replicated. Anything else stays as it is."""
    if type(thing) not in (ParallelTensor, Array) or not (thing._ref.lazy_meta or thing.is_replicated):
        return thing
    if gives_scalars and trace_hook.current() is None and thing._spec().scalar and not is_watched(thing):
        scalar = thing._constant("A scalar")
        return scalar[()] if isinstance(scalar, np.ndarray) else scalar
    thing._ref.is_array = True
    return thing if type(thing) is Array else _sharing(Array, thing)


def map_tensors(convert: Callable[[Handle], Any], thing: Any, depth: int = _DEEPEST) -> Any:
    """`thing` with the tensors in its tuples and lists converted. A list with none stays the same object."""
    if isinstance(thing, Handle):
        return convert(thing)
    if not depth or not (type(thing) in (tuple, list) or (isinstance(thing, tuple) and hasattr(thing, "_make"))):
        return thing
    items = [map_tensors(convert, item, depth - 1) for item in thing]
    return thing if all(map(operator.is_, items, thing)) else getattr(thing, "_make", type(thing))(items)


def call_on_plain_tensors(function: Function, args: Args, kwargs: Kwargs, gives_scalars: bool = True) -> Any:
    """``function(*args, **kwargs)`` for arguments among which there is an `Array`."""
    plain: dict[int, Handle] = {}
    originals: dict[int, Handle] = {}
    others: list[Handle] = []

    def given(tensor: Handle) -> Handle:
        if type(tensor) is not Array:
            others.append(tensor)
            return tensor
        if id(tensor) not in plain:
            plain[id(tensor)] = as_plain(tensor)
            originals[id(plain[id(tensor)])] = tensor
        return plain[id(tensor)]

    def returned(tensor: Handle) -> Any:
        if id(tensor) in originals:
            return originals[id(tensor)]
        return tensor if others else from_plain(tensor, gives_scalars)

    options = {name: map_tensors(given, value) for name, value in kwargs.items()}
    result = function(*[map_tensors(given, arg) for arg in args], **options)
    for array in originals.values():
        array._ref = plain[id(array)]._ref  # A write to a scalar replaces its reference.
    return map_tensors(returned, result)


def like_inputs(results: Any, inputs: Any) -> Any:
    """A tree of results, as `Array`s and NumPy scalars if the tensors in the tree of inputs are all `Array`s."""
    if {type(leaf) for leaf in flatten(inputs)[0] if isinstance(leaf, Handle)} != {Array}:
        return results
    leaves, structure = flatten(results)
    return structure.unflatten(map(from_plain, leaves))


hooks.array_type, hooks.call_on_plain_tensors = Array, call_on_plain_tensors
