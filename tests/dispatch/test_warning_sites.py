"""A warning names the line that dispatched the op, on every path."""

import warnings

import numpy as np
import pytest
from support import run_script

import parallel_device as pdev
import parallel_device.numpy as xp

STATEMENTS = [
    "y = np.log(x)",
    "y = (1 / x) * 2 + 1",
    "x /= 0",
    "x[1:] /= x[:-1]",
    "y = (x + np.nan).astype(int)",
    "y = (x + 1j).astype(float)",
    "y = (x + 1e308).sum()",
    "y = np.nanmean(x + np.nan)",
    "y = x[:0].mean()",
    "y = np.remainder(x, x, dtype='f4')",
    "y = np.log(np.roll(x, 1))",
    "y = x.astype('f4'); y[0] = 1e300",
]


def sites_of(compute):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compute()
    return {(each.filename, each.lineno) for each in caught}


def function_of(statement):
    names = {"np": np, "pdev": pdev}
    exec(compile(f"def f(x):\n    y = x\n    {statement}\n    return y", "program.py", "exec"), names)
    return names["f"]


@pytest.mark.parametrize("statement", STATEMENTS)
@pytest.mark.parametrize("size", [8, 50_000, 1_500_000])
@pytest.mark.parametrize("place", ["replicate", "shard"])
@pytest.mark.parametrize("wrap", [lambda f: f, pdev.function], ids=["eager", "traced"])
def test_a_warning_names_its_line(dev, statement, size, place, wrap):
    x, f = getattr(dev, place)(np.zeros(size)), wrap(function_of(statement))
    assert sites_of(lambda: (f(x).wait(), dev.wait())) == {("program.py", 3)}


@pytest.mark.parametrize("size", [8, 1_500_000])
@pytest.mark.parametrize("wrap", [lambda f: f, pdev.function], ids=["eager", "traced"])
@pytest.mark.parametrize("statement", ["y = pdev.all_reduce(x)", "y = pdev.op(np.exp)(x)"])
def test_so_does_one_from_a_collective_or_a_function(dev, statement, size, wrap):
    x, f = dev.shard(np.full(size, 1e308)), wrap(function_of(statement))
    assert sites_of(lambda: f(x).wait()) == {("program.py", 3)}


def test_a_function_of_the_one_import_blames_its_caller():
    assert {file for file, _ in sites_of(lambda: xp.loadtxt([]))} == {__file__}


def test_a_users_function_keeps_its_own_line(dev):
    assert sites_of(lambda: dev.run(function_of("y = np.log(x)"), dev.shard(np.zeros(4)))) == {("program.py", 3)}


def test_plain_numpys_warnings_are_left_alone():
    assert all("numpy" in file for file, _ in sites_of(lambda: np.mean([])))


@pytest.mark.parametrize("size", [8, 50_000, 1_500_000])
def test_three_places_warn_once_each(size):
    result = run_script(f"""
        x = pdev.default_device().replicate(np.zeros({size}))
        for _ in range(3):
            np.log(x).wait()
            np.log(x).wait()
            np.log(x).wait()
    """)
    assert [line.split(": ")[0] for line in result.stderr.splitlines() if "Warning" in line] == [
        f"<string>:{line}" for line in (6, 7, 8)
    ]
