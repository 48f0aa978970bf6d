"""Moving trees of arrays between the host and the devices."""

import itertools
import operator
from collections.abc import Callable, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._collectives.arithmetic import AllGather, split_range
from .._dispatch import tape_hook
from .._dispatch.results import hold, on_host, read
from .._dispatch.value import Request, Value
from .._ir.layout import along, overlaps_itself
from .._ir.metadata import common_dtype, describe, listing, spec_of
from .._ir.program import Instruction
from .._ir.template import PerDevice
from .._ir.trees import flatten, is_number_list
from .._ir.types import Function
from .._native.core import try_unwrap
from .._ops.callables import pick
from .._ops.retry import retrying
from .._runtime.imports import import_on_use
from .._runtime.step import Storage, Unplaced
from .._tensor.apply import apply, materialize
from .._tensor.handle import DeviceCore, Handle
from .._tensor.host_escapes import is_watched
from .._tensor.operands import host_array, host_value, snapshot
from .._tensor.plain_tensors import as_plain, from_plain, is_split
from .._tensor.views import frozen_copy, sliced

if TYPE_CHECKING:
    from .._sharding.placement import join_parts, shard_split
    from .collectives import dispatch_collective
else:
    import_on_use(globals(), ".._sharding.placement", "join_parts shard_split")
    import_on_use(globals(), ".collectives", "dispatch_collective")


def map_leaves(device: DeviceCore, tree: object, place: Callable[[Any], Any]) -> Any:
    device._dispatcher.check_open()
    leaves, structure = flatten(tree, is_number_list)
    return structure.unflatten([place(leaf) for leaf in leaves])


def _place(device: DeviceCore, value: Value) -> Any:
    """A tensor for host data. Devices other than CPUs copy the data now if idle, and otherwise when they need it."""
    dispatcher = device._dispatcher
    if Unplaced in map(type, value.storage.parts) and not dispatcher.in_flight:
        value = materialize(device, "place", value, value.spec)
    return device._wrap(value)


def _own_replicated(device: DeviceCore, tensor: Handle, verb: str) -> Any:
    """`tensor`, checked to be replicated and on `device`, and as a 0-d array if it acts as a scalar."""
    tensor._value_on(device)
    tensor._replicated_value(f"{verb}()")
    tensor = as_plain(tensor)
    return tensor[...] if tensor._spec().scalar else tensor


def replicate(device: DeviceCore, leaf: Any, copy: bool) -> Any:
    dispatcher = device._dispatcher
    if isinstance(leaf, Handle):
        return _own_replicated(device, leaf, "replicate").copy("K")
    array = snapshot(dispatcher, host_array(leaf), copy)
    return _place(device, host_value(dispatcher, [array] * dispatcher.count, replicated=True, copied=copy))


def shard(device: DeviceCore, leaf: Any, axis: int, copy: bool) -> Any:
    dispatcher = device._dispatcher
    if is_split(leaf) and leaf._device is device and leaf.ndim:
        return shard_split(leaf, normalize_axis_index(operator.index(axis), leaf.ndim))
    whole = _own_replicated(device, leaf, "shard") if isinstance(leaf, Handle) else host_array(leaf)
    if whole.ndim == 0:
        raise ValueError(
            "shard needs an array with an axis to split: got a 0-d one. Use replicate() for scalars. A tuple, or a "
            "list of anything but numbers, is a tree of separate arrays: to make it one, use np.array()."
        )
    if np.ndim(axis):
        raise TypeError(
            "The second argument of shard is an axis: got an array. To shard several, pass a tuple of them."
        )
    axis = normalize_axis_index(operator.index(axis), whole.ndim)
    parts = [split_range(whole.shape[axis], dispatcher.count, index) for index in range(dispatcher.count)]
    if isinstance(whole, Handle):
        return _snapshot_of(sliced(whole, axis, PerDevice(tuple(parts))))
    arrays = [snapshot(dispatcher, along(whole, axis, part), copy) for part in parts]
    return _place(device, host_value(dispatcher, arrays, replicated=False, copied=copy))


