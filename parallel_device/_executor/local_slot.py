"""Slots in this process. The defaults need only what `Device` promises; built-in back ends override what they can."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._compiler.launch.engine import Engine
from .._ir.program import Instruction
from .._ir.template import fill
from .._ir.types import Args, Array, Component, DType, Function, Kwargs, Shape
from .._ops.callables import as_component
from .._ops.retry import is_repeatable
from .._runtime.buffer_pool import release_pools
from .._runtime.device import Device
from .._runtime.imports import import_on_use
from .._runtime.slot import Routine, Slot
from .._runtime.step import Step

if TYPE_CHECKING:
    import optree

    from .._compiler.kernel import Kernel, Outcome, ReductionCluster
else:
    import_on_use(globals(), "", "optree")

Report = Callable[[int, list[Step], float], None]


class LocalSlot(Slot):
    """One device of a ParallelDevice, whose ops run in this process."""

    engine: Engine
    fuses = False
    """The slot can `launch` kernels, and the user allows that."""
    runs_ahead = False
    """Calls join a stream that keeps their order, so the worker waits only where data leaves that stream."""
    keeps_layout = False
    """`to_device` leaves the axes of a dense array in the order that they have in memory."""
    size = 0
    """The elements in the largest array of the node being run."""
    leads = False
    """The slot runs with the thread pool, on behalf of all the slots."""
    lead: "LocalSlot | None" = None
    """The first slot as it runs with the thread pool, if there is one."""

    @property
    def device(self) -> Device:
        """The `Device` that other packages' devices see as this slot."""
        return self

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """A context in which a thread other than the worker may take views of its arrays."""
        return contextlib.nullcontext()

    def settle(self, results: Sequence[Component]) -> None:
        """After an op: return once the next one may use its results."""
        if not self.runs_ahead:
            self.synchronize(getattr(results[0], "leaves", results))

    def send(self, array: Array) -> Component:
        """For `runs_ahead`: `to_device` with no wait. The caller keeps `array` until the stream has read it."""
        raise NotImplementedError

    def memory_of(self, inputs: Sequence[Component]) -> list[object]:
        """For `runs_ahead`: objects that keep the memory of `inputs` alive, and yet let a write reuse it."""
        raise NotImplementedError

    def report_later(self, report: Report, steps: list[Step], began: float, memory: list[object]) -> None:
        """For `runs_ahead`: once the stream has come this far, drop `memory` and report. Does not wait."""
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
        """Run an instruction, and return its results."""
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
        self, kernel: "Kernel | ReductionCluster", registers: list[Component], reports_flags: Callable[[set[str]], bool]
    ) -> "Outcome":
        """Set the registers that a kernel stores. False if its nodes have to be run one by one instead."""
        return False

    def writable(self, registers: list[Component], base: int, is_spent: bool) -> Component:
        """An unshared array with a register's values: the register's own if it is spent and unshared, or a copy."""
        return np.copy(registers[base])

    def is_detached(self, view: Component, base: Component) -> bool:
        """Whether what should be a view of `base` is known to be a copy."""
        return False
