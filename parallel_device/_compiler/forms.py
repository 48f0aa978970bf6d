"""What each line of a program reads and gives on one device, found without data."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._ops.call import Cast
from .._ops.inference import result_forms
from .._program.layout import hollow, overlaps_itself
from .._program.program import Instruction, Line, Path, Program, follow
from .._program.spec import Form, form_of
from .._program.template import fill


class Seen(NamedTuple):
    """An operand: a register, seen through its views."""

    register: int
    path: Path
    whole: Form | type
    form: Form | type
    offset: int


def _see(register: int, path: Path, whole: Form | type | None) -> Seen | None:
    if whole is None or not path:
        return None if whole is None else Seen(register, path, whole, whole, 0)
    if not isinstance(whole, Form) or whole.strides is None:
        return None
    array = hollow(whole.shape, whole.dtype, whole.strides)
    view = follow(array, path, 0)
    if not np.may_share_memory(array, view):  # In this layout, NumPy copies.
        return None
    return Seen(register, path, whole, form_of(view), view.ctypes.data - array.ctypes.data)


def _after_write(base: Form | type | None) -> Form | None:
    """A copy that is made for a write has its base's layout, unless that is a broadcast one."""
    if not isinstance(base, Form) or base.strides is None:
        return None
    is_kept = not overlaps_itself(base.shape, base.strides, base.dtype.itemsize)
    return Form(base.shape, base.dtype, base.strides if is_kept else None)


@functools.lru_cache(maxsize=1024)
def _results_of(instruction: Instruction, *forms: Form | type) -> list[Form] | None:
    """A long formula makes the same few calls again and again."""
    examples = [form if isinstance(form, Form) else form(1) for form in forms]
    if isinstance(instruction.function, Cast):  # Only the layout matters, and a complex stand-in could warn.
        examples = [each._replace(dtype=np.dtype(float)) if each.dtype.kind == "c" else each for each in examples]
    return result_forms(instruction, examples)


def _infer(line: Line, forms: dict[int, Form | type]) -> tuple[list[Seen], list[Form]] | None:
    operands = [seen for register, path in line.operands if (seen := _see(register, path, forms.get(register)))]
    if len(operands) < len(line.operands):
        return None
    if line.instruction.targets:
        return operands, []
    results = _results_of(line.instruction, *[seen.form for seen in operands])
    return None if results is None or len(results) != len(line.results) else (operands, results)


def infer_lines(program: Program, inputs: Sequence[Form | type]) -> list[tuple[list[Seen], list[Form]] | None]:
    """For each line, if they can be told: its operands, and the forms of its results unless it writes."""
    forms = {~position: form for position, form in enumerate(inputs)}
    found = []
    for line in program.lines:
        try:
            known = _infer(line, forms)
        except Exception:  # Run by itself, the line raises NumPy's error again.
            known = None
        found.append(known)
        results = [_after_write(forms.get(base)) for base in line.bases] or (known[1] if known else [])
        forms.update((register, form) for register, form in zip(line.results, results) if form is not None)
    return found


def accepts_write(line: Line, operands: Sequence[Seen]) -> bool:
    """Whether NumPy allows the shapes and dtypes of a map with ``out``."""
    forms, instruction = [seen.form for seen in operands], line.instruction
    empty = [np.empty(0, form.dtype) if isinstance(form, Form) else form(1) for form in forms]
    try:
        instruction.function(*fill(instruction.args, empty, 0), **fill(instruction.kwargs, empty, 0))
        shape = np.broadcast_shapes(*[form.shape for form in forms if isinstance(form, Form)])
    except (TypeError, ValueError):
        return False
    target = forms[instruction.targets[0]]
    return isinstance(target, Form) and target.shape == shape
