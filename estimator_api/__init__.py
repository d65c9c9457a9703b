"""One model_fn for the wafer, a CPU or a GPU, in the manner of TensorFlow's Estimator."""

from estimator_api import metrics, sparse
from estimator_api.config import CSRunConfig, RunConfig
from estimator_api.estimator import CerebrasEstimator
from estimator_api.hooks import (
    CheckpointSaverListener,
    LoggingTensorHook,
    SessionRunArgs,
    SessionRunHook,
    StopAtStepHook,
)
from estimator_api.spec import CSEstimatorSpec, EstimatorSpec, ModeKeys
from estimator_api.training import NanLossError
from estimator_api.variables import (
    dropout,
    get_global_step,
    get_variable,
    next_random_key,
    set_variable,
    summary_scalar,
    variable_scope,
)
from estimator_api.warm_start import WarmStartSettings
from wafer_model.errors import Error

__all__ = [
    "CSEstimatorSpec", "CSRunConfig", "CerebrasEstimator", "CheckpointSaverListener", "Error",
    "EstimatorSpec", "LoggingTensorHook", "ModeKeys", "NanLossError", "RunConfig",
    "SessionRunArgs", "SessionRunHook", "StopAtStepHook", "WarmStartSettings", "dropout",
    "get_global_step", "get_variable", "metrics", "next_random_key", "set_variable", "sparse",
    "summary_scalar", "variable_scope",
]  # fmt: skip
