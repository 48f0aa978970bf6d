"""Index fusion: fusing nodes that read earlier results at other indices, so that those are never stored.

Views, rolls, pads and joins of a result cost nothing once they are loads at other offsets. But an elementwise op is
computed again for each offset at which it is read, so a costly result ends its index fusion, and is stored.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ..._ir.affine import affine_of
from ..._ir.index_expressions import IndexExpression, Joined, Mapped, Moved, Stored, arranged, broadcast, cut, joined
from ..._ir.layout import order_of
from ..._ir.metadata import ArrayMeta, dense_meta
from ..._ir.program import Node, Program, excerpt
from ..._ir.template import fill
from ..._ir.types import DType
from ..._ops.callables import Cast
from ..._ops.index_maps import INDEX_MAPS
from ..._thresholds import thresholds
from ..kernel import PROGRAM_ENDS, Access, Expr, IndexFusion, Scalar
from .operands import NodeMeta, OperandMeta, arrays_of, can_go_ahead
from .regions import Cutter, TooManyRegions

_MOST_NODES = 128
_MOST_REGIONS = 128
_SPARE_WORK = 8
"""This much arithmetic on an element costs about as much as storing it and loading it again."""
_CALL_WORK = 16
"""The work in an elementwise op that has no formula."""
_MOST_REPEATS = 24
"""How many ops an element may compute again at other offsets. With no bound, each node could double their number."""
_NEARLY = 0.75
"""A view that has at least this share of an array's elements is as good as all of it."""
_EXACT_ON_COMPLEX = (np.add, np.subtract, np.negative, np.conjugate)


def _size(meta: ArrayMeta | type) -> int:
    return meta.size if isinstance(meta, ArrayMeta) else 1


def _is_index_map(node: Node) -> bool:
    return node.instruction.is_data and node.instruction.function in INDEX_MAPS


def _is_across(operand: ArrayMeta | type, result: ArrayMeta | type) -> bool:
    """Whether an op jumps through an operand's memory, as it then would through that of all the operand's sources."""
    assert isinstance(operand, ArrayMeta) and isinstance(result, ArrayMeta)
    pairs = zip((operand.strides or ())[::-1], (result.strides or ())[::-1])
    return any(abs(own) > operand.dtype.itemsize for own, stride in pairs if stride == result.dtype.itemsize)


def _has_formula(mapped: Mapped) -> bool:
    return Expr(mapped.function, (), mapped.loop, mapped.dtype).formula is not None


def _is_safe(mapped: Mapped) -> bool:
    """Whether an op gives the same bits on a region of one element, for which NumPy has other loops."""
    if mapped.function in (np.power, np.clip) and not all(isinstance(arg, int) for arg in mapped.args[1:]):
        return False
    is_real = all(dtype.kind != "c" for dtype in mapped.loop)
    return is_real or mapped.function in _EXACT_ON_COMPLEX or isinstance(mapped.function, Cast)


def _elementwise_in(source: IndexExpression | int, found: dict[IndexExpression, None]) -> Iterator[Mapped]:
    """Yield the elementwise ops that are not yet in `found`, each after those that it reads."""
    if isinstance(source, int) or source in found:
        return
    found[source] = None
    if isinstance(source, Moved):
        yield from _elementwise_in(source.source, found)
    elif isinstance(source, Joined | Mapped):
        for each in source.parts if isinstance(source, Joined) else source.args:
            yield from _elementwise_in(each, found)
    if isinstance(source, Mapped):
        yield source


def _after_write(base: IndexExpression, value: IndexExpression, target: OperandMeta) -> IndexExpression | None:
    """The index expression of an array after a write to a region. `None` unless the region is nearly all of it."""
    whole, meta = target.whole, target.meta
    assert isinstance(whole, ArrayMeta) and isinstance(meta, ArrayMeta)
    if _size(meta) < _NEARLY * _size(whole) or (affine := affine_of(whole, meta, target.offset)) is None:
        return None
    if (region := affine.image(meta.shape)) is None or min(map(min, affine.steps)) < 0:
        return None
    axes = [column.index(1) if 1 in column else 0 for column in zip(*affine.steps)]
    value, slabs = arranged(value, axes, tuple(map(len, region))), [base]
    for axis, span in enumerate(region):
        slabs.append(cut(slabs[-1], axis, span.start, len(span)))
    for axis, span in reversed(list(enumerate(region))):
        before = cut(slabs[axis], axis, 0, span.start)
        after = cut(slabs[axis], axis, span.stop, whole.shape[axis] - span.stop)
        value = joined([before, value, after], axis)
    return value


