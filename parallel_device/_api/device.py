"""ParallelDevice: the public interface to a dispatcher and its workers."""

import contextlib
import math
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from .._backends.registry import backend_for
from .._dispatch import results, trace_hook
from .._dispatch.back_pressure import BackPressure
from .._dispatch.backend import Options
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.lifecycle import Anchor, Lifecycle
from .._dispatch.monitor import Profile
from .._dispatch.value import Value
from .._runtime import event_loops
from .._runtime.device import Device
from .._runtime.exceptions import add_note
from .._runtime.imports import import_on_use
from .._runtime.slot import label
from .._status import Status, check_choice
from .._tensor.handle import DeviceCore
from .._tensor.operands import host_value
from .._tensor.reference import Reference
from .._tensor.tensor import ParallelTensor

if TYPE_CHECKING:
    import json

    from .._numpy.namespace import Namespace
    from .._numpy.random.per_device import Generator, spawn
    from .._tensor import pending
    from .._tensor.array import Array
    from .._tensor.pending import PendingOp
    from . import functions, placement
    from .prefetch import Prefetcher
    from .queues import Queue
else:
    import_on_use(globals(), "", "json")
    import_on_use(globals(), ".._numpy.namespace", "Namespace")
    import_on_use(globals(), ".._numpy.random.per_device", "Generator spawn")
    import_on_use(globals(), ".._tensor", "pending")
    import_on_use(globals(), ".", "functions placement")
    import_on_use(globals(), ".prefetch", "Prefetcher")
    import_on_use(globals(), ".queues", "Queue")

Tree = dict[Any, Any] | tuple[Any, ...] | list[Any]
"""For type hints: the arguments that may give a tree of results. Any other is one array, and gives one tensor."""

FUSION_MODES = ("auto", "blocked", "off")

opened: "weakref.WeakValueDictionary[int, ParallelDevice]" = weakref.WeakValueDictionary()
"""The live devices in the order of opening, keyed by the id of their dispatcher."""

_new_tensor = partial(ParallelTensor.__new__, ParallelTensor)


def _limit(name: str, value: object, kind: type = numbers.Integral) -> float:
    """The argument `value`, checked to be a positive number of this kind. `None` gives infinity."""
    if value is None:
        return math.inf
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(f"{name} must be {'an integer' if kind is numbers.Integral else 'a number'}: got {value!r}.")
    if not value > 0:  # type: ignore[operator]
        raise ValueError(f"{name} must be positive: got {value}.")
    return value  # type: ignore[return-value]


def _raise(status: Status) -> None:
    if status.error is not None:
        raise status.error


