"""Fourier transforms, as passes along one axis each, in NumPy's order."""

import numpy as np

from ..._program.types import Array, Function, Kwargs
from ..._runtime.team import Team
from .axes import (
    LEAST_SIZE,
    DeclinedError,
    along_free_axis,
    cut,
    free_parts,
    is_plain,
    outermost_first,
    over,
    rule,
    used_axes,
)

_LEAST_RUN_BYTES = 64


def _finite(result: Array, axis: int) -> Array:
    """The sign of a NaN depends on which lines NumPy takes together. A NaN reaches the first entry of its line."""
    if not np.isfinite(cut(result, axis, slice(1))).all():
        raise DeclinedError
    return result


def _one_pass(team: Team, function: Function, array: Array, length: int | None, axis: int, norm: str | None) -> Array:
    try:
        free, parts = free_parts(team, array, (axis,), _LEAST_RUN_BYTES)
    except DeclinedError:
        free, parts = axis, []
    if not parts or 1 in array.shape or not is_plain(array):  # The strides of axes of one entry are NumPy's business.
        whole: Array = function(array, length, axis, norm)
        return whole
    line = function(array[tuple(slice(None) if n == axis else 0 for n in range(array.ndim))], length, 0, norm)
    order = outermost_first(array)
    shape = tuple(len(line) if n == axis else array.shape[n] for n in order)
    result = team.allocate(shape, line.dtype).transpose(np.argsort(order))
    over(team, lambda part: function(cut(array, free, part), length, axis, norm, cut(result, free, part)), parts)
    return _finite(result, axis)


@rule
def divide_transform(team: Team, function: Function, array: Array, options: Kwargs) -> object:
    if array.ndim < 2 or array.size < LEAST_SIZE or options.keys() - {"n", "axis", "s", "axes", "norm"}:
        return NotImplemented
    name, norm = function.__name__, options.get("norm")
    if name.endswith("fft"):
        if options.keys() & {"s", "axes"} or type(axis := options.get("axis", -1)) is not int:
            return NotImplemented
        if name == "hfft":  # It takes no ``out``.
            used = used_axes(array, axis)
            return _finite(along_free_axis(team, lambda piece: function(piece, **options), array, used, True), axis)
        return _one_pass(team, function, array, options.get("n"), used_axes(array, axis)[0], norm)
    axes, lengths = options.get("axes", (-2, -1) if name.endswith("2") else None), options.get("s")
    if lengths is not None and (axes is None or not all(type(length) is int and length > 0 for length in lengths)):
        return NotImplemented
    axes = used_axes(array, axes if axes is None else tuple(axes))
    if not axes or options.keys() & {"n", "axis"}:
        return NotImplemented
    *others, last = zip([None] * len(axes) if lengths is None else lengths, axes, strict=True)
    inner = np.fft.ifft if name.startswith("i") else np.fft.fft
    passes = [(getattr(np.fft, name[:-1]), *last), *((inner, *each) for each in reversed(others))]
    for transform, length, axis in reversed(passes) if name.startswith("irfft") else passes:
        array = _one_pass(team, transform, array, length, axis, norm)
    return array
