"""Generators of NumPy and of ``parallel_device.numpy.random``: shuffling, copies, and draws by other packages."""

import copy
import pickle
import random

import networkx
import numpy as np
import pandas as pd
import pytest
import skimage.util
from numpy.testing import assert_array_equal, assert_equal
from scipy import sparse, stats
from sklearn import cluster, datasets, ensemble

import parallel_device as pdev
import parallel_device.numpy as pnp

ROWS = np.arange(24).reshape(12, 2)
RECORDS = np.array([(number, -number) for number in range(12)], "i4,i4")
NUMPYS = {"Generator": np.random.default_rng, "RandomState": np.random.RandomState, "module": lambda _: np.random}


@pytest.fixture(autouse=True)
def default(dev):
    pdev.set_default_device(dev)
    yield
    pdev.set_default_device(None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", NUMPYS)
@pytest.mark.parametrize("place", ["replicate", "shard"])
@pytest.mark.parametrize("data", [ROWS, RECORDS], ids=["rows", "records"])
def test_numpys_shuffle_refuses_rows_and_changes_none(dev, source, place, data):
    x = getattr(dev, place)(data)
    with pytest.raises(TypeError, match="would lose rows"):
        NUMPYS[source](0).shuffle(x)
    assert_array_equal(x if x.is_replicated else dev.gather(x), data)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_numpys_shuffle_treats_other_things_as_before(make):
    expected, items, vector = make(0).permutation(12), list(range(12)), pnp.arange(12)
    with pytest.warns(UserWarning, match="you are shuffling") as caught:
        make(0).shuffle(items)
        make(0).shuffle(vector)
    assert len(caught) == 1
    assert items == vector.tolist() == expected.tolist()


def test_numpys_other_rearrangements_leave_a_tensor_alone():
    x = pnp.array(ROWS)
    with pytest.raises(TypeError, match="out must be"):
        np.random.default_rng(0).permuted(x, out=x)
    for key in (slice(None), (slice(None), 0)):
        assert_array_equal(
            np.random.default_rng(0).permutation(x[key]), np.random.default_rng(0).permutation(ROWS[key])
        )
    assert_array_equal(np.random.default_rng(0).permuted(x), np.random.default_rng(0).permuted(ROWS))
    assert_array_equal(x, ROWS)


@pytest.mark.parametrize("size", [12, 300_000])
def test_pythons_shuffle_of_a_vector(size):
    x, expected = pnp.arange(size) * 2, np.arange(size) * 2
    for each in (x, expected):
        random.Random(0).shuffle(each[:12])
    assert_array_equal(x, expected)


def restored(rng, path):
    pdev.save(path, rng)
    return pdev.load(path, pdev.default_device())


COPIES = {
    "copy": lambda rng, path: copy.copy(rng),
    "deepcopy": lambda rng, path: copy.deepcopy(rng),
    "pickle": lambda rng, path: pickle.loads(pickle.dumps(rng)),
    "checkpoint": restored,
    "spawn": lambda rng, path: rng.spawn(1)[0],
}


@pytest.mark.parametrize(
    ("kind", "how"), [*[("default_rng", how) for how in COPIES], *[("RandomState", how) for how in list(COPIES)[:3]]]
)
def test_a_copy_of_a_generator_keeps_its_class_and_shuffles_rows(kind, how, tmp_path):
    def program(xp):
        rng, x = getattr(xp.random, kind)(0), xp.array(ROWS)
        rng.normal()  # A RandomState now has a deviate in reserve.
        again = COPIES[how](rng, tmp_path / "state")
        assert type(again) is type(rng)
        again.shuffle(x)
        return x.tolist(), again.normal(size=2).tolist(), rng.random()

    assert program(pnp) == program(np)


@pytest.mark.parametrize("folder", ["project", "site-packages", "dist-packages"])
def test_a_draw_is_a_tensor_wherever_the_caller_is_installed(folder):
    call = compile("rng.random(2), random.rand(2)", f"/lib/{folder}/model.py", "eval")
    draws = eval(call, {"__name__": "model", "rng": pnp.random.default_rng(0), "random": pnp.random})
    assert list(map(type, draws)) == [pdev.Array] * 2


LIBRARY_CALLS = {
    "scipy.stats": lambda rng: stats.truncnorm.rvs(0, 1, size=3, random_state=rng),
    "scipy.sparse": lambda rng: sparse.random(4, 4, 0.5, random_state=rng).toarray(),
    "KMeans": lambda rng: cluster.KMeans(2, init="random", random_state=rng).fit(ROWS).labels_,
    "forest": lambda rng: ensemble.RandomForestRegressor(2, random_state=rng).fit(ROWS, ROWS[:, 0]).predict(ROWS),
    "make_blobs": lambda rng: datasets.make_blobs(6, random_state=rng)[0],
    "pandas": lambda rng: pd.DataFrame(ROWS).sample(5, random_state=rng).to_numpy(),
    "skimage": lambda rng: skimage.util.random_noise(ROWS / 24, "s&p", rng=rng),
    "networkx": lambda rng: networkx.random_layout(networkx.path_graph(3), seed=rng)[0],
}


@pytest.mark.parametrize("name", LIBRARY_CALLS)
def test_a_library_draws_numpys_arrays_from_our_generator(name):
    kind = "default_rng" if name == "skimage" else "RandomState"
    found, expected = (LIBRARY_CALLS[name](getattr(xp.random, kind)(0)) for xp in (pnp, np))
    assert type(found) is np.ndarray
    assert_equal(found, expected)
