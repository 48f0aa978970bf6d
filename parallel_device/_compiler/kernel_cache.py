"""The kernel cache. It is bounded in bytes, because kernels differ a hundredfold in size."""

import weakref
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

GENERATION_BYTES = 16 * 2**20
"""Two generations are alive at most. With what LLVM needs while it compiles, they stay under 64 MiB."""

_KERNEL_BYTES = 48 * 2**10
"""The size of a library of machine code, and of its share of a linker."""
_PART_BYTES = 2**10
"""The size of an expression or input: its instructions, and its records in the program, kernel and binding."""
_TILE_BYTES = 256


class _Cache(Protocol):
    def cache_clear(self) -> None: ...


_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")
_C = TypeVar("_C", bound=_Cache)
_caches: set[weakref.ref[_Cache]] = set()


def holds_kernels(cache: _C) -> _C:
    """Register a cache to be cleared whenever a generation ends, and return it."""
    _caches.add(weakref.ref(cache, _caches.discard))
    return cache


class KernelCache(Generic[_Key, _Item]):
    """A cache with two generations. An item that nobody asks for during a whole generation is dropped.

    Threads that race may make an item twice, or miscount one. Neither is worth a lock.
    """

    def __init__(self, make: Callable[[_Key], _Item]) -> None:
        self._make = make
        self.cache_clear()

    def cache_clear(self) -> None:
        self._young: dict[_Key, _Item] = {}
        self._old: dict[_Key, _Item] = {}
        self._bytes = 0

    def __call__(self, key: _Key, parts: int, tiles: int) -> _Item:
        """Return the item for `key`, and charge for a new kernel with `parts` expressions and inputs, and `tiles`."""
        if self._bytes > GENERATION_BYTES:
            self._young, self._old, self._bytes = {}, self._young, 0
            for cache in filter(None, [reference() for reference in _caches.copy()]):
                cache.cache_clear()  # Kernels that are still in use then come back here.
        self._bytes += parts * _PART_BYTES + tiles * _TILE_BYTES
        if (item := self._young.get(key)) is None:
            self._bytes += _KERNEL_BYTES
            item = self._young.setdefault(key, self._old.pop(key, None) or self._make(key))
        return item
