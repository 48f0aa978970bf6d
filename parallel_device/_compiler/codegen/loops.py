"""The loop nests of a kernel, in LLVM IR.

A tile is computed in *chunks*. For each, every loop nest runs in turn: one vector loop over some formulas,
then NumPy's own loops for expressions that have none. Values cross between loop nests in chunk-sized scratch buffers.
Short rows are packed into such buffers first, so that the vector loops run across them.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from ..._ir.types import DType
from ..._runtime.buffer_pool import ALIGNMENT
from ..launch.native import Header, Motion, Packing, Signature
from . import scalar
from .loop_plan import BUFFER_BYTES, LoopPlan, Value
from .scalar import INT, POINTER, WORD, advance, counting, declare, least, read, stored_type, variable
from .vector import Rows, Strided, VectorStep, pack, unpack

_EVERYTHING = 2**62
_MOST_HELD = 12
"""A loop nest with more scalars than this reads each where it is used, because they would not stay in registers."""
_WIDE = '"prefer-vector-width"="512"', '"min-legal-vector-width"="512"'
"""On Intel's cores, LLVM would leave half of each AVX-512 register unused. Other targets ignore this."""
_MISFIT = -(2**31)
"""The bit of a digest that says that a float did not fit the integer that it was cast to."""
_NUMPY_LOOP = ir.FunctionType(ir.VoidType(), [POINTER] * 4)

# Scratch starts with the flags raised so far and a digest. Then come the arguments of a NumPy loop, and the buffers.
_FLAGS, _DIGEST, _CALL, _BUFFERS = 0, 4, 64, 256

_Span = tuple[ir.Value, ir.Value]
_Located = dict[int, tuple[ir.Value, list[ir.Value]]]
"""For each array, by place: the address of one element, and the strides."""


def _define(module: ir.Module, name: str, result: ir.Type, parameters: Sequence[ir.Type]) -> ir.IRBuilder:
    function = declare(module, name, result, *parameters)
    function.linkage = "" if name == "kernel" else "internal"
    set.update(function.attributes, _WIDE)  # llvmlite's own `add` knows no attribute that has a value.
    return ir.IRBuilder(function.append_basic_block())


def _buffer(out: ir.IRBuilder, scratch: ir.Value, number: int) -> ir.Value:
    return advance(out, scratch, _BUFFERS + number * BUFFER_BYTES)


def _collect_flags(out: ir.IRBuilder, scratch: ir.Value) -> ir.Value:
    """Add the flags to those in scratch, and return them all. NumPy's loops may clear them, so this precedes each."""
    flags = out.or_(read(out, scratch, _FLAGS, INT), scalar.raised_flags(out))
    out.store(flags, scratch, align=1)
    return flags


@contextlib.contextmanager
def _aligned_parts(
    out: ir.IRBuilder, run: Strided, length: ir.Value, streams: ir.Value
) -> Iterator[tuple[ir.Value, ...]]:
    """A loop over a run's start and its aligned rest: the first element of each, its length, and whether it streams."""
    gap = out.udiv(out.and_(out.neg(out.ptrtoint(run.start, WORD)), WORD(ALIGNMENT - 1)), WORD(run.dtype.itemsize))
    head = out.select(streams, least(out, gap, length), WORD(0))
    with counting(out, WORD(0), WORD(2)) as part:
        is_rest = out.trunc(part, ir.IntType(1))
        count = out.select(is_rest, out.sub(length, head), head)
        with out.if_then(out.icmp_signed(">", count, WORD(0))):
            yield out.select(is_rest, head, WORD(0)), count, out.and_(streams, is_rest)


class _Store(NamedTuple):
    value: Value
    run: Strided


