"""What a loopback system costs fc_mnist, and what workers gain an input_fn that waits on I/O."""

import contextlib
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from estimator_api import CerebrasEstimator, CSRunConfig, InputContext, SessionRunHook
from estimator_api.params import read_params

LEAST_REMOTE_SHARE, LEAST_WORKER_GAIN = 0.7, 3.0
ROUNDS, STEPS, WARM_UP_STEPS = 5, 200, 20
WAIT_SECONDS, WAITING_STEPS = 0.15, 80
REPOSITORY = Path(__file__).parents[1]
FC_MNIST = REPOSITORY / "examples" / "fc_mnist"
BIN = Path(sys.executable).parent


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


def training_rate(cs_ip: str, folder: str, input_fn: Callable[..., Any], steps: int) -> float:
    """Samples a second, on the host's clock."""
    params = read_params(FC_MNIST / "configs" / "params.yaml")
    model_fn = runpy.run_path(str(FC_MNIST / "model.py"))["model_fn"]
    stopwatch, model_dir = Stopwatch(), tempfile.mkdtemp(dir=folder)
    estimator = CerebrasEstimator(model_fn, model_dir, folder, CSRunConfig(cs_ip), params)
    estimator.train(input_fn, [stopwatch], WARM_UP_STEPS + steps)
    return stopwatch.steps_per_second * params["train_input"]["batch_size"]


def mnist_input(params: dict[str, Any]) -> Iterator[Any]:
    return runpy.run_path(str(FC_MNIST / "data.py"))["train_input_fn"](params)


def waiting_input(params: dict[str, Any], input_context: InputContext) -> Iterator[Any]:
    """As if each batch of this shard came from slow storage."""
    for number, batch in enumerate(mnist_input(params)):
        if number % input_context.count == input_context.index:
            time.sleep(WAIT_SECONDS)
            yield batch


@contextlib.contextmanager
def loopback_system() -> Iterator[str]:
    command = [BIN / "waferc", "serve", "--port=0"]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def remote_share(address: str, folder: str) -> float:
    """The two take turns, so that a busy spell of the machine falls on both."""
    pairs = [
        [training_rate(cs_ip, folder, mnist_input, STEPS) for cs_ip in ("local", address)]
        for _ in range(ROUNDS)
    ]
    local, remote = (statistics.median(rates) for rates in zip(*pairs))
    shares = sorted(remote / local for local, remote in pairs)
    share = statistics.median(shares)
    print(
        f"fc_mnist: {local:,.0f} samples/s in process, {remote:,.0f} through a loopback system: "
        f"{share:.0%} ({shares[0]:.0%} to {shares[-1]:.0%} by round; goal {LEAST_REMOTE_SHARE:.0%})"
    )
    return share


def worker_gain(address: str, folder: str) -> float:
    def rate_with(workers: int) -> float:
        launcher = [BIN / "csrun_wse", f"--tasks-per-node={workers + 1}"]
        task = [sys.executable, "-m", "benchmarks.cluster", address, folder]
        environment = os.environ | {"CSRUN_CONFIG": str(site)}
        return float(subprocess.check_output([*launcher, *task], cwd=REPOSITORY, env=environment))

    (site := Path(folder, "csrun.yaml")).write_text("scheduler: local\nmemory_per_task_mib: 512")
    one, four = rate_with(1), rate_with(4)
    print(
        f"input_fn that waits {WAIT_SECONDS * 1000:.0f} ms a batch: {one:,.0f} samples/s with one "
        f"worker, {four:,.0f} with four: {four / one:.2f}x (goal {LEAST_WORKER_GAIN:.0f}x)"
    )
    return four / one


def main() -> None:
    if len(sys.argv) == 3:
        # One task of a job that `worker_gain` has started.
        print(training_rate(sys.argv[1], sys.argv[2], waiting_input, WAITING_STEPS))
        return
    with tempfile.TemporaryDirectory() as folder, loopback_system() as address:
        share, gain = remote_share(address, folder), worker_gain(address, folder)
    sys.exit(share < LEAST_REMOTE_SHARE or gain < LEAST_WORKER_GAIN)


if __name__ == "__main__":
    main()
