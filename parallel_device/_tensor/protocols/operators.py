"""The operators of a tensor."""

import opcode
import operator
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._ir.types import Function
from ..._native.core import try_elementwise, try_update
from ..._ops.quantities import comes_from
from ..._runtime.call_sites import PACKAGE
from ..._runtime.imports import import_on_use
from ..eager import catch_up
from ..handle import Handle
from .deferral import UFUNC, is_ordinary, opts_out, outranks, overrides, with_values

if TYPE_CHECKING:
    from ..apply import apply, dispatch_elementwise
    from .ufuncs import call_ufunc, power
else:
    import_on_use(globals(), "..apply", "apply dispatch_elementwise")
    import_on_use(globals(), ".ufuncs", "call_ufunc power")

_REPEATABLE = frozenset({list, tuple, str, bytes})


ELEMENTWISE: dict[Function, Function] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.absolute: operator.abs,
    np.invert: operator.invert,
}
"""On scalars, operators differ from their ufuncs: integers report an overflow, and complex numbers round otherwise."""
_OPERATORS: dict[Function, Function] = ELEMENTWISE | {
    np.matmul: operator.matmul,
    np.divmod: divmod,
    np.power: operator.pow,
}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def _is_in_operator(ufunc: np.ufunc) -> bool:
    """Whether the user's code is running the operator of `ufunc`. NumPy's scalars pass theirs on as ufunc calls."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_back is not None:
        frame = frame.f_back
    return ufunc in ELEMENTWISE and frame.f_code.co_code[frame.f_lasti] == opcode.opmap["BINARY_OP"]


def _is_claimed(other: object) -> bool:
    """Whether `ndarray` would leave an operator to this operand."""
    return not is_ordinary(other) and (overrides(other, UFUNC) or outranks(other) or isinstance(other, np.matrix))


def _defer_operator(tensor: Handle, ufunc: np.ufunc, first: object, second: object) -> Any:
    """The result of an operator between a tensor and an operand that `ndarray` would defer to."""
    other = second if first is tensor else first
    if opts_out(other):
        return NotImplemented
    name = (function := _OPERATORS[ufunc]).__name__.rstrip("_")
    reflected = f"__{_MIRRORED.get(name, 'r' + name)}__"
    if isinstance(other, np.ndarray):  # Python would ask a subclass first, and its operator may differ from the ufunc.
        return with_values(function, (first, second), {}, other)
    # pint's ufuncs take the length of a tensor, and look at each of its rows. Its own operators do neither.
    is_scaling = other is second and ufunc in (np.multiply, np.divide) and comes_from(other, "pint")
    if not outranks(other) and not is_scaling:
        return call_ufunc(tensor._device, ufunc, "__call__", (first, second), {})
    # A sparse matrix would take a tensor for a scalar, or for an array of objects.
    if other is second and hasattr(other, reflected) and not comes_from(other, "scipy"):
        if (result := getattr(other, reflected)(tensor)) is not NotImplemented:
            return result
    return with_values(function, (first, second), {}, other)


def _dispatch_binary(tensor: Handle, ufunc: np.ufunc, first: object, second: object) -> Any:
    """The result of a binary operator that the eager path declined."""
    other = second if first is tensor else first
    if _is_claimed(other):
        return _defer_operator(tensor, ufunc, first, second)
    if ufunc is np.multiply and type(other) in _REPEATABLE and tensor._spec().scalar:
        return NotImplemented  # Python then repeats the sequence, as it does for one of NumPy's scalars.
    if ufunc is np.power:
        return power(tensor, first, second)
    if ufunc not in ELEMENTWISE:
        return call_ufunc(tensor._device, ufunc, "__call__", (first, second), {})
    try:
        return dispatch_elementwise(tensor._device, ufunc, (first, second), ELEMENTWISE[ufunc])
    except TypeError:
        if ufunc not in (np.equal, np.not_equal):
            raise
    return apply(
        tensor._device, ELEMENTWISE[ufunc], (first, second)
    )  # These two also compare records, and unlike kinds.


class Operators(Handle):
    """The full path of operators and ufuncs. The core calls these methods if the eager path declines."""

    __slots__ = ()

    def _operate(self, ufunc: np.ufunc, *operands: object) -> Any:
        if len(operands) == 2:
            return _dispatch_binary(self, ufunc, *operands)
        return dispatch_elementwise(self._device, ufunc, operands, ELEMENTWISE[ufunc])

    def _operate_in_place(self, ufunc: np.ufunc, other: object) -> Any:
        if self._spec().scalar or outranks(other):
            return NotImplemented  # Python then rebinds the name, as it does for NumPy's scalars.
        if ufunc is np.power:
            return power(self, self, other, self)
        if ufunc is not np.matmul and catch_up(self._device, (self, other), only_whole=True):
            if try_update(ufunc, (self, other), self):
                return self
        return call_ufunc(self._device, ufunc, "__call__", (self, other), {"out": (self,)})

    def _call_ufunc(self, ufunc: np.ufunc, method: str, /, *inputs: object, **kwargs: object) -> Any:
        if isinstance(inputs[0], np.number) and not kwargs and _is_in_operator(ufunc):
            result = try_elementwise(self._device, ufunc, ELEMENTWISE[ufunc], inputs)
            return dispatch_elementwise(self._device, ufunc, inputs, ELEMENTWISE[ufunc]) if result is None else result
        return call_ufunc(self._device, ufunc, method, inputs, kwargs)

    def __divmod__(self, other: object) -> Any:
        return _dispatch_binary(self, np.divmod, self, other)

    def __rdivmod__(self, other: object) -> Any:
        return _dispatch_binary(self, np.divmod, other, self)

    def __imatmul__(self, other: object) -> Any:
        return self._operate_in_place(np.matmul, other)
