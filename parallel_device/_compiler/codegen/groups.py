"""The code that runs a tiled group's members on each tile, in LLVM IR. `launch/groups.py` describes its arguments."""

import functools

from llvmlite import ir

from ..launch.groups import Field, Patch
from .scalar import INT, POINTER, WORD, advance, counting, declare, read, variable

_ENTRY = ir.FunctionType(INT, [POINTER, WORD, WORD, POINTER])


def group_module(triple: str) -> ir.Module:
    """A module with the function ``kernel``."""
    module = ir.Module(context=ir.Context())
    module.triple = triple
    out = ir.IRBuilder(declare(module, "kernel", INT, *_ENTRY.args).append_basic_block())
    args, first, end, scratch = out.function.args
    field = {each: read(out, args, each.value) for each in Field}
    cuts, counter, patches = [out.inttoptr(field[each], POINTER) for each in (Field.CUTS, Field.COUNTER, Field.PATCHES)]
    members = advance(out, args, len(Field), WORD)
    given = advance(out, members, out.mul(field[Field.MEMBERS], WORD(2)), WORD)
    with counting(out, WORD(0), field[Field.WORDS]) as word:
        out.store(read(out, given, word), advance(out, scratch, word, WORD))
    raised = variable(out, INT(0))
    with counting(out, first, end) as number:
        claimed = variable(out, number)
        with out.if_then(out.icmp_unsigned("!=", field[Field.COUNTER], WORD(0))):
            out.store(out.atomic_rmw("add", counter, WORD(1), "seq_cst"), claimed)
        tile = out.load(claimed)
        first_row, end_row = read(out, cuts, tile), read(out, cuts, out.add(tile, WORD(1)))
        numbers = WORD(1), out.ptrtoint(scratch, WORD), first_row, end_row, tile
        with counting(out, WORD(0), field[Field.PATCH_COUNT]) as index:
            patch = advance(out, patches, out.mul(index, WORD(len(Patch._fields))), WORD)
            word, *factors = [read(out, patch, place) for place in range(len(Patch._fields))]
            terms = map(out.mul, factors, (read(out, given, word), *numbers))
            out.store(functools.reduce(out.add, terms), advance(out, scratch, word, WORD))
        with counting(out, WORD(0), field[Field.MEMBERS]) as index:
            member = advance(out, members, out.mul(index, WORD(2)), WORD)
            code = out.inttoptr(read(out, member, 0), _ENTRY.as_pointer())
            block = advance(out, scratch, read(out, member, 1), WORD)
            own = advance(out, scratch, field[Field.OWN_SCRATCH])
            out.store(out.or_(out.load(raised), out.call(code, [block, WORD(0), WORD(1), own])), raised)
    out.ret(out.load(raised))
    return module
