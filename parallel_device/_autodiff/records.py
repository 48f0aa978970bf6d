"""Turning dispatched ops into records, by finding their rules."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._dispatch.value import Request, Value
from .._ops import catalog
from .._ops.call import Call, Cast, name_of
from .._ops.functions import HostOperand, Invoke
from .._ops.transport import Exchange
from .._program.template import Operand, leaves_of, substitute
from .._program.trees import flatten, is_number_list
from .._tensor.handle import Handle
from .collective_rules import COLLECTIVE_RULES
from .engine import Record
from .product_rules import PRODUCT_RULES, RESTATED
from .rules import RULES, Unsupported, seen_through
from .shaping import numbered, reshaped, unreplicated

BUILT_IN = RULES | PRODUCT_RULES
registered: dict[Any, Callable[..., Any]] = {}
"""Users' rules, by function or op."""

Differentiate = Callable[[Callable[[Any], Any], Any, Any], Any]
"""From a function, its argument and an upstream gradient, to the gradient for the argument."""


def no_gradient(name: str, detail: str = "") -> LookupError:
    return LookupError(
        f"There is no gradient for the op {name}{' ' if detail else ''}{detail}, and it lies between a source and the "
        "target. Give it one with register_gradient or custom_gradient, or cut it off with stop_gradient."
    )


def filled_in(device: Any, outputs: Sequence[Value], upstream: list[Any]) -> tuple[list[Any], list[Any]]:
    """A gradient for every output, with zeros for those that have none, and the outputs as tensors."""
    results = [device._wrap(value) for value in outputs]
    return [np.zeros_like(result) if g is None else g for g, result in zip(upstream, results)], results


