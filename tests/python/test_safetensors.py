"""Weights to and from ordinary PyTorch modules, whose images are channels first."""

import json

import numpy as np
import pytest
import torch
import weight_files as files
import wick
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.run(self, x)


def in_order(**layers):
    return Net(lambda net, x: nn.Sequential(*net.children())(x), **layers)


def layer(kind, name=None, source=None, **keys):
    return {"type": kind, **keys, **({"name": name} if name else {}), **({"from": source} if source else {})}


def two_branches(net, x):
    flat = net.conv(x).flatten(1)
    return net.head(torch.cat([x.mean((2, 3)), flat + net.side(x.flatten(1)), x.flatten(1)], 1))


# The input's shape, wick's layers, the module, and the map.
CASES = {
    "mnist-cnn": (
        [28, 28, 1],
        json.loads((wick.ROOT / "models/mnist-cnn.json").read_text())["layers"],
        lambda: Net(
            lambda net, x: net.fc2(
                net.fc1(
                    functional.max_pool2d(net.conv2(net.conv1(x * 0.01273 - 0.4242).relu()).relu(), 2).flatten(1)
                ).relu()
            ),
            conv1=nn.Conv2d(1, 32, 3),
            conv2=nn.Conv2d(32, 64, 3),
            fc1=nn.Linear(9216, 128),
            fc2=nn.Linear(128, 10),
        ),
        {"rename": {"conv2d_*": "conv*", "dense_1": "fc1", "head": "fc2"}},
    ),
    "groups and norms": (
        [6, 7, 4],
        [
            layer("conv2d", "conv", filters=6, kernel=[3, 2], groups=2),
            layer("groupnorm", "group", groups=3),
            layer("conv_transpose2d", "up", filters=4, kernel=[2, 3], stride=2, groups=2),
            layer("batchnorm", "plain", affine=False),
            layer("flatten"),
            layer("batchnorm", "flat"),
            layer("tanh"),
            layer("dense", "head", units=3),
        ],
        lambda: in_order(
            conv=nn.Conv2d(4, 6, (3, 2), groups=2),
            group=nn.GroupNorm(3, 6),
            up=nn.ConvTranspose2d(6, 4, (2, 3), 2, groups=2),
            plain=nn.BatchNorm2d(4, affine=False),
            flatten=nn.Flatten(),
            flat=nn.BatchNorm1d(8 * 13 * 4),
            tanh=nn.Tanh(),
            head=nn.Linear(8 * 13 * 4, 3),
        ),
        None,
    ),
    "signal": (
        [9, 3],
        [
            layer("conv1d", "conv", filters=5, kernel=3),
            layer("conv_transpose1d", "up", filters=2, kernel=4),
            layer("relu"),
            layer("reshape", shape=[-1]),
            layer("dense", "head", units=3),
        ],
        lambda: in_order(
            conv=nn.Conv1d(3, 5, 3),
            up=nn.ConvTranspose1d(5, 2, 4),
            relu=nn.ReLU(),
            flatten=nn.Flatten(),
            head=nn.Linear(20, 3),
        ),
        None,
    ),
    "generator": (
        [5],
        [
            layer("dense", "seed", units=24),
            layer("batchnorm", "norm"),
            layer("reshape", shape=[2, 3, 4]),
            layer("relu"),
            layer("conv_transpose2d", "up", filters=3, kernel=2),
        ],
        lambda: in_order(
            seed=nn.Linear(5, 24),
            norm=nn.BatchNorm1d(24),
            fold=nn.Unflatten(1, (4, 2, 3)),
            relu=nn.ReLU(),
            up=nn.ConvTranspose2d(4, 3, 2),
        ),
        None,
    ),
    "branches": (
        [4, 5, 3],
        [
            layer("global_avgpool", "means"),
            layer("flatten", "pixels", "x"),
            layer("dense", "side", units=24),
            layer("conv2d", "conv", "x", filters=2, kernel=2),
            layer("flatten", "flat"),
            layer("add", "sum", ["side", "flat"]),
            layer("concat", source=["means", "sum", "pixels"]),
            layer("dense", "head", units=3),
        ],
        lambda: Net(two_branches, conv=nn.Conv2d(3, 2, 2), side=nn.Linear(60, 24), head=nn.Linear(87, 3)),
        None,
    ),
    "a sequence is no image": (
        [4, 3],
        [layer("dense", "each", units=5), layer("flatten"), layer("dense", "head", units=3)],
        lambda: Net(lambda net, x: net.head(net.each(x.mT).flatten(1)), each=nn.Linear(3, 5), head=nn.Linear(20, 3)),
        None,
    ),
    "a module that flattens channels last": (
        [4, 5, 3],
        [layer("flatten", "flat"), layer("dense", "head", units=3)],
        lambda: Net(lambda net, x: net.head(x.movedim(1, -1).flatten(1)), head=nn.Linear(60, 3)),
        {"channels_last": ["flat"]},
    ),
}


