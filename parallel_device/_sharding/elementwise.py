"""Rules for the ops that work entry by entry: ufuncs, operators, copies, casts and assignment."""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np

from .._ir.template import leaves_of
from .._ir.types import Args, Function, Kwargs, Shape
from .._ops.arguments import by_name, parameters
from .._ops.callables import Method
from .._ops.indexing import check_assignable
from .._ops.record import functions_of
from .._ops.views import is_in_order
from .._runtime.fallback import require
from .._tensor import writes
from .._tensor.handle import Handle
from .._tensor.operands import as_array
from .._tensor.plain_tensors import as_plain
from .._tensor.protocols.operators import ELEMENTWISE
from .array import is_split, whole_of
from .propagation import as_operand, by_labels, has_axes, local_parts, splits
from .spans import Split

_IN_PLACE = [getattr(operator, "i" + name) for name in "add sub mul truediv floordiv mod pow lshift rshift".split()]
_IN_PLACE += [operator.iand, operator.ior, operator.ixor]
_MAPPED_ARGUMENT: dict[Function, str] = {
    np.searchsorted: "v",
    np.isin: "element",
    **dict.fromkeys([np.digitize, np.interp, np.polyval], "x"),
}
"""Functions that work entry by entry on one argument, and need all of the others."""


def _like(target: Any, x: Any) -> Any:
    """What each device needs of an operand that is broadcast against its part of `target`."""
    if not is_split(target) or not has_axes(x):
        return whole_of(x)
    split: Split = target._split
    axis = split.axis - target.ndim + x.ndim
    is_cut = axis >= 0 and x.shape[axis] == target.shape[split.axis]
    return local_parts(target._device, x, axis if is_cut else None, split)


def _check_broadcast(operands: Args, shape: Shape) -> None:
    if (found := np.broadcast_shapes(shape, *[x.shape for x in operands if has_axes(x)])) != shape:
        raise ValueError(f"non-broadcastable output operand with shape {shape} doesn't match the shape {found}")


def _writing(target: Any) -> AbstractContextManager[Any]:
    return target._writing() if is_split(target) else nullcontext(as_plain(target))


def assign(target: Any, value: Any) -> None:
    """Do ``target[...] = value`` for an `Array`."""
    if not isinstance(value := writes.converted(value, target.dtype), Handle | np.generic):
        value = np.asarray(value)
    check_assignable(value.shape, target.shape)
    if value.ndim > target.ndim:
        value = value.reshape(value.shape[value.ndim - target.ndim :])
    if is_split(value) and value.ndim == 1 and value.strides != target.strides and np.may_share_memory(target, value):
        value = value.copy()  # NumPy does not always guard against this overlap, so a part could read its own writes.
    local = _like(target, value)
    with _writing(target) as parts:
        writes.assign(parts, local)


def _into(targets: Args, function: Function, args: Args, kwargs: Kwargs) -> None:
    """A call that writes some of its arguments, which stay where they are."""
    first = targets[0]
    require(all([isinstance(each, Handle) for each in targets]) and len({each.shape for each in targets}) == 1)
    require(len({each._split if is_split(each) else None for each in targets}) == 1)
    _check_broadcast((*args, *kwargs.values()), first.shape)
    with ExitStack() as stack:
        written = {id(each): stack.enter_context(_writing(each)) for each in targets}

        def local(x: Any) -> Any:
            return tuple(map(local, x)) if x is targets else written[id(x)] if id(x) in written else _like(first, x)

        function(*map(local, args), **{name: local(value) for name, value in kwargs.items()})


