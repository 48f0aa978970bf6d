"""The code that a pool's threads run between kernels, in LLVM IR. `native_pool.py` describes their shared state.

A thread claims a tile *before* it reads what the job is. The job cannot end while a claimed tile is unfinished, so
what it then reads is current, however late it woke, and the leader never waits for a thread that has no tile.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from llvmlite import ir

from ..launch.native_pool import ROW, JobWord, WorkerWord
from .scalar import INT, POINTER, WORD, advance, counting, declare, least, variable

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


def _job(out: ir.IRBuilder, field: JobWord) -> ir.Value:
    """Every function that looks at the shared state has it as its first argument."""
    return advance(out, out.function.args[0], field.value, WORD)


def _worker(out: ir.IRBuilder, worker: ir.Value, field: WorkerWord) -> ir.Value:
    return advance(out, out.function.args[0], out.add(out.mul(worker, WORD(ROW)), WORD(ROW + field.value)), WORD)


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
    """``watch(state, worker, address, value)``: wait until the word changes from `value`, or the worker is woken."""
    out = _define(module, "watch", _VOID, POINTER, WORD, POINTER, WORD)
    _, worker, address, value = out.function.args
    habits = [_get(out, _worker(out, worker, field)) for field in (WorkerWord.SPINS, WorkerWord.YIELDS)]
    with out.if_then(_is_set(out, _call(out, "spin", address, value, *habits))):
        out.ret_void()
    is_asleep = _worker(out, worker, WorkerWord.IS_ASLEEP)
    _change(out, "xchg", is_asleep, WORD(1))
    # Whoever else clears the mark releases the wake-up lock, and that release has to be consumed.
    has_changed = out.icmp_unsigned("!=", _get(out, address), value)
    with out.if_then(has_changed), out.if_then(_is_set(out, _change(out, "xchg", is_asleep, WORD(0)))):
        out.ret_void()
    _call_at(
        out,
        _address(ctypes.pythonapi.PyThread_acquire_lock),
        INT,
        _get(out, _worker(out, worker, WorkerWord.WAKE_UP)),
        INT(1),
    )
    out.ret_void()


def _ring(out: ir.IRBuilder, worker: ir.Value) -> None:
    is_asleep = _worker(out, worker, WorkerWord.IS_ASLEEP)
    with (
        out.if_then(_is_set(out, _get(out, is_asleep))),
        out.if_then(_is_set(out, _change(out, "xchg", is_asleep, WORD(0)))),
    ):
        _call_at(
            out,
            _address(ctypes.pythonapi.PyThread_release_lock),
            _VOID,
            _get(out, _worker(out, worker, WorkerWord.WAKE_UP)),
        )


def _announce(out: ir.IRBuilder, workers: ir.Value) -> None:
    _change(out, "add", _job(out, JobWord.NUMBER), WORD(1))
    with counting(out, WORD(0), workers) as worker:
        _ring(out, worker)


def _write_drain(module: ir.Module) -> None:
    """``drain(state, worker, owner)``: run a worker's tiles. Their owner starts at the front, others at the back."""
    out = _define(module, "drain", _VOID, POINTER, WORD, WORD)
    _, worker, owner = out.function.args
    address, is_own = _worker(out, owner, WorkerWord.TILES), out.icmp_unsigned("==", worker, owner)
    finished = variable(out, WORD(0))
    with _forever(out):
        tiles = _get(out, address)
        first, end = out.and_(tiles, _LOW), out.lshr(tiles, _HALF)
        with out.if_then(out.icmp_unsigned(">=", first, end)):
            count = out.load(finished)
            with out.if_then(_is_set(out, count)):
                unfinished = _change(out, "sub", _job(out, JobWord.UNFINISHED), count)
                with out.if_then(out.icmp_unsigned("==", unfinished, count)):
                    _ring(out, WORD(0))
            out.ret_void()
        rest = out.add(tiles, out.select(is_own, WORD(1), WORD(-(2**32))))
        with out.if_then(out.extract_value(out.cmpxchg(address, tiles, rest, _ORDER), 1)):
            tile = out.select(is_own, first, out.sub(end, WORD(1)))
            kernel, args, scratch, size = [
                _get(out, _job(out, field))
                for field in (JobWord.KERNEL, JobWord.ARGS, JobWord.SCRATCH, JobWord.SCRATCH_BYTES)
            ]
            own = out.inttoptr(out.add(scratch, out.mul(worker, size)), POINTER)
            flags = _call_at(out, kernel, INT, out.inttoptr(args, POINTER), tile, out.add(tile, WORD(1)), own)
            known = _get(out, _job(out, JobWord.FLAGS))
            raised = out.or_(known, out.zext(flags, WORD))
            with out.if_then(out.icmp_unsigned("!=", raised, known)):
                _change(out, "or", _job(out, JobWord.FLAGS), raised)
            out.store(out.add(out.load(finished), WORD(1)), finished)


