"""Dispatching a NumPy call on each component: the path that every built-in op takes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from .._dispatch import recording
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.results import known_spec
from .._dispatch.value import Request, Value
from .._ops.call import identity, name_of
from .._ops.inference import infer, scalar_key, structure_of
from .._ops.record import Kind, op_of
from .._program.program import Instruction, instruction_of
from .._program.spec import Spec
from .._program.template import Operand, substitute
from .._program.types import Args, Component, Function, Kwargs, Number
from .._runtime.step import Cell
from .handle import DeviceCore, Handle
from .operands import Capture, as_array, replicated_snapshot
from .pending import start

SMALL = 2**16
"""Up to this many elements on all devices together, a call that visits each once is quicker than a hand-over."""
TINY = 2**13
"""The same for any other built-in call."""

NUMBERS = frozenset(
    {int, float, bool, complex, *(np.dtype(code).type for code in np.typecodes["AllFloat"] + "?bhilqBHILQ")}
)


def known_specs(dispatcher: Dispatcher, values: Sequence[Value]) -> list[Spec] | None:
    specs = []
    for value in values:
        if (spec := known_spec(dispatcher, value)) is None:
            return None
        specs.append(spec)
    return specs


def _infer(
    dispatcher: Dispatcher, instruction: Instruction, values: Sequence[Value], scalars: tuple[Number, ...] = ()
) -> list[Spec] | None:
    specs = known_specs(dispatcher, values)
    results = None if specs is None else infer(instruction, specs, scalars, dispatcher.count)
    return None if results is None else list(map(dispatcher.backend.trusted, results))


def can_fuse(function: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call has the plain form in which the compiler takes maps and reductions."""
    kind = op_of(function).kind
    if kind is Kind.MAP:
        return kwargs.keys() <= {"out"} and all(type(arg) is Operand or type(arg) in NUMBERS for arg in args)
    return kind is Kind.REDUCTION and args == (Operand(0),) and kwargs.keys() <= {"axis", "keepdims"}


def lifted(args: Args, first: int) -> tuple[Args, tuple[Number, ...]]:
    """A map's arguments with its scalars as operands, numbered from `first`, and those scalars."""
    positions = itertools.count(first)
    scalars = tuple([arg for arg in args if type(arg) is not Operand])
    return tuple([arg if type(arg) is Operand else Operand(next(positions)) for arg in args]), scalars


def _map_now(
    dispatcher: Dispatcher, function: Function, operands: Sequence[Value | Number], spec: Spec
) -> Value | None:
    """A small map on idle devices, with no step at all, under the dispatch lock. `None` if it needs the full path."""
    if not dispatcher.is_idle() or recording.open_recorders:
        return None
    columns: list[Sequence[Component]] = []
    replicated = True
    for operand in operands:
        if type(operand) is Value:
            if operand.cell.failure or operand.cell.moved_to:
                return None
            replicated &= operand.replicated
            columns.append(operand.parts() if operand.path else operand.cell.parts)
        else:
            columns.append([operand] * dispatcher.count)
    try:
        results = map(function, *columns)
        parts = [next(results)] * dispatcher.count if replicated else [*results]
    except Exception:  # The full path will meet it again, and treat it as any other error.
        return None
    dispatcher.last_id += 1
    return Value(Cell(parts), spec, replicated)


@functools.lru_cache(maxsize=4096)
def _memo(*key: object) -> list[tuple[Instruction, Spec]]:
    """A box for the instruction and the result of a map, by its back end's class, function and operands."""
    return []


