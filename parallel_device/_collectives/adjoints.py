"""The adjoints (transposes) of the collectives that only move data. They compute those collectives' gradients."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._ir.layout import along
from .._ir.types import Component, DType, Shape
from .arithmetic import AllToAll, Collective, Halo, Move, Permute, Pieces, Shapes, join, reduce_in_order, split_range


@dataclass(frozen=True)
class Adjoint(Collective):
    """The transpose of the collective `forward`, whose input components had the shapes `input_shapes`."""

    name = "gradient of a collective"
    forward: Collective
    input_shapes: tuple[Shape, ...]

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        return self.input_shapes, dtype


@dataclass(frozen=True)
class AllToAllAdjoint(Adjoint):
    forward: AllToAll

    def piece(self, prepared: Component, source: int, target: int, shapes: Shapes) -> Component:
        forward, lengths = self.forward, []
        for shape in self.input_shapes:
            part = split_range(shape[forward.split_axis], len(shapes), source)
            is_same_axis = (forward.split_axis - forward.concat_axis) % len(shape) == 0
            lengths.append(part.stop - part.start if is_same_axis else shape[forward.concat_axis])
        starts = [0, *itertools.accumulate(lengths)]
        return along(prepared, forward.concat_axis, slice(starts[target], starts[target + 1]))

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        return join(pieces, self.forward.split_axis, out)


@dataclass(frozen=True)
class PermuteAdjoint(Adjoint):
    forward: Permute

    def sources(self, target: int, shapes: Shapes) -> Sequence[int]:
        return [receiver for sender, receiver in self.forward.pairs if sender == target]

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        return reduce_in_order("sum", pieces, out) if pieces else np.zeros_like(own, shape=self.input_shapes[target])


@dataclass(frozen=True)
class HaloAdjoint(Adjoint):
    forward: Halo

    def _lent(self, borrower: int, lender: int) -> list[tuple[int, int]]:
        """For each entry that `borrower` got from `lender`: its index in the halo window, and in the shard."""
        width, length = self.forward.width, self.input_shapes[borrower][self.forward.axis]
        places = [*range(width), *range(width + length, 2 * width + length)]
        margins = self.forward.margins(borrower, self.input_shapes)
        return [(place, entry[1]) for place, entry in zip(places, margins) if entry and entry[0] == lender]

    def sources(self, target: int, shapes: Shapes) -> Sequence[int]:
        return [source for source in range(len(shapes)) if self._lent(source, target)]

    def piece(self, prepared: Component, source: int, target: int, shapes: Shapes) -> Component:
        return along(prepared, self.forward.axis, [place for place, _ in self._lent(source, target)])

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        axis, width = self.forward.axis, self.forward.width
        total = along(own, axis, slice(width, width + self.input_shapes[target][axis])).copy()
        for source, piece in zip(self.sources(target, shapes), pieces):
            for row, (_, position) in enumerate(self._lent(source, target)):
                entry = along(total, axis, slice(position, position + 1))
                entry += along(piece, axis, slice(row, row + 1))
        return total


@dataclass(frozen=True)
class MoveAdjoint(Adjoint):
    is_planned = True
    forward: Move

    def __str__(self) -> str:
        return self.name

    def sources(self, target: int, shapes: Shapes) -> Sequence[int]:
        return [source for source in range(len(self.input_shapes)) if self.forward.runs(target, source)]

    def piece(self, prepared: Component, source: int, target: int, shapes: Shapes) -> Component:
        axis, route = self.forward.join_axis, self.forward.routes[source]
        ends = itertools.accumulate((self.forward.piece_shape(*piece)[axis] for piece in route), initial=0)
        runs = [slice(*run) for (at, _, _), run in zip(route, itertools.pairwise(ends)) if at == target]
        return tuple(along(prepared, axis, run) for run in runs)

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        total = np.zeros_like(own, shape=self.input_shapes[target])
        for source, received in zip(self.sources(target, shapes), pieces):
            for run, piece in zip(self.forward.runs(target, source), received):
                entries = along(total, self.forward.cut_axis, run)
                entries += piece
        return total


ADJOINTS: dict[type, type[Adjoint]] = {
    AllToAll: AllToAllAdjoint,
    Permute: PermuteAdjoint,
    Halo: HaloAdjoint,
    Move: MoveAdjoint,
}
