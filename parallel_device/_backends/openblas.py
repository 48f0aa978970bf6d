"""Having the idle threads of OpenBLAS sleep sooner. They would spin for about 0.1 s, on cores that our ops need."""

import ctypes
import os
import threading

import numpy as np

_VARIABLE = "OPENBLAS_THREAD_TIMEOUT"
_LOG2_CYCLES = 19
"""About 0.2 ms, so that the threads are still awake for a product that follows at once."""


def shorten_blas_spinning() -> None:
    """Set the timeout of NumPy's OpenBLAS, unless the user has, or another thread could be inside it.

    OpenBLAS reads the timeout when it starts its threads. So they are stopped, as they are before a fork, and its next
    call starts them again.
    """
    if _VARIABLE in os.environ or threading.active_count() > 1:
        return
    linked = ctypes.PyDLL(np._core._multiarray_umath.__file__)  # type: ignore[attr-defined]
    if not (hasattr(linked, "openblas_read_env") and hasattr(linked, "blas_thread_shutdown_")):
        return
    try:
        os.environ[_VARIABLE] = str(_LOG2_CYCLES)
        linked.openblas_read_env()
    finally:
        os.environ.pop(_VARIABLE, None)
    linked.blas_thread_shutdown_()
