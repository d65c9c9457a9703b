"""TensorFlow model_fns, against a TensorFlow session or eager Keras."""

import logging

import numpy as np
import pytest

from estimator_api import CSEstimatorSpec, Error, EstimatorSpec, LoggingTensorHook, ModeKeys

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
v1, layers = tf.compat.v1, keras.layers


def cross_entropy(labels, logits):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def dataset(small):
    return lambda: (
        tf.data.Dataset.from_tensor_slices(({"x": small.x}, small.y)).shuffle(59).batch(7)
    )


def keras_model(features, labels, mode, params):
    training = mode == ModeKeys.TRAIN
    hidden = layers.BatchNormalization()(layers.Dense(11, "tanh")(features["x"]), training=training)
    hidden = layers.Dropout(params.get("dropout", 0.2))(hidden, training=training)
    logits = layers.Dense(3)(tf.nn.dropout(hidden, 0.1) if training else hidden)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, logits)
    loss, weights = cross_entropy(labels, logits), v1.trainable_variables()
    v1.summary.scalar("largest", tf.reduce_max(logits))
    v1.train.Saver()
    optimizer = keras.optimizers.SGD(params.get("lr", 0.1), momentum=0.9)
    error = keras.metrics.MeanAbsoluteError()
    error.update_state(labels, logits[:, 0])
    return EstimatorSpec(
        mode,
        loss=loss,
        train_op=optimizer.apply_gradients(zip(tf.gradients(loss, weights), weights)),
        eval_metric_ops={
            "accuracy": v1.metrics.accuracy(labels, tf.argmax(logits, 1)),
            "error": error,
        },
    )


def test_v1_variables_and_an_embedding_under_adam_match_a_session(small, cs_ip, assert_matches):
    random = np.random.default_rng(0)
    table, kernel = (random.normal(size=shape).astype("f") for shape in ((13, 5), (5, 3)))
    batches = [(random.integers(13, size=(7, 4)), random.integers(3, size=7)) for _ in range(3)]

    def model_fn(features, labels, mode):
        with v1.variable_scope("model"):
            rows = tf.nn.embedding_lookup(v1.get_variable("table", initializer=table), features)
            logits = tf.reduce_mean(rows, 1) @ v1.get_variable("kernel", initializer=kernel)
            v1.get_variable("never_run", initializer=1.0, trainable=False).assign(2.0)
        loss, step = cross_entropy(labels, logits), v1.train.get_or_create_global_step()
        return EstimatorSpec(
            mode, loss=loss, train_op=v1.train.AdamOptimizer(0.1).minimize(loss, step)
        )

    with tf.Graph().as_default(), v1.Session() as session:
        feeds = v1.placeholder(tf.int64, (7, 4)), v1.placeholder(tf.int64, (7,))
        train_op = model_fn(*feeds, "train").train_op
        session.run(v1.global_variables_initializer())
        for batch in batches:
            session.run(train_op, dict(zip(feeds, batch)))
        expected = session.run({variable.op.name: variable for variable in v1.global_variables()})
    estimator = small.estimator(model_fn=model_fn, cs_ip=cs_ip).train(lambda: batches)
    assert estimator.get_variable_names() == sorted(expected)
    assert_matches(estimator, expected)


@pytest.mark.slow
def test_keras_layers_train_alike_everywhere_and_resume(small, assert_matches):
    def estimator(name, **params):
        return small.estimator(name, keras_model, params, cs_ip="local")

    expected = small.weights(estimator("host").train(dataset(small), steps=4, use_cs=False))
    assert expected["batch_normalization/moving_mean"].any() and "dense_1/kernel" in expected
    resumed = estimator("resumed")
    for steps in (1, 3):
        resumed.train(dataset(small), steps=steps, use_cs=False)
    assert all(np.array_equal(x, expected[name]) for name, x in small.weights(resumed).items())
    mixed = (
        estimator("mixed")
        .train(dataset(small), steps=2)
        .train(dataset(small), steps=2, use_cs=False)
    )
    assert_matches(mixed, expected)

    # With no rate, only the momentum is left to move the weights.
    frozen = estimator("mixed", lr=0.0, dropout=0.5).train(dataset(small), steps=1)
    assert frozen.programs["train"].cached
    (velocity,) = (x for name, x in expected.items() if "dense_1_bias" in name)
    assert_matches(frozen, {"dense_1/bias": expected["dense_1/bias"] + 0.9 * velocity})


