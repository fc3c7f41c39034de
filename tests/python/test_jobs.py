"""The examples for reinforcement learning and for a surrogate model."""

import re
import subprocess

import pytest
import wick


def example(name, *words):
    command = [wick.BUILD / "examples" / name, *map(str, words), wick.DEVICE]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_pole_stays_up_on_four_of_five_seeds():
    lengths = [float(re.search(r"mean length (\S+)", example("cartpole", seed))[1]) for seed in range(5)]
    assert sum(length >= 475 for length in lengths) >= 4, lengths


def test_the_surrogate_predicts_raw_values(tmp_path):
    printed = example("surrogate", tmp_path / "surrogate.h5", 10000, 256)
    pairs = re.findall(r"([\d.]+) \((?:simulated: )?([\d.]+)\)", printed)
    assert len(pairs) == 3 and "streamed" in printed
    assert [float(guess) for guess, _ in pairs] == pytest.approx([float(truth) for _, truth in pairs], rel=0.1)
