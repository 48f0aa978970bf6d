"""A flush of the lazy graph that is repeated runs as machine code, with the same bits and warnings."""

import pytest
from array_programs import check_program, write_program

from parallel_device._thresholds import thresholds

pytest.importorskip("llvmlite")

PROGRAMS = {
    "formula": "k0 = v0 * v1; k1 = k0 + 0.1; k2 = np.maximum(k1, v0[0]); k3 = k2 / v1[:, :1]",
    "warnings": "k0 = v0 / 0; k1 = np.sqrt(v1); k2 = k1 * 1e308; k3 = np.log(v0)",
    "ignored warnings": "with np.errstate(all='ignore'): k0 = v0 / 0; k1 = np.sqrt(v1); k2 = k1 * 1e308",
    "dropped warning": "np.sqrt(v0); k0 = v0 + v1; k1 = k0 * k0",
    "stencil": "k0 = b0[2:, 1:-1] + b0[:-2, 1:-1]; k0 = k0 - b0[1:-1, 2:]; v1[...] = k0 * 0.25",
    "in place": "k0 = np.sqrt(v1); v0 += k0; v0 *= 2; k1 = v0 - 1",
    "masks and casts": "m0 = v0 > v1; k0 = np.where(m0, v0, 2); k1 = k0.astype('float32'); k2 = k1.astype('int16') * 3",
    "strides": "k0 = v0[::-1] * v1[:, ::-1]; b0[1:-1, -2:0:-1] = k0 + 1; v1[...] = numpy.float32(2)",
}


@pytest.fixture(autouse=True)
def compiling_at_once(monkeypatch):
    for name in ("hot", "asking_seconds", "shared_seconds"):
        monkeypatch.setattr(thresholds, name, 0)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_repeated_flush(dev, graph, name):
    for seed, (rows, columns) in enumerate([(67, 64), (67, 64), (40, 301), (40, 301), (2, 2500)]):
        lines = [f"v{each} = np.array(data({seed + each}, ({rows}, {columns}), 'float64'))" for each in range(2)]
        check_program([*lines, f"b0 = np.array(data(9, ({rows + 2}, {columns + 2}), 'float64'))", PROGRAMS[name]])
    assert graph.ops_fused
    assert bool(dev.stats()["kernels_compiled"]) == (name != "in place")  # That could not be run again for its flags.


def test_random_programs(dev, graph):
    for seed, shape in enumerate([(4400,), (67, 65), (4, 5, 257)]):
        lines = write_program(10 * len(dev) + seed, shape, 25)
        check_program(lines)
        check_program(lines)
    assert dev.stats()["kernels_compiled"]
