"""What can be checked of the CUDA back end without a GPU."""

import ctypes
import importlib.util
import shutil
import subprocess

import numpy as np
import pytest
from programs import record

import parallel_device as pdev
from parallel_device._backends.cuda.source import _c_type, source_of
from parallel_device._compiler.lower import SMALLEST, lower
from parallel_device._program.program import follow
from parallel_device._program.spec import form_of


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_without_cupy_the_error_names_the_extras():
    with pytest.raises(ImportError, match=r"(?s)CuPy.*cuda12.*cuda13"):
        pdev.ParallelDevice("cuda:0")


def kernel_of(function, *arrays):
    program, inputs, results = record(function, *arrays)
    forms = tuple(form_of(each) if hasattr(each, "dtype") else type(each) for each in inputs)
    (kernel,) = lower(program, forms, maps_only=True)
    return kernel, program.registers(inputs), results


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_a_fused_kernels_body_computes_what_numpy_does(tmp_path):
    def function(a, k):
        total = a[::-1] * 0.1 + k
        chosen = np.where(total > 0.1, np.sqrt(abs(total)), np.maximum(a * 0.1, a)).astype(np.float32)
        tests = [total > 0.1, a != a, np.isfinite(a), ~(a < 0), np.logical_not(k), k * 2**30 < 0]
        return [chosen, *tests, ~k, abs(k), -k, np.reciprocal(a), np.rint(a), np.exp2(np.minimum(k, 9))]

    a, k = np.resize(np.float32([-2.5, 0.25, np.nan, 3]), SMALLEST), np.resize(np.int32([1, -7, 0, 10, 2]), SMALLEST)
    kernel, registers, results = kernel_of(function, a, k)
    source = source_of(kernel)
    arrays = [np.full(SMALLEST, follow(registers[at], path, 0), dtype) for at, path, dtype in source.parameters]
    stored = {access.register: np.empty(kernel.shape, access.dtype) for _, access in kernel.outputs}
    declared = [each.split() for each in f"{source.inputs}, {source.outputs}".split(", ")]
    parameters = ", ".join(f"{_c_type(np.dtype(kind))} *all_{name}" for kind, name in declared)
    elements = "".join(f"auto &{name} = all_{name}[i];" for _, name in declared)
    loop = f"for (int i = 0; i < {SMALLEST}; i++) {{ {elements} {source.body} }}"
    code = f'#include <math.h>\nextern "C" void run({parameters}) {{ {loop} }}'
    library = tmp_path / "kernel.so"
    subprocess.run(
        ["c++", "-xc++", "-", "-shared", "-fPIC", "-ffp-contract=off", "-o", library], input=code, text=True, check=True
    )
    ctypes.CDLL(library).run(*(array.ctypes for array in (*arrays, *stored.values())))

    for register, wanted in zip(results, function(a, k), strict=True):
        np.testing.assert_array_equal(stored[register], wanted, strict=True)


@pytest.mark.parametrize("function", [lambda k: [k // k], lambda k: [k * 1j], lambda k: [(k / 2).astype(int)]])
def test_a_kernel_with_an_uncovered_call_is_left_to_cupy(function):
    assert source_of(kernel_of(function, np.ones(SMALLEST, np.int32))[0]) is None
