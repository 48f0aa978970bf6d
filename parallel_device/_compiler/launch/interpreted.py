"""Running a kernel in the core's tile interpreter, which needs no compiling."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ..._ir.types import Array, Component
from ..._native.core import InterpretedKernel
from ..._ops.elementwise import overlay
from ..._runtime.thread_pool import ThreadPool
from ..kernel import Access, Kernel, Scalar
from ..passes.tiles import extent_of, map_runs, reduce_tile, shared_tiles
from .flags import names_of


def _place(array: Array, access: Access) -> tuple[object, ...]:
    return array, access.offset, access.dtype, access.strides


def _build(kernel: Kernel, registers: list[Component], outputs: Sequence[Array]) -> InterpretedKernel | None:
    """The interpreter's program for one launch, or `None` if only NumPy's own calls compute these operands."""
    program, numbers = InterpretedKernel(kernel.lengths, len(kernel.exprs)), list[int]()
    loads = [
        [registers[load.register]] if isinstance(load, Scalar) else _place(registers[load.register], load)
        for load in kernel.loads
    ]
    for expr in kernel.exprs:
        function = np.where if expr.function is overlay else expr.function
        numbers.append(program.add(function, [numbers[arg] if arg >= 0 else loads[~arg] for arg in expr.args]))
        if numbers[-1] < 0:
            return None
    for (position, access), array in zip(kernel.outputs, outputs):
        if not program.store(numbers[position], _place(array, access)):
            return None
    if kernel.reduction:
        program.keep(numbers[kernel.reduction.expr])
    return program


def run_interpreted(
    kernel: Kernel, registers: list[Component], outputs: Sequence[Array], pool: ThreadPool, flags: set[str]
) -> list[Component] | None:
    """Compute every tile, and add what that raises to `flags`.

    Returns the tiles' partial results if the kernel reduces, or `None` if it could not run and has written nothing.
    """
    if (program := _build(kernel, registers, outputs)) is None:
        return None
    if kernel.reduction is None:
        flags |= names_of(program.run(pool))
        return []
    tiles, dtype = shared_tiles(kernel, pool.size, False), kernel.exprs[kernel.reduction.expr].dtype
    sizes = [math.prod(extent_of(tile)) for tile in tiles]
    starts = [0, *itertools.accumulate(sizes)]

    def task(run: range) -> list[Component]:
        values, partials = pool.allocate((max(sizes),), dtype), []
        for tile in run:
            flags.update(names_of(program.run_span(starts[tile], starts[tile + 1], values)))
            partials.append(reduce_tile(pool, kernel, values[: sizes[tile]]))
        return partials

    return map_runs(pool, task, len(tiles))
