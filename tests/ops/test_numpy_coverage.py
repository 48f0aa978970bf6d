"""Every function and ufunc that NumPy lets an array override, and every member of ndarray, against NumPy."""

import contextlib
import functools
import os
import warnings

import numpy as np
import numpy_calls as table
import pytest
from numpy_subjects import COMPARED, PER_DEVICE, REPLICATED, SUBJECTS, compiled, evaluate, leaves, operands
from paths import COUNTS, PATHS, calls_of, forced, open_with_threads

import parallel_device as pdev
from parallel_device._backends import cpu
from parallel_device._compiler.launch.engine import Engine
from parallel_device._dispatch.dispatcher import Dispatcher

GPU = os.environ.get("NUMPY_COVERAGE_DEVICE")
"""A device such as ``cuda:0`` to try the table on. Its rounding and its layouts may differ from NumPy's."""

LAST_TABULATED = (2, 4)
IS_NEWER = tuple(map(int, np.__version__.split(".")[:2])) > LAST_TABULATED

# The rows on each device, and how the arrays are laid out.
VARIANTS = {
    "plain": ((4, 4), lambda x: x),
    "uneven": ((7, 5), lambda x: x),
    "columns first": ((4, 3), lambda x: x.T.copy().T),
    "backwards": ((3, 3), lambda x: x.copy()[::-1] if x.ndim == 1 else x.copy()[..., ::-1, ::-1] if x.ndim else x),
    "thin": ((1, 2), lambda x: x),
    "empty": ((0, 3), lambda x: x),
}
# For whole arrays, with enough rows for every thread to have some.
TALL = {f"tall, {name}": ((50,), VARIANTS[name][1]) for name in ("plain", "columns first", "backwards")}
# Divided, these go through BLAS in other pieces, and may round differently.
ROUNDED = {"matmul", "dot", "vdot", "inner", "tensordot", "einsum", "multi_dot", "cov", "corrcoef"}


@pytest.fixture(scope="module")
def dev():
    with pdev.ParallelDevice([GPU] * 2 if GPU else 2) as device:
        yield device


@pytest.fixture(scope="module")
def teams():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(open_with_threads(count)) for count in COUNTS]


def same_strides(first, second, shape):
    return 0 in shape or all(one == other or length == 1 for one, other, length in zip(first, second, shape))


def assert_close(actual, wanted):
    if wanted.dtype.kind in "fc":
        tolerance = float(np.finfo(wanted.dtype).eps) ** 0.6
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(actual, wanted, strict=True)


def assert_same(dev, result, expected, may_round=False):
    """`expected` has NumPy's result for each device."""
    if isinstance(result, tuple | list):
        assert type(result) is type(expected[0])
        for part, *wanted in zip(result, *expected, strict=True):
            assert_same(dev, part, wanted, may_round)
        return
    if not isinstance(result, pdev.ParallelTensor):
        assert not isinstance(expected[0], np.ndarray | np.generic)
        assert [result] * len(expected) == expected
        return
    foretold = result._ref.get().spec
    for index, (component, wanted) in enumerate(zip(dev.unpack(result), expected)):
        if GPU:
            assert_close(component if isinstance(component, np.ndarray) else component.get(), np.asarray(wanted))
            continue
        if may_round and component.dtype.kind in "fc":
            np.testing.assert_allclose(component, np.asarray(wanted), rtol=1e-12, atol=1e-14, strict=True)
        else:
            np.testing.assert_array_equal(component, np.asarray(wanted), strict=True)
        if foretold is not None:
            form = foretold.metas[index]
            assert (form.shape, form.dtype) == (component.shape, component.dtype)
            assert form.scalar == (not isinstance(wanted, np.ndarray))
            assert form.strides is None or same_strides(form.strides, component.strides, form.shape)
        if np.asarray(wanted).flags.forc:
            assert same_strides(component.strides, np.asarray(wanted).strides, component.shape)


def compare(dev, source, variant, extras, replicated=False, may_round=False):
    """Assert that a call acts as NumPy's does. Returns whether it gave a result, and not an error."""
    rows, lay_out = (VARIANTS | TALL)[variant]
    pools = [operands(seed, count) for seed, count in enumerate(rows[:1] if replicated else rows)]
    used = [name for name in compiled(source).co_names if name in pools[0]] + ["a"] * ("a" in source)
    hosts = [{name: lay_out(pool[name].copy()) for name in used} for pool in pools]
    place = (lambda parts: dev.replicate(parts[0])) if replicated else dev.pack
    tensors = {name: lay_out(place([pool[name] for pool in pools])) for name in used}
    try:
        expected = [evaluate(source, host | extras) for host in hosts]
        if len({tuple(str(getattr(leaf, "dtype", "")) for leaf in leaves(each)) for each in expected}) > 1:
            raise TypeError("The dtypes differ between the devices.")
    except Exception:
        if variant == "plain":
            raise
        with pytest.raises((ValueError, TypeError, IndexError, ZeroDivisionError, AttributeError)):
            evaluate(source, tensors | extras)
            dev.wait()
        return False
    result = evaluate(source, tensors | extras)
    assert_same(dev, result, expected, may_round)
    for name, tensor in tensors.items():
        assert_same(dev, tensor, [host[name] for host in hosts])
        for part, *wanted in zip(leaves(result), *map(leaves, expected)):
            if isinstance(part, pdev.ParallelTensor):
                assert part.is_replicated == replicated
            if isinstance(part, pdev.ParallelTensor) and getattr(extras["f"], "__name__", "") not in table.COPIES:
                is_view = any(np.shares_memory(each, host[name]) for each, host in zip(wanted, hosts))
                assert np.shares_memory(part, tensor) == is_view, f"a view of {name}: {is_view} in NumPy"
    dev.wait()
    return True


