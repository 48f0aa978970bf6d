"""Converting a call's arguments between positional and keyword."""

import functools
import inspect
import itertools

import numpy as np

from .._ir.types import Args, Function, Kwargs

# Before NumPy 2.4, functions written in C have no signature.
_C_PARAMETERS: dict[Function, tuple[str, ...]] = {
    np.dot: ("a", "b", "out"),
    np.concatenate: ("arrays", "axis", "out"),
    np.copyto: ("dst", "src", "casting", "where"),
    np.putmask: ("a", "mask", "values"),
    np.empty_like: ("prototype", "dtype", "order", "subok", "shape"),
    np.is_busday: ("dates", "weekmask", "holidays", "busdaycal", "out"),
    np.busday_count: ("begindates", "enddates", "weekmask", "holidays", "busdaycal", "out"),
    np.busday_offset: ("dates", "offsets", "roll", "weekmask", "holidays", "busdaycal", "out"),
}


@functools.lru_cache(maxsize=1024)
def parameters(function: Function) -> tuple[str, ...]:
    """The names of a function's positional parameters, or ``()`` if they are unknown."""
    if function in _C_PARAMETERS:
        return _C_PARAMETERS[function]
    if not inspect.isfunction(inspect.unwrap(function)):
        return ()
    found = inspect.signature(function).parameters.values()
    return tuple(each.name for each in found if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))


def by_name(function: Function, args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments that were given, by parameter name."""
    return dict(zip(parameters(function), args)) | kwargs


def first_by_position(function: Function, args: Args, kwargs: Kwargs, count: int) -> tuple[Args, Kwargs]:
    """The same call with its first `count` arguments given by position, as the records assume."""
    kwargs = dict(kwargs)
    names = itertools.takewhile(kwargs.__contains__, parameters(function)[len(args) : count])
    return (*args, *map(kwargs.pop, names)), kwargs


def rest_by_name(function: Function, args: Args, kwargs: Kwargs, start: int) -> tuple[Args, Kwargs]:
    """The same call with the arguments from position `start` given by name."""
    names = parameters(function)
    if len(args) <= start or len(args) > len(names):
        return args, kwargs
    return args[:start], dict(zip(names[start:], args[start:]), **kwargs)
