"""Rewriting NumPy calls so that CuPy accepts them, where it is stricter than NumPy."""

from typing import Any

import numpy as np

from ..._ops.callables import set_flat
from ..._ops.record import Kind, functions_of, op_of
from .bounds import is_out_of_range, repeats_an_index
from .checks import may_be_refused

_ARRAYS_ONLY = {np.where: 1, np.dot: 2}
"""How many of its first arguments CuPy wants as arrays, even if they are scalars."""
_UNDISPATCHED = frozenset(functions_of("zeros ones empty full eye identity ascontiguousarray asfortranarray"))
"""Creation functions that NumPy does not dispatch to CuPy: it would make the array on the host."""


def call_on_cupy(cupy: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a NumPy call on CuPy arrays. Raises if CuPy cannot give NumPy's result."""
    if is_out_of_range(function, args, kwargs):
        raise IndexError("An index is out of range.")
    if repeats_an_index(cupy, function, args, kwargs):
        raise ValueError("An element is assigned more than once.")
    if may_be_refused(function, args, kwargs):
        raise ValueError("NumPy may refuse this data.")
    if function in _UNDISPATCHED:
        return getattr(cupy, function.__name__)(*args, **kwargs)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc) and function.__name__ == "at":  # The protocol refuses a tuple as an index.
        return getattr(cupy, owner.__name__).at(*args)
    if isinstance(function, np.ufunc) and ("where" in kwargs or type(kwargs.get("out")) is tuple):
        return _masked_or_multiple(cupy, function, args, **kwargs)
    if function is set_flat and not isinstance(args[1], int | slice):
        return cupy.put(args[0], cupy.asarray(args[1]), cupy.asarray(args[2]))
    if function is np.clip and not isinstance(args[0], cupy.ndarray):
        args = (
            cupy.asarray(args[0], np.result_type(*(getattr(arg, "dtype", arg) for arg in args if arg is not None))),
            *args[1:],
        )
    elif function is np.choose and isinstance(args[1], list | tuple):
        args = (args[0], cupy.stack(cupy.broadcast_arrays(*map(cupy.asarray, args[1]))), *args[2:])
    elif op_of(function).kind is Kind.JOIN and isinstance(args[0], list | tuple):
        args = ([cupy.asarray(item) for item in args[0]], *args[1:])
    elif count := _ARRAYS_ONLY.get(function):
        args = (*map(cupy.asarray, args[:count]), *args[count:])
    return function(*args, **kwargs)


def _masked_or_multiple(cupy: Any, ufunc: np.ufunc, args: Any, *, out: Any, where: Any = None, **options: Any) -> Any:
    """Call a ufunc with a ``where`` mask or several outputs, by copying its results to `out`. Returns `out`."""
    results, mask = ufunc(*args, **options), {} if where is None else {"where": cupy.asarray(where)}
    for target, result in zip(out, results) if ufunc.nout > 1 else [(out, results)]:
        cupy.copyto(target, result, options.get("casting", "same_kind"), **mask)
    return out
