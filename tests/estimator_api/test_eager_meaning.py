"""Keras and TF2-style code in a model_fn, against the same code run eagerly."""

import numpy as np
import pytest

from estimator_api import Error, EstimatorSpec
from estimator_api.adapters import apply_keras

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
v1, layers, optimizers = tf.compat.v1, keras.layers, keras.optimizers
slow = pytest.mark.slow


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


BATCHES = [(normal(7, 5, seed=at), normal(7, 3, seed=20 + at)) for at in range(5)]


def dense_net(**options):
    start = keras.initializers.Constant(normal(5, 3))
    layer = layers.Dense(3, kernel_initializer=start, name="fc", **options)
    return keras.Sequential([keras.Input((5,)), layer], name="net")


def squared_error(x, y):
    return tf.reduce_mean((x - y) ** 2)


def after_train_on_batch(model, optimizer, batches=BATCHES):
    model.compile(optimizer, "mse", jit_compile=False, run_eagerly=True)
    for batch in batches:
        model.train_on_batch(*batch)
    return {weight.path: weight.numpy() for weight in model.weights}


def by_last_parts(estimator, expected):
    names = sorted(estimator.get_variable_names(), key=len)
    tails = {"/".join(path.split("/")[-2:]): value for path, value in expected.items()}
    return {next(n for n in names if n.endswith(tail)): value for tail, value in tails.items()}


def tape_step(build, make_optimizer):
    def model_fn(features, labels, mode):
        model, optimizer = build(), make_optimizer()
        with tf.GradientTape() as tape:
            loss = squared_error(model(features, training=True), labels) + sum(model.losses)
            optimizer.build(model.trainable_variables)
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_variables))
        return EstimatorSpec(mode, loss=loss, train_op=tf.no_op())

    return model_fn


KINDS = [
    name
    for name, kind in vars(optimizers).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
    if issubclass(kind, optimizers.Optimizer)
]
OPTIONS = {
    "clipnorm": lambda: optimizers.SGD(0.1, 0.9, nesterov=True, clipnorm=0.3),
    "clipvalue": lambda: optimizers.RMSprop(0.1, momentum=0.5, centered=True, clipvalue=0.1),
    "decay": lambda: optimizers.Adam(0.1, amsgrad=True, weight_decay=0.2),
    "average": lambda: optimizers.SGD(
        0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2
    ),
    "scale": lambda: optimizers.SGD(0.1, loss_scale_factor=64.0),
    "schedule": lambda: optimizers.SGD(
        optimizers.schedules.PiecewiseConstantDecay([1], [0.1, 0.3])
    ),
    "warmup": lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.0, 3, 0.1, "c", 0.2, 2)),
    "growing scale": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.1), 4.0, 2),
    "overflow": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 2.0**127, 2),
    "nested branches": lambda: optimizers.LossScaleOptimizer(
        optimizers.Nadam(
            0.1, gradient_accumulation_steps=3, use_ema=True, ema_overwrite_frequency=1
        )
    ),
}


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(
            lambda: optimizers.Adam(0.1, gradient_accumulation_steps=2, global_clipnorm=1),
            id="accumulation",
        ),
        *(pytest.param(lambda n=n: getattr(optimizers, n)(0.1), id=n, marks=slow) for n in KINDS),
        *(pytest.param(make, id=name, marks=slow) for name, make in OPTIONS.items()),
    ],
)
def test_a_keras_optimizer_matches_train_on_batch(small, assert_matches, make):
    def build():
        return dense_net(kernel_constraint=keras.constraints.MaxNorm(1.5))

    estimator = small.estimator(model_fn=tape_step(build, make), cs_ip="local")
    estimator.train(lambda: BATCHES)
    assert_matches(estimator, by_last_parts(estimator, after_train_on_batch(build(), make())))


