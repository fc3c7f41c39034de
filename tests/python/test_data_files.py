"""Users' own HDF5 and NPY data sets on the command line."""

import json
import signal
import subprocess

import h5py
import numpy as np
import pytest
import wick
from test_command_line import result, run

HIDDEN = [{"type": "dense", "units": 32}, {"type": "tanh"}]


def describe(folder, loss="mse", units=2, **more):
    path = folder / "model.json"
    path.write_text(
        json.dumps({"input": [3], "layers": [*HIDDEN, {"type": "dense", "units": units}], "loss": loss} | more)
    )
    return path


def classes():
    x = np.random.default_rng(0).integers(-8, 8, size=(260, 3)).astype("f4")
    y = (x.sum(1) > 0).astype("i8")
    return {"x": x[:200], "y": y[:200], "test/x": x[200:], "test/y": y[200:]}


def measurements(count=1200, noise=0.0):
    random = np.random.default_rng(1)
    unit = random.normal(size=(count + 200, 3))
    x = unit * [1000, 0.001, 1] + [50000, 0, -7]
    y = np.stack([np.sin(unit[:, 0]) + unit[:, 1], unit[:, 2] - unit[:, 1]], 1)
    y = (y + noise * random.normal(size=y.shape)) * [300, 0.01] + [10000, 0]
    return {"x": x[:count], "y": y[:count], "test/x": x[count:], "test/y": y[count:]}


def write_hdf5(path, arrays, file_options=None, **options):
    with h5py.File(path, "w", **(file_options or {})) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)
    return path


def write_npy(folder, arrays):
    (folder / "test").mkdir(parents=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


def figures(model, data, *words):
    return {k: v for k, v in result("train", model, "--data", data, *words).items() if k != "train_seconds"}


def test_every_form_of_a_data_set_trains_alike(tmp_path):
    model, arrays, path = describe(tmp_path, "cross_entropy"), classes(), tmp_path / "data.h5"
    words = ["--epochs", 8, "--lr", 0.02]
    wanted = figures(model, write_npy(tmp_path / "npy", arrays), *words)
    assert wanted["accuracy"] > 0.9 and "rmse" not in wanted
    for real, label, options in [
        ("f4", "i8", {}),
        ("f2", "u1", {"chunks": True}),
        (">f8", ">i2", {"compression": "gzip", "shuffle": True, "fletcher32": True}),
        ("i1", "bool", {"file_options": {"libver": ("v110", "v110"), "userblock_size": 1024}, "compression": "gzip"}),
        ("i4", "u8", {"scaleoffset": 0}),
    ]:
        typed = {name: array.astype(real if name.endswith("x") else label) for name, array in arrays.items()}
        assert figures(model, write_hdf5(path, typed, **options), *words) == wanted
    assert result("gradcheck", model, "--data", path)["passed"]


def test_arrays_are_found_by_the_models_names(tmp_path):
    def model(*inputs):
        layers = [{"type": "input", "name": name, "shape": [3]} for name in inputs]
        layers += [{"type": "add", "from": list(inputs)}] * (len(inputs) > 1)
        layers += [{"type": "dense", "units": 2, "name": "head"}, {"type": "labels", "name": "kind"}]
        layers += [{"type": "cross_entropy", "from": ["head", "kind"]}]
        (tmp_path / "model.json").write_text(json.dumps({"layers": layers}))
        return tmp_path / "model.json"

    x, y = classes()["x"], classes()["y"]
    usual = write_hdf5(tmp_path / "usual.h5", {"x": x, "y": y})
    named = {"kind": y, "left": x / 2, "right": x / 2, "whole": x, "x": -x}
    wanted = figures(model("whole"), usual)
    assert "accuracy" not in wanted
    for data in [write_hdf5(tmp_path / "named.h5", named), write_npy(tmp_path / "npy", named)]:
        assert figures(model("whole"), data) == wanted
        assert figures(model("left", "right"), data)["loss"] == pytest.approx(wanted["loss"], rel=1e-5)
    assert "has no array 'left'" in run("train", model("left", "right"), "--data", usual, code=1)
    assert "has no array 'test/whole'" in run("eval", model("whole"), "--data", usual, code=1)


def virtual(file, other):
    layout = h5py.VirtualLayout((200, 3), "f4")
    layout[:] = h5py.VirtualSource(other, "x", (200, 3))
    file.create_virtual_dataset("x", layout)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda f, other: f.__setitem__("x", h5py.ExternalLink(other, "x")), "links are not followed"),
        (lambda f, other: f.create_dataset("x", (200, 3), "f4", external=other), "stored in another file"),
        (virtual, "is virtual"),
        (lambda f, _: f.create_dataset("x", data=classes()["x"], compression="lzf"), "'lzf'), and wick loads no"),
        (lambda f, _: f.create_dataset("x", data=["a"] * 200), "'x': it holds no integers or real numbers"),
        (lambda f, _: f.create_dataset("x", (200, 3), "c8"), "no integers or real numbers"),
        (lambda f, _: f.create_dataset("x", data=1.0), "a single value"),
        (lambda f, _: f.create_dataset("x", (0, 3), "f4"), "is empty"),
        (lambda f, _: f.create_dataset("x", (2**30, 2**30), "f4", chunks=(1, 8)), "half of this machine's memory"),
        (lambda f, _: f.create_dataset("x", (199, 3), "f4"), "'y': array 2 has 200 samples, but the first has 199"),
        (lambda f, _: f.create_dataset("x", (200, 4), "f4"), "its shape is [200, 4], but the model needs [200, 3]"),
        (lambda f, _: f.create_group("x"), "'x': it is no array"),
    ],
)
def test_a_wrong_hdf5_array_is_named_in_one_line(tmp_path, make, words):
    other = write_hdf5(tmp_path / "other.h5", classes())
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["y"] = classes()["y"]
        make(file, str(other))
    message = run("train", describe(tmp_path, "cross_entropy"), "--data", tmp_path / "data.h5", code=1)
    assert words in message and message.count("\n") == 1


