"""``--compare``: running a script on NumPy and on this library, each in a fresh process."""

import itertools
import math
import os
import re
import subprocess
import sys
import time
from typing import NamedTuple

from .._api.default import VARIABLE
from .._runtime.call_sites import PACKAGE

_NUMBER = re.compile(r"(-?\d+\.\d*(?:[eE][-+]?\d+)?)")
_ROUNDING = 1e-6
_SHORT_SECONDS = 0.5
_START = f"""import sys
sys.path[: not sys.flags.safe_path] = [{os.path.dirname(os.path.dirname(PACKAGE))!r}] * (not sys.flags.safe_path)
from parallel_device._runner.command import main
sys.exit(main())"""
"""Starts this copy of the package. With ``-m``, a clone in the current folder would come first."""


class _Run(NamedTuple):
    seconds: float
    megabytes: float
    status: int
    output: bytes


def _measure(arguments: list[str]) -> _Run:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return _Run(time.perf_counter() - began, peak_bytes / 1e6, process.returncode, output)


def _differ_by_rounding(first: str, second: str) -> bool:
    one, other = _NUMBER.split(first), _NUMBER.split(second)
    if [text.split() for text in one[::2]] != [text.split() for text in other[::2]]:
        return False
    return all([math.isclose(float(a), float(b), rel_tol=_ROUNDING) for a, b in zip(one[1::2], other[1::2])])


def _verdict(plain: _Run, ours: _Run) -> str:
    if plain.output == ours.output:
        return "The printed outputs are the same." if plain.output else "Neither run printed anything to compare."
    lines = itertools.zip_longest(
        *[run.output.decode(errors="replace").splitlines() for run in (plain, ours)], fillvalue=""
    )
    different = [(number, a, b) for number, (a, b) in enumerate(lines, 1) if not _differ_by_rounding(a, b)]
    if not different:
        return f"The printed outputs are the same up to rounding: their numbers agree to {_ROUNDING:g}."
    number, a, b = different[0]
    return (
        f"The printed outputs DIFFER on {len(different)} line{'s' * (len(different) > 1)}. "
        f"The first is line {number}:\n"
        f"  NumPy            {a[:200]!r}\n  parallel_device  {b[:200]!r}\n"
        "Printed times, and random numbers without a seed, differ between any two runs."
    )


def compare(command: list[str], options: list[str]) -> int:
    """Run a script with its arguments both ways, and print the second run's output and the comparison."""
    start = sys.stdin.buffer.tell() if sys.stdin is not None and sys.stdin.seekable() else None
    plain = _measure(command)
    if start is not None:  # Both runs read the same input, if it is a file.
        os.lseek(sys.stdin.fileno(), start, os.SEEK_SET)
    ours = _measure(["-c", _START, *options, *command])
    sys.stdout.buffer.write(ours.output + b"\n" * bool(ours.output))
    if plain.status or ours.status:
        print(
            "There is nothing to compare: "
            f"the exit status was {plain.status} on NumPy, and {ours.status} on parallel_device."
        )
        return (ours.status if ours.status >= 0 else 128 - ours.status) or 1
    print(f"{'':17}{'Time':>9}{'Peak memory':>14}")
    for name, run in (("NumPy", plain), ("parallel_device", ours)):
        print(f"{name:17}{run.seconds:7.2f} s{run.megabytes:11.0f} MB")
    speed, memory = plain.seconds / ours.seconds, ours.megabytes / plain.megabytes
    print(f"parallel_device ran at {speed:.2f}x NumPy's speed, with {memory:.2f}x its memory.")
    if "://" in os.environ.get(VARIABLE, ""):
        print("The workers' memory is not counted.")
    print(_verdict(plain, ours))
    if plain.seconds < _SHORT_SECONDS:
        print("A run this short is mostly start-up. Try a larger problem.")
    elif speed < 1.2 and "--report" not in options:
        print("To see where the time goes, use --report in place of --compare.")
    return 0
