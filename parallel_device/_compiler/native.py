"""The native renderer's calling side: which kernels it takes, and their block of arguments. It needs no llvmlite.

Machine code is entered as ``int32 kernel(void **args, int64 first_tile, int64 end_tile, void *scratch)``, without
the GIL. It returns the floating-point flags that it raised, or a negative number if a float did not fit the
integer it was cast to, for which only NumPy knows the result. Threads may share `args`, but not `scratch`.
The block has one 64-bit word for each of these:

- the fields of `Header`;
- each input and then each output: an array's first element's address, or a scalar's value;
- each input and then each output, and each loop: the stride.
"""

import ctypes
import enum
import functools
import math
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .._ops.maps import overlay
from .._program.types import Array, Component, DType, Shape, Strides
from .._runtime.team import Team
from .addresses import DATA, Scratch, word_at
from .blocked import map_runs
from .crew import Crew, Driver
from .flags import collecting
from .kernel import Access, Kernel, Node, Part, Scalar, Tile, is_primitive, ufunc_of
from .pool import ALIGNMENT
from .shelf import Shelf, holds_kernels
from .tiles import Partials, extent_of, reduce_tile, shared_tiles

STREAMED_BYTES = 2**24
"""A kernel that touches this much evicts its own output, so it may as well skip the read that each store costs."""

_STREAMED_ROW = 512
_SHORT = 40
"""Rows of up to this many elements fill too few vectors to have a loop each."""
_EXACT_INTEGERS = 2**53
_FORMATS = {"b1": "?7x", "f4": "f4x", "f8": "d", "i8": "q", "u8": "Q"}
_FORMATS |= {"i1": "b7x", "i2": "h6x", "i4": "i4x", "u1": "B7x", "u2": "H6x", "u4": "I4x"}
"""How `struct` puts a scalar of each dtype in a word."""
_NO_SUMS = np.empty(0)
_CHOICES = (np.where, overlay)


class Header(enum.IntEnum):
    TILES = 0
    """The address of the tiles' bounds, as 64-bit integers."""
    SUMS = 1
    """The address of an array for each tile's pairwise sum."""
    STREAMS = 2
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
    """As along the innermost loop, so that it needs no buffer."""
    REPEATED = enum.auto()
    """Every row is the same."""
    COPIED = enum.auto()


class Signature(NamedTuple):
    """All that machine code depends on: a kernel without its long lengths, strides and scalars."""

    loops: int
    inputs: tuple[tuple[DType, Motion], ...]
    nodes: tuple[Node, ...]
    """Their arguments name `inputs`, in which a scalar appears once for each dtype that it is converted to."""
    outputs: tuple[tuple[int, Motion], ...]
    reduced: int | None
    """The node that is summed, or whose values for one tile are left in scratch after `Code.scratch_bytes`."""
    sums: bool
    updated: int | None = None
    """The input that is the same memory as the last output."""
    block: Shape = ()
    """The lengths of the innermost loops, if together they make a short row. No tile may cut those."""
    packing: tuple[Packing, ...] = ()
    """With a `block`: of each input and then each output."""


class Code(NamedTuple):
    function: Callable[[bytes, int, int, int], int]
    address: int
    scratch_bytes: int
    flag_bits: dict[str, int]
    """The bit that `function` returns for each name of ``np.errstate``."""
    owner: object
    """The machine code is freed with this."""
    driver: Driver


@dataclass(eq=False)
class Order:
    """The place for one signature's code. Unlike a signature, it is a cheap key."""

    signature: Hashable
    """A kernel's `Signature`, or that of a fold or a band."""
    code: Code | None = None
    errors: list[Exception] = field(default_factory=list)
    """What compiling it in the background raised, until a launch has reported that."""


order_for = Shelf(Order)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scratch = Scratch()


_own = _PerThread()


