"""Calling a user's function on each device, and checking its results. Runs on the workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optree

from .._ir.layout import read_only
from .._ir.metadata import common_dtype, listing
from .._ir.template import Operand
from .._ir.trees import flatten
from .._ir.types import Array, Component, Function
from .._runtime.buffer_pool import retrying_pure
from .._runtime.ownership import is_exclusive
from .._runtime.slot import Routine, Slot
from .._runtime.step import Unplaced
from .callables import name_of
from .retry import retrying


class Bundle(NamedTuple):
    """One device's tree of results, whose structure was not known in advance."""

    structure: optree.PyTreeSpec
    leaves: list[Component]


class HostOperand(Operand):
    """An input that stays a NumPy array on every back end."""

    __slots__ = ()


class NumberOperand(Operand):
    """A scalar input that the function gets as a Python number."""

    __slots__ = ()


def _argument(operand: Operand, arrays: Sequence[Component]) -> Any:
    array = arrays[operand.position]
    return array.item() if type(operand) is NumberOperand else array


def lend(array: Component, slot: Slot) -> Component:
    """`array` as it is passed to a user's function: on the slot's device, and guarded against writes."""
    if type(array) is Unplaced:
        array = slot.to_device(array.host)
    return slot.lend(array)


def _owner(array: Array) -> Array:
    return array.base if isinstance(array.base, np.ndarray) else array


def keep(leaves: list[Component], slot: Slot, inputs: Sequence[Component] = ()) -> list[Component]:
    """Turn arrays and numbers from a user's function into components that the user cannot change.

    `leaves` must be the only reference to them that the caller holds.
    """
    immutable = {id(_owner(array)) for array in inputs if isinstance(array, np.ndarray)}
    kept = []
    for position in range(len(leaves)):
        if type(leaves[position]) is np.ndarray and is_exclusive(leaves, position):
            kept.append(slot.adopt(leaves[position]))
        elif isinstance(leaf := leaves[position], np.ndarray):
            is_input = not leaf.flags.writeable and leaf.flags.forc and id(_owner(leaf)) in immutable
            kept.append(slot.adopt(leaf if is_input else retrying_pure(leaf.copy, "K")))
        else:
            component = slot.adopt(leaf)
            is_foreign = component is leaf and not isinstance(leaf, np.generic)
            kept.append(slot.private_copy(leaf) if is_foreign else component)
    return kept


def _is_flat_sequence(structure: optree.PyTreeSpec) -> bool:
    return structure.is_one_level() and issubclass(structure.type or object, tuple | list)


@dataclass(slots=True, eq=False)
class Invoke(Routine):
    """``function(*args, **kwargs)`` on each device, for a function that may do anything."""

    is_function = True
    function: Function
    structure: optree.PyTreeSpec
    """The pytree structure of ``(args, kwargs)``."""
    leaves: list[Component]
    outputs: int | None
    """How many arrays the function must return, or `None` for any tree, which becomes one `Bundle`."""
    is_outermost: bool = True
    """True if the step ends when the function returns. False inside a traced function."""
    is_builtin: bool = False
    """True if the function is NumPy's and has no side effects, so a back end may call it again on the host."""

    def arguments(self, arrays: Sequence[Component] = ()) -> Any:
        """``(args, kwargs)``, with `arrays` in place of the operands if any are given."""
        return self.structure.unflatten(
            [_argument(leaf, arrays) if arrays and isinstance(leaf, Operand) else leaf for leaf in self.leaves]
        )

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        on_host = {leaf.position for leaf in self.leaves if type(leaf) is HostOperand}
        lent = [read_only(array) if place in on_host else lend(array, slot) for place, array in enumerate(arrays)]
        args, kwargs = self.arguments(lent)
        leaves, structure = flatten(retrying(self.function, *args, **kwargs))
        if self.is_outermost:
            slot.meet(slot).leave()
        else:
            slot.meet(slot).share("no collective before its function returned", None, len)
        if self.outputs is None:
            return (Bundle(structure, keep(leaves, slot, arrays)),)
        is_flat = structure.is_leaf() if self.outputs == 1 else _is_flat_sequence(structure)
        if len(leaves) != self.outputs or not is_flat:
            raise ValueError(
                f"{name_of(self.function)} was wrapped with outputs={self.outputs}, but returned {structure}. "
                "Give op() the number of arrays that it returns, or use run() for any tree."
            )
        return keep(leaves, slot, arrays)


class ResultType(NamedTuple):
    """The structure and dtypes of one device's results, on which all devices must agree."""

    structure: optree.PyTreeSpec | None
    dtypes: list[Component]


def result_type_of(results: Sequence[Component]) -> ResultType:
    structure, leaves = results[0] if type(results[0]) is Bundle else (None, results)
    return ResultType(structure, [leaf.dtype for leaf in leaves])


def check_result_types(name: str, result_types: Sequence[ResultType], devices: Sequence[str]) -> None:
    """Raise unless the devices' results can be packed together."""
    structures = [each.structure for each in result_types]
    if any(structure != structures[0] for structure in structures):
        raise ValueError(f"{name} must return the same structure on every device: got {listing(devices, structures)}.")
    for dtypes in zip(*(each.dtypes for each in result_types)):
        common_dtype(dtypes, devices, f"A result of {name}")
