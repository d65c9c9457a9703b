"""The fast engine beside hand-written JAX and onnxruntime, and the estimator's loop beside both."""

import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax

import waferc
from benchmarks import fc_mnist, plain_jax
from benchmarks.arguments import case_parser
from benchmarks.onnx_networks import TOLERANCE, network
from benchmarks.random_graphs import relative_error
from estimator_api import CerebrasEstimator, CSRunConfig, EstimatorSpec, get_variable
from examples.fc_mnist.data import train_input_fn

LIMITS = {"plain JAX": 1.25, "bare steps": 1.15}
BESIDE_ONNXRUNTIME = {"resnet50": 1.6, "minilm": 1.1}
ROUNDS, SECONDS_A_TURN, LOOP_STEPS = 15, 0.25, 300
# onnxruntime's threads spin for a while after a run, which would slow the next runner.
PAUSE = 0.05

# Each takes one step from NumPy inputs to NumPy outputs. "waferc" comes first.
Runners = Mapping[str, Callable[[], Any]]
# Seconds a step, round by round.
Times = dict[str, list[float]]


def _turn(run: Callable[[], Any]) -> float:
    time.sleep(PAUSE)
    run()
    start, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < SECONDS_A_TURN:
        run()
        steps += 1
    return seconds / steps


def race(runners: Runners) -> Times:
    """They take turns, so that a busy spell of the machine falls on all."""
    ours, *others = (run() for run in runners.values())
    if (error := max(relative_error(ours, theirs) for theirs in others)) > TOLERANCE:
        sys.exit(f"The results differ by {error:.1e}, so their times cannot be compared.")
    rounds = [[_turn(run) for run in runners.values()] for _ in range(ROUNDS)]
    return dict(zip(runners, map(list, zip(*rounds))))


def _first_output(program: waferc.Program, feeds: Mapping[str, Any]) -> Callable[[], np.ndarray]:
    return lambda: next(iter(program.run(feeds).values()))


def _fc_mnist(folder: str) -> tuple[waferc.Program, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The training step, its first weights, and a batch."""
    program = fc_mnist.estimator(folder).compile(train_input_fn)
    state = program.get_state()
    weights = {name: x for name, x in state.items() if name.startswith(("hidden", "logits"))}
    x, labels = next(train_input_fn(fc_mnist.PARAMS))
    return program, weights, {"features": x, "labels": labels.astype(np.int32)}


def fc_inference(folder: str) -> Runners:
    _, weights, feeds = _fc_mnist(folder)
    x, plain, held = feeds["features"], jax.jit(plain_jax.mlp), jax.device_put(weights)
    program = waferc.compile(lambda x: plain_jax.mlp(weights, x), example_inputs=(x,))
    return {
        "waferc": _first_output(program, {"x": x}),
        "plain JAX": lambda: np.array(plain(held, x)),
    }


def fc_training(folder: str) -> Runners:
    program, weights, feeds = _fc_mnist(folder)
    seed, keep = program.get_state()["random_seed"], 1 - fc_mnist.PARAMS["model"]["dropout"]

    def logits(weights: plain_jax.Weights, x: jax.Array, step: jax.Array) -> jax.Array:
        def drop(x: jax.Array, layer: int) -> jax.Array:
            key = jax.random.fold_in(np.array([seed, layer], np.uint32), step)
            return jnp.where(jax.random.bernoulli(key, keep, x.shape), x / keep, 0)

        return plain_jax.mlp(weights, x, drop)

    plain = plain_jax.trainer(logits, weights, optax.adam(1e-3))
    return {"waferc": _first_output(program, feeds), "plain JAX": lambda: plain(*feeds.values())}


def cnn_training(folder: str) -> Runners:
    rng, optimizer = np.random.default_rng(0), optax.sgd(0.01, momentum=0.9)
    weights = {
        name: rng.normal(name.startswith("scale"), 0.05, shape).astype(np.float32)
        for name, shape in plain_jax.CNN_SHAPES.items()
    }
    feeds = {
        "features": rng.standard_normal((64, 28, 28, 1), np.float32),
        "labels": rng.integers(0, 10, 64, np.int32),
    }

    def model_fn(features: Any, labels: Any, mode: str) -> EstimatorSpec:
        held = {name: get_variable(name, x.shape, lambda *_, x=x: x) for name, x in weights.items()}
        loss = plain_jax.cross_entropy(plain_jax.cnn(held, features), labels)
        return EstimatorSpec(mode, loss=loss, train_op=optimizer)

    estimator = CerebrasEstimator(model_fn, folder, config=CSRunConfig("local"))
    program = estimator.compile(lambda: [tuple(feeds.values())])
    plain = plain_jax.trainer(lambda w, x, _: plain_jax.cnn(w, x), weights, optimizer)
    return {"waferc": _first_output(program, feeds), "plain JAX": lambda: plain(*feeds.values())}


def _real_network(name: str) -> Runners:
    model, dims, (feeds, _) = network(name)
    weights = jax.device_put(getattr(plain_jax, f"{name}_weights")(model))
    plain = jax.jit(getattr(plain_jax, name))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return {
        "waferc": _first_output(waferc.compile(model, dims=dims), feeds),
        "plain JAX": lambda: np.array(plain(weights, *feeds.values())),
        "onnxruntime": lambda: session.run(None, feeds)[0],
    }


def estimator_loop(folder: str) -> Times:
    """`train`, with its input, summaries and log, beside the same step on one ready batch."""
    bare, times = fc_training(folder)["waferc"], {"waferc": [], "bare steps": []}
    for _ in range(ROUNDS // 2):
        stopwatch = fc_mnist.Stopwatch()
        estimator = fc_mnist.estimator(tempfile.mkdtemp(dir=folder), folder)
        estimator.train(train_input_fn, [stopwatch], fc_mnist.WARM_UP_STEPS + LOOP_STEPS)
        times["waferc"].append(1 / stopwatch.steps_per_second)
        times["bare steps"].append(statistics.mean(_turn(bare) for _ in range(4)))
    return times


CASES: dict[str, Callable[[str], Times]] = {
    "fc_inference": lambda folder: race(fc_inference(folder)),
    "fc_training": lambda folder: race(fc_training(folder)),
    "cnn_training": lambda folder: race(cnn_training(folder)),
    "resnet50": lambda _: race(_real_network("resnet50")),
    "minilm": lambda _: race(_real_network("minilm")),
    "estimator_loop": estimator_loop,
}


def main() -> None:
    names = case_parser(__doc__, CASES).parse_args().names
    logging.disable(logging.INFO)
    print("| Case | waferc | Peer | Its time | Ratio | Middle half | Goal |")
    print("|---|--:|---|--:|--:|--:|--:|")
    missed = False
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            times = CASES[name](folder)
        ours = times.pop("waferc")
        for peer, theirs in times.items():
            low, ratio, high = statistics.quantiles(np.divide(ours, theirs))
            limit = BESIDE_ONNXRUNTIME[name] if peer == "onnxruntime" else LIMITS[peer]
            print(
                f"| {name} | {statistics.median(ours) * 1e3:.3g} ms | {peer} "
                f"| {statistics.median(theirs) * 1e3:.3g} ms | {ratio:.2f} "
                f"| {low:.2f} to {high:.2f} | {limit} |",
                flush=True,
            )
            missed |= ratio > limit
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
