"""Parallel Fourier transforms, as one pass per axis, in NumPy's order. The core runs NumPy's own loops."""

from typing import Any

import numpy as np
from numpy.fft import _pocketfft_umath as gufuncs  # type: ignore[attr-defined]

from .._ir.layout import along, order_of
from .._ir.types import Array, Function, Kwargs
from .._native.core import give_flags, transform_lines
from .._ops.record import functions_of
from .._runtime.thread_pool import ThreadPool
from .axes import parallelizes_by_axis, used_axes
from .partition import allocate_like, converted, require

_MOST_AXES = 8
_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _transform_axis(
    pool: ThreadPool, name: str, array: Array, length: int | None, axis: int, norm: object, is_spare: bool
) -> Array:
    """``getattr(np.fft, name)(array, length, axis, norm)``. It may overwrite an array that `is_spare`."""
    shape, real = list(array.shape), np.result_type(array.real.dtype, 1.0)
    length = (2 * (shape[axis] - 1) if name == "irfft" else shape[axis]) if length is None else length
    require(type(length) is int and length > 2 and not (name == "rfft" and array.dtype.kind == "c"))
    shape[axis] = length // 2 + 1 if name == "rfft" else length
    gufunc = getattr(gufuncs, f"rfft_n_{'odd' if length % 2 else 'even'}" if name == "rfft" else name)
    is_scaled = norm == "ortho" or (norm == "forward") != name.startswith("i")
    factor = np.reciprocal(np.sqrt(length, dtype=real) if norm == "ortho" else length, dtype=real) if is_scaled else 1
    dtype = real if name == "irfft" else np.result_type(array.dtype, 1j)
    loop = gufunc.resolve_dtypes((array.dtype, real if is_scaled else int, dtype))
    source = converted(pool, array, loop[0])
    is_in_place = (is_spare or source is not array) and loop[0] == loop[2] and source.shape == tuple(shape)
    target = source if is_in_place else allocate_like(pool, array, tuple(shape), loop[2])
    axes = [*[other for other in order_of(array.strides) if other != axis], axis]
    factor = np.array(factor, loop[1])
    give_flags(name, transform_lines(pool, gufunc, source.transpose(axes), factor, target.transpose(axes)))
    # The sign of a NaN depends on NumPy's batching, and a NaN reaches the first entry of its line.
    require(np.isfinite(along(target, axis, slice(1))).all())
    return converted(pool, target, dtype)


@parallelizes_by_axis(
    *functions_of("fft ifft rfft irfft hfft ihfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn", np.fft)
)
def _transform(pool: ThreadPool, function: Function, array: Array, options: Kwargs) -> Any:
    # Only NumPy knows its strides for axes of length one.
    require(2 <= array.ndim <= _MOST_AXES and 1 not in array.shape and array.dtype.char != "e")
    name, norm = function.__name__, options.pop("norm", None)
    require(norm in _OPPOSITE)
    if name in ("hfft", "ihfft"):
        options["norm"] = _OPPOSITE[norm]
        if name == "hfft":
            return _transform(pool, np.fft.irfft, np.conjugate(array), options)
        return np.conjugate(result := _transform(pool, np.fft.rfft, array, options), out=result)
    if name.endswith("fft"):
        require(options.keys() <= {"n", "axis"} and type(axis := options.get("axis", -1)) is int)
        return _transform_axis(pool, name, array, options.get("n"), used_axes(array, axis)[0], norm, False)
    axes, lengths = options.get("axes", (-2, -1) if name.endswith("2") else None), options.get("s")
    require(options.keys() <= {"s", "axes"} and (lengths is None or (axes is not None and None not in lengths)))
    require(axes := used_axes(array, axes if axes is None else tuple(axes)))
    *others, last = zip([None] * len(axes) if lengths is None else lengths, axes, strict=True)
    inner = "ifft" if name.startswith("i") else "fft"
    passes = [(name[:-1], *last), *((inner, *each) for each in reversed(others))]
    result = array
    for transform, length, axis in reversed(passes) if name.startswith("irfft") else passes:
        result = _transform_axis(pool, transform, result, length, axis, norm, result is not array)
    return result
