"""CUDA devices, through CuPy.

Each slot has a stream of its own, which is current on its worker thread. A step counts as finished only
when an event recorded after it has fired. So a finished array can be read on any stream, and is not
returned to its stream's memory pool while another stream is still reading it.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._compiler.plan import Plan
from .._runtime.device import Device
from .cuda_calls import call_on_cupy
from .cuda_source import KernelSource, source_of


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
def _kernel_for(plan: Plan) -> tuple[KernelSource, Any] | None:
    if (source := source_of(plan)) is None:
        return None
    # Contraction into fused multiply-adds would round differently from one call per op.
    kernel = _import_cupy().ElementwiseKernel(*source[:3], "parallel_device_fused", options=("--fmad=false",))
    return source, kernel


class CudaDevice(Device):
    _views_keep_base = True
    _fuses = True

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
        with self._selected():
            self._stream = cupy.cuda.Stream(non_blocking=True)
            # A blocking event lets the waiting thread sleep, not spin.
            self._finished = cupy.cuda.Event(block=True, disable_timing=True)

    def _selected(self) -> Any:
        """The current device is per thread. A CuPy Device object is not safe to share, so each use makes one."""
        return self._cupy.cuda.Device(self._number)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with self._selected(), self._stream:
            yield

    def synchronize(self, arrays: Sequence[Any]) -> None:
        self._finished.record(self._stream)
        self._finished.synchronize()

    def to_device(self, array: Any) -> Any:
        return self._cupy.asarray(array, blocking=True)

    def to_host(self, array: Any) -> Any:
        with self._selected():
            return array.get(order="A")

    def from_peer(self, array: Any, peer: Device) -> Any:
        if not isinstance(peer, CudaDevice):
            return super().from_peer(array, peer)
        self._stream.wait_event(peer._finished)
        if peer._number == self._number:
            return array.copy()
        if not array.flags.c_contiguous:
            array = peer._copied(array, "C")
        result = self._cupy.empty(array.shape, array.dtype)
        result.data.copy_from_device_async(array.data, array.nbytes, self._stream)
        self.synchronize([result])  # `array` may be a temporary, in the peer's memory.
        return result

    def _copied(self, array: Any, order: str = "K") -> Any:
        """A finished copy, made on the calling thread's stream: after its earlier work, and from its pool."""
        with self._selected():
            copy = array.copy(order)
            self._cupy.cuda.get_current_stream().synchronize()
        return copy

    # CuPy arrays cannot be marked read-only, so users get copies.
    _private_copy = _lend = _copied

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call_on_cupy(self._cupy, function, args, kwargs)

    def _owns(self, array: Any) -> bool:
        return isinstance(array, self._cupy.ndarray) and array.device.id == self._number

    def _run_fused(self, plan: Plan, operands: Sequence[Any], shape: tuple[int, ...]) -> Sequence[Any] | None:
        if len(plan.nodes) == 1 or not plan.kept or (found := _kernel_for(plan)) is None:
            return None
        source, kernel = found
        arguments = [
            operand if isinstance(operand := operands[~register], self._cupy.ndarray) else np.array(operand, dtype)[()]
            for register, dtype in source.parameters
        ]
        results = [self._cupy.empty(shape, plan.nodes[node].dtype) for node in plan.kept]
        kernel(*arguments, *results)
        return results
