"""Finding the lines that read results at other indices, and can do so without those results being stored.

Views, rolls, pads and joins of a result cost nothing once they are loads at other offsets. But a map is computed
again for each offset at which it is read, so a result that takes much work ends its mosaic, and is stored.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from .._ops.call import Cast
from .._ops.record import op_of
from .._program.affine import affine_of, is_dense
from .._program.layout import order_of
from .._program.program import Line, Program
from .._program.readings import Joined, Mapped, Moved, Reading, Stored, arranged, broadcast, cut, joined
from .._program.spec import Form, dense_form
from .._program.template import fill
from .._program.types import DType
from .boxes import Cutter, TooManyBoxes
from .forms import Seen
from .kernel import Access, Mosaic, Node, Scalar

Known = tuple[list[Seen], list[Form]]

_MOST_LINES = 128
_MOST_BOXES = 128
_SPARE_WORK = 8
"""This much arithmetic on an element costs about as much as storing it and loading it again."""
_CALL_WORK = 16
"""The work in a map that has no formula."""
_MOST_REPEATS = 24
"""How many maps an element may compute again at other offsets. With no bound, each line could double their number."""
_NEARLY = 0.75
"""A view that has at least this share of an array's elements is as good as all of it."""
_EXACT_ON_COMPLEX = (np.add, np.subtract, np.negative, np.conjugate)


def _size(form: Form | type) -> int:
    return math.prod(form.shape) if isinstance(form, Form) else 1


def _is_scalar(seen: Seen) -> bool:
    return not (isinstance(seen.whole, Form) and (seen.whole.shape or seen.path))


def _is_across(operand: Form | type, result: Form | type) -> bool:
    """Whether a map jumps through an operand's memory, as it then would through that of all the operand's sources."""
    assert isinstance(operand, Form) and isinstance(result, Form)
    pairs = zip((operand.strides or ())[::-1], (result.strides or ())[::-1])
    return any(abs(own) > operand.dtype.itemsize for own, stride in pairs if stride == result.dtype.itemsize)


def _has_formula(mapped: Mapped) -> bool:
    return Node(mapped.function, (), mapped.loop, mapped.dtype).term is not None


def _is_safe(mapped: Mapped) -> bool:
    """Whether it gives the same bits on a box of one element, for which NumPy has other loops."""
    if mapped.function in (np.power, np.clip) and not all(isinstance(arg, int) for arg in mapped.args[1:]):
        return False
    is_real = all(dtype.kind != "c" for dtype in mapped.loop)
    return is_real or mapped.function in _EXACT_ON_COMPLEX or isinstance(mapped.function, Cast)


def _maps_in(reading: Reading | int, found: dict[Reading, None]) -> Iterator[Mapped]:
    """The maps that are not yet `found`, each after those that it reads."""
    if isinstance(reading, int) or reading in found:
        return
    found[reading] = None
    if isinstance(reading, Moved):
        yield from _maps_in(reading.source, found)
    elif isinstance(reading, Joined | Mapped):
        for each in reading.parts if isinstance(reading, Joined) else reading.args:
            yield from _maps_in(each, found)
    if isinstance(reading, Mapped):
        yield reading


def _written(base: Reading, value: Reading, target: Seen) -> Reading | None:
    """An array after a write to a box that is nearly all of it."""
    whole, form = target.whole, target.form
    assert isinstance(whole, Form) and isinstance(form, Form)
    if _size(form) < _NEARLY * _size(whole) or (affine := affine_of(whole, form, target.offset)) is None:
        return None
    if (box := affine.image(form.shape)) is None or min(map(min, affine.steps)) < 0:
        return None
    axes = [column.index(1) if 1 in column else 0 for column in zip(*affine.steps)]
    value, slabs = arranged(value, axes, tuple(map(len, box))), [base]
    for axis, span in enumerate(box):
        slabs.append(cut(slabs[-1], axis, span.start, len(span)))
    for axis, span in reversed(list(enumerate(box))):
        before, after = (
            cut(slabs[axis], axis, 0, span.start),
            cut(slabs[axis], axis, span.stop, whole.shape[axis] - span.stop),
        )
        value = joined([before, value, after], axis)
    return value


