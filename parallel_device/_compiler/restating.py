"""Restating a program of maps and reductions so that it takes few passes. It is a pure function.

Statistics become maps and plain reductions, equal ones are made once, and lines that can share a pass are put together.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._ops.call import Cast
from .._ops.inference import result_forms
from .._ops.record import Kind, op_of
from .._program.layout import dense_strides
from .._program.program import Instruction, Line, Path, Program, excerpt, instruction_of
from .._program.spec import Form, form_of
from .._program.template import Operand
from .._program.types import Args, DType, Function, Kwargs, Number
from .folds import reduced_axes
from .forms import infer_lines
from .kernel import is_primitive


class Restated(NamedTuple):
    program: Program
    """Its inputs are the original's, and then `constants`."""
    constants: tuple[Number, ...]
    results: dict[int, int]
    """For each register that the original keeps: the one that has its value."""
    hides_warnings: bool
    """Where NumPy would warn whatever its ``errstate``, it raises the flag "invalid"."""


def input_form(value: object) -> Form | type:
    """What lowering needs to know of an input."""
    return type(value) if type(value) in (bool, int, float, complex) else form_of(value)


class _Symbol:
    """Stands for an array in a composite. NumPy calls on it add lines."""

    def __init__(self, script: "_Script", operand: tuple[int, Path], form: Form) -> None:
        self._script, self.operand, self.form = script, operand, form
        self.shape, self.dtype = form.shape, form.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object) -> "_Symbol":
        return self._script.call(ufunc, args, {})

    def __array_function__(self, function: Function, types: object, args: Args, kwargs: Kwargs) -> "_Symbol":
        return self._script.call(function, args, kwargs)

    def astype(self, dtype: DType) -> "_Symbol":
        return self._script.call(Cast(np.dtype(dtype)), (self,), {})


class _Script:
    """The lines of a restated program so far. Each has one result, numbered as the line is."""

    def __init__(self, inputs: int) -> None:
        self.lines: list[Line] = []
        self.constants: list[Number] = []
        self._inputs = inputs
        self._known: dict[Hashable, _Symbol] = {}

    def add(self, instruction: Instruction, operands: Sequence[tuple[int, Path]]) -> int:
        self.lines.append(Line(instruction, tuple(operands), (len(self.lines),)))
        return len(self.lines) - 1

    def _constant(self, value: Number) -> tuple[int, Path]:
        self.constants.append(value)
        return ~(self._inputs + len(self.constants) - 1), ()

    def call(self, function: Function, args: Sequence[Any], options: Kwargs) -> _Symbol:
        if op_of(function).kind is Kind.REDUCTION:
            options = {"axis": options.get("axis"), "keepdims": options.get("keepdims", False)}
        instruction = instruction_of(function, tuple(map(Operand, range(len(args)))), options)
        key = instruction, *[arg.operand if type(arg) is _Symbol else repr(arg) for arg in args]
        if key not in self._known:
            forms = result_forms(instruction, [arg.form if type(arg) is _Symbol else arg for arg in args])
            if forms is None:
                raise NotImplementedError
            operands = [arg.operand if type(arg) is _Symbol else self._constant(arg) for arg in args]
            self._known[key] = _Symbol(self, (self.add(instruction, operands), ()), forms[0])
        return self._known[key]

    def reduce(self, instruction: Instruction, operand: tuple[int, Path], form: Form | type) -> int | None:
        """The register of a reduction's result, if it can be restated."""
        if not isinstance(form, Form) or not is_primitive(form.dtype) or math.prod(form.shape) < 2:
            return None
        if form.strides != dense_strides(form.shape, form.dtype.itemsize) or len(instruction.args) > 1:
            return None
        op, array, options = op_of(instruction.function), _Symbol(self, operand, form), instruction.kwargs
        try:
            if op.composite and options.keys() <= {"axis", "keepdims", "ddof", "ord"}:
                return int(op.composite(array, **options).operand[0])
            is_plain = op.fold is not None and options.keys() <= {"axis", "keepdims"}
            return self.call(instruction.function, [array], options).operand[0] if is_plain else None
        except NotImplementedError:
            return None


def _in_passes(program: Program, inputs: Sequence[Form | type], smallest: int) -> list[int]:
    """An order for the lines. A reduction along the first axis ends a pass, so its result is first read in the next.

    Reductions come as early as they can, maps as late, and small ops that need nothing from a pass come before it.
    """
    passes: list[int] = []
    ready: dict[int, int] = {}
    is_early: list[bool] = []
    for number, (line, known) in enumerate(zip(program.lines, infer_lines(program, inputs))):
        reads = [register for register, _ in line.operands if register >= 0]
        passes.append(max([ready[register] for register in reads], default=0))
        forms = [each for each in (*[seen.form for seen in known[0]], *known[1]) if type(each) is Form] if known else []
        is_small = all(math.prod(form.shape) < smallest for form in forms)
        is_early.append(is_small and all(is_early[read] or passes[read] < passes[number] for read in reads))
        is_reduction = op_of(line.instruction.function).kind is Kind.REDUCTION
        ends = is_reduction and not is_small and 0 in reduced_axes(line.instruction, forms[0].shape)
        ready[number] = passes[number] + ends
    needed: dict[int, int] = {}
    for number, line in reversed(list(enumerate(program.lines))):
        if op_of(line.instruction.function).kind is Kind.MAP and not is_early[number]:
            passes[number] = needed.get(number, passes[number])
        for register, _ in line.operands:
            needed[register] = min(needed.get(register, passes[number]), passes[number])
    return sorted(range(len(passes)), key=lambda number: (passes[number], not is_early[number]))


def restate(program: Program, inputs: tuple[Form | type, ...], smallest: int) -> Restated:
    """For lines that each have one result, and write nothing. Ops on fewer than `smallest` elements are small."""
    script, names, hides_warnings = _Script(program.inputs), dict[int, int](), False
    for line, known in zip(program.lines, infer_lines(program, inputs)):
        operands = [(names.get(register, register), path) for register, path in line.operands]
        function, register = line.instruction.function, None
        if known and len(operands) == 1 and op_of(function).kind is Kind.REDUCTION:
            register = script.reduce(line.instruction, operands[0], known[0][0].form)
            hides_warnings |= register is not None and function.__name__.startswith("nan")
        names[line.results[0]] = script.add(line.instruction, operands) if register is None else register
    lines, constants = tuple(script.lines), tuple(script.constants)
    restated = Program(lines, program.inputs + len(constants), frozenset([names[each] for each in program.kept]))
    order = _in_passes(restated, (*inputs, *map(input_form, constants)), smallest)
    ordered, renamed = excerpt(restated, order, range(-1, ~restated.inputs, -1))
    return Restated(ordered, constants, {each: renamed[names[each]] for each in program.kept}, hides_warnings)
