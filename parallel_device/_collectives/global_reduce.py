"""The arithmetic of ``global_reduce``: partial results per shard, combined stably."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .._ir.types import Component, DType, Kwargs, Shape
from .._status import check_choice
from .arithmetic import REDUCTIONS, Collective, Pieces, Shapes, reduce_in_order, resized

_SEARCHES = {"argmin": np.min, "argmax": np.max}
_MOMENTS = ("mean", "var", "std")
_NO_IDENTITY = ("min", "max", *_SEARCHES)


@dataclass(frozen=True)
class GlobalReduce(Collective):
    name = "global_reduce"
    may_alias = reduces_first = True
    op: str
    axis: int | tuple[int, ...] | None
    keepdims: bool
    shard_axis: int

    def __post_init__(self) -> None:
        check_choice("op", self.op, dict.fromkeys([*REDUCTIONS, *_MOMENTS, *_SEARCHES]))

    def axes(self, shape: Shape) -> tuple[int, ...]:
        """The reduced axes. Components that are 0-d count as stacked."""
        ndim = max(len(shape), 1)
        return tuple(range(ndim)) if self.axis is None else normalize_axis_tuple(self.axis, ndim)

    def replicates(self, shapes: Shapes) -> bool:
        """Whether the shard axis is reduced, so that every device gets the same value."""
        return normalize_axis_index(self.shard_axis, max(len(shapes[0]), 1)) in self.axes(shapes[0])

    def needs_shapes(self) -> bool:
        """Whether `axis` and `shard_axis` differ in sign, so that comparing them needs the rank."""
        return self.axis is not None and any((axis < 0) != (self.shard_axis < 0) for axis in np.atleast_1d(self.axis))

    def _reduced(self, shape: Shape) -> Shape:
        axes = self.axes(shape)
        kept = [1 if axis in axes else length for axis, length in enumerate(shape) if self.keepdims or axis not in axes]
        return tuple(kept)

    def count(self, shape: Shape) -> int:
        """The number of entries of one component that go into each entry of the result."""
        return math.prod((shape or (1,))[axis] for axis in self.axes(shape))

    def _result_dtype(self, dtype: DType, ndim: int) -> DType:
        result: DType = getattr(np, self.op)(np.zeros((1,) * max(ndim, 1), dtype), self.axis).dtype
        return result

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        shapes = shapes if any(shapes) else [(1,)] * len(shapes)
        self.require_equal(shapes, names, self.shard_axis)
        whole = resized(shapes[0], self.shard_axis, sum(shape[self.shard_axis] for shape in shapes))
        if self.op in _NO_IDENTITY and not self.count(whole):
            raise ValueError(f"global_reduce cannot take the {self.op} of no entries: the whole has shape {whole}.")
        results = [self._reduced(whole)] * len(shapes) if self.replicates(shapes) else list(map(self._reduced, shapes))
        return results, self._result_dtype(dtype, len(whole))

    def prepare(self, component: Component) -> Component:
        array = component if component.shape else component[None]
        shape = tuple(array.shape)
        count = self.count(shape)
        if self.op in _NO_IDENTITY and not count:
            return ()
        if not self.replicates([shape]):
            return (getattr(np, self.op)(array, self.axis, keepdims=self.keepdims),)
        if self.op in _SEARCHES:
            return tuple(f(array, self.axis, keepdims=True) for f in (_SEARCHES[self.op], getattr(np, self.op)))
        if self.op not in _MOMENTS:
            is_half = array.dtype == np.float16 and self.op in ("sum", "prod")
            return (getattr(np, self.op)(array.astype(np.float32) if is_half else array, self.axis, keepdims=True),)
        wide: Kwargs = {} if array.dtype.kind == "m" else {"dtype": np.result_type(array.dtype, np.float64)}
        total = np.sum(array, self.axis, keepdims=True, **wide)
        if self.op == "mean":
            return (total,)
        # Deviations from the shard's own mean, so that a large offset cancels before anything is squared.
        centre = total / max(count, 1)
        deviation = array - centre
        squares = np.real(deviation * np.conjugate(deviation)) if array.dtype.kind == "c" else deviation * deviation
        return centre, np.sum(deviation, self.axis, keepdims=True), np.sum(squares, self.axis, keepdims=True)

    def sources(self, target: int, shapes: Shapes) -> Sequence[int]:
        return range(len(shapes)) if self.replicates(shapes) else [target]

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        if not self.replicates(shapes):
            return pieces[0][0]
        shapes = [shape or (1,) for shape in shapes]
        counts = list(map(self.count, shapes))
        if self.op in _SEARCHES:
            combined = self._search(pieces, shapes)
        elif self.op == "mean":
            combined = reduce_in_order("sum", [piece[0] for piece in pieces]) / sum(counts)
        elif self.op in _MOMENTS:
            combined = _variance(pieces, counts)
            combined = np.sqrt(combined) if self.op == "std" else combined
        else:
            combined = reduce_in_order(self.op, [piece[0] for piece in pieces if piece])
        return np.reshape(combined.astype(self._result_dtype(own.dtype, len(shapes[0]))), self._reduced(shapes[0]))

    def _search(self, pieces: Pieces, shapes: Shapes) -> Component:
        """The argmin or argmax over all shards. As in NumPy, NaN wins, and ties go to the first position."""
        lengths = [shape[self.shard_axis] for shape in shapes]
        inner = math.prod(shapes[0][self.shard_axis % len(shapes[0]) + 1 :])
        values, positions = [], []
        for piece, length, start in zip(pieces, lengths, itertools.accumulate(lengths, initial=0)):
            if piece:
                value, position = piece
                if self.axis is None:  # From a flat index in the shard to one in the whole.
                    outer, within = position // (length * inner), position % (length * inner)
                    position = outer * (sum(lengths) * inner) + within + start * inner
                else:
                    position = position + start
                values.append(value)
                positions.append(position)
        stacked = np.stack(values)
        best = _SEARCHES[self.op](stacked, axis=0)
        is_best = (stacked == best) | (stacked != stacked)
        return np.min(np.where(is_best, np.stack(positions), np.iinfo(np.intp).max), axis=0)


def _variance(pieces: Pieces, counts: list[int]) -> Component:
    """The variance of the whole, from each shard's mean, sum of deviations and sum of squared deviations."""
    filled = [(*piece, count) for piece, count in zip(pieces, counts) if count] or [(*pieces[0], 0)]
    total, origin = sum(counts), filled[0][0]
    # Means are taken relative to one centre, where they are small and keep their precision.
    means = [(centre - origin) + residue / count for centre, residue, _, count in filled]
    mean = sum(each * shard[3] for each, shard in zip(means, filled)) / total
    spreads = (
        squares - np.abs(residue) ** 2 / count + count * np.abs(each - mean) ** 2
        for each, (_, residue, squares, count) in zip(means, filled)
    )
    return sum(spreads) / total
