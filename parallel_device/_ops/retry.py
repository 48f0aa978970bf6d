"""Retrying a call that ran out of memory, after emptying the buffer pools. Safe on any thread."""

import operator
import os
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .._ir.template import leaves_of
from .._ir.types import Args, Function, Kwargs
from .._runtime.buffer_pool import release_pools
from .._runtime.call_sites import LateWarnings
from .arguments import by_name
from .record import Kind, functions_of, op_of

T = TypeVar("T")

_READERS = functions_of("load loadtxt genfromtxt fromfile")
_CONSTANTS = (int, float, complex, str, bytes, os.PathLike, range, slice, np.generic, np.dtype, type, type(None))


def is_array_allocation(error: MemoryError) -> bool:
    """Whether `error` is NumPy's failure to allocate an array."""
    return hasattr(error, "shape")


def _is_data(argument: object) -> bool:
    """Whether reading `argument` has no side effect, unlike a file, an iterator, a callback or an object array."""
    if isinstance(argument, np.ndarray):
        return not argument.dtype.hasobject
    return argument is ... or isinstance(argument, _CONSTANTS)


def is_repeatable(error: MemoryError, function: Function, args: Args, kwargs: Kwargs, writes: bool = False) -> bool:
    """Whether a call that raised `error` has had no effect. `writes` says that it is known to write an argument.

    A ufunc allocates all its arrays before it writes an element. So does an assignment, unless it runs on the thread
    pool, and then it reads nothing that it writes. Other writes may be half done.
    """
    has_callback = not isinstance(np.geterrcall(), LateWarnings | None)
    if has_callback or not all(map(_is_data, leaves_of((args, kwargs)))):
        return False
    if function is operator.setitem:
        return is_array_allocation(error)
    if op_of(function).kind in (Kind.WRITE, Kind.HOST, Kind.UNKNOWN) and function not in _READERS:
        return False
    if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
        runs_python = all("O" in loop for loop in ufunc.types)
        return is_array_allocation(error) and not runs_python
    named = by_name(function, args, kwargs)
    if function in _READERS:  # A pipe cannot be read twice, and unpickling runs any code.
        return bool(args) and os.path.isfile(args[0]) and not named.get("allow_pickle")
    if writes or named.get("out") is not None or named.get("overwrite_input") or named.get("copy") is False:
        return False
    return not str(getattr(function, "__module__", "")).startswith("numpy.random")


def retrying(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Return ``function(*args, **kwargs)``. On MemoryError, empty the pools, and retry once if it `is_repeatable`."""
    try:
        return function(*args, **kwargs)
    except MemoryError as error:
        release_pools()
        if not is_repeatable(error, function, args, kwargs):
            raise
    # Outside the handler, whose traceback holds the temporaries of the first attempt.
    return function(*args, **kwargs)
