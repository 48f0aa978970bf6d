"""A cached property that takes no lock.

On Python 3.11, each of ``functools``'s has one lock for all instances. Two threads deadlock if they compute properties
that read each other's in opposite orders, and a forked child may inherit a lock that is held.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class cached_property(Generic[_T]):
    """Threads that race may each compute the value, and all get the first that was stored."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
