"""Recipes: results that still have a name, but are not stored until something reads them.

A kernel computes such a result for the lines that use it, so its errors come on time. Its cell gets a `Deferred`,
which knows the lines that lead to it and holds the arrays that they read. A write sees those references, and copies.
The arrays are always real ones, so recipes form no chains.

The run that makes a recipe owns it until that run ends. After that, any thread may have it computed.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence

import numpy as np

from .._ops.call import Cast
from .._ops.record import Kind, op_of
from .._program.program import Line, Program
from .._program.types import Component
from .._runtime.step import Cell, Deferred, Step
from .._runtime.waiting import locked

Evaluate = Callable[[Program, list[Component]], list[Component]]
"""From a program and its inputs to a list of its results, with no warning. Only the kept ones need be there."""

MOST_HELD = 4
"""A recipe's inputs may take this many times the memory that it saves, while they have names of their own."""
_FEW_BYTES = 2**12


def _is_repeatable(line: Line, has_complex: bool) -> bool:
    """Whether running a line again gives the same result, with no effect but floating-point flags."""
    instruction, function = line.instruction, line.instruction.function
    if instruction.targets or not instruction.is_data or len(line.results) != 1:
        return False
    if type(function) is Cast:  # Dropping an imaginary part warns.
        return not has_complex and function.dtype.kind in "biuf"
    kind, name = op_of(function).kind, getattr(function, "__name__", "")
    is_quiet = kind is Kind.MAP or (kind is Kind.REDUCTION and name in ("sum", "prod", "min", "max", "any", "all"))
    return is_quiet and getattr(np, name, None) is function


class Plan:
    """What is known of some lines, whichever arrays they are run on."""

    def __init__(self, lines: tuple[Line, ...], has_complex: bool) -> None:
        self.lines = lines
        self.was_read: set[int] = set()
        """Results that had to be computed again after some run. Later runs store them."""
        self.makers: dict[int, int] = {}
        """For each result that can be computed again: the number of its line."""
        self.needs: dict[int, frozenset[int]] = {}
        """For the same results: the inputs that they depend on."""
        written = {base for line in lines for base in line.bases}
        used = {register for line in lines for register, _ in line.operands}
        for number, line in enumerate(lines):
            reads = [register for register, _ in line.operands]
            if _is_repeatable(line, has_complex) and all(
                each not in written and (each < 0 or each in self.makers) for each in reads
            ):
                self.makers[line.results[0]] = number
                self.needs[line.results[0]] = frozenset().union(*[self.needs.get(each, (each,)) for each in reads])
        self.intermediates = frozenset(used & self.makers.keys() - written)
        """A result that no line uses was surely made to be read, so only these are ever deferred."""

    def part_for(self, wanted: Collection[int]) -> tuple[Program, list[int], dict[int, int]]:
        """The program that gives some results, the inputs that it takes, and what each register has become in it."""
        needed = set(wanted)
        for register in reversed(self.makers):
            if register in needed:
                needed.update([each for each, _ in self.lines[self.makers[register]].operands])
        results = sorted([each for each in needed if each >= 0])
        inputs = sorted([each for each in needed if each < 0], reverse=True)
        new = {old: place for place, old in enumerate(results)} | {old: ~place for place, old in enumerate(inputs)}
        lines = [
            Line(instruction, tuple([(new[each], path) for each, path in operands]), (new[result],))
            for instruction, operands, (result,) in [self.lines[self.makers[each]] for each in results]
        ]
        return Program(tuple(lines), len(inputs), frozenset([new[each] for each in wanted])), inputs, new


plan_of = functools.lru_cache(maxsize=128)(Plan)