class _UFuncObject(ctypes.Structure):
    """The start of ``PyUFuncObject``, from NumPy's public header, after the object's head."""

    _fields_ = (
        *[(name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")],
        *[(name, ctypes.POINTER(ctypes.c_void_p)) for name in ("functions", "data")],
        ("ntypes", ctypes.c_int),
    )


def numpy_loop(node: Node) -> tuple[int, int] | None:
    """The address of NumPy's inner loop for a node, and of the data to pass it."""
    if (ufunc := ufunc_of(node.function)) is None:
        return None
    fields = _UFuncObject.from_address(id(ufunc) + object.__basicsize__)
    if (fields.nin, fields.nout, fields.nargs, fields.ntypes) != (ufunc.nin, ufunc.nout, ufunc.nargs, ufunc.ntypes):
        return None
    types = "".join([dtype.char for dtype in node.loop[:-1]]) + "->" + node.loop[-1].char
    if types not in ufunc.types or not (function := fields.functions[ufunc.types.index(types)]):
        return None
    return function, (fields.data[ufunc.types.index(types)] if fields.data else None) or 0


def _motion(access: Access) -> Motion:
    stride = access.strides[-1]
    return Motion.DENSE if stride == access.dtype.itemsize else Motion.STRIDED if stride else Motion.CONSTANT


def _block(lengths: Shape, tiles: Sequence[Tile]) -> Shape:
    for first in range(1, len(lengths)):
        if math.prod(block := lengths[first:]) <= _SHORT and all(extent_of(tile[first:]) == block for tile in tiles):
            return block
    return ()


def _packing(strides: Strides, block: Shape) -> Packing:
    steps = strides[-len(block) - 1 :]
    if all(outer == inner * length for outer, inner, length in zip(steps, steps[1:], block)):
        return Packing.FLAT
    return Packing.COPIED if steps[0] else Packing.REPEATED


def _is_worthwhile(kernel: Kernel, sums: bool) -> bool:
    """On one flat call, or on calls alone, NumPy's loops are as good as ours for one thread."""
    if len(kernel.nodes) == 1 and len(kernel.lengths) == 1 and not sums and kernel.nodes[0].function not in _CHOICES:
        return False
    return any(node.term is not None for node in kernel.nodes)


def _can_compile(kernel: Kernel, node: Node) -> bool:
    dtypes = [each for each in (*map(kernel.dtype_of, node.args), *node.loop, node.dtype) if not isinstance(each, type)]
    return all(map(is_primitive, dtypes)) and (node.term or numpy_loop(node)) is not None


def _is_huge(kernel: Kernel) -> bool:
    """Whether it should stream. A stencil reads each array once, and its result is often read again at once."""
    accesses = [*[load for load in kernel.loads if isinstance(load, Access)], *[each for _, each in kernel.outputs]]
    touched = sum({each.register: each.dtype.itemsize for each in accesses if all(each.strides)}.values())
    least = STREAMED_BYTES if len(kernel.lengths) == 1 else 3 * STREAMED_BYTES // 2
    return touched * math.prod(kernel.shape) >= least and kernel.lengths[-1] >= _STREAMED_ROW


class Binding(NamedTuple):
    """What every launch of one kernel passes alike."""

    order: Order
    signature: Signature
    sources: list[tuple[int, int | None]]
    """For each input: its register, and its offset unless it is a scalar."""
    integers: list[int]
    """The registers of integers that become floats."""
    offsets: list[int]
    """Of the outputs."""
    pack: Callable[..., bytes]
    strides: bytes
    tiles: Array
    sizes: list[int]
    """Of the tiles, if NumPy has to reduce each."""
    is_huge: bool


@holds_kernels
@functools.lru_cache(maxsize=512)
def bind(kernel: Kernel, threads: int, in_place: bool) -> Binding | None:
    """`None` if the kernel is better left to the NumPy renderer."""
    sums = kernel.reduction is not None and kernel.reduction.joining == "pairwise"
    is_job = threads > 1 and (sums or kernel.reduction is None)
    if not (is_job or _is_worthwhile(kernel, sums)) or not all(_can_compile(kernel, node) for node in kernel.nodes):
        return None
    found: dict[tuple[int, DType], int] = {}

    def argument(arg: int, wanted: DType) -> int:
        if arg >= 0:
            return arg
        load = kernel.loads[~arg]
        return ~found.setdefault((~arg, wanted if isinstance(load, Scalar) else load.dtype), len(found))

    nodes = tuple([node._replace(args=tuple(map(argument, node.args, node.loop))) for node in kernel.nodes])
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
    outputs = tuple([(node, _motion(access)) for node, access in kernel.outputs])
    reduced = kernel.reduction.node if kernel.reduction else None
    tiles = shared_tiles(kernel, threads, is_job)
    block = () if isinstance(kernel, Part) and kernel.is_sliver else _block(kernel.lengths, tiles)
    packing = tuple([_packing(each, block) for each in strides if block])
    signature = Signature(len(kernel.lengths), tuple(inputs), nodes, outputs, reduced, sums, updated, block, packing)
    return Binding(
        order_for(signature, len(nodes) + len(inputs), len(tiles)),
        signature,
        sources,
        integers,
        [access.offset for _, access in kernel.outputs],
        struct.Struct("=" + "".join(formats) + "Q" * len(outputs)).pack,
        np.array(strides, np.int64).tobytes(),
        np.array(tiles, np.int64),
        [] if reduced is None or sums else [math.prod(extent_of(tile)) for tile in tiles],
        _is_huge(kernel),
    )


def arguments(
    binding: Binding, registers: list[Component], outputs: Sequence[Array], sums: Array = _NO_SUMS
) -> bytes | None:
    """`None` for operands that NumPy treats in its own ways. It may compare an int exactly, or round it twice."""
    for register in binding.integers:
        if abs(int(registers[register])) > _EXACT_INTEGERS:
            return None
    words = [word_at(id(binding.tiles) + DATA).value, len(sums) and word_at(id(sums) + DATA).value, 0]
    for register, offset in binding.sources:
        value = registers[register]
        if offset is None:
            words.append(value)
        elif value.flags.aligned:  # NumPy's loops insist.
            words.append(word_at(id(value) + DATA).value + offset)
        else:
            return None
    for array, offset in zip(outputs, binding.offsets):
        words.append(word_at(id(array) + DATA).value + offset)
    if binding.is_huge:
        unit = ALIGNMENT if binding.signature.loops == 1 else 8  # Rows find their own alignment.
        words[Header.STREAMS] = not any([address % unit for address in words[len(words) - len(outputs) :]])
    try:
        return binding.pack(*words) + binding.strides
    except (struct.error, OverflowError, TypeError):  # A scalar does not fit its dtype.
        return None


def stands(code: Code, raised: int, flags: set[str]) -> bool:
    """Add what machine code returned to `flags`, unless its results are void."""
    if raised > 0:
        for name, bit in code.flag_bits.items():
            if raised & bit:
                flags.add(name)
    return raised >= 0


def run_tiles(code: Code, args: bytes, count: int, scratch_bytes: int, crew: Crew | None) -> int:
    """What machine code returns for all its tiles, OR-ed."""
    if crew is None:
        return code.function(args, 0, count, _own.scratch.reserve(scratch_bytes))
    return crew.run(code.address, args, count, scratch_bytes)


def run_native(
    code: Code, binding: Binding, registers: list[Component], outputs: list[Array], crew: Crew | None, flags: set[str]
) -> Partials | None:
    """As `run_blocked` in one call, adding what was raised to `flags`. `None` if these operands need that renderer."""
    signature, count = binding.signature, len(binding.tiles)
    sums = np.empty(count, signature.nodes[signature.reduced or 0].dtype) if signature.sums else _NO_SUMS
    if (args := arguments(binding, registers, outputs, sums)) is None:
        return None
    return sums if stands(code, run_tiles(code, args, count, code.scratch_bytes, crew), flags) else None


def run_reducing(
    code: Code,
    kernel: Kernel,
    binding: Binding,
    registers: list[Component],
    outputs: list[Array],
    team: Team,
    flags: set[str],
) -> Partials | None:
    """`run_native` for a kernel that leaves each tile's values for NumPy to reduce."""
    if (args := arguments(binding, registers, outputs)) is None:
        return None
    dtype, raised = kernel.nodes[binding.signature.reduced or 0].dtype, set[int]()
    size = ALIGNMENT + code.scratch_bytes + max(binding.sizes) * dtype.itemsize

    def task(run: range) -> list[Component]:
        scratch, partials = team.allocate((size,), np.dtype(np.uint8)), []
        address = word_at(id(scratch) + DATA).value
        skip = -address % ALIGNMENT
        for tile in run:
            raised.add(code.function(args, tile, tile + 1, address + skip))
            values = np.ndarray(binding.sizes[tile], dtype, scratch, skip + code.scratch_bytes)
            partials.append(reduce_tile(kernel, values))
        return partials

    with collecting(flags):
        partials = map_runs(team, task, len(binding.sizes))
    return partials if all([stands(code, each, flags) for each in raised]) else None
