"""How cost grows: with array size, message size and device count; and the first call, memory and import time."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np
from matplotlib.figure import Figure

import parallel_device as pdev

from . import programs
from .__main__ import duration
from .peers import DEVICES

COMPILE_SECONDS = 0.3


def median_seconds(runs, seconds=0.15, rounds=3):
    """The median time of each function, sampled in alternation."""
    samples = [[] for _ in runs]
    for _ in range(rounds):
        for run, times in zip(runs, samples):
            deadline = time.perf_counter() + seconds
            while (began := time.perf_counter()) < deadline:
                run()
                times.append(time.perf_counter() - began)
    return [statistics.median(times) for times in samples]


def _chain_at(length, devices):
    arrays = programs.vectors(length)
    runs = [lambda: programs.chain(np, *arrays)]
    for dev in devices:
        tensors = dev.replicate(arrays)
        runs.append(lambda tensors=tensors: programs.chain(np, *tensors).wait())
        for _ in range(min(2**28 // length + 2, 20_000)):  # Long enough for the plan to be hot.
            result = runs[-1]()
        time.sleep(COMPILE_SECONDS)
        np.testing.assert_array_equal(dev.gather(result), runs[0]())
    return median_seconds(runs)


def speed_up_by_size(plot):
    print("\nchain: speed-up over NumPy\n  values      NumPy  compiled  blocked")
    powers, rows = range(10, 25), []
    with pdev.ParallelDevice(DEVICES) as auto, pdev.ParallelDevice(DEVICES, fusion="blocked") as blocked:
        for power in powers:
            plain, *ours = _chain_at(2**power, [auto, blocked])
            rows.append([plain / each for each in ours])
            print(f"  2^{power:<4} {duration(plain):>10} {rows[-1][0]:8.2f}x {rows[-1][1]:7.2f}x", flush=True)
    if plot:
        figure = Figure(figsize=(6.4, 3.4), layout="constrained")
        axes = figure.subplots()
        axes.loglog([2**power for power in powers], rows, "o-", base=2, label=["compiled (extra jit)", "blocked"])
        axes.axhline(1, color="grey", linestyle="--", label="NumPy: break-even")
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.set(xlabel="float64 values in each array", ylabel="speed-up over NumPy", title="Eleven ops, on two cores")
        axes.legend()
        figure.savefig(plot, dpi=110)


def all_reduce_by_size():
    print("\nall_reduce, waited for\n  bytes a device    time   bandwidth")
    with pdev.ParallelDevice(DEVICES) as dev:
        for power in (3, 10, 14, 17, 20, 22, 24, 26):
            rows = np.random.default_rng(0).random((DEVICES, 2**power // 8))
            x = dev.pack(list(rows))
            np.testing.assert_array_equal(pdev.all_reduce(x), rows.sum(axis=0))
            (seconds,) = median_seconds([lambda x=x: pdev.all_reduce(x).wait()])
            print(f"  {2**power:>12,} {duration(seconds):>9} {2**power / seconds / 1e9:8.3g} GB/s", flush=True)


def _cost_on(count):
    with pdev.ParallelDevice(count) as dev:
        x = dev.shard(np.ones(8 * count))
        np.testing.assert_array_equal(pdev.all_reduce(x + x), np.full(8, 2.0 * count))
        return median_seconds([lambda: x + x, lambda: pdev.all_reduce(x).wait(), lambda: dev.run(int)])


def cost_by_device_count():
    print("\nOne op on 8 elements a device\n  devices       add  all_reduce   dev.run")
    for count in (2, 8, 64):
        print(f"  {count:7}", *(f"{duration(each):>10}" for each in _cost_on(count)), flush=True)


def first_calls(fusion):
    with pdev.ParallelDevice(DEVICES, fusion=fusion) as dev:
        arrays = programs.vectors(2**24)
        tensors, times = dev.replicate(arrays), []
        for _ in range(4):
            began = time.perf_counter()
            programs.chain(np, *tensors).wait()
            times.append(duration(time.perf_counter() - began))
    with pdev.ParallelDevice(DEVICES, fusion=fusion) as dev:
        tensors = dev.replicate(arrays)
        tracemalloc.start()
        result = programs.chain(np, *tensors).wait()
        peak = tracemalloc.get_traced_memory()[1] / arrays[0].nbytes
        tracemalloc.stop()
        np.testing.assert_array_equal(dev.gather(result), programs.chain(np, *arrays))
    print(f"  fusion={fusion!r}: {', '.join(times)}; peak extra memory {peak:.2f}x the output", flush=True)


def import_time():
    program = "import time, numpy; t = time.perf_counter(); import parallel_device; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as cache:  # An installed package has its bytecode, whatever the environment.
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", program]
        seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(7))
    print(f"\nImporting, after NumPy: {duration(seconds)}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="draw the speed-up against array size")
    args = parser.parse_args()
    print("chain, 2^24: the first four calls in a process")
    first_calls("blocked")
    first_calls("auto")
    speed_up_by_size(args.plot)
    all_reduce_by_size()
    cost_by_device_count()
    import_time()


if __name__ == "__main__":
    main()