@pytest.mark.parametrize("cs_ip", [pytest.param(None, marks=pytest.mark.slow), "local"])
def test_metrics_count_every_sample_once(small, cs_ip):
    def in_order():
        return [({"x": x}, y) for x, y in small.batches]

    estimator = small.estimator(model_fn=keras_model, cs_ip=cs_ip)
    w = small.weights(estimator.train(in_order, steps=2, use_cs=False))
    hidden = np.tanh(small.x @ w["dense/kernel"] + w["dense/bias"])
    gamma, beta, mean, variance = (
        w[f"batch_normalization/{name}"]
        for name in ("gamma", "beta", "moving_mean", "moving_variance")
    )
    logits = ((hidden - mean) / np.sqrt(variance + 1e-3) * gamma + beta) @ w["dense_1/kernel"] + w[
        "dense_1/bias"
    ]
    results = estimator.evaluate(in_order, use_cs=True)
    assert results["accuracy"] == pytest.approx(np.mean(logits.argmax(1) == small.y))
    assert results["loss"] == pytest.approx(float(cross_entropy(small.y, logits)), 1e-5)
    # Keras averages this metric batch by batch.
    errors = np.abs(small.y - logits[:, 0])
    assert results["error"] == pytest.approx(
        np.mean([errors[at : at + 7].mean() for at in range(0, 59, 7)]), 1e-5
    )
    np.testing.assert_allclose(
        list(estimator.predict(in_order, num_samples=9, use_cs=True)), logits[:9], atol=1e-5
    )


def test_host_call_may_use_tensorflows_metrics(small):
    def model_fn(features, labels, mode):
        def on_host(x):
            return {"mean": v1.metrics.mean(x)}

        return CSEstimatorSpec(mode, (on_host, [features["x"]]), loss=tf.constant(2.0))

    results = small.estimator(model_fn=model_fn).evaluate(dataset(small))
    assert results == pytest.approx({"mean": small.x.mean(), "loss": 2, "global_step": 0}, 1e-5)


def test_tensorflows_own_hooks_work(small, cs_ip, caplog):
    seen = []

    def model_fn(features, mode):
        w = v1.get_variable("w", initializer=0.0)
        loss = tf.add(w, tf.reduce_sum(features["x"] * 0), name="total")
        hook = v1.train.LoggingTensorHook(
            {"loss": loss}, 1, formatter=lambda v: seen.append(v["loss"])
        )
        train_op = v1.train.GradientDescentOptimizer(1.0).minimize(loss)
        return EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=[hook])

    hooks = [v1.train.StopAtStepHook(last_step=3), LoggingTensorHook(["total"], 2)]
    with caplog.at_level(logging.INFO, "estimator_api"):
        small.estimator(model_fn=model_fn, cs_ip=cs_ip).train(dataset(small), hooks)
    assert seen == [0, -1, -2] and "total = -2.0" in caplog.messages


def test_random_ops_have_their_distributions(small):
    def model_fn(features, mode):
        draws = {
            "normal": tf.random.normal([40, 50]),
            "truncated": tf.random.truncated_normal([40, 50]),
            "dice": tf.random.uniform([40, 50], 1, 7, tf.int32),
        }
        return EstimatorSpec(mode, draws)

    draws = next(
        small.estimator(model_fn=model_fn).predict(dataset(small), yield_single_examples=False)
    )
    assert abs(draws["normal"].mean()) < 0.1 and abs(draws["normal"].std() - 1) < 0.05
    assert np.abs(draws["truncated"]).max() <= 2 and abs(draws["truncated"].std() - 0.88) < 0.05
    assert set(draws["dice"].flat) == {1, 2, 3, 4, 5, 6}


@pytest.mark.slow
def test_a_recurrent_layer_trains(small, assert_matches):
    def model_fn(features, labels, mode):
        loss = cross_entropy(labels, layers.LSTM(3)(features["x"][:, :3, None]))
        return EstimatorSpec(
            mode, loss=loss, train_op=v1.train.MomentumOptimizer(0.5, 0.9).minimize(loss)
        )

    def trained(name, cs_ip):
        return small.estimator(name, model_fn, cs_ip=cs_ip).train(dataset(small), steps=2)

    assert_matches(trained("wafer", "local"), small.weights(trained("host", None)))


def test_an_embedding_trains_from_a_gradient_tape(small):
    def model_fn(features, mode):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layers.Embedding(5, 1, "zeros")(features))
        weights = v1.trainable_variables()
        pairs = zip(tape.gradient(loss, weights), weights)
        return EstimatorSpec(mode, None, loss, v1.train.AdamOptimizer(1.0).apply_gradients(pairs))

    estimator = small.estimator(model_fn=model_fn, cs_ip="local")
    estimator.train(lambda: [np.array([3, 0, 3])])
    rows = estimator.get_variable_value("embedding/embeddings")
    np.testing.assert_allclose(rows.ravel(), [-1, 0, 0, -1, 0], 1e-4)


def test_mistakes_are_explained(small):
    outside = layers.Dense(1)
    outside.build((7, 5))
    mistakes = {
        "made outside it": outside,
        "calls Python from the graph": lambda x: tf.numpy_function(np.sum, [x], tf.float32),
        "reference variable": lambda x: x * v1.get_variable("w", (), use_resource=False),
        r"(?s)as TensorFlow: model_fn \(test_tensorflow.py:\d+\): ValueError.*as JAX": lambda x: (
            x @ x
        ),
    }
    for message, function in mistakes.items():

        def model_fn(features, mode, function=function):
            return EstimatorSpec(mode, loss=tf.reduce_sum(function(features["x"])))

        with pytest.raises(Error, match=message):
            small.estimator(model_fn=model_fn).evaluate(dataset(small))
