"""The eager path: a small op on finished tensors is NumPy's own call, with no step and nothing inferred.

Every entry gives `None` if the op is not for it, and the caller then takes the full path. That includes
any call that raises: the full path meets the error again, and reports it as it reports all others.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._dispatch.schedule_cache import ScheduleNode
from ..._dispatch.tape_hook import open_recorders
from ..._ir.template import leaves_of
from ..._ir.types import Args, Array, Function, Kwargs
from ..._ops.arguments import parameters
from ..._ops.callables import Cast, Method, as_component, scalar_power
from ..._ops.record import op_of
from ..._runtime.fallback import note_fallback
from ..._thresholds import thresholds
from ..handle import DeviceCore, Handle
from .costs import SLOW_UFUNCS, SLOW_UNITS, Cost, broadcast_size, cost_of, makes_arrays, moving, product_work
from .lazy import peek, record
from .unwrapping import NUMBERS, SCALARS, Unwrapped, operand, unwrap, wrap, wrap_parts

_ndarray = np.ndarray
_ABSENT: Any = object()
_NOT_WHOLE = (list, type(None))

REALS = frozenset(kind for kind in NUMBERS if not issubclass(kind, complex | np.complexfloating))
ON_REALS: dict[Function, Function] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
}
"""On two real scalars these give the ufunc's bits in a tenth of its time."""
OPERATORS: dict[Function, Function] = ON_REALS | {
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.absolute: operator.abs,
    np.invert: operator.invert,
}
"""On scalars they differ from their ufuncs: integers report an overflow, and complex numbers round differently."""


def attempt(
    device: DeviceCore, function: Callable[..., Any], a: object, b: object = _ABSENT, c: object = _ABSENT
) -> Any:
    """``function(device, a[, b[, c]])`` under the dispatch lock. `None` if the eager path is off, or if it raises.

    The arguments are spelled out because a call with ``*args`` would add a sixth to the time of an op.
    """
    dispatcher = device._dispatcher
    if open_recorders:
        return None
    try:
        # On one line, so that no trace function can raise between the body and the release.
        with dispatcher.lock: return None if not dispatcher.allows_eager else function(device, a, b, c) if c is not _ABSENT else function(device, a, b) if b is not _ABSENT else function(device, a)  # noqa: E501, E701 # fmt: skip
    except NotEager:
        return None
    except Exception as error:
        note_fallback(error)
        return None


def caught_up(device: DeviceCore, operands: Iterable[object], only_whole: bool = False) -> bool:
    """If the tensors among some operands are small and not all finished, try to finish them."""
    dispatcher = device._dispatcher
    if not dispatcher.in_flight or not dispatcher.allows_eager or open_recorders:
        return False
    is_behind = False
    for each in operands:
        if isinstance(each, Handle) and each._ref.ndarray is None:
            value = each._ref.get()
            if value.spec is None or value.size > (
                thresholds.eager if value.replicated else 0 if only_whole else thresholds.eager_sharded
            ):
                return False
            is_behind |= value.storage.step is not None
    return is_behind and dispatcher.catch_up()


def on_scalars(tensor: Handle, function: Function, first: object, second: Any) -> Any:
    """One of `ON_REALS` on the scalar that `tensor` holds and another. Neither can change, so it needs no lock."""
    device = tensor._device
    if type(second) is type(tensor) and second._device is device:
        second = second._ref.ndarray
    if type(second) not in REALS or open_recorders or not device._dispatcher.allows_eager:
        return None
    try:
        return wrap(device, function(first, second))
    except Exception as error:
        note_fallback(error)
        return None


