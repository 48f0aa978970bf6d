"""SciPy on tensors, with its array API switch on and off."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy_calls
from numpy.testing import assert_array_equal

pytest.importorskip("scipy")


@pytest.fixture(scope="module")
def failures():
    command, environment = [sys.executable, scipy_calls.__file__], os.environ | {"SCIPY_ARRAY_API": "1"}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=120).stdout)


@pytest.mark.parametrize("module", scipy_calls.TABLE)
def test_with_the_switch_on_results_are_tensors_with_numpys_values(failures, module):
    found = [f"{call}\n{error}" for call, error in failures.items() if call.startswith(module)]
    assert not found, "\n".join(found)


@pytest.mark.skipif("SCIPY_ARRAY_API" in os.environ, reason="The switch is on.")
@pytest.mark.parametrize(
    "call",
    [
        "stats.zscore(m)",
        "stats.pearsonr(x, y).pvalue",
        "special.logsumexp(m, axis=1)",
        "fft.dct(x)",
        "signal.lfilter(b, a, x)",
        "integrate.cumulative_trapezoid(x)",
    ],
)
def test_with_the_switch_off_it_sees_an_array(dev, call):
    got, expected = (eval(call, scipy_calls.variables(xp)) for xp in (dev.numpy, np))
    assert type(got) is type(expected)
    assert_array_equal(got, expected, strict=True)


def test_with_the_switch_on_shards_are_not_taken_for_the_whole():
    script = """
import numpy as np, parallel_device as pdev, pytest
from scipy import fft, integrate, special, stats
with pdev.ParallelDevice(2) as dev:
    for function in (stats.zscore, special.logsumexp, special.softmax, fft.fft, integrate.trapezoid):
        with pytest.raises(pdev.NotReplicatedError, match="all_gather"):
            function(dev.shard(np.arange(8.0)))
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True, timeout=120)
