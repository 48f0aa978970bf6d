"""Dispatching a NumPy call on each component: the path that every built-in op takes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from .._dispatch import recording, tracing
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.results import known_spec, spec_of_value
from .._dispatch.trials import tried_structure
from .._dispatch.value import Request, Value
from .._ops.call import identity, name_of
from .._ops.inference import infer, scalar_key, structure_of
from .._ops.record import Kind, op_of
from .._program.program import Instruction, follow, instruction_of
from .._program.spec import Spec
from .._program.template import Operand, substitute
from .._program.types import Args, Function, Kwargs, Number
from .._runtime.step import Cell
from . import costs, quick, weak
from .contents import NUMBERS
from .handle import DeviceCore, Handle
from .operands import Capture, as_array, replicated_snapshot
from .pending import start

SMALL = 2**16
"""Up to this many elements on all devices together, a step that visits each once is quicker than a hand-over."""
TINY = 2**13
"""The same for any other built-in call."""
_ACCUMULATING = (np.sum, np.prod, np.mean, np.var, np.std, np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd)


def known_specs(dispatcher: Dispatcher, values: Sequence[Value]) -> list[Spec] | None:
    specs = []
    for value in values:
        if (spec := known_spec(dispatcher, value)) is None:
            return None
        specs.append(spec)
    return specs


def map_limit() -> int:
    """The most elements in a map that runs on the caller's thread. A tape keeps every result, so fusion saves less."""
    return SMALL if recording.open_recorders else costs.SMALL_PARTS


def counted(spec: Spec, is_replicated: bool) -> int:
    """The elements of a value, counting a replicated one once."""
    return spec.total // len(spec.forms) if is_replicated else spec.total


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
    return kind is Kind.REDUCTION and args == (Operand(0),) and kwargs.keys() <= {"axis", "keepdims", "ddof", "ord"}


def _without_default_dtype(function: Function, args: Sequence[object], kwargs: Kwargs) -> Kwargs:
    """A reduction of floats accumulates in their dtype anyway, and fuses only if it is not told to."""
    if function not in _ACCUMULATING or not args or not isinstance(args[0], Handle):
        return kwargs
    spec = args[0]._known_spec()
    if spec is None or spec.dtype.char not in "fd" or not spec.dtype.isnative:
        return kwargs
    given = kwargs["dtype"]
    is_default = given is spec.dtype.type or given is spec.dtype
    return {name: value for name, value in kwargs.items() if name != "dtype"} if is_default else kwargs


def lifted(args: Args, first: int) -> tuple[Args, tuple[Number, ...]]:
    """A map's arguments with its scalars as operands, numbered from `first`, and those scalars."""
    positions = itertools.count(first)
    scalars = tuple([arg for arg in args if type(arg) is not Operand])
    return tuple([arg if type(arg) is Operand else Operand(next(positions)) for arg in args]), scalars


def _taken_now(dispatcher: Dispatcher, value: Value, spec: Spec) -> Value | None:
    """`materialize` with no step, under the dispatch lock. `None` if it needs one."""
    cell = value.cell
    if not dispatcher.allows_quick or recording.open_recorders or cell.step or cell.failure or cell.moved_to:
        return None
    if cell.deferred and cell.is_deferred():
        return None
    try:
        parts = [follow(cell.parts[0], value.path, 0)] * dispatcher.count if value.replicated else [*value.parts()]
    except Exception:  # The full path will meet it again, and treat it as any other error.
        return None
    dispatcher.last_id += 1
    return Value(Cell(parts), spec, value.replicated)


@functools.lru_cache(maxsize=4096)
def _memo(*key: object) -> list[tuple[Instruction, Spec]]:
    """A box for the instruction and the result of a map, by its back end's class, function and operands."""
    return []


def elementwise(device: DeviceCore, function: Function, args: Sequence[object]) -> Any:
    """A map whose arguments are all arrays or scalars."""
    if len(args) == 1 and isinstance(args[0], Handle):
        result = quick.attempt(device, quick.unary, function, args[0])
    else:
        result = quick.attempt(device, quick.mapped, function, args)
    return dispatch_map(device, function, args) if result is None else result


