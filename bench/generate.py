#!/usr/bin/env python3
"""Prints random workloads in the format of workloads.json, for wick-bench, peers.py and compare_cpu.py.

The four families take turns. A workload depends only on the seed, its number and the limit, so a larger count only
adds to the end.
"""

import argparse
import itertools
import json
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

Spec = dict[str, Any]

LARGEST_BATCH = 262_144
MOST_BATCHES = 64  # in a data set
MOST_DATA_VALUES = 1 << 25

# A cautious guess at an H100 in true float32, where a step does three times the forward pass's work.
SECONDS_PER_MULTIPLICATION = 3 / 15e12
SECONDS_PER_VALUE = 40 / 2e12


class Model(NamedTuple):
    """A workload without its batch, and what the forward pass takes for one sample."""

    spec: Spec
    inputs: int
    multiplications: int
    values: int  # that the layers give
    least_batch: int = 1


def draw_size(rng: random.Random, least: int, most: int) -> int:
    """Spread evenly over the logarithm. A third are powers of two, a third multiples of 8, and the rest anything."""
    size = math.exp(rng.uniform(math.log(least), math.log(most)))
    rounded = rng.choice([2 ** round(math.log2(size)), 8 * round(size / 8), round(size)])
    return rounded if least <= rounded <= most else round(size)


def draw_image(rng: random.Random) -> list[int]:
    height = draw_size(rng, 12, 128)
    return [height, rng.choice([height, height, draw_size(rng, 12, 128)]), rng.choice([1, 3, 3, 4])]


def draw_mlp(rng: random.Random) -> Model:
    hidden = [draw_size(rng, 8, 2048) for _ in range(rng.randint(1, 6))]
    if rng.random() < 0.5:
        hidden = hidden[:1] * len(hidden)
    loss = rng.choice(["mse", "xent"])
    widths = [draw_size(rng, 2, 2048), *hidden, draw_size(rng, 1 if loss == "mse" else 2, 128)]
    weights = sum(a * b for a, b in itertools.pairwise(widths))
    return Model({"family": "mlp", "widths": widths, "loss": loss}, widths[0], weights, sum(widths))


def draw_cnn(rng: random.Random) -> Model:
    height, width, channels = image = draw_image(rng)
    layers: list[list[str | float]] = []
    multiplications, values, depth = 0, math.prod(image), rng.randint(1, 5)
    # It goes on until the first dense layer has a sensible size.
    while depth > 0 or height * width * channels > 16_384:
        kernel = min(rng.choice([1, 2, 3, 3, 3, 4, 5, 7]), height, width)
        stride = min(rng.choice([1, 1, 2, 2, 3] if depth > 0 else [2]), max(kernel, 2))
        padding, filters = rng.choice([0, kernel // 2]), draw_size(rng, 4, 256)
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
        multiplications += height * width * filters * channels * kernel**2
        values += height * width * filters
        layers += [["conv", filters, kernel, stride, padding], ["relu"]]
        channels, depth, window = filters, depth - 1, rng.choice([1, 1, 2, 2, 3])
        if 1 < window <= min(height, width) // 2:
            layers.append(["maxpool", window])
            height, width = height // window, width // window
    hidden, classes = draw_size(rng, 16, 512), draw_size(rng, 2, 100)
    dropout: list[list[str | float]] = [["dropout", 0.25]] * rng.randint(0, 1)
    layers += [["flatten"], ["dense", hidden], ["relu"], *dropout, ["dense", classes]]
    multiplications += (height * width * channels + classes) * hidden
    spec = {"family": "cnn", "image": image, "classes": classes, "layers": layers}
    return Model(spec, math.prod(image), multiplications, values)


def draw_resnet(rng: random.Random) -> Model:
    height, width, channels = image = draw_image(rng)
    widths, blocks = [draw_size(rng, 8, 64)], rng.randint(1, 3)
    for _ in range(rng.randint(1, 3)):
        widths.append(round(widths[-1] * rng.choice([1.5, 2, 2])))
    multiplications = values = 0
    for filters in widths:
        multiplications += height * width * filters * 9 * (channels + 2 * blocks * filters)
        values += height * width * filters * (4 * blocks + 2)
        height, width, channels = math.ceil(height / 2), math.ceil(width / 2), filters
    spec = {"family": "resnet", "image": image, "classes": draw_size(rng, 2, 100), "widths": widths, "blocks": blocks}
    return Model(spec, math.prod(image), multiplications, values, least_batch=2)


def draw_gpt(rng: random.Random) -> Model:
    wanted, context, vocab = draw_size(rng, 32, 512), draw_size(rng, 16, 2048), draw_size(rng, 16, 8192)
    # JAX's fused attention needs heads of a multiple of 8.
    size = rng.choice([size for size in (8, 16, 24, 32, 40, 48, 64, 96, 128) if wanted / 16 <= size <= wanted])
    heads, layers = max(wanted // size, math.ceil(32 / size)), rng.randint(1, 6)
    width = heads * size
    spec = {"family": "gpt", "vocab": vocab, "context": context, "layers": layers, "heads": heads, "width": width}
    spec |= {"dropout": rng.choice([0.0, 0.1]), "clip": 1.0}
    multiplications = context * width * (layers * (12 * width + 2 * context) + vocab)
    return Model(spec, context, multiplications, context * (layers * 12 * width + vocab))


FAMILIES: list[Callable[[random.Random], Model]] = [draw_mlp, draw_cnn, draw_resnet, draw_gpt]


def draw_workload(seed: int, number: int, seconds: float) -> Spec:
    rng = random.Random(f"{seed} {number}")
    while True:
        model = FAMILIES[number % len(FAMILIES)](rng)
        fitting = seconds / (model.multiplications * SECONDS_PER_MULTIPLICATION + model.values * SECONDS_PER_VALUE)
        most_samples = MOST_DATA_VALUES // model.inputs
        if fitting >= model.least_batch:
            batch = draw_size(rng, model.least_batch, min(int(fitting), most_samples, LARGEST_BATCH))
            return {**model.spec, "batch": batch, "samples": batch * min(MOST_BATCHES, most_samples // batch)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--milliseconds", type=float, default=10, help="the most that a step should take on a GPU")
    args = parser.parse_args()
    if not args.milliseconds >= 0.01:
        parser.error("--milliseconds must be at least 0.01")
    specs = [draw_workload(args.seed, number, args.milliseconds / 1000) for number in range(args.count)]
    lines = [f'  "{spec["family"]}-{args.seed}-{number}": {json.dumps(spec)}' for number, spec in enumerate(specs)]
    print("{", ",\n".join(lines), "}", sep="\n")


if __name__ == "__main__":
    main()
