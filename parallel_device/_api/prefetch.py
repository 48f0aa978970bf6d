"""Reading and sharding batches in the background.

The reader thread owns the source, and appends to a buffer while that holds fewer than `depth` batches.
Any thread may take from the buffer, or stop it.
"""

import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .._dispatch.results import block_async
from .._ir.trees import flatten
from .._runtime.event_loops import checkpoint, wait_in_turn
from .._runtime.waiting import Waiters, wait_for, wake
from .._tensor.handle import Handle
from .._tensor.host_escapes import check_escape

if TYPE_CHECKING:
    from .device import ParallelDevice

_Outcome = tuple[Any, BaseException | None]


def _tensors_in(batch: object) -> list[Handle]:
    return [leaf for leaf in flatten(batch)[0] if isinstance(leaf, Handle)]


class _Buffer:
    """The state that the reader thread shares with the iterator. It does not keep the iterator alive."""

    def __init__(self) -> None:
        self.outcomes: deque[_Outcome] = deque()
        self.is_stopped = False
        self.changed: Waiters = set()

    def fill(self, source: Iterator[object], place: Callable[[object], object], depth: int) -> None:
        error = None
        while error is None:
            wait_for(lambda: self.is_stopped or len(self.outcomes) < depth, (self.changed,))
            if self.is_stopped:
                break
            try:
                self.outcomes.append((place(next(source)), None))
            except BaseException as caught:  # StopIteration too.
                self.outcomes.append((None, error := caught))
            wake(self.changed)
        del error, source  # The traceback leads back to this frame, and may stay in a buffer that nobody reads.

    def take(self) -> _Outcome | None:
        """The next ``(batch, error)``, or `None` if the reader has not produced it yet."""
        if self.is_stopped:
            return None, StopIteration()
        try:
            return self.outcomes.popleft()
        except IndexError:
            return None

    def stop(self) -> None:
        self.is_stopped = True
        self.outcomes.clear()
        wake(self.changed)


class Prefetcher(Iterator[Any], AsyncIterator[Any]):
    """The iterator that `ParallelDevice.prefetch` returns. Each step waits for the next sharded batch."""

    def __init__(self, device: "ParallelDevice", batches: Iterable[object], depth: int, axis: int) -> None:
        self._dispatcher = dispatcher = device._dispatcher
        self._buffer = _Buffer()
        self._has_ended = False
        arguments = iter(batches), lambda batch: (_tensors_in(batch), device.shard(batch, axis)), depth
        weakref.finalize(self, self._buffer.stop)
        dispatcher.locked(dispatcher.queues.readers.add, self)
        threading.Thread(target=self._buffer.fill, args=arguments, name="parallel_device prefetch", daemon=True).start()

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        return self._deliver(self._dispatcher.block(self._buffer.take, self._buffer.changed))

    async def __anext__(self) -> Any:
        """The async version of `__next__`. If it is cancelled, no batch was taken."""
        if self._has_ended:
            await checkpoint()
            raise StopAsyncIteration
        take, changed = self._buffer.take, self._buffer.changed
        try:
            return self._deliver(await block_async(self._dispatcher, wait_in_turn, id(self), take, (changed,)))
        except StopIteration:
            raise StopAsyncIteration from None

    def _deliver(self, outcome: _Outcome | None) -> Any:
        assert outcome is not None
        self._dispatcher.check_open()
        placed, error = outcome
        if error is None:
            wake(self._buffer.changed)
            sources, batch = placed
            for tensor in sources:  # The caller's tapes did not see the reader shard them.
                check_escape(tensor, "prefetch")
            return batch
        self._close()
        try:
            raise error
        finally:
            del error, outcome  # A cycle through the traceback would keep a dropped device open.

    def _close(self) -> None:
        """Stop reading. Dropping the iterator does this too."""
        self._has_ended |= self._dispatcher.closed is None
        self._buffer.stop()
