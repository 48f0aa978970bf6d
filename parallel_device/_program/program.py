"""Instructions and programs: what to compute, with no arrays in it.

A *register* is a number that names a value in a program: `k` for its result `k`, and `~k` for its input `k`.
Both index one list, which holds the results followed by the inputs in reverse.
"""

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
    """Some argument differs between devices."""

    def __call__(self, array: Component, index: int) -> Component:
        if self.varies:
            return self.function(array, *fill(self.args, (), index), **fill(self.kwargs, (), index))
        return self.function(array, *self.args, **self.kwargs)

    def __reduce__(self) -> tuple[Function, Args]:
        return view_of, (self.function, self.args, self.kwargs, self.varies)


Path = tuple[View, ...]

other_ways_to_view: dict[type, Function] = {}
"""For classes of array whose views differ from NumPy's: what gives one, from the array, the view and the index."""


def follow(array: Component, path: Path, index: int) -> Component:
    """One device's component, seen through some views."""
    for view in path:
        other_way = other_ways_to_view.get(type(array))
        array = view(array, index) if other_way is None else other_way(array, view, index)
    return array


@dataclass(frozen=True, eq=False)
class Instruction:
    """``function(*args, **kwargs)``, with an `Operand` in place of each array, and of each scalar of a map."""

    function: Function
    args: Args
    kwargs: Kwargs
    results: int | None = None
    """How many arrays are in the tree that it returns: `None` for one bare array, and 0 for a write."""
    targets: tuple[int, ...] = ()
    """The operands that it writes through."""
    is_data: bool = False
    """It is built in, and holds only plain constants. Equal ones are then one object, which caches may keep."""
    on_scalars: Function | None = None
    """The operator that the user wrote. On scalars it is not the ufunc: integers then report an overflow."""

    def function_for(self, args: Args) -> Function:
        """What to call with these arguments."""
        if self.on_scalars is not None and all(isinstance(arg, _ARITHMETIC) for arg in args):
            return self.on_scalars
        return self.function

    def __reduce__(self) -> tuple[Function, Args]:
        fields = self.function, self.args, self.kwargs, self.results, self.targets
        return (instruction_of, (*fields, self.on_scalars)) if self.is_data else (Instruction, fields)


_views: weakref.WeakValueDictionary[Hashable, View] = weakref.WeakValueDictionary()
_instructions: weakref.WeakValueDictionary[Hashable, Instruction] = weakref.WeakValueDictionary()


def view_of(function: Function, args: Args, kwargs: Kwargs, varies: bool = False) -> View:
    """A view. Equal ones are one object, so programs that take them are equal too."""
    view = View(function, args, kwargs, varies)
    try:
        return _views.setdefault((function, frozen(args, varies), frozen(kwargs, varies)), view)
    except TypeError:
        return view


def instruction_of(
    function: Function,
    args: Args,
    kwargs: Kwargs,
    results: int | None = None,
    targets: tuple[int, ...] = (),
    on_scalars: Function | None = None,
) -> Instruction:
    """The instruction for a built-in call."""
    try:
        key = function, frozen(args), frozen(kwargs) if kwargs else None, results, targets, on_scalars
        return _instructions.get(key) or _instructions.setdefault(
            key, Instruction(function, args, kwargs, results, targets, True, on_scalars)
        )
    except TypeError:
        return Instruction(function, args, kwargs, results, targets)


class Line(NamedTuple):
    """An instruction, applied."""

    instruction: Instruction
    operands: tuple[tuple[int, Path], ...]
    """For each `Operand`: a register, and the views through which it is seen."""
    results: tuple[int, ...]
    """The registers that it sets. A write sets one for each of `bases`: all of that array, after the write."""

    @property
    def bases(self) -> tuple[int, ...]:
        """The registers that it writes through. They keep their values, so it copies any that is read later."""
        return tuple(dict.fromkeys([self.operands[position][0] for position in self.instruction.targets]))


class Program(NamedTuple):
    """Lines in order. Each register is set once, and results are numbered in the order of their lines."""

    lines: tuple[Line, ...]
    inputs: int
    kept: frozenset[int]
    """The results that are wanted afterwards."""

    def registers(self, inputs: Sequence[Component]) -> list[Component]:
        """The list that registers index, before the first line."""
        return [None] * sum([len(line.results) for line in self.lines]) + [*reversed(inputs)]

    def last_reads(self) -> dict[int, int]:
        """For each register that is read: the last line that reads it, or one past the end if it is kept."""
        last = {register: number for number, line in enumerate(self.lines) for register, _ in line.operands}
        return last | dict.fromkeys(self.kept, len(self.lines))


def excerpt(program: Program, numbers: Sequence[int], inputs: Iterable[int] = ()) -> tuple[Program, dict[int, int]]:
    """Some of a program's lines, in a given order, as a program; and its name for each register that they use.

    Its inputs are `inputs`, and then whatever else they read. It keeps what the program or its other lines want.
    """
    names = {register: ~place for place, register in enumerate(inputs)}
    results, lines, chosen = 0, [], set(numbers)
    for instruction, operands, registers in [program.lines[number] for number in numbers]:
        reads = tuple([(names.setdefault(register, ~(len(names) - results)), path) for register, path in operands])
        names.update(zip(registers, made := range(results, results + len(registers))))
        results += len(registers)
        lines.append(Line(instruction, reads, tuple(made)))
    others = [line for number, line in enumerate(program.lines) if number not in chosen]
    wanted = program.kept.union([register for line in others for register, _ in line.operands])
    kept = frozenset([name for register, name in names.items() if name >= 0 and register in wanted])
    return Program(tuple(lines), len(names) - results, kept), names
