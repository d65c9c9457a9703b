"""The benchmark models as one would write them by hand in JAX, channel-last."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from onnx import ModelProto, numpy_helper

Weights = Mapping[str, Any]


def _conv(x: Array, w: Array, stride: int = 1) -> Array:
    padding = [(side // 2, side // 2) for side in w.shape[:2]]
    return lax.conv_general_dilated(
        x, w, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _max_pool(x: Array, side: int, padding: int) -> Array:
    edges = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, side, side, 1), (1, 2, 2, 1), edges)


def mlp(weights: Weights, x: Array, drop: Callable[[Array, int], Array] = lambda x, _: x) -> Array:
    """fc_mnist. `drop` gets each hidden layer and its number."""
    for n in (1, 2):
        x = drop(jax.nn.relu(x @ weights[f"hidden{n}/kernel"] + weights[f"hidden{n}/bias"]), n)
    return x @ weights["logits/kernel"] + weights["logits/bias"]


CNN_SHAPES = {
    "conv1": (3, 3, 1, 16), "scale1": (16,), "shift1": (16,),
    "conv2": (3, 3, 16, 32), "scale2": (32,), "shift2": (32,),
    "kernel": (7 * 7 * 32, 10), "bias": (10,),
}  # fmt: skip


def cnn(weights: Weights, x: Array) -> Array:
    """Two rounds of convolution, batch norm, ReLU and max pooling, then a classifier."""
    for n in (1, 2):
        x = jax.nn.standardize(_conv(x, weights[f"conv{n}"]), (0, 1, 2))
        x = _max_pool(jax.nn.relu(x * weights[f"scale{n}"] + weights[f"shift{n}"]), 2, 0)
    return x.reshape(len(x), -1) @ weights["kernel"] + weights["bias"]


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def trainer(
    logits: Callable[[Weights, Array, Array], Array],
    weights: Weights,
    optimizer: optax.GradientTransformation,
) -> Callable[[np.ndarray, np.ndarray], float]:
    """A function that takes one step and gives its loss. `logits` also gets the step's number."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, x: Array, labels: Array) -> tuple[Any, Array]:
        weights, slots, count = state
        loss, gradients = jax.value_and_grad(lambda w: cross_entropy(logits(w, x, count), labels))(
            weights
        )
        changes, slots = optimizer.update(gradients, slots, weights)
        return (optax.apply_updates(weights, changes), slots, count + 1), loss

    state = jax.tree.map(jnp.array, (weights, optimizer.init(weights), np.int32(0)))

    def train(x: np.ndarray, labels: np.ndarray) -> float:
        nonlocal state
        state, loss = step(state, x, labels)
        return float(loss)

    return train


def _stored(model: ModelProto) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def resnet50_weights(model: ModelProto) -> Weights:
    """Each convolution as HWIO, with its batch norm folded in."""
    stored, nodes = _stored(model), list(model.graph.node)
    weights: dict[str, Any] = {"pred": (stored["gpu_0/pred_w_0"].T, stored["gpu_0/pred_b_0"])}
    for conv, norm in itertools.pairwise(nodes):
        if conv.op_type == "Conv":
            scale, shift, mean, variance = (stored[name] for name in norm.input[1:])
            gain = scale / np.sqrt(variance + np.float32(1e-5))
            name = conv.input[1].removeprefix("gpu_0/").removesuffix("_w_0")
            weights[name] = stored[conv.input[1]].transpose(2, 3, 1, 0) * gain, shift - mean * gain
    return weights


def resnet50(weights: Weights, image: Array) -> Array:
    def conv(x: Array, name: str, stride: int = 1) -> Array:
        return _conv(x, weights[name][0], stride) + weights[name][1]

    x = _max_pool(jax.nn.relu(conv(image.transpose(0, 2, 3, 1), "conv1", 2)), 3, 1)
    for stage, blocks in enumerate((3, 4, 6, 3), 2):
        for block in range(blocks):
            name, stride = f"res{stage}_{block}_branch", 2 if block == 0 and stage > 2 else 1
            y = jax.nn.relu(conv(jax.nn.relu(conv(x, f"{name}2a")), f"{name}2b", stride))
            x = jax.nn.relu(conv(y, f"{name}2c") + (x if block else conv(x, f"{name}1", stride)))
    return x.mean((1, 2)) @ weights["pred"][0] + weights["pred"][1]


def minilm_weights(model: ModelProto) -> Weights:
    """The export leaves the matrices unnamed, so they take their products' names."""
    stored = _stored(model)
    matrices = {
        node.name.strip("/").replace("/", ".").replace("MatMul", "weight"): stored[node.input[1]]
        for node in model.graph.node
        if node.op_type == "MatMul" and node.input[1] in stored
    }
    return matrices | {name: x for name, x in stored.items() if name.endswith(("weight", "bias"))}


def minilm(
    weights: Weights, input_ids: Array, attention_mask: Array, token_type_ids: Array
) -> Array:
    def dense(x: Array, name: str) -> Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x: Array, name: str) -> Array:
        x = jax.nn.standardize(x, epsilon=1e-12, algorithm="stable")
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    batch, length = input_ids.shape
    tables = {"word": input_ids, "token_type": token_type_ids, "position": slice(length)}
    x = sum(weights[f"embeddings.{name}_embeddings.weight"][rows] for name, rows in tables.items())
    x = norm(x, "embeddings").reshape(batch * length, -1)
    mask = (1 - attention_mask[:, None, None, :]) * jnp.finfo(jnp.float32).min
    for layer in (f"encoder.layer.{n}" for n in range(6)):
        q, k, v = (
            dense(x, f"{layer}.attention.self.{part}").reshape(batch, length, 12, 32).swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = jax.nn.softmax(q @ k.swapaxes(2, 3) * 32**-0.5 + mask) @ v
        mixed = mixed.swapaxes(1, 2).reshape(x.shape)
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        inner = jax.nn.gelu(dense(x, f"{layer}.intermediate.dense"), approximate=False)
        x = norm(x + dense(inner, f"{layer}.output.dense"), f"{layer}.output")
    return x.reshape(batch, length, -1)
