"""The pieces of LLVM IR that loop nests are built from: loops, addresses, conversions and formulas."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from llvmlite import ir

from ..._ir.types import DType
from ..._ops.formulas import ARGUMENTS, INFINITY, ONE, ZERO, Formula
from ..launch.gil import give_way

BYTE, INT, WORD, POINTER = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType()

_CONSTANTS = {ZERO: 0, ONE: 1, INFINITY: float("inf")}
_FLOAT_METHODS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negate": "fneg"}
_INTEGER_METHODS = {"add": "add", "subtract": "sub", "multiply": "mul", "negate": "neg"}
_INTEGER_METHODS |= {"and": "and_", "or": "or_", "xor": "xor", "not": "not_"}
_COMPARISONS = {"equal": "==", "less": "<", "less_equal": "<="}
_SHIFTS = "shift_left", "shift_right"
_INTRINSICS = {"rint": "roundeven"}
_POWER_FLAGS = 0x3E000000
"""``FE_ALL_EXCEPT`` on POWER, where glibc returns whichever bits of the status register it is asked for."""


def type_of(dtype: DType) -> ir.Type:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


def stored_type(dtype: DType) -> ir.Type:
    return BYTE if dtype.kind == "b" else type_of(dtype)


def declare(module: ir.Module, name: str, result: ir.Type, *parameters: ir.Type) -> ir.Function:
    return module.globals.get(name) or ir.Function(module, ir.FunctionType(result, parameters), name)


def declare_addresses(module: ir.Module, count: int) -> None:
    """Give a module the table ``addresses``, which is filled in once it is linked."""
    table = ir.GlobalVariable(module, ir.ArrayType(WORD, count), "addresses")
    table.initializer = ir.Constant(table.value_type, None)


def address(out: ir.IRBuilder, position: int, kind: ir.Type) -> ir.Value:
    """Emit a read of a pointer from the table ``addresses``."""
    return out.inttoptr(out.load(out.gep(out.module.globals["addresses"], [INT(0), INT(position)])), kind)


def raised_flags(out: ir.IRBuilder) -> ir.Value:
    """Emit a read of the floating-point flags that are set. The value is never negative."""
    mask = _POWER_FLAGS if out.module.triple.startswith(("powerpc", "ppc")) else 2**31 - 1
    return out.call(declare(out.module, "fetestexcept", INT, INT), [INT(mask)])


def clear_flags(out: ir.IRBuilder) -> None:
    """Clear the flags, in a block of its own, or LLVM could put arithmetic that it hoists from a loop ahead of it."""
    raised = raised_flags(out)
    with out.if_then(out.icmp_unsigned("!=", raised, INT(0))):
        out.call(declare(out.module, "feclearexcept", INT, INT), [raised])


@contextlib.contextmanager
def counting(out: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: ir.Value | None = None) -> Iterator[ir.Value]:
    """Emit a loop that runs at least once, and yield its index."""
    before, body = out.block, out.append_basic_block()
    out.branch(body)
    out.position_at_end(body)
    index = out.phi(WORD)
    index.add_incoming(start, before)
    yield index
    following, after = out.add(index, step or WORD(1), flags=["nuw", "nsw"]), out.append_basic_block()
    index.add_incoming(following, out.block)
    out.cbranch(out.icmp_signed("<", following, stop), body, after)
    out.position_at_end(after)


def advance(out: ir.IRBuilder, address: ir.Value, index: ir.Value | int, kind: ir.Type = BYTE) -> ir.Value:
    give_way()  # Nearly every part of a kernel needs addresses or formulas.
    return out.gep(address, [WORD(index) if isinstance(index, int) else index], source_etype=kind)


def read(out: ir.IRBuilder, address: ir.Value, index: ir.Value | int, kind: ir.Type = WORD) -> ir.Value:
    return out.load(advance(out, address, index, kind), typ=kind, align=1)


def least(out: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return out.select(out.icmp_signed("<", first, second), first, second)


def variable(out: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return the address of a new stack variable that holds `value`."""
    with out.goto_block(out.function.entry_basic_block):
        out.position_at_start(out.function.entry_basic_block)
        address = out.alloca(value.type)
    out.store(value, address)
    return address


def like(value: ir.Value, kind: ir.Type) -> ir.Type:
    """`kind`, or a vector of it with as many lanes as `value`."""
    return ir.VectorType(kind, value.type.count) if isinstance(value.type, ir.VectorType) else kind


