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
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._program.types import Array, Component, DType
from .blocked import Allocate
from .kernel import Access, Kernel, Node, Scalar, is_primitive, ufunc_of
from .pool import ALIGNMENT
from .tiles import extent_of, reduce_tile

STREAMED_BYTES = 2**24
"""A kernel that touches this much evicts its own output, so it may as well skip the read that each store costs."""

_EXACT_INTEGERS = 2**53


class Header(enum.IntEnum):
    TILES = 0
    """The address of `Kernel.tiles`, as 64-bit integers."""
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


class Signature(NamedTuple):
    """All that machine code depends on: a kernel without its lengths, strides and scalars."""

    loops: int
    inputs: tuple[tuple[DType, Motion], ...]
    nodes: tuple[Node, ...]
    """Their arguments name `inputs`, in which a scalar appears once for each dtype that it is converted to."""
    outputs: tuple[tuple[int, Motion], ...]
    reduced: int | None
    """The node that is summed, or whose values for one tile are left in scratch after `Code.scratch_bytes`."""
    sums: bool


class Code(NamedTuple):
    function: Callable[[bytes, int, int, int], int]
    scratch_bytes: int
    flag_bits: dict[str, int]
    """The bit that `function` returns for each name of ``np.errstate``."""
    owner: object
    """The machine code is freed with this."""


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


def _is_worthwhile(kernel: Kernel, sums: bool) -> bool:
    """On one flat call, or on calls alone, NumPy's loops are as good as ours."""
    if len(kernel.nodes) == 1 and len(kernel.lengths) == 1 and not sums and kernel.nodes[0].function is not np.where:
        return False
    return any(node.term is not None for node in kernel.nodes)


def _can_compile(kernel: Kernel, node: Node) -> bool:
    dtypes = [each for each in (*map(kernel.dtype_of, node.args), *node.loop, node.dtype) if not isinstance(each, type)]
    return all(map(is_primitive, dtypes)) and (node.term or numpy_loop(node)) is not None


class Binding(NamedTuple):
    """What every launch of one kernel passes alike."""

    signature: Signature
    sources: list[tuple[int, DType, int | None]]
    """For each input: the load behind it, its dtype, and its offset unless it is a scalar."""
    strides: bytes
    tiles: Array
    is_huge: bool


@functools.lru_cache(maxsize=512)
def bind(kernel: Kernel) -> Binding | None:
    """`None` if the kernel is better left to the NumPy renderer."""
    sums = kernel.reduction is not None and kernel.reduction.joining == "pairwise"
    if not _is_worthwhile(kernel, sums) or not all(_can_compile(kernel, node) for node in kernel.nodes):
        return None
    found: dict[tuple[int, DType], int] = {}

    def argument(arg: int, wanted: DType) -> int:
        if arg >= 0:
            return arg
        load = kernel.loads[~arg]
        return ~found.setdefault((~arg, wanted if isinstance(load, Scalar) else load.dtype), len(found))

    nodes = tuple([node._replace(args=tuple(map(argument, node.args, node.loop))) for node in kernel.nodes])
    inputs, sources, strides = [], [], []
    for position, dtype in found:
        load = kernel.loads[position]
        inputs.append((dtype, Motion.SCALAR if isinstance(load, Scalar) else _motion(load)))
        sources.append((position, dtype, None if isinstance(load, Scalar) else load.offset))
        strides.append((0,) * len(kernel.lengths) if isinstance(load, Scalar) else load.strides)
    strides += [access.strides for _, access in kernel.outputs]
    outputs = tuple([(node, _motion(access)) for node, access in kernel.outputs])
    reduced = kernel.reduction.node if kernel.reduction else None
    moving = [dtype for dtype, motion in inputs if motion in (Motion.DENSE, Motion.STRIDED)]
    touched = sum(dtype.itemsize for dtype in moving + [access.dtype for _, access in kernel.outputs])
    return Binding(
        Signature(len(kernel.lengths), tuple(inputs), nodes, outputs, reduced, sums),
        sources,
        np.array(strides, np.int64).tobytes(),
        np.array(kernel.tiles, np.int64),
        touched * math.prod(kernel.shape) >= STREAMED_BYTES,
    )


def _scalar_word(value: Component, dtype: DType) -> bytes | None:
    """`None` for an int that NumPy treats in its own ways: it may compare it exactly, wrap it or round it twice."""
    if type(value) is int and dtype.kind == "f" and abs(value) > _EXACT_INTEGERS:
        return None
    try:
        return np.array(value, dtype).tobytes().ljust(8, b"\0")
    except OverflowError:
        return None


_word = struct.Struct("Q").pack


def _arguments(binding: Binding, loads: Sequence[Component], targets: Sequence[int], sums: Array) -> bytes | None:
    streams = binding.is_huge and not any(address % ALIGNMENT for address in targets)
    words = [_word(binding.tiles.ctypes.data), _word(sums.ctypes.data), _word(streams)]
    for position, dtype, offset in binding.sources:
        value = loads[position]
        if offset is None:
            word = _scalar_word(value, dtype)
        else:
            word = _word(value.ctypes.data + offset) if value.flags.aligned else None  # NumPy's loops insist.
        if word is None:
            return None
        words.append(word)
    return b"".join([*words, *map(_word, targets), binding.strides])


def run_native(
    code: Code,
    kernel: Kernel,
    loads: Sequence[Component],
    outputs: Sequence[Array],
    span: range,
    allocate: Allocate,
    flags: set[str],
) -> list[Component] | None:
    """As `run_blocked`, adding what was raised to `flags`. `None` if these operands need that renderer."""
    binding = bind(kernel)
    assert binding is not None
    reduced, sums = binding.signature.reduced, binding.signature.sums
    dtype = kernel.nodes[reduced or 0].dtype
    totals = np.empty(len(kernel.tiles) if sums else 0, dtype)
    targets = [array.ctypes.data + access.offset for array, (_, access) in zip(outputs, kernel.outputs)]
    if (args := _arguments(binding, loads, targets, totals)) is None:
        return None
    sizes = [] if reduced is None or sums else [math.prod(extent_of(kernel.tiles[tile])) for tile in span]
    scratch = allocate((ALIGNMENT + code.scratch_bytes + max(sizes, default=0) * dtype.itemsize,), np.dtype(np.uint8))
    address = scratch.ctypes.data
    skip = -address % ALIGNMENT
    raised = 0 if sizes else code.function(args, span.start, span.stop, address + skip)
    partials = list(totals[span.start : span.stop])
    for tile, size in zip(span, sizes):
        raised |= code.function(args, tile, tile + 1, address + skip)
        partials.append(reduce_tile(kernel, np.ndarray(size, dtype, scratch, skip + code.scratch_bytes)))
    if raised < 0:
        return None
    flags.update([name for name, bit in code.flag_bits.items() if raised & bit])
    return partials
