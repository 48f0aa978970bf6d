"""The schedule cache: what is worked out once about a sequence of lazy ops. Its nodes form a tree."""

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._compiler.schedule import Stages, lowered
from .._ir.metadata import ArrayMeta, TensorSpec, input_meta, meta_of, spec_of
from .._ir.program import Node, Program, instruction_of
from .._ir.template import Operand, fill
from .._ir.types import Function, Kwargs, Shape
from .._ops.abstract_eval import result_metas
from .._ops.callables import Cast
from .._ops.elementwise import overlay, written_by_ufunc
from .._ops.record import Kind, op_of

_FORMULA_RATE, _LOOP_RATE = 2e-10, 2e-9
"""Seconds for an element."""
NUMBER_TYPES = (bool, int, float, complex, np.generic)


class ScheduleNode:
    """A node of the schedule cache: one op, keyed by the ops recorded before it."""

    __slots__ = "metas held inputs is_read_again nodes next register schedules seconds spec".split()
    spec: TensorSpec
    """Of its result."""

    def __init__(self) -> None:
        self.nodes: tuple[Node, ...] = ()
        self.inputs: tuple[ArrayMeta | type, ...] = ()
        self.metas: tuple[ArrayMeta, ...] = ()
        """Of the nodes' results."""
        self.register = -1
        self.seconds = 0.0
        self.held = 0
        """The bytes of the inputs."""
        self.next: dict[Hashable, ScheduleNode | None] = {}
        """By what a call's result depends on. `None` for a call that cannot be lazy."""
        self.schedules: dict[tuple[int, ...], tuple[Program, Stages]] = {}
        self.is_read_again = False
        """For an assignment: its value was not a temporary, so it had better be stored."""

    @property
    def shape(self) -> Shape:
        return self.metas[-1].shape

    def schedule(self, kept: tuple[int, ...]) -> tuple[Program, Stages]:
        """The program that computes some of the results, and its stages."""
        if (found := self.schedules.get(kept)) is None:
            program = Program(self.nodes, len(self.inputs), frozenset(kept))
            found = self.schedules[kept] = program, lowered(program, self.inputs)
        return found

    def followed_by(
        self, function: Function, options: Kwargs, operands: Sequence[int], inputs: Sequence[Any], count: int
    ) -> "ScheduleNode | None":
        """The schedule node of a call on some registers. With ``out`` among the options, it writes the last of them.

        `None` unless it can fail in no way but by floating-point errors. Raises what NumPy would for its shapes.
        """
        examples = [self.metas[each] if each >= 0 else _example(inputs[~each]) for each in operands]
        if not _is_harmless(function, examples):
            return None
        # As in any instruction, numbers come after arrays.
        order = sorted(range(len(operands)), key=lambda place: not isinstance(examples[place], ArrayMeta))
        args = [Operand(order.index(place)) for place in range(len(operands))]
        examples = [examples[place] for place in order]
        if "out" in options:
            out = args.pop()
            instruction = instruction_of(function, tuple(args), {"out": out}, 0, (out.position,))
            if type(function) is not Cast:
                written_by_ufunc(function, *fill((instruction.args, instruction.kwargs), examples, 0))
            results: list[ArrayMeta] | None = [examples[out.position]]
        else:
            instruction = instruction_of(function, tuple(args), options)
            results = result_metas(instruction, examples)
        if not results or results[0].strides is None or results[0].dtype.kind not in "biufc":
            return None
        lazy_node, op = ScheduleNode(), op_of(function)
        lazy_node.register, lazy_node.metas, lazy_node.spec = (
            self.register + 1,
            (*self.metas, results[0]),
            spec_of(results * count),
        )
        node = Node(instruction, tuple([(operands[place], ()) for place in order]), (lazy_node.register,))
        lazy_node.nodes, lazy_node.inputs = (
            (*self.nodes, node),
            (*self.inputs, *map(input_meta, inputs[len(self.inputs) :])),
        )
        size = max(math.prod(each.shape) for each in (*examples, *results) if isinstance(each, ArrayMeta))
        lazy_node.seconds = self.seconds + size * (_FORMULA_RATE if op.formula or op.reducer else _LOOP_RATE)
        lazy_node.held = self.held + sum(getattr(each, "nbytes", 0) for each in inputs[len(self.inputs) :])
        return lazy_node


def _example(value: Any) -> Any:
    return value if isinstance(value, NUMBER_TYPES) else meta_of(value)


def _is_harmless(function: Function, examples: Sequence[Any]) -> bool:
    kinds = {np.dtype(getattr(each, "dtype", type(each))).kind for each in examples}
    op = op_of(function)
    if not kinds <= set("biufc") or any(isinstance(each, ArrayMeta) and 0 in each.shape for each in examples):
        return False
    if type(function) is Cast:
        return "c" not in kinds
    if function is overlay:
        return True
    if function is operator.pow or getattr(np, function.__name__, None) is not function:
        return False
    if op.kind is Kind.REDUCTION:
        return not function.__name__.startswith("nan")  # They warn of empty slices.
    return op.kind is Kind.ELEMENTWISE and (function is not np.power or not kinds <= set("biu"))
