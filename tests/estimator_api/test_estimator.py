"""The estimator's methods with a JAX model_fn, on the host and on the wafer model."""

import json
import logging
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import waferc
from estimator_api import (
    CerebrasEstimator,
    CheckpointSaverListener,
    CSEstimatorSpec,
    CSRunConfig,
    Error,
    EstimatorSpec,
    LoggingTensorHook,
    NanLossError,
    RunConfig,
    SessionRunArgs,
    SessionRunHook,
    StopAtStepHook,
    WarmStartSettings,
    get_global_step,
    get_variable,
    metrics,
    next_random_key,
)

SIZES = (33, 51, 29, 7)


def mlp_loss(weights, x, y, activation):
    for layer in range(3):
        x = x @ weights[f"w{layer}"] + weights[f"b{layer}"]
        x = activation(x) if layer < 2 else x
    return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()


@pytest.mark.parametrize(
    ("activation", "optimizer", "steps"),
    [
        (jnp.tanh, optax.sgd(0.05, momentum=0.9), 20),
        # The trace of the first step is the gradient.
        (jax.nn.relu, optax.trace(0.9), 1),
    ],
    ids=["smooth model", "gradients"],
)
def test_training_matches_optax(small, cs_ip, assert_matches, activation, optimizer, steps):
    random = np.random.default_rng(1)
    shapes = {f"w{n}": SIZES[n : n + 2] for n in range(3)} | {
        f"b{n}": SIZES[n + 1] for n in range(3)
    }
    weights = {name: random.normal(0, 0.2, shape).astype("f") for name, shape in shapes.items()}
    batches = [
        (random.normal(size=(13, 33)).astype("f"), random.integers(7, size=13))
        for _ in range(steps)
    ]

    def model_fn(features, labels, mode):
        variables = {name: get_variable(name, shape) for name, shape in shapes.items()}
        return EstimatorSpec(
            mode, loss=mlp_loss(variables, features, labels, activation), train_op=optimizer
        )

    estimator = small.estimator(model_fn=model_fn, warm=weights, cs_ip=cs_ip).train(lambda: batches)
    slots, gradient = optimizer.init(weights), jax.jit(jax.grad(mlp_loss), static_argnums=3)
    for x, y in batches:
        changes, slots = optimizer.update(gradient(weights, x, y, activation), slots)
        weights = optax.apply_updates(weights, changes)
    assert_matches(estimator, weights)
    if steps == 1:
        assert_matches(estimator, {f"optimizer/trace/{n}": g for n, g in changes.items()})
    assert bool(estimator.programs) == bool(cs_ip)
    assert not any(program.report["host_ops"] for program in estimator.programs.values())


def test_adam_matches_optax_from_equal_gradients(small, cs_ip, assert_matches):
    gradients, optimizer = small.x.reshape(59, 1, 5)[:3] ** 5, optax.adam(1.0)

    def model_fn(features, mode):
        return EstimatorSpec(
            mode, loss=(features * get_variable("w", (1, 5), 0)).sum(), train_op=optimizer
        )

    estimator = small.estimator(model_fn=model_fn, cs_ip=cs_ip).train(lambda: list(gradients))
    w = np.zeros((1, 5), "f")
    slots = optimizer.init(w)
    for gradient in gradients:
        change, slots = optimizer.update(gradient, slots)
        w = w + change
    assert_matches(estimator, {"w": w, "optimizer/0/nu/w": slots[0].nu})


def test_every_sample_counts_once(small, cs_ip, tmp_path):
    estimator = small.estimator(cs_ip=cs_ip).train(small.input_fn, use_cs=False)
    logits = small.logits(estimator)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, small.y).mean()
    expected = {
        "loss": float(loss),
        "accuracy": np.mean(logits.argmax(1) == small.y),
        "global_step": 9,
    }
    assert estimator.evaluate(small.input_fn, use_cs=True) == pytest.approx(expected, 1e-5)
    rows = list(estimator.predict(small.input_fn, use_cs=True))
    np.testing.assert_allclose([row["logits"] for row in rows], logits, atol=1e-5)
    some = estimator.predict(small.input_fn, "classes", None, None, False, 10, True)
    classes = logits.argmax(1).tolist()
    assert [{k: v.tolist() for k, v in b.items()} for b in some] == [
        {"classes": classes[:7]},
        {"classes": classes[7:10]},
    ]


