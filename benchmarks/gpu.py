"""Test and time the CUDA back end on the first GPU, beside plain CuPy and ``jax.jit``, in under eight minutes.

Each part has a process and a budget of its own. Timed programs are warmed up, with their inputs placed beforehand,
and their results are checked against NumPy's. The exit status is 1 if a part fails or runs out of time.
"""

import argparse
import collections
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUDGETS = {"conformance": 80, "coverage": 140, "chain": 40, "training": 40, "everyday": 165}
"""Seconds. They add up to less than eight minutes."""
SUITES = {
    "conformance": ["tests/backends/test_conformance.py", "tests/backends/test_conformance_tracing.py", "-k", "cuda"],
    "coverage": ["tests/ops/test_numpy_coverage.py::test_agrees_with_numpy_on_each_device"],
}
MOST_TEST_PROCESSES = 8
"""Tests spend their time compiling kernels, on the CPU. Each process takes GPU memory for a context."""


def why_no_gpu():
    try:
        import cupy
    except ImportError:
        return 'CuPy is not installed: pip install "parallel-device[cuda12]" or "parallel-device[cuda13]".'
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CuPy finds no GPU."
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CuPy finds no GPU: {' '.join(str(error).split())}"


def run_within(seconds, arguments, **options):
    """Run Python. Gives its exit status, or `None` if it had to be stopped."""
    with subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, start_new_session=True, **options) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_suite(part, log):
    arguments = ["-m", "pytest", "-v", "--tb=short", "--color=no", *SUITES[part]]
    if (processes := min((os.cpu_count() or 1) // 2, MOST_TEST_PROCESSES)) > 1 and importlib.util.find_spec("xdist"):
        arguments += ["-n", str(processes)]
    environment = os.environ | {"NUMPY_COVERAGE_DEVICE": "cuda:0"}
    with log.open("w") as file:
        status = run_within(BUDGETS[part], arguments, env=environment, stdout=file, stderr=subprocess.STDOUT)
    lines = [line for line in log.read_text().splitlines() if "::" in line and re.search(r"\[ *\d+%\]", line)]
    verdicts = [(found[0], line) for line in lines if (found := re.search("PASSED|FAILED|ERROR|SKIPPED", line))]
    counts = collections.Counter(verdict.lower() for verdict, _ in verdicts)
    print(f"  {', '.join(f'{count} {verdict}' for verdict, count in counts.items()) or 'no test ran'}; see {log}")
    for line in [line for verdict, line in verdicts if verdict in ("FAILED", "ERROR")][:10]:
        print(f"  {line}")
    return 1 if status == 0 and not counts["passed"] else status


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(BUDGETS)}; by default all")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide sizes by N, to try the command")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(BUDGETS):
        parser.error(f"unknown part {', '.join(unknown)}: choose from {', '.join(BUDGETS)}")
    if args.shrink < 1:
        parser.error(f"--shrink must be at least 1: got {args.shrink}")
    if reason := why_no_gpu():
        raise SystemExit(f"Nothing was run. {reason}")
    logs, unsound = Path(tempfile.mkdtemp(prefix="parallel-device-gpu-")), []
    for part in args.parts or BUDGETS:
        print(f"\n{part}", flush=True)
        began, budget = time.perf_counter(), BUDGETS[part]
        if part in SUITES:
            status = run_suite(part, logs / f"{part}.log")
        else:
            status = run_within(budget, ["-m", "benchmarks.gpu_races", part, str(budget), str(args.shrink)])
        outcome = {0: "done", None: "stopped unfinished"}.get(status, "failed")
        print(f"  {outcome} after {time.perf_counter() - began:.0f} s of {budget}", flush=True)
        unsound += [part] * (status != 0)
    if unsound:
        raise SystemExit(f"\nFailed or unfinished: {', '.join(unsound)}.")


if __name__ == "__main__":
    main()
