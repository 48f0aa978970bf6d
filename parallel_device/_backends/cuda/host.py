"""What CuPy lacks runs in NumPy on the host.

An array whose dtype CuPy lacks is never moved to the GPU: the component is a NumPy array. So are its views, whatever
their dtype, such as a field of a record.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._ops.call import Cast, identity
from ..._program.program import Instruction
from ..._program.template import leaves_of
from ..._program.types import Array, Component, DType
from ..._runtime.slot import Routine
from ..slot import LocalSlot
from .views import view_as_numpy_would


def stays_on_host(dtype: DType) -> bool:
    """Whether CuPy cannot compute with it: dates, strings, records, long doubles, and swapped bytes."""
    return dtype.char not in "?bBhHiIlLqQefdFD" or not dtype.isnative


def _needs_host(instruction: Instruction, operands: Sequence[Component]) -> bool:
    function = instruction.function
    if isinstance(function, Cast) and stays_on_host(function.dtype):
        return True
    if (dtype := instruction.kwargs.get("dtype")) is not None and stays_on_host(np.dtype(dtype)):
        return True
    for leaf in [*operands, *leaves_of(instruction.args)]:
        if isinstance(dtype := getattr(leaf, "dtype", leaf), np.dtype) and stays_on_host(dtype):
            return True
    return any(isinstance(operand, np.ndarray) for operand in operands)


def apply_or_fall_back(
    slot: LocalSlot, cupy: Any, instruction: Instruction, operands: list[Component]
) -> Sequence[Component]:
    """The results of an instruction: from CuPy if it can make the call, and otherwise from NumPy.

    CuPy refuses with errors of many classes, before it writes. If the call itself is wrong, NumPy raises its own.
    """
    if isinstance(instruction.function, Routine) or instruction.function is identity:
        return LocalSlot.apply(slot, instruction, operands)
    if not _needs_host(instruction, operands):
        try:
            return LocalSlot.apply(slot, instruction, operands)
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
    # `get` copies on the slot's stream, after the work that made the array, and waits.
    hosts = [each.get(order="A") if isinstance(each, cupy.ndarray) else each for each in operands]
    unadapted = replace(instruction, function=partial(instruction.function))  # `call_on_cupy` has no rule for it.
    try:
        return LocalSlot.apply(slot, unadapted, hosts)
    finally:  # A call that raises may have written, as one with a floating-point error has.
        for position in instruction.targets:
            if (host := hosts[position]) is not (target := operands[position]):
                if stays_on_host(host.dtype):  # Numbers on the GPU, viewed as dates or the like.
                    host, target = _as_bytes(host), view_as_numpy_would(target, _as_bytes)
                target[...] = cupy.asarray(host, blocking=True)
