"""The 2-D heat equation on a plate with a heating coil, run to a steady state with halo exchange."""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure
from options import add_device_flags, open_device

import parallel_device as pdev

CHECK_EVERY = 50
SHARE = 0.2 * 0.997
"""A cell gets a fifth of its own heat and of each neighbour's, less what the air takes."""


def coil(size):
    """The heat that each cell is given in a step: a spiral, as on a hob."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    radius = np.hypot(x, y)
    turns = 5 * radius - np.arctan2(y, x) / (2 * np.pi)
    return (turns % 1 < 0.2) * (radius < 0.85) * 1.0


def solve(source, with_neighbours, largest, tolerance, most_steps):
    """Step until no cell changes by more than `tolerance` times the coil's heat. The edges stay at zero."""
    u, limit = np.zeros_like(source), tolerance * float(largest(source))
    for step in range(1, most_steps + 1):
        w = with_neighbours(u)
        new = SHARE * (w[1:-1, 1:-1] + w[1:-1, :-2] + w[1:-1, 2:] + w[2:, 1:-1] + w[:-2, 1:-1]) + source[:, 1:-1]
        is_steady = step % CHECK_EVERY == 0 and float(largest(np.abs(new - u[:, 1:-1]))) <= limit
        u[:, 1:-1] = new
        del new, w
        if is_steady:
            return u, f"Converged after {step} steps"
    return u, f"Stopped after {most_steps} steps, before converging"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=768, help="cells along each side")
    parser.add_argument("--tolerance", type=float, default=0.01)
    parser.add_argument("--steps", type=int, default=20_000, help="the most steps to take")
    parser.add_argument("--out", default="heat.png")
    add_device_flags(parser)
    args = parser.parse_args()
    if args.size < 3:
        parser.error("--size must be at least 3")
    source, limits = coil(args.size), (args.tolerance, args.steps)

    with open_device(args) as dev:
        began = time.perf_counter()
        u, outcome = solve(
            dev.shard(source), lambda u: pdev.halo(u, 1), lambda x: pdev.global_reduce(x, "max"), *limits
        )
        u, ours = dev.gather(u), time.perf_counter() - began
    began = time.perf_counter()
    serial, _ = solve(source, lambda u: np.pad(u, [(1, 1), (0, 0)]), np.max, *limits)
    plain = time.perf_counter() - began

    is_same = np.array_equal(u, serial)
    print(f"{outcome}. NumPy {plain:.2f} s, parallel_device on {len(dev)} devices {ours:.2f} s.")
    print("The results are identical." if is_same else "THE RESULTS DIFFER.")
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(u, cmap="inferno"), label="temperature")
    axes.set(title=outcome, xticks=[], yticks=[])
    figure.savefig(args.out, format="png")
    print(f"Wrote {args.out}")
    return int(not is_same)


if __name__ == "__main__":
    raise SystemExit(main())
