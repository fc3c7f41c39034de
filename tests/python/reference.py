"""A model description run by PyTorch, in float64."""

import functools
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional as F


def philox(counter, key):
    """Philox4x32-10 on four arrays of counters."""
    words, keys, mask = [np.asarray(word, np.uint64) for word in counter], list(key), np.uint64(0xFFFFFFFF)
    for _ in range(10):
        low, high, shift = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57), np.uint64(32)
        words = [
            (high >> shift) ^ words[1] ^ np.uint64(keys[0]),
            high & mask,
            (low >> shift) ^ words[3] ^ np.uint64(keys[1]),
            low & mask,
        ]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


def dropout(layer, x):
    """PyTorch's scaling with wick's mask, as docs/architecture.md gives it, for seed 0."""
    rate = layer.options.get("rate", 0.5)
    if layer.draws is None:
        return x
    rows, groups = x.numel() // x.shape[-1], -(-x.shape[-1] // 8)
    element = np.arange(rows * groups)
    words = philox([element, *(np.full_like(element, part) for part in (layer.index, layer.draws, 0))], [0, 0])
    chances = np.stack(words, 1).astype("<u4").view("<u2").reshape(rows, -1)[:, : x.shape[-1]]
    return x * torch.from_numpy(chances >= round(rate * 65536)).reshape(x.shape) / (1 - rate)


def pair(layer, key, default):
    given = layer.options.get(key, default)
    return given if isinstance(given, list) else [given, given]


def on_images(function):
    """Gives a function NCHW, a signal as an image of height 1, and its settings as (height, width)."""

    def wrapped(layer, x):
        def setting(key, default, flat=1):
            return [flat, pair(layer, key, default)[1]] if x.dim() == 3 else pair(layer, key, default)

        result = function(layer, (x.unsqueeze(1) if x.dim() == 3 else x).permute(0, 3, 1, 2), setting).permute(
            0, 2, 3, 1
        )
        return result.squeeze(1) if x.dim() == 3 else result

    return wrapped


