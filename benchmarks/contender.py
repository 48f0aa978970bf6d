"""One contender's process. It checks its result, and then takes a sample for each line on its input."""

import json
import math
import statistics
import sys
import time

import numpy as np

from . import collective_cases, dispatch_cases, formula_cases, traced_cases
from .peers import OURS

CASES = dispatch_cases.CASES | traced_cases.CASES | formula_cases.CASES | collective_cases.CASES
WARM_SECONDS = 1.5
SAMPLE_SECONDS = 0.25


def _timed(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _check(case, name, got):
    expected = case.expected()
    rtol = case.rtol if name in (OURS, "sharded", "blocked") else max(case.rtol, 1e-9)
    np.testing.assert_allclose(got, expected, rtol=rtol, atol=rtol * np.abs(expected).max())


class _Ranks:
    """Under MPI, rank 0 talks to the runner and the others follow it. They sleep while they wait: MPI would spin."""

    def __init__(self, is_mpi):
        self._world = __import__("mpi4py.MPI").MPI.COMM_WORLD if is_mpi else None
        self.is_leader = not is_mpi or self._world.rank == 0

    def agree(self, decide):
        if self._world is None:
            return decide()
        message = np.array([decide() if self.is_leader else 0])
        request = self._world.Ibcast(message)
        while not request.Test():
            time.sleep(0.005)
        return int(message[0])


def main(case_name, name):
    case, channel = CASES[case_name], sys.stdout
    sys.stdout = sys.stderr
    try:
        entry = case.contenders[name]()
    except ModuleNotFoundError as error:
        print(json.dumps({"skipped": f"{error.name} is not installed"}), file=channel, flush=True)
        return
    ranks = _Ranks(name == "mpi4py")

    def say(message):
        if ranks.is_leader:
            print(json.dumps(message), file=channel, flush=True)

    _check(case, name, entry.to_numpy(entry.run()))
    seconds = min(_timed(entry.run), _timed(entry.run))
    for _ in range(ranks.agree(lambda: math.ceil(WARM_SECONDS / seconds))):
        entry.run()
    if case_name in formula_cases.CASES:  # By now, the result comes from a compiled kernel.
        _check(case, name, entry.to_numpy(entry.run()))
    say({})
    while repeats := ranks.agree(lambda: math.ceil(SAMPLE_SECONDS / seconds) if sys.stdin.readline() else 0):
        say(statistics.median(_timed(entry.run) for _ in range(repeats)) / case.ops)


if __name__ == "__main__":
    main(*sys.argv[1:])
