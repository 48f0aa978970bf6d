"""Time everyday NumPy programs through ``parallel_device.numpy``, against NumPy with BLAS on every core.

By default both are warmed up, with their inputs placed beforehand, and take samples in turn. Ours waits for its
results, which are checked against NumPy's. If JAX is installed, `jax.jit` is then tried on the same program, unedited.
"""

import argparse
import functools
import gc
import importlib.util
import json
import multiprocessing
import os
import statistics
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import parallel_device as pdev
import parallel_device.numpy as pnp

from . import everyday_programs as programs
from .__main__ import SETTLE_SECONDS, duration

NAMES = programs.LARGE + programs.SMALL
WARM_SECONDS = 1.0
"""Warming up ends at the first run after this long that compiles nothing."""


def inputs_of(name):
    return getattr(programs, f"{name}_data")()


def arrays_of(inputs):
    return [pnp.array(each) for each in inputs]


def timed(name, dev, inputs):
    """The seconds that one run takes, and its results. With no device, it runs on NumPy."""
    began = time.perf_counter()
    results = getattr(programs, name)(np if dev is None else pnp, *inputs)
    if dev is not None:
        dev.wait()
    return time.perf_counter() - began, results if isinstance(results, tuple) else (results,)


def check(name, results, expected, same_dtypes=True):
    """BLAS may round differently, and iterating spreads that, so equal bits are reported but not required."""
    is_identical = True
    for result, wanted in zip(map(np.asarray, results), expected, strict=True):
        result = result if same_dtypes else result.astype(wanted.dtype)
        if result.dtype != wanted.dtype or not np.array_equal(result, wanted):
            is_identical = False
            tolerance = np.finfo(wanted.dtype).eps ** 0.4 * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance, strict=True, err_msg=name)
    return "same bits" if is_identical else "same up to rounding"


def warm_up(name, dev, inputs):
    """Kernels compile in the background once they are hot."""
    deadline = time.perf_counter() + WARM_SECONDS
    for _ in range(10):
        compiled = dev.stats()["kernels_compiled"]
        timed(name, dev, inputs)
        time.sleep(SETTLE_SECONDS)
        if time.perf_counter() > deadline and dev.stats()["kernels_compiled"] == compiled:
            break


def steady(name, rounds):
    host = inputs_of(name)
    with pdev.default_device() as dev:
        placed = arrays_of(host)
        agreement = check(name, timed(name, dev, placed)[1], timed(name, None, host)[1])
        warm_up(name, dev, placed)
        row = {"numpy": [], "ours": []}
        for _ in range(rounds):
            time.sleep(SETTLE_SECONDS)
            seconds, expected = timed(name, None, host)
            row["numpy"].append(seconds)
            time.sleep(SETTLE_SECONDS)
            seconds, results = timed(name, dev, placed)
            row["ours"].append(seconds)
            agreement = check(name, results, expected)  # Compiled kernels are checked too.
            del expected, results
    return row | {"note": agreement}


