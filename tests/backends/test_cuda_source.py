"""CUDA kernels, built as host code and launched on NumPy arrays, one thread after another."""

import importlib.util
import shutil
import types

import fake_cupy
import numpy as np
import pytest
from host_kernels import HostCupy, needs_compiler, on_streams
from paths import patient_window
from programs import record, run_line

import parallel_device as pdev
from parallel_device._backends.cuda import launch
from parallel_device._backends.cuda.launch import launch_kernel
from parallel_device._compiler.kernel import IndexFusion, nodes_of
from parallel_device._compiler.launch.engine import Engine
from parallel_device._compiler.passes.lower import lower
from parallel_device._ir.metadata import input_meta


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_without_cupy_the_error_names_the_extras():
    with pytest.raises(ImportError, match=r"(?s)CuPy.*cuda12.*cuda13"):
        pdev.ParallelDevice("cuda:0")


def slot_for_host():
    return types.SimpleNamespace(
        engine=Engine(False, 0),
        owns=lambda array: type(array) is np.ndarray,
        apply=lambda instruction, operands: [instruction.function(*operands, **instruction.kwargs)],
    )


def prepared(function, *arrays):
    program, inputs, results = record(function, *arrays)
    return program, lower(program, tuple(map(input_meta, inputs))), program.registers(inputs), results


def launched(cupy, function, *arrays):
    program, stages, registers, results = prepared(function, *arrays)
    assert not all(isinstance(stage, int) for stage in stages)
    for stage in stages:
        if isinstance(stage, int):
            run_line(program.nodes[stage], registers)
        else:
            assert launch_kernel(cupy, slot_for_host(), stage, registers), nodes_of(stage)
    return [registers[register] for register in results]


def formulas(a, k):
    total = a * 0.1 + k[::-1]
    chosen = np.where(total > 0.1, np.sqrt(abs(total)), np.maximum(a * 0.1, a)).astype(np.float32)
    tests = [total > 0.1, a != a, np.isfinite(a), ~(a < 0), np.logical_not(k), k * 2**30 < 0, np.signbit(a)]
    rounded = [np.rint(a), np.sign(a), np.clip(a, -1, 1), (k / 2).astype(int)]
    return [chosen, *tests, *rounded, ~k, abs(k), -k, np.reciprocal(a), np.exp2(np.minimum(k, 9))]


