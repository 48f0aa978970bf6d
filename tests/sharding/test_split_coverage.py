"""The table of NumPy's functions, on split arrays. Each call gives NumPy's answer, and changes what NumPy's changes."""

import warnings

import numpy as np
import numpy_calls as table
import pytest
from numpy_subjects import COMPARED, PER_DEVICE, REPLICATED, SUBJECTS, compiled, evaluate, leaves, operands
from splitting import LAYOUTS, split, splitting_device, splitting_from

import parallel_device as pdev
import parallel_device.numpy


def assert_same(result, wanted):
    if isinstance(wanted, tuple | list):
        assert type(result) is type(wanted)
        for pair in zip(result, wanted, strict=True):
            assert_same(*pair)
    elif not isinstance(wanted, np.ndarray | np.generic):
        assert result == wanted
    else:
        assert isinstance(result, np.generic) == isinstance(wanted, np.generic), f"got a {type(result)}"
        if wanted.dtype.kind in "fc":
            tolerance = 100 * float(np.finfo(wanted.dtype).eps)
            np.testing.assert_allclose(np.asarray(result), wanted, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(np.asarray(result), wanted, strict=True)


def compare(dev, source, layouts, extras):
    pool = operands(0, 5)
    used = [name for name in compiled(source).co_names if name in pool] + ["a"] * ("a" in source)
    hosts = {name: pool[name].copy() for name in used}
    arrays = {name: split(dev, pool[name], layouts[at % len(layouts)]) for at, name in enumerate(hosts)}
    if all(array.split_axis is None for array in arrays.values()):
        return
    try:
        wanted = evaluate(source, hosts | extras)
    except (ValueError, IndexError):
        with pytest.raises((ValueError, IndexError)):
            evaluate(source, arrays | extras)
        return
    result = evaluate(source, arrays | extras)
    assert_same(result, wanted)
    for name, array in arrays.items():
        assert_same(array, np.asarray(hosts[name]))
    for name, array in arrays.items():  # A view must see a later write, and a copy must not.
        if (
            getattr(extras["f"], "__name__", "") not in table.COPIES
            and array.flags.writeable
            and array.split_axis is not None
        ):
            array[...] = hosts[name][...] = np.zeros((), array.dtype)
    if all(isinstance(leaf, pdev.Array) for leaf in leaves(result)):
        assert_same(result, wanted)


def failures_of(dev, names, turn, folder):
    (folder / "numbers.txt").write_text("1 2 3")
    failures, kinds = [], list(LAYOUTS)
    for number, name in enumerate(names):
        for place, source in enumerate([*PER_DEVICE.get(name, ()), *REPLICATED.get(name, ())]):
            first = turn + number + place
            layouts = [kinds[(first + at * (first // len(kinds) % 3)) % len(kinds)] for at in range(3)]
            try:
                with warnings.catch_warnings(action="ignore"), splitting_from(64 if first % 2 else 2**23):
                    compare(dev, source, layouts, {"f": SUBJECTS[name], "file": folder / "numbers.txt"})
            except (Exception, pytest.fail.Exception) as error:
                failures.append((f"{name}: {source} {layouts}", error))
                dev.wait_status()
    return failures


def text_of(failures):
    return "\n".join(
        f"{case}: {type(error).__name__}: {' '.join(str(error).split())[:200]}" for case, error in failures
    )


@pytest.mark.parametrize(
    ("device", "turn"), [("separate 2", 0), ("separate 3", 1), pytest.param("separate 3", 3, marks=pytest.mark.slow)]
)
def test_every_call_gives_numpys_answer(device, turn, tmp_path):
    with splitting_device(device) as dev:
        assert not (failures := failures_of(dev, sorted(COMPARED), turn, tmp_path)), text_of(failures)


@pytest.mark.slow
def test_a_share_of_the_calls_on_a_cluster(tmp_path):
    with splitting_device("dask 3") as dev:
        assert not (failures := failures_of(dev, sorted(COMPARED)[::12], 2, tmp_path)), text_of(failures)


@pytest.mark.parametrize("device", ["strict 3", pytest.param("fake 2", marks=pytest.mark.slow)])
def test_other_arrays_give_numpys_answer_or_an_error(device, tmp_path):
    """These lack some of NumPy's methods and dtypes."""
    with splitting_device(device) as dev:
        failures = failures_of(dev, names := sorted(COMPARED)[device == "fake 2" :: 2], 4, tmp_path)
    wrong = [(case, error) for case, error in failures if isinstance(error, AssertionError | pytest.fail.Exception)]
    assert not wrong, text_of(wrong)
    assert len({case.split(":")[0] for case, _ in failures}) < len(names) / 8, text_of(failures)
