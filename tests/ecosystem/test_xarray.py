"""xarray holds tensors as duck arrays."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from paths import forced

import parallel_device as pdev

DATA = np.random.default_rng(0).normal(size=(12, 4))
DATA[2, 1] = np.nan

CALLS = {
    "arithmetic": lambda a: -abs(2 * a - a.mean("t")) / a.isel(t=0),
    "with a coordinate": lambda a: a.x * a + a.x,
    "alignment": lambda a: a + a.isel(x=[1, 2]),
    "ufunc": np.sin,
    "where": lambda a: xr.where(a > 0, a.where(a < 1), a.fillna(0)),
    "sum": lambda a: a.sum("t", min_count=12),
    "mean of all": lambda a: a.mean(),
    "mean with NaN": lambda a: a.mean("x", skipna=False),
    "var": lambda a: a.var("t", ddof=1),
    "median": lambda a: a.median("t"),
    "quantile": lambda a: a.quantile([0.3, 0.6], "t"),
    "count": lambda a: a.count("t"),
    "argmax": lambda a: a.argmax("t"),
    "cumsum": lambda a: a.cumsum("t"),
    "any": lambda a: (a > 1).any("t"),
    "weighted": lambda a: a.weighted(a.x).mean("x"),
    "dataset": lambda a: a.to_dataset().max("t").v,
    "groupby std": lambda a: a.groupby("g").std(),
    "groupby first": lambda a: a.groupby("g").first(),
    "groupby anomaly": lambda a: a.groupby("t.month") - a.groupby("t.month").mean(),
    "groupby map": lambda a: a.groupby("g").map(lambda group: group - group.max()),
    "groupby bins": lambda a: a.groupby_bins("x", 2).sum(),
    "resample": lambda a: a.resample(t="3D").mean(),
    "rolling mean": lambda a: a.rolling(t=3, x=2).mean(),
    "rolling centred": lambda a: a.rolling(t=3, center=True, min_periods=1).sum(),
    "rolling std": lambda a: a.rolling(t=3).std(),
    "rolling windows": lambda a: a.rolling(t=3).construct("w"),
    "shift": lambda a: a.shift(t=1).diff("t"),
    "concat": lambda a: xr.concat([a, a], "n"),
    "stack": lambda a: a.stack(z=("t", "x")).unstack(),
    "reindex": lambda a: a.reindex(x=[0, 9]).sortby("g"),
}


def labelled(data):
    coords = {"t": pd.date_range("2020-01-25", periods=12), "x": [0.0, 1, 2, 4], "g": ("t", list("abc") * 4)}
    return xr.DataArray(data, coords, ("t", "x"), "v")


@pytest.mark.parametrize("path", ["eager", "parallel"])
@pytest.mark.parametrize("name", CALLS)
def test_results_are_numpys_and_stay_tensors(dev, name, path):
    expected = CALLS[name](labelled(DATA))
    with forced(path):
        got = CALLS[name](labelled(dev.replicate(DATA)))
        assert isinstance(got.data, pdev.ParallelTensor)
        got = got.as_numpy()
    xr.testing.assert_identical(got, expected)
    assert got.dtype == expected.dtype


def test_writes_reach_the_tensor(dev):
    tensor, expected = dev.replicate(DATA), DATA.copy()
    for array in (labelled(tensor), labelled(expected)):
        array += 1
        array.loc[{"x": 2}] = 0
    np.testing.assert_array_equal(np.asarray(tensor), expected)


def test_the_values_of_shards_are_refused(dev):
    with pytest.raises(pdev.NotReplicatedError, match="gather"):
        xr.DataArray(dev.shard(DATA)).to_numpy()


@pytest.mark.parametrize(
    "call",
    [
        lambda a: a.mean(),
        lambda a: a.max("t"),
        lambda a: a.cumsum("t"),
        lambda a: a[0],
        lambda a: a.isel(t=[0, 1]),
        lambda a: a.shift(t=1),
        lambda a: a.diff("t"),
        lambda a: a.rolling(t=2).mean(),
        lambda a: xr.concat([a, a], "t"),
    ],
)
@pytest.mark.parametrize(
    "wrap", [lambda x: xr.DataArray(x, dims=("t", "x")), lambda x: xr.Dataset({"a": (("t", "x"), x)})["a"]]
)
def test_shards_are_not_taken_for_the_whole(dev, call, wrap):
    shards = dev.shard(DATA)
    with pytest.raises(pdev.NotReplicatedError, match=r"all_gather.*op\("):
        call(wrap(shards))
    np.testing.assert_allclose(call(wrap(pdev.all_gather(shards))).to_numpy(), call(wrap(DATA)).to_numpy())
