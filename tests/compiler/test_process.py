"""What the compiler does to its process: the memory that stays, and the systems that refuse it."""

import platform

import numpy as np
import pytest
from programs import record
from support import run_script

from parallel_device._compiler.launch import native
from parallel_device._compiler.passes.lower import lower
from parallel_device._ir.metadata import dense_meta

pytest.importorskip("llvmlite")

from parallel_device._compiler.codegen import object_code

glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about glibc's heaps.")


def signature():
    program, inputs, _ = record(lambda a: [a * a + a], dense_meta((2**20,), np.dtype(float)))
    (kernel,) = lower(program, tuple(inputs))
    return native.bind(kernel, 1, False).signature


def output_of(source):
    result = run_script(source)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("triple", "fence", "flags"),
    [
        ("x86_64-unknown-linux-gnu", '@"llvm.x86.sse.sfence"()', 2**31 - 1),
        ("aarch64-unknown-linux-gnu", "fence seq_cst", 2**31 - 1),
        ("powerpc64le-unknown-linux-gnu", "fence seq_cst", sum(1 << bit for bit in range(25, 30))),
    ],
)
def test_each_processor_has_its_own_fence_and_flags(triple, fence, flags):
    text = str(object_code.source_of(signature(), triple)[0])
    assert fence in text[text.rindex("!nontemporal") :]
    assert text.count('call i32 @"fetestexcept"') == text.count(f'@"fetestexcept"(i32 {flags})') == 2


@glibc
def test_a_compilation_leaves_little_behind():
    grown = output_of("""
        import ctypes, gc
        from parallel_device._compiler.codegen import jit
        from parallel_device._compiler.kernel import Expr
        from parallel_device._compiler.launch.native import Motion, Signature

        class Usage(ctypes.Structure):
            _fields_ = [("before", ctypes.c_int * 7), ("allocated", ctypes.c_int), ("after", ctypes.c_int * 2)]

        usage, compile_signature, double = ctypes.CDLL(None).mallinfo, jit.start(), np.dtype(float)
        usage.restype = Usage
        node = Expr(np.add, (~0, ~0), (double,) * 3, double)

        def allocated_after(count):
            for _ in range(count):
                compile_signature(Signature(1, ((double, Motion.SCALAR),), (node,), ((0, Motion.DENSE),), None))
            gc.collect()
            return usage().allocated

        before = allocated_after(3)
        print((allocated_after(16) - before) // 16)
    """)
    assert int(grown) < 30_000


def test_kernels_of_closed_devices_can_be_collected():
    output = output_of("""
        import gc, weakref
        from parallel_device._compiler import kernel_cache
        from parallel_device._compiler.codegen import jit
        from parallel_device._compiler.launch import native

        pdev._thresholds.thresholds.hot, jit._LIBRARIES_EACH, host = 0, 1, np.arange(2.0**18)
        libraries, link = [], jit._link
        jit._link = lambda *args: libraries.append(weakref.ref(library := link(*args))) or library
        for _ in range(2):
            with pdev.ParallelDevice(2) as dev:
                x = dev.shard(host)
                assert np.array_equal(dev.gather(np.where(x > 1, x, 0)), np.where(host > 1, host, 0))
            dev.cycle = dev  # Only the cyclic collector can free it now.
            del dev, x
            for cache in filter(None, [reference() for reference in kernel_cache._caches.copy()]):
                cache.cache_clear()
            native.cache_entry_for.cache_clear()
            gc.collect()
        print(sum(library() is None for library in libraries))
    """)
    assert output == "2\n"  # One for each device.


@glibc
def test_numpy_serves_where_the_system_denies_executable_memory():
    output = output_of("""
        import ctypes
        from parallel_device._compiler.launch import engine

        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
            raise SystemExit
        pdev._thresholds.thresholds.hot, host = 0, np.arange(2.0**18)
        with pdev.ParallelDevice(2) as dev:
            x = dev.shard(host)
            print(np.array_equal(dev.gather(x * x + 1), host * host + 1), dev.stats()["kernels_compiled"])
    """)
    if not output:
        pytest.skip("This system cannot deny it.")
    assert output == "True 0\n"


@glibc
def test_closing_gives_the_workers_memory_back():
    grown = output_of("""
        import mmap, pathlib

        def resident():
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

        np.ones(2**21)  # Once a block this large is freed, glibc takes smaller ones from its heaps.
        before = resident()
        with pdev.ParallelDevice(8, fusion="blocked") as dev:
            x = dev.shard(np.ones(2**23))
            dev.gather(np.cumsum(x * 2 + 1).sum())
            del x
        print(resident() - before)
    """)
    assert int(grown) < 24 * 2**20
