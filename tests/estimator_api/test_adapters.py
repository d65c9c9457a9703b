"""Flax, Keras, ONNX and PyTorch models trained on the wafer model, against their own libraries."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest

from estimator_api import EstimatorSpec, ModeKeys, adapters
from frontends.trees import named_leaves

RANDOM = np.random.default_rng(0)
BATCHES = [(RANDOM.normal(size=(7, 5)).astype("f"), RANDOM.integers(3, size=7)) for _ in range(20)]
OPTIMIZER = optax.sgd(0.05, momentum=0.9)


def loss_of(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def train(small, logits_of):
    def model_fn(features, labels, mode):
        loss = loss_of(logits_of(features, mode == ModeKeys.TRAIN), labels)
        return EstimatorSpec(mode, loss=loss, train_op=OPTIMIZER)

    estimator = small.estimator(model_fn=model_fn, cs_ip="local").train(lambda: BATCHES)
    assert not estimator.programs["train"].report["host_ops"]
    return estimator


def test_flax_nnx(small, assert_matches):
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    parts = (
        nnx.Linear(5, 11, rngs=rngs),
        nnx.tanh,
        nnx.BatchNorm(11, rngs=rngs),
        nnx.Linear(11, 3, rngs=rngs),
    )
    module = nnx.Sequential(*parts)
    estimator = train(small, lambda x, training: adapters.apply_flax(module, x))

    @nnx.jit
    def step(module, optimizer, x, y):
        optimizer.update(module, nnx.grad(lambda module: loss_of(module(x), y))(module))

    optimizer = nnx.Optimizer(module, OPTIMIZER, wrt=nnx.Param)
    for batch in BATCHES:
        step(module, optimizer, *batch)
    assert_matches(estimator, named_leaves(nnx.to_pure_dict(nnx.state(module))))


@pytest.mark.slow
def test_flax_linen_keeps_statistics_and_draws_new_masks(small):
    nn = pytest.importorskip("flax.linen")
    module = nn.Sequential(
        [nn.Dropout(0.5, deterministic=False), nn.BatchNorm(False, momentum=0.0)]
    )

    def model_fn(features, mode):
        return EstimatorSpec(
            mode, loss=adapters.apply_flax(module, features).sum(), train_op=OPTIMIZER
        )

    estimator, ones = small.estimator(model_fn=model_fn), [np.ones((1, 40), "f")]
    first, second = (
        estimator.train(lambda: ones).get_variable_value("batch_stats/layers_1/mean")
        for _ in range(2)
    )
    assert set(first) == set(second) == {0, 2} and not np.array_equal(first, second)


def test_keras(small, assert_matches):
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((5,)), layers.Dense(11, "tanh"), layers.BatchNormalization(), layers.Dense(3)]
    )
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def model_fn(features, labels, mode):
        loss = cross_entropy(labels, adapters.apply_keras(model, features, training=True))
        train_op = tf.compat.v1.train.MomentumOptimizer(0.05, 0.9).minimize(loss)
        return EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = small.estimator(model_fn=model_fn, cs_ip="local").train(lambda: BATCHES)
    model.compile(keras.optimizers.SGD(0.05, 0.9), cross_entropy)
    for batch in BATCHES:
        model.train_on_batch(*batch)
    assert_matches(estimator, {weight.path: weight.numpy() for weight in model.weights})


KERAS_ON_JAX = """
import sys, keras, numpy as np, optax, waferc
from estimator_api import CerebrasEstimator, CSRunConfig, EstimatorSpec, adapters

layers, x = keras.layers, np.random.default_rng(0).normal(size=(7, 5)).astype("f")
parts = [keras.Input((5,), name="x"), layers.BatchNormalization(), layers.Dense(3)]
model = keras.Sequential(parts)
found = waferc.compile(model, dims={"batch": 7}).run({"x": x})["output"]
np.testing.assert_allclose(found, model(x), atol=1e-5)

def model_fn(features, mode):
    loss = (adapters.apply_keras(model, features, training=True) ** 2).mean()
    return EstimatorSpec(mode, loss=loss, train_op=optax.sgd(0.1))

estimator = CerebrasEstimator(model_fn, sys.argv[1], config=CSRunConfig("local")).train(lambda: [x])
model.compile(keras.optimizers.SGD(0.1), "mse")
model.train_on_batch(x, np.zeros((7, 3)))
for weight in model.weights:
    np.testing.assert_allclose(estimator.get_variable_value(weight.path), weight.numpy(), atol=1e-5)
"""


@pytest.mark.slow
def test_keras_on_jax(tmp_path, monkeypatch):
    pytest.importorskip("keras")
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    command = [sys.executable, "-c", KERAS_ON_JAX, tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, check=False)
    assert output.returncode == 0, output.stderr


def test_onnx(small, assert_matches, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["" : 11]>
        net (float[N, 5] x) => (float[N, 3] y) {
            a = Gemm<transB = 1>(x, first, shift)
            b = Tanh(a)
            c = BatchNormalization<momentum = 0.8>(b, scale, bias, mean, variance)
            y = MatMul(c, last)
        }""")
    shapes = {"first": (11, 5), "last": (11, 3)} | dict.fromkeys(
        ["shift", "scale", "bias", "mean", "variance"], 11
    )
    weights = {name: RANDOM.normal(0, 0.5, shape).astype("f") for name, shape in shapes.items()}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in weights.items()
    )
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, size_threshold=0)
    estimator = train(
        small,
        lambda x, training: adapters.apply_onnx(tmp_path / "net.onnx", x, training, "(?!shift)")[
            "y"
        ],
    )

    fixed = {name: weights.pop(name) for name in ("shift", "mean", "variance")}

    def loss(w, x, y):
        hidden = jnp.tanh(x @ w["first"].T + fixed["shift"])
        moments = {"mean": hidden.mean(0), "variance": hidden.var(0)}
        normal = (hidden - moments["mean"]) / jnp.sqrt(moments["variance"] + 1e-5)
        return loss_of((normal * w["scale"] + w["bias"]) @ w["last"], y), moments

    slots, gradient = OPTIMIZER.init(weights), jax.jit(jax.grad(loss, has_aux=True))
    for batch in BATCHES:
        gradients, moments = gradient(weights, *batch)
        changes, slots = OPTIMIZER.update(gradients, slots)
        weights = optax.apply_updates(weights, changes)
        fixed |= {name: 0.8 * fixed[name] + 0.2 * value for name, value in moments.items()}
    assert_matches(estimator, weights | fixed)


def test_pytorch(small, assert_matches):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn = torch.nn
    features = nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 4, 2), nn.Tanh(), nn.BatchNorm1d(4)
    module = nn.Sequential(*features, nn.Flatten(), nn.Linear(16, 3))
    module[5].bias.requires_grad = False
    estimator = train(small, lambda x, training: adapters.apply_torch(module, x, training=training))
    optimizer = torch.optim.SGD(module.parameters(), 0.05, 0.9)
    for x, y in BATCHES:
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
    assert_matches(estimator, {n: x.numpy() for n, x in module.state_dict().items() if x.ndim})