def test_dropped_assignments_run_in_order_and_comparisons_compare_elements(small, assert_matches):
    def update(w, count, x):
        count.assign_add(1)

        def twice():
            w.assign(w * 2)
            w.assign_add(tf.reduce_sum(tf.cast(tf.round(x) != 0, tf.float32), 0))

        def once():
            w.assign_sub(tf.ones(5))

        tf.cond(count % 2 == 0, twice, once)

    def model_fn(features, mode):
        w, count = tf.Variable(tf.zeros(5), name="w"), tf.Variable(0, False, name="count")
        w.assign(normal(5))
        update(w, count, features)
        assert w in [count, w] and count not in [w] and tf.shape(features)[0] == 7
        return EstimatorSpec(mode, loss=tf.reduce_sum(w), train_op=tf.no_op())

    w, count = tf.Variable(normal(5)), tf.Variable(0)
    for x, _ in BATCHES:
        update(w, count, tf.constant(x))
    estimator = small.estimator(model_fn=model_fn).train(lambda: BATCHES)
    assert_matches(estimator, {"w": w.numpy(), "count": 5})


def test_a_python_branch_on_a_comparison_is_refused(small):
    def model_fn(features, mode):
        return EstimatorSpec(mode, loss=tf.constant(1.0 if tf.reduce_sum(features) == 0 else 2.0))

    with pytest.raises(Error, match=r"test_eager_meaning.py:\d+.*Use tf.cond"):
        small.estimator(model_fn=model_fn, framework="tf").evaluate(lambda: BATCHES)


@pytest.mark.parametrize("in_function", [False, pytest.param(True, marks=slow)])
def test_a_keras_optimizer_moves_plain_variables_and_only_in_training(small, in_function):
    def model_fn(features, labels, mode):
        w, optimizer = v1.get_variable("w", initializer=normal(5, 3)), optimizers.SGD(0.1)
        optimizer.build([w])

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = squared_error(x @ w, y)
            optimizer.apply_gradients([(tape.gradient(loss, w), w)])
            return loss

        loss = (tf.function(step) if in_function else step)(features, labels)
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.iterations)

    expected = normal(5, 3)
    for x, y in BATCHES:
        expected -= 0.1 * 2 * x.T @ (x @ expected - y) / y.size
    estimator = small.estimator(model_fn=model_fn).train(lambda: BATCHES)
    np.testing.assert_allclose(estimator.get_variable_value("w"), expected, atol=1e-5)
    loss = np.mean([((x @ expected - y) ** 2).mean() for x, y in BATCHES])
    if not in_function:  # There the loss itself comes from the call that trains.
        assert estimator.evaluate(lambda: BATCHES)["loss"] == pytest.approx(loss, 1e-5)


def test_set_weights_gives_first_values(small, assert_matches):
    def build():
        model = keras.Sequential([keras.Input((5,)), layers.Dense(3, name="fc")])
        model.set_weights([normal(5, 3), normal(3)])
        return model

    estimator = small.estimator(model_fn=tape_step(build, lambda: optimizers.SGD(0.1)))
    expected = after_train_on_batch(build(), optimizers.SGD(0.1))
    assert_matches(estimator.train(lambda: BATCHES), by_last_parts(estimator, expected))


def regularized():
    return dense_net(
        kernel_constraint="non_neg", kernel_regularizer="l2", activity_regularizer="l1"
    )


def spectral():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((5,)), layers.SpectralNormalization(layers.Dense(3))])


def stateful():
    keras.utils.set_random_seed(0)
    cell = layers.SimpleRNN(3, stateful=True, unroll=True)
    return keras.Sequential([keras.Input(batch_shape=(7, 5)), layers.Reshape((5, 1)), cell])


