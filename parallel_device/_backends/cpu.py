"""CPU devices, whose components are NumPy's own arrays."""

from collections.abc import Callable, Sequence

import numpy as np

from .._compiler.kernel import Kernel, Outcome
from .._ops.call import as_component
from .._ops.record import op_of
from .._program.layout import empty_as, read_only
from .._program.program import Instruction
from .._program.spec import Spec
from .._program.types import Args, Array, Component, Function, Kwargs
from .._runtime.batch import Batch
from .._runtime.device import Device
from .._runtime.exceptions import caught
from .._runtime.slot import Routine
from .._runtime.waiting import locked
from .local import LocalBackend, run_batch
from .slot import LocalSlot

_POOLED_PRODUCT = 2**14


class CpuSlot(LocalSlot):
    fuses = True
    fuses_only_maps = False

    def __init__(self, name: str) -> None:
        self.name = name

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def from_peer(self, array: Component, peer: Device) -> Array:
        return np.asarray(peer.to_host(array))

    def adopt(self, result: object) -> Component:
        return as_component(result)

    def lend(self, array: Component) -> Component:
        return read_only(array)

    def apply(self, instruction: Instruction, operands: list[Component]) -> Sequence[Component]:
        function = instruction.function
        if not (instruction.targets or isinstance(function, Routine) or op_of(function).infer):
            # Little is known of the function, so it gets arrays that it cannot change.
            operands = [read_only(each) if isinstance(each, np.ndarray) else each for each in operands]
        return super().apply(instruction, operands)

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> Component:
        if function is np.matmul and not kwargs and all(type(each) is np.ndarray and each.ndim == 2 for each in args):
            shape, dtype = (len(args[0]), args[1].shape[1]), np.result_type(*args)
            if shape[0] * shape[1] >= _POOLED_PRODUCT and dtype.kind in "fc":
                kwargs = {"out": self.allocate(shape, dtype)}
        return function(*args, **kwargs)

    def launch(self, kernel: Kernel, registers: list[Component], heeds: Callable[[set[str]], bool]) -> Outcome:
        return self.engine.launch(kernel, registers, heeds)

    def writable(self, registers: list[Component], base: int, is_spent: bool) -> Component:
        if is_spent and self.engine.is_exclusive(registers, base):
            return registers[base]
        copy = empty_as(np.asarray(registers[base]), self.allocate)
        copy[...] = registers[base]
        return copy

    def is_detached(self, view: Component, base: Component) -> bool:
        return bool(view.size) and not np.may_share_memory(view, base)


class CpuBackend(LocalBackend):
    """Every slot is a CPU of this process."""

    runs_inline = True

    def run_here(self, batch: Batch) -> None:
        step, instruction, _ = batch.work[0]
        if (at_once := getattr(instruction.function, "at_once", None)) is None:
            for slot, thread in zip(self.slots, self.threads):
                locked(thread.execution_mutex, run_batch, slot, self.home, batch, Exception)
        elif (error := caught(Exception, at_once, step)) is not None:
            step.fail(0, error)

    def snapshot(self, array: Array, copy: bool) -> Array:
        return array.copy("K") if copy else array

    def placed(self, array: Array) -> Component:
        return array

    def trusted(self, spec: Spec) -> Spec:
        return spec
