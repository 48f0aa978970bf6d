"""NumPy's functions, as ``__array_function__`` receives them.

A call goes to the handler for the kind in its op record. A second table has the functions whose kind depends on
their arguments, or which are made of other ops.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..._dispatch import tape_hook, trace_hook
from ..._ir.template import per_device, substitute
from ..._ir.types import Args, Function, Kwargs, Shape
from ..._native.core import Rule, RuleKind, hooks, rule_for, try_call, try_elementwise
from ..._ops.abstract_eval import call_on
from ..._ops.arguments import by_name, first_by_position, parameters, rest_by_name
from ..._ops.callables import Cast, Method
from ..._ops.dummy_arrays import broadcast_dummy
from ..._ops.record import Kind, Op, functions_of, op_of
from ..._ops.views import contiguous, einsum_view, is_in_order
from ..._runtime.imports import import_on_use
from .. import eager
from ..handle import DeviceCore, Handle, Tensor
from ..operands import as_array, concrete, target
from ..shortcuts import with_shortcut
from .deferral import deferred_function, on_the_host

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from .. import masked_writes, views, weak_types
    from ..apply import apply, elementwise
    from ..writes import assign, check_mutation, check_out_shape, copyto, write
    from .ufuncs import into_host_array
    from .unknown import call_unknown
else:
    import_on_use(globals(), "..", "masked_writes views weak_types")
    import_on_use(globals(), "..apply", "apply elementwise")
    import_on_use(globals(), "..writes", "assign check_mutation check_out_shape copyto write")
    import_on_use(globals(), ".ufuncs", "into_host_array")
    import_on_use(globals(), ".unknown", "call_unknown")

ARRAY_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
CREATORS = frozenset(
    functions_of("array asarray asanyarray ascontiguousarray asfortranarray require zeros ones empty full arange eye")
    + functions_of("identity tri fromfunction frombuffer fromfile fromiter fromstring loadtxt genfromtxt")
)
"""The functions that take ``like=``."""
_LIKE_METHODS = frozenset(functions_of("sum prod min max any all mean argmin argmax cumsum dot"))
"""The methods of these names take the same arguments, and are quicker to call."""
_MAY_ALIAS = frozenset(functions_of("round around diff einsum diag nan_to_num array asarray ascontiguousarray"))
_PLAIN_ELEMENTWISE = frozenset({np.where, np.clip})
_ROUND_KEEPS_INTEGERS = np.lib.NumpyVersion(np.__version__) < "2.4.0"


def call_function(device: DeviceCore, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """The result of a NumPy function that has tensors among its arguments."""
    if (result := try_call(device, rule_for(function), args, kwargs)) is not None:
        return result
    op = op_of(function)
    if (result := deferred_function(op, function, args, kwargs)) is not NotImplemented:
        return result
    if op.kind is Kind.HOST:
        with tape_hook.paused():  # Printing and saving lose no gradient.
            return on_the_host(function, args, kwargs, f"np.{function.__name__}")
    if trace_hook.open_traces:
        function, args, kwargs = weak_types.resolved(function, args, kwargs)
        op = op_of(function)
    check_placement(device, kwargs.get("device"))
    args, kwargs = _convert_arguments(op, function, *first_by_position(function, args, kwargs, op.arrays or 1))
    if by_name(function, args, kwargs).get("out") is not None:
        return _with_out(device, function, args, kwargs)
    return _HANDLERS.get(function, _BY_KIND[op.kind])(device, function, *args, **kwargs)


def _convert_arguments(op: Op, function: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of a call, converted to what the shape rules expect."""

    def tidy(name: str, arg: object) -> object:
        if name in op.structural and not (name == "shift" and trace_hook.current()):  # It decides no shape.
            return concrete(arg)
        if name == "overwrite_input":  # Other tensors may share the memory.
            return False
        return as_array(arg) if name == "where" else arg

    def convert(arg: object) -> object:
        is_number = op.converts_numbers and isinstance(arg, int | float | complex | np.generic)
        return np.asarray(arg) if is_number else as_array(arg)

    names = parameters(function)
    tidied = [*map(tidy, names, args), *args[len(names) :]]
    tidied[: op.arrays] = map(convert, tidied[: op.arrays])
    if op.kind is Kind.JOIN and args and type(args[0]) in (list, tuple):
        tidied[0] = list(map(convert, args[0]))
    return tuple(tidied), {name: tidy(name, arg) for name, arg in kwargs.items() if name != "device"}


