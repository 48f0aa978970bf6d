"""Machine code from signatures, through llvmlite. Any thread may call it."""

import ctypes
import functools
import itertools
import os
import re
import threading
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from .kernel import Node
from .native import Code, Motion, Signature
from .nests import module_of

_OLDEST = (0, 45)
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

_lock = threading.RLock()
"""The target machine serves one compilation at a time."""
_numbers = itertools.count()


def _before_fork() -> None:
    """A child would inherit these locks held, by threads that it does not have."""
    _lock.acquire()
    llvm.ffi.lib._lock.__enter__()


def _after_fork() -> None:
    llvm.ffi.lib._lock.__exit__(None, None, None)
    _lock.release()


def start() -> Callable[[Signature], Code]:
    """The function that compiles. Raises ImportError or OSError if there can be none in this process."""
    if tuple(map(int, re.findall(r"\d+", llvmlite.__version__)[:2])) < _OLDEST:  # Numba may have pinned it.
        raise ImportError(f"llvmlite {llvmlite.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}.")
    llvm.check_jit_execution()  # Without executable memory, LLVM would end the process.
    with _lock:
        _flag_bits()
    return _code_for


@functools.cache
def _toolchain() -> tuple[llvm.TargetMachine, llvm.LLJIT]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    linker = llvm.create_lljit_compiler(machine)
    linker._owned = True  # It is never disposed of, so that no code can outlive it.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
    return machine, linker


def _compile(signature: Signature, flag_bits: dict[str, int]) -> Code:
    """There is no fast-math and no contraction into fused multiply-adds, so the bits are NumPy's."""
    machine, linker = _toolchain()
    source, scratch_bytes = module_of(signature, machine.triple)
    source.data_layout = str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = False
    with llvm.create_context() as context, llvm.parse_assembly(str(source), context) as module:
        module.verify()
        with llvm.create_pass_builder(machine, tuning) as builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            # The class inherits an empty `_dispose` ahead of this one, so closing it would free nothing.
            llvm.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()
        image = machine.emit_object(module)
    library = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol("kernel")
    tracker = library.link(linker, f"kernel{next(_numbers)}")
    return Code(_ENTRY(tracker["kernel"]), scratch_bytes, flag_bits, tracker)


@functools.lru_cache(maxsize=256)
def _code_for(signature: Signature) -> Code:
    with _lock:
        return _compile(signature, _flag_bits())


@functools.cache
def _flag_bits() -> dict[str, int]:
    """The values of C's FE_* constants differ between platforms, so raise each and look."""
    double = np.dtype(np.float64)
    division = Node(np.divide, (~0, ~1), (double,) * 3, double)
    code = _compile(Signature(1, ((double, Motion.SCALAR),) * 2, (division,), (), None, False), {})
    tiles, scratch = np.array([0, 1], np.int64), np.empty(code.scratch_bytes, np.uint8)

    def raised(first: float, second: float) -> int:
        header = np.array([tiles.ctypes.data, 0, 0], np.uint64)
        return code.function(header.tobytes() + np.array([first, second, 0, 0]).tobytes(), 0, 1, scratch.ctypes.data)

    cases = {"divide": (1.0, 0.0), "invalid": (0.0, 0.0), "over": (1e300, 1e-300), "under": (1e-300, 1e300)}
    return {name: raised(*operands) & ~raised(1.0, 3.0) for name, operands in cases.items()}
