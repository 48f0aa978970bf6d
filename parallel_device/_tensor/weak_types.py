"""Weak scalars: tensors that represent Python numbers during tracing, and so adopt the other operands' dtype."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._dispatch import tape_hook
from .._dispatch.value import Request
from .._ir.metadata import dense_meta, spec_of
from .._ir.program import Instruction
from .._ir.template import fill, leaves_of, substitute
from .._ir.types import Args, Component, DType, Function, Kwargs
from .._ops.arguments import parameters
from .._ops.callables import name_of
from .._ops.record import Op, define, functions_of
from .._runtime.slot import Routine, Slot
from .._status import TracingError
from .handle import Handle
from .operands import Capture, as_array

_COMPARISONS = functions_of("less less_equal greater greater_equal equal not_equal")
_FIRST_PROMOTED = {np.where: 1, np.clip: 0, np.copyto: 0, np.result_type: 0}
"""Functions that convert their operands to one dtype, with the position of the first such operand."""
_NEED_NUMBERS = functions_of(
    "allclose choose concatenate geomspace gradient isclose linspace logspace nanpercentile nanquantile percentile "
    "quantile select setxor1d union1d"
)
"""Functions with their own rules for Python numbers. Beside a narrower dtype, weak scalars reach them as numbers."""


def is_weak(thing: object) -> bool:
    return isinstance(thing, Handle) and thing._is_weak


def sample(thing: Any) -> Any:
    """The Python number 1, in the type that a weak scalar represents. Anything else is returned unchanged."""
    return thing.dtype.type(1).item() if is_weak(thing) else thing


def computed(function: Function, args: Args, kind: type) -> Any:
    """A scalar tensor for ``function(*args)`` on Python's numbers, whose result must be a `kind`."""
    device = next(filter(is_weak, args))._device
    capture, dispatcher = Capture(device), device._dispatcher
    routine = Arithmetic(function, substitute(args, capture), kind)
    spec = dispatcher.backend.trusted(spec_of([dense_meta((), np.dtype(kind))] * dispatcher.count))
    request = Request(name_of(function), Instruction(routine, (), {}), capture.values, [spec], [True])
    request.is_builtin = True
    with tape_hook.paused():
        return device._wrap(dispatcher.dispatch(request)[0])


def cast(thing: Any, dtype: DType) -> Any:
    """A weak scalar as NumPy converts a Python number, overflow errors included. Anything else is left as it is."""
    if not is_weak(thing) or dtype == thing.dtype or dtype.kind not in "biufc":
        return thing
    return computed(dtype.type, (thing,), dtype.type)


def _operand_type(thing: Any) -> Any:
    """The type or dtype that ``ufunc.resolve_dtypes`` takes for an operand."""
    if type(thing := sample(thing)) in (int, float, complex):
        return type(thing)
    return thing._spec().dtype if isinstance(thing, Handle) else np.asarray(thing).dtype


def for_ufunc(ufunc: np.ufunc, inputs: Sequence[object], kwargs: Kwargs) -> Args:
    """A ufunc's inputs, with each weak scalar in the dtype of the loop that NumPy would choose."""
    if not any(map(is_weak, inputs)):
        return tuple(inputs)
    inputs = tuple(map(as_array, inputs))
    types = tuple(map(_operand_type, inputs))
    if ufunc in _COMPARISONS and all(np.dtype(each).kind in "biu" for each in types):
        return inputs  # Integers are compared by value, even if one does not fit the other's dtype.
    signature = kwargs.get("signature") or (None,) * ufunc.nin + (kwargs.get("dtype"),) * ufunc.nout
    dtypes = ufunc.resolve_dtypes(types + (None,) * ufunc.nout, signature=signature, casting="unsafe")
    return tuple(map(cast, inputs, dtypes))


def _promoted(function: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of a function in `_FIRST_PROMOTED`, with weak scalars cast to the common dtype."""
    first = _FIRST_PROMOTED[function]
    if function is np.clip and args and is_weak(args[0]):  # NumPy makes an array of what it clips.
        args = args[0][()], *args[1:]
    given = dict([*enumerate(args), *kwargs.items()])
    count = {np.clip: 3, np.copyto: 2}.get(function, len(args))
    keys = [*range(first, count), *parameters(function)[first:count], "min", "max"]
    operands = {key: sample(as_array(given[key])) for key in keys if given.get(key) is not None}
    dtype = np.result_type(*[each._spec().dtype if isinstance(each, Handle) else each for each in operands.values()])
    given |= {key: cast(given[key], dtype) for key in operands}
    return tuple([given[place] for place in range(len(args))]), {name: given[name] for name in kwargs}


def _is_narrow(thing: Any) -> bool:
    """Whether `thing` has a dtype that survives promotion with a Python number, but not with a float64 or int64."""
    dtype = getattr(thing, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype not in (bool, int, float, complex)


def with_numbers(function: Function, arguments: object) -> Function:
    """`function`, wrapped to receive Python numbers in place of any weak scalars among `arguments`."""
    is_number = tuple(map(is_weak, leaves_of(arguments)))
    return WithNumbers(function, is_number) if any(is_number) else function


def resolved(function: Function, args: Args, kwargs: Kwargs) -> tuple[Function, Args, Kwargs]:
    """An equivalent function and arguments, in which weak scalars promote as Python numbers do."""
    if not any(map(is_weak, leaves := leaves_of((args, kwargs)))):
        return function, args, kwargs
    with contextlib.suppress(TracingError):  # Only a replay can tell the dtype of a result such as ``x[mask]``.
        if isinstance(function, np.ufunc):
            return function, for_ufunc(function, args, kwargs), kwargs
        if function in _FIRST_PROMOTED:
            return function, *_promoted(function, args, kwargs)
        if function not in _NEED_NUMBERS or not any(map(_is_narrow, leaves)):
            return function, args, kwargs
    return with_numbers(function, (args, kwargs)), args, kwargs


@dataclass(frozen=True, eq=False)
class Arithmetic(Routine):
    """A routine that applies an operator or a conversion to numbers, with Python's own results and errors."""

    function: Function
    args: Args
    kind: type
    """The type that the result had during tracing."""

    @property
    def can_fail(self) -> bool:
        return True

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        args = fill(self.args, [slot.to_host(array).item() for array in arrays], 0)
        if type(result := self.function(*args)) is not self.kind:
            raise TracingError(
                f"{self.function.__name__}{args} has type {type(result).__name__}, but was recorded with type "
                f"{self.kind.__name__}, which a replay cannot change. Give an operand the wider type, as in 10.0 ** n."
            )
        return [slot.adopt(np.array(result, self.kind)[()])]


class WithNumbers:
    """A function that gets some leaves of its arguments as Python's numbers."""

    def __init__(self, function: Function, is_number: Sequence[bool]) -> None:
        self.function, self.is_number, self.__name__ = function, is_number, function.__name__

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        is_number = iter(self.is_number)
        args, kwargs = substitute((args, kwargs), lambda leaf: leaf.item() if next(is_number) else leaf)
        return self.function(*args, **kwargs)


define(Op(), Arithmetic, WithNumbers)
