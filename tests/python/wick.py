"""The built library through ctypes, as far as the tests need it."""

import ctypes as c
import json
import os
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WICK_BUILD", ROOT / "build"))
DEVICE = os.environ.get("WICK_DEVICE", "cpu")
PRECISIONS = ["f32", "f64"] if DEVICE == "cpu" else ["f32", "bf16", "f64"]
INPUT, OUTPUT, LAYER, PARAMETER = range(4)
TYPES = ["float32", "float64", "float16", "", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]

lib = c.CDLL(os.environ.get("WICK_LIBRARY", str(BUILD / "libwick.so.0")))
lib.wick_error.restype = lib.wick_precision_name.restype = c.c_char_p


class Error(Exception):
    pass


def call(name, *arguments):
    if getattr(lib, name)(*arguments):
        raise Error(lib.wick_error().decode())


def sized(name, *arguments):
    """Calls a function whose last argument is a struct."""
    call(name + "_sized", *arguments[:-1], c.byref(arguments[-1]), c.c_size_t(c.sizeof(arguments[-1])))
    return arguments[-1]


def mpirun(ranks):
    """The words that start a program on several ranks, whoever the user and however few the processors."""
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "mpi_yield_when_idle", "1", "-n", str(ranks)]


def struct(**fields):
    return type("Struct", (c.Structure,), {"_fields_": list(fields.items())})


Shape = struct(rank=c.c_int64, dims=c.c_int64 * 6)
Buffer = struct(name=c.c_char_p, data=c.c_void_p, shape=Shape, type=c.c_int, memory=c.c_int, row_stride=c.c_int64)
Options = struct(device=c.c_char_p, precision=c.c_int, threads=c.c_int32, seed=c.c_uint64)
Item = struct(name=c.c_char_p, type=c.c_char_p, shape=Shape)
Metrics = struct(loss=c.c_double, accuracy=c.c_double)


def buffers(arrays):
    """A C array of buffers and its length, from a dictionary of NumPy arrays."""
    made = [
        Buffer(name and name.encode(), a.ctypes.data, Shape(a.ndim, a.shape), TYPES.index(a.dtype.name))
        for name, a in arrays.items()
    ]
    assert all(a.flags.c_contiguous for a in arrays.values())
    return (Buffer * len(made))(*made), len(made)


class Model:
    def __init__(self, description, precision="f32", seed=0):
        self.handle, graph = c.c_void_p(), c.c_void_p()
        code = next(i for i in range(16) if lib.wick_precision_name(i) == precision.encode())
        call("wick_graph_from_json", c.byref(graph), json.dumps(description).encode())
        try:
            sized("wick_model_new", c.byref(self.handle), graph, Options(DEVICE.encode(), code, 0, seed))
        finally:
            lib.wick_graph_free(graph)

    def __del__(self):
        lib.wick_model_free(self.handle)

    def items(self, kind):
        """{name: (type, shape)}"""
        found, item = {}, Item()
        while not lib.wick_get_item_sized(self.handle, kind, len(found), c.byref(item), c.c_size_t(c.sizeof(item))):
            found[item.name.decode()] = item.type.decode(), item.shape.dims[: item.shape.rank]
        return found

    def read(self, function="wick_read_parameter"):
        arrays = {name: np.empty(shape) for name, (_, shape) in self.items(PARAMETER).items()}
        for name, array in arrays.items():
            call(function, self.handle, buffers({name: array})[0])
        return arrays

    def write(self, arrays):
        for name, array in arrays.items():
            call("wick_write_parameter", self.handle, buffers({name: array})[0])

    def loss(self):
        return sized("wick_last_metrics", self.handle, Metrics()).loss

    def step(self, inputs):
        call("wick_step", self.handle, *buffers(inputs))
        return self.loss()

    def gradients(self, inputs):
        """The loss, the first input's gradient and the parameters' gradients."""
        name, first = next(iter(inputs.items()))
        slope = np.empty(first.shape) if first.dtype.kind == "f" else None
        call("wick_forward", self.handle, 0, *buffers(inputs), None, 0)
        call("wick_backward", self.handle, 0, None, 0, *buffers({} if slope is None else {name: slope}))
        return self.loss(), slope, self.read("wick_read_gradient")

    def predict(self, inputs):
        shape = Shape()
        call("wick_output_shape", self.handle, *buffers(inputs), None, c.byref(shape))
        output = np.empty(shape.dims[: shape.rank])
        call("wick_predict", self.handle, *buffers(inputs), *buffers({None: output}), 0)
        return output