@pytest.mark.parametrize(
    "build", [regularized, pytest.param(spectral, marks=slow), pytest.param(stateful, marks=slow)]
)
def test_apply_keras_keeps_constraints_losses_and_state(small, assert_matches, build):
    model, reference = build(), build()

    def model_fn(features, labels, mode):
        result = apply_keras(model, features, training=mode == "train")
        if mode == "infer":
            return EstimatorSpec(mode, result)
        loss = squared_error(result, labels) + sum(model.losses)
        train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        return EstimatorSpec(mode, result, loss, train_op)

    estimator = small.estimator(model_fn=model_fn, cs_ip="local", framework="tf").train(
        lambda: BATCHES
    )
    trained = after_train_on_batch(reference, optimizers.SGD(0.1)).values()
    assert_matches(estimator, {x.path: value for x, value in zip(model.weights, trained)})
    found = estimator.predict(lambda: BATCHES[:2], yield_single_examples=False)
    np.testing.assert_allclose(list(found), [reference(x) for x, _ in BATCHES[:2]], atol=1e-5)
    assert not any(map(tf.is_symbolic_tensor, model.losses))


@pytest.mark.parametrize(
    "make",
    [
        lambda: v1.train.FtrlOptimizer(0.1, l1_regularization_strength=0.01),
        pytest.param(lambda: v1.train.MomentumOptimizer(0.1, 0.9), marks=slow),
        pytest.param(lambda: v1.train.RMSPropOptimizer(0.1, momentum=0.5), marks=slow),
        pytest.param(lambda: v1.train.AdadeltaOptimizer(1.0), marks=slow),
        pytest.param(lambda: v1.train.ProximalAdagradOptimizer(0.1, 0.1, 0.05), marks=slow),
    ],
)
def test_rows_that_no_token_names_stay_as_they_are(small, assert_matches, make):
    batches = [
        (np.array(ids), normal(3, 2, seed=ids[0])) for ids in ([0, 3, 3], [4, 0, 1], [1, 1, 4])
    ]

    def model_fn(features, labels, mode):
        table, tied = (
            v1.get_variable(name, initializer=normal(6, 2)) for name in ("table", "tied")
        )
        rows = tf.gather(table, features) + tf.gather(table, features[::-1]) * tf.gather(
            tied, features
        )
        loss = squared_error(rows, labels) + tf.reduce_sum(tied[0])
        return EstimatorSpec(mode, loss=loss, train_op=make().minimize(loss))

    with tf.Graph().as_default(), v1.Session() as session:
        feeds = v1.placeholder(tf.int64, (3,)), v1.placeholder(tf.float32, (3, 2))
        train_op = model_fn(*feeds, "train").train_op
        session.run(v1.global_variables_initializer())
        for batch in batches:
            session.run(train_op, dict(zip(feeds, batch)))
        expected = session.run({x.op.name: x for x in v1.global_variables() if "table" in x.name})
    estimator = small.estimator(model_fn=model_fn, cs_ip="local").train(lambda: batches)
    assert_matches(estimator, expected)


def by_wrapper(loss, weights):
    inner = v1.train.GradientDescentOptimizer(0.1)
    return v1.mixed_precision.MixedPrecisionLossScaleOptimizer(inner, 4096.0).minimize(loss)


def by_hand(loss, weights):
    gradients = [x / 4096.0 for x in tf.gradients(loss * 4096.0, weights)]
    return v1.train.GradientDescentOptimizer(0.1).apply_gradients(zip(gradients, weights))


@pytest.mark.parametrize("minimize", [by_wrapper, by_hand])
def test_a_model_that_scales_its_loss_is_not_scaled_again(small, minimize):
    def model_fn(features, labels, mode):
        w = v1.get_variable("w", initializer=np.zeros((5, 3), np.float32))
        loss = tf.cast(tf.cast(squared_error(features @ w, labels), tf.float16), tf.float32)
        return EstimatorSpec(mode, loss=loss, train_op=minimize(loss, [w]))

    params = {"optimizer": {"loss_scaling_factor": 4096.0}}
    estimator = small.estimator(model_fn=model_fn, params=params).train(lambda: BATCHES[:1])
    (x, y), w = BATCHES[0], estimator.get_variable_value("w")
    np.testing.assert_allclose(w, 0.1 * 2 * x.T @ y / y.size, atol=1e-6)
