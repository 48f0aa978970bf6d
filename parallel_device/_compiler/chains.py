"""Chains of writes. A kernel ends at a write, so one that replaces a whole array amid maps is lowered as a map.

Only kernels see the change. A line that runs by itself, as in a replay, is still the write.
"""

import math
from collections.abc import Sequence

from .._ops.call import Cast
from .._ops.inference import result_forms
from .._ops.record import Kind, op_of
from .._program.program import Line, Program, instruction_of
from .._program.spec import Form
from .borders import is_dense
from .forms import Seen, accepts_write, infer_lines


def _is_partial(seen: Seen) -> bool:
    """Whether an operand is a view other than one like ``x[:]``."""
    return bool(seen.path) and (seen.form, seen.offset) != (seen.whole, 0)


def _as_map(line: Line, operands: Sequence[Seen]) -> Line | None:
    """The map that gives the array which a write leaves. It keeps the target among its operands, for a replay."""
    instruction = line.instruction
    function, (position, *others) = instruction.function, instruction.targets
    form = operands[position].form
    if others or _is_partial(operands[position]) or instruction.kwargs.keys() != {"out"} or not op_of(function).formula:
        return None
    examples = [seen.form if isinstance(seen.form, Form) else seen.form(1) for seen in operands]
    if any(isinstance(each, complex) or (isinstance(each, Form) and each.dtype.kind == "c") for each in examples):
        return None  # Their loops may round differently in place, and their casts warn.
    if not (isinstance(form, Form) and is_dense(form) and accepts_write(line, operands)):
        return None
    if isinstance(function, Cast) and getattr(examples[instruction.args[0].position], "dtype", None) != form.dtype:
        return None
    pure = instruction_of(function, instruction.args, {})
    reads = tuple([(seen.register, seen.path if _is_partial(seen) else ()) for seen in operands])
    return Line(pure, reads, line.results) if result_forms(pure, examples) == [form] else None


def chained(program: Program, inputs: Sequence[Form | type], smallest: int) -> Program:
    """The program with maps for the writes that follow or feed another line in a run of maps of one shape."""
    if len(program.lines) < 2 or not any(line.instruction.targets for line in program.lines):
        return program
    lines, shape = list(program.lines), None
    made: set[int] = set()
    """The results of the run so far."""
    writes: dict[int, tuple[int, Line]] = {}
    """Its writes that could be maps, by their results."""
    for number, (line, known) in enumerate(zip(program.lines, infer_lines(program, inputs))):
        operands, results = known or ([], [])
        forms = [form for form in (*results, *[seen.form for seen in operands]) if isinstance(form, Form)]
        widest = max([form.shape for form in forms], key=math.prod, default=())
        if known and math.prod(widest) < smallest and not line.instruction.targets:
            continue
        kind = op_of(line.instruction.function).kind
        is_viewed = any(_is_partial(seen) and seen.register in made for seen in operands)
        if widest != shape or is_viewed or kind not in (Kind.MAP, Kind.REDUCTION) or math.prod(widest) < smallest:
            made, writes, shape = set(), {}, widest
        # A run of nothing but writes stays in place, where it needs no memory, as in NumPy.
        pure = _as_map(line, operands) if made and kind is Kind.MAP and line.instruction.targets else None
        if pure or not line.instruction.targets:
            for register in writes.keys() & {seen.register for seen in operands}:
                place, earlier = writes.pop(register)
                lines[place] = earlier
        if pure and line.bases[0] in made:
            lines[number] = pure
        elif pure:
            writes[line.results[0]] = number, pure
        if known and kind is Kind.MAP and (pure or not line.instruction.targets):
            made.update(line.results)
        else:
            shape = None
    return Program(tuple(lines), program.inputs, program.kept)
