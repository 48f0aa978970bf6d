"""Replication inside the components of a nested device, which the outer device's ops know nothing of."""

from .._api.collectives import dispatch_collective
from .._ops.collectives import AllReduce
from .._ops.record import Op, define
from .._program.types import Component
from .._tensor.apply import apply
from .shaping import Tensor, unreplicated


def with_inner_replication(grad: Tensor, like: Tensor) -> Tensor:
    """The gradient for `like`, with each inner tensor replicated only if that of `like` is. Does not wait."""
    if not any(slot.holds_tensors for slot in like.device._dispatcher.backend.slots):
        return grad
    result: Tensor = apply(like.device, match_replication, (grad, like))
    return result


def match_replication(grad: Component, like: Component) -> Component:
    """On one component. A replicated inner tensor is one value, so the inner devices' shares for it are summed."""
    if not isinstance(like, Tensor):
        return grad
    if not like.is_replicated:
        grad = unreplicated(grad)
    elif not grad.is_replicated:
        (grad,) = dispatch_collective(AllReduce("sum"), [grad])
    return with_inner_replication(grad, like)


define(Op(infer=lambda function, args, kwargs: [args[0]], can_fail=False), match_replication)
