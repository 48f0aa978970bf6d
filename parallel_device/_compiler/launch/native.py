"""Calling compiled kernels: which kernels can be compiled, and their argument block. This needs no llvmlite.

Machine code is entered as ``int32 kernel(void **args, int64 first_tile, int64 end_tile, void *scratch)``, without
the GIL. It returns the floating-point flags that it raised, or a negative number if a float did not fit the
integer it was cast to, for which only NumPy knows the result. Threads may share `args`, but not `scratch`.
The block has one 64-bit word for each of these:

- the fields of `Header`;
- each input and then each output: an array's first element's address, or a scalar's value;
- each input and then each output, and each loop: the stride.
"""

import enum
import functools
import math
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..._ir.types import Array, Component, DType, Shape, Strides
from ..._native.core import FLAG_BITS, address_of, inner_loop_of
from ..._ops.elementwise import overlay
from ..._runtime.buffer_pool import ALIGNMENT
from ..._runtime.thread_pool import ThreadPool
from ..._thresholds import thresholds
from ..kernel import Access, Expr, Kernel, RegionKernel, Scalar, Tile, is_primitive, ufunc_of
from ..kernel_cache import KernelCache, holds_kernels
from ..passes.tiles import extent_of, map_runs, reduce_tile, shared_tiles
from .flags import collecting

_SHORT = 40
"""Rows of up to this many elements fill too few vectors to have a loop each."""
_EXACT_INTEGERS = 2**53
_FORMATS = {"b1": "?7x", "f4": "f4x", "f8": "d", "i8": "q", "u8": "Q"}
_FORMATS |= {"i1": "b7x", "i2": "h6x", "i4": "i4x", "u1": "B7x", "u2": "H6x", "u4": "I4x"}
"""How `struct` puts a scalar of each dtype in a word."""
_CHOICES = (np.where, overlay)


class Header(enum.IntEnum):
    """The first words of a kernel's argument block."""

    TILES = 0
    """The address of the tiles' bounds, as 64-bit integers."""
    STREAMS = 1
    """Whether the outputs are aligned, and should be written past the cache."""


class Motion(enum.Enum):
    """How an input or output moves along the innermost loop."""

    DENSE = enum.auto()
    STRIDED = enum.auto()
    CONSTANT = enum.auto()
    SCALAR = enum.auto()


class Packing(enum.Enum):
    """How an input or output moves across short rows."""

    FLAT = enum.auto()
    """It moves as along the innermost loop, so it needs no buffer."""
    REPEATED = enum.auto()
    """Every row is the same."""
    COPIED = enum.auto()


class Signature(NamedTuple):
    """All that machine code depends on: a kernel without its long lengths, strides and scalars."""

    loops: int
    inputs: tuple[tuple[DType, Motion], ...]
    exprs: tuple[Expr, ...]
    """Their arguments name `inputs`, in which a scalar appears once for each dtype that it is converted to."""
    outputs: tuple[tuple[int, Motion], ...]
    reduced: int | None
    """The expression whose values for one tile are left in scratch after `Code.scratch_bytes`, for NumPy to reduce."""
    updated: int | None = None
    """The input that is the same memory as the last output."""
    block: Shape = ()
    """The lengths of the innermost loops, if together they make a short row. No tile may cut those."""
    packing: tuple[Packing, ...] = ()
    """The packing of each input and then each output, if there is a `block`."""


class Code(NamedTuple):
    """The machine code of one signature."""

    function: Callable[[bytes, int, int, int], int]
    address: int
    scratch_bytes: int
    owner: object
    """The machine code is freed with this object."""


@dataclass(eq=False)
class CacheEntry:
    """The kernel cache's entry for one signature. Unlike a signature, it is cheap to hash."""

    signature: Hashable
    """A kernel's `Signature`, or that of a reduction loop or a tiled group."""
    code: Code | None = None
    errors: list[Exception] = field(default_factory=list)
    """What compiling it in the background raised, until a launch has reported that."""


cache_entry_for = KernelCache(CacheEntry)


def numpy_loop(expr: Expr) -> tuple[int, int] | None:
    """The address of NumPy's inner loop for an expression, and of the data to pass it. `None` if it has none."""
    if (ufunc := ufunc_of(expr.function)) is None:
        return None
    return inner_loop_of(ufunc, "".join([dtype.char for dtype in expr.loop[:-1]]) + "->" + expr.loop[-1].char)


