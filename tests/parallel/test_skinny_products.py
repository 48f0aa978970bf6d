"""Products with two short sides, which are made in strips, against NumPy."""

import numpy as np
import pytest
from paths import calls_of, open_with_threads

from parallel_device._parallel import products as rules

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.copy("F"),
    "gaps": lambda x: np.hstack([x, x])[:, : x.shape[1]],
    "reversed": lambda x: x[::-1],
}


@pytest.fixture
def dev():
    with open_with_threads(2) as device:
        yield device


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("rows", [2**16, 70_001])
def test_strips_cover_every_row(dev, rows, layout, dtype):
    rng = np.random.default_rng(0)  # Small integers add exactly in any order.
    x, y, w = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(rows, 16), (rows, 5), (16, 7)])

    def products(x, y, w):
        x = layout(x)
        return x @ w, x.T @ y, y.T @ x, w.T @ x.T, x.T @ x

    with calls_of(rules, "_strips") as strips:
        for found, expected in zip(products(*dev.replicate((x, y, w))), products(x, y, w), strict=True):
            np.testing.assert_array_equal(np.asarray(found), expected, strict=True)
    assert bool(strips) == (layout is not LAYOUTS["reversed"])  # BLAS takes no negative stride.


def test_overflow_between_strips_is_reported_as_the_products(dev):
    x = dev.replicate(np.full((70_001, 16), 1e152))
    with pytest.warns(RuntimeWarning, match="overflow encountered in matmul"), calls_of(rules, "_strips") as strips:
        assert np.isinf(np.asarray(x.T @ (x + x))).all()
    assert strips
