"""Gradient tapes, and their base class. A tape belongs to the thread or task that opened it."""

import functools
from collections.abc import Callable, Container, MutableSet, Sequence
from types import TracebackType
from typing import Any, Self, cast

import optree

from .._dispatch import tape_hook
from .._dispatch.value import Request, Value
from .._ir.trees import PARTS, flatten
from .._sharding.placement import split_like
from .._status import NotReplicatedError
from .._tensor.host_escapes import CARRIERS
from .._tensor.operands import as_array
from .._tensor.plain_tensors import like_inputs
from .engine import ByValue, Cotangent, Gradients, Pullback, backpropagate, sum_shares
from .nesting import with_inner_replication
from .pullbacks import pullbacks_of, replacement_pullback, view_pullback
from .shaping import Gradient, Tensor, copy_of, hold_value, spread, unreplicated, value_of, xp


def tensors_in(tree: object, role: str, *, waits: bool = False) -> tuple[list[Tensor], optree.PyTreeSpec]:
    """The leaves and structure of a tree of floating-point tensors. Unknown dtypes are checked only if `waits`."""
    leaves, structure = flatten(tree, namespace=PARTS)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{role} must be tensors: got {type(leaf).__name__}. Place host data with dev.replicate().")
        if (known := leaf if waits else value_of(leaf).spec) is not None and (dtype := known.dtype).kind != "f":
            raise TypeError(f"{role} must be real floating-point tensors: got {dtype}. Convert with astype(float).")
    return leaves, structure


def conform_tree(tree: Any, structure: optree.PyTreeSpec, likes: Sequence[Tensor], role: str) -> list[Tensor]:
    """The leaves of `tree` as tensors, each in the shape and dtype of its counterpart in `likes`."""
    found = []
    if any([like.device._splits for like in likes]):
        tree = split_like(tree, structure.unflatten(likes))
    for given, like in zip(structure.flatten_up_to(tree), likes):
        given = as_array(given)
        tensor = given if isinstance(given, Tensor) else like.device.replicate(given)
        tensor._value_on(like.device)
        if like.is_replicated and not tensor.is_replicated:
            raise NotReplicatedError(
                f"A replicated tensor is one value, so its entry in {role} must be replicated too."
            )
        found.append(with_inner_replication(spread(tensor.astype(like.dtype), like), like))
    return found


class Tracker:
    """The base of tapes and accumulators, which follows values through ops, views and writes."""

    _dispatches = False
    _tracked: Container[Value]
    _linked: MutableSet[Value]
    """The views for which a pullback to their parent has been recorded."""

    def _add(self, pullback: Pullback) -> None:
        raise NotImplementedError

    def __init__(self) -> None:
        self._watched_views: dict[Value, list[Value]] = {}

    def _is_variable(self, value: Value) -> bool:
        """Whether `value` belongs to a variable, and so is tracked without a call to `watch`."""
        return False

    def _wants(self, inputs: Sequence[Value]) -> bool:
        value: Value | None
        for value in inputs:
            while value is not None:
                if value in self._tracked or value in self._watched_views or self._is_variable(value):
                    return True
                value = value.parent
        return False

    def _follow(self, value: Value) -> None:
        """Record the pullbacks that link the view `value` to a tracked value, if there is one."""
        for view in value.ancestry()[1:]:
            if view.parent in self._tracked and view not in self._linked:
                self._linked.add(view)
                self._add(view_pullback(view, differentiate))

    def _note_watched(self, value: Value) -> None:
        if value.path:
            self._watched_views.setdefault(value.ancestry()[0], []).append(value)

    def _record(self, op: Request, outputs: Sequence[Value]) -> None:
        for position, _ in op.targets:  # From here on, a watched view is read out of a new base.
            root = op.inputs[position].ancestry()[0]
            if root not in self._tracked:
                for view in self._watched_views.pop(root, ()):
                    self._linked.add(view)
                    self._add(replacement_pullback(None, view, root))
        self._add_pullbacks(op.inputs, pullbacks_of(op, outputs, differentiate))

    def _on_escape(self, value: Value, purpose: str) -> None:
        raise TypeError(
            f"{purpose} would lose the gradient of a tensor that an open tape or accumulator watches. To keep the "
            "gradient, compute on tensors: np.exp(x) in place of math.exp(x), or np.stack in place of np.array. "
            "If a constant is meant, use x.item(), x.tolist(), dev.gather(x) or stop_gradient(x)."
        )

    def _add_pullbacks(self, inputs: Sequence[Value], pullbacks: Sequence[Pullback]) -> None:
        for value in inputs:
            self._follow(value)
        for pullback in pullbacks:
            can_carry = any(value.spec is None or value.spec.dtype.kind in CARRIERS for value in pullback.outputs)
            if can_carry and any(value in self._tracked for value in pullback.inputs):
                self._linked |= {value for value in pullback.outputs if value.path}
                self._add(pullback)

    def __enter__(self) -> Self:
        tape_hook.start(self)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        tape_hook.stop(self)


