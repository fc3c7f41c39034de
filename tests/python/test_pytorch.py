"""Every layer, every optimizer and whole training runs against PyTorch."""

import json
import re
import zlib

import numpy as np
import pytest
import torch
import wick
from reference import Reference, philox
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler as rates

CASES = json.loads((wick.ROOT / "tests/layer_cases.json").read_text())
LIMITS = {"f64": 1e-11, "f32": 3e-5, "bf16": 4e-2}
KINK_LIMITS = {"f64": 1e-11, "f32": 1e-2, "bf16": 0.5}  # for gradients, as in test_layers.c


def error(got, wanted):
    wanted = np.zeros_like(got) if wanted is None else wanted.detach().numpy()
    assert got.shape == wanted.shape
    return np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1e-300)


def to_eight_bits(array):
    return torch.from_numpy(array).bfloat16().double().numpy()


def random_inputs(model, random, samples, classes, length=3):
    inputs = {}
    for name, (kind, dims) in model.items(wick.INPUT).items():
        shape = [samples, *(length if size < 0 else size for size in dims)]
        limit = inputs["x"].shape[1] + 1 if name == "lengths" else classes
        inputs[name] = (
            random.integers(limit, size=shape) if kind != "input" else to_eight_bits(random.normal(size=shape))
        )
    return inputs


def tensors(inputs):
    return {name: torch.tensor(array, requires_grad=array.dtype.kind == "f") for name, array in inputs.items()}


def test_the_reference_philox_gives_the_published_answer():
    words = philox([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0])
    assert [int(word) for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("precision", wick.PRECISIONS)
@pytest.mark.parametrize("name", CASES)
def test_layer(name, precision):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    sizes = {
        key: random.integers(*span)
        for keys, span in {
            "ABC": (9, 70),
            "D": (1, 5),
            "EF": (5, 40),
            "HI": (7, 27),
            "STU": (2, 9),
            "VW": (210, 600),
        }.items()
        for key in keys
    }
    description = json.loads(re.sub(r'"\$(\w)"', lambda match: str(sizes[match[1]]), json.dumps(CASES[name]["model"])))
    model = wick.Model(description, precision)
    weights = {key: to_eight_bits(array) for key, array in model.read().items()}
    model.write(weights)
    case = {"batches": [37], "classes": sizes["C"], "length": 3, **CASES[name]}
    inputs = random_inputs(model, random, case["batches"][0], case["classes"], case["length"])
    reference, theirs = Reference(description, weights), tensors(inputs)

    loss, slope, gradients = model.gradients(inputs)
    wanted, _ = reference.run(theirs, draws=0)
    wanted.backward()
    errors = {key: error(gradient, reference.weights[key].grad) for key, gradient in gradients.items()}
    if slope is not None:
        errors["input"] = error(slope, theirs["x"].grad)
    assert max(errors.values()) <= (KINK_LIMITS if CASES[name].get("kinks") else LIMITS)[precision], errors
    errors = {key: error(array, reference.weights[key]) for key, array in model.read().items()}  # running statistics
    errors["loss"], errors["prediction"] = (
        error(np.array(loss), wanted),
        error(model.predict(inputs), reference.run(theirs)[1]),
    )
    assert max(errors.values()) <= LIMITS[precision], errors


def mlp(widths, loss):
    layers = [layer for units in widths[1:] for layer in ({"type": "dense", "units": units}, {"type": "relu"})]
    return {"input": widths[:1], "layers": layers[:-1], "loss": loss}


def train_both(description, precision, make_optimizer, steps, samples, length=3):
    """Returns the largest relative gap between the losses, and that between the final weights."""
    model, random = wick.Model(description, precision), np.random.default_rng(0)
    reference = Reference(description, model.read())
    optimizer, gap = make_optimizer(reference.trainable()), 0
    batches = [random_inputs(model, random, samples, 8, length) for _ in range(10)]
    for step in range(steps):
        optimizer.zero_grad()
        loss, _ = reference.run(tensors(batches[step % 10]), draws=step)
        loss.backward()
        optimizer.step()
        gap = max(gap, abs(model.step(batches[step % 10]) / loss.item() - 1))
    return gap, max(error(array, reference.weights[name]) for name, array in model.read().items())


class Recipe:
    """An optimizer with a schedule, and with something to do to the gradients first."""

    def __init__(self, optimizer, schedule=None, before=None):
        self.optimizer, self.before, self.zero_grad = optimizer, before, optimizer.zero_grad
        self.schedule = schedule and schedule(optimizer)

    def step(self):
        if self.before:
            self.before()
        self.optimizer.step()
        if self.schedule:
            self.schedule.step()


def warmed_up(schedule):
    return lambda o: rates.SequentialLR(o, [rates.LinearLR(o, 1 / 11, total_iters=10), schedule(o)], [10])


def decaying_matrices(parameters, **settings):
    groups = [[p for p in parameters if (p.dim() > 1) == is_matrix] for is_matrix in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], **settings)


