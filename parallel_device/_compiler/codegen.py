"""LLVM IR for a run of elementwise calls whose results IEEE 754 or integer arithmetic fixes.

There is no fast-math and no contraction into fused multiply-adds, so the bits are NumPy's. A kernel
takes the arrays themselves, and reads their data pointers, lengths and strides from NumPy's C
structure: fetching those in Python would cost more than a block's arithmetic.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._ops.call import Cast
from .._program.types import DType
from .plan import Node

# How an array moves along the innermost loop.
DENSE, STRIDED, CONSTANT, SCALAR = "dense", "strided", "constant", "scalar"
SUMMED = "summed"
"""The last output of a flat kernel may be an array of one element, which gets the sum of the results."""

STREAMED_BYTES = 2**24
"""A kernel that touches this much evicts its own output, so it may as well skip the read that each store costs."""

_LINE = 64
_CHUNK = 64
_WIDE = '"prefer-vector-width"="512"'
"""On Intel's cores, LLVM would leave half of each AVX-512 register unused. Other targets ignore this."""


class Input(NamedTuple):
    dtype: DType
    motion: str


class Instruction(NamedTuple):
    function: Any
    args: tuple[int, ...]
    """`k` for the result of instruction `k`, and `~k` for input `k`."""
    loop: tuple[DType, ...]
    """The dtype that each argument is converted to, then that of the result."""
    dtype: DType


class Segment(NamedTuple):
    """A kernel. Its parameters are the array inputs, the outputs, and then the scalar inputs as 0-d arrays."""

    ndim: int
    inputs: tuple[Input, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[tuple[int, str], ...]
    """The instruction that each comes from, and its motion."""


_BOOL = np.dtype(bool)


def _by_kind(**templates: str) -> dict[str, str]:
    return {kind: template for kinds, template in templates.items() for kind in kinds}


def _comparison(ordered: str, integer: str) -> dict[str, str]:
    signed, unsigned = (integer, integer) if integer in ("eq", "ne") else ("s" + integer, "u" + integer)
    return _by_kind(f=f"fcmp {ordered} T A, B", i=f"icmp {signed} T A, B", ub=f"icmp {unsigned} T A, B")


def _intrinsic(name: str) -> str:
    return f"call T @llvm.{name}.S(T A)"


def _extremum(name: str, beats: str) -> dict[str, str]:
    return _by_kind(
        f=f"fcmp {beats} T A, B; fcmp uno T A, A; or i1 $0, $1; select i1 $2, T A, T B",
        i=f"call T @llvm.s{name}.S(T A, T B)",
        ub=f"call T @llvm.u{name}.S(T A, T B)",
    )


# T is the type and S its suffix, A, B and C are the arguments, and $k is the result of line k.
_INFINITY = "0x7FF0000000000000"
_TEMPLATES: dict[Any, dict[str, str]] = {
    np.add: _by_kind(f="fadd T A, B", iu="add T A, B", b="or T A, B"),
    np.subtract: _by_kind(f="fsub T A, B", iu="sub T A, B"),
    np.multiply: _by_kind(f="fmul T A, B", iu="mul T A, B", b="and T A, B"),
    np.divide: _by_kind(f="fdiv T A, B"),
    np.reciprocal: _by_kind(f="fdiv T 1.0, A"),
    np.square: _by_kind(f="fmul T A, A", iu="mul T A, A"),
    np.negative: _by_kind(f="fneg T A", iu="sub T 0, A"),
    np.positive: _by_kind(fiu="bitcast T A to T"),
    np.absolute: _by_kind(f=_intrinsic("fabs"), i="call T @llvm.abs.S(T A, i1 0)", ub="bitcast T A to T"),
    **{ufunc: _by_kind(f=_intrinsic(ufunc.__name__)) for ufunc in (np.sqrt, np.fabs, np.floor, np.ceil, np.trunc)},
    np.rint: _by_kind(f=_intrinsic("roundeven")),
    np.copysign: _by_kind(f="call T @llvm.copysign.S(T A, T B)"),
    np.maximum: _extremum("max", "ogt"),
    np.minimum: _extremum("min", "olt"),
    np.equal: _comparison("oeq", "eq"),
    np.not_equal: _comparison("une", "ne"),
    np.less: _comparison("olt", "lt"),
    np.less_equal: _comparison("ole", "le"),
    np.greater: _comparison("ogt", "gt"),
    np.greater_equal: _comparison("oge", "ge"),
    np.isnan: _by_kind(f="fcmp uno T A, A"),
    np.isinf: _by_kind(f=f"{_intrinsic('fabs')}; fcmp oeq T $0, {_INFINITY}"),
    np.isfinite: _by_kind(f=f"{_intrinsic('fabs')}; fcmp one T $0, {_INFINITY}"),
    np.bitwise_and: _by_kind(iub="and T A, B"),
    np.bitwise_or: _by_kind(iub="or T A, B"),
    np.bitwise_xor: _by_kind(iub="xor T A, B"),
    np.invert: _by_kind(iub="xor T A, -1"),
    np.logical_and: _by_kind(b="and T A, B"),
    np.logical_or: _by_kind(b="or T A, B"),
    np.logical_xor: _by_kind(b="xor T A, B"),
    np.logical_not: _by_kind(b="xor T A, -1"),
    np.where: _by_kind(fiub="select i1 A, T B, T C"),
    Cast: _by_kind(fiub="bitcast T A to T"),
}
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
_USE_EVERY_ARGUMENT = (np.add, np.subtract, np.multiply, np.divide, np.reciprocal, np.square, np.sqrt, np.negative)


@functools.cache
def _ties_go_to_second(function: np.ufunc, dtype: DType) -> bool:
    """Whether NumPy's loop on this processor picks between zeros of opposite sign as the template does."""
    zeros = np.array([0.0, -0.0] * 67, dtype)
    return bool((np.signbit(function(zeros, -zeros)) == np.signbit(-zeros)).all())


def _is_supported(dtype: DType) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype.char in "fd")


