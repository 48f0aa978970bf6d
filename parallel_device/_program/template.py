"""Templates: the arguments of a call, with placeholders for what differs between runs and devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Operand:
    """In a call's arguments: the step's input at this position."""

    position: int


@dataclass(frozen=True, slots=True, eq=False)
class PerDevice:
    """In a call's arguments: a constant that differs between devices."""

    values: tuple[Any, ...]


def per_device(values: Sequence[Any]) -> Any:
    """One constant per device, or just the constant if they are equal."""
    return values[0] if all(value == values[0] for value in values) else PerDevice(tuple(values))


def substitute(template: Any, replace: Callable[[Any], Any]) -> Any:
    """Apply `replace` to each leaf of nested lists, tuples, dicts and slices."""
    kind = type(template)
    if kind is tuple or kind is list:
        return kind([substitute(item, replace) for item in template])
    if kind is dict:
        return {name: substitute(item, replace) for name, item in template.items()}
    if kind is slice:
        return slice(replace(template.start), replace(template.stop), replace(template.step))
    return replace(template)


def fill(template: Any, arrays: Sequence[Any], index: int) -> Any:
    """The arguments that one device passes."""
    kind = type(template)
    if kind is Operand:
        return arrays[template.position]
    if kind is tuple or kind is list:
        return kind([fill(item, arrays, index) for item in template])
    if kind is PerDevice:
        return template.values[index]
    if kind is dict or kind is slice:
        return substitute(template, lambda leaf: fill(leaf, arrays, index))
    return template


def leaves_of(template: Any) -> list[Any]:
    leaves: list[Any] = []
    substitute(template, leaves.append)
    return leaves