def cases_of(name):
    variants = ["plain", "columns first"] if name.startswith("ufunc") and name not in table.UFUNCS else VARIANTS
    if name.startswith(("numpy.fft.irfft", "numpy.fft.hfft")):  # Of no entries, NumPy's is uninitialised memory.
        variants = [variant for variant in variants if variant != "empty"]
    cases = [(source, variant, False) for source in PER_DEVICE.get(name, ()) for variant in variants]
    return cases + [(source, "plain", True) for source in REPLICATED.get(name, ())]


def try_calls(dev, name, cases, tmp_path_factory):
    """Make some calls of one subject. Returns how many gave NumPy's result, and what went wrong in the others."""
    extras = {"f": SUBJECTS[name]}
    if name in REPLICATED:
        extras["file"] = tmp_path_factory.mktemp("data") / "numbers.txt"
        extras["file"].write_text("1 2 3")
    agreed, failures = 0, []
    for source, variant, replicated in cases:
        try:
            with warnings.catch_warnings(action="ignore"):
                agreed += compare(
                    dev, source, variant, extras, replicated, replicated and name.split(".")[-1] in ROUNDED
                )
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{name}: {source} [{variant}]: {type(error).__name__}: {error}")
            dev.wait_status()
    return agreed, failures


@pytest.fixture(scope="module")
def tried(dev, tmp_path_factory):
    """`try_calls`, once for each subject, whichever test asks first."""
    return functools.cache(lambda name: try_calls(dev, name, cases_of(name), tmp_path_factory))


@pytest.mark.parametrize("name", sorted(COMPARED))
def test_agrees_with_numpy_on_each_device(tried, name):
    agreed, failures = tried(name)
    assert not failures, "\n".join(failures)
    assert agreed


SIGNS = {
    "queued": (Dispatcher, "try_dispatch"),
    "parallel": (cpu, "call_in_parallel"),
    "fused": (Engine, "launch"),
    "compiled": (Engine, "code_for"),
}
"""For each path in Python, a function that has a result only if an op takes it."""


@pytest.mark.parametrize("turn", range(len(COUNTS)))
@pytest.mark.parametrize("path", PATHS)
def test_agrees_with_numpy_on_whole_arrays(teams, path, turn, tmp_path_factory):
    """Each subject meets every count of devices and every layout, on one path or another."""
    shift, failures = PATHS.index(path), []
    dev = teams[(turn + shift) % len(teams)]
    names = sorted(COMPARED)[turn :: len(teams)]
    if path == "compiled":  # Compiling is slow, and the compiler's own tests try every map.
        names = names[::8]
    ops, flushes = dev.stats()["ops_dispatched"], dev._dispatcher.graph.flushes
    with forced(path), calls_of(*SIGNS.get(path, SIGNS["queued"])) as signs:
        for number, name in enumerate(names):
            variants = ["plain"] if shift < 2 else ["plain", list(TALL)[(number + shift) % len(TALL)]]
            cases = [(source, variant, True) for source in PER_DEVICE.get(name, ()) for variant in variants]
            cases += [(source, "plain", True) for source in REPLICATED.get(name, ())]
            failures += try_calls(dev, name, cases, tmp_path_factory)[1]
    assert not failures, "\n".join(failures)
    if path == "eager":
        assert dev.stats()["ops_dispatched"] - ops > len(signs)
    elif path == "lazy":
        assert dev._dispatcher.graph.flushes > flushes
    elif path != "parallel" or len(dev) > 1:
        assert any(sign is not None and sign is not False and sign is not NotImplemented for sign in signs)


@pytest.mark.parametrize("name", sorted(table.REFUSED.keys() & SUBJECTS.keys()))
def test_is_refused(dev, name):
    source, error, _ = table.REFUSED[name]
    tensors = dev.pack([operands(0, 4), operands(1, 4)])
    with pytest.raises(error):
        evaluate(source, tensors | {"f": SUBJECTS[name]}).wait()
    dev.wait_status()


def test_nothing_is_left_out():
    missing = sorted(SUBJECTS.keys() - COMPARED - table.REFUSED.keys())
    if missing and IS_NEWER:
        pytest.skip(f"NumPy {np.__version__} is newer than the tables, which lack {', '.join(missing)}")
    assert not missing
    assert not COMPARED & table.REFUSED.keys()


def test_at_least_95_percent_work(tried):
    working = sum(agreed > 0 and not failures for agreed, failures in map(tried, sorted(COMPARED)))
    print(f"{working} of {len(SUBJECTS)} agree with NumPy {np.__version__}")
    assert working >= 0.95 * len(SUBJECTS)
