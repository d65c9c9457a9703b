"""Metrics for a JAX model_fn or a host_call, and their totals over many batches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from wafer_model.errors import Error


class Mean(NamedTuple):
    """One batch's share of a mean. The metric is the sum of totals over the sum of counts."""

    total: Any
    count: Any  # pyright: ignore[reportIncompatibleMethodOverride]


def mean(values: Any, weights: Any = None) -> Mean:
    values = jnp.asarray(values, jnp.float32)
    if weights is None:
        return Mean(values.sum(), jnp.float32(values.size))
    weights = jnp.broadcast_to(jnp.asarray(weights, jnp.float32), values.shape)
    return Mean((values * weights).sum(), weights.sum())


def accuracy(labels: Any, predictions: Any, weights: Any = None) -> Mean:
    if jnp.shape(labels) != jnp.shape(predictions):
        raise Error(
            f"accuracy: labels have shape {list(jnp.shape(labels))} and predictions "
            f"{list(jnp.shape(predictions))}. Pass predicted classes, such as logits.argmax(-1)."
        )
    return mean(jnp.equal(labels, predictions), weights)


def metric_outputs(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A number is taken as its batch's mean, and an array as values to average."""
    outputs = {}
    for name, metric in metrics.items():
        if isinstance(metric, tuple) and not isinstance(metric, Mean):
            raise Error(f"metric {name!r} is a tuple. Give metrics.mean(...), or an array.")
        if not isinstance(metric, Mean) and np.ndim(metric) == 0:
            outputs[f"metric/{name}/mean"] = metric
        else:
            total, count = metric if isinstance(metric, Mean) else mean(metric)
            outputs |= {f"metric/{name}/total": total, f"metric/{name}/count": count}
    return outputs


class Totals:
    """Adds up steps' outputs, so that each sample counts once whatever its batch's size."""

    def __init__(self) -> None:
        self._totals: dict[str, Any] = {}
        self._counts: dict[str, Any] = {}

    def add(self, outputs: Mapping[str, Any], batch_size: int) -> None:
        for key, output in outputs.items():
            key = "metric/loss/mean" if key == "loss" else key
            if not key.startswith("metric/"):
                continue
            name, _, part = key.removeprefix("metric/").rpartition("/")
            value = np.asarray(output).astype(np.float64)
            if part == "running":  # TensorFlow's metrics keep their own totals.
                self._totals[name], self._counts[name] = value, 1
            if part in ("mean", "total"):
                weight = batch_size if part == "mean" else 1
                self._totals[name] = self._totals.get(name, 0) + value * weight
            if part in ("mean", "count"):
                count = batch_size if part == "mean" else value
                self._counts[name] = self._counts.get(name, 0) + count

    def results(self) -> dict[str, Any]:
        means = {
            name: total / np.where(self._counts[name] == 0, 1, self._counts[name])
            for name, total in self._totals.items()
        }
        return {name: value.item() if value.size == 1 else value for name, value in means.items()}
