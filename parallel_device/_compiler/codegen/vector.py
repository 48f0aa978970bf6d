"""Vector loops, in LLVM IR. The body is written once, and also serves the last step, which may be short.

The spare lanes of a short step repeat its last element, so that they raise no flag of their own. Short rows are
packed into flat buffers, so that one loop can run across many of them.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from ..._ir.types import DType, Shape
from ..._runtime.buffer_pool import ALIGNMENT
from ..launch.native import Motion
from .scalar import INT, POINTER, WORD, advance, counting, declare, least, name_of, read, splat, stored_type


class Strided(NamedTuple):
    """The elements that a loop visits in one array."""

    start: ir.Value
    dtype: DType
    stride: ir.Value | None = None
    """The stride in bytes, or `None` if the elements are adjacent."""
    is_padded: bool = False
    """Its memory goes on to the end of the last vector, and spare lanes are stored like the others."""


def _each(store: Callable[[Strided, ir.Value], None], pairs: Sequence[tuple[Strided, ir.Value]]) -> None:
    for pair in pairs:
        store(*pair)


class VectorStep:
    """Emits the loads and stores of one iteration of a vector loop."""

    def __init__(self, out: ir.IRBuilder, lanes: int, index: ir.Value, length: ir.Value) -> None:
        self._out, self._lanes, self._index = out, lanes, index
        self._left = out.sub(length, index)
        self._is_whole = out.icmp_signed(">=", self._left, WORD(lanes))

    def load_whole(self, run: Strided) -> ir.Value:
        if run.stride is not None:
            return self._gather(run, WORD)
        return read(self._out, self._address(run), 0, self._type(run))

    def store_whole(self, run: Strided, value: ir.Value) -> None:
        if run.stride is not None:
            self._scatter(run, value, WORD)
        else:
            self._out.store(value, self._address(run), align=1)

    def load(self, runs: Sequence[Strided]) -> list[ir.Value]:
        out, sides = self._out, []
        with out.if_else(self._is_whole, likely=True) as branches:
            for branch, load in zip(branches, (self.load_whole, self._load_short)):
                with branch:
                    sides.append((list(map(load, runs)), out.block))
        joined = [out.phi(self._type(run)) for run in runs]
        for values, block in sides:
            for phi, value in zip(joined, values):
                phi.add_incoming(value, block)
        return joined

    def store(self, pairs: Sequence[tuple[Strided, ir.Value]], streams: ir.Value | None) -> None:
        """Store each vector in its run. If `streams` is true, the runs are aligned, and stores bypass the cache."""
        out = self._out
        with out.if_else(self._is_whole, likely=True) as (whole, short):
            with whole:
                if streams is None:
                    _each(self.store_whole, pairs)
                else:
                    with out.if_else(streams) as (streamed, cached):
                        with streamed:
                            _each(self._stream, pairs)
                        with cached:
                            _each(self.store_whole, pairs)
            with short:
                _each(self._store_short, pairs)

    def prefetch(self, run: Strided, distance: int) -> None:
        """Ask for the elements that lie `distance` further on. It is harmless if there are none."""
        out, size = self._out, run.dtype.itemsize
        function = declare(out.module, "llvm.prefetch.p0", ir.VoidType(), POINTER, INT, INT, INT)
        for offset in range(0, self._lanes * size, ALIGNMENT):
            out.call(function, [advance(out, self._address(run), distance * size + offset), INT(0), INT(2), INT(1)])

    def _type(self, run: Strided) -> ir.Type:
        return ir.VectorType(stored_type(run.dtype), self._lanes)

    def _address(self, run: Strided, lane: ir.Value | None = None) -> ir.Value:
        out, stride = self._out, run.stride or WORD(run.dtype.itemsize)
        first = advance(out, run.start, out.mul(self._index, stride))
        return first if lane is None else advance(out, first, out.mul(lane, stride))

    def _clamped(self, lane: int) -> ir.Value:
        return least(self._out, WORD(lane), self._out.sub(self._left, WORD(1)))

    def _mask(self) -> ir.Value:
        out, kind = self._out, ir.VectorType(INT, self._lanes)
        left = splat(out, out.trunc(self._left, INT), self._lanes)
        return out.icmp_signed("<", kind(list(range(self._lanes))), left)

    def _gather(self, run: Strided, place: Callable[[int], ir.Value]) -> ir.Value:
        """Load a vector lane by lane: on most processors, that beats the gather instruction."""
        out, vector = self._out, self._type(run)(ir.Undefined)
        for lane in range(self._lanes):
            element = read(out, self._address(run, place(lane)), 0, stored_type(run.dtype))
            vector = out.insert_element(vector, element, INT(lane))
        return vector

    def _scatter(self, run: Strided, value: ir.Value, place: Callable[[int], ir.Value]) -> None:
        for lane in range(self._lanes):
            self._out.store(self._out.extract_element(value, INT(lane)), self._address(run, place(lane)), align=1)

    def _masked(self, name: str, result: ir.Type, kind: ir.Type, *args: ir.Value) -> ir.Value:
        function = declare(self._out.module, f"llvm.masked.{name}.{name_of(kind)}.p0", result, *[a.type for a in args])
        return self._out.call(function, args)

    def _load_short(self, run: Strided) -> ir.Value:
        if run.stride is not None:
            return self._gather(run, self._clamped)
        out, kind = self._out, self._type(run)
        last = read(out, self._address(run, out.sub(self._left, WORD(1))), 0, kind.element)
        return self._masked("load", kind, kind, self._address(run), INT(1), self._mask(), splat(out, last, self._lanes))

    def _store_short(self, run: Strided, value: ir.Value) -> None:
        if run.stride is not None:
            self._scatter(run, value, self._clamped)
        else:
            self._masked("store", ir.VoidType(), value.type, value, self._address(run), INT(1), self._mask())

    def _stream(self, run: Strided, value: ir.Value) -> None:
        out = self._out
        stored = out.store(value, self._address(run), align=min(self._lanes * run.dtype.itemsize, ALIGNMENT))
        stored.set_metadata("nontemporal", out.module.add_metadata([INT(1)]))


class Rows(NamedTuple):
    """Some rows of an array, and the buffer in which they follow each other without gaps."""

    start: ir.Value
    strides: Sequence[ir.Value]
    """The array's strides in all the kernel's loops."""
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
    """Copy rows into their buffer. This may write up to `ALIGNMENT` bytes past the last row."""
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
