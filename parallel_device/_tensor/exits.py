"""Watched values that leave for the host, where no tape can follow them. None may lose its gradient silently."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from .._dispatch import recording
from .._dispatch.results import hold
from .._dispatch.value import Request, Value
from .._program.program import Instruction
from .._program.template import leaves_of
from .._program.types import Function
from .._program.warning import warn_user
from .handle import Handle

T = TypeVar("T")

CARRIERS = "fcVSU"
"""The kinds of dtype that can carry a real number along. ``V`` is records, and floats that NumPy itself lacks."""


class Exits:
    """Inside its ``with`` block it collects the values that leave, and its owner answers for their gradients."""

    _dispatches = False

    def __init__(self) -> None:
        self.values: dict[Value, bool] = {}
        """Each with whether it would have been warned of."""

    def _wants(self, inputs: Sequence[Value]) -> bool:
        return False

    def _record(self, op: Request, outputs: Sequence[Value]) -> None:
        """It wants no op."""

    def __enter__(self) -> "Exits":
        recording.start(self)
        return self

    def __exit__(self, *details: object) -> None:
        recording.stop(self)


def _carrying(tensors: Iterable[object]) -> list[Value]:
    """The held values of those that are tensors, and may have a gradient."""
    found = [(each._device._dispatcher, each._ref.get()) for each in tensors if isinstance(each, Handle)]
    return [hold(owner, value) for owner, value in found if value.spec is None or value.spec.dtype.kind in CARRIERS]


def note_exit(tensor: Handle, purpose: str, *, warns: bool) -> None:
    """Tell the caller's recorders that a tensor's value is taken to the host."""
    if recording.listening() and tensor._spec().dtype.kind in CARRIERS:
        _note(_carrying([tensor]), purpose, warns)


def _note(values: list[Value], purpose: str, warns: bool) -> None:
    for recorder in reversed(recording.listening()):
        if isinstance(recorder, Exits):
            recorder.values |= {value: warns or recorder.values.get(value, False) for value in values}
            return
        if warns and recorder._wants(values):
            _warn(purpose)
            return


def _warn(purpose: str) -> None:
    warn_user(
        f"{purpose} takes a watched value to the host, so no gradient flows through the result. Keep it on the "
        "devices, as np.stack and dev.numpy.array do, or pass stop_gradient(x) if a constant is meant."
    )


def _made_on_host() -> None:
    """To a tape, the function of an op that it did not see. It has no derivative."""


def _is_discrete(thing: object) -> bool:
    if isinstance(thing, np.ndarray | np.generic):
        return thing.dtype.kind in "biu"
    return thing is None or isinstance(thing, int | str | bytes | np.dtype)


def accounted(name: str, compute: Callable[[], T], given: object = ()) -> T:
    """``compute()``, which reads tensors on the host: any that it converts, and those in `given`.

    A gradient through a tensor of the result raises `LookupError`. Real numbers that stay on the host warn.
    """
    if not (recording.open_recorders and recording.listening()):
        return compute()
    with Exits() as exits:
        result = compute()
    inputs = list(dict.fromkeys([*_carrying(leaves_of(given)), *exits.values]))
    if recorders := recording.interested(inputs):
        leaves = leaves_of(result)
        if outputs := _carrying(leaves):
            for recorder in recorders:
                recorder._record(Request(name, Instruction(_made_on_host, (), {}), inputs, ()), outputs)
        if not all(isinstance(leaf, Handle) or _is_discrete(leaf) for leaf in leaves):
            _note(inputs, name, True)
    return result


def accounting(function: Function, name: str) -> Function:
    """`function`, with each call `accounted`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not recording.open_recorders:
            return function(*args, **kwargs)
        return accounted(name, lambda: function(*args, **kwargs))

    return call


def is_watched(tensor: Handle) -> bool:
    return bool(recording.open_recorders and recording.interested([tensor._ref.get()]))
