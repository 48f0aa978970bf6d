"""Users' functions on every device: ``start``, ``run``, ``op``, and the calls for use inside them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from .._dispatch.dispatcher import call_site
from .._dispatch.results import wait_cells, wait_step_async
from .._dispatch.value import Op, Value
from .._ops.call import name_of
from .._ops.functions import HostOperand, Invoke
from .._ops.spec import describe
from .._ops.trees import flatten
from .._runtime.step import Cell, Site, Slot, current
from .._runtime.waiting import locked, wait_for_async
from .handle import Handle
from .operands import Capture, host_array, is_array_like

if TYPE_CHECKING:
    from .device import ParallelDevice


def _function_op(
    device: "ParallelDevice", fn: Callable[..., Any], args: Any, kwargs: Any, outputs: int | None, *, is_joined: bool
) -> Op:
    if not callable(fn):
        raise TypeError(f"The first argument must be a function to call on each device: got {type(fn).__name__}.")
    capture = Capture(device)
    dispatcher = capture.dispatcher
    leaves, structure = flatten((tuple(args), kwargs))
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Handle):
            leaves[position] = capture(leaf)
        elif isinstance(leaf, np.void):  # Unlike other scalars, it is a view.
            leaves[position] = leaf.copy()
        elif is_array_like(leaf) and not callable(leaf):
            array = host_array(leaf).copy("K")
            cell = Cell([array] * dispatcher.count)
            cell.snapshot_bytes = array.nbytes
            leaves[position] = HostOperand(capture.add(Value(cell, describe(cell.parts), True)).position)
    count = outputs or 1
    op = Op(name_of(fn), Invoke(fn, structure, leaves, outputs), capture.values, [None] * count, [False] * count)
    op.on_retire = (functools.partial(dispatcher.queues.function_ended, is_joined=is_joined),)
    op.is_awaited = outputs is not None
    return op


class PendingOp:
    """A function that was started on every device. Nothing has to join it."""

    def __init__(self, device: "ParallelDevice", op: Op, value: Value, replicated: bool = False) -> None:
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
            if locked(dispatcher.lock, self._keep, result) and (op := self._recorded) is not None:
                self._recorded = None
                for recorder in op.recorders:
                    recorder._record(op, outputs)
        return self._result

    async def join_async(self) -> Any:
        """`join` as a trio checkpoint. Cancelling ends the wait and leaves the op running."""
        await wait_step_async(self._device._dispatcher, self._step)
        return self.join()

    def _unbundle(self, bundles: Sequence[Any]) -> list[Value]:
        values = []
        for parts in zip(*(bundle.leaves for bundle in bundles)):
            cell = Cell(list(parts))
            cell.holds = int(self._recorded is not None)
            values.append(Value(cell, describe(parts), self._replicated))
        return values

    def _keep(self, result: Any) -> bool:
        """Of two threads that join at once, the first decides the tensors that both get."""
        if is_first := self._value is not None:
            self._result, self._value = result, None
        return is_first

    def __repr__(self) -> str:
        return f"<PendingOp {self._step.name}, step {self.step_id}, {'done' if self.done() else 'unfinished'}>"


def start(
    device: "ParallelDevice", fn: Any, args: Any, kwargs: Any, *, is_joined: bool = True, is_builtin: bool = False
) -> PendingOp:
    """Dispatch a function. A built-in one is pure, so replicated inputs give replicated results."""
    op = _function_op(device, fn, args, kwargs, None, is_joined=is_joined)
    op.is_builtin = is_builtin
    (value,) = device._dispatcher.dispatch(op)
    return PendingOp(device, op, value, is_builtin and all(each.replicated for each in op.inputs))


async def _start_in_turn(device: "ParallelDevice", op: Op, site: Site) -> PendingOp:
    import trio

    dispatcher = device._dispatcher
    outputs: list[Value] = []

    def attempt() -> list[Value]:
        outputs.extend(dispatcher.try_dispatch(op, site) or ())
        return outputs

    if device._turns is None:
        device._turns = trio.lowlevel.RunVar("turn")
    turn = device._turns.get(None)
    if turn is None:
        device._turns.set(turn := trio.Lock())
    await trio.lowlevel.checkpoint_if_cancelled()
    if turn.locked() or not attempt():
        async with turn:  # Tasks go in order, and only the first is woken by each op that retires.
            await wait_for_async(attempt, dispatcher.changed)
    return PendingOp(device, op, outputs[0])


async def run_async(device: "ParallelDevice", fn: Any, args: Any, kwargs: Any) -> Any:
    pending = await _start_in_turn(device, _function_op(device, fn, args, kwargs, None, is_joined=True), call_site())
    try:
        await wait_step_async(device._dispatcher, pending._step)
    except BaseException:
        pending.cancel()
        raise
    return pending.join()


@overload
def op(fn: Callable[..., Any], *, outputs: int = 1) -> Callable[..., Any]: ...
@overload
def op(*, outputs: int = 1) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def op(fn: Callable[..., Any] | None = None, *, outputs: int = 1) -> Callable[..., Any]:
    """Wrap a function of arrays as an op that runs on each component and does not wait.

    `fn` returns one array, or a tuple of `outputs` arrays. With no tensor among its arguments, the op just
    calls `fn`. As a decorator, write ``@op`` or ``@op(outputs=2)``.
    """
    if operator.index(outputs) < 1:
        raise ValueError(f"outputs must be at least 1: got {outputs}. For a function with no result, use dev.start().")
    if fn is None:
        return functools.partial(op, outputs=outputs)
    if not callable(fn):
        raise TypeError(f"op wraps a function: got {type(fn).__name__}.")

    @functools.wraps(fn, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tensor = next((leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, Handle)), None)
        if tensor is None:
            return fn(*args, **kwargs)
        device = tensor._device
        request = _function_op(device, fn, args, kwargs, outputs, is_joined=False)
        request.wrapper = wrapper
        results = tuple(map(device._wrap, device._dispatcher.dispatch(request)))
        return results if outputs > 1 else results[0]

    return wrapper


def running_slot(caller: str) -> Slot:
    """The slot whose function is running on this thread."""
    slot = current.slot
    if slot is None:
        raise RuntimeError(f"{caller} works only inside a function that was given to dev.run(), dev.start() or op().")
    return slot


def device_index() -> int:
    """Inside a function: the position of the device that it is running on."""
    return running_slot("device_index()").index


def device_count() -> int:
    """Inside a function: the number of devices."""
    return len(running_slot("device_count()").devices)


def check_cancelled() -> None:
    """Inside a function: raise `CancelledError` if its op has been cancelled, or has failed on another device."""
    running_slot("check_cancelled()").step.check_cancelled()
