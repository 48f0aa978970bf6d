"""The one loop that runs every program. The caller holds the slot's execution mutex, or has a slot of its own.

What differs between runs is in their `Observer`: where results go, and what an error does.
"""

from collections.abc import Callable, Sequence
from functools import partial

from .._compiler.kernel import Kernel, Outcome, ReductionCluster, Stage
from .._compiler.launch.flags import collecting, reports_flags
from .._compiler.schedule import Stages, with_lifetimes
from .._ir.program import Node, Program, follow
from .._ir.types import Component
from .._ops.callables import name_of
from .._runtime.fallback import warn_of_bug
from .local_slot import LocalSlot


class Observer:
    """Follows one run of a program. With this base class, the first error ends the run. Nodes are given by number."""

    def __init__(self, slot: LocalSlot) -> None:
        self.slot = slot

    def can_run(self, stage: Stage) -> bool:
        """False for a node to skip, or for a kernel whose nodes must be looked at one by one."""
        return True

    def guard(self, node: int, work: Callable[..., None], *args: object) -> None:
        """Call ``work(*args)`` on behalf of a node, which then owns its warnings and errors."""
        work(*args)

    def size_of(self, node: int, operands: Sequence[Component]) -> int:
        """The elements in the largest array of a node."""
        return max([getattr(each, "size", 0) for each in operands], default=0)

    def reports_flags(self, stage: Kernel | ReductionCluster, flags: set[str]) -> bool:
        """Whether a node of a kernel must report one of these floating-point flags."""
        return reports_flags(flags)

    def launch(self, stage: Kernel | ReductionCluster, registers: list[Component]) -> Outcome:
        try:
            return self.slot.launch(stage, registers, partial(self.reports_flags, stage))
        except Exception as error:
            self.guard(stage.nodes[0], warn_of_bug, error)
            return False

    def kernel_failed(self, kernel: Kernel) -> None:
        """Called before a kernel's nodes are run one by one instead."""

    def write_failed(self, node: int, arrays: Sequence[Component]) -> None:
        """Called with what the targets of a write hold, after the write has raised."""

    def finished(self, stage: Stage, is_last: bool) -> None:
        """Called when a stage is over, while its results are still in their registers."""


class Abandoned(Exception):
    """Raised to end a `Speculation`."""


class Speculation(Observer):
    """A run that may be thrown away. It never warns: it is abandoned where another would warn or stop fusing."""

    def __init__(self, slot: LocalSlot, reports_flags: Callable[[set[str]], object]) -> None:
        self.slot, self._reports_flags = slot, reports_flags
        self.fused = 0
        """How many nodes have shared a kernel."""

    def guard(self, node: int, work: Callable[..., None], *args: object) -> None:
        with collecting(flags := set[str]()):
            work(*args)
        if flags and self._reports_flags(flags):
            raise Abandoned

    def reports_flags(self, stage: Kernel | ReductionCluster, flags: set[str]) -> bool:
        return bool(self._reports_flags(flags))

    def kernel_failed(self, kernel: Kernel) -> None:
        raise Abandoned

    def finished(self, stage: Stage, is_last: bool) -> None:
        if not isinstance(stage, int) and len(stage.nodes) > 1:
            self.fused += len(stage.nodes)


def execute(
    program: Program, stages: Stages, registers: list[Component], observer: Observer, kept: frozenset[int]
) -> None:
    """Run a program's stages. Each register that is not `kept` is cleared after its last use."""
    pending = stages[::-1]
    while pending:
        stage, dying = pending.pop()
        if isinstance(stage, int):
            if observer.can_run(stage):
                observer.guard(stage, run_node, observer, stage, program.nodes[stage], registers, dying - kept)
        elif outcome := observer.can_run(stage) and observer.launch(stage, registers):
            if isinstance(stage, ReductionCluster):
                dying = dying.union(*[pending.pop()[1] for _ in range(stage.spared)])
            elif callable(outcome):
                observer.guard(stage.nodes[-1], _report_flags, observer, stage, registers, outcome)
        else:
            if not isinstance(stage, ReductionCluster):
                # Op by op, every error and warning comes from where NumPy's would.
                observer.kernel_failed(stage)
                pending = with_lifetimes(program, [*stage.nodes, *[each for each, _ in reversed(pending)]])[::-1]
            continue
        observer.finished(stage, not pending)
        for register in dying - kept:
            registers[register] = None


def run_node(observer: Observer, number: int, node: Node, registers: list[Component], dying: frozenset[int]) -> None:
    """Make one NumPy call, or run one routine, and set the node's registers. Nothing reads those in `dying` later."""
    slot = observer.slot
    for register, _ in node.operands:
        if isinstance(registers[register], BaseException):  # It could not be fetched, or a write into it broke off.
            raise registers[register]
    if node.instruction.targets:
        results = _write(observer, number, node, registers, dying)
    else:
        operands = [follow(registers[register], path, slot.index) for register, path in node.operands]
        for register, _ in node.operands:
            if register in dying:  # A replay may write into what nothing else holds.
                registers[register] = None
        slot.size = observer.size_of(number, operands)
        results = slot.apply(node.instruction, operands)
    if len(results) != len(node.results):
        name = name_of(node.instruction.function)
        raise ValueError(f"{name} gave {len(results)} results where {len(node.results)} were expected.")
    slot.settle(results)
    for register, result in zip(node.results, results):
        registers[register] = result


def _write(
    observer: Observer, number: int, node: Node, registers: list[Component], dying: frozenset[int]
) -> Sequence[Component]:
    """Run a write and return its arrays. Operands that share one see its new buffer, so they overlap as in NumPy."""
    slot, bases = observer.slot, dict[int, Component]()
    try:
        for base in node.bases:
            bases[base] = slot.writable(registers, base, base in dying)
        operands = [follow(bases.get(each, registers[each]), path, slot.index) for each, path in node.operands]
        for position in node.instruction.targets:
            base, path = node.operands[position]
            if path and slot.is_detached(operands[position], bases[base]):
                raise ValueError(
                    "An op cannot write through this view: in the memory layout that its base has on this device, it "
                    "would be a copy. Write to the base instead."
                )
        slot.size = observer.size_of(number, operands)
        slot.apply(node.instruction, operands)
    except Exception:
        observer.write_failed(number, [bases.get(base, registers[base]) for base in node.bases])
        raise
    return list(bases.values())


def _report_flags(observer: Observer, kernel: Kernel, registers: list[Component], report: Callable[[], None]) -> None:
    """Have NumPy report the flags of a write in place. Its result stands unless that raises."""
    try:
        report()
    except Exception:
        observer.write_failed(kernel.nodes[-1], [registers[kernel.stores[-1]]])
        registers[kernel.stores[-1]] = None
        raise