def loop_dtypes(node: Node, kinds: Sequence[DType | type]) -> tuple[DType, ...] | None:
    """The dtypes that NumPy converts a call's arguments to, then that of its result. `None` if it cannot compile."""
    function = node.function
    if isinstance(function, Cast):
        loop: tuple[DType, ...] = (node.dtype, node.dtype)
    elif function is np.where:
        loop = (_BOOL, node.dtype, node.dtype, node.dtype)
    elif function in _LOGICAL:
        loop = (_BOOL,) * (len(kinds) + 1)
    elif isinstance(function, np.ufunc) and function in _TEMPLATES:
        loop = function.resolve_dtypes((*kinds, None))
        if len(set(loop[:-1])) > 1:
            return None
    else:
        return None
    conversions = [*zip(map(np.dtype, kinds), loop), (loop[-1], node.dtype)]
    for source, target in conversions:
        if not (_is_supported(source) and _is_supported(target)) or (source.kind == "f" and target.kind in "iu"):
            return None
    if function in (np.minimum, np.maximum) and loop[0].kind == "f" and not _ties_go_to_second(function, loop[0]):
        return None
    return loop if loop[-2].kind in _templates_of(function) else None


def _templates_of(function: Any) -> dict[str, str]:
    return _TEMPLATES[Cast if isinstance(function, Cast) else function]


def _type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _stored_type(dtype: DType) -> str:
    return "i8" if dtype.kind == "b" else _type(dtype)


class _Writer:
    """Lines of IR, with a fresh name for each result."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()

    def emit(self, expression: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def convert(self, value: str, source: DType, target: DType) -> str:
        old, new = _type(source), _type(target)
        if old == new:
            return value
        if target.kind == "b":
            return self.emit(f"fcmp une {old} {value}, 0.0" if source.kind == "f" else f"icmp ne {old} {value}, 0")
        if source.kind == "f":
            how = "fpext" if target.itemsize > source.itemsize else "fptrunc"
        elif target.kind == "f":
            how = "sitofp" if source.kind == "i" else "uitofp"
        elif source.kind != "b" and target.itemsize < source.itemsize:
            how = "trunc"
        else:
            how = "sext" if source.kind == "i" else "zext"
        return self.emit(f"{how} {old} {value} to {new}")

    def apply(self, function: Any, args: Sequence[str], dtype: DType) -> str:
        suffix = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else _type(dtype)
        names = {"T": _type(dtype), **dict(zip("ABC", args))}
        result = ""
        for number, line in enumerate(_templates_of(function)[dtype.kind].split("; ")):
            words = line.replace(".S(", f".{suffix}( ").replace(",", " ,").replace(")", " )").split()
            if words[0] == "call":
                parameters = ", ".join(names.get(word, word) for word in words[3::3])
                self.declarations.add(f"declare {names['T']} {words[2]}{parameters})")
            result = names[f"${number}"] = self.emit(" ".join(names.get(word, word) for word in words))
        return result

    def address(self, array: int, dtype: DType, motion: str) -> str:
        if motion in (DENSE, SUMMED):
            return self.emit(f"getelementptr {_stored_type(dtype)}, ptr %p{array}, i64 %i")
        return self.advanced(array, "%i") if motion == STRIDED else f"%p{array}"

    def advanced(self, array: int, steps: str) -> str:
        return self.emit(f"getelementptr i8, ptr %p{array}, i64 {self.emit(f'mul i64 {steps}, %s{array}')}")

    def field(self, array: str, position: int) -> str:
        """A pointer-sized field of a PyArrayObject: 0 is its data, 2 its lengths, 3 its strides."""
        offset = object.__basicsize__ + position * ctypes.sizeof(ctypes.c_void_p)
        return self.emit(f"load ptr, ptr {self.emit(f'getelementptr i8, ptr {array}, i64 {offset}')}")

    def entry(self, pointer: str, position: int) -> str:
        return self.emit(f"load i64, ptr {self.emit(f'getelementptr i64, ptr {pointer}, i64 {position}')}")


def _parameters(segment: Segment) -> list[int]:
    """The position of each input among the kernel's parameters."""
    arrays = [place for place, each in enumerate(segment.inputs) if each.motion != SCALAR]
    scalars = [place for place, each in enumerate(segment.inputs) if each.motion == SCALAR]
    return [
        arrays.index(place) if place in arrays else len(arrays) + len(segment.outputs) + scalars.index(place)
        for place in range(len(segment.inputs))
    ]


