"""Loss scaling, against the rule written out in plain Python."""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from estimator_api import (
    CSRunConfig,
    Error,
    EstimatorSpec,
    SessionRunArgs,
    SessionRunHook,
    get_variable,
    set_variable,
)
from estimator_api.optimizers import make_optimizer

INITIAL = np.linspace(-1e-3, 1e-3, 15, dtype=np.float32).reshape(5, 3)
LIMITS = {
    "initial_loss_scale": 8, "min_loss_scale": 2, "max_loss_scale": 16, "steps_per_increase": 5,
    "overflow_tolerance": 0.25,
}  # fmt: skip
# Growth into the upper limit, an overflow exactly at the tolerance, a fall into the lower limit.
WALK = [mark == "x" for mark in ".............x...xxxxx....x......x"]


def jax_model(features, params):
    mean = get_variable("mean", (5,), trainable=False)
    set_variable("mean", 0.9 * mean + 0.1 * features.mean(0))
    loss = jnp.sum(features @ get_variable("w", initializer=INITIAL))
    return EstimatorSpec("train", loss=loss, train_op=make_optimizer(params["optimizer"]))


def tensorflow_model(features, params):
    import keras
    import tensorflow as tf

    from estimator_api.tf.optimizers import minimize

    w = tf.Variable(INITIAL, name="w")
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(features @ w)
    if params["style"] == "keras":
        train_op = keras.optimizers.Adam(0.01).apply_gradients([(tape.gradient(loss, w), w)])
    elif params["style"] == "v1":
        train_op = tf.compat.v1.train.MomentumOptimizer(0.01, 0.9).minimize(loss)
    else:
        train_op = minimize(loss, params["optimizer"])
    return EstimatorSpec("train", loss=loss, train_op=train_op)


def batches(overflows, large=1e30):
    """A large feature makes the gradient's norm infinite, and leaves the loss finite."""
    x = np.random.default_rng(1).standard_normal((len(overflows), 7, 5)).astype(np.float32)
    x[np.array(overflows), 2, 3] = large
    return lambda: list(x)


