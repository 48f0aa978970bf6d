"""The core against NumPy, through the one import and at the real thresholds."""

import itertools
import math
import os

import pytest
from array_programs import BINARY, DTYPES, NUMBERS, check_program, write_program
from paths import forced

from parallel_device._thresholds import thresholds

SMALL = [(7,), (3, 5), (4096,), (64, 64)]
LAZY = [(4097,), (67, 63), (67, 64), (17, 255), (17, 256), (17, 257), (9, 7, 67), (1400, 3), (1, 4400), (4400, 1)]
SHARED = [(9000,), (40000,), (130, 300), (2**17,), (2**17 + 1,), (3, 30, 700)]
"""From sizes at which only slow ops are shared between threads, to those at which all are."""


def seeds(dev, shape, count):
    return [1000 * math.prod(shape) + 100 * len(dev) + number for number in range(count)]


@pytest.mark.parametrize("shape", SMALL, ids=str)
def test_small_programs(dev, graph, shape):
    for seed in seeds(dev, shape, 3):
        check_program(write_program(seed, shape, 40))


@pytest.mark.parametrize("shape", LAZY + SHARED, ids=str)
def test_lazy_programs(dev, graph, shape):
    for seed in seeds(dev, shape, 2 if shape in LAZY else 1):
        check_program(write_program(seed, shape, 40 if shape in LAZY else 30))
    assert graph.flushes


@pytest.mark.parametrize("path", ["queued", "parallel", "fused", "compiled"])
def test_programs_of_steps(dev, path):
    """`SOAK_PROGRAMS` is a count and a first seed, as in `make soak`."""
    count, first = map(int, os.environ.get("SOAK_PROGRAMS", "3:0").split(":"))
    with forced(path):
        for seed in range(first, first + count):
            check_program(write_program(100 * seed + 10 * len(dev) + len(path), [(600,), (19, 37)][seed % 2], 40))


def test_a_step_warns_of_a_scalars_cast_even_if_its_mask_selects_nothing(dev):
    with forced("fused"):
        check_program(["v0 = np.array(data(0, 600, 'int16')) * 0", "v0[v0 > 2] = numpy.complex64(1 + 2j)"])


@pytest.mark.parametrize("dev", [2], indirect=True)
@pytest.mark.parametrize("excess", [0, 1])
def test_the_largest_lazy_size(graph, excess):
    check_program(
        [
            f"v0 = np.array(data(0, {thresholds.largest_lazy + excess}, 'float32'))",
            "v1 = np.sqrt(v0)",
            "v0 += v1",
            "v2 = v0.astype('int16')",
            "v1[v1 > 2] = 0",
            "v0[...] = v0[::-1]",
        ]
    )
    assert bool(graph.flushes) == (not excess)


@pytest.mark.parametrize("dev", [2], indirect=True)
@pytest.mark.parametrize("size", [9, 4400])
@pytest.mark.parametrize("source", DTYPES)
def test_every_cast(graph, source, size):
    lines = [f"v0 = np.array(data(0, {size}, '{source}'))"]
    for number, target in enumerate(DTYPES):
        lines += [f"k{number} = v0.astype('{target}')", f"w{number} = np.ones({size}, '{target}')"]
        lines += [f"w{number}[::-1] = v0", f"r{number} = v0 + k{number}"]
    check_program(lines)
    assert bool(graph.flushes) == (size > thresholds.lazy)


@pytest.mark.parametrize("dev", [2], indirect=True)
@pytest.mark.parametrize("size", [9, 4400])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kind_of_number(graph, dtype, size):
    ufuncs, lines = itertools.cycle(BINARY), [f"v0 = np.array(data(0, {size}, '{dtype}'))", "m0 = v0 > 2"]
    for place, number in enumerate(NUMBERS):
        lines += [
            f"a{place} = np.{next(ufuncs)}({number}, v0)",
            f"b{place} = np.where(m0, v0, {number})",
            f"c{place} = np.clip(v0, {number}, 5)",
            f"d{place} = v0 ** ({number})",
            f"e{place} = v0.copy(); e{place}[m0] = {number}",
            f"f{place} = v0.copy(); f{place}[1:] = {number}",
        ]
    check_program(lines)


@pytest.mark.parametrize("view", ["ravel()", "reshape(-1)", "swapaxes(0, 1)", "T", "real", "view()"])
@pytest.mark.parametrize("write", ["[1:3] = 7", "[1:3] += 7", "[1] = 7", "[[1, 2]] = 7", ".fill(7)"])
@pytest.mark.parametrize("dev", [2], indirect=True)
def test_a_write_through_a_view_comes_after_a_lazy_read(graph, view, write):
    check_program(["v0 = np.ones((17, 256))", f"v1 = v0.{view}", "v2 = v0 * 2", f"v1{write}"])
    assert graph.flushes


CORNERS = """
k0 = np.clip(v0.astype('i1'), v1 * 100, 300); k1 = np.clip(v0.astype('u1'), -5, -v1)
k0 = np.clip(v0 * 0, -0.0, 0.0); k1 = np.clip(v0 * 0, v1 * 0, 0.0); k2 = np.clip(v0 * 0, v1[0] * 0, v1[:1, :1] * 0)
k0 = v0 ** np.array(2.0); k1 = v0 ** np.array([0.5]); k2 = v0 ** v1[:, :1]; k3 = np.power(v0, 0.5)
k0 = v0.astype('>f8'); k1 = k0 + 1; k0 += v0
k0 = v0.astype('q') + 1; k1 = k0.astype('l'); e0 = k0[0, 0]; e1 = (k1 + k0)[0, 0]
k1 = v0.view('f4'); k0 = v0 * 2; k1[0, 0] = 1; k1[1] = 2; k2 = v0 + 1
k0 = v0 + 1j; a0 = k0.real; k1 = a0 * 2; a0[0] = 3; k2 = a0 * 2; k0.imag += 1; k3 = k0 + 1
k0 = v0 * 2; v0.shape = (-1,); v0 += 1; k1 = k0 + 1
k0 = v0 * 2; np.add.at(v0, [0, 0], 1); v0 += 1; np.fill_diagonal(v0, 3); k1 = v0 * 2; v0.sort()
v0 += 1; v0 -= v0[0]; v0 *= v0[:, :1]; v0 /= v0[1, 1, ...]
a0 = v0.T.reshape(-1); k0 = a0 * 2; a0[0] = 5; k1 = a0 * 2; a0[:4] = 4; k2 = a0.reshape(v0.shape) * 2; a0 += 1
k0 = np.where(True, v0, 1); k1 = np.where(numpy.nan, v0, v1); k2 = np.where(1j, 1, v0); k3 = np.where(2**70, v0, v1)
k0 = v0[(None,) * 6] + 1; k1 = v0[(None,) * 7] + 1; k1 += 1; k2 = k1[0] * 2
k0 = v0.astype('i8'); k1 = k0 // 0; k2 = (k0 * 0 + -2**63) // -1; k3 = k0 << 70; k4 = k0.astype('u8') > k0
with np.errstate(under='warn'): k0 = v0 * 1e-300; k1 = k0.astype('f4'); k2 = v0.astype('f2') + 1e-9
with np.errstate(divide='raise'): k0 = v0 * 2; v0 /= 0
"""


@pytest.mark.parametrize("shape", [(4, 6), (6, 300)], ids=str)
@pytest.mark.parametrize("line", CORNERS.strip().splitlines())
@pytest.mark.parametrize("dev", [2], indirect=True)
def test_corners(graph, line, shape):
    check_program([*[f"v{each} = np.array(data({each}, {shape}, 'float64'))" for each in range(2)], line])
