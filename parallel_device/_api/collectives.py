"""The collectives. On tensors they do not wait; inside a function they take plain arrays, and block."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from .._dispatch.value import Request
from .._ops import transport
from .._ops.call import adopt
from .._ops.collectives import AllGather, AllReduce, AllToAll, Broadcast, Collective, Halo, Permute, ReduceScatter
from .._ops.global_reduce import GlobalReduce
from .._program.spec import Spec, dense_form, spec_of
from .._program.trees import flatten
from .._runtime.step import Slot, current
from .._tensor.apply import SMALL, trusted
from .._tensor.handle import Handle
from .._tensor.operands import host_array
from .functions import running_slot

Tree = TypeVar("Tree")

_MOST_AXES = 64


def _first_tensor(leaves: list[Any]) -> Any:
    """The leaf whose device a collective is dispatched to. On a nested device's worker, tensors are components."""
    slot = current.slot
    tensor = next((leaf for leaf in leaves if isinstance(leaf, Handle)), None)
    return None if slot is not None and slot.device._owns(tensor) else tensor


def collect(collective: Collective, tree: Any) -> Any:
    leaves, structure = flatten(tree)
    slot, tensor = current.slot, _first_tensor(leaves)
    if slot is not None and tensor is None:
        arrays = [_component(leaf, slot) for leaf in leaves]
        return structure.unflatten(transport.run(collective, slot, arrays, _outline(structure), private=True))
    if tensor is None:
        if not leaves:
            return tree
        raise TypeError(
            f"{collective.name} takes tensors, or plain arrays inside a function that runs on the devices: got "
            f"{type(leaves[0]).__name__}. Place it with dev.shard() or dev.pack() first."
        )
    device = tensor._device
    tensors = [leaf if isinstance(leaf, Handle) else device.replicate(leaf) for leaf in leaves]
    return structure.unflatten(_dispatch(collective, tensors))


def _outline(structure: Any) -> str:
    """The structure as text that does not depend on the order in which a dict was filled."""
    return "one array" if structure.is_leaf() else str(structure.paths())


def _component(leaf: Any, slot: Slot) -> Any:
    if slot.device._holds_numpy:
        return host_array(leaf)
    return adopt(leaf, slot.device)


def _dispatch(collective: Collective, tensors: list[Any]) -> list[Any]:
    device = tensors[0]._device
    dispatcher = device._dispatcher
    specs: list[Spec | None] = []
    values, replicated, size = [], [], 0
    for tensor in tensors:
        tensor._value_on(device)
        spec: Spec | None = tensor._known_spec()
        if spec is not None and not spec.dtype.isnative:
            tensor = tensor.astype(spec.dtype.newbyteorder("="))
        values.append(tensor._ref.get())
        if spec is None:
            specs.append(None)
            replicated.append(collective.replicates(_shapes_that_matter(collective, tensor)))
            size = SMALL + 1
            continue
        specs.append(_result_spec(device, collective, spec))
        replicated.append(collective.replicates(spec.shapes))
        size += spec.total
    if None in specs:  # Each result is then described when it is ready.
        specs = [None] * len(specs)
    op = Request(collective.name, transport.Exchange(collective), values, specs, replicated, size <= SMALL)
    return [device._wrap(value) for value in dispatcher.dispatch(op)]


def _result_spec(device: Any, collective: Collective, spec: Spec) -> Spec:
    key = collective, spec
    result: Spec | None = device._memo.get(key)
    if result is None:
        shapes, dtype = collective.result(spec.shapes, spec.dtype.newbyteorder("="), device.devices)
        (result,) = trusted(device._dispatcher, [spec_of([dense_form(shape, dtype) for shape in shapes])])
        device._remember(key, result)
    return result


def _shapes_that_matter(collective: Collective, tensor: Any) -> Any:
    """Enough of a tensor's shapes to tell whether the result is replicated, waiting only if signs of axes differ."""
    if isinstance(collective, GlobalReduce) and collective.axis is not None:
        axes = [*np.atleast_1d(collective.axis), collective.shard_axis]
        if min(axes) < 0 <= max(axes):
            return tensor.shapes
    return [(1,) * _MOST_AXES]


