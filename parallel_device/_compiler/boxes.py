"""Cutting readings into boxes on which every load is affine, and making a kernel of each box."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from .._ops.call import Cast
from .._program.affine import Affine, Box, dot, into, size_of, without
from .._program.layout import order_of
from .._program.readings import Filled, Joined, Mapped, Moved, Reading, Stored, replaced
from .._program.spec import Form, dense_form
from .._program.types import DType, Shape, Strides
from .kernel import Access, Node, Part, Scalar
from .tiles import coalesce, tiles_of

_THIN = 16
"""A box is thin if the largest has this many times its elements."""
_LONGEST_FILL = 2**14
"""The longest row that is filled with a constant, to be loaded as an array is."""

Root = tuple[Reading, Access | None]
"""What a kernel computes, and the whole array that it goes to, if any."""


class TooManyBoxes(Exception):
    """Copying would cost less than launching them all."""


class _Straddles(Exception):
    """The box reads both sides of a joint, and has to be cut along one of its axes."""

    def __init__(self, axis: int, length: int) -> None:
        self.axis, self.length = axis, length


def _cut_at(joint: int, steps: Shape, span: range, shape: Shape) -> _Straddles:
    """Cut the axis that moves furthest, after as many entries as are on one side of the joint, and at least one."""
    axis = max(range(len(shape)), key=lambda each: abs(steps[each]) * (shape[each] - 1))
    beyond = span.stop - joint if steps[axis] > 0 else joint - span.start
    return _Straddles(axis, max(shape[axis] - -(-beyond // abs(steps[axis])), 1))


def _through(strides: Strides, affine: Affine) -> tuple[int, Strides]:
    """The offset and strides of an array that is read through an affine map."""
    return dot(strides, affine.origin), tuple([dot(strides, column) for column in zip(*affine.steps)])


class _Builder:
    """The kernel of one box. Until it is finished, accesses have a stride for each axis of the box."""

    def __init__(self, cutter: "Cutter", box: Box) -> None:
        self._cutter, self._whole, self.shape = cutter, into(box), tuple(map(len, box))
        self._loads: dict[Access | Scalar, int] = {}
        self._constants: dict[Scalar, Filled] = {}
        self._nodes: dict[Node, int] = {}
        self._outputs: dict[int, Access] = {}
        self.computed: dict[tuple[Mapped, Affine], int] = {}

    def add(self, reading: Reading, output: Access | None) -> None:
        node = self._value(reading, self._whole)
        if output is None:
            return
        while node < 0 or node in self._outputs:  # Each output needs a node of its own.
            node = self._copy(node, reading.dtype)
        offset, strides = _through(output.strides, self._whole)
        self._outputs[node] = output._replace(offset=offset, strides=strides)

    def _load(self, load: Access | Scalar) -> int:
        return ~self._loads.setdefault(load, len(self._loads))

    def _node(self, node: Node) -> int:
        return self._nodes.setdefault(node, len(self._nodes))

    def _copy(self, arg: int, dtype: DType) -> int:
        return self._node(Node(Cast(dtype), (arg,), (dtype, dtype), dtype))

    def _value(self, reading: Reading, affine: Affine) -> int:
        """The node or load that has the box's elements of a reading."""
        while isinstance(reading, Moved | Joined):
            if isinstance(reading, Moved):
                affine, reading = affine.then(reading.affine), reading.source
            else:
                reading, affine = self._part_of(reading, affine)
        if isinstance(reading, Filled):
            scalar = Scalar(self._cutter.place_of(Filled((), reading.dtype, reading.value)), reading.dtype)
            self._constants[scalar] = reading
            return self._load(scalar)
        if isinstance(reading, Stored):
            (offset, strides), place = _through(reading.strides, affine), self._cutter.place_of(reading.register)
            return self._load(Access(place, reading.whole, (), reading.dtype, reading.offset + offset, strides))
        assert isinstance(reading, Mapped)
        if (reading, affine) not in self.computed:
            node, args = Node(reading.function, (), reading.loop, reading.dtype), []
            for arg in reading.args:
                if isinstance(arg, int):
                    args.append(self._load(Scalar(self._cutter.place_of(arg), self._cutter.scalars[arg])))
                    continue
                # NumPy's own loops may round differently on an array that runs backwards or stands still.
                value = self._value(arg, affine)
                args.append(self._copy(value, arg.dtype) if value < 0 and node.term is None else value)
            self.computed[reading, affine] = self._node(node._replace(args=tuple(args)))
        return self.computed[reading, affine]

    def _part_of(self, reading: Joined, affine: Affine) -> tuple[Reading, Affine]:
        axis, span = reading.axis, affine.span(reading.axis, self.shape)
        joints = [0, *itertools.accumulate([part.shape[axis] for part in reading.parts])]
        number = sum([joint <= span.start for joint in joints]) - 1
        if span.stop > joints[number + 1]:
            raise _cut_at(joints[number + 1], affine.steps[axis], span, self.shape)
        origin = replaced(affine.origin, axis, affine.origin[axis] - joints[number])
        return reading.parts[number], affine._replace(origin=origin)

    def _loops(self) -> tuple[Shape, list[int]]:
        arrays = [*self._outputs.values(), *[load for load in self._loads if isinstance(load, Access)]]
        order = order_of(arrays[0].strides) if arrays else range(len(self.shape))
        return coalesce(self.shape, order, [each.strides for each in arrays]) if max(self.shape) > 1 else ((), [])

    def finish(self, largest: "_Builder") -> Part:
        """A thin box takes the loops and kinds of load that the largest has, so that its machine code serves both."""
        (lengths, fastest), (usual_lengths, usual) = self._loops(), largest._loops()
        if len(fastest) < len(usual) and self.shape[usual[-1]] == 1:
            lengths, fastest = (*lengths, 1), [*fastest, usual[-1]]
        missing = max(len(usual), 1) - len(fastest)
        lengths, fastest = (1,) * missing + lengths, [0] * missing + fastest
        is_thin = math.prod(self.shape) * _THIN <= math.prod(largest.shape)

        def in_loops(access: Access) -> Access:
            return access._replace(strides=tuple([access.strides[axis] for axis in fastest]))

        def load_like(load: Access | Scalar, model: Access | Scalar | None) -> Access | Scalar:
            if isinstance(load, Access):
                load = in_loops(load)
            if not (isinstance(model, Access) and usual and model.strides[usual[-1]] == model.dtype.itemsize):
                return load
            if isinstance(load, Access):
                is_free = lengths[-1] == 1
                return load._replace(strides=(*load.strides[:-1], load.dtype.itemsize)) if is_free else load
            if (constant := self._constants.get(load)) is None or lengths[-1] > _LONGEST_FILL:
                return load
            row = dense_form(lengths[-1:], constant.dtype, scalar=False)
            place = self._cutter.place_of(Filled(row.shape, row.dtype, constant.value))
            return Access(place, row, (), row.dtype, 0, (0,) * (len(lengths) - 1) + (row.dtype.itemsize,))

        return Part(
            lines=(),
            reason="",
            shape=self.shape,
            lengths=lengths,
            tiles=tiles_of(self.shape, lengths, None),
            loads=tuple(map(load_like, self._loads, itertools.chain(largest._loads, itertools.repeat(None)))),
            nodes=tuple(self._nodes),
            outputs=tuple([(node, in_loops(access)) for node, access in self._outputs.items()]),
            write=None,
            reduction=None,
            is_sliver=is_thin and lengths[1:] != usual_lengths[1:],
        )


