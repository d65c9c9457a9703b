"""Precision, execution mode and replicas: the words that users write, as the compiler's options."""

import math
from collections.abc import Mapping
from typing import Any

import pydantic

from estimator_api.loop.messages import log
from estimator_api.params import checked
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word, closest

PRECISIONS = {"fp32": "fp32", "float32": "fp32", "mixed": "mixed"}
HALVES = {
    "fp16": "fp16", "float16": "fp16", "bfloat16": "bfloat16", "bf16": "bfloat16",
    "cbfloat16": "cbfloat16", "cb16": "cbfloat16",
}  # fmt: skip
EXECUTION_MODES = {
    "auto": "auto", "pipelined": "pipelined", "pipeline": "pipelined", "streaming": "streaming",
    "weight_streaming": "streaming",
}  # fmt: skip


class _Precision(pydantic.BaseModel):
    mixed_precision: bool | None = None
    fp16_type: str | None = None


def read_precision(model: Any) -> dict[str, str]:
    """`precision` and `half`, as far as the `model` section of params gives them."""
    if not isinstance(model, Mapping):
        return {}
    place, known = getattr(model, "place", "model"), _Precision.model_fields
    # The section's other keys are the user's. One close to ours stays, to be refused.
    ours = {key: value for key, value in model.items() if closest(key, known, cutoff=0.85)}
    found, options = checked(_Precision, ours, place), {}
    if found.mixed_precision is not None:
        options["precision"] = "mixed" if found.mixed_precision else "fp32"
    if found.fp16_type is not None:
        options["half"] = chosen_word(found.fp16_type, HALVES, f"{place}: fp16_type")
    return options


def read_replicas(value: Any) -> int | str:
    word = str(value).strip().lower()
    if word == "auto":
        return word
    if not (word.isascii() and word.isdigit() and int(word) > 0):
        raise Error(f"replicas: {value!r} is no count. Give a whole number of 1 or more, or auto.")
    return int(word)


def replicas_for(replicas: int | str, batch_size: int, first_batch: bool) -> int | str:
    """A later batch, such as a short last one, runs on as many replicas as can share it."""
    if isinstance(replicas, str) or batch_size % replicas == 0:
        return replicas
    if first_batch:
        raise Error(
            f"replicas: {replicas} replicas cannot share a batch of {batch_size}. Make batch_size "
            f"a multiple of {replicas}, or give replicas a divisor of {batch_size}, or auto."
        )
    fewer = math.gcd(replicas, batch_size)
    log.info("Batches of %d run on %d of the %d replicas", batch_size, fewer, replicas)
    return fewer