def _must_be_forced(segment: Segment) -> list[int]:
    """The results that LLVM could skip computing, losing the floating-point flags that NumPy would raise."""
    certain = {position for position, _ in segment.outputs}
    for instruction in segment.instructions:
        if instruction.function in _USE_EVERY_ARGUMENT:
            certain.update(instruction.args)
    return [
        position
        for position, instruction in enumerate(segment.instructions)
        if position not in certain and instruction.dtype.kind == "f"
    ]


def _row(segment: Segment, out: _Writer, arrays: int, count: int) -> None:
    """The innermost loop. It returns a digest of the results that must be computed though unused."""
    signature = "".join(f", ptr noalias %p{array}, i64 %s{array}" for array in range(count))
    out.lines += [f"define internal i32 @row(i64 %n{signature}) alwaysinline {{", "start:", "br label %loop", "loop:"]
    out.lines += ["%i = phi i64 [0, %start], [%next, %loop]", "%digest = phi i32 [0, %start], [%digested, %loop]"]
    inputs = []
    for parameter, (dtype, motion) in zip(_parameters(segment), segment.inputs):
        value = out.emit(f"load {_stored_type(dtype)}, ptr {out.address(parameter, dtype, motion)}, align 1")
        inputs.append((out.convert(value, np.dtype(np.uint8), dtype) if dtype.kind == "b" else value, dtype))
    results: list[tuple[str, DType]] = []
    for function, args, loop, dtype in segment.instructions:
        converted = [out.convert(*(results[arg] if arg >= 0 else inputs[~arg]), to) for arg, to in zip(args, loop)]
        results.append((out.convert(out.apply(function, converted, loop[-2]), loop[-1], dtype), dtype))
    for parameter, (position, motion) in enumerate(segment.outputs, arrays - len(segment.outputs)):
        value, dtype = results[position]
        value = out.convert(value, dtype, np.dtype(np.uint8)) if dtype.kind == "b" else value
        out.lines.append(f"store {_stored_type(dtype)} {value}, ptr {out.address(parameter, dtype, motion)}, align 1")
    digest = "%digest"
    for position in _must_be_forced(segment):
        value, dtype = results[position]
        bits = np.dtype(f"u{dtype.itemsize}")
        value = out.convert(out.emit(f"bitcast {_type(dtype)} {value} to {_type(bits)}"), bits, np.dtype(np.uint32))
        digest = out.emit(f"xor i32 {digest}, {value}")
    out.lines += [f"%digested = bitcast i32 {digest} to i32", "%next = add nuw nsw i64 %i, 1"]
    out.lines += [f"br i1 {out.emit('icmp slt i64 %next, %n')}, label %loop, label %done"]
    out.lines += ["done:", "ret i32 %digested", "}"]


