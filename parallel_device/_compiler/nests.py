"""The loop nests of a kernel, in LLVM IR.

A tile is computed in *chunks*. For each, every *nest* runs in turn: one vector loop over some nodes' formulas,
then NumPy's own loops for the nodes that have none. Values cross between nests in chunk-sized buffers in scratch.
Short rows are packed into such buffers first, so that the vector loops run across them.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from .._program.types import DType
from . import elements
from .elements import INT, POINTER, WORD, advance, counting, declare, least, read, stored_type, type_of, variable
from .lanes import Run, Step, stepping
from .native import Header, Motion, Packing, Signature, numpy_loop
from .packing import Rows, pack, unpack
from .plan import BUFFER_BYTES, Plan, Value
from .pool import ALIGNMENT

_LEAF = 128
"""The longest run that NumPy's pairwise summation does not split."""
_EVERYTHING = 2**62
_MOST_HELD = 12
"""A nest with more scalars than this reads each where it is used, because they would not stay in registers."""
_WIDE = '"prefer-vector-width"="512"', '"min-legal-vector-width"="512"'
"""On Intel's cores, LLVM would leave half of each AVX-512 register unused. Other targets ignore this."""
_MISFIT = -(2**31)
"""In a digest: a float did not fit the integer that it was cast to."""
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
    """NumPy's loops may clear the flags, so they are saved before each."""
    flags = out.or_(read(out, scratch, _FLAGS, INT), elements.raised_flags(out))
    out.store(flags, scratch, align=1)
    return flags


def _pairwise(out: ir.IRBuilder, longest: int, leaf: Callable[[], ir.Value]) -> None:
    """The body of a function of ``(..., start, length)`` that splits its run as NumPy's sum does."""
    *fixed, start, length = out.function.args
    with out.if_then(out.icmp_signed(">", length, WORD(longest))):
        half = out.and_(out.lshr(length, WORD(1)), WORD(-8))
        first = out.call(out.function, [*fixed, start, half])
        out.ret(out.fadd(first, out.call(out.function, [*fixed, out.add(start, half), out.sub(length, half)])))
    out.ret(leaf())


def _sum_leaf(out: ir.IRBuilder, values: ir.Value, length: ir.Value, kind: ir.Type) -> ir.Value:
    """Between 16 and `_LEAF` values, in NumPy's order: eight lanes, a tree over those, then the rest one by one."""
    lanes = ir.VectorType(kind, 8)
    sums = variable(out, read(out, values, 0, lanes))
    with counting(out, WORD(1), out.lshr(length, WORD(3))) as index:
        out.store(out.fadd(out.load(sums), read(out, values, index, lanes)), sums)
    terms = [out.extract_element(out.load(sums), INT(lane)) for lane in range(8)]
    while len(terms) > 1:
        terms = [out.fadd(left, right) for left, right in zip(terms[::2], terms[1::2])]
    total, whole = variable(out, terms[0]), out.and_(length, WORD(-8))
    with out.if_then(out.icmp_signed("<", whole, length)), counting(out, whole, length) as index:
        out.store(out.fadd(out.load(total), read(out, values, index, kind)), total)
    return out.load(total)


@contextlib.contextmanager
def _aligned_parts(out: ir.IRBuilder, run: Run, length: ir.Value, streams: ir.Value) -> Iterator[tuple[ir.Value, ...]]:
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
    run: Run


