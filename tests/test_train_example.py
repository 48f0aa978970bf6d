"""The digits example learns, on any number of devices, and resumes exactly."""

import importlib
import re
import sys

import numpy as np
import pytest
from support import ROOT

import parallel_device as pdev


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the example, and returns the arrays of its checkpoint."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    example = importlib.import_module("train_digits")

    def run(flags):
        monkeypatch.setattr(sys, "argv", ["train_digits.py", *flags.split()])
        example.main()
        reader = pdev.CheckpointReader("digits.safetensors")
        return {name: reader.read(name) for name in reader.shapes}

    return run


def test_it_reaches_96_percent_and_plots_the_loss(train, capsys, tmp_path):
    train("--devices 2")
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) >= 96
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_weights_agree_on_one_two_and_three_devices(train):
    one, *others = (train(f"--devices {count} --epochs 2") for count in (1, 2, 3))
    assert one["params/w1"].dtype == np.float64
    for other in others:
        for name, array in one.items():
            np.testing.assert_allclose(other[name], array, rtol=0, atol=1e-10)


def test_a_resumed_run_matches_bit_for_bit(train):
    straight = train("--devices 2 --epochs 3")
    assert train("--devices 2 --epochs 1")["params/w1"].tobytes() != straight["params/w1"].tobytes()
    resumed = train("--devices 2 --epochs 3 --resume")
    assert {name: each.tobytes() for name, each in resumed.items()} == {
        name: each.tobytes() for name, each in straight.items()
    }


def test_resuming_without_a_checkpoint_says_so(train):
    with pytest.raises(SystemExit, match="Cannot resume"):
        train("--devices 1 --resume")
