"""Marks: what is worked out once about a run of sketched ops. Each follows one mark, so together they form a tree."""

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._compiler.kernel import Schedule
from .._compiler.lower import lower
from .._compiler.sections import sectioned
from .._ops.call import Cast
from .._ops.inference import result_forms
from .._ops.maps import overlay, written_by_ufunc
from .._ops.record import Kind, op_of
from .._program.program import Line, Program, instruction_of
from .._program.spec import Form, Spec, form_of, spec_of
from .._program.template import Operand, fill
from .._program.types import Function, Kwargs, Shape

_FORMULA_RATE, _LOOP_RATE = 2e-10, 2e-9
"""Seconds for an element."""
NUMBER_TYPES = (bool, int, float, complex, np.generic)


class Mark:
    """A line, after certain others."""

    __slots__ = (
        "forms",
        "held",
        "inputs",
        "is_read_again",
        "lines",
        "next",
        "register",
        "schedules",
        "seconds",
        "spec",
    )
    spec: Spec
    """Of its result."""

    def __init__(self) -> None:
        self.lines: tuple[Line, ...] = ()
        self.inputs: tuple[Form | type, ...] = ()
        self.forms: tuple[Form, ...] = ()
        """Of the lines' results."""
        self.register = -1
        self.seconds = 0.0
        self.held = 0
        """The bytes of the inputs."""
        self.next: dict[Hashable, Mark | None] = {}
        """By what a call's result depends on. `None` for a call that cannot be sketched."""
        self.schedules: dict[tuple[int, ...], Schedule] = {}
        self.is_read_again = False
        """For an assignment: its value was not a temporary, so it had better be stored."""

    @property
    def shape(self) -> Shape:
        return self.forms[-1].shape

    def schedule(self, kept: tuple[int, ...]) -> Schedule:
        """The stages that compute some of the results."""
        if (found := self.schedules.get(kept)) is None:
            program = Program(self.lines, len(self.inputs), frozenset(kept))
            found = self.schedules[kept] = sectioned(program, lower(program, self.inputs))
        return found

    def followed_by(
        self, function: Function, options: Kwargs, operands: Sequence[int], inputs: Sequence[Any], count: int
    ) -> "Mark | None":
        """The mark of a call on some registers. With ``out`` among the options, it writes the last of them.

        `None` unless it can fail in no way but by floating-point errors. Raises what NumPy would for its shapes.
        """
        examples = [self.forms[each] if each >= 0 else _example(inputs[~each]) for each in operands]
        if not _is_harmless(function, examples):
            return None
        # As in any instruction, numbers come after arrays.
        order = sorted(range(len(operands)), key=lambda place: not isinstance(examples[place], Form))
        args = [Operand(order.index(place)) for place in range(len(operands))]
        examples = [examples[place] for place in order]
        if "out" in options:
            out = args.pop()
            instruction = instruction_of(function, tuple(args), {"out": out}, 0, (out.position,))
            if type(function) is not Cast:
                written_by_ufunc(function, *fill((instruction.args, instruction.kwargs), examples, 0))
            results: list[Form] | None = [examples[out.position]]
        else:
            instruction = instruction_of(function, tuple(args), options)
            results = result_forms(instruction, examples)
        if not results or results[0].strides is None or results[0].dtype.kind not in "biufc":
            return None
        mark, op = Mark(), op_of(function)
        mark.register, mark.forms, mark.spec = self.register + 1, (*self.forms, results[0]), spec_of(results * count)
        line = Line(instruction, tuple([(operands[place], ()) for place in order]), (mark.register,))
        mark.lines, mark.inputs = (*self.lines, line), (*self.inputs, *map(_input_form, inputs[len(self.inputs) :]))
        size = max(math.prod(each.shape) for each in (*examples, *results) if isinstance(each, Form))
        mark.seconds = self.seconds + size * (_FORMULA_RATE if op.formula or op.fold else _LOOP_RATE)
        mark.held = self.held + sum(getattr(each, "nbytes", 0) for each in inputs[len(self.inputs) :])
        return mark


def _example(value: Any) -> Any:
    return value if isinstance(value, NUMBER_TYPES) else form_of(value)


def _input_form(value: Any) -> Form | type:
    return form_of(value) if isinstance(value, np.ndarray | np.generic) else type(value)


def _is_harmless(function: Function, examples: Sequence[Any]) -> bool:
    kinds = {np.dtype(getattr(each, "dtype", type(each))).kind for each in examples}
    op = op_of(function)
    if not kinds <= set("biufc") or any(isinstance(each, Form) and 0 in each.shape for each in examples):
        return False
    if type(function) is Cast:
        return "c" not in kinds
    if function is overlay:
        return True
    if function is operator.pow or getattr(np, function.__name__, None) is not function:
        return False
    if op.kind is Kind.REDUCTION:
        return not function.__name__.startswith("nan")  # They warn of empty slices.
    return op.kind is Kind.MAP and (function is not np.power or not kinds <= set("biu"))
