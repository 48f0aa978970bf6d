"""Machine code for the programs that the lazy graph runs often."""

from collections.abc import Sequence

from ..._ir.types import DType, Function
from ..._ops.callables import Cast
from ..kernel import Expr, is_primitive
from .engine import Engine
from .native import Code, Motion, Signature, cache_entry_for, numpy_loop

GraphInstruction = tuple[Function | None, DType, int, list[int]]
"""Its function or `None` for a cast, its dtype, its place in `_MOTIONS`, and its arguments, which an input lacks."""

_MOTIONS = (Motion.SCALAR, Motion.DENSE, Motion.STRIDED, Motion.CONSTANT)
_RELUCTANCE = 16
"""The arrays of the lazy graph fit the caches, where compiling gains less. So it takes this many times the work."""


def _signature(loops: int, instructions: Sequence[GraphInstruction]) -> Signature:
    inputs, exprs, outputs, names = list[tuple[DType, Motion]](), list[Expr](), [], list[int]()
    for function, dtype, motion, args in instructions:
        if not args:
            names.append(~len(inputs))
            inputs.append((dtype, _MOTIONS[motion]))
            continue
        loop = [instructions[arg][1] for arg in args] if function else [dtype]
        names.append(len(exprs))
        exprs.append(Expr(function or Cast(dtype), tuple([names[arg] for arg in args]), (*loop, dtype), dtype))
        if motion:
            outputs.append((names[-1], _MOTIONS[motion]))
    return Signature(loops, tuple(inputs), tuple(exprs), tuple(outputs), None)


def find_code(engine: Engine, loops: int, instructions: Sequence[GraphInstruction], work: float) -> Code | None:
    """The machine code of a program, if it is ready. Counts the element operations that were spent on it meanwhile."""
    if not all(is_primitive(dtype) for _, dtype, _, _ in instructions):
        return None
    signature = _signature(loops, instructions)
    exprs = signature.exprs
    if not any(expr.formula for expr in exprs) or not all(expr.formula or numpy_loop(expr) for expr in exprs):
        return None
    return engine.code_for(cache_entry_for(signature, len(instructions), 0), work / _RELUCTANCE, len(exprs))
