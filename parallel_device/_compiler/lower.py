"""Lowering: dividing a program's lines into kernels. It is a pure function of the program and its inputs' forms."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from .._ops.call import Cast, Method
from .._ops.record import Kind, op_of
from .._program.layout import dense_strides, order_of, overlaps_itself
from .._program.program import Instruction, Line, Program
from .._program.spec import Form
from .._program.template import Operand
from .._program.types import DType, Function, Shape, Strides
from .chains import chained
from .forms import Seen, infer_lines
from .kernel import PROGRAM_ENDS, Access, Kernel, Node, Reduction, Scalar, Schedule, Write, ufunc_of
from .mosaics import find_mosaics
from .shelf import holds_kernels
from .stores import refuse_write, write_for
from .tiles import coalesce, joining_for, tiles_of

SMALLEST = 2**14
"""Below this many elements, a kernel costs more than it saves."""
LARGEST = 2**36
"""Beyond this many, even a list of its tiles is too long."""
MOST_NODES = 512

_COPIES = (Method("copy"), np.copy)


@holds_kernels
@functools.lru_cache(maxsize=512)
def lower(program: Program, inputs: tuple[Form | type, ...], *, maps_only: bool = False, smallest: int = 0) -> Schedule:
    """The stages that run a program on one device. With `maps_only`, no kernel writes or reduces.

    Kernels have at least `smallest` elements, or else `SMALLEST`.
    """
    smallest = smallest or SMALLEST
    program = program if maps_only else chained(program, inputs, SMALLEST)
    last_reads = program.last_reads()
    stages: list[int | Kernel] = []
    draft = _Draft(last_reads, maps_only, smallest)
    inferred = infer_lines(program, inputs)

    def node_of(number: int) -> Node | None:
        alone, known = _Draft(last_reads, maps_only, smallest), inferred[number]
        return alone.nodes[0] if known and alone.add(number, program.lines[number], *known) is None else None

    mosaics = {} if maps_only else find_mosaics(program, inferred, node_of, SMALLEST)
    for number, (line, known) in enumerate(zip(program.lines, inferred)):
        if mosaic := mosaics.get(number):
            if draft.nodes:
                stages.append(draft.finish("the next lines read results at other indices"))
                draft = _Draft(last_reads, maps_only, smallest)
            stages += [mosaic] * (number == mosaic.lines[-1])
            continue
        if known and _is_small(*known, smallest) and not line.instruction.targets and not draft.feeds(line):
            stages.append(number)  # Ahead of the kernel, which can then go on.
            continue
        refusal = draft.add(number, line, *known) if known else "the next line's form is not known"
        if refusal and draft.nodes:
            stages.append(draft.finish(refusal))
            draft = _Draft(last_reads, maps_only, smallest)
            refusal = draft.add(number, line, *known) if known else refusal
        if refusal:
            stages.append(number)
        elif draft.write or draft.reduction:
            stages.append(draft.finish("it ends in a write" if draft.write else "it ends in a reduction"))
            draft = _Draft(last_reads, maps_only, smallest)
    return (*stages, draft.finish(PROGRAM_ENDS)) if draft.nodes else tuple(stages)


def _is_small(operands: Sequence[Seen], results: Sequence[Form], smallest: int) -> bool:
    forms = [*[seen.form for seen in operands], *results]
    return all(math.prod(form.shape) < smallest for form in forms if isinstance(form, Form))


def _dtype(form: Form | type) -> DType | type:
    if isinstance(form, Form):
        return form.dtype
    return np.dtype(bool) if form is bool else form


def _spread(form: Form, shape: Shape) -> Strides:
    """The strides of an array that is broadcast to `shape`."""
    return (0,) * (len(shape) - len(form.shape)) + (form.strides or ())


def _loop_of(function: Function, operands: Sequence[DType | type], result: DType, writes: bool) -> list[DType] | None:
    """`Node.loop`, if the map gives the same results and warnings in tiles as it does whole."""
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
    if (ufunc is np.power and loop[-1].kind in "iu") or (not writes and loop[-1] != result):
        return None  # An integer power can raise part way.
    return loop if op.loop is None else [*op.loop(operands, loop[-1]), loop[-1]]


def _depends_on_strides(node: Node, arrays: Sequence[Form | type], shape: Shape) -> bool:
    """Whether NumPy's loop may round differently on these arrays than on pieces or copies of them."""
    if node.term is not None and node.loop[-1].kind != "c":
        return False
    if node.function in (np.fmax, np.fmin) and node.loop[0].kind == "f":
        return True  # The vector loop and its scalar tail pick different zeros.
    if node.function in (np.power, np.clip):
        # They have shortcuts for an exponent or bounds that are constant along the inner loop.
        moving = [form for form in arrays[1 : len(node.loop) - 1] if isinstance(form, Form) and form.shape]
        if moving and all(overlaps_itself(shape, _spread(form, shape), 1) for form in moving):
            return True
    is_inexact = ufunc_of(node.function) is not None and node.loop[0].kind in "fc"
    return is_inexact and any(min(form.strides or (0,)) < 0 for form in arrays if isinstance(form, Form))


