"""Principal components of a file that need not fit in memory, read in batches from a memory map."""

import argparse
import sys
import tempfile
import tracemalloc
from pathlib import Path

import parallel_device as pdev
import parallel_device.numpy as np

BATCH = 16_384


def make_file(path, rows, columns=32):
    """Rows with three strong directions and some noise, far from the origin."""
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.standard_normal((columns, 3)))[0].T * [[9], [5], [3]]
    data = np.lib.format.open_memmap(path, "w+", np.float32, (rows, columns))
    for start in range(0, rows, BATCH):
        count = min(BATCH, rows - start)
        data[start : start + count] = (
            100 + rng.standard_normal((count, 3)) @ directions + rng.standard_normal((count, columns))
        )
    data.flush()


def covariance(data):
    # Sums are taken about a point near the data, so that a large mean does not swamp the spread.
    origin = data[:1000].mean(axis=0, dtype=np.float64)
    sums = products = 0.0
    for start in range(0, len(data), BATCH):
        centred = data[start : start + BATCH] - origin
        sums, products = sums + centred.sum(axis=0), products + centred.T @ centred
        if not np.isfinite(sums).all():
            sys.exit(f"There is a NaN or an infinity among the {BATCH:,} rows from row {start:,}.")
    return (products - np.outer(sums, sums) / len(data)) / (len(data) - 1)


def report(path):
    try:
        data = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        sys.exit(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}")
    if getattr(data, "ndim", 0) != 2 or len(data) < 2:
        sys.exit(f"{path} must be a .npy file of a matrix with at least two rows.")
    tracemalloc.start()
    variances = np.linalg.eigvalsh(covariance(data))[::-1]
    print(f"{data.shape[0]:,} rows of {data.shape[1]}: {data.nbytes / 1e6:.0f} MB")
    print("Standard deviation along the first components:", *(f"{each:.2f}" for each in np.sqrt(np.abs(variances[:5]))))
    print(f"Peak allocated memory: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="a .npy matrix with a row per sample; by default, one is made up")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the made-up file")
    parser.add_argument("--devices", type=int, help="by default, one per core")
    args = parser.parse_args()
    if args.devices is not None:
        pdev.set_default_device(pdev.ParallelDevice(args.devices))
    with tempfile.TemporaryDirectory() as folder:
        if args.file is None:
            make_file(path := Path(folder, "samples.npy"), args.rows)
        report(args.file or path)


if __name__ == "__main__":
    main()
