"""Deferral to other libraries' objects among the operands, wherever `ndarray` would leave a call to them.

Such an object is first offered the tensor itself. Many accept only real arrays, so one that declines is then
given the value of a replicated tensor.
"""

from collections.abc import Iterable
from operator import methodcaller
from typing import Any

import numpy as np

from ..._ir.layout import read_only
from ..._ir.template import substitute
from ..._ir.types import Args, Function, Kwargs
from ..._ops.arguments import by_name
from ..._ops.callables import name_of
from ..._ops.quantities import comes_from, held_by, unit_of
from ..._ops.record import Kind, Op
from ..aliases import lend
from ..eager import NUMBERS
from ..handle import Flat, Handle
from ..operands import is_array_like
from ..plain_tensors import is_array

UFUNC, FUNCTION = "__array_ufunc__", "__array_function__"

_ORDINARY = NUMBERS | {np.ndarray, list, tuple, str, type, type(None)}


def on_the_host(function: Function, args: Args, kwargs: Kwargs, purpose: str) -> object:
    """The result of `function` on the host values of replicated tensors. Waits."""
    args, kwargs = substitute((args, kwargs), lambda leaf: to_host(leaf, purpose))
    return function(*args, **kwargs)


def is_ordinary(thing: object) -> bool:
    """Whether `thing` is a tensor, a plain array or a built-in value, none of which is ever deferred to."""
    return type(thing) in _ORDINARY or isinstance(thing, (Handle, Flat, np.generic))


def _is_host_operand(thing: object) -> bool:
    """Whether `thing` is another library's array that is taken as data, even if it overrides NumPy."""
    if isinstance(thing, np.ndarray):
        return False
    if comes_from(thing, "xarray"):
        return type(held_by(thing)) is np.ndarray
    is_data = hasattr(type(thing), "__dlpack__") or (comes_from(thing, "pandas") and hasattr(thing, "__array__"))
    return is_data and not unit_of(thing)


def overrides(thing: object, protocol: str) -> bool:
    """Whether `thing` overrides `protocol`, and so should be handed the call."""
    if is_ordinary(thing):
        return False
    usual = getattr(np.ndarray, protocol)
    own = getattr(type(thing), protocol, usual)
    return own is not usual and (own is None or not _is_host_operand(thing))


def outranks(thing: object) -> bool:
    """Whether `thing` takes over `ndarray`'s operators by the older rule, ``__array_priority__``."""
    if is_ordinary(thing) or hasattr(type(thing), UFUNC):
        return False
    priority = getattr(thing, "__array_priority__", None)
    return isinstance(priority, int | float) and priority > 0 and not _is_host_operand(thing)


def opts_out(thing: object) -> bool:
    """Whether `thing` sets ``__array_ufunc__ = None``, which asks arrays to leave operators to it."""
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


def _defer(
    claimants: list[Any], offer: Function, function: Function, args: Args, kwargs: Kwargs, writes: bool
) -> object:
    """The first result of ``offer(claimant)``. If all decline: the result on host values, or `NotImplemented`."""
    for each in claimants:
        # A quantity that wrote into a tensor would lose its unit.
        can_take_tensors = not isinstance(each, np.ndarray) and not (writes and unit_of(each))
        if can_take_tensors and (result := offer(each)) is not NotImplemented:
            return result
    if writes or all(is_array_like(each) and not isinstance(each, np.ndarray) for each in claimants):
        return NotImplemented  # They are taken as data, which refuses any that has a unit.
    return with_values(function, args, kwargs, claimants[0])


def deferred_ufunc(ufunc: np.ufunc, method: str, inputs: Args, kwargs: Kwargs) -> Any:
    """The result of a ufunc call that another library takes over, or else `NotImplemented`."""
    outs = kwargs.get("out", ())
    if not (claimants := _claimants((*inputs, *outs, kwargs.get("where")), UFUNC)):
        return NotImplemented
    for each in filter(opts_out, claimants):
        raise TypeError(f"operand {type(each).__name__!r} does not support ufuncs (__array_ufunc__=None)")
    writes = any(isinstance(each, Handle) for each in (inputs[:1] if method == "at" else outs))
    offer = methodcaller(UFUNC, ufunc, method, *inputs, **kwargs)
    return _defer(claimants, offer, ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs, writes)


def _items(arg: Any) -> Iterable[object]:
    """The leaves of an argument that may be a sequence of arrays. Lists of numbers are skipped, for speed."""
    if type(arg) not in (list, tuple):
        return (arg,)
    return () if set(map(type, arg)) <= NUMBERS else [each for item in arg for each in _items(item)]


def deferred_function(op: Op, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """The result of a NumPy function that another library takes over, or else `NotImplemented`."""
    leaves = [each for arg in (*args, *kwargs.values()) for each in _items(arg)]
    if not (claimants := _claimants(leaves, FUNCTION)):
        return NotImplemented
    written = args[0] if op.kind is Kind.WRITE and args else by_name(function, args, kwargs).get("out")
    writes = any(isinstance(each, Handle) for each in _items(written))
    types = tuple({type(each): None for each in leaves if hasattr(type(each), FUNCTION)})
    return _defer(claimants, methodcaller(FUNCTION, function, types, args, kwargs), function, args, kwargs, writes)


def to_host(thing: Any, purpose: str = "A call that NumPy runs on the host") -> Any:
    """A tensor as a NumPy scalar, an `Array`'s alias or a read-only array. Waits. Anything else stays as it is."""
    if not isinstance(thing, Handle):
        return thing
    value = lend(thing, purpose) if is_array(thing) else read_only(thing._on_host(purpose))
    return value[()] if not value.ndim and thing._spec().scalar else value
