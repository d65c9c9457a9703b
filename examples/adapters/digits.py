"""What the adapter examples share: MNIST, a loss, and a short run on the wafer model."""

import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from estimator_api import CerebrasEstimator, CSRunConfig, EstimatorSpec, metrics
from estimator_api.mnist import load_mnist

BATCH = 50


def input_fn(mode: str) -> list[tuple[np.ndarray, np.ndarray]]:
    images, labels = load_mnist("train" if mode == "train" else "test")
    return list(zip(images.reshape(-1, BATCH, 784), labels.reshape(-1, BATCH)))


def classifier_spec(mode: str, logits: jax.Array, labels: jax.Array) -> EstimatorSpec:
    return EstimatorSpec(
        mode,
        loss=optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(),
        train_op=optax.adam(3e-3),
        eval_metric_ops={"accuracy": metrics.accuracy(labels, logits.argmax(-1))},
    )


def train_and_evaluate(model_fn: Callable[..., Any]) -> None:
    """One pass over the training images."""
    with tempfile.TemporaryDirectory() as folder:
        estimator = CerebrasEstimator(model_fn, folder, config=CSRunConfig(cs_ip="local"))
        results = estimator.train(input_fn).evaluate(input_fn, use_cs=True)
    print(f"accuracy {results['accuracy']:.3f} after {results['global_step']} steps")