def integers(k, n):
    return [k << n, k >> n, np.sign(k), k // n, k % n, n // k, n % k, (k << 63) // n]


def stencil(u):
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return [u]


def update(u, v):
    np.add(u[::2], v[::2], out=u[::2])
    return [u]


def overwrite(u, v):
    u[::-1] = v * v + 1
    return [u]


def rolled(u):
    return [np.roll(u, shift=1, axis=0) + np.roll(u, shift=-1, axis=1) - 2 * u]


def padded(u):
    return [np.pad(u * 2, pad_width=1, constant_values=3) + 1]


def reducing(function, **kwargs):
    return lambda a: [function(a + a, **kwargs)]


RANDOM = np.random.default_rng(0)
LONG = 2**14 + 3
GRID, OTHER = RANDOM.integers(-99, 99, (2, 401, 403)).astype(float)  # Their sums are exact in any order.
CUBE = RANDOM.integers(-60, 60, (9, 70, 33), np.int8)
FLOATS, INTEGERS = np.resize(np.float32([-2.5, 0.25, np.nan, 3]), LONG), np.resize(np.int32([1, -7, 0, 10, 2]), LONG)
COUNTS = np.resize([0, 1, 7, 8, 31, 32, 63, 64, -1], LONG)
CASES = {
    "formulas": (formulas, FLOATS, INTEGERS),
    **{kind: (integers, INTEGERS.astype(kind), COUNTS.astype(kind)) for kind in ("i1", "u2", "i8", "u8")},
    "scalars": (lambda a, b, c, d: [np.where(d, a * b, c) + 2], GRID, np.array(3.0), np.float32(0.1), True),
    "broadcast": (lambda a, b: [a * b[0] + b[:, :1]], GRID, OTHER),
    "transposed": (lambda a: [a.transpose(2, 0, 1)[::-1] * 2 + 1], CUBE),
    "column-major": (lambda a, b: [a * a + b], GRID.T, OTHER.T),
    "stencil": (stencil, GRID),
    "update": (update, GRID, OTHER),
    "overwrite": (overwrite, GRID.astype("f4"), OTHER),
    "rolled": (rolled, GRID),
    "padded": (padded, GRID),
    "kept and summed": (lambda a: [b := a * 2, np.sum(b)], GRID),
    "NaN wins": (reducing(np.max), FLOATS),
    "short rows": (reducing(np.mean, axis=1), GRID.reshape(-1, 13)),
    "mean": (reducing(np.mean), GRID),
    "count": (lambda a: [np.sum(a > 0)], GRID),
    **{each.__name__: (reducing(each), CUBE) for each in (np.sum, np.prod, np.min, np.any, np.all)},
    **{f"axis {axis}": (reducing(np.sum, axis=axis, keepdims=True), CUBE) for axis in (1, -1, (1, 2))},
    "no fold": (reducing(np.argmax, axis=1), GRID),
    "axes apart": (reducing(np.sum, axis=(1, 3)), CUBE.reshape(9, 7, 10, 33)),
}


@pytest.fixture(scope="module")
def cupy(tmp_path_factory):
    if shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler")
    cupy = HostCupy()
    for case in CASES.values():
        launched(cupy, *case)
    cupy.build(tmp_path_factory.mktemp("cuda") / "kernels.so")
    return cupy


@pytest.mark.parametrize("name", CASES)
def test_kernels_compute_what_numpy_does(cupy, name):
    function, *arrays = CASES[name]
    copies = [each.copy("K") if type(each) is np.ndarray else each for each in arrays]
    found = launched(cupy, function, *arrays)
    np.testing.assert_equal(arrays, copies)
    with np.errstate(all="ignore"):
        expected = function(*copies)
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
        assert input_meta(result).strides == input_meta(wanted).strides


def test_index_maps_are_mosaics():
    assert all(isinstance(prepared(function, GRID)[1][0], IndexFusion) for function in (rolled, padded))


def test_a_large_box_copies_only_its_border(cupy, monkeypatch):
    monkeypatch.setattr(launch, "_LARGE_COPY", 0)
    np.testing.assert_array_equal(launched(cupy, stencil, GRID), stencil(GRID.copy()))


def test_a_spent_array_is_written_in_place(cupy):
    _, (kernel,), registers, (result,) = prepared(update, GRID.copy(), OTHER)
    address = registers[~0].ctypes.data
    assert launch_kernel(cupy, slot_for_host(), kernel, registers)
    assert registers[result].ctypes.data == address
    np.testing.assert_array_equal(registers[result], update(GRID.copy(), OTHER)[0])


def test_other_lengths_and_numbers_share_a_source():
    cupy = HostCupy()
    for length in (LONG, 3 * LONG):
        launched(cupy, lambda a, n: [a * n + a], np.ones(length), length / 2)
    assert len(cupy.sources) == 1


@pytest.mark.parametrize(
    ("function", "array"),
    [
        (lambda k: [np.gcd(k, k)], INTEGERS),
        (lambda k: [k * 1j], INTEGERS),
        (lambda k: [k + 1 < 2**40], INTEGERS),
        (lambda a: [a * a + 1], FLOATS.astype("f2")),
        (lambda a: [a * a + 1e300], FLOATS),
    ],
)
def test_what_is_not_covered_is_left_to_cupy(function, array):
    with np.errstate(over="ignore"):
        _, (kernel,), registers, (result,) = prepared(function, array)
    assert not launch_kernel(HostCupy(), slot_for_host(), kernel, registers)
    assert registers[result] is None


@pytest.mark.parametrize("function", [lambda a: [a * a + 1], rolled])
@pytest.mark.parametrize("actual", [np.asfortranarray(GRID), GRID.astype("f4"), GRID[1:]])
def test_an_array_of_another_form_is_left_to_cupy(function, actual):
    _, (kernel,), registers, _ = prepared(function, GRID)
    registers[~0] = actual
    assert not launch_kernel(HostCupy(), slot_for_host(), kernel, registers)


@needs_compiler
def test_a_device_runs_its_kernels_on_its_stream(monkeypatch, tmp_path):
    def function(u):
        (u,) = stencil(u.copy())
        return np.mean(rolled(u)[0] * u)

    launches = []
    monkeypatch.setattr(fake_cupy, "RawKernel", on_streams(tmp_path, launches), raising=False)
    with fake_cupy.installed(), patient_window(), pdev.ParallelDevice("cuda:0") as dev:
        np.testing.assert_array_equal(dev.gather(function(dev.pack([GRID]))), [function(GRID)])
    assert launches
