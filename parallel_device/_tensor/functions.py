"""NumPy's functions, as ``__array_function__`` receives them.

One generic path runs any of them on the components. The tables say which give views, write, or answer
on the host; the few handlers here cover those whose kind depends on their arguments.
"""

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from .._ops import catalog
from .._ops.call import Cast, Kind, Method
from .._ops.inference import flat_stand_in
from .._ops.views import ALWAYS_VIEWS, SOMETIMES_VIEWS, einsum_view
from .._program.template import per_device, substitute
from .._program.types import Function
from . import views
from .apply import apply, elementwise
from .handle import Handle
from .operands import as_array, concrete, target
from .pending import start
from .ufuncs import into_host_array, on_the_host
from .writes import assign, copyto, fits_out, valid_mutation, write

if TYPE_CHECKING:
    from .._api.device import ParallelDevice


_ROUND_KEEPS_INTEGERS = np.lib.NumpyVersion(np.__version__) < "2.4.0"
_RECORDS = "numpy.lib.recfunctions"
_ARRAY_FIRST = catalog.REDUCTIONS | catalog.FLATTENING | ALWAYS_VIEWS | SOMETIMES_VIEWS


def call_function(device: "ParallelDevice", function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in catalog.READS_ON_HOST or function is np.min_scalar_type:
        return on_the_host(function, args, kwargs, f"np.{function.__name__}")
    args, kwargs = _tidied(device, function, *catalog.first_by_position(function, args, kwargs))
    named = catalog.by_name(function, args, kwargs)
    if named.get("out") is not None:
        return _with_out(device, function, args, kwargs)
    if function in catalog.WRITES_FIRST_ARGUMENT:
        if not isinstance(args[0], Handle):
            return into_host_array(function, args, kwargs)
        if function is np.copyto:
            return copyto(*args, **kwargs)
        return write(device, function, (target(args[0]), *args[1:]), kwargs, valid_mutation)
    if (handler := _HANDLERS.get(function)) is not None:
        return handler(device, *args, **kwargs)
    if (handler := _VIEW_HANDLERS.get(function)) is not None:
        count = len(args) if function in _TAKE_MANY else 1
        return handler(*(_placed(device, arg) for arg in args[:count]), *args[count:], **kwargs)
    if function in ALWAYS_VIEWS or function in SOMETIMES_VIEWS:
        if function is np.reshape and kwargs.get("copy"):
            return np.copy(np.reshape(*args, **kwargs | {"copy": None}), named.get("order", "C"))
        return views.take_view(_placed(device, args[0]), function, *args[1:], **kwargs)
    if function in catalog.NEEDS_ONLY_METADATA or function is np.einsum_path:
        args, kwargs = substitute((args, kwargs), _stand_in)
        return function(*args, **kwargs)
    if function in catalog.FUSED_REDUCTIONS:
        return reduce(_placed(device, args[0]), function, args[1:], kwargs)
    if _gives_its_argument(function, named) and isinstance(args[0], Handle):
        return args[0]
    if getattr(function, "__module__", "") == _RECORDS and (handler := _RECORD_HANDLERS.get(function.__name__)):
        return handler(device, function, **named)
    if not catalog.is_numpy(function):  # Nothing is known of it, not even how many results it has.
        return start(device, function, args, kwargs, is_builtin=True).join()
    return apply(device, function, args, kwargs)


def _gives_its_argument(function: Function, named: dict[str, Any]) -> bool:
    """Whether NumPy returns the very array that it was given."""
    if function is np.diff:
        return type(n := named.get("n")) is int and n == 0
    if function in (np.round, np.around) and _ROUND_KEEPS_INTEGERS and isinstance(array := named["a"], Handle):
        spec, decimals = array._known_spec(), named.get("decimals", 0)
        return spec is not None and spec.dtype.kind in "iu" and type(decimals) is int and decimals >= 0
    if function is np.linalg.matrix_power and type(n := named.get("n")) is int and n == 1:
        return all(len(shape) >= 2 and shape[-1] == shape[-2] for shape in named["a"].shapes)
    return False


def _placed(device: "ParallelDevice", array: Any) -> Any:
    array = as_array(array)
    return array if isinstance(array, Handle) else device.replicate(np.asanyarray(array))


def _stand_in(leaf: Any) -> Any:
    return flat_stand_in(leaf._spec().forms[0]) if isinstance(leaf, Handle) else leaf


def _tidied(device: "ParallelDevice", function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The same call, with its arguments in the forms that the shape rules expect."""

    def tidy(name: str, arg: Any) -> Any:
        if name in catalog.STRUCTURAL_PARAMETERS and function is not np.emath.logn:  # Its n is data.
            return concrete(arg)
        if name == "overwrite_input":  # Other tensors may share the memory.
            return False
        return as_array(arg) if name == "where" else arg

    if function is np.append and "values" in kwargs:
        kwargs = dict(kwargs)
        args = (*args, kwargs.pop("values"))
    names = catalog.parameters(function)
    args = [*map(tidy, names, args), *args[len(names) :]]
    count = 2 if function in catalog.PRODUCTS or function is np.outer else function in _ARRAY_FIRST
    args[:count] = map(as_array, args[:count])
    if function is np.append:
        args[:2] = map(_joinable, args[:2])
    elif function in catalog.JOINS and function is not np.block and args and type(args[0]) in (list, tuple):
        # Only concatenate lets the other arrays decide the dtype of a Python number.
        args[0] = list(map(as_array if function is np.concatenate else _joinable, args[0]))
    check_placement(device, kwargs.get("device"))
    return tuple(args), {name: tidy(name, arg) for name, arg in kwargs.items() if name != "device"}


def _joinable(item: Any) -> Any:
    return np.asarray(item) if isinstance(item, int | float | complex | np.generic) else as_array(item)


def check_placement(device: "ParallelDevice", wanted: Any) -> None:
    """Check a ``device=`` argument."""
    if wanted is not None and wanted is not device and wanted != "cpu":
        raise ValueError(f"device must be the tensor's own ParallelDevice, {device!r}: got {wanted!r}.")


def _with_out(device: "ParallelDevice", function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if "out" not in kwargs:
        args, kwargs = catalog.rest_by_name(function, args, kwargs, catalog.parameters(function).index("out"))
    out = kwargs["out"][0] if type(kwargs["out"]) is tuple and len(kwargs["out"]) == 1 else kwargs["out"]
    if not isinstance(out, Handle):
        return into_host_array(function, args, kwargs)
    write(device, function, args, kwargs | {"out": target(out)}, fits_out)
    return out


def reduce(tensor: Handle, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One of the reductions that can end a fused group."""
    if args:
        _, kwargs = catalog.rest_by_name(function, (tensor, *args), kwargs, 1)
    options = {name: value for name, value in kwargs.items() if value is not None or name not in ("dtype", "out")}
    is_plain = options.keys() <= {"axis", "keepdims"}
    return apply(tensor._device, function, (tensor,), options, kind=Kind.REDUCTION if is_plain else Kind.OTHER)


def astype(x: Any, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True) -> Any:
    dtype, order, spec = np.dtype(dtype), (order or "K").upper(), x._known_spec()
    if not copy and x.dtype == dtype and (order in "KA" or x.flags[f"{order}_CONTIGUOUS"]):
        return x
    if order == "K" and casting == "unsafe" and dtype.kind in "biufc" and (not spec or spec.dtype.kind in "biufc"):
        return elementwise(x._device, Cast(dtype), (x,))
    if dtype.hasobject:
        raise TypeError(f"A tensor cannot hold Python objects: got dtype {dtype}. Use x.tolist() or dev.gather(x).")
    if spec is not None and casting != "unsafe":
        np.empty(0, spec.dtype).astype(dtype, casting=casting)
    options = {"order": order} if casting == "unsafe" else {"order": order, "casting": casting}  # CuPy has no casting.
    return apply(x._device, Method("astype"), (x, dtype), options)


def _where(device: "ParallelDevice", *args: Any) -> Any:
    if len(args) == 1:
        return call_function(device, np.nonzero, args, {})
    return elementwise(device, np.where, args) if len(args) == 3 else apply(device, np.where, args)


def _clip(device: "ParallelDevice", *args: Any, **kwargs: Any) -> Any:
    named = {name: as_array(value) for name, value in catalog.by_name(np.clip, args, kwargs).items() if name != "out"}
    bounds = ("a_min", "a_max") if "a_min" in named and "a_max" in named else ("min", "max")
    operands = [named.pop(name, None) for name in ("a", *bounds)]
    if not named and all(operand is not None for operand in operands):
        return elementwise(device, np.clip, operands)
    return apply(device, np.clip, operands, named)


def _einsum(device: "ParallelDevice", *operands: Any, **kwargs: Any) -> Any:
    if not isinstance(operands[0], str):
        operands = _with_subscripts(operands)
    subscripts, *arrays = operands
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    letters = inputs.replace(".", "")
    sums_nothing = set(letters) <= set(output) if arrow else len(set(letters)) == len(letters)
    if len(arrays) == 1 and sums_nothing and kwargs.get("dtype") is None:
        return views.take_view(_placed(device, arrays[0]), einsum_view, subscripts)
    return apply(device, np.einsum, (subscripts, *map(as_array, arrays)), kwargs)


def _with_subscripts(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """``einsum``'s interleaved form as its usual one."""
    alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

    def spell(labels: Any) -> str:
        if any(label is not Ellipsis and not 0 <= label < len(alphabet) for label in labels):
            raise ValueError(f"An einsum subscript must be from 0 to {len(alphabet) - 1}: got {list(labels)}.")
        return "".join("..." if label is Ellipsis else alphabet[label] for label in labels)

    paired = len(operands) - len(operands) % 2
    output = "->" + spell(operands[-1]) if len(operands) % 2 else ""
    return ",".join(map(spell, operands[1:paired:2])) + output, *operands[:paired:2]


def _nan_to_num(device: "ParallelDevice", x: Any, copy: bool = True, *args: Any, **kwargs: Any) -> Any:
    result = apply(device, np.nan_to_num, (as_array(x), True, *args), kwargs)
    if copy or not isinstance(x, Handle) or x._spec().scalar:
        return result
    assign(x, result)
    return x


def _diag(device: "ParallelDevice", v: Any, k: Any = 0) -> Any:
    return views.take_view(v, np.diagonal, k) if v.ndim == 2 else apply(device, np.diag, (v, k))


def _size(device: "ParallelDevice", a: Any, axis: Any = None) -> int | None:
    lengths = (
        a.shape if axis is None else [a.shape[each] for each in np.lib.array_utils.normalize_axis_tuple(axis, a.ndim)]
    )
    return None if None in lengths else math.prod(lengths)


def _memory_question(function: Function) -> Function:
    def shares(device: "ParallelDevice", a: Any, b: Any, *args: Any, **kwargs: Any) -> bool:
        if not (isinstance(a, Handle) and isinstance(b, Handle)):
            return False
        a._ref.settle(a._device._dispatcher), b._ref.settle(b._device._dispatcher)
        if a._ref.top() is not b._ref.top():
            return False
        return a._ref.holder() is not b._ref.holder() or any(
            device.unpack(apply(device, function, (a, b, *args), kwargs))
        )

    return shares


def _meshgrid(device: "ParallelDevice", *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"Valid values for `indexing` are 'xy' and 'ij': got {indexing!r}.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    shapes = [[-1 if each == axis else 1 for each in range(len(xi))] for axis in axes]
    grids: Any = [np.reshape(_placed(device, x), shape) for x, shape in zip(xi, shapes)]
    grids = grids if sparse else views.broadcast_arrays(*grids)
    return tuple(grid.copy() if copy else grid for grid in grids)


def _real_if_close(device: "ParallelDevice", a: Any, tol: Any = 100) -> Any:
    a = _placed(device, a)
    return a if a.dtype.kind != "c" or apply(device, np.real_if_close, (a, tol)).dtype.kind == "c" else a.real


def _trim_zeros(device: "ParallelDevice", filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    """A view, so it waits to learn where each device's starts and stops."""
    filt = _placed(device, filt)
    if not any(filt.shapes):
        return filt
    options = {} if axis is None else {"axis": axis}
    kept = apply(device, np.trim_zeros, (filt, trim), options).shapes
    rests = apply(device, np.trim_zeros, (filt, "f"), options).shapes if "f" in trim.lower() else filt.shapes
    keys = [
        (*(slice(whole - rest, whole - rest + length) for whole, rest, length in zip(*shapes)), ...)
        for shapes in zip(filt.shapes, rests, kept)
    ]
    return views.take_view(filt, operator.getitem, per_device(keys))


def _ix(device: "ParallelDevice", *args: Any) -> tuple[Any, ...]:
    grids = []
    for axis, arg in enumerate(args):
        index = _placed(device, arg if isinstance(arg, Handle) or np.size(as_array(arg)) != 0 else np.empty(0, np.intp))
        if index.ndim != 1:
            raise ValueError(f"Cross index must be 1 dimensional: got shapes {index.shapes}.")
        index = np.flatnonzero(index) if index.dtype.kind == "b" else index
        grids.append(index[(None,) * axis + (slice(None),) + (None,) * (len(args) - axis - 1)])
    return tuple(grids)


def _fill_fields(device: "ParallelDevice", function: Function, written: str, named: dict[str, Any]) -> Any:
    if not isinstance(named[written], Handle):
        return into_host_array(function, (), named)
    write(device, function, (), named | {written: target(named[written])})
    return named[written] if written == "output" else None


_RECORD_HANDLERS: dict[str, Function] = {
    "assign_fields_by_name": lambda device, function, **named: _fill_fields(device, function, "dst", named),
    "recursive_fill_fields": lambda device, function, **named: _fill_fields(device, function, "output", named),
    "rename_fields": lambda device, function, base, namemapper: views.take_view(base, function, namemapper),
}
"""By name, since ``numpy.lib.recfunctions`` is slow to import."""

_HANDLERS: dict[Function, Function] = {
    np.real_if_close: _real_if_close,
    np.trim_zeros: _trim_zeros,
    np.ix_: _ix,
    np.shape: lambda device, a: a.shape,
    np.ndim: lambda device, a: a.ndim,
    np.size: _size,
    np.shares_memory: _memory_question(np.shares_memory),
    np.may_share_memory: _memory_question(np.may_share_memory),
    np.empty_like: lambda device, *args, **kwargs: apply(device, np.zeros_like, args, kwargs),
    np.astype: lambda device, x, dtype, /, *, copy=True: astype(x, dtype, copy=copy),
    np.where: _where,
    np.clip: _clip,
    np.einsum: _einsum,
    np.nan_to_num: _nan_to_num,
    np.diag: _diag,
    np.meshgrid: _meshgrid,
}

_VIEW_HANDLERS: dict[Function, Function] = {
    np.array_split: views.array_split,
    np.split: views.split,
    np.hsplit: views.split_along("hsplit", 1, 1),
    np.vsplit: views.split_along("vsplit", 0, 2),
    np.dsplit: views.split_along("dsplit", 2, 3),
    np.unstack: views.unstack,
    np.atleast_1d: views.at_least(np.atleast_1d, 1),
    np.atleast_2d: views.at_least(np.atleast_2d, 2),
    np.atleast_3d: views.at_least(np.atleast_3d, 3),
    np.broadcast_arrays: views.broadcast_arrays,
}
_TAKE_MANY = {np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_arrays}
