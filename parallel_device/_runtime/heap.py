"""Giving freed memory back to the system. glibc keeps up to 64 MiB of it for every thread, even one that has ended."""

import ctypes
import functools
import sys

_BLOCK_BYTES = 2**20
_BLOCKS = 64
"""This many blocks fill the largest heap that a thread can have."""


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if sys.platform != "linux" or not hasattr(library := ctypes.PyDLL(None), "malloc_trim"):
        return None
    library.malloc.restype, library.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    library.free.restype, library.free.argtypes = None, [ctypes.c_void_p]
    library.malloc_trim.argtypes = [ctypes.c_size_t]
    return library


class Heaps:
    """The heaps of some threads that are about to end."""

    def __init__(self) -> None:
        self._plugs: list[int | None] = []

    def add_own(self) -> None:
        """Hold a block at the end of this thread's heap, since ``malloc_trim`` skips a thread heap's free end."""
        if libc := _glibc():
            blocks = [libc.malloc(_BLOCK_BYTES) for _ in range(_BLOCKS)]
            self._plugs.append(blocks.pop())
            for block in blocks:
                libc.free(block)

    def trim(self) -> None:
        """Return the free pages to the system."""
        if libc := _glibc():
            libc.malloc_trim(0)
            while self._plugs:
                libc.free(self._plugs.pop())
