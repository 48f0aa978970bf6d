"""Lowering writes: whether a kernel can end in one, and which memory it may use.

A kernel ends at a write, so a write that replaces a whole array amid elementwise ops is lowered as one of them. Only
kernels see that change. A node that runs by itself, as after a floating-point error, is still the write.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..._ir.metadata import ArrayMeta
from ..._ir.program import Node, Program, instruction_of
from ..._ir.types import DType
from ..._ops.abstract_eval import result_metas
from ..._ops.callables import Cast
from ..._ops.record import Kind, op_of
from ..._thresholds import thresholds
from ..kernel import Expr, Write
from ..launch.flags import is_silent
from .borders import region_of
from .operands import OperandMeta, accepts_write, can_go_ahead, infer_nodes


def refuse_write(
    node: Node, operands: Sequence[OperandMeta], args: Sequence[OperandMeta], target: OperandMeta
) -> str | None:
    """The reason why no kernel can make a write, or `None` if one can."""
    metas = [meta for meta in (target.whole, target.meta) if isinstance(meta, ArrayMeta)]
    if any(meta.overlaps_itself for meta in metas):
        return "the next write has a target that overlaps itself"
    is_complex = any(np.dtype(seen.dtype).kind == "c" for seen in args)
    if (is_complex and metas[-1].dtype.kind != "c") or not accepts_write(node, operands):
        return "the next write may warn or raise"
    return None


def write_for(
    exprs: Sequence[Expr],
    loads: Sequence[OperandMeta],
    expr: Expr,
    args: Sequence[OperandMeta],
    target: OperandMeta,
    is_last_read: bool,
) -> Write | None:
    """How a kernel of `exprs` ends in a write by `expr`. `loads` include those of the write's own `args`.

    A write may read its base only if it can do without a replay, or can leave the base intact at little cost.
    """
    assert isinstance(target.whole, ArrayMeta) and isinstance(target.meta, ArrayMeta)
    # In bytes, since the real parts of an array are as many as its elements.
    covers = target.meta.nbytes == target.whole.nbytes
    region = None if covers else region_of(target.whole, target.meta, target.offset)
    write = Write(target.register, is_last_read, covers, region=region)
    reads = [position for position, seen in enumerate(loads) if seen.register == target.register]
    if not reads:
        return write

    def dtype_of(arg: int) -> DType | type:
        return exprs[arg].dtype if arg >= 0 else loads[~arg].dtype

    # NumPy's inexact loops take another path, which rounds differently, if an operand partly overlaps the output.
    own = {(seen.meta, seen.offset) for seen in args if seen.register == target.register}
    if own - {(target.meta, target.offset)} and (expr.formula is None or expr.loop[-1].kind == "c"):
        if not isinstance(expr.function, Cast):
            return None
    is_aligned = [(loads[read].meta, loads[read].offset) for read in reads] == [(target.meta, target.offset)]
    # Machine code gives up on a float that fits no integer, which would be too late.
    conversions = zip([*[seen.dtype for seen in args], expr.loop[-1]], [*expr.loop[:-1], expr.dtype])
    may_give_up = any(np.dtype(source).kind == "f" and wanted.kind in "iu" for source, wanted in conversions)
    if is_aligned and not may_give_up and all(is_silent(each, [*map(dtype_of, each.args)]) for each in exprs):
        return write._replace(updated=reads[0])
    return write._replace(needs_original=True) if covers or region else None


def _is_partial(seen: OperandMeta) -> bool:
    """Whether an operand is a view other than one like ``x[:]``."""
    return bool(seen.path) and (seen.meta, seen.offset) != (seen.whole, 0)


def _as_elementwise(node: Node, operands: Sequence[OperandMeta]) -> Node | None:
    """The elementwise node that computes what a write leaves. The target stays among its operands, for a replay."""
    instruction = node.instruction
    function, (position, *others) = instruction.function, instruction.targets
    meta = operands[position].meta
    if others or _is_partial(operands[position]) or instruction.kwargs.keys() != {"out"} or not op_of(function).formula:
        return None
    examples = [seen.meta if isinstance(seen.meta, ArrayMeta) else seen.meta(1) for seen in operands]
    if any(isinstance(each, complex) or (isinstance(each, ArrayMeta) and each.dtype.kind == "c") for each in examples):
        return None  # Their loops may round differently in place, and their casts warn.
    if not (isinstance(meta, ArrayMeta) and meta.is_dense and accepts_write(node, operands)):
        return None
    if isinstance(function, Cast) and getattr(examples[instruction.args[0].position], "dtype", None) != meta.dtype:
        return None
    pure = instruction_of(function, instruction.args, {})
    reads = tuple([(seen.register, seen.path if _is_partial(seen) else ()) for seen in operands])
    return Node(pure, reads, node.results) if result_metas(pure, examples) == [meta] else None


def functionalize_writes(program: Program, inputs: Sequence[ArrayMeta | type]) -> Program:
    """Return the program with pure ops for writes that follow or feed a node in an elementwise run of one shape."""
    if len(program.nodes) < 2 or not any(node.instruction.targets for node in program.nodes):
        return program
    nodes, shape = list(program.nodes), None
    made: set[int] = set()
    """The results of the run so far."""
    writes: dict[int, tuple[int, Node]] = {}
    """The run's writes that could be elementwise ops, by their results."""
    for number, (node, known) in enumerate(zip(program.nodes, infer_nodes(program, inputs))):
        operands, results = known or ([], [])
        metas = [meta for meta in (*results, *[seen.meta for seen in operands]) if isinstance(meta, ArrayMeta)]
        widest = max([meta.shape for meta in metas], key=math.prod, default=())
        is_small = math.prod(widest) < thresholds.kernel
        if can_go_ahead(node, known, thresholds.kernel):
            continue
        kind = op_of(node.instruction.function).kind
        is_viewed = any(_is_partial(seen) and seen.register in made for seen in operands)
        if widest != shape or is_viewed or is_small or kind not in (Kind.ELEMENTWISE, Kind.REDUCTION):
            made, writes, shape = set(), {}, widest
        # A run of nothing but writes stays in place, where it needs no memory, as in NumPy.
        is_candidate = made and kind is Kind.ELEMENTWISE and node.instruction.targets
        pure = _as_elementwise(node, operands) if is_candidate else None
        if pure or not node.instruction.targets:
            for register in writes.keys() & {seen.register for seen in operands}:
                place, earlier = writes.pop(register)
                nodes[place] = earlier
        if pure and node.bases[0] in made:
            nodes[number] = pure
        elif pure:
            writes[node.results[0]] = number, pure
        if known and kind is Kind.ELEMENTWISE and (pure or not node.instruction.targets):
            made.update(node.results)
        else:
            shape = None
    return Program(tuple(nodes), program.inputs, program.kept)
