"""Base classes of tensors and devices, which the modules that implement ops can import without a cycle."""

import functools
import threading
from abc import ABC, abstractmethod
from typing import Any, TypeVar

from .._dispatch import trace_hook
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.results import known_spec, on_host, read, spec_of_value
from .._dispatch.value import Value
from .._ir.metadata import TensorSpec, dense_meta, meta_of
from .._ir.types import Component, DType, Shape
from .._native.core import DeviceBase, TensorBase, try_lend
from .._status import NotReplicatedError
from .reference import Reference, replicated_spec


class DeviceCore(DeviceBase, ABC):
    """The part of `ParallelDevice` that a tensor's ops need."""

    _dispatcher: Dispatcher
    _tensor_type: "type[Handle]"
    _assigning: threading.RLock
    _splits: bool
    """Whether its slots share no memory, so that a large `Array` is split over them."""

    @property
    @abstractmethod
    def devices(self) -> tuple[str, ...]: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _wrap(self, value: Value) -> "Handle":
        """A new tensor that holds `value`."""

    @abstractmethod
    def replicate(self, x: Any, *, copy: bool = True) -> Any: ...

    @abstractmethod
    def unpack(self, x: Any) -> list[Any]: ...


@functools.lru_cache(maxsize=256)
def _dense_spec(shape: Shape, dtype: DType, count: int) -> TensorSpec:
    return replicated_spec(dense_meta(shape, dtype), count)


class Handle(TensorBase):
    """The base class of tensors: a device, and a mutable reference to a value on it."""

    __slots__ = ()
    _device: DeviceCore
    _ref: Reference
    _is_weak = False
    """Whether the tensor is weakly typed: it represents a Python number during tracing."""

    def _stored(self) -> Any:
        """The tensor that the devices hold. For a split `Array` it is another one, whose components are the parts."""
        return self

    def _spec(self) -> TensorSpec:
        """The shapes and dtype, waiting if they are not known yet."""
        if (lazy := self._ref.lazy_meta) is not None:
            return _dense_spec(*lazy, len(self._device))
        if (spec := self._exposed_spec()) is not None:
            return spec
        value = self._ref.get()
        return value.spec or spec_of_value(self._device._dispatcher, value)

    def _known_spec(self) -> TensorSpec | None:
        if self._ref.lazy_meta:
            return self._spec()
        return self._exposed_spec() or known_spec(self._device._dispatcher, self._ref.get())

    def _exposed_spec(self) -> TensorSpec | None:
        """The spec of an exposed tensor, whose value would cost a snapshot."""
        is_exposed = self._ref.is_exposed and not trace_hook.open_traces
        alias = try_lend(self, is_settled=True) if is_exposed else None
        return None if alias is None else replicated_spec(meta_of(alias), len(self._device))

    def _value_on(self, device: DeviceCore) -> Value:
        """The tensor's current value. Raises `TypeError` if it belongs to another device."""
        if self._device is not device:
            if (trace := trace_hook.current()) is not None:
                trace.meet(self._device._dispatcher)
                trace.meet(device._dispatcher)
            raise TypeError(
                f"A tensor of {self._device!r} cannot be used with another ParallelDevice, {device!r}. "
                "Move it through the host, with gather() or unpack()."
            )
        return self._ref.get()

    def _replicated_value(self, purpose: str) -> Value:
        value = self._ref.get()
        if not value.replicated:
            raise NotReplicatedError(
                f"{purpose} needs one value, but this tensor is not replicated: each device holds its own. Use "
                "dev.gather(x) to join them, dev.unpack(x) to list them, or all_reduce(x) to combine them. "
                "For a mean or other statistic of the whole, use global_reduce(data, op); if the values are equal, "
                "broadcast(x). To index a host array with a tensor, place it first: dev.replicate(host)[x]."
            )
        return value

    def _on_host(self, purpose: str) -> Component:
        """Wait for the one value of a replicated tensor: a NumPy array that must not be written, or a scalar."""
        dispatcher = self._device._dispatcher
        return on_host(dispatcher, read(dispatcher, [self._replicated_value(purpose)], [0])[0][0], 0)


Tensor = TypeVar("Tensor", bound=Handle)
"""A tensor's concrete class, which the modules that implement its ops cannot import."""


class Flat:
    """The base class of ``x.flat``. As an operand it means the flattened tensor."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def copy(self) -> Any:
        return self.base.flatten()