def all_reduce(x: Tree, op: str = "sum") -> Tree:
    """Give every device ``np.<op>(np.stack(components), axis=0)``, folded in device order.

    `op` is sum, prod, min, max, mean, any or all.
    """
    return collect(AllReduce(op), x)  # type: ignore[no-any-return]


def all_gather(x: Tree, axis: int = 0) -> Tree:
    """Give every device ``np.concatenate(components, axis)``. Components that are 0-d are stacked."""
    return collect(AllGather(operator.index(axis)), x)  # type: ignore[no-any-return]


def broadcast(x: Tree, root: int = 0) -> Tree:
    """Give every device ``components[root]``."""
    return collect(Broadcast(operator.index(root)), x)  # type: ignore[no-any-return]


def reduce_scatter(x: Tree, op: str = "sum", axis: int = 0) -> Tree:
    """Give device `i` ``np.array_split(all_reduce(x, op), n, axis)[i]``."""
    return collect(ReduceScatter(op, operator.index(axis)), x)  # type: ignore[no-any-return]


def all_to_all(x: Tree, split_axis: int, concat_axis: int) -> Tree:
    """Give device `i` ``np.concatenate([np.array_split(c, n, split_axis)[i] for c in components], concat_axis)``."""
    return collect(AllToAll(operator.index(split_axis), operator.index(concat_axis)), x)  # type: ignore[no-any-return]


def collective_permute(x: Tree, pairs: Iterable[tuple[int, int]]) -> Tree:
    """For each ``(source, target)`` pair, give the target the source's component. Other devices get zeros."""
    routes = sorted((operator.index(source), operator.index(target)) for source, target in pairs)
    return collect(Permute(tuple(routes)), x)  # type: ignore[no-any-return]


def halo(x: Tree, width: int, axis: int = 0, mode: str = "constant", constant_values: Any = 0) -> Tree:
    """Give each device its shard with `width` neighbouring entries on each side.

    That is its window of ``np.pad(np.concatenate(components, axis), width, mode)``, padded on `axis` only.
    `mode` is constant, edge, wrap or reflect. `constant_values` is one value, or a pair for the two ends.
    """
    ends = np.ravel(constant_values).tolist()
    if len(ends) not in (1, 2):
        raise ValueError(f"constant_values must be one value, or a pair for the two ends: got {constant_values!r}.")
    return collect(Halo(operator.index(width), operator.index(axis), mode, (ends[0], ends[-1])), x)  # type: ignore[no-any-return]


def global_reduce(
    x: Tree, op: str, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False, shard_axis: int = 0
) -> Tree:
    """``np.<op>(dev.gather(x, shard_axis), axis, keepdims=keepdims)``, up to rounding, without gathering.

    `op` is one of `all_reduce`'s, var, std, argmin or argmax. If the shard axis is not reduced, the result
    stays sharded.
    """
    if axis is not None:
        axis = tuple(map(operator.index, axis)) if isinstance(axis, Iterable) else operator.index(axis)
    collective = GlobalReduce(op, axis, bool(keepdims), operator.index(shard_axis))
    leaves, structure = flatten(x)
    if (tensor := _first_tensor(leaves)) is None:
        return collect(collective, x)  # type: ignore[no-any-return]
    leaves = [leaf if isinstance(leaf, Handle) else tensor._device.replicate(leaf) for leaf in leaves]
    # What gather gives for a replicated tensor is its one value, which each device can reduce by itself.
    is_whole = [leaf._value_on(tensor._device).replicated for leaf in leaves]
    reduced = iter(collect(collective, [leaf for leaf, whole in zip(leaves, is_whole) if not whole]))
    results = [
        getattr(np, op)(leaf, axis, keepdims=keepdims) if whole else next(reduced)
        for leaf, whole in zip(leaves, is_whole)
    ]
    return structure.unflatten(results)  # type: ignore[return-value]


def barrier() -> None:
    """Inside a function: block until every device has got here."""
    running_slot("barrier()").group.share("barrier()", None, len)
