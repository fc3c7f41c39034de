"""The training steps of examples/pendulum.c, autoencoder.c and poisson.c in JAX, each under one jit.

usage: python bench/jax_examples.py [--steps N] [NAME...]

Prints one JSON line for each. Products are in true float32, as the examples' are. The batch stays on the device, and
the state is donated, so the time is JAX's best case.
"""

import argparse
import functools
import itertools
import json
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Tree = Any
Layers = list[tuple[jax.Array, jax.Array]]


class Job(NamedTuple):
    weights: Tree
    batch: Tree
    loss: Callable[[Tree, Tree, Tree, jax.Array], jax.Array]  # of the weights, their trailing copy, a batch and a key
    trail: float = 0  # of weights["critics"]


class State(NamedTuple):
    weights: Tree
    trailing: Tree
    first: Tree
    second: Tree
    count: jax.Array


def make_layers(seed: int, *widths: int) -> Layers:
    keys = jax.random.split(jax.random.key(seed), len(widths) - 1)
    return [
        (jax.random.uniform(key, (inputs, units), minval=-1) / math.sqrt(inputs), jnp.zeros(units))
        for key, (inputs, units) in zip(keys, itertools.pairwise(widths), strict=True)
    ]


def network(layers: Layers, x: jax.Array, activation: Callable[[jax.Array], jax.Array] = jax.nn.relu) -> jax.Array:
    for weight, bias in layers[:-1]:
        x = activation(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def draw(seed: int, *shape: int) -> jax.Array:
    return jax.random.uniform(jax.random.key(seed), shape)


def pendulum() -> Job:
    def choose(policy: Layers, state: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        head = network(policy, state)
        log_std = jnp.clip(head[:, 1:], -5, 2)
        x = head[:, :1] + jnp.exp(log_std) * noise
        squash = 2 * (jax.nn.softplus(2 * x) - x - math.log(2))
        return jnp.tanh(x), -0.5 * (noise**2 + math.log(2 * math.pi)) - log_std + squash

    def judge(critics: list[Layers], state: jax.Array, action: jax.Array) -> list[jax.Array]:
        return [network(critic, jnp.concatenate([state, action], 1)) for critic in critics]

    def loss(weights: Tree, trailing: Tree, batch: Tree, key: jax.Array) -> jax.Array:
        state, action, reward, following = batch
        noise, stop = jax.random.normal(key, (2, *action.shape)), jax.lax.stop_gradient
        alpha = stop(jnp.exp(weights["log_alpha"]))
        now, density = choose(weights["policy"], state, noise[0])
        later, later_density = choose(weights["policy"], following, noise[1])
        target = stop(reward + 0.98 * (jnp.minimum(*judge(trailing, following, later)) - alpha * later_density))
        errors = sum((worth - target) ** 2 for worth in judge(weights["critics"], state, action))
        regret = alpha * density - jnp.minimum(*judge(stop(weights["critics"]), state, now))
        return jnp.mean(errors + regret - weights["log_alpha"] * stop(density - 1))

    critics = [make_layers(seed, 4, 64, 64, 1) for seed in (1, 2)]
    weights = {"policy": make_layers(0, 3, 64, 64, 2), "critics": critics, "log_alpha": jnp.zeros(1)}
    return Job(weights, [draw(seed, 256, width) for seed, width in enumerate((3, 1, 1, 3))], loss, 0.01)


def autoencoder() -> Job:
    def loss(weights: Tree, _: Tree, pixels: Tree, key: jax.Array) -> jax.Array:
        image = pixels / 255
        mean, log_std = jnp.split(network(weights[0], image), 2, 1)
        std = jnp.exp(log_std)
        logits = network(weights[1], mean + std * jax.random.normal(key, mean.shape))
        divergence = 0.5 * (mean**2 + std**2 - 1) - log_std
        return (divergence.sum() + (jax.nn.softplus(logits) - logits * image).sum()) / len(image)

    weights = [make_layers(0, 784, 400, 40), make_layers(1, 20, 400, 784)]
    return Job(weights, (255 * draw(0, 100, 784)).astype(jnp.uint8), loss)


def poisson() -> Job:
    def loss(weights: Tree, _: Tree, batch: Tree, __: jax.Array) -> jax.Array:
        def u(point: jax.Array) -> jax.Array:
            return network(weights, 2 * point - 1, jnp.tanh)[0]

        inside, edge = batch
        laplacian = jax.vmap(lambda point: jnp.trace(jax.hessian(u)(point)))(inside)
        residual = laplacian + 2 * math.pi**2 * jnp.sin(math.pi * inside).prod(1)
        return jnp.mean(residual**2) + 100 * jnp.mean(jax.vmap(u)(edge) ** 2)

    return Job(make_layers(0, 2, 32, 32, 32, 1), (draw(0, 1024, 2), draw(1, 256, 2)), loss)


def adam_step(job: Job, state: State, batch: Tree) -> State:
    key, count = jax.random.fold_in(jax.random.key(0), state.count), state.count + 1
    gradients = jax.grad(job.loss)(state.weights, state.trailing, batch, key)
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.first, gradients)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, state.second, gradients)
    rate, fading = 1e-3 / (1 - 0.9**count), 1 - 0.999**count
    weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v / fading) + 1e-8), state.weights, first, second)
    trailing = None
    if job.trail:
        trailing = jax.tree.map(lambda t, w: t + job.trail * (w - t), state.trailing, weights["critics"])
    return State(weights, trailing, first, second, count)


def microseconds(job: Job, steps: int) -> float:
    """The best of three runs, the first of which also compiles."""
    step = jax.jit(functools.partial(adam_step, job), donate_argnums=0)
    trailing = jax.tree.map(jnp.copy, job.weights["critics"]) if job.trail else None
    first, second = (jax.tree.map(jnp.zeros_like, job.weights) for _ in range(2))
    state, times = State(job.weights, trailing, first, second, jnp.zeros((), jnp.int32)), []
    for _ in range(3):
        began = time.perf_counter()
        for _ in range(steps):
            state = step(state, job.batch)
        jax.block_until_ready(state)
        times.append(time.perf_counter() - began)
    return min(times) * 1e6 / steps


def main() -> None:
    jobs = {make.__name__: make for make in (pendulum, autoencoder, poisson)}
    parser = argparse.ArgumentParser(description="Times the examples' training steps in JAX.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(jobs)}; default: all")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    if options.steps < 1 or not set(options.names) <= set(jobs):
        parser.error("there is no such example, or --steps is below 1")
    jax.config.update("jax_default_matmul_precision", "highest")
    for name in options.names or jobs:
        taken = round(microseconds(jobs[name](), options.steps), 1)
        print(json.dumps({"example": name, "device": jax.devices()[0].device_kind, "microseconds": taken}))


if __name__ == "__main__":
    main()
