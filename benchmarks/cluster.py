"""What a loopback system costs fc_mnist, and what workers gain an input_fn that waits on I/O."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import fc_mnist
from estimator_api import InputContext
from examples.fc_mnist.data import train_input_fn

LEAST_REMOTE_SHARE, LEAST_WORKER_GAIN = 0.7, 3.0
ROUNDS, STEPS = 5, 200
WAIT_SECONDS, WAITING_STEPS = 0.15, 80
REPOSITORY = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def training_rate(cs_ip: str, folder: str, input_fn: Callable[..., Any], steps: int) -> float:
    """Samples a second, on the host's clock."""
    stopwatch = fc_mnist.Stopwatch()
    estimator = fc_mnist.estimator(tempfile.mkdtemp(dir=folder), folder, cs_ip)
    estimator.train(input_fn, [stopwatch], fc_mnist.WARM_UP_STEPS + steps)
    return stopwatch.steps_per_second * fc_mnist.BATCH


def waiting_input(params: dict[str, Any], input_context: InputContext) -> Iterator[Any]:
    """As if each batch of this shard came from slow storage."""
    for number, batch in enumerate(train_input_fn(params)):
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
        [training_rate(cs_ip, folder, train_input_fn, STEPS) for cs_ip in ("local", address)]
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
