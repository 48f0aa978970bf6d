"""Templates: the arguments of a call, with placeholders for what differs between runs and devices."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class Operand:
    """A placeholder for the step's input at `position`."""

    position: int


@dataclass(frozen=True, slots=True, eq=False)
class PerDevice:
    """A placeholder for a constant that differs between devices."""

    values: tuple[Any, ...]


def per_device(values: Sequence[Any]) -> Any:
    """A `PerDevice` of `values`, or just the value if they are all equal."""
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
    """`template` with its placeholders replaced by `arrays` and by the constants of device `index`."""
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


_PLAIN = frozenset({int, bool, str, type(None), type(...), type, Operand})


def frozen(template: object, varies: bool = False) -> Hashable:
    """A hashable key that is equal only for templates that behave identically.

    Raises TypeError unless the leaves are plain constants or operands. A `PerDevice` is allowed only with `varies`.
    """
    kind: type = type(template)
    if kind in _PLAIN:
        return kind, template
    if isinstance(template, tuple | list):
        return kind, *[frozen(item, varies) for item in template]
    if isinstance(template, dict):
        return kind, *template, frozen(list(template.values()), varies)
    if isinstance(template, slice):
        return kind, frozen((template.start, template.stop, template.step), varies)
    if isinstance(template, PerDevice) and varies:
        return kind, frozen(template.values)
    if isinstance(template, float | complex | np.number | np.bool | np.dtype):
        return kind, repr(template) if isinstance(template, np.dtype) else np.array(template).tobytes(), template
    raise TypeError(f"{kind.__name__} is not a plain constant")


def leaves_of(template: Any) -> list[Any]:
    leaves: list[Any] = []
    substitute(template, leaves.append)
    return leaves
