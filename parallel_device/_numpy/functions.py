"""The functions of the one import, which return tensors on the default device. Their common paths are kept short."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from .._api.default import default_device
from .._dispatch import mapped_files, trace_hook
from .._dispatch.tape_hook import open_recorders, paused
from .._ir.types import Args, Function, Kwargs
from .._native.core import EagerFunction, rule_for
from .._ops.quantities import refuse_units, unit_of
from .._ops.record import functions_of
from .._ops.retry import retrying
from .._runtime.buffer_pool import retrying_pure
from .._tensor.array import from_plain, map_tensors
from .._tensor.handle import DeviceCore, Handle
from .._thresholds import thresholds
from .convert import as_callback, call_as_numpy, find_tensor, is_plain, placed, tree_to_host
from .namespace import DISPATCHER, OWN, call_on_device

_TAKE_CALLBACKS = functions_of("apply_along_axis apply_over_axes piecewise fromfunction pad mask_indices")
_CONVERSIONS = frozenset(
    functions_of("array asarray asanyarray ascontiguousarray asfortranarray require from_dlpack full")
)
_FILLS = frozenset(functions_of("zeros empty ones full"))
_EAGER = _FILLS | {np.array, np.asarray, np.ascontiguousarray}
"""The functions that NumPy does not hand over to tensors, but which have rules for the eager path."""
_ONLY_FORMAT = functions_of("format_float_positional format_float_scientific")
_TAKE_TENSORS_AS_THEY_ARE = functions_of("iterable isfortran")


def on_host(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """NumPy's own result, from the values of the tensors among the arguments."""
    return retrying(function, *map(tree_to_host, args), **tree_to_host(kwargs))


def _wants_objects(dtype: Any) -> bool:
    return dtype is not None and np.dtype(dtype).hasobject


def _is_foreign(thing: Any) -> bool:
    """Whether `thing` is, or directly holds, an array that no tensor can represent."""
    return any(
        isinstance(item, np.ndarray) and (item.dtype.hasobject or hasattr(item, "mask") or unit_of(item))
        for item in (thing if type(thing) in (list, tuple) else [thing])
    )


class _Archive(NpzFile):
    """An ``.npz`` file whose members are read as tensors."""

    def __getitem__(self, key: str) -> Any:
        read = super().__getitem__
        if is_plain():
            return read(key)
        return placed([read(key) if self.allow_pickle else retrying_pure(read, key)])


def _load(*args: Any, **kwargs: Any) -> Any:
    box = [retrying(np.load, *args, **kwargs)]
    if is_plain():
        return box[0]
    if type(box[0]) is NpzFile:
        box[0].__class__ = _Archive
    elif type(box[0]) is np.memmap and box[0].mode == "r":
        mapped_files.add(box[0])
        tensor = default_device().replicate(box[0], copy=False)
        tensor.setflags(write=False)
        return from_plain(tensor)
    return placed(box)


def taking_tensors(function: Function) -> Function:
    """Wrap a function to accept tensors and return NumPy's own result, as in ``ma`` and ``testing``."""
    only_reports = function.__name__.startswith(("assert_", "format_float_"))  # So no gradient is lost.

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with paused(None if only_reports else ()):
            return on_host(function, args, kwargs)

    return call


def _is_numeric(thing: Any) -> bool:
    """Whether a list that holds tensors stacks into one. With `None` or records in it, NumPy must decide."""
    if type(thing) in (list, tuple):
        return all(map(_is_numeric, thing))
    return isinstance(thing, Handle | int | float | complex | np.generic | np.ndarray) and not _is_foreign(thing)


