"""The state of named queues: one lane per device.

The host moves whole rows, and a worker inside a function moves entries of its own lane. The dispatch
lock guards the lanes, so that a failed function's entries are dropped before anyone hears of the failure.
"""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .._runtime.event_loops import wait_in_turn
from .._runtime.failure import Failure
from .._runtime.step import Step
from .._runtime.waiting import Waiters, atomically, wait_for, wake
from .._status import DeadlineExceededError, QueueClosedError
from .dispatcher import Dispatcher
from .results import block_async, wait_for_results
from .value import Value

if TYPE_CHECKING:
    import optree

T = TypeVar("T")


class Row(NamedTuple):
    """An item from the host. The same row is in every lane."""

    structure: "optree.PyTreeSpec"
    values: list[Value]


class Entry(NamedTuple):
    """One device's item from a function."""

    structure: "optree.PyTreeSpec"
    parts: list[Any]
    origin: tuple[int, int]
    """The step that put it, and how many that step had put in this lane before."""


class _Usage:
    """How many items one function has taken from and put in one queue, per device."""

    def __init__(self, count: int) -> None:
        self.taken = [0] * count
        self.put = [0] * count
        self.closed: set[int] = set()
        """The devices that have closed it. Slower ones can still use their lanes."""


class _Watch:
    """The failure of a serving function, if one has failed since a host call on a queue began."""

    failure: Failure | None = None


class Queues:
    """The queues of one dispatcher, and what they need to know of its functions."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self._by_name: dict[str, Lanes] = {}
        self._drained: set[str] = set()
        """The names of queues that are closed and drained. A late reader must find the end, not a new queue."""
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Prefetchers, which close with the queues."""
        self.used: set[Lanes] = set()
        """The queues that the running function has touched."""
        self.is_used_by: int | None = None
        """The last step that put to or got from any queue."""
        self.function_ends: Waiters = set()
        self.watches: weakref.WeakSet[_Watch] = weakref.WeakSet()

    def __contains__(self, name: str) -> bool:
        return name in self._by_name or name in self._drained

    def named(self, name: str, capacity: float) -> "Lanes":
        if name not in self:
            self._by_name.setdefault(name, Lanes(self, name, capacity))
        return self.lanes(name)

    def lanes(self, name: str) -> "Lanes":
        return self.dispatcher.locked(
            lambda: Lanes(self, name, 0, is_closed=True) if name in self._drained else self._by_name[name]
        )

    def forget(self, name: str) -> None:
        self._drained.add(name)
        self._by_name.pop(name, None)

    def close_all(self) -> None:
        for lanes in self.dispatcher.locked(self._by_name.copy).values():
            lanes.close()
        for reader in self.dispatcher.locked(self.readers.copy):
            reader._close()

    def function_ended(self, is_joined: bool, failure: Failure | None) -> None:
        """Pass a retiring function's failure to waiting hosts, since the queue it was to serve may not exist yet."""
        step = self.dispatcher.in_flight[0]
        if self.is_used_by == step.id or (failure is not None and not is_joined):
            self.dispatcher.error_log.errors.of_server = None if failure is None or failure.reported else failure
            for watch in self.watches:
                watch.failure = failure
        while self.used:
            self.used.pop().settle(step.id, failure)
        wake(self.function_ends)


