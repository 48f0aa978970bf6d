"""Lowering: dividing a program's nodes into kernels, as a pure function of the program and its input metadata."""

import functools
from collections.abc import Sequence

import numpy as np

from ..._ir.layout import order_of, overlaps_itself
from ..._ir.metadata import ArrayMeta
from ..._ir.program import Instruction, Node, Program
from ..._ir.template import Operand
from ..._ir.types import DType, Function, Shape, Strides
from ..._ops.callables import Cast, Method
from ..._ops.record import Kind, op_of
from ..._ops.reductions import reduction_of
from ..._thresholds import thresholds
from ..kernel import PROGRAM_ENDS, Access, Expr, Kernel, Scalar, Schedule, TiledReduction, Write, ufunc_of
from ..kernel_cache import holds_kernels
from .index_fusion import find_index_fusions
from .operands import OperandMeta, can_go_ahead, infer_nodes
from .tiles import coalesce, joining_for, tiles_of
from .writes import functionalize_writes, refuse_write, write_for

LARGEST = 2**36
"""The most elements in a kernel. Beyond this, even the list of its tiles is too long."""
MOST_EXPRS = 512

_COPIES = (Method("copy"), np.copy)


@holds_kernels
@functools.lru_cache(maxsize=512)
def lower(
    program: Program, inputs: tuple[ArrayMeta | type, ...], *, elementwise_only: bool = False, smallest: int = 0
) -> Schedule:
    """The stages that run a program on one device. With `elementwise_only`, no kernel writes or reduces.

    Kernels have at least `smallest` elements, or else `thresholds.kernel`.
    """
    smallest = smallest or thresholds.kernel
    program = program if elementwise_only else functionalize_writes(program, inputs)
    last_reads = program.last_reads()
    stages: list[int | Kernel] = []
    draft = _Draft(last_reads, elementwise_only, smallest)
    inferred = infer_nodes(program, inputs)

    def expr_of(number: int) -> Expr | None:
        alone, known = _Draft(last_reads, elementwise_only, smallest), inferred[number]
        return alone.exprs[0] if known and alone.add(number, program.nodes[number], *known) is None else None

    fusions = {} if elementwise_only else find_index_fusions(program, inferred, expr_of)
    for number, (node, known) in enumerate(zip(program.nodes, inferred)):
        if fusion := fusions.get(number):
            if draft.exprs:
                stages.append(draft.finish("the next ops read results at other indices"))
                draft = _Draft(last_reads, elementwise_only, smallest)
            stages += [fusion] * (number == fusion.nodes[-1])
            continue
        if can_go_ahead(node, known, smallest) and not draft.feeds(node):
            stages.append(number)  # Ahead of the kernel, which can then go on.
            continue
        refusal = draft.add(number, node, *known) if known else "the next op's shape or layout is not known"
        if refusal and draft.exprs:
            stages.append(draft.finish(refusal))
            draft = _Draft(last_reads, elementwise_only, smallest)
            refusal = draft.add(number, node, *known) if known else refusal
        if refusal:
            stages.append(number)
        elif draft.write or draft.reduction:
            stages.append(draft.finish("it ends in a write" if draft.write else "it ends in a reduction"))
            draft = _Draft(last_reads, elementwise_only, smallest)
    return (*stages, draft.finish(PROGRAM_ENDS)) if draft.exprs else tuple(stages)


def _spread(meta: ArrayMeta, shape: Shape) -> Strides:
    """The strides of an array that is broadcast to `shape`."""
    return (0,) * (len(shape) - len(meta.shape)) + (meta.strides or ())


def _loop_of(function: Function, operands: Sequence[DType | type], result: DType, writes: bool) -> list[DType] | None:
    """Return `Expr.loop`, or `None` unless the op gives the same results and warnings in tiles as it does whole."""
    if not result.isnative or any(np.dtype(each).kind not in "biufc" for each in (*operands, result)):
        return None
    op, ufunc = op_of(function), ufunc_of(function)
    if ufunc is None:
        loop = None if op.loop is None else [*op.loop(operands, result), result]
        is_lossy = loop and any(np.dtype(a).kind == "c" and b.kind != "c" for a, b in zip(operands, loop))
        return None if is_lossy else loop  # Dropping an imaginary part warns.
    # Other packages' ufuncs report errors in their own ways.
    if getattr(np, function.__name__, None) is not function or ufunc.signature or ufunc.nout > 1:
        return None
    loop = list(ufunc.resolve_dtypes((*operands, None)))
    if any(wanted.char == "e" and isinstance(own, np.dtype) and own != wanted for own, wanted in zip(operands, loop)):
        return None  # Only NumPy casts to float16.
    if (ufunc is np.power and loop[-1].kind in "iu") or (not writes and loop[-1] != result):
        return None  # An integer power can raise part way.
    return loop if op.loop is None else [*op.loop(operands, loop[-1]), loop[-1]]