class _LoopNest:
    """Writes one vector loop."""

    def __init__(
        self, out: ir.IRBuilder, plan: LoopPlan, number: int, run_of: Callable[[Value | int], Strided]
    ) -> None:
        self._out, self._plan, self._run_of = out, plan, run_of
        self._positions = [
            at for at, nest in enumerate(plan.nest_of) if nest == number and plan.formulas[at] is not None
        ]
        self._values: dict[int, ir.Value] = {}
        self._unused: dict[int, ir.Value] = {}
        """The results that LLVM could skip, which would lose the flags that NumPy raises."""

    def write(self, length: ir.Value, stores: list[_Store], digest: ir.Value, streams: ir.Value | None) -> None:
        """Emit the loop. Bits of the unused results are OR-ed into `digest`, so that LLVM must compute them."""
        plan, self._digest = self._plan, digest
        if not (self._positions or stores):
            return
        args = [*[arg for at in self._positions for arg in plan.exprs[at].args], *[arg for (arg, _), _ in stores]]
        read_here = [arg for arg in dict.fromkeys(args) if arg not in self._positions]
        fixed = [arg for arg in read_here if arg < 0 and plan.motion_of(~arg) in (Motion.SCALAR, Motion.CONSTANT)]
        self._runs = {arg: self._run_of(~arg if arg < 0 else (arg, plan.dtype_of(arg))) for arg in read_here}
        self._fixed = set(fixed)
        for arg in fixed if len(fixed) <= _MOST_HELD else ():
            self._values[arg] = self._load(arg)
        with counting(self._out, WORD(0), length, WORD(plan.lanes)) as index:
            step = self._step = VectorStep(self._out, plan.lanes, index, length)
            ragged = [arg for arg in read_here if arg not in self._fixed and not self._runs[arg].is_padded]
            for arg, value in zip(ragged, step.load([self._runs[arg] for arg in ragged])):
                self._values[arg] = scalar.from_stored(self._out, value, plan.dtype_of(arg))
                if plan.calls and arg < 0 and ~arg not in plan.packed and self._runs[arg].stride is None:
                    step.prefetch(self._runs[arg], plan.chunk)  # It arrives while the other nests run.
            self._compute([store for store in stores if store.run.is_padded])
            self._note_unused(stores)
            step.store([(store.run, self._to_store(store)) for store in stores if not store.run.is_padded], streams)

    def _compute(self, stores: list[_Store]) -> None:
        """Emit the formulas, with each of `stores` as early as it can be, to free a register."""
        out, plan = self._out, self._plan
        due: dict[int | None, list[_Store]] = {}
        for store in stores:
            due.setdefault(store.value[0] if store.value[0] in self._positions else None, []).append(store)
        for position in [None, *self._positions]:
            if position is not None and (formula := plan.formulas[position]) is not None:
                expr = plan.exprs[position]
                result = scalar.emit(out, formula, list(map(self._value_of, expr.args, expr.loop)), expr.loop[-2])
                self._values[position] = scalar.convert(out, result, expr.loop[-1], expr.dtype)
                if expr.dtype.kind == "f":
                    self._unused[position] = self._values[position]
                    for arg in expr.args if scalar.needs_every_argument(formula) else ():
                        self._unused.pop(arg, None)
            for store in due.get(position, ()):
                self._step.store_whole(store.run, self._to_store(store))

    def _load(self, arg: int) -> ir.Value:
        out, run = self._out, self._runs[arg]
        if arg in self._fixed:
            vector = scalar.splat(out, read(out, run.start, 0, stored_type(run.dtype)), self._plan.lanes)
        else:
            vector = self._step.load_whole(run)
        return scalar.from_stored(out, vector, run.dtype)

    def _value_of(self, arg: int, wanted: DType) -> ir.Value:
        out, dtype = self._out, self._plan.dtype_of(arg)
        value = self._values[arg] if arg in self._values else self._load(arg)
        if dtype.kind == "f" and wanted.kind in "iu":
            fits, kind = scalar.fits(out, value, wanted), scalar.like(value, INT)
            self._note(out.select(fits, kind(0), kind(_MISFIT)))
            value = out.select(fits, value, value.type(0))
        return scalar.convert(out, value, dtype, wanted)

    def _to_store(self, store: _Store) -> ir.Value:
        return scalar.to_stored(self._out, self._value_of(*store.value), store.value[1])

    def _note(self, bits: ir.Value) -> None:
        self._out.store(self._out.or_(self._out.load(self._digest), bits), self._digest)

    def _note_unused(self, stores: list[_Store]) -> None:
        out, kept = self._out, {arg for (arg, dtype), _ in stores if dtype.kind == "f"}
        for value in [value for position, value in self._unused.items() if position not in kept]:
            bits = out.trunc(scalar.bits_of(out, value), scalar.like(value, INT))
            self._note(out.lshr(bits, bits.type(1)))


