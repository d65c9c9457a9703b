"""Times validating and compiling fc_mnist's training step for a whole WSE-2."""

import importlib
import logging
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

import waferc
from estimator_api import CerebrasEstimator, CSRunConfig

EXAMPLE = Path(__file__).parents[1] / "examples" / "fc_mnist"
MOST_SECONDS, MOST_GIB = {"validate": 3, "compile": 10}, 2


def main() -> None:
    logging.disable(logging.INFO)
    sys.path.insert(0, str(EXAMPLE))
    model_fn = importlib.import_module("model").model_fn
    params = yaml.safe_load((EXAMPLE / "configs" / "params.yaml").read_text())
    size = params["train_input"]["batch_size"]
    batch = (np.zeros((size, 784), np.float32), np.zeros(size, np.int32))
    # Touching it imports the compiler, which the limits leave out.
    assert waferc.compile
    seconds = {}
    for task, limit in MOST_SECONDS.items():
        with tempfile.TemporaryDirectory() as folder:
            config = CSRunConfig(cs_ip="local")
            estimator = CerebrasEstimator(model_fn, folder, config=config, params=params)
            start = time.perf_counter()
            estimator.compile(lambda params: [batch], validate_only=task == "validate")
            seconds[task] = time.perf_counter() - start
        print(f"fc_mnist training step, {task}: {seconds[task]:.1f} s (limit {limit} s)")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"peak memory: {peak:.2f} GiB (limit {MOST_GIB} GiB)")
    sys.exit(peak > MOST_GIB or any(seconds[task] > MOST_SECONDS[task] for task in seconds))


if __name__ == "__main__":
    main()