class _Finder:
    def __init__(
        self, program: Program, known: Sequence[Known | None], node_of: Callable[[int], Node | None], smallest: int
    ) -> None:
        self._program, self._known, self._node_of, self._smallest = program, known, node_of, smallest
        self._last_reads = program.last_reads()
        self._ways: dict[int, set[object]] = {}
        """The different ways in which each register is read."""
        for number, line in enumerate(program.lines):
            is_moved = op_of(line.instruction.function).reads is not None
            for register, path in line.operands:
                self._ways.setdefault(register, set()).add((path, is_moved and number))
        self._scalars: dict[int, DType | type] = {}
        self._taken: dict[int, tuple[int, Form, Reading]] = {}
        """For each result of the mosaic so far: its line, form and reading."""
        self._gains: list[int] = []
        """The lines that a plain kernel could not have taken in."""

    def mosaics(self) -> Iterator[Mosaic]:
        number, count = 0, len(self._known)
        while number < count:
            self._taken, self._gains = {}, []
            end, reason = self._extend(number)
            self._taken = {register: each for register, each in self._taken.items() if each[0] < end}
            if self._gains and self._gains[0] < end and (mosaic := self._finish(reason)):
                yield mosaic
            number = max(end, number + 1)

    def _extend(self, first: int) -> tuple[int, str]:
        """Take in lines. Gives the first that is left out, and why."""
        for number in range(first, len(self._known)):
            line, known = self._program.lines[number], self._known[number]
            if known is None:
                return number, "the next line's form is not known"
            operands, results = known
            pending = [seen for seen in operands if seen.register in self._taken]
            if max(map(_size, [*results, *[seen.form for seen in operands]]), default=0) < self._smallest:
                if pending or line.instruction.targets:
                    return number, "the next line reads a small part of a result, or writes a small array"
                continue
            if len(self._taken) == _MOST_LINES:
                return self._narrowest(number - _MOST_LINES // 4, number), f"it has {_MOST_LINES} lines"
            if (reading := self._reading_of(number, line, *known)) is None:
                return number, "the next line is neither a map nor an index map"
            if len(reading.work) - len({mapped for mapped, _ in reading.work}) > _MOST_REPEATS:
                return number, "the next line would compute earlier results at too many offsets"
            is_index_map = op_of(line.instruction.function).reads is not None
            visited = operands[line.instruction.targets[0]].form if line.instruction.targets else results[0]
            for seen in pending:
                if not (is_index_map or seen.path or _size(seen.form) != _size(visited)):
                    continue
                is_copied = is_index_map and not isinstance(reading, Mapped)
                is_across = not is_index_map and _is_across(seen.form, visited)
                if not self._can_repeat(seen, _size(seen.form if is_copied else visited), is_across):
                    made = self._taken[seen.register][0]
                    return self._narrowest(made + 1, number), "a result that takes work is read at other indices"
            makers = [self._program.lines[self._taken[seen.register][0]] for seen in pending]
            is_moved = is_index_map or any(op_of(maker.instruction.function).reads for maker in makers)
            if (pending and is_moved) or any(seen.path for seen in pending):
                self._gains.append(number)
            form = operands[line.instruction.targets[0]].whole if line.instruction.targets else results[0]
            assert isinstance(form, Form)
            self._taken[line.results[0]] = number, form, reading
            if line.instruction.targets:
                return number + 1, "it ends in a write"
        return len(self._known), "the program ends"

    def _can_repeat(self, seen: Seen, visits: int, is_across: bool) -> bool:
        """Whether computing a result where it is read, for `visits` elements, costs less than storing it."""
        work = sum([1 if _has_formula(mapped) else _CALL_WORK for mapped, _ in self._taken[seen.register][2].work])
        if not work:
            return True
        is_alike = not is_across and _NEARLY <= visits / _size(seen.whole) <= 1 / _NEARLY
        repeats = len(self._ways[seen.register]) - 1
        return is_alike and seen.register not in self._program.kept and work * repeats <= _SPARE_WORK

    def _narrowest(self, first: int, last: int) -> int:
        """The line from `first` to `last` before which the fewest results would have to be stored."""
        lives = [(made, self._last_reads.get(register, -1)) for register, (made, _, _) in self._taken.items()]
        return min(range(last, first - 1, -1), key=lambda end: sum([made < end <= read for made, read in lives]))

    def _read(self, seen: Seen) -> Reading | None:
        whole, form = seen.whole, seen.form
        if not (isinstance(whole, Form) and isinstance(form, Form) and form.shape and form.strides is not None):
            return None
        if not form.dtype.isnative or form.dtype.kind not in "biufc":
            return None
        if seen.register not in self._taken:
            return Stored(form.shape, form.dtype, seen.register, whole, seen.offset, form.strides)
        reading = self._taken[seen.register][2]
        if not seen.path:
            return reading
        if affine := affine_of(whole, form, seen.offset):
            return Moved(form.shape, form.dtype, reading, affine)
        # It merges axes, which is affine only in the place that an element has in memory.
        order = order_of(whole.strides or ())
        flat = arranged(reading, np.argsort(order).tolist(), tuple([whole.shape[axis] for axis in order])).flat
        affine = affine_of(dense_form((_size(whole),), whole.dtype), form, seen.offset)
        return Moved(form.shape, form.dtype, flat, affine) if flat and affine else None

    def _reading_of(self, number: int, line: Line, operands: list[Seen], results: list[Form]) -> Reading | None:
        instruction = line.instruction
        if (rule := op_of(instruction.function).reads) is None:
            reading = self._map_of(number, line, operands, results)
        elif (
            instruction.targets
            or None in (readings := list(map(self._read, operands)))
            or _size(results[0]) < self._smallest
            or not is_dense(results[0])
        ):
            return None
        else:
            try:
                reading = rule(
                    results[0], *fill(instruction.args, readings, 0), **fill(instruction.kwargs, readings, 0)
                )
            except (ArithmeticError, TypeError, ValueError):  # Run by itself, the line reports it as NumPy does.
                return None
        older: dict[Reading, None] = dict.fromkeys([each for _, _, each in self._taken.values()])
        return reading if reading and all(map(_is_safe, _maps_in(reading, older))) else None

    def _map_of(self, number: int, line: Line, operands: list[Seen], results: list[Form]) -> Reading | None:
        if (node := self._node_of(number)) is None:
            return None
        targets = [operands[position] for position in line.instruction.targets]
        form = targets[0].form if targets else results[0]
        assert isinstance(form, Form)
        args: list[Reading | int] = []
        for seen in [operands[arg.position] for arg in line.instruction.args[: len(node.args)]]:
            if _is_scalar(seen):
                self._scalars[seen.register] = _scalar_dtype(seen.form)
                args.append(seen.register)
            elif (reading := self._read(seen)) is None or len(reading.shape) > len(form.shape):
                return None
            else:
                args.append(broadcast(reading, form.shape))
        mapped = Mapped(form.shape, node.dtype, node.function, tuple(args), node.loop)
        if not targets:
            return mapped
        # It goes to a new buffer, which only pays if the write would otherwise be a pass of its own.
        base = self._read(targets[0]._replace(path=(), form=targets[0].whole, offset=0))
        is_fed = any(seen.register in self._taken for seen in operands)
        return _written(base, mapped, targets[0]) if base and is_fed else None

    def _finish(self, reason: str) -> Mosaic | None:
        lines = [number for number, _, _ in self._taken.values()]
        largest = max([form for _, form, _ in self._taken.values()], key=_size)
        cutter = Cutter(self._scalars, min(_size(largest) // self._smallest, _MOST_BOXES))
        stored = [
            (register, form, reading)
            for register, (_, form, reading) in self._taken.items()
            if self._last_reads.get(register, -1) > lines[-1]
        ]
        found: dict[Reading, None] = {}
        maps = [mapped for _, _, reading in self._taken.values() for mapped in _maps_in(reading, found)]
        try:
            for shape in dict.fromkeys([form.shape for _, form, _ in stored]):
                cutter.store([each for each in stored if each[1].shape == shape])
            for mapped in reversed(maps):
                if mapped.flat is mapped or mapped.flat not in found:  # Or else its flat twin is covered.
                    cutter.cover(mapped)
        except TooManyBoxes:
            return None
        loads: dict[int, Access | Scalar] = {}
        for number in lines:
            for seen in (self._known[number] or ([], []))[0]:
                if seen.register not in self._taken:
                    loads[seen.register] = _whole(seen.register, seen.whole)
        return Mosaic(
            lines=tuple(lines),
            reason=reason,
            shape=largest.shape,
            lengths=(),
            tiles=(),
            loads=tuple(loads.values()),
            nodes=(),
            outputs=tuple([(0, _access(register, form)) for register, form, _ in stored]),
            write=None,
            reduction=None,
            parts=tuple(cutter.parts),
            sources=tuple(cutter.places),
        )


def _scalar_dtype(form: Form | type) -> DType | type:
    return form.dtype if isinstance(form, Form) else np.dtype(bool) if form is bool else form


def _access(register: int, form: Form) -> Access:
    return Access(register, form, (), form.dtype, 0, ())


def _whole(register: int, form: Form | type) -> Access | Scalar:
    return _access(register, form) if isinstance(form, Form) and form.shape else Scalar(register, _scalar_dtype(form))


def find_mosaics(
    program: Program, known: Sequence[Known | None], node_of: Callable[[int], Node | None], smallest: int
) -> dict[int, Mosaic]:
    """The mosaic of each line that is in one. Only small lines come between those of a mosaic, and can run first.

    `node_of` gives a line's node if it is a map that a kernel can take. Arrays under `smallest` are not worth one.
    """
    if not any(
        op_of(line.instruction.function).reads or any(register >= 0 and path for register, path in line.operands)
        for line in program.lines
    ):
        return {}
    mosaics = _Finder(program, known, node_of, smallest).mosaics()
    return {number: mosaic for mosaic in mosaics for number in mosaic.lines}
