#!/usr/bin/env python3
"""Times wick, PyTorch and JAX on the CPU in float32, and wick and ONNX Runtime on one prediction. Prints two tables.

The peers are set up side by side, one for each core. Then each case is timed while the others wait, on the same cores.
It needs torch, jax, flax, optax, onnx and onnxruntime.
"""

import argparse
import importlib
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from peers import SAMPLES, SECONDS_PER_SAMPLE, learnable_data

Spec = dict[str, Any]
Run = Callable[[int], object]  # repeats the work, and waits for it

HERE = Path(__file__).parent
WARM_ROUNDS = 3
SHORT_STEP = 1e9  # multiplications in the forward pass of an MLP whose steps are worth unrolling
MOST_UNROLLED = 20


def median_seconds(run: Run, limit: float) -> float:
    """As in wick-bench, the first rounds only settle the repeats in a sample, unless there is no time for more."""
    times: list[float] = []
    repeats, deadline = 1, time.perf_counter() + limit
    while not times or (len(times) < WARM_ROUNDS + SAMPLES and time.perf_counter() < deadline):
        start = time.perf_counter()
        run(repeats)
        times.append((time.perf_counter() - start) / repeats)
        if len(times) <= WARM_ROUNDS:
            repeats = max(1, int(SECONDS_PER_SAMPLE / times[-1]))
    return statistics.median_high(times[WARM_ROUNDS:] or times[-1:])


def prepare_training(peer: str, spec: Spec) -> tuple[Run, int]:
    """A peer cycles through a few batches, so it gets no more samples than those."""
    library, mode = peer.split(":")
    spec = {**spec, "precision": "f32", "samples": min(spec["samples"], MOST_UNROLLED * spec["batch"])}
    if (
        spec["family"] != "mlp"
        or spec["batch"] * sum(a * b for a, b in itertools.pairwise(spec["widths"])) > SHORT_STEP
    ):
        spec["steps"] = 1
    run, steps = importlib.import_module("peer_" + library).prepare(spec, mode, *learnable_data(spec))
    return run, steps


def prepare_prediction(spec: Spec, threads: int) -> tuple[Run, int]:
    """An MLP on one sample. The buffers are bound beforehand, which leaves the least work to Python."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    random, widths = np.random.default_rng(0), spec["widths"]
    nodes, weights = [], []
    for i, shape in enumerate(itertools.pairwise(widths)):
        weights.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), f"w{i}"))
        weights.append(numpy_helper.from_array(random.standard_normal(shape[1], np.float32), f"b{i}"))
        nodes.append(helper.make_node("Gemm", [f"x{i}", f"w{i}", f"b{i}"], [f"y{i}"]))
        nodes.append(helper.make_node("Relu", [f"y{i}"], [f"x{i + 1}"]))
    source = helper.make_tensor_value_info("x0", TensorProto.FLOAT, [1, widths[0]])
    result = helper.make_tensor_value_info(nodes[-2].output[0], TensorProto.FLOAT, [1, widths[-1]])
    graph = helper.make_graph(nodes[:-1], "mlp", [source], [result], weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding, wrap = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy
    sample, prediction = wrap(np.ones((1, widths[0]), np.float32)), wrap(np.empty((1, widths[-1]), np.float32))
    binding.bind_ortvalue_input(source.name, sample)
    binding.bind_ortvalue_output(result.name, prediction)

    def run(repeats: int) -> object:
        for _ in range(repeats):
            session.run_with_iobinding(binding)
        return sample, prediction

    return run, 1


def serve(peer: str, spec: Spec, args: argparse.Namespace, pipe: Connection) -> None:
    run, steps = prepare_prediction(spec, args.threads) if peer == "onnxruntime" else prepare_training(peer, spec)
    run(1)
    pipe.send("ready")
    pipe.recv()
    pipe.send(1e6 * median_seconds(run, args.seconds) / steps)


def set_up(peer: str, spec: Spec, args: argparse.Namespace) -> Callable[[], float | None]:
    """Returns the call that times the peer. If the peer has failed, which it reports itself, that gives None."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(peer, spec, args, theirs))
    process.start()
    theirs.close()
    ours.poll(None)

    def measure() -> float | None:
        try:
            ours.recv()
            ours.send("time it")
            return float(ours.recv())
        except EOFError:
            return None
        finally:
            process.kill()
            process.join()

    return measure


def time_wick(name: str, args: argparse.Namespace) -> Spec:
    options = f"--device cpu --precision f32 --threads {args.threads} --seconds {args.seconds}".split()
    options += ["--predict"] * (name in args.predict)
    command = [args.bench, "--workloads", args.workloads, *options, name]
    result: Spec = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return result


def print_table(title: str, peers: list[str], rows: dict[str, list[float | None]]) -> None:
    """A row holds wick's time and then the peers'."""
    lines = [[title, "wick", *peers, "best peer / wick"]]
    for name, times in rows.items():
        ratios = [peer / times[0] for peer in times[1:] if peer and times[0]]
        cells = ["failed" if t is None else f"{t:,.{2 if t < 10 else 1 if t < 1000 else 0}f}" for t in times]
        lines.append([name, *cells, f"{min(ratios):.2f}" if ratios else ""])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for name, *cells in lines:
        print("|", " | ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]), "|")
    print()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--bench", type=Path, default=HERE.parent / "build/wick-bench")
    parser.add_argument("--workloads", type=Path, default=HERE / "workloads.json")
    parser.add_argument("--peers", default="torch:eager,torch:compile-model,jax:jit", help="as for peers.py")
    parser.add_argument(
        "--predict", default="mlp-tiny", type=lambda names: names.split(","), help="MLPs to predict with"
    )
    parser.add_argument("--seconds", type=float, default=1, help="after which a case takes no further samples")
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    args = parser.parse_args()
    if not 1 <= args.threads <= len(os.sched_getaffinity(0)):
        parser.error(f"--threads must be from 1 to the {len(os.sched_getaffinity(0))} cores that may be used")
    if not args.bench.is_file():
        parser.error(f"{args.bench} does not exist; build it, or name another with --bench")
    return args


def main() -> None:
    args = parse_arguments()
    specs, peers = json.loads(args.workloads.read_text()), args.peers.split(",")
    # JAX has no setting for its threads, but starts one for each core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    os.environ.update(OMP_NUM_THREADS=str(args.threads), CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    steps: dict[str, list[float | None]] = {}
    predictions: dict[str, list[float | None]] = {}
    for name in args.names or specs:
        wick = time_wick(name, args)
        cases = peers + ["onnxruntime"] * (name in args.predict)
        with ThreadPoolExecutor(args.threads) as pool:
            ready = [pool.submit(set_up, peer, specs[name], args) for peer in cases]
        times = [case.result()() for case in ready]
        steps[name] = [wick["us_per_step"], *times[: len(peers)]]
        if name in args.predict:
            predictions[name] = [wick["us_per_prediction"]["one_from_host"], times[-1]]
        print(name, *(t and round(t, 1) for t in steps[name]), file=sys.stderr)
    print_table(f"µs a training step, threads: {args.threads}", peers, steps)
    if predictions:
        print_table("µs a prediction", ["onnxruntime"], predictions)


if __name__ == "__main__":
    main()
