"""Telling from reference counts whether anything else can see an object, or an array's memory."""

import sys
from collections.abc import Sequence
from typing import Any


def _references(box: Sequence[Any], position: int) -> int:
    return sys.getrefcount(box[position])


# Interpreters count their own temporary references differently, so the count is measured.
_TEMPORARY = _references([object()], 0) - 1


def holders(box: Sequence[Any], position: int = 0) -> int:
    """How many references there are to ``box[position]``, the box's own included."""
    return sys.getrefcount(box[position]) - _TEMPORARY


def is_exclusive(box: Sequence[Any], position: int) -> bool:
    """Whether ``box[position]`` is the only reference to its memory, and may be written."""
    if holders(box, position) != 1 or not getattr((array := box[position]).flags, "writeable", True):
        return False
    if array.base is None:
        return bool(array.flags.owndata)
    is_owner = type(array.base) is type(array) and array.base.flags.owndata
    return is_owner and holders([array.base]) == 2  # The array and the new list hold it.
