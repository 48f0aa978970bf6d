"""The collectives. On tensors they do not wait; inside a function they take plain arrays, and block."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar, cast

import numpy as np
import optree

from .._backends import transport
from .._dispatch import recording
from .._dispatch.value import Request
from .._ops.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Halo,
    Margins,
    Permute,
    ReduceScatter,
    along,
)
from .._ops.global_reduce import GlobalReduce
from .._ops.inference import moves_in_order
from .._program.program import Instruction
from .._program.spec import Spec
from .._program.trees import flatten
from .._program.units import refuse_units
from .._runtime.slot import current
from .._tensor import costs
from .._tensor.apply import SMALL, apply
from .._tensor.handle import Handle
from .._tensor.operands import host_array
from .functions import running_slot

Tree = TypeVar("Tree")

_MOST_AXES = 64


def _first_tensor(leaves: list[Any]) -> Any:
    """The leaf whose device a collective is dispatched to. On a nested device's worker, tensors are components."""
    slot = current.slot
    tensor = next((leaf for leaf in leaves if isinstance(leaf, Handle)), None)
    return None if slot is not None and slot.owns(tensor) else tensor


def collect(collective: Collective, tree: Tree) -> Tree:
    leaves, structure = flatten(tree)
    slot, tensor = current.slot, _first_tensor(leaves)
    if slot is not None and tensor is None:
        arrays = [slot.adopt(host_array(leaf) if _is_host_data(leaf) else leaf) for leaf in leaves]
        return cast(
            Tree, structure.unflatten(transport.run(collective, slot, arrays, _outline(structure), private=True))
        )
    if tensor is None:
        if not leaves:
            return tree
        raise TypeError(
            f"{collective.name} takes tensors, or plain arrays inside a function that runs on the devices: got "
            f"{type(leaves[0]).__name__}. Place it with dev.shard() or dev.pack() first."
        )
    device = tensor._device
    tensors = [leaf if isinstance(leaf, Handle) else device.replicate(leaf) for leaf in leaves]
    return cast(Tree, structure.unflatten(dispatch_collective(collective, tensors)))


def _is_host_data(leaf: object) -> bool:
    return not hasattr(leaf, "__array_function__")


def _outline(structure: optree.PyTreeSpec) -> str:
    """The structure as text that does not depend on the order in which a dict was filled."""
    return "one array" if structure.is_leaf() else str(structure.paths())


def dispatch_collective(collective: Collective, tensors: list[Any]) -> list[Any]:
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
            replicated.append(
                collective.replicates(tensor.shapes if collective.needs_shapes() else [(1,) * _MOST_AXES])
            )
            size = SMALL + 1
            continue
        specs.append(dispatcher.backend.trusted(transport.result_spec(collective, spec, device.devices)))
        replicated.append(collective.replicates(spec.shapes))
        size += spec.total
    if None in specs:  # Each result is then described when it is ready.
        specs = [None] * len(specs)
    op = Request(
        collective.name, Instruction(transport.Exchange(collective), (), {}), values, specs, replicated, size <= SMALL
    )
    return [device._wrap(value) for value in dispatcher.dispatch(op)]


def all_reduce(x: Tree, op: str = "sum") -> Tree:
    """Give every device ``np.<op>(np.stack(components), axis=0)``, folded in device order.

    `op` is sum, prod, min, max, mean, any or all.
    """
    return collect(AllReduce(op), x)


def all_gather(x: Tree, axis: int = 0) -> Tree:
    """Give every device ``np.concatenate(components, axis)``. Components that are 0-d are stacked."""
    return collect(AllGather(operator.index(axis)), x)


def broadcast(x: Tree, root: int = 0) -> Tree:
    """Give every device ``components[root]``."""
    return collect(Broadcast(operator.index(root)), x)


def reduce_scatter(x: Tree, op: str = "sum", axis: int = 0) -> Tree:
    """Give device `i` ``np.array_split(all_reduce(x, op), n, axis)[i]``."""
    return collect(ReduceScatter(op, operator.index(axis)), x)


def all_to_all(x: Tree, split_axis: int, concat_axis: int) -> Tree:
    """Give device `i` ``np.concatenate([np.array_split(c, n, split_axis)[i] for c in components], concat_axis)``."""
    return collect(AllToAll(operator.index(split_axis), operator.index(concat_axis)), x)


def collective_permute(x: Tree, pairs: Iterable[tuple[int, int]]) -> Tree:
    """For each ``(source, target)`` pair, give the target the source's component. Other devices get zeros."""
    routes = sorted((operator.index(source), operator.index(target)) for source, target in pairs)
    return collect(Permute(tuple(routes)), x)


def halo(x: Tree, width: int, axis: int = 0, mode: str = "constant", constant_values: Any = 0) -> Tree:
    """Give each device its shard with `width` neighbouring entries on each side.

    That is its window of ``np.pad(np.concatenate(components, axis), width, mode)``, padded on `axis` only.
    `mode` is constant, edge, wrap, reflect or symmetric, which is what image filters call reflect.
    `constant_values` is one value, or a pair for the two ends.
    """
    refuse_units(constant_values)
    ends = np.ravel(constant_values).tolist()
    if len(ends) not in (1, 2):
        raise ValueError(f"constant_values must be one value, or a pair for the two ends: got {constant_values!r}.")
    options = width, axis, _, _ = operator.index(width), operator.index(axis), mode, (ends[0], ends[-1])
    if not (width and _is_worth_joining(x)):
        return collect(Halo(*options), x)
    # Unlike a collective, a join fuses with the maps that read it, and then copies nothing.
    margins = collect(Margins(*options), x)
    parts = [along(margins, axis, slice(width)), x, along(margins, axis, slice(width, None))]
    return cast(Tree, apply(cast(Handle, x)._device, np.concatenate, (parts, axis), name=Halo.name))


def _is_worth_joining(x: object) -> bool:
    """Whether it is one large tensor, of which ``np.concatenate`` gives the dtype and layout that a collective does."""
    if not isinstance(x, Handle) or _first_tensor([x]) is None or recording.listening():
        return False
    spec = x._value_on(x._device).spec
    if spec is None or spec.total <= costs.SMALL or not spec.dtype.isnative:
        return False
    return spec.dtype.kind in "biufc" and moves_in_order(spec.forms)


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
        return collect(collective, x)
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
    slot = running_slot("barrier()")
    slot.meet(slot).share("barrier()", None, len)
