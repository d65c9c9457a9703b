"""A small JAX model with its data, and the check that the design calls a match."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from estimator_api import (
    CerebrasEstimator,
    CSRunConfig,
    EstimatorSpec,
    ModeKeys,
    dropout,
    get_variable,
    metrics,
    set_variable,
    summary_scalar,
)


def small_model(features, labels, mode, params):
    hidden = jnp.tanh(features @ get_variable("w1", (5, 11)) + get_variable("b1", (11,)))
    mean = get_variable("mean", (11,), trainable=False)
    set_variable("mean", 0.9 * mean + 0.1 * hidden.mean(0))
    hidden = dropout(hidden, params.get("dropout", 0), mode == ModeKeys.TRAIN)
    logits = hidden @ get_variable("w2", (11, 3))
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, {"logits": logits, "classes": logits.argmax(-1)})
    summary_scalar("largest", logits.max())
    return EstimatorSpec(
        mode,
        loss=optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(),
        train_op=optax.adam(params.get("lr", 0.01)),
        eval_metric_ops={"accuracy": metrics.accuracy(labels, logits.argmax(-1))},
    )


@pytest.fixture
def small(tmp_path):
    """59 samples in batches of 7, so the last batch is short."""
    random = np.random.default_rng(0)
    x, y = random.standard_normal((59, 5)).astype(np.float32), random.integers(3, size=59)
    batches = [(x[at : at + 7], y[at : at + 7]) for at in range(0, 59, 7)]

    def estimator(name="m", model_fn=small_model, params=None, warm=None, **config):
        config = CSRunConfig(cs_config={"target": "40x40"}, **config)
        return CerebrasEstimator(model_fn, tmp_path / name, tmp_path / "cs", config, params, warm)

    def weights(estimator):
        return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}

    def logits(estimator):
        w = weights(estimator)
        return np.tanh(x @ w["w1"] + w["b1"]) @ w["w2"]

    return SimpleNamespace(
        x=x, y=y, batches=batches, input_fn=lambda: batches, model_fn=small_model,
        estimator=estimator, weights=weights, logits=logits,
    )  # fmt: skip


@pytest.fixture(params=[None, "local"], ids=["host", "wafer"])
def cs_ip(request):
    return request.param


@pytest.fixture
def assert_matches():
    # Scripts import this file too, and they cannot see `tests`.
    from tests import comparisons

    return comparisons.assert_matches
