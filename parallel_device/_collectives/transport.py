"""How the data of a collective moves between devices. Runs on the workers.

A call begins with one rendezvous for its whole tree, where the devices compare shapes and small arrays are combined at
once. The work on large arrays is then divided among the devices: in place if they share memory, and otherwise by
sending each device only the pieces that it needs.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._executor.local_slot import LocalSlot
from .._ir.metadata import TensorSpec, common_dtype, dense_meta, listing, spec_of
from .._ir.program import follow
from .._ir.template import leaves_of
from .._ir.types import Component, DType, Shape
from .._runtime.buffer_pool import retrying_pure
from .._runtime.rendezvous import Group, LocalGroup
from .._runtime.slot import Routine, Slot, label
from .._runtime.step import Step
from .arithmetic import Collective, Move, Shapes

SMALL_BYTES = 2**16
"""A component up to this size travels with the first rendezvous."""
_PARALLEL_BYTES = 2**20
"""If all components together are smaller than this, `run_together` does not use the thread pool."""

T = TypeVar("T")
Everyone = list[tuple[str, list[T]]]
"""From each device: its tree structure as text, and one entry per leaf."""
_Inner = tuple[list[Component], bool]
"""What a nested device's tensor holds at each inner position, and whether it is replicated."""
_Work = Sequence[tuple[Shapes, Component, Component]]
"""For each leaf: every device's shape, this device's component, and what `Collective.prepare` made of it."""


class _Offer(NamedTuple):
    """One device's description of one leaf, sent with the first rendezvous."""

    shape: Shape
    dtype: DType
    prepared: Component
    """The result of `Collective.prepare`, or `None` if it is too large to send with the first rendezvous."""


@dataclass
class _Leaf:
    """The shapes, dtype and data of one leaf on all devices, as the first rendezvous established them."""

    shapes: Shapes
    result_shapes: Shapes
    dtype: DType
    prepared: list[Component]
    results: list[Component] | None = None
    """Each device's result, if the first rendezvous computed or allocated it."""
    unfinished: bool = True


def _native(array: Component) -> Component:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _as_result(array: Component) -> Component:
    """A result as the host expects it: a C-contiguous array, or a NumPy scalar if it is 0-d."""
    return np.ascontiguousarray(array) if array.ndim else array[()]


def all_results(collective: Collective, prepared: Sequence[Component], shapes: Shapes, dtype: DType) -> list[Component]:
    """Every device's result, computed on this thread. A replicated result is one shared array."""
    owns = [np.empty(0, dtype)] * len(shapes) if collective.reduces_first else prepared
    if collective.replicates(shapes):
        return [_as_result(collective.combine(prepared, owns[0], 0, shapes))] * len(shapes)
    return [_as_result(collective.combine(prepared, own, index, shapes)) for index, own in enumerate(owns)]


@functools.lru_cache(maxsize=1024)
def result_spec(collective: Collective, spec: TensorSpec, names: tuple[str, ...]) -> TensorSpec:
    shapes, dtype = collective.result(spec.shapes, spec.dtype.newbyteorder("="), names)
    return spec_of([dense_meta(shape, dtype) for shape in shapes])


@dataclass(frozen=True)
class Exchange(Routine):
    """The routine that a worker calls for a collective op. It calls `run` on the step's inputs."""

    collective: Collective
    can_run_once = True

    @property
    def can_join_window(self) -> bool:
        return type(self.collective) is Move

    def result_shape(self, index: int) -> Shape:
        return self.collective.result((), np.dtype(bool), ())[0][index]

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        return run(self.collective, slot, arrays)

    def result_specs(self, specs: Sequence[TensorSpec], names: Sequence[str]) -> list[TensorSpec]:
        return [result_spec(self.collective, spec, tuple(names)) for spec in specs]

    def together(self, lead: LocalSlot, step: Step, arrays: list[list[Component]]) -> Sequence[Sequence[Component]]:
        return run_together(self.collective, lead, arrays)

    def at_once(self, step: Step) -> None:
        """Set every device's results for small NumPy inputs that are known to fit, with no rendezvous."""
        for (storage, path), output in zip(step.inputs, step.outputs):
            parts = [follow(part, path, index) for index, part in enumerate(storage.parts)]
            prepared = list(map(self.collective.prepare, parts))
            output.parts = all_results(self.collective, prepared, [part.shape for part in parts], parts[0].dtype)


