"""Reverse mode: records, and the backward pass over them. It knows no rules.

A replicated value is one value, so the gradient for it is a sum over the devices. That sum is put off:
a `Cotangent` carries the devices' shares through linear rules as they are, and the shares that reach
the sources are added in one rendezvous.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._api.collectives import all_reduce
from .._dispatch.value import Value
from .shaping import summed_to

Backward = Callable[[Any, list[Any], list[bool]], Sequence[Any]]
"""From the device, the gradient of each output or `None`, and which inputs are wanted, to a gradient per input."""


class Record(NamedTuple):
    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    backward: Backward
    needs_totals: bool = False
    """Its rule is not one linear map on each device, so it cannot be given shares."""
    crosses_devices: bool = False
    """It treats a replicated input as one copy per device."""


class Cotangent(NamedTuple):
    whole: Any = None
    shares: Any = None
    """For a replicated value: terms, one per device, that have yet to be summed."""

    def plus(self, other: "Cotangent") -> "Cotangent":
        return Cotangent(*(a if b is None else b if a is None else a + b for a, b in zip(self, other)))

    def as_shares(self) -> Any:
        return (
            self.shares
            if self.whole is None
            else self.shares + np.where(self.whole.device.device_ids == 0, self.whole, 0)
        )


def totals(cotangents: Sequence[Cotangent | None]) -> list[Any]:
    """Finish the sums over devices, all in one rendezvous."""
    summed = all_reduce([None if each is None else each.shares for each in cotangents])
    return [
        None if each is None else Cotangent(each.whole).plus(Cotangent(total)).whole
        for each, total in zip(cotangents, summed)
    ]


def kind_of(device: Any, value: Value) -> str:
    return str((value.spec or device._wrap(value)).dtype.kind)


def pull_back(
    device: Any, record: Record, cotangents: Sequence[Cotangent | None], wanted: list[bool]
) -> list[Cotangent | None]:
    """The cotangents of a record's inputs, from those of its outputs."""
    involved = [*record.outputs, *(value for value, want in zip(record.inputs, wanted) if want)]
    if any(kind_of(device, value) == "c" for value in involved):
        raise LookupError(f"There is no gradient for the op {record.name} on complex values.")
    are_shares = not record.needs_totals and any(each and each.shares is not None for each in cotangents)
    if record.needs_totals:
        upstream = totals(cotangents)
    elif are_shares:
        upstream = [
            each and Cotangent(each.whole, 0 if each.shares is None else each.shares).as_shares() for each in cotangents
        ]
    else:
        upstream = [each and each.whole for each in cotangents]
    is_one_value = not (are_shares or record.crosses_devices) and all(value.replicated for value in record.outputs)

    results: list[Cotangent | None] = []
    for value, want, grad in zip(record.inputs, wanted, record.backward(device, upstream, wanted)):
        if grad is None or not want:
            results.append(None)
            continue
        like = device._wrap(value)
        grad = summed_to(grad, like)
        if grad.dtype != like.dtype:
            grad = grad.astype(like.dtype)
        is_share = value.replicated and not (is_one_value and grad.is_replicated)
        results.append(Cotangent(shares=grad) if is_share else Cotangent(grad))
    return results


def backpropagate(
    device: Any, records: list[Record], cotangents: dict[Value, Cotangent], sources: Collection[Value]
) -> dict[Value, Cotangent]:
    """The cotangents of the sources. Empties `records` as it goes, which frees each activation once it is used."""
    reached = set(sources)
    for record in records:
        if not reached.isdisjoint(record.inputs):
            reached.update(record.outputs)
    found = {}
    while records:
        record = records.pop()
        upstream = [cotangents.pop(value, None) for value in record.outputs]
        for value, cotangent in zip(record.outputs, upstream):
            if cotangent is not None and value in sources:
                found[value] = cotangent
        if any(upstream):
            wanted = [value in reached and kind_of(device, value) in "fc" for value in record.inputs]
            for value, more in zip(record.inputs, pull_back(device, record, upstream, wanted) if any(wanted) else ()):
                if more is not None:
                    cotangents[value] = more.plus(cotangents[value]) if value in cotangents else more
        reached.difference_update(record.outputs)
    return {value: cotangents[value] for value in sources if value in cotangents} | found
