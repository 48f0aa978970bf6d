"""NumPy's random numbers, as tensors. NumPy makes every draw: on the host, or in a replay if it was recorded."""

import functools
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._api.default import default_device
from ..._dispatch import trace_hook
from ..._ir.types import Args, Function, Kwargs
from ..._native.core import EagerDraw, EagerDrawMethod, hooks
from ..._runtime.imports import import_on_use
from ..._tensor.handle import Handle
from ..._tensor.protocols.deferral import to_host
from ..convert import call_as_numpy, is_plain, placed
from .routines import retrying_draw
from .streams import Watched, bits_of, catch_up

if TYPE_CHECKING:
    from ..._sharding import creation
else:
    import_on_use(globals(), "..._sharding", "creation")

_MAKING = "A generator cannot be made"
_NOT_DRAWS = {
    "seed": "A generator cannot be seeded",
    **dict.fromkeys(("spawn", "__init__"), _MAKING),
    **dict.fromkeys(("set_state", "set_bit_generator", "__setstate__"), "A generator's state cannot be set"),
    **dict.fromkeys(
        ("get_state", "get_bit_generator", "__reduce__", "__getstate__"), "A generator's state cannot be read"
    ),
}
"""The methods other than draws that use a generator's state, each with the error that it raises during tracing."""
_ALIASES = {"ranf": "random_sample", "sample": "random_sample"}
_NEED_HOST_ARRAYS = ("networkx.", "pandas.", "scipy.", "skimage.", "sklearn.", "statsmodels.")
"""Packages that take a generator and treat its draws as NumPy's own arrays, as by passing them to compiled code."""


def _from_host_values(function: Function, args: Args, kwargs: Kwargs) -> Any:
    options = {name: to_host(value) for name, value in kwargs.items()} if kwargs else kwargs
    return call_as_numpy(retrying_draw, function, *map(to_host, args), **options)  # NumPy's methods call one another.


def draw(function: Function, args: Args, kwargs: Kwargs, first: int) -> Any:
    """Call one of NumPy's drawing functions. Its own arguments start at `first`, after any generator."""
    written = kwargs.get("out")
    if function.__name__ == "shuffle":
        written = args[first] if len(args) > first else kwargs.get("x")
    if not isinstance(written, Handle):
        return _from_host_values(function, args, kwargs)
    is_shared = (buffer := np.asarray(written)).flags.writeable
    buffer = buffer if is_shared else buffer.copy("K")

    def convert(arg: object) -> object:
        return buffer if arg is written else to_host(arg)

    result = call_as_numpy(function, *map(convert, args), **{name: convert(value) for name, value in kwargs.items()})
    if not is_shared:
        written[...] = buffer
    return written if result is buffer else result


def _drawing(function: Function, first: int) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if trace_hook.open_traces and (trace := trace_hook.current()) is not None:
            if is_plain():
                trace_hook.refuse("A callback cannot draw", "Draw an array first, and pass it in.")
            generator, name = args[0] if first else np.random.mtrand._rand, function.__name__
            return trace.draw(generator, _ALIASES.get(name, name), args[first:], kwargs)
        if first and args:
            catch_up(args[0])
        if is_plain():
            return function(*args, **kwargs)
        is_for_a_library = str(sys._getframe(1).f_globals.get("__name__")).startswith(_NEED_HOST_ARRAYS)
        if not is_for_a_library and (device := default_device())._splits:
            if (drawn := call_as_numpy(creation.draw, device, function, args, kwargs, first)) is not None:
                return drawn
        box = [draw(function, args, kwargs, first)]
        return box[0] if is_for_a_library else placed(box)

    takes_lengths = function.__name__ in ("rand", "randn")
    return functools.wraps(function)((EagerDrawMethod if first else EagerDraw)(None, call, function, takes_lengths))


def _refusing_traces(function: Function, message: str) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        trace_hook.refuse(message)
        if args:
            catch_up(args[0])
        return function(*args, **kwargs)

    return call


def _wrapped(name: str, function: Function, first: int) -> Function:
    if name not in _NOT_DRAWS:
        return _drawing(function, first)
    return _refusing_traces(_drawing(function, first) if name == "seed" else function, _NOT_DRAWS[name])


class _AcceptsNumpyInstances(type):
    """A metaclass for which NumPy's own generators count as instances too."""

    def __instancecheck__(cls, instance: object) -> bool:
        is_ours = cls in (Generator, RandomState)
        return isinstance(instance, cls.__bases__[0]) if is_ours else super().__instancecheck__(instance)


def _subclass(own: Any) -> Any:
    """A subclass of NumPy's `Generator` or `RandomState` whose draws return tensors and can be traced."""

    def reduce(generator: Any) -> tuple[object, ...]:
        """NumPy's ``__reduce__``, changed so that a copy or a pickle keeps this class."""
        return (Generator if own is np.random.Generator else RandomState), *own.__reduce__(generator)[1:]

    names = {name for name in dir(own) if not name.startswith("_") or name in _NOT_DRAWS}
    bits = property(_refusing_traces(bits_of, "A generator's state cannot be read or set"))
    methods: dict[str, object] = {
        name: bits if name == "bit_generator" else _wrapped(name, getattr(own, name), 1) for name in names
    }
    methods |= {"_bit_generator": bits, "__reduce__": _wrapped("__reduce__", reduce, 1)}
    return _AcceptsNumpyInstances(
        own.__name__, (own, Watched), methods | {"__module__": "parallel_device.numpy.random", "__doc__": own.__doc__}
    )


hooks.packages_of_host_draws = _NEED_HOST_ARRAYS
Generator = _subclass(np.random.Generator)
RandomState = _subclass(np.random.RandomState)


@functools.wraps(np.random.default_rng)
def default_rng(seed: Any = None) -> Any:
    if not isinstance(seed, np.random.Generator):
        trace_hook.refuse(_MAKING)
    generator = np.random.default_rng(to_host(seed))
    return generator if generator is seed or is_plain() else Generator(generator.bit_generator)


def wrap_attribute(name: str, found: Any) -> Any:
    """The object that the one import exposes for the attribute `name` of ``numpy.random``."""
    if own := {"Generator": Generator, "RandomState": RandomState, "default_rng": default_rng}.get(name):
        return own
    return _wrapped(name, found, 0) if callable(found) and not isinstance(found, type) else found
