"""fc_mnist's held-out accuracy on the wafer model: in fp32, in mixed precision, and 80% sparse."""

import argparse
import sys
import tempfile

import numpy as np

from benchmarks.fc_mnist import CONFIGS
from estimator_api import CerebrasEstimator, CSRunConfig
from estimator_api.params import read_params
from examples.fc_mnist.data import eval_input_fn, train_input_fn
from examples.fc_mnist.model import model_fn

# Each variant's params, and how many points it may end below fp32.
VARIANTS = {
    "fp32": ("params.yaml", 0),
    "mixed": ("params_mixed.yaml", 1),
    "GMP 80%": ("params_sparse.yaml", 2),
}


def measure(file: str, cs_ip: str | None) -> tuple[float, float, int | None]:
    """Accuracy and the hidden kernels' zeros in percent, and the estimated cycles of a step."""
    params = read_params(CONFIGS / file)
    with tempfile.TemporaryDirectory() as folder:
        estimator = CerebrasEstimator(model_fn, folder, config=CSRunConfig(cs_ip), params=params)
        estimator.train(train_input_fn, max_steps=params["runconfig"]["max_steps"])
        accuracy = estimator.evaluate(eval_input_fn, use_cs=True)["accuracy"]
        kernels = [estimator.get_variable_value(f"hidden{n}/kernel").ravel() for n in (1, 2)]
    program = estimator.programs.get("train")
    zeros = float(np.mean(np.concatenate(kernels) == 0))
    return 100 * accuracy, 100 * zeros, program and program.report["cycles_per_step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", action="store_true", help="train on the host, always in fp32")
    cs_ip = None if parser.parse_args().host else "local"
    print(f"{'variant':10}{'accuracy':>10}{'zeros':>10}{'estimated cycles a step':>26}")
    accuracies, missed = {}, []
    for name, (file, allowed) in VARIANTS.items():
        accuracies[name], zeros, cycles = measure(file, cs_ip)
        estimate = f"{cycles:,}" if cycles else "-"
        print(f"{name:10}{accuracies[name]:9.1f}%{zeros:9.3f}%{estimate:>26}", flush=True)
        if round(accuracies["fp32"] - accuracies[name], 3) > allowed:
            missed.append(f"{name} is more than {allowed} point(s) below fp32.")
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
