"""Dispatch of calls that write into tensors. What NumPy would refuse is refused here, and changes nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._dispatch.value import Request
from .._ir.metadata import ArrayMeta, spec_of
from .._ir.program import instruction_of
from .._ir.template import Operand, leaves_of, substitute
from .._ir.types import Args, DType, Function, Kwargs, Number
from .._native.core import try_setitem, try_write
from .._ops.abstract_eval import call_on, infer
from .._ops.arguments import by_name
from .._ops.callables import Cast, Method, name_of
from .._ops.dummy_arrays import broadcast_dummy
from .._ops.indexing import check_assignable
from .._ops.quantities import refuse_unit
from .._ops.record import Kind, ShapeRule, op_of
from .._status import NotReplicatedError
from .._thresholds import thresholds
from . import weak_types
from .apply import can_fuse, elementwise_limit, known_specs, lift_scalars
from .eager import catch_up, is_numeric
from .handle import DeviceCore, Flat, Handle
from .operands import Capture, Target, as_array, holds_tensors, host_array, is_array_like, target
from .reference import Reference, in_turn, is_out_of_turn


def write(
    device: DeviceCore,
    function: Function,
    args: Sequence[Any],
    kwargs: Kwargs,
    check: ShapeRule | None = None,
    *,
    name: str | None = None,
    touched: int | None = None,
) -> None:
    """Dispatch a call that writes the arguments marked by `target`.

    `check` raises what NumPy would. `touched` counts the elements written, if that is less than the target.
    """
    if device._dispatcher.allows_eager and _write_now(device, function, args, kwargs):
        return
    capture = Capture(device)
    dispatcher = capture.dispatcher
    captured = substitute(tuple(args), capture), substitute(kwargs, capture)
    if any([holder.top().has_mixed for _, holder in capture.targets]) and is_out_of_turn(dispatcher):
        return in_turn(dispatcher, lambda: write(device, function, args, kwargs, check, name=name, touched=touched))
    (args, kwargs), scalars = captured, tuple[Number, ...]()
    is_elementwise = op_of(function).kind is Kind.ELEMENTWISE and function is not np.clip
    if is_elementwise := is_elementwise and can_fuse(function, args, kwargs):
        args, scalars = lift_scalars(args, len(capture.values))
    instruction = instruction_of(function, args, kwargs, 0, tuple([position for position, _ in capture.targets]))
    is_whole = not capture.varies and all([value.replicated for value in capture.values])
    if not is_whole and any([holder.top().is_array for _, holder in capture.targets]):
        raise NotReplicatedError(
            "An Array is one value, but what is written into it differs between devices. Combine the values with "
            "all_reduce() or all_gather(), or write into a plain tensor: dev.replicate(x)."
        )
    if len(capture.targets) > 1:
        _check_apart([holder for _, holder in capture.targets])
    specs = known_specs(dispatcher, capture.values)
    is_small = False
    if specs is not None:
        if check is not None:
            infer(instruction, specs, scalars, dispatcher.count, check)
        sizes = [spec.total for spec in specs]
        if touched is not None:
            sizes[capture.targets[0][0]] = touched
        limit = elementwise_limit() if is_elementwise else thresholds.inline_call
        is_small = max(sizes) // (dispatcher.count if is_whole else 1) <= limit
    replicated = [False] if capture.varies else None
    op = Request(name or name_of(function), instruction, capture.values, (), replicated, is_small)
    op.fusible, op.scalars, op.targets = is_elementwise, scalars, capture.targets
    dispatcher.dispatch(op)
    for _, holder in capture.targets:
        holder.write_back()
    return None


def _write_now(device: DeviceCore, function: Function, args: Sequence[Any], kwargs: Kwargs) -> bool:
    """Try the eager path for a write that has one target and is not elementwise. Returns whether it wrote."""
    targets = [each.tensor for each in (*args, *kwargs.values()) if type(each) is Target]
    owner = getattr(function, "__self__", None)
    if (
        len(targets) != 1
        or op_of(function).kind in (Kind.ELEMENTWISE, Kind.UNKNOWN)
        or (owner and not is_numeric(owner))
    ):
        return False
    given = tuple([each.tensor if type(each) is Target else each for each in args])
    named = {name: each.tensor if type(each) is Target else each for name, each in kwargs.items()}
    if try_write(function, given, named, targets[0]):
        return True
    return catch_up(device, leaves_of((given, named))) and bool(try_write(function, given, named, targets[0]))


def _check_apart(holders: list[Reference]) -> None:
    if len(set(holders)) > len({holder.top() for holder in holders}):
        raise ValueError(
            "One call cannot write both a tensor and a reshape of it that is a view on some devices and a copy on "
            "others. Write one result to a new tensor, and assign it afterwards."
        )


def converted(value: Any, dtype: DType) -> Any:
    """An assigned value, with Python data converted as NumPy converts it for an array of `dtype`."""
    if isinstance(value, Handle | np.ndarray):
        return weak_types.cast(value, dtype)
    if isinstance(value, Flat) or (isinstance(value, list | tuple) and holds_tensors(value) and dtype.names is None):
        return as_array(value)
    if isinstance(value, int | float | complex | np.generic):
        box = np.empty((), dtype)
        box[()] = value
        return box[()] if dtype.kind in "biufc" else box
    refuse_unit(value)
    return host_array(value) if hasattr(value, "__dlpack__") else np.asarray(value, dtype)


def _check_assignment(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta]:
    if type(value := args[0]) is ArrayMeta:
        check_assignable(value.shape, kwargs["out"].shape)
        if not np.can_cast(value.dtype, kwargs["out"].dtype, "unsafe"):
            raise TypeError(f"Cannot cast array data from {value.dtype!r} to {kwargs['out'].dtype!r}")
    return []


def assign(tensor: Handle, value: object) -> None:
    """Do ``tensor[...] = value``."""
    if try_setitem(tensor, ..., value):
        return
    marked = target(tensor)
    dtype = tensor._spec().dtype
    write(tensor._device, Cast(dtype), (converted(value, dtype),), {"out": marked}, _check_assignment, name="setitem")


def copyto(dst: Handle, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src, where = (host_array(each) if is_array_like(each) else each for each in (as_array(src), as_array(where)))
    np.copyto(np.empty(0, dst._spec().dtype), np.empty(0, src.dtype) if hasattr(src, "dtype") else src, casting)
    if where is True:
        assign(dst, src)
    else:
        write(dst._device, np.copyto, (target(dst), src), {"casting": casting, "where": where}, _check_copy)


def _check_copy(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta]:
    for meta in (args[1], kwargs["where"]):
        if type(meta) is ArrayMeta:
            check_assignable(meta.shape, args[0].shape)
    if type(mask := kwargs["where"]) is ArrayMeta and mask.dtype.kind != "b":
        raise TypeError(f"where must be a boolean mask: got dtype {mask.dtype}.")
    return []


def check_on_sample(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta]:
    """Check a call by running it on arrays of one element. This finds the errors that do not depend on shapes."""
    call_on(lambda meta: np.zeros((1,) * len(meta.shape), meta.dtype), function, args, kwargs)
    return []


def check_mutation(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta]:
    """Check a function that writes its first argument, for the errors that do not depend on the data."""
    named, shape = by_name(function, args, kwargs), args[0].shape
    size = math.prod(shape)
    if function in (np.putmask, np.place):
        mask = call_on(broadcast_dummy, np.shape, (named["mask"],), {})
        if math.prod(mask) != size:
            raise ValueError(f"{function.__name__}: mask and data must be the same size: got {mask} and {shape}.")
    elif function is np.put and not any(type(leaf) is ArrayMeta for leaf in leaves_of(named["ind"])):
        np.empty(size, np.dtype([])).take(named["ind"], mode=named.get("mode", "raise"))
    elif function is np.fill_diagonal and (len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1)):
        raise ValueError(f"fill_diagonal needs a matrix, or more axes of one length: got shape {shape}.")
    return []


def check_out_shape(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta]:
    """Check that the result of a function other than a ufunc has the shape of ``out``."""
    metas: list[ArrayMeta] = []

    def number(leaf: Any) -> Any:
        if type(leaf) is not ArrayMeta:
            return leaf
        metas.append(leaf)
        return Operand(len(metas) - 1)

    pure = instruction_of(
        function, *substitute((args, {key: each for key, each in kwargs.items() if key != "out"}), number)
    )
    results, out = infer(pure, [spec_of([meta]) for meta in metas], (), 1), kwargs["out"]
    if results is not None and results[0].shapes[0] != out.shape and function is not np.clip:
        raise ValueError(
            f"The output of {name_of(function)} has shape {out.shape}, but the result has {results[0].shapes[0]}."
        )
    return []


def mutate(tensor: Handle, method: str, *args: object, check: ShapeRule | None = None, **kwargs: object) -> None:
    """Call an ndarray method that changes the array."""
    write(tensor._device, Method(method), (target(tensor), *args), kwargs, check)