def test_other_and_damaged_files_are_refused(tmp_path):
    model, arrays = describe(tmp_path, "cross_entropy"), classes()
    np.savez(tmp_path / "data.npz", x=arrays["x"], y=arrays["y"])
    np.save(tmp_path / "x.npy", arrays["x"])
    np.savetxt(tmp_path / "data.csv", arrays["x"])
    for name in ["data.npz", "x.npy", "data.csv"]:
        assert "an HDF5 file, a folder of NPY files" in run("train", model, "--data", tmp_path / name, code=1)
    assert "has no y.npy" in run("train", model, "--data", tmp_path, code=1)
    path = write_hdf5(tmp_path / "data.h5", arrays, compression="gzip")
    with h5py.File(path) as file:
        at = file["x"].id.get_chunk_info(0).byte_offset + 40
    whole = path.read_bytes()
    for damaged in [whole[:-100], whole[:at] + b"damage" + whole[at + 6 :]]:
        path.write_bytes(damaged)
        message = run("train", model, "--data", path, code=1)
        assert "HDF5 cannot read it" in message and message.count("\n") == 1


def test_a_damaged_size_is_refused_before_it_is_filled_in(tmp_path):
    path = write_hdf5(tmp_path / "data.h5", classes(), chunks=True)
    shape, damaged = (np.array([rows, 3], "<u8").tobytes() for rows in [200, 200 + 2**20])
    path.write_bytes(path.read_bytes().replace(shape, damaged, 1))
    assert "'x': it is damaged" in run("train", describe(tmp_path, "cross_entropy"), "--data", path, code=1)


def test_a_standardized_regression_predicts_raw_values(tmp_path):
    arrays, out = measurements(), tmp_path / "out.h5"
    data = write_hdf5(tmp_path / "data.h5", arrays)
    words = ["--standardize", "--lr", 0.01, "--validation", 0.25, "--out", out]
    figures(describe(tmp_path), data, "--epochs", 10, *words)
    report = figures(out, data, "--epochs", 40, *words)
    np.save(tmp_path / "in.npy", np.concatenate([arrays["x"][900:], arrays["test/x"]]))
    run("predict", out, tmp_path / "in.npy", tmp_path / "out.npy")
    errors = np.load(tmp_path / "out.npy") - np.concatenate([arrays["y"][900:], arrays["test/y"]])
    assert (errors.std(0) < 0.15 * arrays["y"].std(0)).all()
    for prefix, part in [("validation_", errors[:300]), ("", errors[300:])]:
        assert report[prefix + "rmse"] == pytest.approx(np.sqrt((part**2).mean()), rel=1e-4)
        assert report[prefix + "mae"] == pytest.approx(np.abs(part).mean(), rel=1e-4)
    assert result("eval", out, "--data", data)["rmse"] == report["rmse"]
    with h5py.File(out) as file:
        assert file["weights/y_scaled.std"][:] == pytest.approx(arrays["y"][:900].std(0), rel=1e-5)


def test_patience_stops_early_and_saves_the_best(tmp_path):
    model, data = describe(tmp_path), write_npy(tmp_path / "data", measurements(80, noise=1))
    words = ["--standardize", "--lr", 0.05, "--validation", 0.5]
    report = figures(model, data, *words, "--epochs", 500, "--patience", 4, "--out", tmp_path / "out.h5")
    assert report["steps"] == report["best_step"] + 4 * 2 < 1000
    best = figures(model, data, *words, "--steps", report["best_step"])
    assert best["validation_loss"] == report["validation_loss"]
    assert best["rmse"] == result("eval", tmp_path / "out.h5", "--data", data)["rmse"]


def test_wrong_training_options_are_named(tmp_path):
    model, data, out = describe(tmp_path), write_npy(tmp_path / "data", measurements(80)), tmp_path / "out.h5"
    assert "--patience needs --validation" in run("train", model, "--data", data, "--patience", 3, code=2)
    assert "between 0 and 1" in run("train", model, "--data", data, "--validation", 10, code=2)
    assert "--lr takes a number from 0" in run("train", model, "--data", data, "--lr", "nan", code=2)
    figures(model, data, "--out", out)
    assert "has been trained" in run("train", out, "--data", data, "--standardize", code=1)


def test_ctrl_c_saves_a_run_that_resumes_exactly(tmp_path):
    model, data = describe(tmp_path, "cross_entropy"), write_hdf5(tmp_path / "data.h5", classes())
    out, whole = tmp_path / "out.h5", tmp_path / "whole.h5"
    command = [wick.BUILD / "wick", "train", model, "--data", data, "--device", wick.DEVICE, "--out", out]
    with subprocess.Popen([*command, "--steps", str(10**9)], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline().startswith("training on") and child.stdout.readline().startswith("epoch 1")
            child.send_signal(signal.SIGINT)
            assert f"interrupted; saved to {out}" in child.communicate(timeout=30)[0] and child.returncode == 0
        finally:
            child.kill()
    steps = result("inspect", out)["steps"] + 5
    figures(out, data, "--steps", steps, "--out", out)
    figures(model, data, "--steps", steps, "--out", whole)
    assert out.read_bytes() == whole.read_bytes()
