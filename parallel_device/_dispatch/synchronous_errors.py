"""Synchronous errors: which ops a device with ``prompt_errors`` waits for, and what a failed write leaves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._ir.types import Component, Function
from .._native.core import hooks
from .._ops.record import Kind, op_of
from .._runtime.call_sites import warning_filters
from .._runtime.imports import import_on_use
from .._runtime.slot import Routine
from .value import Request, Value

if TYPE_CHECKING:
    from .._ops.index_maps import cannot_fail
else:
    import_on_use(globals(), ".._ops.index_maps", "cannot_fail")

_UFUNC_METHODS = ("reduce", "accumulate", "outer")
_SAFE_KINDS = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.PRODUCT, Kind.VIEW, Kind.JOIN)
_QUIET_MODES = frozenset({"ignore", "warn", "print"})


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
    """`may_raise`, but False for an index map whose arguments are known to be valid, so that it can still fuse."""
    instruction = request.instruction
    if not may_raise(instruction.function, inputs):
        return False
    if None in request.specs or not inputs or inputs[0].spec is None:
        return True
    return not cannot_fail(instruction.function, inputs[0].spec, instruction.args, instruction.kwargs)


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


def must_wait(request: Request) -> bool:
    """Whether an op can fail or warn in a way that must come at the call, so that the caller has to wait for it."""
    function = request.instruction.function
    is_function = isinstance(function, Routine) and function.is_function
    if request.targets and op_of(function).kind is not Kind.ELEMENTWISE and "out" in request.instruction.kwargs:
        return True  # Only the call itself tells whether the result fits ``out``.
    return request_may_raise(request, request.inputs) or (not is_function and _reported_flags() is None)


def restore_targets(outputs: list[Value], salvage: dict[int, Sequence[Component]], runs_once: bool) -> None:
    """Give the targets of a failed write the components that they had when it failed, and clear their failure."""
    for position, value in enumerate(outputs):
        # A slot on which the write succeeded has delivered its component.
        parts = [salvage[at][position] if at in salvage else part for at, part in enumerate(value.storage.parts)]
        parts = parts[:1] * len(parts) if runs_once and value.replicated else parts
        is_variable = value.lineage is not None and value.lineage.is_variable  # It keeps its last good value.
        if not is_variable and all(part is not None for part in parts):
            value.storage.parts, value.storage.failure = parts, None


def _reported_flags() -> int | None:
    """NumPy's bits for the floating-point errors that would warn now, or `None` if a warning must not come late."""
    if is_strict():
        return None
    for action, text, category, module, line in warning_filters():
        if not issubclass(RuntimeWarning, category):
            continue
        if action in ("always", "all"):  # As under ``pytest.warns``.
            return None
        if text is None and module is None and not line:
            if action == "ignore":
                return 0
            break
    modes = np.geterr()
    in_order = modes["divide"], modes["over"], modes["under"], modes["invalid"]
    return sum([1 << place for place, mode in enumerate(in_order) if mode != "ignore"])


hooks.reported_flags, hooks.warning_filters = _reported_flags, warning_filters
