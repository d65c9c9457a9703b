"""Trains a Flax NNX module on the wafer model. ../transformer_lm uses a Linen one."""

import jax
from digits import classifier_spec, train_and_evaluate
from flax import nnx

from estimator_api import EstimatorSpec, ModeKeys
from estimator_api.adapters import apply_flax


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(784, 64, rngs=rngs)
        self.norm = nnx.BatchNorm(64, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.logits = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = nnx.relu(self.norm(self.hidden(x), use_running_average=not training))
        return self.logits(self.dropout(x, deterministic=not training))


MODULE = Classifier(nnx.Rngs(0))


def model_fn(features: jax.Array, labels: jax.Array, mode: str) -> EstimatorSpec:
    logits = apply_flax(MODULE, features, training=mode == ModeKeys.TRAIN)
    return classifier_spec(mode, logits, labels)


if __name__ == "__main__":
    train_and_evaluate(model_fn)
