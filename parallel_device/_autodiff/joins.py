"""Derivatives of ``concatenate``, ``stack`` and the like. One call serves all parts, so the cost is linear."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._ir.types import Function
from .moves import rearrangement
from .shaping import Derivative, Place, Tensor, split_like


def _join(function: Function, axis_of: Callable[..., int | None]) -> Derivative:
    """The derivative of a join. ``axis_of(result_ndim, *args, **options)`` returns the axis that is joined along."""

    def derivative(at: Place, g: Tensor, y: Tensor, arrays: Any, *args: Any, **options: Any) -> Any:
        if isinstance(at, int) or not all(isinstance(array, Tensor) for array in arrays):
            return rearrangement(function)(at, g, y, arrays, *args, **options)
        return split_like(g, arrays, [axis_of(len(shape), *args, **options) for shape in g.shapes])

    return derivative


def _as_given(rank: int, axis: int | None = 0, *rest: object, **options: object) -> int | None:
    return None if axis is None else axis % rank


DERIVATIVES: dict[object, Derivative] = {
    np.concatenate: _join(np.concatenate, _as_given),
    np.stack: _join(np.stack, _as_given),
    np.vstack: _join(np.vstack, lambda rank, **options: 0),
    np.hstack: _join(np.hstack, lambda rank, **options: min(rank - 1, 1)),
    np.column_stack: _join(np.column_stack, lambda rank: 1),
    np.dstack: _join(np.dstack, lambda rank: 2),
    np.block: rearrangement(np.block),
}
