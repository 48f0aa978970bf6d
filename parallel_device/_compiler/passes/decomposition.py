"""Decomposition: a pure rewrite of elementwise ops and reductions so that they take few passes over memory.

Statistics become primitive ops, equal ops are computed once, and nodes that can share a pass are put together.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._ir.metadata import ArrayMeta, input_meta
from ..._ir.program import Instruction, Node, Path, Program, excerpt, instruction_of
from ..._ir.template import Operand
from ..._ir.types import Args, DType, Function, Kwargs, Number
from ..._ops.abstract_eval import result_metas
from ..._ops.callables import Cast
from ..._ops.decompositions import DECOMPOSITIONS
from ..._ops.record import Kind, op_of
from ..._ops.reductions import reduced_axes
from ..._thresholds import thresholds
from ..kernel import is_primitive
from .operands import arrays_of, infer_nodes


class Decomposed(NamedTuple):
    """A decomposed program, and how it corresponds to the original."""

    program: Program
    """Its inputs are the original's, and then `constants`."""
    constants: tuple[Number, ...]
    results: dict[int, int]
    """For each register that the original keeps: the one that has its value."""
    hides_warnings: bool
    """Where NumPy would warn whatever its ``errstate``, this program only raises the flag "invalid"."""


class _Symbolic:
    """A tracer for an array in a decomposition rule. NumPy calls on it add nodes."""

    def __init__(self, builder: "_ProgramBuilder", operand: tuple[int, Path], meta: ArrayMeta) -> None:
        self._builder, self.operand, self.meta = builder, operand, meta
        self.shape, self.dtype = meta.shape, meta.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object) -> "_Symbolic":
        return self._builder.call(ufunc, args, {})

    def __array_function__(self, function: Function, types: object, args: Args, kwargs: Kwargs) -> "_Symbolic":
        return self._builder.call(function, args, kwargs)

    def astype(self, dtype: DType) -> "_Symbolic":
        return self._builder.call(Cast(np.dtype(dtype)), (self,), {})


class _ProgramBuilder:
    """The nodes of a decomposed program so far. Each has one result, numbered as the node is."""

    def __init__(self, inputs: int) -> None:
        self.nodes: list[Node] = []
        self.constants: list[Number] = []
        self._inputs = inputs
        self._known: dict[Hashable, _Symbolic] = {}

    def add(self, instruction: Instruction, operands: Sequence[tuple[int, Path]]) -> int:
        self.nodes.append(Node(instruction, tuple(operands), (len(self.nodes),)))
        return len(self.nodes) - 1

    def _constant(self, value: Number) -> tuple[int, Path]:
        self.constants.append(value)
        return ~(self._inputs + len(self.constants) - 1), ()

    def call(self, function: Function, args: Sequence[Any], options: Kwargs) -> _Symbolic:
        if op_of(function).kind is Kind.REDUCTION:
            options = {"axis": options.get("axis"), "keepdims": options.get("keepdims", False)}
        instruction = instruction_of(function, tuple(map(Operand, range(len(args)))), options)
        key = instruction, *[arg.operand if type(arg) is _Symbolic else repr(arg) for arg in args]
        if key not in self._known:
            metas = result_metas(instruction, [arg.meta if type(arg) is _Symbolic else arg for arg in args])
            if metas is None:
                raise NotImplementedError
            operands = [arg.operand if type(arg) is _Symbolic else self._constant(arg) for arg in args]
            self._known[key] = _Symbolic(self, (self.add(instruction, operands), ()), metas[0])
        return self._known[key]

    def reduce(self, instruction: Instruction, operand: tuple[int, Path], meta: ArrayMeta | type) -> int | None:
        """Add a reduction's decomposition and return its result's register, or `None` if it has none."""
        if not isinstance(meta, ArrayMeta) or not is_primitive(meta.dtype) or meta.size < 2:
            return None
        if not meta.is_contiguous or len(instruction.args) > 1:
            return None
        op, array, options = op_of(instruction.function), _Symbolic(self, operand, meta), instruction.kwargs
        try:
            if instruction.function in DECOMPOSITIONS and options.keys() <= {"axis", "keepdims", "ddof", "ord"}:
                return int(DECOMPOSITIONS[instruction.function](array, **options).operand[0])
            is_plain = op.reducer is not None and options.keys() <= {"axis", "keepdims"}
            return self.call(instruction.function, [array], options).operand[0] if is_plain else None
        except NotImplementedError:
            return None


def _order_by_pass(program: Program, inputs: Sequence[ArrayMeta | type]) -> list[int]:
    """Return an order for the nodes. A reduction along the first axis ends a pass, so its readers go in the next.

    Reductions come early, elementwise ops late, and small ops that need nothing from a pass come before it.
    """
    passes: list[int] = []
    ready: dict[int, int] = {}
    is_early: list[bool] = []
    for number, (node, known) in enumerate(zip(program.nodes, infer_nodes(program, inputs))):
        reads = [register for register, _ in node.operands if register >= 0]
        passes.append(max([ready[register] for register in reads], default=0))
        metas = arrays_of(known)
        is_small = all(meta.size < thresholds.kernel for meta in metas)
        is_early.append(is_small and all(is_early[read] or passes[read] < passes[number] for read in reads))
        is_reduction = op_of(node.instruction.function).kind is Kind.REDUCTION
        ends = is_reduction and not is_small and 0 in reduced_axes(node.instruction.kwargs.get("axis"), metas[0].shape)
        ready[number] = passes[number] + ends
    needed: dict[int, int] = {}
    for number, node in reversed(list(enumerate(program.nodes))):
        if op_of(node.instruction.function).kind is Kind.ELEMENTWISE and not is_early[number]:
            passes[number] = needed.get(number, passes[number])
        for register, _ in node.operands:
            is_ahead = register >= 0 and is_early[number] and not is_early[register]  # Of the rest of its pass.
            latest = passes[number] - is_ahead
            needed[register] = min(needed.get(register, latest), latest)
    return sorted(range(len(passes)), key=lambda number: (passes[number], not is_early[number]))


def decompose(program: Program, inputs: tuple[ArrayMeta | type, ...]) -> Decomposed:
    """Decompose a program whose nodes each have one result and write nothing."""
    builder, names, hides_warnings = _ProgramBuilder(program.inputs), dict[int, int](), False
    for node, known in zip(program.nodes, infer_nodes(program, inputs)):
        operands = [(names.get(register, register), path) for register, path in node.operands]
        function, register = node.instruction.function, None
        if known and len(operands) == 1 and op_of(function).kind is Kind.REDUCTION:
            register = builder.reduce(node.instruction, operands[0], known[0][0].meta)
            hides_warnings |= register is not None and function.__name__.startswith("nan")
        names[node.results[0]] = builder.add(node.instruction, operands) if register is None else register
    nodes, constants = tuple(builder.nodes), tuple(builder.constants)
    decomposed = Program(nodes, program.inputs + len(constants), frozenset([names[each] for each in program.kept]))
    order = _order_by_pass(decomposed, (*inputs, *map(input_meta, constants)))
    ordered, renamed = excerpt(decomposed, order, range(-1, ~decomposed.inputs, -1))
    assert ordered.inputs == decomposed.inputs, "A node was put before one that it reads."
    return Decomposed(ordered, constants, {each: renamed[names[each]] for each in program.kept}, hides_warnings)