def scales_by_the_rule(overflows, tolerance):
    scale, steps, seen, scales = 8, 0, 0, []
    for overflow in overflows:
        steps, seen = steps + 1, seen + overflow
        if Fraction(seen, steps) > tolerance:
            scale, steps, seen = max(scale // 2, 2), 0, 0
        elif steps == 5:
            scale, steps, seen = min(scale * 2, 16), 0, 0
        scales.append(scale)
    return scales


class States(SessionRunHook):
    def after_create_session(self, session, coord):
        self.states, self.skipped = [session.state()], []

    def before_run(self, run_context):
        return SessionRunArgs("skipped_step")

    def after_run(self, run_context, run_values):
        self.states.append(run_context.session.state())
        self.skipped.append(bool(run_values.results))

    @property
    def scales(self):
        return [state["loss_scale/scale"] for state in self.states[1:]]

    def assert_only_skipped_steps_change_nothing(self, overflows):
        assert self.skipped == overflows
        for before, after, overflow in zip(self.states, self.states[1:], overflows):
            changed = {name for name in before if before[name].tobytes() != after[name].tobytes()}
            changed = {name for name in changed if not name.startswith("loss_scale/")}
            assert changed == {"global_step"} if overflow else len(changed) > 2


def params(factor="dynamic", **more):
    adam = {"optimizer_type": "adamw", "learning_rate": 0.01, "loss_scaling_factor": factor}
    return {"optimizer": adam | LIMITS | more}


@pytest.mark.parametrize(("factor", "tolerance"), [("dynamic", 0.25), ("TF_Dynamic", 0)])
def test_the_scale_follows_the_rule_and_overflows_are_skipped(small, cs_ip, factor, tolerance):
    seen = States()
    small.estimator("m", jax_model, params(factor), cs_ip=cs_ip).train(batches(WALK), [seen])
    assert seen.scales == scales_by_the_rule(WALK, tolerance)
    assert {2, 16} < set(map(float, seen.scales))
    seen.assert_only_skipped_steps_change_nothing(WALK)


@pytest.mark.parametrize(("style", "cs_ip"), [("v1", None), ("keras", None), ("ours", "local")])
def test_any_tensorflow_optimizer_is_scaled_and_skipped(small, assert_matches, style, cs_ip):
    pytest.importorskip("tensorflow")
    seen, config = States(), {"framework": "tensorflow"}
    scaled = small.estimator(
        "m", tensorflow_model, params() | {"style": style}, cs_ip=cs_ip, **config
    )
    scaled.train(batches(WALK), [seen])
    assert seen.scales == scales_by_the_rule(WALK, 0.25)
    seen.assert_only_skipped_steps_change_nothing(WALK)
    plain = small.estimator("plain", tensorflow_model, params(1) | {"style": style}, **config)
    plain.train(lambda: [x for x, overflow in zip(batches(WALK)(), WALK) if not overflow])
    assert_matches(scaled, {"w": plain.get_variable_value("w")})


def test_the_defaults_tolerate_one_overflow_in_twenty(small):
    seen, overflows = States(), [False] * 19 + [True, True]
    settings = {"optimizer": {"optimizer_type": "sgd", "learning_rate": 0.1}}
    estimator = small.estimator("m", jax_model, settings, loss_scaling="dynamic")
    estimator.train(batches(overflows), [seen])
    assert seen.scales == [2**15] * 20 + [2**14]


def test_a_resumed_run_continues_the_counts(small):
    whole, parts = (small.estimator(name, jax_model, params()) for name in ("whole", "parts"))
    whole.train(batches(WALK), steps=19)
    parts.train(batches(WALK), steps=14).train(batches(WALK), steps=5)
    np.testing.assert_equal(small.weights(parts), small.weights(whole))


def test_limits_are_data_and_bind_a_restored_scale(small):
    small.estimator("m", jax_model, params(), cs_ip="local").train(batches(WALK), steps=1)
    other = params(
        initial_loss_scale=1, min_loss_scale=1, max_loss_scale=4, steps_per_increase=77,
        overflow_tolerance=0.5,
    )  # fmt: skip
    again = small.estimator("m", jax_model, other, cs_ip="local").train(batches(WALK), steps=1)
    assert again.programs["train"].cached
    assert again.get_variable_value("loss_scale/scale") == 4


@pytest.mark.parametrize("setting", [1000, "1e3", "dynamic"])
def test_scaling_leaves_the_result_alone_and_can_begin_mid_run(small, assert_matches, setting):
    input_fn = lambda: small.batches[:6]  # noqa: E731
    plain = small.estimator("plain").train(input_fn)
    small.estimator().train(input_fn, steps=2)
    assert_matches(small.estimator(loss_scaling=setting).train(input_fn), small.weights(plain))


def half_model(features):
    """The gradient of the product is 2**-30, which is zero in float16."""
    w = get_variable("w", (5, 3), 0.0)
    loss = (features @ w).astype(jnp.float16).astype(jnp.float32).sum() * 2.0**-30
    return EstimatorSpec("train", loss=loss, train_op=optax.sgd(2.0**30))


@pytest.mark.parametrize(("scale", "moved"), [(None, 0), (2**15, -7), ("dynamic", -7)])
def test_scaling_saves_gradients_that_underflow_16_bits(small, scale, moved):
    estimator = small.estimator("m", half_model, loss_scaling=scale)
    estimator.train(lambda: [np.ones((7, 5), np.float32)])
    np.testing.assert_array_equal(estimator.get_variable_value("w"), np.full((5, 3), moved))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("dynamc", "loss_scaling_factor: 'dynamc' is unknown. Did you mean 'dynamic'"),
        (True, "loss_scaling_factor: True is unknown"),
        (0, "loss_scaling_factor is 0"),
        (float("nan"), "loss_scaling_factor is nan"),
        ({"steps_per_increse": 3}, "Did you mean 'steps_per_increase'"),
        ({"overflow_tolerance": 1.5}, "overflow_tolerance is 1.5"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, "min_loss_scale 8 is above"),
        ({"initial_loss_scale": 2**20}, "initial_loss_scale is 1.04858e.06. Keep it between"),
    ],
)
def test_a_bad_setting_is_refused_by_its_key(setting, message):
    with pytest.raises(Error, match=message):
        CSRunConfig(loss_scaling=setting)


def test_a_section_that_the_estimator_cannot_see_is_not_ignored(small):
    estimator = small.estimator("m", lambda features: jax_model(features, params()))
    with pytest.raises(Error, match="loss_scaling_factor is set, and the estimator does not scale"):
        estimator.train(batches(WALK))
