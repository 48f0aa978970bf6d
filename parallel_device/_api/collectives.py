"""The collectives. On tensors they do not wait; inside a function they take plain arrays, and block."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar, cast

import numpy as np
import optree

from .._collectives import transport
from .._collectives.arithmetic import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Halo,
    Margins,
    Permute,
    ReduceScatter,
)
from .._collectives.global_reduce import GlobalReduce
from .._dispatch import tape_hook
from .._dispatch.value import Request
from .._ir.layout import along
from .._ir.metadata import TensorSpec
from .._ir.program import Instruction
from .._ir.trees import flatten
from .._ops.abstract_eval import moves_in_order
from .._ops.quantities import refuse_units
from .._runtime.slot import current
from .._tensor.apply import apply
from .._tensor.handle import Handle
from .._tensor.operands import host_array
from .._thresholds import thresholds
from .functions import running_slot

Tree = TypeVar("Tree")

_MOST_AXES = 64


def _first_tensor(leaves: list[Any]) -> Any:
    """The tensor whose device runs the collective, or `None`. On a nested device's worker, components do not count."""
    slot = current.slot
    tensor = next((leaf for leaf in leaves if isinstance(leaf, Handle)), None)
    return None if slot is not None and slot.owns(tensor) else tensor


def collect(collective: Collective, tree: Tree) -> Tree:
    """Apply `collective` to a tree: dispatch it for tensors, or run it and block inside a function."""
    leaves, structure = flatten(tree)
    slot, tensor = current.slot, _first_tensor(leaves)
    if slot is not None and tensor is None:
        arrays = [slot.adopt(leaf if hasattr(leaf, "__array_function__") else host_array(leaf)) for leaf in leaves]
        results = transport.run(collective, slot, arrays, _structure_text(structure), private=True)
        return cast(Tree, structure.unflatten(results))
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


def _structure_text(structure: optree.PyTreeSpec) -> str:
    """The structure as text that does not depend on the order in which a dict was filled."""
    return "one array" if structure.is_leaf() else str(structure.paths())


def dispatch_collective(collective: Collective, tensors: list[Any]) -> list[Any]:
    """Dispatch `collective` as one op on all of `tensors`, and return the result for each."""
    device = tensors[0]._device
    dispatcher = device._dispatcher
    specs: list[TensorSpec | None] = []
    values, replicated, size = [], [], 0
    for tensor in tensors:
        tensor._value_on(device)
        spec: TensorSpec | None = tensor._known_spec()
        if spec is not None and not spec.dtype.isnative:
            tensor = tensor.astype(spec.dtype.newbyteorder("="))
        values.append(tensor._ref.get())
        if spec is None:
            specs.append(None)
            shapes = tensor.shapes if collective.needs_shapes() else [(1,) * _MOST_AXES]
            replicated.append(collective.replicates(shapes))
            size = thresholds.inline_step + 1
            continue
        specs.append(dispatcher.backend.trusted(transport.result_spec(collective, spec, device.devices)))
        replicated.append(collective.replicates(spec.shapes))
        size += spec.total
    if None in specs:  # Each result is then described when it is ready.
        specs = [None] * len(specs)
    instruction = Instruction(transport.Exchange(collective), (), {})
    op = Request(collective.name, instruction, values, specs, replicated, size <= thresholds.inline_step)
    return [device._wrap(value) for value in dispatcher.dispatch(op)]


def all_reduce(x: Tree, op: str = "sum") -> Tree:
    """Give every device ``np.<op>(np.stack(components), axis=0)``, reduced in device order.

    `op` is sum, prod, min, max, mean, any or all. Waits only inside a function.
    """
    return collect(AllReduce(op), x)


def all_gather(x: Tree, axis: int = 0) -> Tree:
    """Give every device ``np.concatenate(components, axis)``, stacking 0-d ones. Waits only inside a function."""
    return collect(AllGather(operator.index(axis)), x)


def broadcast(x: Tree, root: int = 0) -> Tree:
    """Give every device ``components[root]``. Waits only inside a function."""
    return collect(Broadcast(operator.index(root)), x)


def reduce_scatter(x: Tree, op: str = "sum", axis: int = 0) -> Tree:
    """Give device `i` ``np.array_split(all_reduce(x, op), n, axis)[i]``. Waits only inside a function."""
    return collect(ReduceScatter(op, operator.index(axis)), x)


def all_to_all(x: Tree, split_axis: int, concat_axis: int) -> Tree:
    """Give device `i` ``np.concatenate([np.array_split(c, n, split_axis)[i] for c in components], concat_axis)``.

    Waits only inside a function.
    """
    return collect(AllToAll(operator.index(split_axis), operator.index(concat_axis)), x)


def collective_permute(x: Tree, pairs: Iterable[tuple[int, int]]) -> Tree:
    """Give each ``(source, target)`` pair's target the source's component, and others zeros.

    Waits only inside a function.
    """
    routes = sorted((operator.index(source), operator.index(target)) for source, target in pairs)
    return collect(Permute(tuple(routes)), x)


def halo(x: Tree, width: int, axis: int = 0, mode: str = "constant", constant_values: Any = 0) -> Tree:
    """Give each device its shard with `width` neighbouring entries on each side. Waits only inside a function.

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
    # Unlike a collective, a concatenation fuses with the elementwise ops that read it, and then copies nothing.
    margins = collect(Margins(*options), x)
    parts = [along(margins, axis, slice(width)), x, along(margins, axis, slice(width, None))]
    return cast(Tree, apply(cast(Handle, x)._device, np.concatenate, (parts, axis), name=Halo.name))


def _is_worth_joining(x: object) -> bool:
    """Whether `x` is one large tensor for which ``np.concatenate`` gives the dtype and layout that `Halo` does."""
    if not isinstance(x, Handle) or _first_tensor([x]) is None or tape_hook.listening():
        return False
    spec = x._value_on(x._device).spec
    if spec is None or spec.total <= thresholds.eager or not spec.dtype.isnative:
        return False
    return spec.dtype.kind in "biufc" and moves_in_order(spec.metas)


def global_reduce(
    x: Tree, op: str, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False, shard_axis: int = 0
) -> Tree:
    """``np.<op>(dev.gather(x, shard_axis), axis, keepdims=keepdims)``, up to rounding, without gathering.

    `op` is one of `all_reduce`'s, var, std, argmin or argmax. If the shard axis is not reduced, the result stays
    sharded. Waits inside a function, or for an unknown rank if `axis` and `shard_axis` differ in sign.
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
