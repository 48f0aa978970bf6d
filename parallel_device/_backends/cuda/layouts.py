"""Laying arrays out as NumPy would, where CuPy chooses C order. The layout decides whether ``ravel`` is a view."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from ..._ir.layout import dense_strides, is_row_major, normalized, order_of
from ..._ir.metadata import ArrayMeta, meta_of
from ..._ir.program import Instruction
from ..._ir.template import fill, leaves_of
from ..._ir.types import Args, Array, Component, Function, Kwargs
from ..._ops.abstract_eval import call_on
from ..._ops.dummy_arrays import small_dummy
from ..._ops.record import op_of

_DUMMY_LENGTH = 8
"""The longest axis of a dummy array."""


def empty_in(cupy: Any, meta: ArrayMeta) -> Component:
    """Uninitialised memory with the axes in the order that they have in `meta`."""
    order = order_of(meta.strides or ())
    return cupy.empty(tuple([meta.shape[axis] for axis in order]), meta.dtype).transpose(np.argsort(order).tolist())


def transfer(array: Component, move: Callable[[Component], Component]) -> Component:
    """``move(array)``, a copy to or from the host, with the axes in the same order in memory."""
    if is_row_major(strides := normalized(array.shape, array.strides)):
        return move(array)
    order = order_of(strides)
    return move(array.transpose(order)).transpose(np.argsort(order).tolist())


def _abstract_eval(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta]:
    """The metadata of the results that NumPy gives for a call on small dummy arrays."""
    if any(callable(leaf) and not isinstance(leaf, type) for leaf in leaves_of((args, kwargs))):
        raise ValueError("A user's function must not be called on dummy arrays.")
    sample = op_of(function).sample
    if function is operator.getitem:  # The real indices may lie outside a dummy array.
        key = args[1] if type(args[1]) is tuple else args[1:]
        args = args[0], tuple([{int: 0, slice: slice(None)}.get(type(entry), entry) for entry in key])

    def dummy(meta: ArrayMeta) -> Array:
        shape, strides = tuple([min(length, _DUMMY_LENGTH) for length in meta.shape]), meta.strides or ()
        is_index = function is operator.getitem and meta.dtype.kind in "iu"
        return small_dummy(shape, meta.dtype, strides, np.zeros) if is_index else sample(shape, meta.dtype, strides)

    return [meta_of(np.asarray(each)) for each in optree.tree_leaves(call_on(dummy, function, args, kwargs))]


@functools.lru_cache(maxsize=4096)
def _numpy_metas(instruction: Instruction, index: int, has_order: bool, *operands: ArrayMeta | type) -> list[ArrayMeta]:
    """The metadata of NumPy's results: from the op's shape rule, or from dummy arrays if a needed layout is unknown."""
    function, rule = instruction.function, op_of(instruction.function).infer
    given = [each(1) if isinstance(each, type) else each for each in operands]
    args, kwargs = fill((instruction.args, instruction.kwargs), given, index)
    metas = rule(function, args, kwargs) if rule else None
    if has_order and (metas is None or any(meta.strides is None for meta in metas)):
        return _abstract_eval(function, args, kwargs)
    return metas or []


def _has_order(array: Component) -> bool:
    """Whether an array has more than one possible order of axes in memory."""
    return bool(array.size) and sum(length > 1 for length in array.shape) > 1


def _conform(cupy: Any, array: Component, meta: ArrayMeta) -> Component:
    """`array`, or a copy of it, with the axis order of `meta`. Raises if that is unknown, or the dtypes differ."""
    if array.dtype != meta.dtype and meta.shape == array.shape:
        raise TypeError(f"CuPy gave {array.dtype} where NumPy gives {meta.dtype}.")
    if not _has_order(array):
        return array
    if any(length > 1 and not stride for length, stride in zip(array.shape, meta.strides or (), strict=True)):
        raise ValueError("Abstract evaluation did not show the order of every axis.")
    strides = dense_strides(array.shape, array.itemsize, order_of(meta.strides or ()))
    if strides == normalized(array.shape, array.strides):
        return array
    copy = empty_in(cupy, ArrayMeta(array.shape, array.dtype, strides))
    copy[...] = array
    return copy


def match_numpy_layouts(
    cupy: Any, instruction: Instruction, index: int, operands: list[Component], results: Sequence[Component]
) -> Sequence[Component]:
    """CuPy's results in NumPy's layouts. Raises if those are unknown, or if NumPy gives other dtypes."""
    arrays = [each for each in operands if isinstance(each, cupy.ndarray)]
    if not (arrays and results) or all(any(each.data.mem is a.data.mem for a in arrays) for each in results):
        return results
    find = _numpy_metas if instruction.is_data else _numpy_metas.__wrapped__
    given: list[Any] = [meta_of(each) if hasattr(each, "dtype") else type(each) for each in operands]
    metas = find(instruction, index, any(map(_has_order, results)), *given)
    return [_conform(cupy, *pair) for pair in zip(results, metas, strict=True)] if metas else results
