"""How long compiling for a whole WSE-2 and starting up take, and how time and memory grow."""

import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import waferc
from benchmarks.arguments import case_parser
from benchmarks.encoder import encoder
from benchmarks.measuring import alone, peak_gib
from benchmarks.onnx_networks import network

WAFERC = Path(sys.executable).with_name("waferc")
FEW_LAYERS, GROWTH_WIDTH = 4, 256
WARM_STEPS, LONG_RUN_STEPS = 1000, 10_000


class Figure(NamedTuple):
    what: str
    value: float
    unit: str
    limit: float


def _timed(task: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = task(*arguments, **keywords)
    return time.perf_counter() - start, result


def _command_seconds(*arguments: Any) -> float:
    """The middle one of three runs, from the start of the process to its end. The slowest is the
    one that fills the cache."""
    command = [WAFERC, *arguments]
    runs = (_timed(subprocess.run, command, check=True, capture_output=True) for _ in range(3))
    return statistics.median(seconds for seconds, _ in runs)


def _fc_mnist() -> list[Figure]:
    from benchmarks import fc_mnist

    logging.disable(logging.INFO)
    batch = (np.zeros((fc_mnist.BATCH, 784), np.float32), np.zeros(fc_mnist.BATCH, np.int32))
    # Touching it imports the compiler, which the limits leave out.
    assert waferc.compile
    figures = []
    for task, limit in (("validate", 3), ("compile", 10)):
        with tempfile.TemporaryDirectory() as folder:
            compile_step = fc_mnist.estimator(folder).compile
            seconds, _ = _timed(compile_step, lambda: [batch], validate_only=task == "validate")
        figures.append(Figure(f"fc_mnist training step: {task}", seconds, "s", limit))
    return [*figures, Figure("fc_mnist training step: peak memory", peak_gib(), "GiB", 2)]


def _compile_network(name: str, folder: Path) -> list[Figure]:
    model, dims, (feeds, _) = network(name)
    seconds, program = _timed(waferc.compile, model, dims=dims)
    program.save(folder / "artifact")
    np.savez(folder / "in.npz", **feeds)
    return [
        Figure(f"{name}: compile", seconds, "s", 15),
        Figure(f"{name}: peak memory", peak_gib(), "GiB", 4),
    ]


def _network(name: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        yield from alone(_compile_network, name, folder)
        files = folder / "artifact", "--input", folder / "in.npz", "--output", folder / "out.npz"
        yield Figure(f"{name}: `waferc run`, again", _command_seconds("run", *files), "s", 2)


def _compile_encoder(layers: int, width: int, vocabulary: int) -> tuple[float, float]:
    model = encoder(layers, width, vocabulary=vocabulary)
    return _timed(waferc.compile, model)[0], peak_gib()


def _bert_large() -> Iterator[Figure]:
    seconds, peak = alone(_compile_encoder, 24, 1024, 30522)
    yield Figure(f"BERT-large's shape: compile, in {peak:.1f} GiB", seconds, "s", 120)


def _growth() -> Iterator[Figure]:
    sizes = FEW_LAYERS, 10 * FEW_LAYERS
    few, many = (alone(_compile_encoder, layers, GROWTH_WIDTH, 1000) for layers in sizes)
    for what, unit, short, long in zip(("time", "memory"), ("s", "GiB"), few, many):
        label = f"{sizes[0]} to {sizes[1]} encoder layers: {what}, {short:.2g} to {long:.2g} {unit}"
        yield Figure(label, long / short, "x", 12)


def _long_run() -> list[Figure]:
    from benchmarks import fc_mnist
    from estimator_api import SessionRunHook
    from examples.fc_mnist.data import train_input_fn

    pages = {}

    class Gauge(SessionRunHook):
        def after_run(self, run_context: Any, run_values: Any) -> None:
            if (step := run_context.session.global_step) in (WARM_STEPS, LONG_RUN_STEPS):
                pages[step] = int(Path("/proc/self/statm").read_text().split()[1])

    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        fc_mnist.estimator(folder).train(train_input_fn, [Gauge()], LONG_RUN_STEPS)
    label = f"fc_mnist: resident memory at step {LONG_RUN_STEPS:,} against {WARM_STEPS:,}"
    return [Figure(label, pages[LONG_RUN_STEPS] / pages[WARM_STEPS], "x", 1.05)]


CASES: dict[str, Callable[[], Any]] = {
    "help": lambda: [Figure("`waferc --help`", _command_seconds("--help"), "s", 0.5)],
    "fc_mnist": lambda: alone(_fc_mnist),
    "resnet50": lambda: _network("resnet50"),
    "minilm": lambda: _network("minilm"),
    "bert_large": _bert_large,
    "growth": _growth,
    "long_run": lambda: alone(_long_run),
}


def main() -> None:
    names = case_parser(__doc__, CASES).parse_args().names
    print("| Case | Measured | Goal |\n|---|--:|--:|")
    missed = False
    for name in names:
        for what, value, unit, limit in CASES[name]():
            print(f"| {what} | {value:.3g} {unit} | {limit:g} {unit} |", flush=True)
            missed |= value > limit
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
