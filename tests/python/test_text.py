"""wick train on a text file, wick generate, and what becomes of the vocabulary."""

import json

import h5py
import pytest
import weight_files as files
from test_command_line import result, run

LINE = "où est le chat? il dort.\n"
MODEL = {
    "context": 16,
    "layers": [
        {"type": "embedding", "vocabulary": 20, "width": 32, "init": {"type": "normal", "std": 0.1}, "name": "tokens"},
        {"type": "positions", "context": 16, "init": {"type": "normal", "std": 0.1}},
        {"type": "transformer", "heads": 2, "causal": True},
        {"type": "dense", "units": 20, "bias": False, "share": "tokens"},
    ],
    "loss": "cross_entropy",
    "train": {"optimizer": "adamw", "lr": 0.01, "batch": 16, "steps": 200},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder, and what training printed."""
    home = tmp_path_factory.mktemp("text")
    (home / "model.json").write_text(json.dumps(MODEL))
    (home / "text.txt").write_bytes(LINE.encode() * 200)
    options = ["--data", home / "text.txt", "--validate-every", 80, "--out", home / "trained.h5"]
    return home, run("train", home / "model.json", *options)


@pytest.fixture(autouse=True)
def folder(trained, monkeypatch):
    monkeypatch.chdir(trained[0])
    return trained[0]


def continued(path):
    return run("generate", path, "--prompt", LINE[:6], "--tokens", 2 * len(LINE) - 6, "--top-k", 1)


def test_a_run_reports_and_validates_within_its_first_epoch(trained):
    reports = [line for line in trained[1].splitlines() if line.startswith("epoch 1, ")]
    steps = [(int(line.split()[3][:-1]), "validation" in line) for line in reports]
    assert steps == [(80, True), (100, False), (160, True), (200, True)]
    assert f"validation loss {result('eval', 'trained.h5', '--data', 'text.txt')['loss']:.4g}," in reports[-1]


def test_the_text_is_learned_and_continued_past_the_context():
    assert continued("trained.h5") == LINE * 2 + "\n"


def test_the_seed_decides_what_is_drawn():
    drawn = [result("generate", "trained.h5", "--tokens", 40, "--temperature", 5, "--seed", s) for s in [1, 1, 2]]
    assert drawn[0]["text"] == drawn[1]["text"] != drawn[2]["text"]
    characters = "".join(sorted(set(LINE))).ljust(20, "\ufffd")
    assert drawn[0]["text"] == "\n" + "".join(characters[token] for token in drawn[0]["tokens"])


def test_text_from_windows_and_standardize_change_nothing(folder):
    (folder / "windows.txt").write_bytes((LINE * 200).replace("\n", "\r\n").encode("utf-8-sig"))
    run("train", "model.json", "--data", "text.txt", "--steps", 3, "--out", "a.h5")
    run("train", "model.json", "--data", "windows.txt", "--steps", 3, "--out", "b.h5", "--standardize")
    assert (folder / "a.h5").read_bytes() == (folder / "b.h5").read_bytes()


def test_the_vocabulary_and_the_tied_output_survive_every_conversion(folder):
    run("convert", "trained.h5", "small.h5", "--weights-only")
    run("convert", "trained.h5", "moved.h5", "--model", "model.json")
    run("convert", "trained.h5", "out.safetensors")
    run("convert", "out.safetensors", "back.h5", "--model", "model.json")
    assert [continued(path) for path in ["small.h5", "moved.h5", "back.h5"]] == [LINE * 2 + "\n"] * 3
    tensors = files.read(folder / "out.safetensors")
    with h5py.File("trained.h5") as file:
        assert tensors["tokens.weight"].tolist() == file["weights/tokens.weight"][:].tolist()
    assert [name for name, tensor in tensors.items() if tensor.shape == (20, 32)] == ["tokens.weight"]


def test_an_embedding_of_another_vocabulary_is_refused_unless_it_is_left_out(folder):
    (folder / "other.json").write_text(json.dumps(MODEL | {"vocabulary": "xyz\n"}))
    words = ["convert", "trained.h5", "mixed.h5", "--model", "other.json"]
    assert "'tokens.weight' was trained for another vocabulary" in run(*words, code=1)
    run(*words, "--except", "tokens")
    assert run("generate", "mixed.h5", "--prompt", "xyz", "--tokens", 1).startswith("xyz")


def test_mistakes_are_named(folder):
    assert "U+005A, is not in the model's vocabulary" in run("generate", "trained.h5", "--prompt", "Z", code=1)
    assert "no vocabulary yet" in run("generate", "model.json", code=1)
    assert "no embedding" in run("generate", "mnist-mlp", code=1)
    for contents, words in [
        ((LINE * 50).encode("latin-1"), "not valid UTF-8"),
        (bytes(range(40, 100)) * 9, "60 different characters"),
        (b"abc", "the model's context needs 17"),
        (b"abc" * 9, "--validate-every needs --validation or a test split"),
    ]:
        (folder / "bad.txt").write_bytes(contents)
        assert words in run("train", "model.json", "--data", "bad.txt", "--validate-every", 5, code=1)
