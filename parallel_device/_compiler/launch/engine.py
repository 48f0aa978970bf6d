"""The engine: it allocates kernels' outputs, runs them compiled or with NumPy, and says whether results are valid."""

import functools
import importlib.util
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np

from ..._ir.layout import empty_as, normalized, order_of
from ..._ir.metadata import ArrayMeta
from ..._ir.types import Array, Component, DType, Shape
from ..._runtime.buffer_pool import BufferPool
from ..._runtime.imports import import_on_use
from ..._runtime.ownership import is_exclusive
from ..._runtime.thread_pool import ThreadPool
from ..._runtime.waiting import locked
from ..._thresholds import thresholds
from ..kernel_cache import holds_kernels
from . import background

if TYPE_CHECKING:
    from ..._parallel.partition import copy_into
    from .. import disk_cache
    from ..kernel import IndexFusion, Kernel, Outcome, RegionKernel
    from ..passes.borders import bordered
    from ..passes.tiles import join
    from .flags import collecting, report_flags
    from .interpreted import run_interpreted
    from .native import CacheEntry, Code, KernelBinding, bind, run_native, run_reducing
else:
    import_on_use(globals(), "..._parallel.partition", "copy_into")
    import_on_use(globals(), "..", "disk_cache")
    import_on_use(globals(), "..kernel", "IndexFusion RegionKernel")
    import_on_use(globals(), "..passes.borders", "bordered")
    import_on_use(globals(), "..passes.tiles", "join")
    import_on_use(globals(), ".flags", "collecting report_flags")
    import_on_use(globals(), ".interpreted", "run_interpreted")
    import_on_use(globals(), ".native", "bind run_native run_reducing")

HUGE = 2**31
"""One run of this many element operations repays compiling by itself, importing the compiler included."""

_FIRST = 4
"""A process's first compilation imports the compiler, so all kernels together have to be this many times hotter."""
_FIRST_SECONDS = 0.5
"""That import also waits this long after the first kernel. A program that is over sooner could only lose by it."""
_USUAL_EXPRS = 32
"""A longer kernel takes longer to compile, and has to be hotter in proportion."""


def is_installed() -> bool:
    """Whether llvmlite is there, without importing it."""
    return importlib.util.find_spec("llvmlite") is not None


class _UseCount:
    """How much an engine has run the kernels of one signature, until it asks for their code."""

    work: float = 0
    is_requested: bool = False
    is_looked_up: bool = False


def has_meta(array: Component, meta: ArrayMeta) -> bool:
    """Whether a value is a plain ndarray with this shape, dtype and layout."""
    if type(array) is not np.ndarray or array.shape != meta.shape or array.dtype != meta.dtype:
        return False
    return array.strides == meta.strides or normalized(array.shape, array.strides) == meta.strides


