"""Laying arrays out as NumPy would, where CuPy chooses C order. The layout decides whether ``ravel`` is a view."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from ..._ops.inference import call_on
from ..._ops.record import op_of
from ..._program.layout import dense_strides, is_row_major, miniature, normalized, order_of
from ..._program.program import Instruction
from ..._program.spec import Form, form_of
from ..._program.template import fill, leaves_of
from ..._program.types import Args, Array, Component, Function, Kwargs

_TRIAL_LENGTH = 8
"""No axis of a stand-in is longer."""


def empty_in(cupy: Any, form: Form) -> Component:
    """Uninitialised memory with the axes in the order that they have in `form`."""
    order = order_of(form.strides or ())
    return cupy.empty(tuple([form.shape[axis] for axis in order]), form.dtype).transpose(np.argsort(order).tolist())


def moved(array: Component, move: Callable[[Component], Component]) -> Component:
    """``move(array)``, a copy to or from the host, with the axes in the same order in memory."""
    if is_row_major(strides := normalized(array.shape, array.strides)):
        return move(array)
    order = order_of(strides)
    return move(array.transpose(order)).transpose(np.argsort(order).tolist())


def _tried(function: Function, args: Args, kwargs: Kwargs) -> list[Form]:
    """The forms that NumPy gives for small stand-ins."""
    if any(callable(leaf) and not isinstance(leaf, type) for leaf in leaves_of((args, kwargs))):
        raise ValueError("A user's function must not be called on stand-ins.")
    sample = op_of(function).sample
    if function is operator.getitem:  # The real indices may lie outside a stand-in.
        key = args[1] if type(args[1]) is tuple else args[1:]
        args = args[0], tuple([{int: 0, slice: slice(None)}.get(type(entry), entry) for entry in key])

    def stand_in(form: Form) -> Array:
        shape, strides = tuple([min(length, _TRIAL_LENGTH) for length in form.shape]), form.strides or ()
        is_index = function is operator.getitem and form.dtype.kind in "iu"
        return miniature(shape, form.dtype, strides, np.zeros) if is_index else sample(shape, form.dtype, strides)

    return [form_of(np.asarray(each)) for each in optree.tree_leaves(call_on(stand_in, function, args, kwargs))]


@functools.lru_cache(maxsize=4096)
def _numpys_forms(instruction: Instruction, index: int, has_order: bool, *operands: Form | type) -> list[Form]:
    """By the op's shape rule, or by a trial if that cannot tell the layout of a result that `has_order`."""
    function, rule = instruction.function, op_of(instruction.function).infer
    given = [each(1) if isinstance(each, type) else each for each in operands]
    args, kwargs = fill((instruction.args, instruction.kwargs), given, index)
    forms = rule(function, args, kwargs) if rule else None
    if has_order and (forms is None or any(form.strides is None for form in forms)):
        return _tried(function, args, kwargs)
    return forms or []


def _has_order(array: Component) -> bool:
    return bool(array.size) and sum(length > 1 for length in array.shape) > 1


def _conformed(cupy: Any, array: Component, form: Form) -> Component:
    if array.dtype != form.dtype and form.shape == array.shape:
        raise TypeError(f"CuPy gave {array.dtype} where NumPy gives {form.dtype}.")
    if not _has_order(array):
        return array
    if any(length > 1 and not stride for length, stride in zip(array.shape, form.strides or (), strict=True)):
        raise ValueError("The trial did not show the order of every axis.")
    strides = dense_strides(array.shape, array.itemsize, order_of(form.strides or ()))
    if strides == normalized(array.shape, array.strides):
        return array
    copy = empty_in(cupy, Form(array.shape, array.dtype, strides))
    copy[...] = array
    return copy


def as_numpy_gives(
    cupy: Any, instruction: Instruction, index: int, operands: list[Component], results: Sequence[Component]
) -> Sequence[Component]:
    """CuPy's results in NumPy's layouts. Raises if those cannot be told, or if NumPy's dtypes are others."""
    arrays = [each for each in operands if isinstance(each, cupy.ndarray)]
    if not (arrays and results) or all(any(each.data.mem is a.data.mem for a in arrays) for each in results):
        return results
    find = _numpys_forms if instruction.is_data else _numpys_forms.__wrapped__
    given: list[Any] = [form_of(each) if hasattr(each, "dtype") else type(each) for each in operands]
    forms = find(instruction, index, any(map(_has_order, results)), *given)
    return [_conformed(cupy, *pair) for pair in zip(results, forms, strict=True)] if forms else results
