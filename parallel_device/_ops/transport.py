"""How the data of a collective moves. Runs on the workers.

A call begins with one rendezvous for its whole tree, where the devices compare shapes and small
arrays are dealt with at once. Large ones are then divided among the devices: in place if they share
memory, and otherwise by sending each device only its pieces.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._program.spec import common_dtype, listing
from .._program.types import Shape
from .._runtime.rendezvous import Group, LocalGroup
from .._runtime.step import Slot, label
from .collectives import AllGather, AllReduce, Broadcast, Collective, Permute, ReduceScatter, along, fold, split_range
from .global_reduce import GlobalReduce

SMALL_BYTES = 2**16
"""A component up to this size travels with the first rendezvous."""


class _Offer(NamedTuple):
    """What a device says of one of its leaves."""

    shape: Shape
    dtype: np.dtype[Any]
    prepared: Any
    """`None` if it is too large to send before it is known who needs what."""


@dataclass
class _Leaf:
    """What the devices have agreed about one leaf."""

    shapes: list[Shape]
    result_shapes: Sequence[Shape]
    dtype: np.dtype[Any]
    prepared: list[Any]
    results: list[Any] | None = None
    """Each device's result, if the first rendezvous made it or made room for it."""
    unfinished: bool = True


def assemble(collective: Collective, prepared: Sequence[Any], own: Any, target: int, shapes: Any, out: Any) -> Any:
    """One device's result, with every device's data at hand."""
    sources = collective.sources(target, shapes)
    pieces = [collective.piece(prepared[source], source, target, shapes) for source in sources]
    return collective.assemble(pieces, own, target, shapes, out)


def _finished(array: Any) -> Any:
    """A NumPy result as the host expects it: dense in C order, or a scalar."""
    return np.ascontiguousarray(array) if array.ndim else array[()]


def all_results(collective: Collective, prepared: Sequence[Any], shapes: Any, dtype: np.dtype[Any]) -> list[Any]:
    """Every device's result, computed here. A replicated one is shared."""
    owns = [np.empty(0, dtype)] * len(shapes) if isinstance(collective, GlobalReduce) else prepared
    if collective.replicates(shapes):
        return [_finished(assemble(collective, prepared, owns[0], 0, shapes, None))] * len(shapes)
    return [_finished(assemble(collective, prepared, own, index, shapes, None)) for index, own in enumerate(owns)]


@dataclass(frozen=True)
class Exchange:
    """The kernel of a collective: `run` on the step's inputs."""

    collective: Collective

    def __call__(self, slot: Slot, arrays: list[Any]) -> Sequence[Any]:
        return run(self.collective, slot, arrays)

    def at_once(self, columns: list[list[Any]]) -> list[list[Any]]:
        """Every device's results for small NumPy inputs that are known to fit, with no rendezvous."""
        collective = self.collective
        return [
            all_results(collective, [*map(collective.prepare, parts)], [part.shape for part in parts], parts[0].dtype)
            for parts in columns
        ]