class Lanes:
    """One named queue: a bounded FIFO, called a lane, for each device."""

    def __init__(self, queues: Queues, name: str, capacity: float, *, is_closed: bool = False) -> None:
        self._queues = queues
        self._dispatcher = queues.dispatcher
        self.name = name
        self.capacity = capacity
        self.is_closed = is_closed
        self._lanes: list[deque[Row | Entry]] = [deque() for _ in range(self._dispatcher.count)]
        self._usage: _Usage | None = None
        self._changed: Waiters = set()

    def close(self) -> None:
        self.is_closed = True
        self._note_change()

    def _note_change(self) -> None:
        wake(self._changed)
        if self.is_closed:
            self._dispatcher.locked(self._forget_if_drained)

    def _forget_if_drained(self) -> None:
        if not any(self._lanes):
            self._queues.forget(self.name)

    def _use(self) -> _Usage:
        """The running function's usage of this queue. Called under the lock."""
        self._queues.used.add(self)
        self._usage = self._usage or _Usage(len(self._lanes))
        return self._usage

    def settle(self, step_id: int, failure: Failure | None) -> None:
        """After a function: finish its `close`, and if it failed, drop the items that only some devices moved."""
        usage, self._usage = self._usage, None
        self.is_closed |= usage is not None and bool(usage.closed)
        if usage is not None and failure is not None:
            for lane, taken in zip(self._lanes, usage.taken):
                for _ in range(min(max(usage.taken) - taken, len(lane))):
                    lane.popleft()
                first = step_id, min(usage.put)
                whole = [item for item in lane if not (type(item) is Entry and item.origin >= first)]
                lane.clear()
                lane.extend(whole)
        self._note_change()

    def _refuse_if_closed(self, *indices: int) -> None:
        if self.is_closed or (self._usage is not None and not self._usage.closed.isdisjoint(indices)):
            raise QueueClosedError(f"The queue {self.name!r} is closed.")

    def is_closing(self) -> bool:
        """Whether any lane is closed."""
        return self._dispatcher.locked(lambda: self.is_closed or bool(self._usage and self._usage.closed))

    def _finish(self, result: T | None, verb: str, timeout: float | None) -> T:
        """Wake the waiters and return the result of a put or get, or raise if it timed out."""
        if not result:
            state = "full" if verb == "put" else "empty"
            raise DeadlineExceededError(
                f"{verb} on the queue {self.name!r} timed out after {timeout} s: it is {state}."
            )
        self._note_change()
        return result

    def _host_attempt(self, attempt: Callable[[], T | None]) -> Callable[[], T | None]:
        """`attempt` under the lock, made to raise if the function that would have served the queue has failed."""
        dispatcher, watch = self._dispatcher, _Watch()
        dispatcher.locked(self._queues.watches.add, watch)

        def attempt_or_give_up() -> T | None:
            result, failure = attempt(), watch.failure or dispatcher.error_log.errors.of_server
            if failure and not result and not dispatcher.functions:
                dispatcher.error_log.report(failure)
                failure.throw()
            return result

        return partial(dispatcher.locked, attempt_or_give_up)

    def _on_host(self, attempt: Callable[[], T | None], verb: str, timeout: float | None) -> T:
        result = self._dispatcher.block(self._host_attempt(attempt), self._changed, timeout, self._queues.function_ends)
        return self._finish(result, verb, timeout)

    async def _in_task(self, attempt: Callable[[], T | None], verb: str, *sources: Waiters) -> T:
        sources += self._changed, self._queues.function_ends
        result: T = await block_async(self._dispatcher, wait_in_turn, (id(self), verb), attempt, sources)
        return self._finish(result, verb, None)

    def _append_row(self, row: Row) -> bool:
        self._refuse_if_closed(*range(len(self._lanes)))
        if has_room := all(len(lane) < self.capacity for lane in self._lanes):
            deque(map(deque.append, self._lanes, [row] * len(self._lanes)), maxlen=0)  # Indivisibly.
        return has_room

    def _pop_heads(self) -> list[Row | Entry] | None:
        if not all(self._lanes):
            self._refuse_if_closed(*(index for index, lane in enumerate(self._lanes) if not lane))
            return None
        heads = [lane[0] for lane in self._lanes]
        atomically(*[lane.popleft for lane in self._lanes])
        return heads

    def _heads_would_block(self) -> bool:
        """Whether making tensors of the next item would wait: to read a row, or to dispatch the copy of a view."""
        dispatcher, heads = self._dispatcher, [lane[0] for lane in self._lanes if lane]
        if len(heads) < len(self._lanes) or not dispatcher.in_flight:
            return False
        values = [value for head in heads if type(head) is Row for value in head.values]
        if any(head is not heads[0] for head in heads):
            return not all(value.is_ready() for value in values)
        # Other ops finish by themselves, but a function may be waiting for whoever gets this item.
        is_full = dispatcher.back_pressure.is_full(len(dispatcher.in_flight), dispatcher.last_id)
        if dispatcher.functions and dispatcher.is_async and not is_full:
            return False
        return any(value.path and not (value.is_ready() and value.storage.failure is None) for value in values)

    def put_row(self, row: Row, timeout: float | None) -> None:
        self._on_host(partial(self._append_row, row), "put", timeout)

    async def put_row_async(self, row: Row) -> None:
        await self._in_task(self._host_attempt(partial(self._append_row, row)), "put")

    def get_row(self, timeout: float | None) -> list[Row | Entry]:
        return self._on_host(self._pop_heads, "get", timeout)

    async def get_row_async(self) -> list[Row | Entry]:
        """Take one item from every lane. It is popped after the last wait, so cancelling cannot lose it."""
        dispatcher, pop = self._dispatcher, self._host_attempt(self._pop_heads)
        attempt = partial(dispatcher.locked, lambda: None if self._heads_would_block() else pop())
        return await self._in_task(attempt, "get", dispatcher.changed)

    def _in_function(self, step: Step, attempt: Callable[[_Usage], T | None], verb: str, timeout: float | None) -> T:
        dispatcher = self._dispatcher
        # Until the ops before a function have retired, a failure among them could still change the lanes.
        step.block(partial(dispatcher.is_oldest, step), dispatcher.changed, None)

        def unless_cancelled() -> T | None:
            step.check_cancelled()
            self._queues.is_used_by = step.id
            return attempt(self._use())

        return self._finish(
            step.block(lambda: dispatcher.locked(unless_cancelled), self._changed, timeout), verb, timeout
        )

    def put_entry(self, step: Step, index: int, structure: Any, parts: list[Any], timeout: float | None) -> None:
        def attempt(usage: _Usage) -> bool:
            self._refuse_if_closed(index)
            if has_room := len(self._lanes[index]) < self.capacity:
                self._lanes[index].append(Entry(structure, parts, (step.id, usage.put[index])))
                usage.put[index] += 1
            return has_room

        self._in_function(step, attempt, "put", timeout)

    def close_lane(self, step: Step, index: int) -> None:
        """Close one device's lane at once, and the others when the function ends."""

        def close() -> None:
            if step.done:  # Its worker was lost meanwhile.
                self.is_closed = True
            else:
                self._use().closed.add(index)

        # This must work in a cancelled function's ``finally``. The ops before it retire whatever it does.
        wait_for(partial(self._dispatcher.is_oldest, step), (self._dispatcher.changed,))
        self._dispatcher.locked(close)
        self._note_change()

    def get_entry(self, step: Step, index: int, timeout: float | None) -> Row | Entry:
        """The next item of one lane. The values of a row are finished."""

        def attempt(usage: _Usage) -> Row | Entry | None:
            lane = self._lanes[index]
            if not lane:
                self._refuse_if_closed(index)
                return None
            if type(head := lane[0]) is Row and not all(value.is_ready() for value in head.values):
                raise RuntimeError(
                    f"The next item of the queue {self.name!r} is the result of an op that was dispatched after this "
                    "function, and so waits behind it. Compute items before starting the function, or inside it."
                )
            usage.taken[index] += 1
            return lane.popleft()

        item = self._in_function(step, attempt, "get", timeout)
        if type(item) is Row:
            wait_for_results(self._dispatcher, [value.storage for value in item.values])
        return item
