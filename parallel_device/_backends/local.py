"""The back end for slots in this process. Each slot has a worker thread, which owns it while it runs a batch."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from .._compiler.launch.engine import Engine
from .._dispatch.backend import Backend, Owner
from .._executor.local_slot import LocalSlot
from .._ir.program import Path, follow
from .._ir.types import Array, Component
from .._ops.record import Kind, op_of
from .._runtime.batch import Batch
from .._runtime.buffer_pool import TOTAL_BYTES
from .._runtime.cores import usable_cores
from .._runtime.heap import Heaps
from .._runtime.imports import import_on_use, load
from .._runtime.slot import Slot
from .._runtime.worker import Worker

if TYPE_CHECKING:
    from .._executor.batch_run import BatchRun
    from .._runtime.blas import blas_limit
    from .._runtime.rendezvous import Group, LocalGroup
else:
    import_on_use(globals(), ".._executor.batch_run", "BatchRun")
    import_on_use(globals(), ".._runtime.blas", "blas_limit")
    import_on_use(globals(), ".._runtime.rendezvous", "LocalGroup")

_WITHOUT_BLAS = (Kind.ELEMENTWISE, Kind.REDUCTION)
_FOR_STEPS = """.._executor.batch_run .._executor.fused_reductions .._compiler.launch.interpreted
    .._compiler.passes.borders .._parallel .._runtime.rendezvous threadpoolctl""".split()
"""With what they import, all that a worker may need."""


def attach_slots(
    slots: Sequence[LocalSlot],
    home: object,
    meet: "Callable[[Slot], Group]",
    fusion: str,
    threads: int = 1,
    pool_bytes: int = TOTAL_BYTES,
) -> Engine:
    """Give each slot its index, peers and owner, and return the kernel engine that they share."""
    engine = Engine(fusion == "auto", pool_bytes, threads)
    for index, slot in enumerate(slots):
        slot.index, slot.slots, slot.home, slot.meet, slot.engine = index, slots, home, meet, engine
        slot.fuses = slot.fuses and fusion != "off"
    return engine


class LocalBackend(Backend):
    """Runs every batch on one worker thread per slot."""

    slots: Sequence[LocalSlot]
    threads: Sequence[Worker[Batch]] = ()
    _ending: Heaps | None = None

    def start(self, home: Owner) -> None:
        self.home = home
        meet = partial(LocalGroup, threading.Lock(), self.options.collective_timeout)
        cores = usable_cores()
        self._blas_threads = max(cores // len(self.slots), 1)
        self.engine = attach_slots(self.slots, home, meet, self.options.fusion, min(len(self.slots), cores))
        self.threads = [Worker(slot, partial(self.execute, slot), self._on_idle) for slot in self.slots]
        for thread in self.threads:
            thread.start()

    def prepare(self) -> None:
        for module in _FOR_STEPS:
            load(module, __package__)

    def execute(self, slot: LocalSlot, batch: Batch) -> Callable[[], None]:
        """Run a batch, on the slot's worker. Returns a call that makes the batch's last report."""
        run = BatchRun(slot, batch.steps(), batch.bind(), BaseException)
        if len(self.slots) == 1 or all(op_of(each.function).kind in _WITHOUT_BLAS for _, each, _ in batch.work):
            return run.run(self.home.report)
        with blas_limit(self._blas_threads):
            return run.run(self.home.report)

    def rest(self) -> None:
        self.engine.rest()

    def _on_idle(self) -> None:
        """Let the engine rest, on a worker that is idle or ending. One that is ending adds its heap for trimming."""
        self.engine.rest()
        if self._ending:
            self._ending.add_own()

    def stop(self) -> None:
        self._ending = Heaps()
        for thread in self.threads:
            thread.inbox.put(None)
        for thread in self.threads:
            thread.join()
        if self.threads:
            self.engine.pool.close()
            self._ending.trim()

    def launchers(self, batch: Batch) -> list[Callable[[], object]]:
        return [partial(thread.inbox.put, batch) for thread in self.threads]

    def read(self, index: int, parts: Sequence[tuple[Component, Path]]) -> list[Component]:
        with self.slots[index].selected():
            return [follow(part, path, index) for part, path in parts]

    def snapshot(self, array: Array, copy: bool) -> Array:
        if not all(slot.keeps_layout for slot in self.slots):
            return super().snapshot(array, copy)
        return np.array(array, array.dtype.newbyteorder("="), order="K", copy=copy or not array.flags.forc or None)

    def counters(self) -> dict[str, int]:
        return {"kernels_compiled": self.engine.kernels_compiled}
