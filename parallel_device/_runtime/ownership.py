"""Telling from reference counts whether anything else can see an object, or an array's memory."""

import sys
from collections.abc import Callable, Sequence
from typing import Any


def _references(box: Sequence[Any], position: int) -> int:
    return sys.getrefcount(box[position])


# Interpreters count their own temporary references differently, so the count is measured.
_TEMPORARY = _references([object()], 0) - 1


def holders(box: Sequence[Any], position: int = 0) -> int:
    """How many references there are to ``box[position]``, the box's own included."""
    return sys.getrefcount(box[position]) - _TEMPORARY


def is_exclusive(
    box: Sequence[Any], position: int, is_pooled: Callable[[Any], bool] | None = None, known: int = 1
) -> bool:
    """Whether ``box[position]`` is the only way to its memory, and may be written.

    The array must have no holders but the `known` ones. A buffer pool's reference to its base does not count.
    """
    if holders(box, position) != known or not getattr((array := box[position]).flags, "writeable", True):
        return False
    if array.base is None:
        return bool(array.flags.owndata)
    if type(array.base) is not type(array) or not array.base.flags.owndata:
        return False
    others = holders([array.base]) - 2  # The array and the new list hold it.
    return others == 0 or (others == 1 and is_pooled is not None and is_pooled(array.base))
