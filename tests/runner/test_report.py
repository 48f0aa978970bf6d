"""What the report says of a line. Each case repeats its line for a while, so that it is sure to be sampled."""

import json
import re
import sys
import time
import warnings

import numpy
import pytest
from splitting import splitting_device, splitting_from

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device._runtime.cores import usable_cores


def first_row(capsys, setup, line):
    names = {"np": np, "numpy": numpy, "json": json, "time": time}
    exec(setup, names)
    loop = f"end = time.perf_counter() + 0.25\nwhile time.perf_counter() < end:\n    for _ in range(5): {line}"
    with warnings.catch_warnings(action="default"), pdev.report():
        exec(compile(loop, "my\x1bscript.py", "exec"), names)
    text = capsys.readouterr().err
    assert "What would make them faster" in text
    return text.splitlines()[3]


@pytest.mark.parametrize(
    ("setup", "line", "how"),
    [
        ("x = np.ones(10**6)", "y = np.sqrt(x * x + 1); y[0]", "fused"),
        ("x = np.ones(20_000)", "y = np.sqrt(x * x + 1); y[0]", "fused"),
        ("x = np.ones(3 * 10**6)", "y = (np.sqrt(x * x + 1)).wait()", "fused"),
        ("x = np.random.rand(2000, 1000)", "np.sort(x).wait()", "divided" if usable_cores() > 1 else "on one core"),
        ("x = np.random.rand(3 * 10**6)", "np.cumsum(x).wait()", "on one core"),
        ("rng = np.random.default_rng(0)", "rng.normal(size=10**5)", r"on one core \(random draw\)"),
        ("x = np.ones((600, 600))", "(x @ x).wait()", r"divided \(BLAS\)"),
        ("x = np.ones((10**5, 2))", "x[3] = x[2] + np.random.randn(2)", "too small"),
        ("x = np.ones(9)", "y = x * x + x * x + x", "too small"),
        ("x = np.ones(10**6); held = numpy.asarray(x)", "y = x * 2; z = x + 1", r"not fused \(shared with NumPy\)"),
        ("state = {'x': numpy.ones(10**6)}", "y = state['x'] * 2", r"outside this library \(NumPy's arrays\)"),
        ("del np; x = numpy.ones(10**6)", "y = x * 2", r"outside this library \(this file imports the real NumPy\)"),
        ("data = [[1.5]] * 999", "json.dumps(data, indent=1)", r"outside this library \(json\)"),
        ("data = range(9999)", "total = sum(each * each for each in data)", r"outside this library \(Python\)"),
    ],
)
def test_a_slow_line_gets_its_cause(capsys, setup, line, how):
    assert re.search(rf"my script\.py:{'[23]' if how == 'too small' else 3} +{how}$", first_row(capsys, setup, line))


def test_an_op_counts_at_its_own_line_and_not_where_it_is_awaited(capsys):
    assert re.search(r":3 +fused", first_row(capsys, "x = np.ones(3 * 10**6)", "y = np.exp(np.sin(x))\n    y.wait()"))


def test_a_gather_is_named(capsys):
    with splitting_device("separate 2"), splitting_from(256):
        assert first_row(capsys, "x = np.arange(5000.0)", "np.unique(x)").endswith("gathered")


def test_trips_to_a_cluster_are_named(capsys):
    with splitting_device("dask 2"):
        assert first_row(capsys, "x = np.ones(3); x.sum()", "x.sum()").endswith("waiting for other devices")


def test_it_prints_after_an_error_and_leaves_that_to_the_program(capsys, dev):
    with pdev.report():
        failed = dev.shard(numpy.arange(10**6))[dev.shard(numpy.full(10**6, 10**7))]
    with pytest.raises(IndexError), pdev.report():
        failed.wait()
    assert capsys.readouterr().err.count(" s") >= 2


def test_time_in_python_is_not_blamed_on_the_next_call_that_releases_the_gil(capsys):
    before = sys.getswitchinterval()
    row = first_row(
        capsys, "import hashlib", "\n        for _ in range(10**5): pass\n        hashlib.sha256(bytes(9**5))"
    )
    assert "script.py:4" in row and sys.getswitchinterval() == before


def test_an_instruction_with_no_line_counts_at_the_line_before_it(capsys):
    row = first_row(capsys, "", "\n        for n in range(10**4):\n            if n < 0: pass")
    assert re.search(r"script.py:[45] ", row)
