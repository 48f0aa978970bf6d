"""Compiling signatures to machine code with llvmlite. Only one thread at a time may use this module."""

import ctypes
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Hashable

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from ..kernel import Expr
from ..launch.flags import DIVISIONS
from ..launch.gil import give_way
from ..launch.native import Code, Motion, Signature
from ..passes.reduction_loops import ReductionSignature
from .groups import group_module
from .loops import module_of
from .reductions import reduction_module

_OLDEST = (0, 45)
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

_LIBRARIES_EACH = 32
"""A linker keeps 10 KB for every library that it ever had, so it is replaced after this many."""

_numbers = itertools.count()


class Library:
    """A library of machine code, which is freed with this object."""

    def __init__(self, tracker: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
        self._tracker = tracker
        # The finalizer holds both, so the cyclic collector cannot dispose of the linker first.
        weakref.finalize(self, lambda _: tracker.close(), linker).atexit = False

    def __getitem__(self, name: str) -> int:
        """The address of a function."""
        return int(self._tracker[name])


def start() -> Callable[[Hashable], Code]:
    """Return the function that compiles a signature. Raises ImportError or OSError if this process cannot compile."""
    if tuple(map(int, re.findall(r"\d+", llvmlite.__version__)[:2])) < _OLDEST:  # Numba may have pinned it.
        raise ImportError(f"llvmlite {llvmlite.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}.")
    llvm.check_jit_execution()  # Without executable memory, LLVM would end the process.
    return functools.partial(_compile, flag_bits=_flag_bits())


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
    """Compile and link a module, without fast-math or fused multiply-adds, so that results match NumPy's exactly."""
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
    return reduction_module(signature, triple) if isinstance(signature, ReductionSignature) else group_module(triple), 0


def _compile(signature: Hashable, flag_bits: dict[str, int]) -> Code:
    source, scratch_bytes = _source_of(signature, _machine().triple)
    library = _link(source, "kernel")
    return Code(_ENTRY(library["kernel"]), library["kernel"], scratch_bytes, flag_bits, library)


@functools.cache
def _flag_bits() -> dict[str, int]:
    """Return the bit of each floating-point flag, found by raising it: C's FE_* constants differ by platform."""
    double = np.dtype(np.float64)
    division = Expr(np.divide, (~0, ~1), (double,) * 3, double)
    code = _compile(Signature(1, ((double, Motion.SCALAR),) * 2, (division,), (), None), {})
    tiles, scratch = np.array([0, 1], np.int64), np.empty(code.scratch_bytes, np.uint8)

    def raised(first: float, second: float) -> int:
        header = np.array([tiles.ctypes.data, 0], np.uint64)
        return code.function(header.tobytes() + np.array([first, second, 0, 0]).tobytes(), 0, 1, scratch.ctypes.data)

    return {name: raised(*operands) & ~raised(1.0, 3.0) for name, operands in DIVISIONS.items()}