class Engine:
    """Launches one ParallelDevice's kernels. All workers use it at once, but one at a time leads its thread pool."""

    def __init__(self, compiles: bool, pool_bytes: int, threads: int = 1) -> None:
        self._awaited: list[weakref.ref[CacheEntry]] = []
        self._finished = 0
        self.compiles = compiles and is_installed()
        self.buffers = BufferPool(pool_bytes)
        self.allocate: Callable[[Shape, DType], Array] = self.buffers.allocate
        """Like ``np.empty``, from the pool."""
        self.pool = ThreadPool(threads, self.allocate)
        self._alone = ThreadPool(1, self.allocate)
        self._work = 0.0
        """The element operations spent on all kernels."""
        self._began = math.inf
        self._lock = threading.RLock()
        self._use_count: Callable[[Hashable], _UseCount] = holds_kernels(
            functools.lru_cache(512)(lambda key: _UseCount())
        )

    def rest(self) -> None:
        """Free the pooled buffers."""
        self.buffers.clear()

    def copy(self, array: Array, together: bool = False) -> Array:
        """A copy with the same layout, gaps included, for a write to change."""
        copy = empty_as(array, self.allocate)
        copy_into(self.pool_for(together), copy, array)
        return copy

    def launch(
        self,
        kernel: "Kernel",
        registers: list[Component],
        reports_flags: Callable[[set[str]], object],
        together: bool = False,
    ) -> "Outcome":
        """Run a kernel and set its `stores`. With `together`, this thread leads the thread pool.

        `reports_flags` says whether any node must report some floating-point flags, named as in ``np.errstate``.
        If a write in place breaks off, the error takes the place of its base in `registers`.
        """
        for register, meta in kernel.metas:
            if not has_meta(registers[register], meta):
                return False
        if isinstance(kernel, IndexFusion):
            return kernel.launch(registers, self.new, lambda part, own: self.launch(part, own, reports_flags, together))
        pool = self.pool_for(together)
        write, is_free, in_place = kernel.write, False, False
        if write is not None:
            # A replay writes the same elements again, so the base's own buffer will do even if this run fails.
            may_reuse = write.is_last_read and not write.needs_original
            is_free = may_reuse and is_exclusive(registers, write.base)
            in_place = is_free and write.updated is not None
        is_idle = in_place and kernel.is_copy  # As ``x[1:] += y`` ends, by assigning a view to itself.
        binding = bind(kernel, pool.size, in_place) if self.compiles and not is_idle else None
        code = binding and self.code_for(binding.entry, math.prod(kernel.shape) * len(kernel.exprs), len(kernel.exprs))
        try:
            results = self._outputs(kernel, registers, is_free, together)
        except MemoryError:
            return False
        flags: set[str] = set()
        try:
            if not (is_idle or self._compute(kernel, binding, code, registers, results, pool, flags)):
                return False
        except BaseException as error:
            if write is not None and in_place:
                registers[write.base] = error
            if isinstance(error, MemoryError):
                return False
            raise
        is_reported = bool(flags and reports_flags(flags))
        if is_reported and not in_place:
            return False
        for register, result in zip(kernel.stores, results):
            registers[register] = result
        if write is not None and write.is_last_read:
            registers[write.base] = None
        return functools.partial(report_flags, kernel.exprs[-1], flags) if is_reported else True

    def _outputs(self, kernel: "Kernel", registers: list[Component], is_free: bool, together: bool) -> list[Component]:
        if isinstance(kernel, RegionKernel):
            return [registers[register] for register in kernel.stores]
        if kernel.write is None:
            return [self.new(access.meta) for _, access in kernel.outputs]
        target = registers[kernel.write.base]
        if not is_free and kernel.write.region:
            target, _ = bordered(target, kernel.write.region, self.allocate)
        elif not is_free:
            target = empty_as(target, self.allocate) if kernel.write.covers else self.copy(target, together)
        return [*[self.new(access.meta) for _, access in kernel.outputs[:-1]], target]

    def new(self, meta: ArrayMeta) -> Array:
        """Memory for a result, laid out as NumPy would."""
        array = self.allocate(meta.shape, meta.dtype)
        if array.strides == meta.strides or has_meta(array, meta):
            return array
        axes = order_of(meta.strides or ())
        return array.reshape([meta.shape[axis] for axis in axes]).transpose(np.argsort(axes))

    def _compute(
        self,
        kernel: "Kernel",
        binding: "KernelBinding | None",
        code: "Code | None",
        registers: list[Component],
        results: list[Component],
        pool: ThreadPool,
        flags: set[str],
    ) -> bool:
        """Compute `results`, and append the reduction's. Return False if the nodes must run one by one."""
        partials = None
        if binding and code and kernel.reduction:
            partials = run_reducing(code, kernel, binding, registers, results, pool, flags)
        elif binding and code and run_native(code, binding, registers, results, pool, flags):
            return True
        with collecting(flags):
            if partials is None:
                partials = run_interpreted(kernel, registers, results, pool, flags)
            if partials is None or kernel.reduction is None:
                return partials is not None
            results.append(join(kernel, partials))
        return results[-1] is not None

    def pool_for(self, together: bool) -> ThreadPool:
        """The shared thread pool if `together` and it is free, or else a pool of just this thread."""
        return self.pool if together and not self.pool.is_busy else self._alone

    def is_hot(self, key: Hashable, work: float, exprs: int = 1) -> bool:
        """Add `work` element operations to the use count of `key`, and return whether it is worth compiling."""
        count = self._use_count(key)
        spent, length = count.work, max(exprs / _USUAL_EXPRS, 1)
        self._began = min(self._began, time.monotonic())
        may_start = self._may_import_llvm(_FIRST * thresholds.hot)
        count.work += work
        self._work += work
        return self.compiles and (
            (may_start and spent >= thresholds.hot * length) or (work >= HUGE * length and spent >= 0)
        )

    def _may_import_llvm(self, least_work: int) -> bool:
        """Whether LLVM is imported already, or the program has worked and lasted long enough to repay that."""
        if background.has_started() or not least_work:
            return True
        return self._work >= least_work and time.monotonic() >= self._began + _FIRST_SECONDS

    def postpone(self, key: Hashable, work: float) -> None:
        """Set back the use count of `key`, so that it needs `work` more element operations to be hot."""
        self._use_count(key).work = -work

    def code_for(self, entry: "CacheEntry", work: float, exprs: int = 1) -> "Code | None":
        """Return an entry's machine code if it is ready. Count the work, and request compiling once it is hot."""
        count = self._use_count(entry)
        if not count.is_requested and (self.is_hot(entry, work, exprs) or self._is_stored(entry, count)):
            locked(self._lock, self._request, entry)
        if entry.errors:
            raise entry.errors.pop()
        return entry.code

    def _is_stored(self, entry: "CacheEntry", count: _UseCount) -> bool:
        """Whether a kernel is on disk. It is looked for once, when loading it would repay importing the linker."""
        if count.is_looked_up or not self.compiles or count.work < thresholds.hot / 16:
            return False
        if not self._may_import_llvm(thresholds.hot):
            return False
        count.is_looked_up = True
        return disk_cache.has(entry.signature)

    def _request(self, entry: "CacheEntry") -> None:
        if not (count := self._use_count(entry)).is_requested:
            (background.compile_later if thresholds.hot else background.compile_now)(entry)
            count.is_requested = True
            self._awaited.append(weakref.ref(entry))
            self._count_finished()

    def _count_finished(self) -> int:
        entries = [entry for ref in self._awaited if (entry := ref()) is not None]
        self._awaited = [weakref.ref(entry) for entry in entries if entry.code is None]
        self._finished += len(entries) - len(self._awaited)
        return self._finished

    @property
    def kernels_compiled(self) -> int:
        """How many of the kernels that it asked for have been compiled, or loaded from disk."""
        return locked(self._lock, self._count_finished)
