"""Operators on scalars are NumPy's scalar arithmetic, and ufuncs on scalars are not."""

import contextlib
import warnings

import numpy as np
import pytest
from support import occupied

import parallel_device as pdev

EXPRESSIONS = [
    "s * 4",
    "4 * s",
    "s + s",
    "np.int64(4) * s",
    "low - 1",
    "-low",
    "abs(low)",
    "low // -1",
    "-s.astype(np.uint64)",
    "np.multiply(s, 4)",
    "np.multiply(np.int64(4), s)",
    "np.negative(low)",
    "s[...] * 4",
]


def outcome(compute, mode):
    """The value or the error, and the warnings."""
    with warnings.catch_warnings(record=True) as caught, np.errstate(over=mode):
        warnings.simplefilter("always")
        try:
            result = compute()
        except FloatingPointError as error:
            result = str(error)
    return result, {str(each.message) for each in caught}


def evaluate(expression, x):
    s = x.sum()
    return eval(expression, {"np": np, "s": s, "low": -s - s + np.int64(0)})


@pytest.mark.parametrize("mode", ["warn", "raise"])
@pytest.mark.parametrize("size", [2, 2**15, 2**21])
@pytest.mark.parametrize("how", ["replicated", "sharded", "queued", "masked", "traced"])
def test_an_integer_overflow_is_reported_as_in_numpy(dev, how, size, mode):
    array = np.full(size, 2**62 // size)
    x = dev.replicate(array) if how == "replicated" else dev.pack([array, array])

    def ours(expression):
        if how == "traced":
            return dev.unpack(pdev.function(lambda x: evaluate(expression, x))(x))[0]
        with occupied(dev) if how in ("queued", "masked") and "[" not in expression else contextlib.nullcontext():
            result = evaluate(expression, x[x > 0] if how == "masked" else x * 1)
        return dev.unpack(result)[0]

    for expression in EXPRESSIONS:
        wanted = outcome(lambda: evaluate(expression, array), mode)  # noqa: B023
        assert outcome(lambda: ours(expression), mode) == wanted, expression  # noqa: B023
        dev.wait_status()


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_scalars_have_numpys_bits(dev, dtype, is_queued):
    def formula(z):
        return [each for i in range(30) for each in (z[i] * z[i + 1], z[i] / z[i + 1], abs(z[i]), 0.3j * z[i].real)]

    array = np.random.default_rng(0).normal(size=62).view(complex).astype(dtype)
    with occupied(dev) if is_queued else contextlib.nullcontext():
        results = formula(dev.replicate(array)), formula(dev.pack([array, array]))
    for found in results:
        assert [dev.unpack(each)[0][()] for each in found] == formula(array)
