"""Machine code from signatures, through llvmlite. One thread at a time may call it."""

import ctypes
import functools
import itertools
import re
import time
import weakref
from collections.abc import Callable, Hashable

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from .addresses import DATA, word_at
from .band_driver import band_module
from .crew import Driver
from .driver import driver_module
from .flags import DIVISIONS
from .fold_nests import fold_module
from .folds import FoldSignature
from .kernel import Node
from .manners import give_way
from .native import Code, Motion, Signature
from .nests import module_of

_OLDEST = (0, 45)
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_SPIN_SECONDS = 150e-6
"""About what it takes to wake a thread, and longer than the Python between two kernels."""

_LIBRARIES_EACH = 32
"""A linker keeps 10 KB for every library that it ever had, so it is replaced after this many."""

_numbers = itertools.count()


class Library:
    """Machine code, which is freed with this."""

    def __init__(self, tracker: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
        self._tracker = tracker
        # The finalizer holds both, so the cyclic collector cannot dispose of the linker first.
        weakref.finalize(self, lambda _: tracker.close(), linker).atexit = False

    def __getitem__(self, name: str) -> int:
        """The address of a function."""
        return int(self._tracker[name])


def start() -> Callable[[Hashable], Code]:
    """The function that compiles. Raises ImportError or OSError if there can be none in this process."""
    if tuple(map(int, re.findall(r"\d+", llvmlite.__version__)[:2])) < _OLDEST:  # Numba may have pinned it.
        raise ImportError(f"llvmlite {llvmlite.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}.")
    llvm.check_jit_execution()  # Without executable memory, LLVM would end the process.
    if word_at(id(probe := np.empty(1)) + DATA).value != probe.ctypes.data:
        raise OSError("NumPy's arrays are not laid out as its C header says.")
    _flag_bits()
    return _code_for


@functools.cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> llvm.LLJIT:
    return llvm.create_lljit_compiler(_machine())


def _text_of(source: ir.Module) -> str:
    for function in source.functions:
        for instruction in itertools.chain.from_iterable(block.instructions for block in function.blocks):
            str(instruction)  # It remembers its text.
            give_way()
    return str(source)


@functools.cache
def _register_bytes() -> int:
    features = llvm.get_host_cpu_features()
    return 64 if features.get("avx512f") else 32 if features.get("avx") else 16


def _link(source: ir.Module, *names: str) -> Library:
    """There is no fast-math and no contraction into fused multiply-adds, so the bits are NumPy's."""
    machine, number = _machine(), next(_numbers)
    source.data_layout = str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = False
    with llvm.create_context() as context, llvm.parse_assembly(_text_of(source), context) as module:
        module.verify()
        with llvm.create_pass_builder(machine, tuning) as builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            # The class inherits an empty `_dispose` ahead of this one, so closing it would free nothing.
            llvm.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()
        image = machine.emit_object(module)
    library = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for name in names:
        library.export_symbol(name)
    linker = _linker(number // _LIBRARIES_EACH)
    return Library(library.link(linker, f"library{number}"), linker)


def _source_of(signature: Hashable, triple: str) -> tuple[ir.Module, int]:
    """A module with the function ``kernel``, and the bytes of scratch that it needs."""
    if isinstance(signature, Signature):
        return module_of(signature, triple, _register_bytes())
    return fold_module(signature, triple) if isinstance(signature, FoldSignature) else band_module(triple), 0


def _compile(signature: Hashable, flag_bits: dict[str, int]) -> Code:
    source, scratch_bytes = _source_of(signature, _machine().triple)
    library = _link(source, "kernel")
    return Code(_ENTRY(library["kernel"]), library["kernel"], scratch_bytes, flag_bits, library, _driver())


def _code_for(signature: Hashable) -> Code:
    return _compile(signature, _flag_bits())


@functools.cache
def _driver() -> Driver:
    library = _link(driver_module(_machine().triple), "spin", "lead", "serve", "call")
    word, text = ctypes.c_void_p, ctypes.c_char_p
    spin = ctypes.PYFUNCTYPE(ctypes.c_int32, text, word, word, word)(library["spin"])

    def turns(yields: bool, trial: int = 64) -> int:
        """Processors differ tenfold in how long they pause, so it is measured."""
        began = time.perf_counter()
        spin(bytes(8), 0, trial, int(yields))
        return int(trial * _SPIN_SECONDS / max(time.perf_counter() - began, 1e-6)) + 1

    return Driver(
        ctypes.CFUNCTYPE(ctypes.c_int32, word, word, text, word, word, word)(library["lead"]),
        ctypes.CFUNCTYPE(None, word, word)(library["serve"]),
        ctypes.CFUNCTYPE(None, word, word)(library["call"]),
        (max(turns(False) for _ in range(5)), max(turns(True) for _ in range(5))),
        library,
    )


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

    return {name: raised(*operands) & ~raised(1.0, 3.0) for name, operands in DIVISIONS.items()}