OPTIMIZERS = [
    (
        {"optimizer": "sgd", "lr": 0.05, "momentum": 0.8, "nesterov": True},
        lambda p: torch.optim.SGD(p, 0.05, 0.8, nesterov=True),
    ),
    ({"optimizer": "rmsprop"}, lambda p: torch.optim.RMSprop(p, 1e-3)),
    (
        {"optimizer": "rmsprop", "beta2": 0.9, "momentum": 0.5, "weight_decay": 0.1},
        lambda p: torch.optim.RMSprop(p, 1e-3, 0.9, weight_decay=0.1, momentum=0.5),
    ),
    ({"weight_decay": 1, "decay_only_matrices": True}, lambda p: decaying_matrices(p, weight_decay=1)),
    (
        {"optimizer": "sgd", "lr": 0.1, "clip_norm": 0.6},
        lambda p: Recipe(torch.optim.SGD(p, 0.1), before=lambda: clip_grad_norm_(p, 0.6)),
    ),
    (
        {"optimizer": "sgd", "lr": 0.1, "clip_value": 0.03},
        lambda p: Recipe(torch.optim.SGD(p, 0.1), before=lambda: clip_grad_value_(p, 0.03)),
    ),
    (
        {"lr": 0.01, "schedule": "cosine", "warmup_steps": 10, "schedule_steps": 100, "final_lr": 0.001},
        lambda p: Recipe(torch.optim.AdamW(p, 0.01), warmed_up(lambda o: rates.CosineAnnealingLR(o, 90, 0.001))),
    ),
    (
        {"lr": 0.01, "schedule": "linear", "schedule_steps": 70, "final_lr": 0.002},
        lambda p: Recipe(torch.optim.AdamW(p, 0.01), lambda o: rates.LinearLR(o, 1, 0.2, 70)),
    ),
    (
        {"lr": 0.01, "schedule": "step", "schedule_steps": 30, "gamma": 0.5},
        lambda p: Recipe(torch.optim.AdamW(p, 0.01), lambda o: rates.StepLR(o, 30, 0.5)),
    ),
    (
        {"lr": 0.01, "schedule": "one_cycle", "schedule_steps": 100, "final_lr": 4e-8},
        lambda p: Recipe(torch.optim.AdamW(p), lambda o: rates.OneCycleLR(o, 0.01, 100, cycle_momentum=False)),
    ),
    ({"optimizer": "sgd", "lr": 0.1}, lambda p: torch.optim.SGD(p, 0.1)),
    (
        {"optimizer": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
        lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=0.01),
    ),
    ({"optimizer": "adam"}, torch.optim.Adam),
    (
        {"optimizer": "adam", "lr": 0.01, "beta1": 0, "beta2": 0.9, "epsilon": 1e-3, "weight_decay": 0.1},
        lambda p: torch.optim.Adam(p, 0.01, (0.0, 0.9), 1e-3, 0.1),
    ),
    ({"optimizer": "adamw"}, torch.optim.AdamW),
    ({"optimizer": "adamw", "lr": 0.01, "weight_decay": 0}, lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0)),
]


@pytest.mark.parametrize(("precision", "limit"), [("f64", 1e-11), ("f32", 2e-5)])
@pytest.mark.parametrize(("settings", "make_optimizer"), OPTIMIZERS)
def test_optimizer_follows_for_100_steps(settings, make_optimizer, precision, limit):
    layers = [{"type": "dense", "units": 13}, {"type": "tanh"}, {"type": "dropout"}, {"type": "dense", "units": 3}]
    description = {"input": [7], "layers": layers, "loss": "mse", "train": settings}
    assert max(train_both(description, precision, make_optimizer, 100, 16)) < limit