def _broadcasts_to(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    return len(shape) <= len(whole) and all(have in (1, want) for have, want in zip(shape[::-1], whole[::-1]))


def _fitting(device: Any, name: str, grad: Any, argument: Value) -> Any:
    """A user's gradient as a tensor. It may differ from its argument by broadcasting, either way."""
    grad = grad if isinstance(grad, Handle) else device.replicate(grad)
    grad._value_on(device)
    shapes = device._wrap(argument).shapes
    if not all(_broadcasts_to(have, want) or _broadcasts_to(want, have) for have, want in zip(grad.shapes, shapes)):
        raise ValueError(
            f"The gradient function of {name} must return each gradient in the shape of its argument: "
            f"got {grad.shapes} for {shapes}."
        )
    return grad


def from_user(device: Any, name: str, returned: Any, args: Sequence[Any], inputs: Sequence[Value]) -> list[Any]:
    """A user's gradient per argument, as one per input. In `args`, each input is an `Operand`."""
    if (
        len(args) == 1 and not (isinstance(returned, tuple) and len(returned) == 1 and not isinstance(args[0], tuple))
    ) or not isinstance(returned, tuple | list):
        returned = (returned,)
    has_inputs = [any(isinstance(leaf, Operand) for leaf in flatten(arg)[0]) for arg in args]
    if len(returned) > len(args) or any(has_inputs[len(returned) :]):
        raise ValueError(
            f"The gradient function of {name} must return one gradient per argument, with None where there is none: "
            f"got {len(returned)} for {len(args)}."
        )
    grads: list[Any] = [None] * len(inputs)
    for arg, given, has_input in zip(args, returned, has_inputs):
        if has_input and given is not None:
            leaves, structure = flatten(arg)
            for leaf, grad in zip(leaves, structure.flatten_up_to(given)):
                if isinstance(leaf, Operand) and grad is not None:
                    grads[leaf.position] = _fitting(device, name, grad, inputs[leaf.position])
    return grads


def _by_position(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same call with the keywords that come next given by position, which is where rules look for arrays."""
    if not kwargs or not catalog.is_numpy(function):
        return args, kwargs
    args, kwargs = list(args), dict(kwargs)
    for name in catalog.parameters(function)[len(args) :]:
        if name not in kwargs or name in ("out", "dtype"):
            break
        args.append(kwargs.pop(name))
    return tuple(args), kwargs


class _CallBackward:
    """The backward function of a NumPy call, or of a user's function."""

    def __init__(self, op: Request, outputs: Sequence[Value], differentiate: Differentiate) -> None:
        self._name, self._inputs, self._outputs = op.name, op.inputs, outputs
        self._differentiate = differentiate
        kernel: Any = op.kernel
        self._function = getattr(kernel, "function", None)
        self._keys = [op.wrapper, self._function]
        self._is_built_in = isinstance(kernel, Call) or op.is_builtin
        self._takes_trees = isinstance(kernel, Invoke)
        self._args: Any = ()
        self._kwargs: Any = {}
        if self._takes_trees:
            self._args, self._kwargs = kernel.structure.unflatten(kernel.leaves)
        elif isinstance(kernel, Call):
            self._args, self._kwargs = kernel.args, kernel.kwargs

    def users_rule(self) -> Any:
        return next(
            (rule for key, rule in registered.items() if any(key is each or key == each for each in self._keys)), None
        )

    def _tensor(self, device: Any, leaf: Any) -> Any:
        if type(leaf) is slice:
            return substitute(leaf, lambda end: self._tensor(device, end))
        if not isinstance(leaf, Operand):
            return leaf
        value = self._inputs[leaf.position]
        is_on_host = type(leaf) is HostOperand and isinstance(value.cell.parts[0], np.ndarray)
        return value.cell.parts[0].copy() if is_on_host else device._wrap(value)

    def _with_tensors(self, device: Any, arguments: Any) -> Any:
        if not self._takes_trees:
            return substitute(arguments, lambda leaf: self._tensor(device, leaf))
        leaves, structure = flatten(arguments)
        return structure.unflatten([self._tensor(device, leaf) for leaf in leaves])

    def __call__(self, device: Any, upstream: list[Any], wanted: list[bool]) -> Sequence[Any]:
        gs, ys = filled_in(device, self._outputs, upstream)
        g, y = (gs[0], ys[0]) if len(ys) == 1 else (tuple(gs), tuple(ys))
        options = {name: each for name, each in self._kwargs.items() if name != "out" or not self._is_built_in}
        args, kwargs = self._with_tensors(device, (self._args, options))
        if registered and (rule := self.users_rule()) is not None:
            places = self._places(self._args, self._kwargs)
            if any(want and isinstance(places.get(position), str) for position, want in enumerate(wanted)):
                raise no_gradient(self._name, "with respect to a keyword argument")
            return from_user(device, self._name, rule(g, y, *args, **kwargs), self._args, self._inputs)
        places = self._places(*_by_position(self._function, self._args, self._kwargs))
        args, kwargs = _by_position(self._function, args, kwargs)
        try:
            return [
                self._gradient(places.get(at), g, y, args, kwargs) if want else None for at, want in enumerate(wanted)
            ]
        except Unsupported as detail:
            raise no_gradient(self._name, str(detail)) from None

    def _places(self, args: Any, kwargs: dict[str, Any]) -> dict[int, Any]:
        """For each input: its position, that and its number in a list, or its keyword."""
        places: dict[int, Any] = {}
        for at, arg in (*enumerate(args), *kwargs.items()):
            for number, leaf in enumerate(leaves_of(arg) if self._is_built_in else flatten(arg)[0]):
                if isinstance(leaf, Operand):
                    places[leaf.position] = at if leaf is arg or isinstance(at, str) else (at, number)
        return places

    def _gradient(self, at: Any, g: Any, y: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        function = Cast if isinstance(self._function, Cast) else self._function
        if not self._is_built_in or not (function in BUILT_IN or function in RESTATED):
            raise Unsupported
        if at == "out":  # What it held before survives only where nothing was written.
            is_masked = isinstance(function, np.ufunc) and "where" in kwargs
            return np.where(kwargs["where"], 0, g) if is_masked else None
        if function in RESTATED:
            return self._by_restating(RESTATED[function], at, g, args, kwargs)
        if isinstance(at, str):
            raise Unsupported(f"with respect to {at}")
        if function in catalog.REDUCTIONS:
            args, kwargs = catalog.rest_by_name(function, args, kwargs, 1)
        return BUILT_IN[function](at, g, y, *args, **kwargs)

    def _by_restating(self, restated: Any, at: Any, g: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = {name: each for name, each in kwargs.items() if each is not None}
        try:
            inspect.signature(restated).bind(*args, **kwargs)
            x = kwargs[at] if isinstance(at, str) else args[at]
        except TypeError:
            raise Unsupported("with these arguments") from None
        args = [g.device.replicate(arg) if is_number_list(arg) and place < 2 else arg for place, arg in enumerate(args)]

        def of_one(x: Any) -> Any:
            if isinstance(at, str):
                return restated(*args, **kwargs | {at: x})
            return restated(*args[:at], x, *args[at + 1 :], **kwargs)

        # Each device must keep its own share, where a tape would sum them.
        is_shared = g.is_replicated and all(value.replicated for value in self._inputs)
        return self._differentiate(of_one, x if is_shared else unreplicated(x), g)


def _collective_record(op: Request, collective: Any, position: int, output: Value) -> Record:
    source = op.inputs[position]

    def backward(device: Any, upstream: list[Any], wanted: list[bool]) -> list[Any]:
        return [COLLECTIVE_RULES[type(collective)](collective, upstream[0], device._wrap(output), device._wrap(source))]

    return Record(op.name, [source], [output], backward, needs_totals=True, crosses_devices=True)


def view_record(value: Value, differentiate: Differentiate) -> Record:
    """The record of the last view in a value's path."""
    view: Any = value.path[-1]
    assert value.parent is not None
    op = Request(name_of(view.function), Call(view.function, (Operand(0), *view.args), view.kwargs), [value.parent], ())
    return Record(op.name, op.inputs, [value], _CallBackward(op, [value], differentiate))


def _seen_as(tensor: Any, region: Value) -> Any:
    try:
        return seen_through(tensor, region.path)
    except Unsupported as detail:
        raise no_gradient("write", f"into a view {detail}") from None


def replacement_record(old: Value | None, region: Value, new: Value) -> Record:
    """`new` is `old` with `region`, a view of it, replaced."""

    def backward(device: Any, upstream: list[Any], wanted: list[bool]) -> list[Any]:
        (g,), rest = upstream, None
        if old is not None and wanted[1]:
            rest = g.flatten()
            rest[_seen_as(numbered(g), region) - 1] = 0
            rest = reshaped(rest, g)
        return [_seen_as(g, region) if wanted[0] else None, rest]

    return Record("write", [region] if old is None else [region, old], [new], backward)


def records_of(op: Request, outputs: Sequence[Value], differentiate: Differentiate) -> list[Record]:
    if isinstance(op.kernel, Exchange):
        return [_collective_record(op, op.kernel.collective, *pair) for pair in enumerate(outputs)]
    replacements = []
    if op.targets:
        # A write is the call itself, which gives new regions, and then putting each region into its base.
        latest = {holder: op.inputs[position].ancestry()[0] for position, holder in op.targets}
        finals, regions = dict(zip(latest, outputs)), []
        if len(finals) < len(op.targets):
            return [Record(op.name, [*op.inputs, *latest.values()], outputs, _refuse(op.name))]
        for position, holder in op.targets:
            regions.append(region := op.inputs[position].rebased(finals[holder]))
            if region.path:
                replacements.append(replacement_record(latest[holder], region, finals[holder]))
        outputs = regions
    backward = _CallBackward(op, outputs, differentiate)
    is_users = isinstance(op.kernel, Invoke) or bool(registered and backward.users_rule())
    return [Record(op.name, op.inputs, outputs, backward, needs_totals=is_users), *replacements]


def _refuse(name: str) -> Any:
    def backward(*args: Any) -> Any:
        raise no_gradient(name, "with several outputs in one tensor")

    return backward
