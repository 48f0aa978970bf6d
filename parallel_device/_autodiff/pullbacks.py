"""Turning dispatched ops into pullbacks, by finding their derivatives."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._api import placement
from .._api.device import ParallelDevice
from .._collectives.arithmetic import Collective
from .._collectives.transport import Exchange
from .._dispatch.value import Request, Value
from .._ir.program import Instruction
from .._ir.template import Operand, fill, leaves_of, substitute
from .._ir.trees import flatten, is_number_list
from .._ir.types import Args, Function, Kwargs, Shape
from .._ops.arguments import parameters, rest_by_name
from .._ops.callables import Cast, name_of
from .._ops.record import Kind, op_of
from .._ops.user_functions import HostOperand, Invoke
from .._runtime.slot import Routine
from . import collectives, elementwise, joins, moves, products, reductions, special
from .engine import Gradients, Pullback
from .nesting import match_replication
from .products import DECOMPOSED
from .shaping import Gradient, Place, Tensor, Unsupported, numbered, reshaped, unreplicated, xp

BUILT_IN = elementwise.DERIVATIVES | reductions.DERIVATIVES | moves.DERIVATIVES | products.DERIVATIVES
BUILT_IN |= joins.DERIVATIVES
# match_replication is its own transpose, and the engine already applies it to every gradient.
BUILT_IN[match_replication] = lambda at, upstream, *args: upstream if at == 0 else None
registered: dict[object, Function] = {}
"""What users gave to `register_gradient`, by function or op."""

Differentiate = Callable[[Callable[[Tensor], Tensor], Tensor, Tensor], Gradient]
"""``differentiate(function, x, upstream)`` returns the gradient for `x`."""


def filled_in(device: ParallelDevice, outputs: Sequence[Value], upstream: Gradients) -> list[Tensor]:
    """A gradient for every output, with zeros for those that have none."""
    return [xp.zeros_like(device._wrap(value)) if g is None else g for g, value in zip(upstream, outputs)]


def _broadcasts_to(shape: Shape, whole: Shape) -> bool:
    return len(shape) <= len(whole) and all(have in (1, want) for have, want in zip(shape[::-1], whole[::-1]))


def _check_gradient(device: ParallelDevice, name: str, given: object, argument: Value) -> Tensor:
    """A user's gradient as a tensor. Raises unless it broadcasts to its argument, or the argument to it."""
    grad = given if isinstance(given, Tensor) else device.replicate(given)
    grad._value_on(device)
    shapes = device._wrap(argument).shapes
    if not all(_broadcasts_to(have, want) or _broadcasts_to(want, have) for have, want in zip(grad.shapes, shapes)):
        raise ValueError(
            f"The gradient function of {name} must return each gradient in the shape of its argument: "
            f"got {grad.shapes} for {shapes}."
        )
    return grad


def from_user(device: ParallelDevice, name: str, returned: Any, args: Args, inputs: Sequence[Value]) -> Gradients:
    """One gradient per input, from a user's gradient per argument. In `args`, each input is an `Operand`."""
    is_wrapped = isinstance(returned, tuple) and len(returned) == 1
    if not isinstance(returned, tuple | list) or (len(args) == 1 and (not is_wrapped or isinstance(args[0], tuple))):
        returned = (returned,)
    has_inputs = [any(isinstance(leaf, Operand) for leaf in flatten(arg)[0]) for arg in args]
    if len(returned) > len(args) or any(has_inputs[len(returned) :]):
        raise ValueError(
            f"The gradient function of {name} must return one gradient per argument, with None where there is none: "
            f"got {len(returned)} for {len(args)}."
        )
    grads: list[Gradient] = [None] * len(inputs)
    for arg, given, has_input in zip(args, returned, has_inputs):
        if has_input and given is not None:
            leaves, structure = flatten(arg)
            for leaf, grad in zip(leaves, structure.flatten_up_to(given)):
                if isinstance(leaf, Operand) and grad is not None:
                    grads[leaf.position] = _check_gradient(device, name, grad, inputs[leaf.position])
    return grads