def expect_same_results(model, module, shape):
    x = np.random.default_rng(0).normal(size=[3, *shape]).astype(np.float32) * 10
    wanted = module.eval()(torch.from_numpy(x).movedim(-1, 1)).movedim(1, -1).detach().numpy()
    assert np.linalg.norm(model.predict({"x": x}) - wanted) < 1e-5 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", CASES)
def test_from_pytorch_and_back(name, tmp_path):
    shape, layers, make_module, rules = CASES[name]
    torch.manual_seed(0)
    module, model = make_module(), wick.Model({"input": shape, "layers": layers})
    for tensor in module.state_dict().values():
        if tensor.ndim == 1:  # norms start with equal values, which would hide their order
            tensor.uniform_(0.1, 0.5)
    files.load(model, files.write(tmp_path / "in", module.state_dict()), rules)
    expect_same_results(model, module, shape)

    back = files.read(files.save(model, tmp_path / "out", rules))
    assert back.keys() == module.state_dict().keys()
    assert all(torch.equal(back[key], tensor) for key, tensor in module.state_dict().items())

    other = wick.Model({"input": shape, "layers": layers}, seed=1)
    module.load_state_dict(files.read(files.save(other, tmp_path / "out", rules)), strict=True)
    expect_same_results(other, module, shape)


@pytest.mark.parametrize("precision", wick.PRECISIONS)
@pytest.mark.parametrize("kind", files.REAL_TYPES, ids=str)
def test_types_convert_as_in_pytorch(kind, precision, tmp_path):
    model = wick.Model({"input": [7], "layers": [layer("dense", "d", units=9, bias=False)]}, precision)
    own = torch.float64 if precision == "f64" else torch.float32
    torch.manual_seed(0)
    weight = torch.randn(9, 7, dtype=torch.float64) * torch.logspace(-7, 3, 7)
    files.load(model, files.write(tmp_path / "in", {"d.weight": weight.to(kind)}))
    assert (model.read()["d.weight"] == weight.to(kind).to(own).numpy()).all()
    model.write({"d.weight": weight.numpy()})
    assert torch.equal(files.read(files.save(model, tmp_path / "out", kind=kind))["d.weight"], weight.to(own).to(kind))


def test_a_map_reads_weights_stored_as_gpt2s_are(tmp_path):
    widths = {"block0.up": 6, "block0.down": 4, "block10.up": 4, "block10.down": 4}
    model = wick.Model({"input": [4], "layers": [layer("dense", name, units=size) for name, size in widths.items()]})
    rules = {
        "rename": {"block*.up": "transformer.h.*.mlp.c_fc", "block*.down.*": "transformer.h.*.mlp.c_proj.*"},
        "transpose": ["block*"],
        "ignore": ["*.attn.bias"],
    }
    torch.manual_seed(0)
    stored, x = {}, torch.randn(2, 4)
    y = x
    for name, size in zip(["0.mlp.c_fc", "0.mlp.c_proj", "10.mlp.c_fc", "10.mlp.c_proj"], widths.values(), strict=True):
        weight, bias = torch.randn(y.shape[1], size), torch.randn(size)
        stored |= {f"transformer.h.{name}.weight": weight, f"transformer.h.{name}.bias": bias}
        y = y @ weight + bias
    mask = {"transformer.h.0.attn.bias": torch.ones(1, 1, 3, 3, dtype=torch.bool)}
    files.load(model, files.write(tmp_path / "in", mask | stored), rules)
    assert np.linalg.norm(model.predict({"x": x.numpy()}) - y.numpy()) < 1e-5 * y.norm()
    back = files.read(files.save(model, tmp_path / "out", rules))
    assert back.keys() == stored.keys() and all(torch.equal(back[name], stored[name]) for name in stored)


def test_a_misshapen_convolution_is_named_in_pytorchs_layout(tmp_path):
    model = wick.Model({"input": [5, 5, 3], "layers": [layer("conv2d", "conv", filters=4, kernel=2)]})
    path = files.write(tmp_path / "in", in_order(conv=nn.Conv2d(1, 4, 2)).state_dict())
    with pytest.raises(wick.Error, match=r"'conv.weight' is \[4, 1, 2, 2\], but the model needs \[4, 3, 2, 2\]"):
        files.load(model, path)


def test_a_graph_that_no_order_fits_is_refused(tmp_path):
    layers = [layer("flatten"), layer("reshape", shape=[3, 4, 2]), layer("conv2d", filters=1, kernel=1)]
    with pytest.raises(wick.Error, match="whose channels differ"):
        files.save(wick.Model({"input": [2, 4, 3], "layers": layers}), tmp_path / "out")
