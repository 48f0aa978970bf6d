"""What travels between the client and the agents on Dask workers, and the call that carries it."""

import contextlib
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import tblib
import tblib.pickling_support
from distributed.protocol.serialize import Serialize

from .._ops.call import Call, Kind
from .._program.layout import order_of
from .._runtime.exceptions import chain_of, restore_slots, slots_of


class Parcel:
    """Has Dask pickle its content whole, with the arrays' buffers sent as they are."""

    def __init__(self, content: Any) -> None:
        self.content = content


async def call_agent(connection: Any, key: str, method: str, content: Any = None) -> Any:
    """Call a method of an agent, through the handler that Dask's own actor handles use.

    A handle would go through whichever client is the process's default, and would open one on each worker.
    """
    parcel = Serialize(Parcel(content))  # type: ignore[no-untyped-call]
    reply = await connection.actor_execute(actor=key, function=method, args=[parcel], kwargs={})
    if reply["status"] != "OK":
        raise reply["exception"]
    return reply["result"].content


class Laid:
    """An array that keeps the order of its axes in memory, of which pickle keeps only C and Fortran order."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        order = order_of(self._array.strides)
        return _lay_out, (self._array.transpose(order), np.argsort(order).tolist())


def _lay_out(stored: Any, axes: list[int]) -> Any:
    return stored.copy().transpose(axes)  # A copy is aligned, and owns its memory, so writes can reuse it.


class WireStep(NamedTuple):
    """A step, with its cells as keys. It is sent as a plain tuple, which pickles faster."""

    id: int
    name: str
    kernel: Any
    inputs: list[tuple[int, Any]]
    outputs: list[tuple[int, bool]]
    """Each key, and whether the client may use it in a later batch."""
    specs: Any
    claims: list[tuple[int, bool]]
    """Each key, and whether its buffers may be reused."""
    targets: Any
    small: bool
    errstate: tuple[str, ...]
    is_described: bool
    """The client needs to be told what the results look like."""


class Remark(NamedTuple):
    """What the client needs to know of a finished step, beyond that it finished."""

    is_aborted: bool
    error: Any
    outline: Any
    results: Any
    """For each output: its form, or a structure with the key and form of each leaf."""
    rounds: int
    """How many collectives it took part in."""


def pack_kernel(kernel: Any) -> Any:
    """NumPy's own calls travel as data. Anything else is pickled by itself, so that it can fail by itself."""
    if type(kernel) is Call and kernel.kind is not Kind.OTHER:
        function = kernel.function
        if not isinstance(function, np.ufunc) or getattr(np, function.__name__, None) is function:
            return function, kernel.args, kernel.kwargs, kernel.kind, kernel.outputs
    return cloudpickle.dumps(kernel)


def unpack_kernel(packed: Any) -> Any:
    if packed is None:  # The step was cancelled before it was sent.
        return None
    return Call(*packed) if type(packed) is tuple else cloudpickle.loads(packed)


def pack_error(error: BaseException) -> tuple[bytes | None, str, str, Any]:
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
    stand_in: BaseException = type(name, (RuntimeError,), {"__module__": "builtins"})(text)
    return stand_in.with_traceback(traceback and tblib.Traceback.from_dict(traceback).as_traceback())
