"""Windows of a text's bytes, and the byte that follows each. The last tenth is held out."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from estimator_api import Error

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


def windows(params: dict[str, Any], held_out: bool) -> np.ndarray:
    path, length = params["text"].get("file"), params["text"]["sequence_length"]
    text = Path(path).read_bytes() if path else "\n".join(topics.values()).encode()
    tokens, split = np.frombuffer(text, np.uint8).astype(np.int32), len(text) * 9 // 10
    part = tokens[split:] if held_out else tokens[:split]
    if len(part) <= length:
        raise Error(f"{path}: too short for sequences of {length} bytes. Give a longer text.")
    return np.lib.stride_tricks.sliding_window_view(part, length + 1)


def train_input_fn(params: dict[str, Any]) -> Batches:
    rows, random = windows(params, held_out=False), np.random.default_rng(0)
    while True:
        batch = rows[random.integers(len(rows), size=params["train_input"]["batch_size"])]
        yield batch[:, :-1], batch[:, 1:]


def eval_input_fn(params: dict[str, Any]) -> Batches:
    rows = windows(params, held_out=True)[:: params["text"]["sequence_length"]]
    size = params["eval_input"]["batch_size"]
    for start in range(0, len(rows), size):
        yield rows[start : start + size, :-1], rows[start : start + size, 1:]
