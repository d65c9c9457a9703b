"""TensorFlow functions, Keras models and their files, against TensorFlow's eager results."""

import numpy as np
import pytest

from dialects import nn
from dialects.diagnostics import Error
from frontends.functions import import_function
from passes.pipeline import run_passes
from passes.simplify import SIMPLIFY

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def with_gradient(function):
    def both(x, *rest):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x, *rest)
            loss = tf.reduce_sum(tf.sin(y))
        return y, tf.convert_to_tensor(tape.gradient(loss, x))

    return both


def fused_norm(x, scale):
    return tf.compat.v1.nn.fused_batch_norm(x, scale, scale)[0]


def counted_loop(x):
    return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * x), (0, x))[1]


IDS = np.array([[4, 0, 4], [1, 2, 3]], np.int64)
CASES = {
    "conv": (
        with_gradient(lambda x, w: tf.nn.conv2d(x, w, 2, "SAME")),
        floats(2, 7, 6, 3),
        floats(3, 2, 3, 5),
    ),
    "depthwise conv": (
        with_gradient(lambda w, x: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME")),
        floats(3, 2, 3, 2),
        floats(2, 5, 6, 3),
    ),
    "max pool": (
        with_gradient(lambda x: tf.nn.max_pool2d(x, [3, 2], 2, "SAME")),
        floats(1, 9, 9, 4),
    ),
    "average pool": (
        with_gradient(lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME")),
        floats(2, 6, 5, 3),
    ),
    "fused batch norm": (with_gradient(fused_norm), floats(3, 4, 2, 5), floats(5)),
    "gather": (with_gradient(tf.gather), floats(5, 3), IDS),
    "batched gather": (
        with_gradient(lambda x, i: tf.gather(x, i, batch_dims=1)),
        floats(2, 5),
        IDS,
    ),
    "activations": (
        with_gradient(lambda x: tf.nn.gelu(x) + tf.nn.softplus(x) + tf.nn.log_softmax(x)),
        floats(3, 5),
    ),
    "order": (
        lambda x: (tf.argmax(x, 1), tf.argmin(x), *tf.math.top_k(x, 2), tf.sort(x), tf.argsort(x)),
        floats(3, 5).round(),
    ),
    "one hot": (lambda i: tf.cumsum(tf.one_hot(i, 5), 1, exclusive=True), IDS),
    "branch": (lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x + 1, lambda: x * 2), floats(3)),
    "loop": (counted_loop, floats(3)),
}


def run(module, **inputs):
    module.verify()
    held = {name: x.astype(np.int32) if x.dtype == np.int64 else x for name, x in inputs.items()}
    return nn.interpret(module, held).outputs


@pytest.mark.parametrize("case", CASES)
def test_computes_what_tensorflow_does(case):
    function, *inputs = CASES[case]
    module = import_function(tf.function(lambda *xs: function(*xs)), inputs)
    found = run(module, **{f"xs/{at}": x for at, x in enumerate(inputs)})
    expected = tf.nest.flatten(function(*map(tf.constant, inputs)))
    for value, wanted in zip(found.values(), expected, strict=True):
        np.testing.assert_allclose(value, wanted.numpy(), 1e-5, 1e-5)


def test_a_function_brings_its_variables_and_signature():
    kernel, shift = tf.Variable(floats(5, 3), name="kernel"), tf.constant(floats(200, 3))

    @tf.function(input_signature=[tf.TensorSpec([None, 5]), tf.TensorSpec([], tf.int64)])
    def model(x, unused):
        return {"y": x @ kernel + shift[7], "count": tf.size(x)}

    x = floats(4, 5)
    module = import_function(model, dims={"batch": 4})
    found = run(module, x=x, unused=np.int64(0))
    np.testing.assert_allclose(found["y"], x @ kernel.numpy() + shift[7], 1e-5, 1e-5)
    assert found["count"] == 20
    assert "kernel" in [op.record.name for op in module.ops if isinstance(op, nn.ConstantOp)]
    with pytest.raises(Error, match=r"x: its shape \[None, 5\] has an open size. Pin it"):
        import_function(model)


def test_a_plain_function_may_call_tensorflow():
    x = floats(3)
    found = run(import_function(lambda x: tf.nn.relu(x), (x,)), x=x)
    np.testing.assert_array_equal(found["output"], np.maximum(x, 0))


def test_stateless_random_numbers_follow_their_seed():
    draw = tf.function(lambda seed: tf.random.stateless_uniform([50, 40], seed, alg="threefry"))
    module = import_function(draw, (np.zeros(2, np.int32),))
    first, second = (run(module, seed=np.array([1, n], np.int32))["output"] for n in (2, 3))
    assert abs(first.mean() - 0.5) < 0.03 and abs(np.corrcoef(first.flat, second.flat)[0, 1]) < 0.1


@pytest.fixture(scope="module")
def network():
    layers, image = keras.layers, keras.Input((6, 5, 3), name="image")
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, activation="relu", name="conv")(image))
    x = layers.LSTM(3)(layers.Dropout(0.5)(layers.Reshape((4, 12))(x)))
    model = keras.Model(image, layers.Dense(7)(x))
    model.set_weights(
        [RANDOM.uniform(0.1, 1, w.shape) - 0.5 * (w.ndim > 1) for w in model.get_weights()]
    )
    return model


