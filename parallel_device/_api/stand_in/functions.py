"""NumPy's functions, giving tensors on the default device. The paths that most calls take are kept short."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from ..._dispatch import mapped_files, tracing
from ..._dispatch.recording import open_recorders, paused
from ..._ops.joins import concatenated
from ..._ops.record import functions_of
from ..._ops.retry import retrying, retrying_pure
from ..._program.template import leaves_of
from ..._program.types import Args, Function, Kwargs
from ..._program.units import refuse_units, unit_of
from ..._tensor.apply import apply
from ..._tensor.exits import is_watched
from ..._tensor.functions import call_function
from ..._tensor.handle import DeviceCore, Handle
from ..._tensor.namespace import OWN
from ..default import default_device
from .crossing import as_callback, find_tensor, is_plain, placed, plainly, to_host, tree_to_host
from .trials import foretell

DISPATCHER = type(np.sum)
"""The type of the functions that NumPy hands over to a tensor among their arguments."""

MOST_FILLED_HERE = 2**15
"""A larger array is filled by the devices. For a smaller one, that would cost more than it saves."""

_TAKE_CALLBACKS = functions_of("apply_along_axis apply_over_axes piecewise fromfunction pad mask_indices")
_CONVERSIONS = functions_of("array asarray asanyarray ascontiguousarray asfortranarray require from_dlpack")
_TAKE_TENSORS_AS_THEY_ARE = functions_of("iterable isfortran")


def on_host(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """NumPy's own result, from the values of the tensors among the arguments."""
    return retrying(function, *map(tree_to_host, args), **tree_to_host(kwargs))


