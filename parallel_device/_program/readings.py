"""Readings: what each element of an array is, in terms of elements of others. They hold no arrays."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .affine import Affine, picking
from .layout import dense_strides, normalized
from .spec import Form
from .types import DType, Function, Shape, Strides

Work = frozenset[tuple["Mapped", tuple[Affine, ...]]]
"""The maps that one element takes, each with the moves that lead to it."""


@dataclass(frozen=True, eq=False)
class Reading:
    shape: Shape
    dtype: DType

    @functools.cached_property
    def work(self) -> Work:
        return frozenset()

    @functools.cached_property
    def flat(self) -> "Reading | None":
        """Its elements in C order along one axis, if that is affine in the arrays that it reads."""
        return self if len(self.shape) == 1 else self._flattened((math.prod(self.shape),))

    def _flattened(self, shape: Shape) -> "Reading | None":
        return replace(self, shape=shape)

    def _one_step(self, steps: Strides) -> int | None:
        """The one step that visits the same places as a step for each axis."""
        step = next((step for step, length in zip(steps[::-1], self.shape[::-1]) if length > 1), 0)
        return step if normalized(self.shape, steps) == dense_strides(self.shape, step) else None


@dataclass(frozen=True, eq=False)
class Stored(Reading):
    """A view of the array in a register."""

    register: int
    whole: Form
    offset: int
    strides: Strides

    def _flattened(self, shape: Shape) -> Reading | None:
        stride = self._one_step(self.strides)
        return None if stride is None else replace(self, shape=shape, strides=(stride,))


@dataclass(frozen=True, eq=False)
class Filled(Reading):
    """Every element is the same."""

    value: np.generic


@dataclass(frozen=True, eq=False)
class Moved(Reading):
    source: Reading
    affine: Affine

    @functools.cached_property
    def work(self) -> Work:
        return frozenset([(mapped, (*moves, self.affine)) for mapped, moves in self.source.work])

    def _flattened(self, shape: Shape) -> Reading | None:
        steps = tuple([(step,) for step in map(self._one_step, self.affine.steps) if step is not None])
        is_affine = len(steps) == len(self.source.shape)
        return replace(self, shape=shape, affine=self.affine._replace(steps=steps)) if is_affine else None


@dataclass(frozen=True, eq=False)
class Joined(Reading):
    axis: int
    parts: tuple[Reading, ...]

    @functools.cached_property
    def work(self) -> Work:
        return max([part.work for part in self.parts], key=len)

    def _flattened(self, shape: Shape) -> Reading | None:
        parts = [part.flat for part in self.parts if part.flat]
        return joined(parts, 0) if self.axis == 0 and len(parts) == len(self.parts) else None


@dataclass(frozen=True, eq=False)
class Mapped(Reading):
    function: Function
    args: tuple[Reading | int, ...]
    """Readings of its own shape, and the registers of scalars."""
    loop: tuple[DType, ...]
    """The dtype that NumPy converts each argument to, then the one that it computes."""

    @functools.cached_property
    def work(self) -> Work:
        return frozenset([(self, ())]).union(*[arg.work for arg in self.args if isinstance(arg, Reading)])

    def _flattened(self, shape: Shape) -> Reading | None:
        args = [arg if isinstance(arg, int) else arg.flat for arg in self.args]
        found = tuple([arg for arg in args if arg is not None])
        return replace(self, shape=shape, args=found) if len(found) == len(args) else None


def arranged(source: Reading, axes: Sequence[int], shape: Shape) -> Reading:
    """`source` with its axes at some positions of `shape`, and repeated along the others."""
    if source.shape == shape and list(axes) == list(range(len(shape))):
        return source
    followed = [axis if length > 1 else None for axis, length in zip(axes, source.shape)]
    return Moved(shape, source.dtype, source, picking(followed, len(shape)))


def broadcast(source: Reading, shape: Shape) -> Reading:
    return arranged(source, range(len(shape) - len(source.shape), len(shape)), shape)


def folded(flat: Reading, shape: Shape) -> Reading:
    """``flat.reshape(shape)``."""
    return flat if len(shape) == 1 else Moved(shape, flat.dtype, flat, Affine((0,), (dense_strides(shape, 1),)))


def replaced(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def cut(source: Reading, axis: int, start: int, length: int, step: int = 1) -> Reading:
    """Some entries along one axis. With a `step` of 0, one entry again and again."""
    if (start, length, step) == (0, source.shape[axis], 1):
        return source
    origin, steps = picking(range(len(source.shape)), len(source.shape))
    steps = (*steps[:axis], replaced(origin, axis, step), *steps[axis + 1 :])
    affine = Affine(replaced(origin, axis, start), steps)
    return Moved(replaced(source.shape, axis, length), source.dtype, source, affine)


def joined(parts: Sequence[Reading], axis: int) -> Reading:
    """Readings of one dtype, end to end."""
    first, *rest = [part for part in parts if part.shape[axis]]
    shape = replaced(first.shape, axis, sum([part.shape[axis] for part in parts]))
    return Joined(shape, first.dtype, axis, (first, *rest)) if rest else first
