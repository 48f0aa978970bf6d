"""The command with no script: what is installed, and how fast one formula runs here."""

import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .._api.default import default_device
from .._api.device import ParallelDevice
from .._compiler.launch.engine import is_installed
from .._runtime.imports import load

_LENGTH = 2**23
_COMPILE_TIMEOUT = 30.0
"""The most seconds to wait for the compiler."""


def _formula(a: Any, b: Any, c: Any) -> Any:
    return np.sqrt(a * a + b * b) * c + (a - b) / (c + 2.0) - 0.5 * a


def _milliseconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def _warm_up(dev: ParallelDevice, run: Callable[[], object]) -> str:
    """Run until the kernel is compiled, so that no timing shares the cores with LLVM. Returns how fusion runs."""
    if not is_installed():
        return "blocked (the extra jit adds compiled kernels)"
    began = time.perf_counter()
    while not dev.stats()["kernels_compiled"]:
        if time.perf_counter() - began > _COMPILE_TIMEOUT:
            return f"blocked (llvmlite is installed, but compiled nothing in {_COMPILE_TIMEOUT:.0f} s)"
        run()
    return f"compiled (llvmlite), after a warm-up of {time.perf_counter() - began:.1f} s"


def check_install() -> int:
    print(f"parallel_device {load('parallel_device').__version__}")
    print(f"Python {platform.python_version()}, NumPy {np.__version__}")
    with default_device() as dev:
        print(f"Devices: {', '.join(dev.devices)}")
        arrays = np.random.default_rng(0).random((3, _LENGTH)) + 0.5
        tensors = [dev.shard(array) for array in arrays]
        print("Fusion:", _warm_up(dev, lambda: _formula(*tensors).wait()))
        plain, ours = _milliseconds(lambda: _formula(*arrays)), _milliseconds(lambda: _formula(*tensors).wait())
        is_same = np.array_equal(dev.gather(_formula(*tensors)), _formula(*arrays))
    print(f"sqrt(a*a + b*b)*c + (a - b)/(c + 2) - 0.5*a on {_LENGTH:,} values:")
    print(f"  NumPy {plain:.1f} ms, parallel_device {ours:.1f} ms: {plain / ours:.1f}x")
    print("  The results are identical." if is_same else "  THE RESULTS DIFFER. Please report this.")
    return 0 if is_same else 1
