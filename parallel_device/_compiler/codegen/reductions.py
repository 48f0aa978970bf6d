"""The loop nest of a reduction, in LLVM IR. It is called as a kernel is, with an argument block of `Word`s."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from llvmlite import ir

from ..._ops.reductions import PAIRWISE_LEAF
from ..passes.reduction_loops import ReductionSignature, Word
from . import scalar
from .loops import _MISFIT, _define
from .scalar import BYTE, INT, POINTER, WORD, advance, counting, read, stored_type, type_of, variable

_UNROLLED = 8
_LANES = 8
_CACHE_LINE = 64

Length: TypeAlias = int | ir.Value


def _word(length: Length) -> ir.Value:
    return WORD(length) if isinstance(length, int) else length


def _each(out: ir.IRBuilder, start: Length, stop: Length, body: Callable[[ir.Value], object]) -> None:
    """A loop that may be empty. A very short one is written out, so that the loop around it becomes vector code."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= _UNROLLED:
        for index in range(start, stop):
            body(WORD(index))
        return
    with out.if_then(out.icmp_signed("<", _word(start), _word(stop))), counting(out, _word(start), _word(stop)) as each:
        body(each)


def _update(out: ir.IRBuilder, address: ir.Value, change: Callable[[ir.Value], ir.Value]) -> None:
    out.store(change(out.load(address)), address)