def _on_device(device: DeviceCore, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """For a call with ``device=``, which names the device in place of the default."""
    kwargs = {name: value for name, value in kwargs.items() if name != "device"}
    if (function := np.empty if function is _empty else function) in OWN:
        return OWN[function](device, *args, **kwargs)
    return device.replicate(retrying(function, *args, **kwargs))


def _dispatching(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if (args and isinstance(args[0], Handle) and "dtype" not in kwargs) or is_plain():
            return function(*args, **kwargs)
        given = (*args, *kwargs.values()) if kwargs else args
        if (tensor := find_tensor(given)) is None:
            return placed([retrying(function, *args, **kwargs)])
        if _wants_objects(kwargs.get("dtype")) or any(map(_is_foreign, given)):
            return on_host(function, args, kwargs)
        if any(isinstance(arg, Handle) for arg in given[:1]):
            return function(*args, **kwargs)
        return call_function(tensor._device, function, args, kwargs)  # NumPy itself would not look inside lists.

    return call


def _wants_objects(dtype: Any) -> bool:
    return dtype is not None and np.dtype(dtype).hasobject


def _is_foreign(thing: Any) -> bool:
    """Whether it is, or directly holds, an array that no tensor can stand for."""
    return any(
        isinstance(item, np.ndarray) and (item.dtype.hasobject or hasattr(item, "mask") or unit_of(item))
        for item in (thing if type(thing) in (list, tuple) else [thing])
    )


def _making(function: Function) -> Function:
    """For functions that NumPy does not hand over. A tensor among their arguments is a count, a bound or the like."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_plain():
            return function(*args, **kwargs)
        if kwargs:
            if isinstance(device := kwargs.get("device"), DeviceCore):
                return _on_device(device, function, args, kwargs)
            kwargs = {name: value if name == "like" else to_host(value) for name, value in kwargs.items()}
        return placed([retrying(function, *map(to_host, args), **kwargs)])

    return call


def _converting(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_plain() or kwargs.get("like") is not None:
            return function(*args, **kwargs)
        if isinstance(device := kwargs.pop("device", None), DeviceCore):
            return _on_device(device, function, args, kwargs)
        if (tensor := find_tensor(args or list(kwargs.values()))) is None:
            options = kwargs if device is None else {**kwargs, "device": device}
            result = placed([retrying(function, *args, **options)])
            if isinstance(result, Handle):
                refuse_units(args[0] if args else list(kwargs.values()))
            return result
        dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
        if _wants_objects(dtype):
            return on_host(function, args, kwargs)
        if args and not _is_numeric(args[0]):
            refuse_units(args[0])
            return placed([on_host(function, args, kwargs)])
        kwargs.pop("like", None)
        return OWN[function](tensor._device, *args, **kwargs)

    return call


def _is_numeric(thing: Any) -> bool:
    """Whether a list that holds tensors stacks into one. With `None` or records in it, NumPy must decide."""
    if type(thing) in (list, tuple):
        return all(map(_is_numeric, thing))
    return isinstance(thing, Handle | int | float | complex | np.generic | np.ndarray) and not _is_foreign(thing)


def _filling(function: Function) -> Function:
    """For ``zeros``, ``empty``, ``ones`` and ``full``."""
    here = _making(_empty if function is np.empty else function)
    dtype_at = 1 if function is np.full else 0

    def call(shape: Any, *args: Any, **kwargs: Any) -> Any:
        if function is np.full and not is_plain():
            refuse_units(args[0] if args else kwargs.get("fill_value"))
        if tracing.open_traces and tracing.current() is not None and not is_plain():
            if (fill := find_tensor([*args, kwargs.get("fill_value")])) is not None:  # It has no value to read yet.
                return _on_device(fill._device, function, (shape, *args), kwargs)
        if open_recorders and function is np.full and not is_plain():
            fills = leaves_of(args[0] if args else kwargs.get("fill_value"))
            if watched := [fill for fill in fills if isinstance(fill, Handle) and is_watched(fill)]:
                return _on_device(watched[0]._device, function, (shape, *args), kwargs)
        size = shape if type(shape) is int else math.prod(shape) if _is_shape(shape) else 0
        if size <= MOST_FILLED_HERE or is_plain() or not kwargs.keys() <= {"dtype", "order"}:
            return here(shape, *args, **kwargs)
        dtype = args[dtype_at] if len(args) > dtype_at else kwargs.get("dtype")
        if _wants_objects(dtype) or not all(map(_is_numeric, args[:dtype_at])):
            return here(shape, *args, **kwargs)
        tensor = find_tensor(args)
        return OWN[function](default_device() if tensor is None else tensor._device, shape, *args, **kwargs)

    return call


def _is_shape(shape: Any) -> bool:
    return type(shape) in (tuple, list) and set(map(type, shape)) == {int}


def _empty(shape: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    return (np.empty if is_plain() or _wants_objects(dtype) else np.zeros)(shape, dtype, *args, **kwargs)


def _with_callbacks(function: Function) -> Function:
    inner = _dispatching(function) if isinstance(function, DISPATCHER) else _making(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return inner(*map(as_callback, args), **{name: as_callback(value) for name, value in kwargs.items()})

    return call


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
        return tensor
    return placed(box)


def _foretold(function: Function) -> Function:
    """For functions that have no rule for their result's shape, which a recording cannot wait to see."""
    inner = _dispatching(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not tracing.open_traces or tracing.current() is None:
            return inner(*args, **kwargs)
        return foretell(inner(*args, **kwargs), function, args, kwargs)

    return call


def _answering(function: Function) -> Function:
    """For functions whose result is Python's own `bool`, which programs test with ``is`` and write as JSON.

    While recording, it is a tensor.
    """
    inner = _foretold(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = inner(*args, **kwargs)
        if tracing.current() is not None:
            return result
        return bool(result) if isinstance(result, Handle) and result._ref.get().replicated else result

    return call


def _isscalar(element: object) -> bool:
    return element._spec().scalar if isinstance(element, Handle) else np.isscalar(element)


def taking_tensors(function: Function) -> Function:
    """For modules whose results stay NumPy's own, such as ``ma`` and ``testing``."""
    only_reports = function.__name__.startswith(("assert_", "format_float_"))  # So no gradient is lost.

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with paused(None if only_reports else ()):
            return on_host(function, args, kwargs)

    return call


_WRAPPERS: dict[Function, Function] = {
    **dict.fromkeys(_CONVERSIONS, _converting),
    **dict.fromkeys(_TAKE_CALLBACKS, _with_callbacks),
    **dict.fromkeys(functions_of("zeros empty ones full"), _filling),
    **dict.fromkeys(functions_of("allclose array_equal array_equiv"), _answering),
    **dict.fromkeys(functions_of("linspace logspace geomspace"), _foretold),
    **dict.fromkeys(functions_of("format_float_positional format_float_scientific"), taking_tensors),
    np.load: lambda _: _load,
    np.isscalar: lambda _: _isscalar,
}


def giving_tensors(function: Function) -> Function:
    if function in _TAKE_TENSORS_AS_THEY_ARE:
        return function
    wrapper = _WRAPPERS.get(function, _dispatching if isinstance(function, DISPATCHER) else _making)
    return functools.wraps(function)(wrapper(function))


class IndexTrick:
    """``mgrid``, ``ogrid``, ``r_`` and ``c_``."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, key: Any) -> Any:
        trick = getattr(np, self._name)
        if is_plain():
            return trick[key]
        items = [_with_host_bounds(item) for item in (key if type(key) is tuple else [key])]
        key = tuple(items) if type(key) is tuple else items[0]
        if (tensor := find_tensor(items)) is None:
            return placed([trick[key]])
        result = apply(tensor._device, concatenated, (self._name, key), name=self._name)
        return result if tracing.current() is None else foretell(result, trick.__getitem__, (key,), {})


def _with_host_bounds(item: object) -> object:
    return slice(*map(to_host, (item.start, item.stop, item.step))) if type(item) is slice else item


class vectorize(np.vectorize):
    __doc__ = np.vectorize.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_plain():
            return super().__call__(*args, **kwargs)
        call = super().__call__
        return placed([plainly(on_host, call, args, kwargs)])
