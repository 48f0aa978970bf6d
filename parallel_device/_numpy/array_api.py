"""What the array API standard asks of ``dev.numpy``, and NumPy's own namespace lacks."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._ir.types import DType, Function
from .._tensor.handle import DeviceCore
from .._tensor.protocols.functions import check_placement

_OF_NUMPY = np.__array_namespace_info__()
_UNSET: Any = inspect.signature(np.clip).parameters["a_min"].default


@dataclass(frozen=True)
class Info:
    """The result of ``__array_namespace_info__()``: NumPy's dtypes and capabilities, on one ParallelDevice."""

    _device: DeviceCore

    def capabilities(self) -> dict[str, Any]:
        return dict(_OF_NUMPY.capabilities())

    def default_device(self) -> DeviceCore:
        return self._device

    def devices(self) -> list[DeviceCore]:
        return [self._device]

    def default_dtypes(self, *, device: object = None) -> dict[str, Any]:
        check_placement(self._device, device)
        return dict(_OF_NUMPY.default_dtypes())

    def dtypes(self, *, device: object = None, kind: Any = None) -> dict[str, DType]:
        check_placement(self._device, device)
        return dict(_OF_NUMPY.dtypes(kind=kind))


def _reversed(function: Function, a: Any, axis: int | None, *args: Any, **kwargs: Any) -> Any:
    """Sort in descending order. The input is flipped too, so that a stable sort keeps equal elements in order."""
    return np.flip(function(np.flip(a, axis), axis, *args, **kwargs), -1 if axis is None else axis)


def _sort(sort: Function, a: Any, axis: int | None = -1, *args: Any, descending: bool = False, **kwargs: Any) -> Any:
    if not descending:
        return sort(a, axis, *args, **kwargs)
    return _reversed(sort, a, axis, *args, **kwargs).copy()


def _argsort(sort: Function, a: Any, axis: int | None = -1, *args: Any, descending: bool = False, **kwargs: Any) -> Any:
    if not descending:
        return sort(a, axis, *args, **kwargs)
    from_the_end = _reversed(sort, a, axis, *args, **kwargs)
    # The greatest index is used in place of the length, which may differ between devices.
    return from_the_end.max(axis, keepdims=True, initial=0) - from_the_end


def _frequencies(function: Function, *args: Any, dtype: DTypeLike | None = None, **kwargs: Any) -> Any:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise ValueError(f"The dtype of frequencies must be a real floating type: got {np.dtype(dtype)}.")
    result = function(*args, **kwargs)
    return result if dtype is None else result.astype(dtype, copy=False)


def _clip(clip: Function, a: Any, a_min: Any = _UNSET, a_max: Any = _UNSET, *args: Any, **kwargs: Any) -> Any:
    """``clip`` as the standard has it: the lower bound may be positional while the upper is named or absent."""
    if a_min is _UNSET:
        return clip(a, **kwargs) if a_max is _UNSET else clip(a, a_max=a_max, **kwargs)
    return clip(a, a_min, kwargs.pop("max", None) if a_max is _UNSET else a_max, *args, **kwargs)


def _unique_values(unique_values: Function, x: Any, /) -> Any:
    """The unique values, sorted. The standard allows NumPy's hash order, but scikit-learn needs sorted labels."""
    return np.sort(unique_values(x))


EXTENDED: dict[Function, Function] = {
    np.sort: _sort,
    np.argsort: _argsort,
    np.fft.fftfreq: _frequencies,
    np.fft.rfftfreq: _frequencies,
    np.clip: _clip,
    np.unique_values: _unique_values,
}
"""Wrappers that add what the standard asks. Each takes NumPy's function, bound to a device, and then the arguments."""


@functools.cache
def signature_of(function: Function) -> inspect.Signature:
    """NumPy's signature, with the keywords that are added here."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Before NumPy 2.4, its compiled functions have none.
        return inspect.signature(lambda *args, **kwargs: None)
    own = inspect.signature(EXTENDED[function]).parameters.values() if function in EXTENDED else ()
    added = [each for each in own if each.kind is each.KEYWORD_ONLY and each.name not in signature.parameters]
    return signature.replace(parameters=sorted([*signature.parameters.values(), *added], key=lambda each: each.kind))