class Recipe:
    """How one slot, or the leader, computes the deferred results of one run."""

    def __init__(self, plan: Plan, registers: frozenset[int], inputs: dict[int, Component], evaluate: Evaluate) -> None:
        self.registers = registers
        self._plan, self._inputs, self._evaluate = plan, inputs, evaluate
        self._waiting: weakref.WeakValueDictionary[int, Deferred] = weakref.WeakValueDictionary()
        self._budget = len(plan.makers)
        """Once this many lines have been run again, the next reader has every result stored."""
        self._turn = threading.RLock()

    def defer(self, register: int) -> Deferred:
        """What stands in for one of `registers`."""
        part = self._waiting[register] = Deferred(self, register, self._plan.was_read)
        return part

    def compute(self, parts: Sequence[Deferred], evaluate: Evaluate | None = None) -> None:
        """Give some of its results their arrays. Two threads may do so at once, and then agree on one array."""
        if not (parts := [part for part in parts if part.recipe is not None]):
            return
        program, inputs, new = self._plan.part_for([part.register for part in parts])
        self._budget -= len(program.lines)
        if self._budget < 0:
            parts = [part for ref in self._waiting.valuerefs() if (part := ref()) and part.recipe is not None]
            program, inputs, new = self._plan.part_for([part.register for part in parts])
        results = (evaluate or self._evaluate)(program, [self._inputs[each] for each in inputs]) if parts else []
        for part in parts:
            part.fill(results[new[part.register]])

    def compute_in_turn(self, parts: Sequence[Deferred], evaluate: Evaluate) -> None:
        """`compute` for workers, which may all want one whole array."""
        locked(self._turn, self.compute, parts, evaluate)


def compute_together(cells: Sequence[Cell], index: int, evaluate: Evaluate) -> None:
    """Compute a slot's deferred components of some cells, in one run for each recipe."""
    groups: dict[Recipe, list[Deferred]] = {}
    for cell in cells:
        if type(part := cell.entries()[index]) is Deferred and isinstance(recipe := part.recipe, Recipe):
            groups.setdefault(recipe, []).append(part)
    for recipe, parts in groups.items():
        recipe.compute_in_turn(parts, evaluate)


def _bytes_held(array: Component) -> int:
    """A view keeps all of its base."""
    return getattr(base if isinstance(base := getattr(array, "base", None), np.ndarray) else array, "nbytes", 0)


def recipe_for(
    program: Program, steps: Sequence[Step], registers: list[Component], spent: Collection[int], evaluate: Evaluate
) -> Recipe | None:
    """A recipe for the kept results that nothing has asked for yet, if that is safe and saves memory.

    `registers` has the inputs, of which those in `spent` would otherwise be let go.
    """
    if program.kept.issubset(program.lines[-1].results):
        return None
    has_complex = any([np.iscomplexobj(each) for each in registers[: ~program.inputs : -1] if type(each) is not float])
    plan, last = plan_of(program.lines, has_complex), steps[-1].id
    chosen, saved = [], 0
    for register in (program.kept & plan.intermediates) - plan.was_read:
        cell = steps[plan.makers[register]].outputs[0]
        if cell.holds or cell.is_awaited or cell.last_use > last:
            continue
        spec = getattr(cell.owner and cell.owner(), "spec", None)
        if spec is not None and spec.laid_out and (size := spec.size * spec.dtype.itemsize) > _FEW_BYTES:
            chosen.append(register)
            saved += size
    inputs = {each: registers[each] for each in frozenset().union(*[plan.needs[register] for register in chosen])}
    held = {each: _bytes_held(array) for each, array in inputs.items()}
    for each, array in inputs.items():
        if isinstance(array, np.ndarray) and not array.flags.writeable:  # It may be borrowed, and change afterwards.
            return None
        if held[each] <= _FEW_BYTES:
            held[each] = 0
    # The pool rounds sizes up by as much as an eighth.
    if sum(held.values()) > MOST_HELD * saved or sum([held.get(each, 0) for each in spent]) > 1.25 * saved:
        return None
    return Recipe(plan, frozenset(chosen), inputs, evaluate) if chosen else None
