"""NumPy's random numbers, as tensors. Every draw is made on the host by NumPy, through `draw`."""

import functools
import re
import sys
from typing import Any

import numpy as np

from ..._program.types import Args, Function, Kwargs
from ..._tensor.handle import Handle
from ..._tensor.writes import assign
from .crossing import is_plain, placed, plainly, to_host

_NOT_DRAWS = frozenset("bit_generator spawn get_state set_state get_bit_generator set_bit_generator".split())


def draw(function: Function, args: Args, kwargs: Kwargs, first: int) -> Any:
    """Call one of NumPy's drawing functions. Its own arguments start at `first`, after any generator."""
    written = kwargs.get("out")
    if function.__name__ == "shuffle":
        written = args[first] if len(args) > first else kwargs.get("x")
    if not isinstance(written, Handle):
        options = {name: to_host(value) for name, value in kwargs.items()} if kwargs else kwargs
        return plainly(function, *map(to_host, args), **options)  # NumPy's methods call one another.
    buffer = np.array(written)

    def convert(arg: object) -> object:
        return buffer if arg is written else to_host(arg)

    result = plainly(function, *map(convert, args), **{name: convert(value) for name, value in kwargs.items()})
    assign(written, buffer)
    return written if result is buffer else result


@functools.lru_cache(1024)
def _is_library(filename: str) -> bool:
    """An installed library that is handed a generator passes its draws to compiled code, which needs real arrays."""
    return re.search(r"[\\/](site|dist)-packages[\\/]", filename) is not None


def _drawing(function: Function, first: int) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_plain():
            return function(*args, **kwargs)
        box = [draw(function, args, kwargs, first)]
        return (
            box[0]
            if type(box[0]) is not np.ndarray or _is_library(sys._getframe(1).f_code.co_filename)
            else placed(box)
        )

    return call


class _CountsNumpys(type):
    """NumPy's own generators, which unpickling gives, are instances too."""

    def __instancecheck__(cls, instance: object) -> bool:
        is_ours = cls in (Generator, RandomState)
        return isinstance(instance, cls.__bases__[0]) if is_ours else super().__instancecheck__(instance)


def _subclass(own: type) -> Any:
    names = {name for name in dir(own) if not name.startswith("_")} - _NOT_DRAWS
    methods = {name: _drawing(getattr(own, name), 1) for name in names}
    return _CountsNumpys(
        own.__name__, (own,), methods | {"__module__": "parallel_device.numpy.random", "__doc__": own.__doc__}
    )


Generator = _subclass(np.random.Generator)
RandomState = _subclass(np.random.RandomState)


@functools.wraps(np.random.default_rng)
def default_rng(seed: Any = None) -> Any:
    generator = np.random.default_rng(to_host(seed))
    return generator if generator is seed or is_plain() else Generator(generator.bit_generator)


def stand_in(name: str, found: Any) -> Any:
    """What stands for a name of ``numpy.random``."""
    if own := {"Generator": Generator, "RandomState": RandomState, "default_rng": default_rng}.get(name):
        return own
    return _drawing(found, 0) if callable(found) and not isinstance(found, type) and name not in _NOT_DRAWS else found
