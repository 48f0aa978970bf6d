"""Launching kernels through CuPy, on the current stream. Nothing here waits for the GPU.

A GPU reports no floating-point flags, so a kernel that has been launched is never replayed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._compiler.borders import bordered, is_dense
from ..._compiler.kernel import Access, Kernel, Mosaic, Part, Scalar, Section, Write
from ..._compiler.shelf import holds_kernels
from ..._program.layout import dense_strides
from ..._program.readings import Filled
from ..._program.spec import Form, dense_form, form_of
from ..._program.types import Component
from ..slot import LocalSlot
from .folds import Fold, fold_of
from .layouts import empty_in
from .source import BLOCK, NAME, KernelSource, source_of
from .spelling import Uncovered

_LARGE_COPY = 2**24
"""In bytes. One copy of a smaller array costs less than a launch for each side of its border."""


class _Plan(NamedTuple):
    source: KernelSource
    function: Callable[..., None]
    fold: Fold | None
    forms: tuple[Form, ...]
    """Of the arrays that it fills. A reduction adds its partial results, or with no `fold`, all that it reduces."""


@functools.lru_cache(maxsize=512)
def _function(cupy: Any, code: str) -> Any:
    """CuPy compiles it at its first call on each GPU, and keeps the binary on disk."""
    # Contraction into fused multiply-adds would round differently from one call per op.
    return cupy.RawKernel(code, NAME, options=("--fmad=false",))


@holds_kernels
@functools.lru_cache(maxsize=1024)
def _plan(cupy: Any, kernel: Kernel, resident: frozenset[int]) -> _Plan | None:
    fold = fold_of(kernel)
    if kernel.reduction and not fold:
        node, register = kernel.reduction.node, kernel.reduction.register
        dtype = kernel.nodes[node].dtype
        strides = dense_strides(kernel.lengths, dtype.itemsize)
        access = Access(register, dense_form(kernel.shape, dtype), (), dtype, 0, strides)
        kernel = dataclasses.replace(kernel, outputs=(*kernel.outputs, (node, access)))
    try:
        source = source_of(kernel, fold, resident)
    except Uncovered:
        return None
    forms = [access.form for _, access in kernel.outputs]
    forms += [dense_form((fold.threads,), fold.node.dtype)] if fold else []
    return _Plan(source, _function(cupy, source.code), fold, tuple(forms))


@holds_kernels
@functools.lru_cache(maxsize=256)
def _simplified(mosaic: Mosaic) -> Mosaic:
    """Without what serves only a CPU: rows that are filled with a constant, and parts that only raise flags."""
    constants = {place for place, each in enumerate(mosaic.sources) if isinstance(each, Filled)}

    def with_scalars(part: Part) -> Part:
        loads = [Scalar(load.register, load.dtype) if load.register in constants else load for load in part.loads]
        return dataclasses.replace(part, loads=tuple(loads))

    sources = [each if isinstance(each, int) else Filled((), each.dtype, each.value) for each in mosaic.sources]
    parts = [with_scalars(part) for part in mosaic.parts if part.outputs]
    return dataclasses.replace(mosaic, parts=tuple(parts), sources=tuple(sources))


def _has_form(array: Component, form: Form) -> bool:
    return form_of(array)[:3] == form[:3]


def _new(cupy: Any, form: Form) -> Component:
    """Memory for a result, laid out as NumPy would. A kernel that assumed other strides would write outside it."""
    if form.strides == dense_strides(form.shape, form.dtype.itemsize):
        return cupy.empty(form.shape, form.dtype)
    if not is_dense(form):
        raise Uncovered(form)
    return empty_in(cupy, form)


def is_reusable(cupy: Any, slot: LocalSlot, registers: list[Component], base: int) -> bool:
    """Whether only this register can reach its memory. CuPy says that any array with no `base` owns its data."""
    if not isinstance(registers[base], np.ndarray) and isinstance(registers[base].data.mem, cupy.cuda.UnownedMemory):
        return False
    return slot.engine.is_exclusive(registers, base)


def _target(cupy: Any, slot: LocalSlot, write: Write, form: Form, registers: list[Component]) -> Component:
    """The array that a write changes."""
    if write.is_last_read and not write.needs_original and is_reusable(cupy, slot, registers, write.base):
        return registers[write.base]
    base = registers[write.base]
    if write.box and base.nbytes >= _LARGE_COPY and base.flags.c_contiguous:
        return bordered(base, write.box, cupy.empty)[0]
    target = _new(cupy, form)
    if not write.covers:
        target[...] = base
    return target


def _prepared(cupy: Any, kernel: Kernel, registers: list[Component]) -> tuple[_Plan, list[np.generic]]:
    """A kernel's plan, and the numbers that it takes by value."""
    scalars = [load for load in kernel.loads if isinstance(load, Scalar)]
    resident = [load for load in scalars if isinstance(registers[load.register], cupy.ndarray)]
    if any(registers[load.register].dtype != load.dtype or registers[load.register].ndim for load in resident):
        raise Uncovered("CuPy gave a scalar another form.")
    if (plan := _plan(cupy, kernel, frozenset([load.register for load in resident]))) is None:
        raise Uncovered
    try:
        with np.errstate(all="ignore", over="raise"):
            return plan, [dtype.type(registers[register]) for register, dtype in plan.source.numbers]
    except ArithmeticError as error:  # NumPy may refuse a number that does not fit, warn of it, or compare with it.
        raise Uncovered from error