def binary(device: DeviceCore, ufunc: Function, first: Any, second: Any) -> Any:
    """`mapped` for the ufunc of an operator, spelled out since most ops are these."""
    tensor_type = device._tensor_type
    if type(first) is not tensor_type or first._device is not device:
        a = operand(device, first)
    elif (a := first._ref.ndarray) is None:
        a = first._ref.lazy_node or unwrap(first._ref)
    if a is None:
        return None
    if type(second) is not tensor_type or second._device is not device:
        b = operand(device, second)
    elif (b := second._ref.ndarray) is None:
        b = second._ref.lazy_node or unwrap(second._ref)
    if b is None:
        return None
    left, right = type(a), type(b)
    if left in REALS and right in REALS:
        return wrap(device, ON_REALS[ufunc](a, b))
    if (ufunc is np.equal or ufunc is np.not_equal) and not (_is_number(a) and _is_number(b)):
        return None  # The operators compare unlike kinds, for which the ufuncs raise.
    if left is not _ndarray and right is not _ndarray and _is_scalar(a) and _is_scalar(b):
        return _mapped_now(device, OPERATORS[ufunc], (first, second))
    if left is list or right is list:
        return (
            _mapped_now(device, ufunc, (first, second))
            if ScheduleNode in (left, right)
            else _map_parts(device, ufunc, [a, b])
        )
    if left is ScheduleNode or right is ScheduleNode:
        return _larger(device, ufunc, (first, second), [a, b])
    if left is _ndarray:
        if a.size > thresholds.lazy or (
            right is _ndarray and a.size * b.size > thresholds.lazy and broadcast_size((a, b)) > thresholds.lazy
        ):
            return _larger(device, ufunc, (first, second), [a, b])
    elif right is _ndarray and b.size > thresholds.lazy:
        return _larger(device, ufunc, (first, second), [a, b])
    return wrap(device, ufunc(a, b))


def _is_number(found: Unwrapped) -> bool:
    dtype = getattr(found[0] if type(found) is list else found, "dtype", None)
    return dtype is None or dtype.kind in "biufc"


def _is_scalar(found: Unwrapped) -> bool:
    if type(found) is ScheduleNode:
        return found.spec.scalar
    return type(found[0] if type(found) is list else found) in NUMBERS


def operated(device: DeviceCore, ufunc: Function, args: Sequence[Any]) -> Any:
    """`mapped` for the ufunc of any operator."""
    if len(args) == 2:
        return binary(device, ufunc, *args)
    if type(args[0]._ref.ndarray) is not _ndarray and _is_scalar(peek(device, args[0])):
        return _mapped_now(device, OPERATORS[ufunc], args)
    return unary(device, ufunc, args[0])


def unary(device: DeviceCore, function: Function, tensor: Handle) -> Any:
    """`mapped` for one operand, spelled out for the ufuncs."""
    if tensor._device is not device:
        return None
    if (found := tensor._ref.ndarray) is None:
        found = tensor._ref.lazy_node or unwrap(tensor._ref)
    if type(function) is not np.ufunc or not is_numeric(function) or found is None or type(found) is list:
        return mapped(device, function, (tensor,))
    if type(found) is ScheduleNode or (type(found) is _ndarray and found.size > thresholds.lazy):
        return _larger(device, function, (tensor,), [found])
    result = function(found)
    return wrap(device, result if type(result) in SCALARS or result.dtype.kind != "O" else as_component(result))


def product(device: DeviceCore, function: Function, first: Any, second: Any) -> Any:
    """A product of two replicated arrays, spelled out since it is as common as the other operators."""
    if type(first) is type(second) is device._tensor_type and first._device is second._device is device:
        a, b = unwrap(first._ref), unwrap(second._ref)
    else:
        a, b = operand(device, first), operand(device, second)
    if type(a) is not _ndarray or type(b) is not _ndarray:
        return None
    is_plainly_small = a.size <= thresholds.eager if a.ndim == b.ndim == 1 else 0 < a.size * b.size <= thresholds.eager
    if not is_plainly_small and product_work((), (a, b), {}) > thresholds.eager:
        return None
    return wrap(device, function(a, b))


def copied(device: DeviceCore, tensor: Handle, order: Any) -> Any:
    """``tensor.copy(order)`` for a replicated array."""
    found = unwrap(tensor._ref)
    return (
        wrap(device, found.copy(order)) if type(found) is _ndarray and moving(found.size) <= thresholds.eager else None
    )