class MuonAndAdamW:
    """PyTorch's Muon takes only matrices, so a convolution's weights go to it as a view."""

    def __init__(self, parameters, **settings):
        self.parameters = parameters
        self.matrices = {p: p.detach().flatten(1) for p in parameters if p.dim() > 1}
        vectors = [p for p in parameters if p.dim() == 1]
        self.both = [
            torch.optim.Muon(self.matrices.values(), 0.01, **settings),
            torch.optim.AdamW(vectors, 0.01, weight_decay=settings.get("weight_decay", 0.1)),
        ]

    def zero_grad(self):
        for p in self.parameters:
            p.grad = None

    def step(self):
        clip_grad_norm_(self.parameters, 0.6)
        for p, view in self.matrices.items():
            view.grad = p.grad.flatten(1)
        for optimizer in self.both:
            optimizer.step()


# PyTorch rounds the orthogonalisation to bfloat16, which would hide all but gross faults.
@pytest.mark.parametrize("precision", wick.PRECISIONS)
@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "momentum": 0.5, "weight_decay": 0}])
def test_muon_follows_for_100_steps(settings, precision, monkeypatch):
    monkeypatch.setattr(torch, "bfloat16", torch.float64)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    layers = [{"type": "conv1d", "filters": 9, "kernel": 2}, {"type": "tanh"}, {"type": "flatten"}]
    layers += [{"type": "dense", "units": 20}, {"type": "tanh"}, {"type": "dense", "units": 3}]
    train = {"optimizer": "muon", "lr": 0.01, "clip_norm": 0.6} | settings
    description = {"input": [3, 3], "layers": layers, "loss": "mse", "train": train}
    gaps = train_both(description, precision, lambda p: MuonAndAdamW(p, **settings), 100, 32)
    assert max(gaps) < {"f64": 1e-10, "f32": 1e-4, "bf16": 0.1}[precision]


def test_the_moving_average_follows_for_100_steps():
    description = mlp([7, 13, 3], "mse") | {"train": {"lr": 0.01, "average_decay": 0.9}}
    model, random = wick.Model(description, "f64"), np.random.default_rng(0)
    blend = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    averages = tensors(model.read())
    for step in range(100):
        model.step(random_inputs(model, random, 16, 8, 3))
        blend(list(averages.values()), list(tensors(model.read()).values()), step)
    wick.call("wick_copy_average", model.handle, model.handle)
    assert max(error(array, averages[name]) for name, array in model.read().items()) < 1e-13


@pytest.mark.parametrize("precision", wick.PRECISIONS + ([] if wick.DEVICE == "cpu" else ["tf32", "f16"]))
@pytest.mark.parametrize("name", ["mlp-tiny", "mlp-mnist"])
def test_benchmark_loss_follows_for_50_steps(name, precision):
    spec = json.loads((wick.ROOT / "bench/workloads.json").read_text())[name]
    description = mlp(spec["widths"], {"xent": "cross_entropy", "mse": "mse"}[spec["loss"]])
    gap, _ = train_both(description, precision, torch.optim.AdamW, 50, spec["batch"])
    assert gap < {"f64": 1e-10, "f32": 1e-3, "bf16": 2e-2, "tf32": 1e-2, "f16": 1e-2}[precision]


@pytest.mark.parametrize("name", ["mnist-cnn", "resnet20"])
def test_bundled_cnn_follows_for_50_steps_in_float32(name):
    description = json.loads((wick.ROOT / f"models/{name}.json").read_text())
    description["train"] = {"optimizer": "sgd", "lr": 0.001, "momentum": 0.9}
    gap, _ = train_both(description, "f32", lambda p: torch.optim.SGD(p, 0.001, 0.9), 50, 16)
    print(f"{name}: the losses differ by at most {gap:.1e}")
    assert gap < 1e-2


@pytest.mark.parametrize("precision", [name for name in wick.PRECISIONS if name != "f64"])
def test_gpt_tiny_follows_for_50_steps(precision):
    description = json.loads((wick.ROOT / "models/gpt-tiny.json").read_text())
    description["train"] = {"clip_norm": 1}

    def clipped(parameters):
        return Recipe(torch.optim.AdamW(parameters), before=lambda: clip_grad_norm_(parameters, 1))

    gap, _ = train_both(description, precision, clipped, 50, 2 if wick.DEVICE == "cpu" else 32, 64)
    assert gap < {"f32": 1e-3, "bf16": 2e-2}[precision]
