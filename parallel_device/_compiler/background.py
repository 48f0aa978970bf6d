"""Compiling on a thread of its own, while NumPy's loops serve. All engines of the process share what it makes."""

import atexit
import collections
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Hashable

from .._runtime.waiting import locked
from .manners import enter_background, giving_way
from .native import Code, Order

_compiling = threading.RLock()
"""Held for a whole compilation, imports included. The target machine serves one at a time."""
_queue: collections.deque[Order] = collections.deque()
_is_exiting = threading.Event()
_started = threading.Event()
has_started = _started.is_set
"""Whether anything has been asked for, so that importing the compiler is paid for or under way."""
_held_for_fork = contextlib.ExitStack()


@functools.cache
def _load_compiler() -> Callable[[Hashable], Code] | None:
    """`None` if llvmlite is missing or too old, or the system refuses executable memory."""
    try:
        with giving_way():
            from . import jit

        return jit.start()
    except (ImportError, OSError):
        return None


def _fill(order: Order) -> None:
    if order.code is None and not _is_exiting.is_set() and (compile_signature := _load_compiler()):
        order.code = compile_signature(order.signature)


def compile_now(order: Order) -> None:
    """Give an order its code, if this process can have any."""
    _started.set()
    locked(_compiling, _fill, order)


def compile_later(order: Order) -> None:
    """`compile_now` on another thread."""
    if order.code is None:
        _started.set()
        _queue.append(order)
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting, or has no thread to spare.
            threading.Thread(target=_work, name="parallel_device compiler", daemon=True).start()


def _work() -> None:
    enter_background()
    finish()


def finish() -> None:
    """Return once everything that has been asked for is compiled."""
    while locked(_compiling, _fill_next):
        pass


def _fill_next() -> bool:
    if not _queue:
        return False
    order = _queue.popleft()
    try:
        _fill(order)
    except Exception as error:
        order.errors.append(error)
    return True


@atexit.register
def _stop() -> None:
    """A thread that is still inside LLVM when its statics are destroyed would crash the process."""
    _is_exiting.set()
    locked(_compiling, _queue.clear)


def _before_fork() -> None:
    """A child would inherit these locks held, by threads that it does not have."""
    _compiling.acquire()
    if (library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)) is not None:
        _held_for_fork.enter_context(library._lock)


def _after_fork() -> None:
    _held_for_fork.close()
    _compiling.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
