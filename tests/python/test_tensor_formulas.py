"""Calls on tensors against PyTorch in float64, on the same rounded inputs."""

import ctypes as c

import pytest
import torch
import torch.nn.functional as F
import wick

CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3, torch.int8: 5, torch.int32: 9}
# Of the error's L2 norm against the result's. In 16 bits they allow for a rounding of the result and one on the way.
LIMITS = {torch.float32: 2e-6, torch.float64: 1e-13, torch.float16: 2**-10, torch.bfloat16: 2**-7}
FUNCTIONS = [
    (lambda x: x * 1, 0),
    (F.relu, 0),
    (lambda x: F.leaky_relu(x, 0.25), 0.25),
    (torch.sigmoid, 0),
    (torch.tanh, 0),
    (F.silu, 0),
    (F.gelu, 0),
    (lambda x: F.gelu(x, approximate="tanh"), 0),
    (F.softplus, 0),
    (lambda x: F.elu(x, 0.5), 0.5),
    (lambda x: torch.sin(1.5 * x), 1.5),
]
Pair = c.c_int64 * 2
MatmulOptions = wick.struct(transpose_a=c.c_bool, transpose_b=c.c_bool)
ConvOptions = wick.struct(stride=Pair, padding=Pair, dilation=Pair, groups=c.c_int64)
AttentionOptions = wick.struct(causal=c.c_bool, key_heads=c.c_int64)


@pytest.fixture(scope="module")
def context():
    handle = c.c_void_p()
    wick.sized("wick_context_new", c.byref(handle), wick.struct(device=c.c_char_p)(wick.DEVICE.encode()))
    yield handle
    wick.lib.wick_context_free(handle)


@pytest.fixture(params=LIMITS, ids=str)
def dtype(request):
    torch.manual_seed(1)
    return request.param


def bytes_of(array):
    return c.c_void_p(array.data_ptr()), c.c_size_t(array.nbytes)


def call(context, name, *arguments):
    """Gives each of PyTorch's tensors a twin on the device for the call, and copies it back."""
    twins = {}
    for i, array in enumerate(arguments):
        if isinstance(array, torch.Tensor):
            twins[i] = c.c_void_p()
            shape = wick.Shape(array.ndim, tuple(array.shape))
            wick.call("wick_tensor_new", c.byref(twins[i]), context, shape, CODES[array.dtype])
            wick.call("wick_tensor_write", twins[i], *bytes_of(array))
    passed = [twins.get(i, c.c_double(a) if isinstance(a, float) else a) for i, a in enumerate(arguments)]
    (wick.sized if isinstance(passed[-1], c.Structure) else wick.call)("wick_tensor_" + name, *passed)
    for i, twin in twins.items():
        wick.call("wick_tensor_read", twin, *bytes_of(arguments[i]))
        wick.lib.wick_tensor_free(twin)


def draw(dtype, *shape):
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def wide(*arrays):
    return [None if a is None else a.detach().double().clone().requires_grad_() for a in arrays]


def blank(like, dtype):
    return torch.full(like.shape, torch.nan, dtype=dtype)


def assert_close(got, wanted, dtype):
    assert (got.double() - wanted).norm() <= LIMITS[dtype] * wanted.norm()


def check(context, dtype, wanted, name, *arguments):
    result = blank(wanted, dtype)
    call(context, name, result, *arguments)
    assert_close(result, wanted, dtype)


def test_conversion_has_pytorchs_bits(context, dtype):
    x = draw(torch.float32, 1000) * 100
    result = blank(x, dtype)
    call(context, "convert", result, x)
    assert torch.equal(result, x.to(dtype))


@pytest.mark.parametrize("shapes", [((4, 1, 16), (3, 16)), ((5, 7), ()), ((6, 1), (2, 1, 9))])
def test_arithmetic(context, dtype, shapes):
    a, b = (draw(dtype, *shape) for shape in shapes)
    for name in ["add", "subtract", "multiply", "divide"]:
        check(context, dtype, getattr(torch, name)(*wide(a, b)), name, a, b)
    check(context, dtype, a.double() * 0.3 - 2, "scale", a, 0.3, -2.0)


@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_reductions(context, dtype, axis):
    x = draw(dtype, 3, 20, 520) / 4 + 1
    for name, oracle in [("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax)]:
        wanted = oracle(x.double(), () if axis is None else axis)
        check(context, dtype, wanted, name, x, 2**31 - 1 if axis is None else axis)


@pytest.mark.parametrize("shapes", [((9,), (9, 5)), ((2, 5, 16), (16, 24)), ((2, 1, 4, 6), (3, 6, 8))])
def test_products(context, dtype, shapes):
    a, b = (draw(dtype, *shape) for shape in shapes)
    wanted = a.double() @ b.double()
    check(context, dtype, wanted, "matmul", a, b, MatmulOptions())
    check(context, dtype, wanted, "matmul", a, b.mT.contiguous(), MatmulOptions(False, True))
    check(context, torch.float32, wanted, "matmul", a, b, MatmulOptions())


def test_an_int8_product_can_be_scaled_back(context):
    torch.manual_seed(1)
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(5, 300), (300, 7)])
    sums, scales = torch.zeros(5, 7, dtype=torch.int32), draw(torch.float32, 7)
    call(context, "matmul", sums, a, b, MatmulOptions())
    assert torch.equal(sums, a.int() @ b.int())
    check(context, torch.float32, sums * scales.double(), "multiply", sums, scales)


