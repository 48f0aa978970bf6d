"""The client's side of a Dask device.

Each slot has two threads here. The sender takes everything from the slot's inbox, in order, and has one
call to the agent outstanding at a time, so nothing overtakes. The listener polls for finished steps.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import threading
import time
import uuid
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import cloudpickle
import distributed
import numpy as np
from distributed.actor import ProxyRPC

from .._dispatch.dispatcher import Dispatcher
from .._dispatch.queues import Row
from .._ops.functions import Bundle
from .._program.program import Path
from .._program.spec import Form, form_of
from .._runtime.device import Device
from .._runtime.step import Cell, Step, Unplaced
from .._runtime.waiting import Waiters, wait_for, wake
from .._status import DeadlineExceededError, DeviceClosedError, DeviceLostError
from .cpu import CpuDevice
from .dask_agent import ERRSTATE_KEYS, Agent
from .dask_wire import Laid, Remark, call_agent, pack_error, pack_kernel, unpack_error

_CHECK_SECONDS = 0.2
_ANSWER_SECONDS = 3.0
"""A worker that has missed a collective's deadline, and then does not answer for this long, counts as lost."""
_START_SECONDS = 60.0


class DaskDevice(CpuDevice):
    """One worker of a Dask cluster."""

    _is_remote = True

    def __init__(self, client: distributed.Client, address: str) -> None:
        self.client: Any = client
        self.address = address
        self.name = f"dask:{address}"

    def __repr__(self) -> str:
        return f"<Device {self.name}>"

    def _can_pair_with(self, peer: Device) -> bool:
        return isinstance(peer, DaskDevice) and peer.client is self.client

    def _connect(self, dispatcher: Dispatcher, fusion: str, timeout: float | None) -> list["RemoteWorker"]:
        addresses = [device.address for device in dispatcher.devices]  # type: ignore[attr-defined]
        if gone := set(addresses) - set(self.client.nthreads()):
            raise DeviceLostError(f"{', '.join(sorted(gone))} has left the cluster. Call devices(client) again.")
        keys = [f"parallel-device-{uuid.uuid4().hex}" for _ in addresses]
        actors = [
            self.client.submit(Agent, index, addresses, keys, fusion, timeout, key=key, workers=[address], actor=True)
            for index, (address, key) in enumerate(zip(addresses, keys))
        ]
        for address, actor in zip(addresses, actors):
            try:
                error = actor.exception(_START_SECONDS)  # distributed.wait would need a default client.
            except TimeoutError:
                raise DeviceLostError(f"dask:{address} did not start within {_START_SECONDS} s.") from None
            if error is not None:
                error.add_note(f"Raised while starting dask:{address}. Is parallel_device installed there?")
                raise error
        return [RemoteWorker(dispatcher, index, actor) for index, actor in enumerate(actors)]


class RemotePart:
    """A component that is on a worker. Dropping this frees it there."""

    def __init__(self, inbox: SimpleQueue[Any], key: int, form: Form | None = None) -> None:
        self._inbox = inbox
        self.key = key
        if form is not None:
            self.describe(form)

    def describe(self, form: Form) -> None:
        self.shape, self.dtype, self.strides, self._is_scalar = form

    def __del__(self) -> None:
        self._inbox.put(("free", self.key))


