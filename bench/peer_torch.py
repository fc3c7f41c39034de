"""One training step of a workload in PyTorch, tuned as far as its own switches go."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

MODES = ("eager", "graph", "compile", "compile-model", "autotune")
STEPS_PER_GRAPH = 10
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def mlp(spec):
    widths, layers = spec["widths"], []
    for fan_in, fan_out in itertools.pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class FlattenChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


def cnn(spec):
    make = {
        "conv": nn.LazyConv2d,
        "dense": nn.LazyLinear,
        "relu": nn.ReLU,
        "maxpool": nn.MaxPool2d,
        "dropout": nn.Dropout,
        "flatten": FlattenChannelsLast,
    }
    model = nn.Sequential(*(make[kind](*args) for kind, *args in spec["layers"]))
    height, width, channels = spec["image"]
    model(torch.zeros(1, channels, height, width))
    return model


def conv_bn(fan_in, fan_out, size, stride):
    return nn.Sequential(nn.Conv2d(fan_in, fan_out, size, stride, size // 2, bias=False), nn.BatchNorm2d(fan_out))


class Residual(nn.Module):
    def __init__(self, fan_in, fan_out, stride):
        super().__init__()
        self.body = nn.Sequential(conv_bn(fan_in, fan_out, 3, stride), nn.ReLU(), conv_bn(fan_out, fan_out, 3, 1))
        self.skip = nn.Identity() if stride == 1 else conv_bn(fan_in, fan_out, 1, stride)

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def resnet(spec):
    fan_in = spec["widths"][0]
    layers = [conv_bn(spec["image"][2], fan_in, 3, 1), nn.ReLU()]
    for stage, width in enumerate(spec["widths"]):
        for block in range(spec["blocks"]):
            layers.append(Residual(fan_in, width, 2 if stage and not block else 1))
            fan_in = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(fan_in, spec["classes"]))


class Block(nn.Module):
    def __init__(self, spec):
        super().__init__()
        width, self.heads, self.rate = spec["width"], spec["heads"], spec["dropout"]
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).unbind(2)
        rate = self.rate if self.training else 0.0
        mixed = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), dropout_p=rate, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), rate)
        return x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh")), rate)


class GPT(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.rate = spec["dropout"]
        self.tokens = nn.Parameter(0.02 * torch.randn(spec["vocab"], spec["width"]))
        self.positions = nn.Parameter(0.02 * torch.randn(spec["context"], spec["width"]))
        self.blocks = nn.Sequential(*(Block(spec) for _ in range(spec["layers"])), nn.LayerNorm(spec["width"]))

    def forward(self, ids):
        x = F.dropout(F.embedding(ids, self.tokens) + self.positions, self.rate, self.training)
        return F.linear(self.blocks(x), self.tokens)


def make_model(spec):
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    model = {"mlp": mlp, "cnn": cnn, "resnet": resnet, "gpt": GPT}[spec["family"]](spec)
    return model.to(DEVICE, memory_format=torch.channels_last)


def compiled(function, mode):
    return torch.compile(function, mode="max-autotune-no-cudagraphs" if mode == "autotune" else None, dynamic=False)


def replayed(work, kept):
    """Returns run(n), which does the work n times as a CUDA graph and returns the number that it gave last."""
    with torch.cuda.stream(torch.cuda.Stream()):
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def run(repeats):
        for _ in range(repeats):
            graph.replay()
        return result.flatten()[0].item()

    run.keep = kept
    return run


def prepare_prediction(spec, mode, inputs, _):
    """As prepare, for a prediction with weights in the workload's precision."""
    dtype = torch.bfloat16 if spec["precision"] == "bf16" else torch.float32
    model = make_model(spec).to(dtype).eval().requires_grad_(False)
    x = torch.from_numpy(inputs[: 1 if spec["predict"] == "one" else spec["batch"]]).to(DEVICE)
    x = x.to(dtype) if x.is_floating_point() else x
    predict = compiled(lambda x: model(x.permute(0, 3, 1, 2) if x.ndim == 4 else x).float(), mode)
    return replayed(lambda: predict(x), (model, x)), 1


def prepare(spec, mode, inputs, targets):
    """Returns (run, steps): run(n) does n * steps training steps, waits for them and returns the last loss."""
    half, model = spec["precision"] == "bf16", make_model(spec)
    inputs, targets = torch.from_numpy(inputs).to(DEVICE), torch.from_numpy(targets).to(DEVICE)
    if half and inputs.is_floating_point():
        inputs = inputs.bfloat16()
    batch, steps = spec["batch"], spec.get("steps") or STEPS_PER_GRAPH
    order = torch.randperm(len(inputs), device=DEVICE).repeat(steps)[: steps * batch].view(steps, batch)
    order = [rows.clone() for rows in order]
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=1e-3, weight_decay=0.01, fused=True, capturable=mode != "eager" and DEVICE == "cuda"
    )

    def loss_of(rows):
        x, y = (inputs, targets) if batch == len(inputs) else (inputs[rows], targets[rows])
        with torch.autocast(DEVICE, torch.bfloat16, enabled=half, cache_enabled=False):
            out = model(x.permute(0, 3, 1, 2) if x.ndim == 4 else x).float()
        return F.mse_loss(out, y) if spec.get("loss") == "mse" else F.cross_entropy(out.flatten(0, -2), y.flatten())

    def update():
        if "clip" in spec:
            nn.utils.clip_grad_norm_(model.parameters(), spec["clip"], foreach=True)
        optimizer.step()

    if mode not in ("eager", "graph"):
        loss_of = compiled(loss_of, mode)
        if mode != "compile-model":
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01, capturable=DEVICE == "cuda")
            update = torch.compile(update, dynamic=False)

    def train():
        for rows in order:
            optimizer.zero_grad(set_to_none=True)
            loss = loss_of(rows)
            loss.backward()
            update()
        return loss.detach()

    if mode == "eager" or DEVICE == "cpu":
        return lambda repeats: [train() for _ in range(repeats)][-1].item(), steps
    return replayed(train, (model, optimizer, inputs, targets, order)), steps
