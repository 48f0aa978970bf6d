"""Consecutive arithmetic that the interpreter runs as one superinstruction, against NumPy."""

import random

import pytest
from array_programs import check_program

SHAPES = [(4099,), (70, 61), (150, 33), (700, 17), (3, 2001), (9, 20, 31), (1500, 3)]
FORMS = [*["({} + {})", "({} - {})", "({} * {})", "({} / {})"] * 3, "(-{})", "({} ** 2)", "np.sqrt({} ** 2 + 1)"]


def start(shape, dtype):
    return [f"v{number} = np.array(data({number}, {shape}, '{dtype}'))" for number in range(3)]


def expression(rng, leaves, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice(leaves)
    first, second = expression(rng, leaves, depth - 1), expression(rng, leaves, depth - 1)
    return rng.choice(FORMS).format(first, second)


@pytest.mark.parametrize("errors", ["warn", "ignore"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_random_formulas(graph, shape, dtype, errors):
    rng, lines = random.Random(str(shape)), start(shape, dtype)
    leaves = ["v0", "v1", "v2", "v1[::-1]", "v0[..., ::-1]", "v2[..., :1]", "v0[:1]", "np.roll(v1, 2, -1)", "(v2 * 3)"]
    for number in range(4):
        named = f"k{number} = v0 - {expression(rng, leaves, 4)}; v2 += k{number} * k{number} - 2 / k{number}"
        lines.append(f"with np.errstate(all='{errors}'): {named}")
        leaves.append(f"k{number}")
    check_program(lines)
    assert graph.ops_fused


def test_a_flag_is_put_down_to_the_op_that_raised_it(graph):
    lines = [*start((5000,), "float64"), "v0[...] = 1; v1[...] = 2; v1[4999] = 0; v2[...] = 1; v2[7] = 1e308"]
    check_program([*lines, "k0 = (v0 + 1) / v1 - 1", "k1 = (v0 - 3) * v2 + 1", "v0 *= (v2 + v2) / (v1 + 1)"])


def test_more_ops_than_one_superinstruction_holds(graph):
    terms = " + ".join(f"(v0 * {number} - v1) * (v2 + {number})" for number in range(40))
    check_program([*start((5000,), "float64"), f"k0 = {terms}"])


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_channels_are_written_in_one_pass(graph, dtype):
    lines = [*start((70, 80, 3), dtype), "v0[0, 0, 0]"]
    check_program([*lines, "v0[..., 0] = v0[..., 1] * 2; v0[..., 2] = v0[::-1, :, 1] + v0[..., 0]"])
    assert graph.flushes == 1
    check_program([*lines, "v0[..., 0] = v0[..., 1] * 2; v0[..., 1] = v0[::-1, :, 0]; v0[..., 0] += v0[:, ::-1, 1]"])
    shifted = "b0 = v0.reshape(-1); b0[:-3:3] = b0[1:-2:3] + 1; b0[1:-2:3] = b0[3::3] + 1; b0[:11198:2] = b0[3::3]"
    check_program([*lines, shifted])
