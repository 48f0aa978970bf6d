"""The cost of a call on NumPy arrays, in elements of an elementwise op. A wrong guess costs only time."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._ir.template import leaves_of
from ..._ir.types import Args, Array, Component, Function, Kwargs, Shape
from ..._ops.callables import Method
from ..._ops.indexing import axes_taken
from ..._ops.record import Kind, functions_of, op_of
from ..._thresholds import thresholds

SLOW_UFUNCS = functions_of(
    """sin cos tan arcsin arccos arctan arctan2 hypot sinh cosh tanh arcsinh arccosh arctanh exp exp2 expm1
    log log2 log10 log1p logaddexp logaddexp2 power float_power cbrt gcd lcm"""
)
SLOW_UNITS = 4
"""The cost of one element of a ufunc in `SLOW_UFUNCS`."""

_MOVES_PER_UNIT = 2
"""A copy fuses with nothing, and is over before workers could start on it."""
_MULTIPLIES_PER_UNIT = 64
_UNITS_PER_VISIT = 2
"""For a function of which nothing more is known."""

Cost = Callable[[Sequence[Array], Args, Kwargs], int]
"""From a call's arrays, and all its arguments, to its work."""


def broadcast_size(operands: Sequence[Component]) -> int:
    shape, size = (), 1
    for each in operands:
        if type(each) is np.ndarray and each.shape != shape:
            if shape:
                return np.broadcast(*operands).size
            shape, size = each.shape, each.size
    return size


def moving(count: int) -> int:
    """The work of copying some elements."""
    return count // _MOVES_PER_UNIT


def selection_size(shape: Shape, entries: Args) -> int:
    """The most elements that an index with arrays in it can select."""
    lengths, indices = list(shape), []
    for entry, axes in zip(entries, axes_taken(entries, len(shape))):
        if type(entry) is slice:
            lengths[axes.start] = len(range(*entry.indices(shape[axes.start])))
        elif entry is not Ellipsis:
            lengths[axes.start : axes.stop] = [1] * len(axes)
            indices += [entry] * (type(entry) is np.ndarray)
    if any(each.dtype.kind == "b" for each in indices):
        return math.prod(lengths) * math.prod(each.size for each in indices)
    return math.prod(lengths) * broadcast_size(indices)


def _one_pass(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    size = 0
    for array in arrays:
        # Reducing an empty array along its empty axis gives as many results as the other axes hold.
        size += array.size or math.prod(filter(None, array.shape))
    return size


def _several_passes(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    return _one_pass(arrays, args, kwargs) * _UNITS_PER_VISIT


def _map(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    return broadcast_size(arrays)


def _copy(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    return _any(arrays, args, kwargs) if "shape" in kwargs else moving(_one_pass(arrays, args, kwargs))


def product_work(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    first, second = map(np.asarray, args)
    shared = (first.shape[-1] if first.ndim and second.ndim else 1) or 1
    multiplies = (first.size or math.prod(filter(None, first.shape))) * (second.size or 1) // shared
    return max(multiplies // _MULTIPLIES_PER_UNIT, moving(first.size + second.size + multiplies // shared) // 2)


def _counts(args: Args, kwargs: Kwargs) -> list[int]:
    return [abs(int(leaf)) for leaf in leaves_of((args, kwargs)) if isinstance(leaf, int | np.integer)]


def _any(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    """As if every element met every other, and each integer were a number of repeats."""
    sizes = [length for array in arrays for length in array.shape] + _counts(args, kwargs)
    return math.prod(filter(None, sizes)) * _UNITS_PER_VISIT


def _filled(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    return moving(math.prod(args[0]))


def _square(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    return (_one_pass(arrays, args, kwargs) + sum(_counts(args, kwargs))) ** 2


def _sized_by_values(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    if (work := _any(arrays, args, kwargs)) > thresholds.eager:
        return work
    return work + sum(int(array.max(initial=0)) for array in arrays if array.dtype.kind in "iu") * len(arrays) ** 2


def _padded(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    width = max(_counts(args, kwargs), default=thresholds.eager)
    return math.prod(length + 2 * width for length in arrays[0].shape) * _UNITS_PER_VISIT


def _taken(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    axis = args[2] if len(args) > 2 else kwargs.get("axis")
    return moving(np.size(args[1]) * (1 if axis is None else args[0].size // args[0].shape[axis]))


_BY_KIND: dict[Kind, Cost] = {
    Kind.ELEMENTWISE: _map,
    Kind.REDUCTION: _one_pass,
    Kind.PRODUCT: product_work,
    Kind.JOIN: _copy,
    Kind.OTHER: _any,
}
_BY_FUNCTION: dict[Any, Cost] = {
    **dict.fromkeys(functions_of("copy zeros_like ones_like full_like roll append"), _copy),
    **dict.fromkeys([Method("copy"), Method("flatten"), Method("astype")], _copy),
    **dict.fromkeys(functions_of("zeros ones full"), _filled),
    **dict.fromkeys(functions_of("isclose allclose"), _map),
    **dict.fromkeys([operator.pow, operator.eq, operator.ne], _map),
    **dict.fromkeys(functions_of("array_equal searchsorted interp isin digitize average diff"), _several_passes),
    **dict.fromkeys(functions_of("percentile quantile partition argpartition take_along_axis"), _several_passes),
    **dict.fromkeys(functions_of("cross compress delete trapezoid gradient lexsort"), _several_passes),
    **dict.fromkeys(functions_of("round around tril triu"), _several_passes),
    **dict.fromkeys(functions_of("solve lstsq norm", np.linalg), _several_passes),
    **dict.fromkeys(functions_of("diag diagflat vander cov corrcoef"), _square),
    **dict.fromkeys(functions_of("bincount repeat"), _sized_by_values),
    **dict.fromkeys([np.outer, np.linalg.outer], _any),
    np.pad: _padded,
    np.take: _taken,
}  # fmt: skip


def cost_of(function: Function) -> Cost | None:
    """The rule for a function that only gives new arrays. `None` for any other."""
    return _BY_FUNCTION.get(function) or _BY_KIND.get(op_of(function).kind)


def makes_arrays(cost: Cost) -> bool:
    """Whether a rule holds for a call with no array among its arguments."""
    return cost is _filled
