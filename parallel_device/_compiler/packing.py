"""Copying short rows to and from flat buffers, in LLVM IR, so that one vector loop can run across many rows."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from .._program.types import DType, Shape
from .elements import WORD, advance, counting, read, splat, stored_type
from .native import Motion
from .pool import ALIGNMENT


class Rows(NamedTuple):
    """Some rows of an array, and the buffer in which they follow each other without gaps."""

    start: ir.Value
    strides: Sequence[ir.Value]
    """Of all the kernel's loops."""
    dtype: DType
    motion: Motion
    buffer: ir.Value
    count: ir.Value
    block: Shape
    """The shape of a row."""


@contextlib.contextmanager
def _each_run(out: ir.IRBuilder, rows: Rows) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Where each run of the innermost loop starts: in the array, and in the buffer."""
    spread, flat, lengths = rows.start, rows.buffer, [rows.count, *map(WORD, rows.block[:-1])]
    with contextlib.ExitStack() as loops:
        for depth, (length, stride) in enumerate(zip(lengths, rows.strides[-len(rows.block) - 1 :])):
            index = loops.enter_context(counting(out, WORD(0), length))
            spread = advance(out, spread, out.mul(index, stride))
            flat = advance(out, flat, out.mul(index, WORD(math.prod(rows.block[depth:]) * rows.dtype.itemsize)))
        yield spread, flat


def _pieces(out: ir.IRBuilder, rows: Rows) -> Iterator[tuple[ir.Value, ir.Value, ir.Type]]:
    """What a run is copied in: the offset of each piece in the array and in the buffer, and its type."""
    kind, width, size = stored_type(rows.dtype), rows.block[-1], rows.dtype.itemsize
    if rows.motion is not Motion.DENSE:
        yield from [(out.mul(WORD(each), rows.strides[-1]), WORD(each * size), kind) for each in range(width)]
        return
    lanes = min(1 << (width.bit_length() - 1), ALIGNMENT // size)
    for first in range(0, width, lanes):
        offset = WORD(min(first, width - lanes) * size)  # The last piece overlaps the one before.
        yield offset, offset, ir.VectorType(kind, lanes)


def pack(out: ir.IRBuilder, rows: Rows) -> None:
    """It may write up to `ALIGNMENT` bytes past the last row."""
    with _each_run(out, rows) as (spread, flat):
        if rows.motion is Motion.CONSTANT:
            width = rows.block[-1]
            lanes = min(1 << (width - 1).bit_length(), ALIGNMENT // rows.dtype.itemsize)
            vector = splat(out, read(out, spread, 0, stored_type(rows.dtype)), lanes)
            for first in range(0, width, lanes):
                out.store(vector, advance(out, flat, first * rows.dtype.itemsize), align=1)
            return
        for source, target, kind in _pieces(out, rows):
            out.store(read(out, advance(out, spread, source), 0, kind), advance(out, flat, target), align=1)


def unpack(out: ir.IRBuilder, rows: Rows) -> None:
    with _each_run(out, rows) as (spread, flat):
        for target, source, kind in _pieces(out, rows):
            out.store(read(out, advance(out, flat, source), 0, kind), advance(out, spread, target), align=1)
