"""Other libraries' objects among the operands: which ones `ndarray` would leave a call to, and leaving it to them.

Such an object is first offered the tensor itself. Many accept only real arrays, so one that declines is then
given the value of a replicated tensor.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._ops.arguments import by_name
from .._ops.call import name_of
from .._ops.record import Kind, Op
from .._program.layout import read_only
from .._program.template import substitute
from .._program.types import Args, Function, Kwargs
from .._program.units import comes_from, held_by, unit_of
from .contents import NUMBERS
from .handle import Flat, Handle
from .operands import is_array_like

UFUNC, FUNCTION = "__array_ufunc__", "__array_function__"

_ORDINARY = NUMBERS | {np.ndarray, list, tuple, str, type, type(None)}


def on_the_host(function: Function, args: Args, kwargs: Kwargs, purpose: str) -> object:
    """Make a call on the values of replicated tensors. Waits."""

    def fetch(leaf: object) -> object:
        if not isinstance(leaf, Handle):
            return leaf
        return part if isinstance(part := leaf._on_host(purpose), np.generic) else read_only(part)

    args, kwargs = substitute((args, kwargs), fetch)
    return function(*args, **kwargs)


def is_ordinary(thing: object) -> bool:
    """Whether it is plainly an operand of ours."""
    return type(thing) in _ORDINARY or isinstance(thing, (Handle, Flat, np.generic))


def _is_host_operand(thing: object) -> bool:
    """Whether it is another library's array that we take as data, whatever it asks of NumPy."""
    if isinstance(thing, np.ndarray):
        return False
    if comes_from(thing, "xarray"):
        return type(held_by(thing)) is np.ndarray
    is_array = hasattr(type(thing), "__dlpack__") or (comes_from(thing, "pandas") and hasattr(thing, "__array__"))
    return is_array and not unit_of(thing)


def overrides(thing: object, protocol: str) -> bool:
    """Whether NumPy would hand a call over to it, and we should too."""
    if is_ordinary(thing):
        return False
    usual = getattr(np.ndarray, protocol)
    own = getattr(type(thing), protocol, usual)
    return own is not usual and (own is None or not _is_host_operand(thing))


def outranks(thing: object) -> bool:
    """Whether it takes `ndarray`'s operators by the older rule, that of ``__array_priority__``."""
    if is_ordinary(thing) or hasattr(type(thing), UFUNC):
        return False
    priority = getattr(thing, "__array_priority__", None)
    return isinstance(priority, int | float) and priority > 0 and not _is_host_operand(thing)


def opts_out(thing: object) -> bool:
    """Whether it has asked NumPy's arrays to leave operators to it."""
    return getattr(type(thing), UFUNC, True) is None


def _claimants(operands: Iterable[object], protocol: str) -> list[Any]:
    """One operand of each class that overrides, in NumPy's order: subclasses first, then from left to right."""
    found: list[Any] = []
    for each in operands:
        if overrides(each, protocol) and type(each) not in map(type, found):
            bases = [place for place, other in enumerate(found) if isinstance(each, type(other))]
            found.insert(bases[0] if bases else len(found), each)
    return found


def with_values(function: Function, args: Args, kwargs: Kwargs, other: object) -> object:
    return on_the_host(function, args, kwargs, f"{name_of(function)} with a {type(other).__name__}")


def _after_refusals(function: Function, args: Args, kwargs: Kwargs, claimants: list[Any], writes: bool) -> object:
    if writes or all(is_array_like(each) and not isinstance(each, np.ndarray) for each in claimants):
        return NotImplemented  # They are taken as data, which refuses any that has a unit.
    return with_values(function, args, kwargs, claimants[0])


def _offered(claimants: list[Any], writes: bool) -> list[Any]:
    """Those that may accept a tensor. A quantity that wrote into one would leave its unit behind."""
    return [each for each in claimants if not isinstance(each, np.ndarray) and not (writes and unit_of(each))]


def deferred_ufunc(ufunc: np.ufunc, method: str, inputs: Args, kwargs: Kwargs) -> Any:
    """The result of a call that is another library's to make, or else `NotImplemented`."""
    outs = kwargs.get("out", ())
    if not (claimants := _claimants((*inputs, *outs, kwargs.get("where")), UFUNC)):
        return NotImplemented
    for each in filter(opts_out, claimants):
        raise TypeError(f"operand {type(each).__name__!r} does not support ufuncs (__array_ufunc__=None)")
    writes = any(isinstance(each, Handle) for each in (inputs[:1] if method == "at" else outs))
    for each in _offered(claimants, writes):
        if (result := each.__array_ufunc__(ufunc, method, *inputs, **kwargs)) is not NotImplemented:
            return result
    return _after_refusals(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs, claimants, writes)


def _items(arg: Any) -> Iterable[object]:
    """An argument, or what is in it if it is a sequence of arrays. Long lists of numbers are passed over quickly."""
    if type(arg) not in (list, tuple):
        return (arg,)
    return () if set(map(type, arg)) <= NUMBERS else [each for item in arg for each in _items(item)]


def deferred_function(op: Op, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """`deferred_ufunc` for NumPy's other functions."""
    leaves = [each for arg in (*args, *kwargs.values()) for each in _items(arg)]
    if not (claimants := _claimants(leaves, FUNCTION)):
        return NotImplemented
    written = args[0] if op.kind is Kind.WRITE and args else by_name(function, args, kwargs).get("out")
    writes = any(isinstance(each, Handle) for each in _items(written))
    types = tuple({type(each): None for each in leaves if hasattr(type(each), FUNCTION)})
    for each in _offered(claimants, writes):
        if (result := each.__array_function__(function, types, args, kwargs)) is not NotImplemented:
            return result
    return _after_refusals(function, args, kwargs, claimants, writes)
