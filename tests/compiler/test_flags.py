"""Floating-point errors that an optimising compiler could lose, in every kind of kernel."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from paths import forced, open_with_threads, patient_window

pytest.importorskip("llvmlite")

SHAPE = 24, 50
SIGNALLING = np.array(0x7FA00000, np.uint32).view(np.float32)

# Each has a harmless value, one that raises a flag, and the formula.
FORMULAS = {
    "equal results": (1.0, 1e308, lambda x: (x * x, x * x, x + 1)[2]),
    "times one": (np.float32(1), SIGNALLING, lambda x: x * 1),
    "there and back": (np.float32(1), SIGNALLING, lambda x: x.astype("f8").astype("f4")),
    "minus itself": (1.0, np.inf, lambda x: x - x),
    "over itself": (1.0, 0.0, lambda x: x / x),
    "compared": (1.0, 0.0, lambda x: (1 / x) > 0),
    "compared with itself": (1.0, 0.0, lambda x: (y := 1 / x) < y),
    "not chosen": (1.0, 0.0, lambda x: np.where(x > 0, 1 / x, x)),
    "cast to bool": (1.0, 1e308, lambda x: (x * x).astype(bool)),
    "narrowed": (1.0, 1e300, lambda x: x.astype("f4") > 0),
    "reciprocal of a truth": (1.0, 0.0, lambda x: np.reciprocal((x > 0).astype(float))),
    "truth over truth": (1.0, 0.0, lambda x: (x > 0) / (x > 0)),
    "root of a negated truth": (0.0, 1.0, lambda x: np.sqrt(-(x > 0).astype(float))),
    "reciprocal of a sign": (1.0, 0.0, lambda x: np.reciprocal(np.sign(x))),
    "root of a sign": (1.0, -1.0, lambda x: np.sqrt(np.sign(x))),
    "known zeros": (None, 1, lambda x: (x - x) / (x ^ x)),
    "known infinity": (None, 1, lambda x: np.reciprocal((x - x).astype("f4")) > 0),
}
ENDINGS = {
    "kernel": lambda y: y,
    "band": lambda y: (y != 0).sum(axis=0),
    "mosaic": lambda y: np.roll(y, 1, axis=1)[1:] != y[1:],  # Nothing reads the first row.
}


@pytest.fixture(scope="module")
def compiling():
    with forced("compiled"), patient_window(), open_with_threads(2) as dev:
        yield dev
        assert dev.stats()["kernels_compiled"]


def flags_of(compute):
    flags = set()
    with np.errstate(all="call", call=lambda name, _: flags.add(name)):
        return np.asarray(compute()), flags


@pytest.mark.parametrize(
    ("name", "ending"),
    [(name, "kernel") for name in FORMULAS]
    + [(name, ending) for name in ("equal results", "compared", "known infinity") for ending in ("band", "mosaic")],
)
def test_a_flag_survives_optimisation(compiling, name, ending):
    (harmless, harmful, formula), end = FORMULAS[name], ENDINGS[ending]
    host = np.full(SHAPE, harmful if harmless is None else harmless)
    host[0, 7] = harmful
    x = compiling.replicate(host)
    compiling.wait()
    wanted, wanted_flags = flags_of(lambda: end(formula(host)))
    got, got_flags = flags_of(lambda: (end(formula(x)), compiling.wait())[0])
    assert got_flags == wanted_flags
    assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("ending", [lambda y: y, lambda y: y.max(axis=0), lambda y: np.roll(y, 1, axis=1)[1:] + y[1:]])
@pytest.mark.parametrize("kind", [int, np.int64, np.uint64])
def test_a_large_integer_is_rounded_as_numpy_rounds_it(compiling, kind, ending):
    odd = kind(2**60 + 2**36 + 1)  # Rounded to a double first, it gives another float32.
    host = np.zeros(SHAPE, np.float32)
    x = compiling.replicate(host)
    for formula in (lambda a: np.where(a > 0, a, odd), lambda a: a * 2 + odd):
        assert_array_equal(ending(formula(x)), ending(formula(host)), strict=True)
