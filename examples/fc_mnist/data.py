"""Batches of MNIST digits, each a row of 784 pixels."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from estimator_api.mnist import load_mnist

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


def train_input_fn(params: dict[str, Any]) -> Batches:
    """Full batches without end. The shuffle is seeded, so a resumed run sees the same order."""
    settings = params["train_input"]
    images, labels = load_mnist("train", settings.get("data_dir"))
    size, random = min(settings["batch_size"], len(labels)), np.random.default_rng(0)
    while True:
        order = random.permutation(len(labels)) if settings["shuffle"] else np.arange(len(labels))
        for start in range(0, len(labels) - size + 1, size):
            rows = order[start : start + size]
            yield images[rows], labels[rows]


def eval_input_fn(params: dict[str, Any]) -> Batches:
    """Each held-out image once."""
    settings = params["eval_input"]
    images, labels = load_mnist("test", settings.get("data_dir"))
    size = settings["batch_size"]
    for start in range(0, len(labels), size):
        yield images[start : start + size], labels[start : start + size]
