"""Slots in this process. The defaults need only what `Device` promises; built-in back ends override what they can."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import optree

from .._compiler.engine import Engine
from .._compiler.kernel import Kernel, Outcome, Section
from .._dispatch.backend import Backend, Options
from .._ops.call import as_component
from .._ops.retry import is_repeatable
from .._program.pools import release_pools
from .._program.program import Instruction
from .._program.template import fill
from .._program.types import Args, Array, Component, DType, Function, Kwargs, Shape
from .._runtime.device import Device
from .._runtime.slot import Routine, Slot
from .._runtime.step import Step

Report = Callable[[int, list[Step], float], None]


class LocalSlot(Slot):
    engine: Engine
    fuses = False
    """It can `launch` kernels, and the user allows that."""
    runs_ahead = False
    """Its calls join a stream that keeps their order, so its worker waits only where data leaves that stream."""
    keeps_layout = False
    """`to_device` leaves the axes of a dense array in the order that they have in memory."""
    size = 0
    """The elements in the largest array of the line being run."""
    lead: "LocalSlot | None" = None
    """The first slot as it runs with the team, if there is one."""

    @property
    def device(self) -> Device:
        """What other packages' devices see of it."""
        return self

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """A context in which a thread other than the worker may take views of its arrays."""
        return contextlib.nullcontext()

    def settle(self, results: Sequence[Component]) -> None:
        """After an op: return once the next one may use its results."""
        if not self.runs_ahead:
            self.synchronize(getattr(results[0], "leaves", results))

    def send(self, array: Array) -> Component:
        """If it `runs_ahead`: `to_device` with no wait. The caller keeps `array` until the stream has read it."""
        raise NotImplementedError

    def memory_of(self, inputs: Sequence[Component]) -> list[object]:
        """If it `runs_ahead`: what keeps their memory alive, and yet lets a write reuse it."""
        raise NotImplementedError

    def report_later(self, report: Report, steps: list[Step], began: float, memory: list[object]) -> None:
        """If it `runs_ahead`: once its stream has come this far, let go of `memory` and report. It does not wait."""
        raise NotImplementedError

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        return self.engine.allocate(shape, dtype)

    def adopt(self, result: object) -> Component:
        if hasattr(result, "__array_function__") and not isinstance(result, np.ndarray):
            return result
        return self.to_device(np.asarray(as_component(result)))

    def owns(self, array: object) -> bool:
        return False

    def private_copy(self, array: Component) -> Component:
        return array.copy()

    def lend(self, array: Component) -> Component:
        return self.private_copy(array)

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> Component:
        """Make a built-in NumPy call on its arrays."""
        return function(*args, **kwargs)

    def _call_retrying(self, function: Function, args: Args, kwargs: Kwargs, writes: bool) -> Component:
        """`call`, once more with the pools emptied if it runs out of memory and has had no effect."""
        try:
            return self.call(function, args, kwargs)
        except MemoryError as error:
            release_pools()
            if not is_repeatable(error, function, args, kwargs, writes):
                raise
        return self.call(function, args, kwargs)

    def apply(self, instruction: Instruction, operands: list[Component]) -> Sequence[Component]:
        """The results of an instruction."""
        function, kwargs = instruction.function, instruction.kwargs
        if isinstance(function, Routine):
            return function(self, operands)
        args = fill(instruction.args, operands, self.index)
        kwargs = fill(kwargs, operands, self.index) if kwargs else kwargs
        result = self._call_retrying(instruction.function_for(args), args, kwargs, bool(instruction.targets))
        if instruction.results is None:
            return (self.adopt(result),)
        return [self.adopt(part) for part in optree.tree_leaves(result)] if instruction.results else ()

    def launch(
        self, kernel: Kernel | Section, registers: list[Component], heeds: Callable[[set[str]], bool]
    ) -> Outcome:
        """Set the registers that a kernel stores. False if its lines have to be run one by one instead."""
        return False

    def writable(self, registers: list[Component], base: int, is_spent: bool) -> Component:
        """An array with the values of a register, which nothing else can see: its own if it is spent and can be."""
        return np.copy(registers[base])

    def is_detached(self, view: Component, base: Component) -> bool:
        """Whether what should be a view of `base` is known to be a copy."""
        return False


class PluginSlot(LocalSlot):
    """The adapter for a user's `Device`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.name = device.name

    @property
    def device(self) -> Device:
        return self._device

    def activate(self) -> contextlib.AbstractContextManager[object]:
        return self._device.activate()

    def to_device(self, array: Array) -> Component:
        return self._device.to_device(array)

    def to_host(self, array: Component) -> Component:
        return self._device.to_host(array)

    def from_peer(self, array: Component, peer: Device) -> Component:
        return self._device.from_peer(array, peer.device if isinstance(peer, LocalSlot) else peer)

    def synchronize(self, arrays: Sequence[Component]) -> None:
        self._device.synchronize(arrays)


class RemoteDevice(Device):
    """A device in another process, which brings a back end of its own."""

    @abstractmethod
    def backend_for(self, devices: Sequence[Device], options: Options) -> Backend:
        """The back end for some devices, this among them. Raises ValueError if they cannot go together."""

    def to_device(self, array: Array) -> Array:
        return array

    to_host = to_device
