"""With their array API switches off, libraries see a replicated tensor as a NumPy array, and shards are refused."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import fft, integrate, linalg, ndimage, signal, special, stats
from sklearn import linear_model, metrics, preprocessing, tree

import parallel_device as pdev

DATA = np.random.default_rng(0).normal(size=(12, 4))


def axes():
    return Figure().subplots()


CALLS = {
    "scaler": lambda X, y: preprocessing.StandardScaler().fit_transform(X),
    "scaler in place": lambda X, y: preprocessing.StandardScaler(copy=False).fit_transform(X),
    "classifier": lambda X, y: linear_model.LogisticRegression().fit(X, y > 0).predict(X),
    "tree": lambda X, y: tree.DecisionTreeRegressor(random_state=0).fit(X, y).predict(X),
    "r2_score": lambda X, y: metrics.r2_score(y, 2 * y),
    "accuracy_score": lambda X, y: metrics.accuracy_score(y > 0, y > 1),
    "zscore": lambda X, y: stats.zscore(X),
    "pearsonr": lambda X, y: stats.pearsonr(y, y * y).statistic,
    "logsumexp": lambda X, y: special.logsumexp(X),
    "svdvals": lambda X, y: linalg.svdvals(X),
    "convolve": lambda X, y: signal.convolve(y, y),
    "rfft": lambda X, y: fft.rfft(y),
    "simpson": lambda X, y: integrate.simpson(y),
    "gaussian_filter": lambda X, y: ndimage.gaussian_filter(X, 1),
    "Series": lambda X, y: pd.Series(y),
    "DataFrame": lambda X, y: pd.DataFrame(X),
    "columns": lambda X, y: pd.DataFrame({"a": y}),
    "plot": lambda X, y: axes().plot(y)[0].get_xydata(),
    "plot columns": lambda X, y: axes().plot(y, X)[1].get_xydata(),
    "scatter": lambda X, y: axes().scatter(y, y, c=y).get_offsets(),
    "imshow": lambda X, y: axes().imshow(X).get_array(),
    "hist of columns": lambda X, y: axes().hist(X)[0],
    "bar": lambda X, y: np.array([patch.get_bbox().bounds for patch in axes().bar(y, y)]),
    "boxplot of columns": lambda X, y: np.array([line.get_xydata() for line in axes().boxplot(X)["medians"]]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replicated_tensor_is_seen_as_an_array(dev, name):
    X, y = dev.replicate((DATA, DATA[:, 0]))
    got, expected = CALLS[name](X, y), CALLS[name](DATA.copy(), DATA[:, 0].copy())
    assert type(got) is type(expected)
    np.testing.assert_array_equal(np.asarray(got), np.asarray(expected), strict=True)
    np.testing.assert_array_equal(np.asarray(X), DATA)


@pytest.mark.parametrize("rows", [12, 11], ids=["even", "uneven"])
@pytest.mark.parametrize("name", CALLS)
def test_shards_are_refused_with_the_remedy(dev, name, rows):
    # Which libraries ask for the length first depends on their versions.
    error = (ValueError, pdev.NotReplicatedError) if rows % 2 else pdev.NotReplicatedError
    with pytest.raises(error, match=r"needs one value, but this tensor is not replicated.*dev\.gather\(x\)"):
        CALLS[name](*dev.shard((DATA[:rows], DATA[:rows, 0])))


def test_iteration_over_uneven_shards_is_refused(dev):
    with pytest.raises(pdev.NotReplicatedError, match="differ in length") as caught:
        iter(dev.shard(DATA[:11]))
    assert isinstance(caught.value, ValueError)


def test_python_objects_are_broadcast_on_the_host(dev):
    values, options = np.broadcast_arrays(dev.replicate(DATA[0]), None)
    assert type(values) is np.ndarray and values.tolist() == DATA[0].tolist() and options.tolist() == [None] * 4


def test_to_numpy_is_a_read_only_snapshot(dev):
    tensor = dev.replicate(DATA)
    array = tensor.to_numpy()
    tensor += 1
    assert type(array) is np.ndarray and not array.flags.writeable
    np.testing.assert_array_equal(array, DATA)