def _by_position(function: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The call's arguments with leading keywords made positional, since derivatives find arrays by position."""
    if not kwargs or op_of(function).kind is Kind.UNKNOWN:
        return args, kwargs
    kwargs = dict(kwargs)
    for name in parameters(function)[len(args) :]:
        if name not in kwargs or name in ("out", "dtype"):
            break
        args += (kwargs.pop(name),)
    return args, kwargs


class _CallBackward:
    """The backward function of a NumPy call, or of a user's function."""

    def __init__(self, op: Request, outputs: Sequence[Value], differentiate: Differentiate) -> None:
        self._name, self._inputs, self._outputs = op.name, op.inputs, outputs
        self._differentiate = differentiate
        function = op.instruction.function
        self._function, self._args, self._kwargs = function, op.instruction.args, op.instruction.kwargs
        self._takes_trees = isinstance(function, Invoke)
        if isinstance(function, Invoke):
            self._function = function.function
            self._args, self._kwargs = function.arguments()
        elif op.scalars:
            self._args = fill(self._args, [*map(Operand, range(len(op.inputs))), *op.scalars], 0)
        self._keys = [op.wrapper, self._function]
        self._is_built_in = not isinstance(function, Routine) or op.is_builtin

    def user_backward(self) -> Function | None:
        """The backward function that `register_gradient` gave this op, or `None`."""
        return next((backward for key, backward in registered.items() if key in self._keys), None)

    def _tensor(self, device: ParallelDevice, leaf: object) -> object:
        if type(leaf) is slice:
            return substitute(leaf, lambda end: self._tensor(device, end))
        if not isinstance(leaf, Operand):
            return leaf
        value = self._inputs[leaf.position]
        is_on_host = type(leaf) is HostOperand and isinstance(value.storage.parts[0], np.ndarray)
        return value.storage.parts[0].copy() if is_on_host else device._wrap(value)

    def _with_tensors(self, device: ParallelDevice, arguments: tuple[Args, Kwargs]) -> Any:
        if not self._takes_trees:
            return substitute(arguments, lambda leaf: self._tensor(device, leaf))
        leaves, structure = flatten(arguments)
        return structure.unflatten([self._tensor(device, leaf) for leaf in leaves])

    def __call__(self, device: ParallelDevice, upstream: Gradients, wanted: list[bool]) -> Gradients:
        gs, ys = filled_in(device, self._outputs, upstream), [device._wrap(value) for value in self._outputs]
        g, y = (gs[0], ys[0]) if len(ys) == 1 else (tuple(gs), tuple(ys))
        options = {name: each for name, each in self._kwargs.items() if name != "out" or not self._is_built_in}
        args, kwargs = self._with_tensors(device, (self._args, options))
        if registered and (backward := self.user_backward()) is not None:
            places = self._places(self._args, self._kwargs)
            if any(want and isinstance(places.get(position), str) for position, want in enumerate(wanted)):
                raise Unsupported("with respect to a keyword argument")
            return from_user(device, self._name, backward(g, y, *args, **kwargs), self._args, self._inputs)
        places = self._places(*_by_position(self._function, self._args, self._kwargs))
        args, kwargs = _by_position(self._function, args, kwargs)
        lists: dict[int, list[Gradient]] = {}

        def gradient(at: Place | str | None) -> Any:
            if not isinstance(at, tuple):
                return self._gradient(at, g, y, args, kwargs)
            found = lists.get(at[0]) or self._gradient(at, g, y, args, kwargs)
            return lists.setdefault(at[0], found)[at[1]] if isinstance(found, list) else found

        return [gradient(places.get(position)) if want else None for position, want in enumerate(wanted)]

    def _places(self, args: Args, kwargs: Kwargs) -> dict[int, Place | str]:
        """The `Place` or the keyword of each input in the call, keyed by the input's position."""
        places: dict[int, Place | str] = {}
        at: Any
        for at, arg in (*enumerate(args), *kwargs.items()):
            for number, leaf in enumerate(leaves_of(arg) if self._is_built_in else flatten(arg)[0]):
                if isinstance(leaf, Operand):
                    places[leaf.position] = at if leaf is arg or isinstance(at, str) else (at, number)
        return places

    def _gradient(self, at: Place | str | None, g: Any, y: object, args: Args, kwargs: Kwargs) -> Any:
        function = Cast if isinstance(self._function, Cast) else self._function
        if not self._is_built_in:
            raise Unsupported
        derivative = BUILT_IN.get(function) or special.derivative_of(function)
        if at == "out":  # What it held before survives only where nothing was written.
            is_masked = isinstance(function, np.ufunc) and "where" in kwargs
            return xp.where(kwargs["where"], 0, g) if is_masked else None
        if function in DECOMPOSED:
            return self._by_decomposition(DECOMPOSED[function], at, g, args, kwargs)
        if derivative is None:
            raise Unsupported
        if isinstance(at, str):
            raise Unsupported(f"with respect to {at}")
        if function and op_of(function).kind is Kind.REDUCTION:
            args, kwargs = rest_by_name(function, args, kwargs, 1)
        return derivative(at, g, y, *args, **kwargs)

    def _by_decomposition(self, decomposed: Function, at: Any, g: Tensor, args: Args, kwargs: Kwargs) -> Gradient:
        """The gradient for the argument at `at`, found by differentiating the op's decomposition."""
        kwargs = {name: each for name, each in kwargs.items() if each is not None}
        try:
            inspect.signature(decomposed).bind(*args, **kwargs)
            x = kwargs[at] if isinstance(at, str) else args[at]
        except TypeError:
            raise Unsupported("with these arguments") from None
        args = (*(g.device.replicate(arg) if is_number_list(arg) else arg for arg in args[:2]), *args[2:])

        def of_one(x: Tensor) -> Any:
            if isinstance(at, str):
                return decomposed(*args, **kwargs | {at: x})
            return decomposed(*args[:at], x, *args[at + 1 :], **kwargs)

        # Each device must keep its own partial sum, where a tape would sum them.
        is_shared = g.is_replicated and all(value.replicated for value in self._inputs)
        return self._differentiate(of_one, x if is_shared else unreplicated(x), g)


def _collective_pullback(op: Request, collective: Collective, source: Value, output: Value) -> Pullback:
    derivative = collectives.DERIVATIVES[type(collective)]

    def backward(device: ParallelDevice, upstream: Gradients, wanted: list[bool]) -> Gradients:
        return [derivative(collective, upstream[0], device._wrap(output), device._wrap(source))]

    return Pullback(op.name, [source], [output], backward, needs_totals=True, crosses_devices=True)


def _pack_pullback(op: Request, outputs: Sequence[Value]) -> Pullback:
    _, outer, indices = op.instruction.args

    def backward(device: ParallelDevice, upstream: Gradients, wanted: list[bool]) -> Gradients:
        parts = outer.unpack(upstream[0])
        return [parts[index] for index in indices]

    return Pullback(op.name, op.inputs, outputs, backward, needs_totals=True, moves_to=outer)


def _unpack_pullback(op: Request, outputs: Sequence[Value]) -> Pullback:
    outer, inner, index = op.instruction.args

    def backward(device: ParallelDevice, upstream: Gradients, wanted: list[bool]) -> Gradients:
        parts = outer.unpack(xp.zeros_like(outer._wrap(op.inputs[0])))
        parts[index] = upstream[0]
        return [outer.pack(parts)]

    return Pullback(op.name, op.inputs, outputs, backward, needs_totals=True, moves_to=inner)


def view_pullback(value: Value, differentiate: Differentiate) -> Pullback:
    """The pullback of the last view in a value's path."""
    view: Any = value.path[-1]
    assert value.parent is not None
    instruction = Instruction(view.function, (Operand(0), *view.args), view.kwargs)
    op = Request(name_of(view.function), instruction, [value.parent], ())
    return Pullback(op.name, op.inputs, [value], _CallBackward(op, [value], differentiate))


def _seen_as(tensor: Tensor, region: Value) -> Tensor:
    try:
        return moves.apply_views(tensor, region.path)
    except Unsupported as detail:
        raise Unsupported(f"into a view {detail}") from None


def replacement_pullback(old: Value | None, region: Value, new: Value) -> Pullback:
    """The pullback of a write through a view: `new` is `old` with its view `region` replaced."""

    def backward(device: ParallelDevice, upstream: Gradients, wanted: list[bool]) -> Gradients:
        (g,), rest = filled_in(device, [new], upstream), None
        if old is not None and wanted[1]:
            rest = xp.ravel(g).copy()
            rest[_seen_as(numbered(g), region) - 1] = 0
            rest = reshaped(rest, g)
        return [_seen_as(g, region) if wanted[0] else None, rest]

    return Pullback("write", [region] if old is None else [region, old], [new], backward)


def pullbacks_of(op: Request, outputs: Sequence[Value], differentiate: Differentiate) -> list[Pullback]:
    """The pullbacks of a dispatched op, in forward order."""
    if isinstance(function := op.instruction.function, Exchange):
        return [_collective_pullback(op, function.collective, *pair) for pair in zip(op.inputs, outputs)]
    if function is placement.pack:
        return [_pack_pullback(op, outputs)]
    if function is placement.unpack:
        return [_unpack_pullback(op, outputs)]
    replacements = []
    if op.targets:
        # A write is the call itself, which gives new regions, and then putting each region into its base.
        latest = {holder: op.inputs[position].ancestry()[0] for position, holder in op.targets}
        finals, regions = dict(zip(latest, outputs)), []
        if len(finals) < len(op.targets):
            return [Pullback(op.name, [*op.inputs, *latest.values()], outputs, _refuse)]
        for position, holder in op.targets:
            regions.append(region := op.inputs[position].rebased(finals[holder]))
            if region.path:
                replacements.append(replacement_pullback(latest[holder], region, finals[holder]))
        outputs = regions
    backward = _CallBackward(op, outputs, differentiate)
    is_users = isinstance(function, Invoke) or bool(registered and backward.user_backward())
    return [Pullback(op.name, op.inputs, outputs, backward, needs_totals=is_users), *replacements]


def _refuse(*args: object) -> Gradients:
    raise Unsupported("with several outputs in one tensor")