def _start(plan: _Plan, numbers: list[np.generic], registers: list[Component], results: list[Component]) -> None:
    arrays = [registers[register] for register in plan.source.arrays]
    plan.function((plan.source.blocks,), (BLOCK,), (*arrays, *results, *numbers, *plan.source.geometry))


def _run_part(cupy: Any, part: Part, registers: list[Component]) -> bool:
    _start(*_prepared(cupy, part, registers), registers, [registers[register] for register in part.stores])
    return True


def _run(cupy: Any, slot: LocalSlot, kernel: Kernel, registers: list[Component]) -> bool:
    (plan, numbers), write = _prepared(cupy, kernel, registers), kernel.write
    results = [_new(cupy, form) for form in (plan.forms[:-1] if write else plan.forms)]
    is_idle = not plan.forms
    if write:
        results.append(_target(cupy, slot, write, plan.forms[-1], registers))
        # As ``x[1:] += y`` ends, by assigning a view to itself.
        is_idle = kernel.is_copy and write.updated is not None and results[-1] is registers[write.base]
    if not is_idle:
        _start(plan, numbers, registers, results)
    if plan.fold:
        results[-1] = plan.fold.finish(results[-1])
    elif kernel.reduction:
        try:
            (results[-1],) = slot.apply(kernel.reduction.instruction, results[-1:])
        except Exception:  # Run by itself, the line reports it.
            return False
    for register, result in zip(kernel.stores, results, strict=True):
        registers[register] = result
    if write and write.is_last_read:
        registers[write.base] = None
    return True


def launch_kernel(cupy: Any, slot: LocalSlot, kernel: Kernel | Section, registers: list[Component]) -> bool:
    """Set the registers that a kernel stores. False if nothing has changed, and its lines must run one by one."""
    if isinstance(kernel, Section):
        return False
    # Plans assume that earlier results are laid out as NumPy's are, which CuPy's may not be.
    if not all(slot.owns(registers[at]) and _has_form(registers[at], form) for at, form in kernel.forms):
        return False
    try:
        if isinstance(kernel, Mosaic):
            allocate, run = functools.partial(_new, cupy), functools.partial(_run_part, cupy)
            return _simplified(kernel).launch(registers, allocate, run)
        return _run(cupy, slot, kernel, registers)
    except (Uncovered, MemoryError):
        return False
