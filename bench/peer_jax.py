"""One training step of a workload in JAX: jit over an unrolled loop, replayed as an XLA command buffer."""

import os

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

MODES = ("jit",)
DTYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32}


def dropout(x, rate):
    return nn.Dropout(rate, deterministic=False)(x)


def mlp(spec, x):
    for width in spec["widths"][1:-1]:
        x = nn.relu(nn.Dense(width, dtype=spec["dtype"])(x))
    return nn.Dense(spec["widths"][-1], dtype=spec["dtype"])(x)


def cnn(spec, x):
    apply = {
        "conv": lambda x, n, k, stride, pad: nn.Conv(n, (k, k), stride, pad, dtype=spec["dtype"])(x),
        "dense": lambda x, n: nn.Dense(n, dtype=spec["dtype"])(x),
        "relu": nn.relu,
        "dropout": dropout,
        "maxpool": lambda x, k: nn.max_pool(x, (k, k), (k, k)),
        "flatten": lambda x: x.reshape(len(x), -1),
    }
    for kind, *args in spec["layers"]:
        x = apply[kind](x, *args)
    return x


def resnet(spec, x):
    def conv_bn(x, width, size, stride):
        x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False, dtype=spec["dtype"])(x)
        return nn.BatchNorm(use_running_average=False, dtype=spec["dtype"])(x)

    x = nn.relu(conv_bn(x, spec["widths"][0], 3, 1))
    for stage, width in enumerate(spec["widths"]):
        for block in range(spec["blocks"]):
            stride = 2 if stage and not block else 1
            body = conv_bn(nn.relu(conv_bn(x, width, 3, stride)), width, 3, 1)
            x = nn.relu(body + (x if stride == 1 else conv_bn(x, width, 1, stride)))
    return nn.Dense(spec["classes"], dtype=spec["dtype"])(x.mean((1, 2)))


def gpt(spec, ids):
    width, rate = spec["width"], spec["dropout"]

    def embed(n):
        return nn.Embed(n, width, dtype=spec["dtype"], embedding_init=nn.initializers.normal(0.02))

    tokens = embed(spec["vocab"])
    x = dropout(tokens(ids) + embed(spec["context"])(jnp.arange(spec["context"])), rate)
    for _ in range(spec["layers"]):
        qkv = nn.Dense(3 * width, dtype=spec["dtype"])(nn.LayerNorm(dtype=spec["dtype"])(x)).reshape(
            *ids.shape, 3, spec["heads"], -1
        )
        q, k, v = (qkv[:, :, i] for i in range(3))
        if jax.default_backend() == "gpu" and spec["precision"] == "bf16":
            from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

            mixed = dot_product_attention(
                q, k, v, scale=q.shape[-1] ** -0.5, mask_type=MaskType.CAUSAL, dropout_rate=rate
            )
        else:
            mixed = nn.dot_product_attention(
                q,
                k,
                v,
                mask=nn.make_causal_mask(ids),
                dropout_rate=rate,
                broadcast_dropout=False,
                dropout_rng=spec["make_rng"]("dropout"),
            )
        x = x + dropout(nn.Dense(width, dtype=spec["dtype"])(mixed.reshape(x.shape)), rate)
        up = nn.gelu(nn.Dense(4 * width, dtype=spec["dtype"])(nn.LayerNorm(dtype=spec["dtype"])(x)))
        x = x + dropout(nn.Dense(width, dtype=spec["dtype"])(up), rate)
    return tokens.attend(nn.LayerNorm(dtype=spec["dtype"])(x))


def prepare(spec, mode, inputs, targets):
    """Returns (run, steps): run(n) does n * steps training steps, waits for them and returns the last loss."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # JAX 0.11 aborts when cuDNN attention with dropout is put in a command buffer.
    os.environ["XLA_FLAGS"] = (
        "--xla_gpu_enable_command_buffer=" if spec.get("dropout") else "--xla_gpu_graph_min_graph_size=1"
    )
    if spec["precision"] == "f32":
        jax.config.update("jax_default_matmul_precision", "highest")
    spec = {**spec, "dtype": DTYPES[spec["precision"]]}

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return {"mlp": mlp, "cnn": cnn, "resnet": resnet, "gpt": gpt}[spec["family"]](
                {**spec, "make_rng": self.make_rng}, x
            )

    inputs, targets = jnp.asarray(inputs, spec["dtype"] if inputs.dtype.kind == "f" else None), jnp.asarray(targets)
    batch, key = spec["batch"], jax.random.key(0)
    steps = spec.get("steps") or {"mlp": 20, "cnn": 5}.get(spec["family"], 1)
    order = jnp.tile(jax.random.permutation(key, len(inputs)), steps)[: steps * batch].reshape(steps, batch)
    stats = dict(jax.jit(Model().init)({"params": key, "dropout": key}, inputs[:batch]))
    params = stats.pop("params")
    optimizer = optax.adamw(1e-3, weight_decay=0.01)
    if "clip" in spec:
        optimizer = optax.chain(optax.clip_by_global_norm(spec["clip"]), optimizer)

    def loss_of(params, stats, x, y, key):
        out, stats = Model().apply({"params": params, **stats}, x, rngs={"dropout": key}, mutable=["batch_stats"])
        out = out.astype(jnp.float32)
        if spec.get("loss") == "mse":
            return ((out - y) ** 2).mean(), stats
        return optax.softmax_cross_entropy_with_integer_labels(out, y).mean(), stats

    def train(state, inputs, targets, order):
        params, stats, moments, count = state
        for rows in order:
            x, y = (inputs, targets) if batch == len(inputs) else (inputs[rows], targets[rows])
            (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(
                params, stats, x, y, jax.random.fold_in(key, count)
            )
            updates, moments = optimizer.update(grads, moments, params)
            params, count = optax.apply_updates(params, updates), count + 1
        return (params, stats, moments, count), loss

    train = jax.jit(train, donate_argnums=0)
    state = (params, stats, jax.jit(optimizer.init)(params), jnp.int32(0))

    def run(repeats):
        nonlocal state
        for _ in range(repeats):
            state, loss = train(state, inputs, targets, order)
        return float(loss)

    return run, steps
