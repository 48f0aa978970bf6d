"""The client's link to one agent.

The sender thread owns the slot's inbox. It takes items in order, and has one call to the agent outstanding at a time,
so nothing overtakes. The listener thread polls for finished steps. A lock guards the steps in flight, which both use.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import numpy as np

from ..._dispatch.dispatcher import Dispatcher
from ..._dispatch.queues import Row
from ..._ir.metadata import ArrayMeta, meta_of
from ..._ir.program import Instruction, Path
from ..._ir.types import Component
from ..._ops.user_functions import Bundle
from ..._runtime.batch import Batch
from ..._runtime.call_sites import portable
from ..._runtime.slot import Routine
from ..._runtime.step import Step, Storage, Unplaced
from ..._runtime.waiting import Waiters, wait_for, wake
from ..._status import DeadlineExceededError, DeviceClosedError, DeviceLostError
from .agent import ERRSTATE_KEYS
from .recordings import SentRecordings
from .wire import BatchMessage, Packed, Route, StepReport, WithLayout, call_agent, pack_error, unpack_error

_CHECK_SECONDS = 0.2
_FREEING_SECONDS = 0.05
"""Messages that only free components wait this long to go with others."""
_ANSWER_SECONDS = 3.0
"""A worker that has missed a collective's deadline, and then does not answer for this long, counts as lost."""


class RemotePart:
    """A component that is on a worker. Dropping this frees it there."""

    def __init__(self, inbox: SimpleQueue[Any], key: int, meta: ArrayMeta | None = None) -> None:
        self._inbox = inbox
        self.key = key
        if meta is not None:
            self.describe(meta)

    def describe(self, meta: ArrayMeta) -> None:
        self.shape, self.dtype, self.strides, self._is_scalar = meta

    def __del__(self) -> None:
        self._inbox.put(("free", self.key))