def test_export_gives_an_artifact(small, tmp_path):
    estimator = small.estimator().train(small.input_fn, steps=2)
    estimator.export_artifact(tmp_path / "artifact", small.input_fn)
    outputs = waferc.load(tmp_path / "artifact").run({"features": small.x[:7]})
    np.testing.assert_allclose(outputs["logits"], small.logits(estimator)[:7], atol=1e-5)


def test_steps_add_and_max_steps_is_a_total(small):
    estimator = small.estimator(save_checkpoints_steps=2, keep_checkpoint_max=2)
    reached = [
        int(estimator.train(small.input_fn, **limit).get_variable_value("global_step"))
        for limit in ({"steps": 2}, {"max_steps": 5}, {"max_steps": 4}, {"steps": 50}, {"steps": 1})
    ]
    assert reached == [2, 5, 5, 9, 10]
    kept = sorted(path.name for path in Path(estimator.model_dir).glob("model.ckpt*"))
    assert kept == ["model.ckpt-10.safetensors", "model.ckpt-9.safetensors"]
    earlier = f"{estimator.model_dir}/model.ckpt-9"
    assert estimator.evaluate(small.input_fn, 1, checkpoint_path=earlier)["global_step"] == 9


def test_hooks_and_listeners(small, cs_ip, caplog):
    events, doubled = [], []

    class Watcher(SessionRunHook):
        def __init__(self, tensor):
            self.tensor = tensor

        def before_run(self, run_context):
            return SessionRunArgs({"tensor": self.tensor, "rest": ["global_step", "w", "loss"]})

        def after_run(self, run_context, run_values):
            step, w, loss = run_values.results["rest"]
            events.append((step, float(w), loss))
            doubled.append(run_values.results["tensor"])

    class Listener(CheckpointSaverListener):
        def after_save(self, session, global_step_value):
            events.append(f"saved {global_step_value}")

    def model_fn(features, mode):
        hooks = [Watcher(2 * features)]
        return EstimatorSpec(
            mode, None, get_variable("w", ()), optax.sgd(1.0), training_hooks=hooks
        )

    estimator = small.estimator(model_fn=model_fn, cs_ip=cs_ip, save_checkpoints_steps=2)
    hooks = [StopAtStepHook(3), LoggingTensorHook(["loss"], 2)]
    with caplog.at_level(logging.INFO, "estimator_api"):
        estimator.train(small.input_fn, hooks, saving_listeners=[Listener()])
    assert events == [(1, -1, 0), (2, -2, -1), "saved 2", (3, -3, -2), "saved 3"]
    np.testing.assert_array_equal(np.concatenate(doubled), 2 * small.x[:21])
    assert [m for m in caplog.messages if m.startswith("loss =")] == ["loss = 0.0", "loss = -2.0"]


def test_host_call_gives_metrics(small, cs_ip):
    def on_host(x, labels):
        assert isinstance(x, np.ndarray)
        return {"positive": metrics.mean(x > 0), "label": labels.mean()}

    def model_fn(features, labels, mode):
        return CSEstimatorSpec(mode, (on_host, [-features, labels]), loss=features.mean())

    results = small.estimator(model_fn=model_fn, cs_ip=cs_ip).evaluate(small.input_fn, use_cs=True)
    assert (results["positive"], results["label"]) == pytest.approx(
        ((small.x < 0).mean(), small.y.mean())
    )


