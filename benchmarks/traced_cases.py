"""Traced functions of about 1,000 ops on 64 elements a device, and a loop on small state."""

from functools import partial

import numpy as np

from .peers import DEVICES, OURS, Case, Entry, jax_mesh, our_device

OPS, TURNS, LENGTH = 1000, 10_000, 64
DATA = np.linspace(0.5, 1.5, LENGTH)
MATRIX = np.random.default_rng(0).random((LENGTH, LENGTH)) / LENGTH


def maps(xp, x, matrix):
    for turn in range(OPS // 4):
        x = xp.sqrt(x * 0.99 + turn) - 0.25
    return x


def mixed(xp, x, matrix):
    for _ in range(OPS // 10):
        y = matrix @ x
        scale = y.max() * 0.5 + x[3]
        x = y / scale + (y[1:] - y[:-1]).sum() + 1.0
    return x


def writes(xp, x, matrix):
    x = x.copy()
    for turn in range(OPS // 4):
        if xp is np:
            x *= 0.5
            x[turn % LENGTH] = 1.0
            x[1:] += matrix[3, 1:]
            x[:8] = matrix[5, :8]
        else:
            x = (x * 0.5).at[turn % LENGTH].set(1.0).at[1:].add(matrix[3, 1:]).at[:8].set(matrix[5, :8])
    return x


def goes_on(state):
    return state[0] < TURNS


def turn(state):
    count, x = state
    return count + 1, x * 0.5 + 1.0


def with_ours(program, is_sharded):
    pdev, dev = our_device()
    x, matrix = dev.pack([DATA] * DEVICES) if is_sharded else dev.replicate(DATA), dev.replicate(MATRIX)
    traced = pdev.function(partial(program, np))
    return Entry(lambda: traced(x, matrix).wait(), lambda result: dev.unpack(result)[-1])


def with_numpy(program):
    return Entry(lambda: program(np, DATA, MATRIX))


def with_jax(program):
    jax = jax_mesh()[0]
    x, matrix, traced = jax.numpy.asarray(DATA), jax.numpy.asarray(MATRIX), jax.jit(partial(program, jax.numpy))
    return Entry(lambda: traced(x, matrix).block_until_ready())


def loop_with_ours():
    pdev, dev = our_device()
    x = dev.replicate(DATA)
    return Entry(lambda: pdev.while_loop(goes_on, turn, (0, x))[1].wait())


def loop_in_numpy():
    state = 0, DATA
    while goes_on(state):
        state = turn(state)
    return state[1]


def loop_with_jax():
    jax = jax_mesh()[0]
    x, traced = jax.numpy.asarray(DATA), jax.jit(lambda x: jax.lax.while_loop(goes_on, turn, (0, x))[1])
    return Entry(lambda: traced(x).block_until_ready())


def _case(title, program):
    contenders = {OURS: partial(with_ours, program, False), "sharded": partial(with_ours, program, True)}
    contenders |= {"NumPy": partial(with_numpy, program), "jax.jit": partial(with_jax, program)}
    return Case(f"1,000 small ops, traced: {title}", contenders, lambda: program(np, DATA, MATRIX))


CASES = {
    "traced-maps": _case("maps with Python numbers", maps),
    "traced-mixed": _case("products, reductions, slices and scalars", mixed),
    "traced-writes": _case("writes in place", writes),
    "traced-loop": Case(
        "while_loop on small state, per turn",
        {OURS: loop_with_ours, "NumPy": lambda: Entry(loop_in_numpy), "jax.jit": loop_with_jax},
        loop_in_numpy,
        ops=TURNS,
    ),
}
