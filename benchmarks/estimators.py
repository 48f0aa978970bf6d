"""Time scikit-learn's estimators on replicated tensors, against the same calls on NumPy with BLAS on every core.

Each is fitted to a million rows, and then transforms or predicts them. Ours run with array API dispatch, and NumPy's
without. Both are warmed up and take samples in turn, and every result is checked against NumPy's.
"""

import argparse
import os
import time
import warnings

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it on import.

import numpy as np
import sklearn
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler

import parallel_device as pdev

from .__main__ import SETTLE_SECONDS
from .everyday import check, seconds, table

ROWS, COLUMNS = 1_000_000, 16


def standard_scaler(x, y):
    model = StandardScaler().fit(x)
    return model.mean_, model.var_, model.transform(x)


def gaussian_mixture(x, y):
    # The default start is k-means, which has no array API support.
    model = GaussianMixture(3, init_params="random_from_data", max_iter=2, tol=0, random_state=0)
    labels = model.fit_predict(x)
    return model.means_, model.covariances_, labels


def pca(x, y):
    model = PCA(4, svd_solver="covariance_eigh").fit(x)  # The solver that NumPy's arrays get by default.
    return model.components_, model.transform(x)


def logistic_regression(x, y):
    model = LogisticRegression().fit(x, y)
    return model.coef_, model.predict_proba(x)


CASES = {
    "StandardScaler": (standard_scaler, 1.5),
    "GaussianMixture": (gaussian_mixture, 1.5),
    "PCA": (pca, 1.0),
    "LogisticRegression": (logistic_regression, 1.0),
}
"""Each program, and the least that NumPy's time over ours should be."""


def data():
    """Two overlapping clouds, and which one each row is from."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=ROWS)
    x = rng.standard_normal((ROWS, COLUMNS))
    x *= np.linspace(1, 2, COLUMNS)
    x += 0.5 * y[:, None]
    return x, y


def timed(program, dev, inputs):
    """The seconds that one run takes, and its results. With no device, it runs on NumPy."""
    time.sleep(SETTLE_SECONDS)
    with sklearn.config_context(array_api_dispatch=dev is not None):
        began = time.perf_counter()
        results = program(*inputs)
        if dev is not None:
            for result in results:
                result.wait()
        return time.perf_counter() - began, results


def measure(name, host, rounds):
    program, target = CASES[name]
    row = {"numpy": [], "ours": []}
    with pdev.default_device() as dev:
        placed = dev.replicate(host)
        for _ in range(4):  # Kernels compile in the background once they are hot.
            timed(program, dev, placed)
        for _ in range(rounds):
            plain, expected = timed(program, None, host)
            ours, results = timed(program, dev, placed)
            row["numpy"].append(plain)
            row["ours"].append(ours)
            agreement = check(name, results, expected)
            del expected, results
    return row | {"note": f"target {target}x, {agreement}"}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimators", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(CASES)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each side: by default 3")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"unknown estimator {', '.join(unknown)}: choose from {', '.join(CASES)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1: got {args.rounds}")
    warnings.simplefilter("ignore", ConvergenceWarning)  # The mixture takes a fixed number of steps.
    # The scaler divides 0 by 0 and discards the result. It silences that only for NumPy's own arrays.
    warnings.filterwarnings("ignore", "invalid value encountered in divide")
    host = data()
    table(f"{ROWS:,} x {COLUMNS}", args.names or CASES, lambda name: measure(name, host, args.rounds), seconds)


if __name__ == "__main__":
    main()
