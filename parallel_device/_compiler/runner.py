"""Runs one slot's steps, fusing those that it can. The caller holds the slot's execution mutex."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._ops.call import Call
from .._ops.functions import outline_of
from .._ops.ownership import is_exclusive
from .._program.layout import dense_strides, empty_as
from .._runtime.step import Slot, Step
from .compiled import Compiler
from .execute import Execution
from .group import SMALLEST, Group, is_elementwise
from .pool import Pool

Finish = Callable[[list[Step]], None]


class StepRunner:
    def __init__(self, slot: Slot, pool: Pool, *, fuses: bool, compiler: Compiler | None) -> None:
        self._slot = slot
        self._pool = pool
        self._fuses = fuses and (slot.device._holds_numpy or slot.device._fuses)
        self._compiler = compiler

    def rest(self) -> None:
        self._pool.clear()

    def run(self, steps: list[Step], finish: Finish) -> None:
        start = 0
        while start < len(steps):
            step = steps[start]
            if self._fuses and not step.small and is_elementwise(step):
                start = self._run_group(steps, start, finish)
            else:
                self._run_alone(step)
                finish([step])
                start += 1

    def _run_alone(self, step: Step) -> None:
        try:
            if step.is_doomed():
                step.abort()  # A peer that saw good inputs may be waiting for this device in a collective.
            else:
                step.context.copy().run(self.compute, step)  # Two threads cannot enter one context.
        except BaseException as error:
            step.fail(self._slot.index, error)

    def compute(self, step: Step) -> None:
        slot = self._slot
        slot.step, index = step, slot.index
        if step.claims:
            step.kernel(slot, self._inputs_of_write(step))
            results: Any = [cell.parts[index] for cell in step.outputs]
        else:
            arrays = [slot.fetch(cell, path) for cell, path in step.inputs]
            results = (not step.small and self._pooled_product(step, arrays)) or step.kernel(slot, arrays)
            if len(results) != len(step.outputs):
                raise ValueError(f"{step.name} gave {len(results)} results where {len(step.outputs)} were expected.")
        if not slot.device._holds_numpy:
            slot.device.synchronize(getattr(results[0], "leaves", results))
        for cell, result in zip(step.outputs, results):
            cell.parts[index] = result
        if step.outlines is not None:
            step.outlines[index] = outline_of(results)

    def _pooled_product(self, step: Step, arrays: list[Any]) -> list[Any] | None:
        """A large matrix product, made in a pooled buffer."""
        call, spec = step.kernel, step.specs[0] if step.specs else None
        if type(call) is not Call or call.function is not np.matmul or call.kwargs or spec is None:
            return None
        shape, dtype, strides, _ = spec.forms[self._slot.index]
        is_plain = len(shape) == 2 and strides == dense_strides(shape, dtype.itemsize)
        if not (self._fuses and self._slot.device._holds_numpy and is_plain and shape[0] * shape[1] >= SMALLEST):
            return None
        first, second = (arrays[operand.position] for operand in call.args)
        return [np.matmul(first, second, out=self._pool.allocate(shape, dtype))]

    def _claim(self, step: Step) -> None:
        """Give each output of a write the buffer of the cell that it replaces, or a copy if that can be seen."""
        slot, index = self._slot, self._slot.index
        for old, new in zip(step.claims, step.outputs):
            if new.parts[index] is not None:
                continue
            slot.fetch(old, ())
            is_spent = old.moved_to is not None
            if is_spent and slot.device._views_keep_base and is_exclusive(old.parts, index, self._pool.holds):
                new.parts[index] = old.parts[index]
            elif slot.device._holds_numpy:
                source = np.asarray(old.parts[index])
                new.parts[index] = empty_as(source, self._pool.allocate)
                new.parts[index][...] = source
            else:
                new.parts[index] = np.copy(old.parts[index])
            if is_spent:
                old.parts[index] = None

    def _inputs_of_write(self, step: Step) -> list[Any]:
        """Inputs that share a written cell see the new buffer, so overlap is as NumPy would find it."""
        self._claim(step)
        slot, replaced = self._slot, dict(zip(step.claims, step.outputs))
        arrays = [slot.fetch(replaced.get(cell, cell), path) for cell, path in step.inputs]
        for position in step.targets:
            cell, path = step.inputs[position]
            is_checked = path and slot.device._holds_numpy and arrays[position].size
            if is_checked and not np.may_share_memory(arrays[position], replaced[cell].parts[slot.index]):
                raise ValueError(
                    f"{step.name} cannot write through this view: in the memory layout that its base has on this "
                    "device, it would be a copy. Write to the base instead."
                )
        return arrays

    def _run_group(self, steps: list[Step], start: int, finish: Finish) -> int:
        """Run the steps from `start` that fuse, or just that one. Returns where to go on."""
        ran: set[Step] = set()
        end, succeeded = self._fuse(steps, start, ran)
        if succeeded:
            finish(steps[start:end])
            return end
        for step in steps[start:end]:  # Request by op, every error and warning comes from where NumPy's would.
            if step not in ran:
                self._run_alone(step)
            finish([step])
        return end

    def _follow(self, steps: list[Step], start: int) -> tuple[Group, int] | None:
        """The group that another slot found here, and its end. Slots plan in turn, under the GIL, so this adds up."""
        if (pattern := steps[start].pattern) is None or not self._slot.device._holds_numpy:
            return None
        end = start + len(pattern.steps) + (pattern.reduction is not None)
        if end > len(steps) or any(step.aborted for step in steps[start:end]):
            return None
        try:
            group = pattern.follow(self._slot)
        except Exception:  # The step that takes the view will raise this again.
            return None
        return None if group is None else (group, end)

    def _gather(self, steps: list[Step], start: int, ran: set[Step]) -> tuple[Group, int]:
        """Find a group, and its end. Small independent steps among its own are run ahead of it, and added to `ran`."""
        group, end = Group(self._slot), start
        while end < len(steps) and group.target is None and group.reduction is None:
            step = steps[end]
            if step.is_doomed():
                break
            if step.small and not step.claims and not group.depends_on(step):
                self._run_alone(step)
                ran.add(step)
            elif is_elementwise(step):
                if not group.add(step, self._claim):
                    break
            elif group.reduced_by(step) is not None and self._slot.device._holds_numpy:
                group.reduction = step
            else:
                break
            end += 1
        if group.nodes and group.target is None and not ran and self._slot.device._holds_numpy:
            steps[start].pattern = group.pattern()
        return group, end

    def _fuse(self, steps: list[Step], start: int, ran: set[Step]) -> tuple[int, bool]:
        """Try a group. Returns its end, and whether its results are in."""
        group, end = self._follow(steps, start) or self._gather(steps, start, ran)
        if not group.nodes:
            return start + 1, False
        try:
            if not self._slot.device._holds_numpy:
                return end, self._fuse_on_device(group)
            execution = Execution(group, self._pool.allocate)
            if not execution.is_possible:
                group.reduction, end = None, end - 1
                del execution
                execution = Execution(group, self._pool.allocate)
            if not execution.run(self._compiler, self._slot.index):
                return end, False
        except Exception:
            return end, False
        self._store(group, execution.results, execution.reduction)
        return end, True

    def _fuse_on_device(self, group: Group) -> bool:
        plan, device = group.plan(), self._slot.device
        results = device._run_fused(plan, group.operands, group.shape)
        if results is not None:
            device.synchronize(results)
            self._store(group, dict(zip(plan.kept, results)), None)
        return results is not None

    def _store(self, group: Group, results: dict[int, Any], reduction: Any) -> None:
        for node, result in results.items():
            if not group.steps[node].claims:
                group.steps[node].outputs[0].parts[self._slot.index] = result
        if group.reduction is not None:
            group.reduction.outputs[0].parts[self._slot.index] = reduction
        members = [*group.steps, *filter(None, [group.reduction])]
        for step in members if len(members) > 1 else ():
            step.fused = True
