"""Sharing the GIL with the program. A thread that wants it back would otherwise wait 5 ms, after each NumPy call."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_TURN = 100e-6
"""How long the compiler runs Python before it steps aside."""


class _PerThread(threading.local):
    turn_ends = float("inf")


_own = _PerThread()


def give_way(*_: object) -> None:
    """Let other threads run, if this one is in the background and has had its turn."""
    if time.perf_counter() > _own.turn_ends:
        time.sleep(_TURN)
        enter_background()


def enter_background() -> None:
    _own.turn_ends = time.perf_counter() + _TURN


@contextlib.contextmanager
def giving_way() -> Iterator[None]:
    """For code that does not call `give_way` itself, such as an import. It makes each call slower."""
    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(give_way)
    try:
        yield
    finally:
        sys.setprofile(None)
