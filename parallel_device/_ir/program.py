"""Instructions and programs: what to compute, with no arrays in it.

A *register* is a number that names a value in a program: `k` for its result `k`, and `~k` for its input `k`.
Both index one list, which holds the results followed by the inputs in reverse.
"""

import functools
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .template import fill, frozen
from .types import Args, Component, Function, Kwargs

_ARITHMETIC = int | float | complex | np.number | np.bool | np.datetime64


@dataclass(frozen=True, eq=False)
class View:
    """``function(array, *args, **kwargs)``, which shares memory with `array`."""

    function: Function
    args: Args
    kwargs: Kwargs
    varies: bool = False
    """True if some argument differs between devices."""

    def __call__(self, array: Component, index: int) -> Component:
        if self.varies:
            return self.function(array, *fill(self.args, (), index), **fill(self.kwargs, (), index))
        return self.function(array, *self.args, **self.kwargs)

    def __reduce__(self) -> tuple[Function, Args]:
        return view_of, (self.function, self.args, self.kwargs, self.varies)


Path = tuple[View, ...]

other_ways_to_view: dict[type, Function] = {}
"""For array classes whose views differ from NumPy's: a function ``(array, view, index)`` that takes the view."""


def follow(array: Component, path: Path, index: int) -> Component:
    """The result of applying each view of `path` in turn to the component of device `index`."""
    for view in path:
        other_way = other_ways_to_view.get(type(array))
        array = view(array, index) if other_way is None else other_way(array, view, index)
    return array


@dataclass(frozen=True, eq=False)
class Instruction:
    """``function(*args, **kwargs)``, with an `Operand` for each array, and for each scalar of an elementwise op."""

    function: Function
    args: Args
    kwargs: Kwargs
    results: int | None = None
    """How many arrays the call returns as a tree: `None` for one bare array, and 0 for a write."""
    targets: tuple[int, ...] = ()
    """The positions of the operands that the call writes."""
    is_data: bool = False
    """True for a built-in call with only plain constants. Such instructions are interned, and caches may keep them."""
    on_scalars: Function | None = None
    """The Python operator that the user wrote. Unlike the ufunc, it reports integer overflow on scalars."""

    def function_for(self, args: Args) -> Function:
        """The function to call on `args`: `on_scalars` if there is one and all are scalars, or else `function`."""
        if self.on_scalars is not None and all(isinstance(arg, _ARITHMETIC) for arg in args):
            return self.on_scalars
        return self.function

    def __reduce__(self) -> tuple[Function, Args]:
        fields = self.function, self.args, self.kwargs, self.results, self.targets
        return (instruction_of, (*fields, self.on_scalars)) if self.is_data else (Instruction, fields)


_views: weakref.WeakValueDictionary[Hashable, View] = weakref.WeakValueDictionary()
_instructions: weakref.WeakValueDictionary[Hashable, Instruction] = weakref.WeakValueDictionary()


def view_of(function: Function, args: Args, kwargs: Kwargs, varies: bool = False) -> View:
    """A `View`, interned if its arguments are plain constants, so that programs with equal views are equal."""
    view = View(function, args, kwargs, varies)
    try:
        return _views.setdefault((function, frozen(args, varies), frozen(kwargs, varies)), view)
    except TypeError:
        return view


@functools.lru_cache(maxsize=4096)
def view_on_device(view: View, index: int) -> View:
    """The view with the arguments of one device."""
    return view_of(view.function, *fill((view.args, view.kwargs), (), index)) if view.varies else view


def instruction_of(
    function: Function,
    args: Args,
    kwargs: Kwargs,
    results: int | None = None,
    targets: tuple[int, ...] = (),
    on_scalars: Function | None = None,
) -> Instruction:
    """The instruction for a built-in call, interned if its arguments are plain constants."""
    try:
        key = function, frozen(args), frozen(kwargs) if kwargs else None, results, targets, on_scalars
        return _instructions.get(key) or _instructions.setdefault(
            key, Instruction(function, args, kwargs, results, targets, True, on_scalars)
        )
    except TypeError:
        return Instruction(function, args, kwargs, results, targets)


class Node(NamedTuple):
    """One op of a program: an instruction, with the registers that it reads and sets."""

    instruction: Instruction
    operands: tuple[tuple[int, Path], ...]
    """For each `Operand`: a register, and the views through which it is seen."""
    results: tuple[int, ...]
    """The registers that the node sets. A write sets one for each of `bases`: that whole array, after the write."""

    @property
    def bases(self) -> tuple[int, ...]:
        """The registers whose arrays the node writes. A register never changes, so one read later is copied first."""
        return tuple(dict.fromkeys([self.operands[position][0] for position in self.instruction.targets]))


class Program(NamedTuple):
    """Nodes in order. Each register is set once, and results are numbered in the order of their nodes."""

    nodes: tuple[Node, ...]
    inputs: int
    kept: frozenset[int]
    """The result registers that are needed after the program has run."""

    def registers(self, inputs: Sequence[Component]) -> list[Component]:
        """A new register list, with `inputs` filled in and `None` for each result."""
        return [None] * sum([len(node.results) for node in self.nodes]) + [*reversed(inputs)]

    def last_reads(self) -> dict[int, int]:
        """For each register that is read: the last node that reads it, or one past the end if it is kept."""
        last = {register: number for number, node in enumerate(self.nodes) for register, _ in node.operands}
        return last | dict.fromkeys(self.kept, len(self.nodes))


def excerpt(program: Program, numbers: Sequence[int], inputs: Iterable[int] = ()) -> tuple[Program, dict[int, int]]:
    """The subprogram of the nodes `numbers`, in that order, and a dict from their old registers to the new.

    Its inputs are `inputs`, then whatever else the nodes read. It keeps what `program` keeps or its other nodes read.
    """
    names = {register: ~place for place, register in enumerate(inputs)}
    results, nodes, chosen = 0, [], set(numbers)
    for instruction, operands, registers in [program.nodes[number] for number in numbers]:
        reads = tuple([(names.setdefault(register, ~(len(names) - results)), path) for register, path in operands])
        names.update(zip(registers, made := range(results, results + len(registers))))
        results += len(registers)
        nodes.append(Node(instruction, reads, tuple(made)))
    others = [node for number, node in enumerate(program.nodes) if number not in chosen]
    wanted = program.kept.union([register for node in others for register, _ in node.operands])
    kept = frozenset([name for register, name in names.items() if name >= 0 and register in wanted])
    return Program(tuple(nodes), len(names) - results, kept), names
