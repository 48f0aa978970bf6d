"""Dispatch of a NumPy call on each component: the general path, which can run any built-in op."""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._dispatch import tape_hook, trace_hook
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.results import known_spec
from .._dispatch.value import Request, Value
from .._ir.metadata import TensorSpec
from .._ir.program import Instruction, follow, instruction_of
from .._ir.template import Operand, substitute
from .._ir.types import Args, Function, Kwargs, Number
from .._native.core import try_elementwise
from .._ops.abstract_eval import infer, scalar_key, structure_of
from .._ops.callables import identity, name_of
from .._ops.index_maps import INDEX_MAPS
from .._ops.record import Kind, op_of
from .._runtime.fallback import note_fallback
from .._runtime.imports import import_on_use
from .._runtime.step import Storage
from .._thresholds import thresholds
from . import eager, weak_types
from .eager import NUMBERS
from .handle import DeviceCore, Handle
from .operands import Capture, as_array, replicated_snapshot

if TYPE_CHECKING:
    import optree

    from .pending import start
else:
    import_on_use(globals(), "", "optree")
    import_on_use(globals(), ".pending", "start")

_ACCUMULATING = (np.sum, np.prod, np.mean, np.var, np.std, np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd)


def known_specs(dispatcher: Dispatcher, values: Sequence[Value]) -> list[TensorSpec] | None:
    """The spec of each value, or `None` if any is not known yet. Does not wait."""
    specs = []
    for value in values:
        if (spec := known_spec(dispatcher, value)) is None:
            return None
        specs.append(spec)
    return specs


def elementwise_limit() -> int:
    """The size limit of elementwise ops run on the caller's thread. It is higher under a tape, as fusion saves less."""
    return thresholds.inline_step if tape_hook.open_recorders else thresholds.eager_sharded


def element_count(spec: TensorSpec, is_replicated: bool) -> int:
    """The number of elements in a value, counting a replicated one once."""
    return spec.total // len(spec.metas) if is_replicated else spec.total


def _infer(
    dispatcher: Dispatcher, instruction: Instruction, values: Sequence[Value], scalars: tuple[Number, ...] = ()
) -> list[TensorSpec] | None:
    specs = known_specs(dispatcher, values)
    results = None if specs is None else infer(instruction, specs, scalars, dispatcher.count)
    return None if results is None else list(map(dispatcher.backend.trusted, results))


