"""The back end of slots in this process: a worker thread for each."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from .._compiler.engine import Engine
from .._compiler.pool import TOTAL_BYTES
from .._dispatch.backend import Backend, Home
from .._ops.record import Kind, op_of
from .._program.program import Path, follow
from .._program.types import Array, Component
from .._runtime.batch import Batch
from .._runtime.blas import blas_limit
from .._runtime.rendezvous import Group, LocalGroup
from .._runtime.slot import Slot
from .._runtime.thread import DeviceThread
from .cores import usable_cores
from .heap import Heaps
from .run import Run
from .slot import LocalSlot

_WITHOUT_BLAS = (Kind.MAP, Kind.REDUCTION)


def seat(
    slots: Sequence[LocalSlot],
    home: object,
    meet: Callable[[Slot], Group],
    fusion: str,
    threads: int = 1,
    pool_bytes: int = TOTAL_BYTES,
) -> Engine:
    """Give each slot its place, and return the engine that they share."""
    engine = Engine(fusion == "auto", pool_bytes, threads)
    for index, slot in enumerate(slots):
        slot.index, slot.slots, slot.home, slot.meet, slot.engine = index, slots, home, meet, engine
        slot.fuses = slot.fuses and fusion != "off"
    return engine


class LocalBackend(Backend):
    slots: Sequence[LocalSlot]
    threads: Sequence[DeviceThread[Batch]] = ()
    _ending: Heaps | None = None

    def start(self, home: Home) -> None:
        self.home = home
        meet = partial(LocalGroup, threading.Lock(), self.options.collective_timeout)
        cores = usable_cores()
        self._blas_threads = max(cores // len(self.slots), 1)
        self.engine = seat(self.slots, home, meet, self.options.fusion, min(len(self.slots), cores))
        self.threads = [DeviceThread(slot, partial(self.execute, slot), self._rest) for slot in self.slots]
        for thread in self.threads:
            thread.start()

    def execute(self, slot: LocalSlot, batch: Batch) -> Callable[[], None]:
        """On a worker: run a batch. Returns its last report, not yet made."""
        run = Run(slot, batch.steps(), batch.bind(), BaseException)
        if len(self.slots) == 1 or all(op_of(each.function).kind in _WITHOUT_BLAS for _, each, _ in batch.work):
            return run.run(self.home.report)
        with blas_limit(self._blas_threads):
            return run.run(self.home.report)

    def _rest(self) -> None:
        """On a worker that is idle or ends."""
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
            self.engine.team.close()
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
