"""The operators of a tensor."""

import opcode
import operator
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .._program.types import Function
from .._program.units import comes_from
from .apply import apply, dispatch_map
from .contents import SCALARS
from .foreign import UFUNC, is_ordinary, opts_out, outranks, overrides, with_values
from .handle import Handle, Tensor
from .quick import ON_REALS, REALS, attempt, binary, caught_up, on_scalars, operated, product
from .quick_writes import updated
from .ufuncs import call_ufunc, power
from .writes import update_again

if TYPE_CHECKING:
    from .tensor import ParallelTensor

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
    """Whether a frame is running a ufunc's operator. One of NumPy's scalars passes its operators on as ufunc calls."""
    return ufunc in ON_REALS and frame.f_code.co_code[frame.f_lasti] == opcode.opmap["BINARY_OP"]


def _is_claimed(other: object) -> bool:
    """Whether `ndarray` would leave an operator to this operand."""
    return not is_ordinary(other) and (overrides(other, UFUNC) or outranks(other) or isinstance(other, np.matrix))


def _deferred(tensor: Handle, ufunc: np.ufunc, first: object, second: object) -> Any:
    """An operator between a tensor and an operand that `_is_claimed`."""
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
        return dispatch_map(self._device, ufunc, (self,), is_operator=True) if result is None else result

    return method


def _forward(ufunc: np.ufunc) -> Binary:
    on_reals = ON_REALS[ufunc]

    def method(self: Handle, other: object) -> Any:
        if type(first := self._ref.loose) in REALS and (result := on_scalars(self, on_reals, first, other)) is not None:
            return result
        if (result := attempt(self._device, binary, ufunc, self, other)) is not None:
            return result
        if type(other) is not type(self) and _is_claimed(other):
            return _deferred(self, ufunc, self, other)
        return dispatch_map(self._device, ufunc, (self, other), is_operator=True)

    return method


def _reflected(ufunc: np.ufunc) -> Binary:
    def method(self: Handle, other: object) -> Any:
        if (result := attempt(self._device, binary, ufunc, other, self)) is not None:
            return result
        if _is_claimed(other):
            return _deferred(self, ufunc, other, self)
        return dispatch_map(self._device, ufunc, (other, self), is_operator=True)

    return method


def _in_place(ufunc: np.ufunc) -> Binary:
    is_map = ufunc is not np.matmul

    def method(self: Handle, other: object) -> Any:
        if type(self._ref.loose) in SCALARS:
            return NotImplemented  # Python then rebinds the name, as it does for NumPy's scalars.
        device = self._device
        if is_map and attempt(device, updated, ufunc, self, other):
            return self
        if (
            is_map
            and caught_up(device, (self, other), only_whole=True)
            and attempt(device, updated, ufunc, self, other)
        ):
            return self
        if self._spec().scalar or outranks(other):
            return NotImplemented
        if is_map and update_again(ufunc, self, other):
            return self
        return call_ufunc(device, ufunc, "__call__", (self, other), {"out": (self,)})

    return method


def _all_three(ufunc: np.ufunc) -> tuple[Binary, Binary, Binary]:
    return _forward(ufunc), _reflected(ufunc), _in_place(ufunc)


def _equality(ufunc: np.ufunc, fallback: Function) -> Binary:
    def method(self: Handle, other: object) -> Any:
        if (result := attempt(self._device, binary, ufunc, self, other)) is not None:
            return result
        if _is_claimed(other):
            return _deferred(self, ufunc, self, other)
        try:
            return dispatch_map(self._device, ufunc, (self, other), is_operator=True)
        except TypeError:  # The operator also compares records, and things that the ufunc has no loop for.
            return apply(self._device, fallback, (self, other))

    return method


class Operators(Handle):
    __slots__ = ()

    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)

    __add__, __radd__, __iadd__ = _all_three(np.add)
    __sub__, __rsub__, __isub__ = _all_three(np.subtract)
    __imul__ = _in_place(np.multiply)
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
    __eq__ = _equality(np.equal, operator.eq)  # type: ignore[assignment]
    __ne__ = _equality(np.not_equal, operator.ne)  # type: ignore[assignment]

    __imatmul__ = _in_place(np.matmul)

    # A sequence times one of NumPy's scalars is the sequence repeated, which Python does if we decline.
    def __mul__(self, other: object) -> Self:
        if type(a := self._ref.loose) in REALS and (result := on_scalars(self, operator.mul, a, other)) is not None:
            return result  # type: ignore[no-any-return]
        if (result := attempt(self._device, binary, np.multiply, self, other)) is not None:
            return result  # type: ignore[no-any-return]
        if _is_claimed(other):
            return _deferred(self, np.multiply, self, other)  # type: ignore[no-any-return]
        if type(other) in _REPEATABLE and self._spec().scalar:
            return NotImplemented
        return dispatch_map(self._device, np.multiply, (self, other), is_operator=True)  # type: ignore[no-any-return]

    def __rmul__(self, other: object) -> Self:
        if (result := attempt(self._device, binary, np.multiply, other, self)) is not None:
            return result  # type: ignore[no-any-return]
        if _is_claimed(other):
            return _deferred(self, np.multiply, other, self)  # type: ignore[no-any-return]
        if type(other) in _REPEATABLE and self._spec().scalar:
            return NotImplemented
        return dispatch_map(self._device, np.multiply, (other, self), is_operator=True)  # type: ignore[no-any-return]

    def _general(self, ufunc: np.ufunc, first: object, second: object) -> Any:
        if _is_claimed(second if first is self else first):
            return _deferred(self, ufunc, first, second)
        return call_ufunc(self._device, ufunc, "__call__", (first, second), {})

    def __matmul__(self, other: object) -> Self:
        if (result := attempt(self._device, product, np.matmul, self, other)) is not None:
            return result  # type: ignore[no-any-return]
        return self._general(np.matmul, self, other)  # type: ignore[no-any-return]

    def __rmatmul__(self, other: object) -> Self:
        return self._general(np.matmul, other, self)  # type: ignore[no-any-return]

    def __divmod__(self, other: object) -> tuple[Self, Self]:
        return self._general(np.divmod, self, other)  # type: ignore[no-any-return]

    def __rdivmod__(self, other: object) -> tuple[Self, Self]:
        return self._general(np.divmod, other, self)  # type: ignore[no-any-return]

    def __pow__(self, other: object) -> Self:
        return _deferred(self, np.power, self, other) if _is_claimed(other) else power(self, self, other)  # type: ignore[no-any-return]

    def __rpow__(self, other: object) -> Self:
        return _deferred(self, np.power, other, self) if _is_claimed(other) else power(self, other, self)  # type: ignore[no-any-return]

    def __ipow__(self, other: object) -> Self:
        return NotImplemented if self._spec().scalar or outranks(other) else power(self, self, other, self)