def _element_of(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def name_of(kind: ir.Type) -> str:
    """The name of a type, as it appears in the names of intrinsics."""
    return f"v{kind.count}{name_of(kind.element)}" if isinstance(kind, ir.VectorType) else str(kind.intrinsic_name)


@functools.cache
def _zeros(lanes: int) -> ir.Value:
    return ir.VectorType(INT, lanes)(0)


def splat(out: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    nothing = ir.VectorType(value.type, lanes)(ir.Undefined)
    return out.shuffle_vector(out.insert_element(nothing, value, INT(0)), nothing, _zeros(lanes))


def from_stored(out: ir.IRBuilder, value: ir.Value, dtype: DType) -> ir.Value:
    """Convert a value from `stored_type` to `type_of`."""
    return convert(out, value, np.dtype(np.uint8), dtype) if dtype.kind == "b" else value


def to_stored(out: ir.IRBuilder, value: ir.Value, dtype: DType) -> ir.Value:
    return out.zext(value, like(value, BYTE)) if dtype.kind == "b" else value


def load(out: ir.IRBuilder, address: ir.Value, dtype: DType) -> ir.Value:
    return from_stored(out, out.load(address, typ=stored_type(dtype), align=1), dtype)


def store(out: ir.IRBuilder, value: ir.Value, address: ir.Value, dtype: DType) -> None:
    out.store(to_stored(out, value, dtype), address, align=1)


def _opaque(out: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Hide where a float comes from. If LLVM knew its possible values, it would do the arithmetic and raise no flag."""
    if isinstance(_element_of(kind := value.type), ir.IntType):
        return value
    return out.call(declare(out.module, f"llvm.arithmetic.fence.{name_of(kind)}", kind, kind), [value])


def _unknown(out: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Hide a float's value in assembly. LLVM proves ``i - i`` to be zero even behind `_opaque`, but not there."""
    bits = bits_of(out, value)
    with out.goto_block(out.function.entry_basic_block):
        out.position_at_start(out.function.entry_basic_block)
        identity = ir.InlineAsm(ir.FunctionType(WORD, [WORD]), "", "=r,0")
        zero = out.trunc(out.call(identity, [WORD(0)], attrs=("readnone", "nounwind")), _element_of(bits.type))
    if isinstance(bits.type, ir.VectorType):
        zero = splat(out, zero, bits.type.count)
    return out.bitcast(out.xor(bits, zero), value.type)


def convert(out: ir.IRBuilder, value: ir.Value, source: DType, target: DType) -> ir.Value:
    """Emit NumPy's cast. For an integer target, a float must pass `fits`."""
    if type_of(source) == type_of(target):
        return value
    if target.kind == "b":
        return (out.fcmp_unordered if source.kind == "f" else out.icmp_unsigned)("!=", value, value.type(0))
    if source.kind == "f" and target.kind != "f":
        cast = out.fptosi if target.kind == "i" else out.fptoui
    elif source.kind == "f":
        cast = out.fpext if target.itemsize > source.itemsize else out.fptrunc
    elif target.kind == "f":
        cast = out.sitofp if source.kind == "i" else out.uitofp
        return _unknown(out, cast(value, like(value, type_of(target))))
    elif target.itemsize < source.itemsize:
        cast = out.trunc
    else:
        cast = out.sext if source.kind == "i" else out.zext
    return _opaque(out, cast(value, like(value, type_of(target))))


def bits_of(out: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return out.bitcast(value, like(value, INT if _element_of(value.type) == ir.FloatType() else WORD))


def fits(out: ir.IRBuilder, value: ir.Value, target: DType) -> ir.Value:
    """True only for floats that are within an integer dtype's range."""
    bits, limit = bits_of(out, value), bits_of(out, value.type(float(np.iinfo(target).max + 1)))
    if target.kind == "i":
        bits = out.and_(bits, bits.type(2 ** (_element_of(bits.type).width - 1) - 1))
    return out.icmp_unsigned("<", bits, limit)


def _rank(out: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """An integer that is ordered as a float is, with both zeros equal."""
    bits = bits_of(out, value)
    lowest = bits.type(-(2 ** (_element_of(bits.type).width - 1)))
    return out.select(out.icmp_signed("<", bits, bits.type(0)), out.sub(lowest, bits), bits)


def _compare(out: ir.IRBuilder, relation: str, first: ir.Value, second: ir.Value, dtype: DType) -> ir.Value:
    if isinstance(_element_of(first.type), ir.IntType):
        return (out.icmp_signed if dtype.kind == "i" else out.icmp_unsigned)(relation, first, second)
    if relation == "==":
        return out.fcmp_ordered(relation, first, second)
    # LLVM would order floats with instructions that raise "invalid" for NaN, which NumPy does not report.
    in_order = out.icmp_signed(relation, _rank(out, first), _rank(out, second))
    return out.and_(in_order, out.fcmp_ordered("ord", first, second))


def _shift(out: ir.IRBuilder, name: str, value: ir.Value, count: ir.Value, dtype: DType) -> ir.Value:
    """A count that is negative or too large shifts every bit out."""
    most = count.type(8 * dtype.itemsize - 1)
    is_small = out.icmp_unsigned("<=", count, most)
    if name == "shift_right" and dtype.kind == "i":
        return out.ashr(value, out.select(is_small, count, most))
    return out.select(is_small, (out.shl if name == "shift_left" else out.lshr)(value, count), value.type(0))


def emit(out: ir.IRBuilder, formula: Formula, args: Sequence[ir.Value], dtype: DType) -> ir.Value:
    """Emit a formula and return its value, for an op whose last argument has `dtype`."""
    give_way()
    if formula in ARGUMENTS:
        return args[ARGUMENTS.index(formula)]
    if formula in _CONSTANTS:
        return like(args[0], type_of(dtype))(_CONSTANTS[formula])
    name, values = formula.primitive, [emit(out, each, args, dtype) for each in formula.args]
    if name == "select":
        return _opaque(out, out.select(*values))
    if name in _COMPARISONS:
        return _compare(out, _COMPARISONS[name], values[0], values[1], dtype)
    kind = values[0].type
    if name in _SHIFTS:
        return _shift(out, name, values[0], values[1], dtype)
    if isinstance(_element_of(kind), ir.IntType):
        return getattr(out, _INTEGER_METHODS[name])(*values)
    if name in _FLOAT_METHODS:
        return getattr(out, _FLOAT_METHODS[name])(*values)
    intrinsic = f"llvm.{_INTRINSICS.get(name, name)}.{name_of(kind)}"
    return out.call(declare(out.module, intrinsic, kind, *[kind] * len(values)), values)


def needs_every_argument(formula: Formula) -> bool:
    """Whether a formula is float arithmetic, for which LLVM has to compute every argument in full."""
    is_arithmetic = not formula.args or formula.primitive in (*_FLOAT_METHODS, "sqrt")
    return is_arithmetic and all(map(needs_every_argument, formula.args))
