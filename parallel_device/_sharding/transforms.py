"""Rules for sorts and Fourier transforms, which need all of an axis on one device."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .._ir.types import Function
from .._ops.arguments import by_name, parameters
from .._ops.callables import Method
from .._ops.record import functions_of
from .._runtime.fallback import require
from .array import is_split
from .elementwise import assign
from .propagation import along, plain_call, splits


@splits(*functions_of("sort argsort partition argpartition unwrap"))
@splits(*functions_of("fft ifft rfft irfft hfft ihfft", np.fft))
def _along_one_axis(function: Function, *args: Any, **kwargs: Any) -> Any:
    require(len(args) <= len(parameters(function)))
    named = by_name(function, args, kwargs)
    x = named.pop(parameters(function)[0], None)
    require(is_split(x) and (axis := named.get("axis", -1)) is not None)
    return along(functools.partial(plain_call, function, **named), x, [normalize_axis_index(axis, x.ndim)])


@splits(Method("sort"), Method("partition"))
def _in_place(method: Function, x: Any, *args: Any, **kwargs: Any) -> None:
    assign(x, _along_one_axis(getattr(np, method.__name__), x, *args, **kwargs))


@splits(*functions_of("fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn", np.fft))
def _along_several_axes(function: Function, a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    """One transform after another, in NumPy's order."""
    name = function.__name__[:-1]
    require(axes is not None or s is None or function.__name__.endswith("2"))
    axes = ((-2, -1) if function.__name__.endswith("2") else range(a.ndim)) if axes is None else axes
    axes = normalize_axis_tuple(tuple(axes), a.ndim)
    require(axes and (s is None or (len(s) == len(axes) and -1 not in s)))
    steps = [(name.replace("r", ""), length, axis) for length, axis in zip(s or [None] * len(axes), axes)]
    steps[-1] = name, *steps[-1][1:]
    for each, length, axis in steps if name == "irfft" else reversed(steps):
        a = getattr(np.fft, each)(a, length, axis, norm)
    return a


@splits(np.fft.fftshift, np.fft.ifftshift)
def _shift(function: Function, x: Any, axes: Any = None) -> Any:
    axes = tuple(range(x.ndim)) if axes is None else normalize_axis_tuple(axes, x.ndim, allow_duplicate=True)
    return np.roll(x, [(1 if function is np.fft.fftshift else -1) * (x.shape[axis] // 2) for axis in axes], axes)