def _greater(out: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return out.select(out.icmp_signed(">", first, second), first, second)


def _sum_run(out: ir.IRBuilder, values: ir.Value, length: Length, kind: ir.Type) -> ir.Value:
    """Sum up to `PAIRWISE_LEAF` values in NumPy's order: eight lanes, a tree over those, then the rest one by one."""
    total, lanes = variable(out, kind(-0.0)), ir.VectorType(kind, _LANES)
    groups = length // _LANES if isinstance(length, int) else out.udiv(length, WORD(_LANES))
    with out.if_then(out.icmp_signed(">", _word(groups), WORD(0))):
        sums = variable(out, read(out, values, 0, lanes))
        _each(out, 1, groups, lambda at: _update(out, sums, lambda old: out.fadd(old, read(out, values, at, lanes))))
        terms = [out.extract_element(out.load(sums), INT(lane)) for lane in range(_LANES)]
        while len(terms) > 1:
            terms = [out.fadd(left, right) for left, right in zip(terms[::2], terms[1::2])]
        out.store(terms[0], total)
    whole = groups * _LANES if isinstance(groups, int) else out.mul(groups, WORD(_LANES))
    _each(out, whole, length, lambda at: _update(out, total, lambda old: out.fadd(old, read(out, values, at, kind))))
    return out.load(total)


def _write_pairwise_sum(module: ir.Module, kind: ir.Type) -> None:
    """Write ``sum(values, start, length)``, which splits its run as NumPy's sum does."""
    out = _define(module, "sum", kind, [POINTER, WORD, WORD])
    values, start, length = out.function.args
    with out.if_then(out.icmp_signed(">", length, WORD(PAIRWISE_LEAF))):
        half = out.and_(out.lshr(length, WORD(1)), WORD(-_LANES))
        first = out.call(out.function, [values, start, half])
        out.ret(out.fadd(first, out.call(out.function, [values, out.add(start, half), out.sub(length, half)])))
    out.ret(_sum_run(out, advance(out, values, start, kind), length, kind))


class _ReductionWriter:
    """Writes ``reduce(args, source, values, places)``, which returns whether a zero's sign is in doubt."""

    def __init__(self, signature: ReductionSignature, module: ir.Module) -> None:
        self._signature, self._dtype = signature, signature.dtype
        out = self._out = _define(module, "reduce", ir.IntType(1), [POINTER] * 4)
        self.function = out.function
        args, self._source, self._values, self._places = out.function.args
        for pointer in out.function.args:
            pointer.add_attribute("noalias")
        self._first, self._end = read(out, args, Word.FIRST.value), read(out, args, Word.END.value)
        self._lengths = [length or read(out, args, at) for at, (_, length) in enumerate(signature.loops, len(Word))]
        self._key = ir.IntType(8 * self._dtype.itemsize)
        self._highest = 2 ** (self._key.width - 1) - 1
        self._is_extreme = signature.ufunc in (np.minimum, np.maximum)
        self._is_doubtful = variable(out, ir.IntType(1)(0))
        self._is_one_run = signature.loops[-1][0] and sum(is_reduced for is_reduced, _ in signature.loops) == 1
        if not self._is_one_run:
            self._start()
        self._loop(0, WORD(0), WORD(0), WORD(0))
        out.ret(out.load(self._is_doubtful))

    def _identity(self) -> ir.Value:
        ufunc, dtype = self._signature.ufunc, self._dtype
        if not self._is_extreme:
            return type_of(dtype)(int(ufunc.identity))
        if dtype.kind == "f":
            return type_of(dtype)(np.inf if ufunc is np.minimum else -np.inf)
        return self._value_of(self._key(-self._highest - 1))

    def _start(self) -> None:
        """Give the identity to each result that this tile is the first to reach."""
        out, loops = self._out, self._signature.loops
        kept = [_word(length) for length, (is_reduced, _) in zip(self._lengths[1:], loops[1:]) if not is_reduced]
        width = functools.reduce(out.mul, kept, WORD(1))
        start, stop = out.mul(self._first, width), out.mul(self._end, width)
        if loops[0][0]:
            start, stop = WORD(0), out.select(out.icmp_signed("==", self._first, WORD(0)), width, WORD(0))
        if self._signature.is_search:
            _each(out, start, stop, lambda at: self._store_found(at, self._key(-self._highest - 1), WORD(0)))
        else:
            _each(out, start, stop, lambda at: self._store(at, self._identity()))

    def _loop(self, depth: int, entry: ir.Value, result: ir.Value, place: ir.Value) -> None:
        """Emit the loops from `depth` in. `entry` and `result` count outer elements. `place` is a search's index."""
        out, loops = self._out, self._signature.loops
        if depth == len(loops):
            return self._take(entry, result, place)
        is_reduced, length = loops[depth][0], self._lengths[depth]
        start, stop = (self._first, self._end) if depth == 0 else (0, length)
        entry, result = out.mul(entry, _word(length)), result if is_reduced else out.mul(result, _word(length))
        if is_reduced and depth == len(loops) - 1:
            count = out.sub(self._end, self._first) if depth == 0 else length
            return self._take_run(out.add(entry, _word(start)), count, result, _word(start))

        def body(index: ir.Value) -> None:
            inner = (result, index) if is_reduced else (out.add(result, index), place)
            self._loop(depth + 1, out.add(entry, index), *inner)

        return _each(out, start, stop, body)

    def _entry(self, index: ir.Value) -> ir.Value:
        out, source = self._out, self._signature.source
        value = scalar.load(out, advance(out, self._source, index, stored_type(source)), source)
        return scalar.convert(out, value, source, self._dtype)

    def _so_far(self, result: ir.Value) -> ir.Value:
        out, dtype = self._out, self._dtype
        if self._is_one_run:
            return self._identity()
        return scalar.load(out, advance(out, self._values, result, stored_type(dtype)), dtype)

    def _store(self, result: ir.Value, value: ir.Value) -> None:
        out, dtype = self._out, self._dtype
        scalar.store(out, value, advance(out, self._values, result, stored_type(dtype)), dtype)

    def _store_found(self, result: ir.Value, key: ir.Value, place: ir.Value) -> None:
        self._out.store(key, advance(self._out, self._values, result, self._key), align=1)
        self._out.store(place, advance(self._out, self._places, result, WORD), align=1)

    def _combine(self, first: ir.Value, second: ir.Value) -> ir.Value:
        formula = self._signature.step.formula
        assert formula is not None
        return scalar.emit(self._out, formula, [first, second], self._dtype)

    def _flip(self, bits: ir.Value) -> ir.Value:
        """Convert a value's bits to a signed integer that is ordered as the value is, or back."""
        out, key = self._out, self._key
        if self._dtype.kind == "f":
            return out.xor(bits, out.and_(out.ashr(bits, key(key.width - 1)), key(self._highest)))
        return out.xor(bits, key(-self._highest - 1)) if self._dtype.kind == "u" else bits

    def _key_of(self, value: ir.Value) -> ir.Value:
        """An integer key, greatest for the best value. NaN beats all. The zeros get 0 and -1, except in a search."""
        out, kind = self._out, self._dtype.kind
        key = self._flip(out.bitcast(value, self._key) if kind != "b" else out.zext(value, BYTE))
        key = out.not_(key) if self._signature.ufunc is np.minimum else key
        if kind != "f":
            return key
        if self._signature.is_search:
            key = out.select(out.icmp_signed("==", key, self._key(-1)), self._key(0), key)
        return out.select(out.fcmp_unordered("uno", value, value), self._key(self._highest), key)

    def _value_of(self, key: ir.Value) -> ir.Value:
        out = self._out
        bits = self._flip(out.not_(key) if self._signature.ufunc is np.minimum else key)
        if self._dtype.kind == "b":
            return out.icmp_signed(">", bits, BYTE(0))
        return out.bitcast(bits, type_of(self._dtype))

    def _take(self, entry: ir.Value, result: ir.Value, place: ir.Value) -> None:
        out = self._out
        if not self._signature.is_search:
            return self._store(result, self._combine(self._so_far(result), self._entry(entry)))
        key, best = self._key_of(self._entry(entry)), read(out, self._values, result, self._key)
        place = out.select(out.icmp_signed(">", key, best), place, read(out, self._places, result))
        return self._store_found(result, _greater(out, key, best), place)

    def _take_run(self, entry: ir.Value, length: Length, result: ir.Value, offset: ir.Value) -> None:
        out = self._out
        if self._is_extreme:
            return self._take_extreme(entry, length, result, offset)
        if self._signature.ufunc is np.add and self._dtype.kind == "f":
            return self._store(result, out.fadd(self._so_far(result), self._sum(entry, length)))
        total = variable(out, self._so_far(result))

        def accumulate(index: ir.Value) -> None:
            out.store(self._combine(out.load(total), self._entry(out.add(entry, index))), total)

        _each(out, 0, length, accumulate)
        return self._store(result, out.load(total))

    def _sum(self, entry: ir.Value, length: Length) -> ir.Value:
        out, kind = self._out, type_of(self._dtype)
        if isinstance(length, int):
            return _sum_run(out, advance(out, self._source, entry, kind), length, kind)
        if "sum" not in out.module.globals:
            _write_pairwise_sum(out.module, kind)
        return out.call(out.module.globals["sum"], [self._source, entry, length])

    def _take_extreme(self, entry: ir.Value, length: Length, result: ir.Value, offset: ir.Value) -> None:
        out, signature = self._out, self._signature
        start = self._key(-self._highest - 1) if signature.is_search else self._key_of(self._so_far(result))
        best, has_other_zero = variable(out, start), variable(out, out.icmp_signed("==", start, self._key(-1)))

        def compare(index: ir.Value) -> None:
            key = self._key_of(self._entry(out.add(entry, index)))
            _update(out, best, lambda old: _greater(out, key, old))
            _update(out, has_other_zero, lambda old: out.or_(old, out.icmp_signed("==", key, self._key(-1))))

        _each(out, 0, length, compare)
        key = out.load(best)
        if signature.is_search:
            return self._store_found(result, key, out.add(offset, self._first_with(key, entry, length)))
        if self._dtype.kind == "f":  # Which zero NumPy picks depends on the width of its vectors.
            is_tied = out.and_(out.load(has_other_zero), out.icmp_signed("==", key, self._key(0)))
            _update(out, self._is_doubtful, lambda old: out.or_(old, is_tied))
        return self._store(result, self._value_of(key))

    def _first_with(self, key: ir.Value, entry: ir.Value, length: Length) -> ir.Value:
        """The first index with `key`. It is found as a minimum, which vectorizes, unlike a loop that stops early."""
        out, kind = self._out, INT if isinstance(length, int) else WORD
        last = kind(2 ** (kind.width - 1) - 1)
        first = variable(out, last)

        def look(index: ir.Value) -> None:
            is_it = out.icmp_signed("==", self._key_of(self._entry(out.add(entry, index))), key)
            _update(out, first, lambda old: scalar.least(out, old, out.select(is_it, out.trunc(index, kind), last)))

        _each(out, 0, length, look)
        return out.zext(out.load(first), WORD)


def _await_turn(out: ir.IRBuilder, signature: ReductionSignature, args: ir.Value) -> None:
    """Wait for the previous tile, after bringing this one into the cache, which is most of the work."""
    lengths = [read(out, args, len(Word) + depth) for depth in range(1, len(signature.loops))]
    stride = functools.reduce(out.mul, lengths, WORD(signature.source.itemsize))
    first, end = read(out, args, Word.FIRST.value), read(out, args, Word.END.value)
    source = read(out, args, Word.SOURCE.value, POINTER)
    with counting(out, out.mul(first, stride), out.mul(end, stride), WORD(_CACHE_LINE)) as offset:
        out.load_atomic(advance(out, source, offset), "monotonic", 1, typ=BYTE)  # LLVM would drop a plain load.
    await_word = scalar.address(out, 0, ir.FunctionType(ir.VoidType(), [POINTER, WORD]).as_pointer())
    out.call(await_word, [read(out, args, Word.TURN.value, POINTER), first])


def reduction_module(signature: ReductionSignature, triple: str) -> ir.Module:
    """A module with the function ``kernel``."""
    module = ir.Module(context=ir.Context())
    module.triple = triple
    scalar.declare_addresses(module, 1)  # The core's ``await_word``.
    reduce = _ReductionWriter(signature, module).function
    out = _define(module, "kernel", INT, [POINTER, WORD, WORD, POINTER])
    args = out.function.args[0]
    scalar.clear_flags(out)
    if signature.takes_turns:
        _await_turn(out, signature, args)
    arrays = [read(out, args, word.value, POINTER) for word in (Word.SOURCE, Word.VALUES, Word.PLACES)]
    is_doubtful = out.call(reduce, [args, *arrays])
    if signature.takes_turns:
        turn = read(out, args, Word.TURN.value, POINTER)
        out.atomic_rmw("xchg", turn, read(out, args, Word.END.value), "seq_cst")
    out.ret(out.or_(scalar.raised_flags(out), out.select(is_doubtful, INT(_MISFIT), INT(0))))
    return module
