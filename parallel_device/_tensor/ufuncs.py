"""Ufuncs and their methods, as ``__array_ufunc__`` and the operators receive them."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._ops.call import Kind, name_of, scalar_power
from .._ops.inference import call_on, written_by_ufunc
from .._program.layout import read_only
from .._program.spec import Form
from .._program.template import leaves_of, substitute
from .apply import apply, elementwise
from .handle import Handle
from .indexing import check_fits, check_index
from .operands import as_array, concrete, target
from .writes import fits_out, write

if TYPE_CHECKING:
    from .._api.device import ParallelDevice


def on_the_host(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], purpose: str) -> Any:
    """Make a call on the values of replicated tensors. Waits."""
    args, kwargs = substitute(
        (tuple(args), kwargs), lambda leaf: _host_form(leaf._on_host(purpose)) if isinstance(leaf, Handle) else leaf
    )
    return function(*args, **kwargs)


def _host_form(part: Any) -> Any:
    return part if isinstance(part, np.generic) else read_only(part)


def into_host_array(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return on_the_host(function, args, kwargs, f"Writing the result of {name_of(function)} into a host array")


def call_ufunc(device: "ParallelDevice", ufunc: np.ufunc, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    if method == "__call__" and not kwargs and ufunc.nout == 1 and ufunc.signature is None:
        return elementwise(device, ufunc, inputs)
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    outs = kwargs.pop("out", ())
    written = inputs[:1] if method == "at" else outs
    if any(each is not None and not isinstance(each, Handle) for each in written):
        return into_host_array(function, inputs, kwargs | ({"out": outs} if outs else {}))
    if method == "at":
        return _at(device, function, *inputs)
    inputs = [as_array(each) for each in inputs]
    for name in kwargs:
        kwargs[name] = as_array(kwargs[name]) if name in ("where", "initial") else concrete(kwargs[name])
    if method == "__call__" and kwargs.get("where") is True:
        del kwargs["where"]
    if not outs and ("where" not in kwargs or method != "__call__"):
        return apply(device, function, inputs, kwargs)

    if not outs or any(out is None for out in outs):
        outs = _complete(device, function, inputs, kwargs, outs or (None,) * ufunc.nout)
    marked = tuple(map(target, outs))
    is_fusible = method == "__call__" and not kwargs and ufunc.nout == 1 and ufunc.signature is None
    if is_fusible:
        inputs = [each if isinstance(each, Handle | int | float | complex) else np.asanyarray(each) for each in inputs]
    kwargs["out"] = marked if ufunc.nout > 1 else marked[0]
    check = written_by_ufunc if method == "__call__" else fits_out
    write(device, function, inputs, kwargs, check, kind=Kind.ELEMENTWISE if is_fusible else Kind.OTHER)
    return outs if ufunc.nout > 1 else outs[0]


def _complete(device: "ParallelDevice", function: Any, inputs: Any, kwargs: Any, outs: Any) -> tuple[Any, ...]:
    """Zero-filled tensors for the outputs that were not given. NumPy's would be uninitialised."""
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


def _at_types(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Form]:
    call_on(lambda form: np.empty(0, form.dtype), function.__self__, (args[0], *args[2:]), {})
    return []


def _at(device: "ParallelDevice", function: Any, array: Handle, key: Any, *operands: Any) -> None:
    marked = target(array)
    entries, selected = check_index(array, key)
    operands = tuple(each if isinstance(each := as_array(item), Handle) else np.asanyarray(each) for item in operands)
    for operand in operands:
        check_fits(operand, selected)
    touched = None if selected is None else selected.total
    write(device, function, (marked, entries, *operands), {}, _at_types, touched=touched)


_SHORTCUTS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}


def power(tensor: Handle, base: Any, exponent: Any, out: Any = None) -> Any:
    """``base ** exponent``, which NumPy does not always compute as ``np.power`` does."""
    device = tensor._device
    specs = [leaf._known_spec() for leaf in leaves_of((base, exponent)) if isinstance(leaf, Handle)]
    if None in specs and out is None:
        return apply(device, operator.pow, (base, exponent), name="power")
    is_number = [isinstance(each, Handle | int | float | complex | np.generic) for each in (base, exponent)]
    if all(is_number) and all(spec is not None and spec.scalar for spec in specs):
        return apply(device, scalar_power, (base, exponent), name="power")
    ufunc, inputs = np.power, (base, exponent)
    if base is tensor and type(exponent) in (int, float):
        shortcut = _SHORTCUTS.get((type(exponent), exponent))
        if shortcut is np.square or (shortcut and tensor._spec().dtype.kind in "fc"):
            ufunc, inputs = shortcut, (base,)  # type: ignore[assignment]
    return call_ufunc(device, ufunc, "__call__", inputs, {} if out is None else {"out": (out,)})