def record_pullback(pullback: Pullback, listeners: Sequence[tape_hook.Recorder]) -> None:
    """Record a pullback that has no dispatched op, on each tracker that follows one of its inputs."""
    for each in sorted(listeners, key=lambda each: each._dispatches):
        if isinstance(each, Tracker) and each._wants(pullback.inputs):
            each._add_pullbacks(pullback.inputs, [pullback])


class GradientTape(Tracker):
    """Records the ops on watched tensors and on variables inside a ``with`` block.

    A replicated tensor is one value, and any other is one value per device. Unless the tape is
    `persistent`, `gradient` can be called once.
    """

    _watches_variables = True

    def __init__(self, persistent: bool = False) -> None:
        super().__init__()
        self._persistent = persistent
        self._is_spent = False
        self._pullbacks: list[Pullback] = []
        self._tracked: dict[Value, None] = {}
        self._linked = set()
        self._versions: dict[object, list[Value]] = {}
        """The values that each watched tensor or variable had when the tape saw it."""

    def _add(self, pullback: Pullback) -> None:
        self._pullbacks.append(pullback)
        self._tracked.update(dict.fromkeys(pullback.outputs))

    def _is_variable(self, value: Value) -> bool:
        is_variable = self._watches_variables and value.lineage is not None and value.lineage.is_variable
        return is_variable and value.spec is not None and value.spec.dtype.kind == "f"

    def _follow(self, value: Value) -> None:
        root = value.ancestry()[0]
        if root not in self._tracked and self._is_variable(root):
            self._tracked[root] = None
            self._versions.setdefault(root.lineage, []).append(root)
        super()._follow(value)

    def watch(self, tree: object) -> None:
        """Record the ops on these tensors from now on. Does not wait."""
        for tensor in tensors_in(tree, "Watched values")[0]:
            value = hold_value(tensor)
            self._follow(value)
            if not self._is_variable(value):
                versions = self._versions.setdefault(tensor._ref, [])
                if not versions or value not in self._tracked:
                    versions.append(value)
                self._tracked[value] = None
                self._note_watched(value)

    def _as_seen(self, tensor: Tensor) -> Value:
        """The tensor's value, or the last one that the tape saw if the tensor has been written since."""
        value = value_of(tensor)
        self._follow(value)
        if value in self._tracked or value.lineage is None:
            return value
        return next((each for each in reversed(self._tracked) if each.lineage is value.lineage), value)

    def _values_of(self, source: Tensor) -> list[Value]:
        value = value_of(source)
        key = value.lineage if self._is_variable(value) else source._ref
        return self._versions.get(key) or [self._as_seen(source)]

    def gradient(
        self, target: object, sources: object, output_gradients: object = None, unconnected: str = "none"
    ) -> Any:
        """The gradient of the sum of `target`'s values, for each tensor in the tree `sources`. Does not wait.

        The gradient for a replicated source is replicated, and already summed over the devices. A source
        that does not affect the target gets `None`, or zeros with ``unconnected="zero"``.
        """
        if self._is_spent:
            raise RuntimeError("This tape has already given its gradient. For more, use GradientTape(persistent=True).")
        if unconnected not in ("none", "zero"):
            raise ValueError(f'unconnected must be "none" or "zero": got {unconnected!r}.')
        leaves, structure = tensors_in(sources, "Sources", waits=True)
        targets, target_structure = flatten(target, namespace=PARTS)
        if not targets or not all(isinstance(each, Tensor) for each in targets):
            raise TypeError(f"The target must be a tensor or a tree of tensors: got {type(target).__name__}.")
        devices = {each.device for each in targets}
        for leaf in leaves:
            if leaf.device not in devices and all(each.moves_to is None for each in self._pullbacks):
                leaf._value_on(targets[0].device)
        ends = [self._as_seen(each) for each in targets]
        if any(each.dtype.kind == "c" for each in targets):
            raise LookupError("There is no gradient for a target of complex values.")
        starts = [self._values_of(leaf) for leaf in leaves]
        has_replicated_source = any(versions[0].replicated for versions in starts)
        if output_gradients is None and has_replicated_source and not all(x.is_replicated for x in flatten(target)[0]):
            raise NotReplicatedError(
                "A source is replicated, so it is one value, but the target is one value per device. Reduce the loss, "
                "and not the gradient: all_reduce(loss) for a sum, or global_reduce(terms, 'mean') for a mean. "
                "For a gradient per device, use dev.pack([w] * len(dev))."
            )
        with tape_hook.paused([self]):
            likes = [each.device._wrap(end) for each, end in zip(targets, ends)]
            if output_gradients is None:
                seeds = [xp.ones_like(like) for like in likes]
            else:
                seeds = conform_tree(output_gradients, target_structure, likes, "output_gradients")
            cotangents: ByValue = {}
            for end, seed in zip(ends, seeds):
                cotangents[end] = Cotangent(seed).plus(cotangents.get(end))
            del ends, likes, targets, target
            found = backpropagate(self._take_pullbacks(), cotangents, set().union(*starts))
            gradients = _source_gradients(leaves, starts, found, unconnected == "zero")
            return structure.unflatten(like_inputs(gradients, sources))

    def _take_pullbacks(self) -> list[Pullback]:
        if self._persistent:
            return self._pullbacks.copy()
        pullbacks, self._pullbacks, self._is_spent = self._pullbacks, [], True
        self._tracked, self._linked, self._versions, self._watched_views = {}, set(), {}, {}
        self._watches_variables = False
        return pullbacks


def _source_gradients(sources: list[Tensor], starts: list[list[Value]], found: ByValue, zeros: bool) -> Gradients:
    """Each source's gradient, summed over the values that it had and over the devices."""
    cotangents = [functools.reduce(Cotangent.plus, map(found.get, versions), Cotangent()) for versions in starts]
    grads = []
    for source, versions, cotangent, grad in zip(sources, starts, cotangents, sum_shares(cotangents)):
        if grad is None:
            grad = xp.zeros_like(source.device._wrap(versions[0])) if zeros else None
        elif not versions[0].replicated and grad.is_replicated:
            grad = unreplicated(grad)
        elif cotangent.shares is None:  # It may be a view, or another source's gradient too.
            grad = copy_of(grad)
        grads.append(grad)
    return grads


class PrivateTape(GradientTape):
    """A tape that sees only what it is told to watch."""

    _watches_variables = False


def differentiate(function: Callable[[Tensor], Tensor], x: Tensor, upstream: Tensor) -> Gradient:
    """The gradient of `function` at `x`, given the gradient `upstream` for its result."""
    with PrivateTape() as tape:
        tape.watch(x := copy_of(x))
        y = function(x)
    return cast(Gradient, tape.gradient(y, x, upstream))
