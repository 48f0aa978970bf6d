"""Dask devices, and their back end on the client."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import distributed

from ..._dispatch.backend import Backend, Options, Owner
from ..._dispatch.dispatcher import Dispatcher
from ..._dispatch.lifecycle import close_first_at_exit
from ..._ir.metadata import TensorSpec
from ..._ir.program import Path
from ..._ir.types import Array, Component
from ..._runtime.batch import Batch
from ..._runtime.device import Device
from ..._runtime.step import Unplaced
from ..._status import OK, DeviceLostError, Status, status_of
from ..cpu import CpuSlot
from ..registry import RemoteDevice
from .agent import Agent
from .hold import hold_worker
from .link import Link

_START_SECONDS = 60.0

close_first_at_exit()  # Importing distributed registers handlers that close its clients and clusters.


class DaskDevice(RemoteDevice):
    """One worker of a Dask cluster."""

    def __init__(self, client: distributed.Client, address: str) -> None:
        self.client = client
        self.address = address
        self.name = f"dask:{address}"

    def __repr__(self) -> str:
        return f"<Device {self.name}>"

    def backend_for(self, devices: Sequence[Device], options: Options) -> Backend:
        addresses = []
        for peer in devices:
            if not isinstance(peer, DaskDevice) or peer.client is not self.client:
                raise ValueError(
                    f"{self.name} and {peer.name} cannot be in one ParallelDevice. The workers of a cluster go "
                    "only with others of the same client."
                )
            addresses.append(peer.address)
        return DaskBackend(self.client, addresses, options)


def _memory_advice(worker: dict[str, Any]) -> str:
    """Text for an error about a worker's memory: its limit, Dask's rule and the remedy. Empty if it has no limit."""
    if not (limit := worker.get("memory_limit")):
        return ""
    return (
        f" Its memory limit is {limit / 1e6:.0f} MB. Dask cannot spill components, so it pauses a worker that nears "
        "its limit, and then restarts it. If memory ran out, raise memory_limit, use more workers, or keep fewer "
        "tensors."
    )


class DaskBackend(Backend):
    """Starts an agent on each Dask worker, and sends it batches through a `Link`."""

    def __init__(self, client: Any, addresses: list[str], options: Options) -> None:
        super().__init__([CpuSlot(f"dask:{address}") for address in addresses], options)  # Reads give NumPy's arrays.
        self._client = client
        self._addresses = addresses
        self.cluster = client, addresses
        self._links: list[Link] = []
        self._tasks: list[Any] = []

    def start(self, home: Owner) -> None:
        assert isinstance(home, Dispatcher)
        client, addresses = self._client, self._addresses
        workers = self._workers()
        if gone := set(addresses) - set(workers):
            raise DeviceLostError(
                f"{', '.join(sorted(gone))} has left the cluster, as a worker does that outgrows its memory limit. "
                "Call devices(client) again."
            )
        keys = [f"parallel-device-{uuid.uuid4().hex}" for _ in addresses]
        holds = [
            client.submit(hold_worker, f"hold-{key}", key=f"hold-{key}", workers=[address])
            for address, key in zip(addresses, keys)
        ]
        actors = [
            client.submit(Agent, index, addresses, keys, *self.options, key=key, workers=[address], actor=True)
            for index, (address, key) in enumerate(zip(addresses, keys))
        ]
        self._tasks = holds + actors
        for address, actor in zip(addresses, actors):
            try:
                error = actor.exception(_START_SECONDS)  # distributed.wait would need a default client.
            except TimeoutError:
                raise DeviceLostError(self._why_not_started(address)) from None
            if error is not None:
                error.add_note(f"Raised while starting dask:{address}. Is parallel_device installed there?")
                raise error
        for index, (address, actor, hold) in enumerate(zip(addresses, actors, holds)):
            advice = _memory_advice(workers[address])
            self._links.append(Link(home, self._links, index, client, address, actor, hold, advice))

    def _workers(self) -> dict[str, dict[str, Any]]:
        """The scheduler's description of each worker, by address."""
        return self._client.scheduler_info(n_workers=-1)["workers"]  # type: ignore[no-any-return]

    def _why_not_started(self, address: str) -> str:
        worker, cause = self._workers().get(address, {}), ""
        if worker.get("status") == "paused":
            cause = f": Dask has paused it, with {worker['metrics']['memory'] / 1e6:.0f} MB of memory in use"
        return f"dask:{address} did not start within {_START_SECONDS} s{cause}.{_memory_advice(worker)}"

    def stop(self) -> None:
        for link in self._links:
            link.inbox.put(None)
        for link in self._links:
            link.join()
        for task in self._tasks:  # After a start that failed, no link has released them.
            task.release()

    def launchers(self, batch: Batch) -> list[Callable[[], object]]:
        return [partial(link.inbox.put, batch) for link in self._links]

    def read(self, index: int, parts: Sequence[tuple[Component, Path]]) -> list[Component]:
        return self._links[index].read(parts) if parts else []

    def counters(self) -> dict[str, int]:
        return {"kernels_compiled": sum(link.kernels_compiled for link in self._links)}

    def unreported_loss(self) -> Status:
        for index, link in enumerate(self._links):
            if (error := link.unreported_loss()) is not None:
                return status_of(error, device=self.slots[index].name, device_index=index)
        return OK

    def snapshot(self, array: Array, copy: bool) -> Array:
        return array.copy("K") if copy or not array.flags.forc else array

    def taken_back(self, array: Component) -> Component:
        return array if type(array) is Unplaced else Unplaced(array)

    def can_lend(self, parts: Sequence[Component]) -> bool:
        return True

    def trusted(self, spec: TensorSpec) -> TensorSpec:
        return spec


def devices_of(client: distributed.Client) -> list[Device]:
    if not isinstance(client, distributed.Client) or client.asynchronous:
        raise TypeError(f"devices takes a distributed.Client that is not asynchronous: got {client!r}.")
    addresses = sorted(client.nthreads())  # type: ignore[no-untyped-call]
    if not addresses:
        raise ValueError(
            "The cluster has no workers yet. Start some, and wait for them, as with client.wait_for_workers(n)."
        )
    return [DaskDevice(client, address) for address in addresses]
