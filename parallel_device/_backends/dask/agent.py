"""The worker's side of a Dask device: an actor that feeds an ordinary device thread.

The worker's event loop receives messages, and owns the tables of cells and recordings. The device thread runs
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

from ..._compiler.pool import TOTAL_BYTES
from ..._dispatch.queues import Entry
from ..._ops.functions import Bundle
from ..._program.pools import release_pools
from ..._program.program import Instruction, Line, Path, Program, follow
from ..._program.spec import form_of
from ..._program.types import Component, Number
from ..._runtime.batch import Binding
from ..._runtime.step import Cell, Step
from ..._runtime.thread import DeviceThread
from ..._runtime.waiting import Waiters, wait_for, wake
from ..cpu import CpuSlot
from ..local import seat
from ..run import Run
from .group import Post, RemoteGroup
from .recordings import Kept
from .wire import Laid, Order, Parcel, Remark, pack_error, unpack_error

ERRSTATE_KEYS = ("divide", "over", "under", "invalid")
_POLL_SECONDS = 5.0
_POOL_SHARE = 1 / 8
"""The most that the buffer pool takes of a worker's memory limit."""
_CROWDED_SHARE = 1 / 2
"""A worker that uses more of its limit keeps nothing for reuse. Dask starts to spill at 0.6, and pauses at 0.8."""


_SKIP = Instruction(int, (), {})


def _nobody() -> None:
    """The owner of a cell that the client has let go."""


def _raise(error: BaseException) -> None:
    raise error


@functools.cache
def _context(errstate: tuple[str, ...]) -> contextvars.Context:
    context = contextvars.Context()
    context.run(np.seterr, **dict(zip(ERRSTATE_KEYS, errstate)))  # type: ignore[arg-type]
    return context


