"""Concurrent requests with deadlines on one shared device. One that fails or times out leaves the rest alone."""

import numpy as np
import trio

import parallel_device as pdev


def best_match(rows, query, rounds):
    """On each device: refine the query against its rows. Returns the best score on any device."""
    for _ in range(rounds):
        pdev.check_cancelled()  # Lets a request that has timed out give the workers back.
        scores = rows @ query
        query = pdev.all_reduce(scores @ rows)
        query /= np.linalg.norm(query)
    return pdev.all_reduce(np.abs(scores).max(), "max")


async def handle(dev, rows, name, query, rounds, seconds):
    with trio.move_on_after(seconds) as deadline:
        try:
            score = await dev.run_async(best_match, rows, query, rounds)
            print(f"{name}: {dev.unpack(score)[0]:.3f}")
        except ValueError as error:
            print(f"{name}: failed. {error.__notes__[0]}")
    if deadline.cancelled_caught:
        print(f"{name}: timed out after {seconds} s")


async def main():
    rng = np.random.default_rng(0)
    requests = [(f"request {number}", rng.standard_normal(64), 5, 30) for number in range(6)]
    requests[2:2] = [("wrong length", np.ones(63), 5, 30), ("endless", np.ones(64), 10**9, 0.2)]
    async with pdev.ParallelDevice(2) as dev:
        rows = dev.shard(rng.standard_normal((50_000, 64)))
        async with trio.open_nursery() as nursery:
            for request in requests:
                nursery.start_soon(handle, dev, rows, *request)


if __name__ == "__main__":
    trio.run(main)
