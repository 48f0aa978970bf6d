"""One traced call of a function: its arguments, the tensors it closes over, its writes, and how to rebuild its results.

The function gets a tracer for each array, so that arguments can be told from the tensors that it reaches otherwise.
Those tracers share no memory. Where that matters, because of a write or a gradient, the call is recorded again with
the aliased arguments (`joined`) passed as they are, and with their bases as the inputs.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._dispatch.value import Value
from ..._ir.program import Instruction, View
from ..._ir.template import fill
from ..._ir.trees import PARTS, flatten
from ..._status import TracingError
from ..._tensor.handle import DeviceCore, Handle
from ..._tensor.indexing import getitem
from ..._tensor.operands import replicated_snapshot
from ..._tensor.reference import Reference
from ..._tensor.views import derive
from ..._tensor.writes import assign
from ..optimize.finishing import as_result, dispatch, finish
from ..replay.routines import Replay
from .trace import Trace, assumed_spec


def assumptions_of(device: DeviceCore, value: Value) -> Hashable:
    """The spec and replication that a recording assumes of an input. Waits if those are not known yet."""
    return assumed_spec(device._dispatcher, value), value.replicated


def tracer_like(trace: Trace, tensor: Handle, kind: type[Handle]) -> Handle:
    """A tensor of class `kind` that holds a tracer with the spec, replication and writability of `tensor`."""
    value, new = tensor._ref.get(), kind.__new__(kind)
    spec = assumed_spec(trace.dispatcher, value)
    new._device, new._ref = tensor._device, Reference(trace.tracer(spec, value.replicated))
    new._ref.stamp, new._ref.writable, new._ref.value.lineage = trace.stamp, tensor._ref.writable, value.lineage
    trace.given.add(new._ref)
    return new


def _views(ref: Reference) -> tuple[View, ...]:
    """The views that lead from a reference's holder to the reference."""
    path = ref.get().path
    return path[len(ref.holder().get().path) :]


class _Returned(NamedTuple):
    """A returned tensor: some views of an argument, a result of the recording, an ``a[i]`` or an outside tensor."""

    kind: str
    source: Any
    views: tuple[View, ...]
    origin: "tuple[_Returned, View] | None" = None
    """What a result of the recording may turn out to be a view of."""


def _locate(
    trace: Trace, ref: Reference, kind: type | None, places: dict[Reference, int], made: dict[Reference, int]
) -> _Returned:
    """How to rebuild a returned tensor. One that the recording has to compute is added to `made`."""
    views = list[View]()
    while ref not in places and trace.owns(ref) and ref.parent is not None and ref.mixed is None:
        assert ref.view is not None
        views.insert(0, ref.view)
        ref = ref.parent
    if ref in places:
        return _Returned("argument", places[ref], tuple(views))
    if not trace.owns(ref):
        return _Returned("outside", (None if views else kind, ref), tuple(views))
    if ref.undecided is not None and ref.undecided.known is None:
        with contextlib.suppress(TracingError):  # An index whose shape depends on data selects a copy.
            ref.undecided.view()
    if ref.parent is not None and ref.mixed is not None and (key := ref.mixed.key) is not None:
        # Each replay gives the index, and the view is taken outside.
        indices = [_locate(trace, Reference(value), None, places, made) for value in key.values]
        parent = _locate(trace, ref.parent, None, places, made)
        return _Returned("indexed", (parent, key.template, indices), tuple(views))
    source = ref.possible_source()
    origin = source and (_locate(trace, source[0], None, places, made), source[1])
    return _Returned("result", made.setdefault(ref, len(made)), tuple(views), origin)


