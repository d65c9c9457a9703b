"""Seeded random networks with awkward sizes, each with its answer from plain JAX."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from frontends.jax.functions import lower_jax
from frontends.stablehlo import Signature, import_stablehlo

KINDS = ("mlp", "conv", "residual", "train_mlp", "attention", "train_conv")
Weights = dict[str, Any]
Forward = Callable[[Weights, Any], Any]


class Case(NamedTuple):
    """`expected(n)` is the outputs of the n-th step on `feeds`, and the weights after it."""

    kind: str
    module: ModuleOp
    feeds: dict[str, np.ndarray]
    expected: Callable[[int], tuple[dict[str, np.ndarray], Weights]]


class _Network:
    """Draws layers; each is a function of the weights and its input."""

    def __init__(self, rng: np.random.Generator, scale: int) -> None:
        self.rng, self.scale, self.weights = rng, scale, {}

    def size(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, max(high * self.scale // 4, low) + 1))

    def _weight(self, shape: tuple[int, ...], gain: float) -> str:
        name = f"w{len(self.weights)}"
        self.weights[name] = (gain * self.rng.standard_normal(shape)).astype(np.float32)
        return name

    def dense(self, inputs: int, outputs: int) -> Forward:
        w, b = self._weight((inputs, outputs), inputs**-0.5), self._weight((outputs,), 0.1)
        activation = [jnp.tanh, jax.nn.gelu, jax.nn.sigmoid][self.rng.integers(3)]
        return lambda weights, x: activation(x @ weights[w] + weights[b])

    def conv(self, inputs: int, outputs: int, stride: int) -> Forward:
        taps = tuple(int(n) for n in self.rng.choice([1, 2, 3, 3], 2))
        w = self._weight((*taps, inputs, outputs), (inputs * taps[0] * taps[1]) ** -0.5)
        b, layouts = self._weight((outputs,), 0.1), ("NHWC", "HWIO", "NHWC")
        return lambda weights, x: jnp.tanh(
            jax.lax.conv_general_dilated(
                x, weights[w], (stride, stride), "SAME", None, None, layouts
            )
            + weights[b]
        )


def _chain(layers: list[Forward]) -> Forward:
    def forward(weights: Weights, x: Any) -> Any:
        for layer in layers:
            x = layer(weights, x)
        return x

    return forward


def _with_skip(branch: Forward) -> Forward:
    return lambda weights, x: x + branch(weights, x)


def _mlp(net: _Network) -> tuple[Forward, tuple[int, ...]]:
    sizes = [net.size(3, 70) for _ in range(net.rng.integers(2, 6))]
    return _chain([net.dense(*pair) for pair in pairwise(sizes)]), (net.size(1, 16), sizes[0])


def _residual(net: _Network) -> tuple[Forward, tuple[int, ...]]:
    inputs, width = net.size(3, 40), net.size(5, 40)
    layers = [net.dense(inputs, width)]
    for _ in range(net.rng.integers(1, 3)):
        sizes = [width, *(net.size(4, 40) for _ in range(net.rng.integers(0, 3))), width]
        layers.append(_with_skip(_chain([net.dense(*pair) for pair in pairwise(sizes)])))
    return _chain(layers), (net.size(1, 12), inputs)


def _conv(net: _Network) -> tuple[Forward, tuple[int, ...]]:
    shape = (net.size(1, 3), net.size(5, 11), net.size(5, 11), net.size(1, 4))
    channels = net.size(2, 7)
    layers = [net.conv(shape[3], channels, int(net.rng.integers(1, 3)))]
    if net.rng.random() < 0.5:
        layers.append(_with_skip(net.conv(channels, channels, 1)))
    if net.rng.random() < 0.6:
        window = (1, 2, 2, 1)
        layers.append(
            lambda _, x: jax.lax.reduce_window(x, 0.0, jax.lax.add, window, window, "SAME") / 4
        )
    layers.append(lambda _, x: x.reshape(len(x), -1))
    flat = jax.eval_shape(_chain(layers), net.weights, np.zeros(shape, np.float32)).shape[1]
    return _chain([*layers, net.dense(flat, net.size(2, 10))]), shape


def _attention(net: _Network) -> tuple[Forward, tuple[int, ...]]:
    batch, length, heads, depth = net.size(1, 2), net.size(3, 9), net.size(2, 3), net.size(2, 6)
    projections = [net.dense(heads * depth, heads * depth) for _ in range(3)]

    def attend(weights: Weights, x: Any) -> Any:
        split = (p(weights, x).reshape(-1, length, heads, depth) for p in projections)
        q, k, v = (y.transpose(0, 2, 1, 3) for y in split)
        mixed = jax.nn.softmax(q @ k.swapaxes(2, 3)) @ v
        return mixed.transpose(0, 2, 1, 3).reshape(x.shape)

    return _with_skip(attend), (batch, length, heads * depth)


def random_case(seed: int, kind: str | None = None, scale: int = 4, copies: int = 1) -> Case:
    """Sizes grow with `scale`, and the batch is a multiple of `copies`."""
    rng = np.random.default_rng(seed)
    kind, net = kind or KINDS[seed % len(KINDS)], _Network(rng, scale)
    draw = {"mlp": _mlp, "conv": _conv, "residual": _residual, "attention": _attention}
    forward, shape = draw[kind.removeprefix("train_")](net)
    shape = (shape[0] * copies, *shape[1:])
    names, trains = list(net.weights), kind.startswith("train_")
    feeds = {"x": rng.standard_normal(shape).astype(np.float32)}
    if trains:
        wanted = jax.eval_shape(forward, net.weights, feeds["x"]).shape
        feeds["labels"] = rng.standard_normal(wanted).astype(np.float32)

    def step(*arguments: Any) -> list[Any]:
        x, weights = arguments[0], dict(zip(names, arguments[len(feeds) :]))
        if not trains:
            return [forward(weights, x)]
        loss, slopes = jax.value_and_grad(lambda w: ((forward(w, x) - arguments[1]) ** 2).mean())(
            weights
        )
        return [loss, *(weights[name] - 0.3 * slopes[name] for name in names)]

    def expected(steps: int) -> tuple[dict[str, np.ndarray], Weights]:
        weights, jitted, y = net.weights, jax.jit(step), None
        for _ in range(steps if trains else 1):
            y, *updated = jitted(*feeds.values(), *weights.values())
            weights = dict(zip(names, updated))
        return {"y": np.asarray(y)}, weights

    state = names if trains else []
    functions = lower_jax(step, [*feeds.values(), *net.weights.values()])
    module = import_stablehlo(functions, Signature(list(feeds), ["y"], net.weights, state, state))
    return Case(kind, module, feeds, expected)


def relative_error(found: Any, expected: Any) -> float:
    """The largest difference, as a share of the expected tensor's scale."""
    expected = np.asarray(expected)
    error = np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-30)
    # No comparison with a NaN is true, so it would pass every test for being too large.
    return float(np.where(np.isnan(error), np.inf, error))
