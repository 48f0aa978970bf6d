"""Every estimator whose tags declare array API support, on tensors.

SciPy reads its switch on import, so this file also runs as a program, once, and prints each case's failure.
"""

import json
import os
import subprocess
import sys
import traceback
import warnings

import numpy as np
import pytest
import sklearn
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators, get_tags
from sklearn.utils.validation import has_fit_parameter

import parallel_device as pdev

METHODS = "transform predict predict_proba predict_log_proba decision_function score_samples".split()
SETTINGS = {
    "GaussianMixture": [
        {"n_components": 2, "init_params": "random", "covariance_type": "full"},
        {"n_components": 2, "init_params": "random_from_data", "covariance_type": "tied"},
        {"n_components": 2, "init_params": "random", "covariance_type": "diag"},
        {"n_components": 2, "init_params": "random", "covariance_type": "spherical"},
    ],
    "Nystroem": [{"n_components": 5}],
    "PCA": [
        {},
        {"n_components": 0.9, "svd_solver": "full", "whiten": True},
        {"n_components": 2, "svd_solver": "randomized", "power_iteration_normalizer": "QR"},
    ],
    "Ridge": [{"solver": "svd"}],
}
"""For estimators that declare support only with some settings, or have several algorithms."""


def candidates():
    for name, kind in all_estimators():
        for settings in SETTINGS.get(name, [{}]):
            try:
                yield kind(**settings)
            except TypeError:  # It wraps other estimators, and takes their tags.
                continue
    yield make_union(StandardScaler(), PCA(2))
    yield GridSearchCV(Ridge(solver="svd"), {"alpha": [0.1, 10]}, cv=2, error_score="raise")
    yield RandomizedSearchCV(Ridge(solver="svd"), {"alpha": [0.1, 10]}, n_iter=2, cv=2, error_score="raise")
    yield CalibratedClassifierCV(LinearDiscriminantAnalysis(), method="temperature", cv=2)


def declares_support(estimator):
    try:
        return get_tags(estimator).array_api_support
    except AttributeError:  # A wrapper with nothing to wrap.
        return False


with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Some candidates are deprecated.
    FOUND = [*filter(declares_support, candidates()), make_pipeline(StandardScaler(), Ridge(solver="svd"))]
ESTIMATORS = {" ".join(repr(estimator).split()): estimator for estimator in FOUND}


def outputs(estimator, place, dtype=np.float64, rows=60, classes=3, weighted=False):
    """What each of its methods gives after a fit, on data that suits its tags."""
    rng = np.random.default_rng(0)
    labels = np.arange(rows) % classes
    X = (rng.normal(size=(rows, 4)) + labels[:, None] * [1, -1, 0, 2]).astype(dtype)
    y = labels if is_classifier(estimator) else np.exp(X[:, 0] / 4)
    tags = get_tags(estimator)
    if tags.input_tags.pairwise:
        X = X @ X.T
    X, y = place(X if tags.input_tags.two_d_array else labels), place(y)
    estimator = clone(estimator)
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    options = {}
    if weighted and has_fit_parameter(estimator, "sample_weight"):
        options["sample_weight"] = place(rng.uniform(1, 2, rows).astype(dtype))
    estimator.fit(*((X, y) if tags.input_tags.two_d_array else (X,)), **options)
    found = {name: getattr(estimator, name)(X) for name in METHODS if hasattr(estimator, name)}
    if hasattr(estimator, "inverse_transform"):
        found["inverse_transform"] = estimator.inverse_transform(found["transform"])
    if hasattr(estimator, "score"):
        found["score"] = float(estimator.score(X, y))
    return found


def compare(estimator, dev, tolerance, **options):
    expected = outputs(estimator, np.array, **options)
    with sklearn.config_context(array_api_dispatch=True):
        got = outputs(estimator, dev.replicate, **options)
    assert got and got.keys() == expected.keys()
    for name, value in got.items():
        assert name == "score" or (isinstance(value, pdev.ParallelTensor) and value.is_replicated), name
        np.testing.assert_allclose(np.asarray(value), expected[name], tolerance, tolerance, err_msg=name, strict=True)


def refuse(estimator, dev, rows):
    with (
        sklearn.config_context(array_api_dispatch=True),
        pytest.raises((TypeError, ValueError), match="not replicated"),
    ):
        outputs(estimator, dev.shard, rows=rows)


CHECKS = {
    "float64": lambda estimator, dev: compare(estimator, dev, 1e-6),
    "float32, weighted, two classes": lambda estimator, dev: compare(
        estimator, dev, 2e-3, dtype=np.float32, classes=2, weighted=True
    ),
    "even shards": lambda estimator, dev: refuse(estimator, dev, 60),
    "uneven shards": lambda estimator, dev: refuse(estimator, dev, 61),
}


def failure(check, estimator):
    try:
        with pdev.ParallelDevice(2) as dev:
            check(estimator, dev)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


@pytest.fixture(scope="module")
def failures():
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    done = subprocess.run([sys.executable, __file__], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def test_the_tags_find_the_estimators():
    names = {type(estimator).__name__ for estimator in ESTIMATORS.values()}
    assert names >= {"StandardScaler", "PCA", "GaussianMixture", "LogisticRegression", "GridSearchCV"}
    assert "KMeans" not in names


def test_unique_values_are_sorted_as_labels_must_be(dev):
    assert dev.numpy.unique_values(dev.replicate(np.array([3, 0, 1, 2, 7, 0]))).tolist() == [0, 1, 2, 3, 7]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator(failures, name):
    assert not failures[name], "\n".join(f"{check}: {text}" for check, text in failures[name].items())


if __name__ == "__main__":
    report = {
        name: {label: text for label, check in CHECKS.items() if (text := failure(check, estimator))}
        for name, estimator in ESTIMATORS.items()
    }
    print(json.dumps(report))
