"""The examples that write their objective as a graph. Each saves its model, whose graph then goes to PyTorch."""

import json
import re
import subprocess

import h5py
import numpy as np
import pytest
import wick
from reference import Reference
from test_pytorch import LIMITS, error, tensors


def example(name, *words):
    command = [wick.BUILD / "examples" / name, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def check_gradients(checkpoint, inputs):
    with h5py.File(checkpoint) as file:
        description = json.loads(file["graph"][()])
    model = wick.Model(description, "f64")
    random = np.random.default_rng(1)  # parts trailing weights from their leaders, and moves others off zero
    model.write({name: array + random.normal(0, 0.02, array.shape) for name, array in model.read().items()})
    reference = Reference(description, model.read())
    loss, _, gradients = model.gradients(inputs)
    wanted, _ = reference.run(tensors(inputs), draws=0)
    wanted.backward()
    errors = {name: error(gradient, reference.weights[name].grad) for name, gradient in gradients.items()}
    assert all(weights.grad.any() for weights in reference.trainable())
    assert max(error(np.array(loss), wanted), *errors.values()) <= LIMITS["f64"], errors


def test_the_pendulums_gradients(tmp_path):
    example("pendulum", 0, wick.DEVICE, 0, tmp_path / "model.h5")
    random, widths = np.random.default_rng(0), {"state": 3, "action": 1, "reward": 1, "next": 3}
    check_gradients(tmp_path / "model.h5", {name: random.normal(size=(256, size)) for name, size in widths.items()})


def test_the_autoencoders_gradients(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(100, 784), dtype=np.uint8)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update({"x": images, "y": images[:, 0], "test/x": images, "test/y": images[:, 0]})
    example("autoencoder", tmp_path / "data.h5", 1, wick.DEVICE, tmp_path / "model.h5")
    check_gradients(tmp_path / "model.h5", {"image": images.astype(float)})


def test_the_poisson_solvers_gradients(tmp_path):
    example("poisson", 1, wick.DEVICE, tmp_path / "model.h5")
    random = np.random.default_rng(0)
    check_gradients(tmp_path / "model.h5", {"inside": random.random((1024, 2)), "edge": random.random((256, 2))})


def test_the_poisson_solution_is_within_one_percent():
    assert float(re.search(r"error (\S+)%", example("poisson", 1500, wick.DEVICE))[1]) < 1


@pytest.mark.skipif(wick.DEVICE == "cpu", reason="it takes most of a minute on one core")
def test_the_pendulum_swings_up():
    assert float(re.search(r"return (\S+)", example("pendulum", 12000, wick.DEVICE))[1]) > -200
