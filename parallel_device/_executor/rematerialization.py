"""Rematerialization: results that the user still holds, but that are not stored until something reads them.

A kernel computes such a result for the nodes that use it, so its errors come on time. Its storage gets a `Deferred`,
which knows the nodes that lead to it and holds the arrays that they read. A write sees those references, and copies.
The arrays are always real ones, so rematerializers form no chains.

The run that makes a rematerializer owns it until that run ends. After that, any thread may have it computed.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence

import numpy as np

from .._ir.program import Node, Program, excerpt
from .._ir.types import Component
from .._ops.callables import Cast
from .._ops.record import Kind, op_of
from .._runtime.step import Deferred, Step, Storage
from .._runtime.waiting import locked

Evaluate = Callable[[Program, list[Component]], list[Component]]
"""From a program and its inputs to a list of its results, with no warning. Only the kept ones need be there."""

MOST_HELD = 4
"""A rematerializer's inputs may take this many times the memory that it saves, while they have names of their own."""
_FEW_BYTES = 2**12
_QUIET_REDUCTIONS = ("sum", "prod", "min", "max", "any", "all")


def _is_repeatable(node: Node, has_complex: bool) -> bool:
    """Whether running a node again gives the same result, with no effect but floating-point flags."""
    instruction, function = node.instruction, node.instruction.function
    if instruction.targets or not instruction.is_data or len(node.results) != 1:
        return False
    if type(function) is Cast:  # Dropping an imaginary part warns.
        return not has_complex and function.dtype.kind in "biuf"
    kind, name = op_of(function).kind, getattr(function, "__name__", "")
    is_quiet = kind is Kind.ELEMENTWISE or (kind is Kind.REDUCTION and name in _QUIET_REDUCTIONS)
    return is_quiet and getattr(np, name, None) is function


class RematerializationPlan:
    """Which results of some nodes can be computed again, and from which inputs, whatever the arrays."""

    def __init__(self, nodes: tuple[Node, ...], has_complex: bool) -> None:
        self.nodes = nodes
        self.was_read: set[int] = set()
        """Results that had to be computed again after some run. Later runs store them."""
        self.makers: dict[int, int] = {}
        """For each result that can be computed again: the number of its node."""
        self.needs: dict[int, frozenset[int]] = {}
        """For the same results: the inputs that they depend on."""
        written = {base for node in nodes for base in node.bases}
        used = {register for node in nodes for register, _ in node.operands}
        for number, node in enumerate(nodes):
            reads = [register for register, _ in node.operands]
            if _is_repeatable(node, has_complex) and all(
                each not in written and (each < 0 or each in self.makers) for each in reads
            ):
                self.makers[node.results[0]] = number
                self.needs[node.results[0]] = frozenset().union(*[self.needs.get(each, (each,)) for each in reads])
        self.intermediates = frozenset(used & self.makers.keys() - written)
        """A result that no node uses was surely made to be read, so only these are ever deferred."""

    def part_for(self, wanted: Collection[int]) -> tuple[Program, list[int], dict[int, int]]:
        """The program that gives some results, the inputs that it takes, and what each register has become in it."""
        needed = set(wanted)
        for register in reversed(self.makers):
            if register in needed:
                needed.update([each for each, _ in self.nodes[self.makers[register]].operands])
        numbers = [number for register, number in self.makers.items() if register in needed]
        part, new = excerpt(Program(self.nodes, 0, frozenset()), numbers)
        inputs = [register for register in new if register < 0]
        return part._replace(kept=frozenset([new[each] for each in wanted])), inputs, new


plan_of = functools.lru_cache(maxsize=128)(RematerializationPlan)


class Rematerializer:
    """Computes the deferred results of one run, for one slot or for the leader."""

    def __init__(
        self, plan: RematerializationPlan, registers: frozenset[int], inputs: dict[int, Component], evaluate: Evaluate
    ) -> None:
        self.registers = registers
        self._plan, self._inputs, self._evaluate = plan, inputs, evaluate
        self._waiting: weakref.WeakValueDictionary[int, Deferred] = weakref.WeakValueDictionary()
        self._budget = len(plan.makers)
        """Once this many nodes have been run again, the next reader has every result stored."""
        self._turn = threading.RLock()

    def defer(self, register: int) -> Deferred:
        """Return the placeholder for one of `registers`."""
        part = self._waiting[register] = Deferred(self, register, self._plan.was_read)
        return part

    def compute(self, parts: Sequence[Deferred], evaluate: Evaluate | None = None) -> None:
        """Compute some deferred results. Two threads may do so at once, and then agree on one array."""
        if not (parts := [part for part in parts if part.rematerializer is not None]):
            return
        program, inputs, new = self._plan.part_for([part.register for part in parts])
        self._budget -= len(program.nodes)
        if self._budget < 0:
            parts = [part for ref in self._waiting.valuerefs() if (part := ref()) and part.rematerializer is not None]
            program, inputs, new = self._plan.part_for([part.register for part in parts])
        results = (evaluate or self._evaluate)(program, [self._inputs[each] for each in inputs]) if parts else []
        for part in parts:
            part.fill(results[new[part.register]])

    def compute_in_turn(self, parts: Sequence[Deferred], evaluate: Evaluate) -> None:
        """`compute` for workers, which may all want one whole array."""
        locked(self._turn, self.compute, parts, evaluate)


def compute_together(storages: Sequence[Storage], index: int, evaluate: Evaluate) -> None:
    """Compute a slot's deferred components of some storages, in one run for each rematerializer."""
    groups: dict[Rematerializer, list[Deferred]] = {}
    for storage in storages:
        part = storage.entries()[index]
        if type(part) is Deferred and isinstance(rematerializer := part.rematerializer, Rematerializer):
            groups.setdefault(rematerializer, []).append(part)
    for rematerializer, parts in groups.items():
        rematerializer.compute_in_turn(parts, evaluate)


def _bytes_held(array: Component) -> int:
    """The bytes that an array keeps alive: for a view, all of its base."""
    return getattr(base if isinstance(base := getattr(array, "base", None), np.ndarray) else array, "nbytes", 0)


def rematerializer_for(
    program: Program, steps: Sequence[Step], registers: list[Component], spent: Collection[int], evaluate: Evaluate
) -> Rematerializer | None:
    """A rematerializer for the kept results that nothing has asked for yet, if that is safe and saves memory.

    `registers` has the inputs, of which those in `spent` would otherwise be let go.
    """
    if program.kept.issubset(program.nodes[-1].results):
        return None
    has_complex = any([np.iscomplexobj(each) for each in registers[: ~program.inputs : -1] if type(each) is not float])
    plan, last = plan_of(program.nodes, has_complex), steps[-1].id
    chosen, saved = [], 0
    for register in (program.kept & plan.intermediates) - plan.was_read:
        storage = steps[plan.makers[register]].outputs[0]
        if storage.holds or storage.is_awaited or storage.last_use > last:
            continue
        spec = getattr(storage.owner and storage.owner(), "spec", None)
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
    return Rematerializer(plan, frozenset(chosen), inputs, evaluate) if chosen else None
