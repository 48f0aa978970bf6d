"""Writes that share a pass with the ops around them: NumPy's values and warnings, and the number of kernels."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parallel_device as pdev
from parallel_device._backends import cpu
from parallel_device._compiler.launch import engine
from parallel_device._dispatch.dispatcher import Dispatcher
from parallel_device._thresholds import thresholds


@pytest.fixture(params=["lazy", "steps", "sharded"])
def route(request, monkeypatch):
    if request.param == "steps":
        monkeypatch.setattr(thresholds, "largest_lazy", 0)
    return request.param


@pytest.fixture
def dev(monkeypatch):
    monkeypatch.setattr(thresholds, "hot", 0)
    monkeypatch.setattr(Dispatcher, "flush_if_silent", lambda self, seen: 0)
    with warnings.catch_warnings(), pdev.ParallelDevice(2) as dev:
        warnings.resetwarnings()
        yield dev


@pytest.fixture
def passes(monkeypatch):
    """For each kernel that has run, its number of lines."""
    launch, lengths = engine.Engine.launch, []

    def counting(launch, owner, kernel, *args, **kwargs):
        if outcome := launch(owner, kernel, *args, **kwargs):
            lengths.append(len(kernel.nodes))
        return outcome

    monkeypatch.setattr(engine.Engine, "launch", lambda *args, **kwargs: counting(launch, *args, **kwargs))
    monkeypatch.setattr(cpu, "run_fused_reductions", partial(counting, cpu.run_fused_reductions))
    return lengths


def grids(order="C", dtype=float):
    return [np.random.default_rng(seed).normal(0, 3, (400, 390)).astype(dtype, order) for seed in range(2)]


def outcome(program, x, y, wait=lambda: None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")  # With "always", no op would be lazy.
        scope = {"np": np, "x": x, "y": y, "z": x}
        try:
            exec(program, scope)
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            warnings.warn(
                next(each.__name__ for each in type(error).__mro__ if each.__module__ == "builtins"), stacklevel=1
            )
        wait()
    return [scope[name] for name in "xyz"], {str(each.message) for each in caught}


def check(dev, route, program, **options):
    place = (lambda array: dev.pack([array, array])) if route == "sharded" else dev.replicate
    got, heard = outcome(program, *map(place, grids(**options)), dev.wait)
    wanted, expected = outcome(program, *grids(**options))
    assert heard == expected
    for tensor, array in zip(got, wanted):
        for part in dev.unpack(tensor):
            assert_array_equal(part, array, strict=True)
            assert part.flags.f_contiguous == array.flags.f_contiguous


ONE_PASS = {
    "x += y * 2 + 1": 3,
    "x += y * 2; x *= 3; x -= y; y += x": 5,
    "x += y * 2; z = (x * x).sum()": 4,
    "x[x < 0] = 0": 2,
    "x[x < 0] = 0; x[x > 2] = 2; x *= y": 5,
    "np.copyto(x, y * 2, where=y > x)": 3,
    "np.putmask(x, y > 0, y)": 2,
    "np.add(x, y, out=x, where=y > 1)": 5,
    "np.sqrt(y, out=x, where=y > 0)": 4,
    "x[1:-1] = x[2:] + x[:-2]": 2,
    "x[1:-1, 1:-1] += 0.2 * (x[2:, 1:-1] - x[1:-1, :-2])": 3,
    "x[3:, :-2] = x[:-3, 2:] * y[3:, 2:]": 2,
}


@pytest.mark.parametrize("program", ONE_PASS)
def test_one_pass(dev, route, passes, program):
    check(dev, route, program)
    if route != "lazy":
        assert passes == [ONE_PASS[program]] * (2 if route == "sharded" else 1)
    elif program.startswith(("x[1:", "x[3:")):  # The lazy graph computes the value before a write that overlaps it.
        assert (dev._dispatcher.graph.flushes, passes) == (2, [])
    else:
        graph, sums = dev._dispatcher.graph, program.count("sum")
        assert (graph.flushes, graph.ops_fused, len(passes)) == (1, ONE_PASS[program] - sums, sums)


@pytest.mark.parametrize("options", [{"order": "F"}, {"dtype": np.float32}, {"dtype": np.int16}], ids=str)
def test_other_layouts_and_dtypes(dev, route, options, monkeypatch):
    monkeypatch.setattr(thresholds, "hot", 2**60)
    for program in ONE_PASS:
        check(dev, route, program, **options)


@pytest.mark.parametrize(
    "program",
    [
        "x += y * 1e308; x /= y - y; x *= 0",
        "x[1:-1] = np.sqrt(x[2:]) / (x[:-2] * 0)",
        "x[1:] /= x[:-1] * 0",
        "y[y < 0] = 0; np.divide(x, y, out=x, where=y != 0)",
        "y[y < 0] = 0; np.divide(x, y, out=x, where=x > 0)",
        "np.divide(x, 0, out=x, where=y > 99)",
        "z = x[::2].T; x += y * 2; x[x > 1] = 5; z += 1; z = z.copy()",
        "z = x * 2; x += z; z += x; x[...] = z * x; y[:] = x + y",
        "x += 1; x += y * 2; x[1:] += x[:-1] * 2; x[x < 0] = y.max()",
        "x = x.astype(np.float32); x += y * 2; x[x > 0] = 1e300",
        "x = y.T[:390, :390] * 2; x += y[:390] * 2; x[::-1] = x + 1",
        "x = (x * 9).astype(np.int8); x[x > 0] = 300",
        "x = x.astype(int); x += y * 2",
        "x = x[:1] * 2; x += y * 2",
        "x[(x > 0)[1:]] = 0",
        "z = np.broadcast_to(x, x.shape); z[y > 0] = 1",
        "v = x[1:]; v[v > 0] = 1; np.copyto(v, x[:-1], where=v < 0)",
    ],
)
def test_warnings_errors_and_aliases_are_numpys(dev, route, program):
    check(dev, route, program)


def test_an_array_that_was_read_keeps_its_values(dev):
    x, y = dev.replicate(grids())
    before = np.asarray(x)
    x += y * 2
    x[1:] += x[:-1] * 2
    dev.wait()
    assert_array_equal(before, grids()[0])


def test_masked_writes_of_several_threads_all_stay(dev, route):
    counts = np.arange(2**15) % 24
    x, labels = dev.replicate([np.zeros(len(counts)), counts])

    def label(number):
        x[labels == number] = number

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(label, range(24)))
    assert_array_equal(x, counts)


def test_a_failed_write_spoils_only_its_target(dev, route):
    x, y = dev.replicate(grids())
    earlier = x * 2
    with np.errstate(divide="raise"):
        x += y
        x /= y * 0
        x += 1
    with pytest.raises(FloatingPointError):
        x.wait()
    assert_array_equal(earlier + y, grids()[0] * 2 + grids()[1])
