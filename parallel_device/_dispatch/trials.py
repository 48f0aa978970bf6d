"""Specs that no shape rule gives, found while recording by making the call on made-up arrays of the real shapes.

Unlike data must give the same forms. That is no proof, so each replay checks what was assumed.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import optree

from .._ops.call import as_component
from .._ops.functions import Invoke
from .._ops.inference import call_on, infer
from .._ops.record import op_of
from .._ops.views import outcome_of
from .._program.layout import dense_strides, overlaps_itself, read_only
from .._program.program import Instruction, follow
from .._program.spec import Form, Spec, form_of, spec_of
from .._program.template import Operand, fill, per_device
from .._program.trees import flatten
from .._program.types import Array, Component
from .._runtime.slot import Routine
from .._runtime.step import Unplaced
from .._status import TracingError
from .tracing import NEVER, Entry, Trace, current, within
from .value import Request, Value

LARGEST = 2**26
"""The most elements in an operand of a trial, which runs on the host."""

Filling = Callable[[Form], Array]


def _varied(form: Form) -> Array:
    rng = np.random.default_rng(0)
    if form.dtype.kind in "fc":
        real, imaginary = 4 * rng.standard_normal((2, *form.shape))
        return np.asarray(real + 1j * imaginary if form.dtype.kind == "c" else real)
    return np.asarray(rng.integers(0, 2 if form.dtype.kind == "b" else 3, form.shape))


def _rising(form: Form) -> Array:
    return np.arange(1, np.prod(form.shape, dtype=int) + 1).reshape(form.shape)


_FILLINGS: tuple[Filling, ...] = (_varied, _rising, lambda form: np.zeros((), form.dtype))


def _made_up(filling: Filling, form: Form) -> Component:
    shape, dtype, strides = form.shape, form.dtype, form.strides
    if strides is None or 0 in shape:
        strides = dense_strides(shape, dtype.itemsize)
    if overlaps_itself(shape, strides, dtype.itemsize):
        return np.broadcast_to(filling(form).astype(dtype).flat[0], shape)
    low, high = (sum(end(0, step * (length - 1)) for length, step in zip(shape, strides)) for end in (min, max))
    array = np.ndarray(shape, dtype, np.empty(high - low + dtype.itemsize, np.uint8), -low, strides)
    array[...] = filling(form)
    array.flags.writeable = False
    return array[()] if form.scalar else array


def _operand(value: Value, spec: Spec, index: int) -> Component:
    """A constant's own component, if it is at hand, and otherwise its form."""
    part = value.cell.parts[index] if value.is_ready() else None
    part = part.host if type(part) is Unplaced else part
    return read_only(follow(part, value.path, index)) if isinstance(part, np.ndarray) else spec.forms[index]


def _called(instruction: Instruction, index: int, *operands: Component) -> object:
    if isinstance(function := instruction.function, Invoke):
        (args, kwargs), function = function.arguments(operands), function.function
    else:
        args, kwargs = fill((instruction.args, instruction.kwargs), operands, index)
    return function(*args, **kwargs)


