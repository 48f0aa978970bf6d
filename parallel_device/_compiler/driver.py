"""The code that a team's threads run between kernels, in LLVM IR. `crew.py` describes the board that they share.

A thread claims a tile *before* it reads what the job is. The job cannot end while a claimed tile is unfinished, so
what it then reads is current, however late it woke, and the leader never waits for a thread that has no tile.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from llvmlite import ir

from .crew import ROW, Job, Seat
from .elements import INT, POINTER, WORD, advance, counting, declare, least, variable

_ORDER = "seq_cst"
_VOID = ir.VoidType()
_HALF, _LOW = WORD(32), WORD(2**32 - 1)
_PAUSES = 8
"""In each turn of spinning."""


def _define(module: ir.Module, name: str, result: ir.Type, *parameters: ir.Type) -> ir.IRBuilder:
    return ir.IRBuilder(declare(module, name, result, *parameters).append_basic_block())


def _call(out: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    return out.call(out.module.globals[name], args)


def _call_at(out: ir.IRBuilder, address: ir.Value, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return out.call(out.inttoptr(address, kind.as_pointer()), args)


def _address(function: object) -> ir.Value:
    return WORD(ctypes.cast(function, ctypes.c_void_p).value)  # type: ignore[arg-type]


def _job(out: ir.IRBuilder, field: Job) -> ir.Value:
    """Every function that looks at the board has it as its first argument."""
    return advance(out, out.function.args[0], field.value, WORD)


def _seat(out: ir.IRBuilder, seat: ir.Value, field: Seat) -> ir.Value:
    return advance(out, out.function.args[0], out.add(out.mul(seat, WORD(ROW)), WORD(ROW + field.value)), WORD)


def _get(out: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return out.load_atomic(address, _ORDER, 8, typ=WORD)


def _change(out: ir.IRBuilder, how: str, address: ir.Value, value: ir.Value) -> ir.Value:
    """Gives the value before."""
    return out.atomic_rmw(how, address, value, _ORDER)


def _is_set(out: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return out.icmp_unsigned("!=", value, value.type(0))


@contextlib.contextmanager
def _forever(out: ir.IRBuilder) -> Iterator[None]:
    """The rest of a function, which only a return leaves."""
    body = out.append_basic_block()
    out.branch(body)
    out.position_at_end(body)
    yield
    out.branch(body)


def _write_spin(module: ir.Module) -> None:
    """``spin(address, value, turns, yields)``: whether the word changed from `value` within some turns."""
    out = _define(module, "spin", INT, POINTER, WORD, WORD, WORD)
    address, value, turns, yields = out.function.args
    with counting(out, WORD(0), turns):
        with counting(out, WORD(0), WORD(_PAUSES)):
            with out.if_then(out.icmp_unsigned("!=", _get(out, address), value)):
                out.ret(INT(1))
            if module.triple.startswith("x86"):
                out.call(declare(module, "llvm.x86.sse2.pause", _VOID), [])
            elif module.triple.startswith(("aarch64", "arm64")):
                out.call(declare(module, "llvm.aarch64.hint", _VOID, INT), [INT(1)])
        if hasattr(os, "sched_yield"):
            with out.if_then(_is_set(out, yields)):
                _call_at(out, _address(ctypes.CDLL(None).sched_yield), INT)
    out.ret(INT(0))


def wait_until(out: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    """Spin until a word has a value, which a thread that is at work is about to give it."""
    _write_spin(out.module)
    again, after = out.append_basic_block(), out.append_basic_block()
    out.branch(again)
    out.position_at_end(again)
    seen = _get(out, address)
    with out.if_then(out.icmp_unsigned("!=", seen, value)):
        _call(out, "spin", address, seen, WORD(1), WORD(1))
        out.branch(again)
    out.branch(after)
    out.position_at_end(after)


def _write_watch(module: ir.Module) -> None:
    """``watch(board, seat, address, value)``: wait until the word changes from `value`, or the seat's bell rings."""
    out = _define(module, "watch", _VOID, POINTER, WORD, POINTER, WORD)
    _, seat, address, value = out.function.args
    habits = [_get(out, _seat(out, seat, field)) for field in (Seat.SPINS, Seat.YIELDS)]
    with out.if_then(_is_set(out, _call(out, "spin", address, value, *habits))):
        out.ret_void()
    is_asleep = _seat(out, seat, Seat.IS_ASLEEP)
    _change(out, "xchg", is_asleep, WORD(1))
    # Whoever else clears the mark rings the bell, and that ring has to be consumed.
    has_changed = out.icmp_unsigned("!=", _get(out, address), value)
    with out.if_then(has_changed), out.if_then(_is_set(out, _change(out, "xchg", is_asleep, WORD(0)))):
        out.ret_void()
    _call_at(out, _address(ctypes.pythonapi.PyThread_acquire_lock), INT, _get(out, _seat(out, seat, Seat.BELL)), INT(1))
    out.ret_void()


def _ring(out: ir.IRBuilder, seat: ir.Value) -> None:
    is_asleep = _seat(out, seat, Seat.IS_ASLEEP)
    with (
        out.if_then(_is_set(out, _get(out, is_asleep))),
        out.if_then(_is_set(out, _change(out, "xchg", is_asleep, WORD(0)))),
    ):
        _call_at(out, _address(ctypes.pythonapi.PyThread_release_lock), _VOID, _get(out, _seat(out, seat, Seat.BELL)))


