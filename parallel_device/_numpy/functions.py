"""The functions of the one import, which return tensors on the default device. Their common paths are kept short."""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.npyio import NpzFile

from .._api.default import default_device
from .._dispatch import mapped_files, trace_hook
from .._dispatch.tape_hook import paused
from .._ir.types import Args, Function, Kwargs
from .._native.core import EagerFunction, rule_for
from .._ops.quantities import refuse_units
from .._ops.record import functions_of
from .._ops.retry import retrying
from .._runtime.buffer_pool import retrying_pure
from .._runtime.imports import import_on_use
from .._tensor.eager import NUMBERS
from .._tensor.handle import DeviceCore, Handle
from .._tensor.plain_tensors import from_plain, map_tensors
from .._thresholds import thresholds
from .convert import DISPATCHER, as_callback, call_as_numpy, find_tensor, is_plain, placed, tree_to_host
from .fallback import Operands, call_numpy
from .namespace import OWN, call_on_device

if TYPE_CHECKING:
    from .._sharding import creation
else:
    import_on_use(globals(), ".._sharding", "creation")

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


class _Archive(NpzFile):
    """An ``.npz`` file whose members are read as tensors."""

    def __getitem__(self, key: str) -> Any:
        read = super().__getitem__
        if is_plain():
            return read(key)
        return placed([read(key) if self.allow_pickle else retrying_pure(read, key)])


def _made_on_devices(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """The result of a call with no tensors, if the default device makes it as a split array, or else `None`."""
    return creation.create(device, function, args, kwargs) if (device := default_device())._splits else None


def _load(*args: Any, **kwargs: Any) -> Any:
    if not is_plain() and (made := _made_on_devices(np.load, args, kwargs)) is not None:
        return made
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


def _device_for_fill(function: Function, args: Args, kwargs: Kwargs) -> DeviceCore | None:
    """The default device, for a large array of one number. Its workers then touch the memory first."""
    dtype_at = 2 if function is np.full else 1
    shape, fill = args[0] if args else 0, [*args[1:dtype_at], kwargs.get("fill_value", 0)]
    lengths: Any = shape if type(shape) in (tuple, list) else [shape]
    if set(map(type, lengths)) != {int} or math.prod(lengths) <= thresholds.eager:
        return None
    is_numeric = np.dtype(args[dtype_at] if len(args) > dtype_at else kwargs.get("dtype")).kind in "biufc"
    is_plain_fill = is_numeric and kwargs.keys() <= {"dtype", "order"} and NUMBERS.issuperset(map(type, fill))
    return default_device() if is_plain_fill else None


def _call(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Run a function on the device of a plain tensor among its arguments, or else in NumPy, to give `Array`s."""
    if kwargs.get("like") is not None:
        return function(*args, **kwargs)
    tensor = find_tensor((*args, *kwargs.values()) if kwargs else args)
    if tensor is None and (made := _made_on_devices(function, args, kwargs)) is not None:
        return made
    device = kwargs.get("device")
    if not isinstance(device, DeviceCore):
        if tensor is not None:
            device = tensor._device if function in OWN or isinstance(function, DISPATCHER) else None
        else:
            device = _device_for_fill(function, args, kwargs) if function in _FILLS else None
    if device is not None:
        options = {name: value for name, value in kwargs.items() if name not in ("device", "like")}
        result = call_on_device(device, function, args, options)
        return map_tensors(from_plain, result) if tensor is None else result
    if tensor is not None:
        return placed([on_host(function, args, kwargs)])
    operands = Operands((*args, *kwargs.values()))
    result = call_numpy(_empty if function is np.empty else function, args, kwargs, operands)
    if operands.has_foreign and function in _CONVERSIONS and isinstance(result, Handle):
        refuse_units(args[function is np.full] if len(args) > (function is np.full) else list(kwargs.values()))
    return result


def _empty(shape: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    return (np.empty if np.dtype(dtype).hasobject else np.zeros)(shape, dtype, *args, **kwargs)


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
    if function in (np.load, np.isscalar, np.require):  # To `require`, an alias would not own its data.
        return functools.wraps(function)(EagerFunction(None, wrappers.get(function, call)))
    has_rule = (dispatches or function in _EAGER) and (function not in _TAKE_CALLBACKS or function is np.pad)
    rule = rule_for(np.zeros if function is np.empty else function) if has_rule else None
    numpys = _empty if function is np.empty else function
    eager = EagerFunction(rule, wrappers.get(function, call), numpys, creates=function not in wrappers)
    return functools.wraps(function)(eager)


class vectorize(np.vectorize):
    __doc__ = np.vectorize.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_plain():
            return super().__call__(*args, **kwargs)
        return placed([call_as_numpy(on_host, super().__call__, args, kwargs)])
