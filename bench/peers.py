#!/usr/bin/env python3
"""Time PyTorch and JAX on the workloads of workloads.json; prints one JSON line per peer and workload.

usage: peers.py [--workloads FILE] [--precision bf16|f32] [--predict one|batch] PEER:MODE[,PEER:MODE...] [WORKLOAD...]
 e.g.: peers.py torch:compile,jax:jit mlp-mnist

Every case is set up in a process of its own, side by side. Timing starts once all are set up, one case at a time.
With --predict, PyTorch predicts for one sample or for a training batch instead.
"""

import argparse
import importlib
import json
import multiprocessing
import statistics
import time
from pathlib import Path

import numpy as np

SECONDS_PER_SAMPLE, SAMPLES = 0.05, 7


def learnable_data(spec):
    random, count = np.random.default_rng(0), spec["samples"]
    if spec["family"] == "gpt":
        ids = random.integers(1, 4, (count, spec["context"] + 1)).cumsum(1) % spec["vocab"]
        return ids[:, :-1].copy(), ids[:, 1:].copy()
    shape = spec.get("image") or spec["widths"][:1]
    inputs = random.standard_normal((count, *shape), np.float32)
    flat = inputs.reshape(count, -1)
    scores = flat @ random.standard_normal((flat.shape[1], spec.get("classes") or spec["widths"][-1]), np.float32)
    return inputs, np.tanh(scores / flat.shape[1] ** 0.5) if spec.get("loss") == "mse" else scores.argmax(1)


def serve(peer, spec, pipe):
    try:
        library, mode = peer.split(":")
        data, start = learnable_data(spec), time.perf_counter()
        module = importlib.import_module("peer_" + library)
        run, steps = (module.prepare_prediction if spec["predict"] else module.prepare)(spec, mode, *data)
        first_loss, setup = run(1), time.perf_counter() - start
        pipe.send(None)
        pipe.recv()

        def timed(repeats):
            start = time.perf_counter()
            loss = run(repeats)
            return (time.perf_counter() - start) / repeats, loss

        repeats = max(2, int(SECONDS_PER_SAMPLE / timed(5)[0]))
        times, losses = zip(*(timed(repeats) for _ in range(SAMPLES)), strict=True)
        pipe.send(
            {
                "us_per_step": round(1e6 * statistics.median(times) / steps, 1),
                "setup_s": round(setup, 1),
                "first_loss": round(first_loss, 4),
                "last_loss": round(losses[-1], 4),
            }
        )
    except Exception as error:
        pipe.send({"error": repr(error)[:300]})


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--workloads", type=Path, default=Path(__file__).with_name("workloads.json"))
    parser.add_argument("--precision", choices=("bf16", "f32"), default="bf16")
    parser.add_argument("--predict", choices=("one", "batch"))
    parser.add_argument("--setup-limit", type=float, default=480, help="seconds after which a case is dropped")
    parser.add_argument("peers")
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    specs, cases = json.loads(args.workloads.read_text()), []
    settings = {"precision": args.precision, "predict": args.predict}
    for name in args.names or specs:
        for peer in args.peers.split(","):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.Process(target=serve, args=(peer, specs[name] | settings, theirs))
            process.start()
            theirs.close()
            cases.append((name, peer, process, ours))

    def answer(process, pipe, seconds):
        try:
            if pipe.poll(max(0, seconds)):
                return pipe.recv()
        except EOFError:
            return {"error": "crashed"}
        process.kill()
        return {"error": "timed out"}

    deadline = time.monotonic() + args.setup_limit
    failures = [answer(process, pipe, deadline - time.monotonic()) for _, _, process, pipe in cases]
    for (name, peer, process, pipe), result in zip(cases, failures, strict=True):
        if result is None:
            pipe.send("time it")
            result = answer(process, pipe, 60)
        print(json.dumps({"workload": name, "peer": peer, **settings, **result}), flush=True)
    for _, _, process, _ in cases:
        process.kill()


if __name__ == "__main__":
    main()
