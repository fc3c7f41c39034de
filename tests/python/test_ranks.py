"""wick train under mpirun, and the example for MPI."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import wick
from test_command_line import MODEL, result, write_data


def train_words(ranks, *words):
    return [*wick.mpirun(ranks), *map(str, [wick.BUILD / "wick", "train", *words, "--device", wick.DEVICE])]


def train(ranks, *words):
    return subprocess.run(train_words(ranks, *words), capture_output=True, text=True, timeout=120)


def test_a_run_resumes_on_any_number_of_ranks_as_one_process_would_go_on(tmp_path):
    common = ["--data", write_data(tmp_path / "data"), "--precision", "f64", "--batch", 50]
    alone = result("train", MODEL, *common, "--steps", 12, "--out", tmp_path / "alone.h5")
    assert train(3, MODEL, *common, "--steps", 5, "--out", tmp_path / "team.h5").stdout.count("training on") == 1
    done = train(2, tmp_path / "team.h5", *common, "--steps", 12, "--out", tmp_path / "team.h5", "--json")
    assert json.loads(done.stdout)["accuracy"] == alone["accuracy"]
    with h5py.File(tmp_path / "alone.h5") as wanted, h5py.File(tmp_path / "team.h5") as got:
        for name, weights in wanted["weights"].items():
            np.testing.assert_allclose(got["weights"][name], weights, atol=1e-9)


def test_a_failure_is_told_once(tmp_path):
    done = train(2, MODEL, "--data", write_data(tmp_path / "data"), "--steps", 9, "--lr", 1e30)
    assert done.returncode == 1 and done.stderr.count("Inf or NaN") == 1


def test_a_dead_rank_ends_the_job_and_the_checkpoint_stays_whole(tmp_path):
    data, out = write_data(tmp_path / "data"), tmp_path / "model.h5"
    words = train_words(2, MODEL, "--data", data, "--steps", 10**9, "--out", out, "--save-every", 5)
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        try:
            deadline = time.monotonic() + 60
            while not out.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            os.kill(int(ranks[-1]), signal.SIGKILL)
            assert job.wait(60) != 0
        finally:
            job.terminate()
    assert result("eval", out, "--data", data)["steps"] % 5 == 0


def test_the_example_learns():
    done = subprocess.run([*wick.mpirun(3), wick.BUILD / "examples/heat"], capture_output=True, text=True, timeout=120)
    words = done.stdout.split()
    assert done.returncode == 0 and float(words[1]) < 1e-3 and words[3] == "768"
