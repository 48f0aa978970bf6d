"""Compiling on a background thread, while kernels run with NumPy. All engines of the process share the code."""

import atexit
import collections
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from ..._runtime.imports import import_on_use
from ..._runtime.waiting import locked

if TYPE_CHECKING:
    from .gil import enter_background, giving_way
    from .native import CacheEntry, Code
else:
    import_on_use(globals(), ".gil", "enter_background giving_way")

_compiling = threading.RLock()
"""Held for a whole compilation, imports included. The target machine serves one at a time."""
_queue: "collections.deque[CacheEntry]" = collections.deque()
_is_exiting = threading.Event()
_started = threading.Event()
has_started = _started.is_set
"""Whether anything has been asked for, so that importing the compiler is paid for or under way."""
_held_for_fork = contextlib.ExitStack()


@functools.cache
def _load_compiler() -> "Callable[[Hashable], Code] | None":
    """The function that compiles. `None` if llvmlite is missing or too old, or executable memory is refused."""
    try:
        with giving_way():
            from ..codegen import jit

        return jit.start()
    except (ImportError, OSError):
        return None


def _fill(entry: "CacheEntry") -> None:
    if entry.code is None and not _is_exiting.is_set() and (compile_signature := _load_compiler()):
        entry.code = compile_signature(entry.signature)


def compile_now(entry: "CacheEntry") -> None:
    """Compile a cache entry on this thread, if this process can compile."""
    _started.set()
    locked(_compiling, _fill, entry)


def compile_later(entry: "CacheEntry") -> None:
    """Compile a cache entry on another thread. Does not wait."""
    if entry.code is None:
        _started.set()
        _queue.append(entry)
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
    entry = _queue.popleft()
    try:
        _fill(entry)
    except Exception as error:
        entry.errors.append(error)
    return True


@atexit.register
def _stop() -> None:
    """Wait for the compiler at exit. A thread inside LLVM when its statics are destroyed would crash the process."""
    _is_exiting.set()
    locked(_compiling, _queue.clear)


def _before_fork() -> None:
    """Take the compiler's locks, or a child could inherit them held by threads that it does not have."""
    _compiling.acquire()
    if (library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)) is not None:
        _held_for_fork.enter_context(library._lock)


def _after_fork() -> None:
    _held_for_fork.close()
    _compiling.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
