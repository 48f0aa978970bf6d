"""Reading and sharding batches in the background.

The reader thread owns the source. It takes one ticket for each batch, and the consumer hands a ticket
back for each batch that it takes, so the reader is never more than `depth` ahead.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from .._runtime.waiting import locked, wake

if TYPE_CHECKING:
    from .device import ParallelDevice

_Outcome = tuple[Any, BaseException | None]


def _read_ahead(
    source: Iterator[Any], place: Callable[[Any], Any], tickets: SimpleQueue[bool], deliver: Callable[[_Outcome], None]
) -> None:
    while tickets.get():
        try:
            deliver((place(next(source)), None))
        except BaseException as error:  # StopIteration too.
            deliver((None, error))
            return


class Prefetcher(Iterator[Any]):
    def __init__(self, device: "ParallelDevice", batches: Iterable[Any], depth: int, axis: int) -> None:
        self._dispatcher = dispatcher = device._dispatcher
        self._ready: deque[_Outcome] = deque()
        self._tickets: SimpleQueue[bool] = SimpleQueue()
        self._has_ended = False
        ready, source = self._ready, iter(batches)

        def deliver(outcome: _Outcome) -> None:
            ready.append(outcome)
            wake(dispatcher.changed)

        for _ in range(depth):
            self._tickets.put(True)
        self._stop = weakref.finalize(self, self._tickets.put, False)
        locked(dispatcher.lock, dispatcher.queues.readers.add, self)
        arguments = source, lambda batch: device.shard(batch, axis), self._tickets, deliver
        threading.Thread(target=_read_ahead, args=arguments, name="parallel_device prefetch", daemon=True).start()

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        dispatcher = self._dispatcher
        dispatcher.block(lambda: self._ready or dispatcher.closed, dispatcher.changed)
        dispatcher.check_open()
        batch, error = self._ready.popleft()
        if error is not None:
            self.close()
            raise error
        self._tickets.put(True)
        return batch

    def close(self) -> None:
        """Stop reading. Dropping the iterator, or closing the device, does this too."""
        self._has_ended = self._dispatcher.closed is None
        self._stop()
