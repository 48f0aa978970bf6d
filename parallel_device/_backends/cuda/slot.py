"""The slot for a CUDA device: its stream, transfers and calls.

Each slot has a stream of its own, which is current on its worker thread. The worker waits for it only where data
leaves it. A step is reported, by the slot's watcher, when an event behind its batch has fired, so a finished array
can be read on any stream.

CuPy hands freed memory out again on the stream that allocated it. That is safe for a batch's temporaries, but an
input may come from another stream, so its memory is held until the event.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._compiler.kernel import Kernel, ReductionCluster
from ..._executor.local_slot import LocalSlot, Report
from ..._ir.program import Instruction, other_ways_to_view
from ..._ir.types import Args, Component, Function, Kwargs
from ..._runtime.device import Device
from ..._runtime.step import Step
from .calls import call_on_cupy
from .host import apply_or_fall_back, stays_on_host
from .launch import is_reusable, launch_kernel
from .layouts import transfer
from .views import take_view
from .watcher import Enqueued, Watcher


def _import_cupy() -> tuple[Any, Any]:
    try:
        import cupy
        import cupyx
    except ImportError as error:
        raise ImportError(
            f"CUDA devices need CuPy, which could not be imported ({error}). Install the extra for your CUDA version: "
            'pip install "parallel-device[cuda12]" or "parallel-device[cuda13]".'
        ) from error
    return cupy, cupyx


class CudaSlot(LocalSlot):
    """One GPU with a stream of its own. Its components are CuPy arrays, but for dtypes that CuPy lacks."""

    fuses = True
    keeps_layout = True
    runs_ahead = True
    _watcher: Watcher

    def __init__(self, number: int) -> None:
        self.name = f"cuda:{number}"
        cupy, self._cupyx = _import_cupy()
        self._cupy = cupy
        try:
            count, reason = cupy.cuda.runtime.getDeviceCount(), ""
        except cupy.cuda.runtime.CUDARuntimeError as error:
            count, reason = 0, f" ({error})"
        if number >= count:
            found = f"only {count}, numbered from 0" if count else f"none{reason}"
            raise ValueError(f"There is no GPU for {self.name}: CuPy is installed, and finds {found}.")
        self._number = number
        other_ways_to_view[cupy.ndarray] = partial(take_view, cupy)
        with self.selected():
            self._stream = cupy.cuda.Stream(non_blocking=True)

    def selected(self) -> Any:
        """A context that makes this GPU the thread's current one. Always new: a CuPy Device is not safe to share."""
        return self._cupy.cuda.Device(self._number)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        self._watcher = Watcher(self)
        with self.selected(), self._stream, self._watcher.running():
            yield
        del self._watcher  # It refers to the slot.

    def _record(self) -> Any:
        """Record and return an event behind the stream's work. It is blocking, so a waiter sleeps and does not spin."""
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
        if stays_on_host(array.dtype):
            return np.array(array)
        return transfer(array, partial(self._cupy.asarray, blocking=True))

    def send(self, array: Component) -> Any:
        return np.array(array) if stays_on_host(array.dtype) else transfer(array, self._cupy.asarray)

    def to_host(self, array: Component) -> Any:
        if isinstance(array, np.ndarray | np.generic):
            return array
        with self.selected():
            return transfer(array, self._cupy.ndarray.get)

    def from_peer(self, array: Component, peer: Device) -> Any:
        if not isinstance(peer, CudaSlot) or isinstance(array, np.ndarray | np.generic):
            return super().from_peer(array, peer)
        if peer._number == self._number:
            return array.copy()
        if not array.flags.c_contiguous:
            array = peer._copy(array, "C")
        result = self._cupy.empty(array.shape, array.dtype)
        result.data.copy_from_device_async(array.data, array.nbytes, self._stream)
        self.synchronize([result])  # `array` may be a temporary, in the peer's memory.
        return result

    def _copy(self, array: Component, order: str = "K") -> Any:
        """A finished copy, made on the calling thread's stream: after its earlier work, and from its pool."""
        with self.selected():
            copy = array.copy(order)
            self._cupy.cuda.get_current_stream().synchronize()
        return copy

    # CuPy arrays cannot be marked read-only, so users get copies.
    private_copy = _copy

    def writable(self, registers: list[Component], base: int, is_spent: bool) -> Component:
        if is_spent and is_reusable(self._cupy, self, registers, base):
            return registers[base]
        return registers[base].copy("K")

    def apply(self, instruction: Instruction, operands: list[Component]) -> Sequence[Component]:
        return apply_or_fall_back(self, self._cupy, self._cupyx, instruction, operands)

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        return call_on_cupy(self._cupy, function, args, kwargs)

    def owns(self, array: Component) -> bool:
        return isinstance(array, self._cupy.ndarray) and array.device.id == self._number

    def launch(
        self, kernel: Kernel | ReductionCluster, registers: list[Component], reports_flags: Callable[[set[str]], bool]
    ) -> bool:
        return launch_kernel(self._cupy, self, kernel, registers)
