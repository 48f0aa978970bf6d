"""Launching kernels through CuPy, on the current stream. Nothing here waits for the GPU.

A GPU reports no floating-point flags, so a kernel that has been launched is never replayed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._compiler.kernel import Access, IndexFusion, Kernel, ReductionCluster, RegionKernel, Scalar, Write
from ..._compiler.kernel_cache import holds_kernels
from ..._compiler.passes.borders import bordered
from ..._executor.local_slot import LocalSlot
from ..._ir.index_expressions import Filled
from ..._ir.layout import dense_strides
from ..._ir.metadata import ArrayMeta, dense_meta, meta_of
from ..._ir.program import instruction_of
from ..._ir.template import Operand
from ..._ir.types import Component
from ..._runtime.ownership import is_exclusive
from .formulas import NoCudaFormula
from .layouts import empty_in
from .reductions import ThreadReduction, thread_reduction_of
from .source import BLOCK, NAME, KernelSource, source_of

_LARGE_COPY = 2**24
"""Below this many bytes, one copy of a whole array costs less than a launch for each side of its border."""


class _LaunchPlan(NamedTuple):
    """A kernel's CUDA source and function, and the arrays to allocate for it."""

    source: KernelSource
    function: Callable[..., None]
    reducer: ThreadReduction | None
    metas: tuple[ArrayMeta, ...]
    """The arrays that the kernel fills. A reduction adds its partial results, or with no `reducer`, its input."""


@functools.lru_cache(maxsize=512)
def _function(cupy: Any, code: str) -> Any:
    """The CuPy kernel for some source. CuPy compiles it at its first call on each GPU, and keeps the binary on disk."""
    # Contraction into fused multiply-adds would round differently from one call per op.
    return cupy.RawKernel(code, NAME, options=("--fmad=false",))


@holds_kernels
@functools.lru_cache(maxsize=1024)
def _plan(cupy: Any, kernel: Kernel, resident: frozenset[int]) -> _LaunchPlan | None:
    """The launch plan for a kernel, or `None` if it is unsupported. `resident` is as for `source_of`."""
    reducer = thread_reduction_of(kernel)
    if kernel.reduction and not reducer:
        expr, register = kernel.reduction.expr, kernel.reduction.register
        dtype = kernel.exprs[expr].dtype
        strides = dense_strides(kernel.lengths, dtype.itemsize)
        access = Access(register, dense_meta(kernel.shape, dtype), (), dtype, 0, strides)
        kernel = dataclasses.replace(kernel, outputs=(*kernel.outputs, (expr, access)))
    try:
        source = source_of(kernel, reducer, resident)
    except NoCudaFormula:
        return None
    metas = [access.meta for _, access in kernel.outputs]
    metas += [dense_meta((reducer.threads,), reducer.expr.dtype)] if reducer else []
    return _LaunchPlan(source, _function(cupy, source.code), reducer, tuple(metas))


@holds_kernels
@functools.lru_cache(maxsize=256)
def _simplify(fusion: IndexFusion) -> IndexFusion:
    """An index fusion without what only a CPU needs: rows filled with a constant, and parts that only raise flags."""
    constants = {place for place, each in enumerate(fusion.sources) if isinstance(each, Filled)}

    def with_scalars(part: RegionKernel) -> RegionKernel:
        loads = [Scalar(load.register, load.dtype) if load.register in constants else load for load in part.loads]
        return dataclasses.replace(part, loads=tuple(loads))

    sources = [each if isinstance(each, int) else Filled((), each.dtype, each.value) for each in fusion.sources]
    parts = [with_scalars(part) for part in fusion.parts if part.outputs]
    return dataclasses.replace(fusion, parts=tuple(parts), sources=tuple(sources))


def _new(cupy: Any, meta: ArrayMeta) -> Component:
    """Memory for a result, laid out as NumPy would. A kernel that assumed other strides would write outside it."""
    if meta.strides == dense_strides(meta.shape, meta.dtype.itemsize):
        return cupy.empty(meta.shape, meta.dtype)
    if not meta.is_dense:
        raise NoCudaFormula(meta)
    return empty_in(cupy, meta)


