"""Mixed precision, weight streaming and replicas, as the estimator asks for them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from estimator_api import (
    CerebrasEstimator,
    CSRunConfig,
    Error,
    EstimatorSpec,
    get_variable,
    set_variable,
    sparse,
    variable_scope,
)
from estimator_api.settings.compiling import read_precision
from estimator_api.settings.run_options import read_options


def mlp(features, labels, mode, params):
    x = features
    for number, units in enumerate(params["sizes"]):
        with variable_scope(f"layer{number}"):
            x = x @ get_variable("w", (x.shape[1], units))
            x = jnp.tanh(batch_norm(x) if params.get("norm") else x)
    logits = x @ get_variable("head", (x.shape[1], 3))
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return EstimatorSpec(mode, loss=loss, train_op=optax.sgd(0.02, 0.9))


def batch_norm(x):
    for name, value in (("mean", x.mean(0)), ("variance", x.var(0))):
        set_variable(name, 0.9 * get_variable(name, value.shape, trainable=False) + 0.1 * value)
    normal = (x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-3)
    return normal * get_variable("scale", x.shape[1:], 1.0)


def batches(sizes, width=13):
    random = np.random.default_rng(0)
    made = [
        (random.standard_normal((size, width)).astype(np.float32), random.integers(3, size=size))
        for size in sizes
    ]
    return lambda: made


@pytest.fixture
def make(tmp_path):
    def estimator(name, params, target="40x40", model_fn=mlp, **config):
        config = CSRunConfig(cs_config={"target": target}, **config)
        return CerebrasEstimator(model_fn, tmp_path / name, config=config, params=params)

    return estimator


@pytest.mark.slow
def test_an_mlp_five_times_the_fabric_trains_by_streaming(make, small, assert_matches):
    params, input_fn = {"sizes": [331] * 11}, batches([5] * 20, 331)
    host = make("host", params).train(input_fn)
    wafer = make("wafer", params, "4x4", cs_ip="local").train(input_fn)
    report, expected = wafer.programs["train"].report, small.weights(host)
    weight_bytes = sum(x.nbytes for name, x in expected.items() if name.startswith("layer"))
    assert weight_bytes >= 5 * 4 * 4 * report["target"]["sram_bytes"]
    assert report["mode"] == "streaming"
    assert_matches(wafer, expected)


def test_masks_shorten_a_streamed_step(make, small, assert_matches):
    params, input_fn = {"sizes": [61, 47]}, batches([5] * 4)
    gmp = sparse.GMP(lambda step: 0.9 * (step >= 2))
    wafer = make("wafer", params, "4x4", cs_ip="local", execution_mode="Weight_Streaming")
    dense = wafer.compile(input_fn, sparsifier=gmp).report["cycles_per_step"]
    wafer.train(input_fn, sparsifier=gmp)
    assert wafer.programs["train"].cached
    assert wafer.programs["train"].report["cycles_per_step"] < dense
    expected = small.weights(make("host", params).train(input_fn, sparsifier=gmp))
    assert_matches(wafer, {name: x for name, x in expected.items() if x.dtype != bool})


@pytest.mark.slow
def test_replicas_match_one_replica_with_batch_norm(make, small, assert_matches):
    params, input_fn = {"sizes": [11], "norm": True}, batches([12] * 19 + [10])
    one = make("one", params, cs_ip="local").train(input_fn)
    four = make("four", params, cs_ip="local", replicas=4).train(input_fn)
    assert [each.programs["train"].report["replicas"] for each in (one, four)] == [1, 4]
    assert_matches(four, small.weights(one))
    assert_matches(four, small.weights(make("host", params).train(input_fn)))


def test_a_batch_that_replicas_cannot_share_is_refused(make):
    with pytest.raises(Error, match=r"^replicas: 5 replicas cannot share a batch of 12"):
        make("m", {"sizes": [11]}, cs_ip="local", replicas=5).train(batches([12]))


def test_fp16_overflows_on_the_wafer_until_the_scale_has_fallen(make):
    def model_fn(features):
        product = features @ get_variable("w", (13, 17), 0.0)
        return EstimatorSpec("train", loss=jnp.sum(jnp.sin(product) * 8), train_op=optax.sgd(1 / 8))

    x = np.eye(13, dtype=np.float32)
    params = {"model": {"mixed_precision": True}, "optimizer": {"loss_scaling_factor": "dynamic"}}
    estimator = make("m", params, model_fn=model_fn, cs_ip="local")
    # The product's gradient is 8 times the scale, and fp16 ends just below 2**16.
    estimator.train(lambda: [x] * 4, steps=3)
    assert estimator.programs["train"].report["precision"] == "mixed"
    assert estimator.get_variable_value("loss_scale/scale") == 2**12
    assert not estimator.get_variable_value("w").any()
    estimator.train(lambda: [x] * 4, steps=1)
    np.testing.assert_array_equal(estimator.get_variable_value("w"), np.full((13, 17), -1))


def test_flags_and_runconfig_become_the_compilers_options(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text("runconfig: {execution_mode: Pipeline, half: BF16}")
    config = read_options(["--multireplica", "--precision", "Mixed"], path)[0].config()
    assert config.compile_options == {"mode": "pipelined", "precision": "mixed", "half": "bfloat16"}
    assert config.training_replicas == "auto"
    config = read_options(["--multireplica", "--replicas=4"], path)[0].config()
    assert config.training_replicas == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"replicas": 0}, "replicas: 0 is no count"),
        ({"replicas": 2.5}, "replicas: 2.5 is no count"),
        ({"precision": "mixd"}, "precision: 'mixd' is unknown. Did you mean 'mixed'"),
        ({"execution_mode": "streamin"}, "execution_mode: .* Did you mean 'streaming'"),
        ({"half": "fp8"}, "half: 'fp8' is unknown"),
    ],
)
def test_a_bad_setting_is_refused_by_its_key(keys, message):
    with pytest.raises(Error, match=message):
        CSRunConfig(**keys)


def test_the_model_section_sets_the_precision():
    section = {"mixed_precision": "True", "fp16_type": "Float16", "width": 3}
    assert read_precision(section) == {"precision": "mixed", "half": "fp16"}
    with pytest.raises(Error, match="Did you mean 'mixed_precision'"):
        read_precision({"mixed_precison": True})


def test_micro_batch_size_is_read_from_the_input_section(make, assert_matches):
    params = {"sizes": [9], "train_input": {"micro_batch_size": 4}}
    wafer, host = make("wafer", params, "3x3", cs_ip="local"), make("host", params)
    for estimator in (wafer, host):
        estimator.train(batches([11] * 3))
    assert wafer.programs["train"].report["micro_batch"] == 4
    assert_matches(wafer, {name: host.get_variable_value(name) for name in ("layer0/w", "head")})
