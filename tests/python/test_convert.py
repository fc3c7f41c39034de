"""wick convert, and the example that predicts from a checkpoint."""

import json
import shutil
import subprocess

import h5py
import numpy as np
import pytest
import torch
import weight_files as files
import wick
from test_command_line import result, run

OLD = wick.ROOT / "tests/checkpoints/format-1.h5"


def weights_in(path):
    with h5py.File(path) as file:
        return {name: dataset[:].tolist() for name, dataset in file["weights"].items()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(OLD, "copy.h5")
    with h5py.File(OLD) as file:
        (tmp_path / "model.json").write_bytes(file["graph"][()])
    return tmp_path


def test_to_safetensors_and_back(folder):
    (folder / "map.json").write_bytes(b'\xef\xbb\xbf{"rename": {"*": "module.*"}}\r\n')
    run("convert", OLD, "out.safetensors", "--map", "map.json")
    tensors = files.read(folder / "out.safetensors")
    assert tensors["module.conv.weight"].movedim(1, -1).tolist() == weights_in(OLD)["conv.weight"]
    assert tensors["module.norm.num_batches_tracked"] == 7
    assert "it lacks conv.weight" in run("convert", "out.safetensors", "back.h5", "--model", "model.json", code=1)
    assert result("convert", "out.safetensors", "back.h5", "--model", "model.json", "--map", "map.json")["steps"] == 0
    assert weights_in("back.h5") == weights_in(OLD)


def test_types_and_parts(folder):
    run("convert", OLD, "part.safetensors", "--type", "bf16", "--only", "conv,head.*", "--except", "*.bias")
    kinds = {name: tensor.dtype for name, tensor in files.read(folder / "part.safetensors").items()}
    assert kinds == {"conv.weight": torch.bfloat16, "head.weight": torch.bfloat16}
    run("convert", OLD, "tuned.h5", "--model", "model.json", "--except", "head")
    old, tuned = weights_in(OLD), weights_in("tuned.h5")
    assert [name for name in old if old[name] != tuned[name]] == ["head.bias", "head.weight"]


def test_the_example_predicts_from_a_file_of_weights_only():
    run("convert", OLD, "small.h5", "--weights-only")
    with h5py.File("small.h5") as file:
        assert list(file) == ["graph", "weights"]
    np.save("in.npy", np.random.default_rng(0).normal(size=(20, 4, 4, 2)))
    run("predict", OLD, "in.npy", "out.npy", "--classes")
    printed = subprocess.check_output([wick.BUILD / "examples/predict", "small.h5", "in.npy"]).split()
    assert list(map(int, printed)) == np.load("out.npy").tolist() and len(set(printed)) == 3


def test_an_edited_checkpoint_is_imported():
    with h5py.File("copy.h5", "r+") as file:
        graph = json.loads(file["graph"][()])
        graph["train"]["batch"] = 5
        file["weights/conv.weight"][0] = 0.5
        for name, value in {"graph": json.dumps(graph), "weights/head.bias": [1.0, 2, 3], "training/step": 9}.items():
            del file[name]
            file[name] = value
    assert "wick convert --edited" in run("inspect", "copy.h5", code=1)
    assert result("convert", "copy.h5", "copy.h5", "--edited")["steps"] == 9
    run("inspect", "copy.h5")
    weights = weights_in("copy.h5")
    assert weights["head.bias"] == [1, 2, 3] and np.all(np.array(weights["conv.weight"][0]) == 0.5)
    with h5py.File("copy.h5") as file, h5py.File(OLD) as old:
        sealed = json.loads(file["graph"][()])  # it spells out settings that are newer than the old file
        for got, wanted in zip([sealed["train"], *sealed["layers"]], [graph["train"], *graph["layers"]], strict=True):
            assert got.items() >= wanted.items()
        assert (file["training/moment2/head.weight"][:] == old["training/moment2/head.weight"][:]).all()


def test_a_file_that_h5py_wrote_anew_is_imported(folder):
    with h5py.File("new.h5", "w") as file:
        file["graph"] = (folder / "model.json").read_text()
        for name, values in weights_in(OLD).items():
            file.create_dataset(f"weights/{name}", data=values, dtype=">f8", chunks=True)
    run("convert", "new.h5", "sealed.h5", "--edited")
    assert weights_in("sealed.h5") == weights_in(OLD)


def store_virtually(file, name):
    layout = h5py.VirtualLayout((3,), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "bias", (3,))
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(
    ("store", "words"),
    [
        (lambda file, name: None, "is missing"),
        (lambda file, name: file.update({name: np.zeros(4)}), "is [4], but the model needs [3]"),
        (lambda file, name: file.update({name: ["a", "b", "c"]}), "cannot be read as numbers"),
        (lambda file, name: file.update({name: h5py.ExternalLink("other.h5", "bias")}), "is missing"),
        (lambda file, name: file.create_dataset(name, (3,), "f4", external="other.h5"), "outside the file"),
        (lambda file, name: file.create_dataset(name, data=np.zeros(3), compression="lzf"), "is compressed"),
        (store_virtually, "outside the file"),
    ],
)
def test_a_wrong_edit_is_named_and_no_other_file_is_read(folder, store, words):
    with h5py.File("other.h5", "w") as file:
        file["bias"] = np.zeros(3, "f4")
    with h5py.File("copy.h5", "r+") as file:
        del file["weights/head.bias"]
        store(file, "weights/head.bias")
    message = run("convert", "copy.h5", "out.h5", "--edited", code=1)
    assert "'weights/head.bias'" in message and words in message and not (folder / "out.h5").exists()


def test_mistakes_on_the_command_line_are_named():
    assert "expected: wick convert IN OUT" in run("convert", OLD, code=2)
    assert "has no graph" in run("convert", "in.safetensors", "out.h5", code=2)
    assert "--type is for" in run("convert", OLD, "out.h5", "--type", "f16", code=2)
    assert "--weights-only is for" in run("convert", OLD, "out.safetensors", "--weights-only", code=2)
    assert "none of f32" in run("convert", OLD, "out.safetensors", "--type", "half", code=2)
    assert "need --model" in run("convert", OLD, "out.h5", "--except", "head", code=2)
    assert "cannot read absent.json" in run("convert", OLD, "out.safetensors", "--map", "absent.json", code=1)
    assert "no HDF5 file" in run("convert", "model.json", "out.h5", "--edited", code=1)
