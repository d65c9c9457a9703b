"""Code and settings written for TensorFlow's Estimator and for the vendor's container."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from estimator_api import CSRunConfig, EstimatorSpec, EvalSpec, TrainSpec, train_and_evaluate
from estimator_api.optimizers import make_optimizer
from estimator_api.settings.run_options import read_options
from estimator_api.settings.vendor import Message


def under_compat(launcher, *arguments, **environment):
    """In a process of its own, since compat changes TensorFlow for good."""
    start = f"from estimator_api.cluster.launchers import {launcher}; {launcher}()"
    line = [
        sys.executable,
        "-c",
        start,
        "--scheduler=local",
        "--compat",
        sys.executable,
        *arguments,
    ]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done


def test_an_old_program_runs_unedited_and_shows_its_results(tmp_path):
    done = under_compat("csrun_wse", Path(__file__).with_name("old_program.py"), tmp_path)
    for text in (
        "is valid for",
        "step 6: loss",
        "Samples/s",
        "Evaluation at step 7",
        "placement.wrap",
    ):
        assert text in done.stderr
    found = json.loads(done.stdout)
    assert found["checkpoints"] == [str(tmp_path / f"model.ckpt-{step}") for step in (3, 6)]
    w = {name: np.array(value) for name, value in found["weights"].items()}
    hidden = sum(found["x"] @ w[f"twins/{x}/kernel"] + w[f"twins/{x}/bias"] for x in "ab")
    np.testing.assert_allclose(found["logits"], hidden @ found["head"] + w["head/bias"], atol=1e-5)
    np.testing.assert_allclose(w["seen/moving_mean"], np.mean(found["x"][14:], 0), atol=1e-6)
    # Layers that began alike would have stayed alike.
    assert not np.allclose(w["twins/a/kernel"], w["twins/b/kernel"], atol=0.01)
    # The warm start brought step 6 along, which left one to train.
    assert not (tmp_path / "warm/model.ckpt-1.safetensors").exists()
    assert found["warm"].keys() == {"accuracy", "global_step", "loss"}
    assert json.loads((tmp_path / "warm/performance.json").read_text())["total_samples"] == 7


def test_compat_loads_no_framework_and_keeps_the_sites_own_startup(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('site')")
    script = (
        "import sys, importlib.util as u, cerebras.tf\n"
        "print(u.find_spec('cerebras.tf.ws'), {'tensorflow', 'jax', 'torch'} & set(sys.modules))"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    lines = under_compat("csrun_cpu", "-c", script, PYTHONPATH=path).stdout.splitlines()
    assert lines[-2:] == ["site", "None set()"]


def test_the_vendors_settings_are_translated_or_warned_of(caplog):
    settings = Message(target_num_replicas=-1)
    settings.matching.kernel.fuse = False
    config = CSRunConfig(
        cs_config=Message(use_cbfloat16=True),
        stack_params={"config": settings, "ir_mode": "mlir-xla", "target": "8x8"},
        train_distribute=object(),
        eval_distribute=None,
    )
    assert config.compile_options == {"half": "cbfloat16", "replicas": "auto", "target": "8x8"}
    assert "matching.kernel.fuse, ir_mode" in caplog.text
    assert "train_distribute is not" in caplog.text and "eval_distribute" not in caplog.text


@pytest.mark.parametrize(("throttle", "expected"), [(0, [2, 4, 5]), (600, [2, 5])])
def test_train_and_evaluate(small, throttle, expected):
    class Steps:
        def end(self, session):
            seen.append(session.global_step)

    seen, estimator = [], small.estimator(save_checkpoints_steps=2)
    evaluation = EvalSpec(small.input_fn, 1, hooks=[Steps()], throttle_secs=throttle)
    results, _ = train_and_evaluate(estimator, TrainSpec(small.input_fn, 5), evaluation)
    assert seen == expected and results == estimator.evaluate(small.input_fn, 1)


def test_a_checkpoint_is_kept_every_so_many_hours(small, tmp_path):
    class Ages:
        def after_save(self, session, step):
            os.utime(tmp_path / f"m/model.ckpt-{step}.safetensors", (0, 3600 * step))

    config = {"keep_checkpoint_max": 1, "keep_checkpoint_every_n_hours": 2.5}
    estimator = small.estimator(save_checkpoints_steps=1, **config)
    estimator.train(small.input_fn, steps=6, saving_listeners=[Ages()])
    assert sorted(path.stem[-1] for path in tmp_path.glob("m/model.ckpt*")) == ["1", "4", "6"]


def test_a_model_may_own_its_optimizer_section(tmp_path):
    (tmp_path / "p.yaml").write_text(
        "optimizer: {optimizer_type: lamb}\nrunconfig: {eval_steps: 0}"
    )
    options, params = read_options([], tmp_path / "p.yaml")
    assert options.eval_steps is None and params["optimizer"] == {"optimizer_type": "lamb"}


def test_the_zoos_optimizer_keys(caplog):
    cosine = {"scheduler": "Cosine", "initial_learning_rate": 1.0, "decay_steps": 1}
    keys = {"use_bias_correction": False, "beta_1": 0.5, "beta_2": 0.75, "log_summaries": True}
    optimizer = make_optimizer({"learning_rate": [cosine, 0.1], "log_grads": False} | keys)
    gradient = {"w": np.float32(2)}
    first, state = optimizer.update(gradient, optimizer.init(gradient))
    second, _ = optimizer.update(gradient, state)
    assert [first["w"], second["w"]] == pytest.approx([-1 / 1**0.5, -0.1 * 1.5 / 1.75**0.5])
    assert "log_summaries is not used" in caplog.text


def test_labels_that_pad_a_sequence_have_no_loss(small):
    tf = pytest.importorskip("tensorflow")
    labels = np.array([2, -1, 0, -1])

    def model_fn(features, labels, mode):
        logits = tf.compat.v1.get_variable("w", initializer=tf.zeros((4, 3)))
        loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        train_op = tf.compat.v1.train.GradientDescentOptimizer(1.0).minimize(loss)
        return EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = small.estimator(model_fn=model_fn, params={"model": {"use_vsl": True}})
    estimator.train(lambda: [(labels, labels)])
    expected = (np.eye(3)[labels] - 1 / 3) * (labels >= 0)[:, None]
    np.testing.assert_allclose(estimator.get_variable_value("w"), expected, atol=1e-6)


@pytest.mark.slow
def test_the_vendors_pytorch_package_is_ours():
    script = (
        "import cerebras.pytorch.optim.lr_scheduler as old, estimator_api.pytorch as ours\n"
        "from cerebras_pytorch.sparse import GMP\n"
        "print(old is ours.optim.lr_scheduler, GMP is ours.sparse.GMP)"
    )
    assert under_compat("csrun_cpu", "-c", script).stdout == "True True\n"
