"""Memory addresses to pass to machine code: of arrays, and of scratch."""

import ctypes

import numpy as np

from ..._ir.types import Array, DType
from ..._runtime.buffer_pool import ALIGNMENT

word_at = ctypes.c_size_t.from_address
DATA = object.__basicsize__
"""``word_at(id(array) + DATA).value`` is C's ``PyArray_DATA(array)``. ``array.ctypes.data`` takes ten times as long."""


def address_of(array: Array) -> int:
    return word_at(id(array) + DATA).value


class Scratch:
    """Aligned memory that is kept from one use to the next."""

    def __init__(self) -> None:
        self._held: tuple[Array, int] = np.empty(0, np.uint8), 0

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes. It may move when it grows."""
        buffer, address = self._held
        if len(buffer) < size:
            buffer = np.empty(size + 2 * ALIGNMENT, np.uint8)
            buffer = buffer[-buffer.ctypes.data % (2 * ALIGNMENT) :]
            self._held = _, address = buffer, buffer.ctypes.data
        return address

    def view(self, offset: int, length: int, dtype: DType) -> Array:
        return np.ndarray(length, dtype, self._held[0], offset)
