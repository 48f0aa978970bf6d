"""The timed parts of ``python -m benchmarks.gpu``, which runs each in a process of its own."""

import gc
import inspect
import os
import statistics
import sys
import time
from functools import partial

import cupy
import numpy as np

import parallel_device as pdev

from . import everyday_programs, programs
from .collective_cases import RATE
from .everyday import check, seconds

CHAIN_TARGET, EVERYDAY_TARGET = 3.0, 1.3
WARM_RUNS, ROUNDS = 3, 7
MOST_SECONDS = 1.0
"""A contender gets no more warm runs, and no more samples, after this long at either."""
LAST_START = 20
"""No program starts with fewer seconds of the budget left, so that the mean is printed."""
UP_TO_SIGN = {"pca"}
"""The sign of an eigenvector is the solver's choice."""


def _tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def with_ours(dev, program, host):
    placed = dev.replicate(tuple(host))

    def run():
        results = program(dev.numpy, *placed)
        dev.wait()
        return results

    return run, np.asarray


def with_cupy(program, host):
    placed = [cupy.asarray(array) for array in host]

    def run():
        results = program(cupy, *placed)
        cupy.cuda.get_current_stream().synchronize()
        return results

    return run, cupy.asnumpy


def with_jit(program, host):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # It would take three quarters of the GPU's memory.
    import jax

    if jax.default_backend() != "gpu":
        raise RuntimeError("JAX finds no GPU")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")  # As CuPy multiplies.
    placed, compiled = jax.device_put(tuple(host)), jax.jit(partial(program, jax.numpy))
    return lambda: jax.block_until_ready(compiled(*placed)), np.asarray


def _samples(run, most):
    samples = []
    while len(samples) < most and sum(samples) < MOST_SECONDS:
        began = time.perf_counter()
        run()
        samples.append(time.perf_counter() - began)
    return samples


def median_seconds(name, contender, expected, same_dtypes):
    run, to_numpy = contender()
    comparable = np.abs if name in UP_TO_SIGN else np.asarray
    run()
    _samples(run, WARM_RUNS)
    median = statistics.median(_samples(run, ROUNDS))
    results = [comparable(to_numpy(result)) for result in _tuple(run())]
    check(name, results, list(map(comparable, expected)), same_dtypes)
    return median


def race(name, program, host, ours=with_ours, jit_program=None):
    """Print a line. Gives each contender's median seconds, leaving out those that failed or gave a wrong result."""
    expected, medians, notes = _tuple(program(np, *host)), {}, []
    with pdev.ParallelDevice("cuda:0", prompt_errors=True) as dev:
        contenders = {
            "ours": partial(ours, dev, program, host),
            "CuPy": partial(with_cupy, program, host),
            "jax.jit": partial(with_jit, jit_program or program, host),
        }
        for who, contender in contenders.items():
            try:
                medians[who] = median_seconds(name, contender, expected, same_dtypes=who == "ours")
            except Exception as error:
                notes.append(f"{who}: {type(error).__name__}: {' '.join(str(error).split())[:100]}")
                dev.wait_status()
            gc.collect()
            cupy.get_default_memory_pool().free_all_blocks()
        if count := dev.stats()["ops_on_host"]:
            notes.append(f"ours: {count} ops ran on the host, in all runs together")
    line = f"  {name:20}"
    for who in contenders:
        ratio = f"{medians[who] / medians['ours']:.2f}x" if who != "ours" and {who, "ours"} <= medians.keys() else ""
        line += f"{who} {seconds(medians[who]) if who in medians else '-':>9} {ratio:>7}   "
    print(line.rstrip(), *notes, sep="\n      ")
    return medians


def _verdict(what, ratio, target):
    print(f"  {what}: {ratio:.2f}x CuPy; the target is {target:g}x: {'met' if ratio >= target else 'MISSED'}")


def chain(deadline, shrink):
    length = max(2**26 // shrink, 1)
    medians = race("chain", programs.chain, programs.vectors(length))
    if is_timed := {"ours", "CuPy"} <= medians.keys():
        _verdict(f"{length:,} elements", medians["CuPy"] / medians["ours"], CHAIN_TARGET)
    return is_timed


def step_by_hand(xp, w1, b1, w2, b2, x, onehot):
    """For NumPy and CuPy, which have no gradients."""
    hidden = xp.tanh(x @ w1 + b1)
    weights = xp.exp(hidden @ w2 + b2)
    slope = weights / weights.sum(axis=1, keepdims=True) - onehot
    inner = (slope @ w2.T) * (1 - hidden * hidden)
    return _descended([w1, b1, w2, b2], [x.T @ inner, inner.sum(axis=0), hidden.T @ slope, slope.sum(axis=0)])


def _descended(params, grads):
    """The new parameters, and the gradients too: a step is too small for a wrong one to show in the parameters."""
    return (*[each - RATE * grad for each, grad in zip(params, grads)], *grads)


def step_by_tape(xp, *arrays):
    *params, x, onehot = arrays
    with pdev.GradientTape() as tape:
        tape.watch(params)
        loss = programs.mlp_loss_sum(np, params, x, onehot)
    return _descended(params, tape.gradient(loss, params))


def step_by_jax(xp, *arrays):
    import jax

    *params, x, onehot = arrays
    return _descended(params, jax.grad(partial(programs.mlp_loss_sum, xp))(params, x, onehot))


def training(deadline, shrink):
    params, x, onehot = programs.mlp_data(max(2048 // shrink, 2))
    traced = pdev.function(partial(step_by_tape, np))
    steps = {"SGD step": step_by_tape, "SGD step, traced": lambda xp, *arrays: traced(*arrays)}
    rows = [
        race(name, step_by_hand, [*params, x, onehot], partial(_with_step, step), step_by_jax)
        for name, step in steps.items()
    ]
    return all("ours" in medians for medians in rows)


def _with_step(step, dev, program, host):
    return with_ours(dev, step, host)


def _inputs(name, shrink):
    make = getattr(everyday_programs, f"{name}_data")
    size = next(iter(inspect.signature(make).parameters.values())).default
    return make(max(size // shrink // 2 * 2, 8))


def everyday(deadline, shrink):
    names, rows = everyday_programs.LARGE + everyday_programs.SMALL, {}
    for name in names:
        if time.monotonic() > deadline - LAST_START:
            print(f"  No time was left for {', '.join(names[len(rows) :])}.")
            break
        rows[name] = race(name, getattr(everyday_programs, name), _inputs(name, shrink))
    if ratios := [row["CuPy"] / row["ours"] for row in rows.values() if {"ours", "CuPy"} <= row.keys()]:
        what = f"Geometric mean of the {len(ratios)} of {len(names)} that both ran"
        _verdict(what, statistics.geometric_mean(ratios), EVERYDAY_TARGET)
    return all("ours" in rows.get(name, ()) for name in names)


if __name__ == "__main__":
    part, budget, divisor = sys.argv[1:]
    print("  Medians, and how many times as long as ours each peer takes.")
    run_part = {"chain": chain, "training": training, "everyday": everyday}[part]
    sys.exit(not run_part(time.monotonic() + float(budget), int(divisor)))
