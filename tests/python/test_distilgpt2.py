"""The published distilgpt2 in models/distilgpt2.json, against the same network in PyTorch's functions."""

import ctypes
import json

import numpy as np
import pytest
import torch
import weight_files as files
import wick
from torch.nn import functional

torch.set_num_threads(1)  # more only wait for each other beside other tests
# PyTorch would spend a third of the time on getting its large gradients' pages anew for each step.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
# "The quick brown fox jumps over the lazy dog." and "Hello, my name is John and I am a"
TOKENS = np.array(
    [[464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13], [15496, 11, 616, 1438, 318, 1757, 290, 314, 716, 257]]
)


def logits(weights, tokens):
    def norm(x, name):
        return functional.layer_norm(x, [768], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def project(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = functional.embedding(torch.from_numpy(tokens), weights["wte.weight"]) + weights["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{i}" for i in range(6)):
        parts = project(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").unflatten(-1, (3, 12, 64))
        mixed = functional.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + project(mixed.transpose(1, 2).flatten(2), f"{block}.attn.c_proj")
        hidden = functional.gelu(project(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"), approximate="tanh")
        x = x + project(hidden, f"{block}.mlp.c_proj")
    return functional.linear(norm(x, "ln_f"), weights["wte.weight"])


@pytest.fixture(scope="module")
def both():
    """Without dropout, whose draws would differ."""
    path = files.published("distilbert/distilgpt2", "e1ff18884359fe8beb795a5f414feb85a6ce3d929ad019c0d958c039d2b94a1b")
    text = (wick.ROOT / "models/distilgpt2.json").read_text()
    model = wick.Model(json.loads(text.replace(": 0.1", ": 0")))
    files.load(model, path, json.loads((wick.ROOT / "models/maps/distilgpt2.json").read_text()))
    tensors = files.read(path, aligned=False).items()
    return model, {name.removeprefix("transformer."): t for name, t in tensors if not name.endswith(".attn.bias")}


def test_logits_and_then_the_loss_for_20_steps_of_fine_tuning(both):
    model, weights = both
    wanted = logits(weights, TOKENS).numpy()
    error = np.abs(model.predict({"x": TOKENS}) - wanted).max() / np.abs(wanted).max()
    print(f"the logits differ by {error:.1e}")
    assert error < 1e-4

    groups = [
        {"params": [w.requires_grad_() for w in weights.values() if w.ndim == rank], "weight_decay": decay}
        for rank, decay in [(1, 0), (2, 0.01)]
    ]
    optimizer = torch.optim.AdamW(groups, 5e-5, fused=True)
    tokens, following = TOKENS[:, :-1].copy(), TOKENS[:, 1:].copy()
    got, wanted = [], []
    for _ in range(20):
        optimizer.zero_grad()
        loss = functional.cross_entropy(logits(weights, tokens).flatten(0, 1), torch.from_numpy(following).flatten())
        loss.backward()
        # Row by row, since one float32 sum over the embedding's 38 million squares would lose digits.
        norms = torch.cat([w.grad.norm(dim=-1).reshape(-1) for w in weights.values()])
        torch.nn.utils.clip_grads_with_norm_(weights.values(), 1, norms.double().norm().float())
        optimizer.step()
        got.append(model.step({"x": tokens, "y": following}))
        wanted.append(loss.item())
    gap = np.abs(np.array(got) / wanted - 1).max()
    print(f"the loss goes from {wanted[0]:.3f} to {wanted[-1]:.3f}, and differs by at most {gap:.1e}")
    assert gap < 1e-3 and wanted[-1] < 0.5 * wanted[0]
