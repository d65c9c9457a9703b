"""Finds out which framework a model_fn is written in, by capturing it."""

import sys
from collections.abc import Callable

from estimator_api.capture.jax_step import JaxStep
from estimator_api.capture.steps import BoundModel, Step
from estimator_api.capture.update_rules import UpdateRules
from estimator_api.loop.inputs import Batch
from estimator_api.loop.messages import describe_failure
from wafer_model.errors import Error

_TITLES = {"jax": "JAX", "tensorflow": "TensorFlow"}


class Capturer:
    """Makes the steps of one model_fn. Once a framework has worked, it is the only one tried."""

    def __init__(self, framework: str | None, seed: int) -> None:
        self._framework, self._seed = framework, seed

    def capture(
        self,
        model: BoundModel,
        batch: Batch,
        mode: str,
        rules: UpdateRules,
        likely_tensorflow: bool,
    ) -> Step:
        order = ["tensorflow", "jax"] if likely_tensorflow else ["jax", "tensorflow"]
        failures: dict[str, Exception] = {}
        for framework in [self._framework] if self._framework else order:
            # A model_fn that has not imported TensorFlow by now is not written in it.
            if failures and framework == "tensorflow" and framework not in sys.modules:
                break
            try:
                step = _step_class(framework)(model, batch, mode, self._seed, rules)
            except Exception as error:
                failures[framework] = error
            else:
                self._framework = framework
                step.add_rule_variables()
                return step
        first = next(iter(failures.values()))
        texts = {name: describe_failure("model_fn", error) for name, error in failures.items()}
        if len(set(texts.values())) == 1:
            raise Error(next(iter(texts.values()))) from first
        lines = [f"  as {_TITLES[name]}: {text}" for name, text in texts.items()]
        advice = "Mend the one for its framework, which CSRunConfig(framework=...) can name."
        raise Error("\n".join(["model_fn fails in both frameworks:", *lines, advice])) from first


def _step_class(framework: str) -> Callable[[BoundModel, Batch, str, int, UpdateRules], Step]:
    if framework == "tensorflow":
        from estimator_api.tf.step import TensorFlowStep  # Imports TensorFlow.

        return TensorFlowStep
    return JaxStep
