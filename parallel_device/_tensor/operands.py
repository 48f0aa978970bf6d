"""Conversion of arguments to the inputs of an op. Host data is snapshotted here."""

import array as stdlib_array
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._dispatch.dispatcher import Dispatcher
from .._dispatch.results import on_host, read, spec_of_value
from .._dispatch.value import Value
from .._ir.layout import read_only
from .._ir.metadata import meta_of, spec_of
from .._ir.template import Operand, PerDevice, leaves_of, substitute
from .._ir.types import Array
from .._ops.callables import plain
from .._ops.quantities import refuse_unit
from .._runtime.buffer_pool import retrying_pure
from .._runtime.step import Storage
from .handle import DeviceCore, Flat, Handle
from .host_escapes import check_escape
from .reference import Reference

_DLPACK_CPU = 1
_CONSTANTS = frozenset({int, float, bool, complex, str, bytes, type(None), type(...), type})


def is_array_like(thing: object) -> bool:
    """Whether `thing` is host data other than a scalar or a plain sequence."""
    if isinstance(thing, np.ndarray | memoryview | bytearray | stdlib_array.array):
        return True
    return not isinstance(thing, np.generic | type | Handle) and (
        hasattr(thing, "__array__") or hasattr(thing, "__dlpack__") or hasattr(thing, "__array_interface__")
    )


def host_array(data: Any) -> Array:
    """Host data as a plain array, which may share its memory. A quantity with a unit is refused."""
    refuse_unit(data)
    if isinstance(data, np.ndarray):
        return plain(data)
    array = _from_producer(data) if hasattr(data, "__dlpack__") else np.asanyarray(data)
    if array.dtype.hasobject and hasattr(data, "toarray"):
        raise TypeError(f"A tensor is dense, so a {type(data).__name__} cannot be a component. Pass its toarray().")
    return plain(array)


def _from_producer(data: Any) -> Array:
    """A DLPack producer as an array. NumPy's conversion is tried first: DLPack lacks nulls, times and small floats."""
    refusal = None
    if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
        try:
            array: Array = np.asanyarray(data)
            return array
        except Exception as error:  # An array on another device refuses, and can still be exported.
            refusal = error
    if not (hasattr(data, "is_neg") and data.is_neg()):  # PyTorch would export it without its sign.
        try:
            is_near = data.__dlpack_device__()[0] == _DLPACK_CPU
            return np.from_dlpack(data) if is_near else np.from_dlpack(data, device="cpu")
        except Exception as error:
            refusal = refusal or error
    kind = type(data)
    raise TypeError(f"NumPy cannot read the values of this {kind.__module__}.{kind.__name__}: {refusal}") from refusal


def snapshot(dispatcher: Dispatcher, array: Array, copy: bool = True) -> Array:
    """A dense copy that nobody else can change, or a borrowed view that the library will not write."""
    array = retrying_pure(dispatcher.backend.snapshot, array, copy)
    return array if copy else read_only(array)


def host_value(dispatcher: Dispatcher, arrays: Sequence[Array], *, replicated: bool, copied: bool = True) -> Value:
    """A value made of snapshots, one per device. Devices other than CPUs fetch theirs on first use."""
    storage = Storage(list(map(dispatcher.backend.placed, arrays)))
    distinct = arrays[:1] if replicated else arrays
    if copied:
        storage.snapshot_bytes = sum(array.nbytes for array in distinct)
    metas = [meta_of(array) for array in distinct]
    return Value(storage, spec_of(metas * len(arrays) if replicated else metas), replicated)


def replicated_snapshot(dispatcher: Dispatcher, data: object) -> Value:
    return host_value(dispatcher, [snapshot(dispatcher, host_array(data))] * dispatcher.count, replicated=True)


def has_tensor(template: object) -> bool:
    return any(isinstance(leaf, Handle) for leaf in leaves_of(template))


def as_array(thing: Any) -> Any:
    """A sequence as the array that NumPy would make of it: a tensor if it holds any."""
    if not isinstance(thing, list | tuple | range):
        return thing.copy() if isinstance(thing, Flat) else thing
    if not holds_tensors(thing):
        return np.asarray(thing)
    items: list[Any] = [item if isinstance(item, Handle) else host_array(item) for item in map(as_array, thing)]
    return np.stack(items)


def holds_tensors(sequence: Sequence[Any]) -> bool:
    """Whether a sequence that will become one array holds a tensor. Raises if it holds a quantity with a unit."""
    leaves = leaves_of(sequence if type(sequence) in (list, range) else tuple(sequence))
    if set(map(type, leaves)) <= _CONSTANTS:
        return False
    for leaf in leaves:
        if not isinstance(leaf, Handle | np.generic):
            refuse_unit(leaf)
    return any(isinstance(leaf, Handle) for leaf in leaves)


def concrete(template: Any) -> Any:
    """An argument with its arrays and tensors as Python numbers and lists. Waits for the tensors."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, Handle):
            return leaf.tolist() if isinstance(leaf, np.ndarray) else leaf
        check_escape(leaf, "An argument that is read on the host")
        dispatcher, value = leaf._device._dispatcher, leaf._ref.get()
        parts = read(dispatcher, [value], [0] if value.replicated else None)
        numbers = [on_host(dispatcher, part, index).tolist() for index, (part,) in enumerate(parts)]
        return numbers[0] if value.replicated else PerDevice(tuple(numbers))

    return substitute(template, convert)


class Target(NamedTuple):
    """Marks, among an op's arguments, a tensor that the op writes."""

    tensor: Handle


class Capture:
    """A callback for `substitute` that replaces each array by an `Operand`, and collects the arrays' values."""

    def __init__(self, device: DeviceCore) -> None:
        self.device = device
        self.dispatcher = device._dispatcher
        self.values: list[Value] = []
        self.targets: list[tuple[int, Reference]] = []
        self.varies = False
        """Whether some constant differs between the devices."""

    def add(self, value: Value) -> Operand:
        self.values.append(value)
        return Operand(len(self.values) - 1)

    def __call__(self, leaf: Any) -> Any:
        kind = type(leaf)
        if kind in _CONSTANTS:
            return leaf
        if isinstance(leaf, Handle):
            return self.add(leaf._value_on(self.device))
        if kind is Target:
            operand = self.add(leaf.tensor._value_on(self.device))
            self.targets.append((operand.position, leaf.tensor._ref.holder()))
            return operand
        if kind is PerDevice:
            self.varies = True
        elif isinstance(leaf, Flat):
            return self(leaf.copy())
        elif isinstance(leaf, np.void):
            return leaf.copy()
        elif isinstance(leaf, tuple | list | deque):
            return substitute(tuple(leaf), self)
        elif is_array_like(leaf):
            return self.add(replicated_snapshot(self.dispatcher, leaf))
        return leaf


def target(tensor: Handle) -> Target:
    """Mark a tensor as written, or raise as NumPy does if it cannot be. Waits if its metadata is not known yet."""
    dispatcher = tensor._device._dispatcher
    if not tensor._ref.resolve_views(dispatcher):
        raise ValueError("assignment destination is read-only")
    value = tensor._ref.get()
    if (value.spec or spec_of_value(dispatcher, value)).scalar:
        raise TypeError(
            "This tensor is a scalar, as NumPy's result would be, and scalars cannot be written. "
            "Make an array of it with dev.numpy.array(x)."
        )
    return Target(tensor)
