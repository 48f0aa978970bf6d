"""The files that ``load(mmap_mode="r")`` has mapped. Any thread may use this.

Such a file can be rewritten or truncated at any time, so an op that reads one finishes before it returns,
or else reads a snapshot.
"""

import weakref

import numpy as np

from .._ir.layout import copy_with_layout
from .._ir.program import follow
from .._ir.types import Array, Component
from .._runtime.step import Storage, Unplaced
from .value import Value

_ids: set[int] = set()
"""The ids of the live ``mmap`` objects."""


def _owner(array: Component) -> object:
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array


def add(array: Array) -> None:
    """Remember the file behind a memory map."""
    owner = _owner(array)
    _ids.add(id(owner))
    weakref.finalize(owner, _ids.discard, id(owner))


def is_read_by(value: Value) -> bool:
    """Whether a value is a view of a mapped file. An unfinished one never is, since its op would have waited."""
    parts = value.storage.entries() if _ids else ()
    return any(id(_owner(each.host if type(each) is Unplaced else each)) in _ids for each in parts)


def snapshot(value: Value) -> Storage:
    """An in-memory copy of a view of a mapped file, with the same layout."""

    def copied(index: int) -> Component:
        part = value.storage.parts[index]
        copy = copy_with_layout(np.asarray(follow(part.host if type(part) is Unplaced else part, value.path, index)))
        array = copy[()] if value.spec and value.spec.scalar else copy
        return Unplaced(array) if type(part) is Unplaced else array

    count = len(value.storage.parts)
    return Storage([copied(0)] * count if value.replicated else list(map(copied, range(count))))