def test_a_sparsifier_keeps_weights_at_zero(small, cs_ip):
    mask = np.arange(55).reshape(5, 11) % 2
    estimator = small.estimator(cs_ip=cs_ip)
    estimator.train(small.input_fn, steps=3, sparsifier=lambda step, v: {"w1": v["w1"] * mask})
    np.testing.assert_array_equal(estimator.get_variable_value("w1") != 0, mask)


def test_random_keys_differ_by_call_and_step_and_agree_everywhere(small):
    def draws(name, cs_ip):
        seen = []

        def model_fn(features, mode):
            both = [jax.random.bits(next_random_key(), (3,)) for _ in range(2)]
            call = (lambda *bits: seen.extend(np.concatenate(bits).tolist()), both)
            return CSEstimatorSpec(mode, call, loss=get_variable("w", ()), train_op=optax.sgd(1))

        small.estimator(name, model_fn, cs_ip=cs_ip).train(small.input_fn, steps=3)
        return seen

    on_host = draws("host", None)
    assert len(set(on_host)) == 18 and draws("wafer", "local") == on_host


def test_a_nan_loss_names_its_step_and_is_not_saved(small, cs_ip):
    small.batches[4][0][0] = np.nan
    estimator = small.estimator(cs_ip=cs_ip, save_checkpoints_steps=1)
    with pytest.raises(NanLossError, match="step 5: the loss is NaN"):
        estimator.train(small.input_fn)
    assert estimator.get_variable_value("global_step") == 4


def test_a_nan_gradient_is_not_saved(small):
    def model_fn(features, mode):
        loss = 0 * jnp.sqrt(get_variable("w", ()))
        return EstimatorSpec(mode, loss=loss, train_op=optax.sgd(1.0))

    estimator = small.estimator(model_fn=model_fn)
    with pytest.raises(NanLossError, match="step 1: 'w' holds NaN"):
        estimator.train(small.input_fn, steps=1)
    assert estimator.latest_checkpoint() is None


def test_the_optimizer_may_read_the_global_step(small):
    def model_fn(features, mode):
        rate = 10.0 ** get_global_step()
        return EstimatorSpec(mode, loss=get_variable("w", ()), train_op=optax.sgd(rate, 0.0))

    estimator = small.estimator(model_fn=model_fn).train(small.input_fn, steps=3)
    assert estimator.get_variable_value("w") == pytest.approx(-111)


def test_hyperparameters_are_data_to_the_cache(small, tmp_path, assert_matches):
    def train(name, cs_ip, **params):
        return small.estimator(name, params=params, cs_ip=cs_ip).train(small.input_fn, steps=2)

    # A keep rate of 0.9 equals Adam's beta1.
    first = small.estimator(params={"lr": 0.1, "dropout": 0.1})
    assert "valid" in str(first.compile(small.input_fn, validate_only=True))
    assert not (tmp_path / "cs").exists() and not first.compile(small.input_fn).cached
    second = train("second", "local", lr=0.003, dropout=0.5)
    assert second.programs["train"].cached and len(list(tmp_path.glob("cs/cs_*"))) == 1
    assert_matches(second, small.weights(train("host", None, lr=0.003, dropout=0.5)))
    figures = json.loads(Path(second.model_dir, "performance.json").read_text())
    clock = second.programs["train"].report["target"]["clock_hz"]
    assert figures["total_samples"] == 14 and figures["fabric_cores"] > 0
    assert figures["est_samples_per_sec"] == pytest.approx(clock / figures["delta_t"])


def test_tensorboard_reads_the_events(small):
    estimator = small.estimator(save_summary_steps=3).train(small.input_fn, steps=4)
    results = estimator.train(small.input_fn, steps=2).evaluate(small.input_fn, name="held_out")
    training = EventAccumulator(estimator.model_dir).Reload()
    assert sorted(training.Tags()["scalars"]) == ["accuracy", "largest", "loss"]
    assert [event.step for event in training.Scalars("loss")] == [1, 3, 5, 6]
    (event,) = EventAccumulator(estimator.eval_dir("held_out")).Reload().Scalars("loss")
    assert (event.step, event.value) == (6, pytest.approx(results["loss"]))


