"""Telling from reference counts whether anything else can see an array's memory."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def _references(box: list[Any], position: int) -> tuple[int, int]:
    return sys.getrefcount(box[position]), sys.getrefcount(box[position].base)


# Interpreters count their own temporary references differently, so the counts are measured.
_SOLE, _SOLE_BASE = _references([np.empty(2)[1:]], 0)


def is_exclusive(box: list[Any], position: int, is_pooled: Callable[[Any], bool]) -> bool:
    """Whether ``box[position]`` is the only way to its memory, and may be written.

    The caller must hold no other reference to the array. A pool's reference to its base does not count.
    """
    own, shared = _references(box, position)
    array = box[position]
    if own != _SOLE or not getattr(array.flags, "writeable", True):
        return False
    base = array.base
    if base is None:
        return bool(array.flags.owndata)
    return type(base) is type(array) and base.flags.owndata and shared - is_pooled(base) == _SOLE_BASE


def is_unreferenced(box: list[Any], position: int) -> bool:
    """Whether nothing but `box` refers to the array at this position."""
    return _references(box, position)[0] == _SOLE
