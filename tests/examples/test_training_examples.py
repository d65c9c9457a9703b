"""The training examples on the wafer model, against their frameworks' own training."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from estimator_api import CerebrasEstimator, CSRunConfig
from estimator_api.params import read_params
from frontends.trees import named_leaves
from tests.comparisons import assert_matches

EXAMPLES = Path(__file__).parents[2] / "examples"
RATE = 0.01
# 20 steps of a smooth variant, and one step of the real model, whose momentum is its gradient.
VARIANTS = pytest.mark.parametrize("steps", [20, pytest.param(1, marks=pytest.mark.slow)])


def example(name):
    return runpy.run_path(str(EXAMPLES / name / "model.py"))


def settings(name, **changes):
    return (
        read_params(EXAMPLES / name / "configs" / "params.yaml")["model"] | {"dropout": 0} | changes
    )


def digits(steps, *shape):
    random = np.random.default_rng(0)
    return [(random.random((5, *shape), "f"), random.integers(10, size=5)) for _ in range(steps)]


def train(name, model, weights, batches, folder):
    params = {"model": model, "optimizer": {"optimizer_type": "momentum", "learning_rate": RATE}}
    config = CSRunConfig("local")
    estimator = CerebrasEstimator(example(name)["model_fn"], folder, None, config, params, weights)
    estimator.train(lambda: batches)
    assert not estimator.programs["train"].report["host_ops"]
    return estimator


def assert_matches_optax(estimator, logits_of, weights, batches):
    def loss(weights, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(logits_of(weights, x), y).mean()

    optimizer = optax.sgd(RATE, 0.9)

    @jax.jit
    def step(weights, slots, x, y):
        changes, slots = optimizer.update(jax.grad(loss)(weights, x, y), slots)
        return optax.apply_updates(weights, changes), slots

    slots = optimizer.init(weights)
    for batch in batches:
        weights, slots = step(weights, slots, *batch)
    momenta = named_leaves(slots[0].trace, "optimizer/momentum/trace")
    assert_matches(estimator, named_leaves(weights) | momenta)


def assert_matches_keras(estimator, model, batches):
    import keras

    optimizer = keras.optimizers.SGD(RATE, 0.9)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for batch in batches:
        model.train_on_batch(*batch)
    pairs = zip(model.trainable_weights, optimizer.momentums)
    momenta = {f"optimizer/momentum/{w.path}": m.numpy() / -RATE for w, m in pairs}
    assert_matches(estimator, {w.path: w.numpy() for w in model.weights} | momenta)


@VARIANTS
def test_fc_mnist_matches_optax(steps, tmp_path):
    activation, random = "tanh" if steps > 1 else "relu", np.random.default_rng(1)
    sizes = {"hidden1": (784, 500), "hidden2": (500, 300), "logits": (300, 10)}
    weights = {
        layer: {
            "kernel": random.normal(0, 0.05, shape).astype("f"),
            "bias": np.zeros(shape[1], "f"),
        }
        for layer, shape in sizes.items()
    }

    def logits_of(weights, x):
        for layer in sizes:
            x = x @ weights[layer]["kernel"] + weights[layer]["bias"]
            x = x if layer == "logits" else getattr(jax.nn, activation)(x)
        return x

    model, batches = settings("fc_mnist", activation_fn=activation), digits(steps, 784)
    estimator = train("fc_mnist", model, named_leaves(weights), batches, tmp_path)
    assert_matches_optax(estimator, logits_of, weights, batches)


@VARIANTS
@pytest.mark.slow
def test_fc_mnist_in_tensorflow_matches_keras(steps, tmp_path):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    activation, dense, x = "tanh" if steps > 1 else "relu", keras.layers.Dense, keras.Input((784,))
    hidden = dense(300, activation, name="hidden2")(dense(500, activation, name="hidden1")(x))
    model, batches = keras.Model(x, dense(10, name="logits")(hidden)), digits(steps, 784)
    weights = {weight.path: weight.numpy() for weight in model.weights}
    named = [({"image": x}, y) for x, y in batches]
    estimator = train(
        "fc_mnist_tf", settings("fc_mnist_tf", activation_fn=activation), weights, named, tmp_path
    )
    assert_matches_keras(estimator, model, batches)


@VARIANTS
def test_cnn_matches_keras(steps, tmp_path):
    pytest.importorskip("keras").utils.set_random_seed(0)
    smooth = {"activation_fn": "tanh", "pooling": "average"} if steps > 1 else {}
    chosen, batches = settings("cnn_batch_norm", **smooth), digits(steps, 28, 28, 1)
    model = example("cnn_batch_norm")["network"](chosen)
    model.build((5, 28, 28, 1))
    weights = {weight.path: weight.numpy() for weight in model.weights}
    assert any("moving_variance" in name for name in weights)
    assert_matches_keras(
        train("cnn_batch_norm", chosen, weights, batches, tmp_path), model, batches
    )


@pytest.mark.slow
@pytest.mark.parametrize("layers", [1, 2])
def test_transformer_matches_optax(layers, tmp_path):
    pytest.importorskip("flax")
    chosen = settings("transformer_lm", layers=layers)
    module = example("transformer_lm")["Transformer"](**chosen)
    batches = [
        (x[:, :-1], x[:, 1:]) for x in np.random.default_rng(0).integers(256, size=(20, 3, 10))
    ]
    weights = jax.jit(module.init)(jax.random.key(0), batches[0][0])
    estimator = train("transformer_lm", chosen, named_leaves(weights), batches, tmp_path)
    assert_matches_optax(estimator, module.apply, weights, batches)


def accuracy_of(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    output = subprocess.run(command, capture_output=True, text=True, check=False)
    assert output.returncode == 0, output.stderr
    return float(re.search(r"accuracy ([\d.]+)", output.stdout)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "needs", "least"),
    [
        ("fc_mnist", "mlxtend", 0.93),
        ("fc_mnist_tf", "tensorflow", 0.93),
        ("cnn_batch_norm", "tensorflow", 0.93),
        ("transformer_lm", "flax", 0.3),
    ],
)
def test_a_run_script_learns_on_the_wafer(name, needs, least, tmp_path):
    pytest.importorskip(needs)
    assert (
        accuracy_of(f"{name}/run.py", "-m", "train_and_eval", "--cs_ip=local", "-o", tmp_path)
        >= least
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("fc_mnist", 0.9), ("distilbert", 0.85)])
def test_a_pytorch_script_learns_on_the_wafer(name, least, tmp_path):
    pytest.importorskip("transformers")
    assert accuracy_of(f"pytorch/{name}.py", "--model_dir", tmp_path) >= least


@pytest.mark.slow
def test_a_streamed_gpt_learns_a_text(tmp_path):
    pytest.importorskip("transformers")
    command = [sys.executable, EXAMPLES / "pytorch/gpt.py", "--steps=60", "--model_dir", tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    losses = [float(x) for x in re.findall(r"held-out loss ([\d.]+)", output)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 3
    assert int(re.search(r"micro-batches of (\d+)", output)[1]) < 16


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flax_module", "keras_model", "onnx_file", "torch_module"])
def test_an_adapter_example_learns(name):
    pytest.importorskip(name.partition("_")[0])
    assert accuracy_of(f"adapters/{name}.py") >= 0.85
