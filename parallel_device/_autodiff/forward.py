"""Forward mode, derived from the derivatives of reverse mode.

A pullback is linear in its upstream gradient. Differentiating it with respect to that transposes
it, which gives the tangents.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._api.device import ParallelDevice
from .._dispatch import tape_hook
from .._dispatch.results import hold
from .._dispatch.value import Value
from .._ir.trees import PARTS, flatten
from .._tensor.host_escapes import CARRIERS
from .engine import Cotangent, Gradients, Pullback, kind_of, pull_back, require_real
from .shaping import Tensor, copy_of, unreplicated, value_of, xp
from .tape import PrivateTape, Tracker, conform_tree, tensors_in


class _Missing(NamedTuple):
    """A placeholder for a tangent that could not be computed, with the error to raise if it is asked for."""

    device: ParallelDevice
    error: LookupError


class ForwardAccumulator(Tracker):
    """Computes tangents (forward mode) for the ops of a ``with`` block. `primals` and `tangents` are matching trees.

    Making one waits only for shapes and dtypes that are not known yet.
    """

    _dispatches = True

    def __init__(self, primals: object, tangents: object) -> None:
        super().__init__()
        self._tracked: weakref.WeakKeyDictionary[Value, Tensor | _Missing] = weakref.WeakKeyDictionary()
        self._linked = weakref.WeakSet()
        leaves, structure = tensors_in(primals, "Primals", waits=True)
        if not leaves:
            raise ValueError("primals must hold at least one tensor.")
        for leaf, tangent in zip(leaves, conform_tree(tangents, structure, leaves, "tangents")):
            value = hold(leaf.device._dispatcher, value_of(leaf))
            if value in self._tracked:
                raise ValueError("A tensor is among the primals twice. Give it once, with the sum of its tangents.")
            self._tracked[value] = tangent if value.replicated else unreplicated(tangent)
            self._note_watched(value)

    def _add(self, pullback: Pullback) -> None:
        tangents = [self._tracked.get(value) for value in pullback.inputs]
        device = pullback.moves_to or next(each.device for each in tangents if each is not None)
        error = next((each.error for each in tangents if isinstance(each, _Missing)), None)
        outputs = [value for value in pullback.outputs if kind_of(device, value) in CARRIERS]
        if not outputs:
            return
        # An accumulator opened later must not see these ops, or the two would differentiate each other for ever.
        listeners = tape_hook.listening()
        inner = listeners[listeners.index(self) :] if self in listeners else []
        results: Sequence[Tensor | _Missing | None] = []
        if error is None:
            try:
                with tape_hook.paused([each for each in inner if each._dispatches]):
                    results = self._push(device, pullback, tangents, outputs)
            except LookupError as missing:  # It matters only if someone asks for a tangent that needs it.
                error = missing.with_traceback(None)
        if error is not None:
            results = [_Missing(device, error)] * len(outputs)
        for value, result in zip(outputs, results):
            if result is not None:
                before = self._tracked.get(value)
                is_sum = isinstance(before, Tensor) and isinstance(result, Tensor)
                self._tracked[value] = xp.add(result, before) if is_sum else result

    def _push(
        self, device: ParallelDevice, pullback: Pullback, tangents: Sequence[object], outputs: list[Value]
    ) -> Gradients:
        """The tangents of `outputs`, found by differentiating `pullback` with respect to its upstream gradient."""
        require_real(device, pullback.name, outputs)
        probes = {value: xp.zeros_like(device._wrap(value)) for value in outputs}
        with PrivateTape() as tape:
            tape.watch(list(probes.values()))
            upstream = [Cotangent(probes[value]) if value in probes else None for value in pullback.outputs]
            pulled = pull_back(device, pullback, upstream, [each is not None for each in tangents])
            pairs = []
            for value, each, tangent in zip(pullback.inputs, pulled, tangents):
                if each and (grad := each.whole if each.shares is None else each.shares) is not None:
                    pairs.append((grad if value.replicated and each.shares is None else unreplicated(grad), tangent))
        if not pairs:
            return []
        targets, seeds = map(list, zip(*pairs))
        return list(tape.gradient(targets, list(probes.values()), seeds, unconnected="zero"))

    def jvp(self, y: object) -> Any:
        """The tangent of a tensor, or of each in a tree, or `None` if it is unconnected. Does not wait."""
        leaves, structure = flatten(y, namespace=PARTS)
        results = []
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                raise TypeError(f"jvp takes a tensor or a tree of tensors: got {type(leaf).__name__}.")
            self._follow(value := value_of(leaf))
            tangent = self._tracked.get(value)
            if isinstance(tangent, _Missing):
                raise LookupError(*tangent.error.args)
            results.append(None if tangent is None else copy_of(tangent))
        return structure.unflatten(results)
