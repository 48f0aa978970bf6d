"""What can be checked of the CUDA back end without a GPU."""

import ctypes
import importlib.util
import shutil
import subprocess

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device._backends.cuda_source import _c_type, source_of
from parallel_device._compiler.plan import Node, OperandType, Plan
from parallel_device._ops.call import Cast

F4, F8, I4, BOOL = map(np.dtype, ["f4", "f8", "i4", "?"])


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_without_cupy_the_error_names_the_extras():
    with pytest.raises(ImportError, match=r"(?s)CuPy.*cuda12.*cuda13"):
        pdev.ParallelDevice("cuda:0")


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_a_fused_kernels_body_computes_what_numpy_does(tmp_path):
    a, k = np.array([-2.5, 0.25, np.nan, 3], F4), np.array([1, -7, 0, 9], I4)
    nodes = (
        Node(np.multiply, (~0, ~2), F4),
        Node(np.add, (0, ~1), F8),
        Node(np.greater, (1, ~2), BOOL),
        Node(np.absolute, (1,), F8),
        Node(np.sqrt, (3,), F8),
        Node(np.maximum, (0, ~0), F4),
        Node(np.where, (2, 4, 5), F8),
        Node(Cast(F4), (6,), F4),
    )
    source = source_of(
        Plan(nodes, (OperandType(F4, False), OperandType(I4, False), OperandType(float, True)), (2, 7), None)
    )
    arrays = [
        np.broadcast_to(np.array([a, k, 0.1][~register], dtype), 4).copy() for register, dtype in source.parameters
    ]
    arrays += [np.empty(4, BOOL), np.empty(4, F4)]
    declared = [each.split() for each in f"{source.inputs}, {source.outputs}".split(", ")]
    parameters = ", ".join(f"{_c_type(np.dtype(kind))} *all_{name}" for kind, name in declared)
    elements = "".join(f"auto &{name} = all_{name}[i];" for _, name in declared)
    loop = f"for (int i = 0; i < 4; i++) {{ {elements} {source.body} }}"
    code = f'#include <math.h>\nextern "C" void run({parameters}) {{ {loop} }}'
    library = tmp_path / "kernel.so"
    subprocess.run(
        ["c++", "-xc++", "-", "-shared", "-fPIC", "-ffp-contract=off", "-o", library], input=code, text=True, check=True
    )
    ctypes.CDLL(library).run(*(array.ctypes for array in arrays))

    total = a * 0.1 + k
    np.testing.assert_array_equal(arrays[-2], total > 0.1)
    np.testing.assert_array_equal(
        arrays[-1], np.where(total > 0.1, np.sqrt(abs(total)), np.maximum(a * 0.1, a)).astype(F4)
    )


def test_a_plan_with_an_uncovered_call_is_left_to_cupy():
    assert source_of(Plan((Node(np.floor_divide, (~0, ~0), I4),), (OperandType(I4, False),), (0,), None)) is None
