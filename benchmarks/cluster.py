"""Time the everyday programs, unedited, on split arrays over a local Dask cluster of worker processes.

The peers run on the same workers: Dask array, with the best of three chunk sizes, and versions sharded by hand. Inputs
are placed beforehand, and results stay on the workers until they are checked against NumPy's.
"""

import argparse
import functools
import logging
import statistics
import time
import uuid
import warnings

import dask.array
import distributed
import numpy as np

import parallel_device as pdev
import parallel_device.dask
import parallel_device.numpy as pnp

from . import everyday
from . import everyday_programs as programs

AGAINST_DASK = "standardise correlation filter_rows logistic_adam attention long_formula".split()
CHUNKS_PER_WORKER = (1, 4, 16)
TRAFFIC = """
x * 2 + 1
x.sum()
x.mean(0)
x.T @ x
x[1:] - x[:-1]
np.roll(x, 1, 0)
np.cumsum(x, 0)
x[x[:, 0] > 0]
x[::-1] + x
x[order]
np.sort(x, 0)
""".strip().splitlines()


def local_cluster(workers, **options):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options = {"memory_limit": 0, "silence_logs": logging.ERROR} | loopback | options
    return distributed.LocalCluster(n_workers=workers, threads_per_worker=1, **options)


def wave_slices_by_hand(dev, u):
    rows = dev.shard(np.arange(len(u)))[:, None]
    is_inner, u = (rows > 0) & (rows < len(u) - 1), dev.shard(u)

    def run():
        now, prev, new = u.copy(), u.copy(), u.copy()
        for _ in range(20):
            h, c = pdev.halo(now, 1), now[:, 1:-1]
            step = 2 * c - prev[:, 1:-1] + 0.25 * (h[2:, 1:-1] + h[:-2, 1:-1] + now[:, 2:] + now[:, :-2] - 4 * c)
            new[:, 1:-1] = np.where(is_inner, step, c)
            prev, now, new = now, new, prev
        return now

    return run


def conjugate_gradients_by_hand(dev, b):
    b = dev.shard(b)

    def dot(one, other):
        return float(pdev.all_reduce(np.vdot(one, other)))

    def run():
        x, r, p = np.zeros_like(b), b.copy(), b.copy()
        rs = dot(r, r)
        for _ in range(200):
            h = np.pad(pdev.halo(p, 1), ((0, 0), (1, 1)))
            product = 4.5 * p - h[2:, 1:-1] - h[:-2, 1:-1] - h[1:-1, 2:] - h[1:-1, :-2]
            alpha = rs / dot(p, product)
            x += alpha * p
            r -= alpha * product
            rs, old = dot(r, r), rs
            if np.sqrt(rs) < 1e-4:
                break
            p = r + rs / old * p
        return x

    return run


BY_HAND = {"wave_slices": wave_slices_by_hand, "conjugate_gradients": conjugate_gradients_by_hand}


def median_seconds(run, rounds):
    """The median after a warm-up, and the last result."""
    deadline, samples = time.perf_counter() + 3 * everyday.WARM_SECONDS, []
    while time.perf_counter() < deadline:
        run()
    for _ in range(rounds):
        result, began = None, time.perf_counter()
        result = run()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples), result