def _as_arrays(function: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    is_copy = type(function) is Method or function.__name__.endswith("_like")  # A list may then be a dtype.
    named = {
        name: value if name in ("out", "signature", "dtype") else as_array(value) for name, value in kwargs.items()
    }
    return args if is_copy else tuple(map(as_array, args)), named


@splits(*ELEMENTWISE.values(), operator.pow, np.divmod, "ufunc", may_grow=True)
@splits(np.clip, np.isclose, np.copy, Method("copy"), *functions_of("zeros_like ones_like full_like"), may_grow=True)
@splits(*functions_of("round around fix angle sinc i0 isposinf isneginf isreal iscomplex"))
def elementwise(function: Function, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _as_arrays(function, args, kwargs)
    if (outs := kwargs.get("out")) is not None:
        require(any(map(is_split, leaves_of((args, kwargs)))))
        _into(outs, function, args, kwargs)
        return outs[0] if len(outs) == 1 else outs
    require(isinstance(function, np.ufunc) or by_name(function, args, kwargs).get("shape") is None)
    operands = list({id(x): x for x in (*args, *kwargs.values()) if has_axes(x)}.values())
    ndim = max([x.ndim for x in operands], default=0)

    def call(*parts: Any) -> Any:
        found = dict(zip(map(id, operands), parts))

        def local(x: Any) -> Any:
            return found[id(x)] if id(x) in found else as_plain(x)

        made = function(*map(local, args), **{name: local(value) for name, value in kwargs.items()})
        return made.copy("K") if any([made is each for each in parts]) else made

    return by_labels(call, operands, [range(ndim - x.ndim, ndim) for x in operands], range(ndim))


@splits(*_IN_PLACE)
def _in_place(function: Function, x: Any, other: Any) -> Any:
    _into((x,), function, (x, as_array(other)), {})
    return x


@splits(np.copyto)
def _copyto(function: Function, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    _into((dst,), function, (dst, as_array(src), casting), {"where": as_array(where)})


@splits(np.putmask)
def _putmask(_: Function, a: Any, mask: Any, values: Any) -> None:
    require(np.shape(mask) == a.shape and np.shape(values) in ((), a.shape))
    require(np.ndim(values) == 0 or np.can_cast(as_operand(values).dtype, a.dtype))
    np.copyto(a, writes.converted(values, a.dtype), where=as_operand(mask).astype(bool, copy=False))


@splits(Method("fill"))
def _fill(_: Function, x: Any, value: Any) -> None:
    require(np.ndim(value) == 0)
    assign(x, value)


@splits(np.where, may_grow=True)
def _where(function: Function, condition: Any, *choices: Any) -> Any:
    require(choices or is_split(condition))
    return elementwise(function, condition, *choices) if choices else np.nonzero(condition)


@splits(np.empty_like)
def _empty_like(_: Function, prototype: Any, *args: Any, **kwargs: Any) -> Any:
    return np.zeros_like(prototype, *args, **kwargs)


@splits(np.nan_to_num)
def _nan_to_num(function: Function, x: Any, copy: bool = True, *args: Any, **kwargs: Any) -> Any:
    result = elementwise(function, x, True, *args, **kwargs)
    if not copy:
        assign(x, result)
    return result if copy else x


@splits(Method("astype"), np.astype, may_grow=True)
def _astype(
    _: Function, x: Any, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: Any = True
) -> Any:
    dtype, order = np.dtype(dtype), (order or "K").upper()
    require(not dtype.hasobject and dtype.itemsize and not dtype.shape and order in "KACF")
    if not copy and dtype == x.dtype and (order == "K" or is_in_order(x.flags, order)):
        return x
    return elementwise(Method("astype"), x, dtype, casting=casting)


@splits(np.array, np.asarray, np.asanyarray)
def _array(
    function: Function,
    x: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    ndmin: int = 0,
    subok: bool = False,
    **options: Any,
) -> Any:
    copy = options.pop("copy", function is np.array or None)
    require(not options)
    if not is_split(x):
        require(copy is not False)
        x, copy = as_array(x), None
    result = x.astype(x.dtype if dtype is None else dtype, order or "K", copy=bool(copy))
    if copy is False and result is not x:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return result[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else result


@splits(np.ascontiguousarray, np.asfortranarray)
def _contiguous(function: Function, a: Any, dtype: Any = None) -> Any:
    return _array(np.asarray, a, dtype, "C" if function is np.ascontiguousarray else "F")


@splits(Method("conjugate"), Method("conj"))
def _conjugate(_: Function, x: Any) -> Any:
    return x if x.dtype.kind in "biuf" else np.conjugate(x)


@splits(*_MAPPED_ARGUMENT)
def _look_up(function: Function, *args: Any, **kwargs: Any) -> Any:
    require(len(args) <= len(parameters(function)))
    named = {name: as_array(value) for name, value in by_name(function, args, kwargs).items()}
    x = named.get(name := _MAPPED_ARGUMENT[function])
    require(is_split(x) and not named.pop("assume_unique", False) and np.ndim(named.get("p", [0])) == 1)
    others = {key: whole_of(value, function.__name__) for key, value in named.items() if key != name}
    return elementwise(lambda parts: function(**others, **{name: parts}), x)


def _choices(conditions: Args, choices: Args) -> Iterator[tuple[Any, Any]]:
    require(len(conditions) == len(choices) > 0 and all([as_operand(each).dtype == bool for each in conditions]))
    return zip(reversed(conditions), reversed(choices))


@splits(np.select)
def _select(_: Function, condlist: Args, choicelist: Args, default: Any = 0) -> Any:
    values = [each if type(each) in (int, float, complex) else as_operand(each) for each in (*choicelist, default)]
    dtype = np.result_type(*[getattr(each, "dtype", each) for each in values])
    *typed, result = [as_operand(each).astype(dtype, copy=False) for each in values]
    for condition, choice in _choices(condlist, tuple(typed)):
        result = np.where(condition, choice, result)
    return result
