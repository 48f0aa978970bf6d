"""Reductions on a GPU. Each thread reduces some elements into a partial result, and CuPy reduces those.

Threads never talk to each other, so the order is fixed, and a result is the same on every run.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._compiler.kernel import Expr, Kernel
from ..._ir.types import Component, Function, Shape

_METHODS: dict[Function | None, str] = {
    **{np.add: "sum", np.multiply: "prod", np.minimum: "min", np.maximum: "max"},
    **{np.logical_or: "any", np.logical_and: "all"},
}
_ENOUGH_THREADS = 2**18
"""About as many as a large GPU runs at once."""
_SHORTEST_RUN, _LONGEST_RUN = 8, 256
"""The elements that one thread reduces. Fewer make too many partial results, and more let rounding errors grow."""
_NEIGHBOURS = 8
"""This many threads side by side read a whole sector of memory."""


class ThreadReduction(NamedTuple):
    """The reduction of the middle axis of a C-ordered array, seen as `outer` by `width` by `inner`."""

    expr: Expr
    """The op that combines two partial results."""
    outer: int
    width: int
    inner: int
    lanes: int
    """The threads that share one result."""
    is_mean: bool
    shape: Shape
    """The shape of the result."""

    @property
    def threads(self) -> int:
        return self.outer * self.lanes * self.inner

    def finish(self, partials: Component) -> Component:
        """The result, from a flat array with a value for each thread."""
        method = _METHODS[self.expr.function]
        if self.lanes == self.threads:
            partials = getattr(partials, method)()
        elif self.lanes > 1:
            partials = getattr(partials.reshape(self.outer, self.lanes, self.inner), method)(axis=1)
        return (partials / self.expr.dtype.type(self.width) if self.is_mean else partials).reshape(self.shape)


def thread_reduction_of(kernel: Kernel) -> ThreadReduction | None:
    """How a kernel's threads divide its reduction. `None` if it has none, or they cannot compute it."""
    if kernel.reduction is None:
        return None
    function, options, shape, axes = call = kernel.reduction.call
    if (ufunc := call.ufunc) is None or call.is_search or not axes or axes[-1] - axes[0] >= len(axes):
        return None
    dtype = function(np.ones(1, kernel.exprs[kernel.reduction.expr].dtype)).dtype
    if (expr := Expr(ufunc, (0, 1), (dtype,) * 3, dtype)).formula is None:
        return None
    before, reduced, after = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
    outer, width, inner = map(math.prod, (before, reduced, after))
    wanted = max(_ENOUGH_THREADS // (outer * inner), _NEIGHBOURS // inner, width // _LONGEST_RUN)
    lanes = max(min(wanted, width // _SHORTEST_RUN), 1)
    kept = (1,) * len(axes) if options.get("keepdims") else ()
    return ThreadReduction(expr, outer, width, inner, lanes, function is np.mean, (*before, *kept, *after))
