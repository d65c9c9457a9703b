"""What `tf.estimator` is, with TensorFlow's order of arguments where ours differs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import estimator_api
from estimator_api import (
    CheckpointSaverHook,
    CheckpointSaverListener,
    EstimatorSpec,
    EvalSpec,
    LoggingTensorHook,
    ModeKeys,
    RunConfig,
    SessionRunArgs,
    SessionRunHook,
    StopAtStepHook,
    TrainSpec,
    train_and_evaluate,
)
from estimator_api import NanLossError as NanLossDuringTrainingError
from estimator_api.compat import export, inputs
from estimator_api.hooks import SessionRunContext, SessionRunValues
from frontends.extras import require
from wafer_model.errors import Error

__all__ = [
    "CheckpointSaverHook", "CheckpointSaverListener", "Estimator", "EstimatorSpec", "EvalSpec",
    "LoggingTensorHook", "ModeKeys", "NanLossDuringTrainingError", "RunConfig", "SessionRunArgs",
    "SessionRunContext", "SessionRunHook", "SessionRunValues", "StopAtStepHook", "TrainSpec",
    "WarmStartSettings", "export", "inputs", "train_and_evaluate",
]  # fmt: skip

_STILL_IN_TENSORFLOW = (
    "FeedFnHook", "FinalOpsHook", "GlobalStepWaiterHook", "NanTensorHook", "SecondOrStepTimer",
    "StepCounterHook", "SummarySaverHook",
)  # fmt: skip


class Estimator(estimator_api.CerebrasEstimator):
    def __init__(
        self,
        model_fn: Callable[..., EstimatorSpec],
        model_dir: Any = None,
        config: RunConfig | None = None,
        params: Any = None,
        warm_start_from: Any = None,
    ) -> None:
        super().__init__(model_fn, model_dir, None, config, params, warm_start_from)


class WarmStartSettings(estimator_api.WarmStartSettings):
    """As in TensorFlow, a list of patterns also matches the optimizer's slots and the step."""

    def __init__(
        self,
        ckpt_to_initialize_from: Any,
        vars_to_warm_start: str | Sequence[str] | None = ".*",
        var_name_to_vocab_info: Mapping[str, Any] | None = None,
        var_name_to_prev_var_name: Mapping[str, str] | None = None,
    ) -> None:
        if var_name_to_vocab_info:
            raise Error(
                "WarmStartSettings: var_name_to_vocab_info is not supported. Reorder the rows "
                "yourself, and pass a dict of arrays as warm_start_from."
            )
        listed = isinstance(vars_to_warm_start, list | tuple)
        super().__init__(
            ckpt_to_initialize_from, vars_to_warm_start, var_name_to_prev_var_name, listed
        )


def __getattr__(name: str) -> Any:
    if name in _STILL_IN_TENSORFLOW:
        return getattr(require("tensorflow").compat.v1.train, name)
    raise AttributeError(
        f"waferc does not supply tf.estimator.{name}. It runs an Estimator that has a model_fn of "
        "your own; see docs/using/porting.md."
    )