def _device_for(function: Function, tensor: Handle | None, args: Args, kwargs: Kwargs) -> DeviceCore | None:
    """The device to run a call on, or `None` if NumPy runs it on the host. `tensor` is one of its arguments."""
    if tensor is None and function not in _FILLS:
        return None
    dtype_at = 2 if function is np.full else 1
    if _wants_objects(args[dtype_at] if function in OWN and len(args) > dtype_at else kwargs.get("dtype")):
        return None
    if function in _FILLS:
        shape, fill = args[0] if args else 0, [*args[1:dtype_at], kwargs.get("fill_value", 0)]
        lengths: Any = shape if type(shape) in (tuple, list) else [shape]
        is_large = set(map(type, lengths)) == {int} and math.prod(lengths) > thresholds.eager
        if open_recorders and (watched := find_tensor(fill)) is not None:  # A tape or a trace must see the op.
            return watched._device
        if not (is_large and kwargs.keys() <= {"dtype", "order"} and _is_numeric(fill)):
            return None
        return default_device() if tensor is None else tensor._device
    if function in OWN:
        is_apt = not args or _is_numeric(args[0])
    else:
        is_apt = isinstance(function, DISPATCHER) and not any(map(_is_foreign, (*args, *kwargs.values())))
    return tensor._device if tensor is not None and is_apt else None


def _call(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Run a function on a device if one applies, or else in NumPy, with the new arrays that it returns as tensors."""
    if kwargs.get("like") is not None:
        return function(*args, **kwargs)
    tensor = find_tensor((*args, *kwargs.values()) if kwargs else args)
    device = kwargs.get("device")
    if isinstance(device, DeviceCore) or (device := _device_for(function, tensor, args, kwargs)) is not None:
        options = {name: value for name, value in kwargs.items() if name not in ("device", "like")}
        result = call_on_device(device, function, args, options)
        return map_tensors(from_plain, result) if tensor is None else result
    here = _empty if function is np.empty else function
    result = placed([retrying(here, *args, **kwargs) if tensor is None else on_host(here, args, kwargs)])
    if function in _CONVERSIONS and isinstance(result, Handle):
        refuse_units(args[function is np.full] if len(args) > (function is np.full) else list(kwargs.values()))
    return result


def _empty(shape: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    return (np.empty if _wants_objects(dtype) else np.zeros)(shape, dtype, *args, **kwargs)


def giving_tensors(function: Function) -> Function:
    """Wrap a NumPy function so that the new arrays it returns are tensors."""
    if function in _TAKE_TENSORS_AS_THEY_ARE:
        return function
    if function in _ONLY_FORMAT:
        return taking_tensors(function)
    dispatches = isinstance(function, DISPATCHER)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (dispatches and args and isinstance(args[0], Handle) and "dtype" not in kwargs) or is_plain():
            return function(*args, **kwargs)
        return _call(function, args, kwargs)

    def with_callbacks(*args: Any, **kwargs: Any) -> Any:
        return call(*map(as_callback, args), **{name: as_callback(value) for name, value in kwargs.items()})

    def as_python_bool(*args: Any, **kwargs: Any) -> Any:
        """The result as a Python `bool`, which programs test with ``is`` and write as JSON. A trace gets a tensor."""
        result = call(*args, **kwargs)
        is_answer = isinstance(result, Handle) and result._ref.get().replicated and trace_hook.current() is None
        return bool(result) if is_answer else result

    wrappers: dict[Function, Function] = {
        **dict.fromkeys(_TAKE_CALLBACKS, with_callbacks),
        **dict.fromkeys([np.allclose, np.array_equal, np.array_equiv], as_python_bool),
        np.load: _load,
        np.isscalar: lambda element: OWN[np.isscalar](None, element),
    }
    if function in wrappers:
        rule, here = rule_for(function) if function is np.pad else None, None
    else:
        rule = rule_for(np.zeros if function is np.empty else function) if dispatches or function in _EAGER else None
        here = _empty if function is np.empty else function
    return functools.wraps(function)(EagerFunction(rule, wrappers.get(function, call), here))


class vectorize(np.vectorize):
    __doc__ = np.vectorize.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_plain():
            return super().__call__(*args, **kwargs)
        return placed([call_as_numpy(on_host, super().__call__, args, kwargs)])