class TracedCall:
    """The recording of a call for one signature. It keeps neither its arguments nor its device alive."""

    def __init__(
        self, device: DeviceCore, run: Callable[[list[Handle]], object], tensors: Sequence[Handle], joined: set[int]
    ) -> None:
        """Record `run`, which takes a tracer for each of `tensors`."""
        trace = Trace(device._dispatcher)
        self.device = weakref.ref(device)
        own: dict[Reference, Handle] = {}
        for place, tensor in enumerate(tensors):
            if tensor._ref not in own:
                own[tensor._ref] = tensor if place in joined else tracer_like(trace, tensor, type(tensor))
        given = [own[tensor._ref] for tensor in tensors]
        places = {each._ref: place for place, each in reversed(list(enumerate(given)))}
        firsts = {ref: ref.value for ref, place in places.items() if place not in joined}
        with trace.opened():
            leaves, self._structure = flatten(run(given), namespace=PARTS)
            made: dict[Reference, int] = {}
            self._leaves = [self._result(trace, leaf, places, made) for leaf in leaves]
            firsts |= trace.first
            written = [ref for ref, first in firsts.items() if ref.get() is not first]
            results = [as_result(device, ref.get()) for ref in (*made, *written)]
            results = results or [replicated_snapshot(device._dispatcher, np.False_)]
        self._finished = finish(trace, list(firsts.values()), results)
        replay = Replay(self._finished.recording, self._finished.is_function, self._finished.can_fail)
        self._instruction = Instruction(replay, (), {})
        self._results = [(value.spec, value.replicated) for value in results]
        self._read_only = {position for ref, position in made.items() if not ref.writable}
        self._arguments = [places[ref] for ref in firsts if ref not in trace.first]
        self.reached: list[Any] = list(trace.first)
        """The references from outside, whose values are the inputs after the arguments'."""
        self._written = [(position, list(firsts).index(ref)) for position, ref in enumerate(written, len(made))]
        self._seen = [(value.spec, value.replicated) for value in trace.first.values()]
        self._sees_sharing = trace.sees_sharing
        self._joined = {place: _views(tensors[place]._ref) for place in joined}
        self._bases: dict[int, int] = {}
        """For each position in `reached` that is only the base of an argument: that argument's position."""
        self._closures: dict[int, Reference] = {}

    @staticmethod
    def _result(trace: Trace, leaf: object, places: dict[Reference, int], made: dict[Reference, int]) -> object:
        if not isinstance(leaf, Handle):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        trace.meet(leaf._device._dispatcher)
        leaf._ref.get().current()
        return _locate(trace, leaf._ref, type(leaf), places, made)

    @property
    def depends_on_aliasing(self) -> bool:
        return bool(self._written) or self._sees_sharing

    def _sources(self, tensors: Sequence[Handle]) -> list[Reference]:
        reached = self.reached.copy()
        for position, place in self._bases.items():
            reached[position] = tensors[place]._ref.top()
        return [*[tensors[place]._ref for place in self._arguments], *reached]

    def aliased_arguments(self, tensors: Sequence[Handle]) -> set[int]:
        """The positions of the arguments that share memory with another input, where that matters."""
        if not self.depends_on_aliasing:
            return set()
        tops = [ref.top() for ref in self._sources(tensors)]
        sensitive = tops if self._sees_sharing else [tops[source] for _, source in self._written]
        shared = {top for top in sensitive if tops.count(top) > 1}
        return {place for place, tensor in enumerate(tensors) if tensor._ref.top() in shared}

    def release(self, tensors: Sequence[Handle], closures: Sequence[Reference]) -> None:
        """Let the bases of aliased arguments vary between calls, except those that the function closes over."""
        for place in self._joined:
            if (top := tensors[place]._ref.top()) in closures:
                self._closures[place] = top
            elif top in self.reached:
                self._bases[position := self.reached.index(top)] = place
                self.reached[position] = None

    def fits(self, device: DeviceCore, tensors: Sequence[Handle]) -> bool:
        """Whether the assumptions outside the signature still hold: aliasing, and the specs of outside tensors."""
        if self.depends_on_aliasing:
            for ref in self._sources(tensors):
                ref.resolve_views(device._dispatcher)
        if any(_views(tensors[place]._ref) != views for place, views in self._joined.items()):
            return False
        if any(tensors[place]._ref.top() is not top for place, top in self._closures.items()):
            return False
        reached = self._sources(tensors)[len(self._arguments) :]
        return [assumptions_of(device, ref.get()) for ref in reached] == self._seen and not self.aliased_arguments(
            tensors
        )

    def inputs(self, tensors: Sequence[Handle]) -> list[Value]:
        return [ref.get() for ref in self._sources(tensors)]

    def replay(self, device: DeviceCore, name: str, tensors: Sequence[Handle]) -> Any:
        """Dispatch the recording on `tensors`, and return the function's tree of results. Does not wait."""
        sources = self._sources(tensors)
        rebinds = [(position, sources[at]) for position, at in self._written if sources[at].parent is None]
        values = dispatch(device, name, self._instruction, self._finished, sources, self._results, rebinds)
        for position, at in self._written:
            if sources[at].parent is not None:
                assign(tensors[self._arguments[at]], device._wrap(values[position]))
        made: dict[int, Handle] = {}

        def rebuild(result: _Returned) -> Handle:
            if result.kind == "argument":
                tensor: Handle = tensors[result.source]
            elif result.kind == "result":
                if result.source not in made:
                    made[result.source] = device._wrap(values[result.source])
                    made[result.source]._ref.writable = result.source not in self._read_only
                    if result.origin is not None:
                        made[result.source]._ref.leave_undecided(rebuild(result.origin[0])._ref, result.origin[1])
                tensor = made[result.source]
            elif result.kind == "indexed":
                parent, key, indices = result.source
                tensor = getitem(rebuild(parent), fill(key, list(map(rebuild, indices)), 0))
            else:
                tensor = Handle.__new__(result.source[0] or device._tensor_type)
                tensor._device, tensor._ref = device, result.source[1]
            for view in result.views:
                tensor = derive(tensor, view)
            return tensor

        def fresh(leaf: object) -> object:
            return rebuild(leaf) if type(leaf) is _Returned else leaf.copy() if isinstance(leaf, np.ndarray) else leaf

        return self._structure.unflatten([fresh(leaf) for leaf in self._leaves])