def with_dask(client, name, host, expected, rounds):
    def run(inputs):
        # Under the same keys, the scheduler would hand back the last run's results.
        renamed = [x.map_blocks(np.asarray, name=uuid.uuid4().hex, meta=x._meta) for x in inputs]
        distributed.wait(result := client.persist(getattr(programs, name)(dask.array, *renamed)))
        return result

    def chunked(x, count):
        chunks = (-(-len(x) // count), *x.shape[1:])
        pieces = [x[start : start + chunks[0]] for start in range(0, len(x), chunks[0])]
        workers = sorted(client.nthreads())
        homes = [workers[at * len(workers) // len(pieces)] for at in range(len(pieces))]
        futures = [client.scatter(piece, [home], hash=False) for piece, home in zip(pieces, homes)]
        arrays = [dask.array.from_delayed(dask.delayed(f), piece.shape, x.dtype) for f, piece in zip(futures, pieces)]
        return client.persist(dask.array.concatenate(arrays))

    times = []
    for count in CHUNKS_PER_WORKER:
        distributed.wait(inputs := [chunked(x, count * len(client.nthreads())) for x in host])
        seconds, result = median_seconds(functools.partial(run, inputs), rounds)
        everyday.check(name, [result.compute()], expected)
        times.append(seconds)
        del inputs, result
    return min(times)


def race(client, dev, name, rounds):
    """Print a program's line, and return the ratio of Dask's time to ours if it has one."""
    host = everyday.inputs_of(name)
    plain, expected = everyday.timed(name, None, host)
    placed, before = everyday.arrays_of(host), dev.stats()["ops_gathered"]
    everyday.timed(name, dev, placed)
    gathered = dev.stats()["ops_gathered"] - before
    ours, (_, results) = median_seconds(functools.partial(everyday.timed, name, dev, placed), rounds)
    everyday.check(name, results, expected)
    del placed, results
    line, ratio = f"{name:22}{everyday.seconds(plain):>10}{everyday.seconds(ours):>10}{gathered:10}", None
    if name in AGAINST_DASK:
        ratio = with_dask(client, name, host, expected, rounds) / ours
        line += f"  Dask array takes {ratio:.2f} times as long"
    if name in BY_HAND:
        run = BY_HAND[name](dev, *host)
        by_hand, result = median_seconds(lambda: run().wait(), rounds)
        everyday.check(name, [dev.gather(result)], expected)
        line += f"  It takes {ours / by_hand:.2f} times as long as by hand"
    print(line, flush=True)
    return ratio


def count_messages():
    """On a worker: return the messages and bytes that it has sent to its peers since the last call."""
    import cloudpickle

    from parallel_device._backends.dask.group import Transport

    if not hasattr(Transport, "sizes"):
        Transport.sizes, send = [], Transport.send
        Transport.send = lambda *args: Transport.sizes.append(len(cloudpickle.dumps(args[2:]))) or send(*args)
    sizes, Transport.sizes = Transport.sizes, []
    return len(sizes), sum(sizes)


def traffic(workers):
    """The messages and bytes between the workers, for each op on a table of 2^20 rows of 16 doubles."""
    rng = pnp.random.default_rng(0)
    with (
        local_cluster(workers) as cluster,
        distributed.Client(cluster) as client,
        pdev.ParallelDevice(pdev.dask.devices(client), prompt_errors=True) as dev,
    ):
        pdev.set_default_device(dev)
        names, rows = {"np": pnp, "x": rng.normal(size=(2**20, 16)), "order": rng.permutation(2**20)}, []
        for source in TRAFFIC:
            dev.wait()
            client.run(count_messages)
            result = eval(source, names)
            dev.wait()
            rows.append(list(map(sum, zip(*client.run(count_messages).values()))))
            del result
        return rows


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="some of the large everyday programs; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each, of which the median counts")
    parser.add_argument("--traffic", action="store_true", help="count the messages of some ops on 2, 4 and 8 workers")
    args = parser.parse_args()
    if unknown := set(args.names) - {*programs.LARGE}:
        parser.error(f"unknown program {', '.join(unknown)}: choose from {', '.join(programs.LARGE)}")
    if args.traffic:
        for source, *cells in zip(TRAFFIC, *map(traffic, (2, 4, 8))):
            print(f"{source:18}", *[f"{messages:6} messages {size:13,} bytes" for messages, size in cells])
        return
    warnings.filterwarnings("ignore", "Sending large graph")
    with (
        local_cluster(2) as cluster,
        distributed.Client(cluster) as client,
        pdev.ParallelDevice(pdev.dask.devices(client), prompt_errors=True) as dev,
    ):
        pdev.set_default_device(dev)
        print(f"{'':22}{'NumPy':>10}{'ours':>10}{'gathered':>10}")
        if ratios := [
            ratio for name in args.names or programs.LARGE if (ratio := race(client, dev, name, args.rounds))
        ]:
            print(f"Geometric mean against Dask array: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