def _motion(access: Access) -> Motion:
    stride = access.strides[-1]
    return Motion.DENSE if stride == access.dtype.itemsize else Motion.STRIDED if stride else Motion.CONSTANT


def _block(lengths: Shape, tiles: Sequence[Tile]) -> Shape:
    """The lengths of the innermost loops, if together they make a short row that no tile cuts."""
    for first in range(1, len(lengths)):
        if math.prod(block := lengths[first:]) <= _SHORT and all(extent_of(tile[first:]) == block for tile in tiles):
            return block
    return ()


def _packing(strides: Strides, block: Shape) -> Packing:
    steps = strides[-len(block) - 1 :]
    if all(outer == inner * length for outer, inner, length in zip(steps, steps[1:], block)):
        return Packing.FLAT
    return Packing.COPIED if steps[0] else Packing.REPEATED


def _is_worthwhile(kernel: Kernel) -> bool:
    """Whether compiling pays on one thread. NumPy is as fast for one flat op, or for ops that have no formulas."""
    if len(kernel.exprs) == 1 and len(kernel.lengths) == 1 and kernel.exprs[0].function not in _CHOICES:
        return False
    return any(expr.formula is not None for expr in kernel.exprs)


def _can_compile(kernel: Kernel, expr: Expr) -> bool:
    dtypes = [each for each in (*map(kernel.dtype_of, expr.args), *expr.loop, expr.dtype) if not isinstance(each, type)]
    return all(map(is_primitive, dtypes)) and (expr.formula or numpy_loop(expr)) is not None


def _is_huge(kernel: Kernel) -> bool:
    """Whether stores should bypass the cache. A stencil reads each array once, and its result is often reread."""
    accesses = [*[load for load in kernel.loads if isinstance(load, Access)], *[each for _, each in kernel.outputs]]
    touched = sum({each.register: each.dtype.itemsize for each in accesses if all(each.strides)}.values())
    least = thresholds.streamed_bytes if len(kernel.lengths) == 1 else 3 * thresholds.streamed_bytes // 2
    return touched * math.prod(kernel.shape) >= least and kernel.lengths[-1] >= thresholds.streamed_row


class KernelBinding(NamedTuple):
    """The arguments that are the same in every launch of one kernel."""

    entry: CacheEntry
    signature: Signature
    sources: list[tuple[int, int | None]]
    """For each input: its register, and its offset unless it is a scalar."""
    integers: list[int]
    """The registers of integers that become floats."""
    offsets: list[int]
    """The byte offset of each output."""
    pack: Callable[..., bytes]
    strides: bytes
    tiles: Array
    sizes: list[int]
    """The size of each tile, if NumPy has to reduce them."""
    is_huge: bool


@holds_kernels
@functools.lru_cache(maxsize=512)
def bind(kernel: Kernel, threads: int, in_place: bool) -> KernelBinding | None:
    """Return a kernel's binding, or `None` if the kernel is better run with NumPy calls."""
    is_job = threads > 1 and kernel.reduction is None
    if not (is_job or _is_worthwhile(kernel)) or not all(_can_compile(kernel, expr) for expr in kernel.exprs):
        return None
    found: dict[tuple[int, DType], int] = {}

    def argument(arg: int, wanted: DType) -> int:
        if arg >= 0:
            return arg
        load = kernel.loads[~arg]
        return ~found.setdefault((~arg, wanted if isinstance(load, Scalar) else load.dtype), len(found))

    exprs = tuple([expr._replace(args=tuple(map(argument, expr.args, expr.loop))) for expr in kernel.exprs])
    inputs, sources, integers, strides, formats, updated = [], [], [], [], ["Q"] * len(Header), None
    for place, (position, dtype) in enumerate(found):
        load = kernel.loads[position]
        inputs.append((dtype, Motion.SCALAR if isinstance(load, Scalar) else _motion(load)))
        sources.append((load.register, None if isinstance(load, Scalar) else load.offset))
        strides.append((0,) * len(kernel.lengths) if isinstance(load, Scalar) else load.strides)
        formats.append(_FORMATS[dtype.str[1:]] if isinstance(load, Scalar) else "Q")
        if isinstance(load, Scalar) and np.dtype(load.dtype).kind in "iu" and dtype.kind == "f":
            integers.append(load.register)
        if in_place and kernel.write and position == kernel.write.updated:
            updated = place
    strides += [access.strides for _, access in kernel.outputs]
    outputs = tuple([(expr, _motion(access)) for expr, access in kernel.outputs])
    reduced = kernel.reduction.expr if kernel.reduction else None
    tiles = shared_tiles(kernel, threads, is_job)
    block = () if isinstance(kernel, RegionKernel) and kernel.is_thin else _block(kernel.lengths, tiles)
    packing = tuple([_packing(each, block) for each in strides if block])
    signature = Signature(len(kernel.lengths), tuple(inputs), exprs, outputs, reduced, updated, block, packing)
    return KernelBinding(
        cache_entry_for(signature, len(exprs) + len(inputs), len(tiles)),
        signature,
        sources,
        integers,
        [access.offset for _, access in kernel.outputs],
        struct.Struct("=" + "".join(formats) + "Q" * len(outputs)).pack,
        np.array(strides, np.int64).tobytes(),
        np.array(tiles, np.int64),
        [] if reduced is None else [math.prod(extent_of(tile)) for tile in tiles],
        _is_huge(kernel),
    )


