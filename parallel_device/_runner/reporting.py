"""``report``: the lines that took the most time, how each ran, and what would make it faster."""

import contextlib
import linecache
import os
import sys
import textwrap
import time
from collections.abc import Iterator

from .._api.device import opened
from .._dispatch.results import last_step, wait_step
from .._runtime.call_sites import Site
from .sampling import Cause, Line, Sampler

_MOST_LINES = 10
_LEAST_SHARE = 0.005
_WIDTH = 100

_REMEDIES = {
    Cause.FUSED: "It runs on every core, in one pass with the ops around it. Only less work would be faster.",
    Cause.DIVIDED: "It runs on every core. Only less work would be faster.",
    Cause.PRODUCT: "Matrix products use every core in NumPy too, so they gain little. Use float32 if you can.",
    Cause.ONE_CORE: "This op cannot be divided between cores, or is too short to be worth it. Call it less often, or "
    "write it with arithmetic, sums and slices.",
    Cause.DRAW: "A seed gives NumPy's numbers only if one core draws them in order. Draw fewer, or reuse them.",
    Cause.ALIAS: "A NumPy array or a DataFrame shares the memory of an array here, so each op must finish by itself. "
    "Delete it when you are done with it, or give the other library x.copy().",
    Cause.TOO_SMALL: "The arrays have a few thousand values at most, so the time goes on calls. Replace the loop with "
    "ops on whole arrays, or work on many cases at once.",
    Cause.GATHERED: "A split array was brought whole to this process. Reduce or slice it first.",
    Cause.WAITING: "The devices exchange data here, or the script waits for a value from them. On a cluster each "
    "such trip takes milliseconds, even for a tiny array. Read values less often, and do more work in each op.",
    Cause.REAL_NUMPY: "Only the script's own folder is redirected. Name this file's package with --package.",
    Cause.POOL: "The report cannot see into other processes or threads. To see that work, call its function directly.",
    Cause.HOST_ARRAYS: "These are plain NumPy arrays, as pandas, SciPy and file readers give. Convert them once, with "
    "x = np.array(x). np.asarray(x) does not convert them.",
    Cause.PYTHON: "This is plain Python. Move the work into ops on whole arrays.",
    Cause.IMPORT: "This happens once: a package is imported, or this library loads a part of itself.",
    Cause.LIBRARY: "Another package does this work itself, at its usual speed. If it is a calculation, write it "
    "with NumPy's functions. If the package is your own, and has no compiled code, name it with --package.",
}


def _printable(text: str) -> str:
    return "".join([each if each.isprintable() else " " for each in text])


def _place(site: Site) -> str:
    file, line = site
    file = file.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.path.join(os.getcwd(), ""))
    return _printable(f"{file}:{line}")


def _text(lines: dict[Site, Line], total: float) -> str:
    times = {site: sum(line.seconds.values()) for site, line in lines.items()}
    slowest = sorted(times, key=times.__getitem__, reverse=True)[:_MOST_LINES]
    slowest = [site for site in slowest if times[site] > _LEAST_SHARE * total]
    if not slowest:
        return f"No line took a measurable share of the {total:.2f} s."
    rows, causes = [("Time", "Share", "Line", "How it ran", "Code")], {}
    for site in slowest:
        cause = lines[site].cause()
        how = cause.value.format(*[name for name, _ in lines[site].libraries.most_common(1)])
        causes[cause] = cause.value.format("another package")
        code = _printable(linecache.getline(*site).strip())[:50]
        rows.append((f"{times[site]:.2f} s", f"{times[site] / total:.0%}", _place(site), how, code))
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = ["  ".join(map("{:{}{}}".format, row, ">><<<", widths)).rstrip() for row in rows]
    advice = [
        textwrap.fill(f"{how}: {_REMEDIES[cause]}", _WIDTH, subsequent_indent="  ") for cause, how in causes.items()
    ]
    return "\n".join(
        [f"The slowest lines, of {total:.2f} s in all:", *table, "", "What would make them faster:", *advice]
    )


def _finish_ops() -> None:
    """Wait for the ops that have been dispatched, but leave their errors for the program to meet."""
    for device in list(opened.values()):
        if (dispatcher := device._dispatcher).closed is None and not dispatcher.functions:
            wait_step(dispatcher, last_step(dispatcher)[0])


@contextlib.contextmanager
def report() -> Iterator[None]:
    """On exit, print to stderr the lines of the block that took the most time, how each ran, and the remedies.

    An op's time counts at the line that asked for it, even if it ran later. Waits on exit, unless the block raises.
    """
    sampler, began, process = Sampler(), time.perf_counter(), os.getpid()
    sampler.start()
    try:
        yield
        _finish_ops()
    finally:
        if os.getpid() == process:  # A forked child has no sampling thread.
            sampler.stop()
            sys.stdout.flush()
            print("\n" + _text(sampler.lines, time.perf_counter() - began), file=sys.stderr)
