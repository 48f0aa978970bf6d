"""The general fallback for `Array`s: NumPy's own call, on their memory.

It takes what the eager path has declined and steps would not speed up: small calls, calls on exposed arrays or large
host arrays, and operands that no tensor can hold. It also takes whatever the full path refuses.
"""

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._api.default import default_device
from .._dispatch import trace_hook
from .._dispatch.tape_hook import open_recorders
from .._ir.types import Args, Array, Function, Kwargs
from .._native.core import hooks, lease_of
from .._ops.callables import Method
from .._ops.record import Kind, functions_of, op_of
from .._ops.retry import retrying
from .._runtime.imports import import_on_use
from .._runtime.slot import current
from .._tensor.aliases import lend
from .._tensor.eager import NUMBERS
from .._tensor.handle import DeviceCore, Flat, Handle
from .._tensor.host_escapes import is_watched
from .._tensor.plain_tensors import DEEPEST, call_on_plain_tensors, is_array, map_tensors
from .._tensor.protocols.functions import has_handler
from .._tensor.protocols.operators import ELEMENTWISE
from .._thresholds import thresholds
from .convert import DISPATCHER, call_as_numpy, placed
from .namespace import OWN

if TYPE_CHECKING:
    from .._sharding import dispatch
else:
    import_on_use(globals(), ".._sharding", "dispatch")

_CONSTANTS = NUMBERS | {str, slice, range, type(None), type(...)}
_NUMERIC = "biufc"

_UFUNCS = {function: ufunc for ufunc, function in ELEMENTWISE.items()}
_DIVIDED_AS: dict[Any, Function] = {
    **_UFUNCS,
    operator.matmul: np.matmul,
    **{getattr(np.ndarray, name): Method(name) for name in "copy flatten sort".split()},
    **{
        getattr(np.ndarray, name): getattr(np, name)
        for name in """sum prod mean var std min max any all argmin argmax cumsum cumprod argsort dot take repeat round
        nonzero searchsorted""".split()
    },
}
"""For operators and methods: the same call on numeric arrays, under the name that the thread pool's rules know."""
_IN_PLACE = {
    getattr(operator, name): ufunc
    for function, ufunc in _UFUNCS.items()
    if hasattr(operator, name := "i" + function.__name__.rstrip("_"))
}
_VIEW_EACH_ARGUMENT = frozenset(functions_of("atleast_1d atleast_2d atleast_3d broadcast_arrays meshgrid ix_"))
"""A view of a host array must share its memory, so it cannot be a tensor."""
_READ_ONLY_VIEWS = (np.lib.stride_tricks.sliding_window_view, np.imag, vars(np.ndarray)["imag"].__get__)
"""Their results may hide the alias that they view, or be zeros. Only the full path can make those tensors."""
_VIEW_OF_AN_ARRAY = object()


def _holds_no_numbers(array: Any) -> bool:
    """Whether an Array is known to hold records, strings or times. Does not wait."""
    known = array if array._ref.top().finished_shape is not None else array._known_spec()
    return known is not None and known.dtype.kind not in _NUMERIC