def _flat(segment: Segment, out: _Writer, arrays: int, count: int) -> None:
    """A whole flat run. If it is long, aligned outputs are made in chunks on the stack and written past the cache."""
    first = arrays - len(segment.outputs)
    sizes = {array: segment.instructions[at].dtype.itemsize for array, (at, _) in enumerate(segment.outputs, first)}
    signature = "".join(f", ptr %p{array}, i64 %s{array}" for array in range(count))
    out.lines += [f"define internal void @flat(i64 %n{signature}) alwaysinline {{", "start:", "%sink = alloca i32"]
    buffers = {array: out.emit(f"alloca [{_CHUNK * size} x i8], align {_LINE}") for array, size in sizes.items()}
    read = sum(dtype.itemsize for dtype, motion in segment.inputs if motion in (DENSE, STRIDED))
    streams = out.emit(f"icmp sge i64 %n, {STREAMED_BYTES // (read + sum(sizes.values()))}")
    for array in sizes:
        skew = out.emit(f"and i64 {out.emit(f'ptrtoint ptr %p{array} to i64')}, {_LINE - 1}")
        streams = out.emit(f"and i1 {streams}, {out.emit(f'icmp eq i64 {skew}, 0')}")
    out.lines += ["br label %chunk", "chunk:", "%i = phi i64 [0, %start], [%next, %copy]", "%left = sub i64 %n, %i"]
    is_chunk = out.emit(f"and i1 {streams}, {out.emit(f'icmp sgt i64 %left, {_CHUNK}')}")
    pointers = [out.advanced(array, "%i") for array in range(count)]
    passed = pointers.copy()
    for array, buffer in buffers.items():
        passed[array] = out.emit(f"select i1 {is_chunk}, ptr {buffer}, ptr {pointers[array]}")
    length = out.emit(f"select i1 {is_chunk}, i64 {_CHUNK}, i64 %left")
    out.lines.append(f"store volatile i32 {out.emit(f'call i32 @row(i64 {length}{_passing(passed)})')}, ptr %sink")
    out.lines += [f"br i1 {is_chunk}, label %copy, label %done", "copy:"]
    line = f"<{_LINE // 8} x i64>"
    for array, size in sizes.items():
        for offset in range(0, _CHUNK * size, _LINE):
            source = out.emit(f"getelementptr i8, ptr {buffers[array]}, i64 {offset}")
            target = out.emit(f"getelementptr i8, ptr {pointers[array]}, i64 {offset}")
            value = out.emit(f"load {line}, ptr {source}, align {_LINE}")
            out.lines.append(f"store {line} {value}, ptr {target}, align {_LINE}, !nontemporal !{{i32 1}}")
    out.lines += [f"%next = add i64 %i, {_CHUNK}", "br label %chunk", "done:", "fence seq_cst", "ret void", "}"]


def _passing(pointers: Sequence[str]) -> str:
    return "".join(f", ptr {pointer}, i64 %s{array}" for array, pointer in enumerate(pointers))


def _pairwise(segment: Segment, out: _Writer, arrays: int, count: int) -> None:
    """The sum of a run of over 64 results, added in NumPy's order: halves, down to eight lanes over 128 at most."""
    kind = _type(segment.instructions[segment.outputs[-1][0]].dtype)
    lanes = f"<8 x {kind}>"

    def arguments(skip: str, buffer: str) -> str:
        return _passing([buffer if array == arrays - 1 else out.advanced(array, skip) for array in range(count)])

    signature = "".join(f", ptr %p{array}, i64 %s{array}" for array in range(count))
    out.lines += [f"define internal {kind} @pairwise(i64 %n{signature}) {_WIDE} {{", "start:"]
    out.lines += [f"%buffer = alloca [128 x {kind}], align 64", "%sink = alloca i32"]
    out.lines += [f"br i1 {out.emit('icmp sgt i64 %n, 128')}, label %split, label %leaf", "split:"]
    half = out.emit(f"and i64 {out.emit('lshr i64 %n, 1')}, -8")
    first = out.emit(f"call {kind} @pairwise(i64 {half}{arguments('0', 'null')})")
    second = out.emit(f"call {kind} @pairwise(i64 {out.emit(f'sub i64 %n, {half}')}{arguments(half, 'null')})")
    out.lines += [f"ret {kind} {out.emit(f'fadd {kind} {first}, {second}')}", "leaf:"]
    digest = out.emit(f"call i32 @row(i64 %n{arguments('0', '%buffer')})")
    out.lines += [f"store volatile i32 {digest}, ptr %sink", "%whole = and i64 %n, -8"]
    out.lines += [f"%head = load {lanes}, ptr %buffer", "br label %wide", "wide:"]
    out.lines += ["%i = phi i64 [8, %leaf], [%next, %wide]", f"%sums = phi {lanes} [%head, %leaf], [%more, %wide]"]
    loaded = out.emit(f"load {lanes}, ptr {out.emit(f'getelementptr {kind}, ptr %buffer, i64 %i')}")
    out.lines += [f"%more = fadd {lanes} %sums, {loaded}", "%next = add i64 %i, 8"]
    out.lines += [f"br i1 {out.emit('icmp slt i64 %next, %whole')}, label %wide, label %fold", "fold:"]
    terms = [out.emit(f"extractelement {lanes} %more, i32 {lane}") for lane in range(8)]
    while len(terms) > 1:
        terms = [out.emit(f"fadd {kind} {left}, {right}") for left, right in zip(terms[::2], terms[1::2])]
    out.lines += ["br label %check", "check:", "%j = phi i64 [%whole, %fold], [%k, %tail]"]
    out.lines.append(f"%total = phi {kind} [{terms[0]}, %fold], [%grown, %tail]")
    out.lines += [f"br i1 {out.emit('icmp slt i64 %j, %n')}, label %tail, label %done", "tail:"]
    loaded = out.emit(f"load {kind}, ptr {out.emit(f'getelementptr {kind}, ptr %buffer, i64 %j')}")
    out.lines += [f"%grown = fadd {kind} %total, {loaded}", "%k = add i64 %j, 1", "br label %check"]
    out.lines += ["done:", f"ret {kind} %total", "}"]


