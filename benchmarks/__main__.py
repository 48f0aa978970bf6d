"""Time parallel_device beside its peers, on two devices.

Each contender runs in its own process, with its inputs placed beforehand and its result checked against
NumPy's. They take samples in turn, so that a noisy moment falls on all of them.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from .contender import CASES
from .peers import DEVICES, OURS

SETTLE_SECONDS = 0.15
"""Between samples, for the last contender's threads to stop spinning."""


class Skipped(Exception):
    pass


def _command(case, name):
    command = [sys.executable, "-m", "benchmarks.contender", case, name]
    if name != "mpi4py":
        return command
    # MPI's launcher listens on every interface, so it gets a network namespace with only the loopback one.
    launcher, isolate = (
        shutil.which("mpiexec", path=Path(sys.executable).parent),
        ["unshare", "--map-root-user", "--net"],
    )
    if launcher is None:
        raise Skipped("mpiexec is not installed")
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"], capture_output=True).returncode:
        raise Skipped("no private network namespace is available")
    return [
        *isolate,
        sys.executable,
        "-m",
        "benchmarks.isolated",
        launcher,
        "-host",
        "127.0.0.1",
        "-n",
        str(DEVICES),
        *command,
    ]


def _answer(process, name):
    line = process.stdout.readline()
    if not line:
        raise SystemExit(f"{name} failed, or gave a wrong result: see its message above.")
    return json.loads(line)


def measure(case, names, rounds):
    """Each contender's samples in seconds, or why it was skipped."""
    results, running = {}, {}
    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
                process = stack.enter_context(
                    subprocess.Popen(_command(case, name), cwd=Path(__file__).parents[1], **pipes)
                )
                if reason := _answer(process, name).get("skipped"):
                    raise Skipped(reason)
                results[name], running[name] = [], process
            except Skipped as reason:
                results[name] = str(reason)
        for _ in range(rounds):
            for name, process in running.items():
                time.sleep(SETTLE_SECONDS)
                print(file=process.stdin)
                results[name].append(_answer(process, name))
    return results


def duration(seconds):
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"


def show(title, results):
    print(f"\n{title}")
    for name, samples in results.items():
        if isinstance(samples, str):
            print(f"  {name:16} skipped: {samples}")
            continue
        spread = f"{duration(min(samples))} to {duration(max(samples))}"
        line = f"  {name:16} {duration(statistics.median(samples)):>9}  ({spread})"
        if name != OURS and not isinstance(results.get(OURS, ""), str):
            line = f"{line:56}{statistics.median(samples) / statistics.median(results[OURS]):6.2f}x"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of {', '.join(CASES)}; by default all")
    parser.add_argument("--rounds", type=int, default=7, help="samples of each contender")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the peers to run beside parallel_device")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case {', '.join(unknown)}: choose from {', '.join(CASES)}")
    print("Median, range, and how many times as long as parallel_device each peer takes.")
    for case in args.cases or CASES:
        names = [name for name in CASES[case].contenders if name == OURS or not args.only or name in args.only]
        show(CASES[case].title, measure(case, names, args.rounds))


if __name__ == "__main__":
    main()
