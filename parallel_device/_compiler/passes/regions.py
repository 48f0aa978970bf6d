"""Cutting index expressions into regions on which every load is affine, and making a kernel of each region."""

import itertools
import math
from collections.abc import Mapping, Sequence

from ..._ir.affine import Affine, Region, dot, into, size_of, without
from ..._ir.index_expressions import Filled, IndexExpression, Joined, Mapped, Moved, Stored, replaced
from ..._ir.layout import order_of
from ..._ir.metadata import ArrayMeta, dense_meta
from ..._ir.types import DType, Shape, Strides
from ..._ops.callables import Cast
from ..kernel import Access, Expr, RegionKernel, Scalar
from .tiles import coalesce, tiles_of

_THIN = 16
"""A region is thin if the largest has this many times its elements."""
_LONGEST_FILL = 2**14
"""The longest row that is filled with a constant, to be loaded as an array is."""

Root = tuple[IndexExpression, Access | None]
"""What a kernel computes, and the whole array that it goes to, if any."""


class TooManyRegions(Exception):
    """Raised when copying would cost less than launching a kernel for each region."""


class _Straddles(Exception):
    """Raised when a region reads both sides of a concatenation's joint, and must be cut along an axis."""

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
    """Builds the kernel of one region. Until `finish`, accesses have a stride for each axis of the region."""

    def __init__(self, cutter: "Cutter", region: Region) -> None:
        self._cutter, self._whole, self.shape = cutter, into(region), tuple(map(len, region))
        self._loads: dict[Access | Scalar, int] = {}
        self._constants: dict[Scalar, Filled] = {}
        self._exprs: dict[Expr, int] = {}
        self._outputs: dict[int, Access] = {}
        self.computed: dict[tuple[Mapped, Affine], int] = {}

    def add(self, source: IndexExpression, output: Access | None) -> None:
        expr = self._value(source, self._whole)
        if output is None:
            return
        while expr < 0 or expr in self._outputs:  # Each output needs an expression of its own.
            expr = self._copy(expr, source.dtype)
        offset, strides = _through(output.strides, self._whole)
        self._outputs[expr] = output._replace(offset=offset, strides=strides)

    def _load(self, load: Access | Scalar) -> int:
        return ~self._loads.setdefault(load, len(self._loads))

    def _expr(self, expr: Expr) -> int:
        return self._exprs.setdefault(expr, len(self._exprs))

    def _copy(self, arg: int, dtype: DType) -> int:
        return self._expr(Expr(Cast(dtype), (arg,), (dtype, dtype), dtype))

    def _value(self, source: IndexExpression, affine: Affine) -> int:
        """The expression or load that has the region's elements of an index expression."""
        while isinstance(source, Moved | Joined):
            if isinstance(source, Moved):
                affine, source = affine.then(source.affine), source.source
            else:
                source, affine = self._part_of(source, affine)
        if isinstance(source, Filled):
            scalar = Scalar(self._cutter.place_of(Filled((), source.dtype, source.value)), source.dtype)
            self._constants[scalar] = source
            return self._load(scalar)
        if isinstance(source, Stored):
            (offset, strides), place = _through(source.strides, affine), self._cutter.place_of(source.register)
            return self._load(Access(place, source.whole, (), source.dtype, source.offset + offset, strides))
        assert isinstance(source, Mapped)
        if (source, affine) not in self.computed:
            expr, args = Expr(source.function, (), source.loop, source.dtype), []
            for arg in source.args:
                if isinstance(arg, int):
                    args.append(self._load(Scalar(self._cutter.place_of(arg), self._cutter.scalars[arg])))
                    continue
                # NumPy's own loops may round differently on an array that runs backwards or stands still.
                value = self._value(arg, affine)
                args.append(self._copy(value, arg.dtype) if value < 0 and expr.formula is None else value)
            self.computed[source, affine] = self._expr(expr._replace(args=tuple(args)))
        return self.computed[source, affine]

    def _part_of(self, source: Joined, affine: Affine) -> tuple[IndexExpression, Affine]:
        axis, span = source.axis, affine.span(source.axis, self.shape)
        joints = [0, *itertools.accumulate([part.shape[axis] for part in source.parts])]
        number = sum([joint <= span.start for joint in joints]) - 1
        if span.stop > joints[number + 1]:
            raise _cut_at(joints[number + 1], affine.steps[axis], span, self.shape)
        origin = replaced(affine.origin, axis, affine.origin[axis] - joints[number])
        return source.parts[number], affine._replace(origin=origin)

    def _loops(self) -> tuple[Shape, list[int]]:
        arrays = [*self._outputs.values(), *[load for load in self._loads if isinstance(load, Access)]]
        order = order_of(arrays[0].strides) if arrays else range(len(self.shape))
        return coalesce(self.shape, order, [each.strides for each in arrays]) if max(self.shape) > 1 else ((), [])

    def finish(self, largest: "_Builder") -> RegionKernel:
        """Return the kernel. A thin region imitates the loops and loads of `largest`, to share its machine code."""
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
            row = dense_meta(lengths[-1:], constant.dtype, scalar=False)
            place = self._cutter.place_of(Filled(row.shape, row.dtype, constant.value))
            return Access(place, row, (), row.dtype, 0, (0,) * (len(lengths) - 1) + (row.dtype.itemsize,))

        return RegionKernel(
            nodes=(),
            reason="",
            shape=self.shape,
            lengths=lengths,
            tiles=tiles_of(self.shape, lengths, None),
            loads=tuple(map(load_like, self._loads, itertools.chain(largest._loads, itertools.repeat(None)))),
            exprs=tuple(self._exprs),
            outputs=tuple([(expr, in_loops(access)) for expr, access in self._outputs.items()]),
            write=None,
            reduction=None,
            is_thin=is_thin and lengths[1:] != usual_lengths[1:],
        )


