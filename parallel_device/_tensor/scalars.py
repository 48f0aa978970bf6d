"""Writing through a scalar result, which the array API standard takes for a 0-d array."""

from typing import Any

from .._dispatch import tracing


def is_written_whole(tensor: Any, key: object) -> bool:
    """Whether ``tensor[key] = value`` writes a number as a 0-d array.

    A record is left out, since NumPy's would write through to the array that it came from.
    """
    if (spec := tensor._spec()).scalar and spec.dtype.kind in "biufc":
        return not any(type(entry) in (int, slice, str) for entry in (key if type(key) is tuple else (key,)))
    return False


def write_scalar(tensor: Any, key: object, value: object) -> None:
    """A scalar has no views and no base, so it is enough that the tensor refers to another."""
    if (trace := tracing.current()) is not None and (tensor._ref in trace.given or not trace.owns(tensor._ref)):
        tracing.refuse("A scalar from outside cannot be written", "Make an array of it with dev.numpy.array(x).")
    array = tensor[...]
    array[key] = value
    tensor._ref = array[()]._ref
