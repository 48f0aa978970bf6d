"""The worker's side of a Dask device: an actor that feeds an ordinary device thread.

The worker's event loop receives messages, and owns the tables of storages and recordings. The device thread runs
steps, and appends to the outbox, which the client polls. Neither ever blocks the other.
"""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import cloudpickle
import distributed
import numpy as np

from ..._dispatch.queues import Entry
from ..._executor.batch_run import BatchRun
from ..._ir.metadata import meta_of
from ..._ir.program import Instruction, Node, Path, Program, follow
from ..._ir.types import Component, Number
from ..._ops.user_functions import Bundle
from ..._runtime.batch import Binding
from ..._runtime.buffer_pool import TOTAL_BYTES, release_pools
from ..._runtime.step import Step, Storage
from ..._runtime.waiting import Waiters, wait_for, wake
from ..._runtime.worker import Worker
from ..cpu import CpuSlot
from ..local import attach_slots
from .group import RemoteGroup, Transport
from .recordings import WorkerRecordings
from .wire import BatchMessage, Payload, StepReport, WithLayout, pack_error, unpack_error

ERRSTATE_KEYS = ("divide", "over", "under", "invalid")
_POLL_SECONDS = 5.0
_GATHERING_SECONDS = 0.02
"""While more steps are queued, reports wait this long for others. Each poll costs both sides about a millisecond."""
_POOL_SHARE = 1 / 8
"""The most that the buffer pool takes of a worker's memory limit."""
_CROWDED_SHARE = 1 / 2
"""A worker that uses more of its limit keeps nothing for reuse. Dask starts to spill at 0.6, and pauses at 0.8."""
_SKIP = Instruction(int, (), {})


def _no_owner() -> None:
    """The owner of a storage that the client has freed."""


def _raise(error: BaseException) -> None:
    raise error


@functools.cache
def _context(errstate: tuple[str, ...]) -> contextvars.Context:
    context = contextvars.Context()
    context.run(np.seterr, **dict(zip(ERRSTATE_KEYS, errstate)))  # type: ignore[arg-type]
    return context