@pytest.mark.parametrize("code", range(len(FUNCTIONS)))
def test_functions_and_their_derivatives(context, dtype, code):
    oracle, parameter = FUNCTIONS[code]
    x, gradient = draw(dtype, 5, 24 + code % 2) * 2, draw(dtype, 5, 24 + code % 2)
    (exact,) = wide(x)
    (slope,) = torch.autograd.grad(oracle(exact).sum(), exact)
    check(context, dtype, oracle(exact), "activate", x, code, float(parameter))
    check(context, dtype, slope, "derivative", x, None, code, float(parameter))
    check(context, dtype, slope * gradient.double(), "derivative", x, gradient, code, float(parameter))


@pytest.mark.parametrize("code", range(len(FUNCTIONS)))
def test_dense(context, dtype, code):
    oracle, parameter = FUNCTIONS[code]
    inputs, units = [(24, 16), (13, 16), (8, 5)][code % 3]
    x, weight, bias = draw(dtype, 3, 7, inputs), draw(dtype, units, inputs) / 4, draw(dtype, units)
    exact = wide(x, weight, bias)
    wanted = oracle(F.linear(*exact))
    gradient, sums = draw(dtype, *wanted.shape), blank(wanted, dtype)
    check(context, dtype, wanted, "dense", sums, x, weight, bias, code, float(parameter))
    check(context, dtype, oracle(F.linear(*exact[:2])), "dense", None, x, weight, None, code, float(parameter))
    assert_close(sums, F.linear(*exact), dtype)
    slopes = torch.autograd.grad(wanted, exact, gradient.double())
    for chosen in [{0, 1, 2}, {code % 3}]:
        results = [blank(slope, dtype) if i in chosen else None for i, slope in enumerate(slopes)]
        call(context, "dense_backward", *results, gradient, sums if code else None, x, weight, code, float(parameter))
        for i in chosen:
            assert_close(results[i], slopes[i], dtype)


@pytest.mark.parametrize("shape", [(3,), (2, 9, 40), (5, 1001), (4500, 16)])
def test_softmax_and_layer_norm(context, dtype, shape):
    x, weight, bias = draw(dtype, *shape), draw(dtype, shape[-1]), draw(torch.float32, shape[-1])
    check(context, dtype, x.double().softmax(-1), "softmax", x)
    for given, epsilon in [((weight, bias), 0.0), ((weight, None), 0.1), ((None, bias), 0.0), ((None, None), 0.0)]:
        wanted = F.layer_norm(x.double(), shape[-1:], *wide(*given), eps=epsilon or 1e-5)
        check(context, dtype, wanted, "layernorm", x, *given, epsilon)


@pytest.mark.parametrize(
    ("channels", "filters", "kernel", "stride", "padding", "dilation", "groups"),
    [
        (3, 5, (3, 3), (1, 1), (0, 0), (1, 1), 1),
        (8, 16, (3, 2), (2, 1), (1, 2), (1, 2), 1),
        (16, 8, (1, 1), (1, 1), (0, 0), (1, 1), 2),
        (8, 8, (3, 3), (1, 1), (-1, -1), (1, 1), 8),
    ],
)
def test_conv2d(context, dtype, channels, filters, kernel, stride, padding, dilation, groups):
    x, weight = draw(dtype, 2, 6, 9, channels), draw(dtype, filters, *kernel, channels // groups)
    for bias in [draw(dtype, filters), None]:
        images, kernels = (a.double().permute(0, 3, 1, 2) for a in (x, weight))
        same_or_given = "same" if padding[0] < 0 else padding
        wanted = F.conv2d(images, kernels, *wide(bias), stride, same_or_given, dilation, groups).permute(0, 2, 3, 1)
        check(context, dtype, wanted, "conv2d", x, weight, bias, ConvOptions(stride, padding, dilation, groups))


@pytest.mark.parametrize(
    ("length", "other", "heads", "key_heads", "size", "causal"),
    [(7, 7, 2, 2, 8, False), (20, 20, 4, 2, 16, True), (5, 37, 3, 1, 5, False)],
)
def test_attention(context, dtype, length, other, heads, key_heads, size, causal):
    operands = [draw(dtype, 2, length, heads * size), *(draw(dtype, 2, other, key_heads * size) for _ in range(2))]
    split = (a.double().unflatten(-1, (-1, size)).transpose(1, 2) for a in operands)
    wanted = F.scaled_dot_product_attention(*split, is_causal=causal, enable_gqa=True).transpose(1, 2).flatten(2)
    rest = c.c_int64(heads), AttentionOptions(causal, key_heads)
    check(context, dtype, wanted, "attention", *operands, *rest)
    if length == other:
        check(context, dtype, wanted, "attention", torch.cat(operands, -1), None, None, *rest)
