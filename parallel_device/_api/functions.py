"""User functions on every device: `run_async`, `op`, and the calls for use inside such functions."""

import functools
import operator
from collections.abc import Callable
from typing import Any, overload

from .._dispatch.results import flush_graph_async, wait_step_async
from .._dispatch.value import Request, Value
from .._ir.trees import flatten
from .._ir.types import Args, Function, Kwargs
from .._runtime.call_sites import call_site
from .._runtime.event_loops import wait_in_turn
from .._runtime.slot import Slot, current
from .._tensor.handle import DeviceCore, Handle
from .._tensor.pending import PendingOp, function_op


async def _start_in_turn(device: DeviceCore, op: Request) -> PendingOp:
    """Dispatch `op` once the in-flight limits allow, and return its handle. If cancelled, nothing is dispatched."""
    dispatcher, site = device._dispatcher, call_site()

    def attempt() -> list[Value] | None:
        return dispatcher.try_dispatch(op, site)

    (value,) = await wait_in_turn(id(dispatcher), attempt, (dispatcher.changed,))
    return PendingOp(device, op, value)


async def run_async(device: DeviceCore, fn: Function, args: Args, kwargs: Kwargs) -> Any:
    """Run `fn` on each device and await its result. Cancelling cancels the op."""
    dispatcher = device._dispatcher
    await flush_graph_async(dispatcher)
    pending = await _start_in_turn(device, function_op(device, fn, args, kwargs, None, is_joined=True))
    try:
        await wait_step_async(dispatcher, pending._step)
    except BaseException:
        if not pending.done():
            pending.cancel()
        raise
    return pending.join()


@overload
def op(fn: Function, *, outputs: int = 1) -> Function: ...


@overload
def op(*, outputs: int = 1) -> Callable[[Function], Function]: ...


def op(fn: Function | None = None, *, outputs: int = 1) -> Function:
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
    def wrapper(*args: object, **kwargs: object) -> Any:
        tensor = next((leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, Handle)), None)
        if tensor is None:
            return fn(*args, **kwargs)
        device = tensor._device
        request = function_op(device, fn, args, kwargs, outputs, is_joined=False)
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
    """Inside a function: the position of the device that it is running on. Does not wait."""
    return running_slot("device_index()").index


def device_count() -> int:
    """Inside a function: the number of devices. Does not wait."""
    return len(running_slot("device_count()").slots)


def check_cancelled() -> None:
    """Inside a function: raise `CancelledError` if its op was cancelled or failed on another device. Does not wait."""
    running_slot("check_cancelled()").step.check_cancelled()
