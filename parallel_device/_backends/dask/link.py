"""The client's link to one agent.

It has two threads. The sender takes everything from the slot's inbox, in order, and has one
call to the agent outstanding at a time, so nothing overtakes. The listener polls for finished steps.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import cloudpickle
import numpy as np

from ..._dispatch.dispatcher import Dispatcher
from ..._dispatch.queues import Row
from ..._ops.functions import Bundle
from ..._program.program import Instruction, Path
from ..._program.spec import Form, form_of
from ..._program.types import Component
from ..._runtime.batch import Batch
from ..._runtime.slot import Routine
from ..._runtime.step import Cell, Step, Unplaced
from ..._runtime.waiting import Waiters, wait_for, wake
from ..._status import DeadlineExceededError, DeviceClosedError, DeviceLostError
from .agent import ERRSTATE_KEYS
from .recordings import Sent
from .wire import Laid, Order, Packed, Remark, Route, call_agent, pack_error, portable, unpack_error

_CHECK_SECONDS = 0.2
_ANSWER_SECONDS = 3.0
"""A worker that has missed a collective's deadline, and then does not answer for this long, counts as lost."""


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


class Link:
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
        self._recordings = Sent(self.inbox)
        self._lock = threading.RLock()
        """Orders reports, and guards the two fields below."""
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

    def _lose(self, cause: BaseException, excused: Step | None = None) -> None:
        """Fail every step that the worker has not finished. That cancels them on the others, which frees those."""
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
        self._lose(ConnectionError("closed"))

    def _send_some(self) -> bool:
        items = [self.inbox.get()]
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
            self._lose(error)
        return None not in items

    def _encode(self, items: list[Any]) -> list[Any]:
        messages: list[Any] = []
        for item in items:
            if type(item) is Batch:
                messages.append(("run", *self._order(item, messages)))
            elif item is not None and item[0] == "answer" and item[2] is not None:
                structure, parts = item[2]
                messages.append(
                    ("answer", None, (structure, [(self._key(cell, messages), path) for cell, path in parts]))
                )
            elif item is not None:
                messages.append(item[:2] if item[0] == "read" else item)
        return messages

    def _key(self, cell: Cell, messages: list[Any]) -> int | None:
        """The worker's name for a cell. Data that is still on the host is sent first."""
        if (part := cell.parts[self._index]) is None:
            return None
        if type(part) is not RemotePart:
            data = part.host if type(part) is Unplaced else part
            form = form_of(data) if hasattr(data, "shape") else None
            part = cell.parts[self._index] = RemotePart(self.inbox, next(self._keys), form)
            messages.append(("put", part.key, Laid(data) if isinstance(data, np.ndarray) else data))
        return part.key

    def _order(self, batch: Batch, messages: list[Any]) -> Order:
        program, sources, _ = batch.bind()
        order, last_id = Order([], [], {}, []), batch.work[-1][0].id
        for source in sources:
            if isinstance(source, tuple):
                key = None if source[0].is_doomed() else self._key(source[0], messages)
                order.sources.append((key, source[1], source[0].is_needed_after(last_id)))
            else:
                order.sources.append(source)
        for (step, _, _), line in zip(batch.work, program.lines):
            step.on_abort = self._cancel_everywhere
            order.lines.append((None if step.is_doomed() else self._pack(step, line.instruction, messages), *line[1:]))
            is_described = step.outlines is not None
            for register, cell in zip(line.results, step.outputs):
                if register in program.kept:
                    key = order.kept[register] = next(self._keys)
                    cell.parts[self._index] = RemotePart(self.inbox, key)
                    is_described |= not cell.is_foretold
            modes: Any = step.context.copy().run(np.geterr)
            errstate = tuple(map(portable(modes).__getitem__, ERRSTATE_KEYS))
            order.steps.append((step.id, step.name, step.site, errstate, is_described))
        return order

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
            while self._hear(*self._call("poll")):
                pass
        except Exception as error:
            self._lose(error)

    def _hear(self, news: list[Any], compiled: int) -> bool:
        self.kernels_compiled = compiled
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
        behind = [link for link in self._links if link is not self and dispatcher.progress[link._index] < step.id]
        is_function = step.id in self._functions
        self._functions.discard(step.id)
        if remark.error is not None:
            step.fail(index, error := unpack_error(remark.error))
            for link in behind if isinstance(error, DeadlineExceededError) else ():
                threading.Thread(target=link._probe, args=(step,), daemon=True).start()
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
            for link in behind if is_function else ():
                link.inbox.put(("left", step.id, index, remark.rounds))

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
