"""The one hook through which tracing sees the rest of the package. Each thread has its own trace, if any.

While a trace is open, ops are given to it in place of being dispatched. `_tracing` implements it.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from contextvars import Context
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from .._ir.program import Instruction
from .._ir.types import Args, Kwargs
from .._native import core
from .._runtime.call_sites import Site
from .._runtime.step import Step
from .._status import TracingError
from .value import Request, Value

if TYPE_CHECKING:
    import optree


class ActiveTrace(Protocol):
    """What the layers below `_tracing` may ask of an open trace. A `ref` is a tensor's reference."""

    outer: "ActiveTrace | None"
    stamp: object
    """Marks the references that were made in it."""
    sees_sharing: bool
    """Set by an op whose result depends on which inputs share memory."""

    def add(self, dispatcher: object, op: Request, site: Site) -> list[Value]:
        """Record an op, and return tracers for its results."""

    def meet(self, dispatcher: object) -> None:
        """Raise unless the trace is recording for this device."""

    def owns(self, ref: Any) -> bool: ...

    def value_of(self, ref: Any) -> Value:
        """The value that a base reference has within the trace."""

    def rebind(self, ref: Any, value: Value) -> None: ...

    def refuse_outside(self, ref: Any, deed: str, remedy: str) -> None:
        """Raise if a reference is an argument of the traced function, or comes from outside it."""

    def infer_spec(self, value: Value) -> None:
        """Give a recorded result its spec and layout, as far as no data decides them."""

    def structure_of(self, instruction: Instruction, values: Sequence[Value]) -> "optree.PyTreeSpec | None":
        """How the results of a built-in call are nested, if that can be told."""

    def draw(self, generator: Any, method: str, args: Args, kwargs: Kwargs) -> Any:
        """Record a call of a method of one of NumPy's generators, and return its result."""


NEVER = Step(sys.maxsize, "a recorded op", ("", 0), Context())
"""The step that every tracer waits for."""

open_traces: set["ActiveTrace"] = core.open_traces
"""The open traces of all threads. While this is empty, nobody needs to check `current`."""


class _Own(threading.local):
    trace: "ActiveTrace | None" = None


_own = _Own()


def current() -> "ActiveTrace | None":
    return _own.trace


@contextlib.contextmanager
def within(trace: "ActiveTrace | None") -> Iterator[None]:
    """Make `trace` this thread's current trace inside the block."""
    before = _own.trace
    try:
        _own.trace = trace
        yield
    finally:
        _own.trace = before


def refuse_wait(site: Site) -> NoReturn:
    """Raise the TracingError for waiting on a tracer at `site`."""
    if _own.trace is None:
        raise escaped()
    raise TracingError(
        f"{site[0]}:{site[1]} needs a tensor's value, or a shape that only its value tells, while a function or loop "
        "is being recorded. A replay would have other values. Use np.where in place of `if`, and while_loop in place "
        "of `while`, or return the tensor and read it outside."
    )


def refuse(deed: str, remedy: str = "Do it before the call.") -> None:
    """Raise if this thread is recording."""
    if _own.trace is not None:
        raise TracingError(f"{deed} while a function or loop is being recorded: a replay could not repeat it. {remedy}")


def escaped() -> TracingError:
    """The error for using a tracer outside its trace."""
    return TracingError(
        "This tensor was made while a function or loop was being recorded, and has no value outside it. Return it, or "
        "write it into a tensor or Variable that was made before: w[...] = new, or w.assign(new)."
    )