def _announce(out: ir.IRBuilder, seats: ir.Value) -> None:
    _change(out, "add", _job(out, Job.NUMBER), WORD(1))
    with counting(out, WORD(0), seats) as seat:
        _ring(out, seat)


def _write_drain(module: ir.Module) -> None:
    """``drain(board, seat, owner)``: run the tiles of a seat. Its owner starts at the front, others at the back."""
    out = _define(module, "drain", _VOID, POINTER, WORD, WORD)
    _, seat, owner = out.function.args
    address, is_own = _seat(out, owner, Seat.TILES), out.icmp_unsigned("==", seat, owner)
    finished = variable(out, WORD(0))
    with _forever(out):
        tiles = _get(out, address)
        first, end = out.and_(tiles, _LOW), out.lshr(tiles, _HALF)
        with out.if_then(out.icmp_unsigned(">=", first, end)):
            count = out.load(finished)
            with out.if_then(_is_set(out, count)):
                unfinished = _change(out, "sub", _job(out, Job.UNFINISHED), count)
                with out.if_then(out.icmp_unsigned("==", unfinished, count)):
                    _ring(out, WORD(0))
            out.ret_void()
        rest = out.add(tiles, out.select(is_own, WORD(1), WORD(-(2**32))))
        with out.if_then(out.extract_value(out.cmpxchg(address, tiles, rest, _ORDER), 1)):
            tile = out.select(is_own, first, out.sub(end, WORD(1)))
            kernel, args, scratch, size = [
                _get(out, _job(out, field)) for field in (Job.KERNEL, Job.ARGS, Job.SCRATCH, Job.SCRATCH_BYTES)
            ]
            own = out.inttoptr(out.add(scratch, out.mul(seat, size)), POINTER)
            flags = _call_at(out, kernel, INT, out.inttoptr(args, POINTER), tile, out.add(tile, WORD(1)), own)
            known = _get(out, _job(out, Job.FLAGS))
            raised = out.or_(known, out.zext(flags, WORD))
            with out.if_then(out.icmp_unsigned("!=", raised, known)):
                _change(out, "or", _job(out, Job.FLAGS), raised)
            out.store(out.add(out.load(finished), WORD(1)), finished)


def _work(out: ir.IRBuilder, seat: ir.Value) -> None:
    """Its own tiles come first: they are the part of the arrays that this core had in the last kernel."""
    seats = _get(out, _job(out, Job.SEATS))
    with counting(out, WORD(0), seats) as distance:
        _call(out, "drain", out.function.args[0], seat, out.urem(out.add(seat, distance), seats))


def _write_lead(module: ir.Module) -> None:
    """``lead(board, kernel, args, tiles, scratch, scratch_bytes)``: run a job, and return its flags."""
    out = _define(module, "lead", INT, POINTER, WORD, POINTER, WORD, WORD, WORD)
    board, kernel, args, tiles, scratch, size = out.function.args
    fields = {Job.KERNEL: kernel, Job.ARGS: out.ptrtoint(args, WORD), Job.SCRATCH: scratch, Job.SCRATCH_BYTES: size}
    for field, value in (fields | {Job.UNFINISHED: tiles, Job.FLAGS: WORD(0)}).items():
        out.store(value, _job(out, field), align=8)  # Handing out the tiles publishes these.
    seats = least(out, _get(out, _job(out, Job.SEATS)), tiles)
    with counting(out, WORD(0), seats) as seat:
        first, end = [out.udiv(out.mul(each, tiles), seats) for each in (seat, out.add(seat, WORD(1)))]
        _change(out, "xchg", _seat(out, seat, Seat.TILES), out.or_(first, out.shl(end, _HALF)))
    _announce(out, seats)
    _work(out, WORD(0))
    with _forever(out):
        unfinished = _get(out, _job(out, Job.UNFINISHED))
        with out.if_then(out.not_(_is_set(out, unfinished))):
            out.ret(out.trunc(_get(out, _job(out, Job.FLAGS)), INT))
        _call(out, "watch", board, WORD(0), _job(out, Job.UNFINISHED), unfinished)


def _write_serve(module: ir.Module) -> None:
    """``serve(board, seat)``: help with jobs until called."""
    out = _define(module, "serve", _VOID, POINTER, WORD)
    board, seat = out.function.args
    with _forever(out):
        number = _get(out, _job(out, Job.NUMBER))
        with out.if_then(_is_set(out, _change(out, "xchg", _seat(out, seat, Seat.IS_CALLED), WORD(0)))):
            out.ret_void()
        _work(out, seat)
        _call(out, "watch", board, seat, _job(out, Job.NUMBER), number)


def _write_call(module: ir.Module) -> None:
    """``call(board, seats)``: make `serve` return for the seats below a number."""
    out = _define(module, "call", _VOID, POINTER, WORD)
    with counting(out, WORD(0), out.function.args[1]) as seat:
        _change(out, "xchg", _seat(out, seat, Seat.IS_CALLED), WORD(1))
    _announce(out, out.function.args[1])
    out.ret_void()


def driver_module(triple: str) -> ir.Module:
    """A module with the functions ``spin``, ``lead``, ``serve`` and ``call``."""
    module = ir.Module(context=ir.Context())
    module.triple = triple
    for write in (_write_spin, _write_watch, _write_drain, _write_lead, _write_serve, _write_call):
        write(module)
    return module