class RemoteWorker:
    def __init__(self, dispatcher: Dispatcher, index: int, actor: Any) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.count = 0
        """Kernels compiled on the worker."""
        self._dispatcher = dispatcher
        self._index = index
        self._device: Any = dispatcher.devices[index]
        self._actor = actor
        self._keys = itertools.count()
        self._lock = threading.RLock()
        """Orders reports, and guards the two fields below."""
        self._sent: deque[Step] = deque()
        self._loss: str | None = None
        self._is_loss_known = False
        self._has_stopped = False
        self._replied: Waiters = set()
        self._errstates: dict[tuple[Any, ...], tuple[str, ...]] = {}
        self._threads = [
            threading.Thread(target=target, name=f"parallel_device {self._device.name}", daemon=True)
            for target in (self._send_all, self._listen)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self.inbox.put(None)
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        self._actor.release()

    def unreported_loss(self) -> DeviceLostError | None:
        """The error, once, for a worker that was lost while no op was there to fail."""
        is_news, self._is_loss_known = not self._is_loss_known, self._loss is not None
        return DeviceLostError(self._loss) if is_news and self._loss is not None else None

    def _call(self, method: str, content: Any = None, timeout: float = float("inf")) -> Any:
        client, address, key = self._device.client, self._device.address, str(self._actor.key)

        async def call() -> Any:
            proxy: Any = ProxyRPC
            connection = client.rpc(address) if client.direct_to_workers else proxy(client.scheduler, address)
            return await call_agent(connection, key, method, content)

        deadline = time.monotonic() + timeout
        if self._loss is not None or client.status != "running":
            raise ConnectionError("the Dask client is closed")
        future = asyncio.run_coroutine_threadsafe(call(), client.loop.asyncio_loop)
        while not concurrent.futures.wait([future], _CHECK_SECONDS).done:
            if self._loss is not None or self._actor.status != "finished" or time.monotonic() > deadline:
                future.cancel()
                raise ConnectionError("it does not answer")
        return future.result()

    def _lose(self, cause: BaseException, excused: Step | None = None) -> None:
        """Fail every step that the worker has not finished. That cancels them on the others, which frees those."""
        with self._lock:
            self._loss = self._loss or (
                f"{self._device.name} was lost ({str(cause) or type(cause).__name__}), with its components. "
                "Open a new ParallelDevice on devices(client), and load a checkpoint."
            )
            while self._sent:
                step = self._sent.popleft()
                if step is not excused:
                    step.fail(self._index, DeviceLostError(self._loss))
                self._is_loss_known = True
                self._dispatcher.report(self._index, [step], time.perf_counter())
        wake(self._replied)

    def read(self, parts: Sequence[tuple[Any, Path]]) -> list[Any]:
        if not parts:
            return []
        reply: list[Any] = []
        self.inbox.put(("read", [(part.key, path) for part, path in parts], reply))
        if not wait_for(lambda: reply or self._loss or self._has_stopped, (self._replied,)) or not reply:
            if self._has_stopped:
                raise DeviceClosedError(
                    "This tensor was on a cluster, and its device is closed. Gather before closing."
                )
            self._is_loss_known = True
            raise DeviceLostError(self._loss)
        return reply[0]  # type: ignore[no-any-return]

    def _send_all(self) -> None:
        while self._send_some():
            pass
        with contextlib.suppress(Exception):
            self._call("stop", timeout=_ANSWER_SECONDS)
        self._has_stopped = True
        self._lose(ConnectionError("closed"))

    def _send_some(self) -> bool:
        items = [self.inbox.get()]
        while not self.inbox.empty():
            items.append(self.inbox.get())
        steps = [step for item in items if type(item) is list for step in item]
        with self._lock:
            self._sent += steps
        try:
            replies = [item[2] for item in items if type(item) is tuple and item[0] == "read"]
            if messages := self._encode(items, steps[-1].id if steps else 0):
                for reply, arrays in zip(replies, self._call("receive", messages)):
                    reply.append(arrays)
                    wake(self._replied)
        except Exception as error:
            self._lose(error)
        return None not in items

    def _encode(self, items: list[Any], last_id: int) -> list[Any]:
        messages: list[Any] = []
        passing: dict[Cell, int] = {}
        for item in items:
            if type(item) is list:
                messages.append(("steps", [self._encode_step(step, last_id, passing, messages) for step in item]))
            elif item is not None and item[0] == "answer" and item[2] is not None:
                structure, parts = item[2]
                messages.append(
                    ("answer", None, (structure, [(self._key(cell, {}, messages), path) for cell, path in parts]))
                )
            elif item is not None:
                messages.append(item[:2] if item[0] == "read" else item)
        return messages

    def _key(self, cell: Cell, passing: dict[Cell, int], messages: list[Any]) -> int:
        """The worker's name for a cell. Data that is still on the host is sent first."""
        if cell in passing:
            return passing[cell]
        part = cell.parts[self._index]
        if type(part) is not RemotePart:
            data = part.host if type(part) is Unplaced else part
            form = form_of(data) if hasattr(data, "shape") else None
            part = cell.parts[self._index] = RemotePart(self.inbox, next(self._keys), form)
            messages.append(("put", part.key, Laid(data) if isinstance(data, np.ndarray) else data))
        return part.key

    def _encode_step(self, step: Step, last_id: int, passing: dict[Cell, int], messages: list[Any]) -> tuple[Any, ...]:
        step.on_abort = self._cancel_everywhere
        inputs, claims, kernel = [], [], None
        if not step.is_doomed():
            try:
                kernel = pack_kernel(step.kernel)
            except Exception as error:
                error.add_note(f"{step.name} and its arguments must be picklable to run on a cluster.")
                step.fail(self._index, error)
            else:
                inputs = [(self._key(cell, passing, messages), path) for cell, path in step.inputs]
                claims = [(self._key(cell, passing, messages), cell.moved_to is not None) for cell in step.claims]
        outputs = []
        for cell in step.outputs:
            outputs.append((key := next(self._keys), is_kept := cell.is_needed_after(last_id)))
            if is_kept:
                cell.parts[self._index] = RemotePart(self.inbox, key)
            else:
                passing[cell] = key
        settings: Any = step.context.copy().run(np.geterr)
        modes = tuple(settings.values())
        if modes not in self._errstates:  # A callback cannot travel, so the modes that use one warn instead.
            self._errstates[modes] = tuple(
                "warn" if settings[k] in ("call", "log") else settings[k] for k in ERRSTATE_KEYS
            )
        is_described = any(spec is None or not spec.laid_out for spec in step.specs) or bool(step.claims)
        errstate = self._errstates[modes]
        return (
            step.id,
            step.name,
            kernel,
            inputs,
            outputs,
            step.specs,
            claims,
            step.targets,
            step.small,
            errstate,
            is_described,
        )

    def _cancel_everywhere(self, step: Step) -> None:
        for worker in self._dispatcher.workers:
            worker.inbox.put(("cancel", step.id))

    def _listen(self) -> None:
        try:
            while self._hear(*self._call("poll")):
                pass
        except Exception as error:
            self._lose(error)

    def _hear(self, news: list[Any], compiled: int) -> bool:
        self.count = compiled
        for kind, *content in news:
            if kind == "stopped":
                return False
            if kind == "request":
                threading.Thread(target=self._serve, args=content, daemon=True).start()
            else:
                with self._lock:
                    if self._loss is None:
                        self._finish(*content)
        return True

    def _finish(self, count: int, seconds: float, is_fused: bool, remarks: dict[int, Remark]) -> None:
        steps = list(itertools.islice(self._sent, count))
        for step in steps:
            step.fused |= is_fused
            if step.id in remarks:
                self._note(step, remarks[step.id])
        for _ in steps:
            self._sent.popleft()
        self._dispatcher.report(self._index, steps, time.perf_counter() - seconds)

    def _note(self, step: Step, remark: Remark) -> None:
        dispatcher, index = self._dispatcher, self._index
        peers = [each for each in dispatcher.workers if isinstance(each, RemoteWorker) and each is not self]
        behind = [each for each in peers if dispatcher.progress[each._index] < step.id]
        if remark.error is not None:
            step.fail(index, error := unpack_error(remark.error))
            for worker in behind if isinstance(error, DeadlineExceededError) else ():
                threading.Thread(target=worker._probe, args=(step,), daemon=True).start()
        elif remark.is_aborted:
            step.abort()
        else:
            if step.outlines is not None and remark.outline is not None:
                step.outlines[index] = remark.outline
            for cell, result in zip(step.outputs, remark.results):
                if type(result) is Bundle:
                    cell.parts[index] = result._replace(
                        leaves=[RemotePart(self.inbox, *leaf) for leaf in result.leaves]
                    )
                elif result is not None and cell.parts[index] is not None:
                    cell.parts[index].describe(result)
            for worker in behind if step.is_function else ():
                worker.inbox.put(("left", step.id, index, remark.rounds))

    def _probe(self, step: Step) -> None:
        """A worker that is stopped, and not just slow, would keep the step from ever retiring."""
        try:
            self._call("receive", [], _ANSWER_SECONDS)
        except Exception as error:
            self._lose(error, excused=step)

    def _serve(self, name: str, verb: str, timeout: float | None, *item: Any) -> None:
        """Use a queue on behalf of a function that is running on the worker."""
        answer = None
        try:
            lanes = self._dispatcher.queues.lanes(name)
            with self._lock:
                step = self._sent[0]
            if verb == "close":
                lanes.close_lane(step, self._index)
            elif verb == "put":
                structure = cloudpickle.loads(item[0])
                lanes.put_entry(step, self._index, structure, [Unplaced(part) for part in item[1]], timeout)
            elif type(got := lanes.get_entry(step, self._index, timeout)) is Row:
                answer = got.structure, [(value.cell, value.path) for value in got.values]
            else:
                answer = got.structure, [(Cell([part] * self._dispatcher.count), ()) for part in got.parts]
        except Exception as error:
            self.inbox.put(("answer", pack_error(error), None))
        else:
            self.inbox.put(("answer", None, answer))


def devices_of(client: distributed.Client) -> list[Device]:
    if not isinstance(client, distributed.Client) or client.asynchronous:
        raise TypeError(f"devices takes a distributed.Client that is not asynchronous: got {client!r}.")
    addresses = sorted(client.nthreads())  # type: ignore[no-untyped-call]
    if not addresses:
        raise ValueError("The cluster has no workers yet. Call client.wait_for_workers(n) first.")
    return [DaskDevice(client, address) for address in addresses]