class _Nest:
    """Writes one vector loop."""

    def __init__(self, out: ir.IRBuilder, plan: Plan, number: int, run_of: Callable[[Value | int], Run]) -> None:
        self._out, self._plan, self._run_of = out, plan, run_of
        self._positions = [at for at, nest in enumerate(plan.nest_of) if nest == number and plan.terms[at] is not None]
        self._values: dict[int, ir.Value] = {}
        self._unused: dict[int, ir.Value] = {}
        """The results that LLVM could skip, which would lose the flags that NumPy raises."""

    def write(self, length: ir.Value, stores: list[_Store], digest: ir.Value, streams: ir.Value | None) -> None:
        """Bits of the unused results are added to `digest`."""
        plan, self._digest = self._plan, digest
        if not (self._positions or stores):
            return
        args = [*[arg for at in self._positions for arg in plan.nodes[at].args], *[arg for (arg, _), _ in stores]]
        read_here = [arg for arg in dict.fromkeys(args) if arg not in self._positions]
        fixed = [arg for arg in read_here if arg < 0 and plan.motion_of(~arg) in (Motion.SCALAR, Motion.CONSTANT)]
        self._runs = {arg: self._run_of(~arg if arg < 0 else (arg, plan.dtype_of(arg))) for arg in read_here}
        self._fixed = set(fixed)
        for arg in fixed if len(fixed) <= _MOST_HELD else ():
            self._values[arg] = self._load(arg)
        with stepping(self._out, plan.lanes, length) as step:
            self._step: Step = step
            ragged = [arg for arg in read_here if arg not in self._fixed and not self._runs[arg].is_padded]
            for arg, value in zip(ragged, step.load([self._runs[arg] for arg in ragged])):
                self._values[arg] = elements.loaded(self._out, value, plan.dtype_of(arg))
                if plan.calls and arg < 0 and ~arg not in plan.packed and self._runs[arg].stride is None:
                    step.prefetch(self._runs[arg], plan.chunk)  # It arrives while the other nests run.
            self._compute([store for store in stores if store.run.is_padded])
            self._note_unused(stores)
            step.store([(store.run, self._to_store(store)) for store in stores if not store.run.is_padded], streams)

    def _compute(self, stores: list[_Store]) -> None:
        """Each of these stores comes as early as it can, to free a register."""
        out, plan = self._out, self._plan
        due: dict[int | None, list[_Store]] = {}
        for store in stores:
            due.setdefault(store.value[0] if store.value[0] in self._positions else None, []).append(store)
        for position in [None, *self._positions]:
            if position is not None and (term := plan.terms[position]) is not None:
                node = plan.nodes[position]
                result = elements.spell(out, term, list(map(self._value_of, node.args, node.loop)), node.loop[-2])
                self._values[position] = elements.convert(out, result, node.loop[-1], node.dtype)
                if node.dtype.kind == "f":
                    self._unused[position] = self._values[position]
                    for arg in node.args if elements.needs_every_argument(term) else ():
                        self._unused.pop(arg, None)
            for store in due.get(position, ()):
                self._step.store_whole(store.run, self._to_store(store))

    def _load(self, arg: int) -> ir.Value:
        out, run = self._out, self._runs[arg]
        if arg in self._fixed:
            vector = elements.splat(out, read(out, run.start, 0, stored_type(run.dtype)), self._plan.lanes)
        else:
            vector = self._step.load_whole(run)
        return elements.loaded(out, vector, run.dtype)

    def _value_of(self, arg: int, wanted: DType) -> ir.Value:
        out, dtype = self._out, self._plan.dtype_of(arg)
        value = self._values[arg] if arg in self._values else self._load(arg)
        if dtype.kind == "f" and wanted.kind in "iu":
            fits, kind = elements.fits(out, value, wanted), elements.like(value, INT)
            self._note(out.select(fits, kind(0), kind(_MISFIT)))
            value = out.select(fits, value, value.type(0))
        return elements.convert(out, value, dtype, wanted)

    def _to_store(self, store: _Store) -> ir.Value:
        return elements.stored(self._out, self._value_of(*store.value), store.value[1])

    def _note(self, bits: ir.Value) -> None:
        self._out.store(self._out.or_(self._out.load(self._digest), bits), self._digest)

    def _note_unused(self, stores: list[_Store]) -> None:
        out, kept = self._out, {arg for (arg, dtype), _ in stores if dtype.kind == "f"}
        for value in [value for position, value in self._unused.items() if position not in kept]:
            bits = out.trunc(elements.bits_of(out, value), elements.like(value, INT))
            self._note(out.lshr(bits, bits.type(1)))


