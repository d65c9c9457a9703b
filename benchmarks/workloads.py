"""The models that the scoreboard and the checks of large tensors compile."""

import importlib
import logging
import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np

import waferc


def mlp(
    widths: Sequence[int], batch: int, seed: int = 0, linear: bool = False
) -> tuple[Any, np.ndarray]:
    """A function with random weights, and an input for it."""
    rng = np.random.default_rng(seed)
    weights = [
        rng.standard_normal(shape, np.float32) * np.float32((2 / shape[0]) ** 0.5)
        for shape in pairwise(widths)
    ]

    def forward(x: Any) -> Any:
        for weight in weights:
            x = x @ weight if linear else jax.nn.relu(x @ weight)
        return x

    return forward, rng.standard_normal((batch, widths[0]), np.float32)


def training_step(example: str, target: Any, **changes: dict[str, Any]) -> waferc.Program:
    """One of examples/, with some entries of its params' sections changed."""
    from estimator_api import CerebrasEstimator, CSRunConfig
    from estimator_api.params import read_params

    model, data = (
        importlib.import_module(f"examples.{example}.{part}") for part in ("model", "data")
    )
    params = read_params(Path(str(model.__file__)).with_name("configs") / "params.yaml")
    for section, entries in changes.items():
        params[section] = params.get(section, {}) | entries
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        estimator = CerebrasEstimator(
            model.model_fn,
            folder,
            config=CSRunConfig("local", cs_config={"target": target}),
            params=params,
        )
        return estimator.compile(data.train_input_fn)
