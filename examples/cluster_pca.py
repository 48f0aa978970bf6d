"""The principal components of a table that no one process could hold, on a local Dask cluster.

`project` is plain NumPy. The rest starts the workers, and writes a table of random numbers if there is none.
"""

import argparse
import resource
import time
from pathlib import Path

import dask.array
import distributed

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device.dask import devices, to_dask

COLUMNS = 50


def project(x, components):
    x -= x.mean(0)
    x /= x.std(0)
    variances, vectors = np.linalg.eigh(x.T @ x / len(x))
    return x @ vectors[:, ::-1][:, :components], variances[::-1][:components]


def load(path):
    return np.asarray(dask.array.from_zarr(path)) if path.suffix == ".zarr" else np.load(path)


def save(path, x):
    return to_dask(x).to_zarr(path, mode="w") if path.suffix == ".zarr" else np.save(path, x)


def write_table(path, megabytes):
    rows, rng = megabytes * 10**6 // (8 * COLUMNS), np.random.default_rng(0)
    if path.suffix == ".zarr":
        table = dask.array.random.default_rng(0).normal(size=(rows, COLUMNS), chunks=(25_000, COLUMNS))
        table.cumsum(1).to_zarr(path)
    else:
        np.save(path, rng.normal(size=(rows, COLUMNS)).cumsum(1))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a .npy file, or a .zarr folder, which needs the package zarr")
    parser.add_argument("--megabytes", type=int, default=1200, help="the size of a table that has to be written")
    parser.add_argument("--workers", type=int, default=6)
    parser.add_argument("--memory-limit", default="1GB", help="of each worker")
    args = parser.parse_args()
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=args.workers, threads_per_worker=1, memory_limit=args.memory_limit, **loopback
        ) as cluster,
        distributed.Client(cluster) as client,
        pdev.ParallelDevice(devices(client), prompt_errors=True) as dev,
    ):
        pdev.set_default_device(dev)  # For a cluster that is already running, PARALLEL_DEVICE does this.
        if not args.table.exists():
            write_table(args.table, args.megabytes)
        began = time.perf_counter()
        projection, variances = project(load(args.table), 3)
        save(output := args.table.with_stem(args.table.stem + "-projected"), projection)
        print(f"Wrote {output} in {time.perf_counter() - began:.1f} s. Variances: {variances.round(2)}")
        print(f"Peak memory: {peak_megabytes()} MiB here, {max(client.run(peak_megabytes).values())} MiB on a worker")


if __name__ == "__main__":
    main()
