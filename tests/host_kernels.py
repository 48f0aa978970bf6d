"""Builds CUDA kernels as host code, which runs one thread after another."""

import ctypes
import functools
import shutil
import subprocess
import uuid

import fake_cupy
import numpy as np
import pytest

from parallel_device._backends.cuda import source

needs_compiler = pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")

PRELUDE = """
#include <math.h>
#include <utility>
#define __global__
#define __launch_bounds__(threads)
static thread_local struct { unsigned x; } blockIdx, threadIdx;
template <class... A, size_t... I> void call(void (*kernel)(A...), void **args, std::index_sequence<I...>) {
    kernel(*(A *)args[I]...);
}
template <class... A> int run(void (*kernel)(A...), unsigned blocks, unsigned threads, void **args, int *sizes) {
    for (int size : {sizeof(A)...}) if (size != *sizes++) return 1;
    for (blockIdx.x = blocks; blockIdx.x--;)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) call(kernel, args, std::index_sequence_for<A...>());
    return *sizes;
}
"""


class HostCupy:
    """What launching needs of CuPy. Until it is built, its kernels only note their sources."""

    ndarray, empty = np.ndarray, staticmethod(np.zeros)

    def __init__(self):
        self.sources, self.library = {}, None

    def RawKernel(self, code, name, options):
        number = self.sources.setdefault(code, len(self.sources))

        def kernel(grid, block, args):
            if self.library:
                values = [np.array(np.uintp(arg.ctypes.data) if type(arg) is np.ndarray else arg) for arg in args]
                places = np.uintp([value.ctypes.data for value in values])
                sizes = np.intc([*[value.itemsize for value in values], 0])
                assert not self.library[f"run{number}"](*grid, *block, places.ctypes, sizes.ctypes)

        return kernel

    def build(self, path):
        code = PRELUDE + "".join(
            text.replace(source.NAME, f"k{number}")
            + f'extern "C" int run{number}(int b, int t, void **a, int *s) {{ return run(k{number}, b, t, a, s); }}'
            for text, number in self.sources.items()
        )
        options = ["-std=c++17", "-shared", "-fPIC", "-w", "-fpermissive", "-Wno-narrowing", "-ffp-contract=off"]
        subprocess.run(["c++", "-xc++", "-", *options, "-o", path], input=code, text=True, check=True)
        self.library = ctypes.CDLL(path)


def on_streams(folder, launches):
    """A `RawKernel` for the asynchronous stand-in."""

    def raw_kernel(code, name, options):
        host = HostCupy()
        kernel = host.RawKernel(code, name, options)
        host.build(folder / f"{uuid.uuid4()}.so")  # Two slots may build one source at once.

        def enqueue(grid, block, args):
            launches.append(code)
            kernel(grid, block, [getattr(arg, "preview", arg) for arg in args])
            views = [getattr(arg, "device_view", arg) for arg in args]
            fake_cupy.get_current_stream().enqueue(functools.partial(kernel, grid, block, views))

        return enqueue

    return raw_kernel