def dispatch_map(device: DeviceCore, function: Function, args: Sequence[object], is_operator: bool = False) -> Any:
    """`elementwise` as a step. With `is_operator`, the user wrote the ufunc's operator."""
    dispatcher = device._dispatcher
    if tracing.open_traces and isinstance(function, np.ufunc):
        function, args, _ = weak.resolved(function, tuple(args), {})
        if not isinstance(function, np.ufunc):
            return apply(device, function, args)
    # Without this, every op that follows from one step would be a step too, however small.
    is_free = dispatcher.in_flight and dispatcher.may_catch_up() and quick.caught_up(device, args, only_whole=True)
    now = quick.operated if is_operator else quick.mapped
    if is_free and (result := quick.attempt(device, now, function, args)) is not None:
        return result
    inputs: list[Value] = []
    scalars: tuple[Any, ...] = ()
    key: list[object] = []
    is_replicated = True
    for arg in args:
        if isinstance(arg, Handle):
            value = arg._ref.get() if arg._device is device else arg._value_on(device)
        elif type(arg) in NUMBERS:
            scalars += (arg,)
            key.append(float if type(arg) is float else scalar_key(arg))
            continue
        elif isinstance(arg := as_array(arg), Handle):
            value = arg._value_on(device)
        else:
            value = replicated_snapshot(dispatcher, arg)
        inputs.append(value)
        key.append(value.spec)
        is_replicated &= value.replicated

    spec: Spec | None
    may_be_scalars = is_operator and all([value.spec is None or value.spec.scalar for value in inputs])
    on_scalars = quick.OPERATORS[function] if may_be_scalars else None
    if known := _memo(type(dispatcher.backend), function, on_scalars, *key):
        instruction, spec = known[0]
    else:
        positions = itertools.count()
        template = tuple([arg if type(arg) in NUMBERS else Operand(next(positions)) for arg in args])
        instruction = instruction_of(function, lifted(template, len(inputs))[0], {}, on_scalars=on_scalars)
        (spec,) = _infer(dispatcher, instruction, inputs, scalars) or (None,)
        if spec is not None and None not in key and all(each.laid_out for each in key if type(each) is Spec):
            known.append((instruction, spec))
    is_small = spec is not None and counted(spec, is_replicated) <= map_limit()
    request = Request(function.__name__, instruction, inputs, (spec,), None, is_small, True, scalars)
    return device._wrap(dispatcher.dispatch(request)[0])


IDENTITY = instruction_of(identity, (Operand(0),), {})


def materialize(device: DeviceCore, name: str, value: Value, spec: Spec | None) -> Value:
    """A value of its own for what `value` gives: a step that takes its views, and copies nothing."""
    dispatcher = device._dispatcher
    is_small = spec is not None and spec.regular and counted(spec, value.replicated) <= SMALL
    if (
        spec
        and is_small
        and spec.dtype.kind != "V"
        and (result := dispatcher.locked(_taken_now, dispatcher, value, spec))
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
    is_unknown: bool = False,
) -> Any:
    """``function(*args, **kwargs)`` on each device. Waits only if the structure of its result cannot be told.

    If it `is_unknown`, not even the number of its results is known.
    """
    if (
        device._dispatcher.allows_quick
        and (rule := quick.rule_for(function))
        and (result := quick.call(device, rule, function, tuple(args), kwargs or {})) is not None
    ):
        return result
    if kwargs and "dtype" in kwargs:
        kwargs = _without_default_dtype(function, args, kwargs)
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
    elif op.has_several_results or is_unknown:
        structure = None if specs is None or is_unknown else structure_of(instruction, specs)
        if structure is None and tracing.current() is not None:
            specs = [value.spec or spec_of_value(dispatcher, value) for value in capture.values]
            structure = tried_structure(instruction, capture.values, specs)
        if structure is None:
            return start(device, function, args, kwargs or {}, is_builtin=True).join()
    count = 1
    if structure is not None:
        instruction = instruction_of(function, *template, count := structure.num_leaves)

    is_fusible = op.kind is Kind.REDUCTION and can_fuse(function, *template)
    limit = map_limit() if is_fusible else TINY if spec is None else SMALL
    is_whole = not capture.varies and all([value.replicated for value in capture.values])
    is_small = results is not None and specs is not None
    is_small = is_small and all(counted(each, is_whole) <= limit for each in (*(specs or ()), *(results or ())))
    replicated = [False] * count if capture.varies else None
    request = Request(name or name_of(function), instruction, capture.values, results or [None] * count, replicated)
    if op.reads and results:  # Copying a smaller array costs less than making steps of the maps that follow.
        is_fusible = counted(results[0], is_whole) > costs.SMALL
    request.small, request.fusible = is_small, is_fusible
    tensors = [device._wrap(value) for value in dispatcher.dispatch(request)]
    return tensors[0] if structure is None else structure.unflatten(tensors)
