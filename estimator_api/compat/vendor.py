"""The helpers and constants that `cerebras.tf` and `cerebras.pb` had."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from estimator_api.capture.steps import apply
from estimator_api.settings.vendor import Message as Message
from estimator_api.spec import checked_host_call
from estimator_api.storage import checkpoints
from frontends.extras import require

# They only ever go into a Message, so each stands for itself.
AP_DISABLED, AP_ENABLED = "AP_DISABLED", "AP_ENABLED"
TS_DEFAULT, TS_DISABLED, TS_ENABLED = "TS_DEFAULT", "TS_DISABLED", "TS_ENABLED"
T_CB16, T_F16, T_F32 = "T_CB16", "T_F16", "T_F32"

# The vendor's replicas could not give summaries. Ours can, so these have nothing to switch.
cs1_enable_summaries = cs1_disable_summaries = contextlib.nullcontext


def GetWeights(checkpoint_path: str) -> Iterator[tuple[str, np.ndarray]]:
    return iter(checkpoints.locate(checkpoint_path).variables.items())


def validate_host_call(host_call: Any) -> tuple[Any, ...]:
    return checked_host_call(host_call) or ()


def host_call_to_eval_metric_ops(host_call: Any) -> dict[str, Any]:
    found = apply(*host_call[:2])
    return found if isinstance(found, dict) else {f"elem_{at}": x for at, x in enumerate(found)}


def summarize_tensor(x: Any, is_gradient_tensor: bool = False, op_name_if_grad: Any = None) -> None:
    """Records the tensor's norm, where the vendor's recorded every element."""
    if not is_gradient_tensor:
        tf = require("tensorflow")
        tf.compat.v1.summary.scalar("norm", tf.norm(tf.cast(x, tf.float32)))


def summary_layer(x: Any) -> Any:
    summarize_tensor(x)
    return x


def boundary_cast(x: Any, name: str | None = None, back_cast: bool = True) -> Any:
    """Rounds a tensor to 16 bits, as it was between the vendor's kernels."""
    tf = require("tensorflow")
    half = tf.cast(x, tf.float16, name)
    return tf.cast(half, x.dtype) if back_cast else half
