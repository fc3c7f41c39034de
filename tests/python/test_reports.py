"""What the command line shows and writes for people: progress, logs, plots, graphs, timings and hints."""

import csv
import json
import os
import pty
import re
import signal
import subprocess
import termios
from contextlib import suppress
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import wick
from test_command_line import result, run

NAMES = ["=1+1", 'a "b", c', "<i>&amp;é", "\\N\\", "-> n0 }"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = [{"type": "dense", "units": 2, "name": name} for name in NAMES]
    layers.append({"type": "add", "from": [NAMES[0], NAMES[-1]], "name": "sum"})
    description = {"input": [3], "layers": layers, "loss": "cross_entropy", "train": {"batch": 4, "lr": 0.01}}
    (tmp_path / "model.json").write_text(json.dumps(description))
    x = np.random.default_rng(0).normal(size=(2000, 3))
    with h5py.File("data.h5", "w") as file:
        file["x"], file["y"], file["test/x"], file["test/y"] = x, x[:, 0] > 0, x[:50], x[:50, 0] > 0
    return tmp_path


TRAIN = ["train", "model.json", "--data", "data.h5"]


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def texts_in(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_the_log_has_each_report_and_a_resumed_run_adds_to_it():
    options = ["--log", "log.csv", "--report-every", 200, "--validate-every", 300, "--out", "run.h5"]
    result(*TRAIN, *options, "--steps", 5)
    result(*TRAIN, *options, "--steps", 450)
    last = result("train", "run.h5", "--data", "data.h5", *options, "--steps", 650)
    rows = rows_of("log.csv")
    assert [int(row["step"]) for row in rows] == [200, 300, 400, 450, 500, 600, 650]
    assert [row["epoch"] for row in rows] == list("1111122")
    assert [int(row["step"]) for row in rows if row["validation_loss"]] == [300, 450, 600, 650]
    assert float(rows[-1]["loss"]) == last["loss"] and float(rows[-1]["validation_accuracy"]) == last["accuracy"]
    assert last["best_validation_loss"] == min(float(row["validation_loss"]) for row in rows[-2:])


def test_a_log_that_cannot_be_written_is_named_before_training():
    assert "cannot write absent/log.csv" in run(*TRAIN, "--log", "absent/log.csv", code=1)
    assert "cannot write absent/plot.svg" in run(*TRAIN, "--plot", "absent/plot.svg", code=1)


@pytest.mark.parametrize(("name", "title"), [(b"<b>&\xc3\xa9.json", "<b>&é.json"), (b"\xe9\x01.json", "??.json")])
def test_the_plot_follows_the_log(folder, name, title):
    model = (folder / "model.json").rename(os.fsdecode(name))
    result("train", model, *TRAIN[2:], "--report-every", 50, "--validation", 0.1, "--log", "l.csv", "--plot", "p.svg")
    svg, rows = (folder / "p.svg").read_bytes(), rows_of("l.csv")
    assert {title, "loss", "accuracy, %", "training", "validation"} <= set(texts_in(svg))
    curves = ElementTree.fromstring(svg).findall(".//*[@class='training']/{*}polyline")
    for curve, column in zip(curves, ["loss", "accuracy"], strict=True):
        points = np.array([point.split(",") for point in curve.get("points").split()], float)
        assert np.corrcoef(points[:, 0], [int(row["step"]) for row in rows])[0, 1] > 0.9999
        assert np.corrcoef(points[:, 1], [float(row[column]) for row in rows])[0, 1] < -0.9999
        assert points.min() >= 0 and (points.max(0) <= [380, 280]).all()


def test_a_plot_of_one_point_has_numbers_everywhere(folder):
    result(*TRAIN, "--steps", 1, "--plot", "p.svg")
    svg = (folder / "p.svg").read_text()
    assert svg.count("<circle") == 2 and not re.search("nan|inf", svg)


def on_a_terminal(*words, columns):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    command = [wick.BUILD / "wick", *map(str, words), "--device", wick.DEVICE]
    shown = b""
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        with suppress(OSError):  # how a terminal ends
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    assert process.returncode == 0
    return shown.decode()


def test_a_terminal_gets_a_bar_that_fits_and_leaves_the_same_lines():
    words = [*TRAIN, "--epochs", 2, "--report-every", 400]
    shown, plain = on_a_terminal(*words, columns=80), run(*words)
    assert re.search(r"\r\[#+\.+\] +40%  loss 0\.\d+ +[\d.]+ steps/s  0:00:\d\d left\x1b\[K", shown)
    left = [line.split("\r\x1b[K")[-1] for line in shown.split("\r\n")]
    assert left[:-3] == plain.split("\n")[:-3] and "\r" not in "".join(left) and "\x1b" not in plain
    assert {len(bar) for bar in re.findall(r"\r(\[.*?)\x1b", on_a_terminal(*words, columns=30))} == {29}
    assert json.loads(on_a_terminal(*words, "--json", columns=80))["steps"] == 1000


def test_names_stay_text_in_csv_and_in_graphviz():
    rows = list(csv.DictReader(run("inspect", "model.json", "--csv").splitlines()))
    assert [row["name"] for row in rows[1:6]] == ["'=1+1", *NAMES[1:4], "'-> n0 }"]
    assert rows[1] == {"name": "'=1+1", "type": "dense", "shape": "2", "parameters": "8"}
    graph = run("inspect", "model.json", "--dot")
    drawn = subprocess.run(["dot", "-Tsvg"], input=graph.encode(), capture_output=True, check=True).stdout
    assert set(NAMES) <= set(texts_in(drawn))
    assert drawn.count(b'class="edge"') == 9 and "n1 -> n6;" in graph and "n5 -> n6;" in graph


def test_bench_reports_a_model_and_a_product():
    report = result("bench", "model.json", "--batch", 100, "--threads", 1)
    assert report["batch"] == 100 and report["step"]["name"] == "training step" and len(report["launches"]) > 1
    assert (report["step"]["share_of_peak"] is None) == (wick.DEVICE == "cpu")
    product = result("bench", "--matmul", "300,200,100", "--threads", 1)
    assert product["batch"] == 300 and product["step"]["flops"] == pytest.approx(2 * 300 * 200 * 100, rel=0.02)
    assert re.search(r"GFLOP/s.*\n +1 .*\bproduct\b.* prediction\n", run("bench", "model.json", "--predict"), re.S)
    assert "takes three sizes" in run("bench", "--matmul", "3,4", code=2)
    assert "expected: wick bench MODEL" in run("bench", code=2)


@pytest.mark.parametrize("precision", ["f64", "f32", "tf32", "bf16", "f16", "int8"])
def test_a_bare_product_is_timed_in_every_precision(precision):
    product = result("bench", "--matmul", "8,16,32", "--precision", precision)["tensor_call"]
    assert product["flops"] == 2 * 8 * 16 * 32 and product["seconds"] > 0


def test_a_slip_gets_the_nearest_name(folder):
    assert "did you mean 'train'?" in run("trian", code=2)
    assert "did you mean '--save-every'?" in run(*TRAIN, "--save_evry=3", code=2)
    assert "did you mean '--batch'?" in run(*TRAIN, "--batch-size", 3, code=2)
    assert "did you mean 'mnist-mlp'?" in run("inspect", "mnist_mlp", code=1)
    assert "did you mean" not in run(*TRAIN, "--colour", code=2) + run(*TRAIN, "--" + "batch" * 99, code=2)
    for layer, hint in [({"type": "dense", "unit": 1}, "units"), ({"type": "ReLU"}, "relu")]:
        (folder / "slip.json").write_text(json.dumps({"input": [1], "layers": [layer]}))
        assert run("inspect", "slip.json", code=1).endswith(f"; did you mean '{hint}'?\n")


def test_a_file_goes_before_a_bundled_model_of_its_name(folder):
    assert result("inspect", "mnist-mlp")["parameters"] == 235146 and " gpt-tiny " in run("--help")
    (folder / "model.json").rename("mnist-mlp")
    assert result("inspect", "mnist-mlp")["parameters"] == 32


@pytest.mark.parametrize(("cause", "words"), [(signal.SIGSEGV, "crashed"), (signal.SIGVTALRM, "does not end")])
def test_a_crash_or_a_hang_while_reading_data_names_the_file(cause, words):
    """Which damage does that depends on HDF5's version, so the signal comes from here while wick waits on a pipe."""
    os.mkfifo("pipe.h5")
    command = [wick.BUILD / "wick", "eval", "model.json", "--data", "pipe.h5", "--device", wick.DEVICE]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, open("pipe.h5", "wb"):
        process.send_signal(cause)
        assert process.stderr.read() == f"wick: pipe.h5 seems to be damaged: reading it {words}\n"
    assert process.returncode == 1