def _depends_on_strides(expr: Expr, arrays: Sequence[ArrayMeta | type], shape: Shape) -> bool:
    """Whether NumPy's loop may round differently on these arrays than on pieces or copies of them."""
    if expr.formula is not None and expr.loop[-1].kind != "c":
        return False
    if expr.function in (np.fmax, np.fmin) and expr.loop[0].kind == "f":
        return True  # The vector loop and its scalar tail pick different zeros.
    if expr.function in (np.power, np.clip):
        # They have shortcuts for an exponent or bounds that are constant along the inner loop.
        moving = [meta for meta in arrays[1 : len(expr.loop) - 1] if isinstance(meta, ArrayMeta) and meta.shape]
        if moving and all(overlaps_itself(shape, _spread(meta, shape), 1) for meta in moving):
            return True
    is_inexact = ufunc_of(expr.function) is not None and expr.loop[0].kind in "fc"
    return is_inexact and any(min(meta.strides or (0,)) < 0 for meta in arrays if isinstance(meta, ArrayMeta))


class _Draft:
    """A kernel that is still taking nodes."""

    def __init__(self, last_reads: dict[int, int], elementwise_only: bool, smallest: int) -> None:
        self._smallest = smallest
        self._last_reads = last_reads
        self._elementwise_only = elementwise_only
        self._nodes: list[int] = []
        self._shape: Shape = ()
        self._loads: dict[OperandMeta, int] = {}
        self._results: list[OperandMeta] = []
        """Where each expression's result belongs, if it is stored."""
        self._expr_of: dict[int, int] = {}
        self.exprs: list[Expr] = []
        self.write: Write | None = None
        self.reduction: TiledReduction | None = None

    def feeds(self, node: Node) -> bool:
        return any(register in self._expr_of for register, _ in node.operands)

    def add(self, number: int, node: Node, operands: list[OperandMeta], results: list[ArrayMeta]) -> str | None:
        """Add a node to the kernel and return `None`, or return the reason why it cannot join."""
        kind = op_of(node.instruction.function).kind
        if self._elementwise_only and (kind is not Kind.ELEMENTWISE or node.instruction.targets):
            return "the next op is not plainly elementwise"
        if any(seen.path and seen.register in self._expr_of for seen in operands):
            return "the next op reads a view of a result"
        if kind is Kind.ELEMENTWISE:
            refusal = self._add_elementwise(number, node, operands, results)
        elif node.instruction.function in _COPIES and len(operands) == 1 and not node.instruction.targets:
            as_cast = Instruction(Cast(results[0].dtype), (Operand(0),), {})  # The result's metadata has the order.
            refusal = self._add_elementwise(number, node._replace(instruction=as_cast), operands, results)
        elif kind is Kind.REDUCTION and self.feeds(node):
            refusal = self._add_reduction(node, operands)
        else:
            refusal = "the next op is neither elementwise nor a reduction of a result"
        if refusal is None:
            self._nodes.append(number)
        return refusal

    def _add_elementwise(
        self, number: int, node: Node, operands: list[OperandMeta], results: list[ArrayMeta]
    ) -> str | None:
        instruction, writes = node.instruction, bool(node.instruction.targets)
        if any(type(arg) is not Operand for arg in instruction.args) or len(instruction.kwargs) != writes:
            return "the next op has options"
        if len(self.exprs) == MOST_EXPRS:
            return f"it has {MOST_EXPRS} ops"
        args = [operands[arg.position] for arg in instruction.args]
        target = operands[instruction.targets[0]] if writes else OperandMeta(0, (), results[0], results[0], 0)
        meta, metas = target.meta, [seen.meta for seen in (*args, target)]
        if not isinstance(meta, ArrayMeta) or any(
            isinstance(each, ArrayMeta) and each.strides is None for each in metas
        ):
            return "the next op's layout is not known"
        if meta.shape != self._shape if self.exprs else not self._smallest <= meta.size <= LARGEST:
            return "the next op has another shape"
        if writes and self.exprs and not self.feeds(node):
            return "the next write takes none of its results"
        if writes and target.register in self._expr_of:
            return "the next write changes one of its results"
        if writes and (refusal := refuse_write(node, operands, args, target)):
            return refusal
        loop = _loop_of(instruction.function, [seen.dtype for seen in args], meta.dtype, writes)
        expr = Expr(instruction.function, (), tuple(loop or ()), meta.dtype)
        if loop is None or _depends_on_strides(expr, metas, meta.shape):
            return "the next op could give other results in tiles"
        if writes:
            loads = list(dict.fromkeys([*self._loads, *[seen for seen in args if seen.register not in self._expr_of]]))
            self.write = write_for(self.exprs, loads, expr, args, target, self._last_reads[target.register] == number)
            if self.write is None:
                return "the next write changes an array that it reads"

        self.exprs.append(expr._replace(args=tuple([self._argument(seen) for seen in args])))
        self._expr_of[node.results[0]] = len(self._results)
        self._results.append(target._replace(register=node.results[0]))
        self._shape = meta.shape
        return None

    def _argument(self, seen: OperandMeta) -> int:
        if seen.register in self._expr_of:
            return self._expr_of[seen.register]
        return ~self._loads.setdefault(seen, len(self._loads))

    def _add_reduction(self, node: Node, operands: list[OperandMeta]) -> str | None:
        meta = operands[0].meta
        assert isinstance(meta, ArrayMeta)
        if len(operands) > 1 or (call := reduction_of(node.instruction, meta.shape)) is None:
            return "the next reduction has options"
        joining = None
        if meta.is_contiguous:
            lengths, _ = self._loops(range(len(meta.shape)), self._stored(self._nodes[-1]))
            joining = joining_for(call, meta.dtype, lengths)
        if joining is None:
            return "the next reduction could give other results in tiles"
        self.reduction = TiledReduction(call, self._expr_of[operands[0].register], node.results[0], joining)
        return None

    def _stored(self, after: int) -> list[int]:
        """The expressions whose results are read after a node."""
        stored = [expr for expr, seen in enumerate(self._results) if self._last_reads.get(seen.register, -1) > after]
        return sorted({*stored, len(self.exprs) - 1}) if self.write else stored

    def _loops(self, order: Sequence[int], stored: Sequence[int]) -> tuple[Shape, list[int]]:
        metas = [seen.meta for seen in (*self._loads, *[self._results[expr] for expr in stored])]
        return coalesce(
            self._shape, order, [_spread(meta, self._shape) for meta in metas if isinstance(meta, ArrayMeta)]
        )

    def finish(self, reason: str) -> Kernel:
        shape, stored, last = self._shape, self._stored(self._nodes[-1]), self._results[-1].meta
        assert isinstance(last, ArrayMeta)
        order = range(len(shape)) if self.reduction else order_of(last.strides or ())
        lengths, fastest = self._loops(order, stored)

        def access(seen: OperandMeta) -> Access:
            register, path, whole, meta, offset = seen
            assert isinstance(whole, ArrayMeta) and isinstance(meta, ArrayMeta)
            strides = _spread(meta, shape)
            return Access(register, whole, path, meta.dtype, offset, tuple([strides[axis] for axis in fastest]))

        def load(seen: OperandMeta) -> Access | Scalar:
            return Scalar(seen.register, seen.dtype) if seen.is_scalar else access(seen)

        return Kernel(
            nodes=tuple(self._nodes),
            reason=reason,
            shape=shape,
            lengths=lengths,
            tiles=tiles_of(shape, lengths, self.reduction.joining if self.reduction else None),
            loads=tuple(map(load, self._loads)),
            exprs=tuple(self.exprs),
            outputs=tuple([(expr, access(self._results[expr])) for expr in stored]),
            write=self.write,
            reduction=self.reduction,
        )