def check_placement(device: DeviceCore, wanted: object) -> None:
    """Raise `ValueError` unless a ``device=`` argument is `None`, ``"cpu"`` or the tensor's own device."""
    if wanted is not None and wanted is not device and wanted != "cpu":
        raise ValueError(f"device must be the tensor's own ParallelDevice, {device!r}: got {wanted!r}.")


def _placed(device: DeviceCore, array: object) -> Any:
    array = as_array(array)
    return array if isinstance(array, Handle) else device.replicate(np.asanyarray(array))


def _can_be_placed(array: object) -> bool:
    return isinstance(array, Handle) or not np.asarray(array).dtype.hasobject


def _with_out(device: DeviceCore, function: Function, args: Args, kwargs: Kwargs) -> object:
    if "out" not in kwargs:
        args, kwargs = rest_by_name(function, args, kwargs, parameters(function).index("out"))
    out = kwargs["out"][0] if type(kwargs["out"]) is tuple and len(kwargs["out"]) == 1 else kwargs["out"]
    if not isinstance(out, Handle):
        return into_host_array(function, args, kwargs)
    write(device, function, args, kwargs | {"out": target(out)}, check_out_shape)
    return out


def _plain(device: DeviceCore, function: Function, /, *args: object, **kwargs: object) -> object:
    is_elementwise = op_of(function).kind is Kind.ELEMENTWISE and not kwargs
    return elementwise(device, function, args) if is_elementwise else apply(device, function, args, kwargs)


def _reduction(device: DeviceCore, function: Function, /, *args: object, **kwargs: object) -> object:
    args, kwargs = rest_by_name(function, args, kwargs, 1)
    options = {name: value for name, value in kwargs.items() if value is not None or name not in ("dtype", "out")}
    return apply(device, function, (_placed(device, args[0]), *args[1:]), options)


def _view(device: DeviceCore, function: Function, /, *args: object, **kwargs: object) -> object:
    count = len(args) if op_of(function).arrays is None else 1
    if count > 1 and not all(map(_can_be_placed, args)):  # As when Matplotlib broadcasts its options with the data.
        return on_the_host(function, args, kwargs, f"np.{function.__name__} with Python objects")
    first, *rest = (_placed(device, arg) for arg in args[:count])
    return views.COMPOSED.get(function, views.take_view)(first, function, *rest, *args[count:], **kwargs)


def _write(device: DeviceCore, function: Function, array: object, /, *args: object, **kwargs: object) -> None:
    if not isinstance(array, Handle):
        into_host_array(function, (array, *args), kwargs)
    elif masked_writes.try_copy(function, array, args, kwargs):
        return
    elif function is np.copyto:
        copyto(array, *args, **kwargs)
    else:
        write(device, function, (target(array), *args), kwargs, check_mutation)


def _metadata(device: DeviceCore, function: Function, /, *args: object, **kwargs: object) -> object:
    metas = substitute((args, kwargs), lambda leaf: leaf._spec().metas[0] if isinstance(leaf, Handle) else leaf)
    return call_on(broadcast_dummy, function, *metas)


def _unknown(device: DeviceCore, function: Function, /, *args: object, **kwargs: object) -> object:
    """Call a function that has no op record. ``recfunctions`` is slow to import, so it is recognized by name."""
    name = function.__name__ if getattr(function, "__module__", "") == "numpy.lib.recfunctions" else ""
    named = by_name(function, args, kwargs)
    if name == "rename_fields":
        return views.take_view(named["base"], function, named["namemapper"])
    if (written := {"assign_fields_by_name": "dst", "recursive_fill_fields": "output"}.get(name)) is None:
        if trace_hook.current() is not None:
            return apply(device, function, args, kwargs, is_unknown=True)
        return call_unknown(device, function, args, kwargs)
    if not isinstance(named[written], Handle):
        return into_host_array(function, (), named)
    write(device, function, (), named | {written: target(named[written])})
    return named[written] if written == "output" else None


