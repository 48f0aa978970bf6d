"""Reverse mode: pullbacks, and the backward pass over them. The derivatives themselves are in other modules.

A replicated value is one value, so its gradient is a sum over the devices. That sum is deferred: a `Cotangent` carries
each device's partial sum (its share) through linear derivatives, and the shares that reach the sources are added in one
``all_reduce``.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._api.collectives import all_reduce
from .._api.device import ParallelDevice
from .._dispatch.value import Value
from .._tensor.host_escapes import CARRIERS
from .nesting import with_inner_replication
from .shaping import Gradient, Unsupported, unbroadcast, xp

Gradients = Sequence[Gradient]
Backward = Callable[[ParallelDevice, Gradients, list[bool]], Gradients]
"""``backward(device, output_gradients, wanted)`` returns one gradient per input. `wanted` flags the needed ones."""


class Pullback(NamedTuple):
    """The backward function of one op, with the op's inputs and outputs."""

    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    backward: Backward
    needs_totals: bool = False
    """True if `backward` is not the same linear function on each device, so partial sums must be added up first."""
    crosses_devices: bool = False
    """True if the op treats a replicated input as one copy per device."""
    moves_to: ParallelDevice | None = None
    """The device of the outputs, if the inputs are on other devices."""


class Cotangent(NamedTuple):
    """A gradient during the backward pass: `whole` plus the sum of `shares` over the devices."""

    whole: Gradient = None
    shares: Gradient = None
    """For a replicated value: partial sums, one per device, that have yet to be added up."""

    @property
    def device(self) -> ParallelDevice:
        return next(each.device for each in self if each is not None)

    def plus(self, other: "Cotangent | None") -> "Cotangent":
        return Cotangent(*map(_add, self, other)) if other else self

    def as_shares(self) -> Gradient:
        """The gradient as one partial sum per device, with `whole` counted on device 0."""
        if self.whole is None:
            return self.shares
        return _add(self.shares, xp.where(self.whole.device.device_ids == 0, self.whole, 0))


Cotangents = Sequence[Cotangent | None]
ByValue = dict[Value, Cotangent]


def _add(a: Gradient, b: Gradient) -> Gradient:
    return a if b is None else b if a is None else a + b


def sum_shares(cotangents: Cotangents) -> Gradients:
    """The gradient that each cotangent stands for. Shares are added in one ``all_reduce`` per ParallelDevice."""
    pending: dict[ParallelDevice, dict[int, Gradient]] = {}
    for position, each in enumerate(cotangents):
        if each and each.shares is not None:
            pending.setdefault(each.device, {})[position] = each.shares
    summed = {position: total for shares in pending.values() for position, total in all_reduce(shares).items()}
    return [_add(each.whole, summed.get(position)) if each else None for position, each in enumerate(cotangents)]


def kind_of(device: ParallelDevice, value: Value) -> str:
    """The ``dtype.kind`` of `value`. Waits if the dtype is not known yet."""
    return str((value.spec or device._wrap(value)).dtype.kind)


_NOT_REAL = {"c": "complex values", "V": "records or dtypes that NumPy lacks", "S": "strings", "U": "strings"}


def require_real(device: ParallelDevice, name: str, values: Sequence[Value]) -> None:
    for value in values:
        if what := _NOT_REAL.get(kind_of(device, value)):
            raise LookupError(
                f"There is no gradient for the op {name} on {what}. Keep watched values in real floating-point "
                "tensors, or cut them off with stop_gradient."
            )


def pull_back(device: ParallelDevice, pullback: Pullback, cotangents: Cotangents, wanted: list[bool]) -> Cotangents:
    """The cotangents of a pullback's inputs, from those of its outputs."""
    require_real(device, pullback.name, [*pullback.outputs, *itertools.compress(pullback.inputs, wanted)])
    are_shares = not pullback.needs_totals and any(each and each.shares is not None for each in cotangents)
    if pullback.needs_totals:
        upstream = sum_shares(cotangents)
    else:
        upstream = [(each.as_shares() if are_shares else each.whole) if each else None for each in cotangents]
    try:
        grads = pullback.backward(device, upstream, wanted)
    except Unsupported as detail:
        raise LookupError(
            f"There is no gradient for the op {f'{pullback.name} {detail}'.rstrip()}, and it lies between a source and "
            "the target. Give it one with register_gradient or custom_gradient, or cut it off with stop_gradient."
        ) from None
    is_one_value = not (are_shares or pullback.crosses_devices) and all(value.replicated for value in pullback.outputs)
    is_one_value |= pullback.moves_to is not None

    results: list[Cotangent | None] = []
    for value, want, grad in zip(pullback.inputs, wanted, grads):
        if grad is None or not want:
            results.append(None)
            continue
        like = grad.device._wrap(value)
        grad = unbroadcast(grad, like)
        if grad.dtype != like.dtype:
            grad = grad.astype(like.dtype)
        grad = with_inner_replication(grad, like)
        is_share = value.replicated and not (is_one_value and grad.is_replicated)
        results.append(Cotangent(shares=grad) if is_share else Cotangent(grad))
    return results


def backpropagate(pullbacks: list[Pullback], cotangents: ByValue, sources: set[Value]) -> ByValue:
    """The cotangents of the sources. Empties `pullbacks` as it goes, which frees each activation once it is used."""
    reached = set(sources)
    for pullback in pullbacks:
        if not reached.isdisjoint(pullback.inputs):
            reached.update(pullback.outputs)
    found: ByValue = {}
    while pullbacks:
        pullback = pullbacks.pop()
        upstream = [cotangents.pop(value, None) for value in pullback.outputs]
        found |= {value: each for value, each in zip(pullback.outputs, upstream) if each and value in sources}
        device = next((each.device for each in upstream if each), None)
        wanted = [
            device is not None and value in reached and kind_of(device, value) in CARRIERS for value in pullback.inputs
        ]
        if device is not None and any(wanted):
            for value, more in zip(pullback.inputs, pull_back(device, pullback, upstream, wanted)):
                if more is not None:
                    cotangents[value] = more.plus(cotangents.get(value))
        reached.difference_update(pullback.outputs)
    return {value: cotangents[value] for value in sources if value in cotangents} | found
