"""The check that every other test runs under: it must see a fast path fail, though the result is right."""

import numpy as np
import pytest
from fallbacks import watching_fallbacks

from parallel_device._native.core import hooks


def test_a_bug_in_a_fast_path_is_found(dev, monkeypatch):
    x = dev.replicate(np.ones(3))
    monkeypatch.setattr(hooks, "as_component", lambda *args: {}["bug"])
    with watching_fallbacks() as fallbacks:
        assert x.any()
    assert "KeyError: 'bug'" in fallbacks.hidden()[0]


def test_an_error_that_the_slow_path_meets_too_is_no_finding(dev):
    x = dev.replicate(np.ones(3))
    with watching_fallbacks() as fallbacks, pytest.raises(ValueError, match="broadcast"):
        x + np.ones(4)
    assert fallbacks.open_calls or fallbacks.returned
    assert fallbacks.hidden() == []
