"""One model_fn for the wafer, a CPU or a GPU, in the manner of TensorFlow's Estimator."""

import importlib
from typing import TYPE_CHECKING, Any

from wafer_model.errors import Error

if TYPE_CHECKING:
    from estimator_api import metrics, sparse
    from estimator_api.cluster.task import is_chief
    from estimator_api.config import CSRunConfig, RunConfig
    from estimator_api.estimator import CerebrasEstimator
    from estimator_api.hooks import (
        CheckpointSaverHook,
        CheckpointSaverListener,
        LoggingTensorHook,
        SessionRunArgs,
        SessionRunHook,
        StopAtStepHook,
    )
    from estimator_api.loop.evaluations import EvalSpec, TrainSpec, train_and_evaluate
    from estimator_api.loop.input_function import InputContext
    from estimator_api.loop.training import NanLossError
    from estimator_api.spec import CSEstimatorSpec, EstimatorSpec, ModeKeys
    from estimator_api.storage.warm_start import WarmStartSettings
    from estimator_api.variables import (
        dropout,
        get_global_step,
        get_variable,
        next_random_key,
        set_variable,
        summary_scalar,
        variable_scope,
    )

__all__ = [
    "CSEstimatorSpec", "CSRunConfig", "CerebrasEstimator", "CheckpointSaverHook",
    "CheckpointSaverListener", "Error", "EstimatorSpec", "EvalSpec", "InputContext",
    "LoggingTensorHook", "ModeKeys", "NanLossError", "RunConfig", "SessionRunArgs",
    "SessionRunHook", "StopAtStepHook", "TrainSpec", "WarmStartSettings", "dropout",
    "get_global_step", "get_variable", "is_chief", "metrics", "next_random_key", "set_variable",
    "sparse", "summary_scalar", "train_and_evaluate", "variable_scope",
]  # fmt: skip

# Imported on first use, so that the launchers start without JAX.
_EXPORTS = {
    "cluster.task": ("is_chief",),
    "config": ("CSRunConfig", "RunConfig"),
    "estimator": ("CerebrasEstimator",),
    "hooks": (
        "CheckpointSaverHook",
        "CheckpointSaverListener",
        "LoggingTensorHook",
        "SessionRunArgs",
        "SessionRunHook",
        "StopAtStepHook",
    ),
    "loop.evaluations": ("EvalSpec", "TrainSpec", "train_and_evaluate"),
    "loop.input_function": ("InputContext",),
    "spec": ("CSEstimatorSpec", "EstimatorSpec", "ModeKeys"),
    "loop.training": ("NanLossError",),
    "variables": (
        "dropout",
        "get_global_step",
        "get_variable",
        "next_random_key",
        "set_variable",
        "summary_scalar",
        "variable_scope",
    ),
    "storage.warm_start": ("WarmStartSettings",),
}


def __getattr__(name: str) -> Any:
    if name in ("metrics", "sparse"):
        return importlib.import_module(f"estimator_api.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"estimator_api.{module}"), name)
    raise AttributeError(f"module 'estimator_api' has no attribute {name!r}")