def run(collective: Collective, slot: Slot, arrays: list[Any], structure: str = "", private: bool = False) -> list[Any]:
    """This device's part in a collective on the leaves of a tree.

    With `private`, the caller may change its arrays and the results afterwards, so neither stays shared.
    """
    group, tag = slot.group, str(collective)
    is_numpy = all(device._holds_numpy for device in slot.devices)
    in_place = is_numpy and isinstance(group, LocalGroup)
    arrays = [array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")) for array in arrays]
    is_nested = all(device._is_nested for device in slot.devices)
    # Tensors can stand in for arrays only where one shape describes each of them.
    if is_nested and group.share(tag, any(len(set(array.shapes)) > 1 for array in arrays), any):
        return _run_nested(collective, slot, arrays, structure)
    prepared = [collective.prepare(array) for array in arrays]
    offers = []
    for array, ready in zip(arrays, prepared):
        if is_numpy and _is_small(collective, [array.shape], array.dtype):
            ready = ready.copy() if private and isinstance(ready, np.ndarray) else ready
        elif not in_place:
            ready = None
        offers.append(_Offer(tuple(array.shape), array.dtype, ready))

    leaves = group.share(tag, (structure, offers), lambda everyone: _agree(collective, slot, everyone, in_place))
    results: list[Any] = [None if leaf.results is None else leaf.results[slot.index] for leaf in leaves]
    if rest := [position for position, leaf in enumerate(leaves) if leaf.unfinished]:
        # A device that fails from here on, and calls the collective again, must not seem to have finished it.
        tag = f"the rest of {tag}"
        if in_place:
            finished = [_read_peers(collective, slot, leaves[position], private) for position in rest]
            group.share(tag, None, len)  # Nobody moves on, and writes, while a peer is still reading.
        else:
            work = [(leaves[position], arrays[position], prepared[position]) for position in rest]
            finished = _send_pieces(collective, slot, group, tag, work)
        for position, result in zip(rest, finished):
            results[position] = _finished(result) if slot.device._holds_numpy else result
    if private:
        for position, leaf in enumerate(leaves):
            if leaf.results is not None or (not in_place and isinstance(collective, Broadcast | Permute)):
                results[position] = results[position].copy()
    return results


def _run_nested(collective: Collective, slot: Slot, tensors: list[Any], structure: str) -> list[Any]:
    """The collective on each inner component by itself, since their shapes need not agree."""
    device: Any = slot.device
    offer = structure, [(device._inner_components(tensor), tensor.is_replicated) for tensor in tensors]
    leaves = slot.group.share(str(collective), offer, lambda everyone: _combine_inner(collective, slot, everyone))
    return [
        device.inner.replicate(columns[0][slot.index])
        if is_replicated
        else device.inner.pack([results[slot.index] for results in columns])
        for columns, is_replicated in leaves
    ]


def _combine_inner(collective: Collective, slot: Slot, everyone: list[Any]) -> list[tuple[list[Any], bool]]:
    """For each leaf: every device's result for each inner position, or only for the first if all are the same."""
    names = _Names(slot)
    _require_one_tree(collective, names, everyone)
    leaves = []
    for offers in zip(*(offers for _, offers in everyone)):
        is_replicated = all(flag for _, flag in offers)
        columns = []
        for arrays in itertools.islice(zip(*(parts for parts, _ in offers)), 1 if is_replicated else None):
            dtype = common_dtype([array.dtype for array in arrays], names, f"The components of {collective.name}")
            shapes = [array.shape for array in arrays]
            collective.result(shapes, dtype, names)
            columns.append(all_results(collective, [*map(collective.prepare, arrays)], shapes, dtype))
        leaves.append((columns, is_replicated))
    return leaves


def _require_one_tree(collective: Collective, names: Sequence[str], everyone: list[tuple[str, Any]]) -> None:
    structures = [structure for structure, _ in everyone]
    if len(set(structures)) > 1:
        raise ValueError(f"{collective.name} needs the same tree on every device: got {listing(names, structures)}.")


def _is_small(collective: Collective, shapes: Sequence[Shape], dtype: np.dtype[Any]) -> bool:
    if isinstance(collective, GlobalReduce):  # Only its partial results move.
        return collective.replicates(shapes)
    return max(map(math.prod, shapes)) * dtype.itemsize <= SMALL_BYTES


def _agree(collective: Collective, slot: Slot, everyone: list[tuple[str, list[_Offer]]], in_place: bool) -> list[_Leaf]:
    names = _Names(slot)
    _require_one_tree(collective, names, everyone)
    leaves = []
    for offers in zip(*(offers for _, offers in everyone)):
        dtype = common_dtype([offer.dtype for offer in offers], names, f"The components of {collective.name}")
        shapes, prepared = [offer.shape for offer in offers], [offer.prepared for offer in offers]
        leaf = _Leaf(shapes, *collective.result(shapes, dtype, names), prepared)
        if all(each is not None for each in prepared) and _is_small(collective, shapes, dtype):
            leaf.results, leaf.unfinished = all_results(collective, prepared, shapes, dtype), False
        elif in_place and type(collective) in (AllReduce, AllGather):
            leaf.results = [slot.allocate(leaf.result_shapes[0], leaf.dtype)] * len(shapes)
        leaves.append(leaf)
    return leaves


class _Names(Sequence[str]):
    """The slots' labels, worked out only if an error needs them."""

    def __init__(self, slot: Slot) -> None:
        self._devices = slot.devices

    def __len__(self) -> int:
        return len(self._devices)

    def __getitem__(self, index: Any) -> Any:
        return label(self._devices, index)


def _read_peers(collective: Collective, slot: Slot, leaf: _Leaf, private: bool) -> Any:
    """Do this device's share of a large leaf, reading the peers' memory directly."""
    index, count = slot.index, len(leaf.shapes)
    if leaf.results is None:
        own, shape = leaf.prepared[index], leaf.result_shapes[index]
        only_passes_on = isinstance(collective, Broadcast | Permute | GlobalReduce)
        out = None if only_passes_on else slot.allocate(shape, leaf.dtype)
        result = assemble(collective, leaf.prepared, own, index, leaf.shapes, out)
        return result.copy() if only_passes_on and private else result
    shared = leaf.results[index]
    if isinstance(collective, AllGather):
        starts = [0, *itertools.accumulate(shape[collective.axis] for shape in leaf.shapes)]
        along(shared, collective.axis, slice(starts[index], starts[index + 1]))[...] = leaf.prepared[index]
    else:
        assert isinstance(collective, AllReduce)
        arrays = [shared, *leaf.prepared]
        if all(array.flags.c_contiguous for array in arrays):
            arrays = [array.reshape(-1) for array in arrays]
        axis = arrays[0].shape.index(max(arrays[0].shape))
        out, *slices = (along(array, axis, split_range(array.shape[axis], count, index)) for array in arrays)
        fold(collective.op, slices, out)
    return shared


def _send_pieces(
    collective: Collective, slot: Slot, group: Group, tag: str, work: list[tuple[_Leaf, Any, Any]]
) -> list[Any]:
    """Finish leaves on devices that cannot read each other's memory."""
    count = len(slot.devices)
    if type(collective) is not AllReduce or count <= 2 or any(None in leaf.shapes[0] for leaf, _, _ in work):
        return _route(collective, slot, group, tag, [(leaf.shapes, own, ready) for leaf, own, ready in work])
    # Each device reduces one slice and then collects the others, so it sends and receives about two
    # arrays' worth however many devices there are.
    flat = [np.reshape(own, -1) for _, own, _ in work]
    scatter = [([tuple(array.shape)] * count, array, array) for array in flat]
    slices = _route(ReduceScatter(collective.op, 0), slot, group, tag, scatter)
    gathered = _route(AllGather(0), slot, group, tag, [([()] * count, part, part) for part in slices])
    return [np.reshape(array, leaf.shapes[0]) for array, (leaf, _, _) in zip(gathered, work)]


def _route(collective: Collective, slot: Slot, group: Group, tag: str, work: list[tuple[Any, Any, Any]]) -> list[Any]:
    """One exchange of pieces. Each item of `work` is every device's shape, a component, and its prepared form."""
    index, device = slot.index, slot.device
    outgoing = [
        {
            position: collective.piece(ready, index, target, shapes)
            for position, (shapes, _, ready) in enumerate(work)
            if index in collective.sources(target, shapes)
        }
        for target in range(len(slot.devices))
    ]
    device.synchronize([array for sent in outgoing for piece in sent.values() for array in _arrays_in(piece)])
    incoming = group.exchange(tag, outgoing)

    def receive(piece: Any, source: int) -> Any:
        if isinstance(piece, tuple):
            return tuple(receive(array, source) for array in piece)
        return piece if source == index else device.from_peer(piece, slot.devices[source])

    results = []
    for position, (shapes, own, _) in enumerate(work):
        pieces = [receive(incoming[source][position], source) for source in collective.sources(index, shapes)]
        results.append(collective.assemble(pieces, own, index, shapes, None))
    if isinstance(group, LocalGroup):  # The pieces were the peers' own memory, which must outlive the copies.
        device.synchronize(results)
        group.share(tag, None, len)
    return results


def _arrays_in(piece: Any) -> tuple[Any, ...]:
    return piece if isinstance(piece, tuple) else (piece,)