class _KernelWriter:
    """Writes the functions of one module."""

    def __init__(self, plan: LoopPlan, module: ir.Module) -> None:
        self._plan, self._signature, self._module = plan, plan.signature, module
        self.scratch_bytes = _BUFFERS + BUFFER_BYTES * len(plan.buffer_of)

    def _locate(self, out: ir.IRBuilder, index: Sequence[ir.Value]) -> _Located:
        """The addresses and strides of the arrays at an index into the outer loops, or into all."""
        args, count, loops = out.function.args[0], len(self._plan.arrays), self._signature.loops
        located = {}
        for place, (_, motion) in enumerate(self._plan.arrays):
            if motion is not Motion.SCALAR:
                strides = [read(out, args, len(Header) + count + place * loops + loop) for loop in range(loops)]
                pointer = read(out, args, len(Header) + place, POINTER)
                for position, stride in zip(index, strides):
                    pointer = advance(out, pointer, out.mul(position, stride))
                located[place] = pointer, strides
        return located

    def _run_of(self, out: ir.IRBuilder, scratch: ir.Value, arrays: _Located, key: Value | int) -> Strided:
        """The start of a chunk, in a value's buffer or at a place."""
        plan = self._plan
        dtype = plan.arrays[key][0] if isinstance(key, int) else key[1]
        if key in plan.buffer_of:
            is_padded = plan.is_flat and not isinstance(key, int) and plan.filled_in[key] is not None
            return Strided(_buffer(out, scratch, plan.buffer_of[key]), dtype, None, is_padded)
        assert isinstance(key, int)
        if key not in arrays:
            return Strided(advance(out, out.function.args[0], len(Header) + key, WORD), dtype, WORD(0))
        pointer, strides = arrays[key]
        return Strided(pointer, dtype, None if plan.motion_of(key) is Motion.DENSE else strides[-1])

    def _stores(self, number: int) -> list[tuple[Value, Value | int]]:
        """The values that a loop nest stores, each with its buffer or place."""
        plan, signature = self._plan, self._signature
        stores: list[tuple[Value, Value | int]] = [(key, key) for key, nest in plan.filled_in.items() if nest == number]
        for place, (expr, _) in enumerate(signature.outputs, len(signature.inputs)):
            is_late = signature.updated is not None and place == len(plan.arrays) - 1  # Any nest may read it.
            if number == (plan.nests - 1 if is_late else plan.first_seen(expr)):
                stores.append(((expr, plan.exprs[expr].dtype), place))
        return stores

    def _write_chunk(
        self, out: ir.IRBuilder, scratch: ir.Value, arrays: _Located, extent: _Span, reduced: ir.Value
    ) -> None:
        """Run every loop nest over some rows and columns. The values of the reduced expression go to `reduced`."""
        plan, (rows, columns) = self._plan, extent
        length = out.mul(rows, columns)
        digest, streams = variable(out, ir.VectorType(INT, plan.lanes)(0)), None
        if plan.can_stream:
            streams = out.trunc(read(out, out.function.args[0], Header.STREAMS.value), ir.IntType(1))

        def run_of(key: Value | int) -> Strided:
            return in_row(self._run_of(out, scratch, arrays, key), key)

        def in_row(run: Strided, key: Value | int | None) -> Strided:
            if plan.is_flat or (isinstance(key, int) and key not in arrays):
                return run
            step = arrays[key][1][-2] if isinstance(key, int) else out.mul(columns, WORD(run.dtype.itemsize))
            start = advance(out, run.start, out.mul(row, step))
            if skipped is not None:
                start = advance(out, start, out.mul(skipped, run.stride or WORD(run.dtype.itemsize)))
            return run._replace(start=start)

        skipped = None

        for number in range(plan.nests):
            with counting(out, WORD(0), WORD(1) if plan.is_flat else rows) as row, contextlib.ExitStack() as parts:
                count = length if plan.is_flat else columns
                if streams is not None and plan.streams_rows:
                    target = run_of(len(plan.arrays) - 1)
                    skipped, count, streams = parts.enter_context(_aligned_parts(out, target, columns, streams))
                stores = [_Store(value, run_of(key)) for value, key in self._stores(number)]
                if (expr := self._signature.reduced) is not None and plan.first_seen(expr) == number:
                    run = Strided(reduced, plan.exprs[expr].dtype)
                    stores.append(_Store((expr, run.dtype), in_row(run, None)))
                _LoopNest(out, plan, number, run_of).write(count, stores, digest, streams)
            for call in [call for call in plan.calls if plan.nest_of[call] == number]:
                values = zip((*plan.exprs[call].args, call), plan.exprs[call].loop)
                keys = [~value[0] if plan.is_passed_directly(*value) else value for value in values]
                self._call_numpy(out, scratch, call, [self._run_of(out, scratch, arrays, key) for key in keys], length)
        bits = out.load(digest)
        or_lanes = declare(out.module, f"llvm.vector.reduce.or.{scalar.name_of(bits.type)}", INT, bits.type)
        total = out.or_(read(out, scratch, _DIGEST // 4, INT), out.call(or_lanes, [bits]))
        out.store(total, advance(out, scratch, _DIGEST), align=1)

    def _call_numpy(
        self, out: ir.IRBuilder, scratch: ir.Value, call: int, runs: list[Strided], length: ir.Value
    ) -> None:
        """Call NumPy's ``loop(char **pointers, npy_intp *length, npy_intp *strides, void *data)``."""
        block = advance(out, scratch, _CALL)
        strides = [run.stride or WORD(run.dtype.itemsize) for run in runs]
        for position, word in enumerate([*[run.start for run in runs], length, *strides]):
            out.store(word, advance(out, block, position, WORD), align=1)
        _collect_flags(out, scratch)
        parts = [advance(out, block, position, WORD) for position in (0, len(runs), len(runs) + 1)]
        loop = scalar.address(out, 2 * call, _NUMPY_LOOP.as_pointer())
        out.call(loop, [*parts, scalar.address(out, 2 * call + 1, POINTER)])

    def _chunk_shape(self, out: ir.IRBuilder, columns: ir.Value) -> _Span:
        """The most rows and columns in a chunk. Short rows share one, so that NumPy's loops get long runs."""
        if not self._plan.calls:
            return WORD(_EVERYTHING), WORD(_EVERYTHING)
        width = WORD(self._plan.chunk)
        return out.udiv(width, least(out, columns, width)), width

    def _reduced_at(self, out: ir.IRBuilder, scratch: ir.Value, done: ir.Value, extent: _Span) -> ir.Value:
        """Where a chunk's values of the reduced expression go, if `done` counts those of the tile so far."""
        before, kind = out.load(done), stored_type(self._plan.exprs[self._signature.reduced or 0].dtype)
        out.store(out.add(before, out.mul(*extent)), done)
        return advance(out, advance(out, scratch, self.scratch_bytes), before, kind)

    def _write_tile(self, out: ir.IRBuilder, scratch: ir.Value, spans: list[_Span]) -> None:
        *outer, (top, bottom), (left, right) = spans if len(spans) > 1 else [(WORD(0), WORD(1)), *spans]
        (height, width), done = self._chunk_shape(out, out.sub(right, left)), variable(out, WORD(0))
        with contextlib.ExitStack() as loops:
            index = [loops.enter_context(counting(out, *span)) for span in outer]
            row = loops.enter_context(counting(out, top, bottom, height))
            column = loops.enter_context(counting(out, left, right, width))
            extent = least(out, out.sub(bottom, row), height), least(out, out.sub(right, column), width)
            arrays = self._locate(out, [*index, row, column][-len(spans) :])
            self._write_chunk(out, scratch, arrays, extent, self._reduced_at(out, scratch, done, extent))

    def _write_short_rows(self, out: ir.IRBuilder, scratch: ir.Value, spans: list[_Span]) -> None:
        plan, signature, block = self._plan, self._signature, self._signature.block
        *outer, (top, bottom) = spans[: -len(block)]
        height, done = WORD(plan.packed_rows()), variable(out, WORD(0))
        outputs = [place for place in plan.packed if place >= len(signature.inputs)]
        repeated = [place for place in plan.packed if signature.packing[place] is Packing.REPEATED]

        def copy(how: Callable[[ir.IRBuilder, Rows], None], places: list[int], at: _Located, rows: ir.Value) -> None:
            for place in places:
                buffer = _buffer(out, scratch, plan.buffer_of[place])
                how(out, Rows(*at[place], *plan.arrays[place], buffer, rows, block))

        with contextlib.ExitStack() as loops:
            index = [loops.enter_context(counting(out, *span)) for span in outer]
            copy(pack, repeated, self._locate(out, index), least(out, out.sub(bottom, top), height))
            row = loops.enter_context(counting(out, top, bottom, height))
            arrays, rows = self._locate(out, [*index, row]), least(out, out.sub(bottom, row), height)
            copy(pack, [place for place in plan.packed if place not in outputs + repeated], arrays, rows)
            extent = rows, WORD(math.prod(block))
            self._write_chunk(out, scratch, arrays, extent, self._reduced_at(out, scratch, done, extent))
            copy(unpack, outputs, arrays, rows)

    def write_entry(self) -> None:
        module, loops = self._module, self._signature.loops
        out = _define(module, "kernel", INT, [POINTER, WORD, WORD, POINTER])
        args, first_tile, end_tile, scratch = out.function.args
        scalar.clear_flags(out)
        out.store(WORD(0), scratch, align=1)
        with counting(out, first_tile, end_tile) as tile:
            bounds = advance(out, read(out, args, Header.TILES.value, POINTER), out.mul(tile, WORD(2 * loops)), WORD)
            spans = [(read(out, bounds, 2 * loop), read(out, bounds, 2 * loop + 1)) for loop in range(loops)]
            if self._signature.block:
                self._write_short_rows(out, scratch, spans)
            else:
                self._write_tile(out, scratch, spans)
        if self._plan.can_stream and module.triple.startswith("x86"):
            # No plain fence orders non-temporal stores there.
            out.call(declare(module, "llvm.x86.sse.sfence", ir.VoidType()), [])
        elif self._plan.can_stream:
            out.fence("seq_cst")
        out.ret(out.or_(_collect_flags(out, scratch), out.and_(read(out, scratch, _DIGEST // 4, INT), INT(_MISFIT))))


def module_of(signature: Signature, triple: str, register_bytes: int) -> tuple[ir.Module, int]:
    """A module with the function ``kernel``, and the bytes of scratch that it needs."""
    module = ir.Module(context=ir.Context())
    module.triple = triple
    scalar.declare_addresses(module, 2 * len(signature.exprs))  # For each: NumPy's loop, and the data to pass it.
    writer = _KernelWriter(LoopPlan(signature, register_bytes), module)
    writer.write_entry()
    return module, writer.scratch_bytes
