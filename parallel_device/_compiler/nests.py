"""The loop nests of a kernel, in LLVM IR.

A tile is computed in *chunks*. For each, every *nest* runs in turn: one vector loop over some nodes' formulas,
then NumPy's own loops for the nodes that have none. Values cross between nests in chunk-sized buffers in scratch.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from .._program.types import DType
from . import elements
from .elements import INT, POINTER, WORD, advance, counting, declare, least, read, stored_type, type_of, variable
from .native import Header, Motion, Signature, numpy_loop
from .pool import ALIGNMENT

_CHUNK = 512
_STREAMED_CHUNK = 64
_LEAF = 128
"""The longest run that NumPy's pairwise summation does not split."""
_EVERYTHING = 2**62
_BUFFER_BYTES = 8 * _CHUNK + ALIGNMENT
"""The gap keeps buffers from sharing cache sets, and NumPy's loops from taking them to overlap."""
_WIDE = '"prefer-vector-width"="512"'
"""On Intel's cores, LLVM would leave half of each AVX-512 register unused. Other targets ignore this."""
_MISFIT = INT(-(2**31))
"""In a digest: a float did not fit the integer that it was cast to."""
_NUMPY_LOOP = ir.FunctionType(ir.VoidType(), [POINTER] * 4)

# Scratch starts with the flags raised so far and a digest. Then come the arguments of a NumPy loop, and the buffers.
_FLAGS, _DIGEST, _CALL, _BUFFERS = 0, 4, 64, 256

_Buffer = tuple[int, DType]
"""It holds one argument or result of a node, converted to a dtype."""


def _define(module: ir.Module, name: str, result: ir.Type, parameters: Sequence[ir.Type]) -> ir.IRBuilder:
    function = declare(module, name, result, *parameters)
    function.linkage = "" if name == "kernel" else "internal"
    set.add(function.attributes, _WIDE)  # llvmlite's own `add` knows no attribute that has a value.
    return ir.IRBuilder(function.append_basic_block())


def _buffer(out: ir.IRBuilder, scratch: ir.Value, number: int) -> ir.Value:
    return advance(out, scratch, _BUFFERS + number * _BUFFER_BYTES)


def _collect_flags(out: ir.IRBuilder, scratch: ir.Value) -> ir.Value:
    """NumPy's loops may clear the flags, so they are saved before each."""
    raised = out.call(declare(out.module, "fetestexcept", INT, INT), [INT(-1)])
    flags = out.or_(read(out, scratch, _FLAGS, INT), raised)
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


