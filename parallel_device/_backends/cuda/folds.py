"""Reductions on a GPU. Each thread folds some elements into a partial result, and CuPy reduces those.

Threads never talk to each other, so the order is fixed, and a result is the same on every run.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..._compiler.kernel import Kernel, Node
from ..._ops.record import op_of
from ..._program.types import Component, Function, Shape

_METHODS: dict[Function | None, str] = {
    **{np.add: "sum", np.multiply: "prod", np.minimum: "min", np.maximum: "max"},
    **{np.logical_or: "any", np.logical_and: "all"},
}
_ENOUGH_THREADS = 2**18
"""About as many as a large GPU runs at once."""
_SHORTEST_RUN, _LONGEST_RUN = 8, 256
"""The elements that one thread folds. With fewer, the partial results are too many. With more, rounding errors grow."""
_NEIGHBOURS = 8
"""This many threads side by side read a whole sector of memory."""


class Fold(NamedTuple):
    """The reduction of the middle axis of a C-ordered array, seen as `outer` by `width` by `inner`."""

    node: Node
    """Joins two partial results."""
    outer: int
    width: int
    inner: int
    lanes: int
    """The threads that share one result."""
    is_mean: bool
    shape: Shape
    """Of the result."""

    @property
    def threads(self) -> int:
        return self.outer * self.lanes * self.inner

    def finish(self, partials: Component) -> Component:
        """The result, from a flat array with a value for each thread."""
        method = _METHODS[self.node.function]
        if self.lanes == self.threads:
            partials = getattr(partials, method)()
        elif self.lanes > 1:
            partials = getattr(partials.reshape(self.outer, self.lanes, self.inner), method)(axis=1)
        return (partials / self.node.dtype.type(self.width) if self.is_mean else partials).reshape(self.shape)


def fold_of(kernel: Kernel) -> Fold | None:
    """How a kernel reduces, if its threads can do that."""
    if kernel.reduction is None:
        return None
    function, options, shape = kernel.reduction.instruction.function, kernel.reduction.instruction.kwargs, kernel.shape
    ufunc, axis = np.add if function is np.mean else op_of(function).fold, options.get("axis")
    axes = sorted(range(len(shape)) if axis is None else normalize_axis_tuple(axis, len(shape)))
    if ufunc is None or ufunc not in _METHODS or not axes or axes[-1] - axes[0] >= len(axes):
        return None
    dtype = function(np.ones(1, kernel.nodes[kernel.reduction.node].dtype)).dtype
    if (node := Node(ufunc, (0, 1), (dtype,) * 3, dtype)).term is None:
        return None
    before, reduced, after = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
    outer, width, inner = map(math.prod, (before, reduced, after))
    wanted = max(_ENOUGH_THREADS // (outer * inner), _NEIGHBOURS // inner, width // _LONGEST_RUN)
    lanes = max(min(wanted, width // _SHORTEST_RUN), 1)
    kept = (1,) * len(axes) if options.get("keepdims") else ()
    return Fold(node, outer, width, inner, lanes, function is np.mean, (*before, *kept, *after))
