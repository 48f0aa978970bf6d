"""New split arrays: made on the devices, or sent from the client a block at a time."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .._dispatch import trace_hook
from .._ir.layout import dense_strides, order_of
from .._ir.metadata import ArrayMeta
from .._ir.template import PerDevice
from .._ir.types import Args, Array, DType, Function, Kwargs, Shape
from .._numpy.random.routines import SIZE_POSITION
from .._ops.abstract_eval import as_shape
from .._runtime.fallback import Declined, require
from .._tensor.apply import apply
from .._tensor.eager import NUMBERS
from .._tensor.plain_tensors import from_plain
from . import dask_arrays, files, moves
from .array import joined
from .propagation import apply_if_it_fits
from .spans import even_split, is_large, shape_of

_REAL = (int, float, np.integer, np.floating)
_SIZE_POSITION = SIZE_POSITION | {"random_sample": 0, "randint": 2}
_DRAWN_WHOLE = ("choice", "dirichlet", "multi")
"""How the names begin of the draws that would give other numbers if they were made in blocks."""


def _in_order(x: Any, order: tuple[int, ...]) -> Any:
    """A new array, with the strides that it would have with its axes in this order in memory."""
    x._meta = ArrayMeta(x.shape, x.dtype, dense_strides(x.shape, x.itemsize, order))
    return x


def from_host(device: Any, array: Array) -> Any:
    """A split copy of a host array, or `None` if it is small."""
    if not is_large(array.shape, array.itemsize):
        return None
    split = even_split(array.shape, len(device))
    return _in_order(joined(moves.scatter(device, array, split), split), order_of(array.strides))


def from_blocks(device: Any, shape: Shape, dtype: DType, next_block: Callable[[Shape], Array]) -> Any:
    """A split array, of which each call of `next_block` gives the next entries in C order, or `None` if it is small."""
    if not is_large(shape, dtype.itemsize) or trace_hook.current() is not None:
        return None
    split = even_split(shape, len(device))
    return joined(
        moves.scatter_blocks(device, shape, split, lambda key: next_block(shape_of(key)), dtype.itemsize), split
    )


def draw(device: Any, function: Function, args: Args, kwargs: Kwargs, first: int) -> Any:
    """A large draw, with NumPy's numbers, or `None`. Its own arguments start at `first`, after any generator."""
    name, at = function.__name__, first + _SIZE_POSITION.get(function.__name__, 0)
    if name in ("rand", "randn"):
        function, args = _with_one_size(function, args[:first]), (args[first:],)
        first = at = 0
    elif name not in _SIZE_POSITION or name.startswith(_DRAWN_WHOLE) or "out" in kwargs:
        return None

    def draw_block(shape: Shape) -> Any:
        if len(args) > at:
            return function(*args[:at], shape, *args[at + 1 :], **kwargs)
        return function(*args, **kwargs | {"size": shape})

    size: Any = args[at] if len(args) > at else kwargs.get("size")
    others = [each for each in (*args[first:], *kwargs.values()) if each is not size]
    lengths = size if type(size) in (tuple, list) else [size]
    if not all([type(each) in NUMBERS or isinstance(each, type | str | np.dtype) for each in others]):
        return None
    if not all([isinstance(each, int | np.integer) for each in lengths]) or not is_large(as_shape(lengths), 8):
        return None
    dtype = draw_block((0,)).dtype  # Narrow integers share a random word, whose rest each call discards.
    return from_blocks(device, as_shape(lengths), dtype, draw_block) if dtype.itemsize >= 4 else None


def _with_one_size(function: Function, generator: Args) -> Function:
    return lambda shape, **kwargs: function(*generator, *shape, **kwargs)


