"""The operators of a tensor."""

import opcode
import operator
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..._ir.types import Function
from ..._ops.quantities import comes_from
from ..apply import apply, dispatch_elementwise
from ..fast_paths.eager import ON_REALS, REALS, attempt, binary, caught_up, on_scalars, operated, product
from ..fast_paths.eager_writes import updated
from ..fast_paths.unwrapping import SCALARS
from ..handle import Handle, Tensor
from .deferral import UFUNC, is_ordinary, opts_out, outranks, overrides, with_values
from .ufuncs import call_ufunc, power

if TYPE_CHECKING:
    from ..tensor import ParallelTensor

Binary = Callable[[Any, object], "ParallelTensor"]

_REPEATABLE = frozenset({list, tuple, str, bytes})


_OPERATORS: dict[Function, tuple[Function, str]] = {
    **{ufunc: (function, f"__r{function.__name__.rstrip('_')}__") for ufunc, function in ON_REALS.items()},
    np.matmul: (operator.matmul, "__rmatmul__"),
    np.divmod: (divmod, "__rdivmod__"),
    np.power: (operator.pow, "__rpow__"),
    np.less: (operator.lt, "__gt__"),
    np.less_equal: (operator.le, "__ge__"),
    np.greater: (operator.gt, "__lt__"),
    np.greater_equal: (operator.ge, "__le__"),
    np.equal: (operator.eq, "__eq__"),
    np.not_equal: (operator.ne, "__ne__"),
}
"""For each ufunc, its operator and the method that Python asks of the right operand."""


def is_in_operator(ufunc: np.ufunc, frame: FrameType) -> bool:
    """Whether `frame` is running the operator of `ufunc`. NumPy's scalars pass their operators on as ufunc calls."""
    return ufunc in ON_REALS and frame.f_code.co_code[frame.f_lasti] == opcode.opmap["BINARY_OP"]


def _is_claimed(other: object) -> bool:
    """Whether `ndarray` would leave an operator to this operand."""
    return not is_ordinary(other) and (overrides(other, UFUNC) or outranks(other) or isinstance(other, np.matrix))


def _defer_operator(tensor: Handle, ufunc: np.ufunc, first: object, second: object) -> Any:
    """The result of an operator between a tensor and an operand that `ndarray` would defer to."""
    other = second if first is tensor else first
    if opts_out(other):
        return NotImplemented
    function, reflected = _OPERATORS[ufunc]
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


def _unary(ufunc: np.ufunc) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Any:
        result = attempt(self._device, operated, ufunc, (self,))
        return dispatch_elementwise(self._device, ufunc, (self,), is_operator=True) if result is None else result

    return method


def _dispatch_binary(tensor: Handle, ufunc: np.ufunc, first: object, second: object) -> Any:
    """The result of a binary operator that the eager path declined."""
    other = second if first is tensor else first
    if _is_claimed(other):
        return _defer_operator(tensor, ufunc, first, second)
    if ufunc is np.multiply and type(other) in _REPEATABLE and tensor._spec().scalar:
        return NotImplemented  # Python then repeats the sequence, as it does for one of NumPy's scalars.
    if ufunc is np.power:
        return power(tensor, first, second)
    if ufunc not in ON_REALS:
        return call_ufunc(tensor._device, ufunc, "__call__", (first, second), {})
    try:
        return dispatch_elementwise(tensor._device, ufunc, (first, second), is_operator=True)
    except TypeError:
        if ufunc not in (np.equal, np.not_equal):
            raise
    return apply(tensor._device, ON_REALS[ufunc], (first, second))  # These two also compare records, and unlike kinds.


def _forward(ufunc: np.ufunc) -> Binary:
    on_reals = ON_REALS[ufunc]

    def method(self: Handle, other: object) -> Any:
        first = self._ref.ndarray
        if type(first) in REALS and (result := on_scalars(self, on_reals, first, other)) is not None:
            return result
        result = attempt(self._device, binary, ufunc, self, other)
        return _dispatch_binary(self, ufunc, self, other) if result is None else result

    return method


def _reflected(ufunc: np.ufunc) -> Binary:
    def method(self: Handle, other: object) -> Any:
        result = attempt(self._device, binary, ufunc, other, self)
        return _dispatch_binary(self, ufunc, other, self) if result is None else result

    return method


def _both_ways(ufunc: np.ufunc) -> tuple[Binary, Binary]:
    """The forward and reflected methods of an operator that is not a plain elementwise op."""
    return (
        lambda self, other: _dispatch_binary(self, ufunc, self, other),
        lambda self, other: _dispatch_binary(self, ufunc, other, self),
    )


def _in_place(ufunc: np.ufunc) -> Binary:
    is_elementwise = ufunc is not np.matmul

    def method(self: Handle, other: object) -> Any:
        if type(self._ref.ndarray) in SCALARS:
            return NotImplemented  # Python then rebinds the name, as it does for NumPy's scalars.
        device = self._device
        if is_elementwise and attempt(device, updated, ufunc, self, other):
            return self
        is_ready = is_elementwise and caught_up(device, (self, other), only_whole=True)
        if is_ready and attempt(device, updated, ufunc, self, other):
            return self
        if self._spec().scalar or outranks(other):
            return NotImplemented
        return call_ufunc(device, ufunc, "__call__", (self, other), {"out": (self,)})

    return method


def _all_three(ufunc: np.ufunc) -> tuple[Binary, Binary, Binary]:
    return _forward(ufunc), _reflected(ufunc), _in_place(ufunc)


class Operators(Handle):
    __slots__ = ()

    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)

    __add__, __radd__, __iadd__ = _all_three(np.add)
    __sub__, __rsub__, __isub__ = _all_three(np.subtract)
    __mul__, __rmul__, __imul__ = _all_three(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _all_three(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _all_three(np.floor_divide)
    __mod__, __rmod__, __imod__ = _all_three(np.remainder)
    __lshift__, __rlshift__, __ilshift__ = _all_three(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _all_three(np.right_shift)
    __and__, __rand__, __iand__ = _all_three(np.bitwise_and)
    __or__, __ror__, __ior__ = _all_three(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _all_three(np.bitwise_xor)

    __lt__ = _forward(np.less)
    __le__ = _forward(np.less_equal)
    __gt__ = _forward(np.greater)
    __ge__ = _forward(np.greater_equal)
    __eq__ = _forward(np.equal)  # type: ignore[assignment]
    __ne__ = _forward(np.not_equal)  # type: ignore[assignment]

    __divmod__, __rdivmod__ = _both_ways(np.divmod)
    __pow__, __rpow__ = _both_ways(np.power)
    __rmatmul__, __imatmul__ = _both_ways(np.matmul)[1], _in_place(np.matmul)

    def __matmul__(self, other: object) -> Self:
        result = attempt(self._device, product, np.matmul, self, other)
        return _dispatch_binary(self, np.matmul, self, other) if result is None else result  # type: ignore[no-any-return]

    def __ipow__(self, other: object) -> Self:
        return NotImplemented if self._spec().scalar or outranks(other) else power(self, self, other, self)
