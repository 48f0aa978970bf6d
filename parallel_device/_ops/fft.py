"""Records and the shape rule of the Fourier transforms."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ir.metadata import ArrayMeta, dense_meta
from .._ir.types import Args, Function, Kwargs
from .abstract_eval import as_shape, moves_in_order, try_infer
from .arguments import by_name, parameters
from .record import Op, define, functions_of


def _infer_fft(function: Function, args: Args, kwargs: Kwargs, half: str = "") -> list[ArrayMeta] | None:
    """The shape rule for FFTs. `half` is "source" or "result" if that array holds only half the spectrum."""
    named = by_name(function, args, kwargs)
    if type(source := named["a"]) is not ArrayMeta or not source.shape:
        return None
    axes: Any
    lengths: Sequence[int] | None
    if "axis" in parameters(function):
        axes, lengths = [named.get("axis", -1)], None if named.get("n") is None else [named["n"]]
    else:
        axes, lengths = named.get("axes", (-2, -1) if function.__name__.endswith("2") else None), named.get("s")
        if axes is None and lengths is not None:
            return None  # NumPy warns of ``s`` without ``axes``.
        axes = range(len(source.shape)) if axes is None else axes
    try:
        axes = normalize_axis_tuple(axes, len(source.shape))
        shape, lengths = list(source.shape), None if lengths is None else as_shape(lengths)
    except (ValueError, TypeError):
        return None
    if not axes or (lengths is not None and (len(lengths) != len(axes) or named.get("n") == -1)):
        return None
    for axis, length in zip(axes, lengths or ()):
        shape[axis] = shape[axis] if length == -1 else length
    if half == "source" and lengths is None:
        shape[axes[-1]] = 2 * (shape[axes[-1]] - 1)
    if (least := min(shape[axis] for axis in axes)) < 1:
        raise ValueError(f"Invalid number of FFT data points ({least}) specified.")
    if half == "result":
        shape[axes[-1]] = shape[axes[-1]] // 2 + 1
    options = {name: value for name, value in named.items() if name in ("axis", "axes", "norm")}
    dtype = function(np.ones((2,) * len(shape), source.dtype), **options).dtype
    in_order = moves_in_order([source]) and 0 not in source.shape
    return [dense_meta(tuple(shape), dtype, row_major=in_order)]


define(Op(infer=_infer_fft), *functions_of("fft ifft fft2 ifft2 fftn ifftn", np.fft))
define(Op(infer=functools.partial(_infer_fft, half="result")), *functions_of("rfft rfft2 rfftn ihfft", np.fft))
define(Op(infer=functools.partial(_infer_fft, half="source")), *functions_of("irfft irfft2 irfftn hfft", np.fft))
define(Op(infer=try_infer), np.fft.fftshift, np.fft.ifftshift)