def _full(device: Any, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    require(type(fill_value) in NUMBERS and order in ("C", "F"))
    shape, value = as_shape(shape), np.full((), fill_value, dtype)
    require(is_large(shape, value.itemsize) and value.dtype.kind in "biufc")
    split = even_split(shape, len(device))
    function, fill = (np.zeros, ()) if not any(value.tobytes()) else (np.full, (value[()],))
    made = joined(apply(device, function, (PerDevice(split.shapes(shape)), *fill, value.dtype)), split)
    return _in_order(made, tuple(range(len(shape)))[:: 1 if order == "C" else -1])


def _filled_with(number: int) -> Function:
    return lambda device, shape, dtype=None, order="C": _full(device, shape, number, np.dtype(dtype), order)


def _indices(device: Any, length: int) -> Any:
    """``np.arange(length)``, split."""
    split = even_split((length,), len(device))
    starts, stops = map(PerDevice, zip(*split.spans))
    return joined(apply(device, np.arange, (starts, stops), spec=moves.spec_of_parts(split, (length,), np.intp)), split)


def _arange(device: Any, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """As NumPy does, it takes the first two entries as they are, and continues by their difference."""
    start, stop = (0, start) if stop is None else (start, stop)
    require(all([isinstance(each, _REAL) and math.isfinite(each) for each in (start, stop, step)]) and step)
    length, dtype = math.ceil((stop - start) / step), np.arange(stop, stop, step, dtype=dtype).dtype if dtype else None
    dtype = dtype or np.result_type(np.intp, *map(np.asarray, (start, stop, step)))
    require(is_large((length,), dtype.itemsize) and length > 2 and dtype.kind in "iuf" and dtype != np.float16)
    first = (
        np.array([start, start + step]).astype(dtype) if dtype.kind == "f" else np.array([start, start + step], dtype)
    )
    x = _indices(device, length).astype(dtype, copy=False) * np.diff(first)[0] + first[0]
    if dtype.kind == "f":
        x[:2] = first
    return x


def _linspace(device: Any, start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    require(isinstance(start, _REAL) and isinstance(stop, _REAL) and is_large((operator.index(num),), 8) and num > 1)
    exact = np.linspace(start, stop, 0).dtype
    step = np.subtract(stop, start, dtype=exact) / (num - bool(endpoint))
    require(step)
    x = _indices(device, num).astype(exact) * step + np.asarray(start, exact)
    if endpoint:
        x[-1] = stop
    return x if dtype is None else (np.floor(x) if np.dtype(dtype).kind in "iu" else x).astype(dtype, copy=False)


def _logspace(device: Any, start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: float = 10.0) -> Any:
    require(type(base) in (int, float))
    return np.power(base, _linspace(device, start, stop, num, endpoint))


def _spread(device: Any, vector: Array, axis: int, shape: Shape) -> Any:
    """A view of a host vector along one axis of a shape."""
    column = from_plain(device.replicate(vector))[(..., *[None] * (len(shape) - 1 - axis))]
    return np.broadcast_to(column, shape)


def _diagonals(compare: np.ufunc) -> Function:
    def make(device: Any, N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Any:
        shape = as_shape((N, N if M is None else M))
        require(is_large(shape, np.dtype(dtype).itemsize) and np.dtype(dtype).kind in "biufc")
        rows, columns = _spread(device, np.arange(N) + k, 0, shape), _spread(device, np.arange(shape[1]), 1, shape)
        return compare(rows, columns).astype(dtype)

    return make


def grid(device: Any, vectors: Any) -> Any:
    """The dense grid for the open one of ``ogrid`` or ``indices``, or `None` if it is small."""
    shape = tuple([each.size for each in vectors])
    if len(shape) < 2 or not is_large(shape, vectors[0].itemsize):
        return None
    return np.stack([_spread(device, each.ravel(), axis, shape).copy() for axis, each in enumerate(vectors)])


def _dense_indices(device: Any, dimensions: Any, dtype: Any = int) -> Any:
    return grid(device, np.indices(dimensions, dtype, sparse=True))


_MAKERS: dict[Function, Function] = {
    np.zeros: _filled_with(0),
    np.empty: _filled_with(0),
    np.ones: _filled_with(1),
    np.full: _full,
    np.arange: _arange,
    np.linspace: _linspace,
    np.logspace: _logspace,
    np.eye: _diagonals(np.equal),
    np.tri: _diagonals(np.greater_equal),
    np.identity: lambda device, n, dtype=float: _MAKERS[np.eye](device, n, dtype=dtype or float),
    np.indices: _dense_indices,
    np.load: files.load,
    **dict.fromkeys([np.array, np.asarray, np.asanyarray], dask_arrays.from_dask),
}
"""Each takes the device, and then those of NumPy's arguments that it covers."""


def create(device: Any, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """The result of a call on host data, if it is large and the devices can make it, or `None`."""
    if (make := _MAKERS.get(function)) is None:
        return None
    try:
        return apply_if_it_fits(make, device, args, kwargs)
    except Declined:
        return None