def test_warm_start(small):
    source = small.estimator("source").train(small.input_fn, steps=3)
    saved = small.weights(source)

    def started(name, warm):
        seen = {}
        hook = SessionRunHook()
        hook.after_create_session = lambda session, coord: seen.update(session.state())
        return small.estimator(name, warm=warm).train(small.input_fn, [hook], 1), seen

    estimator, state = started("all", source.model_dir)
    assert all(np.array_equal(state[name], saved[name]) for name in ("w1", "b1", "w2", "mean"))
    assert state["global_step"] == 0 and not state["optimizer/0/mu/w1"].any()
    after_one = estimator.get_variable_value("w1")
    np.testing.assert_array_equal(started("all", source.model_dir)[1]["w1"], after_one)

    settings = WarmStartSettings(source.latest_checkpoint(), ["w1", "b"], {"b1": "mean"})
    state = started("some", settings)[1]
    assert np.array_equal(state["b1"], saved["mean"]) and not state["mean"].any()
    with pytest.raises(Error, match=r"no variable 'W_1'. Did you mean 'w1'"):
        started("bad", {"W_1": saved["w1"]})
    with pytest.raises(Error, match=r"'w1' has shape \[11, 5\], and the model's is \[5, 11\]"):
        started("bad", {"w1": saved["w1"].T})


def spec_of(**fields):
    return lambda features, mode: EstimatorSpec(mode, **({"loss": features.sum()} | fields))


MISTAKES = {
    "Pass it to train": lambda s: CerebrasEstimator(s.model_fn, use_cs=True),
    "Did you mean 'keep_checkpoint_max'": lambda s: CSRunConfig(keep_checkpoints_max=1),
    "save_summary_steps: -1 is no count": lambda s: RunConfig(save_summary_steps=-1),
    "is no address": lambda s: s.estimator(cs_ip="no such:address").train(s.input_fn),
    "Did you mean 'target'": lambda s: s.estimator(stack_params={"taget": 1}).compile(s.input_fn),
    "cpus: 9999 does not fit": lambda s: s.estimator(cpus=9999),
    "both given": lambda s: s.estimator().train(s.input_fn, steps=1, max_steps=1),
    "Write steps=N": lambda s: s.estimator().train(s.input_fn, 500),
    r"Write hooks=\[": lambda s: s.estimator().evaluate(s.input_fn, hooks=object()),
    "steps: 0 is no count": lambda s: s.estimator().train(s.input_fn, steps=0),
    "input_fn: a list is no function": lambda s: s.estimator().train(s.batches),
    "gave no batches": lambda s: s.estimator().evaluate(list),
    "iterable of batches": lambda s: s.estimator().train(lambda: (s.x, s.y)),
    "labels: a value needs more than 32": lambda s: s.estimator().train(lambda: [(s.x, s.y << 40)]),
    r"model_fn \(conftest.py:\d+\): TypeError": lambda s: s.estimator().train(
        lambda: [(s.x.T, s.y)]
    ),
    "Return an EstimatorSpec": lambda s: s.estimator(model_fn=lambda features: 1).train(s.input_fn),
    "no train_op": lambda s: s.estimator(model_fn=spec_of()).train(s.input_fn),
    "optax optimizer": lambda s: s.estimator(model_fn=spec_of(train_op=1)).train(s.input_fn),
    "Reduce it": lambda s: s.estimator(model_fn=spec_of(loss=s.x)).evaluate(s.input_fn),
    "both host_call and": lambda s: CSEstimatorSpec("eval", (print, []), eval_metric_ops={"a": 1}),
    "Did you mean 'logits'": lambda s: next(s.estimator().predict(s.input_fn, ["logit"])),
    "Train the model first": lambda s: s.estimator().get_variable_names(),
    "only inside a JAX model_fn": lambda s: get_variable("w", ()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(small, message):
    with pytest.raises(Error, match=message):
        MISTAKES[message](small)
