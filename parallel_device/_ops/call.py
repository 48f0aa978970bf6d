"""A NumPy call as data: the kernel of every built-in op."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from .._program.layout import read_only
from .._program.template import fill
from .._runtime.device import Device
from .._runtime.step import Slot

_NUMBERS = (bool, int, float, complex)


def adopt(result: Any, device: Device) -> Any:
    """A function's result as a component on `device`."""
    if isinstance(result, np.ndarray):
        result = plain(result)
    elif isinstance(result, np.void):  # Unlike other scalars, it is a view.
        result = result.copy()
    elif isinstance(result, _NUMBERS) and not isinstance(result, np.generic):
        result = plain(np.array(result))[()]
    elif not isinstance(result, np.generic):
        if device._holds_numpy or not hasattr(result, "__array_function__"):
            raise TypeError(f"A result must be an array or a number: got {type(result).__name__}.")
        return result
    return result if device._holds_numpy else device.to_device(np.asarray(result))


def plain(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """`array` as a base-class ndarray, if that loses nothing."""
    if type(array) is not np.ndarray:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(
                "A masked array cannot be a component: its mask would be lost. "
                "Pass array.filled(value), or the data and the mask separately."
            )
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


class Kind(enum.Enum):
    """How a call can fuse."""

    ELEMENTWISE = enum.auto()
    """Its arguments are operands and scalars. The only keyword is ``out``, if it writes."""
    REDUCTION = enum.auto()
    """Its one argument is an operand. The only keywords are ``axis`` and ``keepdims``."""
    OTHER = enum.auto()


@dataclass(slots=True, eq=False)
class Call:
    """``function(*args, **kwargs)`` on each device."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    kind: Kind = Kind.OTHER
    outputs: int | None = None
    """How many arrays are in the tree that it returns; `None` for a single array, 0 to ignore the result."""
    guarded: bool = False
    """Nothing is known of the function, so it gets arrays that it cannot change."""

    def __call__(self, slot: Slot, arrays: list[Any]) -> Sequence[Any]:
        if self.guarded and slot.device._holds_numpy:
            arrays = [array if isinstance(array, np.generic) else read_only(array) for array in arrays]
        kwargs = fill(self.kwargs, arrays, slot.index) if self.kwargs else self.kwargs
        result = slot.device._call(self.function, fill(self.args, arrays, slot.index), kwargs)
        if self.outputs is None:
            return (adopt(result, slot.device),)
        return [adopt(part, slot.device) for part in optree.tree_leaves(result)] if self.outputs else ()


def name_of(function: Any) -> str:
    """What errors and profiles call an op."""
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{owner.__name__}.{function.__name__}"
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


@dataclass(frozen=True)
class Method:
    """An ndarray method that has no equivalent function."""

    __name__: str

    def __call__(self, array: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, self.__name__)(*args, **kwargs)


@dataclass(frozen=True)
class Cast:
    """``astype`` as an elementwise function. With ``out`` it is assignment."""

    dtype: np.dtype[Any]
    __name__ = "astype"

    def __call__(self, array: Any, out: Any = None) -> Any:
        if out is None:
            return array.astype(self.dtype)
        out[...] = array
        return out


def identity(array: Any) -> Any:
    return array


def scalar_power(base: Any, exponent: Any) -> Any:
    """``**`` between scalars, which NumPy leaves to the C library and not to its vector loops."""
    return base**exponent


def pick(position: int, candidates: Sequence[Any]) -> Any:
    """One of several arrays. With a `PerDevice` position, each device takes its own."""
    return candidates[position]


def set_flat(array: Any, key: Any, value: Any) -> None:
    array.flat[key] = value