def _snapshot_of(view: Any) -> Any:
    """A tensor with a view's present values. On CPUs it shares the memory, with copy on write."""
    device, spec = view._device, view._known_spec()
    can_share = device._dispatcher.backend.runs_inline and spec is not None and spec.laid_out
    if not can_share or any(overlaps_itself(meta.shape, meta.strides, meta.dtype.itemsize) for meta in spec.metas):
        return view.copy("K")
    return device._wrap(materialize(device, "shard", view._ref.get(), spec))


def join(device: DeviceCore, parts: Any, axis: int) -> Any:
    if not isinstance(parts, Handle):
        raise TypeError(f"join takes a tensor: got {type(parts).__name__}. Make one with dev.pack(components).")
    tensor, joining = as_plain(parts), _Join(operator.index(axis))
    tensor._value_on(device)
    if not device._splits:
        return from_plain(dispatch_collective(joining, [tensor])[0])
    joining.result(tensor.shapes, tensor.dtype, device.devices)
    return join_parts(tensor if any(tensor.shapes) else tensor[None], axis)


def pack(device: DeviceCore, components: Any, copy: bool) -> Any:
    dispatcher = device._dispatcher
    dispatcher.check_open()
    if isinstance(components, dict | str) or not np.iterable(components):
        raise TypeError(f"pack takes a sequence of one component per device: got {type(components).__name__}.")
    given = len(components) if isinstance(components, Sized) else None
    components = list(itertools.islice(components, dispatcher.count + 1))  # An iterator may never end.
    if len(components) != dispatcher.count:
        got = given or ("more" if len(components) > dispatcher.count else len(components))
        raise ValueError(
            f"pack needs one component per device: got {got} for {dispatcher.count} devices. "
            "To split one array over the devices, use shard()."
        )
    columns, structures = zip(*(flatten(tree, is_number_list) for tree in components))
    if any(structure != structures[0] for structure in structures):
        raise ValueError(f"pack needs the same tree for every device: got {listing(device.devices, structures)}.")
    return structures[0].unflatten([_pack_leaf(device, leaves, copy) for leaves in zip(*columns)])


def _pack_leaf(device: DeviceCore, leaves: Sequence[Any], copy: bool) -> Any:
    dispatcher = device._dispatcher
    is_native = [slot.owns(leaf) for slot, leaf in zip(dispatcher.backend.slots, leaves)]
    arrays = [
        leaf if native else _own_replicated(device, leaf, "pack") if isinstance(leaf, Handle) else host_array(leaf)
        for leaf, native in zip(leaves, is_native)
    ]
    if len({array.dtype for array in arrays}) > 1:
        common_dtype([array.dtype.newbyteorder("=") for array in arrays], device.devices, "The components of a tensor")
        arrays = [array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays]
    if any(isinstance(array, Handle) and not native for array, native in zip(arrays, is_native)):
        tensors = [array if isinstance(array, Handle) else replicate(device, array, copy) for array in arrays]
        metas = [tensor._spec().metas[index]._replace(strides=None) for index, tensor in enumerate(tensors)]
        position = PerDevice(tuple(range(len(tensors))))
        return apply(device, pick, (position, tensors), name="pack", spec=spec_of(metas)).copy("K")
    if not any(is_native):
        arrays = [snapshot(dispatcher, array, copy) for array in arrays]
        return _place(device, host_value(dispatcher, arrays, replicated=False, copied=copy))
    arrays = [
        slot.private_copy(array) if native else snapshot(dispatcher, array, copy)
        for slot, array, native in zip(dispatcher.backend.slots, arrays, is_native)
    ]
    parts = [array if native else Unplaced(array) for array, native in zip(arrays, is_native)]
    packed = _place(device, Value(Storage(parts), describe(arrays), False))
    if watched := {index: part for index, part in enumerate(parts) if isinstance(part, Handle) and is_watched(part)}:
        _record_move(pack, list(watched.values()), packed, list(watched))
    return packed