class _AgentState:
    """The storages, recordings and device thread of one slot on a Dask worker."""

    def __init__(self, index: int, addresses: Sequence[str], keys: Sequence[str], fusion: str, timeout: float | None):
        worker: Any = distributed.get_worker()
        self._index = index
        self._loop = worker.loop.asyncio_loop
        self._storages: dict[int, Storage] = {}
        self._recordings = WorkerRecordings()
        self._own_keys = itertools.count(-1, -1)
        self._steps: dict[int, Step] = {}
        self._outbox: deque[Any] = deque()
        self._has_events = asyncio.Event()
        self._signal_delay = math.inf
        self._answers: deque[Any] = deque()
        self._answered: Waiters = set()
        self.transport = Transport(worker, addresses, keys)
        self.queues = self
        slots = [CpuSlot(f"dask:{address}") for address in addresses]
        self._monitor, self._memory_limit = worker.monitor, worker.memory_manager.memory_limit or math.inf
        pool_bytes = int(min(TOTAL_BYTES, _POOL_SHARE * self._memory_limit))
        self._engine = attach_slots(
            slots, self, partial(RemoteGroup, self.transport, timeout), fusion, pool_bytes=pool_bytes
        )
        self._thread: Worker[tuple[list[Step], Binding]] = Worker(
            slots[index], lambda work: BatchRun(slots[index], *work, BaseException).run(self._report), self._engine.rest
        )
        self._thread.start()

    def receive(self, messages: list[Any]) -> list[Any]:
        """Act on the client's messages, in order. Returns the results of its reads."""
        results = []
        for kind, *content in messages:
            if kind == "run":
                self._thread.inbox.put(self._bind(BatchMessage(*content)))
            elif kind == "put":
                self._storages[content[0]] = self._storage(content[1])
            elif kind == "free" and (storage := self._storages.pop(content[0], None)) is not None:
                storage.owner = _no_owner
            elif kind == "keep":
                self._recordings[content[0]] = content[1]
            elif kind == "forget":
                self._recordings.pop(content[0], None)
            elif kind == "cancel" and (step := self._steps.get(content[0])) is not None:
                step.abort()
            elif kind == "left":
                self.transport.note_return(*content)
            elif kind == "answer":
                self._answers.append(self._resolve_answer(*content))
                wake(self._answered)
            elif kind == "read":
                results.append([self._fetch(key, path) for key, path in content[0]])
        return results

    def _storage(self, part: Component = None) -> Storage:
        parts: Any = {self._index: part}  # Only this device's entry is ever used.
        return Storage(parts)

    def _fetch(self, key: int, path: Path) -> Component:
        return follow(self._storages[key].parts[self._index], path, self._index)

    def _bind(self, message: BatchMessage) -> tuple[list[Step], Binding]:
        """The steps of a batch from the client, and its program bound to this worker's storages."""
        steps, nodes = [], []
        for (step_id, name, site, errstate, is_described), node in zip(message.steps, message.nodes):
            packed, operands, results = node
            steps.append(step := self._steps.setdefault(step_id, Step(step_id, name, site, _context(errstate))))
            step.aborted, step.result_types = packed is None, {} if is_described else None
            step.outputs = [self._storage() for _ in results]
            self._storages.update(
                {message.kept[r]: storage for r, storage in zip(results, step.outputs) if r in message.kept}
            )
            try:
                instruction = _SKIP if packed is None else self._recordings.unpack(packed)
            except Exception as error:
                error.add_note("The function could not be unpickled on the worker. Are its modules installed there?")
                instruction = Instruction(_raise, (error,), {})
            nodes.append(Node(instruction, operands, results))
        sources: list[tuple[Storage, Path] | Number] = []
        for source in message.sources:
            if isinstance(source, tuple):
                key, path, is_needed = source
                storage = self._storage() if key is None else self._storages[key]
                storage.last_use, storage.owner = steps[-1].id, storage.owner if is_needed else _no_owner
                sources.append((storage, path))
            else:
                sources.append(source)
        return steps, Binding(Program(tuple(nodes), len(sources), frozenset(message.kept)), sources)

    def _report(self, index: int, steps: list[Step], began: float) -> None:
        """Tell the client that steps have finished. Runs on the device thread."""
        # The reading that Dask takes twice a second will not do, since one batch can fill the pool.
        if self._monitor.get_process_memory() > _CROWDED_SHARE * self._memory_limit:
            release_pools()
        reports = {}
        for step in steps:
            rounds = self.transport.finish(step.id)
            if step.result_types is not None and not step.aborted:
                self._check_structure(step)
            if step.aborted or step.result_types is not None:
                error = step.errors.get(index)
                results = None if step.aborted else [self._describe(storage.parts[index]) for storage in step.outputs]
                result_type = None if results is None else (step.result_types or {}).get(index)
                reports[step.id] = StepReport(
                    results is None, error and pack_error(error), result_type, results, rounds
                )
            del self._steps[step.id]
            step.errors = {}
            step.forget_arguments()
        event = "finished", len(steps), time.perf_counter() - began, any(step.fused for step in steps), reports
        self._publish(*event, delay=_GATHERING_SECONDS if self._steps and not reports else 0.0)

    def _check_structure(self, step: Step) -> None:
        """Fail a step whose result tree cannot be pickled, before it fails the poll that all steps share."""
        try:
            if type(part := step.outputs[0].parts[self._index]) is Bundle:
                cloudpickle.dumps(part.structure)
        except Exception as error:
            error.add_note(f"The keys and classes of the tree that {step.name} returns must be picklable.")
            step.fail(self._index, error)

    def _describe(self, part: Any) -> Any:
        """A result's metadata for the client. Each leaf of a tree is also stored, under a new key."""
        if type(part) is not Bundle:
            return None if part is None else meta_of(part)
        keys = [next(self._own_keys) for _ in part.leaves]
        self._storages.update({key: self._storage(leaf) for key, leaf in zip(keys, part.leaves)})
        return Bundle(part.structure, [(key, meta_of(leaf)) for key, leaf in zip(keys, part.leaves)])

    def _publish(self, *event: Any, delay: float = 0.0) -> None:
        self._outbox.append(event)
        if delay < self._signal_delay:
            self._signal_delay = delay
            with contextlib.suppress(RuntimeError):  # The worker is shutting down.
                self._loop.call_soon_threadsafe(self._loop.call_later, delay, self._has_events.set)

    async def take_events(self) -> tuple[list[Any], int]:
        """The outbox's events, after a bounded wait if there are none, and the number of kernels compiled."""
        if not self._outbox:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_events.wait(), _POLL_SECONDS)
        self._has_events.clear()
        self._signal_delay = math.inf
        return [self._outbox.popleft() for _ in range(len(self._outbox))], self._engine.kernels_compiled

    def lanes(self, name: str) -> "_RemoteLanes":
        return _RemoteLanes(self, name)

    def ask(self, *request: Any) -> Any:
        """The client's answer to a queue request from the device thread. It always answers, even if cancelled."""
        self._publish("request", *request)
        wait_for(lambda: self._answers, (self._answered,))
        error, result = self._answers.popleft()
        if error is not None:
            raise unpack_error(error)
        return result

    def _resolve_answer(self, error: Any, item: Any) -> tuple[Any, Any]:
        """The client's answer to a queue request, with its keys looked up before the client can free them."""
        if item is None:
            return error, None
        structure, parts = item
        return None, Entry(structure, [self._fetch(key, path) for key, path in parts], (0, 0))

    def stop(self) -> None:
        for step in list(self._steps.values()):
            step.abort()
        self._answers.append((pack_error(ConnectionError("The client has gone.")), None))
        wake(self._answered)
        self._thread.inbox.put(None)
        self._storages.clear()
        self._recordings.clear()
        self._publish("stopped")


class _RemoteLanes:
    """A queue as a function on a worker sees it. The lanes themselves are on the client."""

    def __init__(self, state: _AgentState, name: str) -> None:
        self._ask = partial(state.ask, name)

    def put_entry(self, step: Step, index: int, structure: Any, parts: list[Component], timeout: float | None) -> None:
        self._ask("put", timeout, cloudpickle.dumps(structure), [WithLayout(np.asarray(part)) for part in parts])

    def get_entry(self, step: Step, index: int, timeout: float | None) -> Any:
        return self._ask("get", timeout)

    def close_lane(self, step: Step, index: int) -> None:
        self._ask("close", None)


class Agent:
    """The Dask actor. Its methods are async, so they run on the worker's event loop and take no task thread."""

    def __init__(self, *args: Any) -> None:
        self._state = _AgentState(*args)
        self._stop = weakref.finalize(self, self._state.stop)  # Dask drops the actor if its client goes away.
        self._stop.atexit = False

    async def receive(self, payload: Payload) -> Payload:
        return Payload(self._state.receive(payload.content))

    async def poll(self, payload: Payload) -> Payload:
        return Payload(await self._state.take_events())

    async def deliver(self, payload: Payload) -> Payload:
        self._state.transport.deliver(*payload.content)
        return Payload(None)

    async def stop(self, payload: Payload) -> Payload:
        return Payload(self._stop())
