"""Parallel Fourier transforms, as one pass per axis, in NumPy's order."""

import numpy as np

from .._ir.layout import along, order_of
from .._ir.types import Array, Function, Kwargs
from .._ops.record import functions_of
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .axes import along_free_axis, free_parts, is_plain, parallelizes_by_axis, used_axes
from .partition import Declined, require

_LEAST_RUN_BYTES = 64


def _require_finite(result: Array, axis: int) -> Array:
    """`result`, if finite. The sign of a NaN depends on NumPy's batching, and a NaN reaches its slice's first entry."""
    require(np.isfinite(along(result, axis, slice(1))).all())
    return result


def _transform_axis(
    pool: ThreadPool, function: Function, array: Array, length: int | None, axis: int, norm: str | None
) -> Array:
    try:
        free, parts = free_parts(pool, array, (axis,), _LEAST_RUN_BYTES)
    except Declined:
        free, parts = axis, []
    if not parts or 1 in array.shape or not is_plain(array):  # Only NumPy knows its strides for axes of length one.
        whole: Array = function(array, length, axis, norm)
        return whole
    vector = function(array[tuple(slice(None) if n == axis else 0 for n in range(array.ndim))], length, 0, norm)
    order = order_of(array.strides)
    shape = tuple(len(vector) if n == axis else array.shape[n] for n in order)
    result = pool.allocate(shape, vector.dtype).transpose(np.argsort(order))
    pool.map(lambda part: function(along(array, free, part), length, axis, norm, along(result, free, part)), parts)
    return _require_finite(result, axis)


@parallelizes_by_axis(
    *functions_of("fft ifft rfft irfft hfft ihfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn", np.fft)
)
def _transform(pool: ThreadPool, function: Function, array: Array, options: Kwargs) -> object:
    require(array.ndim >= 2)
    require(array.size >= thresholds.parallel and options.keys() <= {"n", "axis", "s", "axes", "norm"})
    name, norm = function.__name__, options.get("norm")
    if name.endswith("fft"):
        require(not options.keys() & {"s", "axes"} and type(axis := options.get("axis", -1)) is int)
        if name == "hfft":  # It takes no ``out``.
            used = used_axes(array, axis)
            return _require_finite(
                along_free_axis(pool, lambda piece: function(piece, **options), array, used, True), axis
            )
        return _transform_axis(pool, function, array, options.get("n"), used_axes(array, axis)[0], norm)
    axes, lengths = options.get("axes", (-2, -1) if name.endswith("2") else None), options.get("s")
    require(lengths is None or (axes is not None and all(type(length) is int and length > 0 for length in lengths)))
    axes = used_axes(array, axes if axes is None else tuple(axes))
    require(axes and (not options.keys() & {"n", "axis"}))
    *others, last = zip([None] * len(axes) if lengths is None else lengths, axes, strict=True)
    inner = np.fft.ifft if name.startswith("i") else np.fft.fft
    passes = [(getattr(np.fft, name[:-1]), *last), *((inner, *each) for each in reversed(others))]
    for transform, length, axis in reversed(passes) if name.startswith("irfft") else passes:
        array = _transform_axis(pool, transform, array, length, axis, norm)
    return array