class Cutter:
    """Makes the parts of one index fusion. They share one list of registers, whose positions are in `places`."""

    def __init__(self, scalars: Mapping[int, DType | type], most_regions: int) -> None:
        self.scalars = scalars
        """The dtypes of the registers that hold numbers."""
        self.places: dict[int | Filled, int] = {}
        self.parts: list[RegionKernel] = []
        self._most_regions = most_regions
        self._covered: dict[Mapped, list[Region]] = {}

    def place_of(self, content: int | Filled) -> int:
        return self.places.setdefault(content, len(self.places))

    def store(self, results: Sequence[tuple[int, ArrayMeta, IndexExpression]]) -> None:
        """Add the parts that compute some registers of one shape together."""
        roots: list[Root] = [
            (source, Access(self.place_of(register), meta, (), meta.dtype, 0, meta.strides or ()))
            for register, meta, source in results
        ]
        self._add(roots, tuple(map(range, results[0][1].shape)))

    def cover(self, mapped: Mapped) -> None:
        """Add parts for the elements of an op that no part computes yet, for the floating-point flags they raise."""
        rest = [tuple(map(range, mapped.shape))]
        for hole in self._covered.get(mapped, ()):
            rest = [piece for region in rest for piece in without(region, hole)]
        for region in filter(size_of, rest):
            self._add([(mapped, None)], region)

    def _add(self, roots: Sequence[Root], whole: Region) -> None:
        pending, built = [whole], list[_Builder]()
        while pending:
            if len(self.parts) + len(built) + len(pending) > self._most_regions:
                raise TooManyRegions
            builder = _Builder(self, region := pending.pop())
            try:
                for root in roots:
                    builder.add(*root)
            except _Straddles as cut:
                for half in (region[cut.axis][cut.length :], region[cut.axis][: cut.length]):
                    pending.append((*region[: cut.axis], half, *region[cut.axis + 1 :]))
                continue
            built.append(builder)
            for mapped, affine in builder.computed:
                if (image := affine.image(builder.shape)) is not None:
                    self._covered.setdefault(mapped, []).append(image)
        largest = max(built, key=lambda each: math.prod(each.shape))
        self.parts += [builder.finish(largest) for builder in built]
