"""Limiting the threads of BLAS while our own threads run in parallel. Any thread may set a limit."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .imports import import_on_use
from .waiting import locked

if TYPE_CHECKING:
    import threadpoolctl
else:
    import_on_use(globals(), "", "threadpoolctl")


@dataclass(slots=True)
class _BlasLibrary:
    """How to read and set the thread count of one loaded BLAS library."""

    read: Callable[[], int]
    write: Callable[[int], int | None]
    is_per_thread: bool
    returns_previous: bool = False
    """`write` returns the setting that it replaced, which may be "follow the process" and not a count."""
    own: int = 0
    """The user's own thread count, while a process-wide limit is lowered."""
    lowered: int = 0
    """The thread count that we have lowered the library to, or 0."""


def _library_of(controller: "threadpoolctl.LibController") -> _BlasLibrary:
    """The accessors of one library. Per-thread setters are named here, since threadpoolctl's vary with its version."""
    symbols = controller.dynlib
    if controller.internal_api == "mkl":
        return _BlasLibrary(symbols.MKL_Get_Max_Threads, symbols.MKL_Set_Num_Threads_Local, True, returns_previous=True)
    is_openmp = controller.internal_api == "openblas" and controller.threading_layer == "openmp"
    if is_openmp and hasattr(symbols, "omp_set_num_threads"):
        return _BlasLibrary(symbols.omp_get_max_threads, symbols.omp_set_num_threads, True)
    # The public setter makes the first thread that calls it the owner, and ignores all others, the user's included.
    write = getattr(controller, "_real_set_num_threads", controller.set_num_threads)
    return _BlasLibrary(lambda: controller.get_num_threads() or 1, write, False)


class BlasBudget:
    """The BLAS thread limits in force. A process-wide library gets the lowest. Any thread may call the methods."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._claims: dict[object, tuple[int, int]] = {}
        """For each owner: its limit, and the thread that asked."""
        self._libraries: dict[str, _BlasLibrary] = {}
        self._modules = 0

    def claim(self, owner: object, threads: int) -> list[_BlasLibrary]:
        """Lower the process-wide libraries, and return those that each thread must lower for itself."""
        if self._modules != (modules := len(sys.modules)):  # A scan takes a millisecond, and imports load libraries.
            found = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
            locked(self._lock, self._add_libraries, {each.filepath: _library_of(each) for each in found}, modules)
        locked(self._lock, self._claim, owner, threads)
        return [library for library in self._libraries.values() if library.is_per_thread]

    def release(self, owner: object) -> None:
        locked(self._lock, self._release, owner)

    def after_fork(self) -> None:
        """Drop the claims of other threads, since only the thread that forked lives on to release its own."""
        self._lock = threading.RLock()
        self._claims = {owner: claim for owner, claim in self._claims.items() if claim[1] == threading.get_ident()}
        if any(library.lowered for library in self._libraries.values()):
            self._apply()

    def _add_libraries(self, libraries: dict[str, _BlasLibrary], modules: int) -> None:
        self._libraries, self._modules = libraries | self._libraries, modules

    def _claim(self, owner: object, threads: int) -> None:
        self._claims[owner] = threads, threading.get_ident()
        self._apply()

    def _release(self, owner: object) -> None:
        self._claims.pop(owner, None)
        self._apply()

    def _apply(self) -> None:
        least = min(self._claims.values())[0] if self._claims else sys.maxsize
        for library in self._libraries.values():
            if library.is_per_thread:
                continue
            if (current := library.read()) != library.lowered:  # Then the user set it.
                library.own = current
            wanted = min(library.own, least)
            library.lowered = wanted if wanted < library.own else 0
            if wanted != current:
                library.write(wanted)


_budget = BlasBudget()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_budget.after_fork)


class blas_limit:
    """Inside the block, BLAS calls of this thread use at most `threads` threads. A lower limit stays.

    Where the limit is process-wide, other threads share it until the last block ends.
    """

    __slots__ = ("_previous", "_threads")

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._previous: list[tuple[_BlasLibrary, int]] = []

    def __enter__(self) -> None:
        try:
            for library in _budget.claim(self, self._threads):
                if (current := library.read()) > self._threads:
                    replaced = library.write(self._threads)
                    self._previous.append((library, replaced or 0 if library.returns_previous else current))
        except BaseException:  # Such as Ctrl-C, after which nothing else would end the claim.
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        while self._previous:
            library, setting = self._previous.pop()
            library.write(setting)
        _budget.release(self)