def same_padding(large, kernel, stride, dilation):
    total = max(0, (-(-large // stride) - 1) * stride + (kernel - 1) * dilation + 1 - large)
    return [total // 2, total - total // 2]


@on_images
def conv(layer, x, setting):
    weight = (layer.weight.unsqueeze(1) if layer.weight.dim() == 3 else layer.weight).permute(0, 3, 1, 2)
    stride, dilation, padding, groups = (
        setting("stride", 1),
        setting("dilation", 1),
        setting("padding", 0, 0),
        layer.options.get("groups", 1),
    )
    transposed = "transpose" in layer.options["type"]
    sides = [
        same_padding(x.shape[2 + i] * (stride[i] if transposed else 1), weight.shape[2 + i], stride[i], dilation[i])
        if padding[i] == "same"
        else [padding[i]] * 2
        for i in (1, 0)
    ]
    if transposed:
        return F.conv_transpose2d(
            x, weight, layer.bias, stride, (sides[1][0], sides[0][0]), setting("output_padding", 0, 0), groups, dilation
        )
    return F.conv2d(F.pad(x, sides[0] + sides[1]), weight, layer.bias, stride, 0, dilation, groups)


def pool(function):
    return on_images(
        lambda layer, x, setting: function(
            x, setting("size", 0), setting("stride", layer.options["size"]), setting("padding", 0, 0)
        )
    )


@on_images
def shift(layer, x, setting):
    """A random crop of the padded image, or a flip, with wick's draws for seed 0."""
    if layer.draws is None:
        return x
    images = np.arange(len(x))
    words = philox([images, *(np.full_like(images, part) for part in (layer.index, layer.draws, 0))], [0, 0])
    (down, right), (height, width) = setting("padding", 0, 0), x.shape[2:]
    padded, results = F.pad(x, [right, right, down, down]), []
    for image, first, second, third in zip(padded, *words[:3], strict=True):
        top, left = int(first) * (2 * down + 1) >> 32, int(second) * (2 * right + 1) >> 32
        crop = image[:, top : top + height, left : left + width]
        results.append(crop.flip(2) if layer.options["type"] == "random_flip" and third >= 2**31 else crop)
    return torch.stack(results)


def batchnorm(layer, x):
    training = layer.draws is not None and not layer.options.get("frozen")
    settings = layer.options.get("momentum", 0.1), layer.options.get("epsilon", 1e-5)
    rows = x.reshape(-1, x.shape[-1])
    return F.batch_norm(
        rows, layer.running_mean, layer.running_var, layer.weight, layer.bias, training, *settings
    ).view_as(x)


def groupnorm(layer, x):
    return F.group_norm(x.movedim(-1, 1).contiguous(), layer.options["groups"], layer.weight, layer.bias).movedim(1, -1)


def concat(layer, *parts):
    return torch.cat(parts, axis_of(layer))


def axis_of(layer, key="axis", default=-1):
    axis = layer.options.get(key, default)
    return axis + (axis >= 0)


def broadcasting(function):
    """Folds over operands whose missing axes go after the batch."""

    def fold(_, *operands):
        rank = max(x.dim() for x in operands)
        return functools.reduce(function, (x.reshape(len(x), *[1] * (rank - x.dim()), *x.shape[1:]) for x in operands))

    return fold


def matmul(layer, a, b):
    product = broadcasting(torch.matmul)(layer, a, b)
    return product.squeeze(1) if a.dim() == 2 else product


def noise(layer, like):
    """wick's draws for seed 0: four values of a row from each counter. Tests evaluate after one pass in training."""
    rows, draws = like.numel() // like.shape[-1], 1 if layer.draws is None else layer.draws
    element = np.arange(rows * -(-like.shape[-1] // 4))
    words = philox([element, *(np.full_like(element, part) for part in (layer.index, draws, 0))], [0, 0])
    drawn = ((np.stack(words, 1) >> np.uint64(9)) + 0.5).reshape(-1, 2) / 2**23
    if layer.options["type"] == "normal":
        angles = 2 * np.pi * drawn[:, 1]
        drawn = np.sqrt(-2 * np.log(drawn[:, :1])) * np.stack([np.cos(angles), np.sin(angles)], 1)
    return torch.from_numpy(drawn.reshape(rows, -1)[:, : like.shape[-1]]).reshape(like.shape)


def frequencies(layer, x):
    angles = x[..., None] * torch.pi * 2 ** torch.arange(layer.options["octaves"])
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def weigh_samples(losses, weights):
    """`losses` has one value for each vector, and `weights` is empty or holds one tensor."""
    return (
        (losses.reshape(len(losses), -1) * weights[0].reshape(len(losses), -1)).view_as(losses) if weights else losses
    )


def point_loss(function, *keys):
    def loss(layer, x, y, *weights):
        settings = {key: layer.options[key] for key in keys if key in layer.options}
        return weigh_samples(function(x, y, reduction="none", **settings).mean(-1, keepdim=True), weights)

    return loss


def cross_entropy(layer, scores, targets, *weights):
    settings = {"ignore_index": layer.options.get("ignore", -100), "label_smoothing": layer.options.get("smoothing", 0)}
    if layer.options.get("class_weights"):
        weights, settings["weight"] = weights[:-1], weights[-1][0]
    rows = scores.flatten(0, -2), targets.flatten(0, scores.dim() - 2)
    each = F.cross_entropy(*rows, reduction="none", **settings).view(*scores.shape[:-1], 1)
    return weigh_samples(each, weights) * (F.cross_entropy(*rows, **settings) / each.mean()).detach()  # its divisor


def mean_pool(_, x, lengths=None):
    if lengths is None:
        return x.flatten(1, -2).mean(1)
    return (x * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]).sum(1) / lengths.clamp(min=1)[:, None]


def rotate(x, base):
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = torch.outer(torch.arange(length).double(), base ** (-torch.arange(half).double() / half))
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def attention_dropout(layer, shape):
    """wick's mask, as docs/architecture.md gives it, for seed 0."""
    heads, queries, keys = np.indices((shape[0] * shape[1], *shape[2:]))
    square = (heads * -(-shape[2] // 16) + queries // 16) * -(-shape[3] // 16) + keys // 16
    element, place = (
        square * 32 + queries % 8 * 4 + keys % 8 // 2,
        keys % 2 + queries % 16 // 8 * 2 + keys % 16 // 8 * 4,
    )
    words = philox([element, *(np.full_like(element, part) for part in (layer.index, layer.draws, 0))], [0, 0])
    chances = np.take_along_axis(np.stack(words, -1).astype("<u4").view("<u2"), place[..., None], -1)
    rate = layer.options["dropout"]
    return torch.from_numpy(chances >= round(rate * 65536)).reshape(shape).double() / (1 - rate)


def attention(layer, *inputs):
    options, heads = layer.options, layer.options["heads"]
    key_heads = options.get("key_heads") or heads
    size = sum(x.shape[-1] for x in inputs if x.dim() == 3) // (heads + 2 * key_heads)
    parts = [x.unflatten(2, (-1, size)).transpose(1, 2) for x in inputs if x.dim() == 3]
    q, (k, v) = parts[0][:, :heads], parts[-1][:, -2 * key_heads :].chunk(2, 1)
    if options.get("rotary"):
        q, k = rotate(q, options["rotary"]), rotate(k, options["rotary"])
    mask = torch.ones(len(q), 1, q.shape[2], k.shape[2], dtype=torch.bool)
    mask = mask.tril() if options.get("causal") else mask
    if inputs[-1].dim() == 1:
        mask = mask & (torch.arange(k.shape[2]) < inputs[-1][:, None, None, None])
    if options.get("dropout") and layer.draws is not None:
        identity = torch.eye(k.shape[2]).double().expand(len(q), key_heads, -1, -1)
        weights = F.scaled_dot_product_attention(q, k, identity, mask, enable_gqa=True)
        mixed = weights * attention_dropout(layer, weights.shape) @ v.repeat_interleave(heads // key_heads, 1)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


LAYERS = {
    "dense": lambda layer, x: F.linear(x, layer.weight, layer.bias),
    **dict.fromkeys(["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"], conv),
    "maxpool": pool(F.max_pool2d),
    "avgpool": pool(F.avg_pool2d),
    "global_avgpool": mean_pool,
    "embedding": lambda layer, tokens: F.embedding(tokens, layer.weight),
    "positions": lambda layer, x: x + layer.weight[: x.shape[1]],
    "layernorm": lambda layer, x: F.layer_norm(
        x, x.shape[-1:], layer.weight, layer.bias, layer.options.get("epsilon", 1e-5)
    ),
    "rmsnorm": lambda layer, x: F.rms_norm(x, x.shape[-1:], layer.weight, 1e-5),
    "attention": attention,
    "upsample": on_images(lambda _, x, setting: F.interpolate(x, scale_factor=setting("scale", 2))),
    "batchnorm": batchnorm,
    "groupnorm": groupnorm,
    "random_crop": shift,
    "random_flip": shift,
    "relu": lambda _, x: F.relu(x),
    "leaky_relu": lambda layer, x: F.leaky_relu(x, layer.options.get("slope", 0.01)),
    "sigmoid": lambda _, x: x.sigmoid(),
    "tanh": lambda _, x: x.tanh(),
    "swish": lambda _, x: F.silu(x),
    "gelu": lambda layer, x: F.gelu(x, approximate=layer.options.get("approximate", "none")),
    "softmax": lambda _, x: x.softmax(-1),
    "flatten": lambda _, x: x.flatten(1),
    "reshape": lambda layer, x: x.reshape(len(x), *layer.options["shape"]),
    "add": broadcasting(torch.add),
    "multiply": broadcasting(torch.multiply),
    "subtract": broadcasting(torch.subtract),
    "divide": broadcasting(torch.divide),
    "minimum": broadcasting(torch.minimum),
    "maximum": broadcasting(torch.maximum),
    "square": lambda _, x: x.square(),
    "sqrt": lambda _, x: x.sqrt(),
    "exp": lambda _, x: x.exp(),
    "log": lambda _, x: x.log(),
    "abs": lambda _, x: x.abs(),
    "sine": lambda layer, x: (x * layer.options.get("frequency", 1)).sin(),
    "softplus": lambda _, x: F.softplus(x),
    "elu": lambda layer, x: F.elu(x, layer.options.get("alpha", 1)),
    "frequencies": frequencies,
    "parameter": lambda layer: layer.weight[None],
    "constant": lambda layer: layer.value[None],
    "normal": noise,
    "uniform": noise,
    "stop_gradient": lambda _, x: x.detach(),
    "clamp": lambda layer, x: x.clamp(layer.options.get("low"), layer.options.get("high")),
    "log_softmax": lambda _, x: x.log_softmax(-1),
    "pick": lambda _, x, labels: x.gather(-1, labels[..., None]),
    "slice": lambda layer, x: x.narrow(axis_of(layer), layer.options.get("first", 0), layer.options["count"]),
    "transpose": lambda layer, x: x.transpose(axis_of(layer, "first", -2), axis_of(layer, "second")),
    "matmul": matmul,
    "sum": lambda layer, x: x.sum(axis_of(layer), keepdim=True),
    "mean": lambda layer, x: x.mean(axis_of(layer), keepdim=True),
    "max": lambda layer, x: x.amax(axis_of(layer), keepdim=True),
    "derivative": lambda _, y, x: torch.autograd.grad(y.sum(), x, create_graph=True)[0],
    "concat": concat,
    "dropout": dropout,
    "scale": lambda layer, x: x * layer.options.get("scale", 1) + layer.options.get("shift", 0),
    "standardize": lambda layer, x: (x - layer.mean) / layer.std,
    "cross_entropy": cross_entropy,
    "mse": point_loss(F.mse_loss),
    "l1": point_loss(F.l1_loss),
    "huber": point_loss(F.huber_loss, "delta"),
    "binary_cross_entropy": point_loss(F.binary_cross_entropy_with_logits),
    "soft_cross_entropy": cross_entropy,
}
LOSSES = {"cross_entropy", "mse", "l1", "huber", "binary_cross_entropy", "soft_cross_entropy"}


def swiglu_layers(name, flow):
    return [
        {"type": "dense", "name": f"{name}.gate"},
        {"type": "swish", "name": f"{name} gate"},
        {"type": "dense", "name": f"{name}.up", "from": flow},
        {"type": "multiply", "from": [f"{name}.up", f"{name} gate"]},
        {"type": "dense", "name": f"{name}.down"},
    ]


def transformer_layers(name, entry):
    def part(kind, role, **options):
        return {**options, "type": kind, "name": f"{name}.{role}"}

    norm, feed = "rmsnorm" if entry.get("rms_norm") else "layernorm", entry.get("feed_forward", "gelu")
    drop = [{"type": "dropout", "rate": entry["dropout"]}] if entry.get("dropout") else []
    activation = {"type": "gelu", "approximate": "tanh"} if feed == "gelu_tanh" else {"type": feed}
    first = [part("dense", "qkv"), part("attention", "attention", **entry), part("dense", "out")]
    second = (
        swiglu_layers(name, f"{name}.norm2")
        if feed == "swiglu"
        else [part("dense", "up"), activation, part("dense", "down")]
    )
    return [
        {"type": "residual", "layers": [part(norm, f"norm{i}"), *half, *drop]} for i, half in ((1, first), (2, second))
    ]


def spelled_out(description):
    """Every node in order, with its name and its inputs."""
    nodes, counts = [{"type": "input", "name": "x"}] if description.keys() & {"input", "context"} else [], {}

    def append(entry, flow=None):
        if "name" not in entry:
            counts[entry["type"]] = counts.get(entry["type"], 0) + 1
        sources = [] if entry["type"] in ("parameter", "constant") else entry.get("from", flow)
        name = entry.get("name") or f"{entry['type']}_{counts[entry['type']]}"
        nodes.append({**entry, "name": name, "from": [sources] if isinstance(sources, str) else sources})
        return name

    def follow(entries, flow):
        for entry in entries:
            if entry["type"] == "repeat":
                flow = follow(entry["layers"] * entry["times"], flow)
            elif entry["type"] == "residual":
                skipped = follow(entry.get("shortcut", []), flow)
                flow = append({"type": "add", "from": [follow(entry["layers"], flow), skipped]})
            elif entry["type"] in ("swiglu", "transformer"):
                counts[entry["type"]] = counts.get(entry["type"], 0) + 1
                name = f"{entry['type']}_{counts[entry['type']]}"
                flow = follow(
                    swiglu_layers(name, flow) if entry["type"] == "swiglu" else transformer_layers(name, entry), flow
                )
            else:
                flow = append(entry, flow)
        return flow

    follow(description["layers"], "x")
    if "loss" in description:
        last = nodes[-1]["name"]
        nodes.append({"type": "input", "name": "y"})
        append({"type": description["loss"], "from": [last, "y"]})
    return nodes


class Reference:
    def __init__(self, description, weights):
        self.nodes = spelled_out(description)
        frozen = {node["name"] for node in self.nodes if node.get("frozen") or node.get("trail")}
        self.weights = {
            name: torch.tensor(array, requires_grad=owner not in frozen and role in ("weight", "bias"))
            for name, array in weights.items()
            for owner, role in [name.rsplit(".", 1)]
        }

    def trainable(self):
        return [tensor for tensor in self.weights.values() if tensor.requires_grad]

    def run(self, inputs, draws=None):
        """The loss and the first loss's prediction. `draws` counts training passes; None is eval mode."""
        values, loss, predictions = dict(inputs), 0, []
        for index, node in enumerate(self.nodes):
            if node["name"] not in inputs:
                prefix = (node["name"] if node.get("trail") else node.get("share", node["name"])) + "."
                own = {name.removeprefix(prefix): w for name, w in self.weights.items() if name.startswith(prefix)}
                own = {role: w.detach() if node.get("detach") else w for role, w in own.items()}
                layer = SimpleNamespace(**{"weight": None, "bias": None, **own}, options=node, index=index, draws=draws)
                values[node["name"]] = LAYERS[node["type"]](layer, *(values[name] for name in node["from"]))
            if weight := node.get("loss_weight", node["type"] in LOSSES):
                loss = loss + weight * values[node["name"]].mean()
            if node["type"] in LOSSES:
                predictions.append(values[node["from"][0]])
        return loss, predictions[0] if predictions else None