def _maybe_itself(device: DeviceCore, function: Function, x: object, /, *args: object, **kwargs: object) -> object:
    """Call a function that returns its own argument `x` for some values of the int that follows it."""
    name, default, condition = _IS_ITSELF[function]
    n = args[0] if args else kwargs.get(name, default)
    is_itself = type(n) is int and isinstance(x, Handle) and condition(x, n)
    return x if is_itself else apply(device, function, (x, *args), kwargs)


def _is_rounded(x: Handle, decimals: int) -> bool:
    return _ROUND_KEEPS_INTEGERS and decimals >= 0 and (spec := x._known_spec()) is not None and spec.dtype.kind in "iu"


_IS_ITSELF: dict[Function, tuple[str, int, Callable[[Any, int], bool]]] = {
    **dict.fromkeys([np.round, np.around], ("decimals", 0, _is_rounded)),
    np.diff: ("n", 1, lambda x, n: n == 0),
    np.linalg.matrix_power: ("n", 0, lambda x, n: n == 1 and all(len(s) >= 2 and s[-1] == s[-2] for s in x.shapes)),
}


def has_dtype(x: Handle, dtype: "DTypeLike") -> bool:
    """Whether a cast to `dtype` would change nothing. A string dtype may omit its length, and a time its unit."""
    own, wanted = x._spec().dtype, np.dtype(dtype)
    return own == wanted or (
        own.kind in "SUmM" and own.kind == wanted.kind and np.empty(0, own).astype(wanted).dtype == own
    )