def elementwise(device: DeviceCore, function: Function, args: Sequence[object]) -> Any:
    """A map whose arguments are all arrays or scalars. This is the hot path of small ops."""
    dispatcher = device._dispatcher
    operands: list[Any] = []
    key: list[object] = []
    for arg in args:
        if isinstance(arg, Handle):
            value = arg._ref.get() if arg._device is device else arg._value_on(device)
        elif type(arg) in NUMBERS:
            operands.append(arg)
            key.append(scalar_key(arg))
            continue
        elif isinstance(arg := as_array(arg), Handle):
            value = arg._value_on(device)
        else:
            value = replicated_snapshot(dispatcher, arg)
        operands.append(value)
        key.append(value.spec)

    known = _memo(type(dispatcher.backend), function, *key)
    instruction, spec = known[0] if known else (None, None)
    if spec and spec.total <= SMALL and (result := dispatcher.locked(_map_now, dispatcher, function, operands, spec)):
        return device._wrap(result)
    inputs = [operand for operand in operands if type(operand) is Value]
    scalars = tuple([operand for operand in operands if type(operand) is not Value])
    if instruction is None:
        positions = itertools.count()
        template = tuple([Operand(next(positions)) if type(each) is Value else each for each in operands])
        instruction = instruction_of(function, lifted(template, len(inputs))[0], {})
        (spec,) = _infer(dispatcher, instruction, inputs, scalars) or (None,)
        if spec is not None and None not in key and all(each.laid_out for each in key if type(each) is Spec):
            known.append((instruction, spec))
    is_small = spec is not None and spec.total <= SMALL
    request = Request(function.__name__, instruction, inputs, (spec,), None, is_small, True, scalars)
    return device._wrap(dispatcher.dispatch(request)[0])


IDENTITY = instruction_of(identity, (Operand(0),), {})


def materialize(device: DeviceCore, name: str, value: Value, spec: Spec | None) -> Value:
    """A value of its own for what `value` gives: a step that takes its views, and copies nothing."""
    dispatcher = device._dispatcher
    is_small = spec is not None and spec.regular and spec.total <= SMALL
    if (
        spec
        and is_small
        and spec.dtype.kind != "V"
        and (result := dispatcher.locked(_map_now, dispatcher, identity, (value,), spec))
    ):
        return result
    return dispatcher.dispatch(Request(name, IDENTITY, [value], (spec,), small=is_small))[0]


@functools.cache
def _tuple_of(length: int) -> optree.PyTreeSpec:
    return optree.tree_structure((0,) * length)  # type: ignore[arg-type]


def apply(
    device: DeviceCore,
    function: Function,
    args: Sequence[object],
    kwargs: Kwargs | None = None,
    *,
    name: str | None = None,
    spec: Spec | None = None,
) -> Any:
    """``function(*args, **kwargs)`` on each device. Waits only if the structure of its result cannot be told."""
    capture, op = Capture(device), op_of(function)
    dispatcher = capture.dispatcher
    template = substitute(tuple(args), capture), substitute(kwargs, capture) if kwargs else {}
    instruction = instruction_of(function, *template)
    results = _infer(dispatcher, instruction, capture.values) if spec is None else [dispatcher.backend.trusted(spec)]
    specs = known_specs(dispatcher, capture.values)

    structure = None
    owner = getattr(function, "__self__", function)
    if isinstance(owner, np.ufunc) and owner.nout > 1:
        structure = _tuple_of(owner.nout)
    elif op.has_several_results:
        structure = None if specs is None else structure_of(instruction, specs)
        if structure is None:
            return start(device, function, args, kwargs or {}, is_builtin=True).join()
    count = 1
    if structure is not None:
        instruction = instruction_of(function, *template, count := structure.num_leaves)

    is_fusible = op.kind is Kind.REDUCTION and can_fuse(function, *template)
    limit = SMALL if is_fusible or spec is not None else TINY
    is_small = results is not None and specs is not None and all(each.total <= limit for each in (*specs, *results))
    replicated = [False] * count if capture.varies else None
    request = Request(name or name_of(function), instruction, capture.values, results or [None] * count, replicated)
    request.small, request.fusible = is_small, is_fusible
    tensors = [device._wrap(value) for value in dispatcher.dispatch(request)]
    return tensors[0] if structure is None else structure.unflatten(tensors)