def parameter_count(segment: Segment) -> int:
    return len(segment.inputs) + len(segment.outputs)


def source_of(segment: Segment) -> str:
    """A module whose function ``kernel`` runs the segment on non-empty arrays, and returns the C flags it raised."""
    out, count = _Writer(), parameter_count(segment)
    arrays = count - sum(each.motion == SCALAR for each in segment.inputs)
    _row(segment, out, arrays, count)
    if is_summed := any(motion == SUMMED for _, motion in segment.outputs):
        _pairwise(segment, out, arrays, count)
    if is_flat := segment.ndim == 1 and all(motion == DENSE for _, motion in segment.outputs):
        _flat(segment, out, arrays, count)

    signature = ", ".join(f"ptr %a{array}" for array in range(count))
    out.lines += [f"define i32 @kernel({signature}) {_WIDE} {{", "start:"]
    sink = out.emit("alloca i32")
    out.emit("call i32 @feclearexcept(i32 63)")
    pointers = [out.field(f"%a{array}", 0) for array in range(count)]
    lengths = [out.entry(out.field("%a0", 2), axis) for axis in range(segment.ndim)]
    strides = [[out.entry(out.field(f"%a{a}", 3), axis) for axis in range(segment.ndim)] for a in range(arrays)]
    outer = range(segment.ndim - 1)
    for axis in outer:
        out.lines += [f"br label %before{axis}", f"before{axis}:", f"br label %axis{axis}", f"axis{axis}:"]
        out.lines.append(f"%j{axis} = phi i64 [0, %before{axis}], [%k{axis}, %after{axis}]")
        for array in range(arrays):
            offset = out.emit(f"mul i64 %j{axis}, {strides[array][axis]}")
            pointers[array] = out.emit(f"getelementptr i8, ptr {pointers[array]}, i64 {offset}")
    passed = "".join(f", ptr {pointers[a]}, i64 {strides[a][-1] if a < arrays else 0}" for a in range(count))
    if is_summed:
        kind = _type(segment.instructions[segment.outputs[-1][0]].dtype)
        total = out.emit(f"call {kind} @pairwise(i64 {lengths[0]}{passed})")
        out.lines.append(f"store {kind} {total}, ptr {pointers[arrays - 1]}")
    elif is_flat:
        out.lines.append(f"call void @flat(i64 {lengths[0]}{passed})")
    else:
        out.lines.append(f"store volatile i32 {out.emit(f'call i32 @row(i64 {lengths[-1]}{passed})')}, ptr {sink}")
    for axis in reversed(outer):
        out.lines += [f"br label %after{axis}", f"after{axis}:", f"%k{axis} = add i64 %j{axis}, 1"]
        more = out.emit(f"icmp slt i64 %k{axis}, {lengths[axis]}")
        out.lines += [f"br i1 {more}, label %axis{axis}, label %end{axis}", f"end{axis}:"]
    out.lines += [f"ret i32 {out.emit('call i32 @fetestexcept(i32 63)')}", "}"]
    declarations = ["declare i32 @feclearexcept(i32)", "declare i32 @fetestexcept(i32)", *sorted(out.declarations)]
    return "\n".join([*declarations, *out.lines])
