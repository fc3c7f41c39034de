"""Safetensors files, read and written by their specification, and wick's calls for them."""

import ctypes as c
import hashlib
import http.client
import json
import os
import struct
import urllib.request
from pathlib import Path

import pytest
import torch
import wick

CODES = {
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.bool: "BOOL",
}
REAL_TYPES = list(CODES)[:4]  # in the order of wick_type
Options = wick.struct(only=c.c_void_p, excepted=c.c_void_p, map=c.c_char_p, type=c.c_int)


def write(path, tensors):
    header, body = {}, b""
    for name, tensor in tensors.items():
        data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)
    return path


def read(path, aligned=True):
    contents, tensors = bytearray(path.read_bytes()), {}
    start = 8 + struct.unpack_from("<Q", contents)[0]
    for name, entry in json.loads(contents[8:start]).items():
        if name != "__metadata__":
            kind = next(kind for kind, code in CODES.items() if code == entry["dtype"])
            first, end = (start + offset for offset in entry["data_offsets"])
            assert first % kind.itemsize == 0 or not aligned
            tensors[name] = torch.frombuffer(contents[first:end], dtype=kind).reshape(entry["shape"])
    return tensors


def load(model, path, rules=None):
    wick.sized("wick_load_weights", model.handle, bytes(path), Options(map=rules and json.dumps(rules).encode()))


def save(model, path, rules=None, kind=torch.float32):
    options = Options(map=rules and json.dumps(rules).encode(), type=REAL_TYPES.index(kind))
    wick.sized("wick_save_safetensors", model.handle, bytes(path), options)
    return path


def published(name, sha256):
    """A model's weights from the hub, kept in WICK_DOWNLOADS or the user's cache. Without them the run is skipped."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("WICK_DOWNLOADS") or cache / "wick/downloads") / f"{Path(name).name}.safetensors"
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
        return path
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    try:
        with urllib.request.urlopen(f"{hub}/{name}/resolve/main/model.safetensors", timeout=60) as reply:
            contents = reply.read()
    except (OSError, http.client.HTTPException) as error:
        pytest.exit(f"skipped: {name} cannot be had: {error}", returncode=77)
    assert hashlib.sha256(contents).hexdigest() == sha256
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(contents)
    return partial.replace(path)
