"""The host fallback: calls that CuPy lacks run in NumPy.

An array whose dtype CuPy lacks is never moved to the GPU: the component is a NumPy array. So are its views, whatever
their dtype, such as a field of a record.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._executor.local_slot import LocalSlot
from ..._ir.program import Instruction
from ..._ir.template import leaves_of
from ..._ir.types import Array, Component, DType
from ..._ops.callables import Cast, identity
from ..._ops.user_functions import Invoke
from ..._runtime.slot import Routine
from .layouts import match_numpy_layouts
from .views import view_as_numpy_would

_CALLS_BACK = (np.apply_along_axis, np.apply_over_axes, np.piecewise)
"""Functions that take a user's callback, which trying CuPy first could call twice."""


def stays_on_host(dtype: DType) -> bool:
    """Whether CuPy cannot compute with a dtype: dates, strings, records, long doubles, and swapped bytes."""
    return not dtype.isnative or (dtype.char not in "?bBhHiIlLqQefdFD" and dtype.name != "bfloat16")


def _needs_host(instruction: Instruction, operands: Sequence[Component]) -> bool:
    function = instruction.function
    if function in _CALLS_BACK or (isinstance(function, Cast) and stays_on_host(function.dtype)):
        return True
    if (dtype := instruction.kwargs.get("dtype")) is not None and stays_on_host(np.dtype(dtype)):
        return True
    for leaf in [*operands, *leaves_of(instruction.args)]:
        if isinstance(dtype := getattr(leaf, "dtype", leaf), np.dtype) and stays_on_host(dtype):
            return True
    return any(isinstance(operand, np.ndarray) for operand in operands)


def _is_same_view(a: Component, b: Component) -> bool:
    return (a.data.ptr, a.shape, a.strides, a.dtype) == (b.data.ptr, b.shape, b.strides, b.dtype)


def _without_overlap(cupy: Any, instruction: Instruction, operands: list[Component]) -> list[Component]:
    """The operands, with copies of those that the call may overwrite before it has read them."""
    function, targets = instruction.function, [operands[position] for position in instruction.targets]
    if isinstance(function, np.ufunc) and function.signature is None:  # Only here does CuPy make such copies itself.
        return operands

    def is_at_risk(position: int, operand: Component) -> bool:
        if position in instruction.targets or not isinstance(operand, cupy.ndarray):
            return False
        if isinstance(function, Cast) and _is_same_view(operand, targets[0]):  # As ``x[1:] += y`` ends.
            return False
        return any(cupy.may_share_memory(operand, target) for target in targets)

    return [each.copy() if is_at_risk(position, each) else each for position, each in enumerate(operands)]


def _on_gpu(slot: LocalSlot, cupy: Any, instruction: Instruction, operands: list[Component]) -> Sequence[Component]:
    if instruction.targets:
        return LocalSlot.apply(slot, instruction, _without_overlap(cupy, instruction, operands))
    results = LocalSlot.apply(slot, instruction, operands)
    if isinstance(instruction.function, Routine):
        return results
    return match_numpy_layouts(cupy, instruction, slot.index, operands, results)


def apply_or_fall_back(
    slot: LocalSlot, cupy: Any, cupyx: Any, instruction: Instruction, operands: list[Component]
) -> Sequence[Component]:
    """The results of an instruction: from CuPy if it can make the call, and otherwise from NumPy.

    CuPy refuses with errors of many classes, before it writes. If the call itself is wrong, NumPy raises its own.
    """
    function = instruction.function
    is_builtin = function.is_builtin if isinstance(function, Invoke) else not isinstance(function, Routine)
    if not is_builtin or function is identity:
        return LocalSlot.apply(slot, instruction, operands)
    if not _needs_host(instruction, operands):
        try:
            with cupyx.errstate(linalg="raise"):  # By default, a singular matrix gives rubbish.
                return _on_gpu(slot, cupy, instruction, operands)
        except (MemoryError, Warning):
            raise
        except Exception:
            pass
    results = _on_host(slot, cupy, instruction, operands)
    calls = vars(slot.step).setdefault("host_calls", {})
    calls[slot.index] = calls.get(slot.index, 0) + 1
    return results


def _as_bytes(array: Array) -> Array:
    return array[..., None].view(np.uint8)


def _on_host(slot: LocalSlot, cupy: Any, instruction: Instruction, operands: list[Component]) -> Sequence[Component]:
    """The results of an instruction, from NumPy on host copies of its operands. Writes are copied back to the GPU."""
    # `to_host` copies on the slot's stream, after the work that made the array, and waits.
    hosts = [slot.to_host(each) if isinstance(each, cupy.ndarray) else each for each in operands]
    if not isinstance(instruction.function, Routine):  # `call_on_cupy` has no rule for a partial.
        instruction = replace(instruction, function=partial(instruction.function))
    try:
        return LocalSlot.apply(slot, instruction, hosts)
    finally:  # A call that raises may have written, as one with a floating-point error has.
        for position in instruction.targets:
            if (host := hosts[position]) is not (target := operands[position]):
                if stays_on_host(host.dtype):  # Numbers on the GPU, viewed as dates or the like.
                    host, target = _as_bytes(host), view_as_numpy_would(cupy, target, _as_bytes)
                target[...] = cupy.asarray(host, blocking=True)
