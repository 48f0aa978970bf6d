"""Abstract evaluation while tracing: where no shape rule gives a spec, the call is made on full-size dummy arrays.

Different dummy data must give the same metadata. That is no proof, so each replay checks what was assumed.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import optree

from ..._dispatch.results import spec_of_value
from ..._dispatch.trace_hook import NEVER, within
from ..._dispatch.value import Request, Value
from ..._ir.layout import read_only
from ..._ir.metadata import ArrayMeta, TensorSpec, meta_of, spec_of
from ..._ir.program import Instruction, follow
from ..._ir.template import Operand, fill, per_device
from ..._ir.types import Component
from ..._ops.abstract_eval import infer, metas_by_evaluation
from ..._ops.record import op_of
from ..._ops.user_functions import Invoke
from ..._ops.views import outcome_of
from ..._runtime.slot import Routine
from ..._runtime.step import Unplaced
from ..._status import TracingError

if TYPE_CHECKING:
    from .trace import Trace, TracedOp

_MAX_DUMMY_SIZE = 2**26
"""The most elements in an operand of an abstract evaluation, which runs on the host."""


def _operand(value: Value, spec: TensorSpec, index: int) -> Component:
    """A constant's own component, if it is at hand, and otherwise its metadata."""
    part = value.storage.parts[index] if value.is_ready() else None
    part = part.host if type(part) is Unplaced else part
    return read_only(follow(part, value.path, index)) if isinstance(part, np.ndarray) else spec.metas[index]


def _call(instruction: Instruction, index: int, *operands: Component) -> object:
    if isinstance(function := instruction.function, Invoke):
        (args, kwargs), function = function.arguments(operands), function.function
    else:
        args, kwargs = fill((instruction.args, instruction.kwargs), operands, index)
    return function(*args, **kwargs)


def _abstract_eval(
    instruction: Instruction, operands: Sequence[object], index: int
) -> Iterator[tuple[optree.PyTreeSpec, list[ArrayMeta]]]:
    """The structure and metadata of one device's results, for each kind of dummy data that the call accepts."""
    trial = op_of(instruction.function).trial
    is_delicate = trial is not None and trial(*fill((instruction.args, instruction.kwargs), operands, index)) is None
    return metas_by_evaluation(functools.partial(_call, instruction, index), tuple(operands), {}, not is_delicate)


def _can_evaluate(instruction: Instruction, specs: Sequence[TensorSpec]) -> bool:
    is_plain = isinstance(instruction.function, Invoke) or not isinstance(instruction.function, Routine)
    return is_plain and all(spec.regular and spec.size <= _MAX_DUMMY_SIZE for spec in specs)


def infer_structure(trace: "Trace", instruction: Instruction, values: Sequence[Value]) -> optree.PyTreeSpec | None:
    """The tree structure of a built-in call's results, or `None` if abstract evaluation fails on every device."""
    specs = [value.spec or spec_of_value(trace.dispatcher, value) for value in values]
    for index in range(len(specs[0].metas)) if specs and _can_evaluate(instruction, specs) else ():
        for structure, _ in _abstract_eval(instruction, [_operand(*each, index) for each in zip(values, specs)], index):
            return structure
    return None


def _evaluate_spec(entry: "TracedOp", specs: Sequence[TensorSpec], position: int, count: int) -> TensorSpec | None:
    """The spec of an op's output at `position`, or `None` unless all the dummy data agree on it."""
    if not _can_evaluate(entry.instruction, specs):
        return None
    metas: list[ArrayMeta] = []
    is_whole = all(value.replicated for value in entry.outputs)
    for index in range(1 if is_whole else count):
        operands = [*[_operand(*each, index) for each in zip(entry.inputs, specs)], *entry.scalars]
        results = [each for _, each in _abstract_eval(entry.instruction, operands, index)]
        if len(found := {each[position] for each in results if len(each) == len(entry.outputs)}) != 1:
            return None
        metas += found
    return spec_of(metas * count if is_whole else metas) if len({meta.dtype for meta in metas}) == 1 else None


@dataclass(frozen=True)
class _Assumption:
    """The metadata that was assumed for one component, which each replay checks."""

    name: str
    meta: ArrayMeta

    def check(self, array: Component) -> np.bool_:
        shape, dtype, strides, _ = meta_of(array)
        if (shape, dtype) != self.meta[:2] or (0 not in shape and strides != self.meta.strides):
            raise TracingError(
                f"The result of {self.name} was recorded with shape {self.meta.shape}, dtype {self.meta.dtype} and "
                f"strides {self.meta.strides}, but this data gives {shape}, {dtype} and {strides}. A recorded "
                "function cannot rely on a shape that depends on the data: return the result, and use it outside."
            )
        return np.True_


def _is_open(value: Value) -> bool:
    return value.storage.step is NEVER and not (value.spec and value.spec.laid_out)


def _known_spec(value: Value) -> TensorSpec | None:
    """A value's spec, from what is known by now of its base."""
    root, *views = value.ancestry()
    spec = root.spec
    for each in views:
        spec = spec and outcome_of(each.path[-1], spec).spec
    return spec or value.spec


def _assume_spec(trace: "Trace", entry: "TracedOp", tracer: Value) -> None:
    """Give an output of `entry` a spec, if one can be found. Unless the op is a write, record a check of it too."""
    found = [_known_spec(value) for value in entry.inputs]
    specs = [spec for spec in found if spec is not None and spec.regular]
    position = [value.storage for value in entry.outputs].index(tracer.storage)
    instruction, count = entry.instruction, trace.dispatcher.count
    if instruction.targets:
        bases = list({(base := entry.inputs[at].ancestry()[0]).storage: base for at in instruction.targets}.values())
        tracer.spec = bases[position].spec
        return
    if len(specs) < len(found):
        return
    if isinstance(instruction.function, Routine):
        inferred = instruction.function.result_specs(specs, [slot.name for slot in trace.dispatcher.backend.slots])
    else:
        inferred = infer(instruction, specs, entry.scalars, count)
    spec = (
        inferred[position]
        if inferred and inferred[position].laid_out
        else _evaluate_spec(entry, specs, position, count)
    )
    if spec is None:
        return
    # The compiler must still treat the node as one whose result metadata is unknown.
    entry.outputs[position], tracer.spec = Value(tracer.storage, tracer.spec, tracer.replicated), spec
    assumptions = per_device([_Assumption(entry.name, meta) for meta in spec.metas])
    call = Instruction(_Assumption.check, (assumptions, Operand(0)), {})
    replicated = tracer.replicated and spec.uniform
    trace.add(trace.dispatcher, Request(entry.name, call, [tracer], [None], [replicated]), entry.site)


def infer_spec(trace: "Trace", value: Value) -> None:
    """Give a tracer, and those that it was made from, their specs and layouts, as far as no data decides them."""
    if not _is_open(value):
        return
    wanted, makers = {value.storage: value}, list[tuple["TracedOp", Value]]()
    for entry in reversed(trace.entries):
        if outputs := [wanted[value.storage] for value in entry.outputs if value.storage in wanted]:
            makers += [(entry, output) for output in outputs]
            roots = [value.ancestry()[0] for value in entry.inputs]
            wanted |= {root.storage: root for root in roots if _is_open(root)}
    for ref, first in trace.first.items():
        if first.storage in wanted and trace.outer is not None:
            with within(trace.outer):
                trace.outer.infer_spec((outer := ref.get()).ancestry()[0])
            first.spec = _known_spec(outer)
    for entry, output in reversed(makers):
        _assume_spec(trace, entry, output)