def _work(out: ir.IRBuilder, worker: ir.Value) -> None:
    """Its own tiles come first: they are the part of the arrays that this core had in the last kernel."""
    workers = _get(out, _job(out, JobWord.WORKERS))
    with counting(out, WORD(0), workers) as distance:
        _call(out, "drain", out.function.args[0], worker, out.urem(out.add(worker, distance), workers))


def _write_lead(module: ir.Module) -> None:
    """``lead(state, kernel, args, tiles, scratch, scratch_bytes)``: run a job, and return its flags."""
    out = _define(module, "lead", INT, POINTER, WORD, POINTER, WORD, WORD, WORD)
    state, kernel, args, tiles, scratch, size = out.function.args
    fields = {
        JobWord.KERNEL: kernel,
        JobWord.ARGS: out.ptrtoint(args, WORD),
        JobWord.SCRATCH: scratch,
        JobWord.SCRATCH_BYTES: size,
    }
    for field, value in (fields | {JobWord.UNFINISHED: tiles, JobWord.FLAGS: WORD(0)}).items():
        out.store(value, _job(out, field), align=8)  # Handing out the tiles publishes these.
    workers = least(out, _get(out, _job(out, JobWord.WORKERS)), tiles)
    with counting(out, WORD(0), workers) as worker:
        first, end = [out.udiv(out.mul(each, tiles), workers) for each in (worker, out.add(worker, WORD(1)))]
        _change(out, "xchg", _worker(out, worker, WorkerWord.TILES), out.or_(first, out.shl(end, _HALF)))
    _announce(out, workers)
    _work(out, WORD(0))
    with _forever(out):
        unfinished = _get(out, _job(out, JobWord.UNFINISHED))
        with out.if_then(out.not_(_is_set(out, unfinished))):
            out.ret(out.trunc(_get(out, _job(out, JobWord.FLAGS)), INT))
        _call(out, "watch", state, WORD(0), _job(out, JobWord.UNFINISHED), unfinished)


def _write_serve(module: ir.Module) -> None:
    """``serve(state, worker)``: help with jobs until called."""
    out = _define(module, "serve", _VOID, POINTER, WORD)
    state, worker = out.function.args
    with _forever(out):
        number = _get(out, _job(out, JobWord.NUMBER))
        with out.if_then(_is_set(out, _change(out, "xchg", _worker(out, worker, WorkerWord.IS_CALLED), WORD(0)))):
            out.ret_void()
        _work(out, worker)
        _call(out, "watch", state, worker, _job(out, JobWord.NUMBER), number)


def _write_call(module: ir.Module) -> None:
    """``call(state, workers)``: make `serve` return for the workers below a number."""
    out = _define(module, "call", _VOID, POINTER, WORD)
    with counting(out, WORD(0), out.function.args[1]) as worker:
        _change(out, "xchg", _worker(out, worker, WorkerWord.IS_CALLED), WORD(1))
    _announce(out, out.function.args[1])
    out.ret_void()


def pool_module(triple: str) -> ir.Module:
    """A module with the functions ``spin``, ``lead``, ``serve`` and ``call``."""
    module = ir.Module(context=ir.Context())
    module.triple = triple
    for write in (_write_spin, _write_watch, _write_drain, _write_lead, _write_serve, _write_call):
        write(module)
    return module
