"""Running a kernel with NumPy: one call for each expression and tile."""

import functools
import itertools
import math
import types
from collections.abc import Callable, Sequence

import numpy as np

from ..._ir.types import Array, Component, DType, Function, Shape
from ..._ops.record import op_of
from ..._parallel.partition import spans
from ..._runtime.thread_pool import ThreadPool
from ..kernel import Access, Kernel, Scalar, Tile, ufunc_of
from ..kernel_cache import holds_kernels
from ..passes.tiles import extent_of, reduce_tile, shared_tiles
from .flags import collecting

Allocate = Callable[[Shape, DType], Array]

_TASKS_EACH = 4


def map_runs(pool: ThreadPool, task: Callable[[range], list[Component]], count: int) -> list[Component]:
    """Divide ``range(count)`` into a few runs for each thread, and join the lists that `task` makes of them."""
    if pool.size == 1 or count == 1:
        return task(range(count))
    lists = pool.map(lambda part: task(range(count)[part]), spans(count, pool.size * _TASKS_EACH))
    return list(itertools.chain.from_iterable(lists))


def _view(array: Array, access: Access, lengths: Shape) -> Array:
    if array.shape == lengths and array.strides == access.strides and not access.path:
        return array
    if array.flags.c_contiguous:
        return np.ndarray(lengths, access.dtype, array, access.offset, access.strides)
    data = array.ctypes.data + access.offset, not array.flags.writeable
    interface = {"version": 3, "data": data, "shape": lengths, "strides": access.strides, "typestr": access.dtype.str}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, base=array))


def _direct_outputs(kernel: Kernel) -> set[int]:
    """The expressions that write straight into their arrays. The other outputs are computed in a buffer, and copied.

    Some of NumPy's loops (``isnan`` and ``negative`` among them) give wrong values for a strided output, so a ufunc
    gets one only if it is the user's own ``out``.
    """
    inner = max([loop for loop, length in enumerate(kernel.lengths) if length > 1], default=0)
    direct = {
        expr
        for expr, access in kernel.outputs
        if access.strides[inner] == access.dtype.itemsize or ufunc_of(kernel.exprs[expr].function) is None
    }
    return direct | {kernel.outputs[-1][0]} if kernel.write else direct


@holds_kernels
@functools.lru_cache(maxsize=512)
def _calls(kernel: Kernel) -> tuple[list[tuple[Function, tuple[int, ...]]], list[DType], dict[int, int]]:
    """The calls, the tile-sized buffers that they need, and the buffer of each expression that writes into one."""
    last_read = {arg: position for position, expr in enumerate(kernel.exprs) for arg in expr.args}
    if kernel.reduction:
        last_read[kernel.reduction.expr] = len(kernel.exprs)
    last_read |= {expr: len(kernel.exprs) for expr, _ in kernel.outputs}
    stored = _direct_outputs(kernel)
    buffers: list[DType] = []
    busy_until: list[int] = []
    places = {}
    for position, expr in enumerate(kernel.exprs):
        if position in stored:
            continue
        # An inexact loop may take another path, which rounds differently, when its output is also an input.
        horizon = position + (expr.formula is not None and expr.dtype.kind != "c")
        free = [place for place, until in enumerate(busy_until) if until < horizon and buffers[place] == expr.dtype]
        if not free:
            free = [len(buffers)]
            buffers.append(expr.dtype)
            busy_until.append(0)
        places[position] = max(free, key=busy_until.__getitem__)  # The one most likely to be in cache.
        busy_until[places[position]] = last_read.get(position, position)
    return [(op_of(expr.function).into or expr.function, expr.args) for expr in kernel.exprs], buffers, places


def _check_numbers(kernel: Kernel, loads: Sequence[Component]) -> None:
    """Raises OverflowError for a Python number that is too large for its loop of floats.

    NumPy blames the cast. After a write in place there is no replay to say so, and the op would get the blame.
    """
    for expr in kernel.exprs:
        for arg, dtype in zip(expr.args, expr.loop):
            if arg < 0 and dtype.kind in "fc" and type(number := loads[~arg]) in (int, float, complex):
                with collecting(flags := set[str]()):
                    dtype.type(number)
                if "over" in flags:
                    raise OverflowError(f"{number} does not fit {dtype}.")


def run_blocked(
    kernel: Kernel, loads: Sequence[Component], outputs: Sequence[Array], pool: ThreadPool
) -> list[Component]:
    """Compute every tile, and return their partial results if the kernel reduces."""
    if kernel.write and kernel.write.updated is not None:
        _check_numbers(kernel, loads)
    tiles = shared_tiles(kernel, pool.size, False)

    def task(run: range) -> list[Component]:
        return _run_tiles(kernel, loads, outputs, tiles[run.start : run.stop], len(run) == len(tiles), pool.allocate)

    return map_runs(pool, task, len(tiles))


def _run_tiles(
    kernel: Kernel,
    loads: Sequence[Component],
    outputs: Sequence[Array],
    tiles: Sequence[Tile],
    are_all: bool,
    allocate: Allocate,
) -> list[Component]:
    calls, dtypes, places = _calls(kernel)
    lengths = kernel.lengths
    arrays = [(expr, _view(array, access, lengths)) for (expr, access), array in zip(kernel.outputs, outputs)]
    copied = [(expr, array) for expr, array in arrays if expr in places]
    arrays = [(expr, array) for expr, array in arrays if expr not in places]
    for position, (load, array) in enumerate(zip(kernel.loads, loads)):
        if not isinstance(load, Scalar):
            arrays.append((~position, _view(array, load, lengths)))
    is_one_call = len(calls) == 1 and not (places or kernel.reduction) and calls[0][0] is kernel.exprs[0].function
    if is_one_call and are_all:  # With no temporary, nothing needs to stay in cache.
        tiles = (tuple([(0, length) for length in lengths]),)
    extents = [extent_of(tile) for tile in tiles]
    buffers = [allocate((max(map(math.prod, extents)),), dtype) for dtype in dtypes]
    values: list[Component] = [None] * len(calls) + [*reversed(loads)]
    partials, shaped_as = [], None
    for tile, extent in zip(tiles, extents):
        if extent != shaped_as:
            shaped_as, views = extent, [buffer[: math.prod(extent)].reshape(extent) for buffer in buffers]
            for expr, place in places.items():
                values[expr] = views[place]
        key = tuple([slice(start, stop) for start, stop in tile])
        for position, array in arrays:
            values[position] = array[key]
        for expr, (function, args) in enumerate(calls):
            function(*[values[arg] for arg in args], out=values[expr])
        for expr, array in copied:
            array[key] = values[expr]
        if kernel.reduction:
            partials.append(reduce_tile(kernel, values[kernel.reduction.expr]))
    return partials
