"""Users' functions on every device: ``start``, ``run``, ``op``, and the calls for use inside them."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from .._dispatch.results import wait_cells, wait_step_async
from .._dispatch.value import Request, Value
from .._ops.call import name_of
from .._ops.functions import Bundle, HostOperand, Invoke, NumberOperand
from .._ops.retry import retrying_pure
from .._program.program import Instruction
from .._program.spec import describe
from .._program.trees import flatten
from .._program.types import Function, Kwargs
from .._program.units import unit_of
from .._runtime.step import Cell
from .handle import DeviceCore, Handle
from .operands import Capture, host_array, is_array_like


def function_op(
    device: DeviceCore, fn: Function, args: Sequence[object], kwargs: Kwargs, outputs: int | None, *, is_joined: bool
) -> Request:
    if not callable(fn):
        raise TypeError(f"The first argument must be a function to call on each device: got {type(fn).__name__}.")
    capture = Capture(device)
    dispatcher = capture.dispatcher
    leaves, structure = flatten((tuple(args), kwargs))
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Handle):
            leaves[position] = NumberOperand(capture(leaf).position) if leaf._is_weak else capture(leaf)
        elif isinstance(leaf, np.void):  # Unlike other scalars, it is a view.
            leaves[position] = leaf.copy()
        elif is_array_like(leaf) and not callable(leaf):
            if unit_of(leaf):  # The function gets a snapshot of the quantity itself.
                leaves[position] = copy.deepcopy(leaf)
                continue
            array = retrying_pure(host_array(leaf).copy, "K")
            cell = Cell([array] * dispatcher.count)
            cell.snapshot_bytes = array.nbytes
            leaves[position] = HostOperand(capture.add(Value(cell, describe(cell.parts), True)).position)
    count = outputs or 1
    op = Request(
        name_of(fn),
        Instruction(Invoke(fn, structure, leaves, outputs), (), {}),
        capture.values,
        [None] * count,
        [False] * count,
    )
    op.on_retire = (partial(dispatcher.queues.function_ended, is_joined),)
    op.is_awaited, op.is_joined = outputs is not None, is_joined
    return op


class PendingOp:
    """A function that was started on every device. Nothing has to join it."""

    def __init__(self, device: DeviceCore, op: Request, value: Value, replicated: bool = False) -> None:
        self._device = device
        self._value: Value | None = value
        self._step = op.step
        self._replicated = replicated
        self._recorded = op if op.recorders else None
        self._result: Any = None

    @property
    def step_id(self) -> int:
        """The op's number in dispatch order."""
        return self._step.id

    def done(self) -> bool:
        """Whether it has finished, with a result or an error. Never waits."""
        return self._step.done

    def cancel(self) -> None:
        """Cancel the components that have not started, or are blocked in a collective or a queue. Does not wait."""
        self._device._dispatcher.cancel([self._step])

    def join(self, timeout: float | None = None) -> Any:
        """Wait, and return the tree that the function returned, with its arrays and numbers packed into tensors."""
        dispatcher = self._device._dispatcher
        dispatcher.check_caller()
        if (value := self._value) is not None:
            wait_cells(dispatcher, [value.cell], timeout)
            outputs = self._unbundle(value.cell.parts)
            result = value.cell.parts[0].structure.unflatten(map(self._device._wrap, outputs))
            if dispatcher.locked(self._keep, result) and (op := self._recorded) is not None:
                self._recorded = None
                for recorder in op.recorders:
                    recorder._record(op, outputs)
        return self._result

    async def join_async(self) -> Any:
        """`join` as a checkpoint. Cancelling ends the wait and leaves the op running."""
        await wait_step_async(self._device._dispatcher, self._step)
        return self.join()

    def _unbundle(self, bundles: Sequence[Bundle]) -> list[Value]:
        values = []
        for parts in zip(*(bundle.leaves for bundle in bundles)):
            cell = Cell(list(parts))
            cell.holds = int(self._recorded is not None)
            values.append(Value(cell, describe(parts), self._replicated))
        return values

    def _keep(self, result: object) -> bool:
        """Of two threads that join at once, the first decides the tensors that both get."""
        if is_first := self._value is not None:
            self._result, self._value = result, None
        return is_first

    def __repr__(self) -> str:
        return f"<PendingOp {self._step.name}, step {self.step_id}, {'done' if self.done() else 'unfinished'}>"


def start(
    device: DeviceCore,
    fn: Function,
    args: Sequence[object],
    kwargs: Kwargs,
    *,
    is_joined: bool = True,
    is_builtin: bool = False,
) -> PendingOp:
    """Dispatch a function. A built-in one is pure, so replicated inputs give replicated results."""
    op = function_op(device, fn, args, kwargs, None, is_joined=is_joined)
    op.is_builtin = cast(Invoke, op.instruction.function).is_builtin = is_builtin
    (value,) = device._dispatcher.dispatch(op)
    return PendingOp(device, op, value, is_builtin and all(each.replicated for each in op.inputs))