def mapped(device: DeviceCore, function: Function, args: Sequence[object]) -> Any:
    """A map whose arguments are all arrays or scalars."""
    found = [peek(device, arg) for arg in args]
    kinds = set(map(type, found))
    if not kinds.isdisjoint(_NOT_WHOLE):
        return _mapped_now(device, function, args)
    if ScheduleNode in kinds or broadcast_size(found) > thresholds.lazy:
        return _larger(device, function, args, found)
    if type(function) is not Cast and not is_numeric(function):
        return None
    result = function(*found)
    return wrap(device, result if type(result) in SCALARS else as_component(result))


def _larger(device: DeviceCore, function: Function, args: Sequence[object], found: list[Unwrapped]) -> Any:
    result = record(device, function, args, found)
    return _mapped_now(device, function, args) if result is None else result


def _mapped_now(device: DeviceCore, function: Function, args: Sequence[object]) -> Any:
    found, is_sharded = [], False
    for arg in args:
        if (each := operand(device, arg)) is None:
            return None
        is_sharded |= type(each) is list
        found.append(each)
    if type(function) is not Cast and not is_numeric(function):
        return None
    if is_sharded:
        return _map_parts(device, function, found)
    if (
        broadcast_size(found) * (SLOW_UNITS if type(function) is np.ufunc and function in SLOW_UFUNCS else 1)
        > thresholds.eager
    ):
        return None
    result = function(*found)
    return wrap(device, result if type(result) in SCALARS else as_component(result))


@functools.lru_cache(maxsize=1024)
def is_numeric(function: Function) -> bool:
    """Whether a map has loops of its own. One from ``frompyfunc`` runs a user's code, and gives objects."""
    return not isinstance(function, np.ufunc) or any("O" not in loop for loop in function.types)


def _map_parts(device: DeviceCore, function: Function, found: list[Unwrapped]) -> Any:
    count = device._dispatcher.count
    columns = [each if type(each) is list else [each] * count for each in found]
    if sum(map(broadcast_size, zip(*columns))) > thresholds.eager_sharded:
        return None
    parts = list(map(function, *columns))
    if type(parts[0]) is complex:  # Python's own complex numbers take NumPy's doubles for floats.
        parts = list(map(np.complex128, parts))
    return None if parts[0].dtype.hasobject else wrap_parts(device, parts)


class Rule(NamedTuple):
    """How a function takes the eager path."""

    cost: Cost
    positional: int
    """How many arguments come before any that could make it write."""
    has_several_results: bool


_EFFECTS = frozenset({"out", "overwrite_input", "copy", "device", "like"})
_CONSTANTS = NUMBERS | {str, type(None), type}
_FUNCTION_TYPES = frozenset({np.ufunc, type(np.add.reduce), type(np.sum), Method})
_MODULES = frozenset({"numpy", "numpy.linalg", "numpy.fft", "numpy.lib.scimath", "_operator"})


@functools.lru_cache(maxsize=1024)
def rule_of(function: Function) -> Rule | None:
    """The rule for one of NumPy's functions that gives new arrays, in a tuple at most."""
    names: tuple[str, ...]
    if isinstance(owner := getattr(function, "__self__", function), np.ufunc):
        is_known, names = is_numeric(owner), ()
    elif type(function) is Method or function is scalar_power:
        is_known, names = True, ()
    else:
        is_known = getattr(function, "__module__", None) in _MODULES and function is not operator.getitem
        names = tuple(parameters(function)) if is_known else ()
    if not is_known or function is np.histogramdd or (cost := cost_of(function)) is None:
        return None
    positional = min([place for place, name in enumerate(names) if name in _EFFECTS], default=np.iinfo(int).max)
    return Rule(cost, positional, op_of(function).has_several_results)


def rule_for(function: Function) -> Rule | None:
    """`rule_of` for any callable. One of the library's own may hold arrays, which no cache should keep."""
    is_numpys = type(function) in _FUNCTION_TYPES or function is scalar_power
    return rule_of(function) if is_numpys or getattr(function, "__module__", None) in _MODULES else None


class Parts(list[Any]):
    """Among a call's arguments: one array per device."""


class NotEager(Exception):
    """An argument needs the full path."""


