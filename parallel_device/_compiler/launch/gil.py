"""Yielding the GIL while compiling. The program would otherwise wait 5 ms for it after each NumPy call."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_TURN = 100e-6
"""How long the compiler runs Python before it steps aside."""


class _Turn(threading.local):
    turn_ends = float("inf")


_own = _Turn()


def give_way(*_: object) -> None:
    """Let other threads run, if this one is in the background and has had its turn."""
    if time.perf_counter() > _own.turn_ends:
        time.sleep(_TURN)
        enter_background()


def enter_background() -> None:
    """Mark this thread as a background one, and start its turn."""
    _own.turn_ends = time.perf_counter() + _TURN


@contextlib.contextmanager
def giving_way() -> Iterator[None]:
    """Call `give_way` from a profile hook, for code such as an import. This makes each call slower."""
    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(give_way)
    try:
        yield
    finally:
        sys.setprofile(None)
