"""Training with masks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from estimator_api import Error, EstimatorSpec, SessionRunHook, get_variable, sparse
from estimator_api.optimizers import make_optimizer

INITIAL = {
    name: np.random.default_rng(2).standard_normal(shape).astype(np.float32)
    for name, shape in (("w1", (5, 11)), ("w2", (11, 3)))
}
# Clipping makes every element's update depend on whether the gradients were masked.
CLIPPED = {"optimizer_type": "momentum", "learning_rate": 0.1, "max_gradient_norm": 0.05}
ADAMW = {"optimizer_type": "adamw", "learning_rate": 0.05, "weight_decay_rate": 0.1}


def loss_of(weights, x, y):
    logits = jnp.tanh(x @ weights["w1"]) @ weights["w2"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def jax_model(features, labels, params):
    weights = {name: get_variable(name, initializer=value) for name, value in INITIAL.items()}
    loss = loss_of(weights, features, labels)
    return EstimatorSpec("train", loss=loss, train_op=make_optimizer(params["optimizer"]))


def tensorflow_model(features, labels, params):
    import tensorflow as tf

    from estimator_api.tf.optimizers import minimize

    w1, w2 = (tf.Variable(value, name=name) for name, value in INITIAL.items())
    logits = tf.tanh(features @ w1) @ w2
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    return EstimatorSpec("train", loss=loss, train_op=minimize(loss, params["optimizer"]))


@pytest.fixture(params=["jax", "tensorflow"])
def either(request, small):
    pytest.importorskip(request.param)
    model_fn = jax_model if request.param == "jax" else tensorflow_model

    def estimator(optimizer, **config):
        return small.estimator(
            "m", model_fn, {"optimizer": optimizer}, framework=request.param, **config
        )

    return estimator


class States(SessionRunHook):
    def after_create_session(self, session, coord):
        self.states = [session.state()]

    def after_run(self, run_context, run_values):
        self.states.append(run_context.session.state())


def test_masks_apply_to_weights_and_gradients(small, either, cs_ip, assert_matches):
    estimator = either(CLIPPED, cs_ip=cs_ip, loss_scaling=64)
    estimator.train(small.input_fn, steps=8, sparsifier=sparse.Static(0.6, param_filter="w1"))
    mask = np.abs(INITIAL["w1"]) >= np.sort(np.abs(INITIAL["w1"]), None)[33]
    weights = INITIAL | {"w1": INITIAL["w1"] * mask}
    optimizer = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(0.1, 0.9))
    slots, gradient_of = optimizer.init(weights), jax.jit(jax.grad(loss_of))
    for batch in small.batches[:8]:
        gradients = gradient_of(weights, *batch)
        changes, slots = optimizer.update(gradients | {"w1": gradients["w1"] * mask}, slots)
        weights = optax.apply_updates(weights, changes)
    assert_matches(estimator, weights)
    np.testing.assert_array_equal(estimator.get_variable_value("w1") != 0, mask)


def test_rigl_regrows_by_the_dense_gradient_from_fresh_slots(small, either, cs_ip):
    seen, rigl = States(), sparse.RigL(0.6, {"steps": [3]}, "w1")
    estimator = either(ADAMW, cs_ip=cs_ip, loss_scaling="dynamic")
    estimator.train(small.input_fn, [seen], steps=4, sparsifier=rigl)
    before, after = seen.states[2:4]
    old, new = before["sparsity/w1/mask"], after["sparsity/w1/mask"]
    gradient = jax.grad(loss_of)({name: before[name] for name in INITIAL}, *small.batches[2])["w1"]
    steepest = np.argsort(np.where(old, 0, -np.abs(gradient)), None)[:7]
    assert set(np.flatnonzero(new & ~old)) == set(steepest)
    slots = [value for name, value in after.items() if name.endswith(("mu/w1", "nu/w1"))]
    assert len(slots) == 2
    for value in [after["w1"], *slots]:
        np.testing.assert_array_equal(value != 0, new & old)
    np.testing.assert_array_equal(seen.states[4]["w1"] != 0, new)


def test_gmp_follows_its_schedule_in_one_compile(small, cs_ip, tmp_path):
    gmp = {
        "algorithm": "GMP",
        "sparsity": {"type": "linear", "init": 0, "slope": 0.8 / 6},
        "update": {"freq": 2, "stop": 7},
    }
    seen, params = States(), {"optimizer": ADAMW, "sparsity": gmp}
    estimator = small.estimator("m", jax_model, params, cs_ip=cs_ip)
    if cs_ip:
        estimator.compile(small.input_fn)
    estimator.train(small.input_fn, [seen], steps=8)
    assert [(s["w1"] == 0).sum() for s in seen.states] == [0, 0, 15, 15, 29, 29, 44, 44, 44]
    assert (estimator.get_variable_value("w2") == 0).sum() == 26
    assert len(list((tmp_path / "cs").glob("cs_*"))) == bool(cs_ip)


def test_an_optimizer_that_adds_noise_moves_no_masked_weight(small):
    def model_fn(features, labels):
        spec = jax_model(features, labels, {"optimizer": ADAMW})
        drift = optax.stateless(lambda changes, _: jax.tree.map(lambda x: x + 1, changes))
        return EstimatorSpec("train", loss=spec.loss, train_op=drift)

    estimator = small.estimator("m", model_fn)
    estimator.train(small.input_fn, steps=2, sparsifier=sparse.Static(0.4))
    assert (estimator.get_variable_value("w1") == 0).sum() == 22


@pytest.mark.parametrize(
    ("algorithm", "cs_ip"),
    [
        (sparse.GMP(sparse.Linear(0.2, 0.1), {"freq": 2}), "local"),
        (sparse.SET([0.5, 0.7, 0.6], {"freq": 2}, init_method="random"), None),
        (sparse.RigL(0.5, {"freq": 2}, drop_fraction=sparse.Cosine(0.5, 10)), None),
    ],
    ids=["GMP", "SET", "RigL"],
)
def test_a_resumed_run_reaches_the_same_bits(small, algorithm, cs_ip):
    whole, parts = (small.estimator(name, cs_ip=cs_ip) for name in ("whole", "parts"))
    whole.train(small.input_fn, steps=7, sparsifier=algorithm)
    for last in (2, 5, 7):
        parts.train(small.input_fn, max_steps=last, sparsifier=algorithm)
    np.testing.assert_equal(small.weights(parts), small.weights(whole))
    assert whole.get_variable_value("sparsity/w1/updates") == 4


def test_a_dense_checkpoint_is_pruned_and_other_modes_see_the_zeros(small, tmp_path, caplog):
    estimator = small.estimator().train(small.input_fn, steps=2)
    groups = [sparse.Static(0.8, "w1"), {"sparsity": 1 / 3}]
    estimator.train(small.input_fn, steps=2, sparsifier=groups)
    weights, logits = small.weights(estimator), small.logits(estimator)
    assert [(weights[name] == 0).sum() for name in ("w1", "b1", "w2")] == [44, 0, 11]
    predicted = [row["logits"] for row in estimator.predict(small.input_fn)]
    np.testing.assert_allclose(predicted, logits, atol=1e-5)
    exported = estimator.export_artifact(tmp_path / "out", small.input_fn)
    np.testing.assert_allclose(
        exported.run({"features": small.x[:7]})["logits"], logits[:7], atol=1e-5
    )

    estimator.train(small.input_fn, steps=1)
    assert "does not keep 'sparsity/w" in caplog.text
    assert "sparsity/w1/mask" not in estimator.get_variable_names()


@pytest.mark.parametrize(
    ("sparsifier", "message"),
    [
        (sparse.Static(0.5, "W1"), "^sparsity: param_filter 'W1' matches no .* Did you mean 'w1'"),
        (sparse.Static(0.5, lambda name, variable: False), "leaves every weight dense"),
        (sparse.GMP(sparse.Linear(0, 0.3), {"freq": 2}), "sparsity is 1.2 at step 4"),
        (0.5, "sparsity: 0.5 is no algorithm"),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(small, sparsifier, message):
    estimator = small.estimator(save_checkpoints_steps=1)
    with pytest.raises(Error, match=message):
        estimator.train(small.input_fn, steps=5, sparsifier=sparsifier)
    assert estimator.latest_checkpoint() is None


@pytest.mark.parametrize("algorithm", [sparse.GMP, sparse.SET])
def test_listed_sparsities_start_at_their_steps(small, algorithm):
    seen, listed = States(), algorithm([0.2, 0.4, 0.8], {"steps": [2, 3, 5]}, "w1")
    estimator = small.estimator("m", jax_model, {"optimizer": ADAMW})
    estimator.train(small.input_fn, [seen], steps=6, sparsifier=listed)
    zeros = [1 - state["sparsity/w1/mask"].mean() for state in seen.states]
    assert zeros == pytest.approx([0, 0, 0.2, 0.4, 0.4, 0.8, 0.8])
