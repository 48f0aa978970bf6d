"""Which ops a device with ``prompt_errors`` waits for."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._ops.record import Kind, op_of
from .._program.types import Function
from .._runtime.slot import Routine
from .value import Request, Value

_UFUNC_METHODS = ("reduce", "accumulate", "outer")
_SAFE_KINDS = (Kind.MAP, Kind.REDUCTION, Kind.PRODUCT, Kind.VIEW, Kind.JOIN)
_QUIET_MODES = frozenset({"ignore", "warn", "print"})

warning_filters: Callable[[], Sequence[Any]] = getattr(warnings, "_get_filters", lambda: warnings.filters)
"""From Python 3.14, a context may have filters of its own, which ``warnings.filters`` does not show."""


def may_raise(function: Function, inputs: Sequence[Value]) -> bool:
    """Whether a call can raise on some data, floating-point errors aside."""
    if isinstance(function, Routine):
        return function.can_fail
    if function is np.power:
        return all(value.spec is None or value.spec.dtype.kind in "biu" for value in inputs)
    if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
        return ufunc is not function and function.__name__ not in _UFUNC_METHODS
    op = op_of(function)
    return op.kind not in _SAFE_KINDS if op.can_fail is None else op.can_fail


def request_may_raise(request: Request, inputs: Sequence[Value]) -> bool:
    """`may_raise`, for which the arguments of an index map can vouch. Waiting for one would keep it from fusing."""
    instruction = request.instruction
    if not may_raise(instruction.function, inputs):
        return False
    if (is_safe := op_of(instruction.function).is_safe) is None or None in request.specs or inputs[0].spec is None:
        return True
    return not is_safe(inputs[0].spec, *instruction.args, **instruction.kwargs)


def is_strict() -> bool:
    """Whether a floating-point error would be an exception or a callback."""
    if not _QUIET_MODES.issuperset(np.geterr().values()):
        return True
    for action, _, category, _, _ in warning_filters():
        if action == "error" and (
            issubclass(RuntimeWarning, category) or RuntimeWarning in getattr(category, "__mro__", ())
        ):
            return True
    return False


def is_prompt(request: Request) -> bool:
    """Whether its error must be raised at the call."""
    function = request.instruction.function
    is_function = isinstance(function, Routine) and function.is_function
    return request_may_raise(request, request.inputs) or (not is_function and is_strict())