def unwrapped(device: DeviceCore, args: Iterable[Any], arrays: list[Any]) -> list[Any]:
    """Arguments with each tensor as its array or its `Parts`. Adds those, and host arrays, to `arrays`."""
    results = []
    for arg in args:
        if (kind := type(arg)) in _CONSTANTS:
            pass
        elif isinstance(arg, Handle):
            if arg._device is not device or (arg := unwrap(arg._ref)) is None:
                raise NotEager
            arrays.append(arg := Parts(arg) if type(arg) is list else arg)
        elif kind is _ndarray and arg.size <= thresholds.eager and arg.dtype.kind in "biufc":
            arrays.append(arg := arg.copy("K"))  # A result may be a view of it.
        elif (kind is tuple or kind is list) and len(arg) <= thresholds.eager:
            arg = kind(unwrapped(device, arg, arrays))
        elif not isinstance(arg, np.dtype):
            raise NotEager
        results.append(arg)
    return results


def on_device(args: Iterable[Any], index: int) -> list[Any]:
    """One device's share of `unwrapped` arguments."""
    return [
        arg[index] if (kind := type(arg)) is Parts else kind(on_device(arg, index)) if kind in (tuple, list) else arg
        for arg in args
    ]


def total(device: DeviceCore, function: Function, tensor: Handle) -> Any:
    """A reduction of the whole of a replicated array of numbers, spelled out since it has no arguments to examine."""
    if (found := tensor._ref.ndarray) is None:
        found = unwrap(tensor._ref)
    if type(found) is not _ndarray or found.size > thresholds.eager:
        return None
    return wrap(device, result) if type(result := function(found)) in SCALARS else None


def _call(device: DeviceCore, rule: Rule, function: Function, arguments: tuple[Args, Kwargs]) -> Any:
    given, named = arguments
    arrays: list[Array] = []
    args = tuple(unwrapped(device, given, arrays))
    kwargs = dict(zip(named, unwrapped(device, named.values(), arrays))) if named else named
    is_method = getattr(function, "__objclass__", None) is _ndarray
    if is_method and type(args[0][0] if type(args[0]) is Parts else args[0]) is not _ndarray:
        return None
    if Parts in map(type, arrays):
        return _call_parts(device, rule, function, args, kwargs, arrays)
    if not (arrays or makes_arrays(rule.cost)) or rule.cost(arrays, args, kwargs) > thresholds.eager:
        return None
    result = function(*args, **kwargs)
    if type(result) in SCALARS or (type(result) is _ndarray and not result.dtype.hasobject):
        return wrap(device, result)
    if rule.has_several_results and isinstance(result, tuple):
        return _like(result, [wrap(device, as_component(each)) for each in result])
    return wrap(device, as_component(result))


def _call_parts(
    device: DeviceCore, rule: Rule, function: Function, args: Args, kwargs: Kwargs, arrays: list[Array]
) -> Any:
    calls, work = [], 0
    for index in range(device._dispatcher.count):
        here = tuple(on_device(args, index)), dict(zip(kwargs, on_device(kwargs.values(), index))) if kwargs else {}
        calls.append(here)
        if (work := work + rule.cost(on_device(arrays, index), *here)) > thresholds.eager_sharded:
            return None
    results = [function(*args, **kwargs) for args, kwargs in calls]
    if not (rule.has_several_results and isinstance(results[0], tuple)):
        return wrap_parts(device, list(map(as_component, results)))
    tensors = [wrap_parts(device, list(map(as_component, parts))) for parts in zip(*results, strict=True)]
    return None if any(each is None for each in tensors) else _like(results[0], tensors)


def _like(model: Any, items: list[Any]) -> Any:
    return tuple(items) if type(model) is tuple else model._make(items)


def call(device: DeviceCore, rule: Rule, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """``function(*args, **kwargs)`` on each device, or once if every tensor is replicated."""
    if len(args) > rule.positional or (kwargs and not _EFFECTS.isdisjoint(kwargs)):
        return None
    result = attempt(device, _call, rule, function, (args, kwargs))
    if result is None and device._dispatcher.in_flight and caught_up(device, leaves_of(args)):
        return attempt(device, _call, rule, function, (args, kwargs))
    return result
