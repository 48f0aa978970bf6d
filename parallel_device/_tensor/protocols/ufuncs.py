"""Ufuncs and their methods, as ``__array_ufunc__`` and the operators receive them."""

import operator
from typing import Any

import numpy as np

from ..._ir.metadata import ArrayMeta
from ..._ir.template import leaves_of
from ..._ir.types import Args, Function, Kwargs
from ..._native.core import try_elementwise, try_update
from ..._ops.abstract_eval import call_on
from ..._ops.callables import name_of, scalar_power
from ..._ops.dummy_arrays import empty_dummy
from ..._ops.elementwise import power_call, written_by_ufunc
from ..._ops.record import Kind, op_of
from .. import eager, masked_writes, weak_types
from ..apply import apply, elementwise
from ..handle import DeviceCore, Handle
from ..indexing import check_fits, check_index
from ..operands import as_array, concrete, host_array, is_array_like, target
from ..writes import check_out_shape, write
from .deferral import deferred_ufunc, is_ordinary, on_the_host

_OPERANDS = (Handle, int, float, complex)


def into_host_array(function: Function, args: Args, kwargs: Kwargs) -> object:
    return on_the_host(function, args, kwargs, f"Writing the result of {name_of(function)} into a host array")


def _as_data(thing: object) -> object:
    """Another library's array as NumPy's, since its own dtype and shape may mean nothing to NumPy."""
    is_foreign = not is_ordinary(thing) and not isinstance(thing, np.ndarray) and is_array_like(thing)
    return host_array(thing) if is_foreign else thing


def call_ufunc(device: DeviceCore, ufunc: np.ufunc, method: str, inputs: Args, kwargs: Kwargs) -> Any:
    """The result of a ufunc, or of one of its methods, that has tensors among its arguments."""
    if kwargs or not all(map(is_ordinary, inputs)):
        if (result := deferred_ufunc(ufunc, method, inputs, kwargs)) is not NotImplemented:
            return result
        first = 1 if method == "at" else 0  # The first input of `at` is written, so it must not be converted.
        inputs = (*inputs[:first], *map(_as_data, inputs[first:]))
    if method == "__call__" and not kwargs and ufunc.nout == 1 and ufunc.signature is None:
        return elementwise(device, ufunc, inputs)
    if method == "__call__":
        inputs = weak_types.for_ufunc(ufunc, inputs, kwargs)
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    if method != "at" and (method != "__call__" or "where" not in kwargs):
        if (result := eager.call(device, function, inputs, kwargs)) is not None:
            return result
    is_elementwise = op_of(function).kind is Kind.ELEMENTWISE
    outs = kwargs.pop("out", ())
    changed = inputs[:1] if method == "at" else outs
    if any(each is not None and not isinstance(each, Handle) for each in changed):
        return into_host_array(function, inputs, kwargs | ({"out": outs} if outs else {}))
    if method == "at":
        return _at(device, function, *inputs)
    inputs = tuple(map(as_array, inputs))
    for name in kwargs:
        kwargs[name] = as_array(kwargs[name]) if name in ("where", "initial") else concrete(kwargs[name])
    if method == "__call__" and kwargs.get("where") is True:
        del kwargs["where"]
    if not outs and ("where" not in kwargs or method != "__call__"):
        return apply(device, function, inputs, kwargs)

    if not outs or any(out is None for out in outs):
        outs = _complete(device, function, inputs, kwargs, outs or (None,) * ufunc.nout)
    is_masked = is_elementwise and kwargs.keys() == {"where"}
    if is_masked and masked_writes.try_ufunc(ufunc, inputs, outs[0], kwargs["where"]):
        return outs[0]
    is_plain = is_elementwise and not kwargs and eager.is_numeric(ufunc)
    if is_plain and try_update(ufunc, inputs, outs[0]):
        return outs[0]
    marked = tuple(map(target, outs))
    if is_elementwise and not kwargs:
        inputs = tuple(each if isinstance(each, _OPERANDS) else np.asanyarray(each) for each in inputs)
    kwargs["out"] = marked if ufunc.nout > 1 else marked[0]
    check = written_by_ufunc if method == "__call__" else check_out_shape
    write(device, function, inputs, kwargs, check)
    return outs if ufunc.nout > 1 else outs[0]


def _complete(device: DeviceCore, function: Function, inputs: Args, kwargs: Kwargs, outs: Args) -> Args:
    """`outs`, with a zero-filled tensor for each output that was not given. NumPy's would be uninitialised."""
    options = {name: value for name, value in kwargs.items() if name != "where"}
    arrays = [each for each in (*inputs, kwargs.get("where"), *outs) if hasattr(each, "shape")]
    samples = [np.empty(0, each.dtype) if hasattr(each, "dtype") else each for each in inputs]
    results = function(*samples, **options)
    tensors: list[Any] = [each if isinstance(each, Handle) else device.replicate(each) for each in arrays]
    whole = np.broadcast_arrays(*tensors)[0]
    order = kwargs.get("order", "K")
    if order not in ("C", "F"):
        specs = [each._spec() for each in tensors if max(map(len, each.shapes)) > 1]
        order = "F" if specs and all(spec.laid_out and not spec.row_major for spec in specs) else "C"
    return tuple(
        apply(device, np.zeros_like, (whole,), {"dtype": result.dtype, "order": order}) if out is None else out
        for out, result in zip(outs, results if isinstance(results, tuple) else (results,))
    )


def _check_at_types(function: Any, args: Args, kwargs: Kwargs) -> list[ArrayMeta]:
    call_on(empty_dummy, function.__self__, (args[0], *args[2:]), {})
    return []


def _at(device: DeviceCore, function: Function, array: Handle, key: object, *operands: object) -> None:
    marked = target(array)
    entries, selected = check_index(array, key)
    operands = tuple(each if isinstance(each := as_array(item), Handle) else np.asanyarray(each) for item in operands)
    for operand in operands:
        check_fits(operand, selected)
    write(
        device,
        function,
        (marked, entries, *operands),
        {},
        _check_at_types,
        touched=selected.total if selected else None,
    )


def power(tensor: Handle, base: object, exponent: Any, out: Handle | None = None) -> Any:
    """``base ** exponent``, which NumPy does not always compute as ``np.power`` does."""
    device = tensor._device
    if out is None and (result := try_elementwise(device, np.power, operator.pow, (base, exponent))) is not None:
        return result
    specs = [leaf._known_spec() for leaf in leaves_of((base, exponent)) if isinstance(leaf, Handle)]
    if None in specs and out is None:
        return apply(device, weak_types.with_numbers(operator.pow, (base, exponent)), (base, exponent), name="power")
    is_number = [isinstance(each, Handle | int | float | complex | np.generic) for each in (base, exponent)]
    if all(is_number) and all(spec is not None and spec.scalar for spec in specs):
        return apply(device, scalar_power, weak_types.for_ufunc(np.power, (base, exponent), {}), name="power")
    may_specialize = base is tensor and type(exponent) in (int, float)
    ufunc, inputs = power_call(tensor._spec().dtype if may_specialize else None, base, exponent)
    return call_ufunc(device, ufunc, "__call__", tuple(inputs), {} if out is None else {"out": (out,)})