def arguments(binding: KernelBinding, registers: list[Component], outputs: Sequence[Array]) -> bytes | None:
    """The argument block. `None` if the operands need NumPy, which may compare an int exactly, or round it twice."""
    for register in binding.integers:
        if abs(int(registers[register])) > _EXACT_INTEGERS:
            return None
    words = [address_of(binding.tiles), 0]
    for register, offset in binding.sources:
        value = registers[register]
        if offset is None:
            words.append(value)
        elif value.flags.aligned:  # NumPy's loops insist.
            words.append(address_of(value) + offset)
        else:
            return None
    for array, offset in zip(outputs, binding.offsets):
        words.append(address_of(array) + offset)
    if binding.is_huge:
        unit = ALIGNMENT if binding.signature.loops == 1 else 8  # Rows find their own alignment.
        words[Header.STREAMS] = not any([address % unit for address in words[len(words) - len(outputs) :]])
    try:
        return binding.pack(*words) + binding.strides
    except (struct.error, OverflowError, TypeError):  # A scalar does not fit its dtype.
        return None


def record_flags(raised: int, flags: set[str]) -> bool:
    """Add the flags that machine code returned to `flags`. Return False if its results are invalid."""
    if raised > 0:
        for name, bit in FLAG_BITS.items():
            if raised & bit:
                flags.add(name)
    return raised >= 0


def run_native(
    code: Code,
    binding: KernelBinding,
    registers: list[Component],
    outputs: list[Array],
    pool: ThreadPool,
    flags: set[str],
) -> bool:
    """Run a compiled kernel, and add what it raises to `flags`. Return False if these operands need the interpreter."""
    if (args := arguments(binding, registers, outputs)) is None:
        return False
    return record_flags(pool.run(code.address, args, len(binding.tiles), code.scratch_bytes), flags)


def run_reducing(
    code: Code,
    kernel: Kernel,
    binding: KernelBinding,
    registers: list[Component],
    outputs: list[Array],
    pool: ThreadPool,
    flags: set[str],
) -> list[Component] | None:
    """Like `run_native`, but NumPy reduces each tile's values. Return the partial results, or `None`."""
    if (args := arguments(binding, registers, outputs)) is None:
        return None
    dtype, raised = kernel.exprs[binding.signature.reduced or 0].dtype, set[int]()
    size = ALIGNMENT + code.scratch_bytes + max(binding.sizes) * dtype.itemsize

    def task(run: range) -> list[Component]:
        scratch, partials = pool.allocate((size,), np.dtype(np.uint8)), []
        address = address_of(scratch)
        skip = -address % ALIGNMENT
        for tile in run:
            raised.add(code.function(args, tile, tile + 1, address + skip))
            values = np.ndarray(binding.sizes[tile], dtype, scratch, skip + code.scratch_bytes)
            partials.append(reduce_tile(pool, kernel, values))
        return partials

    with collecting(flags):
        partials = map_runs(pool, task, len(binding.sizes))
    return partials if all([record_flags(each, flags) for each in raised]) else None
