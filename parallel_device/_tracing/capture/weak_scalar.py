"""Traced Python numbers: those that are drawn from a generator, and those computed from them."""

import operator
from typing import Any

from ..._ir.types import Function
from ..._tensor import weak_types
from ..._tensor.handle import Handle
from ..._tensor.tensor import ParallelTensor

PYTHON_NUMBERS = (bool, int, float, complex)


def _are_numbers(*operands: object) -> bool:
    return all(weak_types.is_weak(each) or type(each) in PYTHON_NUMBERS for each in operands)


class WeakScalar(ParallelTensor):
    """A scalar that promotes as a Python number does. Operators among such numbers are Python's, and give another."""

    __slots__ = ()
    _is_weak = True

    @classmethod
    def of(cls, scalar: Handle) -> "WeakScalar":
        number = cls.__new__(cls)
        number._device, number._ref = scalar._device, scalar._ref
        return number

    def __divmod__(self, other: Any) -> Any:
        return (self // other, self % other) if _are_numbers(other) else super().__divmod__(other)

    def __rdivmod__(self, other: Any) -> Any:
        return (other // self, other % self) if _are_numbers(other) else super().__rdivmod__(other)


def _override(name: str, function: Function, is_reflected: bool = False) -> None:
    """Define a method of `WeakScalar` that calls `function` if every operand is a number."""

    def method(self: WeakScalar, *others: object) -> Any:
        if not _are_numbers(*others):
            return getattr(ParallelTensor, name)(self, *others)
        args = (*others, self) if is_reflected else (self, *others)
        return WeakScalar.of(weak_types.computed(function, args, type(function(*map(weak_types.sample, args)))))

    setattr(WeakScalar, name, method)


_override("__round__", round)
for _name in "neg pos abs invert lt le gt ge eq ne".split():
    _override(f"__{_name}__", getattr(operator, _name))
for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():
    _override(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _override(f"__r{_name}__", getattr(operator, f"__{_name}__"), is_reflected=True)
