"""Compiles from shapes alone, and arguments that become weights or state."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest

import waferc
from codegen.fingerprint import fingerprint
from dialects import nn
from estimator_api import CerebrasEstimator, CSRunConfig, EstimatorSpec, get_variable

slow = pytest.mark.slow
REFUSAL = "compiled without its weights"
WAYS = [
    ("pipelined", "fp32"),
    ("streaming", "mixed"),
    pytest.param("pipelined", "mixed", marks=slow),
    pytest.param("streaming", "fp32", marks=slow),
]


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def shapes_of(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def assert_same_programs(whole, bare):
    assert whole.has_weights and not bare.has_weights
    assert fingerprint(whole.phases) == fingerprint(bare.phases)
    assert whole.report["cycles_per_step"] == bare.report["cycles_per_step"]
    bare.verify()


def network(params, x):
    hidden = (x @ params["w"].T + params["b"]) * params["gain"]
    return jnp.tanh(hidden + jnp.tile(params["gain"][:1], 41)) @ params["v"]


PARAMS = {"w": floats(41, 37) / 6, "b": floats(41), "gain": floats(2, 41)[0], "v": floats(41, 5)}


@pytest.mark.parametrize(("mode", "precision"), WAYS)
def test_jax_shapes_give_the_programs_that_arrays_give(mode, precision, tmp_path):
    options = {"weights": ["params"], "mode": mode, "precision": precision}
    whole, bare = (
        waferc.compile(network, "12x12", example_inputs=(params, floats(3, 37)), **options)
        for params in (PARAMS, shapes_of(PARAMS))
    )
    assert_same_programs(whole, bare)
    feeds, error = {"x": floats(3, 37)}, 1e-4 if precision == "fp32" else 3e-2
    np.testing.assert_allclose(whole.run(feeds)["output"], network(PARAMS, **feeds), atol=error)
    bare.save(tmp_path)
    loaded = waferc.load(tmp_path)
    assert_same_programs(whole, loaded)
    for use in (loaded.run, loaded.step, loaded.simulate, loaded.trap_nan, loaded.set_state):
        with pytest.raises(waferc.Error, match=REFUSAL):
            use(feeds)


@pytest.mark.parametrize(("mode", "precision"), [WAYS[1], pytest.param(*WAYS[0], marks=slow)])
def test_the_meta_device_gives_the_programs_that_the_host_gives(mode, precision):
    torch = pytest.importorskip("torch")
    programs, layers = [], torch.nn
    for device in ("cpu", "meta"):
        with torch.device(device):
            stem = layers.Conv1d(3, 6, 3), layers.BatchNorm1d(6), layers.ReLU()
            module = layers.Sequential(*stem, layers.Linear(7, 33), layers.LayerNorm(33))
        # A streamed weight that is zero is not sent.
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter)
        options = {"example_inputs": floats(2, 3, 9), "mode": mode, "precision": precision}
        programs.append(waferc.compile(module, "12x12", **options))
    assert_same_programs(*programs)


def test_onnx_compiles_without_its_data_file(cnn, shell):
    options = {"dims": {"batch": 1}}
    whole = waferc.compile(cnn, "12x12", **options)
    onnx.save(cnn, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    Path("m.data").unlink()
    line = "waferc compile m.onnx --dim batch=1 --target 12x12 -o out"
    assert "--no-weights" in shell(line)[1]
    assert "cannot run" in shell(f"{line} --no-weights")[1]
    assert_same_programs(whole, waferc.load("out"))
    for command in ("verify out", "report out --html page.html", "diff out out"):
        assert shell(f"waferc {command}")[0] == 0
    np.savez("in.npz", x=floats(1, 3, 17, 15))
    code, said = shell("waferc run out --input in.npz -o y.npz")
    assert code == 1 and REFUSAL in said


def test_an_absent_shape_is_named(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 18]>
        g (float[2, 3] x) => (float[3, 2] y) { y = Reshape(x, sizes) }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([3, 2]), "sizes"))
    path = tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    waferc.validate(path, "4x4", no_weights=True)
    (tmp_path / "m.data").unlink()
    with pytest.raises(waferc.ValidationError, match="needs the values of 'sizes'"):
        waferc.validate(path, "4x4", no_weights=True)


@pytest.mark.parametrize("fill", [0, 1])
def test_a_weight_of_equal_values_takes_its_whole_size(fill):
    x, w = floats(1, 512), np.full((512, 512), fill, np.float32)
    view = np.broadcast_to(np.float32(fill), w.shape)
    for model, options in [
        (lambda x: x @ w, {"example_inputs": x}),
        (lambda w, x: x @ w, {"example_inputs": (view, x), "weights": ["w"]}),
    ]:
        assert waferc.validate(model, "16x16", **options).weight_bytes >= w.nbytes
        with pytest.raises(waferc.ValidationError):
            waferc.validate(model, "4x4", mode="pipelined", **options)


def test_a_long_recipe_is_followed_only_when_asked():
    b, source = nn.Builder(), np.zeros(2000, np.float32)
    x = b.constant(source)
    for _ in range(2000):
        x = x + 1
    source[0] = 5
    assert x.constant[:2].tolist() == [2005, 2000]


def test_validation_runs_no_initializer(tmp_path):
    def model_fn(features, labels, mode):
        w = get_variable("w", (5, 3), lambda *_: pytest.fail("a weight was made"))
        turns = get_variable("turns", initializer=np.int32(2), trainable=False)
        y = features @ w
        if mode == "eval":
            y = jax.lax.fori_loop(0, turns, lambda _, y: jnp.tanh(y), y)
        return EstimatorSpec(mode, loss=y.sum(), train_op=optax.sgd(0.1))

    config = CSRunConfig(cs_config={"target": "8x8"})
    estimator = CerebrasEstimator(model_fn, tmp_path, config=config)
    for mode in ("train", "eval"):
        verdict = estimator.compile(lambda: [(floats(2, 5), floats(2))], True, mode)
        assert verdict.weight_bytes >= 60


@slow
def test_validation_runs_no_initializer_of_tensorflows(tmp_path):
    tf = pytest.importorskip("tensorflow")

    def model_fn(features, labels, mode):
        nans = lambda shape, **_: tf.debugging.check_numerics(tf.fill(shape, np.nan), "made")  # noqa: E731
        w = tf.compat.v1.get_variable("w", (5, 3), initializer=nans)
        tf.compat.v1.train.get_or_create_global_step()
        return EstimatorSpec(mode, loss=tf.reduce_sum(features @ w))

    estimator = CerebrasEstimator(model_fn, tmp_path)
    input_fn = lambda: tf.data.Dataset.from_tensors((floats(2, 5), floats(2)))  # noqa: E731
    assert estimator.compile(input_fn, True, "eval").weight_bytes >= 60
    with pytest.raises(waferc.Error, match="initializer"):
        estimator.compile(input_fn, False, "eval")


def decode(params, cache, x):
    keys = jax.lax.dynamic_update_slice(cache["keys"], x @ params, (cache["at"], 0))
    return keys.sum(0), {"keys": keys, "at": cache["at"] + 1}


CACHE = {"keys": floats(5, 7), "at": np.int32(1)}


@pytest.mark.parametrize("mode", ["pipelined", pytest.param("streaming", marks=slow)])
def test_state_is_replaced_by_its_result_at_each_step(mode):
    cache, w = CACHE, floats(11, 7)
    options = {"weights": ["params"], "state": {"cache": "output_1"}, "mode": mode}
    program = waferc.compile(decode, "8x8", example_inputs=(w, cache, floats(1, 11)), **options)
    assert [port.name for port in (*program.inputs, *program.outputs)] == ["x", "output_0"]
    for x in floats(3, 1, 11):
        wanted, cache = decode(w, cache, x)
        np.testing.assert_allclose(program.run({"x": x})["output_0"], wanted, atol=1e-5)
    np.testing.assert_allclose(program.get_state()["cache/keys"], cache["keys"], atol=1e-5)


def test_a_torch_module_keeps_state():
    torch = pytest.importorskip("torch")
    forward = lambda _, total, x: (total * 2, total + x)  # noqa: E731
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    examples = torch.ones(3), torch.zeros(3)
    program = waferc.compile(module, "4x4", example_inputs=examples, state={"total": "output_1"})
    feeds = {"x": np.float32([1, 2, 3])}
    assert [program.run(feeds)["output_0"].tolist() for _ in "12"] == [[2, 2, 2], [4, 6, 8]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": ["param"]}, "no argument 'param'. Name one of params, cache, x"),
        ({"weights": [0]}, "by name"),
        ({"state": ["cache"]}, "must map"),
        ({"state": {"cache": "output_2"}}, "no result 'output_2'"),
        ({"state": {"cache": "output_0"}}, "nested differently"),
        ({"state": {"x": "output_0"}}, r"x is float32\[1,11\], and output_0"),
    ],
)
def test_a_mistake_in_the_names_is_explained(options, message):
    with pytest.raises(waferc.Error, match=message):
        waferc.validate(decode, example_inputs=(floats(11, 7), CACHE, floats(1, 11)), **options)