def astype(
    x: Tensor, dtype: "DTypeLike", order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Tensor:
    """``ndarray.astype`` on each component. Waits only for a cast to objects, or if it needs unknown metadata."""
    dtype, order = np.dtype(dtype), (order or "K").upper()
    is_plain_cast = order == "K" and casting == "unsafe" and dtype.kind in "biufc"
    if copy and is_plain_cast and (result := try_elementwise(x._device, Cast(dtype), Cast(dtype), (x,))) is not None:
        return cast(Tensor, result)
    spec = x._known_spec()
    if not copy and order in ("K", "A", "C", "F") and has_dtype(x, dtype):
        return x if order == "K" or is_in_order(cast(Any, x).flags, order) else views.take_view(x, contiguous, order)
    if is_plain_cast and (not spec or spec.dtype.kind in "biufc"):
        return cast(Tensor, elementwise(x._device, Cast(dtype), (x,)))
    if dtype.hasobject:
        if x._ref.get().replicated:  # No tensor can hold the result, so it is NumPy's own.
            return cast(Tensor, x._on_host("Conversion to Python objects").astype(dtype, order, casting))
        raise TypeError(f"A tensor cannot hold Python objects: got dtype {dtype}. Use x.tolist() or dev.gather(x).")
    if spec is not None and casting != "unsafe":
        np.empty(0, spec.dtype).astype(dtype, casting=casting)
    options = {"order": order} if casting == "unsafe" else {"order": order, "casting": casting}  # CuPy has no casting.
    return cast(Tensor, apply(x._device, Method("astype"), (x, dtype), options))


def _reshape(device: DeviceCore, function: Function, /, *args: Any, **kwargs: Any) -> object:
    if not kwargs.get("copy"):
        return _view(device, function, *args, **kwargs)
    return np.copy(function(*args, **kwargs | {"copy": None}), by_name(function, args, kwargs).get("order", "C"))


def _where(device: DeviceCore, function: Function, *args: object) -> object:
    return call_function(device, np.nonzero, args, {}) if len(args) == 1 else elementwise(device, function, args)


def _drops_a_bound(array: Any, *bounds: object) -> bool:
    """Whether ``np.clip`` may ignore one of Python's integers, as beyond the range of the array's dtype."""
    integers = [bound for bound in bounds if type(bound) is int]
    known = (array._known_spec() if isinstance(array, Handle) else np.asarray(array)) if integers else None
    if known is None or known.dtype.kind not in "iu":
        return bool(integers) and known is None
    info = np.iinfo(known.dtype)
    return not all(info.min <= bound <= info.max for bound in integers) or len(integers) < len(bounds)


def _clip(device: DeviceCore, _: Function, *args: object, **kwargs: object) -> object:
    named = {name: as_array(value) for name, value in by_name(np.clip, args, kwargs).items() if name != "out"}
    bounds = ("a_min", "a_max") if "a_min" in named and "a_max" in named else ("min", "max")
    operands = [named.pop(name, None) for name in ("a", *bounds)]
    if not named and all(operand is not None for operand in operands) and not _drops_a_bound(*operands):
        return elementwise(device, np.clip, operands)
    return apply(device, np.clip, operands, named)


def _einsum(device: DeviceCore, _: Function, *operands: Any, **kwargs: object) -> object:
    if not isinstance(operands[0], str):
        operands = _with_subscripts(operands)
    subscripts, *arrays = operands
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    letters = inputs.replace(".", "")
    sums_nothing = set(letters) <= set(output) if arrow else len(set(letters)) == len(letters)
    if len(arrays) == 1 and sums_nothing and kwargs.get("dtype") is None:
        return views.take_view(_placed(device, arrays[0]), einsum_view, subscripts)
    return apply(device, np.einsum, (subscripts, *map(as_array, arrays)), kwargs)


def _with_subscripts(operands: Args) -> Args:
    """The operands of ``einsum``, converted from the interleaved form to the one with a subscript string."""
    alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

    def letters(labels: Sequence[Any]) -> str:
        if any(label is not Ellipsis and not 0 <= label < len(alphabet) for label in labels):
            raise ValueError(f"An einsum subscript must be from 0 to {len(alphabet) - 1}: got {list(labels)}.")
        return "".join("..." if label is Ellipsis else alphabet[label] for label in labels)

    paired = len(operands) - len(operands) % 2
    output = "->" + letters(operands[-1]) if len(operands) % 2 else ""
    return ",".join(map(letters, operands[1:paired:2])) + output, *operands[:paired:2]


def _nan_to_num(device: DeviceCore, _: Function, x: Any, copy: bool = True, *args: object, **kw: object) -> object:
    result = apply(device, np.nan_to_num, (as_array(x), True, *args), kw)
    if copy or not isinstance(x, Handle) or x._spec().scalar:
        return result
    assign(x, result)
    return x


def _diag(device: DeviceCore, _: Function, v: Any, k: int = 0) -> object:
    return views.take_view(v, np.diagonal, k) if v.ndim == 2 else apply(device, np.diag, (v, k))


def _size(device: DeviceCore, _: Function, a: Any, axis: int | Shape | None = None) -> int | None:
    lengths = a.shape if axis is None else [a.shape[each] for each in normalize_axis_tuple(axis, a.ndim)]
    return None if None in lengths else math.prod(lengths)


def _shares(device: DeviceCore, function: Function, a: object, b: object, *args: object, **kwargs: object) -> bool:
    if not (isinstance(a, Handle) and isinstance(b, Handle)):
        # Libraries ask this of np.asarray(x) and x, to learn whether they must copy before they write.
        tensor, host = (a, b) if isinstance(a, Handle) else (b, a)
        if isinstance(tensor, Handle) and isinstance(host, np.ndarray) and not host.flags.writeable:
            with tape_hook.paused():
                return tensor._ref.get().replicated and bool(function(np.asarray(tensor), host, *args, **kwargs))
        return False
    if (trace := trace_hook.current()) is not None:
        trace.sees_sharing = True
    first, second = views.resolved_reference(a), views.resolved_reference(b)
    return first.top() is second.top() and (
        first.holder() is not second.holder() or any(device.unpack(apply(device, function, (a, b, *args), kwargs)))
    )


def _meshgrid(
    device: DeviceCore, _: Function, *xi: object, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> object:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"Valid values for `indexing` are 'xy' and 'ij': got {indexing!r}.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    shapes = [[-1 if each == axis else 1 for each in range(len(xi))] for axis in axes]
    grids: Any = [np.reshape(_placed(device, x), shape) for x, shape in zip(xi, shapes)]
    grids = grids if sparse else views.broadcast_arrays(*grids)
    return tuple(grid.copy() if copy else grid for grid in grids)


def _real_if_close(device: DeviceCore, _: Function, a: Any, tol: float = 100) -> object:
    a = _placed(device, a)
    return a if a.dtype.kind != "c" or apply(device, np.real_if_close, (a, tol)).dtype.kind == "c" else a.real


def _trim_zeros(device: DeviceCore, _: Function, filt: Any, trim: str = "fb", axis: object = None) -> object:
    """``np.trim_zeros`` as a view. Waits to learn where the view starts and stops on each device."""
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


def _ix(device: DeviceCore, _: Function, *args: object) -> Args:
    grids = []
    for axis, arg in enumerate(args):
        index = _placed(device, arg if isinstance(arg, Handle) or np.size(as_array(arg)) != 0 else np.empty(0, np.intp))
        if index.ndim != 1:
            raise ValueError(f"Cross index must be 1 dimensional: got shapes {index.shapes}.")
        index = np.flatnonzero(index) if index.dtype.kind == "b" else index
        grids.append(index[(None,) * axis + (slice(None),) + (None,) * (len(args) - axis - 1)])
    return tuple(grids)


_BY_KIND: dict[Kind, Function] = dict.fromkeys(Kind, _plain) | {
    Kind.REDUCTION: _reduction,
    Kind.VIEW: _view,
    Kind.WRITE: _write,
    Kind.METADATA: _metadata,
    Kind.UNKNOWN: _unknown,
}

_HANDLERS: dict[Function, Function] = {
    **dict.fromkeys([np.shares_memory, np.may_share_memory], _shares),
    **dict.fromkeys(_IS_ITSELF, _maybe_itself),
    np.real_if_close: _real_if_close,
    np.trim_zeros: _trim_zeros,
    np.ix_: _ix,
    np.shape: lambda device, _, a: a.shape,
    np.ndim: lambda device, _, a: a.ndim,
    np.size: _size,
    np.empty_like: lambda device, _, *args, **kwargs: apply(device, np.zeros_like, args, kwargs),
    np.astype: lambda device, _, x, dtype, /, *, copy=True: astype(x, dtype, copy=copy),
    np.reshape: _reshape,
    np.where: _where,
    np.clip: _clip,
    np.einsum: _einsum,
    np.nan_to_num: _nan_to_num,
    np.diag: _diag,
    np.meshgrid: _meshgrid,
}


def has_handler(function: Function) -> bool:
    return function in _HANDLERS


def _rule_of(function: Function) -> Rule | None:
    """The rule with which a ufunc or one of NumPy's functions first tries the eager path."""
    if function in _PLAIN_ELEMENTWISE:
        return Rule(RuleKind.ELEMENTWISE, function, positional=3)
    if isinstance(function, np.ufunc) and function.nout == 1 and not function.signature:
        return Rule(RuleKind.ELEMENTWISE, function, positional=function.nin) if eager.is_numeric(function) else None
    if function in (np.shape, np.ndim, np.size):
        return Rule(RuleKind.ATTRIBUTE, function, operator.attrgetter(function.__name__))
    if function in _MAY_ALIAS:
        return eager.alias_rule(function)
    if function is np.empty_like:
        return eager.rule_of(np.zeros_like)
    if function in _LIKE_METHODS:
        return eager.rule_of(function, getattr(np.ndarray, function.__name__))
    return eager.view_rule(function) if function in _HANDLERS else eager.rule_of(function)


hooks.rule_of = lambda function: with_shortcut(function, _rule_of(function))
