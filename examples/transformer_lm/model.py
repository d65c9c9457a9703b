"""A decoder-only transformer that predicts the next byte of a text, in Flax."""

from typing import Any

import flax.linen as nn
import jax
import optax

from estimator_api import EstimatorSpec, ModeKeys, metrics
from estimator_api.adapters import apply_flax
from estimator_api.optimizers import make_optimizer

VOCABULARY = 256


class Block(nn.Module):
    heads: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array, training: bool) -> jax.Array:
        width, dropout = x.shape[-1], nn.Dropout(self.dropout, deterministic=not training)
        attention = nn.MultiHeadAttention(self.heads, use_bias=False, name="attention")
        x += dropout(attention(nn.LayerNorm(name="norm1")(x), mask=mask))
        hidden = nn.gelu(nn.Dense(4 * width, name="expand")(nn.LayerNorm(name="norm2")(x)))
        return x + dropout(nn.Dense(width, name="project")(hidden))


class Transformer(nn.Module):
    width: int
    layers: int
    heads: int
    dropout: float

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool = False) -> jax.Array:
        positions = self.param(
            "positions", nn.initializers.normal(0.02), (tokens.shape[1], self.width)
        )
        x = nn.Embed(VOCABULARY, self.width, name="embedding")(tokens) + positions
        mask = nn.make_causal_mask(tokens[:1], dtype=bool)
        for number in range(1, self.layers + 1):
            x = Block(self.heads, self.dropout, name=f"block{number}")(x, mask, training)
        return nn.Dense(VOCABULARY, name="logits")(nn.LayerNorm(name="norm")(x))


def model_fn(features: jax.Array, labels: Any, mode: str, params: dict[str, Any]) -> EstimatorSpec:
    sizes = [params["model"][key] for key in ("width", "layers", "heads", "dropout")]
    logits = apply_flax(Transformer(*sizes), features, training=mode == ModeKeys.TRAIN)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions={"next_bytes": logits.argmax(-1)})

    with jax.named_scope("loss"):
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    if mode == ModeKeys.TRAIN:
        return EstimatorSpec(mode, loss=loss, train_op=make_optimizer(params["optimizer"]))
    accuracy = metrics.accuracy(labels, logits.argmax(-1))
    return EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": accuracy})
