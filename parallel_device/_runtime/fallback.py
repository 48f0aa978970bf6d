"""What happens to the error of a fast path. Any thread may call this.

A fast path that raises leaves the op to the slow path, which usually meets the same error and reports it. If it does
not, the fast path has a bug that the right result would hide, so the tests listen here and fail.
"""

import warnings
from collections.abc import Callable

from .._native.core import hooks

listeners: list[Callable[[Exception], None]] = []
_has_warned = False


def note_fallback(error: Exception) -> None:
    """Tell the listeners of an error that the slow path is expected to meet too."""
    for listener in listeners:
        listener(error)


def warn_of_bug(error: Exception) -> None:
    """Report an error that no input should cause. A process warns once."""
    global _has_warned
    note_fallback(error)
    if not _has_warned:
        message = f"The compiler of parallel_device failed ({error!r}). Results are right, but slower."
        warnings.warn(f"{message} Please report it.", stacklevel=1)
        _has_warned = True


hooks.note_fallback = note_fallback


class Declined(Exception):
    """Raised by a rule that does not cover a call, before it has written anything. A more general path takes it."""


def require(condition: object) -> None:
    if not condition:
        raise Declined