def run(
    collective: Collective, slot: Slot, arrays: list[Component], structure: str = "", private: bool = False
) -> list[Component]:
    """Take part in a collective on the leaves of a tree, and return this device's results. Waits for the peers.

    With `private`, the caller may change its arrays and the results afterwards, so neither stays shared.
    """
    group, tag = slot.meet(slot), str(collective)
    is_numpy = all(peer.is_numpy for peer in slot.slots)
    in_place = is_numpy and isinstance(group, LocalGroup)
    arrays = list(map(_native, arrays))
    if collective.is_planned:
        moved = _route(collective, slot, group, tag, [((), array, array) for array in arrays])
        return list(map(_as_result, moved)) if slot.is_numpy else moved
    is_nested = all(peer.holds_tensors for peer in slot.slots)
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
    results: list[Component] = [None if leaf.results is None else leaf.results[slot.index] for leaf in leaves]
    if rest := [position for position, leaf in enumerate(leaves) if leaf.unfinished]:
        # A device that fails from here on, and calls the collective again, must not seem to have finished it.
        tag = f"the rest of {tag}"
        if in_place:
            finished = [_read_peers(collective, slot, leaves[position], private) for position in rest]
            group.share(tag, None, len)  # Nobody moves on, and writes, while a peer is still reading.
        else:
            work = [(leaves[position].shapes, arrays[position], prepared[position]) for position in rest]
            finished = _send_pieces(collective, slot, group, tag, work)
        for position, result in zip(rest, finished):
            results[position] = _as_result(result) if slot.is_numpy else result
    if private:
        for position, leaf in enumerate(leaves):
            if leaf.results is not None or (not in_place and collective.may_alias):
                results[position] = results[position].copy()
    return results


def run_together(collective: Collective, lead: LocalSlot, arrays: list[list[Component]]) -> list[list[Component]]:
    """Every CPU slot's results from every slot's leaves, with no rendezvous. The caller must own the thread pool."""

    def offer(index: int) -> tuple[str, list[_Offer]]:
        return "", [_Offer(each.shape, each.dtype, collective.prepare(each)) for each in map(_native, arrays[index])]

    def finish(index: int) -> list[Component]:
        slot = lead.slots[index]
        return [
            leaf.results[index]
            if leaf.results is not None and not leaf.unfinished
            else _as_result(_read_peers(collective, slot, leaf, private=False))
            for leaf in leaves
        ]

    def on_each(task: Callable[[int], T], is_long: bool) -> list[T]:
        return lead.engine.pool.map(task, range(len(arrays))) if is_long else list(map(task, range(len(arrays))))

    is_large = sum([each.nbytes for own in arrays for each in own]) >= _PARALLEL_BYTES
    leaves = _agree(collective, lead, on_each(offer, is_large and collective.reduces_first), in_place=True)
    return on_each(finish, is_large)


def _run_nested(collective: Collective, slot: Any, tensors: list[Component], structure: str) -> list[Component]:
    """This device's results on a nested device, computed per inner component since their shapes need not agree."""
    offer = structure, [(slot.inner_components(tensor), tensor.is_replicated) for tensor in tensors]
    leaves = slot.meet(slot).share(str(collective), offer, lambda everyone: _combine_inner(collective, slot, everyone))
    return [
        slot.inner.replicate(columns[0][slot.index])
        if is_replicated
        else slot.inner.pack([results[slot.index] for results in columns])
        for columns, is_replicated in leaves
    ]


def _combine_inner(collective: Collective, slot: Slot, everyone: Everyone[_Inner]) -> list[_Inner]:
    """For each leaf: every device's result for each inner position, or only for the first if all are the same."""
    names, leaves = _Names(slot), []
    for offers in _by_leaf(collective, names, everyone):
        is_replicated = all(flag for _, flag in offers)
        columns = []
        for arrays in itertools.islice(zip(*(parts for parts, _ in offers)), 1 if is_replicated else None):
            dtype = common_dtype([array.dtype for array in arrays], names, f"The components of {collective.name}")
            shapes = [array.shape for array in arrays]
            collective.result(shapes, dtype, names)
            columns.append(all_results(collective, [*map(collective.prepare, arrays)], shapes, dtype))
        leaves.append((columns, is_replicated))
    return leaves


def _by_leaf(collective: Collective, names: Sequence[str], everyone: Everyone[T]) -> Iterator[tuple[T, ...]]:
    """For each leaf, every device's entry. Raises `ValueError` if the devices' trees differ."""
    structures, offers = zip(*everyone)
    if len(set(structures)) > 1:
        raise ValueError(f"{collective.name} needs the same tree on every device: got {listing(names, structures)}.")
    return zip(*offers)