def jit_samples(name, rounds):
    """Samples of ``jax.jit``, compiled and with its inputs placed beforehand, or the reason why there are none."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_enable_x64", True)
    host = inputs_of(name)
    placed, program = jax.device_put(host), jax.jit(functools.partial(getattr(programs, name), jax.numpy))

    def run():
        began = time.perf_counter()
        results = jax.block_until_ready(program(*placed))
        return time.perf_counter() - began, results if isinstance(results, tuple) else (results,)

    try:
        results = run()[1]
    except Exception as error:
        return {"no_jit": f"{type(error).__name__}: {str(error).strip().splitlines()[0].split('. ')[0]}"}
    try:
        check(name, results, timed(name, None, host)[1], same_dtypes=False)
    except AssertionError:
        return {"no_jit": "its results differ from NumPy's"}
    del results
    deadline, samples = time.perf_counter() + WARM_SECONDS, []
    while time.perf_counter() < deadline:
        run()
    for _ in range(rounds):
        time.sleep(SETTLE_SECONDS)
        samples.append(run()[0])
    return {"jit": samples}


def beside_jit(name, rounds):
    """JAX gets a process of its own, which lives only while nothing else is timed: its threads take cores."""
    row = steady(name, rounds)
    if importlib.util.find_spec("jax") is None:
        return row | {"no_jit": "jax is not installed"}
    return row | in_fresh_process(jit_samples, name, rounds)


def cold_seconds(name, is_ours):
    if not is_ours:
        return timed(name, None, inputs_of(name))[0]
    with pdev.default_device() as dev:
        return timed(name, dev, arrays_of(inputs_of(name)))[0]


def peak_bytes(name, is_ours):
    """The most memory that a first run allocates at once, beyond its inputs. The buffer pool counts."""
    with pdev.default_device() as dev:
        inputs = arrays_of(inputs_of(name)) if is_ours else inputs_of(name)
        dev.wait()
        tracemalloc.start()
        timed(name, dev if is_ours else None, inputs)
        return tracemalloc.get_traced_memory()[1]


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def in_fresh_processes(measure, name, rounds):
    row = {"numpy": [], "ours": []}
    for _ in range(rounds):
        for side, samples in row.items():
            samples.append(in_fresh_process(measure, name, side == "ours"))
    return row


def calls_per_group(slots, groups=20):
    """Python calls, on every thread, to dispatch and run one fused formula on a whole array."""
    calls = []

    def count(frame, event, arg):
        if event == "call":
            calls.append(None)

    threading.setprofile(count)
    try:
        with pdev.ParallelDevice(slots) as dev:
            x, counts = dev.replicate(np.linspace(0, 1, 2**21)), []
            for _ in range(5):  # The early rounds include planning and compiling.
                time.sleep(SETTLE_SECONDS)
                calls.clear()
                sys.setprofile(count)
                for _ in range(groups):
                    (np.sqrt(x * x + 1) * 0.5 - x).wait()
                sys.setprofile(None)
                counts.append(len(calls) / groups)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return min(counts)


def seconds(value):
    return duration(value) if value < 1 else f"{value:.3g} s"


def megabytes(value):
    return f"{value / 1e6:.1f} MB"


def table(title, names, measure, unit, has_jit=False):
    """Print a line per program as it finishes. Gives the samples, with NumPy's median over ours as `ratio`."""
    print(f"\n{title:22}{'NumPy':>10}{'ours':>10}{'NumPy/ours':>12}", end="")
    print(f"{'jax.jit':>10}{'jit/ours':>10}" if has_jit else "")
    rows = {}
    for name in names:
        row = rows[name] = measure(name)
        plain, ours = statistics.median(row["numpy"]), statistics.median(row["ours"])
        row["ratio"] = plain / ours
        line = f"{name:22}{unit(plain):>10}{unit(ours):>10}{row['ratio']:11.2f}x"
        if "jit" in row:
            jit = statistics.median(row["jit"])
            row["jit_ratio"] = jit / ours
            line += f"{unit(jit):>10}{row['jit_ratio']:9.2f}x"
        elif has_jit:
            line += f"{'-':>10}{'-':>10}"
        print(f"{line}  {row.get('note', '')}".rstrip(), flush=True)
        gc.collect()
    if large := [row["ratio"] for name, row in rows.items() if name in programs.LARGE]:
        print(f"Geometric mean of {len(large)} large programs: {statistics.geometric_mean(large):.2f}x")
    for reason in dict.fromkeys(row["no_jit"] for row in rows.values() if "no_jit" in row):
        print(f"No jax.jit for {', '.join(name for name in rows if rows[name].get('no_jit') == reason)}: {reason}")
    return rows


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.everyday", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(NAMES)}, calls; by default all")
    parser.add_argument("--rounds", type=int, help="samples of each side: by default 3, or 1 with --first-run")
    parser.add_argument("--first-run", action="store_true", help="time the first run, in fresh processes")
    parser.add_argument("--memory", action="store_true", help="measure peak memory, in fresh processes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample there")
    args = parser.parse_args()
    if unknown := set(args.names) - {*NAMES, "calls"}:
        parser.error(f"unknown program {', '.join(unknown)}: choose from {', '.join(NAMES)}, calls")
    if args.rounds is not None and args.rounds < 1:
        parser.error(f"--rounds must be at least 1: got {args.rounds}")
    names = [name for name in args.names or NAMES if name != "calls"]
    is_steady, report = not (args.first_run or args.memory), {}
    if names and is_steady:
        report["steady"] = table(
            "Warmed up", names, lambda name: beside_jit(name, args.rounds or 3), seconds, has_jit=True
        )
    if names and args.first_run:
        report["first_run"] = table(
            "First run", names, lambda name: in_fresh_processes(cold_seconds, name, args.rounds or 1), seconds
        )
    if names and args.memory:
        report["memory"] = table("Peak memory", names, lambda name: in_fresh_processes(peak_bytes, name, 1), megabytes)
    if "calls" in args.names or (is_steady and not args.names):
        calls = report["calls"] = {slots: calls_per_group(slots) for slots in (2, 16)}
        print(f"\nPython calls per fused group: {calls[2]:.0f} with 2 slots, {calls[16]:.0f} with 16", end="")
        print(f" ({calls[16] / calls[2]:.2f}x)")
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
