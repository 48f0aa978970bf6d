"""Every ufunc after every index map, and with every overlap of its output, on every renderer, against NumPy's bits."""

import numpy as np
import pytest
from paths import forced, open_with_threads, patient_window
from random_programs import data

UFUNCS = sorted(
    {each for each in vars(np).values() if isinstance(each, np.ufunc) and each.signature is None},
    key=lambda each: each.__name__,
)
INDEX_MAPS = {
    "pad": lambda x: np.pad(x, 1),
    "pad with edges": lambda x: np.pad(x, [(0, 2), (2, 1)], "edge"),
    "pad by wrapping": lambda x: np.pad(x, 1, "wrap"),
    "pad by reflecting": lambda x: np.pad(x, 2, "reflect"),
    "pad symmetrically": lambda x: np.pad(x, 1, "symmetric"),
    "roll rows": lambda x: np.roll(x, 1, 0),
    "roll columns": lambda x: np.roll(x, 1, 1),
    "roll flat": lambda x: np.roll(x, -3),
    "diff": lambda x: np.diff(x, 2),
    "outer": lambda x: np.outer(x[:, 0], x[0]),
    "concatenate": lambda x: np.concatenate([x, x[:, :1]], 1),
    "append": lambda x: np.append(x[:, :1], x, 1),
    "stack": lambda x: np.stack([x, x], -1),
    "hstack": lambda x: np.hstack([x[:, 3:4], x]),
    "vstack": lambda x: np.vstack([x, x[0]]),
    "dstack": lambda x: np.dstack([x, x]),
    "column_stack": lambda x: np.column_stack([x[:, 0], x]),
    "slice of a result": lambda x: np.maximum(x, x)[:, 1:],
}
RENDERERS = ["fused", "compiled"]


def operand_for(ufunc, shape):
    """An array of the first dtype that the ufunc takes. Eight doubles in a row is a stride that NumPy gets wrong."""
    for dtype in ("float64", "int64"):
        array = data(1, shape, dtype, "all" if dtype == "float64" else "none")
        try:
            with np.errstate(all="ignore"):
                ufunc(*[array] * ufunc.nin)
        except TypeError:
            continue
        return array
    return None


def assert_same_bits(got, wanted, what):
    got = np.asarray(got)
    np.testing.assert_array_equal(got, wanted, strict=True, err_msg=what)
    if wanted.dtype.kind == "f":
        assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all(), what


def results_of(ufunc, x):
    found = ufunc(*[x] * ufunc.nin)
    return found if ufunc.nout > 1 else (found,)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        pytest.param(name, path, marks=[pytest.mark.slow] if path == "compiled" and number % 3 else [])
        for number, name in enumerate(INDEX_MAPS)
        for path in RENDERERS
    ],
)
def test_every_ufunc_after_an_index_map(name, path):
    if path == "compiled":
        pytest.importorskip("llvmlite")
    cases = [(ufunc, array) for ufunc in UFUNCS if (array := operand_for(ufunc, (75, 8))) is not None]
    assert len(cases) > 80
    with forced(path), patient_window(), open_with_threads(2) as dev, np.errstate(all="ignore"):
        for dtype in ("float64", "int64"):
            group = [ufunc for ufunc, array in cases if array.dtype == dtype]
            array = operand_for(group[0], (75, 8))
            x = dev.replicate(array)
            # A kernel for each would take minutes to compile, so there they share a few.
            size = 1 if path == "fused" else 30
            for batch in [group[start : start + size] for start in range(0, len(group), size)]:
                batch.sort(key=lambda ufunc: (ufunc.nout > 1, ufunc in (np.power, np.fmax, np.fmin)))
                moved = INDEX_MAPS[name](x)
                results = [results_of(ufunc, moved) for ufunc in batch]
                del moved
                for ufunc, found in zip(batch, results):
                    for got, wanted in zip(found, results_of(ufunc, INDEX_MAPS[name](array))):
                        assert_same_bits(got, wanted, ufunc.__name__)
        stats = dev.stats()
    assert stats["ops_fused"] >= 60
    assert (stats["kernels_compiled"] > 0) == (path == "compiled")


@pytest.mark.parametrize("path", [*RENDERERS, "lazy"])
@pytest.mark.parametrize("ufunc", [np.isnan, np.isfinite, np.isinf, np.signbit, np.negative])
def test_results_with_different_layouts_in_one_kernel(ufunc, path):
    columns, rows = data(1, (8, 75), "float64", "all", "F"), data(2, (8, 75), "float64")
    with forced(path), patient_window(), open_with_threads(2) as dev, np.errstate(all="ignore"):
        first = ufunc(dev.replicate(columns))
        second = first + dev.replicate(rows)
        assert_same_bits(second, ufunc(columns) + rows, "the sum")
        assert_same_bits(first, ufunc(columns), "the first result")
        assert dev.stats()["ops_fused"] == (0 if path == "lazy" else 2)  # The lazy graph takes only C order.


def test_pieces_of_an_array_with_only_short_axes():
    array = data(1, (3, 3, 3, 3, 3, 4), "float64", "all")
    with forced("parallel"), open_with_threads(2, fusion="off") as dev:
        assert_same_bits(np.isfinite(dev.replicate(array)), np.isfinite(array), "isfinite")


@pytest.mark.parametrize("path", [*RENDERERS, "lazy", "parallel", "eager"])
@pytest.mark.parametrize("dtype", ["complex128", "complex64", "float64", "float32"])
@pytest.mark.parametrize("cuts", [np.s_[:-1, 1:], np.s_[1:, :-1], np.s_[:-3, 3:], np.s_[::2, 1::2]], ids=str)
def test_an_output_that_overlaps_an_operand(cuts, dtype, path):
    def update(z):
        target, source = cuts
        z[target] *= z[source]
        for ufunc in (np.square, np.tanh, np.exp, np.log1p, np.arctan):
            ufunc(z[source], out=z[target])
        z[target] /= z[source]
        return z

    array = data(2, (2000,), dtype)
    with forced(path), open_with_threads(2) as dev, np.errstate(all="ignore"):
        assert_same_bits(update(dev.replicate(array)), update(array.copy()), dtype)
