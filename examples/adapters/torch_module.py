"""Fine-tunes a PyTorch module on the wafer model."""

import jax
import torch  # pyright: ignore[reportMissingImports]
from digits import classifier_spec, train_and_evaluate

from estimator_api import EstimatorSpec, ModeKeys
from estimator_api.adapters import apply_torch

torch.manual_seed(0)
MODULE = torch.nn.Sequential(
    torch.nn.Linear(784, 64), torch.nn.BatchNorm1d(64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
)


def model_fn(features: jax.Array, labels: jax.Array, mode: str) -> EstimatorSpec:
    logits = apply_torch(MODULE, features, training=mode == ModeKeys.TRAIN)
    return classifier_spec(mode, logits, labels)


if __name__ == "__main__":
    train_and_evaluate(model_fn)
