"""CUDA devices, through CuPy.

Each slot has a stream of its own, which is current on its worker thread. The worker waits for it only where data
leaves it. A step is reported, by the slot's watcher, when an event behind its batch has fired, so a finished array
can be read on any stream.

CuPy hands freed memory out again on the stream that allocated it. That is safe for a batch's temporaries, but an
input may come from another stream, so its memory is held until the event.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._compiler.kernel import Kernel, Section
from ..._program.program import follow
from ..._program.types import Args, Component, Function, Kwargs
from ..._runtime.device import Device
from ..._runtime.step import Step
from ..slot import LocalSlot, Report
from ..watcher import Enqueued, Watcher
from .calls import call_on_cupy
from .source import KernelSource, source_of


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            f"CUDA devices need CuPy, which could not be imported ({error}). Install the extra for your CUDA version: "
            'pip install "parallel-device[cuda12]" or "parallel-device[cuda13]".'
        ) from error
    return cupy


@functools.lru_cache(maxsize=256)
def _compiled(kernel: Kernel) -> tuple[KernelSource, Any] | None:
    if (source := source_of(kernel)) is None:
        return None
    # Contraction into fused multiply-adds would round differently from one call per op.
    return source, _import_cupy().ElementwiseKernel(*source[:3], "parallel_device_fused", options=("--fmad=false",))


class CudaSlot(LocalSlot):
    fuses = True
    runs_ahead = True
    _watcher: Watcher

    def __init__(self, number: int) -> None:
        self.name = f"cuda:{number}"
        self._cupy = cupy = _import_cupy()
        try:
            count, reason = cupy.cuda.runtime.getDeviceCount(), ""
        except cupy.cuda.runtime.CUDARuntimeError as error:
            count, reason = 0, f" ({error})"
        if number >= count:
            found = f"only {count}, numbered from 0" if count else f"none{reason}"
            raise ValueError(f"There is no GPU for {self.name}: CuPy is installed, and finds {found}.")
        self._number = number
        with self.selected():
            self._stream = cupy.cuda.Stream(non_blocking=True)

    def selected(self) -> Any:
        """The current device is per thread. A CuPy Device object is not safe to share, so each use makes one."""
        return self._cupy.cuda.Device(self._number)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        self._watcher = Watcher(self)
        with self.selected(), self._stream, self._watcher.running():
            yield
        del self._watcher  # It refers to the slot.

    def _record(self) -> Any:
        """An event behind all that is on the stream. A blocking one lets the waiting thread sleep, not spin."""
        event = self._cupy.cuda.Event(block=True, disable_timing=True)
        event.record(self._stream)
        return event

    def synchronize(self, arrays: Sequence[Component]) -> None:
        self._record().synchronize()

    def memory_of(self, inputs: Sequence[Component]) -> list[object]:
        return [each.data for each in inputs if isinstance(each, self._cupy.ndarray)]

    def report_later(self, report: Report, steps: list[Step], began: float, memory: list[object]) -> None:
        try:
            wait = self._record().synchronize
        except Exception:  # After a fault every call fails, so the watcher meets the error too, and reports it.
            wait = self._stream.synchronize
        self._watcher.inbox.put(Enqueued(wait, memory, report, steps, began))

    def to_device(self, array: Component) -> Any:
        return self._cupy.asarray(array, blocking=True)

    def send(self, array: Component) -> Any:
        return self._cupy.asarray(array)

    def to_host(self, array: Component) -> Any:
        with self.selected():
            return array.get(order="A")

    def from_peer(self, array: Component, peer: Device) -> Any:
        if not isinstance(peer, CudaSlot):
            return super().from_peer(array, peer)
        if peer._number == self._number:
            return array.copy()
        if not array.flags.c_contiguous:
            array = peer._copied(array, "C")
        result = self._cupy.empty(array.shape, array.dtype)
        result.data.copy_from_device_async(array.data, array.nbytes, self._stream)
        self.synchronize([result])  # `array` may be a temporary, in the peer's memory.
        return result

    def _copied(self, array: Component, order: str = "K") -> Any:
        """A finished copy, made on the calling thread's stream: after its earlier work, and from its pool."""
        with self.selected():
            copy = array.copy(order)
            self._cupy.cuda.get_current_stream().synchronize()
        return copy

    # CuPy arrays cannot be marked read-only, so users get copies.
    private_copy = _copied

    def writable(self, registers: list[Component], base: int, is_spent: bool) -> Component:
        return registers[base] if is_spent and self.engine.is_exclusive(registers, base) else registers[base].copy("K")

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        return call_on_cupy(self._cupy, function, args, kwargs)

    def owns(self, array: Component) -> bool:
        return isinstance(array, self._cupy.ndarray) and array.device.id == self._number

    def launch(self, kernel: Kernel | Section, registers: list[Component], heeds: Callable[[set[str]], bool]) -> bool:
        if (
            isinstance(kernel, Section)
            or len(kernel.nodes) == 1
            or not kernel.outputs
            or (found := _compiled(kernel)) is None
        ):
            return False
        source, function = found
        arguments = []
        for register, path, dtype in source.parameters:
            operand = follow(registers[register], path, self.index)
            try:
                arguments.append(operand if isinstance(operand, self._cupy.ndarray) else np.array(operand, dtype)[()])
            except OverflowError:  # NumPy can compare with an integer that does not fit the kernel's type.
                return False
        results = [self._cupy.empty(kernel.shape, access.dtype) for _, access in kernel.outputs]
        function(*arguments, *results)
        self.synchronize(results)
        for register, result in zip(kernel.stores, results):
            registers[register] = result
        return True
