"""Reductions that are given a ``dtype``, as array API code gives them."""

import numpy as np
import pytest
from paths import patient_window

X = np.random.default_rng(0).uniform(0.999, 1.001, (2**18, 3))


@pytest.mark.parametrize("function", [np.sum, np.prod, np.mean, np.var, np.nansum, np.nanstd])
@pytest.mark.parametrize(
    ("own", "given"), [("f8", np.float64), ("f4", np.dtype("f4")), ("f4", np.float64), ("i4", np.int32)]
)
def test_they_have_numpys_bits(dev, function, own, given):
    if own == "i4" and function is np.nanstd:
        given = np.float64  # A root cannot be stored as an integer.
    x = X.astype(own)
    found = function(abs(dev.replicate(x)), axis=0, dtype=given)
    np.testing.assert_array_equal(np.asarray(found), function(x, axis=0, dtype=given), strict=True)


def test_the_default_dtype_fuses_as_none_does(dev):
    x, fused = dev.replicate(np.ones(2**21)), []
    for options in ({}, {"dtype": x.dtype}, {"dtype": np.float64}):
        before = dev.stats()["ops_fused"]
        with patient_window():
            assert float(np.sum(x * 2, **options)) == 2**22
        dev.wait()
        fused.append(dev.stats()["ops_fused"] - before)
    assert fused == [2, 2, 2]
