"""Dispatch of a user's function on every device, for ``start``, ``run`` and ``op``."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from .._dispatch.results import wait_for_results, wait_step_async
from .._dispatch.value import Request, Value
from .._ir.metadata import describe
from .._ir.program import Instruction
from .._ir.trees import flatten
from .._ir.types import Function, Kwargs
from .._ops.callables import name_of
from .._ops.quantities import unit_of
from .._ops.user_functions import Bundle, HostOperand, Invoke, NumberOperand
from .._runtime.buffer_pool import retrying_pure
from .._runtime.step import Storage
from .handle import DeviceCore, Handle
from .operands import Capture, host_array, is_array_like


def function_op(
    device: DeviceCore, fn: Function, args: Sequence[object], kwargs: Kwargs, outputs: int | None, *, is_joined: bool
) -> Request:
    """The request that calls `fn` on each device, with its host arguments snapshotted."""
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
            storage = Storage([array] * dispatcher.count)
            storage.snapshot_bytes = array.nbytes
            leaves[position] = HostOperand(capture.add(Value(storage, describe(storage.parts), True)).position)
    count = outputs or 1
    instruction = Instruction(Invoke(fn, structure, leaves, outputs), (), {})
    op = Request(name_of(fn), instruction, capture.values, [None] * count, [False] * count)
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
        """The op's number in dispatch order. Does not wait."""
        return self._step.id

    def done(self) -> bool:
        """Whether the op has finished, with a result or an error. Never waits."""
        return self._step.done

    def cancel(self) -> None:
        """Cancel the components that have not started, or are blocked in a collective or a queue. Does not wait."""
        self._device._dispatcher.cancel([self._step])

    def join(self, timeout: float | None = None) -> Any:
        """Wait, and return the tree that the function returned, with its arrays and numbers packed into tensors."""
        dispatcher = self._device._dispatcher
        dispatcher.check_caller()
        if (value := self._value) is not None:
            wait_for_results(dispatcher, [value.storage], timeout)
            outputs = self._unbundle(value.storage.parts)
            result = value.storage.parts[0].structure.unflatten(map(self._device._wrap, outputs))
            if dispatcher.locked(self._keep, result) and (op := self._recorded) is not None:
                self._recorded = None
                for recorder in op.recorders:
                    recorder._record(op, outputs)
        return self._result

    async def join_async(self) -> Any:
        """Await the result of `join`. Cancelling ends the wait and leaves the op running."""
        await wait_step_async(self._device._dispatcher, self._step)
        return self.join()

    def _unbundle(self, bundles: Sequence[Bundle]) -> list[Value]:
        values = []
        for parts in zip(*(bundle.leaves for bundle in bundles)):
            storage = Storage(list(parts))
            storage.holds = int(self._recorded is not None)
            values.append(Value(storage, describe(parts), self._replicated))
        return values

    def _keep(self, result: object) -> bool:
        """Store the result, and return whether this call was the first, so threads that join at once get the same."""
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
    """Dispatch `fn` and return its `PendingOp`. A built-in one is pure: replicated inputs give replicated results."""
    op = function_op(device, fn, args, kwargs, None, is_joined=is_joined)
    op.is_builtin = cast(Invoke, op.instruction.function).is_builtin = is_builtin
    (value,) = device._dispatcher.dispatch(op)
    return PendingOp(device, op, value, is_builtin and all(each.replicated for each in op.inputs))
