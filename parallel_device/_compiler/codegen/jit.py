"""Machine code for a signature: object code from the disk or the compiler, linked. One thread at a time may use it."""

import ctypes
import functools
import itertools
import re
import struct
import weakref
from collections.abc import Callable, Hashable

import llvmlite
import llvmlite.binding as llvm

from ..._native.core import AWAIT_WORD
from .. import disk_cache
from ..launch.gil import giving_way
from ..launch.native import Code, Signature, numpy_loop
from ..passes.reduction_loops import ReductionSignature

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
    return _code_of


@functools.cache
def _processor() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _machine() -> llvm.TargetMachine:
    name, features = _processor()
    return llvm.Target.from_default_triple().create_target_machine(cpu=name, features=features, opt=2, jit=True)


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> llvm.LLJIT:
    return llvm.create_lljit_compiler(_machine())


def _addresses_for(signature: Hashable) -> list[int]:
    """What goes in a library's table ``addresses``, since it differs from one process to the next."""
    if isinstance(signature, Signature):
        return [address for expr in signature.exprs for address in numpy_loop(expr) or (0, 0)]
    return [AWAIT_WORD] if isinstance(signature, ReductionSignature) else []


def _link(image: bytes, addresses: list[int]) -> Library:
    number = next(_numbers)
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol("kernel")
    if addresses:
        builder.export_symbol("addresses")
    linker = _linker(number // _LIBRARIES_EACH)
    library = Library(builder.link(linker, f"library{number}"), linker)
    if addresses:
        ctypes.memmove(library["addresses"], struct.pack(f"={len(addresses)}Q", *addresses), 8 * len(addresses))
    return library


def _code_of(signature: Hashable) -> Code:
    """An entry on disk is eight bytes for the size of the scratch, and then the object code."""
    target = " ".join([_machine().triple, *_processor()])
    if (entry := disk_cache.load(signature, target)) is None:
        with giving_way():
            from .object_code import object_code_of

        image, scratch_bytes = object_code_of(signature, _machine())
        disk_cache.store(signature, target, entry := scratch_bytes.to_bytes(8) + image)
    library = _link(entry[8:], _addresses_for(signature))
    return Code(_ENTRY(library["kernel"]), library["kernel"], int.from_bytes(entry[:8]), library)
