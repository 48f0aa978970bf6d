"""Vector loops, in LLVM IR. The body is written once, and also serves the last step, which may be short.

The spare lanes of a short step repeat its last element, so that they raise no flag of their own.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from .._program.types import DType
from .elements import INT, POINTER, WORD, advance, counting, declare, least, name_of, read, splat, stored_type
from .pool import ALIGNMENT


class Run(NamedTuple):
    """The elements that a loop visits in one array."""

    start: ir.Value
    dtype: DType
    stride: ir.Value | None = None
    """In bytes, unless they are adjacent."""
    is_padded: bool = False
    """Its memory goes on to the end of the last vector, and spare lanes are stored like the others."""


def _each(store: Callable[[Run, ir.Value], None], pairs: Sequence[tuple[Run, ir.Value]]) -> None:
    for pair in pairs:
        store(*pair)


class Step:
    """One turn of a vector loop."""

    def __init__(self, out: ir.IRBuilder, lanes: int, index: ir.Value, length: ir.Value) -> None:
        self._out, self._lanes, self._index = out, lanes, index
        self._left = out.sub(length, index)
        self._is_whole = out.icmp_signed(">=", self._left, WORD(lanes))

    def load_whole(self, run: Run) -> ir.Value:
        if run.stride is not None:
            return self._gather(run, WORD)
        return read(self._out, self._address(run), 0, self._type(run))

    def store_whole(self, run: Run, value: ir.Value) -> None:
        if run.stride is not None:
            self._scatter(run, value, WORD)
        else:
            self._out.store(value, self._address(run), align=1)

    def load(self, runs: Sequence[Run]) -> list[ir.Value]:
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

    def store(self, pairs: Sequence[tuple[Run, ir.Value]], streams: ir.Value | None) -> None:
        """If `streams` is true, the runs are aligned, and are written past the cache."""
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

    def prefetch(self, run: Run, distance: int) -> None:
        """Ask for the elements that lie `distance` further on. It is harmless if there are none."""
        out, size = self._out, run.dtype.itemsize
        function = declare(out.module, "llvm.prefetch.p0", ir.VoidType(), POINTER, INT, INT, INT)
        for offset in range(0, self._lanes * size, ALIGNMENT):
            out.call(function, [advance(out, self._address(run), distance * size + offset), INT(0), INT(2), INT(1)])

    def _type(self, run: Run) -> ir.Type:
        return ir.VectorType(stored_type(run.dtype), self._lanes)

    def _address(self, run: Run, lane: ir.Value | None = None) -> ir.Value:
        out, stride = self._out, run.stride or WORD(run.dtype.itemsize)
        first = advance(out, run.start, out.mul(self._index, stride))
        return first if lane is None else advance(out, first, out.mul(lane, stride))

    def _clamped(self, lane: int) -> ir.Value:
        return least(self._out, WORD(lane), self._out.sub(self._left, WORD(1)))

    def _mask(self) -> ir.Value:
        out, kind = self._out, ir.VectorType(INT, self._lanes)
        left = splat(out, out.trunc(self._left, INT), self._lanes)
        return out.icmp_signed("<", kind(list(range(self._lanes))), left)

    def _gather(self, run: Run, place: Callable[[int], ir.Value]) -> ir.Value:
        """One load for each lane: on most processors, that beats the gather instruction."""
        out, vector = self._out, self._type(run)(ir.Undefined)
        for lane in range(self._lanes):
            element = read(out, self._address(run, place(lane)), 0, stored_type(run.dtype))
            vector = out.insert_element(vector, element, INT(lane))
        return vector

    def _scatter(self, run: Run, value: ir.Value, place: Callable[[int], ir.Value]) -> None:
        for lane in range(self._lanes):
            self._out.store(self._out.extract_element(value, INT(lane)), self._address(run, place(lane)), align=1)

    def _masked(self, name: str, result: ir.Type, kind: ir.Type, *args: ir.Value) -> ir.Value:
        function = declare(self._out.module, f"llvm.masked.{name}.{name_of(kind)}.p0", result, *[a.type for a in args])
        return self._out.call(function, args)

    def _load_short(self, run: Run) -> ir.Value:
        if run.stride is not None:
            return self._gather(run, self._clamped)
        out, kind = self._out, self._type(run)
        last = read(out, self._address(run, out.sub(self._left, WORD(1))), 0, kind.element)
        return self._masked("load", kind, kind, self._address(run), INT(1), self._mask(), splat(out, last, self._lanes))

    def _store_short(self, run: Run, value: ir.Value) -> None:
        if run.stride is not None:
            self._scatter(run, value, self._clamped)
        else:
            self._masked("store", ir.VoidType(), value.type, value, self._address(run), INT(1), self._mask())

    def _stream(self, run: Run, value: ir.Value) -> None:
        out = self._out
        stored = out.store(value, self._address(run), align=min(self._lanes * run.dtype.itemsize, ALIGNMENT))
        stored.set_metadata("nontemporal", out.module.add_metadata([INT(1)]))


@contextlib.contextmanager
def stepping(out: ir.IRBuilder, lanes: int, length: ir.Value) -> Iterator[Step]:
    """A loop over at least one element."""
    with counting(out, WORD(0), length, WORD(lanes)) as index:
        yield Step(out, lanes, index, length)
