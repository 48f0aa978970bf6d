"""Price a European call option by simulation, in flat memory, and compare with plain NumPy."""

import argparse
import math
import statistics
import time

import numpy

import parallel_device as pdev
import parallel_device.numpy as np

SPOT, STRIKE, RATE, VOLATILITY, YEARS = 100.0, 105.0, 0.03, 0.2, 1.0
CHUNK = 2**20


def payoff_sums(np, seed, paths):
    """The sum of the discounted payoffs, and of their squares. `np` is either module, so that both can be timed."""
    rng, total, squares = np.random.default_rng(seed), 0.0, 0.0
    for done in range(0, paths, CHUNK):
        shock = rng.standard_normal(min(CHUNK, paths - done))
        price = SPOT * np.exp((RATE - VOLATILITY**2 / 2) * YEARS + VOLATILITY * math.sqrt(YEARS) * shock)
        payoff = math.exp(-RATE * YEARS) * np.maximum(price - STRIKE, 0.0)
        del shock, price  # What has no name is never stored.
        total, squares = total + payoff.sum(), squares + (payoff * payoff).sum()
    return float(total), float(squares)


def exact_price():
    spread, cdf = VOLATILITY * math.sqrt(YEARS), statistics.NormalDist().cdf
    d1 = (math.log(SPOT / STRIKE) + RATE * YEARS) / spread + spread / 2
    return SPOT * cdf(d1) - STRIKE * math.exp(-RATE * YEARS) * cdf(d1 - spread)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=lambda text: int(float(text)), default=10**8)
    parser.add_argument("--devices", type=int, help="by default, one per core")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.paths < 1:
        parser.error("--paths must be at least 1")

    if args.devices is not None:
        pdev.set_default_device(pdev.ParallelDevice(args.devices))

    began = time.perf_counter()
    total, squares = payoff_sums(np, args.seed, args.paths)
    ours = time.perf_counter() - began

    began = time.perf_counter()
    plain_total, _ = payoff_sums(numpy, args.seed, args.paths)
    plain = time.perf_counter() - began

    paths, dev = args.paths, pdev.default_device()
    price = total / paths
    error = math.sqrt(max(squares / paths - price**2, 0) / paths)
    print(f"Price from {paths:,} paths: {price:.5f} ± {error:.5f} (Black-Scholes: {exact_price():.5f})")
    print(f"NumPy {plain:.2f} s, parallel_device on {len(dev)} devices {ours:.2f} s: {plain / ours:.1f}x")
    print("The results are identical." if total == plain_total else "THE RESULTS DIFFER.")
    return int(total != plain_total)


if __name__ == "__main__":
    raise SystemExit(main())