class _Station:
    def __init__(self, index: int, addresses: Sequence[str], keys: Sequence[str], fusion: str, timeout: float | None):
        worker: Any = distributed.get_worker()
        self._index = index
        self._loop = worker.loop.asyncio_loop
        self._cells: dict[int, Cell] = {}
        self._recordings = Kept()
        self._own_keys = itertools.count(-1, -1)
        self._steps: dict[int, Step] = {}
        self._outbox: deque[Any] = deque()
        self._has_news = asyncio.Event()
        self._is_signalled = False
        self._answers: deque[Any] = deque()
        self._answered: Waiters = set()
        self.post = Post(worker, addresses, keys)
        self.queues = self
        slots = [CpuSlot(f"dask:{address}") for address in addresses]
        self._monitor, self._memory_limit = worker.monitor, worker.memory_manager.memory_limit or math.inf
        pool_bytes = int(min(TOTAL_BYTES, _POOL_SHARE * self._memory_limit))
        self._engine = seat(slots, self, partial(RemoteGroup, self.post, timeout), fusion, pool_bytes=pool_bytes)
        self._thread: DeviceThread[tuple[list[Step], Binding]] = DeviceThread(
            slots[index], lambda work: Run(slots[index], *work, BaseException).run(self._report), self._engine.rest
        )
        self._thread.start()

    def receive(self, messages: list[Any]) -> list[Any]:
        """Act on the client's messages, in order. Returns the results of its reads."""
        results = []
        for kind, *content in messages:
            if kind == "run":
                self._thread.inbox.put(self._bind(Order(*content)))
            elif kind == "put":
                self._cells[content[0]] = self._cell(content[1])
            elif kind == "free" and (cell := self._cells.pop(content[0], None)) is not None:
                cell.owner = _nobody
            elif kind == "keep":
                self._recordings[content[0]] = content[1]
            elif kind == "forget":
                self._recordings.pop(content[0], None)
            elif kind == "cancel" and (step := self._steps.get(content[0])) is not None:
                step.abort()
            elif kind == "left":
                self.post.note_return(*content)
            elif kind == "answer":
                self._answers.append(self._resolved(*content))
                wake(self._answered)
            elif kind == "read":
                results.append([self._fetch(key, path) for key, path in content[0]])
        return results

    def _cell(self, part: Component = None) -> Cell:
        parts: Any = {self._index: part}  # Only this device's entry is ever used.
        return Cell(parts)

    def _fetch(self, key: int, path: Path) -> Component:
        return follow(self._cells[key].parts[self._index], path, self._index)

    def _bind(self, order: Order) -> tuple[list[Step], Binding]:
        steps, lines = [], []
        for (step_id, name, site, errstate, is_described), line in zip(order.steps, order.lines):
            packed, operands, results = line
            steps.append(step := self._steps.setdefault(step_id, Step(step_id, name, site, _context(errstate))))
            step.aborted, step.outlines = packed is None, {} if is_described else None
            step.outputs = [self._cell() for _ in results]
            self._cells.update({order.kept[r]: cell for r, cell in zip(results, step.outputs) if r in order.kept})
            try:
                instruction = _SKIP if packed is None else self._recordings.unpack(packed)
            except Exception as error:
                error.add_note("The function could not be unpickled on the worker. Are its modules installed there?")
                instruction = Instruction(_raise, (error,), {})
            lines.append(Line(instruction, operands, results))
        sources: list[tuple[Cell, Path] | Number] = []
        for source in order.sources:
            if isinstance(source, tuple):
                key, path, is_needed = source
                cell = self._cell() if key is None else self._cells[key]
                cell.last_use, cell.owner = steps[-1].id, cell.owner if is_needed else _nobody
                sources.append((cell, path))
            else:
                sources.append(source)
        return steps, Binding(Program(tuple(lines), len(sources), frozenset(order.kept)), sources)

    def _report(self, index: int, steps: list[Step], began: float) -> None:
        """On the device thread."""
        # The reading that Dask takes twice a second will not do, since one batch can fill the pool.
        if self._monitor.get_process_memory() > _CROWDED_SHARE * self._memory_limit:
            release_pools()
        remarks = {}
        for step in steps:
            rounds = self.post.finish(step.id)
            if step.outlines is not None and not step.aborted:
                self._check_structure(step)
            if step.aborted or step.outlines is not None:
                error = step.errors.get(index)
                results = None if step.aborted else [self._describe(cell.parts[index]) for cell in step.outputs]
                outline = None if results is None else (step.outlines or {}).get(index)
                remarks[step.id] = Remark(results is None, error and pack_error(error), outline, results, rounds)
            del self._steps[step.id]
            step.errors = {}
            step.forget_arguments()
        self._tell("finished", len(steps), time.perf_counter() - began, any(step.fused for step in steps), remarks)

    def _check_structure(self, step: Step) -> None:
        """A tree that cannot travel must fail its own op, and not the poll that all ops' news share."""
        try:
            if type(part := step.outputs[0].parts[self._index]) is Bundle:
                cloudpickle.dumps(part.structure)
        except Exception as error:
            error.add_note(f"The keys and classes of the tree that {step.name} returns must be picklable.")
            step.fail(self._index, error)

    def _describe(self, part: Any) -> Any:
        if type(part) is not Bundle:
            return None if part is None else form_of(part)
        keys = [next(self._own_keys) for _ in part.leaves]
        self._cells.update({key: self._cell(leaf) for key, leaf in zip(keys, part.leaves)})
        return Bundle(part.structure, [(key, form_of(leaf)) for key, leaf in zip(keys, part.leaves)])

    def _tell(self, *news: Any) -> None:
        self._outbox.append(news)
        if not self._is_signalled:
            self._is_signalled = True
            with contextlib.suppress(RuntimeError):  # The worker is shutting down.
                self._loop.call_soon_threadsafe(self._has_news.set)

    async def news(self) -> tuple[list[Any], int]:
        if not self._outbox:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), _POLL_SECONDS)
        self._has_news.clear()
        self._is_signalled = False
        return [self._outbox.popleft() for _ in range(len(self._outbox))], self._engine.kernels_compiled

    def lanes(self, name: str) -> "_RemoteLanes":
        return _RemoteLanes(self, name)

    def ask(self, *request: Any) -> Any:
        """On the device thread: have the client use a queue for this device. It always answers, even if cancelled."""
        self._tell("request", *request)
        wait_for(lambda: self._answers, (self._answered,))
        error, result = self._answers.popleft()
        if error is not None:
            raise unpack_error(error)
        return result

    def _resolved(self, error: Any, item: Any) -> tuple[Any, Any]:
        """An answer, with its keys looked up before the client can free them."""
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
        self._cells.clear()
        self._recordings.clear()
        self._tell("stopped")


class _RemoteLanes:
    """A queue as a function on a worker sees it. The lanes themselves are on the client."""

    def __init__(self, station: _Station, name: str) -> None:
        self._ask = partial(station.ask, name)

    def put_entry(self, step: Step, index: int, structure: Any, parts: list[Component], timeout: float | None) -> None:
        self._ask("put", timeout, cloudpickle.dumps(structure), [Laid(np.asarray(part)) for part in parts])

    def get_entry(self, step: Step, index: int, timeout: float | None) -> Any:
        return self._ask("get", timeout)

    def close_lane(self, step: Step, index: int) -> None:
        self._ask("close", None)


class Agent:
    """The actor. Its methods are async, so they run on the worker's event loop and take no task thread."""

    def __init__(self, *args: Any) -> None:
        self._station = _Station(*args)
        self._stop = weakref.finalize(self, self._station.stop)  # Dask drops the actor if its client goes away.
        self._stop.atexit = False

    async def receive(self, parcel: Parcel) -> Parcel:
        return Parcel(self._station.receive(parcel.content))

    async def poll(self, parcel: Parcel) -> Parcel:
        return Parcel(await self._station.news())

    async def deliver(self, parcel: Parcel) -> Parcel:
        self._station.post.deliver(*parcel.content)
        return Parcel(None)

    async def stop(self, parcel: Parcel) -> Parcel:
        return Parcel(self._stop())
