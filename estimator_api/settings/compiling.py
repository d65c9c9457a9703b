"""Precision, execution mode and replicas: what params say of them, as the compiler's options."""

import math
from collections.abc import Mapping
from typing import Any

import pydantic

from estimator_api.loop.messages import log
from estimator_api.params import checked
from passes.options import parse_option
from wafer_model.errors import Error
from wafer_model.spelling import closest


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
        options["half"] = parse_option("half", found.fp16_type, f"{place}: fp16_type")
    return options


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