@pytest.mark.parametrize(
    "form", [pytest.param("model", marks=pytest.mark.slow), "file", "saved model"]
)
def test_keras(network, form, tmp_path):
    x, source = floats(2, 6, 5, 3), network
    if form == "file":
        network.save(source := tmp_path / "model.keras")
    if form == "saved model":
        network.export(source := tmp_path / "saved", verbose=False)
    module = (
        import_function(source, (x,))
        if form == "model"
        else import_function(source, dims={"batch": 2})
    )
    (found,) = run(module, image=x).values()
    np.testing.assert_allclose(found, network(x).numpy(), 1e-5, 1e-5)
    assert any("conv" in op.layer for op in module.ops if op.name == "nn.conv")


def test_bad_files_are_explained(tmp_path):
    (tmp_path / "cut.keras").write_bytes(b"PK\x03\x04")
    for name, message in {
        "no.keras": "no such file",
        "cut.keras": "cannot be loaded",
        "": "no saved_model",
    }.items():
        with pytest.raises(Error, match=message):
            import_function(tmp_path / name)


def test_what_cannot_run_is_named():
    x, counter = floats(4), tf.Variable(0.0)
    refusals = {
        "PyFunc": lambda x: tf.numpy_function(np.sin, [x], tf.float32),
        "assigns to a variable": lambda x: x + counter.assign_add(1.0),
        "shape depends on data": lambda x: tf.reduce_sum(tf.boolean_mask(x, x > 0)),
        "no kernel for rng": lambda x: x + tf.random.uniform([4]),
        "cannot trace": lambda x: tf.matmul(x, x),
    }
    for message, function in refusals.items():
        with pytest.raises(Error, match=message):
            run(import_function(tf.function(function), (x,)), x=x)


@pytest.mark.parametrize(
    "function",
    [
        lambda ids: ids * 1000003 % 50021,
        lambda ids: tf.cumsum(ids * 30000),
        lambda ids: tf.bitwise.left_shift(ids, 17),
        lambda ids: tf.cast(tf.cast(ids, tf.float32) * 1e5, tf.int64),
    ],
)
def test_64_bit_arithmetic_is_right_or_an_error(function):
    small, large = np.int64([3, -20, 100]), np.int64([3, 70000, 70000])
    module = import_function(tf.function(function, autograph=False), (small,), None, None)
    (found,) = nn.interpret(module, {"ids": np.int32(small)}).outputs.values()
    np.testing.assert_array_equal(found, function(tf.constant(small)))
    with pytest.raises(Error, match="64-bit integer needs more than the 32 bits"):
        nn.interpret(module, {"ids": np.int32(large)})


def test_a_stateful_layer_keeps_its_state():
    x, state = floats(2, 3, 2), {}
    start = keras.Input(batch_shape=x.shape, name="x")
    model = keras.Model(start, keras.layers.LSTM(3, stateful=True)(start))
    model(x)
    module = import_function(model, (x,))
    module.verify()
    for _ in range(2):
        outputs, state = nn.interpret(module, {"x": x}, state)
        assert list(outputs) == ["output"]
        np.testing.assert_allclose(outputs["output"], model(x), atol=1e-6)


def test_a_loop_with_maximum_iterations_may_stop_early():
    @tf.function(autograph=False)
    def doubled(x):
        return tf.while_loop(lambda y: y[0] < 10, lambda y: [y * 2], [x], maximum_iterations=5)[0]

    module = import_function(doubled, (floats(2),))
    for x in np.float32([[3, 1], [0.1, 1], [20, 1]]):
        np.testing.assert_array_equal(nn.interpret(module, {"x": x}).outputs["output"], doubled(x))


def test_a_recurrent_layer_is_one_loop_that_carries_no_weight():
    start = keras.Input((9, 2), batch_size=4, name="x")
    model, x = (
        keras.Model(start, keras.layers.GRU(3, return_sequences=True)(start)),
        floats(4, 9, 2),
    )
    module = import_function(model, (x,))
    run_passes(SIMPLIFY, module)
    carried = [nn.spec_of(op.result).shape for op in module.ops if isinstance(op, nn.CarryOp)]
    assert sorted(carried) == [(4, 3), (9, 4, 3)]
    (found,) = nn.interpret(module, {"x": x}).outputs.values()
    np.testing.assert_allclose(found, model(x), atol=1e-6)


def test_a_floored_modulo_overflows_only_where_its_sum_is_used():
    x, most = np.array([5, -7, 2**31 - 9], np.int64), 2**31 - 2

    def run(function):
        module = import_function(tf.function(function, autograph=False), (x,), None, None)
        (found,) = nn.interpret(module, {"x": np.int32(x)}).outputs.values()
        return found

    np.testing.assert_array_equal(run(lambda x: x % most), x % most)
    with pytest.raises(Error, match="needs more than the 32 bits"):
        run(lambda x: tf.truncatemod(x, most) + most)

    def shifted(x, where):
        rest = tf.truncatemod(x, most)
        return tf.where(where(rest, 0), rest + most, rest)

    np.testing.assert_array_equal(run(lambda x: shifted(x, tf.less)), x % most)
    with pytest.raises(Error, match="needs more than the 32 bits"):
        run(lambda x: shifted(x, tf.greater))

    def carried(x):
        step = lambda turn, x: (turn + 1, tf.truncatemod(x, most) + most)  # noqa: E731
        return tf.while_loop(lambda turn, _: turn < 9, step, (0, x))[1]

    with pytest.raises(Error, match="needs more than the 32 bits"):
        run(carried)