class ParallelDevice(DeviceCore):
    """Several devices that run the same NumPy program, each on its own data and its own worker thread.

    Args:
        devices: `None` for one CPU device per usable core; a count; or names such as ``"cpu:0"`` and
            ``"cuda:1"``, `Device` objects and other ParallelDevices. A name may repeat.
        is_async: If false, every op finishes, or raises, before it returns.
        fusion: ``"auto"``, ``"blocked"`` (no compiled kernels) or ``"off"``. It changes speed, not results.
        in_flight_limit: Dispatch waits while this many ops are unfinished. `None` for no limit.
        in_flight_bytes: It also waits while unfinished ops hold this many bytes of host snapshots.
        collective_timeout: Seconds that a device waits for its peers in a collective.
        prompt_errors: If true, an op that can fail on its data raises at the call, so ``try`` works as in NumPy.
    """

    def __init__(
        self,
        devices: "int | str | Device | ParallelDevice | Iterable[str | Device | ParallelDevice] | None" = None,
        *,
        is_async: bool = True,
        fusion: str = "auto",
        in_flight_limit: int | None = 1024,
        in_flight_bytes: int | None = 2**30,
        collective_timeout: float | None = None,
        prompt_errors: bool = False,
    ) -> None:
        check_choice("fusion", fusion, FUSION_MODES)
        op_limit = _limit("in_flight_limit", in_flight_limit)
        byte_limit = _limit("in_flight_bytes", in_flight_bytes, numbers.Real)
        _limit("collective_timeout", collective_timeout, numbers.Real)
        backend = backend_for(devices, ParallelDevice, Options(fusion, collective_timeout))
        self._dispatcher = dispatcher = Dispatcher(
            backend, BackPressure(op_limit, byte_limit), is_async=bool(is_async), is_prompt=bool(prompt_errors)
        )
        self._names = tuple(slot.name for slot in backend.slots)
        is_nested = any(slot.holds_tensors for slot in backend.slots)
        self._splits = len(backend.slots) > 1 and not backend.runs_inline and not is_nested
        self._assigning = threading.RLock()
        # These refer to the device, which must be freed, and so closed, as soon as it is dropped.
        self._namespace: Callable[[], Namespace | None] = lambda: None
        self._queues: weakref.WeakValueDictionary[str, Queue] = weakref.WeakValueDictionary()
        self._lifecycle = Lifecycle(dispatcher)
        self._anchor = Anchor(self._lifecycle)
        try:
            self._lifecycle.open()
            opened[id(dispatcher)] = self
        except BaseException:  # The traceback may keep this object for long.
            self._lifecycle.abandon()
            raise

    _tensor_type = ParallelTensor
    _entered_in: event_loops.Loop | None = None
    """The event loop of the last ``async with``."""

    def _wrap(self, value: Value) -> ParallelTensor:
        tensor = _new_tensor()
        tensor._device = self
        tensor._ref = Reference(value)
        return tensor

    @property
    def devices(self) -> tuple[str, ...]:
        """The name of each device. Does not wait."""
        return self._names

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"ParallelDevice({list(self._names)})"

    def __reduce__(self) -> Any:
        raise TypeError("A ParallelDevice cannot be pickled or copied. Pass its tensors to functions as arguments.")

    @property
    def device_ids(self) -> ParallelTensor:
        """A 0-d tensor that holds `i` on device `i`. Does not wait."""
        self._dispatcher.check_open()
        return self._wrap(host_value(self._dispatcher, list(np.arange(len(self))), replicated=False))

    @property
    def numpy(self) -> Any:
        """NumPy's namespace, with creation functions that make replicated tensors on this device. Does not wait."""

        def cached() -> "Namespace":
            if (namespace := self._namespace()) is None:
                self._namespace = weakref.ref(namespace := Namespace(self))
            return namespace

        return self._dispatcher.locked(cached)

    def default_rng(self, seed: Any = None) -> "Generator":
        """A generator whose device `i` draws from ``default_rng(SeedSequence(seed).spawn(n)[i])``. Does not wait."""
        trace_hook.refuse("A generator cannot be made")
        return Generator(self, spawn(seed, len(self)))

    @overload
    def pack(self, components: Iterable[Tree], *, copy: bool = True) -> Any: ...
    @overload
    def pack(self, components: Iterable[object], *, copy: bool = True) -> ParallelTensor: ...
    def pack(self, components: Iterable[Any], *, copy: bool = True) -> Any:
        """A tensor from one array per device, or a tree of tensors from one tree per device. Does not wait.

        Shapes may differ, and dtypes may not. With ``copy=False`` the memory is borrowed: leave it unchanged.
        """
        return placement.pack(self, components, copy)

    @overload
    def shard(self, x: Tree, axis: int = 0, *, copy: bool = True) -> Any: ...
    @overload
    def shard(self, x: object, axis: int = 0, *, copy: bool = True) -> ParallelTensor: ...
    def shard(self, x: Any, axis: int = 0, *, copy: bool = True) -> Any:
        """``np.array_split`` of an array, or of each in a tree, over the devices. Does not wait."""
        return placement.map_leaves(self, x, lambda leaf: placement.shard(self, leaf, axis, copy))

    @overload
    def replicate(self, x: Tree, *, copy: bool = True) -> Any: ...
    @overload
    def replicate(self, x: object, *, copy: bool = True) -> ParallelTensor: ...
    def replicate(self, x: Any, *, copy: bool = True) -> Any:
        """The same array, or tree of arrays, on every device. Does not wait."""
        return placement.map_leaves(self, x, lambda leaf: placement.replicate(self, leaf, copy))

    def join(self, parts: ParallelTensor, axis: int = 0) -> "Array":
        """The `Array` that is the components concatenated. Devices that share no memory keep them where they lie.

        Waits only if their shapes are not known yet.
        """
        return placement.join(self, parts, axis)  # type: ignore[no-any-return]

    def unpack(self, x: Any) -> list[Any]:
        """Wait for `x`, and return its components, or one tree per device. They are read-only and never change."""
        return placement.unpack(self, x)

    @overload
    def gather(self, x: ParallelTensor, axis: int = 0) -> np.ndarray[Any, Any]: ...
    @overload
    def gather(self, x: Any, axis: int = 0) -> Any: ...
    def gather(self, x: Any, axis: int = 0) -> Any:
        """Wait for `x`, and join its components in a new NumPy array. A replicated tensor gives its one value."""
        return placement.gather(self, x, axis)

    def start(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "PendingOp":
        """Call `fn` on each device's worker, with components in place of tensors. Returns a handle without waiting."""
        return pending.start(self, fn, args, kwargs, is_joined=False)

    @overload
    def run(self, fn: Callable[..., None], /, *args: Any, **kwargs: Any) -> None: ...
    @overload
    def run(self, fn: Callable[..., Tree], /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def run(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> ParallelTensor: ...
    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` on each device as `start` does, wait, and return its results as tensors."""
        return pending.start(self, fn, args, kwargs).join()

    async def run_async(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The async version of `run`. It awaits its turn at the in-flight limits. Cancelling cancels the op."""
        return await functions.run_async(self, fn, args, kwargs)

    def wait_status(self, timeout: float | None = None) -> Status:
        """Wait for the ops dispatched so far. Returns the preferred unreported error, or the timeout, as a status."""
        return results.wait_status(self._dispatcher, timeout)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the ops dispatched so far, and raise the preferred error that has not been reported."""
        _raise(self.wait_status(timeout))

    async def wait_async(self) -> None:
        """The async version of `wait`. Cancelling ends the wait and leaves the ops running."""
        await results.flush_graph_async(self._dispatcher)
        step, through = results.last_step(self._dispatcher)
        await results.wait_step_async(self._dispatcher, step)
        _raise(results.status_after_waiting(self._dispatcher, through))

    def close(self) -> None:
        """Close the queues, wait, raise as `wait` does, and stop the workers. Closing twice is fine."""
        _raise(self._lifecycle.close())

    async def aclose(self) -> None:
        """The async version of `close`. Cancelling cancels the unfinished ops, and the device still closes."""
        _raise(await self._lifecycle.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        _leave(error, self._lifecycle.close(cancel=error is not None))

    async def __aenter__(self) -> Self:
        self._entered_in = event_loops.running_loop()
        return self

    async def __aexit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            await self.aclose()
        elif event_loops.is_cancellation(error):
            self._lifecycle.close_soon(cancel=True)
        elif kind is GeneratorExit and event_loops.running_loop() != self._entered_in:
            self._lifecycle.abandon()  # The task's loop has gone, and this is its finaliser.
        else:
            with event_loops.lasting_cancellation():  # The body's exception propagates.
                _leave(error, await self._lifecycle.aclose(cancel=True))

    def queue(self, name: str, capacity: int = 16) -> "Queue":
        """The FIFO queue of this name, with one lane per device. The first call sets its capacity. Does not wait."""
        if not isinstance(name, str):
            raise TypeError(f"A queue's name must be a string: got {name!r}.")
        limit = _limit("capacity", capacity)

        def named() -> "Queue":
            if name not in self._dispatcher.queues:
                self._dispatcher.check_open()
            lanes = self._dispatcher.queues.named(name, limit)
            return self._queues.setdefault(name, Queue(self, name, lanes))

        return self._dispatcher.locked(named)

    def prefetch(self, batches: Iterable[Any], depth: int = 2, axis: int = 0) -> "Prefetcher":
        """An iterator over `batches`, sharded, that reads up to `depth` ahead in the background.

        This call does not wait. Iterating, with ``for`` or ``async for``, waits for each batch.
        """
        self._dispatcher.check_open()
        if _limit("depth", depth) == math.inf:
            raise TypeError("depth must be an integer: got None.")
        return Prefetcher(self, batches, depth, axis)

    def stats(self) -> dict[str, Any]:
        """A dict of counters since the device was opened. Does not wait."""
        dispatcher = self._dispatcher
        return dispatcher.locked(
            lambda: {
                "ops_dispatched": dispatcher.last_id,
                "ops_failed": dispatcher.monitor.ops_failed,
                "ops_in_flight": len(dispatcher.in_flight),
                "ops_fused": dispatcher.monitor.ops_fused + dispatcher.graph.ops_fused,
                "ops_on_host": dispatcher.monitor.ops_on_host,
                "ops_gathered": dispatcher.monitor.ops_gathered,
                **dispatcher.backend.counters(),
                "busy_seconds": [
                    own + dispatcher.monitor.shared_seconds + dispatcher.graph.busy_seconds
                    for own in dispatcher.monitor.busy_seconds
                ],
                "queue_depth": [
                    min(dispatcher.last_id - done, len(dispatcher.in_flight)) for done in dispatcher.progress
                ],
            },
        )

    @contextlib.contextmanager
    def profile(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Write the ops of the block to `path` as a Chrome trace, which Perfetto opens. Waits on exit."""
        dispatcher = self._dispatcher
        with open(path, "w", encoding="utf-8") as file:  # A bad path should fail before the work, not after it.
            spans = Profile(dispatcher.last_id)
            try:
                dispatcher.locked(dispatcher.monitor.profiles.append, spans)
                dispatcher.locked(dispatcher.review_eager)
                yield
                results.wait_step(dispatcher, results.last_step(dispatcher)[0])
            finally:
                dispatcher.locked(dispatcher.monitor.profiles.remove, spans)
                dispatcher.locked(dispatcher.review_eager)
                json.dump(spans.as_json([label(dispatcher.backend.slots, index) for index in range(len(self))]), file)


def _leave(body_error: BaseException | None, status: Status) -> None:
    """End a ``with`` block: raise the device's error, or add it as a note to the exception that the body raised."""
    if body_error is None:
        _raise(status)
    elif status.error is not None and status.error is not body_error:
        place = f" on {status.device}" if status.device else ""
        add_note(body_error, f"{status.op} had also failed{place}: {type(status.error).__name__}: {status.message}")