def _is_small(collective: Collective, shapes: Shapes, dtype: DType) -> bool:
    if collective.reduces_first:
        return collective.replicates(shapes)
    return max(map(math.prod, shapes)) * dtype.itemsize <= SMALL_BYTES


def _agree(collective: Collective, slot: Slot, everyone: Everyone[_Offer], in_place: bool) -> list[_Leaf]:
    """Check that the devices' leaves fit together, and return a `_Leaf` for each, with results for small ones."""
    names, leaves = _Names(slot), []
    for offers in _by_leaf(collective, names, everyone):
        dtype = common_dtype([offer.dtype for offer in offers], names, f"The components of {collective.name}")
        shapes, prepared = [offer.shape for offer in offers], [offer.prepared for offer in offers]
        leaf = _Leaf(shapes, *collective.result(shapes, dtype, names), prepared)
        if all(each is not None for each in prepared) and _is_small(collective, shapes, dtype):
            leaf.results, leaf.unfinished = all_results(collective, prepared, shapes, dtype), False
        elif in_place and collective.replicates(shapes) and not collective.may_alias:
            leaf.results = [slot.allocate(leaf.result_shapes[0], leaf.dtype)] * len(shapes)
        leaves.append(leaf)
    return leaves


class _Names(Sequence[str]):
    """The slots' labels, computed only if an error message needs them."""

    def __init__(self, slot: Slot) -> None:
        self._devices = slot.slots

    def __len__(self) -> int:
        return len(self._devices)

    def __getitem__(self, index: Any) -> Any:
        return label(self._devices, index)


def _read_peers(collective: Collective, slot: Slot, leaf: _Leaf, private: bool) -> Component:
    """This device's result for a large leaf, computed by reading the peers' memory directly."""
    index = slot.index
    if leaf.results is not None:
        retrying_pure(collective.fill_share, leaf.results[index], leaf.prepared, index)
        return leaf.results[index]
    out = None if collective.may_alias else slot.allocate(leaf.result_shapes[index], leaf.dtype)
    result = retrying_pure(collective.combine, leaf.prepared, leaf.prepared[index], index, leaf.shapes, out)
    return retrying_pure(result.copy) if collective.may_alias and private else result


def _send_pieces(collective: Collective, slot: Slot, group: Group, tag: str, work: _Work) -> list[Component]:
    """This device's results for large leaves, when the devices cannot read each other's memory."""
    count, phases = len(slot.slots), collective.phases()
    if not phases or count <= 2 or any(None in shapes[0] for shapes, _, _ in work):
        return _route(collective, slot, group, tag, work)
    # Each device reduces one slice and then collects the others, so it sends and receives about two
    # arrays' worth however many devices there are.
    parts = [np.reshape(own, -1) for _, own, _ in work]
    for phase in phases:
        parts = _route(phase, slot, group, tag, [([tuple(part.shape)] * count, part, part) for part in parts])
    return [np.reshape(array, shapes[0]) for array, (shapes, _, _) in zip(parts, work)]


def _route(collective: Collective, slot: Slot, group: Group, tag: str, work: _Work) -> list[Component]:
    """Exchange pieces with the peers once, and return this device's assembled results."""
    index = slot.index
    outgoing = [
        {
            position: collective.piece(ready, index, target, shapes)
            for position, (shapes, _, ready) in enumerate(work)
            if index in collective.sources(target, shapes)
        }
        for target in range(len(slot.slots))
    ]
    slot.synchronize([array for sent in outgoing for piece in sent.values() for array in leaves_of(piece)])
    if collective.is_planned:
        incoming = group.exchange(tag, [sent or None for sent in outgoing], collective.sources(index, ()))
    else:
        incoming = group.exchange(tag, outgoing)

    def receive(piece: Component, source: int) -> Component:
        if isinstance(piece, tuple):
            return tuple(receive(array, source) for array in piece)
        return piece if source == index else slot.from_peer(piece, slot.slots[source])

    results = []
    for position, (shapes, own, _) in enumerate(work):
        pieces = [receive(incoming[source][position], source) for source in collective.sources(index, shapes)]
        results.append(retrying_pure(collective.assemble, pieces, own, index, shapes, None))
    if isinstance(group, LocalGroup):  # The pieces were the peers' own memory, which must outlive the copies.
        slot.synchronize(results)
        group.share(tag, None, len)
    return results