class Cutter:
    """Makes the parts of one mosaic. They share a list of registers, in which each of `places` has a position."""

    def __init__(self, scalars: Mapping[int, DType | type], most_boxes: int) -> None:
        self.scalars = scalars
        """The dtypes of the registers that hold numbers."""
        self.places: dict[int | Filled, int] = {}
        self.parts: list[Part] = []
        self._most_boxes = most_boxes
        self._covered: dict[Mapped, list[Box]] = {}

    def place_of(self, content: int | Filled) -> int:
        return self.places.setdefault(content, len(self.places))

    def store(self, results: Sequence[tuple[int, Form, Reading]]) -> None:
        """Compute some registers of one shape together."""
        roots: list[Root] = [
            (reading, Access(self.place_of(register), form, (), form.dtype, 0, form.strides or ()))
            for register, form, reading in results
        ]
        self._add(roots, tuple(map(range, results[0][1].shape)))

    def cover(self, mapped: Mapped) -> None:
        """Compute the elements of a map that no part has, for the flags that they raise."""
        rest = [tuple(map(range, mapped.shape))]
        for hole in self._covered.get(mapped, ()):
            rest = [piece for box in rest for piece in without(box, hole)]
        for box in filter(size_of, rest):
            self._add([(mapped, None)], box)

    def _add(self, roots: Sequence[Root], whole: Box) -> None:
        pending, built = [whole], list[_Builder]()
        while pending:
            if len(self.parts) + len(built) + len(pending) > self._most_boxes:
                raise TooManyBoxes
            builder = _Builder(self, box := pending.pop())
            try:
                for root in roots:
                    builder.add(*root)
            except _Straddles as cut:
                pending += _halves(box, cut.axis, cut.length)
                continue
            built.append(builder)
            for mapped, affine in builder.computed:
                if (image := affine.image(builder.shape)) is not None:
                    self._covered.setdefault(mapped, []).append(image)
        largest = max(built, key=lambda each: math.prod(each.shape))
        self.parts += [builder.finish(largest) for builder in built]


def _halves(box: Box, axis: int, length: int) -> Iterator[Box]:
    for half in (box[axis][length:], box[axis][:length]):
        yield (*box[:axis], half, *box[axis + 1 :])