class Operands:
    """What there is among the arguments of a call."""

    def __init__(self, things: Iterable[object]) -> None:
        self.arrays: list[Any] = []
        self.hosts: list[Array] = []
        self.has_plain_tensor = False
        self.has_foreign = False
        """Whether there is anything but Arrays, plain host arrays, constants and types."""
        self._add(things, DEEPEST)

    def _add(self, things: Any, depth: int) -> None:
        for thing in things:
            if (kind := type(thing)) in _CONSTANTS:
                continue
            if issubclass(kind, hooks.array_type):
                self.arrays.append(thing)
            elif kind is np.ndarray and not thing.dtype.hasobject:
                self.hosts.append(thing)
            elif (kind is tuple or kind is list) and depth:
                if not _CONSTANTS.issuperset(map(type, thing)):
                    self._add(thing, depth - 1)
            elif issubclass(kind, Handle) or (issubclass(kind, Flat) and not is_array(thing.base)):
                self.has_plain_tensor = True
            elif not issubclass(kind, (type, np.dtype, DeviceCore)):
                self.has_foreign = True

    def can_go_to_numpy(self) -> bool:
        """Whether NumPy may make the call: no tape, trace or other device needs to see it."""
        if self.has_plain_tensor or current.slot is not None or trace_hook.current() is not None:
            return False
        device = self.arrays[0]._device
        if device._dispatcher.closed is not None or any([each._device is not device for each in self.arrays]):
            return False
        return not (open_recorders and any(map(is_watched, self.arrays)))

    def suit_numpy(self) -> bool:
        """Whether NumPy should make the call, and not a step."""
        dispatcher = self.arrays[0]._device._dispatcher
        if self.has_foreign or not dispatcher.backend.runs_inline:
            return self.has_foreign
        if any([each._ref.is_exposed or _holds_no_numbers(each) for each in self.arrays]):
            return True
        if not dispatcher.allows_eager or open_recorders:
            return False
        if any([each.size > thresholds.largest_lazy for each in self.hosts]):
            return True
        shapes = [each._ref.top().finished_shape for each in self.arrays]
        if None in shapes:
            return False
        return max(map(math.prod, shapes)) <= thresholds.largest_lazy and self.size() <= thresholds.largest_lazy

    def size(self) -> int:
        """The elements of the largest array, or of all broadcast together if they can be."""
        shapes = {each.shape for each in (*self.arrays, *self.hosts)}
        axes = [set(lengths) - {1} for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
        if max(map(len, axes), default=0) > 1:
            return max(map(math.prod, shapes))
        return math.prod(itertools.chain(*axes))


def _divided(device: DeviceCore, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """A call on numeric arrays by the thread pool, or `NotImplemented`."""
    dispatcher = device._dispatcher
    if not dispatcher.allows_eager or dispatcher.lock.is_owned() or not dispatcher.catch_up():
        return NotImplemented
    if function in _IN_PLACE:
        function, kwargs = _IN_PLACE[function], {"out": args[0]}
    return dispatcher.locked(dispatcher.try_with_pool, _DIVIDED_AS.get(function, function), args, kwargs)


def _unwrapped(thing: Any) -> Any:
    """An argument, with an alias for each of the user's objects whose ``__array__`` gives an `Array`."""
    if type(thing) in (tuple, list):
        return type(thing)(map(_unwrapped, thing))
    is_wrapper = hasattr(type(thing), "__array__") and not isinstance(thing, np.ndarray | np.generic)
    return lend(inner) if is_wrapper and is_array(inner := thing.__array__()) else thing


def _with_foreign_operands(function: Function, args: Args, kwargs: Kwargs) -> Any:
    try:
        return call_as_numpy(retrying, function, *args, **kwargs)
    except ValueError as error:
        if "__array__ method not producing an array" not in str(error):
            raise
    return call_as_numpy(function, *_unwrapped(args), **{name: _unwrapped(value) for name, value in kwargs.items()})


def call_numpy(function: Function, args: Args, kwargs: Kwargs, operands: Operands, keeps_views: bool = True) -> Any:
    """NumPy's call on aliases of the Arrays. Its new arrays come back as Arrays, and its views of them as aliases."""
    aliases: dict[int, Array] = {}
    originals: dict[int, Handle] = {}

    def alias_of(array: Handle) -> Array:
        if id(array) not in aliases:
            alias = lend(array)
            aliases[id(array)] = alias[()] if not alias.ndim and array._spec().scalar else alias
            originals[id(alias)] = array
        return aliases[id(array)]

    if operands.arrays:
        args = map_tensors(alias_of, args)
        kwargs = {name: map_tensors(alias_of, value) for name, value in kwargs.items()}
        if not aliases:  # They are in a container of another kind, from which NumPy would hand the call back.
            function = getattr(function, "_implementation", function)
        elif getattr(function, "__name__", "") == "at" and not getattr(args[0], "flags", args).writeable:
            raise ValueError("assignment destination is read-only")  # NumPy would write it all the same.
    device = operands.arrays[0]._device if operands.arrays else None
    box = [NotImplemented]
    if operands.has_foreign:
        box[0] = _with_foreign_operands(function, args, kwargs)
    else:
        arrays = [*aliases.values(), *operands.hosts]
        if any([each.size > 2 * thresholds.eager for each in arrays]) and trace_hook.current() is None:
            if all([each.dtype.kind in _NUMERIC for each in arrays]):
                box[0] = _divided(device or default_device(), function, args, kwargs)
        if box[0] is NotImplemented:
            box[0] = retrying(function, *args, **kwargs)
    if device is not None:
        device._dispatcher.last_id += 1
    if not keeps_views and any(map(_is_new_alias, _items(box[0]), [originals] * len(_items(box[0])))):
        return _VIEW_OF_AN_ARRAY
    return placed(box, device, originals, None if operands.has_foreign else operands.hosts)


def _items(result: Any) -> Any:
    return result if isinstance(result, tuple | list) else (result,)


def _is_new_alias(thing: Any, originals: dict[int, Handle]) -> bool:
    # The one import's `ndarray` equals NumPy's.
    return type(thing) == np.ndarray and id(thing) not in originals and lease_of(thing) is not None  # noqa: E721


@functools.lru_cache(maxsize=1024)
def _is_unknown(function: Function) -> bool:
    """Whether `function` is one of NumPy's that the full path could only hand back to NumPy."""
    if isinstance(function, DISPATCHER):
        return op_of(function).kind is Kind.UNKNOWN and not has_handler(function)
    is_function = inspect.isfunction(function) or inspect.isbuiltin(function)
    return is_function and str(function.__module__).startswith("numpy") and function not in OWN


def _inherit(array: Handle) -> None:
    """In a forked child: move one of the parent's Arrays to the child's default device, with no copy."""
    device, top = default_device(), array._ref.top()
    if not (array._device._dispatcher.backend.runs_inline and device._dispatcher.backend.runs_inline):
        return
    if top.dispatcher is not device._dispatcher:
        lend(array)  # This makes the memory its own.
        top.hold_only(top.finished_array())
        top.dispatcher, top.snapshot = device._dispatcher, None
    array._device = device


def call_on_arrays(full: Function, args: Args, numpys: Function | None, given: Args, kwargs: Kwargs) -> Any:
    """A call on Arrays that the eager path declined: ``full(*args)`` on plain tensors, or else ``numpys(*given)``."""
    operands = Operands((*given, *kwargs.values()))
    if not operands.arrays:  # The call has ``like=``, or they lie in a container of another kind.
        operands.arrays = Operands(args).arrays
    for array in operands.arrays:
        if array._device._dispatcher.is_forked:
            _inherit(array)
    if numpys is None or not any([array._device._splits for array in operands.arrays]):
        return _call_whole(full, args, numpys, given, kwargs, operands)
    whole = functools.partial(_call_whole, full, args, numpys, given, kwargs, operands)
    return dispatch.call(whole, numpys, given, kwargs, operands.has_foreign)


def _call_whole(
    full: Function, args: Args, numpys: Function | None, given: Args, kwargs: Kwargs, operands: Operands
) -> Any:
    if numpys is None or not operands.can_go_to_numpy() or isinstance(kwargs.get("device"), DeviceCore):
        return call_on_plain_tensors(full, args, kwargs)
    is_unknown = _is_unknown(numpys) and operands.arrays[0]._device._dispatcher.allows_eager
    is_unknown |= bool(operands.hosts) and numpys in _VIEW_EACH_ARGUMENT
    if is_unknown or (operands.suit_numpy() and (operands.has_foreign or numpys not in _READ_ONLY_VIEWS)):
        result = call_numpy(numpys, given, kwargs, operands, keeps_views=operands.has_foreign or is_unknown)
        if result is not _VIEW_OF_AN_ARRAY:  # Only the full path makes views that are tensors.
            return result
    dispatcher = operands.arrays[0]._device._dispatcher
    last_id, writes = dispatcher.last_id, dispatcher.writes
    try:
        return call_on_plain_tensors(full, args, kwargs)
    except (TypeError, ValueError, LookupError, AttributeError, NotImplementedError) as error:
        is_refusal = dispatcher.last_id == last_id or (isinstance(error, TypeError) and dispatcher.writes == writes)
        if not is_refusal or not dispatcher.backend.runs_inline:
            raise
    return call_numpy(numpys, given, kwargs, operands)


hooks.call_on_arrays = call_on_arrays
