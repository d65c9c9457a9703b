"""A fully connected classifier, in JAX."""

from typing import Any

import jax
import optax

from estimator_api import EstimatorSpec, ModeKeys, dropout, get_variable, metrics, variable_scope
from estimator_api.optimizers import make_optimizer
from estimator_api.params import chosen_word

ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jax.nn.tanh, "gelu": jax.nn.gelu}
CLASSES = 10


def dense(x: jax.Array, units: int) -> jax.Array:
    return x @ get_variable("kernel", (x.shape[-1], units)) + get_variable("bias", (units,))


def model_fn(features: jax.Array, labels: Any, mode: str, params: dict[str, Any]) -> EstimatorSpec:
    settings = params["model"]
    activation = chosen_word(settings["activation_fn"], ACTIVATIONS, "model: activation_fn")
    x = features
    for number, units in enumerate(settings["hidden_sizes"], 1):
        with variable_scope(f"hidden{number}"):
            x = dropout(activation(dense(x, units)), settings["dropout"], mode == ModeKeys.TRAIN)
    with variable_scope("logits"):
        logits = dense(x, CLASSES)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions={"logits": logits, "classes": logits.argmax(-1)})

    with variable_scope("loss"):
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    if mode == ModeKeys.TRAIN:
        return EstimatorSpec(mode, loss=loss, train_op=make_optimizer(params["optimizer"]))
    accuracy = metrics.accuracy(labels, logits.argmax(-1))
    return EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": accuracy})