class _Writer:
    """Writes the functions of one module."""

    def __init__(self, signature: Signature, module: ir.Module) -> None:
        self._signature, self._module = signature, module
        nodes = self._nodes = signature.nodes
        self._calls = [position for position, node in enumerate(nodes) if node.term is None]
        self._arrays = [*signature.inputs, *[(nodes[node].dtype, motion) for node, motion in signature.outputs]]
        self._nest_of = self._assign_nests()
        self._can_stream = (
            signature.loops == 1
            and signature.reduced is None
            and signature.updated is None
            and not self._calls
            and {motion for _, motion in signature.outputs} == {Motion.DENSE}
        )
        shared = [(call, nodes[call].loop[-1]) for call in self._calls]
        for position, node in enumerate(nodes):
            for arg, wanted in zip(node.args, node.loop):
                if node.term is None and not self._is_passed_directly(arg, wanted):
                    shared.append((arg, wanted))
                if arg >= 0 and arg not in self._calls and self._nest_of[arg] != self._nest_of[position]:
                    shared.append((arg, nodes[arg].dtype))
        if self._can_stream:
            shared += [(node, nodes[node].dtype) for node, _ in signature.outputs]
        self._buffers: list[_Buffer] = list(dict.fromkeys(shared))
        self.scratch_bytes = _BUFFERS + _BUFFER_BYTES * (len(self._buffers) + signature.sums)
        self._last = max(self._nest_of[position] + (position in self._calls) for position in range(len(nodes)))
        self._nests = [self._nest(number) for number in range(self._last + 1)]

    def _assign_nests(self) -> list[int]:
        """A call runs after the earliest nest that it can, and a formula in the latest, so that few values cross."""
        ready: list[int] = []
        for position, node in enumerate(self._nodes):
            ready.append(max([ready[arg] for arg in node.args if arg >= 0], default=0) + (position in self._calls))
        nests = [max(ready)] * len(ready)
        for position in reversed(range(len(ready))):
            if position in self._calls:
                nests[position] = ready[position] - 1
            for arg in self._nodes[position].args:
                if arg >= 0:
                    nests[arg] = min(nests[arg], nests[position])
        return nests

    def _is_passed_directly(self, arg: int, wanted: DType) -> bool:
        """Whether a NumPy loop reads an input where it is. A scalar then has a stride of 0, as NumPy gives it."""
        if arg >= 0:
            return False
        dtype, motion = self._arrays[~arg]
        return dtype == wanted and (motion is Motion.SCALAR or self._signature.loops == 1)

    def _nest(self, number: int) -> ir.Function:
        """The innermost loop, of ``(length, *pointers, *strides)``: each array's, each buffer's, and the reduced's.

        It returns a digest of the results that LLVM could skip, which would lose the flags that NumPy raises.
        """
        nodes, signature, count = self._nodes, self._signature, len(self._arrays)
        places = count + len(self._buffers) + 1
        out = _define(self._module, f"nest{number}", INT, [WORD, *[POINTER] * places, *[WORD] * count])
        out.function.attributes.add("alwaysinline")
        pointers, strides = out.function.args[1 : 1 + places], out.function.args[1 + places :]
        for pointer in pointers:
            pointer.add_attribute("noalias")
        digest = variable(out, INT(0))
        values: dict[int, tuple[ir.Value, DType]] = {}

        def address(place: int, dtype: DType) -> ir.Value:
            place = count - 1 if place == signature.updated else place  # Two pointers to it would not be `noalias`.
            motion = self._arrays[place][1] if place < count else Motion.DENSE
            if motion is Motion.STRIDED:
                return advance(out, pointers[place], out.mul(index, strides[place]))
            return (
                advance(out, pointers[place], index, stored_type(dtype)) if motion is Motion.DENSE else pointers[place]
            )

        def value_of(arg: int, wanted: DType) -> ir.Value:
            if arg not in values:
                dtype = self._arrays[~arg][0] if arg < 0 else nodes[arg].dtype
                dtype = nodes[arg].loop[-1] if arg in self._calls else dtype
                place = ~arg if arg < 0 else count + self._buffers.index((arg, dtype))
                values[arg] = elements.load(out, address(place, dtype), dtype), dtype
            value, dtype = values[arg]
            if dtype.kind == "f" and wanted.kind in "iu":
                fits = elements.fits(out, value, wanted)
                out.store(out.or_(out.load(digest), out.select(fits, INT(0), _MISFIT)), digest)
                value = out.select(fits, value, value.type(0))
            return elements.convert(out, value, dtype, wanted)

        def first_seen(arg: int) -> int:
            return self._nest_of[arg] + (arg in self._calls)

        stores = [
            (node, nodes[node].dtype, at) for at, (node, _) in enumerate(signature.outputs, len(signature.inputs))
        ]
        if signature.reduced is not None:
            stores.append((signature.reduced, nodes[signature.reduced].dtype, places - 1))
        late = None if signature.updated is None else count - 1  # Any nest may read what this replaces.
        stores = [each for each in stores if (self._last if each[2] == late else first_seen(each[0])) == number]
        for place, (arg, dtype) in enumerate([] if self._can_stream else self._buffers, count):
            if arg < 0:
                users = [call for call in self._calls if (arg, dtype) in zip(nodes[call].args, nodes[call].loop)]
                is_due = number == min(self._nest_of[call] for call in users)
            else:
                is_due = number == first_seen(arg) and not (arg in self._calls and dtype == nodes[arg].loop[-1])
            stores += [(arg, dtype, place)] * is_due
        with counting(out, WORD(0), out.function.args[0]) as index:
            unused = {}
            for position, node in enumerate(nodes):
                if (term := node.term) is None or self._nest_of[position] != number:
                    continue
                result = elements.spell(out, term, list(map(value_of, node.args, node.loop)), node.loop[-2])
                values[position] = elements.convert(out, result, node.loop[-1], node.dtype), node.dtype
                if node.dtype.kind == "f":
                    unused[position] = values[position][0]
                    for arg in node.args if elements.needs_every_argument(term) else ():
                        unused.pop(arg, None)
            for arg, dtype, place in stores:
                elements.store(out, value_of(arg, dtype), address(place, dtype), dtype)
                if dtype.kind == "f":
                    unused.pop(arg, None)
            for value in unused.values():
                bits = out.lshr(out.trunc(elements.bits_of(out, value), INT), INT(1))
                out.store(out.or_(out.load(digest), bits), digest)
        out.ret(out.load(digest))
        return out.function

    def _addresses(self, out: ir.IRBuilder, index: Sequence[ir.Value]) -> tuple[list[ir.Value], list[list[ir.Value]]]:
        """Where each array's element at `index` is, and its strides."""
        args, count, loops = out.function.args[0], len(self._arrays), self._signature.loops
        pointers, strides = [], []
        for place, (_, motion) in enumerate(self._arrays):
            strides.append([read(out, args, len(Header) + count + place * loops + loop) for loop in range(loops)])
            pointer = advance(out, args, len(Header) + place, WORD)
            if motion is not Motion.SCALAR:
                pointer = out.load(pointer, typ=POINTER, align=1)
                for position, stride in zip(index, strides[-1]):
                    pointer = advance(out, pointer, out.mul(position, stride))
            pointers.append(pointer)
        return pointers, strides

    def _chunk(
        self,
        out: ir.IRBuilder,
        scratch: ir.Value,
        arrays: tuple[list[ir.Value], list[list[ir.Value]]],
        extent: tuple[ir.Value, ir.Value],
        reduced: ir.Value,
    ) -> None:
        """Run every nest over some rows and columns. The values of the reduced node go to `reduced`."""
        (pointers, strides), (rows, columns) = arrays, extent
        dtypes = [*[dtype for _, dtype in self._buffers], self._nodes[self._signature.reduced or 0].dtype]
        buffers = [*[_buffer(out, scratch, number) for number in range(len(self._buffers))], reduced]
        for number, nest in enumerate(self._nests):
            with counting(out, WORD(0), rows) as row:
                passed = [
                    advance(out, pointer, out.mul(row, steps[-2]))
                    if len(steps) > 1 and motion is not Motion.SCALAR
                    else pointer
                    for pointer, steps, (_, motion) in zip(pointers, strides, self._arrays)
                ]
                passed += [
                    advance(out, at, out.mul(row, columns), stored_type(kind)) for at, kind in zip(buffers, dtypes)
                ]
                digest = out.call(nest, [columns, *passed, *[steps[-1] for steps in strides]])
                out.store(
                    out.or_(read(out, scratch, _DIGEST // 4, INT), digest), advance(out, scratch, _DIGEST), align=1
                )
            for call in [call for call in self._calls if self._nest_of[call] == number]:
                node, operands = self._nodes[call], []
                for arg, dtype in zip((*node.args, call), node.loop):
                    if self._is_passed_directly(arg, dtype):
                        operands.append((pointers[~arg], strides[~arg][-1]))
                    else:
                        operands.append((buffers[self._buffers.index((arg, dtype))], WORD(dtype.itemsize)))
                self._call_numpy(out, scratch, call, operands, out.mul(rows, columns))

    def _call_numpy(
        self,
        out: ir.IRBuilder,
        scratch: ir.Value,
        call: int,
        operands: list[tuple[ir.Value, ir.Value]],
        length: ir.Value,
    ) -> None:
        """``loop(char **pointers, npy_intp *length, npy_intp *strides, void *data)``."""
        found, block = numpy_loop(self._nodes[call]), advance(out, scratch, _CALL)
        assert found is not None
        for position, word in enumerate([*[each[0] for each in operands], length, *[each[1] for each in operands]]):
            out.store(word, advance(out, block, position, WORD), align=1)
        _collect_flags(out, scratch)
        parts = [advance(out, block, position, WORD) for position in (0, len(operands), len(operands) + 1)]
        out.call(
            out.inttoptr(WORD(found[0]), _NUMPY_LOOP.as_pointer()), [*parts, out.inttoptr(WORD(found[1]), POINTER)]
        )

    def _map_tile(self, out: ir.IRBuilder, scratch: ir.Value, spans: list[tuple[ir.Value, ir.Value]]) -> None:
        """Short rows share a chunk, so that NumPy's loops get long runs."""
        *outer, (top, bottom), (left, right) = spans if len(spans) > 1 else [(WORD(0), WORD(1)), *spans]
        width, height = WORD(_EVERYTHING), WORD(_EVERYTHING)
        if self._calls:
            width, height = WORD(_CHUNK), out.udiv(WORD(_CHUNK), least(out, out.sub(right, left), WORD(_CHUNK)))
        if self._can_stream:
            streams = out.trunc(read(out, out.function.args[0], Header.STREAMS.value), ir.IntType(1))
            width = out.select(streams, WORD(_STREAMED_CHUNK), width)
        done, kind = variable(out, WORD(0)), stored_type(self._nodes[self._signature.reduced or 0].dtype)
        with contextlib.ExitStack() as loops:
            index = [loops.enter_context(counting(out, *span)) for span in outer]
            row = loops.enter_context(counting(out, top, bottom, height))
            column = loops.enter_context(counting(out, left, right, width))
            extent = least(out, out.sub(bottom, row), height), least(out, out.sub(right, column), width)
            pointers, strides = self._addresses(out, [*index, row, column][-len(spans) :])
            reduced = advance(out, advance(out, scratch, self.scratch_bytes), out.load(done), kind)
            out.store(out.add(out.load(done), out.mul(*extent)), done)
            if self._can_stream:
                is_whole = out.and_(streams, out.icmp_signed("==", extent[1], WORD(_STREAMED_CHUNK)))
                with self._streamed(out, scratch, pointers, is_whole) as diverted:
                    self._chunk(out, scratch, (diverted, strides), extent, reduced)
            else:
                self._chunk(out, scratch, (pointers, strides), extent, reduced)

    @contextlib.contextmanager
    def _streamed(
        self, out: ir.IRBuilder, scratch: ir.Value, pointers: list[ir.Value], streams: ir.Value
    ) -> Iterator[list[ir.Value]]:
        """If `streams`, a chunk's outputs are made in buffers, and copied out past the cache."""
        first, line = len(self._signature.inputs), ir.VectorType(WORD, ALIGNMENT // 8)
        pairs = [(_buffer(out, scratch, number), target) for number, target in enumerate(pointers[first:])]
        yield [*pointers[:first], *[out.select(streams, buffer, target) for buffer, target in pairs]]
        with out.if_then(streams):
            for (buffer, target), (dtype, _) in zip(pairs, self._arrays[first:]):
                for index in range(_STREAMED_CHUNK * dtype.itemsize // ALIGNMENT):
                    stored = out.store(
                        read(out, buffer, index, line), advance(out, target, index, line), align=ALIGNMENT
                    )
                    stored.set_metadata("nontemporal", self._module.add_metadata([INT(1)]))

    def _summer(self) -> ir.Function:
        """A function of ``(args, scratch, start, length)``: the pairwise sum of a run of the reduced node."""
        kind = type_of(self._nodes[self._signature.reduced or 0].dtype)
        inner = _define(self._module, "sum_buffer", kind, [POINTER, WORD, WORD])
        values, first, count = inner.function.args
        _pairwise(inner, _LEAF, lambda: _sum_leaf(inner, advance(inner, values, first, kind), count, kind))
        out = _define(self._module, "sum", kind, [POINTER, POINTER, WORD, WORD])
        _, scratch, start, length = out.function.args

        def leaf() -> ir.Value:
            buffer = _buffer(out, scratch, len(self._buffers))
            self._chunk(out, scratch, self._addresses(out, [start]), (WORD(1), length), buffer)
            if self._calls:
                return out.call(inner.function, [buffer, WORD(0), length])
            return _sum_leaf(out, buffer, length, kind)

        _pairwise(out, _CHUNK if self._calls else _LEAF, leaf)
        return out.function

    def write_entry(self) -> None:
        module, loops = self._module, self._signature.loops
        out = _define(module, "kernel", INT, [POINTER, WORD, WORD, POINTER])
        args, first_tile, end_tile, scratch = out.function.args
        args.add_attribute("noalias")
        out.call(
            declare(module, "feclearexcept", INT, INT), [out.call(declare(module, "fetestexcept", INT, INT), [INT(-1)])]
        )
        out.store(WORD(0), scratch, align=1)
        with counting(out, first_tile, end_tile) as tile:
            bounds = advance(out, read(out, args, Header.TILES.value, POINTER), out.mul(tile, WORD(2 * loops)), WORD)
            spans = [(read(out, bounds, 2 * loop), read(out, bounds, 2 * loop + 1)) for loop in range(loops)]
            if self._signature.sums:
                total = out.call(self._summer(), [args, scratch, spans[0][0], out.sub(spans[0][1], spans[0][0])])
                out.store(total, advance(out, read(out, args, Header.SUMS.value, POINTER), tile, total.type))
            else:
                self._map_tile(out, scratch, spans)
        if self._can_stream and module.triple.startswith("x86"):  # No plain fence orders non-temporal stores there.
            out.call(declare(module, "llvm.x86.sse.sfence", ir.VoidType()), [])
        elif self._can_stream:
            out.fence("seq_cst")
        out.ret(out.or_(_collect_flags(out, scratch), out.and_(read(out, scratch, _DIGEST // 4, INT), _MISFIT)))


def module_of(signature: Signature, triple: str) -> tuple[ir.Module, int]:
    """A module with the function ``kernel``, and the bytes of scratch that it needs."""
    module = ir.Module(context=ir.Context())
    module.triple = triple
    writer = _Writer(signature, module)
    writer.write_entry()
    return module, writer.scratch_bytes