class _Writer:
    """Writes the functions of one module."""

    def __init__(self, plan: Plan, module: ir.Module) -> None:
        self._plan, self._signature, self._module = plan, plan.signature, module
        self.scratch_bytes = _BUFFERS + BUFFER_BYTES * (len(plan.buffer_of) + plan.signature.sums)

    def _locate(self, out: ir.IRBuilder, index: Sequence[ir.Value]) -> _Located:
        """The arrays at an index into the outer loops, or into all."""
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

    def _run_of(self, out: ir.IRBuilder, scratch: ir.Value, arrays: _Located, key: Value | int) -> Run:
        """The start of a chunk, in a value's buffer or at a place."""
        plan = self._plan
        dtype = plan.arrays[key][0] if isinstance(key, int) else key[1]
        if key in plan.buffer_of:
            is_padded = plan.is_flat and not isinstance(key, int) and plan.filled_in[key] is not None
            return Run(_buffer(out, scratch, plan.buffer_of[key]), dtype, None, is_padded)
        assert isinstance(key, int)
        if key not in arrays:
            return Run(advance(out, out.function.args[0], len(Header) + key, WORD), dtype, WORD(0))
        pointer, strides = arrays[key]
        return Run(pointer, dtype, None if plan.motion_of(key) is Motion.DENSE else strides[-1])

    def _stores(self, number: int) -> list[tuple[Value, Value | int]]:
        """What a nest stores, and where."""
        plan, signature = self._plan, self._signature
        stores: list[tuple[Value, Value | int]] = [(key, key) for key, nest in plan.filled_in.items() if nest == number]
        for place, (node, _) in enumerate(signature.outputs, len(signature.inputs)):
            is_late = signature.updated is not None and place == len(plan.arrays) - 1  # Any nest may read it.
            if number == (plan.nests - 1 if is_late else plan.first_seen(node)):
                stores.append(((node, plan.nodes[node].dtype), place))
        return stores

    def _chunk(self, out: ir.IRBuilder, scratch: ir.Value, arrays: _Located, extent: _Span, reduced: ir.Value) -> None:
        """Run every nest over some rows and columns. The values of the reduced node go to `reduced`."""
        plan, (rows, columns) = self._plan, extent
        length = out.mul(rows, columns)
        digest, streams = variable(out, ir.VectorType(INT, plan.lanes)(0)), None
        if plan.can_stream:
            streams = out.trunc(read(out, out.function.args[0], Header.STREAMS.value), ir.IntType(1))

        def run_of(key: Value | int) -> Run:
            return in_row(self._run_of(out, scratch, arrays, key), key)

        def in_row(run: Run, key: Value | int | None) -> Run:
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
                if (node := self._signature.reduced) is not None and plan.first_seen(node) == number:
                    run = Run(reduced, plan.nodes[node].dtype, None, self._signature.sums)
                    stores.append(_Store((node, run.dtype), in_row(run, None)))
                _Nest(out, plan, number, run_of).write(count, stores, digest, streams)
            for call in [call for call in plan.calls if plan.nest_of[call] == number]:
                values = zip((*plan.nodes[call].args, call), plan.nodes[call].loop)
                keys = [~value[0] if plan.is_passed_directly(*value) else value for value in values]
                self._call_numpy(out, scratch, call, [self._run_of(out, scratch, arrays, key) for key in keys], length)
        bits = out.load(digest)
        fold = declare(out.module, f"llvm.vector.reduce.or.{elements.name_of(bits.type)}", INT, bits.type)
        total = out.or_(read(out, scratch, _DIGEST // 4, INT), out.call(fold, [bits]))
        out.store(total, advance(out, scratch, _DIGEST), align=1)

    def _call_numpy(self, out: ir.IRBuilder, scratch: ir.Value, call: int, runs: list[Run], length: ir.Value) -> None:
        """``loop(char **pointers, npy_intp *length, npy_intp *strides, void *data)``."""
        found, block = numpy_loop(self._plan.nodes[call]), advance(out, scratch, _CALL)
        assert found is not None
        strides = [run.stride or WORD(run.dtype.itemsize) for run in runs]
        for position, word in enumerate([*[run.start for run in runs], length, *strides]):
            out.store(word, advance(out, block, position, WORD), align=1)
        _collect_flags(out, scratch)
        parts = [advance(out, block, position, WORD) for position in (0, len(runs), len(runs) + 1)]
        out.call(
            out.inttoptr(WORD(found[0]), _NUMPY_LOOP.as_pointer()), [*parts, out.inttoptr(WORD(found[1]), POINTER)]
        )

    def _chunk_shape(self, out: ir.IRBuilder, columns: ir.Value) -> _Span:
        """The most rows and columns in a chunk. Short rows share one, so that NumPy's loops get long runs."""
        if not self._plan.calls:
            return WORD(_EVERYTHING), WORD(_EVERYTHING)
        width = WORD(self._plan.chunk)
        return out.udiv(width, least(out, columns, width)), width

    def _reduced_at(self, out: ir.IRBuilder, scratch: ir.Value, done: ir.Value, extent: _Span) -> ir.Value:
        """Where a chunk's values of the reduced node go, if `done` counts those of the tile so far."""
        before, kind = out.load(done), stored_type(self._plan.nodes[self._signature.reduced or 0].dtype)
        out.store(out.add(before, out.mul(*extent)), done)
        return advance(out, advance(out, scratch, self.scratch_bytes), before, kind)

    def _map_tile(self, out: ir.IRBuilder, scratch: ir.Value, spans: list[_Span]) -> None:
        *outer, (top, bottom), (left, right) = spans if len(spans) > 1 else [(WORD(0), WORD(1)), *spans]
        (height, width), done = self._chunk_shape(out, out.sub(right, left)), variable(out, WORD(0))
        with contextlib.ExitStack() as loops:
            index = [loops.enter_context(counting(out, *span)) for span in outer]
            row = loops.enter_context(counting(out, top, bottom, height))
            column = loops.enter_context(counting(out, left, right, width))
            extent = least(out, out.sub(bottom, row), height), least(out, out.sub(right, column), width)
            arrays = self._locate(out, [*index, row, column][-len(spans) :])
            self._chunk(out, scratch, arrays, extent, self._reduced_at(out, scratch, done, extent))

    def _map_short_rows(self, out: ir.IRBuilder, scratch: ir.Value, spans: list[_Span]) -> None:
        plan, signature, block = self._plan, self._signature, self._signature.block
        *outer, (top, bottom) = spans[: -len(block)]
        height, done = WORD(plan.packed_rows()), variable(out, WORD(0))
        outputs = [place for place in plan.packed if place >= len(signature.inputs)]
        repeated = [place for place in plan.packed if signature.packing[place] is Packing.REPEATED]

        def copy(how: Callable[[ir.IRBuilder, Rows], None], places: list[int], at: _Located, rows: ir.Value) -> None:
            for place in places:
                how(
                    out,
                    Rows(*at[place], *plan.arrays[place], _buffer(out, scratch, plan.buffer_of[place]), rows, block),
                )

        with contextlib.ExitStack() as loops:
            index = [loops.enter_context(counting(out, *span)) for span in outer]
            copy(pack, repeated, self._locate(out, index), least(out, out.sub(bottom, top), height))
            row = loops.enter_context(counting(out, top, bottom, height))
            arrays, rows = self._locate(out, [*index, row]), least(out, out.sub(bottom, row), height)
            copy(pack, [place for place in plan.packed if place not in outputs + repeated], arrays, rows)
            extent = rows, WORD(math.prod(block))
            self._chunk(out, scratch, arrays, extent, self._reduced_at(out, scratch, done, extent))
            copy(unpack, outputs, arrays, rows)

    def _summer(self) -> ir.Function:
        """A function of ``(args, scratch, start, length)``: the pairwise sum of a run of the reduced node."""
        kind = type_of(self._plan.nodes[self._signature.reduced or 0].dtype)
        inner = _define(self._module, "sum_buffer", kind, [POINTER, WORD, WORD])
        values, first, count = inner.function.args
        _pairwise(inner, _LEAF, lambda: _sum_leaf(inner, advance(inner, values, first, kind), count, kind))
        out = _define(self._module, "sum", kind, [POINTER, POINTER, WORD, WORD])
        _, scratch, start, length = out.function.args

        def leaf() -> ir.Value:
            buffer = _buffer(out, scratch, len(self._plan.buffer_of))
            self._chunk(out, scratch, self._locate(out, [start]), (WORD(1), length), buffer)
            if self._plan.calls:
                return out.call(inner.function, [buffer, WORD(0), length])
            return _sum_leaf(out, buffer, length, kind)

        _pairwise(out, self._plan.chunk if self._plan.calls else _LEAF, leaf)
        return out.function

    def write_entry(self) -> None:
        module, loops = self._module, self._signature.loops
        out = _define(module, "kernel", INT, [POINTER, WORD, WORD, POINTER])
        args, first_tile, end_tile, scratch = out.function.args
        elements.clear_flags(out)
        out.store(WORD(0), scratch, align=1)
        with counting(out, first_tile, end_tile) as tile:
            bounds = advance(out, read(out, args, Header.TILES.value, POINTER), out.mul(tile, WORD(2 * loops)), WORD)
            spans = [(read(out, bounds, 2 * loop), read(out, bounds, 2 * loop + 1)) for loop in range(loops)]
            if self._signature.sums:
                total = out.call(self._summer(), [args, scratch, spans[0][0], out.sub(spans[0][1], spans[0][0])])
                out.store(total, advance(out, read(out, args, Header.SUMS.value, POINTER), tile, total.type))
            elif self._signature.block:
                self._map_short_rows(out, scratch, spans)
            else:
                self._map_tile(out, scratch, spans)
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
    writer = _Writer(Plan(signature, register_bytes), module)
    writer.write_entry()
    return module, writer.scratch_bytes