class _Draft:
    """A kernel that is still taking lines."""

    def __init__(self, last_reads: dict[int, int], maps_only: bool, smallest: int) -> None:
        self._smallest = smallest
        self._last_reads = last_reads
        self._maps_only = maps_only
        self._lines: list[int] = []
        self._shape: Shape = ()
        self._loads: dict[Seen, int] = {}
        self._results: list[Seen] = []
        """Where each node's result belongs, if it is stored."""
        self._node_of: dict[int, int] = {}
        self.nodes: list[Node] = []
        self.write: Write | None = None
        self.reduction: Reduction | None = None

    def feeds(self, line: Line) -> bool:
        return any(register in self._node_of for register, _ in line.operands)

    def add(self, number: int, line: Line, operands: list[Seen], results: list[Form]) -> str | None:
        """Take in a line, or say why not."""
        kind = op_of(line.instruction.function).kind
        if self._maps_only and (kind is not Kind.MAP or line.instruction.targets):
            return "the next line is not a plain map"
        if any(seen.path and seen.register in self._node_of for seen in operands):
            return "the next line reads a view of a result"
        if kind is Kind.MAP:
            refusal = self._add_map(number, line, operands, results)
        elif line.instruction.function in _COPIES and len(operands) == 1 and not line.instruction.targets:
            as_cast = Instruction(Cast(results[0].dtype), (Operand(0),), {})  # The result's form has the order.
            refusal = self._add_map(number, line._replace(instruction=as_cast), operands, results)
        elif kind is Kind.REDUCTION and self.feeds(line):
            refusal = self._add_reduction(line, operands)
        else:
            refusal = "the next line is neither a map nor a reduction of a result"
        if refusal is None:
            self._lines.append(number)
        return refusal

    def _add_map(self, number: int, line: Line, operands: list[Seen], results: list[Form]) -> str | None:
        instruction, writes = line.instruction, bool(line.instruction.targets)
        if any(type(arg) is not Operand for arg in instruction.args) or len(instruction.kwargs) != writes:
            return "the next map has options"
        if len(self.nodes) == MOST_NODES:
            return f"it has {MOST_NODES} maps"
        args = [operands[arg.position] for arg in instruction.args]
        target = operands[instruction.targets[0]] if writes else Seen(0, (), results[0], results[0], 0)
        form, forms = target.form, [seen.form for seen in (*args, target)]
        if not isinstance(form, Form) or any(isinstance(each, Form) and each.strides is None for each in forms):
            return "the next map's layout is not known"
        if form.shape != self._shape if self.nodes else not self._smallest <= math.prod(form.shape) <= LARGEST:
            return "the next map has another shape"
        if writes and (refusal := self._refuse_write(line, operands, args, target)):
            return refusal
        loop = _loop_of(instruction.function, [_dtype(seen.form) for seen in args], form.dtype, writes)
        node = Node(instruction.function, (), tuple(loop or ()), form.dtype)
        if loop is None or _depends_on_strides(node, forms, form.shape):
            return "the next map could give other results in tiles"
        if writes and (write := self._write_for(number, node, args, target)) is None:
            return "the next write changes an array that it reads"

        self.nodes.append(node._replace(args=tuple([self._argument(seen) for seen in args])))
        self._node_of[line.results[0]] = len(self._results)
        self._results.append(target._replace(register=line.results[0]))
        self._shape = form.shape
        if writes:
            self.write = write
        return None

    def _write_for(self, number: int, node: Node, args: list[Seen], target: Seen) -> Write | None:
        loads = list(dict.fromkeys([*self._loads, *[seen for seen in args if seen.register not in self._node_of]]))
        return write_for(self.nodes, loads, node, args, target, self._last_reads[target.register] == number)

    def _argument(self, seen: Seen) -> int:
        if seen.register in self._node_of:
            return self._node_of[seen.register]
        return ~self._loads.setdefault(seen, len(self._loads))

    def _refuse_write(self, line: Line, operands: list[Seen], args: list[Seen], target: Seen) -> str | None:
        if self.nodes and not self.feeds(line):
            return "the next write takes none of its results"
        if target.register in self._node_of:
            return "the next write changes one of its results"
        return refuse_write(line, operands, args, target)

    def _add_reduction(self, line: Line, operands: list[Seen]) -> str | None:
        instruction, form = line.instruction, operands[0].form
        if len(operands) > 1 or len(instruction.args) > 1 or not instruction.kwargs.keys() <= {"axis", "keepdims"}:
            return "the next reduction has options"
        assert isinstance(form, Form)
        joining = None
        if form.strides == dense_strides(form.shape, form.dtype.itemsize):
            lengths, _ = self._loops(range(len(form.shape)), self._stored(self._lines[-1]))
            joining = joining_for(instruction, form.dtype, form.shape, lengths)
        if joining is None:
            return "the next reduction could give other results in tiles"
        self.reduction = Reduction(instruction, self._node_of[operands[0].register], line.results[0], joining)
        return None

    def _stored(self, after: int) -> list[int]:
        """The nodes whose results are read after a line."""
        stored = [node for node, seen in enumerate(self._results) if self._last_reads.get(seen.register, -1) > after]
        return sorted({*stored, len(self.nodes) - 1}) if self.write else stored

    def _loops(self, order: Sequence[int], stored: Sequence[int]) -> tuple[Shape, list[int]]:
        forms = [seen.form for seen in (*self._loads, *[self._results[node] for node in stored])]
        return coalesce(self._shape, order, [_spread(form, self._shape) for form in forms if isinstance(form, Form)])

    def finish(self, reason: str) -> Kernel:
        shape, stored, last = self._shape, self._stored(self._lines[-1]), self._results[-1].form
        assert isinstance(last, Form)
        order = range(len(shape)) if self.reduction else order_of(last.strides or ())
        lengths, fastest = self._loops(order, stored)

        def access(seen: Seen) -> Access:
            register, path, whole, form, offset = seen
            assert isinstance(whole, Form) and isinstance(form, Form)
            strides = _spread(form, shape)
            return Access(register, whole, path, form.dtype, offset, tuple([strides[axis] for axis in fastest]))

        def load(seen: Seen) -> Access | Scalar:
            is_array = isinstance(seen.whole, Form) and (seen.whole.shape or seen.path)
            return access(seen) if is_array else Scalar(seen.register, _dtype(seen.form))

        return Kernel(
            lines=tuple(self._lines),
            reason=reason,
            shape=shape,
            lengths=lengths,
            tiles=tiles_of(shape, lengths, self.reduction.joining if self.reduction else None),
            loads=tuple(map(load, self._loads)),
            nodes=tuple(self.nodes),
            outputs=tuple([(node, access(self._results[node])) for node in stored]),
            write=self.write,
            reduction=self.reduction,
        )
