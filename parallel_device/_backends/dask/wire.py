"""The messages between the client and the agents on Dask workers, and the call that carries them."""

import contextlib
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import tblib
import tblib.pickling_support
from distributed import Scheduler
from distributed.core import Status, send_recv
from distributed.protocol.serialize import Serialize

from ..._ir.layout import order_of
from ..._ir.program import Path
from ..._ir.types import Array, Number
from ..._runtime.call_sites import Site
from ..._runtime.exceptions import chain_of, restore_slots, slots_of


class Payload:
    """A wrapper that makes Dask pickle its content whole, with the arrays' buffers sent as they are."""

    def __init__(self, content: Any) -> None:
        self.content = content


class Route:
    """The client's route to a worker: direct, or through the scheduler.

    Dask hands large messages to a thread pool, which Python stops before pending ops finish at exit. So a route avoids
    the pool, and by default also a scheduler in this process, which would use it.
    """

    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address
        self._is_direct = client.direct_to_workers
        if self._is_direct is None:
            here = [each.address for each in list(Scheduler._instances) if each.status == Status.running]
            self._is_direct = client.scheduler.address in here

    async def actor_execute(self, **arguments: Any) -> Any:
        pool, address, message = self._client.rpc, self._address, {"op": "actor_execute", **arguments}
        if not self._is_direct:
            address, message = self._client.scheduler.address, {"op": "proxy", "worker": address, "msg": message}
        comm = await pool.connect(address)
        comm.allow_offload = False
        try:
            return await send_recv(comm, serializers=pool.serializers, deserializers=pool.deserializers, **message)
        finally:
            comm.allow_offload = pool.allow_offload
            pool.reuse(address, comm)


async def call_agent(connection: Any, key: str, method: str, content: Any = None) -> Any:
    """Call an agent's method, through the handler that Dask's own actor handles use, and return the result.

    A handle would go through whichever client is the process's default, and would open one on each worker.
    """
    payload = Serialize(Payload(content))  # type: ignore[no-untyped-call]
    reply = await connection.actor_execute(actor=key, function=method, args=[payload], kwargs={})
    if reply["status"] != "OK":
        raise reply["exception"]
    return reply["result"].content


class WithLayout:
    """Pickles as an array with its axes in the same order in memory. Pickle alone keeps only C and Fortran order."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        order = order_of(self._array.strides)
        return _lay_out, (self._array.transpose(order), np.argsort(order).tolist())


def _lay_out(stored: Array, axes: list[int]) -> Array:
    return stored.copy().transpose(axes)  # A copy is aligned, and owns its memory, so writes can reuse it.


class Packed(NamedTuple):
    """An instruction, pickled by itself so that an error in unpickling fails only its own step."""

    pickled: bytes
    is_data: bool
    recording: str | None = None
    """For a replay: the name of its recording, which the worker has."""


class BatchMessage(NamedTuple):
    """A batch, with its storages as keys."""

    nodes: list[tuple[Packed | None, tuple[tuple[int, Path], ...], tuple[int, ...]]]
    """The program's nodes, each with its instruction pickled, or `None` if its step has failed already."""
    sources: list[tuple[int | None, Path, bool] | Number]
    """For an array: its key, its views, and whether anything needs it afterwards."""
    kept: dict[int, int]
    """The key for each register that is kept."""
    steps: list[tuple[int, str, Site, tuple[str, ...], bool]]
    """Each step's id, name, call site and ``errstate``, and whether the client needs its results' metadata."""


class StepReport(NamedTuple):
    """What the client needs to know of a finished step, beyond that it finished."""

    is_aborted: bool
    error: Any
    result_type: Any
    results: Any
    """For each output: its metadata, or a tree structure with the key and metadata of each leaf."""
    rounds: int
    """How many collectives the step took part in."""


def pack_error(error: BaseException) -> tuple[bytes | None, str, str, Any]:
    """An exception's pickle (`None` if it has none), class name, text and traceback, for `unpack_error`."""
    pickled, text = None, ""
    with contextlib.suppress(Exception):
        text = str(error)
    with contextlib.suppress(Exception):
        tblib.pickling_support.install(error)
        pickled = cloudpickle.dumps((error, []))  # This stands if some slot cannot be pickled.
        pickled = cloudpickle.dumps((error, [(link, slots_of(link)) for link in chain_of(error)]))
    return pickled, type(error).__name__, text, error.__traceback__ and tblib.Traceback(error.__traceback__).to_dict()


def unpack_error(packed: tuple[bytes | None, str, str, Any]) -> BaseException:
    """The exception, or one with its name, text and traceback if it could not be pickled."""
    pickled, name, text, traceback = packed
    with contextlib.suppress(Exception):
        error, links = cloudpickle.loads(pickled)
        for link, slots in links:
            restore_slots(link, slots)
        return error  # type: ignore[no-any-return]
    substitute: BaseException = type(name, (RuntimeError,), {"__module__": "builtins"})(text)
    return substitute.with_traceback(traceback and tblib.Traceback.from_dict(traceback).as_traceback())
