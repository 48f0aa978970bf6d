"""Index expressions: each element of an array, defined by elements of other arrays. They hold no data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .affine import Affine, axis_map
from .caching import cached_property
from .layout import dense_strides, normalized
from .metadata import ArrayMeta
from .types import DType, Function, Shape, Strides

Work = frozenset[tuple["Mapped", tuple[Affine, ...]]]
"""The elementwise ops needed to compute one element, each with the affine maps through which it is read."""


@dataclass(frozen=True, eq=False)
class IndexExpression:
    shape: Shape
    dtype: DType

    @cached_property
    def work(self) -> Work:
        return frozenset()

    @cached_property
    def flat(self) -> "IndexExpression | None":
        """The expression raveled in C order, or `None` if its indices would no longer be affine."""
        return self if len(self.shape) == 1 else self._flatten((math.prod(self.shape),))

    def _flatten(self, shape: Shape) -> "IndexExpression | None":
        return replace(self, shape=shape)

    def _one_step(self, steps: Strides) -> int | None:
        """The single step that visits the same positions as the per-axis `steps` do in C order, or `None`."""
        step = next((step for step, length in zip(steps[::-1], self.shape[::-1]) if length > 1), 0)
        return step if normalized(self.shape, steps) == dense_strides(self.shape, step) else None


@dataclass(frozen=True, eq=False)
class Stored(IndexExpression):
    """A view of the array in a register."""

    register: int
    whole: ArrayMeta
    offset: int
    strides: Strides

    def _flatten(self, shape: Shape) -> IndexExpression | None:
        stride = self._one_step(self.strides)
        return None if stride is None else replace(self, shape=shape, strides=(stride,))


@dataclass(frozen=True, eq=False)
class Filled(IndexExpression):
    """An array whose every element is `value`."""

    value: np.generic


@dataclass(frozen=True, eq=False)
class Moved(IndexExpression):
    """`source`, read through an affine map of the indices."""

    source: IndexExpression
    affine: Affine

    @cached_property
    def work(self) -> Work:
        return frozenset([(mapped, (*moves, self.affine)) for mapped, moves in self.source.work])

    def _flatten(self, shape: Shape) -> IndexExpression | None:
        steps = tuple([(step,) for step in map(self._one_step, self.affine.steps) if step is not None])
        is_affine = len(steps) == len(self.source.shape)
        return replace(self, shape=shape, affine=self.affine._replace(steps=steps)) if is_affine else None


@dataclass(frozen=True, eq=False)
class Joined(IndexExpression):
    """`parts`, concatenated along `axis`."""

    axis: int
    parts: tuple[IndexExpression, ...]

    @cached_property
    def work(self) -> Work:
        return max([part.work for part in self.parts], key=len)

    def _flatten(self, shape: Shape) -> IndexExpression | None:
        parts = [part.flat for part in self.parts if part.flat]
        return joined(parts, 0) if self.axis == 0 and len(parts) == len(self.parts) else None


@dataclass(frozen=True, eq=False)
class Mapped(IndexExpression):
    """An elementwise op applied to `args`."""

    function: Function
    args: tuple[IndexExpression | int, ...]
    """Index expressions with the result's shape, and register numbers for scalars."""
    loop: tuple[DType, ...]
    """The dtype that NumPy casts each argument to, followed by the dtype that it computes."""

    @cached_property
    def work(self) -> Work:
        return frozenset([(self, ())]).union(*[arg.work for arg in self.args if isinstance(arg, IndexExpression)])

    def _flatten(self, shape: Shape) -> IndexExpression | None:
        args = [arg if isinstance(arg, int) else arg.flat for arg in self.args]
        found = tuple([arg for arg in args if arg is not None])
        return replace(self, shape=shape, args=found) if len(found) == len(args) else None


def arranged(source: IndexExpression, axes: Sequence[int], shape: Shape) -> IndexExpression:
    """`source` with its axes placed at positions `axes` of `shape`, and broadcast along the others."""
    if source.shape == shape and list(axes) == list(range(len(shape))):
        return source
    followed = [axis if length > 1 else None for axis, length in zip(axes, source.shape)]
    return Moved(shape, source.dtype, source, axis_map(followed, len(shape)))


def broadcast(source: IndexExpression, shape: Shape) -> IndexExpression:
    return arranged(source, range(len(shape) - len(source.shape), len(shape)), shape)


def folded(flat: IndexExpression, shape: Shape) -> IndexExpression:
    """``flat.reshape(shape)``."""
    return flat if len(shape) == 1 else Moved(shape, flat.dtype, flat, Affine((0,), (dense_strides(shape, 1),)))


def replaced(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def cut(source: IndexExpression, axis: int, start: int, length: int, step: int = 1) -> IndexExpression:
    """A slice of `length` entries along one axis. A `step` of 0 repeats one entry."""
    if (start, length, step) == (0, source.shape[axis], 1):
        return source
    origin, steps = axis_map(range(len(source.shape)), len(source.shape))
    steps = (*steps[:axis], replaced(origin, axis, step), *steps[axis + 1 :])
    affine = Affine(replaced(origin, axis, start), steps)
    return Moved(replaced(source.shape, axis, length), source.dtype, source, affine)


def joined(parts: Sequence[IndexExpression], axis: int) -> IndexExpression:
    """The concatenation along `axis` of expressions that have one dtype."""
    first, *rest = [part for part in parts if part.shape[axis]]
    shape = replaced(first.shape, axis, sum([part.shape[axis] for part in parts]))
    return Joined(shape, first.dtype, axis, (first, *rest)) if rest else first
