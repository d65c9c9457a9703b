"""The fc_mnist example, as the benchmarks use it."""

import time
from pathlib import Path
from typing import Any

from estimator_api import CerebrasEstimator, CSRunConfig, SessionRunHook
from estimator_api.params import read_params
from examples.fc_mnist.model import model_fn

CONFIGS = Path(__file__).parents[1] / "examples" / "fc_mnist" / "configs"
PARAMS = read_params(CONFIGS / "params.yaml")
BATCH = PARAMS["train_input"]["batch_size"]
WARM_UP_STEPS = 20


def estimator(model_dir: str, cache: str | None = None, cs_ip: str = "local") -> CerebrasEstimator:
    return CerebrasEstimator(model_fn, model_dir, cache, CSRunConfig(cs_ip), PARAMS)


class Stopwatch(SessionRunHook):
    """Leaves out the compile, and the batches that workers read ahead meanwhile."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._times.append(time.perf_counter())

    @property
    def steps_per_second(self) -> float:
        timed = self._times[WARM_UP_STEPS:]
        return (len(timed) - 1) / (timed[-1] - timed[0])
