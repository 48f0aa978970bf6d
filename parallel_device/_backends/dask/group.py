"""Collectives between Dask workers. Messages go straight from one to another.

The device thread sends and waits. The worker's event loop delivers. A lock guards the mailboxes.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from ..._runtime.exceptions import twin
from ..._runtime.rendezvous import mismatch, overdue
from ..._runtime.slot import Slot
from ..._runtime.waiting import Waiters, wake
from ..._status import DeviceLostError
from .wire import call_agent

T = TypeVar("T")

_LOSS_SECONDS = 8.0
"""After a send fails, how long to wait for the client to find that the peer is lost, and cancel the step."""


class _Mailbox:
    """The messages that have arrived for one step. A round is one exchange among all the devices."""

    def __init__(self) -> None:
        self.rounds = 0
        """How many rounds this device has entered."""
        self.arrived: dict[int, dict[int, tuple[str, Any]]] = {}
        self.returned: dict[int, int] = {}
        """Peers whose function has returned, and how many rounds each had entered."""
        self.broken: Exception | None = None


class Transport:
    """Sends one device's collective messages, and keeps those that arrive in a mailbox per step."""

    def __init__(self, worker: Any, addresses: Sequence[str], keys: Sequence[str]) -> None:
        self._worker = worker
        self._peers = list(zip(addresses, keys))
        self.lock = threading.Lock()
        self.changed: Waiters = set()
        self._boxes: dict[int, _Mailbox] = {}
        self._finished = 0

    def box(self, step_id: int) -> _Mailbox:
        """A step's mailbox. The caller holds the lock. A finished step gets a box that nothing keeps."""
        return self._boxes.setdefault(step_id, _Mailbox()) if step_id > self._finished else _Mailbox()

    def deliver(self, step_id: int, number: int, source: int, tag: str, payload: Any) -> None:
        with self.lock:
            self.box(step_id).arrived.setdefault(number, {})[source] = tag, payload
        wake(self.changed)

    def note_return(self, step_id: int, source: int, rounds: int) -> None:
        with self.lock:
            self.box(step_id).returned[source] = rounds
        wake(self.changed)

    def finish(self, step_id: int) -> int:
        """Drop a step's mailbox. Returns how many rounds the step entered."""
        with self.lock:
            self._finished = step_id
            box = self._boxes.pop(step_id, None)
        return 0 if box is None else box.rounds

    def send(self, target: int, *message: Any) -> "Future[Any]":
        address, key = self._peers[target]

        async def send() -> None:
            await call_agent(self._worker.rpc(address), key, "deliver", message)

        future = asyncio.run_coroutine_threadsafe(send(), self._worker.loop.asyncio_loop)
        future.add_done_callback(lambda _: wake(self.changed))
        return future


class RemoteGroup:
    """The `Group` of a device on a Dask worker."""

    def __init__(self, transport: Transport, timeout: float | None, slot: Slot) -> None:
        self._transport = transport
        self._timeout = timeout
        self._slot = slot

    def share(self, tag: str, payload: Any, combine: Callable[[list[Any]], T]) -> T:
        return combine(self.exchange(tag, [payload] * len(self._slot.slots)))

    def leave(self) -> None:
        """Do nothing: the client tells the peers, when it hears that the step has finished here."""

    def exchange(self, tag: str, outgoing: Sequence[Any], sources: Sequence[int] | None = None) -> list[Any]:
        transport, slot = self._transport, self._slot
        step, everyone = slot.step, range(len(slot.slots))
        awaited = everyone if sources is None else sources
        step.check_cancelled()
        with transport.lock:
            box = transport.box(step.id)
            if box.broken is not None:
                raise twin(box.broken)
            number, box.rounds = box.rounds, box.rounds + 1
            arrived = box.arrived.setdefault(number, {})
            arrived[slot.index] = tag, outgoing[slot.index]
        sends = {
            to: transport.send(to, step.id, number, slot.index, tag, outgoing[to])
            for to in everyone
            if to != slot.index and (sources is None or outgoing[to] is not None)
        }

        def unreachable() -> list[int]:
            return [to for to, sent in sends.items() if sent.done() and (sent.cancelled() or sent.exception())]

        def is_over() -> bool:
            with transport.lock:
                tags: dict[int, str | None] = {source: each for source, (each, _) in arrived.items()}
                tags |= {source: None for source, rounds in box.returned.items() if rounds <= number}
            if len(set(tags.values())) > 1:
                box.broken = mismatch(slot.slots, tags)
            # The caller may change what it sent, so the sends must have finished too.
            is_complete = all(peer in tags for peer in awaited) and all(sent.done() for sent in sends.values())
            return box.broken is not None or is_complete or bool(unreachable())

        if not step.block(is_over, transport.changed, self._timeout):
            missing = [peer for peer in awaited if peer not in arrived] or [to for to in sends if not sends[to].done()]
            box.broken = overdue(slot.slots, tag, missing, self._timeout)
        elif box.broken is None and (lost := unreachable()):
            step.block(bool, transport.changed, _LOSS_SECONDS)
            box.broken = DeviceLostError(f"{slot.name} cannot reach {slot.slots[lost[0]].name} for {tag}.")
        if box.broken is not None:
            raise twin(box.broken)
        with transport.lock:
            del box.arrived[number]
        return [arrived[source][1] if source in arrived else None for source in everyone]
