"""The NumPy renderer: one call for each node and tile."""

import functools
import itertools
import math
import types
from collections.abc import Callable, Sequence

import numpy as np

from .._ops.record import op_of
from .._program.types import Array, Component, DType, Function, Shape
from .._runtime.team import Team
from .flags import collecting
from .kernel import Access, Kernel, Scalar, Tile, ufunc_of
from .shelf import holds_kernels
from .tiles import extent_of, reduce_tile, shared_tiles

Allocate = Callable[[Shape, DType], Array]

_TASKS_EACH = 4
_SHORTEST_COPY = 2**20
"""In bytes. Waking a thread to copy less costs more than it saves."""


def map_runs(team: Team, task: Callable[[range], list[Component]], count: int) -> list[Component]:
    """Divide ``range(count)`` into a few runs for each thread, and join the lists that `task` makes of them."""
    if team.size == 1 or count == 1:
        return task(range(count))
    tasks = min(count, team.size * _TASKS_EACH)
    lists = team.map(lambda number: task(range(number * count // tasks, (number + 1) * count // tasks)), tasks)
    return list(itertools.chain.from_iterable(lists))


def copy_into(target: Array, source: Array, team: Team) -> None:
    """``target[...] = source``, for arrays of one shape that do not overlap."""
    tasks = min(target.nbytes // _SHORTEST_COPY, team.size * _TASKS_EACH)
    if tasks < 2 or team.size == 1 or not target.ndim:
        target[...] = source
        return
    axis = max(range(target.ndim), key=lambda each: (target.shape[each] >= tasks, abs(target.strides[each])))
    target, source, length = target.swapaxes(0, axis), source.swapaxes(0, axis), target.shape[axis]

    def copy(number: int) -> None:
        run = slice(number * length // tasks, (number + 1) * length // tasks)
        target[run] = source[run]

    team.map(copy, tasks)


def _view(array: Array, access: Access, lengths: Shape) -> Array:
    if array.shape == lengths and array.strides == access.strides and not access.path:
        return array
    if array.flags.c_contiguous:
        return np.ndarray(lengths, access.dtype, array, access.offset, access.strides)
    data = array.ctypes.data + access.offset, not array.flags.writeable
    interface = {"version": 3, "data": data, "shape": lengths, "strides": access.strides, "typestr": access.dtype.str}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, base=array))


def _direct_outputs(kernel: Kernel) -> set[int]:
    """The nodes that write straight into their arrays. The other outputs are computed in a buffer, and copied.

    Some of NumPy's loops (``isnan`` and ``negative`` among them) give wrong values for a strided output, so a ufunc
    gets one only if it is the user's own ``out``.
    """
    inner = max([loop for loop, length in enumerate(kernel.lengths) if length > 1], default=0)
    direct = {
        node
        for node, access in kernel.outputs
        if access.strides[inner] == access.dtype.itemsize or ufunc_of(kernel.nodes[node].function) is None
    }
    return direct | {kernel.outputs[-1][0]} if kernel.write else direct


@holds_kernels
@functools.lru_cache(maxsize=512)
def _calls(kernel: Kernel) -> tuple[list[tuple[Function, tuple[int, ...]]], list[DType], dict[int, int]]:
    """The calls, the tile-sized buffers that they need, and the buffer of each node that writes into one."""
    last_read = {arg: position for position, node in enumerate(kernel.nodes) for arg in node.args}
    if kernel.reduction:
        last_read[kernel.reduction.node] = len(kernel.nodes)
    last_read |= {node: len(kernel.nodes) for node, _ in kernel.outputs}
    stored = _direct_outputs(kernel)
    buffers: list[DType] = []
    busy_until: list[int] = []
    places = {}
    for position, node in enumerate(kernel.nodes):
        if position in stored:
            continue
        # An inexact loop may take another path, which rounds differently, when its output is also an input.
        horizon = position + (node.term is not None and node.dtype.kind != "c")
        free = [place for place, until in enumerate(busy_until) if until < horizon and buffers[place] == node.dtype]
        if not free:
            free = [len(buffers)]
            buffers.append(node.dtype)
            busy_until.append(0)
        places[position] = max(free, key=busy_until.__getitem__)  # The one most likely to be in cache.
        busy_until[places[position]] = last_read.get(position, position)
    return [(op_of(node.function).into or node.function, node.args) for node in kernel.nodes], buffers, places


def _check_numbers(kernel: Kernel, loads: Sequence[Component]) -> None:
    """Raises OverflowError for a Python number that is too large for its loop of floats.

    NumPy blames the cast. After a write in place there is no replay to say so, and the op would get the blame.
    """
    for node in kernel.nodes:
        for arg, dtype in zip(node.args, node.loop):
            if arg < 0 and dtype.kind in "fc" and type(number := loads[~arg]) in (int, float, complex):
                with collecting(flags := set[str]()):
                    dtype.type(number)
                if "over" in flags:
                    raise OverflowError(f"{number} does not fit {dtype}.")


def run_blocked(kernel: Kernel, loads: Sequence[Component], outputs: Sequence[Array], team: Team) -> list[Component]:
    """Compute every tile, and return their partial results if the kernel reduces."""
    if kernel.write and kernel.write.updated is not None:
        _check_numbers(kernel, loads)
    tiles = shared_tiles(kernel, team.size, False)

    def task(run: range) -> list[Component]:
        return _run_tiles(kernel, loads, outputs, tiles[run.start : run.stop], len(run) == len(tiles), team.allocate)

    return map_runs(team, task, len(tiles))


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
    arrays = [(node, _view(array, access, lengths)) for (node, access), array in zip(kernel.outputs, outputs)]
    copied = [(node, array) for node, array in arrays if node in places]
    arrays = [(node, array) for node, array in arrays if node not in places]
    for position, (load, array) in enumerate(zip(kernel.loads, loads)):
        if not isinstance(load, Scalar):
            arrays.append((~position, _view(array, load, lengths)))
    is_one_call = len(calls) == 1 and not (places or kernel.reduction) and calls[0][0] is kernel.nodes[0].function
    if is_one_call and are_all:  # With no temporary, nothing needs to stay in cache.
        tiles = (tuple([(0, length) for length in lengths]),)
    extents = [extent_of(tile) for tile in tiles]
    buffers = [allocate((max(map(math.prod, extents)),), dtype) for dtype in dtypes]
    values: list[Component] = [None] * len(calls) + [*reversed(loads)]
    partials, shaped_as = [], None
    for tile, extent in zip(tiles, extents):
        if extent != shaped_as:
            shaped_as, views = extent, [buffer[: math.prod(extent)].reshape(extent) for buffer in buffers]
            for node, place in places.items():
                values[node] = views[place]
        key = tuple([slice(start, stop) for start, stop in tile])
        for position, array in arrays:
            values[position] = array[key]
        for node, (function, args) in enumerate(calls):
            function(*[values[arg] for arg in args], out=values[node])
        for node, array in copied:
            array[key] = values[node]
        if kernel.reduction:
            partials.append(reduce_tile(kernel, values[kernel.reduction.node]))
    return partials