class _Finder:
    """Scans a program, and grows one index fusion at a time."""

    def __init__(
        self, program: Program, known: Sequence[NodeMeta | None], expr_of: Callable[[int], Expr | None]
    ) -> None:
        self._program, self._known, self._expr_of = program, known, expr_of
        self._last_reads = program.last_reads()
        self._ways: dict[int, set[object]] = {}
        """The different ways in which each register is read."""
        for number, node in enumerate(program.nodes):
            is_moved = _is_index_map(node)
            for register, path in node.operands:
                self._ways.setdefault(register, set()).add((path, is_moved and number))
        self._scalars: dict[int, DType | type] = {}
        self._taken: dict[int, tuple[int, ArrayMeta, IndexExpression]] = {}
        """For each result of the index fusion so far: its node, metadata and index expression."""
        self._gains: list[int] = []
        """The nodes that a plain kernel could not have taken in."""
        self._cuts: dict[Hashable, tuple[Cutter | None, dict[int, int]]] = {}
        """Regions, with the registers that they were cut for. The iterations of a loop share them."""

    def fusions(self) -> Iterator[IndexFusion]:
        number, count = 0, len(self._known)
        while number < count:
            end, reason = self._extend(number, count)
            self._taken = {register: each for register, each in self._taken.items() if each[0] < end}
            if self._gains and self._gains[0] < end and (fusion := self._finish(reason)):
                yield fusion
            else:
                yield from filter(None, map(self._alone, range(number, max(end, number + 1))))
            number = max(end, number + 1)

    def _alone(self, number: int) -> IndexFusion | None:
        """A kernel for one large index map. It fuses with nothing, but the thread pool can share its tiles."""
        known = self._known[number]
        if not (known and known[1] and _is_index_map(self._program.nodes[number])):
            return None
        if known[1][0].nbytes < thresholds.parallel_bytes:
            return None
        self._extend(number, number + 1)
        return self._finish("no neighbouring line can join it") if self._taken else None

    def _extend(self, first: int, end: int) -> tuple[int, str]:
        """Grow an index fusion from node `first` up to `end`. Return the first node that is left out, and why."""
        self._taken, self._gains = {}, []
        for number in range(first, end):
            node, known = self._program.nodes[number], self._known[number]
            if known is None:
                return number, "the next op's shape or layout is not known"
            operands, results = known
            pending = [seen for seen in operands if seen.register in self._taken]
            if can_go_ahead(node, known, thresholds.kernel) and not pending:
                continue
            if all(meta.size < thresholds.kernel for meta in arrays_of(known)):
                return number, "the next op reads a small part of a result, or writes a small array"
            if len(self._taken) == _MOST_NODES:
                return self._narrowest(number - _MOST_NODES // 4, number), f"it has {_MOST_NODES} lines"
            if (source := self._expression_of(number, node, *known)) is None:
                return number, "the next op is neither elementwise nor an index map"
            if len(source.work) - len({mapped for mapped, _ in source.work}) > _MOST_REPEATS:
                return number, "the next op would compute earlier results at too many offsets"
            is_index_map = _is_index_map(node)
            visited = operands[node.instruction.targets[0]].meta if node.instruction.targets else results[0]
            for seen in pending:
                if not (is_index_map or seen.path or _size(seen.meta) != _size(visited)):
                    continue
                is_copied = is_index_map and not isinstance(source, Mapped)
                is_across = not is_index_map and _is_across(seen.meta, visited)
                if not self._can_repeat(seen, _size(seen.meta if is_copied else visited), is_across):
                    made = self._taken[seen.register][0]
                    return self._narrowest(made + 1, number), "a result that takes work is read at other indices"
            makers = [self._program.nodes[self._taken[seen.register][0]] for seen in pending]
            is_moved = is_index_map or any(_is_index_map(maker) for maker in makers)
            if (pending and is_moved) or any(seen.path for seen in pending):
                self._gains.append(number)
            meta = operands[node.instruction.targets[0]].whole if node.instruction.targets else results[0]
            assert isinstance(meta, ArrayMeta)
            self._taken[node.results[0]] = number, meta, source
            if node.instruction.targets:
                return number + 1, "it ends in a write"
        return end, PROGRAM_ENDS

    def _can_repeat(self, seen: OperandMeta, visits: int, is_across: bool) -> bool:
        """Whether computing a result where it is read, for `visits` elements, costs less than storing it."""
        work = sum([1 if _has_formula(mapped) else _CALL_WORK for mapped, _ in self._taken[seen.register][2].work])
        if not work:
            return True
        is_alike = not is_across and _NEARLY <= visits / _size(seen.whole) <= 1 / _NEARLY
        repeats = len(self._ways[seen.register]) - 1
        return is_alike and seen.register not in self._program.kept and work * repeats <= _SPARE_WORK

    def _narrowest(self, first: int, last: int) -> int:
        """The node from `first` to `last` before which the fewest results would have to be stored."""
        lives = [(made, self._last_reads.get(register, -1)) for register, (made, _, _) in self._taken.items()]
        return min(range(last, first - 1, -1), key=lambda end: sum([made < end <= read for made, read in lives]))

    def _read(self, seen: OperandMeta) -> IndexExpression | None:
        """The index expression of an operand, or `None` if it cannot have one."""
        whole, meta = seen.whole, seen.meta
        if not (isinstance(whole, ArrayMeta) and isinstance(meta, ArrayMeta) and meta.shape):
            return None
        if meta.strides is None or not meta.dtype.isnative or meta.dtype.kind not in "biufc":
            return None
        if seen.register not in self._taken:
            return Stored(meta.shape, meta.dtype, seen.register, whole, seen.offset, meta.strides)
        source = self._taken[seen.register][2]
        if not seen.path:
            return source
        if affine := affine_of(whole, meta, seen.offset):
            return Moved(meta.shape, meta.dtype, source, affine)
        # It merges axes, which is affine only in the place that an element has in memory.
        order = order_of(whole.strides or ())
        flat = arranged(source, np.argsort(order).tolist(), tuple([whole.shape[axis] for axis in order])).flat
        affine = affine_of(dense_meta((_size(whole),), whole.dtype), meta, seen.offset)
        return Moved(meta.shape, meta.dtype, flat, affine) if flat and affine else None

    def _expression_of(
        self, number: int, node: Node, operands: list[OperandMeta], results: list[ArrayMeta]
    ) -> IndexExpression | None:
        instruction = node.instruction
        if (rule := INDEX_MAPS.get(instruction.function)) is None:
            source = self._elementwise_of(number, node, operands, results)
        elif (
            instruction.targets
            or None in (sources := list(map(self._read, operands)))
            or _size(results[0]) < thresholds.kernel
            or not results[0].is_dense
        ):
            return None
        else:
            try:
                source = rule(results[0], *fill(instruction.args, sources, 0), **fill(instruction.kwargs, sources, 0))
            except (ArithmeticError, TypeError, ValueError):  # Run by itself, the node reports it as NumPy does.
                return None
        older: dict[IndexExpression, None] = dict.fromkeys([each for _, _, each in self._taken.values()])
        return source if source and all(map(_is_safe, _elementwise_in(source, older))) else None

    def _elementwise_of(
        self, number: int, node: Node, operands: list[OperandMeta], results: list[ArrayMeta]
    ) -> IndexExpression | None:
        if (expr := self._expr_of(number)) is None:
            return None
        targets = [operands[position] for position in node.instruction.targets]
        meta = targets[0].meta if targets else results[0]
        assert isinstance(meta, ArrayMeta)
        args: list[IndexExpression | int] = []
        for seen in [operands[arg.position] for arg in node.instruction.args[: len(expr.args)]]:
            if seen.is_scalar:
                self._scalars[seen.register] = seen.dtype
                args.append(seen.register)
            elif (source := self._read(seen)) is None or len(source.shape) > len(meta.shape):
                return None
            else:
                args.append(broadcast(source, meta.shape))
        mapped = Mapped(meta.shape, expr.dtype, expr.function, tuple(args), expr.loop)
        if not targets:
            return mapped
        # It goes to a new buffer, which only pays if the write would otherwise be a pass of its own.
        base = self._read(targets[0]._replace(path=(), meta=targets[0].whole, offset=0))
        is_fed = any(seen.register in self._taken for seen in operands)
        return _after_write(base, mapped, targets[0]) if base and is_fed else None

    def _cut(self, stored: Sequence[tuple[int, ArrayMeta, IndexExpression]], size: int) -> Cutter | None:
        """Cut the nodes taken into regions. `None` if they need too many."""
        cutter = Cutter(self._scalars, min(size // thresholds.kernel, _MOST_REGIONS))
        found: dict[IndexExpression, None] = {}
        ops = [mapped for _, _, source in self._taken.values() for mapped in _elementwise_in(source, found)]
        try:
            for shape in dict.fromkeys([meta.shape for _, meta, _ in stored]):
                cutter.store([each for each in stored if each[1].shape == shape])
            for mapped in reversed(ops):
                if mapped.flat is mapped or mapped.flat not in found:  # Or else its flat twin is covered.
                    cutter.cover(mapped)
        except TooManyRegions:
            return None
        return cutter

    def _finish(self, reason: str) -> IndexFusion | None:
        """Return the index fusion of the nodes taken, or `None` if it needs too many regions."""
        nodes = [number for number, _, _ in self._taken.values()]
        largest = max([meta for _, meta, _ in self._taken.values()], key=_size)
        stored = [
            (register, meta, source)
            for register, (_, meta, source) in self._taken.items()
            if self._last_reads.get(register, -1) > nodes[-1]
        ]
        operands = [seen for number in nodes for seen in (self._known[number] or ([], []))[0]]
        part, names = excerpt(self._program, nodes)
        key = part.nodes, tuple([seen.whole for seen in operands]), tuple([names[each] for each, _, _ in stored])
        if key not in self._cuts:
            self._cuts[key] = self._cut(stored, _size(largest)), names
        cutter, first_names = self._cuts[key]
        if cutter is None:
            return None
        renamed = dict(zip(first_names, names))
        loads = {seen.register: _whole(seen) for seen in operands if seen.register not in self._taken}
        return IndexFusion(
            nodes=tuple(nodes),
            reason=reason,
            shape=largest.shape,
            lengths=(),
            tiles=(),
            loads=tuple(loads.values()),
            exprs=(),
            outputs=tuple([(0, _access(register, meta)) for register, meta, _ in stored]),
            write=None,
            reduction=None,
            parts=tuple(cutter.parts),
            sources=tuple([renamed[each] if isinstance(each, int) else each for each in cutter.places]),
        )


def _access(register: int, meta: ArrayMeta) -> Access:
    return Access(register, meta, (), meta.dtype, 0, ())


def _whole(seen: OperandMeta) -> Access | Scalar:
    if isinstance(seen.whole, ArrayMeta) and seen.whole.shape:
        return _access(seen.register, seen.whole)
    return Scalar(seen.register, seen.dtype)


def find_index_fusions(
    program: Program, known: Sequence[NodeMeta | None], expr_of: Callable[[int], Expr | None]
) -> dict[int, IndexFusion]:
    """Return the index fusion of each node that is in one. Only small nodes lie between its nodes, and can run first.

    `expr_of` gives a node's expression, if it is an elementwise op that a kernel can take.
    """
    views_result = any(register >= 0 and path for node in program.nodes for register, path in node.operands)
    if not (views_result or any(map(_is_index_map, program.nodes))):
        return {}
    fusions = _Finder(program, known, expr_of).fusions()
    return {number: fusion for fusion in fusions for number in fusion.nodes}
