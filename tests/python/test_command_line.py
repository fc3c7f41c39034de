"""The command line and the files that it reads, on a small data set of made-up digits."""

import gzip
import json
import struct
import subprocess
import sys
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import wick

MODEL = wick.ROOT / "models/mnist-mlp.json"


def run(*words, code=0):
    done = subprocess.run(
        [wick.BUILD / "wick", *map(str, words), "--device", wick.DEVICE], capture_output=True, text=True, check=False
    )
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def result(*words):
    return json.loads(run(*words, "--json"))


def digits(count, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(10, size=count).astype(np.uint8)
    patterns = np.random.default_rng(0).integers(30, size=(10, 28, 28))
    return (patterns[labels] + random.integers(200, size=(count, 28, 28))).astype(np.uint8), labels


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_data(folder, dash="-", suffix=""):
    folder.mkdir()
    for split, arrays in {"train": digits(1000, 1), "t10k": digits(300, 2)}.items():
        for content, array in zip(["images", "labels"], arrays, strict=True):
            path = folder / f"{split}-{content}{dash}idx{array.ndim}-ubyte{suffix}"
            path.write_bytes(gzip.compress(idx(array)) if suffix else idx(array))
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data") / "chiffres écrits")


@pytest.fixture(scope="module")
def trained(data):
    result("train", MODEL, "--data", data, "--epochs", 6, "--out", data.parent / "trained.h5")
    return data.parent / "trained.h5"


def test_predict_gives_evals_accuracy(data, trained, tmp_path):
    images, labels = digits(300, 2)
    np.save(tmp_path / "in.npy", images)
    outputs = []
    for form in [[], ["--probabilities"], ["--classes"]]:
        run("predict", trained, tmp_path / "in.npy", tmp_path / "out.npy", *form)
        outputs.append(np.load(tmp_path / "out.npy"))
    scores, shares, classes = outputs
    measured = result("eval", trained, "--data", data)
    assert measured["steps"] == 48 and measured["device"].startswith(wick.DEVICE)
    assert 0.3 < measured["accuracy"] == pytest.approx((classes == labels).mean())
    assert (scores.argmax(1) == classes).all()
    assert -np.log(shares[np.arange(300), labels]).mean() == pytest.approx(measured["loss"], rel=1e-5)


def test_a_resumed_run_writes_the_same_file(data, tmp_path):
    whole, parts = tmp_path / "whole.h5", tmp_path / "parts.h5"
    assert result("train", MODEL, "--data", data, "--steps", 20, "--seed", 3, "--out", whole)["train_seconds"] > 0
    result("train", MODEL, "--data", data, "--steps", 7, "--seed", 3, "--out", parts, "--save-every", 2)
    assert result("train", parts, "--data", data, "--steps", 20, "--out", parts)["steps"] == 20
    assert whole.read_bytes() == parts.read_bytes()


def test_h5py_reads_a_checkpoint(trained):
    with h5py.File(trained) as file:
        assert file["weights/head.weight"].shape == file["training/moment2/head.weight"].shape == (10, 128)
        assert json.loads(file["graph"][()])["outputs"] == ["head"]
        assert file["training/step"][()] == json.loads(file["training/optimizers"][()])[0]["updates"] == 48


@pytest.mark.parametrize(("dash", "suffix"), [("-", ".gz"), (".", ""), (".", ".gz")])
def test_every_spelling_of_mnist_loads_alike(data, trained, tmp_path, dash, suffix):
    other = write_data(tmp_path / "other", dash, suffix)
    assert result("eval", trained, "--data", other) == result("eval", trained, "--data", data)


def test_every_form_of_npy_loads_alike(trained, tmp_path):
    images, outputs = digits(5, 2)[0], set()
    forms = [images.astype(code) for code in ["u1", "<i8", ">i2", "<f2", ">f4", ">f8"]]
    for form in [*forms, np.asfortranarray(images), images.reshape(5, 784), images[..., None]]:
        np.save(tmp_path / "in.npy", form)
        run("predict", trained, tmp_path / "in.npy", tmp_path / "out.npy")
        outputs.add((tmp_path / "out.npy").read_bytes())
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros((5, 27, 28)), "its shape is [5, 27, 28], but the model needs [5, 28, 28, 1]"),
        (np.zeros((0, 784)), "is empty"),
        (np.zeros((5, 784), complex), "its type, 'c16'"),
        (np.zeros(5, [("a", "f4")]), "records"),
    ],
)
def test_a_wrong_array_is_named(trained, tmp_path, array, words):
    np.save(tmp_path / "in.npy", array)
    assert words in run("predict", trained, tmp_path / "in.npy", tmp_path / "out.npy", code=1)
    assert not (tmp_path / "out.npy").exists()


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_cut_off_file_is_named(tmp_path, suffix):
    path = write_data(tmp_path / "data", suffix=suffix) / f"train-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:-100])
    message = run("train", MODEL, "--data", path.parent, code=1)
    assert path.name in message and "cut off" in message


