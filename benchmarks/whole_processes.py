"""Time ordinary scripts as whole processes, from start to exit, on NumPy and with the one import.

Ours runs with an empty kernel cache, and then with the cache that this run left. A second peer is NumPy with glibc told
to keep freed memory, which removes most of the advantage of our buffer pool. The scripts' outputs must be the same.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).with_name("scripts").glob("*.py"))}
KEEPING_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**31), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def run(source, **variables):
    """The seconds that a fresh process takes, and what it prints."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | variables
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", source], env=environment)
    return time.perf_counter() - began, output


def one_round(name):
    """The seconds of NumPy, of NumPy keeping its memory, and of our first and second runs."""
    source = SCRIPTS[name].read_text()
    ours = source.replace("import numpy as np", "import parallel_device.numpy as np")
    with tempfile.TemporaryDirectory() as cache:
        runs = [run(source), run(source, **KEEPING_MEMORY), *[run(ours, PARALLEL_DEVICE_CACHE=cache) for _ in range(2)]]
    if len({output for _, output in runs}) > 1:
        sys.exit(f"The outputs of {name} differ: {[output for _, output in runs]}")
    return [seconds for seconds, _ in runs]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_processes", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(SCRIPTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each, of which the median counts")
    args = parser.parse_args()
    if unknown := set(args.names) - {*SCRIPTS}:
        parser.error(f"unknown script {', '.join(unknown)}: choose from {', '.join(SCRIPTS)}")
    print(f"{'':16}{'NumPy':>8}{'first run':>12}{'second':>9}{'second, against NumPy keeping its memory':>43}")
    rows = []
    for name in args.names or SCRIPTS:
        plain, keeping, first, second = map(statistics.median, zip(*[one_round(name) for _ in range(args.rounds)]))
        rows.append((plain / first, plain / second, keeping / second))
        print(f"{name:16}{plain:6.2f} s{rows[-1][0]:11.2f}x{rows[-1][1]:8.2f}x{rows[-1][2]:8.2f}x", flush=True)
    means = list(map(statistics.geometric_mean, zip(*rows)))
    print(f"{'Geometric mean':24}{means[0]:11.2f}x{means[1]:8.2f}x{means[2]:8.2f}x")


if __name__ == "__main__":
    main()
