"""A small GPT's training step in plain JAX, with random weights, and the same step as nn."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from frontends.jax.functions import lower_jax
from frontends.stablehlo import Signature, import_stablehlo

IGNORED = -100
_BLOCK = ("gain", "qkv", "out", "up", "down")


def _norm(x: Any) -> Any:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)


@dataclass(frozen=True)
class SmallGpt:
    """It has dropout, a tied embedding and ignored labels. With `scanned`, its layers are a loop
    whose backward pass runs each layer again."""

    batch: int = 6
    length: int = 20
    width: int = 8
    heads: int = 2
    layers: int = 5
    vocabulary: int = 37
    scanned: bool = False
    # At 0.3 a change of one last bit grows to a weight's size within twenty steps.
    rate: float = 0.05

    @functools.cached_property
    def weights(self) -> dict[str, np.ndarray]:
        random, layers, width = np.random.default_rng(0), self.layers, self.width
        shapes = {
            "table": (self.vocabulary, width),
            "positions": (self.length, width),
            "gain": (layers, width),
            "qkv": (layers, width, 3 * width),
            "out": (layers, width, width),
            "up": (layers, width, 2 * width),
            "down": (layers, 2 * width, width),
        }
        return {
            name: random.standard_normal(shape, np.float32) * np.float32(width**-0.5)
            for name, shape in shapes.items()
        }

    def feeds(self, seed: int = 0) -> dict[str, np.ndarray]:
        random = np.random.default_rng(seed)
        ids, labels = random.integers(self.vocabulary, size=(2, self.batch, self.length))
        labels[0, 3:] = IGNORED
        key = random.integers(1 << 32, size=(1, 2)).astype(np.uint32)
        return {"ids": ids.astype(np.int32), "labels": labels.astype(np.int32), "key": key}

    def _block(self, x: Any, layer: Any) -> tuple[Any, None]:
        key, gain, qkv, out, up, down = layer
        parts = jnp.split(_norm(x) * (1 + gain) @ qkv, 3, -1)
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1) for part in parts)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        shares = jax.nn.softmax(jnp.where(jnp.tri(self.length, dtype=bool), scores, -1e9))
        shares *= jax.random.bernoulli(key, 0.9, shares.shape) / 0.9
        x += jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape) @ out
        return x + jnp.tanh(_norm(x) @ up) @ down, None

    def loss(self, weights: dict[str, Any], ids: Any, labels: Any, key: Any) -> Any:
        x = weights["table"][ids] + weights["positions"]
        keys = jax.random.split(jax.random.wrap_key_data(key[0]), self.layers)
        stacks = keys, *(weights[name] for name in _BLOCK)
        if self.scanned:
            x = jax.lax.scan(jax.checkpoint(self._block), x, stacks)[0]  # pyright: ignore
        else:
            for layer in range(self.layers):
                x = self._block(x, [stack[layer] for stack in stacks])[0]
        logits = (_norm(x) @ weights["table"].T).reshape(-1, self.vocabulary)
        valid = labels.reshape(-1) != IGNORED
        wanted = jnp.where(valid, labels.reshape(-1), 0)[:, None]
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), wanted, 1)[:, 0]
        return -(picked * valid).sum() / valid.sum()

    def step(self, ids: Any, labels: Any, key: Any, *arrays: Any) -> list[Any]:
        """The loss, and each weight after a step of SGD."""
        weights = dict(zip(self.weights, arrays))
        loss, slopes = jax.value_and_grad(self.loss)(weights, ids, labels, key)
        return [loss, *(x - self.rate * slopes[name] for name, x in weights.items())]

    def module(self) -> ModuleOp:
        feeds, names = self.feeds(), list(self.weights)
        lowered = lower_jax(self.step, [*feeds.values(), *self.weights.values()])
        return import_stablehlo(
            lowered, Signature(list(feeds), ["loss"], self.weights, names, names)
        )