class Link:
    """Sends one slot's batches to its agent, and reports the finished steps to the dispatcher."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        links: list["Link"],
        index: int,
        client: Any,
        address: str,
        actor: Any,
        hold: Any,
        memory_advice: str,
    ) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.kernels_compiled = 0
        self._dispatcher = dispatcher
        self._links = links
        self._index = index
        self._client = client
        self._address = address
        self._route = Route(client, address)
        self._actor = actor
        self._hold = hold
        self._memory_advice = memory_advice
        self._keys = itertools.count()
        self._recordings = SentRecordings(self.inbox)
        self._lock = threading.RLock()
        """Orders reports, and guards `_sent` and `_loss`."""
        self._sent: deque[Step] = deque()
        self._loss: str | None = None
        self._is_loss_known = False
        self._has_stopped = False
        self._replied: Waiters = set()
        self._functions: set[int] = set()
        self._threads = [
            threading.Thread(target=target, name=f"parallel_device dask:{self._address}", daemon=True)
            for target in (self._send_all, self._listen)
        ]
        for thread in self._threads:
            thread.start()

    def join(self) -> None:
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def unreported_loss(self) -> DeviceLostError | None:
        """The error, once, for a worker that was lost while no op was there to fail."""
        is_news, self._is_loss_known = not self._is_loss_known, self._loss is not None
        return DeviceLostError(self._loss) if is_news and self._loss is not None else None

    def _call(self, method: str, content: Any = None, timeout: float = float("inf")) -> Any:
        client = self._client
        deadline = time.monotonic() + timeout
        if self._loss is not None or client.status != "running":
            raise ConnectionError("the Dask client is closed")
        call = call_agent(self._route, str(self._actor.key), method, content)
        future = asyncio.run_coroutine_threadsafe(call, client.loop.asyncio_loop)
        while not concurrent.futures.wait([future], _CHECK_SECONDS).done:
            if self._loss is not None or self._actor.status != "finished" or time.monotonic() > deadline:
                future.cancel()
                raise ConnectionError("it does not answer")
        return future.result()

    def _mark_lost(self, cause: BaseException, excused: Step | None = None) -> None:
        """Fail every step that the worker has not finished. That cancels them on the other workers, freeing those."""
        with self._lock:
            self._loss = self._loss or (
                f"dask:{self._address} was lost ({str(cause) or type(cause).__name__}), with its components. "
                f"Open a new ParallelDevice on devices(client), and load a checkpoint.{self._memory_advice}"
            )
            while self._sent:
                step = self._sent.popleft()
                if step is not excused:
                    step.fail(self._index, DeviceLostError(self._loss))
                self._is_loss_known = True
                self._dispatcher.report(self._index, [step], time.perf_counter())
            # The scheduler would wait for the worker to come back and run them again, and so never be idle.
            self._actor.release()
            self._hold.release()
        wake(self._replied)

    def read(self, parts: Sequence[tuple[RemotePart, Path]]) -> list[Component]:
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
        self._mark_lost(ConnectionError("closed"))

    def _send_some(self) -> bool:
        """Wait for items in the inbox, and send them all in one call. Returns False once told to stop."""
        items = [self.inbox.get()]
        deadline = time.monotonic() + _FREEING_SECONDS
        with contextlib.suppress(Empty):
            while type(items[-1]) is tuple and items[-1][0] == "free":
                items.append(self.inbox.get(timeout=max(deadline - time.monotonic(), 0)))
        while not self.inbox.empty():
            items.append(self.inbox.get())
        steps = [step for item in items if type(item) is Batch for step, _, _ in item.work]
        with self._lock:
            self._sent += steps
        try:
            replies = [item[2] for item in items if type(item) is tuple and item[0] == "read"]
            if messages := self._encode(items):
                for reply, arrays in zip(replies, self._call("receive", messages)):
                    reply.append(arrays)
                    wake(self._replied)
        except Exception as error:
            self._mark_lost(error)
        return None not in items

    def _encode(self, items: list[Any]) -> list[Any]:
        messages: list[Any] = []
        for item in items:
            if type(item) is Batch:
                messages.append(("run", *self._encode_batch(item, messages)))
            elif item is not None and item[0] == "answer" and item[2] is not None:
                structure, parts = item[2]
                keys = [(self._key(storage, messages), path) for storage, path in parts]
                messages.append(("answer", None, (structure, keys)))
            elif item is not None:
                messages.append(item[:2] if item[0] == "read" else item)
        return messages

    def _key(self, storage: Storage, messages: list[Any]) -> int | None:
        """The worker's key for a storage. Data that is still on the host is added to `messages`, to go first."""
        if (part := storage.parts[self._index]) is None:
            return None
        if type(part) is not RemotePart:
            data = part.host if type(part) is Unplaced else part
            meta = meta_of(data) if hasattr(data, "shape") else None
            part = storage.parts[self._index] = RemotePart(self.inbox, next(self._keys), meta)
            messages.append(("put", part.key, WithLayout(data) if isinstance(data, np.ndarray) else data))
        return part.key

    def _encode_batch(self, batch: Batch, messages: list[Any]) -> BatchMessage:
        program, sources, _ = batch.bind()
        message, last_id = BatchMessage([], [], {}, []), batch.work[-1][0].id
        for source in sources:
            if isinstance(source, tuple):
                key = None if source[0].is_doomed() else self._key(source[0], messages)
                message.sources.append((key, source[1], source[0].is_needed_after(last_id)))
            else:
                message.sources.append(source)
        for (step, _, _), node in zip(batch.work, program.nodes):
            step.on_abort = self._cancel_everywhere
            packed = None if step.is_doomed() else self._pack(step, node.instruction, messages)
            message.nodes.append((packed, *node[1:]))
            is_described = step.result_types is not None
            for register, storage in zip(node.results, step.outputs):
                if register in program.kept:
                    key = message.kept[register] = next(self._keys)
                    storage.parts[self._index] = RemotePart(self.inbox, key)
                    is_described |= not storage.is_inferred
            modes: Any = step.context.copy().run(np.geterr)
            errstate = tuple(map(portable(modes).__getitem__, ERRSTATE_KEYS))
            message.steps.append((step.id, step.name, step.site, errstate, is_described))
        return message

    def _pack(self, step: Step, instruction: Instruction, messages: list[Any]) -> Packed | None:
        if isinstance(instruction.function, Routine) and instruction.function.is_function:
            self._functions.add(step.id)
        try:
            return self._recordings.pack(instruction, messages)
        except Exception as error:
            error.add_note(f"{step.name} and its arguments must be picklable to run on a cluster.")
            step.fail(self._index, error)
            return None

    def _cancel_everywhere(self, step: Step) -> None:
        for link in self._links:
            link.inbox.put(("cancel", step.id))

    def _listen(self) -> None:
        try:
            while self._handle_events(*self._call("poll")):
                pass
        except Exception as error:
            self._mark_lost(error)

    def _handle_events(self, events: list[Any], compiled: int) -> bool:
        self.kernels_compiled = compiled
        for kind, *content in events:
            if kind == "stopped":
                return False
            if kind == "request":
                threading.Thread(target=self._serve, args=content, daemon=True).start()
            else:
                with self._lock:
                    if self._loss is None:
                        self._finish(*content)
        return True

    def _finish(self, count: int, seconds: float, is_fused: bool, reports: dict[int, StepReport]) -> None:
        steps = list(itertools.islice(self._sent, count))
        for step in steps:
            step.fused |= is_fused
            if step.id in reports:
                self._apply_report(step, reports[step.id])
        for _ in steps:
            self._sent.popleft()
        self._dispatcher.report(self._index, steps, time.perf_counter() - seconds)

    def _apply_report(self, step: Step, report: StepReport) -> None:
        dispatcher, index = self._dispatcher, self._index
        behind = [link for link in self._links if link is not self and dispatcher.progress[link._index] < step.id]
        is_function = step.id in self._functions
        self._functions.discard(step.id)
        if report.error is not None:
            step.fail(index, error := unpack_error(report.error))
            for link in behind if isinstance(error, DeadlineExceededError) else ():
                threading.Thread(target=link._probe, args=(step,), daemon=True).start()
        elif report.is_aborted:
            step.abort()
        else:
            if step.result_types is not None and report.result_type is not None:
                step.result_types[index] = report.result_type
            for storage, result in zip(step.outputs, report.results):
                if type(result) is Bundle:
                    storage.parts[index] = result._replace(
                        leaves=[RemotePart(self.inbox, *leaf) for leaf in result.leaves]
                    )
                elif result is not None and storage.parts[index] is not None:
                    storage.parts[index].describe(result)
            for link in behind if is_function else ():
                link.inbox.put(("left", step.id, index, report.rounds))

    def _probe(self, step: Step) -> None:
        """Mark the worker lost unless it answers: one that is stopped, not just slow, would never retire the step."""
        try:
            self._call("receive", [], _ANSWER_SECONDS)
        except Exception as error:
            self._mark_lost(error, excused=step)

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
            elif isinstance(got := lanes.get_entry(step, self._index, timeout), Row):
                answer = got.structure, [(value.storage, value.path) for value in got.values]
            else:
                answer = got.structure, [(Storage([part] * self._dispatcher.count), ()) for part in got.parts]
        except Exception as error:
            self.inbox.put(("answer", pack_error(error), None))
        else:
            self.inbox.put(("answer", None, answer))