def can_fuse(function: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether an elementwise op or a reduction has only arguments that the compiler supports."""
    kind = op_of(function).kind
    if kind is Kind.ELEMENTWISE:
        return kwargs.keys() <= {"out"} and all(type(arg) is Operand or type(arg) in NUMBERS for arg in args)
    return kind is Kind.REDUCTION and args == (Operand(0),) and kwargs.keys() <= {"axis", "keepdims", "ddof", "ord"}


def _without_default_dtype(function: Function, args: Sequence[object], kwargs: Kwargs) -> Kwargs:
    """The keywords of a float reduction, less a `dtype` that changes nothing but would prevent fusion."""
    if function not in _ACCUMULATING or not args or not isinstance(args[0], Handle):
        return kwargs
    spec = args[0]._known_spec()
    if spec is None or spec.dtype.char not in "fd" or not spec.dtype.isnative:
        return kwargs
    given = kwargs["dtype"]
    is_default = given is spec.dtype.type or given is spec.dtype
    return {name: value for name, value in kwargs.items() if name != "dtype"} if is_default else kwargs


def lift_scalars(args: Args, first: int) -> tuple[Args, tuple[Number, ...]]:
    """An elementwise op's arguments with its scalars as operands, numbered from `first`, and those scalars."""
    positions = itertools.count(first)
    scalars = tuple([arg for arg in args if type(arg) is not Operand])
    return tuple([arg if type(arg) is Operand else Operand(next(positions)) for arg in args]), scalars


def _materialize_now(dispatcher: Dispatcher, value: Value, spec: TensorSpec) -> Value | None:
    """The result of `materialize`, or `None` if it needs a step. The caller holds the dispatch lock."""
    storage = value.storage
    if not dispatcher.allows_eager or tape_hook.open_recorders or storage.step or storage.failure or storage.moved_to:
        return None
    if storage.deferred and storage.is_deferred():
        return None
    try:
        parts = [follow(storage.parts[0], value.path, 0)] * dispatcher.count if value.replicated else [*value.parts()]
    except Exception as error:
        note_fallback(error)
        return None
    dispatcher.last_id += 1
    return Value(Storage(parts), spec, value.replicated)


@functools.lru_cache(maxsize=4096)
def _cache_entry(*key: object) -> list[tuple[Instruction, TensorSpec]]:
    """A cache entry for an elementwise op's instruction and result spec, keyed by back end, function and operands."""
    return []


def elementwise(device: DeviceCore, function: Function, args: Sequence[object]) -> Any:
    """The result of an elementwise op on arrays and scalars, by the eager path if possible."""
    result = try_elementwise(device, function, function, tuple(args)) if eager.is_numeric(function) else None
    return dispatch_elementwise(device, function, args) if result is None else result


def dispatch_elementwise(
    device: DeviceCore, function: Function, args: Sequence[object], operator: Function | None = None
) -> Any:
    """Dispatch an elementwise op as a step, and return its result. `operator` is what the user wrote, if any."""
    dispatcher = device._dispatcher
    if trace_hook.open_traces and isinstance(function, np.ufunc):
        function, args, _ = weak_types.resolved(function, tuple(args), {})
        if not isinstance(function, np.ufunc):
            return apply(device, function, args)
    # Without this, every op that follows from one step would be a step too, however small.
    if dispatcher.in_flight and dispatcher.may_catch_up() and eager.catch_up(device, args, only_whole=True):
        if eager.is_numeric(function):
            if (result := try_elementwise(device, function, operator or function, tuple(args))) is not None:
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

    spec: TensorSpec | None
    may_be_scalars = operator is not None and all([value.spec is None or value.spec.scalar for value in inputs])
    on_scalars = operator if may_be_scalars else None
    if known := _cache_entry(type(dispatcher.backend), function, on_scalars, *key):
        instruction, spec = known[0]
    else:
        positions = itertools.count()
        template = tuple([arg if type(arg) in NUMBERS else Operand(next(positions)) for arg in args])
        instruction = instruction_of(function, lift_scalars(template, len(inputs))[0], {}, on_scalars=on_scalars)
        (spec,) = _infer(dispatcher, instruction, inputs, scalars) or (None,)
        if spec is not None and None not in key and all(each.laid_out for each in key if type(each) is TensorSpec):
            known.append((instruction, spec))
    is_small = spec is not None and element_count(spec, is_replicated) <= elementwise_limit()
    request = Request(function.__name__, instruction, inputs, (spec,), None, is_small, True, scalars)
    return device._wrap(dispatcher.dispatch(request)[0])


IDENTITY = instruction_of(identity, (Operand(0),), {})


def materialize(device: DeviceCore, name: str, value: Value, spec: TensorSpec | None) -> Value:
    """A value with its own storage that equals the view `value`. It applies the view ops, and copies nothing more."""
    dispatcher = device._dispatcher
    is_small = spec is not None and spec.regular and element_count(spec, value.replicated) <= thresholds.inline_step
    if spec and is_small and spec.dtype.kind != "V":
        if result := dispatcher.locked(_materialize_now, dispatcher, value, spec):
            return result
    return dispatcher.dispatch(Request(name, IDENTITY, [value], (spec,), small=is_small))[0]


@functools.cache
def _tuple_of(length: int) -> "optree.PyTreeSpec":
    return optree.tree_structure((0,) * length)  # type: ignore[arg-type]


def apply(
    device: DeviceCore,
    function: Function,
    args: Sequence[object],
    kwargs: Kwargs | None = None,
    *,
    name: str | None = None,
    spec: TensorSpec | None = None,
    is_unknown: bool = False,
) -> Any:
    """``function(*args, **kwargs)`` on each device. Waits only if the structure of the result cannot be inferred.

    With `is_unknown`, the function has no op record, so even the number of its results is unknown.
    """
    if (result := eager.call(device, function, tuple(args), kwargs or {})) is not None:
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
        if structure is None and (trace := trace_hook.current()) is not None:
            structure = trace.structure_of(instruction, capture.values)
        if structure is None:
            return start(device, function, args, kwargs or {}, is_builtin=True).join()
    count = 1
    if structure is not None:
        instruction = instruction_of(function, *template, count := structure.num_leaves)

    is_fusible = op.kind is Kind.REDUCTION and can_fuse(function, *template)
    limit = elementwise_limit() if is_fusible else thresholds.inline_call if spec is None else thresholds.inline_step
    is_whole = not capture.varies and all([value.replicated for value in capture.values])
    is_small = results is not None and specs is not None
    is_small = is_small and all(element_count(each, is_whole) <= limit for each in (*(specs or ()), *(results or ())))
    replicated = [False] * count if capture.varies else None
    if function in INDEX_MAPS and results:
        # Copying a smaller array costs less than dispatching the elementwise ops that follow as steps.
        is_fusible = element_count(results[0], is_whole) > thresholds.eager
    outputs: Sequence[TensorSpec | None] = results or [None] * count
    request = Request(name or name_of(function), instruction, capture.values, outputs, replicated, is_small, is_fusible)
    tensors = [device._wrap(value) for value in dispatcher.dispatch(request)]
    return tensors[0] if structure is None else structure.unflatten(tensors)
