"""Records of reductions, scans and sorts, and the order of NumPy's pairwise summation."""

import functools
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ir.metadata import ArrayMeta
from .._ir.program import Instruction
from .._ir.types import Args, Array, Component, Function, Kwargs, Shape
from .abstract_eval import infer_on_dummies
from .record import Kind, Op, define, functions_of, op_of

_SEARCHES: dict[Function, np.ufunc] = {np.argmin: np.minimum, np.argmax: np.maximum}
PAIRWISE_LEAF = 128
"""NumPy's pairwise sum never halves a run as short as this."""


class Reduction(NamedTuple):
    """A call that reduces one array along some axes. Every back end's kernels are planned from this."""

    function: Function
    kwargs: Kwargs
    """At most ``axis`` and ``keepdims``."""
    shape: Shape
    """The shape of the operand."""
    axes: Shape
    """The reduced axes, in ascending order."""

    @property
    def is_search(self) -> bool:
        """Whether the reduction is ``argmin`` or ``argmax``."""
        return self.function in _SEARCHES

    @property
    def ufunc(self) -> np.ufunc | None:
        """The ufunc that combines two elements, if there is one. A mean is a sum, which is divided afterwards."""
        return np.add if self.function is np.mean else op_of(self.function).reducer or _SEARCHES.get(self.function)

    @property
    def loops(self) -> list[tuple[bool, int]]:
        """``(is_reduced, length)`` for each loop in C order. Adjacent axes that are both reduced or both kept merge."""
        long_axes = [axis for axis, length in enumerate(self.shape) if length != 1]
        runs = itertools.groupby(long_axes, self.axes.__contains__)
        return [(is_reduced, math.prod([self.shape[axis] for axis in run])) for is_reduced, run in runs]


def reduced_axes(axis: int | Shape | None, shape: Shape) -> Shape:
    return tuple(range(len(shape)) if axis is None else sorted(normalize_axis_tuple(axis, len(shape))))


def reduction_of(instruction: Instruction, shape: Shape) -> Reduction | None:
    """The `Reduction` for a call on an array of `shape`. `None` if it is no reduction, or has other options."""
    function, kwargs = instruction.function, instruction.kwargs
    if op_of(function).kind is not Kind.REDUCTION or len(instruction.args) > 1 or kwargs.keys() - {"axis", "keepdims"}:
        return None
    return Reduction(function, kwargs, shape, reduced_axes(kwargs.get("axis"), shape))


def pairwise_spans(length: int, size: int) -> list[tuple[int, int]]:
    """``(start, stop)`` of each subtree of NumPy's pairwise sum, at the first depth with about `size` elements each."""
    cuts = [0, length]
    while length > max(size, 2 * PAIRWISE_LEAF) * (len(cuts) - 1):
        cuts = sorted(cuts + [start + (stop - start) // 16 * 8 for start, stop in itertools.pairwise(cuts)])
    return list(itertools.pairwise(cuts))


def add_pairwise(sums: Array) -> Component:
    """The total of the partial sums over `pairwise_spans`, added in NumPy's order."""
    while len(sums) > 1:
        sums = sums[::2] + sums[1::2]
    return sums[0] + 0  # NumPy's sum starts from a positive zero.


def _infer_statistic(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    """The shape rule for statistics. It avoids ``ddof`` and empty axes, for which a dummy array would warn."""
    options = {name: value for name, value in kwargs.items() if name not in ("ddof", "correction")}
    return infer_on_dummies(function, args, options, kept=(1,))


_REDUCTION = Op(Kind.REDUCTION, infer_on_dummies, arrays=1)

define(replace(_REDUCTION, reducer=np.add), np.sum)
define(replace(_REDUCTION, reducer=np.multiply), np.prod)
define(replace(_REDUCTION, reducer=np.minimum), np.min, np.amin)
define(replace(_REDUCTION, reducer=np.maximum), np.max, np.amax)
define(replace(_REDUCTION, reducer=np.logical_or), np.any)
define(replace(_REDUCTION, reducer=np.logical_and), np.all)
define(_REDUCTION, *functions_of("argmin argmax ptp count_nonzero nansum nanprod nanmin nanmax"))
define(replace(_REDUCTION, can_fail=True), np.nanargmin, np.nanargmax)
define(
    replace(_REDUCTION, infer=_infer_statistic), *functions_of("mean var std median nanmean nanvar nanstd nanmedian")
)

_SCAN = Op(infer=functools.partial(infer_on_dummies, flattens=True), arrays=1)
define(_SCAN, np.cumsum, np.cumprod, np.nancumsum, np.nancumprod, np.sort, np.argsort)