def _record_move(function: Function, sources: Sequence[Handle], result: Handle, where: object) -> None:
    """Tell the caller's recorders of a move between a nested device and its inner ones, which dispatches no op."""
    for tensor in sources:
        tensor._spec()  # The backward pass asks for it from the result's device, which could not wait for it.
    *inputs, output = [hold(each._device._dispatcher, each._ref.get()) for each in (*sources, result)]
    instruction = Instruction(function, (sources[0]._device, result._device, where), {})
    for recorder in tape_hook.interested(inputs):
        recorder._record(Request(function.__name__, instruction, inputs, ()), [output])


def _tensors_in(device: DeviceCore, tree: object, verb: str) -> tuple[list[Value], Any]:
    leaves, structure = flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Handle):
            raise TypeError(f"{verb} takes a tensor or a tree of tensors: got {type(leaf).__name__} among them.")
    return [leaf._value_on(device) for leaf in leaves], structure


def unpack(device: DeviceCore, tree: object) -> list[Any]:
    dispatcher = device._dispatcher
    values, structure = _tensors_in(device, tree, "unpack")
    values = [
        value if dispatcher.backend.can_lend(value.storage.parts) else materialize(device, "place", value, value.spec)
        for value in values
    ]
    trees = []
    for index, (slot, parts) in enumerate(zip(dispatcher.backend.slots, read(dispatcher, values))):
        lent = [slot.lend(part.host if type(part) is Unplaced else part) for part in parts]
        if slot.holds_tensors:
            lent = [_link_to_outer(part, device._wrap(value), index) for part, value in zip(lent, values)]
        trees.append(structure.unflatten(lent))
    return trees


def _link_to_outer(part: Any, whole: Handle, index: int) -> Any:
    """The inner tensor `part`, at `index` of the nested tensor `whole`, linked to it so that gradients flow."""
    if not isinstance(part, Handle) or not is_watched(whole):
        return part
    with tape_hook.paused():  # A tape compares values by identity, and may have seen this one go into pack.
        copy = frozen_copy(part.copy("K"))  # type: ignore[attr-defined]
    _record_move(unpack, [whole], copy, index)
    return copy


def gather(device: DeviceCore, tree: object, axis: int) -> Any:
    if isinstance(tree, Handle) and tree._device is device and type(parts := try_unwrap(tree)) is list:
        first = parts[0]
        if type(axis) is int and 0 <= axis < first.ndim and all([part.shape == first.shape for part in parts]):
            return retrying(np.concatenate, parts, axis, dtype=first.dtype)
    leaves, structure = flatten(tree)
    if device._splits and any(map(is_split, leaves)):
        return structure.unflatten([x._constant("gather") if is_split(x) else gather(device, x, axis) for x in leaves])
    dispatcher = device._dispatcher
    values, structure = _tensors_in(device, tree, "gather")
    indices = [0] if all(value.replicated for value in values) else None
    results = []
    for value, parts in zip(values, zip(*read(dispatcher, values, indices))):
        arrays = [
            on_host(dispatcher, part, index) for index, part in enumerate(parts[:1] if value.replicated else parts)
        ]
        if value.replicated:
            results.append(retrying(np.array, arrays[0]))
            continue
        joining = _Gather(operator.index(axis))
        joining.result([array.shape for array in arrays], arrays[0].dtype, device.devices)
        dtype = None if arrays[0].dtype.kind in "SU" else arrays[0].dtype  # A string scalar is as wide as its text.
        results.append(retrying(np.concatenate, [joining.prepare(array) for array in arrays], axis, dtype=dtype))
    return structure.unflatten(results)


class _Gather(AllGather):
    """`AllGather` under the name that the errors of `gather` should give."""

    name = "gather"


class _Join(AllGather):
    name = "join"
