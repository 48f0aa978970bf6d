"""Replication of gradients on nested devices, where the outer device's ops do not track inner replication."""

from .._api.collectives import dispatch_collective
from .._collectives.arithmetic import AllReduce
from .._ir.types import Component
from .._ops.record import Op, define
from .._tensor.apply import apply
from .shaping import Tensor, unreplicated


def with_inner_replication(grad: Tensor, like: Tensor) -> Tensor:
    """The gradient for `like`, with each inner tensor replicated only if that of `like` is. Does not wait."""
    if not any(slot.holds_tensors for slot in like.device._dispatcher.backend.slots):
        return grad
    result: Tensor = apply(like.device, match_replication, (grad, like))
    return result


def match_replication(grad: Component, like: Component) -> Component:
    """One component of `grad`, replicated as `like` is. For a replicated `like`, inner partial sums are added up."""
    if not isinstance(like, Tensor):
        return grad
    if not like.is_replicated:
        grad = unreplicated(grad)
    elif not grad.is_replicated:
        (grad,) = dispatch_collective(AllReduce("sum"), [grad])
    return with_inner_replication(grad, like)


define(Op(infer=lambda function, args, kwargs: [args[0]], can_fail=False), match_replication)