def _tried(
    instruction: Instruction, operands: Sequence[object], index: int
) -> Iterator[tuple[optree.PyTreeSpec, list[Form]]]:
    """What one device's call gives for each filling that it accepts."""
    trial = op_of(instruction.function).trial
    is_delicate = trial is not None and trial(*fill((instruction.args, instruction.kwargs), operands, index)) is None
    call = functools.partial(_called, instruction, index)
    for filling in _FILLINGS[: -1 if is_delicate else None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                leaves, structure = flatten(call_on(functools.partial(_made_up, filling), call, tuple(operands), {}))
            forms = [form_of(as_component(leaf)) for leaf in leaves]
        except Exception:  # The data may be to blame. If the call is, a replay reports that.
            continue
        yield structure, forms


def _can_try(instruction: Instruction, specs: Sequence[Spec]) -> bool:
    is_plain = isinstance(instruction.function, Invoke) or not isinstance(instruction.function, Routine)
    return is_plain and all(spec.regular and spec.size <= LARGEST for spec in specs)


def tried_structure(
    instruction: Instruction, values: Sequence[Value], specs: Sequence[Spec]
) -> optree.PyTreeSpec | None:
    """How a built-in call's results are nested, if a trial on some device tells."""
    for index in range(len(specs[0].forms)) if specs and _can_try(instruction, specs) else ():
        for structure, _ in _tried(instruction, [_operand(*each, index) for each in zip(values, specs)], index):
            return structure
    return None


def _tried_spec(entry: Entry, specs: Sequence[Spec], position: int, count: int) -> Spec | None:
    if not _can_try(entry.instruction, specs):
        return None
    forms: list[Form] = []
    is_whole = all(value.replicated for value in entry.outputs)
    for index in range(1 if is_whole else count):
        operands = [*[_operand(*each, index) for each in zip(entry.inputs, specs)], *entry.scalars]
        results = [each for _, each in _tried(entry.instruction, operands, index)]
        if len(found := {each[position] for each in results if len(each) == len(entry.outputs)}) != 1:
            return None
        forms += found
    return spec_of(forms * count if is_whole else forms) if len({form.dtype for form in forms}) == 1 else None


@dataclass(frozen=True)
class _Assumption:
    """What a replay checks of one component."""

    name: str
    form: Form

    def check(self, array: Component) -> np.bool_:
        shape, dtype, strides, _ = form_of(array)
        if (shape, dtype) != self.form[:2] or (0 not in shape and strides != self.form.strides):
            raise TracingError(
                f"The result of {self.name} was recorded with shape {self.form.shape}, dtype {self.form.dtype} and "
                f"strides {self.form.strides}, but this data gives {shape}, {dtype} and {strides}. A recorded "
                "function cannot rely on a shape that depends on the data: return the result, and use it outside."
            )
        return np.True_


def _check(assumption: _Assumption, array: Component) -> np.bool_:
    return assumption.check(array)


def _is_open(value: Value) -> bool:
    return value.cell.step is NEVER and not (value.spec and value.spec.laid_out)


def _seen(value: Value) -> Spec | None:
    """A value's spec, from what is known by now of its base."""
    root, *views = value.ancestry()
    spec = root.spec
    for each in views:
        spec = spec and outcome_of(each.path[-1], spec).spec
    return spec or value.spec


def _assume(trace: Trace, entry: Entry, blank: Value) -> None:
    found = [_seen(value) for value in entry.inputs]
    specs = [spec for spec in found if spec is not None and spec.regular]
    position = [value.cell for value in entry.outputs].index(blank.cell)
    instruction, count = entry.instruction, trace.dispatcher.count
    if instruction.targets:
        bases = list({(base := entry.inputs[at].ancestry()[0]).cell: base for at in instruction.targets}.values())
        blank.spec = bases[position].spec
        return
    if len(specs) < len(found):
        return
    if isinstance(instruction.function, Routine):
        told = instruction.function.result_specs(specs, [slot.name for slot in trace.dispatcher.backend.slots])
    else:
        told = infer(instruction, specs, entry.scalars, count)
    spec = told[position] if told and told[position].laid_out else _tried_spec(entry, specs, position, count)
    if spec is None:
        return
    # The compiler must go on taking the line for one whose results it cannot foretell.
    entry.outputs[position], blank.spec = Value(blank.cell, blank.spec, blank.replicated), spec
    assumptions = per_device([_Assumption(entry.name, form) for form in spec.forms])
    call = Instruction(_check, (assumptions, Operand(0)), {})
    replicated = blank.replicated and spec.uniform
    trace.add(trace.dispatcher, Request(entry.name, call, [blank], [None], [replicated]), entry.site)


def foretell(blank: Value) -> None:
    """Give a blank its spec and layout, and so those that it was made from, as far as no data decides them."""
    if (trace := current()) is None or not _is_open(blank):
        return
    wanted, makers = {blank.cell: blank}, list[tuple[Entry, Value]]()
    for entry in reversed(trace.entries):
        if outputs := [wanted[value.cell] for value in entry.outputs if value.cell in wanted]:
            makers += [(entry, output) for output in outputs]
            roots = [value.ancestry()[0] for value in entry.inputs]
            wanted |= {root.cell: root for root in roots if _is_open(root)}
    for ref, first in trace.first.items():
        if first.cell in wanted and trace.outer is not None:
            with within(trace.outer):
                foretell((outer := ref.get()).ancestry()[0])
            first.spec = _seen(outer)
    for entry, output in reversed(makers):
        _assume(trace, entry, output)
