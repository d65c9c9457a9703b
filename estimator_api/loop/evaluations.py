"""Training that evaluates its checkpoints as they are written."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from estimator_api.hooks import CheckpointSaverListener
from estimator_api.loop.messages import log


class TrainSpec(NamedTuple):
    input_fn: Callable[..., Any]
    max_steps: int | None = None
    hooks: Sequence[Any] | None = None
    saving_listeners: Sequence[Any] | None = None


class EvalSpec(NamedTuple):
    input_fn: Callable[..., Any]
    steps: int | None = 100
    name: str | None = None
    hooks: Sequence[Any] | None = None
    exporters: Any = None
    # As in TensorFlow, only an evaluator in a process of its own would wait for this.
    start_delay_secs: float = 120
    throttle_secs: float | None = 600


class _Evaluator(CheckpointSaverListener):
    def __init__(self, estimator: Any, spec: EvalSpec) -> None:
        self._estimator, self._spec, self._started = estimator, spec, -math.inf
        self.results: dict[str, Any] | None = None

    def after_save(self, session: Any, global_step_value: int) -> None:
        if time.monotonic() - self._started >= (self._spec.throttle_secs or 0):
            self._evaluate()

    def end(self, session: Any, global_step_value: int) -> None:
        if self.results is None or self.results["global_step"] != global_step_value:
            self._evaluate()

    def _evaluate(self) -> None:
        spec, self._started = self._spec, time.monotonic()
        self.results = self._estimator.evaluate(
            spec.input_fn, spec.steps, spec.hooks, name=spec.name
        )


def train_and_evaluate(
    estimator: Any, train_spec: TrainSpec, eval_spec: EvalSpec
) -> tuple[dict[str, Any] | None, list[Any]]:
    """Evaluates the last checkpoint, and others at most once in `throttle_secs`.

    Gives the last results, or None if nothing was left to train, and an empty list of exports.
    """
    if eval_spec.exporters:
        log.warning("EvalSpec: exporters are not run. Call export_artifact after training.")
    evaluator = _Evaluator(estimator, eval_spec)
    estimator.train(
        train_spec.input_fn,
        train_spec.hooks,
        max_steps=train_spec.max_steps,
        saving_listeners=[*(train_spec.saving_listeners or ()), evaluator],
    )
    return evaluator.results, []
