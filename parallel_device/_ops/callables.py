"""Functions that instructions call, where NumPy has none, and the checks on what a call returns."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._ir.types import Array, Component, DType, Function, Shape
from .quantities import refuse_unit


def as_component(result: object) -> Array | np.generic:
    """`result` as a NumPy array or scalar. Raises TypeError if it is neither an array nor a number."""
    if isinstance(result, np.ndarray):
        return plain(result)
    if isinstance(result, np.generic):
        return result.copy() if isinstance(result, np.void) else result  # Unlike other scalars, a record is a view.
    if isinstance(result, int | float | complex):
        return plain(np.array(result))[()]
    raise TypeError(f"A result must be an array or a number: got {type(result).__name__}.")


def plain(array: Array) -> Array:
    """`array` as a base-class ndarray. Raises if it has a mask or a unit, which would be lost, or holds objects."""
    if type(array) is not np.ndarray:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(
                "A masked array cannot be a component: its mask would be lost. "
                "Pass array.filled(value), or the data and the mask separately."
            )
        refuse_unit(array)
        array = np.asarray(array)
    if array.dtype.hasobject:
        if array.shape == () and array.item() is None:
            raise TypeError(
                "None was given in place of an array or a number. x.size and x.shape hold None where the devices' "
                "lengths differ, and x.shapes has each device's. An unconnected source's gradient is None too."
            )
        raise TypeError(
            f"An array of Python objects (dtype {array.dtype}) cannot be a component: it cannot be snapshotted. "
            "Convert it to a numeric or fixed-width dtype."
        )
    return array


def name_of(function: Function) -> str:
    """The name of an op in errors and profiles."""
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{owner.__name__}.{function.__name__}"
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


@dataclass(frozen=True)
class Method:
    """An ndarray method that has no equivalent function."""

    __name__: str

    def __call__(self, array: Component, /, *args: object, **kwargs: object) -> Component:
        return getattr(array, self.__name__)(*args, **kwargs)


@dataclass(frozen=True)
class Cast:
    """``astype`` as an elementwise function. With ``out`` it is assignment."""

    dtype: DType
    __name__ = "astype"

    def __call__(self, array: Component, out: Component = None) -> Component:
        if out is None:
            return array.astype(self.dtype)
        out[...] = array
        return out


def identity(array: Component) -> Component:
    return array


def received(sent: Component, shape: Shape) -> Component:
    """Stands, while a program is planned, for a move between devices that gives this one an array of `shape`."""
    raise NotImplementedError


def scalar_power(base: Component, exponent: Component) -> Component:
    """``**`` between scalars, which NumPy leaves to the C library and not to its vector loops."""
    return base**exponent


def pick(position: int, candidates: Sequence[Component]) -> Component:
    """``candidates[position]``. With a `PerDevice` position, each device takes its own."""
    return candidates[position]


def set_flat(array: Component, key: Component, value: Component) -> None:
    array.flat[key] = value