def is_reusable(cupy: Any, slot: LocalSlot, registers: list[Component], base: int) -> bool:
    """Whether only the register `base` can reach its array's memory."""
    # CuPy says that any array with no `base` owns its data, even one over unowned memory.
    if not isinstance(registers[base], np.ndarray) and isinstance(registers[base].data.mem, cupy.cuda.UnownedMemory):
        return False
    return is_exclusive(registers, base)


def _target(cupy: Any, slot: LocalSlot, write: Write, meta: ArrayMeta, registers: list[Component]) -> Component:
    """The array that a write changes."""
    if write.is_last_read and not write.needs_original and is_reusable(cupy, slot, registers, write.base):
        return registers[write.base]
    base = registers[write.base]
    if write.region and base.nbytes >= _LARGE_COPY and base.flags.c_contiguous:
        return bordered(base, write.region, cupy.empty)[0]
    target = _new(cupy, meta)
    if not write.covers:
        target[...] = base
    return target


def _prepare(cupy: Any, kernel: Kernel, registers: list[Component]) -> tuple[_LaunchPlan, list[np.generic]]:
    """A kernel's plan, and the numbers that it takes by value. Raises `NoCudaFormula` if it cannot be launched."""
    scalars = [load for load in kernel.loads if isinstance(load, Scalar)]
    resident = [load for load in scalars if isinstance(registers[load.register], cupy.ndarray)]
    if any(registers[load.register].dtype != load.dtype or registers[load.register].ndim for load in resident):
        raise NoCudaFormula("CuPy gave a scalar another dtype or shape.")
    if (plan := _plan(cupy, kernel, frozenset([load.register for load in resident]))) is None:
        raise NoCudaFormula
    try:
        with np.errstate(all="ignore", over="raise"):
            return plan, [dtype.type(registers[register]) for register, dtype in plan.source.numbers]
    except ArithmeticError as error:  # NumPy may refuse a number that does not fit, warn of it, or compare with it.
        raise NoCudaFormula from error


def _start(plan: _LaunchPlan, numbers: list[np.generic], registers: list[Component], results: list[Component]) -> None:
    arrays = [registers[register] for register in plan.source.arrays]
    plan.function((plan.source.blocks,), (BLOCK,), (*arrays, *results, *numbers, *plan.source.geometry))


def _run_part(cupy: Any, part: RegionKernel, registers: list[Component]) -> bool:
    _start(*_prepare(cupy, part, registers), registers, [registers[register] for register in part.stores])
    return True


def _run(cupy: Any, slot: LocalSlot, kernel: Kernel, registers: list[Component]) -> bool:
    (plan, numbers), write = _prepare(cupy, kernel, registers), kernel.write
    results = [_new(cupy, meta) for meta in (plan.metas[:-1] if write else plan.metas)]
    is_idle = not plan.metas
    if write:
        results.append(_target(cupy, slot, write, plan.metas[-1], registers))
        # As ``x[1:] += y`` ends, by assigning a view to itself.
        is_idle = kernel.is_copy and write.updated is not None and results[-1] is registers[write.base]
    if not is_idle:
        _start(plan, numbers, registers, results)
    if plan.reducer:
        results[-1] = plan.reducer.finish(results[-1])
    elif kernel.reduction:
        try:
            call = kernel.reduction.call
            (results[-1],) = slot.apply(instruction_of(call.function, (Operand(0),), call.kwargs), results[-1:])
        except Exception:  # Run by itself, the node reports it.
            return False
    for register, result in zip(kernel.stores, results, strict=True):
        registers[register] = result
    if write and write.is_last_read:
        registers[write.base] = None
    return True


def launch_kernel(cupy: Any, slot: LocalSlot, kernel: Kernel | ReductionCluster, registers: list[Component]) -> bool:
    """Launch a kernel and set the registers it stores. False if nothing changed, so its nodes must run one by one."""
    if isinstance(kernel, ReductionCluster):
        return False
    # Plans assume that earlier results are laid out as NumPy's are, which CuPy's may not be.
    if not all(slot.owns(registers[at]) and meta_of(registers[at])[:3] == meta[:3] for at, meta in kernel.metas):
        return False
    try:
        if isinstance(kernel, IndexFusion):
            allocate, run = functools.partial(_new, cupy), functools.partial(_run_part, cupy)
            return _simplify(kernel).launch(registers, allocate, run)
        return _run(cupy, slot, kernel, registers)
    except (NoCudaFormula, MemoryError):
        return False
