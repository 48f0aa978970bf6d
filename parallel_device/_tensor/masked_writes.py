"""Masked writes of large tensors as ``x[...] = np.where(mask, value, x)``, which fuses with the ops around it.

Each function returns whether it wrote. It declines arguments that could raise or warn, leaving them to NumPy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._compiler.kernel import is_primitive
from .._dispatch.synchronous_errors import is_strict
from .._dispatch.tape_hook import open_recorders
from .._ir.metadata import TensorSpec
from .._ir.types import Args, DType, Function, Kwargs
from .._native.core import try_select, try_unwrap
from .._ops.elementwise import overlay
from .._ops.record import op_of
from .._thresholds import thresholds
from .apply import elementwise
from .eager import NUMBERS
from .handle import Handle
from .operands import target
from .writes import write

_SAMPLE = 256
_EXACT_INTEGERS = 2**53


def _spec_of(thing: object, beside: Handle) -> TensorSpec | None:
    return thing._known_spec() if isinstance(thing, Handle) and thing._device is beside._device else None


def _has_long_runs(mask: Handle) -> bool:
    """Whether a finished mask has runs so long that visiting only the selected elements beats a full pass."""
    if mask._ref.top().lazy_meta is not None or (found := try_unwrap(mask)) is None:
        return False
    array = found[0] if type(found) is list else found
    sample = array.flat[:: array.size // _SAMPLE | 1]
    return bool(16 * np.count_nonzero(sample[1:] != sample[:-1]) <= len(sample))


def _target(tensor: Handle, mask: object) -> TensorSpec | None:
    """The spec of `tensor` if a fused write through `mask` would pay, or else `None`."""
    dispatcher = tensor._device._dispatcher
    if open_recorders or not (dispatcher.allows_eager and dispatcher.can_be_lazy and isinstance(mask, Handle)):
        return None
    spec, selection = tensor._known_spec(), _spec_of(mask, tensor)
    if spec is None or selection is None or selection.shapes != spec.shapes or selection.dtype.kind != "b":
        return None
    # A target of booleans could be its own mask, which NumPy reads as it writes.
    if spec.scalar or spec.size <= thresholds.lazy or not is_primitive(spec.dtype) or spec.dtype.kind == "b":
        return None
    return spec if tensor._ref.writable and not _has_long_runs(mask) else None


def _number(value: Any, dtype: DType) -> Any:
    """A number as a scalar of `dtype`, or `None` unless every way of converting it is silent and gives the same."""
    if np.result_type(dtype, value) != dtype or (type(value) is int and abs(value) > _EXACT_INTEGERS):
        return None
    try:
        with np.errstate(all="raise"):
            return dtype.type(value)
    except ArithmeticError:
        return None


def _fits(spec: TensorSpec | None, whole: TensorSpec) -> bool:
    return spec is not None and (spec.shapes == whole.shapes or not any(spec.shapes))


def _select(tensor: Handle, mask: object, value: object) -> None:
    if not try_select(tensor, mask, value):
        write(tensor._device, overlay, (mask, value, tensor), {"out": target(tensor)}, name="setitem")


def try_assign(tensor: Handle, mask: object, value: object, takes_arrays: bool) -> bool:
    """Write a scalar where a mask is true, or with `takes_arrays` the same elements of another tensor."""
    if (spec := _target(tensor, mask)) is None:
        return False
    if type(value) in NUMBERS:
        is_apt = (value := _number(value, spec.dtype)) is not None
    elif (source := _spec_of(value, tensor)) is None or source.dtype != spec.dtype:
        return False
    else:
        is_apt = _fits(source, spec) if takes_arrays else not any(source.shapes)
    if is_apt:
        _select(tensor, mask, value)
    return is_apt


def try_copy(function: Function, tensor: Handle, args: Args, kwargs: Kwargs) -> bool:
    """Run ``function(tensor, *args, **kwargs)`` if it is ``np.putmask``, or ``np.copyto`` with a mask."""
    if function is np.putmask and len(args) == 2 and not kwargs:
        return try_assign(tensor, args[0], args[1], takes_arrays=True)
    is_masked_copy = function is np.copyto and len(args) == 1 and kwargs.keys() == {"where"}
    return is_masked_copy and try_assign(tensor, kwargs["where"], args[0], takes_arrays=True)


def try_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], tensor: Handle, mask: object) -> bool:
    """Run ``ufunc(*inputs, out=tensor, where=mask)``.

    Where the mask is false the ufunc is given ones, so that only the selected elements can raise a flag.
    """
    if not op_of(ufunc).formula or (spec := _target(tensor, mask)) is None or is_strict():
        return False
    specs = [_spec_of(each, tensor) for each in inputs]
    if not any(specs) or not all([type(each) in NUMBERS or _fits(found, spec) for each, found in zip(inputs, specs)]):
        return False
    ones = [each if found is None else np.ones(1, found.dtype) for each, found in zip(inputs, specs)]
    try:
        with np.errstate(all="raise"):
            if any([np.result_type(each).kind not in "biuf" for each in ones]) or ufunc(*ones).dtype != spec.dtype:
                return False
    except (ArithmeticError, TypeError):
        return False
    device = tensor._device
    operands = [
        each if found is None else elementwise(device, np.where, (mask, each, one[0]))
        for each, found, one in zip(inputs, specs, ones)
    ]
    result = elementwise(device, ufunc, operands)
    del operands  # An intermediate that is still referenced would be stored instead of fused away.
    _select(tensor, mask, result)
    return True
