"""The engine: it gives kernels their memory, chooses their renderer, and says whether their results stand."""

import collections
import functools
import importlib.util
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .._program.layout import empty_as, normalized, order_of
from .._program.spec import Form
from .._program.types import Array, Component, DType, Shape
from .._runtime.team import Team
from .blocked import run_blocked
from .kernel import Access, Kernel
from .native import Code, Signature, bind, run_native
from .pool import Pool
from .tiles import join

HOT = 2**24
"""A kernel is compiled once a thread has spent this many element operations on it: about what compiling costs."""
HUGE = 2**29
"""One run of this many repays compiling by itself, importing the compiler included."""

_USUAL_NODES = 32
"""A longer kernel takes longer to compile, and has to be hotter in proportion."""
_FLAG_NAMES = {"divide by zero": "divide", "overflow": "over", "underflow": "under", "invalid value": "invalid"}


def is_installed() -> bool:
    """Whether llvmlite is there, without importing it."""
    return importlib.util.find_spec("llvmlite") is not None


@functools.cache
def _load_compiler() -> Callable[[Signature], Code] | None:
    """`None` if llvmlite is missing or too old, or the system refuses executable memory."""
    try:
        from . import jit

        return jit.start()
    except (ImportError, OSError):
        return None


@dataclass
class _Heat:
    """How much each thread has run the kernels of one signature, until they have code."""

    work: collections.Counter[int] = field(default_factory=collections.Counter)
    code: Code | None = None


def _has_form(array: Component, form: Form) -> bool:
    if type(array) is not np.ndarray or array.shape != form.shape or array.dtype != form.dtype:
        return False
    return array.strides == form.strides or normalized(array.shape, array.strides) == form.strides


class Engine:
    """One for each ParallelDevice. All its workers use it at once."""

    def __init__(self, compiles: bool, pool_bytes: int, threads: int = 1) -> None:
        self.kernels_compiled = 0
        self._compiles = compiles and is_installed()
        self._pool = Pool(pool_bytes)
        self.is_pooled = self._pool.holds
        self.team = Team(threads, self.allocate)
        self._lock = threading.Lock()
        self._heat: Callable[[Signature], _Heat] = functools.lru_cache(maxsize=256)(lambda signature: _Heat())

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        """Like ``np.empty``, from the pool."""
        return self._pool.allocate(shape, dtype)

    def rest(self) -> None:
        """Let the pooled buffers go."""
        self._pool.clear()

    def is_exclusive(self, box: list[Component], position: int) -> bool:
        """Whether ``box[position]`` is the only way to its memory. The caller must hold no other reference."""
        return self._pool.is_exclusive(box, position)

    def launch(
        self, kernel: Kernel, registers: list[Component], heeds: Callable[[set[str]], bool], together: bool = False
    ) -> bool:
        """Run a kernel and set its `stores`. False if nothing was set, and its lines must be replayed one by one.

        `heeds` says whether any of the lines cares about some floating-point flags, named as in ``np.errstate``.
        """
        loads = [registers[load.register] for load in kernel.loads]
        if not all(_has_form(array, load.form) for array, load in zip(loads, kernel.loads) if type(load) is Access):
            return False
        if kernel.write and not _has_form(registers[kernel.write.base], kernel.outputs[-1][1].form):
            return False
        flags: set[str] = set()
        try:
            results = self._outputs(kernel, registers)
            with np.errstate(all="call", call=lambda name, _: flags.add(_FLAG_NAMES[name])):
                partials = self._render(kernel, loads, results, flags)
                if kernel.reduction:
                    results.append(join(kernel, partials))
        except (MemoryError, OverflowError):  # The second is from a Python int that fits no loop.
            return False
        if (kernel.reduction and results[-1] is None) or (flags and heeds(flags)):
            return False
        for register, result in zip(kernel.stores, results):
            registers[register] = result
        if kernel.write and kernel.write.is_last_read:
            registers[kernel.write.base] = None
        return True

    def _outputs(self, kernel: Kernel, registers: list[Component]) -> list[Component]:
        if kernel.write is None:
            return [self._new(access.form) for _, access in kernel.outputs]
        # A replay writes the same elements again, so the base's own buffer will do even if this run fails.
        is_free = kernel.write.is_last_read and self.is_exclusive(registers, kernel.write.base)
        target = base = registers[kernel.write.base]
        if not is_free:
            target = empty_as(base, self.allocate)
            target[...] = base
        return [*[self._new(access.form) for _, access in kernel.outputs[:-1]], target]

    def _new(self, form: Form) -> Array:
        """Memory for a result, laid out as NumPy would."""
        array = self.allocate(form.shape, form.dtype)
        if _has_form(array, form):
            return array
        order = order_of(form.strides or ())
        return array.reshape([form.shape[axis] for axis in order]).transpose(np.argsort(order))

    def _render(self, kernel: Kernel, loads: list[Component], outputs: list[Array], flags: set[str]) -> list[Component]:
        span = range(len(kernel.tiles))
        if self._compiles and (binding := bind(kernel)) and (code := self._code_for(kernel, binding.signature)):
            partials = run_native(code, kernel, loads, outputs, span, self.allocate, flags)
            if partials is not None:
                return partials
        return run_blocked(kernel, loads, outputs, span, self.allocate)

    def _code_for(self, kernel: Kernel, signature: Signature) -> Code | None:
        """Machine code, if the kernel has it or has earned it."""
        heat = self._heat(signature)
        if heat.code is None:
            work, thread = math.prod(kernel.shape) * len(kernel.nodes), threading.get_ident()
            spent = heat.work[thread]
            heat.work[thread] += work
            if spent < HOT * max(len(kernel.nodes) / _USUAL_NODES, 1) and work < HUGE:
                return None
            with self._lock:  # The second thread to want it waits for the first.
                heat = self._heat(signature)
                if heat.code is None and (compile_signature := _load_compiler()):
                    heat.code = compile_signature(signature)
                    self.kernels_compiled += 1
        return heat.code
