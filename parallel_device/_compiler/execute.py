"""Running a fused group on NumPy arrays. The caller holds the slot's execution mutex."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._ops.call import Call
from .._program.layout import dense_strides, order_of
from .._program.spec import Form
from .._program.types import Array
from .blocks import Reducer, any_blocks, coalesce, reducer_for
from .compiled import Compiler
from .group import Group
from .plan import Plan, Schedule, blocked_schedule

BLOCK = 2**17
"""Elements in a block. Smaller ones fit the cache better, but lose more than that to contention for the GIL."""

_FLAG_NAMES = {"divide by zero": "divide", "overflow": "over", "underflow": "under", "invalid value": "invalid"}

Allocate = Callable[..., Array]


def _is_c_ordered(form: Form) -> bool:
    return form.strides == dense_strides(form.shape, form.dtype.itemsize)


def _new(form: Form, allocate: Allocate) -> Array:
    """Memory for a result, laid out as NumPy would."""
    if _is_c_ordered(form):
        return allocate(form.shape, form.dtype)
    order = order_of(form.strides or ())
    return allocate(tuple(form.shape[axis] for axis in order), form.dtype).transpose(np.argsort(order))


class Execution:
    """A group with its memory, ready to run."""

    def __init__(self, group: Group, allocate: Allocate) -> None:
        self._group = group
        self._allocate = allocate
        self.plan = plan = group.plan()
        self.results = {
            node: group.target if group.steps[node].claims else _new(group.forms[node], allocate) for node in plan.kept
        }
        self._order = order_of(group.forms[-1].strides or ())
        self._arrays = dict(self.results)
        for position, operand in enumerate(group.operands):
            if not plan.operands[position].is_scalar:
                is_whole = operand.shape == group.shape
                self._arrays[~position] = operand if is_whole else np.broadcast_to(operand, group.shape)
        self._reducer = None if plan.reduced is None else self._find_reducer(group.forms[plan.reduced])
        if self._reducer is None or not self._reducer.keeps_axes:
            self._arrays = dict(zip(self._arrays, coalesce(list(self._arrays.values()), self._order)))
        self.reduction: Any = None

    @property
    def is_possible(self) -> bool:
        """False if the trailing reduction cannot be done in blocks."""
        return (self._reducer is None) == (self.plan.reduced is None)

    def _find_reducer(self, form: Form) -> Reducer | None:
        assert self._group.reduction is not None
        call = self._group.reduction.kernel
        assert isinstance(call, Call)
        if not _is_c_ordered(form):
            return None
        self._order = tuple(range(len(form.shape)))
        coalesced = coalesce(list(self._arrays.values()), self._order)[0].shape
        return reducer_for(call.function, call.kwargs, form.dtype, form.shape, coalesced, BLOCK)

    def run(self, compiler: Compiler | None, index: int) -> bool:
        """Compute the results. False if the group must be replayed, as when a step heeds a flag that was raised."""
        return self._compute(compiler, index) and (self.reduction is None) == (self._reducer is None)

    def _compute(self, compiler: Compiler | None, index: int) -> bool:
        work = math.prod(self._group.shape) * len(self.plan.nodes)
        is_sum = self._reducer is not None and self._reducer.from_sum is not None
        schedule = compiler and compiler.schedule_for(self.plan, self._arrays, is_sum, work, index)
        if schedule:
            try:
                flags = self._heeded(self._attempt(schedule))
            except OverflowError:  # NumPy can compare with an integer that does not fit the kernel's type.
                flags = {"invalid"}
            # A compiled comparison with NaN raises "invalid" where NumPy's does not.
            if flags != {"invalid"}:
                return not flags
        return not self._heeded(self._attempt(blocked_schedule(self.plan)))

    def _heeded(self, flags: set[str]) -> set[str]:
        """The flags that some step does not ignore."""
        if not flags:
            return flags
        steps = filter(None, [*self._group.steps, self._group.reduction])
        settings = [step.context.copy().run(np.geterr) for step in steps]
        return {flag for flag in flags if any(setting[flag] != "ignore" for setting in settings)}  # type: ignore[literal-required]

    def _attempt(self, schedule: Schedule) -> set[str]:
        """Run every block, and return the floating-point flags that were raised."""
        flags: set[str] = set()
        with np.errstate(all="call", call=lambda name, _: flags.add(_FLAG_NAMES[name])):
            self._run_blocks(schedule, self.plan, flags)
        return flags

    def _run_blocks(self, schedule: Schedule, plan: Plan, flags: set[str]) -> None:
        registers: list[Any] = [None] * len(plan.nodes) + self._group.operands[::-1]
        arrays, reducer = self._arrays.items(), self._reducer
        is_one_call = len(plan.nodes) == 1 and plan.kept and plan.nodes[0].function is not np.where
        if schedule.sums or (reducer is None and (schedule.is_single_pass or is_one_call)):
            for register, array in arrays:
                registers[register] = array
            total: Any = schedule.bind(registers, flags)[0](registers)
            if reducer is not None and reducer.from_sum is not None:
                self.reduction = reducer.from_sum(np.add.reduce(total))
            return
        blocks = any_blocks(next(iter(self._arrays.values())).shape, BLOCK) if reducer is None else reducer.blocks
        largest = max(math.prod(shape) for shape in {block.shape for block in blocks})
        scratch = [self._allocate((largest,), dtype) for dtype in schedule.scratch]
        stages = schedule.bind(registers, flags)
        partials, shaped_as = [], None
        for key, shape in blocks:
            if shape != shaped_as:
                views = [buffer[: math.prod(shape)].reshape(shape) for buffer in scratch]
                for register, place in schedule.placement:
                    registers[register] = views[place]
                shaped_as = shape
            for register, array in arrays:
                registers[register] = array[key]
            for stage in stages:
                stage(registers)
            if reducer is not None:
                partials.append(reducer.partial(registers[plan.reduced or 0]))
        if reducer is not None:
            self.reduction = reducer.combine(partials)