def test_mistakes_on_the_command_line_are_named(data, tmp_path):
    assert "no option --epoch " in run("train", MODEL, "--data", data, "--epoch", 1, code=2)
    assert "--batch takes a whole number from 1" in run("train", MODEL, "--data", data, "--batch", 0, code=2)
    assert "--data is missing" in run("eval", MODEL, code=2)
    assert "has no train-images-idx3-ubyte" in run("train", MODEL, "--data", tmp_path, code=1)
    assert "cannot write" in run("train", MODEL, "--data", data, "--out", tmp_path / "absent/out.h5", code=1)


def test_inspect_and_gradcheck(data):
    report = result("inspect", MODEL, "--plan")
    assert report["parameters"] == 235146 and "launches" in report["plan"] and "arena" in report["plan"]
    check = result("gradcheck", MODEL, "--data", data, "--precision", "bf16")
    assert check["passed"] and len(check["tensors"]) == 6


def test_devices_lists_the_one_in_use():
    report = result("devices")
    listed = [device["device"] for device in report["devices"]]
    assert listed[0] == "cpu" and report["device"] in listed and report["device"].startswith(wick.DEVICE)
    assert report["cuda_built"] or listed == ["cpu"]
    assert all(f"{device['device']}: {device['name']}" in run("devices") for device in report["devices"])


def test_the_example_and_the_benchmark_run(data, tmp_path):
    example = subprocess.run(
        [wick.BUILD / "examples/mnist", data, tmp_path / "m.h5"], capture_output=True, text=True, check=True
    )
    assert "test accuracy" in example.stdout
    command = [
        wick.BUILD / "wick-bench",
        "--workloads",
        wick.ROOT / "bench/workloads.json",
        "--device",
        wick.DEVICE,
        "mlp-tiny",
    ]
    line = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert line["us_per_step"] > 0 and line["last_loss"] < line["first_loss"] / 2


def test_the_benchmark_runs_generated_workloads(tmp_path):
    generate = [sys.executable, wick.ROOT / "bench/generate.py", "3", "--milliseconds", "0.01", "--count"]
    first, more = (subprocess.check_output([*generate, count]) for count in ("4", "8"))
    assert json.loads(first).items() < json.loads(more).items()
    (tmp_path / "workloads.json").write_bytes(first)
    options = ["--device", wick.DEVICE, "--seconds", "0", "--predict"]
    output = subprocess.check_output([wick.BUILD / "wick-bench", "--workloads", tmp_path / "workloads.json", *options])
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["workload"] for line in lines] == ["mlp-3-0", "cnn-3-1", "resnet-3-2", "gpt-3-3"]
    assert all(min(line["us_per_step"], line["last_loss"], *line["us_per_prediction"].values()) > 0 for line in lines)


def test_the_comparison_takes_the_best_peer_and_the_geometric_mean(tmp_path):
    lines = [
        {"workload": "a<b", "peer": "wick", "us_per_step": 10, "us_per_prediction": {"one": 4, "one_from_host": 9}},
        {"workload": "c", "peer": "wick", "us_per_step": 2000},
        {"workload": "alone", "peer": "wick", "us_per_step": 1},
        {"workload": "a<b", "peer": "torch", "us_per_step": 90},
        {"workload": "a<b", "peer": "jax", "us_per_step": 80},
        {"workload": "a<b", "peer": "torch", "predict": "one", "us_per_step": 6},
        {"workload": "c", "peer": "torch", "us_per_step": 1000},
        {"workload": "c", "peer": "jax", "error": "crashed"},
    ]
    (tmp_path / "times").write_text("".join(json.dumps(line | {"precision": "bf16"}) + "\n" for line in lines))
    files = [tmp_path / "times", wick.ROOT / "bench/peer_figures.jsonl"]
    command = [sys.executable, wick.ROOT / "bench/compare.py", *files, "--chart", tmp_path / "gains.svg"]
    table = subprocess.check_output(command, encoding="utf-8").replace("\N{MULTIPLICATION SIGN}", "x")
    assert "| `a<b` | 10.0 | 80.0 | jax | 8.00x |\n| `c` | 2,000 | 1,000 | torch | 0.50x |" in table
    assert "**2.00x**" in table and "all predictions is 1.50x" in table and "alone" not in table
    bars = [float(bar.get("width")) for bar in ElementTree.parse(tmp_path / "gains.svg").findall("{*}rect[@x]")]
    assert [8 * bar / bars[0] for bar in bars] == pytest.approx([8, 0.5, 1.5], rel=0.01)
