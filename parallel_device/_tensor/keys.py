"""Basic indices: those that give views."""

import functools
import operator
from typing import Any

from .._program.program import View, view_of
from .._program.types import Args


def is_basic(key: Any) -> bool:
    """Whether an index is plainly basic, and so holds nothing that can change."""
    for entry in key if type(key) is tuple else (key,):
        if (kind := type(entry)) is int:
            continue
        if kind is slice:
            start, stop, step = entry.start, entry.stop, entry.step
            if not ((start is None or type(start) is int) and (stop is None or type(stop) is int)):
                return False
            if step is not None and type(step) is not int:
                return False
        elif entry is not None and entry is not Ellipsis:
            return False
    return True


def view_by(key: Any) -> View:
    """The view that a basic index takes."""
    frozen: Args = ()
    for entry in key if type(key) is tuple else (key,):
        frozen += ((entry.start, entry.stop, entry.step) if type(entry) is slice else entry,)
    return _thawed_view(frozen)


@functools.lru_cache(maxsize=4096)
def _thawed_view(frozen: tuple[Any, ...]) -> View:
    """Slices come as tuples, since before Python 3.12 they cannot be hashed."""
    return view_of(operator.getitem, (tuple(slice(*each) if type(each) is tuple else each for each in frozen),), {})
