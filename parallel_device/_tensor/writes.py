"""Dispatching calls that write into tensors. What NumPy would refuse is refused here, changing nothing."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._dispatch.value import Request
from .._ops.arguments import by_name
from .._ops.call import Cast, Method, name_of
from .._ops.indexing import check_assignable
from .._ops.inference import call_on, flat_stand_in, infer, scalar_key
from .._ops.maps import written_by_ufunc
from .._ops.record import Kind, ShapeRule, op_of
from .._program.program import Instruction, instruction_of
from .._program.spec import Form, Spec, spec_of
from .._program.template import Operand, leaves_of, substitute
from .._program.types import Args, DType, Function, Kwargs, Number
from .._program.units import refuse_unit
from . import weak
from .apply import TINY, can_fuse, known_specs, lifted, map_limit
from .contents import NUMBERS
from .handle import DeviceCore, Flat, Handle
from .operands import Capture, Target, as_array, holds_tensors, host_array, is_array_like, target
from .quick import attempt, caught_up, is_numeric
from .quick_writes import assigned, written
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
    """Make a call that writes the arguments marked by `target`.

    `check` raises what NumPy would. `touched` counts the elements written, if that is less than the target.
    """
    if device._dispatcher.allows_quick and _write_now(device, function, args, kwargs):
        return
    capture = Capture(device)
    dispatcher = capture.dispatcher
    captured = substitute(tuple(args), capture), substitute(kwargs, capture)
    if any([holder.top().has_mixed for _, holder in capture.targets]) and is_out_of_turn(dispatcher):
        return in_turn(dispatcher, lambda: write(device, function, args, kwargs, check, name=name, touched=touched))
    (args, kwargs), scalars = captured, tuple[Number, ...]()
    if is_map := op_of(function).kind is Kind.MAP and function is not np.clip and can_fuse(function, args, kwargs):
        args, scalars = lifted(args, len(capture.values))
    instruction = instruction_of(function, args, kwargs, 0, tuple([position for position, _ in capture.targets]))
    if len(capture.targets) > 1:
        _check_apart([holder for _, holder in capture.targets])
    specs = known_specs(dispatcher, capture.values)
    is_small = False
    if specs is not None:
        if check is not None:
            infer(instruction, specs, scalars, dispatcher.count, check)
        is_whole = not capture.varies and all([value.replicated for value in capture.values])
        sizes = [spec.total for spec in specs]
        if touched is not None:
            sizes[capture.targets[0][0]] = touched
        is_small = max(sizes) // (dispatcher.count if is_whole else 1) <= (map_limit() if is_map else TINY)
    op = Request(
        name or name_of(function), instruction, capture.values, (), [False] if capture.varies else None, is_small
    )
    op.fusible, op.scalars, op.targets = is_map, scalars, capture.targets
    dispatcher.dispatch(op)
    for _, holder in capture.targets:
        holder.write_back()
    return None


def _write_now(device: DeviceCore, function: Function, args: Sequence[Any], kwargs: Kwargs) -> bool:
    """The quick path of a write that is no map, and has one target among its own arguments."""
    targets = [each.tensor for each in (*args, *kwargs.values()) if type(each) is Target]
    owner = getattr(function, "__self__", None)
    if len(targets) != 1 or op_of(function).kind in (Kind.MAP, Kind.UNKNOWN) or (owner and not is_numeric(owner)):
        return False
    given = tuple([each.tensor if type(each) is Target else each for each in args])
    named = {name: each.tensor if type(each) is Target else each for name, each in kwargs.items()}
    call = device, written, function, targets[0], (given, named)
    return bool(attempt(*call) or (caught_up(device, leaves_of((given, named))) and attempt(*call)))


@functools.lru_cache(maxsize=1024)
def _checked_update(ufunc: np.ufunc, spec: Spec, other: object) -> list[Instruction]:
    """A box for the instruction of ``ufunc(x, y, out=x)``, once that is known to be valid for such operands."""
    return []


def update_again(ufunc: np.ufunc, tensor: Handle, other: object) -> bool:
    """Dispatch ``ufunc(tensor, other, out=tensor)``, if it is plain. Its checks are made once for each kind of call."""
    device, ref = tensor._device, tensor._ref
    dispatcher = device._dispatcher
    if not ref.settle(dispatcher) or ref.top().has_mixed or weak.is_weak(other):
        return False
    value = ref.get()
    scalars: tuple[Any, ...] = ()
    if isinstance(other, Handle):
        inputs = [value, other._value_on(device), value]
        kind: object = inputs[1].spec
    elif type(other) in NUMBERS:
        inputs, scalars, kind = [value, value], (other,), scalar_key(other)
    else:
        return False
    if value.spec is None or kind is None:
        return False
    if not (known := _checked_update(ufunc, value.spec, kind)):
        if (specs := known_specs(dispatcher, inputs)) is None:
            return False
        out = len(inputs) - 1
        args = Operand(0), Operand(2 if scalars else 1)
        instruction = instruction_of(ufunc, args, {"out": Operand(out)}, 0, (out,))
        infer(instruction, specs, scalars, dispatcher.count, written_by_ufunc)
        known.append(instruction)
    holder = ref.holder()
    request = Request(ufunc.__name__, known[0], inputs, (), None, value.size <= map_limit(), True, scalars)
    request.targets = [(len(inputs) - 1, holder)]
    dispatcher.dispatch(request)
    holder.write_back()
    return True


def _check_apart(holders: list[Reference]) -> None:
    if len(set(holders)) > len({holder.top() for holder in holders}):
        raise ValueError(
            "One call cannot write both a tensor and a reshape of it that is a view on some devices and a copy on "
            "others. Write one result to a new tensor, and assign it afterwards."
        )


def converted(value: Any, dtype: DType) -> Any:
    """What is assigned, with Python data converted as NumPy converts it for an array of `dtype`."""
    if isinstance(value, Handle | np.ndarray):
        return weak.cast(value, dtype)
    if isinstance(value, Flat) or (isinstance(value, list | tuple) and holds_tensors(value) and dtype.names is None):
        return as_array(value)
    if isinstance(value, int | float | complex | np.generic):
        box = np.empty((), dtype)
        box[()] = value
        return box[()] if dtype.kind in "biufc" else box
    refuse_unit(value)
    return host_array(value) if hasattr(value, "__dlpack__") else np.asarray(value, dtype)


def _assignable(function: Function, args: Args, kwargs: Kwargs) -> list[Form]:
    if type(value := args[0]) is Form:
        check_assignable(value.shape, kwargs["out"].shape)
        if not np.can_cast(value.dtype, kwargs["out"].dtype, "unsafe"):
            raise TypeError(f"Cannot cast array data from {value.dtype!r} to {kwargs['out'].dtype!r}")
    return []


def assign(tensor: Handle, value: object) -> None:
    """``tensor[...] = value``."""
    if attempt(tensor._device, assigned, tensor, ..., value):
        return
    marked = target(tensor)
    dtype = tensor._spec().dtype
    arguments = (converted(value, dtype),), {"out": marked}
    write(tensor._device, Cast(dtype), *arguments, _assignable, name="setitem")


def copyto(dst: Handle, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src, where = (host_array(each) if is_array_like(each) else each for each in (as_array(src), as_array(where)))
    np.copyto(np.empty(0, dst._spec().dtype), np.empty(0, src.dtype) if hasattr(src, "dtype") else src, casting)
    if where is True:
        assign(dst, src)
    else:
        write(dst._device, np.copyto, (target(dst), src), {"casting": casting, "where": where}, _copyable)


def _copyable(function: Function, args: Args, kwargs: Kwargs) -> list[Form]:
    for form in (args[1], kwargs["where"]):
        if type(form) is Form:
            check_assignable(form.shape, args[0].shape)
    if type(mask := kwargs["where"]) is Form and mask.dtype.kind != "b":
        raise TypeError(f"where must be a boolean mask: got dtype {mask.dtype}.")
    return []


def valid_on_a_sample(function: Function, args: Args, kwargs: Kwargs) -> list[Form]:
    """For calls whose arguments, shapes aside, can be tried on an array of one element."""
    call_on(lambda form: np.zeros((1,) * len(form.shape), form.dtype), function, args, kwargs)
    return []


def valid_mutation(function: Function, args: Args, kwargs: Kwargs) -> list[Form]:
    """For functions that write their first argument: the faults that show without its data."""
    named, shape = by_name(function, args, kwargs), args[0].shape
    size = math.prod(shape)
    if function in (np.putmask, np.place):
        mask = call_on(flat_stand_in, np.shape, (named["mask"],), {})
        if math.prod(mask) != size:
            raise ValueError(f"{function.__name__}: mask and data must be the same size: got {mask} and {shape}.")
    elif function is np.put and not any(type(leaf) is Form for leaf in leaves_of(named["ind"])):
        np.empty(size, np.dtype([])).take(named["ind"], mode=named.get("mode", "raise"))
    elif function is np.fill_diagonal and (len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1)):
        raise ValueError(f"fill_diagonal needs a matrix, or more axes of one length: got shape {shape}.")
    return []


def fits_out(function: Function, args: Args, kwargs: Kwargs) -> list[Form]:
    """For a function that is not a ufunc: the result must have the shape of ``out``."""
    forms: list[Form] = []

    def number(leaf: Any) -> Any:
        if type(leaf) is not Form:
            return leaf
        forms.append(leaf)
        return Operand(len(forms) - 1)

    pure = instruction_of(
        function, *substitute((args, {key: each for key, each in kwargs.items() if key != "out"}), number)
    )
    results, out = infer(pure, [spec_of([form]) for form in forms], (), 1), kwargs["out"]
    if results is not None and results[0].shapes[0] != out.shape and function is not np.clip:
        raise ValueError(
            f"The output of {name_of(function)} has shape {out.shape}, but the result has {results[0].shapes[0]}."
        )
    return []


def mutate(tensor: Handle, method: str, *args: object, check: ShapeRule | None = None, **kwargs: object) -> None:
    """Call an ndarray method that changes the array."""
    write(tensor._device, Method(method), (target(tensor), *args), kwargs, check)
