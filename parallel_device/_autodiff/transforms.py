"""`value_and_grad`, `stop_gradient`, and user-defined gradients."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from .._api.device import ParallelDevice
from .._dispatch import tape_hook
from .._dispatch.value import Request, Value
from .._ir.template import Operand
from .._ir.trees import PARTS, flatten, is_number_list
from .._ir.types import Args, Function, Kwargs
from .._ops.callables import name_of
from .._tensor.plain_tensors import as_plain, is_split, like_inputs
from .engine import Gradients, Pullback
from .pullbacks import filled_in, from_user, registered
from .shaping import Tensor, Unsupported, copy_of, hold_value, value_of
from .tape import PrivateTape, record_pullback, tensors_in

Tree = TypeVar("Tree")


def stop_gradient(x: Tree) -> Tree:
    """A copy of the tensor or tree `x` through which no gradient flows. Does not wait."""
    leaves, structure = flatten(x, namespace=PARTS)
    with tape_hook.paused():
        return structure.unflatten([copy_of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves])  # type: ignore[return-value]


def value_and_grad(fn: Function, has_aux: bool = False) -> Callable[..., tuple[Any, Any]]:
    """A function that returns ``fn(*args)`` and its gradient for the first argument, a tree. It does not wait.

    With `has_aux`, `fn` returns ``(target, aux)``, and the result is ``((target, aux), gradient)``.
    """

    @functools.wraps(fn, updated=())
    def evaluate(first: object, /, *args: object, **kwargs: object) -> tuple[object, object]:
        leaves, structure = flatten(first, is_number_list, PARTS)
        known = next((leaf for leaf in flatten((leaves, args, kwargs))[0] if isinstance(leaf, Tensor)), None)
        if known is not None:
            leaves = [leaf if isinstance(leaf, Tensor) else known.device.replicate(leaf) for leaf in leaves]
        # Tensors of their own, so that a use of the same one through another argument does not count.
        own = [copy_of(leaf) for leaf in tensors_in(leaves, "The leaves of the first argument")[0]]
        with PrivateTape() as tape:
            tape.watch(own)
            result = fn(structure.unflatten(own), *args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"With has_aux=True, {name_of(fn)} must return (target, aux): got {type(result).__name__}.")
        gradients = tape.gradient(result[0] if has_aux else result, own, unconnected="zero")
        return like_inputs((result, structure.unflatten(gradients)), (first, args, kwargs))  # type: ignore[no-any-return]

    return evaluate


def register_gradient(function_or_op: Function, backward: Function) -> None:
    """Set the gradient of a NumPy function, an `op`, or a function that is run on the devices. Does not wait.

    ``backward(upstream, result, *args, **kwargs)`` gets tensors, and returns one gradient per positional
    argument, as a tuple if there are several.
    """
    if not (callable(function_or_op) and callable(backward)):
        raise TypeError(f"register_gradient takes two functions: got {function_or_op!r} and {backward!r}.")
    registered[function_or_op] = backward


class _ClosureRecorder:
    """A recorder that collects the values that a function uses but did not get as positional arguments."""

    _dispatches = False

    def __init__(self, given: Sequence[Value]) -> None:
        self._inside = set(given)
        self.found: dict[Value, None] = {}

    def _wants(self, inputs: Sequence[Value]) -> bool:
        return True

    def note(self, used: Iterable[Value]) -> None:
        self.found.update({value: None for value in used if self._inside.isdisjoint(value.ancestry())})

    def _record(self, op: Request, outputs: Sequence[Value]) -> None:
        self.note(op.inputs)
        self._inside.update(outputs)

    def _on_escape(self, value: Value, purpose: str) -> None:
        """Allow the host escape: the function's own backward function supplies the gradient."""
        self.note([value])


def _whole(tree: Any) -> Any:
    """A tree with its split arrays replicated, since a user's backward function takes one gradient for each."""
    leaves, structure = flatten(tree)
    return (
        structure.unflatten([as_plain(x) if is_split(x) else x for x in leaves]) if any(map(is_split, leaves)) else tree
    )


def custom_gradient(fn: Callable[..., tuple[object, Function]]) -> Function:
    """Decorate a function that returns ``(result, backward)``. The wrapper returns `result`, and adds no wait.

    ``backward(upstream)`` returns one gradient per positional argument, as a tuple if there are several.
    """
    name = name_of(fn)

    def call(args: Args, kwargs: Kwargs) -> tuple[object, Function]:
        returned = fn(*args, **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise TypeError(f"{name} has a custom gradient, so it must return (result, backward).")
        return returned

    @functools.wraps(fn, updated=())
    def wrapper(*args: object, **kwargs: object) -> object:
        if not (listeners := tape_hook.listening()):
            return call(args, kwargs)[0]
        leaves, structure = flatten(args := _whole(args))
        given: list[Value] = []
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                leaves[position] = Operand(len(given))
                given.append(hold_value(leaf))
        # The ops inside are still recorded: `backward` may use their results, and be differentiated in turn.
        tape_hook.start(closure := _ClosureRecorder(given))
        try:
            result, backward = call(args, kwargs)
            result = _whole(result)
        finally:
            tape_hook.stop(closure)
        closure.note(value_of(each) for each in flatten(result)[0] if isinstance(each, Tensor))
        results, result_structure = flatten(result := stop_gradient(result))
        outputs = [hold_value(each) for each in results if isinstance(each, Tensor)]
        inputs, template = [*given, *closure.found], structure.unflatten(leaves)
        is_tensor = [isinstance(each, Tensor) for each in results]

        def pull(device: ParallelDevice, upstream: Gradients, wanted: list[bool]) -> Gradients:
            if any(wanted[len(given) :]):
                raise Unsupported("with respect to a tensor that is not one of its positional arguments")
            grads = iter(filled_in(device, outputs, upstream))
            returned = backward(result_structure.unflatten([next(grads) if flag else None for flag in is_tensor]))
            return from_user(device, name, returned, template, inputs)  # type: ignore[arg-type]

        record_pullback(Pullback(name, inputs, outputs, pull, needs_totals=True), listeners)
        return result

    return wrapper
